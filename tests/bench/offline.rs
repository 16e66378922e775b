//! An offline plan for a large fleet whose machines are all off.

use std::time::Duration;

use serde_json::json;

use super::work::write_tree;
use crate::harness::TestFleet;
use crate::harness::measure::{as_soon_as, median, report, shown, timed};
use crate::harness::swarm::Swarm;

const STATES: usize = 200;
const RUNS: usize = 3;

#[test]
#[ignore = "a benchmark: run tests/bench/run offline"]
fn a_plan_for_many_machines() {
    let count = std::env::var("FLEETD_SCALE_AGENTS").map_or(1000, |count| count.parse().unwrap());
    let (mut fleet, runtime) = (TestFleet::start(), Swarm::runtime(64));
    let (_swarm, links) = runtime.block_on(Swarm::invite(&fleet, count, &[fleet.address]));
    links.into_iter().for_each(|link| drop(runtime.spawn(link.run(std::future::pending()))));
    let has_grains =
        || fleet.run(&["status", "G@kernel:Linux", "--out=json"]).stdout.matches("\"id\": \"vm-").count() >= count;
    as_soon_as(Duration::from_millis(500), has_grains);
    runtime.shutdown_background();
    fleet.crash_server();
    write_tree(&fleet.path("fleet"), &fleet.path("work"), "vm-*", STATES);
    fleet.ok(&["publish"]);

    let measure = |what: &str, differences: usize| {
        let run = |_| {
            let (time, ran) = timed(|| fleet.ok(&["plan", "--offline", "--out=json"]));
            let plan = ran.json();
            let groups = plan["groups"].as_array().unwrap();
            let sizes = |field: &str| Vec::from_iter(groups.iter().map(|group| group[field].as_array().unwrap().len()));
            assert_eq!((sizes("machines"), sizes("differences")), (vec![count], vec![differences]));
            assert_eq!((&plan["guesses"], &plan["failed"]), (&json!([]), &json!([])));
            time
        };
        report(
            &format!("Offline plan, {count} machines of {STATES} states, {what}"),
            shown(median((0..RUNS).map(run))),
        );
    };
    fleet.edit("states/work.sls", "mode: '0755'", "mode: '0750'");
    measure("20 change", STATES / 10);
    fleet.edit("states/work.sls", "test -e", "test -f");
    fleet.edit("states/app.conf.jinja", "listen =", "port =");
    measure("all change", STATES);
}
