//! An interruption never turns a failure into a success.

use serde_json::json;

use super::service::progress;
use crate::harness::{Agent, TestFleet, until, wait_for, write};

#[test]
fn the_result_of_a_run_that_a_restart_of_the_server_interrupts_counts() {
    let mut fleet = TestFleet::start();
    let [canary, other] = ["a", "b"].map(|id| fleet.join(id));
    fleet.write_states(&format!(
        "/conf: {{file.managed: [contents: new]}}
slow: {{cmd.run: [name: 'echo ran >>slow; {}']}}
reload: {{cmd.run: [name: 'echo no such directive >&2; false', onchanges: [/conf]]}}",
        until("go")
    ));
    let mut apply = fleet.in_background(&["apply", "-y"]);
    wait_for("the slow command has begun", || canary.read("slow"), |runs| runs == "ran\n");
    fleet.crash_server();
    write(&canary.path("go"), "");

    assert_eq!(apply.wait(), Some(1), "{}", apply.log());
    assert_eq!(progress(&fleet.rollout()), "failed a:failed b:waiting");
    let status = fleet.status("a");
    assert_eq!(json!([status["stage"], status["last_run"]["failed"]]), json!(["failed", 1]));
    fleet.run(&["jobs", "show", status["last_run"]["job"].as_str().unwrap()]).exits(1).says("no such directive");
    assert_eq!(canary.read("slow"), "ran\n");
    assert!(!other.path("conf").exists());
}

#[test]
fn a_state_that_stops_the_agent_is_tried_three_times_and_is_then_named() {
    let fleet = TestFleet::start();
    let mut agent = fleet.join("a");
    let note_its_pid = |agent: &Agent| write(&agent.path("pid"), agent.process.child.id().to_string());
    note_its_pid(&agent);
    let stop = format!("{}; pid=$(cat pid); rm pid; kill -9 $pid", until("pid"));
    fleet.write_states(&format!(
        "earlier: {{cmd.run: [name: 'echo ran >>runs']}}\nstop-the-agent: {{cmd.run: [name: '{stop}']}}"
    ));
    let mut apply = fleet.in_background(&["apply", "-y"]);

    // As its supervisor would.
    for _ in 0..3 {
        agent.process.wait();
        agent = agent.reboot();
        note_its_pid(&agent);
    }
    assert_eq!(apply.wait(), Some(1), "{}", apply.log());
    let status = fleet.wait_for_stage("a", "failed");
    assert!(status["detail"].as_str().unwrap().contains("stop-the-agent"), "{status:#}");
    assert!(fleet.rollout()["reason"].as_str().unwrap().contains("stop-the-agent"));

    // Runs take turns, so a fourth would have come before this one.
    fleet.ok(&["call", "a", "state.single", "file.managed", "/later"]);
    assert_eq!(agent.read("runs"), "ran\nran\nran\n");
}
