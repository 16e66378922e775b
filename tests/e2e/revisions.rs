use crate::harness::{TestFleet, wait_for, write};

fn version(fleet: &TestFleet, version: &str) {
    fleet.write_states(&format!("/version: {{file.managed: [contents: {version}]}}"));
}

#[test]
fn a_machine_converges_to_the_revision_that_was_last_applied_to_it() {
    let fleet = TestFleet::start();
    let (canary, other) = (fleet.join("canary"), fleet.join("other"));
    version(&fleet, "1");
    fleet.run(&["apply"]).exits(2).says("pass -y");
    fleet.apply().says("Revision 1: 2 machines ready, 2 states changed.");
    fleet.ok(&["apply"]).says("No changes.").says("Revision 1:");

    version(&fleet, "2");
    fleet.ok(&["plan"]).says("differs from revision 1").says("-1\n      +2");
    fleet.ok(&["apply", "-y", "canary"]);
    write(&other.path("/version"), "drifted");
    let other = other.reboot();
    wait_for("it is back at its own revision", || other.read("/version"), |text| text == "1\n");
    assert_eq!([canary.read("/version"), fleet.join("newcomer").read("/version")], ["2\n", "1\n"]);

    version(&fleet, "3");
    fleet.ok(&["publish"]).says("revision 3");
    assert_eq!(
        (fleet.wait_for_stage("canary", "ready")["revision"].as_u64(), canary.read("/version").as_str()),
        (Some(3), "2\n")
    );
    let canary = canary.reboot();
    wait_for("its boot applies what was published", || canary.read("/version"), |text| text == "3\n");
}

#[test]
fn another_fleets_directory_and_a_stale_checkout_are_refused() {
    let fleet = TestFleet::start();
    let git = |arguments: &[&str]| fleet.git(arguments);
    git(&["init", "-q"]);
    git(&["commit", "-q", "--allow-empty", "-m", "one"]);
    git(&["commit", "-q", "--allow-empty", "-m", "two"]);
    fleet.ok(&["publish"]);
    assert_eq!(fleet.json(&["info"])["revision"]["commit"], git(&["rev-parse", "HEAD"]).trim());

    git(&["reset", "-q", "--soft", "HEAD~"]);
    fleet.run(&["publish"]).exits(2).says("pull first");
    fleet.run(&["call", "*", "state.apply"]).exits(2).says("pull first");
    fleet.ok(&["publish", "--force"]);
    fleet.write("fleet.yaml", "fleet: {name: other}");
    fleet.run(&["apply", "-y"]).exits(2).says("the server runs `test`");
    for command in [
        &["call", "*", "state.apply"][..],
        &["publish", "--force"],
        &["run", "*", "--", "true"],
        &["destroy", "-y", "*"],
        &["reboot", "-y", "*"],
        &["rollback", "-y", "1"],
        &["vm", "stop", "a"],
    ] {
        fleet.run(command).exits(2).says("the server runs `test`").says("--other-fleet");
    }
    fleet.ok(&["publish", "--other-fleet"]);

    fleet.write(".git/config", "[damaged");
    fleet.run(&["publish"]).exits(2).says("git cannot tell");
}

#[test]
fn an_existing_tree_can_be_named_and_no_link_leads_out_of_it() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    fleet.write("fleet.yaml", "fleet: {roots: {states: [../salt, ../formula]}}");
    write(&fleet.path("salt/top.sls"), "base: {'*': [app]}");
    write(&fleet.path("formula/top.sls"), "base: {'*': [shadowed]}");
    write(&fleet.path("formula/app.sls"), "/app: file.managed");
    fleet.apply();
    assert!(agent.path("/app").exists());

    write(&fleet.path("formula/app.sls"), "/app: file.manged");
    fleet.run(&["plan"]).exits(2).says("../formula/app.sls:1:");
    std::os::unix::fs::symlink(fleet.path("data/server.key"), fleet.path("salt/key")).unwrap();
    fleet.run(&["plan"]).exits(2).says("a link that leaves the tree");
}

#[test]
fn a_mistake_that_only_one_machines_grains_cause_holds_up_no_other() {
    let fleet = TestFleet::start();
    let mut settings = fleet.agent_settings("odd", Some(&fleet.token_for("odd")));
    settings["metrics-listen"] = "127.0.0.1:0".into();
    let (_odd, plain) = (fleet.agent("odd", settings), fleet.join("plain"));
    fleet.wait_for_stage("odd", "ready");
    fleet.write_states("{% if 'metrics_port' in grains %}{{ undefined }}{% endif %}\n/a: file.managed");
    fleet.run(&["apply", "-y"]).exits(1).says("odd: its states do not compile").says("1 machine ready");
    assert!(plain.path("/a").exists());
}
