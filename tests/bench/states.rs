//! How a run's time and memory grow with its states.

use super::fleetd::{agent, call};
use super::peers::unchanged;
use super::work::write_tree;
use crate::harness::TestFleet;
use crate::harness::measure::{mebibytes, median, report, shown};

#[test]
#[ignore = "a benchmark: run tests/bench/run"]
fn from_200_to_2000_states() {
    for states in [200, 500, 1000, 2000] {
        let fleet = TestFleet::start();
        write_tree(&fleet.path("fleet"), &fleet.path("work"), "m0", states);
        let agent = agent(&fleet, "m0");
        fleet.wait_for_key("minions_pre", "m0");
        fleet.keys(&["accept", "m0"]).exits(0);
        fleet.apply();
        let time = median((0..11).map(|_| unchanged(call(&fleet, "m0", "state.highstate"), states)));
        let [server, agent] = [fleet.server_id(), agent.child.id()].map(|pid| mebibytes(pid, "VmHWM"));
        report(
            &format!("No-change highstate, {states} states"),
            format!("{}; peak RSS {server:.1} MiB in the server, {agent:.1} in the agent", shown(time)),
        );
    }
}
