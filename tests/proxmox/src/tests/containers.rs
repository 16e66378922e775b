//! What Proxmox refuses for containers, and what it does that a client might not expect.

use std::time::Duration;

use serde_json::{Value, json};

use super::{in_both_versions, wait_until};
use crate::{Plugin, StandIn, Storage, Version};

const TEMPLATE: &str = "debian-13-standard_13.6-1_amd64.tar.zst";

impl StandIn {
    /// The request that creates a container with that id, to which settings can be appended.
    fn creation(&self, vmid: u32) -> String {
        self.ok(&format!("POST aplinfo?storage=local&template={TEMPLATE}"));
        format!("POST lxc?vmid={vmid}&ostemplate=local:vztmpl/{TEMPLATE}")
    }

    pub(super) fn create_container(&self, vmid: u32, settings: &str) {
        self.ok(&format!("{}&unprivileged=1&rootfs=local-lvm:2{settings}", self.creation(vmid)));
    }

    fn setting(&self, key: &str) -> Value {
        self.ok("GET lxc/100/config?current=1")[key].take()
    }

    fn identity(&self, vmid: u32, slot: &str) -> String {
        self.with(|cluster| cluster.disk(vmid, slot)).unwrap().identity
    }
}

#[test]
fn a_container_is_only_a_lock_until_its_task_ends() {
    in_both_versions(|pve| {
        let create = pve.creation(100);
        pve.fails("POST aplinfo?storage=local&template=debian-1_1_amd64.tar.zst", "no such template");
        pve.fails(&format!("POST aplinfo?storage=local-lvm&template={TEMPLATE}"), "does not support templates");
        pve.fails(&format!("{create}&rootfs=local:1"), "does not support container directories");
        pve.fails(&format!("{create}&mp0=local-lvm:1,mp=/a"), "'rootfs' not set");
        pve.fails(&format!("{}&rootfs=local-lvm:1", create.replace("13.6", "13.5")), "does not exist");
        assert!(pve.with(|cluster| cluster.containers.is_empty()) && pve.volumes_of_100().is_empty());

        pve.with(|cluster| cluster.held.insert("vzcreate"));
        let settings = "rootfs=local-lvm:0.5&mp0=local-lvm:1,backup=1,mp=/a&net0=bridge=vmbr0,name=eth0&description=a";
        let task = pve.send(&format!("{create}&{settings}&pool=prod")).unwrap();
        assert_eq!((pve.setting("lock"), pve.setting("description")), (json!("create"), Value::Null));
        pve.fails("DELETE lxc/100", "CT is locked (create)");
        pve.fails(&format!("{create}&{settings}"), "CT 100 already exists");
        pve.with(|cluster| cluster.held.clear());
        assert_eq!(pve.wait_for_task(task.as_str().unwrap()), "OK");

        let config = pve.ok("GET lxc/100/config");
        assert_eq!(config["rootfs"], "local-lvm:vm-100-disk-0,size=512M");
        assert_eq!(config["mp0"], "local-lvm:vm-100-disk-1,mp=/a,backup=1,size=1G");
        assert_eq!(
            [&config["description"], &config["ostype"], &config["memory"]],
            [&json!("a\n"), &json!("debian"), &json!(512)]
        );
        let nic = config["net0"].as_str().unwrap();
        assert!(nic.starts_with("name=eth0,bridge=vmbr0,hwaddr=BC:") && nic.ends_with(",type=veth"), "{nic}");
        assert_eq!(config["unprivileged"] == 1, pve.with(|cluster| cluster.version == Version::Pve9));
        assert_eq!(pve.ok("GET /pools?poolid=prod")[0]["members"][0]["id"], "lxc/100");
        assert_eq!(pve.ok("GET storage/local-lvm/content?content=rootdir")[1]["vmid"], 100);
        assert_eq!(pve.ok("GET storage/local/content?content=vztmpl")[0]["format"], "tzst");
        pve.fails("GET qemu/100/config", "qemu-server/100.conf' does not exist");
    });
}

#[test]
fn a_token_is_refused_what_only_root_may_do_to_a_container() {
    in_both_versions(|pve| {
        pve.create_container(100, "&features=nesting=1");
        for setting in [
            "mp0=/srv,mp=/a",
            "mp0=/dev/sdb,mp=/a",
            "dev0=/dev/null",
            "features=keyctl=0",
            "hookscript=local:snippets/a",
        ] {
            pve.fails(&format!("PUT lxc/100/config?{setting}"), "only allowed for root@pam");
            pve.fails(&format!("{}&unprivileged=1&rootfs=local-lvm:1&{setting}", pve.creation(101)), "root@pam");
        }
        pve.fails("PUT lxc/100/config?delete=dev0", "root@pam");
        pve.fails("PUT lxc/100/config?unprivileged=0", "read-only");
        pve.fails("PUT lxc/100/config?delete=rootfs", "required option");
        pve.fails(&format!("PUT lxc/100/config?cores=1&digest={}", "0".repeat(40)), "modified configuration");

        let privileged = format!("{}&unprivileged=0&rootfs=local-lvm:1", pve.creation(101));
        pve.fails(&format!("{privileged}&features=nesting=1"), "for privileged container");
        pve.with(|cluster| cluster.token.privileges.remove("Sys.Modify"));
        assert_eq!(pve.run(&privileged).is_ok(), pve.with(|cluster| cluster.version == Version::Pve8));

        for (privilege, request) in [
            ("VM.Allocate", "PUT lxc/100/config?delete=features"),
            ("VM.Config.Network", "PUT lxc/100/config?hostname=a"),
            ("VM.Config.Options", "PUT lxc/100/resize?disk=rootfs&size=3G"),
            ("Datastore.AllocateSpace", "PUT lxc/100/config?mp0=local-lvm:1,mp=/a"),
            ("SDN.Use", "PUT lxc/100/config?net0=name=eth0,bridge=vmbr0"),
            ("VM.Console", "POST lxc/100/termproxy"),
        ] {
            pve.with(|cluster| cluster.token.privileges.remove(privilege));
            pve.fails(request, privilege);
            pve.with(|cluster| cluster.token.privileges.insert(privilege.into()));
        }

        pve.ok("PUT lxc/100/config?protection=1");
        pve.fails("PUT lxc/100/config?protection=0&mp0=local-lvm:1,mp=/a", "protection mode enabled");
        pve.fails("DELETE lxc/100", "can't remove CT 100 - protection mode enabled");
        pve.fails("PUT lxc/100/resize?disk=rootfs&size=2G", "already at specified size");
        pve.fails("PUT lxc/100/resize?disk=rootfs&size=1G", "unable to shrink");
    });
}

#[test]
fn what_a_running_container_cannot_take_waits_until_it_stops() {
    in_both_versions(|pve| {
        pve.create_container(100, "&cmode=shell&mp0=local-lvm:1,mp=/a&start=1");
        pve.fails("POST lxc/100/status/start", "already running");
        pve.fails("DELETE lxc/100", "container is running");
        pve.fails("PUT lxc/100/config?cores=4&net0=name=eth0,bridge=nowhere", "unable to hotplug net0");
        assert_eq!(pve.setting("cores"), Value::Null);

        pve.ok("PUT lxc/100/config?memory=1024&mp1=local-lvm:1,mp=/b&nameserver=192.0.2.1&delete=cmode,mp0");
        let waiting = |entry: &&Value| !entry["pending"].is_null() || entry["delete"] == 1;
        let pending = pve.ok("GET lxc/100/pending");
        let keys: Vec<&Value> = pending.as_array().unwrap().iter().filter(waiting).map(|entry| &entry["key"]).collect();
        assert_eq!(keys, ["cmode", "mp0", "nameserver"]);
        assert_eq!((pve.setting("memory"), pve.setting("cmode")), (json!(1024), json!("shell")));

        pve.ok("POST lxc/100/status/shutdown");
        pve.fails("POST lxc/100/status/stop", "CT 100 not running");
        assert_eq!((pve.setting("cmode"), pve.setting("unused0")), (Value::Null, json!("local-lvm:vm-100-disk-1")));
    });
}

#[test]
fn a_root_can_be_swapped_for_another_containers() {
    in_both_versions(|pve| {
        pve.create_container(100, "&mp0=local-lvm:1,mp=/data");
        pve.create_container(101, "&mp0=local-lvm:0.01,mp=/x");
        let (root, data) = (pve.identity(101, "rootfs"), pve.identity(100, "mp0"));
        pve.fails("POST lxc/101/move_volume?volume=rootfs&target-vmid=100&target-volume=mp1", "to/from 'rootfs'");
        pve.ok("PUT lxc/101/config?rootfs=local-lvm:vm-101-disk-1&mp0=local-lvm:vm-101-disk-0,mp=/x");
        pve.fails("POST lxc/101/status/start", "startup for container '101' failed");
        pve.fails("POST lxc/101/move_volume?volume=mp0&target-vmid=100", "already in use");
        pve.ok("POST lxc/101/move_volume?volume=mp0&target-vmid=100&target-volume=mp255");
        pve.ok("DELETE lxc/101");
        pve.ok("PUT lxc/100/config?rootfs=local-lvm:vm-100-disk-2&mp255=local-lvm:vm-100-disk-0,mp=/x");
        assert_eq!((pve.setting("rootfs"), pve.setting("unused0")), (json!("local-lvm:vm-100-disk-2"), Value::Null));
        pve.ok("PUT lxc/100/config?delete=mp255");
        pve.ok("PUT lxc/100/config?delete=unused0");
        assert_eq!((pve.identity(100, "rootfs"), pve.identity(100, "mp0")), (root, data));
        assert_eq!((pve.volumes_of_100().len(), pve.with(|cluster| cluster.strays()).len()), (2, 0));
    });
}

#[test]
fn a_containers_volumes_can_be_orphaned() {
    in_both_versions(|pve| {
        pve.create_container(100, "&mp0=local-lvm:1,mp=/a&mp1=local-lvm:1,mp=/b");
        pve.create_container(101, "&protection=1");
        pve.fails("POST lxc/100/move_volume?volume=mp1&target-vmid=101", "protection mode enabled");
        pve.ok("PUT lxc/100/config?rootfs=local-lvm:vm-100-disk-1&delete=mp0");
        assert_eq!(pve.with(|cluster| cluster.strays()), ["local-lvm:vm-100-disk-0", "local-lvm:vm-101-disk-1"]);
    });
}

#[test]
fn a_containers_snapshots_hold_its_volumes() {
    in_both_versions(|pve| {
        pve.with(|cluster| {
            cluster.nodes.insert("pve-02".into(), true);
            cluster.storages.insert("tank".into(), Storage::new(Plugin::Zfs, "rootdir"))
        });
        pve.create_container(100, "&mp0=local-lvm:1,mp=/a");
        pve.ok("POST lxc/100/snapshot?snapname=before&description=why");
        assert_eq!(pve.ok("GET lxc/100/snapshot")[0]["description"], "why\n");
        pve.fails("POST lxc/100/move_volume?volume=mp0&storage=tank&delete=1", "with snapshots");
        pve.fails("POST lxc/100/migrate?target=pve-02", "non-migratable snapshot");
        pve.with(|cluster| cluster.write_disk(100, "mp0", "later"));
        pve.ok("PUT lxc/100/config?delete=mp0");
        pve.ok("PUT lxc/100/config?delete=unused0");
        pve.ok("POST lxc/100/snapshot/before/rollback");
        assert_eq!(pve.with(|cluster| cluster.disk(100, "mp0")).unwrap().data, "");

        pve.ok("DELETE lxc/100/snapshot/before");
        let data = pve.identity(100, "mp0");
        pve.ok("POST lxc/100/move_volume?volume=mp0&storage=tank&delete=1");
        assert_eq!(
            (pve.setting("mp0"), pve.identity(100, "mp0")),
            (json!("tank:subvol-100-disk-0,mp=/a,size=1G"), data)
        );
    });
}

#[test]
fn a_container_moves_by_a_restart_and_ha_knows_it_as_ct() {
    in_both_versions(|pve| {
        pve.create_container(100, "&start=1");
        let bind = |mount: &str| pve.with(|cluster| cluster.vm(100).unwrap().config.insert("mp0".into(), mount.into()));
        pve.with(|cluster| {
            cluster.ha.delay = Duration::ZERO;
            cluster.nodes.insert("pve-02".into(), true)
        });
        bind("/srv,mp=/a");
        pve.fails("POST lxc/100/snapshot?snapname=before", "feature is not available");
        pve.fails("POST lxc/100/migrate?target=pve-02", "without --online or --restart");
        pve.fails("POST lxc/100/migrate?target=pve-02&online=1", "not implemented");
        pve.fails("POST lxc/100/migrate?target=pve-02&restart=1", "local bind mount point 'mp0'");
        bind("/srv,mp=/a,shared=1");
        pve.ok("POST lxc/100/migrate?target=pve-02&restart=1");
        assert_eq!(
            pve.with(|cluster| cluster.events.join(", ")),
            "start 100, shutdown 100, migrate 100 pve-02, start 100"
        );

        pve.fails("POST /cluster/ha/resources?sid=vm:100", "does not exist");
        pve.ok("POST /cluster/ha/resources?sid=ct:100");
        wait_until(|| pve.with(|cluster| cluster.is_idle()));
        pve.fails("POST /nodes/pve-02/lxc/100/status/stop?overrule-shutdown=1", "Not applicable");
        pve.ok("POST /nodes/pve-02/lxc/100/status/stop");
        wait_until(|| pve.with(|cluster| cluster.is_idle()));
        pve.fails("DELETE /nodes/pve-02/lxc/100", "used in HA resources");
        pve.ok("DELETE /nodes/pve-02/lxc/100?purge=1");
        assert!(pve.with(|cluster| cluster.ha.resources.is_empty()) && pve.volumes_of_100().is_empty());
    });
}
