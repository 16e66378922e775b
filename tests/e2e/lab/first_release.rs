//! The real programs of 0.1.0 beside this build. `tests/lab/run` builds them from the repository's history.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use fleetd_shared::digest::Digest;
use serde_json::{Value, json};

use super::postgres::{Postgres, use_store};
use super::rollouts::{
    GUESTS, SERVE, SERVE_ON_THE_WRONG_PORT, create_web_servers, stopped_after_the_first, write_service,
};
use super::{cache, shell};
use crate::compatibility::still_has;
use crate::harness::{FLEETD, TestFleet, column, wait_for};

pub(super) fn released(program: &str) -> PathBuf {
    let path = cache().join("fleetd-0.1.0").join(program);
    assert!(path.exists(), "tests/lab/run has not built {}", path.display());
    path
}

/// The history, the audit log, and each job with its results.
fn records(fleet: &TestFleet) -> Value {
    let jobs = fleet.json(&["jobs", "list"]);
    let show = |job: &Value| fleet.json(&["jobs", "show", job["id"].as_str().unwrap()]);
    let results: Value = jobs.as_array().unwrap().iter().map(show).collect();
    json!({"history": fleet.json(&["history"]), "audit": fleet.json(&["audit"]), "jobs": results})
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_database_that_it_wrote_opens_with_its_jobs_and_history() {
    let postgres = Postgres::new();
    let mut fleet = TestFleet::start_after(|fleet| {
        use_store(fleet, &postgres.database());
        fleet.program = released("fleetd").display().to_string();
    });
    fleet.run(&["rollout", "list"]).exits(2);
    let agent = fleet.join("a");
    for version in ["1", "2"] {
        fleet.write_states(&format!("/version: {{file.managed: [contents: '{version}']}}"));
        fleet.apply();
    }
    fleet.ok(&["run", "a", "--", "echo", "remembered"]);
    fleet.run(&["run", "--batch=1", "a", "--", "false"]).exits(1);
    fleet.ok(&["call", "a", "state.highstate"]);
    let before = records(&fleet);
    assert_eq!(column(&before["jobs"], "succeeded"), json!([1, 0, 1]));
    let last_run = fleet.status("a")["last_run"].take();

    fleet.server.take().unwrap().terminate();
    fleet.program = FLEETD.into();
    fleet.start_server();
    still_has(&records(&fleet), &before, true, "");
    let its_calls = || column(&fleet.jobs_of("a", "call").into(), "id");
    wait_for("the machine's history has them", its_calls, |ids| *ids == column(&before["jobs"], "id"));
    fleet.wait_for_ping("a");
    still_has(&fleet.wait_for_stage("a", "ready")["last_run"], &last_run, true, "an upgrade starts no run");

    fleet.ok(&["diff", "1", "2"]).says("contents: '2'");
    fleet.ok(&["rollback", "1", "-y"]);
    assert_eq!(agent.read("version"), "1\n");
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_its_agents_take_part_in_a_rollout_that_their_checks_can_stop() {
    let site = super::site("container");
    let fleet = &site.fleet;
    std::fs::copy(released("fleetd-agent"), fleet.path("agents/fleetd-agent")).unwrap();
    create_web_servers(&site);
    let checksum = Digest::of(std::fs::read(released("fleetd-agent")).unwrap()).to_string();
    for id in GUESTS {
        let running = shell(fleet, id, "sha256sum /proc/$(systemctl show --value -p MainPID fleetd-agent)/exe");
        assert!(running.starts_with(&checksum), "{id} runs {running}");
    }

    write_service(fleet, &format!("{SERVE} --bind 0.0.0.0"));
    let mut apply = fleet.in_background(&["apply", "-y"]);
    let started = Instant::now();
    let first_is_done = |rollout: &Value| rollout["revision"] == 2 && rollout["machines"][0]["state"] == "done";
    wait_for("the first one is done", || fleet.rollout(), first_is_done);
    assert!(started.elapsed() >= Duration::from_secs(30), "such an agent cannot say how long its checks need");
    assert_eq!(apply.wait(), Some(0), "{}", apply.log());
    for id in GUESTS {
        let run = fleet.jobs_of(id, "apply").pop().unwrap();
        fleet.ok(&["jobs", "show", run["id"].as_str().unwrap()]).says("--bind 0.0.0.0");
    }

    write_service(fleet, SERVE_ON_THE_WRONG_PORT);
    stopped_after_the_first(fleet, fleet.run(&["apply", "-y", "--deadline=45s"]));
}
