use serde_json::json;

use crate::harness::{TestFleet, wait_for};

const MARK: &str = "/etc/mark:\n  file.managed: [contents: applied]\nnode:\n  catalog.registered: [port: 9100]";

fn published() -> TestFleet {
    let fleet = TestFleet::start();
    fleet.write_states(MARK);
    fleet.ok(&["publish"]);
    fleet
}

#[test]
fn a_pending_agent_gets_nothing_and_converges_once_it_is_accepted() {
    let fleet = published();
    let agent = fleet.agent("a", fleet.agent_settings("a", None));
    agent.process.wait_to_say("waiting for `fleetd-key accept a`");
    fleet
        .keys(&["-L"])
        .says("Accepted Keys:\nDenied Keys:\nUnaccepted Keys:\na  (from 127.0.0.1; no token)\nRejected Keys:\n");
    fleet.run(&["call", "a", "test.ping"]).exits(2).says("no accepted machine");
    fleet.apply();
    assert_eq!((agent.read("/etc/mark").as_str(), fleet.targets("").len()), ("", 0));

    fleet.keys(&["accept", "*"]).exits(2).says("-y");
    fleet.keys(&["accept", "a"]).exits(0);
    fleet.wait_for_stage("a", "ready");
    assert_eq!((agent.read("/etc/mark").as_str(), fleet.targets("").len()), ("applied\n", 1));
    let fingerprint = fleet.keys(&["-f", "a", "--out=json"]).json()["minions"]["a"].as_str().unwrap().replace(':', "");
    assert!(agent.process.log().contains(&fingerprint));
}

#[test]
fn a_rejected_agent_gets_nothing_and_returns_by_itself_once_its_key_is_deleted() {
    let fleet = published();
    let agent = fleet.agent("a", fleet.agent_settings("a", None));
    fleet.wait_for_key("minions_pre", "a");
    fleet.keys(&["-r", "a", "-y"]).exits(0);
    agent.process.wait_to_say("the key is rejected");
    fleet.keys(&["accept", "a"]).exits(2).says("is rejected");
    fleet.run(&["call", "*", "state.highstate"]).exits(2);
    assert_eq!(agent.read("/etc/mark"), "");

    fleet.keys(&["-d", "a", "-y"]).exits(0);
    fleet.wait_for_key("minions_pre", "a");
}

#[test]
fn revoking_closes_the_link_in_the_middle_of_a_job_and_outlasts_a_crash() {
    let mut fleet = published();
    let agent = fleet.join("a");
    let mut job = fleet.in_background(&[
        "call",
        "a",
        "cmd.run",
        "touch started; until [ -e done ]; do sleep 0.05; done",
        "timeout=60",
    ]);
    wait_for("the job runs", || agent.path("started").exists(), |started| *started);
    fleet.keys(&["revoke", "a", "-y"]).exits(0);
    assert_eq!(job.wait(), Some(1));
    assert!(job.log().contains("link was lost"), "{}", job.log());
    assert!(fleet.targets("").is_empty());
    crate::harness::write(&agent.path("done"), "");

    fleet.crash_server();
    std::fs::remove_file(agent.path("/etc/mark")).unwrap();
    let agent = agent.reboot();
    wait_for("it is refused again", || agent.process.log(), |log| log.matches("the key is revoked").count() >= 2);
    assert_eq!(
        (fleet.keys(&["--out=json"]).json()["minions_revoked"].clone(), agent.read("/etc/mark")),
        (json!(["a"]), String::new())
    );
}

#[test]
fn one_token_admits_one_key_and_only_under_its_own_name() {
    let fleet = published();
    let token = fleet.token_for("a");
    let _elsewhere = fleet.agent("b", fleet.agent_settings("b", Some(&token)));
    fleet.wait_for_key("minions_pre", "b");
    let rivals = ["one", "two"].map(|folder| fleet.agent(folder, fleet.agent_settings("a", Some(&token))));
    fleet.wait_for_key("minions_denied", "a");
    fleet.wait_for_stage("a", "ready");
    assert_eq!(rivals.iter().filter(|agent| agent.path("/etc/mark").exists()).count(), 1);
    fleet.run(&["join", "a"]).exits(2).says("already has a key");
}

#[test]
fn a_key_that_claims_a_declared_vm_without_its_token_needs_its_fingerprint() {
    let fleet = TestFleet::start();
    fleet.write("fleet.yaml", "sites: {here: {local: {}}}\nvms: {vm-01: {}}");
    fleet.ok(&["publish"]);
    let _agent = fleet.agent("a", fleet.agent_settings("vm-01", None));
    fleet.wait_for_key("minions_pre", "vm-01");
    fleet.keys(&["list"]).says("NO TOKEN");
    fleet.keys(&["-A", "-y"]).exits(1).says("--fingerprint");
    let fingerprint = fleet.keys(&["-F", "--out=json"]).json()["minions_pre"]["vm-01"].clone();
    fleet.keys(&["accept", "vm-01", "--fingerprint", &"0".repeat(64)]).exits(2);
    fleet.keys(&["accept", "vm-01", "--fingerprint", fingerprint.as_str().unwrap()]).exits(0);
}

#[test]
fn after_a_crash_keys_and_discovery_are_whole_and_agents_return_by_themselves() {
    let mut fleet = published();
    let _agents = ["a", "b"].map(|id| fleet.join(id));
    let (targets, first_run) = (fleet.targets("?health=passing"), fleet.status("a")["last_run"].clone());
    fleet.crash_server();
    assert_eq!((fleet.targets("?health=passing"), targets.len()), (targets, 2));
    assert_eq!(fleet.keys(&["--out=json"]).json()["minions"], json!(["a", "b"]));
    wait_for(
        "both answer",
        || fleet.json(&["call", "*", "test.ping"]),
        |answers| *answers == json!({"a": true, "b": true}),
    );
    assert_eq!(fleet.wait_for_stage("a", "ready")["last_run"], first_run, "a server's restart is no boot");
}

#[test]
fn an_agent_outlasts_a_server_that_is_away_and_tries_each_address() {
    let mut fleet = published();
    let mut settings = fleet.agent_settings("a", Some(&fleet.token_for("a")));
    settings["server"] =
        json!([format!("localhost:{}", fleet.address.port()), format!("127.0.0.2:{}", fleet.address.port())]);
    let _agent = fleet.agent("a", settings);
    fleet.wait_for_stage("a", "ready");
    assert_eq!(fleet.server.take().unwrap().terminate(), Some(0));
    fleet.address.set_ip([127, 0, 0, 2].into());
    fleet.start_server();
    fleet.wait_for_stage("a", "ready");
}

#[test]
fn states_are_applied_again_at_every_boot() {
    let fleet = published();
    let agent = fleet.join("a");
    crate::harness::write(&agent.path("/etc/mark"), "broken");
    let agent = agent.reboot();
    wait_for("it is repaired", || agent.read("/etc/mark"), |text| text == "applied\n");
}
