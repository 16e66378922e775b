//! Changes to a VM that exists: its disks, its snapshots, its node and HA.

use std::time::Duration;

use serde_json::{Value, json};

use super::{in_both_versions, wait_until};
use crate::backups::is_calendar_event;
use crate::{AclEntry, Disk, Plugin, StandIn, Storage, StorageFault, Version, Vm};

impl StandIn {
    fn vm_100(&self) -> Vm {
        self.with(|cluster| cluster.vms[&100].clone())
    }

    fn disk(&self, slot: &str) -> Disk {
        self.with(|cluster| cluster.disk(100, slot)).unwrap()
    }

    /// A second node, more storages, and the running VM 100 with a data disk.
    fn grow(&self) {
        self.with(|cluster| {
            cluster.nodes.insert("pve-02".into(), true);
            cluster.ha.delay = Duration::ZERO;
            for (name, plugin) in [("tank", Plugin::Zfs), ("nfs", Plugin::Nfs)] {
                cluster.storages.insert(name.into(), Storage::new(plugin, "images"));
            }
        });
        self.ok("POST qemu/9000/clone?newid=100");
        self.ok("POST qemu/100/config?scsi1=local-lvm:2");
        self.ok("POST qemu/100/status/start");
        self.with(|cluster| cluster.write_disk(100, "scsi1", "first"));
    }

    fn settle(&self) {
        wait_until(|| self.with(|cluster| cluster.is_idle()));
    }
}

#[test]
fn a_refused_deletion_leaves_the_ones_before_it_pending() {
    in_both_versions(|pve| {
        pve.ok("POST qemu/9000/clone?newid=100");
        pve.ok("PUT qemu/100/config?protection=1");
        pve.fails("PUT qemu/100/config?delete=protection,ide2", "can't remove drive 'ide2' - protection mode enabled");
        assert_eq!(pve.ok("GET qemu/100/config")["protection"], Value::Null);
        pve.fails("DELETE qemu/100", "protection mode enabled");
        pve.ok("PUT qemu/100/config?cores=2");
        pve.fails("PUT qemu/100/config?delete=ide2&scsi5=local-lvm:cloudinit", "already attached at 'ide2'");
        pve.fails("PUT qemu/100/config?ide2=local-lvm:cloudinit", "already exists");
        pve.ok("DELETE qemu/100");
        assert_eq!(pve.volumes_of_100(), [""; 0]);
    });
}

#[test]
fn a_running_vm_takes_limits_at_once_and_keeps_flags_and_its_boot_order_pending() {
    in_both_versions(|pve| {
        pve.grow();
        let data = "PUT qemu/100/config?scsi1=local-lvm:vm-100-disk-1";
        pve.ok(&format!("{data},backup=0,mbps_rd=5"));
        assert!(pve.vm_100().pending.is_empty());
        pve.ok(&format!("{data},discard=on"));
        assert_eq!(pve.vm_100().pending["scsi1"], "local-lvm:vm-100-disk-1,discard=on,size=2G");
        pve.ok("PUT qemu/100/config?revert=scsi1&scsi2=none,media=cdrom");
        assert_eq!(pve.vm_100().pending, crate::values(&[("boot", "order=scsi0;scsi2")]));
        pve.fails("PUT qemu/100/config?delete=scsi0", "can't unplug bootdisk");
        pve.fails("PUT qemu/100/config?virtio0=none,media=cdrom", "unable to parse drive options");
    });
}

#[test]
fn a_data_disk_stays_the_same_through_a_new_system_a_move_and_a_migration() {
    in_both_versions(|pve| {
        pve.grow();
        let (system, data) = (pve.disk("scsi0"), pve.disk("scsi1"));
        pve.ok("POST qemu/100/status/stop");
        pve.ok("POST qemu/100/config?scsi0=local-lvm:0,import-from=local-lvm:base-9000-disk-0");
        assert_eq!(pve.disk("unused0"), system);
        assert_ne!(pve.disk("scsi0").identity, system.identity);
        pve.ok("PUT qemu/100/config?delete=unused0,scsi1&virtio3=local-lvm:vm-100-disk-1");
        pve.ok("POST qemu/100/status/start");
        pve.ok("POST qemu/100/move_disk?disk=virtio3&storage=nfs&format=qcow2&delete=1");
        assert_eq!(pve.vm_100().config["virtio3"], "nfs:100/vm-100-disk-0.qcow2,size=2G");

        let new_system = pve.disk("scsi0");
        pve.fails("POST qemu/100/migrate?target=pve-02", "without --online");
        pve.fails("POST qemu/100/migrate?target=pve-02&online=1", "without with-local-disks option");
        pve.ok("POST qemu/100/migrate?target=pve-02&online=1&with-local-disks=1");
        assert_eq!((pve.disk("scsi0"), pve.disk("virtio3")), (new_system, data));
        assert_eq!(
            pve.with(|cluster| cluster.volumes_on("pve-02")),
            ["local-lvm:vm-100-cloudinit", "local-lvm:vm-100-disk-0", "nfs:100/vm-100-disk-0.qcow2"]
        );
        assert_eq!(pve.with(|cluster| cluster.strays()), [""; 0]);
    });
}

#[test]
fn a_rollback_brings_back_content_and_configuration_and_leaves_newer_disks_unused() {
    in_both_versions(|pve| {
        pve.grow();
        pve.ok("POST qemu/100/move_disk?disk=scsi1&storage=tank&delete=1");
        pve.ok("POST qemu/100/snapshot?snapname=one");
        pve.with(|cluster| cluster.write_disk(100, "scsi1", "second"));
        pve.ok("POST qemu/100/snapshot?snapname=two");
        pve.fails("POST qemu/100/snapshot/one/rollback", "'one' is not most recent snapshot on 'tank:vm-100-disk-0'");
        pve.ok("DELETE qemu/100/snapshot/two");
        pve.ok("PUT qemu/100/config?delete=scsi1&scsi2=nfs:1");
        pve.fails("PUT qemu/100/config?delete=unused0", "still in use (snapshot?)");
        pve.fails("POST qemu/100/snapshot?snapname=raw", "snapshot feature is not available");
        pve.ok("POST qemu/100/snapshot/one/rollback");
        let vm = pve.vm_100();
        assert_eq!((vm.running, pve.disk("scsi1").data.as_str()), (false, "first"));
        assert_eq!((vm.config.get("unused0"), vm.config["unused1"].as_str()), (None, "nfs:100/vm-100-disk-0.raw"));
        pve.fails("POST qemu/100/migrate?target=pve-02", "non-migratable snapshot exists");
    });
}

#[test]
fn ha_acts_after_its_task_and_keeps_a_vm_on_its_nodes() {
    in_both_versions(|pve| {
        pve.grow();
        pve.ok("POST /cluster/ha/resources?sid=100");
        pve.settle();
        pve.with(|cluster| cluster.held.insert("ha"));
        pve.ok("POST qemu/100/status/shutdown");
        let status = pve.ok("GET qemu/100/status/current");
        assert_eq!((&status["status"], &status["ha"]["managed"]), (&json!("running"), &json!(1)));
        pve.with(|cluster| cluster.held.clear());
        pve.settle();
        assert!(!pve.vm_100().running);
        pve.fails("DELETE qemu/100", "purge parameter not set");

        let group = "POST /cluster/ha/groups?group=east&nodes=pve-02&restricted=1";
        if pve.with(|cluster| cluster.version == Version::Pve9) {
            pve.fails(group, "migrated to rules");
            pve.ok("POST /cluster/ha/rules?rule=ha-group-east&type=node-affinity&resources=vm:100&nodes=pve-02");
        } else {
            pve.ok(group);
            pve.ok("PUT /cluster/ha/resources/vm:100?group=east");
            pve.with(|cluster| (cluster.version = Version::Pve9, cluster.ha.convert_groups()));
        }
        pve.settle();
        assert_eq!(pve.ok("GET /cluster/ha/rules/ha-group-east")["resources"], "vm:100");
        pve.ok("POST qemu/100/status/start");
        pve.settle();
        assert_eq!((pve.vm_100().running, pve.vm_100().node.as_str()), (true, "pve-02"));
    });
}

#[test]
fn a_purge_takes_the_vm_out_of_all_that_names_it() {
    in_both_versions(|pve| {
        pve.ok("POST qemu/9000/clone?newid=100");
        for (id, vmids) in [("alone", "100"), ("both", "100,9000")] {
            pve.ok(&format!("POST /cluster/backup?id={id}&vmid={vmids}&schedule=daily&prune-backups=keep-last=3"));
        }
        assert_eq!(pve.ok("GET /cluster/backup/both")["prune-backups"], json!({"keep-last": "3"}));
        assert_eq!(pve.ok("GET /cluster/backup-info/not-backed-up"), json!([]));
        pve.with(|cluster| {
            cluster.acl.push(AclEntry::new("/vms/100", "sam@pve", "VM.Console"));
            cluster.replication.insert((100, "pve-02".into()));
        });
        pve.fails("DELETE qemu/100", "replication job");
        pve.ok("DELETE qemu/100?purge=1");
        let jobs = pve.ok("GET /cluster/backup");
        assert_eq!((&jobs[0]["vmid"], &jobs[1]), (&json!("9000"), &Value::Null));
        assert!(pve.with(|cluster| cluster.acl.is_empty() && cluster.replication.is_empty()));
    });
}

#[test]
fn a_deeper_grant_replaces_what_is_inherited_and_a_pool_adds_to_it() {
    in_both_versions(|pve| {
        pve.with(|cluster| cluster.confine("VM.Allocate", "/pool/prod"));
        pve.fails("POST qemu/9000/clone?newid=100", "Permission check failed");
        pve.ok("POST qemu/9000/clone?newid=100&pool=prod");
        assert_eq!(pve.ok("GET /access/permissions?path=/vms/100")["/vms/100"]["VM.Allocate"], 0);
        pve.with(|cluster| cluster.grant("/storage", "Datastore.Audit"));
        pve.fails("PUT qemu/100/config?scsi1=local-lvm:1", "(/storage/local-lvm, Datastore.AllocateSpace)");
    });
}

#[test]
fn shared_storage_times_out_and_shows_a_clone_late() {
    in_both_versions(|pve| {
        pve.with(|cluster| {
            cluster.storages.insert("nfs".into(), Storage::new(Plugin::Nfs, "images"));
            cluster.storage_faults = vec![StorageFault::LockTimesOut, StorageFault::WorkTimesOut];
            cluster.looks_that_miss_a_clone = 1;
        });
        let clone = "POST qemu/9000/clone?newid=100&full=1&storage=nfs";
        pve.fails(clone, "cfs-lock 'storage-nfs' error: got lock request timeout");
        pve.fails(clone, "'storage-nfs'-locked command timed out");
        pve.ok(clone);
        assert_eq!(pve.with(|cluster| cluster.strays()), ["nfs:100/vm-100-disk-0.raw"]);
        pve.fails("PUT qemu/100/resize?disk=scsi0&size=4G", "volume 'nfs:100/vm-100-disk-1.raw' does not exist");
        pve.ok("PUT qemu/100/resize?disk=scsi0&size=4G");
        pve.ok("POST qemu/100/template");
        pve.ok("POST qemu/100/clone?newid=101");
        pve.fails("DELETE qemu/100", "still in use by linked cloned");
    });
}

#[test]
fn a_schedule_is_a_calendar_event_and_no_cron_line() {
    for event in ["daily", "21:00", "sat 02:30", "mon..fri 8..17,22:0/15", "*/30", "sun *-1..7 3:00", "*-*-01 00:00"] {
        assert!(is_calendar_event(event), "{event}");
    }
    for text in ["0 3 * * *", "nightly", "25:00", ""] {
        assert!(!is_calendar_event(text), "{text}");
    }
}
