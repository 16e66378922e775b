//! Finding machines, and what has touched them.

use serde_json::json;

use super::{Reader, searching};
use crate::harness::swarm::Swarm;
use crate::harness::{TestFleet, column, wait_for};

#[test]
fn a_machines_name_finds_what_reached_it_by_a_glob_or_a_tag() {
    let fleet = TestFleet::start();
    fleet.write("fleet.yaml", "hosts: {Web-1: {tags: [front]}, db-1: {}}");
    fleet.ok(&["publish"]);
    let _agents = ["Web-1", "db-1"].map(|id| fleet.join(id));
    fleet.ok(&["run", "W*", "--", "echo by-glob"]);
    fleet.ok(&["run", "--batch=1", "T@front", "--", "echo by-tag"]);
    fleet.ok(&["run", "d*", "--", "echo elsewhere"]);
    fleet.ok(&["maintenance", "enable", "T@front", "--reason", "by-maintenance"]);

    let operator = Reader::new(&fleet, "operator");
    for path in ["/audit", "/jobs"] {
        let found = operator.sees(&searching(path, "Web-1"), &["by-glob", "by-tag"]);
        assert!(!found.contains("elsewhere"), "{found}");
        assert!(!operator.html(&searching(path, "Web-1 by-tag")).contains("by-glob"));
    }
    let rollouts = |name| operator.rows(&searching("/rollouts", name), "rollout").len();
    assert_eq!((rollouts("Web-1"), rollouts("db-1")), (1, 0));
    operator.sees(&searching("/audit", "\"Web-1\""), &["by-maintenance"]);
    let actions = column(&fleet.json(&["audit", "web-1"]), "action");
    assert_eq!(actions, json!(["publish", "join", "run", "run", "maintenance"]));
}

#[test]
fn an_entry_for_many_machines_stays_small_and_is_found_by_each() {
    let (mut fleet, runtime) = (TestFleet::start(), Swarm::runtime(16));
    let (_swarm, links) = runtime.block_on(Swarm::invite(&fleet, 14, &[fleet.address]));
    links.into_iter().for_each(|link| drop(runtime.spawn(link.run(std::future::pending()))));
    wait_for("all are alive", || column(&fleet.json(&["members"]), "status"), |all| *all == json!(vec!["alive"; 14]));
    for target in ["*", "not *12", "*"] {
        fleet.ok(&["maintenance", "enable", target]);
    }
    runtime.shutdown_background();
    fleet.crash_server();
    let found = |name| fleet.json(&["audit", "maintenance", name]);
    assert_eq!(column(&found("vm-00012"), "subject"), json!(["*", "*"]));
    assert_eq!(found("vm-00014"), json!([]));
    let entries = found("vm-00013");
    assert_eq!(entries[1]["all_machines"]["count"], 13);
    assert_eq!(entries[1]["machines"].as_array().unwrap().len(), 10);
}

#[test]
fn words_targets_services_and_declared_tags_combine() {
    let fleet = TestFleet::start();
    fleet.write("fleet.yaml", "hosts: {a: {tags: [prod]}, b: {tags: [preprod]}, c: {tags: [prod, t1, t2, t3, last]}}");
    fleet.write_states("nginx: {catalog.registered: [port: 80]}");
    fleet.ok(&["publish"]);
    let _agents = [fleet.join("a"), fleet.join("b"), fleet.agent("c", fleet.agent_settings("c", None))];
    fleet.wait_for_key("minions_pre", "c");
    fleet.ok(&["call", "a", "grains.setval", "rack", "r1"]);

    let viewer = Reader::new(&fleet, "viewer");
    for (search, expected) in [
        ("nginx G@rack:r1", "a"),
        ("nginx and not G@rack:r1", "b"),
        ("C@nginx T@prod", "a"),
        ("prod", "a b c"),
        ("\"prod\"", "a c"),
        ("last", "c"),
        ("T@last or preprod", "b c"),
    ] {
        wait_for(search, || viewer.rows(&searching("/", search), "machine").join(" "), |rows| rows == expected);
    }
    viewer.sees("/", &["c last prod t1 t2 t3"]);
    viewer.sees(&searching("/", "nginx I@a:b"), &["searching the pillar takes an operator"]);

    assert_eq!(fleet.json(&["call", "C@nginx and not T@prod", "test.ping"]), json!({"b": true}));
    assert_eq!(column(&fleet.json(&["status", "C@ng*"]), "id"), json!(["a", "b"]));
    fleet.run(&["status", "nginx"]).exits(2).says("did you mean `C@nginx`?");
    fleet.run(&["destroy", "-y", "C@nginx"]).exits(2).says("or by service, which a machine can lie about");
    fleet.write("states/top.sls", "base: {'C@nginx': [main]}");
    fleet.run(&["check"]).exits(2).says("cannot be chosen by a service").says("top.sls:1");
}
