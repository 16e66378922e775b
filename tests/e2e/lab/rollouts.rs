//! Rollouts on three real guests, each with a web server under systemd.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::shell;
use crate::harness::site::Site;
use crate::harness::{Ran, TestFleet, column, wait_for};
use crate::rollouts::service::progress;

pub const GUESTS: [&str; 3] = ["web-1", "web-2", "web-3"];

pub const SERVE: &str = "exec python3 -m http.server 8080";
/// systemd reports the service as started, so the states succeed.
pub const SERVE_ON_THE_WRONG_PORT: &str = "exec python3 -m http.server 8081";
const SERVE_AFTER_A_WHILE: &str = "sleep 4; exec python3 -m http.server 8080";

pub fn write_service(fleet: &TestFleet, command: &str) {
    fleet.write_states(&format!(
        "
unit:
  file.managed:
    - name: /etc/systemd/system/web.service
    - contents: |
        [Service]
        WorkingDirectory=/srv
        ExecStart=/bin/sh -c '{command}'
        [Install]
        WantedBy=multi-user.target
web:
  service.running: [enable: True, watch: [unit]]
  catalog.registered: [port: 8080, check: {{http: 'http://127.0.0.1:8080/', interval: 1s, timeout: 2s}}]
"
    ));
}

/// Returns once each of them serves.
pub fn create_web_servers(site: &Site) {
    let declare =
        |number| format!("web-{number}: {{profile: auto, vmid: 10{number}, ip: 192.0.2.1{number}, cloud_init: lab}}\n");
    site.declare(&(1..=3).map(declare).collect::<String>());
    write_service(&site.fleet, SERVE);
    site.fleet.ok(&["apply", "-y", "--timeout=5m"]);
    wait_for("all serve", serving, |serving| *serving == [true; 3]);
    let statuses = || column(&site.fleet.json(&["catalog", "checks"]), "status");
    wait_for("each link and each service passes", statuses, |statuses| *statuses == json!(vec!["passing"; 6]));
}

/// Which guests take a connection, as their clients see it.
fn serving() -> [bool; 3] {
    [11, 12, 13].map(|host| {
        let address = SocketAddr::from(([192, 0, 2, host], 8080));
        // Long enough for a busy machine, since a guest that is only slow must not count as down.
        TcpStream::connect_timeout(&address, Duration::from_secs(2)).is_ok()
    })
}

/// Runs the command, and asserts that it took each guest down, in turn, and never two at once.
fn takes_one_down_at_a_time(fleet: &TestFleet, command: &[&str]) {
    let mut process = fleet.in_background(command);
    let mut outages = Vec::new();
    let started = Instant::now();
    while process.child.try_wait().unwrap().is_none() {
        assert!(started.elapsed() < Duration::from_secs(400), "it does not end: {}", process.log());
        let down: Vec<&str> =
            GUESTS.into_iter().zip(serving()).filter(|(_, serves)| !serves).map(|(id, _)| id).collect();
        assert!(down.len() <= 1, "{down:?} are down together: {}", process.log());
        outages.extend(down);
        // The pace of the samples.
        std::thread::sleep(Duration::from_millis(100));
    }
    assert_eq!(process.wait(), Some(0), "{}", process.log());
    outages.dedup();
    assert_eq!(outages, GUESTS, "{}", process.log());
    assert_eq!(serving(), [true; 3], "it ends only when the last one is back");
}

#[track_caller]
pub fn stopped_after_the_first(fleet: &TestFleet, apply: Ran) {
    apply.exits(1).says("web-1").says("service:web").says("refused").says("fleetd rollback");
    let rollout = fleet.rollout();
    assert_eq!(progress(&rollout), "failed web-1:failed web-2:waiting web-3:waiting");
    assert_eq!(rollout["machines"][0]["run"]["failed"], 0, "only the check can tell");
    assert_eq!(serving(), [false, true, true]);
}

fn boot_ids(fleet: &TestFleet) -> [String; 3] {
    GUESTS.map(|id| shell(fleet, id, "cat /proc/sys/kernel/random/boot_id"))
}

fn batches(fleet: &TestFleet) -> Value {
    column(&fleet.rollout()["machines"], "batch")
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_long_restart_goes_through_and_a_broken_service_stops_after_one_guest() {
    let site = super::site("container");
    let fleet = &site.fleet;
    create_web_servers(&site);

    write_service(fleet, SERVE_AFTER_A_WHILE);
    fleet.ok(&["apply", "-y"]).says("3 machines ready");
    assert_eq!(batches(fleet), json!([1, 2, 2]));
    assert_eq!(serving(), [true; 3]);

    write_service(fleet, SERVE_ON_THE_WRONG_PORT);
    stopped_after_the_first(fleet, fleet.run(&["apply", "-y", "--deadline=12s"]));
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_with_no_setting_a_broken_service_stops_after_one_guest() {
    let site = super::site("container");
    let fleet = &site.fleet;
    create_web_servers(&site);
    write_service(fleet, SERVE_ON_THE_WRONG_PORT);
    stopped_after_the_first(fleet, fleet.run(&["apply", "-y"]));

    fleet.ok(&["rollback", "1", "-y"]);
    wait_for("all serve", serving, |serving| *serving == [true; 3]);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_rolling_reboot_never_has_two_guests_down() {
    let site = super::site("rebooting-container");
    let fleet = &site.fleet;
    create_web_servers(&site);

    // The last one becomes a host, which has to restart itself.
    fleet.ok(&["vm", "forget", "-y", "web-3"]);
    fleet.ok(&["vm", "remove", "web-3"]);
    fleet.ok(&["publish"]);

    for command in [&["reboot", "*", "-y"][..], &["call", "--batch=1", "*", "system.reboot"]] {
        let before = boot_ids(fleet);
        takes_one_down_at_a_time(fleet, command);
        let after = boot_ids(fleet);
        assert!(before.iter().zip(&after).all(|(before, after)| before != after), "{before:?} {after:?}");
    }
    let starts: Vec<usize> = site.proxmox.with(|cluster| cluster.starts.values().copied().collect());
    assert_eq!(starts, [2, 2, 1], "only `fleetd reboot` goes through the hypervisor, and only for its own VMs");
}
