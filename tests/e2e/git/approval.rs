//! `git-mode: approve`, which is the default.

use serde_json::json;

use super::{outcome_of, push, rollouts, write_version};
use crate::harness::git::GitHost;
use crate::harness::https::Web;
use crate::harness::webhook::WebhookReceiver;
use crate::notify::declare;
use crate::remote::{log_in, remotely};

/// The hidden field that holds a page's plan, as a browser would send it.
fn shown_in(page: &str) -> String {
    let escaped = page.split_once(r#"name="shown" value=""#).unwrap_or_else(|| panic!("{page}")).1;
    let value = escaped.split('"').next().unwrap().replace("&quot;", "\"");
    serde_urlencoded::to_string([("shown", value)]).unwrap()
}

#[test]
fn a_commit_runs_nothing_until_a_person_approves_the_plan_that_was_shown() {
    let (host, web) = (GitHost::start(), Web::new());
    let fleet = &host.followed_by_server(json!({}));
    let agent = fleet.join("a");
    let login = web.sign_in(fleet, &fleet.api_token("olga", "operator")).unwrap();
    let submit = |path: &str, fields: &str| {
        web.submit(&format!("{}/git/{path}", fleet.url()), &login.cookie, &format!("csrf={}&{fields}", login.csrf))
    };

    fleet.write_states("probe: {cmd.run: [name: 'true', unless: 'touch probed']}");
    let first = fleet.push("<b>Probe</b>");
    fleet.ok(&["git", "fetch"]).says("waits for approval");
    let page = web.page(&format!("{}/git", fleet.url()), &login).body;
    assert!(page.contains("&lt;b&gt;Probe") && page.contains(&first), "{page}");
    assert!(!agent.path("probed").exists(), "a dry run has run the commit's command");
    let stale = shown_in(&submit("plan", &format!("commit={first}")).body);
    assert!(agent.path("probed").exists());

    write_version(fleet, "2");
    let second = fleet.push("Add the app");
    fleet.ok(&["git", "fetch"]);
    assert!(submit("approve", &stale).body.contains("is not the latest commit"));
    fleet.run(&["git", "approve", "-y", &first]).exits(2).says("the latest commit is");
    fleet.run(&["git", "approve"]).exits(2).says("pass -y");
    assert_eq!(rollouts(fleet), 0);

    let plan = submit("plan", &format!("commit={second}")).body;
    assert!(plan.contains("/version"), "{plan}");
    assert!(submit("approve", &shown_in(&plan)).head.contains("location: /rollouts/1"));
    assert_eq!((outcome_of(fleet, &second), agent.read("version")), (json!("succeeded"), "2\n".into()));
    assert_eq!(json!([fleet.json(&["history"])[0]["author"], fleet.rollout()["author"]]), json!(["Ada", "olga"]));

    declare(fleet, &format!("ops: {{webhook: '{}'}}", WebhookReceiver::start().url()));
    let pushers_key = fleetd_daemon::secrets::SecretsKey::generate().recipient();
    fleet.write("secrets.yaml", format!("recipients: [{pushers_key}]"));
    push(fleet, "Tell me").exits(0).says("waits for an admin's approval").says("notify.ops").says(&pushers_key);
    let commit = fleet.json(&["git", "status"])["latest"]["id"].take();
    let allow = ["git", "approve", "-y", commit.as_str().unwrap(), "--allow-admin-changes"];
    log_in(fleet, "otto", "operator");
    remotely(fleet, &allow).exits(2).says("takes an admin");
    fleet.run(&["git", "approve", "-y"]).exits(2).says(&pushers_key).says("--allow-admin-changes");
    assert_eq!(rollouts(fleet), 1);
    fleet.ok(&allow).says("Revision 2");
}
