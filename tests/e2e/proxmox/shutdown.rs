//! A guest is waited for while it shuts down, and loses its power only when that is asked for.

use fleetd_provision::vm::{Operation, Power, Step};
use tempfile::TempDir;

use crate::harness::site::Site;
use crate::harness::wait_for;
use crate::providers::direct::{Driver, stand_in};

fn running_vm(fields: &str) -> Site {
    let site = Site::start();
    site.declare(&format!("db: {{profile: bare, {fields}}}"));
    site.fleet.apply();
    site
}

fn power_cuts(site: &Site) -> Vec<u32> {
    site.proxmox.with(|cluster| cluster.power_cuts.clone())
}

#[test]
fn a_guest_that_needs_over_a_minute_is_waited_for() {
    let site = running_vm("");
    site.proxmox.with(|cluster| cluster.shutdown_seconds.insert(100, 90));
    site.fleet.ok(&["vm", "stop", "db"]);
    assert!(!site.vm(100).running);
    assert!(power_cuts(&site).is_empty());
}

#[test]
fn a_guest_that_outlasts_its_timeout_keeps_running_until_it_is_given_longer() {
    let site = running_vm("shutdown_timeout: 20s");
    site.proxmox.with(|cluster| cluster.shutdown_seconds.insert(100, 30));
    for command in ["stop", "reboot"] {
        site.writes();
        let failed = site.fleet.run(&["vm", command, "db"]);
        failed.exits(1).says("did not shut down within 20s").says("`fleetd vm stop --force db`");
        assert!(site.vm(100).running);
        let requests = site.writes().iter().filter(|write| write.ends_with("/status/shutdown")).count();
        assert_eq!(requests, 1, "a guest that has had its time is not given it again");
    }

    site.declare("db: {profile: bare, shutdown_timeout: 40s}");
    site.fleet.apply();
    site.fleet.ok(&["vm", "stop", "db"]);
    assert!(!site.vm(100).running);
    assert!(power_cuts(&site).is_empty());
}

#[test]
fn a_new_timeout_takes_effect_with_no_change_to_the_vm() {
    let site = running_vm("");
    site.declare("db: {profile: bare, shutdown_timeout: 3s}");
    site.writes();
    site.fleet.apply();
    assert!(site.writes().is_empty());

    site.proxmox.with(|cluster| cluster.stubborn.insert(100));
    site.fleet.run(&["vm", "stop", "db"]).exits(1).says("within 3s");
}

#[test]
fn a_restarted_server_waits_for_the_shutdown_that_it_began() {
    let mut site = running_vm("shutdown_timeout: 1h");
    site.proxmox.with(|cluster| cluster.stubborn.insert(100));
    let mut stop = site.fleet.in_background(&["vm", "stop", "db"]);
    let is_awaited = || site.proxmox.with(|cluster| cluster.awaited_shutdowns.contains(&100));
    wait_for("the guest is asked to shut down", is_awaited, |is_awaited| *is_awaited);

    site.writes();
    site.fleet.crash_server();
    let requests = || site.proxmox.with(|cluster| cluster.requests.clone());
    wait_for("the server looks for its task", requests, |all| all.iter().any(|request| request.ends_with("/tasks")));
    assert!(site.writes().is_empty());

    site.proxmox.with(|cluster| cluster.stubborn.clear());
    assert_eq!(stop.wait(), Some(0), "{}", stop.log());
    assert!(!site.vm(100).running);
    assert!(power_cuts(&site).is_empty());
}

#[test]
fn force_cuts_the_power_even_while_a_shutdown_is_awaited() {
    let site = running_vm("shutdown_timeout: 1h");
    site.proxmox.with(|cluster| cluster.stubborn.insert(100));
    site.fleet.ok(&["vm", "stop", "--force", "db"]).says("db: stopped");
    assert_eq!(power_cuts(&site), [100]);

    site.fleet.ok(&["vm", "start", "db"]);
    let _patient_stop = site.fleet.in_background(&["vm", "stop", "db"]);
    let is_awaited = || site.proxmox.with(|cluster| cluster.awaited_shutdowns.contains(&100));
    wait_for("the guest is asked to shut down", is_awaited, |is_awaited| *is_awaited);
    site.fleet.ok(&["vm", "stop", "--force", "--timeout=20s", "db"]);
    assert_eq!(power_cuts(&site), [100, 100]);
    assert!(!site.vm(100).running);
}

#[test]
fn a_vm_whose_disks_are_erased_is_not_waited_for() {
    let site = running_vm("shutdown_timeout: 1h");
    site.proxmox.with(|cluster| cluster.stubborn.insert(100));
    site.fleet.ok(&["vm", "rebuild", "-y", "db"]);
    site.fleet.ok(&["destroy", "-y", "db"]);
    assert_eq!(power_cuts(&site), [100, 100]);
    assert!(!site.writes().iter().any(|write| write.ends_with("/status/shutdown")));
}

#[test]
fn force_gets_past_a_shutdown_that_is_still_waiting() {
    let folder = TempDir::new().unwrap();
    let (proxmox, site) = stand_in(&folder);
    let driver = Driver::new(&site, "template: debian-12, shutdown_timeout: 1h");
    let mut vm = driver.planned_vm();
    let on = driver.input(&vm, Power::Running, false);
    driver.operate(Operation::Create, &mut vm, &on);
    proxmox.with(|cluster| cluster.stubborn.insert(100));

    std::thread::scope(|scope| {
        let patient =
            scope.spawn(|| driver.take(Step::Stop, &mut vm.clone(), &driver.input(&vm, Power::Stopped, false)));
        let is_awaited = || proxmox.with(|cluster| cluster.awaited_shutdowns.contains(&100));
        wait_for("the guest is asked to shut down", is_awaited, |is_awaited| *is_awaited);

        driver.take(Step::Power, &mut vm.clone(), &driver.input(&vm, Power::Stopped, true)).unwrap();
        assert!(patient.join().unwrap().unwrap_err().to_string().contains("received interrupt"));
    });
    assert_eq!(driver.power_of(&vm), Some(Power::Stopped));
    assert_eq!(proxmox.with(|cluster| cluster.power_cuts.clone()), [100]);
}
