//! Whether the machine is a container, and what that container is allowed.

use std::path::Path;

/// The kernel gives its first process namespace this number.
const FIRST_PROCESS_NAMESPACE: &str = "pid:[4026531836]";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Container {
    Lxc,
    Nspawn,
    Docker,
    Podman,
    Other,
}

impl Container {
    /// The container that this process runs in.
    pub fn current() -> Option<Self> {
        Self::at(Path::new("/"))
    }

    /// The container whose `/` this is.
    pub fn at(root: &Path) -> Option<Self> {
        // A VM that was made from a container's image may still have that container's marks.
        if std::fs::read_link(root.join("proc/self/ns/pid")).is_ok_and(|it| it == Path::new(FIRST_PROCESS_NAMESPACE)) {
            return None;
        }
        match read(root, "run/systemd/container").trim() {
            "lxc" | "lxc-libvirt" => Some(Self::Lxc),
            "systemd-nspawn" => Some(Self::Nspawn),
            "docker" => Some(Self::Docker),
            "podman" => Some(Self::Podman),
            "" if root.join("run/.containerenv").exists() => Some(Self::Podman),
            "" if root.join(".dockerenv").exists() => Some(Self::Docker),
            "" => None,
            _ => Some(Self::Other),
        }
    }
}

/// Whether root here is an ordinary user to the kernel.
pub(crate) fn is_unprivileged(root: &Path) -> bool {
    let map = read(root, "proc/self/uid_map");
    !map.is_empty() && !map.split_whitespace().eq(["0", "0", "4294967295"])
}

/// Whether LXC's AppArmor profile forbids the mounts that inner containers and sandboxed services need. With nesting,
/// LXC provides a second /proc for them.
pub(crate) fn lacks_nesting(root: &Path) -> bool {
    Container::at(root) == Some(Container::Lxc)
        && read(root, "proc/self/attr/current").starts_with("lxc-")
        && !root.join("dev/.lxc/proc").exists()
}

pub(crate) const ALLOW_NESTING: &str = "turn on `nesting` in the container's `features` in the fleet file";

fn read(root: &Path, path: &str) -> String {
    std::fs::read_to_string(root.join(path)).unwrap_or_default()
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn root_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn a_vm_with_the_marks_of_a_container_is_none() {
        let root = root_with(&[(".dockerenv", ""), ("proc/self/ns/net", "")]);
        assert_eq!(Container::at(root.path()), Some(Container::Docker));
        std::os::unix::fs::symlink(FIRST_PROCESS_NAMESPACE, root.path().join("proc/self/ns/pid")).unwrap();
        assert_eq!(Container::at(root.path()), None);
    }

    #[test]
    fn only_a_confined_container_lacks_nesting() {
        let lxc = ("run/systemd/container", "lxc\n");
        let confined = ("proc/self/attr/current", "lxc-100_</var/lib/lxc> (enforce)\n");
        assert!(lacks_nesting(root_with(&[lxc, confined]).path()));
        assert!(!lacks_nesting(root_with(&[lxc, confined, ("dev/.lxc/proc/uptime", "")]).path()));
        assert!(!lacks_nesting(root_with(&[lxc, ("proc/self/attr/current", "unconfined\n")]).path()));
    }

    #[test]
    fn a_container_with_mapped_users_is_unprivileged() {
        let with_map = |map| is_unprivileged(root_with(&[("proc/self/uid_map", map)]).path());
        assert!(with_map("         0     100000      65536\n") && !with_map("         0          0 4294967295\n"));
    }
}
