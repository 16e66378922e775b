//! A server that follows a branch of real git over smart HTTP, and the checkouts that pipelines make.

mod approval;
mod files;
mod pipelines;
mod unattended;

use serde_json::Value;

use crate::harness::{Ran, TestFleet, wait_for};

fn write_version(fleet: &TestFleet, version: &str) {
    fleet.write_states(&format!("/version: {{file.managed: [contents: '{version}']}}"));
}

/// Pushes the fleet directory, and gives what the server makes of it.
fn push(fleet: &TestFleet, message: &str) -> Ran {
    fleet.push(message);
    fleet.run(&["git", "fetch"])
}

/// Waits until this commit has been rolled out, and gives how that ended.
pub fn outcome_of(fleet: &TestFleet, commit: &str) -> Value {
    let has_ended = |status: &Value| status["applied"]["commit"] == commit && status["rollout_state"] != "running";
    let status = wait_for("the commit is rolled out", || fleet.json(&["git", "status"]), has_ended);
    wait_for("its rollout has ended", || fleet.rollout(), |rollout| rollout["ended"].is_string());
    status["rollout_state"].clone()
}

fn rollouts(fleet: &TestFleet) -> usize {
    fleet.json(&["rollout", "list"]).as_array().unwrap().len()
}
