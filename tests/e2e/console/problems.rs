//! The first page says what is wrong, since when, and what changed.

use serde_json::{Value, json};

use super::Reader;
use crate::harness::{Agent, TestFleet, column, until, wait_for, write};

const CALM: &str = "Nothing is wrong.";

fn problems(fleet: &TestFleet, id: &str) -> Value {
    fleet.status(id)["problems"].take()
}

/// Its check exits with the number in the machine's file `code`.
fn register_checked_service(agent: &Agent, name: &str) {
    write(&agent.path("code"), "0");
    let args = json!(["sh", "-c", "echo code $(cat $0); exit $(cat $0)", agent.path("code")]);
    let service = json!({"service": {"name": name, "port": 1, "check": {"args": args, "interval": "1s"}}});
    write(&agent.path("etc/fleetd/services.d/checked.json"), service.to_string());
}

#[test]
fn a_failed_command_has_its_reason_its_revision_and_its_whole_result() {
    let fleet = TestFleet::start();
    let _agents = ["a", "b"].map(|id| fleet.join(id));
    let (operator, viewer) = (Reader::new(&fleet, "operator"), Reader::new(&fleet, "viewer"));
    fleet.write_states("fine: {test.nop: []}");
    fleet.ok(&["apply", "-y", "-m", "All is well"]);
    operator.sees("/", &[CALM, "Rollout 1, apply of revision 1 succeeded All is well"]);

    let command = "echo first-line; echo \"no \\`room\\` left\"; exit 3";
    let states: Vec<String> = (1..=8).map(|number| format!("step{number}: {{cmd.run: [name: '{command}']}}")).collect();
    fleet.write_states(&states.join("\n"));
    fleet.run(&["apply", "-y", "--batch=100%", "-m", "Migrate"]).exits(1);
    let author = fleet.json(&["history"])[0]["author"].as_str().unwrap().to_owned();
    let (reason, before) = ("exited with 3: no `room` left", format!("Before it: revision 2 “Migrate” by {author}"));
    let grouped = ": the state cmd.run step1 failed since";
    let page =
        operator.sees("/", &["Rollout 2 (apply of revision 2) has failed", grouped, reason, &before, "Failed 2"]);
    assert!(!page.contains(CALM) && page.matches(grouped).count() == 1, "{page}");
    operator.sees("/?q=a", &["failed since", reason]);
    operator.sees("/machines/a", &[&format!("cmd.run step5: {reason} and 3 more"), &before]);
    operator.sees(&operator.link("/machines/a", "The whole result"), &["step8", "retcode: 3", "first-line"]);
    operator.sees(&operator.link("/", "revision 2"), &["+step8"]);
    fleet.ok(&["status"]).says(reason).says("and 3 more");

    for path in ["/", "/machines/a"] {
        let page = viewer.sees(path, &["the state cmd.run step1 failed", &before]);
        assert!(!page.contains("room"), "{page}");
    }
}

#[test]
fn a_failure_stays_through_a_drift_check_and_an_outage_until_a_run_succeeds() {
    let fleet = TestFleet::start();
    let mut agent = fleet.join("a");
    let operator = Reader::new(&fleet, "operator");
    fleet.write("fleet.yaml", "drift: {interval: 1s, mode: enforce}");
    let command = format!("test -e mended && exit; test -e hold && touch held && {}; echo broken; exit 1", until("go"));
    fleet.write_states(&format!("step: {{cmd.run: [name: '{command}']}}"));
    fleet.run(&["apply", "-y"]).exits(1);
    let first = fleet.status("a");
    write(&agent.path("hold"), "");
    wait_for("a check is under way", || agent.path("held").exists(), |is_held| *is_held);
    assert_eq!(fleet.status("a")["stage"], "failed");
    operator.sees("/", &["Failed 1", "exited with 1: broken"]);
    write(&agent.path("go"), "");
    wait_for(
        "it has failed again",
        || fleet.status("a")["last_run"]["job"].take(),
        |job| *job != first["last_run"]["job"],
    );
    assert_eq!(problems(&fleet, "a")[0]["since"], first["problems"][0]["since"]);

    agent.process.terminate();
    assert_eq!(column(&fleet.wait_for_stage("a", "offline")["problems"], "kind")[0], "failed_run");
    operator.sees("/", &["Failed 1", "Offline 1", "the agent was stopped since"]);
    fleet.ok(&["status"]).says("its last run failed");

    write(&agent.path("mended"), "");
    let _agent = agent.reboot();
    wait_for("a run has succeeded", || problems(&fleet, "a"), |problems| *problems == json!([]));
    operator.sees("/", &["Failed 0"]);
}

#[test]
fn the_worst_service_comes_first_and_is_counted_with_the_command_before_it() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    let (operator, viewer) = (Reader::new(&fleet, "operator"), Reader::new(&fleet, "viewer"));
    let names = ["s1", "s2", "s3", "s4"];
    fleet.write_states(&names.map(|name| format!("{name}: {{catalog.registered: [port: 1]}}")).join("\n"));
    fleet.apply();
    register_checked_service(&agent, "zebra");
    operator.sees("/", &["zebra is passing", CALM, "Unhealthy 0"]);

    fleet.ok(&["run", "a", "--", "printf 2 >next; mv next code"]);
    let (problem, row) =
        ("a: the check service:zebra is critical since", "zebra is critical s1 is passing s2 is passing +2");
    operator.sees("/", &[problem, "code 2 Before it: cmd.run_all printf 2 >next", row, "Unhealthy 1"]);
    assert!(!viewer.sees("/", &[problem, "Before it: cmd.run_all"]).contains("printf"));

    fleet.ok(&["maintenance", "enable", "a", "--service", "zebra"]);
    operator.sees("/", &[CALM]);
}

#[test]
fn a_killed_agent_has_a_last_seen_time_and_stale_checks_even_after_a_restart() {
    let mut fleet = TestFleet::start();
    let agent = fleet.join("a");
    let viewer = Reader::new(&fleet, "viewer");
    register_checked_service(&agent, "app");
    assert!(!viewer.sees("/machines/a", &["passing code 0"]).contains("stale"));
    assert_eq!(fleet.status("a")["last_seen"], Value::Null);

    drop(agent);
    viewer
        .sees("/machines/a", &["the agent does not answer since", "Last seen", "These are stale", "stale was passing"]);
    let last_seen = fleet.status("a")["last_seen"].take();
    assert!(last_seen.is_string());
    fleet.ok(&["status"]).says("its agent was last seen");
    fleet.ok(&["catalog", "checks"]).says("stale (was passing)");

    fleet.wait_for_stage("a", "offline");
    // The store takes writes in their order, so the link's end is stored by now.
    fleet.api_token("later", "viewer");
    fleet.crash_server();
    assert_eq!(fleet.status("a")["last_seen"], last_seen);
}

#[test]
fn a_schedule_that_fails_is_a_problem_too() {
    let fleet = TestFleet::start();
    let _agent = fleet.join("a");
    let schedules = "trim: {every: 1s, target: a, run: 'exit 1'}, lost: {every: 1s, target: b, run: 'true'}";
    fleet.write("fleet.yaml", format!("schedules: {{{schedules}}}"));
    fleet.ok(&["publish"]);
    let parts =
        ["the schedule trim failed", "0 succeeded, 1 failed", "the schedule lost failed", "no accepted machine"];
    Reader::new(&fleet, "operator").sees("/", &parts);
    assert!(!Reader::new(&fleet, "viewer").sees("/", &parts[..3]).contains(parts[3]));
}
