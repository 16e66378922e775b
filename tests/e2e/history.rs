//! Every run is on record, with its cause, its revision and its changes.

use serde_json::{Value, json};

use crate::harness::relay::Relay;
use crate::harness::{FLEETD, Ran, TestFleet, column, read, until, wait_for, write};

fn write_conf(fleet: &TestFleet, contents: &str) {
    fleet.write_states(&format!("/etc/app/conf: {{file.managed: [contents: {contents}, makedirs: True]}}"));
}

fn id_of(job: &Value) -> &str {
    job["id"].as_str().unwrap()
}

fn wait_for_ended_job(fleet: &TestFleet, machine: &str, cause: &str) -> Value {
    let has_one = |jobs: &Vec<Value>| jobs.first().is_some_and(|job| job["awaited"] == 0);
    wait_for(&format!("a job of the cause {cause} has ended"), || fleet.jobs_of(machine, cause), has_one).remove(0)
}

#[test]
fn the_runs_at_acceptance_apply_boot_and_drift_are_jobs_with_their_diffs() {
    let mut fleet = TestFleet::start();
    write_conf(&fleet, "one");
    fleet.ok(&["publish"]);
    let agent = fleet.join("a");
    write_conf(&fleet, "two");
    fleet.apply();

    write(&agent.path("/etc/app/conf"), "edited\n");
    let agent = agent.reboot();
    wait_for_ended_job(&fleet, "a", "boot");

    write(&agent.path("/etc/app/conf"), "drifted\n");
    fleet.write("fleet.yaml", "fleet: {name: test}\ndrift: {interval: 1s, mode: enforce}");
    fleet.ok(&["publish"]);
    wait_for_ended_job(&fleet, "a", "drift");

    fleet.crash_server();
    for (cause, revision, shown) in
        [("accept", 1, "/etc/app/conf"), ("apply", 2, "-one"), ("boot", 2, "-edited"), ("drift", 3, "-drifted")]
    {
        let job = wait_for_ended_job(&fleet, "a", cause);
        assert_eq!(json!([job["cause"], job["revision"], job["succeeded"]]), json!([cause, revision, 1]));
        assert!(job["duration_ms"].is_u64(), "{job:#}");
        fleet.ok(&["jobs", "show", id_of(&job)]).says(shown);
    }
    let causes = column(&fleet.json(&["jobs", "list", "--machine", "a"]), "cause");
    assert_eq!(causes.as_array().unwrap()[..4], ["accept", "apply", "boot", "drift"]);
}

#[test]
fn a_run_that_nobody_started_can_be_cancelled_and_is_not_started_again() {
    let fleet = TestFleet::start();
    fleet.ok(&["publish"]);
    let agent = fleet.join("a");
    fleet.write_states("slow: {cmd.run: [name: 'echo $$ >>pids; exec sleep 100']}\n/later: file.managed");
    fleet.ok(&["publish"]);
    let agent = agent.reboot();
    let pids = wait_for("the boot's run has begun", || agent.read("pids"), |pids| pids.ends_with('\n'));

    let running = fleet.jobs_of("a", "boot").remove(0);
    assert_eq!(running["awaited"], 1);
    fleet.ok(&["jobs", "cancel", id_of(&running)]);
    assert_eq!(wait_for_ended_job(&fleet, "a", "boot")["cancelled"], true);
    let command_line = || read(format!("/proc/{}/cmdline", pids.trim()).as_ref());
    wait_for("the command is gone", command_line, String::is_empty);

    fleet.wait_for_stage("a", "failed");
    assert_eq!(agent.read("pids"), pids);
    assert!(!agent.path("/later").exists());
}

#[test]
fn a_highstate_that_ends_while_the_link_is_down_becomes_the_last_run() {
    let fleet = TestFleet::start();
    let relay = Relay::to(fleet.address);
    let mut settings = fleet.agent_settings("a", Some(&fleet.token_for("a")));
    settings["server"] = json!(relay.address);
    let agent = fleet.agent("a", settings);
    fleet.wait_for_stage("a", "ready");
    fleet.write_states(&format!("slow: {{cmd.run: [name: 'touch begun; {}; touch ended; false']}}", until("go")));
    fleet.ok(&["publish"]);
    let call = fleet.in_background(&["call", "a", "state.highstate"]);
    wait_for("it has begun", || agent.path("begun").exists(), |has_begun| *has_begun);

    relay.cut(true);
    call.wait_to_say("the link was lost");
    write(&agent.path("go"), "");
    wait_for("it has ended", || agent.path("ended").exists(), |has_ended| *has_ended);
    relay.cut(false);

    let job = wait_for_ended_job(&fleet, "a", "call");
    let last_run = fleet.wait_for_stage("a", "failed")["last_run"].take();
    assert_eq!(json!([last_run["job"], last_run["revision"], last_run["failed"]]), json!([job["id"], 1, 1]));
}

#[test]
fn a_revision_has_its_message_and_says_whether_the_checkout_was_modified() {
    let fleet = TestFleet::start();
    let git = |arguments: &[&str]| fleet.git(arguments);
    write_conf(&fleet, "one");
    git(&["init", "-q"]);
    git(&["add", "."]);
    git(&["commit", "-q", "-m", "Add the app\n\nWith its reasons."]);
    fleet.apply();
    fleet.ok(&["history"]).says("Add the app").never_says("modified");

    write_conf(&fleet, "two");
    fleet.ok(&["apply", "-y", "-m", "Try a setting"]);
    git(&["checkout", "-q", "."]);
    fleet.write("states/untracked.sls", "");
    fleet.ok(&["publish", "-m", "Try a state"]);

    let history = fleet.json(&["history"]);
    let commit = git(&["rev-parse", "HEAD"]);
    assert_eq!(column(&history, "commit"), json!(vec![commit.trim(); 3]));
    assert_eq!(column(&history, "modified"), json!([true, true, false]));
    assert_eq!(column(&history, "message"), json!(["Try a state", "Try a setting", "Add the app"]));
    fleet.ok(&["history"]).says("modified");
}

#[test]
fn a_revision_that_is_only_published_is_not_shown_as_applied() {
    let fleet = TestFleet::start();
    let _agent = fleet.join("a");
    write_conf(&fleet, "one");
    fleet.apply();
    write_conf(&fleet, "two");
    fleet.ok(&["publish"]);

    let status = fleet.status("a");
    assert_eq!(json!([status["last_run"]["revision"], status["revision"]]), json!([1, 2]));
    fleet.ok(&["status"]).says("2 (ran 1)");
    let history = fleet.json(&["history"]);
    assert_eq!(column(&history, "machines"), json!([1, 0]));
    assert_eq!(column(&history, "applied"), json!([0, 1]));

    fleet.apply();
    fleet.ok(&["status"]).never_says("(ran");
    assert_eq!(column(&fleet.json(&["history"]), "applied"), json!([1, 0]));
}

#[test]
fn changes_says_what_changed_by_which_revision_and_person_and_diff_compares_revisions() {
    let fleet = TestFleet::start();
    let _agents = [fleet.join("a"), fleet.join("b")];
    write_conf(&fleet, "one");
    fleet.write("states/old.sls", "");
    fleet.apply();
    write_conf(&fleet, "two");
    fleet.edit("states/main.sls", "/etc/app/conf", "/etc/apple: file.managed\n/etc/app/conf");
    std::fs::rename(fleet.path("fleet/states/old.sls"), fleet.path("fleet/states/new.sls")).unwrap();
    let mut apply = fleet.command(FLEETD, &["apply", "-y", "-m", "Raise the limit"]);
    Ran::of(apply.env("SUDO_USER", "grace"), "").exits(0);
    fleet.apply().says("0 states changed");

    let changes = |arguments: &[&str]| fleet.json(&[&["changes"], arguments].concat());
    assert_eq!(column(&changes(&["a"]), "revision"), json!([1, 2, 2]));
    assert_eq!(column(&changes(&["*", "--path=/etc/apple"]), "machine"), json!(["a", "b"]));
    assert_eq!(column(&changes(&["a", "--since=1h"]), "revision"), json!([1, 2, 2]));
    assert_eq!(changes(&["a", "--since=1ms"]), json!([]));

    let in_the_folder = changes(&["a", "--path=/etc/app"]);
    assert_eq!(column(&in_the_folder, "revision"), json!([1, 2]));
    let last = &in_the_folder[1];
    assert_eq!(json!([last["cause"], last["message"]]), json!(["apply", "Raise the limit"]));
    assert!(last["author"].as_str().unwrap().contains("grace"), "{last:#}");
    fleet.ok(&["changes", "a", "--path=/etc/app/conf"]).says("grace").says("-one").says("+two");

    let files = fleet.json(&["diff", "1", "2"])["files"].take();
    assert_eq!(column(&files, "path"), json!(["states/main.sls", "states/new.sls", "states/old.sls"]));
    assert_eq!(column(&files, "change"), json!(["changed", "added", "removed"]));
    fleet.ok(&["diff", "1"]).says("+/etc/apple: file.managed");
    fleet.run(&["diff", "9"]).exits(2).says("revision 9");
}

const OLD_SECRET: &str = "marker-before-rotation";
const NEW_SECRET: &str = "marker-after-rotation";

/// Revision 1 has the old secret and the setting `one`. Revision 2 has the new secret and `two`.
fn rotate_a_secret(fleet: &TestFleet) {
    fleet.write("vms/hosts.yaml", "hosts: {a: {pillar: {password: !secret db}}}");
    for (secret, setting) in [(OLD_SECRET, "one"), (NEW_SECRET, "two")] {
        fleet.set_secret("db", secret);
        fleet.write_states(&format!(
            "/conf: {{file.managed: [contents: {setting}]}}
/password: {{file.managed: [contents_pillar: password]}}
login: {{cmd.run: [name: 'echo {{{{ pillar.password }}}}', onchanges: [/password]]}}"
        ));
        fleet.apply();
    }
}

#[test]
fn a_rollback_shows_its_plan_and_keeps_the_newest_secrets_unless_told_otherwise() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    rotate_a_secret(&fleet);
    let on_disk = || [agent.read("conf").trim().to_owned(), agent.read("password").trim().to_owned()];

    fleet.run(&["rollback", "1"]).exits(2).says("-two").says("+one").says("db").says("--old-secrets").says("pass -y");
    assert_eq!(on_disk(), ["two", NEW_SECRET]);
    fleet.ok(&["rollback", "1", "-y"]);
    assert_eq!(on_disk(), ["one", NEW_SECRET]);
    assert_eq!(fleet.json(&["history"])[0]["rollback_of"], 1);

    fleet.ok(&["rollback", "1", "-y", "--old-secrets"]).never_says(OLD_SECRET).never_says(NEW_SECRET);
    assert_eq!(on_disk(), ["one", OLD_SECRET]);
}

#[test]
fn no_secret_is_in_the_history_in_changes_or_in_a_diff() {
    let fleet = TestFleet::start();
    let _agent = fleet.join("a");
    rotate_a_secret(&fleet);
    // A secret that was also pasted into a file by mistake.
    fleet.write("states/pasted", format!("{OLD_SECRET}\n{NEW_SECRET}\n"));
    fleet.ok(&["publish"]);

    let shows_none = |command: &[&str]| {
        fleet.ok(&[command, &["--out=json"]].concat()).never_says(OLD_SECRET).never_says(NEW_SECRET);
        fleet.ok(command).never_says(OLD_SECRET).never_says(NEW_SECRET)
    };
    let runs = fleet.jobs_of("a", "apply");
    assert_eq!(runs.len(), 2);
    for run in &runs {
        shows_none(&["jobs", "show", id_of(run)]).says("<secret>");
    }
    shows_none(&["changes", "a"]).says("/password").says("<secret>");
    shows_none(&["diff", "1", "3"]).says("secrets.yaml").says("+<secret>");
    shows_none(&["rollout", "show"]);

    // Apart from the pasted file, which is stored as it was sent.
    let search = ["-rl", "--exclude-dir=files", "-e", OLD_SECRET, "-e", NEW_SECRET, &fleet.place("data")];
    Ran::of(&mut fleet.command("grep", &search), "").exits(1);
}

#[test]
fn busy_schedules_push_out_only_their_own_jobs() {
    let fleet = TestFleet::start();
    let [_quiet, busy] = ["quiet", "busy"].map(|id| fleet.join(id));
    let call = fleet.ok(&["run", "--async", "quiet", "--", "echo by hand"]).stdout;
    fleet.write("vms/rare.yaml", "schedules: {rare: {every: 1s, target: quiet, run: 'echo seldom'}}");
    fleet.ok(&["publish"]);
    wait_for_ended_job(&fleet, "quiet", "schedule");

    // Together they start more jobs than are kept of calls.
    fleet.edit("vms/rare.yaml", "every: 1s", "cron: '0 0 29 2 *'");
    let schedule = |number| format!("  often-{number}: {{every: 1s, target: busy, run: 'echo >>runs-{number}'}}\n");
    fleet.write("vms/often.yaml", format!("schedules:\n{}", (0..10).map(schedule).collect::<String>()));
    fleet.ok(&["publish"]);
    let fewest_runs = || (0..10).map(|number| busy.read(&format!("runs-{number}")).len()).min().unwrap();
    wait_for("each has run over 20 times", fewest_runs, |runs| *runs > 20);
    fleet.write("vms/often.yaml", format!("schedules:\n{}", schedule(0).replace("every: 1s", "cron: '0 0 29 2 *'")));
    fleet.ok(&["publish"]);

    let jobs_of_one = || {
        let all = fleet.json(&["jobs", "list", "--cause=schedule"]);
        all.as_array().unwrap().iter().filter(|job| job["author"] == "schedule often-0").count()
    };
    wait_for("a schedule has 20 jobs", jobs_of_one, |count| *count == 20);
    fleet.ok(&["jobs", "show", call.trim()]).says("by hand");
    let schedules = fleet.json(&["jobs", "schedules"]);
    assert_eq!(column(&schedules, "name"), json!(["often-0", "rare"]));
    fleet.ok(&["jobs", "show", schedules[1]["last"]["job"].as_str().unwrap()]).says("seldom");
}

#[test]
fn a_machine_keeps_its_own_last_jobs_when_the_fleets_list_has_moved_on() {
    let fleet = TestFleet::start();
    fleet.ok(&["publish"]);
    let _agents = ["quiet", "busy"].map(|id| fleet.join(id));
    let early = fleet.ok(&["run", "--async", "quiet", "--", "echo early"]).stdout;
    wait_for_ended_job(&fleet, "quiet", "call");
    for number in 1..=200 {
        fleet.ok(&["run", "busy", "--", &format!("echo {number}")]);
    }

    let calls = || column(&fleet.json(&["jobs", "list", "--cause=call"]), "target");
    wait_for("the last 200 calls are listed", calls, |targets| *targets == json!(vec!["busy"; 200]));
    let last_fifty: Value = (151..=200).map(|number| format!("echo {number}")).collect();
    assert_eq!(column(&fleet.jobs_of("busy", "call").into(), "arguments"), last_fifty);
    assert_eq!(fleet.jobs_of("busy", "accept").len(), 1);
    fleet.ok(&["jobs", "show", early.trim(), "--machine", "quiet"]).says("early");
}
