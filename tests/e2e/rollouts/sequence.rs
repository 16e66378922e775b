//! Which machines go first, and how many at once.

use serde_json::{Value, json};

use super::service::Service;
use crate::harness::{TestFleet, column};

fn planned_batches(fleet: &TestFleet) -> Value {
    fleet.json(&["plan"])["sequence"]["batches"].take()
}

#[test]
fn a_change_starts_with_one_machine_and_its_batches_double() {
    let mut service = Service::on(&["a", "b", "c", "d", "e", "f", "g", "offline", "unchanged"]);
    service.agents.get_mut("offline").unwrap().process.terminate();
    service.fleet.wait_for_stage("offline", "offline");
    service.write_version("{{ 1 if grains.id == \"unchanged\" else 2 }}");
    assert_eq!(
        service.fleet.json(&["plan"])["sequence"],
        json!({"at_once": ["unchanged"], "batches": [["a"], ["b", "c"], ["d", "e", "f", "g"]], "last": ["offline"]})
    );
    service.fleet.run(&["plan"]).says("b, c").says("d, e, f, g");

    for id in ["a", "b"] {
        service.create(id, "hold");
    }
    let mut apply = service.fleet.in_background(&["apply", "-y", "--settle=0s"]);
    service.wait_for_restarts("a");
    assert_eq!(service.revisions(), [2, 1, 1, 1, 1, 1, 1, 1, 2]);

    service.remove("a", "hold");
    service.wait_for_progress(
        "running unchanged:done a:done b:running c:done d:waiting e:waiting f:waiting g:waiting offline:waiting",
    );
    assert_eq!(service.revisions(), [2, 2, 2, 1, 1, 1, 1, 1, 2], "a batch waits for all of the one before");

    service.remove("b", "hold");
    apply.wait();
    service
        .wait_for_progress("succeeded unchanged:done a:done b:done c:done d:done e:done f:done g:done offline:offline");
    assert_eq!(service.versions(), "2 2 2 2 2 2 2 1 1");
    assert_eq!(service.revisions(), [2; 9]);
}

#[test]
fn each_kind_of_change_has_a_canary_of_its_own() {
    let fleet = TestFleet::start();
    let _agents = ["db-1", "db-2", "web-1", "web-2"].map(|id| fleet.join(id));
    fleet.write_states("/{{ grains.id.split('-')[0] }}.conf: file.managed");
    let batches = planned_batches(&fleet);
    let batch_of = |id: &str| {
        let has_it = |batch: &Value| batch.as_array().unwrap().contains(&json!(id));
        batches.as_array().unwrap().iter().position(has_it).unwrap()
    };
    assert!(batch_of("db-1") < batch_of("db-2"), "{batches}");
    assert!(batch_of("web-1") < batch_of("web-2"), "{batches}");
}

#[test]
fn after_puts_the_machines_that_it_names_first() {
    let service = Service::on(&["app", "cache", "db"]);
    service.declare("app: {after: cache}\ncache: {after: T@data}\ndb: {tags: [data]}");
    service.write_version("2");
    assert_eq!(planned_batches(&service.fleet), json!([["db"], ["cache"], ["app"]]));
    service.fleet.ok(&["apply", "-y", "--batch=100%", "--settle=0s"]);
    assert_eq!(service.restarts(), "db cache app", "no batch size overrules it");
}

#[test]
fn a_cycle_in_after_is_a_mistake() {
    let fleet = TestFleet::offline();
    fleet.write("vms/hosts.yaml", "hosts:\n  app: {after: T@data}\n  db: {tags: [data], after: app}\n");
    fleet.run(&["check"]).exits(2).says("vms/hosts.yaml:").says("app").says("db").says("`after`");

    fleet.edit("vms/hosts.yaml", ", after: app", "");
    fleet.ok(&["check"]);
}

#[test]
fn a_declared_policy_holds_and_a_flag_wins_over_it() {
    let service = Service::on(&["a", "b", "c"]);
    let fleet = &service.fleet;
    let policy = "{rollout: {batch: 2, settle: 1h, deadline: 2h}}";
    service.declare(&format!("a: {policy}\nb: {policy}\nc: {policy}"));
    service.write_version("2");
    assert_eq!(planned_batches(fleet), json!([["a", "b"], ["c"]]));
    fleet.ok(&["apply", "-y", "--batch=1", "--settle=0s", "--timeout=1m"]);
    assert_eq!(column(&fleet.rollout()["machines"], "batch"), json!([1, 2, 3]));

    // With the default deadline, this would take minutes to fail.
    let policy = "{rollout: {batch: 2, settle: 1s, deadline: 5s}}";
    service.declare(&format!("a: {policy}\nb: {policy}\nc: {policy}"));
    service.write_version("bad");
    fleet.run(&["apply", "-y", "--timeout=1m"]).exits(1);
    service.wait_for_progress("failed a:failed b:failed c:waiting");
    assert_eq!(service.versions(), "bad bad 2");
}
