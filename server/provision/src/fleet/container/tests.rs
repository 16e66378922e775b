use fleetd_shared::tree::MemoryTree;
use fleetd_shared::units::{GIB, Size};

use crate::fleet::{FLEET_FILE, Fleet};
use crate::vm::{DiskOptions, VmSpec};

const BASE: &str = "fleet: {server: 192.0.2.5}
sites:
  pve: {proxmox: {url: pve, token: !secret token, storage: local-lvm}}
  kvm: {libvirt: {uri: 'qemu:///system'}}
networks:
  lan: {bridge: vmbr0, model: e1000}
templates:
  cloud: {url: 'https://images.example/debian.qcow2', sha256: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08}
profiles:
  both:
    site: pve
    template: debian-13-standard
    network: lan
    cpu: host
    disk: {size: 4G, discard: true}
    disks: {data: 1G}
    cloud_init: false
    options: {vga: std, protection: true}
    swap: 1G
    features: [keyctl]
    mounts: {/srv: 2G, /opt: 1G}
";

fn read(section: &str, fields: &str) -> Result<VmSpec, String> {
    let text = format!("{BASE}{section}:\n  a: {{profile: both, {fields}}}\n");
    let fleet = Fleet::load(&MemoryTree::new(&[(FLEET_FILE, &text)])).map_err(|mistakes| mistakes[0].one_line())?;
    Ok(fleet.machines["a"].vm.clone().unwrap().spec)
}

#[test]
fn each_kind_takes_from_a_profile_only_what_it_can_have() {
    let container = read("containers", "mounts: {/opt: null}, features: {keyctl: false, mount: nfs}").unwrap();
    assert_eq!((container.cpu, container.agentless, &container.nics[0].link.options.model), (None, false, &None));
    assert_eq!((container.disk, container.boot_disk), (Some(Size(4 * GIB)), DiskOptions::default()));
    assert_eq!(Vec::from_iter(container.disks.keys().chain(container.options.keys())), ["/srv", "protection"]);
    assert_eq!(Vec::from_iter(container.container.unwrap().features_on()), ["mount=nfs", "nesting"]);

    let vm = read("vms", "").unwrap();
    assert_eq!((vm.container, vm.options.len()), (None, 2));
    assert_eq!(Vec::from_iter(vm.disks.keys()), ["data"]);
    assert_eq!(read("containers", "privileged: true").unwrap().container.unwrap().features.len(), 1);
}

#[test]
fn a_mistake_in_a_container_is_named() {
    for (fields, cause) in [
        ("cpu: host", "only a VM has `cpu`"),
        ("disks: {a: 1G}", "use `mounts`"),
        ("disk: {ssd: true}", "`ssd`"),
        ("nics: [{network: lan, model: virtio}]", "has no `model`"),
        ("site: kvm", "the site kvm has no containers"),
        ("template: null", "has no `template`"),
        ("template: cloud", "is no template for a container"),
        ("template: 'local:iso/a.iso'", "is no template for a container"),
        ("template: alpine-3.22-default", "has no glibc or systemd"),
        ("template: 'local:vztmpl/devuan-5.0-standard_5.0_amd64.tar.gz'", "has no systemd"),
        ("options: {cmode: shell}", "`cmode` is not an option"),
        ("options: {startup: up=1}, start_order: 1", "would replace `start_order`"),
        ("mounts: {srv: 1G}", "is not a full path"),
        ("mounts: {/a/../etc: 1G}", "is not a full path"),
        ("mounts: {'/': 1G}", "`/` cannot be mounted"),
        ("mounts: {'/a,ro=0': 1G}", "cannot take the path"),
        ("mounts: {/var: 1G}", "which a rebuild must replace"),
        ("mounts: {/srv/: 1G}", "/srv is mounted twice"),
        ("mounts: {/a: /tank}", "write {bind: /tank}"),
        ("mounts: {/a: {storage: x}}", "neither a `size` nor a `bind`"),
        ("mounts: {/a: {bind: /tank, size: 1G}}", "`size`"),
        ("mounts: {/a: {bind: /dev/sda}}", "would mount this as a disk"),
        ("mounts: {/a: {bind: /tank}}, rollout: {on_failure: restore}", "has a bind mount"),
        ("devices: [/etc/shadow]", "is not a device"),
        ("devices: [{path: /dev/fuse, mode: 999}]", "is not a mode"),
        ("features: [nestin]", "nesting"),
        ("features: 'nesting=1'", "{keyctl: true"),
        ("features: {mount: true}", "is not a type of file system"),
        ("id_map: {uid: {0: 1000}}", "root cannot be mapped"),
        ("id_map: {uid: {1000: 0}}", "root on its node"),
        ("id_map: {gid: {40-44: 40, 44: 50}}", "an earlier entry has this id"),
        ("id_map: {gid: {40-44: 40, 50: 44}}", "another id of the container"),
        ("id_map: {uid: {1000: 101000}}", "another id of the container"),
        ("id_map: {uid: {1000: 1000}}, privileged: true", "only an unprivileged container"),
    ] {
        let mistake = read("containers", fields).unwrap_err();
        assert!(mistake.contains(cause), "{fields}: {mistake}");
    }
    assert!(read("vms", "swap: 1G").unwrap_err().contains("only a container has `swap`"));
    assert!(read("containers", "template: alpine-3.22-default, agent: false").is_ok());
}
