//! Machines come and go, under new names, among publishes, runs and changes of services.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fleetd_shared::limits;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::task::JoinSet;

use super::{server_apart, wait_until_linked};
use crate::bench::work::write_tree;
use crate::harness::TestFleet;
use crate::harness::measure::{descriptors, mebibytes, mebibytes_on_disk};
use crate::harness::swarm::Swarm;

const GROUP: usize = 10;
const GROUPS: usize = 5;
/// Files that no revision names stay for a day, so the same ones return, but only after their revision has gone.
const CONTENTS: usize = limits::REVISIONS + 20;

/// Each cycle replaces the oldest group of machines. Gives the server's memory, descriptors and store after each.
fn churn(fleet: &TestFleet, mut goes_on: impl FnMut(usize) -> bool) -> Vec<[f64; 3]> {
    let (runtime, mut groups) = (Swarm::runtime(64), VecDeque::new());
    write_tree(&fleet.path("fleet"), &fleet.path("work"), "vm-*", 10);
    let cycle = |cycle: usize| {
        let (swarm, links) =
            runtime.block_on(Swarm::invite_these(fleet, cycle * GROUP..(cycle + 1) * GROUP, &[fleet.address]));
        let mut tasks = JoinSet::new();
        links.into_iter().for_each(|link| drop(tasks.spawn_on(link.run(std::future::pending()), runtime.handle())));
        groups.push_back((swarm, tasks));
        if groups.len() > GROUPS {
            groups.pop_front();
            fleet.keys(&["delete", "-y", &format!("vm-{:04}?", cycle - GROUPS)]).exits(0);
        }
        wait_until_linked(fleet, groups.len() * GROUP);
        groups[0].0.services.send_modify(|report| (report.sequence, report.services[0].port) = (2, Some(9200)));
        fleet.write("states/note", (cycle % CONTENTS).to_string());
        fleet.ok(&["publish"]);
        fleet.ok(&["call", "*", "state.highstate"]);
        fleet.ok(&["call", "*", "test.ping"]);
        assert_eq!(fleet.targets("").len(), groups.len() * GROUP);
        let server = fleet.server_id();
        [mebibytes(server, "VmRSS"), descriptors(server) as f64, mebibytes_on_disk(&fleet.path("data"))]
    };
    let samples = (0..).take_while(|cycle| goes_on(*cycle)).map(cycle).collect();
    runtime.shutdown_background();
    samples
}

/// The mean of each sixth of the run.
fn sixths(samples: &[[f64; 3]], kind: usize) -> Vec<f64> {
    let mean = |part: &[[f64; 3]]| {
        (part.iter().map(|sample| sample[kind]).sum::<f64>() * 10.0 / part.len() as f64).round() / 10.0
    };
    samples.chunks_exact(samples.len() / 6).take(6).map(mean).collect()
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn machines_that_have_gone_leave_no_descriptor_and_no_target() {
    let (fleet, _host) = server_apart(|_| {});
    let descriptors = sixths(&churn(&fleet, |cycle| cycle < 12), 1);
    assert!(descriptors[5] < descriptors[0] + 5.0, "{descriptors:?}");
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run --optimised slow_memory"]
fn slow_memory_descriptors_and_the_store_level_off_in_half_an_hour() {
    const LENGTH: Duration = Duration::from_secs(30 * 60);
    let (fleet, _host) = server_apart(|_| {});
    fill_audit_log(&fleet);
    let started = Instant::now();
    let samples = churn(&fleet, |_| started.elapsed() < LENGTH);
    let [memory, descriptors, store] = [0, 1, 2].map(|kind| sixths(&samples, kind));
    println!("{} machines came and went", samples.len() * GROUP);
    println!("RSS in MiB {memory:?}\ndescriptors {descriptors:?}\nstore in MiB {store:?}");
    // The store is compacted about every 3,500 machines. It takes several of those rounds to show that it is level.
    let highest = |means: &[f64]| means.iter().copied().fold(0.0, f64::max);
    assert!([memory, descriptors, store].iter().all(|means| highest(&means[4..]) < highest(&means[..4]) * 1.1));
}

/// It grows by design until it is at its limit.
fn fill_audit_log(fleet: &TestFleet) {
    fleetd_shared::tls::install_provider();
    let api = reqwest::Client::builder().unix_socket(fleet.path("socket")).tls_certs_only([]).build().unwrap();
    let invite =
        |number: usize| api.post("http://fleetd/v1/join").json(&json!({"id": format!("old-{}", number % 64)})).send();
    let answers = stream::iter(0..limits::AUDIT_ENTRIES).map(invite).buffer_unordered(64);
    Swarm::runtime(1).block_on(answers.for_each(async |answer| assert!(answer.unwrap().status().is_success())));
}
