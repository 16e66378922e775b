//! A VM's steps and its runs happen in one order, and `status` says what it is waiting for.

use proxmox_stand_in::{Effect, Fault};
use serde_json::json;

use crate::harness::site::Site;
use crate::harness::{column, read, until, wait_for, write};

/// A running VM with an agent, and no states yet.
fn running_vm() -> Site {
    let site = Site::start();
    declare(&site, "");
    site.fleet.write_states("");
    site.fleet.apply();
    site.writes();
    site
}

fn declare(site: &Site, fields: &str) {
    site.declare(&format!("db: {{profile: auto, shutdown_timeout: 1h, {fields}}}"));
}

fn guest_log(site: &Site) -> String {
    read(&site.fleet.path("guests/100/log"))
}

/// A state that logs its start and its end, and between them waits for `let_the_run_end`.
fn write_a_slow_state(site: &Site) {
    site.fleet
        .write_states(&format!("slow: {{cmd.run: [name: 'echo begun >>log; {}; echo ended >>log']}}", until("go")));
}

fn wait_for_the_run_to_begin(site: &Site) {
    wait_for("the run has begun", || guest_log(site), |log| log == "begun\n");
}

fn let_the_run_end(site: &Site) {
    write(&site.fleet.path("guests/100/go"), "");
}

/// The changes of power since the last look at the stand-in's writes, like `100 shutdown`.
fn switches(site: &Site) -> Vec<String> {
    let switch = |write: &String| {
        let (_, path) = write.split_once("/qemu/")?;
        let (vmid, action) = path.split_once("/status/")?;
        Some(format!("{vmid} {action}"))
    };
    site.writes().iter().filter_map(switch).collect()
}

#[test]
fn a_disk_is_there_before_the_state_that_needs_it() {
    let site = running_vm();
    declare(&site, "disks: {data: 1G}");
    site.fleet.write_states("mount: {cmd.run: [name: 'echo mounted >>log']}");
    site.proxmox.with(|cluster| cluster.held.insert("qmconfig"));
    let mut apply = site.fleet.in_background(&["apply", "-y"]);
    wait_for("the disk is being added", || site.writes(), |writes| writes.iter().any(|it| it.ends_with("/config")));
    site.fleet.ok(&["call", "db", "test.ping"]);
    assert_eq!(site.fleet.jobs_of("db", "apply").len(), 0);
    assert_eq!(guest_log(&site), "");

    site.proxmox.with(|cluster| cluster.held.clear());
    assert_eq!(apply.wait(), Some(0), "{}", apply.log());
    assert!(site.vm(100).config.contains_key("scsi1"));
    assert_eq!(guest_log(&site), "mounted\n");
}

#[test]
fn a_vm_that_is_to_be_stopped_gets_its_states_first() {
    let site = running_vm();
    declare(&site, "power: stopped");
    write_a_slow_state(&site);
    let mut apply = site.fleet.in_background(&["apply", "-y"]);
    wait_for_the_run_to_begin(&site);
    site.fleet.ok(&["call", "db", "test.ping"]);
    assert_eq!(switches(&site), [""; 0]);

    let_the_run_end(&site);
    assert_eq!(apply.wait(), Some(0), "{}", apply.log());
    assert_eq!(switches(&site), ["100 shutdown"]);
    assert_eq!(column(&site.fleet.jobs_of("db", "apply").into(), "succeeded"), json!([1]));
}

#[test]
fn states_wait_for_the_reboot_that_the_same_change_needs() {
    let site = running_vm();
    declare(&site, "memory: 3GiB");
    site.fleet.write_states("tune: {cmd.run: [name: 'echo tuned >>log']}");
    site.proxmox.with(|cluster| cluster.stubborn.insert(100));
    let mut apply = site.fleet.in_background(&["apply", "-y", "--reboot"]);
    let is_awaited = || site.proxmox.with(|cluster| cluster.awaited_shutdowns.contains(&100));
    wait_for("the guest is asked to shut down", is_awaited, |is_awaited| *is_awaited);
    site.fleet.ok(&["call", "db", "test.ping"]);
    assert_eq!(guest_log(&site), "");

    site.proxmox.with(|cluster| cluster.stubborn.clear());
    assert_eq!(apply.wait(), Some(0), "{}", apply.log());
    assert_eq!(site.vm(100).config["memory"], "3072");
    assert_eq!(guest_log(&site), "tuned\n", "one run serves the boot and the apply");
}

#[test]
fn a_stop_waits_for_the_run_in_progress() {
    let site = running_vm();
    write_a_slow_state(&site);
    let _apply = site.fleet.in_background(&["apply", "-y"]);
    wait_for_the_run_to_begin(&site);
    let mut stop = site.fleet.in_background(&["vm", "stop", "db"]);
    wait_for("the order is taken", || site.fleet.ok(&["audit", "db"]).stdout, |audit| audit.contains("stop"));
    site.fleet.ok(&["call", "db", "test.ping"]);
    assert_eq!(switches(&site), [""; 0]);

    let_the_run_end(&site);
    assert_eq!(stop.wait(), Some(0), "{}", stop.log());
    assert_eq!(switches(&site), ["100 shutdown"]);
    assert_eq!(column(&site.fleet.jobs_of("db", "apply").into(), "succeeded"), json!([1]));
}

#[test]
fn a_forced_stop_does_not_wait_for_the_run() {
    let site = running_vm();
    write_a_slow_state(&site);
    let _apply = site.fleet.in_background(&["apply", "-y"]);
    wait_for_the_run_to_begin(&site);
    site.fleet.ok(&["vm", "stop", "--force", "--timeout=30s", "db"]);
    assert_eq!(switches(&site), ["100 stop"]);
    assert_eq!(guest_log(&site), "begun\n");
    let_the_run_end(&site);
}

#[test]
fn a_pending_reboot_is_shown_until_reboot_has_restarted_each_vm_in_turn() {
    let site = Site::start();
    let fleet = &site.fleet;
    site.declare("vm-[1:3]: {profile: auto}");
    fleet.apply();
    site.declare("vm-[1:3]: {profile: auto, cores: 2}");
    fleet.apply();
    assert_eq!(column(&fleet.json(&["status"]), "pending_reboot"), json!([["cores"], ["cores"], ["cores"]]));
    fleet.ok(&["status"]).says("a reboot is pending for: cores");

    site.writes();
    fleet.run(&["reboot", "*"]).exits(2).says("pass -y");
    fleet.ok(&["reboot", "*", "-y"]);
    let vmids = column(&column(&fleet.json(&["status"]), "vm"), "vmid");
    let in_turn =
        vmids.as_array().unwrap().iter().flat_map(|vmid| [format!("{vmid} shutdown"), format!("{vmid} start")]);
    assert_eq!(switches(&site), in_turn.collect::<Vec<_>>());
    assert_eq!(column(&fleet.rollout()["machines"], "batch"), json!([1, 2, 3]));
    assert_eq!(column(&fleet.json(&["status"]), "pending_reboot"), json!([[], [], []]));
}

#[test]
fn a_create_that_waits_for_an_unreachable_proxmox_says_why() {
    let site = Site::start();
    declare(&site, "");
    site.proxmox.with(|cluster| cluster.held.insert("qmclone"));
    let mut apply = site.fleet.in_background(&["apply", "-y"]);
    wait_for("it is cloning", || site.writes(), |writes| writes.iter().any(|write| write.ends_with("/clone")));

    let outage =
        Fault { request: String::new(), times: usize::MAX, effect: Effect::Refuse(595, "No route to host".into()) };
    site.proxmox.with(|cluster| cluster.faults.push(outage));
    apply.wait_to_say("No route to host");
    let status = site.fleet.status("db");
    assert_eq!(status["stage"], "cloning");
    assert!(status["detail"].as_str().unwrap().contains("No route to host"), "{status:#}");

    site.proxmox.with(|cluster| {
        cluster.faults.clear();
        cluster.held.clear();
    });
    assert_eq!(apply.wait(), Some(0), "{}", apply.log());
    assert_eq!(site.vmids(), [100]);
    site.fleet.ok(&["status"]).never_says("No route to host");
}
