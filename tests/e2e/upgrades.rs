//! `fleetd upgrade-agents`, on copies of the real agent that no supervisor restarts. The lab has them under systemd.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fleetd_shared::digest::Digest;
use serde_json::json;

use crate::harness::{FLEETD, Process, Ran, TestFleet, http, read, until, wait_for, write};
use crate::lab::guides::block;

/// The server hands out the same program that the machines have.
fn fleet_of<const N: usize>(ids: [&str; N]) -> (TestFleet, [Installed; N]) {
    let (fleet, built) = (TestFleet::start(), Path::new(FLEETD).with_file_name("fleetd-agent"));
    assert!(built.exists(), "the agent is not built; run `cargo test --workspace`");
    Ran::of(Command::new("strip").arg("-o").arg(fleet.path("release")).arg(built), "").exits(0);
    offer(&fleet, &fs::read(fleet.path("release")).unwrap());
    let agents = ids.map(|id| {
        let (folder, settings) = (fleet.path(id), fleet.agent_settings(id, Some(&fleet.token_for(id))));
        write(&folder.join("agent.yaml"), settings.to_string());
        // Not with a descriptor of ours, which another test's child could hold open for writing as it is started.
        Ran::of(Command::new("cp").arg(fleet.path("release")).arg(folder.join("fleetd-agent")), "").exits(0);
        Installed::start(folder)
    });
    ids.iter().for_each(|id| drop(fleet.wait_for_stage(id, "ready")));
    (fleet, agents)
}

struct Installed {
    process: Process,
    folder: PathBuf,
}

impl Installed {
    fn start(folder: PathBuf) -> Self {
        let mut command = Command::new(folder.join("fleetd-agent"));
        command.args(["--config-dir", ".", "--data-dir", "data"]).current_dir(&folder);
        Self { process: Process::start(&mut command, folder.join("log")), folder }
    }

    /// The installed program is the one that runs, in the first process, and no other is left.
    #[track_caller]
    fn has(&mut self, program: &[u8]) {
        assert!(self.process.child.try_wait().unwrap().is_none());
        for path in [self.folder.join("fleetd-agent"), format!("/proc/{}/exe", self.process.child.id()).into()] {
            assert_eq!(Digest::of(fs::read(&path).unwrap()), Digest::of(program), "{path:?}");
        }
        assert!(!self.folder.join(".fleetd-upgrade").exists() && !self.folder.join("data/upgrade.json").exists());
    }
}

fn offer(fleet: &TestFleet, program: &[u8]) {
    write(&fleet.path("agents/fleetd-agent"), program);
}

/// It passes its trial, and on probation does this.
fn good_only_on_trial(fleet: &TestFleet, otherwise: &str) -> Vec<u8> {
    let real = fleet.place("release");
    format!("#!/bin/sh\n[ $FLEETD_AGENT_STAGE = probation ] || exec {real} \"$@\"\n{otherwise}\n").into()
}

#[test]
fn the_manual_upgrades_a_canary_and_then_the_rest() {
    let (fleet, mut agents) = fleet_of(["vm-01", "vm-02"]);
    let new = [&fs::read(fleet.path("release")).unwrap()[..], b"another build"].concat();
    offer(&fleet, &new);
    for line in block("docs/upgrades.md", "fleetd upgrade-agents").lines() {
        fleet.ok(&line.split_whitespace().skip(1).take_while(|word| *word != "#").collect::<Vec<_>>());
    }
    agents.iter_mut().for_each(|agent| agent.has(&new));
}

#[test]
fn an_upgrade_waits_for_jobs_and_keeps_the_key_and_the_process() {
    let (fleet, [mut a, mut b]) = fleet_of(["a", "b"]);
    let (old, keys) = (fs::read(fleet.path("release")).unwrap(), fleet.keys(&["-F"]).stdout);
    fleet.ok(&["upgrade-agents"]).says("a: already has the server's agent").says("b: already");

    let new = [&old[..], b"another build"].concat();
    offer(&fleet, &new);
    let folder = fleet.place("a");
    let script =
        |name: &str| format!("cd {folder}; touch began-{name}; {}; cksum fleetd-agent >saw-{name}", until(name));
    let mut run = fleet.in_background(&["call", "a", "state.single", "cmd.run", &format!("name={}", script("run"))]);
    let mut job = fleet.in_background(&["run", "a", "--", &script("job")]);
    wait_for(
        "both have begun",
        || ["run", "job"].map(|it| a.folder.join(format!("began-{it}")).exists()),
        |it| *it == [true; 2],
    );
    let mut upgrade = fleet.in_background(&["upgrade-agents", "a", "--out=json"]);
    wait_for(
        "it is a job",
        || fleet.ok(&["jobs", "list"]).stdout,
        |jobs| jobs.contains("agent.upgrade") && jobs.lines().count() == 5,
    );
    write(&a.folder.join("run"), "");
    wait_for("it is fetched", || a.folder.join(".fleetd-upgrade/fleetd-agent").exists(), |is_there| *is_there);
    fleet.ok(&["call", "a", "test.ping"]);
    write(&a.folder.join("job"), "");
    assert_eq!([run.wait(), job.wait(), upgrade.wait()], [Some(0); 3], "{}", upgrade.log());
    let version = fleetd_shared::VERSION;
    let shown: serde_json::Value = serde_json::from_str(&upgrade.log()).unwrap();
    assert_eq!(shown, json!({"a": {"changed": true, "old": version, "new": version}}));
    for name in ["saw-run", "saw-job"] {
        assert!(read(&a.folder.join(name)).contains(&format!(" {} ", old.len())), "{name}");
    }
    a.has(&new);
    b.has(&old);

    fleet.ok(&["upgrade-agents"]).says("a: already").says(&format!("b: upgraded from {version} to {version}"));
    b.has(&new);
    fleet.ok(&["run", "*", "--", "env"]).never_says("FLEETD_AGENT_STAGE");
    fleet.ok(&["status"]).never_says("two running machines");
    assert_eq!(fleet.keys(&["-F"]).stdout, keys);
}

#[test]
fn a_broken_agent_is_rolled_back_and_the_rollout_stops_at_the_first_batch() {
    let (fleet, mut agents) = fleet_of(["a", "b", "c"]);
    let old = fs::read(fleet.path("release")).unwrap();
    // The real program, with a wrong key to pin that only it gets to read.
    let lost = format!(
        "sed -i.good s/{}/{}/ agent.yaml
        (timeout 60 sh -c 'until grep -q \"not the pinned\" log; do sleep 0.02; done'; mv agent.yaml.good agent.yaml) &
        exec {} \"$@\"",
        fleet.key,
        "0".repeat(64),
        fleet.place("release")
    );
    for (program, patience, complaint) in [
        (old[..4096].to_vec(), "45s", "failed its trial"),
        (b"\x7fELF, or so it says".into(), "45s", "failed its trial"),
        (b"#!/bin/sh\necho GLIBC_9 not found >&2; exit 1".into(), "45s", "GLIBC_9 not found"),
        (b"#!/bin/sh\nexit 0".into(), "45s", "it ended without linking"),
        (b"#!/bin/sh\nexec sleep 60".into(), "1s", "killed at its time limit of 1s"),
        (good_only_on_trial(&fleet, &lost), "8s", "it went back to version"),
    ] {
        offer(&fleet, &program);
        let ran = fleet.run(&["upgrade-agents", "--batch", "2", "--patience", patience]).exits(1).says("c: skipped");
        assert_eq!(ran.stdout.matches(complaint).count(), 2, "{}", ran.stdout);
        agents.iter_mut().for_each(|agent| agent.has(&old));
        fleet.ok(&["call", "*", "test.ping"]);
    }
}

#[test]
fn a_new_agent_that_hangs_is_ended_and_the_next_start_is_the_old_one() {
    let (fleet, [mut agent]) = fleet_of(["a"]);
    offer(&fleet, &good_only_on_trial(&fleet, "exec sleep 600"));
    let mut upgrade = fleet.in_background(&["upgrade-agents", "--patience", "8s"]);
    assert_eq!(agent.process.wait(), None, "a signal ended it");
    let mut agent = Installed::start(agent.folder.clone());
    assert!(upgrade.wait() == Some(1) && upgrade.log().contains("it went back"), "{}", upgrade.log());
    agent.has(&fs::read(fleet.path("release")).unwrap());
}

#[test]
fn the_server_says_which_agent_it_lacks_and_where_to_put_it() {
    let fleet = TestFleet::start();
    let _agent = fleet.join("a");
    fleet.run(&["upgrade-agents", "--patience", "0"]).exits(2).says("from 1s to 4h");
    fleet.run(&["upgrade-agents", "b"]).exits(2).says("no accepted machine matches");
    fs::rename(fleet.path("agents/fleetd-agent"), fleet.path("agents/fleetd-agent-s390x")).unwrap();
    let advice = format!("only for s390x; put fleetd-agent-{} in {}", std::env::consts::ARCH, fleet.place("agents"));
    fleet.run(&["upgrade-agents"]).exits(1).says(&advice);
    fs::remove_file(fleet.path("agents/fleetd-agent-s390x")).unwrap();
    fleet.run(&["upgrade-agents"]).exits(1).says("the server has no agent to hand out");
}

#[test]
fn a_machine_that_was_invited_before_the_server_was_upgraded_still_gets_its_agent() {
    let mut fleet = TestFleet::start();
    let invited_with = Digest::of(read(&fleet.path("agents/fleetd-agent")));
    fleet.ok(&["join", "a"]).says(&invited_with.to_string());
    offer(&fleet, b"a later agent");
    fleet.crash_server();
    fleet.ok(&["join", "b"]).says(&Digest::of("a later agent").to_string());
    let fetch = |checksum| http::get(fleet.address, &format!("/agent/{checksum}"), "");
    assert_eq!((Digest::of(fetch(invited_with).body), fetch(Digest::of("")).status), (invited_with, 404));
}
