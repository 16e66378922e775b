//! Benchmarks for docs/performance.md, which says how to run them.

use std::time::{Duration, Instant};

use crate::harness::site::Site;

fn measure(site: &Site, work: &str, command: &[&str]) {
    site.proxmox.with(|cluster| cluster.requests.clear());
    let started = Instant::now();
    site.fleet.ok(command);
    println!("{work}: {:.2?}, {} API calls", started.elapsed(), site.proxmox.with(|cluster| cluster.requests.len()));
}

#[test]
#[ignore = "a benchmark"]
fn fifty_vms_are_created_under_the_storage_lock() {
    let site = Site::start().without_snippets();
    site.proxmox
        .with(|cluster| (cluster.latency, cluster.task_time) = (Duration::from_millis(20), Duration::from_millis(200)));
    site.declare("vm-[01:50]: {profile: auto, cores: 2, disk: 8G}");
    measure(&site, "50 VMs until ready", &["apply", "-y"]);
    assert_eq!(site.vmids().len(), 50);
}

#[test]
#[ignore = "a benchmark"]
fn a_thousand_vms_are_planned() {
    let site = Site::start();
    site.proxmox.with(|cluster| cluster.task_time = Duration::ZERO);
    site.declare("vm-[0001:1000]: {profile: bare, ip: dhcp, cores: 2, memory: 1G, disk: 8G, tags: [a]}");
    site.fleet.apply();
    site.proxmox.with(|cluster| cluster.latency = Duration::from_millis(20));
    (0..3).for_each(|_| measure(&site, "a plan of 1,000 VMs with no change", &["plan", "--check"]));
}
