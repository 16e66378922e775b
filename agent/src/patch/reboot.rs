//! Whether the machine needs a reboot. Only what has changed since it booted counts, so a reboot always settles it.

use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fleetd_shared::text::glob_matches;
use fleetd_shared::version::Scheme;

use super::processes;
use crate::host::container::Container;
use crate::host::{self, glob};

pub(super) const FLAG: &str = "/run/reboot-required";
/// A Proxmox node with this file boots the kernel that it names, whichever others it has.
const KERNEL_PIN: &str = "etc/kernel/proxmox-boot-pin";
const FIRMWARE: [&str; 3] = ["/lib/firmware", "/lib/firmware/intel-ucode", "/lib/firmware/amd-ucode"];
const HARDWARE_PACKAGES: &[&str] = &["linux-*", "*-kernel-*", "*-microcode", "firmware-*", "*-dkms"];
/// The files of the packages for which `dnf needs-restarting` asks for a reboot.
const CORE_FILES: &[(&str, &str)] = &[
    ("libc.so*", "the C library"),
    ("libc-2.*", "the C library"),
    ("libsystemd-shared*", "systemd"),
    ("libsystemd-core*", "systemd"),
    ("dbus-daemon*", "D-Bus"),
    ("dbus-broker*", "D-Bus"),
];

/// Seconds of the clock, from the boot until now. A time in the future comes from a clock that was wrong, and would ask
/// for a reboot after every reboot.
type SinceBoot = RangeInclusive<i64>;

pub(super) fn reason() -> Option<String> {
    // A container runs on its host's kernel and firmware, whatever it has installed.
    let is_container = Container::current().is_some();
    let of_hardware = if is_container { None } else { new_kernel_or_firmware() };
    of_hardware.or_else(|| request_of_package(is_container)).or_else(replaced_core_file)
}

fn new_kernel_or_firmware() -> Option<String> {
    let since_boot = sysinfo::System::boot_time().ok()?.cast_signed() + 1..=jiff::Timestamp::now().as_second();
    if has_new_kernel(Path::new("/"), &host::kernel_release()?, &since_boot) {
        return Some("a new kernel is installed".into());
    }
    let has_new_firmware = FIRMWARE.iter().any(|folder| has_changed(Path::new(folder), &since_boot));
    has_new_firmware.then(|| "new firmware or microcode is installed".into())
}

/// A newer kernel that was there at boot and was passed over would be passed over again.
fn has_new_kernel(root: &Path, running: &str, since_boot: &SinceBoot) -> bool {
    let (folder, is_pinned) = (root.join("boot"), root.join(KERNEL_PIN).exists());
    glob::names(&folder).unwrap_or_default().iter().any(|image| {
        let Some(release) = image.strip_prefix("vmlinuz-") else { return false };
        // Debian at times replaces a kernel under the same name.
        let would_boot = release == running || (!is_pinned && succeeds(release, running));
        would_boot && has_changed(&folder.join(image), since_boot)
    })
}

fn succeeds(release: &str, running: &str) -> bool {
    flavour(release) == flavour(running) && Scheme::Dpkg.compare(release, running).is_gt()
}

/// Like `cloud-amd64` of `6.1.0-50-cloud-amd64`, and `rt` of `5.14.0-427.el9.x86_64+rt`.
fn flavour(release: &str) -> &str {
    let mut rest = release;
    while rest.starts_with(|c: char| c.is_ascii_digit()) {
        match rest.split_once('-') {
            Some((_, after)) => rest = after,
            None if rest.contains("uek") => return "uek",
            None => return rest.split_once('+').map_or("", |(_, variant)| variant),
        }
    }
    rest
}

/// The time of modification does not tell, because a package sets it to when it was built.
fn has_changed(path: &Path, since_boot: &SinceBoot) -> bool {
    path.metadata().is_ok_and(|file| since_boot.contains(&file.ctime()))
}

fn request_of_package(is_container: bool) -> Option<String> {
    if !Path::new(FLAG).exists() {
        return None;
    }
    let packages = std::fs::read_to_string(format!("{FLAG}.pkgs")).unwrap_or_default();
    Some(format!("{} asks for it", first_that_counts(&packages, is_container)?))
}

fn first_that_counts(packages: &str, is_container: bool) -> Option<&str> {
    if packages.trim().is_empty() {
        return Some("a package");
    }
    let is_for_hardware = |name: &str| HARDWARE_PACKAGES.iter().any(|glob| glob_matches(glob, name));
    packages.split_whitespace().find(|name| !(is_container && is_for_hardware(name)))
}

fn replaced_core_file() -> Option<String> {
    let in_use: Vec<String> = processes::outdated().into_iter().flat_map(|process| process.files).collect();
    let (_, name) = CORE_FILES.iter().find(|(glob, _)| in_use.iter().any(|file| glob_matches(glob, file)))?;
    Some(format!("{name} was updated"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_counts_until_the_next_boot_whichever_kernel_that_takes() {
        let root = tempfile::tempdir().unwrap();
        let create = |path: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::File::create(&path).unwrap().metadata().unwrap().ctime()
        };
        let installed = create("boot/vmlinuz-6.8.12-9-pve");
        let is_new = |running, since_boot| has_new_kernel(root.path(), running, &since_boot);
        let (this_boot, next_boot) = (installed - 60..=installed + 60, installed + 1..=installed + 60);
        assert!(is_new("6.8.12-4-pve", this_boot.clone()) && is_new("6.8.12-9-pve", this_boot.clone()));
        assert!(!is_new("6.8.12-4-pve", next_boot.clone()) && !is_new("6.8.12-9-pve", next_boot));
        assert!(!is_new("6.8.12-10-pve", this_boot.clone()));
        create(KERNEL_PIN);
        assert!(!is_new("6.8.12-4-pve", this_boot));
    }

    #[test]
    fn a_kernel_package_asks_no_container_to_reboot() {
        let kernel = "linux-image-6.8.0-101-generic\nlinux-base\nintel-microcode\n";
        assert_eq!(first_that_counts(kernel, false), Some("linux-image-6.8.0-101-generic"));
        assert_eq!(first_that_counts(kernel, true), None);
        assert_eq!(first_that_counts(&format!("{kernel}dbus\n"), true), Some("dbus"));
        assert_eq!(first_that_counts("", true), Some("a package"));
    }

    #[test]
    fn a_kernel_succeeds_only_an_older_one_of_its_flavour() {
        for (release, running, expected) in [
            ("6.1.0-10-amd64", "6.1.0-9-amd64", true),
            ("6.1.0-9-amd64", "6.1.0-10-amd64", false),
            ("6.1.0-10-rt-amd64", "6.1.0-9-amd64", false),
            ("6.12.43+deb13-cloud-amd64", "6.1.0-50-cloud-amd64", true),
            ("6.12.43+deb13-amd64", "6.12.9+deb13-amd64", true),
            ("6.8.0-101-generic", "6.8.0-99-generic", true),
            ("6.8.0-101-generic.dpkg-tmp", "6.8.0-99-generic", false),
            ("6.14.8-2-pve", "6.8.12-13-pve", true),
            ("6.12.43+deb13-amd64", "6.8.12-13-pve", false),
            ("5.14.0-503.11.1.el9_5.x86_64", "5.14.0-70.13.1.el9_0.x86_64", true),
            ("5.14.0-503.11.1.el9_5.x86_64+debug", "5.14.0-70.13.1.el9_0.x86_64", false),
            ("5.15.0-300.el9uek.x86_64", "5.14.0-70.13.1.el9_0.x86_64", false),
            ("0-rescue-5f3a", "5.14.0-70.13.1.el9_0.x86_64", false),
        ] {
            assert_eq!(succeeds(release, running), expected, "{release} after {running}");
        }
    }
}
