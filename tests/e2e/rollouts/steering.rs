//! What operators do to a rollout, and to each other's changes.

use serde_json::json;

use super::service::{COMPLAINT, Service, progress};
use crate::harness::terminal::Terminal;
use crate::harness::{FLEETD, Process, Ran, TestFleet, column, until, wait_for, write};

/// Starts to apply version 2, and returns while the first machine, `a`, is held in its restart.
fn apply_and_hold_the_first(service: &Service) -> (Process, String) {
    service.write_version("2");
    service.create("a", "hold");
    let apply = service.fleet.in_background(&["apply", "-y", "--batch=1", "--settle=0s"]);
    service.wait_for_restarts("a");
    (apply, service.fleet.rollout()["id"].to_string())
}

/// Applies version 2, which leaves the first machine, `a`, down. Returns the rollout's id.
fn fail_on_the_first(service: &Service) -> String {
    service.write_version("2");
    service.create("a", "hold");
    let mut apply = service.fleet.in_background(&["apply", "-y", "--batch=1", "--settle=0s", "--deadline=6s"]);
    service.wait_for_restarts("a");
    service.create("a", "down");
    service.remove("a", "hold");
    assert_eq!(apply.wait(), Some(1), "{}", apply.log());
    service.fleet.rollout()["id"].to_string()
}

#[test]
fn a_rollout_outlives_the_command_that_started_it() {
    let service = Service::on(&["a", "b", "c"]);
    let (apply, id) = apply_and_hold_the_first(&service);
    drop(apply);
    assert_eq!(service.fleet.status("c")["rollout"].to_string(), id);
    service.remove("a", "hold");
    service.fleet.ok(&["rollout", "show", "--follow"]);

    let rollout = service.fleet.rollout();
    assert_eq!(progress(&rollout), "succeeded a:done b:done c:done");
    assert_eq!(json!([rollout["kind"], rollout["parent"], rollout["revision"]]), json!(["apply", 1, 2]));
    assert_eq!(service.restarts(), "a b c");
    assert_eq!(service.fleet.join("newcomer").read("version"), "2\n");
}

#[test]
fn a_pause_lets_the_machine_in_progress_finish_and_starts_no_other() {
    let service = Service::on(&["a", "b"]);
    let (_apply, id) = apply_and_hold_the_first(&service);
    service.fleet.ok(&["rollout", "pause", &id]);
    service.remove("a", "hold");
    service.wait_for_progress("paused a:done b:waiting");
    assert_eq!(service.revisions(), [2, 1]);

    service.fleet.ok(&["rollout", "resume", &id]);
    assert_eq!(progress(&service.fleet.rollout()), "succeeded a:done b:done");
    assert_eq!(service.restarts(), "a b");
    service.fleet.run(&["rollout", "pause", &id]).exits(2);
    service.fleet.run(&["rollout", "show", "99"]).exits(2).says("99");
}

#[test]
fn an_abort_leaves_the_rest_on_their_revision_for_good() {
    let service = Service::on(&["a", "b"]);
    let (mut apply, id) = apply_and_hold_the_first(&service);
    service.fleet.ok(&["rollout", "abort", &id]);
    service.remove("a", "hold");
    assert_eq!(apply.wait(), Some(1), "{}", apply.log());
    assert!(apply.log().contains("aborted"), "{}", apply.log());

    let ended = wait_for("it has ended", || service.fleet.rollout(), |rollout| rollout["in_progress"] == 0);
    assert_eq!(json!([ended["state"], ended["machines"][1]["state"]]), json!(["aborted", "skipped"]));
    service.fleet.run(&["rollout", "resume", &id]).exits(2);
    assert_eq!(service.revisions(), [2, 1]);
    assert_eq!(service.restarts(), "a");
}

#[test]
fn resume_judges_the_failed_machine_again() {
    let service = Service::on(&["a", "b"]);
    let id = fail_on_the_first(&service);
    service.fleet.run(&["rollout", "resume", &id]).exits(1).says(COMPLAINT);
    assert_eq!(service.versions(), "2 1");

    service.remove("a", "down");
    service.fleet.ok(&["rollout", "resume", &id]);
    assert_eq!(progress(&service.fleet.rollout()), "succeeded a:done b:done");
    assert_eq!(service.restarts(), "a b");
}

#[test]
fn skip_goes_on_without_the_failed_machine() {
    let service = Service::on(&["a", "b"]);
    let id = fail_on_the_first(&service);
    service.fleet.ok(&["rollout", "resume", "--skip", "--async", &id]);
    service.wait_for_progress("succeeded a:failed b:done");
    assert_eq!(service.restarts(), "a b");
}

#[test]
fn a_later_change_to_the_same_machines_overtakes_an_unfinished_rollout() {
    let service = Service::on(&["a", "b", "c"]);
    let fleet = &service.fleet;
    service.write_version("2");
    let mut first = fleet.in_background(&["apply", "-y", "a or b", "--settle=1h", "--deadline=2h"]);
    let id = service.wait_for_progress("running a:settling b:waiting")["id"].take();

    service.write_version("3");
    fleet.ok(&["apply", "-y", "c", "--settle=0s"]);
    assert_eq!(column(&fleet.json(&["rollout", "list"]), "state"), json!(["running", "succeeded"]));

    assert_eq!(fleet.json(&["plan", "b"])["overtakes"], json!([id]));
    fleet.ok(&["publish", "b"]);
    assert_eq!(first.wait(), Some(1), "{}", first.log());
    assert!(first.log().contains("overtaken"), "{}", first.log());
    assert_eq!(fleet.json(&["rollout", "list"])[0]["state"], "overtaken");
    assert_eq!(service.versions(), "2 1 3");
    assert_eq!(service.revisions(), [2, 3, 3]);
}

#[test]
fn an_apply_that_waited_at_its_question_does_not_revert_a_colleagues_change() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    fleet.write_states("/version: {file.managed: [contents: mine]}");
    let mut apply = Terminal::start(fleet.command(FLEETD, &["apply"]));
    apply.wait_to_say("[y/N]");

    write(&fleet.path("theirs/fleet.yaml"), "fleet: {name: test}");
    write(&fleet.path("theirs/states/top.sls"), "base: {'*': [main]}");
    write(&fleet.path("theirs/states/main.sls"), "/version: {file.managed: [contents: theirs]}");
    let mut theirs = fleet.command(FLEETD, &["-C", &fleet.place("theirs"), "apply", "-y"]);
    Ran::of(theirs.env("SUDO_USER", "grace"), "").exits(0);

    apply.type_line("y");
    assert_eq!(apply.wait(), Some(2));
    let refusal = apply.wait_to_say("nothing was changed");
    assert!(refusal.contains("grace") && refusal.contains("applied revision 1"), "{refusal}");
    assert_eq!(agent.read("version"), "theirs\n");
    assert_eq!(column(&fleet.json(&["history"]), "number"), json!([1]));
}

#[test]
fn an_apply_that_a_rollback_overtakes_does_not_take_its_success() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    fleet.write_states("/version: {file.managed: [contents: '1']}");
    fleet.apply();
    let failing = format!("failing: {{cmd.run: [name: 'touch begun; {}; false']}}", until("go"));
    fleet.write_states(&format!("/version: {{file.managed: [contents: '2']}}\n{failing}"));
    let mut apply = fleet.in_background(&["apply", "-y"]);
    wait_for("the state has begun", || agent.path("begun").exists(), |has_begun| *has_begun);

    let mut rollback = fleet.in_background(&["rollback", "1", "-y"]);
    // Its dry run takes its turn after the state, so the apply either fails by itself or is overtaken.
    wait_for("the rollback is being planned", || fleet.ok(&["audit"]).stdout, |audit| audit.contains("a rollback to"));
    write(&agent.path("go"), "");
    assert_eq!(apply.wait(), Some(1), "{}", apply.log());
    let said = apply.log();
    assert!(said.contains("cmd.run failing:") || said.contains("overtaken"), "{said}");
    assert!(!said.contains("1 machine ready"), "{said}");
    assert_eq!(rollback.wait(), Some(0), "{}", rollback.log());
    assert_eq!(agent.read("version"), "1\n");
    assert_eq!(column(&fleet.jobs_of("a", "apply").into(), "failed"), json!([0, 1, 0]));
}
