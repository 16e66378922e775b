//! A large fleet on one server.

use std::time::{Duration, Instant};

use crate::harness::https::Web;
use crate::harness::swarm::Swarm;
use crate::harness::{TestFleet, read, wait_within};

const PATIENCE: Duration = Duration::from_secs(300);

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let outcome = work();
    println!("{what:<52}{:>8.3} s", started.elapsed().as_secs_f64());
    outcome
}

fn show_memory(fleet: &TestFleet, when: &str) {
    let status = read(format!("/proc/{}/status", fleet.server.as_ref().unwrap().child.id()).as_ref());
    let mebibytes = |field| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok())
            .unwrap()
            >> 10
    };
    println!("{:<52}{:>8} MiB (peak {})", format!("server RSS {when}"), mebibytes("VmRSS:"), mebibytes("VmHWM:"));
}

fn browse(fleet: &TestFleet, count: usize) {
    let web = Web::new();
    let session = web.sign_in(fleet, &fleet.api_token("viewer", "viewer")).unwrap();
    let (last_page, last) = (count.div_ceil(50), format!("vm-{:05}", count - 1));
    // A change, so that the first of these is made afresh.
    fleet.api_token("another", "viewer");
    for (what, path, has_last) in [
        ("the console's first page, after a change", "/".into(), false),
        ("its last page", format!("/?page={last_page}"), true),
        ("a search by words", format!("/?q=node+{last}"), true),
        ("a search by grain", "/?q=G@kernel:Linux".into(), false),
        ("a machine's page", format!("/machines/{last}"), true),
        ("a search among the keys", format!("/keys?q={last}"), true),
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

/// `tests/bench/smoke` runs this with 10,000 agents and shows its figures. No time is asserted.
#[test]
fn many_agents_link_answer_a_ping_and_return_after_a_crash() {
    let count = std::env::var("FLEETD_SMOKE_AGENTS").map_or(100, |count| count.parse().unwrap());
    let mut fleet = TestFleet::start();
    let runtime = tokio::runtime::Builder::new_multi_thread().max_blocking_threads(4).enable_all().build().unwrap();
    let (_, links) = runtime.block_on(Swarm::invite(&fleet, count, &[fleet.address]));
    let all_alive = |fleet: &TestFleet| {
        wait_within(PATIENCE, "all are linked", || fleet.json(&["info"])["linked"].clone(), |linked| *linked == count);
        let alive =
            || fleet.json(&["members"]).as_array().unwrap().iter().filter(|member| member["status"] == "alive").count();
        wait_within(PATIENCE, "all are alive", alive, |alive| *alive == count);
    };
    let ping = |fleet: &TestFleet| {
        let answers = timed("fleetd call '*' test.ping", || fleet.ok(&["call", "*", "test.ping", "--out=json"])).json();
        assert_eq!(answers.as_object().unwrap().values().filter(|answer| **answer == true).count(), count);
    };

    timed(&format!("{count} agents, started together, enrolled and alive"), || {
        links.into_iter().for_each(|link| drop(runtime.spawn(link.run(std::future::pending()))));
        all_alive(&fleet);
    });
    show_memory(&fleet, "with all linked");
    (0..3).for_each(|_| ping(&fleet));
    show_memory(&fleet, "after the pings");
    assert_eq!(timed("GET /sd, with the test's parsing", || fleet.targets("").len()), count);
    browse(&fleet, count);
    println!("{:<52}{:>8}", "links lost", read(&fleet.path("server.log")).matches("lost vm-").count());

    timed("all alive again after kill -9 of the server", || {
        fleet.crash_server();
        assert_eq!(fleet.targets("").len(), count);
        all_alive(&fleet);
    });
    ping(&fleet);
}
