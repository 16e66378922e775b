//! What a container cannot do, because the kernel, the clock and the devices are its host's.
//!
//! Each check fails before its state changes anything, and so in a dry run too. None fails on any other machine.

use anyhow::{Result, bail, ensure};

use crate::host::Host;
use crate::host::command::Command;
use crate::host::container::{ALLOW_NESTING, is_unprivileged, lacks_nesting};
use crate::host::mount_options::Options;

/// The kernel lets only the host's root mount these.
const PRIVILEGED_KINDS: &[&str] =
    &["nfs", "cifs", "smb", "ceph", "ext", "xfs", "btrfs", "zfs", "vfat", "exfat", "iso9660", "squashfs"];

/// The paths below /proc/sys of which a container has its own. A privileged one could set others for its whole host.
const OWN_SETTINGS: &[&str] =
    &["net/", "fs/mqueue/", "kernel/shm", "kernel/msg", "kernel/sem", "kernel/domainname", "kernel/hostname"];

pub(super) fn check_swap(host: &Host) -> Result<()> {
    ensure!(
        host.container().is_none(),
        "a container cannot add swap space, since it uses its host's; declare `swap` for it in the fleet file"
    );
    Ok(())
}

pub(super) fn check_selinux(host: &Host) -> Result<()> {
    ensure!(
        host.container().is_none(),
        "a container has no SELinux of its own, since it runs on its host's kernel; leave this state out for it, or use a VM"
    );
    Ok(())
}

pub(super) fn check_inner_containers(host: &Host) -> Result<()> {
    ensure!(!lacks_nesting(host.root()), "Docker cannot start containers inside this one; {ALLOW_NESTING}");
    Ok(())
}

pub(super) fn check_mount(host: &Host, kind: &str, options: &str) -> Result<()> {
    if host.container().is_none() || Options(options).is_bind() {
        return Ok(());
    }
    ensure!(
        !is_unprivileged(host.root()) || !PRIVILEGED_KINDS.iter().any(|known| kind.starts_with(known)),
        "an unprivileged container cannot mount {kind}; mount it on the node, and add that folder to the container's \
         `mounts` in the fleet file"
    );
    ensure!(
        !kind.starts_with("fuse") || host.path("/dev/fuse").exists(),
        "this container has no /dev/fuse; turn on `fuse` in its `features` in the fleet file"
    );
    Ok(())
}

/// `path` is below /proc/sys. Opening a setting changes nothing, and meets all that would forbid a write.
pub(super) fn can_set(path: &str) -> bool {
    OWN_SETTINGS.iter().any(|own| path.starts_with(own))
        && std::fs::File::options().write(true).open(format!("/proc/sys/{path}")).is_ok()
}

/// systemd skips a service such as a time daemon here, and waits in vain for the device of one such as qemu-guest-agent.
pub(super) fn check_service(host: &Host, name: &str) -> Result<()> {
    if host.container().is_none() {
        return Ok(());
    }
    let unit = Command::tool("systemctl", ["cat", "--", name]).run()?.stdout;
    let is_unmet = |condition: &&str| {
        let verdict = Command::tool("systemd-analyze", ["condition", condition]).merge_streams().run();
        verdict.is_ok_and(|verdict| verdict.stdout.contains("Conditions failed"))
    };
    let needs_device = |line: &&str| line.starts_with("BindsTo=dev-virtio");
    let Some(line) = unit.lines().find(needs_device).or_else(|| conditions(&unit).into_iter().find(is_unmet)) else {
        return Ok(());
    };
    bail!(
        "the service {name} does not run in a container, since its unit has `{line}`; the clock and the devices are the \
         host's, so run it on the node, and leave this state out for containers"
    )
}

/// The conditions about the kind of machine that must each hold. No earlier state can change their verdict.
fn conditions(unit: &str) -> Vec<&str> {
    let mut found = Vec::new();
    for line in unit.lines().map(str::trim) {
        match line.split_once('=') {
            Some((key, "")) if key.starts_with("Condition") => found.clear(),
            Some(("ConditionVirtualization" | "ConditionCapability", value)) if !value.starts_with('|') => {
                found.push(line);
            }
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_in_can_lift_the_conditions_that_keep_a_service_out_of_containers() {
        let unit = "[Unit]\nConditionVirtualization=!container\nConditionPathExists=/a\nConditionCapability=|CAP_BPF\n";
        assert_eq!(conditions(unit), ["ConditionVirtualization=!container"]);
        assert_eq!(conditions(&format!("{unit}[Unit]\nConditionVirtualization=\n")), [""; 0]);
    }

    #[test]
    fn an_unprivileged_container_mounts_only_what_the_kernel_lets_it() {
        let root = crate::host::container::tests::root_with(&[
            ("run/systemd/container", "lxc\n"),
            ("proc/self/uid_map", "0 100000 65536\n"),
        ]);
        let host = Host { scratch_root: Some(root.path().into()), config_dir: "".into(), data_dir: "".into() };
        let refusal = |kind, options| check_mount(&host, kind, options).err().map(|error| error.to_string());
        assert!(refusal("nfs4", "defaults").unwrap().contains("`mounts`"));
        assert!(refusal("fuse.sshfs", "defaults").unwrap().contains("`features`"));
        assert_eq!((refusal("tmpfs", "defaults"), refusal("ext4", "bind")), (None, None));
    }
}
