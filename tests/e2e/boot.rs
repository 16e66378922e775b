//! Runs that nobody asks for: at boot, with the server or without it, and at the drift check's interval.

use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::harness::{Agent, TestFleet, http, until, wait_for, write};

const KEPT: &str = "/var/lib/fleetd-agent/kept/run.json";

fn converged(states: &str) -> (TestFleet, Agent) {
    let fleet = TestFleet::start();
    fleet.write("states/conf", "from the tree\n");
    fleet.write("states/late", "{{ salt.cmd.run('echo asked') }}");
    fleet.write_states(states);
    fleet.ok(&["publish"]);
    let mut settings = fleet.agent_settings("a", Some(&fleet.token_for("a")));
    settings["offline-after"] = json!("1s");
    let agent = fleet.agent("a", settings);
    fleet.wait_for_stage("a", "ready");
    (fleet, agent)
}

#[test]
fn a_container_keeps_a_declared_file_from_proxmox_and_gets_units_that_lxc_can_start() {
    let (fleet, agent) = converged("");
    write(&agent.path("/run/systemd/container"), "lxc\n");
    write(&agent.path("/etc/resolv.conf"), "# --- BEGIN PVE ---\nnameserver 192.0.2.1\n# --- END PVE ---\n");
    fleet.write_states(
        "/etc/resolv.conf: {file.managed: [source: salt://conf]}
/unit:
  file.managed:
    - source: salt://fleetd/files/exporter.service.jinja
    - template: jinja
    - context: {description: a, account: a, command: [a]}",
    );
    fleet.ok(&["call", "a", "state.apply"]);
    assert_eq!(agent.read("/etc/resolv.conf"), "from the tree\n");
    assert!(agent.path("/etc/.pve-ignore.resolv.conf").is_file());
    assert!(agent.read("/unit").contains("=true\nProtectSystem=full\nProtectHome=read-only\n\n[Install]"));

    fleet.ok(&["call", "a", "grains.setval", "virtual_subtype", "LXC"]);
    fleet.ok(&["call", "a", "state.apply"]);
    assert!(agent.read("/unit").contains("NoNewPrivileges=true\n\n[Install]"));
}

#[test]
fn a_boot_run_waits_for_cloud_init() {
    let (fleet, agent) = converged("order: {cmd.run: [name: ls run/cloud-init >seen || true]}");
    write(&agent.path("/run/cloud-init/status.json"), "{}");
    std::fs::remove_dir_all(agent.path(KEPT).parent().unwrap()).unwrap();
    let agent = agent.reboot();
    agent.process.wait_to_say("waiting for cloud-init");
    fleet.ok(&["call", "a", "test.ping"]);
    write(&agent.path("/run/cloud-init/result.json"), "{}");
    assert!(wait_for("it has run", || agent.read("seen"), |seen| seen.contains("status")).contains("result.json"));
}

#[test]
fn a_run_that_a_reboot_cut_short_is_run_again() {
    let (fleet, agent) = converged("");
    fleet.write_states(&format!("slow: {{cmd.run: [name: 'echo in >>log; {}']}}\n/last: file.managed", until("go")));
    let mut apply = fleet.in_background(&["apply", "-y"]);
    wait_for("the run has begun", || agent.read("log"), |log| log == "in\n");
    let agent = agent.reboot();
    wait_for("it has begun again", || agent.read("log"), |log| log == "in\nin\n");
    write(&agent.path("go"), "");
    assert_eq!((apply.wait(), agent.path("/last").exists()), (Some(0), true));
}

#[test]
fn with_the_server_away_a_boot_applies_the_kept_highstate_and_says_what_it_skipped() {
    let (mut fleet, agent) = converged(
        "/conf: {file.managed: [source: salt://conf]}\n/late: {file.managed: [source: salt://late, template: jinja]}",
    );
    assert_eq!(agent.path(KEPT).metadata().unwrap().mode() & 0o777, 0o600);
    fleet.server = None;
    write(&agent.path("/conf"), "tampered");
    let agent = agent.reboot();
    agent.process.wait_to_say("the kept highstate changed 1 state; skipped: /late");
    assert_eq!(agent.read("/conf"), "from the tree\n");
    fleet.start_server();
    wait_for(
        "the server has heard of it",
        || fleet.run(&["status"]).stdout,
        |status| status.contains("skipped: /late"),
    );
}

#[test]
fn the_kept_highstate_goes_after_another_change_and_on_revocation() {
    let (fleet, agent) = converged("/conf: {file.managed: [source: salt://conf]}");
    let single = |test: &str| fleet.ok(&["call", "a", "state.single", "file.managed", "/other", test]);
    single("test=True");
    assert!(agent.path(KEPT).exists());
    single("test=False");
    assert!(!agent.path(KEPT).exists());
    fleet.apply();
    assert!(agent.path(KEPT).exists());
    fleet.keys(&["revoke", "a", "-y"]).exits(0);
    wait_for("it is dropped", || agent.path(KEPT).parent().unwrap().exists(), |exists| !exists);
}

#[test]
fn an_interval_reports_drift_or_enforces() {
    let (fleet, agent) = converged("/conf: {file.managed: [source: salt://conf]}");
    let drifted = |count: u8| {
        let sample = format!("fleetd_node_drifted_states{{node=\"a\"}} {count}\n");
        wait_for(&sample, || http::get(fleet.address, "/metrics", "").body, |metrics| metrics.contains(&sample));
    };
    fleet.write("fleet.yaml", "fleet: {name: test}\ndrift: {interval: 1s, mode: report}");
    fleet.ok(&["publish"]);
    drifted(0);
    write(&agent.path("/conf"), "tampered");
    drifted(1);
    fleet.ok(&["status"]).says("1 state had drifted: /conf");
    assert_eq!(agent.read("/conf"), "tampered");

    fleet.edit("fleet.yaml", "report", "enforce");
    fleet.ok(&["publish"]);
    drifted(0);
    assert_eq!(agent.read("/conf"), "from the tree\n");
    fleet.edit("fleet.yaml", "enforce", "enfroce");
    fleet.run(&["check"]).exits(2).says("did you mean `enforce`?");
}
