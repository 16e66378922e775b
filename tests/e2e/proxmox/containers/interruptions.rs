//! Each operation on a container, cut short at every request that it makes in turn.
//!
//! Proxmox does what the request asks, and its answer is lost with all that the step had learned, as in a crash.

use std::time::Duration;

use fleetd_provision::providers::StepInput;
use fleetd_provision::vm::{Addressing, BackupJob, Disk, Dropped, Ha, Operation, Power, Snapshot, Vm, VmSpec};
use fleetd_shared::units::{GIB, Size};
use proxmox_stand_in::{Effect, Plugin, StandIn, Storage};
use tempfile::TempDir;

use super::super::cluster::add_nodes;
use super::{assert_is_closed, quick};
use crate::harness::site::Site;
use crate::providers::direct::{Driver, stand_in};
use crate::proxmox::interruptions::kill_the_server;

struct Bench {
    proxmox: StandIn,
    driver: Driver,
    vm: Vm,
    _folder: TempDir,
}

impl Bench {
    /// The container is yet to be made.
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let (proxmox, site) = stand_in(&folder);
        proxmox.with(|cluster| {
            add_nodes(cluster);
            cluster.storages.insert("ceph".into(), Storage::new(Plugin::Rbd, "images,rootdir"));
            (cluster.task_time, cluster.ha.delay) = (Duration::ZERO, Duration::ZERO);
        });
        let site = site.replace("{url", "{storage: ceph, url");
        let fields = "template: debian-13-standard, node: pve-01, network: lan, ip: 192.0.2.7, mounts: {/srv: 1G}";
        let driver = Driver::of_container(&site, fields);
        Self { vm: driver.planned_vm(), proxmox, driver, _folder: folder }
    }

    fn made() -> Self {
        let mut bench = Self::new();
        bench.create();
        bench
    }

    fn create(&mut self) {
        // A plan changes nothing, and is not tried again.
        let tripwire = self.proxmox.with(|cluster| cluster.tripwire.take());
        self.vm = self.driver.planned_vm();
        self.proxmox.with(|cluster| cluster.tripwire = tripwire);
        self.operate(Operation::Create, self.input());
        self.proxmox.with(|cluster| cluster.write_disk(100, "mp0", "rows"));
    }

    fn input(&self) -> StepInput {
        let snapshot = Snapshot { name: "first".into(), ..Snapshot::default() };
        StepInput { snapshot, ..self.driver.input(&self.vm, Power::Running, false) }
    }

    fn operate(&mut self, operation: Operation, input: StepInput) {
        let input = StepInput { restarts: operation == Operation::Reboot, ..input };
        let taken = self.driver.operate_despite_failures(operation, &mut self.vm, &input);
        taken.unwrap_or_else(|error| panic!("{error}\n{:#?}", self.proxmox.with(|cluster| cluster.containers.clone())));
    }

    fn change(&mut self, destination: Option<&str>, edit: impl FnOnce(&mut VmSpec)) {
        let mut spec = self.vm.spec.clone();
        edit(&mut spec);
        let dropped = Dropped::default().between(&self.vm.spec, &spec);
        self.vm = self.vm.clone().with_spec(spec);
        self.operate(
            Operation::Reboot,
            StepInput { dropped, destination: destination.map(String::from), ..self.input() },
        );
    }

    /// Does the work again and again, and cuts it short one request later each time. Gives the number of requests.
    fn in_turn(&mut self, stride: usize, mut work: impl FnMut(&mut Self)) -> usize {
        for request in (0..).step_by(stride) {
            self.proxmox.with(|cluster| cluster.tripwire = Some((request, Effect::LoseAnswer)));
            work(self);
            let was_reached = self.proxmox.with(|cluster| cluster.tripwire.take().is_none());
            self.assert_is_whole(request);
            if !was_reached {
                return request;
            }
        }
        unreachable!()
    }

    fn assert_is_whole(&self, request: usize) {
        self.proxmox.with(|cluster| {
            let place = format!("after request {request}: {:#?}", cluster.containers);
            assert_eq!(Vec::from_iter(cluster.containers.keys().copied()), [100], "{place}");
            assert_eq!(cluster.disk(100, "mp0").map(|disk| disk.data).as_deref(), Some("rows"), "{place}");
            let volumes =
                cluster.volumes().into_iter().filter(|volume| volume.contains(":vm-") && volume.contains("-disk-"));
            assert_eq!((volumes.count(), cluster.strays()), (2, vec![]), "{place}");
            let container = &cluster.containers[&100];
            let is_left =
                |key: &String| ["unused", "cmode", "lock", "mp255"].iter().any(|start| key.starts_with(start));
            assert!(
                container.running && container.pending.is_empty() && !container.config.keys().any(is_left),
                "{place}"
            );
            assert!(!cluster.has_console(100) && !container.config["description"].contains("erasing"), "{place}");
        });
    }
}

fn destroy_and_create(bench: &mut Bench) {
    bench.operate(Operation::Destroy, bench.input());
    assert!(bench.proxmox.with(|cluster| cluster.containers.is_empty()));
    bench.create();
}

fn rebuild(bench: &mut Bench) {
    bench.proxmox.with(|cluster| cluster.write_disk(100, "rootfs", "old system"));
    bench.operate(Operation::Reinstall, bench.input());
    bench.vm = bench.vm.with_new_system(bench.vm.spec.clone());
    bench.operate(Operation::Create, bench.input());
    assert_eq!(bench.proxmox.with(|cluster| cluster.disk(100, "rootfs")).unwrap().data, "");
}

fn with_logs(spec: &mut VmSpec) {
    spec.disks.insert("/var/log".into(), Disk { slot: Some("/var/log".into()), ..Disk::of_size(Size(GIB)) });
}

/// Its volume grows and changes storages, another comes and goes, and it gets another address on another node.
fn change_and_move(bench: &mut Bench) {
    let is_home = bench.vm.node.as_deref() == Some("pve-01");
    let (storage, node, address) =
        if is_home { ("local-lvm", "pve-02", "192.0.2.8/24") } else { ("ceph", "pve-01", "192.0.2.7/24") };
    bench.change(None, with_logs);
    bench.change(Some(node), |spec| {
        spec.disks.remove("/var/log");
        let volume = spec.disks.get_mut("/srv").unwrap();
        (volume.size.0, volume.options.storage) = (volume.size.0 + GIB, Some(storage.into()));
        spec.nics[0].addressing = Addressing::Static(address.parse().unwrap());
    });
    let container = bench.proxmox.with(|cluster| cluster.containers[&100].clone());
    let size = format!("size={}G", bench.vm.spec.disks["/srv"].size.0 / GIB);
    let volume = &container.config["mp0"];
    assert!(volume.starts_with(storage) && volume.contains(&size), "{container:#?}");
    assert!(container.node == node && container.config["net0"].contains(address), "{container:#?}");
}

/// A volume that is newer than the snapshot stays attached.
fn snapshot_and_restore(bench: &mut Bench) {
    bench.operate(Operation::Snapshot, bench.input());
    bench.change(None, with_logs);
    bench.proxmox.with(|cluster| {
        [("mp0", "a mistake"), ("mp1", "logs")].map(|(slot, data)| cluster.write_disk(100, slot, data))
    });
    bench.operate(Operation::Restore, bench.input());
    assert_eq!(bench.proxmox.with(|cluster| cluster.disk(100, "mp1")).unwrap().data, "logs");
    bench.operate(Operation::DeleteSnapshot, bench.input());
    bench.change(None, |spec| drop(spec.disks.remove("/var/log")));
}

fn join_and_leave_ha_and_a_backup_job(bench: &mut Bench) {
    let counts = |bench: &Bench| bench.proxmox.with(|it| [it.ha.resources.len(), it.backup_jobs.len()]);
    let (schedule, storage, mode) = ("02:30".into(), "backups".into(), "snapshot".into());
    let job = BackupJob { schedule, storage, mode, is_enabled: true, ..BackupJob::default() };
    bench.change(None, |spec| (spec.ha, spec.backups) = (Some(Ha::default()), [("nightly".into(), job)].into()));
    assert_eq!(counts(bench), [1; 2]);
    bench.change(None, |spec| (spec.ha, spec.backups) = Default::default());
    assert_eq!(counts(bench), [0; 2]);
}

fn each_operation_in_turn(stride: usize) {
    for work in [destroy_and_create, rebuild, change_and_move, snapshot_and_restore, join_and_leave_ha_and_a_backup_job]
    {
        let requests = Bench::made().in_turn(stride, work);
        assert!(requests > 50, "{requests}");
    }
}

#[test]
fn an_operation_that_is_cut_short_leaves_one_container_with_its_data() {
    each_operation_in_turn(23);
}

#[test]
#[ignore = "takes minutes: run tests/lab/run slow"]
fn slow_an_operation_that_is_cut_short_at_any_request_leaves_one_container_with_its_data() {
    each_operation_in_turn(1);
}

#[test]
#[ignore = "takes minutes: run tests/lab/run slow"]
fn slow_a_server_that_is_killed_leaves_one_container_and_no_open_console() {
    let mut site = quick(Site::start());
    let small = "a: {profile: ct, mounts: {/srv: 1G, /old: 1G}}";
    let changed = "a: {profile: ct, cores: 2, ip: 192.0.2.8, mounts: {/srv: 2G, /new: 1G}}";
    let round: [(&str, &[&str]); 4] = [
        (small, super::WITH_RESTARTS),
        (changed, super::WITH_RESTARTS),
        (changed, &["vm", "rebuild", "-y", "a"]),
        ("", super::WITH_RESTARTS),
    ];
    for request in (0..).step_by(3) {
        let mut was_reached = false;
        for (declared, command) in round {
            site.declare_containers(declared);
            site.proxmox.with(|cluster| cluster.tripwire = Some((request, Effect::Hang)));
            kill_the_server(&mut site, command);
            was_reached |= site.proxmox.with(|cluster| cluster.tripwire.take().is_none());
            site.fleet.ok(super::WITH_RESTARTS);
            site.fleet.ok(&["plan", "--check"]);
            let containers = usize::from(!declared.is_empty());
            let volumes =
                site.volumes().into_iter().filter(|volume| volume.contains(":vm-") && volume.contains("-disk-"));
            assert_eq!(
                (site.container_ids().len(), volumes.count()),
                (containers, 3 * containers),
                "{request} of {command:?}"
            );
            site.container_ids().into_iter().for_each(|vmid| assert_is_closed(&site, vmid));
        }
        if !was_reached {
            return assert!(request > 80, "{request}");
        }
    }
}
