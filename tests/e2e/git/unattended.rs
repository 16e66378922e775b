//! `git-mode: apply`.

use serde_json::json;

use super::{outcome_of, push, rollouts, write_version};
use crate::harness::git::GitHost;
use crate::harness::https::Web;
use crate::harness::site::Site;
use crate::harness::webhook::WebhookReceiver;
use crate::harness::{http, read, until, wait_for, write};
use crate::notify::declare;

#[test]
fn commits_are_rolled_out_one_after_another_and_undo_no_rollback() {
    let host = GitHost::start();
    let fleet = &mut host.followed_by_server(json!({"git-mode": "apply"}));
    let agent = fleet.join("a");
    fleet.run(&["git", "fetch"]).exits(1).says("check git-branch");

    write_version(fleet, "1");
    let first = fleet.push("Add the app\n\nWith its reasons.");
    let call =
        |token| Web::new().send("POST", &format!("{}/hooks/git", fleet.url()), &[("x-gitlab-token", token)], "{}");
    assert_eq!([call("a guess").status, call(GitHost::TOKEN).status], [401, 202]);
    assert_eq!((outcome_of(fleet, &first), agent.read("version")), (json!("succeeded"), "1\n".into()));
    fleet.ok(&["history"]).has_row(&format!("Ada {first:.12} 1 Add the app")).never_says("reasons");

    fleet.write_states(&format!("wait: {{cmd.run: [name: '{}']}}", until("go")));
    push(fleet, "Take long").exits(0).says("is applied");
    write_version(fleet, "3");
    push(fleet, "Come meanwhile").exits(0).says("is queued, because rollout 2 is not finished");
    fleet.crash_server();
    write(&agent.path("go"), "");
    let third = fleet.git(&["rev-parse", "HEAD"]);
    assert_eq!((outcome_of(fleet, &third), agent.read("version")), (json!("succeeded"), "3\n".into()));

    fleet.ok(&["rollback", "1", "-y"]);
    fleet.ok(&["git", "fetch"]).has_row("by hand machines have been given revision 1");
    fleet.write("README.md", "No part of the fleet.");
    push(fleet, "Explain").exits(0);
    write_version(fleet, "4");
    push(fleet, "Go on").exits(0).says("waits for approval, because it would replace revision 1");
    assert_eq!((rollouts(fleet), agent.read("version")), (4, "1\n".into()));
    fleet.ok(&["git", "approve", "-y"]).says("1 machine ready");

    // What was tried by hand and then pushed is not lost, so it holds nothing up.
    write_version(fleet, "5");
    fleet.commit("Try");
    fleet.ok(&["apply", "-y", "a"]);
    write_version(fleet, "6");
    push(fleet, "Finish").exits(0).says("It is applied");
}

#[test]
fn what_stopped_a_rollout_does_not_spread_with_the_next_commit() {
    let host = GitHost::start();
    let fleet = &host.followed_by_server(json!({"git-mode": "apply"}));
    let agents = [fleet.join("a"), fleet.join("b")];
    let roll_out = |message| {
        push(fleet, message).exits(0);
        let outcome = outcome_of(fleet, &fleet.git(&["rev-parse", "HEAD"]));
        json!([outcome, agents[0].read("version").trim(), agents[1].read("version").trim()])
    };
    fleet.write_states("/version: {file.managed: [contents: bad]}\nbreak: {cmd.run: [name: 'false']}");
    assert_eq!(roll_out("Break"), json!(["failed", "bad", ""]));
    fleet.write("states/unused.sls", "# Unrelated.");
    assert_eq!(roll_out("Something else"), json!(["failed", "bad", ""]));
    write_version(fleet, "good");
    assert_eq!(roll_out("Mend"), json!(["succeeded", "good", "good"]));

    fleet.write_states("break: {cmd.run: [name: 'false']}");
    assert_eq!(roll_out("Break again")[0], "failed");
    fleet.ok(&["rollout", "abort"]);
    write_version(fleet, "later");
    push(fleet, "Go on").exits(0).says("waits for approval, because rollout 4 was aborted");
}

#[test]
fn a_mistake_a_force_push_and_a_host_that_is_down_change_nothing_and_are_reported() {
    let (host, hook, web) = (GitHost::start(), WebhookReceiver::start(), Web::new());
    let mut fleet = host.followed_by_server(json!({"git-mode": "apply"}));
    let agent = fleet.join("a");
    declare(&fleet, &format!("ops: {{webhook: '{}'}}", hook.url()));
    write_version(&fleet, "1");
    push(&fleet, "Start").exits(0).says("waits for an admin").says("notify.ops");
    let commit = fleet.json(&["git", "status"])["latest"]["id"].take();
    fleet.ok(&["git", "approve", "-y", commit.as_str().unwrap(), "--allow-admin-changes"]);
    let address = fleet.address;
    let has_metric = |line: &str| http::get(address, "/metrics", "").body.contains(&format!("\nfleetd_git_{line}\n"));

    fleet.write_states("/version: file.mananged");
    push(&fleet, "Slip").exits(1).says("is refused").says("states/main.sls:1");
    fleet.ok(&["status"]).says("is refused, because it has mistakes; see `fleetd git status`");
    let viewer = web.sign_in(&fleet, &fleet.api_token("vi", "viewer")).unwrap();
    for path in ["/", "/git"] {
        let page = web.page(&format!("{}{path}", fleet.url()), &viewer).body;
        assert!(page.contains("is refused") && !page.contains("mananged"), "{page}");
    }
    assert!(has_metric("commit_refused 1"));
    let told = hook.wait_for_messages(1).remove(0);
    assert_eq!(
        (&told["event"], &told["items"][0]["detail"]),
        (&json!("git.failed"), &json!("is refused, because it has mistakes"))
    );

    host.state.lock().unwrap().is_down = true;
    fleet.run(&["git", "fetch"]).exits(1).says("503");
    assert!(has_metric("fetch_failing 1"));
    host.state.lock().unwrap().is_down = false;

    // The server's copy is lost too, as when another server comes to lead.
    fleet.server = None;
    std::fs::remove_dir_all(fleet.path("data/git")).unwrap();
    fleet.git(&["reset", "--quiet", "--hard", "HEAD~"]);
    write_version(&fleet, "2");
    let rewritten = fleet.push("Rewrite");
    fleet.start_server();
    fleet.run(&["git", "fetch"]).exits(1).says("came by a force push").never_says("failing");
    let on_top = fleet.push("Build on it");
    fleet.run(&["git", "fetch"]).exits(1).says(&format!("fleetd git accept {on_top:.12}"));
    fleet.run(&["git", "approve", "-y"]).exits(2).says("force push");
    fleet.run(&["git", "accept", &rewritten]).says("no force push to that commit");
    assert_eq!((rollouts(&fleet), agent.read("version")), (1, "1\n".into()));

    fleet.ok(&["git", "accept", &on_top[..12]]);
    wait_for("it is applied", || agent.read("version"), |version| version == "2\n");
    fleet.ok(&["audit"]).says("accepted the force push");
    assert!(has_metric("commit_refused 0") && has_metric("fetch_failing 0"));
    assert!(!read(&fleet.path("server.log")).contains(GitHost::TOKEN));
}

#[test]
fn a_commit_that_destroys_a_vm_waits_for_a_person() {
    let host = GitHost::start();
    let site = Site::of(host.followed_by_server(json!({"git-mode": "apply"})));
    let fleet = &site.fleet;
    site.declare("a: {profile: bare, vmid: 100}\nb: {profile: bare, vmid: 101}");
    push(fleet, "Start").exits(0).says("waits for an admin").says("the site pve");
    let (web, commit) = (Web::new(), fleet.json(&["git", "status"])["latest"]["id"].take());
    let admin = web.sign_in(fleet, &fleet.api_token("root", "admin")).unwrap();
    let form = format!("csrf={}&commit={}", admin.csrf, commit.as_str().unwrap());
    let plan = |query: &str| web.submit(&format!("{}/git/plan{query}", fleet.url()), &admin.cookie, &form);
    let unasked = plan("");
    assert!(unasked.status == 409 && unasked.body.contains(&site.proxmox.url().to_string()), "{unasked:?}");
    assert!(plan("?admin=true").body.contains("Approve"));
    assert!(site.writes().is_empty());
    fleet.apply();
    fleet.ok(&["git", "fetch"]).says("It is applied");

    site.declare("a: {profile: bare, vmid: 100}");
    push(fleet, "Retire b").exits(0).says("waits for approval, because it loses data on b");
    fleet.run(&["git", "approve", "-y"]).exits(1).says("--allow-destroy");
    assert_eq!(site.vmids(), [100, 101]);
    fleet.ok(&["git", "approve", "-y", "--allow-destroy"]);
    assert_eq!(site.vmids(), [100]);
}
