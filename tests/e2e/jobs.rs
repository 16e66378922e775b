//! `fleetd run`, batches, time-outs, and jobs that outlive their CLI, their link or their server.

use serde_json::{Value, json};

use crate::harness::relay::Relay;
use crate::harness::{Agent, Ran, TestFleet, read, until, wait_for, write};

fn start(fleet: &TestFleet, target: &str, script: &str) -> String {
    fleet.ok(&["run", "--async", target, "--", script]).stdout.trim().into()
}

fn ended(fleet: &TestFleet, job: &str) -> Value {
    wait_for("the job has ended", || fleet.json(&["jobs", "show", job]), |job| job["awaited"] == 0)
}

fn wait_for_file(agent: &Agent, path: &str) -> String {
    wait_for(&format!("{path} is written"), || agent.read(path), |text| text.ends_with('\n'))
}

/// One that is dead but not yet reaped has no command line.
fn wait_until_gone(pid: &str) {
    wait_for("the process is gone", || read(format!("/proc/{}/cmdline", pid.trim()).as_ref()), String::is_empty);
}

#[test]
fn output_comes_live_and_once_and_the_words_stay_as_they_are() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    let mut run =
        fleet.in_background(&["run", "a", "--", &format!("echo first; {}; printf last; exit 3", until("go"))]);
    run.wait_to_say("a | first");
    write(&agent.path("go"), "");
    assert_eq!((run.wait(), run.log().as_str()), (Some(1), "a | first\na | last\na: exit 3\n"));

    let ran = fleet.ok(&["run", "a", "--", "sh", "-c", "echo \"$1\"; echo e >&2", "-", "$(x) 'y' \x1b"]);
    assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), ("a | $(x) 'y' \\u{1b}\n", "a | e\na: exit 0\n"));
    assert_eq!(fleet.ok(&["run", "--out=json", "a", "--", "echo hi"]).json()["a"]["stdout"], "hi");
    let flood = fleet.run(&["run", "a", "--", "seq 500000"]).exits(1).says("more bytes were left out]").stdout;
    let numbers: Vec<&str> = flood.lines().collect();
    assert!(numbers.len() > 80_000 && (1..80_000).all(|number| numbers[number - 1] == format!("a | {number}")));
}

#[test]
fn a_batch_stops_at_a_failure_and_every_target_is_accounted_for() {
    let fleet = TestFleet::start();
    let mut agents = ["a", "b", "c", "d"].map(|id| fleet.join(id));
    agents[0].process.terminate();
    fleet.wait_for_stage("a", "offline");
    write(&agents[2].path("broken"), "");
    let ran = fleet.run(&["run", "--batch=25%", "*", "--", "touch ran; test ! -e broken"]).exits(1);
    assert_eq!(
        ran.stderr,
        "a: no answer: it is not connected\nb: exit 0\nc: exit 1\nd: skipped: an earlier machine of the batch failed\n\
         Rollout 1 stopped: c failed: the command exited with 1\n\
         Next: see `fleetd status c`, and then run this again for the machines that were skipped\n"
    );
    assert!(!agents[3].path("ran").exists());
    let job = &fleet.json(&["jobs", "list"])[0];
    assert_eq!([&job["awaited"], &job["succeeded"], &job["failed"], &job["skipped"]], [0, 1, 2, 1]);
    fleet.run(&["jobs", "show", job["id"].as_str().unwrap()]).exits(1).says("(failed)").says("d: skipped");
    fleet.run(&["run", "--batch=0", "*", "--", "true"]).exits(2).says("like 5 or 10%");
    fleet.run(&["jobs", "show", "1"]).exits(2).says("there is no job 1");
}

#[test]
fn an_apply_in_batches_leaves_the_rest_on_their_revision_after_a_failure() {
    let fleet = TestFleet::start();
    let agents = ["a", "b", "c"].map(|id| fleet.join(id));
    fleet.write_states("");
    fleet.apply();
    write(&agents[1].path("broken"), "");
    fleet.write_states("step: {cmd.run: [name: test ! -e broken && touch done, creates: /done]}");
    let revisions = || ["a", "b", "c"].map(|id| fleet.status(id)["revision"].as_u64().unwrap());
    fleet.run(&["apply", "-y", "--batch=1"]).exits(1).says("1 machine not moved");
    assert_eq!(
        (revisions(), agents.each_ref().map(|agent| agent.path("done").exists())),
        ([2, 2, 1], [true, false, false])
    );
    std::fs::remove_file(agents[1].path("broken")).unwrap();
    fleet.ok(&["apply", "-y", "--batch=2"]).says("3 machines ready");
    assert!(fleet.join("newcomer").path("done").exists() && revisions() == [2; 3]);
}

#[test]
fn cancelling_and_running_out_of_time_end_the_whole_process_group() {
    let fleet = TestFleet::start();
    let agents = ["a", "b"].map(|id| fleet.join(id));
    let stubborn = "(trap '' TERM; exec sleep 100) & echo $! >child; wait";
    let job = fleet.ok(&["run", "--async", "--batch=1", "*", "--", stubborn]).stdout;
    let child = wait_for_file(&agents[0], "child");
    fleet.ok(&["jobs", "list"]).says("running");
    fleet.ok(&["jobs", "cancel", job.trim()]);
    let results = ended(&fleet, job.trim())["results"].take();
    assert_eq!(
        [&results["a"]["stderr"], &results["b"]],
        ["[killed, because the job was cancelled]", "Not run: the job was cancelled"]
    );
    wait_until_gone(&child);
    fleet.run(&["jobs", "cancel", job.trim()]).exits(2).says("has already ended");

    fleet.run(&["run", "--timeout=3s", "b", "--", stubborn]).exits(1).says("the job ran out of time");
    wait_until_gone(&wait_for_file(&agents[1], "child"));
}

#[test]
fn a_cancelled_run_starts_no_further_state_and_a_cancelled_compile_none() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    for (file, states, said) in [
        ("state", "slow: {cmd.run: [name: echo $$ >state; exec sleep 100]}", "were not run"),
        ("template", "# {{ salt.cmd.shell('echo $$ >template; exec sleep 100') }}", "before any state ran"),
    ] {
        fleet.write_states(&format!("{states}\n/later: file.managed"));
        let job = fleet.ok(&["call", "--async", "a", "state.apply"]).stdout;
        let pid = wait_for_file(&agent, file);
        fleet.ok(&["jobs", "cancel", job.trim()]);
        assert!(ended(&fleet, job.trim()).to_string().contains(said) && !agent.path("/later").exists());
        wait_until_gone(&pid);
    }
}

#[test]
fn a_job_runs_once_and_its_result_arrives_after_the_cli_the_link_and_the_server_were_lost() {
    let mut fleet = TestFleet::start();
    let relay = Relay::to(fleet.address);
    let mut settings = fleet.agent_settings("a", Some(&fleet.token_for("a")));
    settings["server"] = json!(relay.address);
    let agent = fleet.agent("a", settings);
    fleet.wait_for_stage("a", "ready");
    let script = |name: &str| format!("echo once >>{name}; {}; echo done | tee {name}-end", until("go"));
    fleet.write_states(&format!("slow: {{cmd.run: [name: '{}']}}\n/after: file.managed", script("state")));
    let waiting = fleet.in_background(&["call", "a", "state.apply"]);
    let command = start(&fleet, "a", &script("command"));
    let begun = ["state", "command"].map(|file| wait_for_file(&agent, file));

    relay.cut(true);
    waiting.wait_to_say("the link was lost; waiting");
    drop(waiting);
    write(&agent.path("go"), "");
    wait_for_file(&agent, "command-end");
    fleet.crash_server();
    fleet.run(&["jobs", "show", &command]).exits(1).says("still awaited");
    relay.cut(false);

    assert_eq!(ended(&fleet, &command)["results"]["a"]["stdout"], "done");
    let jobs = fleet.json(&["jobs", "list"]);
    let run =
        jobs.as_array().unwrap().iter().find(|job| job["function"] == "state.apply").unwrap()["id"].as_str().unwrap();
    ended(&fleet, run);
    fleet.ok(&["jobs", "show", run]).says("2 states, 2 changed");
    assert_eq!(["state", "command"].map(|file| agent.read(file)), begun);
}

#[test]
fn an_agent_that_restarts_does_not_run_a_job_again() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    let job = start(&fleet, "a", &format!("echo once >>log; {}", until("go")));
    wait_for_file(&agent, "log");
    let agent = agent.reboot();
    assert!(ended(&fleet, &job)["results"]["a"].as_str().unwrap().contains("the agent stopped"));
    write(&agent.path("go"), "");
    assert_eq!(agent.read("log"), "once\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn results_are_streamed_state_by_state() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    fleet.write_states(&format!("/first: file.managed\nslow: {{cmd.run: [name: '{}; touch ended']}}", until("go")));
    fleet.ok(&["publish"]);
    fleetd_shared::tls::install_provider();
    let api = reqwest::Client::builder().unix_socket(fleet.path("socket")).tls_certs_only([]).build().unwrap();
    let request =
        api.post("http://fleetd/v1/call").json(&json!({"target": "a", "function": "state.apply", "live": true}));
    let (mut answer, mut lines) = (request.send().await.unwrap(), String::new());
    while !lines.contains(r#"{"state":{"id":"a","result":{"name":"/first""#) {
        lines += str::from_utf8(&answer.chunk().await.unwrap().unwrap()).unwrap();
    }
    assert!(!agent.path("ended").exists());
    write(&agent.path("go"), "");
    assert!(answer.text().await.unwrap().contains("returned"));
}

#[test]
fn a_secret_is_in_no_live_line_and_no_record_of_a_job() {
    const MARKER: &str = "marker-41d7";
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    fleet.set_secret("key", MARKER);
    fleet.ok(&["publish"]);
    fleet
        .ok(&["run", "a", "--", &format!("printf marker-; sleep 0.1; echo 41d7; echo {MARKER} >&2")])
        .says("a | <secret>")
        .never_says(MARKER);
    fleet.ok(&["jobs", "list", "--out=json"]).says("<secret>").never_says(MARKER);
    fleet.write("pillar/top.sls", "base: {'*': [p]}");
    fleet.write("pillar/p.sls", "key: {{ secret('key') }}");
    write(&agent.path("/login"), "previous");
    fleet.write_states("/{{ pillar.key }}: file.directory\n/login: {file.managed: [contents: {{ ('ann:' ~ pillar.key) | base64_encode }}]}");
    fleet
        .ok(&["call", "a", "state.apply"])
        .says("holds a secret")
        .never_says(MARKER)
        .never_says(agent.read("/login").trim());
    let places = [fleet.path("data"), agent.path("/var/lib/fleetd-agent/jobs")].map(|path| path.display().to_string());
    Ran::of(&mut fleet.command("grep", &["-rl", MARKER, &places[0], &places[1]]), "").exits(1);
}

#[test]
fn functions_change_files_and_grains_and_the_server_sees_the_grains_at_once() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    let call = |words: &[&str]| fleet.ok(&[&["call", "a", "--out=json"], words].concat()).json()["a"].take();
    for words in [
        &["file.mkdir", "/srv/in"][..],
        &["file.write", "/srv/in/a", "one", "two"],
        &["file.append", "/srv/in/a", "three"],
        &["file.copy", "/srv/in/a", "/srv/b"],
        &["file.set_mode", "/srv/b", "0600"],
        &["file.rename", "/srv/b", "/srv/c"],
        &["file.symlink", "c", "/srv/link"],
        &["file.remove", "/srv/in"],
        &["saltutil.refresh_pillar"],
    ] {
        assert_eq!(call(words), true, "{words:?}");
    }
    assert!(call(&["file.replace", "/srv/c", "t.o", "2"]).as_str().unwrap().contains("-two\n+2"));
    assert_eq!(
        (agent.read("/srv/link").as_str(), call(&["file.get_mode", "/srv/c"])),
        ("one\n2\nthree\n", json!("0600"))
    );
    assert!(
        call(&["disk.usage"])["/"]["capacity"].as_str().unwrap().ends_with('%')
            && call(&["status.uptime"])["seconds"].as_u64() > Some(0)
    );

    write(&agent.path("/etc/fleetd/grains"), "\u{feff}rack: 7\r\nid: liar\r\n");
    call(&["grains.setval", "roles", "[web]"]);
    call(&["grains.append", "roles", "db"]);
    assert_eq!(
        fleet.json(&["call", "G@roles:db and G@rack:7", "grains.item", "roles", "id"]),
        json!({"a": {"roles": ["web", "db"], "id": "a"}})
    );
    write(&agent.path("/etc/fleetd/grains"), "rack: [7");
    fleet.run(&["call", "a", "grains.setval", "a", "b"]).exits(1).says("grains:1");
    wait_for("status shows the mistake", || fleet.status("a")["notes"].to_string(), |notes| notes.contains("grains:1"));
    assert_eq!(agent.read("/etc/fleetd/grains"), "rack: [7");
}
