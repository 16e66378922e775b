//! A branch behind a real sshd, followed by servers on PostgreSQL, and a checkout that another user owns.

use std::process::Command;

use serde_json::json;

use super::postgres::Postgres;
use crate::git::outcome_of;
use crate::harness::git::git_in;
use crate::harness::webhook::WebhookReceiver;
use crate::harness::{Process, Ran, TestFleet, next_port, read, wait_for, write, write_program};
use crate::notify::declare;
use crate::rollouts::service::{Service, progress};

/// Serves the repository `fleet.git` beside the fleet directory. Gives the settings that follow it.
fn start_sshd(fleet: &TestFleet) -> (Process, serde_json::Value) {
    for key in ["host-key", "deploy-key"] {
        Ran::of(&mut fleet.command("ssh-keygen", &["-q", "-t", "ed25519", "-N", "", "-f", &fleet.place(key)]), "")
            .exits(0);
    }
    git_in(&fleet.path(""), &["init", "--quiet", "--bare", "fleet.git"]);
    let port = next_port();
    write(&fleet.path("known hosts"), format!("[127.0.0.1]:{port} {}", read(&fleet.path("host-key.pub"))));
    let (host_key, keys) = (fleet.place("host-key"), fleet.place("deploy-key.pub"));
    let config = format!("ListenAddress 127.0.0.1:{port}\nHostKey {host_key}\nAuthorizedKeysFile {keys}\n");
    write(&fleet.path("sshd_config"), config + "StrictModes no\nPidFile none\nUsePAM yes\n");
    std::fs::create_dir_all("/run/sshd").unwrap();
    let mut sshd = Command::new("/usr/sbin/sshd");
    let sshd = Process::start(sshd.args(["-D", "-e", "-f", &fleet.place("sshd_config")]), fleet.path("sshd.log"));
    sshd.wait_to_say("listening");
    let settings = json!({
        "git-url": format!("ssh://root@127.0.0.1:{port}{}", fleet.place("fleet.git")),
        "git-ssh-key": fleet.path("deploy-key"),
        "git-known-hosts": fleet.path("known hosts"),
        "git-mode": "apply",
        "git-every": "1s",
    });
    (sshd, settings)
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn a_commit_converges_the_machines_and_a_bad_one_stops_and_is_told_across_a_change_of_leader() {
    let (postgres, hook, host) = (Postgres::new(), WebhookReceiver::start(), TestFleet::offline());
    let (_sshd, mut settings) = start_sshd(&host);
    settings["store"] = json!(postgres.database());
    let mut leader = TestFleet::start_after(|fleet| write(&fleet.path("server.yaml"), settings.to_string()));
    let second = TestFleet::start_after(|fleet| {
        write(&fleet.path("server.yaml"), settings.to_string());
        write(&fleet.path("data/store.key"), std::fs::read(leader.path("data/store.key")).unwrap());
    });
    declare(&second, &format!("ops: {{webhook: '{}', events: [rollout.failed]}}", hook.url()));
    let service = Service::start(second, &[], "1s", &["a", "b"]);
    let fleet = &service.fleet;
    fleet.git(&["init", "--quiet"]);
    fleet.git(&["remote", "add", "origin", &host.place("fleet.git")]);
    fleet.commit("Start");
    fleet.ok(&["publish"]);

    service.write_version("2");
    assert_eq!(outcome_of(fleet, &fleet.push("A good version")), "succeeded");
    assert_eq!(service.versions(), "2 2");
    assert!(!fleet.path("data/git").exists(), "a server that does not lead has fetched");

    leader.server.take().unwrap().terminate();
    service.write_version("bad");
    service.declare("a: {rollout: {deadline: 3s}}\nb: {rollout: {deadline: 3s}}");
    assert_eq!(outcome_of(fleet, &fleet.push("A bad version")), "failed");
    assert_eq!((progress(&fleet.rollout()), service.versions()), ("failed a:failed b:waiting".into(), "bad 2".into()));
    let told = &hook.wait_for_messages(1)[0]["rollout"];
    assert_eq!(json!([told["id"], told["author"], told["message"]]), json!([2, "Ada (git)", "A bad version"]));

    write(&host.path("known hosts"), "");
    let is_refused = |ran: &Ran| ran.stdout.contains("check git-known-hosts");
    wait_for("an unknown host is refused", || fleet.ok(&["git", "status"]), is_refused);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn another_users_checkout_is_read_and_none_of_its_settings_runs_a_program() {
    let fleet = TestFleet::start();
    fleet.git(&["init", "--quiet"]);
    fleet.write(".gitattributes", "*.yaml filter=own");
    fleet.commit("Start");
    fleet.ok(&["publish"]);
    let commit = fleet.commit("Go on");
    write_program(&fleet.path("program"), &format!("touch {}; cat", fleet.place("has-run")));
    for setting in ["core.fsmonitor", "filter.own.clean"] {
        fleet.git(&["config", setting, &fleet.place("program")]);
    }
    fleet.git(&["config", "filter.own.required", "true"]);
    fleet.edit("fleet.yaml", "{name: test}\n", "{name: test} ");
    Ran::of(&mut fleet.command("chown", &["-R", "nobody", "."]), "").exits(0);

    fleet.ok(&["publish"]);
    fleet.ok(&["history"]).says(&format!("{commit:.12}+modified")).says("Go on");
    assert!(!fleet.path("has-run").exists());
}
