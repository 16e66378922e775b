//! A server that is killed after each call of `virsh` that changes something, and steps that are taken again.

use fleetd_provision::vm::{Operation, Power, Step, Vm};

use super::Host;
use crate::harness::{read, wait_for, write};
use crate::providers::direct::Driver;

const CHANGES: &str = "*' vol-create'*|*' vol-upload'*|*' vol-delete'*|*' vol-resize'*|*define*|*blockcopy*|\
                       *snapshot-create*|*snapshot-revert*|*snapshot-delete*|*qemu-monitor-command*";
const APPLY: &[&str] = &["apply", "-y", "--allow-destroy"];

impl Host {
    /// The server's `virsh` is a script that kills the server when a countdown of calls runs out.
    fn with_countdown() -> Self {
        let host = Self::start();
        let countdown = host.fleet.path("countdown");
        write(&countdown, "-1");
        host.wrap_virsh(&format!(
            "/usr/bin/virsh \"$@\"; code=$?\ncase \"$*\" in {CHANGES}) ;; *) exit $code;; esac\n\
             left=$(cat {0}); [ $left -ge 0 ] || exit $code\necho $((left - 1)) >{0}\n\
             [ $left != 0 ] || kill -9 $PPID\nexit $code",
            countdown.display()
        ));
        host
    }

    /// Runs a command, and has the next server finish it. Returns whether the first was killed.
    fn interrupt(&mut self, command: &[&str], calls: usize) -> bool {
        let countdown = self.fleet.path("countdown");
        write(&countdown, calls.to_string());
        let mut cli = self.fleet.in_background(command);
        let has_died = || read(&countdown).starts_with('-');
        wait_for(
            "the server dies, or the work ends",
            || has_died() || cli.child.try_wait().unwrap().is_some(),
            |it| *it,
        );
        let was_killed = has_died();
        write(&countdown, "-1");
        if !was_killed {
            assert_eq!(cli.wait(), Some(0), "{}", cli.log());
            return false;
        }
        self.fleet.crash_server();
        wait_for(
            &format!("{command:?} is finished after {calls} calls"),
            || self.fleet.run(APPLY),
            |ran| ran.stdout.contains("No changes."),
        );
        true
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_server_that_is_killed_at_any_call_leaves_one_domain_and_nothing_stray() {
    let mut host = Host::with_countdown();
    for calls in 0.. {
        let mut was_killed = false;
        for (vms, volumes) in [
            ("a: {profile: bare, power: stopped, disks: {old: 8MiB}}", "cidata.iso empty vda.qcow2 vdb.qcow2"),
            (
                "a: {profile: bare, power: stopped, disk: 96MiB, disks: {new: 8MiB}}",
                "cidata.iso empty vda.qcow2 vdc.qcow2",
            ),
            ("", "empty"),
        ] {
            host.declare(vms);
            was_killed |= host.interrupt(APPLY, calls);
            wait_for(
                &format!("all is in order after {calls} calls"),
                || (host.domains().len(), host.volumes()),
                |seen| *seen == (usize::from(!vms.is_empty()), volumes.into()),
            );
        }
        std::fs::read_dir(host.fleet.path("pool"))
            .unwrap()
            .for_each(|file| std::fs::remove_file(file.unwrap().path()).unwrap());
        if !was_killed {
            return assert!(calls > 8);
        }
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_an_interrupted_move_keeps_the_disk_and_leaves_one_volume() {
    let mut host = Host::with_countdown();
    host.add_pool("other", "other");
    let declare = |host: &Host, power: &str, pool: &str| {
        host.declare(&format!(
            "a: {{profile: bare, power: {power}, disks: {{data: {{size: 8MiB, storage: {pool}}}}}}}"
        ));
    };
    declare(&host, "stopped", "default");
    host.fleet.apply();
    host.fill("a", "vdb", 7);
    let mut places = [
        ("other", ["cidata.iso empty vda.qcow2", "vdb.qcow2"]),
        ("default", ["cidata.iso empty vda.qcow2 vdb.qcow2", ""]),
    ];
    for power in ["stopped", "running"] {
        declare(&host, power, places[1].0);
        host.fleet.apply();
        for calls in 0.. {
            let (pool, volumes) = places[0];
            places.reverse();
            declare(&host, power, pool);
            let was_killed = host.interrupt(APPLY, calls);
            assert_eq!([host.volumes(), host.volumes_in("other")], volumes, "{power}, after {calls} calls");
            host.holds("a", "vdb", 7);
            if !was_killed {
                assert!(calls > 4);
                break;
            }
        }
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_an_interrupted_rebuild_keeps_the_further_disk() {
    let mut host = Host::with_countdown();
    let declare = |host: &Host, bus: &str| {
        host.declare(&format!("a: {{profile: bare, power: stopped, disks: {{data: {{size: 8MiB, bus: {bus}}}}}}}"));
    };
    declare(&host, "virtio");
    host.fleet.apply();
    host.fill("a", "vdb", 7);
    let identity = host.identity("a");
    for (calls, (bus, slot)) in [("scsi", "sde"), ("virtio", "vdb")].into_iter().cycle().enumerate() {
        host.fill("a", "vda", 1);
        declare(&host, bus);
        let was_killed = host.interrupt(&["vm", "rebuild", "-y", "a"], calls);
        assert_eq!(host.volumes(), "cidata.iso empty vda.qcow2 vdb.qcow2", "after {calls} calls");
        assert_eq!((host.domains(), host.identity("a")), (vec!["a".into()], identity.clone()));
        host.holds("a", "vda", 0);
        host.holds("a", slot, 7);
        if !was_killed {
            return assert!(calls > 6);
        }
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_an_interrupted_snapshot_or_restore_is_finished_on_all_disks() {
    let mut host = Host::with_countdown();
    host.declare("a: {profile: bare, power: stopped, disks: {data: 8MiB}}");
    host.fleet.apply();
    let slots = ["vda", "vdb"];
    for calls in 0.. {
        slots.iter().for_each(|slot| host.fill("a", slot, 1));
        let mut was_killed = host.interrupt(&["vm", "snapshot", "a", "first"], calls);
        slots.iter().for_each(|slot| assert_eq!(host.snapshots_in("a", slot), ["first"], "after {calls} calls"));
        slots.iter().for_each(|slot| host.fill("a", slot, 2));
        was_killed |= host.interrupt(&["vm", "restore", "-y", "a", "first"], calls);
        slots.iter().for_each(|slot| host.holds("a", slot, 1));
        was_killed |= host.interrupt(&["vm", "snapshot", "--delete", "-y", "a", "first"], calls);
        assert!(slots.iter().all(|slot| host.snapshots_in("a", slot).is_empty()), "after {calls} calls");
        assert_eq!((host.domains(), host.virsh("snapshot-list a").stdout.trim()), (vec!["a".into()], ""));
        if !was_killed {
            return assert!(calls > 6);
        }
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_each_step_can_be_taken_again_with_or_without_what_it_noted() {
    let host = Host::start();
    host.qemu_img(&format!("create -q -f qcow2 {} 64M", host.fleet.path("pool/gold.qcow2").display()));
    let site = format!("libvirt: {{uri: '{}', emulate: true}}", host.uri);
    let driver = Driver::new(&site, "template: gold, memory: 128MiB, tpm: true, disks: {data: 8MiB}");
    let operate = |operation: Operation, vm: &mut Vm| {
        let mut input = driver.input(vm, Power::Stopped, true);
        input.snapshot.name = "first".into();
        input.dropped.tpm = operation == Operation::Reinstall;
        for &step in operation.steps() {
            driver.take(step, &mut vm.clone(), &input).unwrap();
            driver.take(step, vm, &input).unwrap();
            driver.take(step, vm, &input).unwrap();
        }
    };
    let mut vm = driver.planned_vm();
    operate(Operation::Create, &mut vm);
    host.fill("a", "vdb", 1);
    operate(Operation::Snapshot, &mut vm);
    host.fill("a", "vdb", 2);
    operate(Operation::Restore, &mut vm);
    assert_eq!(host.snapshots_in("a", "vdb"), ["first"]);

    // The first new system gets no further than its first-boot data.
    operate(Operation::Reinstall, &mut vm);
    vm = vm.with_new_system(vm.spec.clone());
    driver.take(Step::Seed, &mut vm.clone(), &driver.input(&vm, Power::Stopped, true)).unwrap();
    operate(Operation::Reinstall, &mut vm);
    vm = vm.with_new_system(vm.spec.clone());
    operate(Operation::Create, &mut vm);
    assert_eq!(host.volumes(), "cidata.iso gold.qcow2 vda.qcow2 vdb.qcow2");
    host.holds("a", "vdb", 1);

    let remains = |vm: &Vm| driver.runtime.block_on(driver.provider.remains(vm)).unwrap();
    assert_eq!(remains(&vm).len(), 4, "the domain, and three volumes");
    operate(Operation::Destroy, &mut vm);
    assert_eq!((remains(&vm), host.volumes()), (Vec::new(), "gold.qcow2".into()));
}
