//! What the server relies on from any provider. libvirt's turn is in `lab/libvirt`.

use fleetd_provision::providers::Verdict;
use fleetd_provision::vm::{Operation, Power};
use tempfile::TempDir;

use super::direct::{Driver, stand_in};

pub fn check(site: &str, vm_fields: &str) {
    take_through_its_life(&Driver::new(site, vm_fields));
}

/// Every step is taken twice.
fn take_through_its_life(driver: &Driver) {
    let mut vm = driver.planned_vm();
    let report = driver.runtime.block_on(driver.provider.examine(&[&vm.spec], &[]));
    assert_eq!(report.findings.iter().find(|finding| finding.verdict == Verdict::Failed), None);
    assert_eq!(driver.power_of(&vm), None, "looking makes nothing");
    let guests = || driver.runtime.block_on(driver.provider.guests()).unwrap();
    let guests_before = guests().len();

    let on = driver.input(&vm, Power::Running, false);
    driver.operate(Operation::Create, &mut vm, &on);
    assert_eq!(driver.power_of(&vm), Some(Power::Running));
    assert!(vm.uuid.is_some() || vm.guest_id.is_some(), "it can be told from a copy");
    assert!(guests().len() <= guests_before + 1, "a step that is repeated makes no second VM");
    let plan = driver.plan(Some(&vm));
    assert_eq!((plan.operation, plan.changes), (None, Vec::new()), "what was made is what was declared");

    let created = vm.clone();
    let off = driver.input(&vm, Power::Stopped, true);
    driver.operate(Operation::Switch, &mut vm, &off);
    assert_eq!(driver.power_of(&vm), Some(Power::Stopped));
    assert_eq!(driver.plan(Some(&vm)).operation, Some(Operation::Update), "the plan sees that it is off");
    driver.operate(Operation::Update, &mut vm, &on);
    assert_eq!(driver.power_of(&vm), Some(Power::Running));

    driver.operate(Operation::Reboot, &mut vm, &driver.input(&created, Power::Running, true));
    assert_eq!(driver.power_of(&vm), Some(Power::Running));
    driver.operate(Operation::Tidy, &mut vm, &on);
    assert!(!vm.has_media);
    assert_eq!((vm.guest_id, &vm.uuid), (created.guest_id, &created.uuid), "it is the same VM throughout");

    driver.operate(Operation::Destroy, &mut vm, &off);
    assert_eq!(driver.power_of(&vm), None);
    assert_eq!(guests().len(), guests_before);
}

#[test]
fn proxmox_keeps_the_contract() {
    let folder = TempDir::new().unwrap();
    let (_proxmox, site) = stand_in(&folder);
    check(&site, "template: debian-12, cores: 2, memory: 1GiB");
}

#[test]
fn proxmox_keeps_the_contract_for_a_container() {
    let folder = TempDir::new().unwrap();
    let (_proxmox, site) = stand_in(&folder);
    let fields = "template: debian-13-standard, cores: 2, memory: 1GiB, network: lan, mounts: {/srv: 1GiB}";
    take_through_its_life(&Driver::of_container(&site.replace("{url", "{storage: local-lvm, url"), fields));
}

#[test]
fn local_keeps_the_contract() {
    check("local: {}", "");
}
