//! Rebuilds, snapshots, moves, HA and backups, each cut short at every request that it makes to Proxmox in turn.
//!
//! Proxmox does what the request asks, and its answer is lost with all that the step had learned, as in a crash. No server
//! takes part, which makes it quick; `interruptions.rs` kills a real one.

use std::time::Duration;

use fleetd_provision::providers::StepInput;
use fleetd_provision::vm::{BackupJob, Bus, Dropped, Ha, Operation, Power, Snapshot, Vm, VmSpec};
use proxmox_stand_in::{Effect, StandIn, Version};
use tempfile::TempDir;

use super::cluster::add_nodes;
use crate::providers::direct::{Driver, stand_in};

struct Bench {
    proxmox: StandIn,
    driver: Driver,
    vm: Vm,
    _folder: TempDir,
}

impl Bench {
    fn new(version: Version, node: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let (proxmox, site) = stand_in(&folder);
        proxmox.with(|cluster| {
            add_nodes(cluster);
            (cluster.version, cluster.task_time, cluster.ha.delay) = (version, Duration::ZERO, Duration::ZERO);
        });
        let site = site.replace("{url", "{storage: ceph, iso_storage: cephfs, url");
        let driver =
            Driver::new(&site, &format!("template: debian-12, node: {node}, firmware: uefi, disks: {{data: 1G}}"));
        let mut vm = driver.planned_vm();
        let input = driver.input(&vm, Power::Running, true);
        driver.operate(Operation::Create, &mut vm, &input);
        driver.operate(Operation::Tidy, &mut vm, &input);
        proxmox.with(|cluster| cluster.write_disk(100, "scsi1", "rows"));
        Self { proxmox, driver, vm, _folder: folder }
    }

    fn input(&self) -> StepInput {
        let snapshot = Snapshot { name: "first".into(), ..Snapshot::default() };
        StepInput { snapshot, ..self.driver.input(&self.vm, Power::Running, true) }
    }

    fn operate(&mut self, operation: Operation, input: StepInput) {
        let taken = self.driver.operate_despite_failures(operation, &mut self.vm, &input);
        taken.unwrap_or_else(|error| panic!("{error}\n{:#?}", self.proxmox.with(|cluster| cluster.vms.clone())));
    }

    fn change(&mut self, edit: impl FnOnce(&mut VmSpec)) {
        let mut spec = self.vm.spec.clone();
        edit(&mut spec);
        let dropped = Dropped::default().between(&self.vm.spec, &spec);
        self.vm = self.vm.clone().with_spec(spec);
        self.operate(Operation::Update, StepInput { dropped, ..self.input() });
    }

    /// Does the work again and again, and cuts it short one request later each time. Gives the number of requests.
    fn in_turn(&mut self, mut work: impl FnMut(&mut Self)) -> usize {
        for request in 0.. {
            self.proxmox.with(|cluster| cluster.tripwire = Some((request, Effect::LoseAnswer)));
            work(self);
            if self.proxmox.with(|cluster| cluster.tripwire.take().is_some()) {
                return request;
            }
            self.assert_is_whole(request);
        }
        unreachable!()
    }

    fn assert_is_whole(&self, request: usize) {
        let slot = self.vm.spec.disks["data"].slot.as_ref().unwrap();
        self.proxmox.with(|cluster| {
            let (vm, place) = (&cluster.vms[&100], format!("after request {request}: {:#?}", cluster.vms));
            assert_eq!(Vec::from_iter(cluster.vms.keys().copied()), [100, 9000], "{place}");
            assert_eq!(cluster.disk(100, slot).map(|disk| disk.data).as_deref(), Some("rows"), "{place}");
            let disks =
                cluster.volumes().into_iter().filter(|volume| volume.contains("vm-") && volume.contains("-disk-"));
            assert_eq!((disks.count(), cluster.strays()), (3, vec![]), "{place}");
            assert!(
                vm.running && vm.pending.is_empty() && vm.config.keys().all(|key| !key.starts_with("unused")),
                "{place}"
            );
        });
    }
}

fn rebuild_onto_the_other_bus(bench: &mut Bench) {
    bench.proxmox.with(|cluster| cluster.write_disk(100, "scsi0", "old system"));
    bench.operate(Operation::Reinstall, bench.input());
    let mut spec = bench.vm.spec.clone();
    let disk = spec.disks.get_mut("data").unwrap();
    let bus = if disk.slot.as_deref() == Some("scsi1") { Bus::Virtio } else { Bus::Scsi };
    (disk.options.bus, disk.slot) = (Some(bus), Some(format!("{bus}1")));
    bench.vm = bench.vm.with_new_system(spec);
    bench.operate(Operation::Create, bench.input());
    assert_eq!(bench.proxmox.with(|cluster| cluster.disk(100, "scsi0")).unwrap().data, "");
}

#[test]
fn a_rebuild_keeps_the_disk() {
    assert!(Bench::new(Version::Pve8, "pve-01").in_turn(rebuild_onto_the_other_bus) > 50);
}

#[test]
#[ignore = "takes minutes: run tests/lab/run slow"]
fn slow_a_rebuild_from_a_template_on_another_node_leaves_no_copy() {
    assert!(Bench::new(Version::Pve9, "pve-02").in_turn(rebuild_onto_the_other_bus) > 80);
}

#[test]
fn a_snapshot_is_taken_restored_and_deleted() {
    let requests = Bench::new(Version::Pve9, "pve-01").in_turn(|bench| {
        bench.operate(Operation::Snapshot, bench.input());
        bench.proxmox.with(|cluster| cluster.write_disk(100, "scsi1", "a mistake"));
        bench.operate(Operation::Restore, bench.input());
        bench.operate(Operation::DeleteSnapshot, bench.input());
        assert!(bench.proxmox.with(|cluster| cluster.vms[&100].snapshots.is_empty()));
    });
    assert!(requests > 30);
}

#[test]
fn a_disk_and_then_its_vm_are_moved() {
    let requests = Bench::new(Version::Pve8, "pve-01").in_turn(|bench| {
        let is_home = bench.vm.node.as_deref() == Some("pve-01");
        let (storage, node) = if is_home { ("local-lvm", "pve-02") } else { ("ceph", "pve-01") };
        bench.change(|spec| spec.disks.get_mut("data").unwrap().options.storage = Some(storage.into()));
        bench.operate(Operation::Migrate, StepInput { destination: Some(node.into()), ..bench.input() });
        let vm = bench.proxmox.with(|cluster| cluster.vms[&100].clone());
        assert!(vm.node == node && vm.config["scsi1"].starts_with(storage), "{vm:?}");
    });
    assert!(requests > 15);
}

#[test]
fn a_vm_joins_and_leaves_ha_and_a_backup_job() {
    for version in [Version::Pve8, Version::Pve9] {
        let requests = Bench::new(version, "pve-01").in_turn(|bench| {
            let counts = |bench: &Bench| {
                bench
                    .proxmox
                    .with(|it| [it.ha.resources.len(), it.ha.groups.len() + it.ha.rules.len(), it.backup_jobs.len()])
            };
            let (schedule, storage, mode) = ("02:30".into(), "backups".into(), "snapshot".into());
            let job = BackupJob { schedule, storage, mode, is_enabled: true, ..BackupJob::default() };
            let ha = Ha { nodes: ["pve-01".into()].into(), ..Ha::default() };
            bench.change(|spec| (spec.ha, spec.backups) = (Some(ha), [("nightly".into(), job)].into()));
            assert_eq!(counts(bench), [1; 3]);
            bench.change(|spec| (spec.ha, spec.backups) = Default::default());
            assert_eq!(counts(bench), [0; 3]);
        });
        assert!(requests > 25);
    }
}
