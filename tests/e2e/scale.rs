//! A large fleet on one server. `tests/bench/run scale` runs this with more agents. No time is asserted.

use std::time::Duration;

use fleetd_shared::service::Service;

use crate::bench::work::write_tree;
use crate::harness::https::Web;
use crate::harness::measure::{self, as_soon_as, cpu_time, mebibytes, median, report, shown};
use crate::harness::swarm::Swarm;
use crate::harness::{TestFleet, http, read};

const SERVICES: [&str; 3] = ["node", "nginx", "postgres"];
const STATES: usize = 20;

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let (time, outcome) = measure::timed(work);
    report(what, shown(time));
    outcome
}

fn show_usage(fleet: &TestFleet, when: &str) {
    let (pid, now, peak) =
        (fleet.server_id(), mebibytes(fleet.server_id(), "VmRSS"), mebibytes(fleet.server_id(), "VmHWM"));
    report(&format!("Server RSS {when}"), format!("{now:.0} MiB, peak {peak:.0}; CPU so far {}", shown(cpu_time(pid))));
}

fn all_alive(fleet: &TestFleet, count: usize) {
    let pause = Duration::from_micros(20) * count as u32;
    as_soon_as(pause, || fleet.json(&["info"])["linked"] == count);
    let alive = format!("fleetd_members{{status=\"alive\"}} {count}\n");
    as_soon_as(pause, || http::get(fleet.address, "/metrics", "").body.contains(&alive));
}

#[test]
fn many_agents_link_answer_apply_and_return_after_a_crash() {
    let count = std::env::var("FLEETD_SCALE_AGENTS").map_or(100, |count| count.parse().unwrap());
    let (mut fleet, runtime) = (TestFleet::start(), Swarm::runtime(64));
    let (swarm, links) = runtime.block_on(Swarm::invite(&fleet, count, &[fleet.address]));
    let service = |(name, port): (&str, u16)| Service {
        name: name.into(),
        id: name.into(),
        port: Some(port),
        scrape: Some(true),
        ..Service::default()
    };
    swarm.services.send_modify(|report| report.services = SERVICES.into_iter().zip(9100..).map(service).collect());
    let ping = |fleet: &TestFleet| {
        let (time, ran) = measure::timed(|| fleet.ok(&["call", "*", "test.ping", "--out=json"]));
        assert_eq!(ran.json().as_object().unwrap().values().filter(|answer| **answer == true).count(), count);
        time
    };

    timed(&format!("\n{count} agents, started together, enrolled and alive"), || {
        links.into_iter().for_each(|link| drop(runtime.spawn(link.run(std::future::pending()))));
        all_alive(&fleet, count);
    });
    show_usage(&fleet, "with all linked");
    report("Ping all, cold", shown(ping(&fleet)));
    report("Ping all, warm", shown(median((0..3).map(|_| ping(&fleet)))));
    discover(&fleet, count);
    browse(&fleet, count);
    show_usage(&fleet, "after those");

    write_tree(&fleet.path("fleet"), &fleet.path("work"), "vm-*", STATES);
    for temperature in ["cold", "warm"] {
        let ran = timed(&format!("Highstate of {STATES} states for all, {temperature}"), || {
            fleet.ok(&["call", "*", "state.highstate"])
        });
        assert_eq!(ran.stdout.matches(&format!("{STATES} states, no changes")).count(), count);
    }
    assert!(fleet.json(&["jobs", "list"]).as_array().unwrap().iter().all(|job| job["succeeded"] == count));
    show_usage(&fleet, "after the highstates");
    report("Links lost", read(&fleet.path("server.log")).matches("lost vm-").count());

    timed("All alive again after kill -9 of the server", || {
        fleet.crash_server();
        assert_eq!(http::get(fleet.address, "/sd", "").body.matches("\"targets\"").count(), count * SERVICES.len());
        all_alive(&fleet, count);
    });
    ping(&fleet);
    runtime.shutdown_background();
}

fn discover(fleet: &TestFleet, count: usize) {
    let fetch = || {
        let (time, answer) = measure::timed(|| http::get(fleet.address, "/sd", ""));
        assert_eq!(answer.body.matches("\"targets\"").count(), count * SERVICES.len());
        time
    };
    report(&format!("GET /sd with {} targets, cold", count * SERVICES.len()), shown(fetch()));
    let after_a_change = |number| {
        fleet.ok(&["maintenance", if number % 2 == 0 { "enable" } else { "disable" }, "vm-00000"]);
        fetch()
    };
    report("The same, after a change to one machine", shown(median((0..6).map(after_a_change))));
    report("The same, with no change", shown(median((0..5).map(|_| fetch()))));
}

fn browse(fleet: &TestFleet, count: usize) {
    let web = Web::new();
    let session = web.sign_in(fleet, &fleet.api_token("viewer", "viewer")).unwrap();
    let (last_page, last) = (count.div_ceil(50), format!("vm-{:05}", count - 1));
    // A change, so that the first of these is made afresh.
    fleet.api_token("another", "viewer");
    for (what, path, has_last) in [
        ("The console's first page, after a change", "/".into(), false),
        ("The same, with no change", "/".into(), false),
        ("Its last page", format!("/?page={last_page}"), true),
        ("A search by words", format!("/?q=node+{last}"), true),
        ("A search by grain", "/?q=G@kernel:Linux".into(), false),
        ("A machine's page", format!("/machines/{last}"), true),
        ("A search among the keys", format!("/keys?q={last}"), true),
    ] {
        let page = timed(what, || web.page(&format!("{}{path}", fleet.url()), &session));
        assert_eq!(
            (page.status, page.body.contains(&format!(">{last}")), page.body.contains(">vm-00000<")),
            (200, has_last, !has_last),
            "{path}"
        );
        assert!(page.body.matches("<tr").count() <= 51);
    }
}
