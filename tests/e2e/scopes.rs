//! Staging's operators against production, by every way in: routes, targets, the mine, hooks and edits of the files.

use fleetd_shared::digest::{Content, Digest};
use serde_json::{Value, json};

use crate::harness::http::Answer;
use crate::harness::https::Web;
use crate::harness::site::Site;
use crate::harness::{Agent, Ran, TestFleet, column, read, wait_for};
use crate::remote::remotely;

const PRODUCTION_SECRET: &str = "correct-horse-battery";
const STAGING_SECRET: &str = "staging-password";
const FLEET: &str = "\
mine: {enabled: true, functions: {name: {mine_function: grains.get, key: id}}}
hosts:
  prod-db: {tags: [prod], pillar: {password: !secret prod}}
  stage: {tags: [staging], pillar: {password: !secret staging}}
";
const STATES: &str = "/password: {file.managed: [contents_pillar: password]}\n";

/// Logs in with a new token, which it gives.
fn log_in(fleet: &TestFleet, name: &str, role: &str, scope: &str) -> String {
    let token = fleet.ok(&["token", "create", name, "--role", role, scope]).stdout.trim().to_owned();
    let key = fleet.json(&["info"])["https_key"].take();
    fleet.piped(&["login", &fleet.url(), "--fingerprint", key.as_str().unwrap()], &token).exits(0);
    token
}

struct Team {
    fleet: TestFleet,
    production: Agent,
    staging: Agent,
    token: String,
}

impl Team {
    fn start() -> Self {
        let fleet = TestFleet::start();
        let [production, staging] = ["prod-db", "stage"].map(|id| fleet.join(id));
        fleet.write("fleet.yaml", FLEET);
        fleet.set_secret("prod", PRODUCTION_SECRET);
        fleet.set_secret("staging", STAGING_SECRET);
        fleet.write_states(STATES);
        fleet.apply();
        let token = log_in(&fleet, "sam", "operator", "--tag=staging");
        Self { fleet, production, staging, token }
    }

    fn sam(&self, arguments: &[&str]) -> Ran {
        remotely(&self.fleet, arguments).never_says(PRODUCTION_SECRET)
    }

    /// Where only the published files count.
    fn sam_elsewhere(&self, arguments: &[&str]) -> Ran {
        let mut command =
            self.fleet.command(&self.fleet.program, &[&["--server", &self.fleet.url()], arguments].concat());
        Ran::of(command.current_dir(self.fleet.path("config")), "")
    }

    fn api(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        let bearer = format!("Bearer {}", self.token);
        let headers = [("authorization", bearer.as_str()), ("content-type", "application/json")];
        let answer = Web::new().send(method, &format!("{}{path}", self.fleet.url()), &headers, body);
        (answer.status, answer.body)
    }
}

#[test]
fn a_scope_sees_and_touches_only_its_own_machines_whatever_they_claim() {
    let team = Team::start();
    let fleet = &team.fleet;
    fleet.ok(&["call", "prod-db", "grains.setval", "tags", "[staging]"]);
    fleet.ok(&["run", "--batch=1", "*", "--", "cat password >&2; echo from-$(basename $PWD)"]);
    fleet.ok(&["run", "prod-db", "--", "echo production-only"]);
    fleet.ok(&["maintenance", "enable", "prod-db", "--reason", "production-only"]);
    let job = fleet.jobs_of("prod-db", "call").pop().unwrap()["id"].as_str().unwrap().to_owned();

    team.sam(&["run", "*", "--", "touch touched"]).exits(0).never_says("prod-db");
    assert_eq!([&team.staging, &team.production].map(|it| it.path("touched").exists()), [true, false]);
    for target in ["prod-db", "T@prod", "not stage", "G@tags:staging", "I@password:correct*", "E@prod.*"] {
        for command in [
            &["run", target, "--", "true"][..],
            &["plan", target],
            &["plan", "--offline", target],
            &["render", target],
            &["apply", "-y", target],
            &["rollback", "-y", "1", target],
            &["reboot", "-y", target],
            &["patch", "-y", target],
            &["status", target],
            &["changes", target],
            &["maintenance", "enable", target, "--reason", "mine"],
        ] {
            team.sam(command).exits(2).says("machine matches");
        }
    }
    team.sam(&["join", "prod-db-2"]).exits(2).says("in your scope");
    team.sam(&["jobs", "show", &job]).exits(2).says("outside your scope");
    team.sam(&["jobs", "cancel", &job]).exits(2).says("limited to tag staging");
    team.sam(&["jobs", "list", "--machine=prod-db"]).exits(2).says("in your scope");
    let (url, bearer) = (format!("{}/v1/keys", fleet.url()), format!("Bearer {}", fleet.api_token("vera", "viewer")));
    let keys: Value =
        serde_json::from_str(&Web::new().send("GET", &url, &[("authorization", &bearer)], "").body).unwrap();
    let revoke = json!({"action": "revoke", "keys": [["prod-db", keys[0]["fingerprint"]]]});
    assert!(team.api("POST", "/v1/keys", &revoke.to_string()).1.contains("in your scope"));
    assert_eq!(fleet.status("prod-db")["key"], "accepted");

    let jobs = team.sam(&["jobs", "list", "--out=json"]).json();
    let mut paths =
        ["status", "members", "inventory", "keys", "jobs", "rollouts/1", "rollouts/2", "changes?target=*", "audit"]
            .map(String::from)
            .to_vec();
    paths.extend(column(&jobs, "id").as_array().unwrap().iter().map(|id| format!("jobs/{}", id.as_str().unwrap())));
    for path in paths {
        let (status, body) = team.api("GET", &format!("/v1/{path}"), "");
        assert!(status == 200 && body.contains("stage") && !body.contains("prod-db"), "{path}: {body}");
    }
    let web = Web::new();
    let login = web.sign_in(fleet, &team.token).unwrap();
    let page = |path: &str| web.page(&format!("{}{path}", fleet.url()), &login);
    for path in ["/", "/machines/stage", "/keys", "/jobs", "/rollouts", "/rollouts/1", "/history", "/audit", "/plan"] {
        let Answer { status, body, .. } = page(path);
        assert!(status == 200 && !body.contains("prod-db") && !body.contains("production-only"), "{path}: {body}");
    }
    for path in ["/machines/prod-db", &format!("/jobs/{job}"), &format!("/jobs/{job}/output?machine=prod-db")] {
        assert_eq!(page(path).status, 404, "{path}");
    }
    assert!(!page("/keys/prod-db").body.contains(keys[0]["fingerprint"].as_str().unwrap()));
    assert!(!page("/jobs?q=prod-db").body.contains("production-only"));
    let plan = web.submit(&format!("{}/plan", fleet.url()), &login.cookie, &format!("csrf={}", login.csrf));
    assert!(plan.status == 200 && plan.body.contains("stage") && !plan.body.contains("prod-db"), "{plan:?}");
    assert_eq!(team.api("GET", "/v1/maintenance", ""), (200, "[]".into()));
}

#[test]
fn no_edit_of_the_files_reaches_production_or_its_secrets() {
    let team = Team::start();
    let fleet = &team.fleet;
    let newest = || fleet.json(&["info"])["revision"]["number"].take();

    fleet.write_states(&format!("{STATES}/new: {{file.managed: [contents: new]}}\n"));
    fleet.write("fleet.yaml", format!("{FLEET}schedules: {{all: {{every: 1m, target: '*', run: 'touch x'}}}}\n"));
    team.sam(&["plan", "--offline"]).exits(0).says("1 of 1 machine").never_says("prod-db");
    team.sam(&["apply", "-y"]).exits(0).never_says("prod-db");
    assert_eq!((team.staging.read("new"), team.staging.read("password").trim()), ("new\n".into(), STAGING_SECRET));
    assert!(!team.production.path("new").exists());
    assert_eq!((newest(), fleet.json(&["jobs", "schedules"])), (json!(1), json!([])));
    fleet.ok(&["history"]).says("(only tag staging)");
    team.sam(&["call", "stage", "state.apply"]).exits(0).never_says("differs");

    fleet.ok(&["rollback", "-y", "2"]);
    assert_eq!(fleet.status("prod-db")["revision"], 1, "not even an admin takes a scope's files to production");
    team.sam(&["rollback", "-y", "1"]).exits(0).never_says("prod-db");

    for (from, to, refusal) in [
        ("[prod]", "[staging]", "puts prod-db in the scope"),
        ("[staging]", "[staging, prod]", "gives stage the tag prod"),
        ("hosts:", "hosts:\n  prod-db-2: {tags: [staging]}", "adds the host prod-db-2"),
        ("  stage: {", "  stage: {rollout: {pre: {states: main, on: prod-db}}, ", "hook of stage run on prod-db"),
    ] {
        fleet.write("fleet.yaml", FLEET.replacen(from, to, 1));
        for command in [&["apply", "-y", "--force"][..], &["publish", "--force"], &["call", "*", "state.apply"]] {
            team.sam(command).exits(2).says(refusal);
        }
    }

    fleet.write("fleet.yaml", FLEET.replace("!secret staging", "!secret prod"));
    team.sam(&["apply", "-y"]).exits(2).says("the secret `prod`, with this value, is not one of the scope's");
    team.sam(&["call", "stage", "state.apply"]).exits(1).says("is not one of the scope's");
    refuses_forged_snapshots(&team);

    fleet.write("fleet.yaml", FLEET);
    let swapped = read(&fleet.path("fleet/secrets.yaml")).replace("staging:", "old:").replace("prod:", "staging:");
    fleet.write("secrets.yaml", swapped);
    team.sam(&["call", "stage", "state.apply"]).exits(1).says("the secret `staging`, with this value");
    assert_eq!(team.staging.read("password").trim(), STAGING_SECRET);

    fleet.piped(&["--server", &fleet.url(), "secret", "set", "staging"], "sams-own").exits(0);
    team.sam(&["apply", "-y"]).exits(0);
    team.sam(&["rollback", "-y", "2"]).exits(0);
    assert_eq!(team.staging.read("password").trim(), "sams-own");

    fleet.piped(&["--server", &fleet.url(), "secret", "set", "prod"], "also-sams").exits(0);
    fleet.write("fleet.yaml", FLEET.replace("!secret staging", "!secret prod"));
    team.sam(&["apply", "-y"]).exits(0);
    team.sam(&["run", "stage", "--", "echo correct-h…"]).says("| correct-h…");
    fleet.ok(&["rollback", "-y", "1"]);

    let guesses = team.sam(&["run", "stage", "--", "echo correct-h… correct-x… staging-p…"]).exits(0);
    guesses.says("correct-h… correct-x… <secret>");
}

/// A snapshot is only a file, so anyone can upload one that says what they like of its secrets.
fn refuses_forged_snapshots(team: &Team) {
    let upload = |text: &str| assert_eq!(team.api("PUT", &format!("/v1/files/{}", Digest::of(text)), text).0, 200);
    let entry =
        |path: &str| (path.to_owned(), json!(Content::of(read(&team.fleet.path("fleet").join(path)).as_bytes())));
    let files: serde_json::Map<_, _> = ["fleet.yaml", "secrets.yaml"].map(entry).into_iter().collect();
    let call = |limit: Value| {
        let manifest =
            json!({"edition": fleetd_shared::edition::Edition::CURRENT, "limit": limit, "files": files}).to_string();
        upload(&manifest);
        let request = json!({"target": "stage", "function": "pillar.items", "snapshot": Digest::of(&manifest)});
        team.api("POST", "/v1/call", &request.to_string()).1
    };
    let (generous, unlimited) = (call(json!({"scope": {"tags": ["staging"]}, "secrets": ["prod"]})), call(Value::Null));
    assert!(generous.contains("does not have the secret `prod`"), "{generous}");
    assert!(unlimited.contains("not sent with your scope"), "{unlimited}");
}

#[test]
fn the_mine_and_hooks_cross_a_scope_only_as_the_published_files_say() {
    let team = Team::start();
    let fleet = &team.fleet;
    let shared = "mine_functions: {shared: {mine_function: grains.get, key: id, allow_tgt: stage}}, password";
    let hook = "  stage: {rollout: {settle: 0s, pre: {states: drain, on: prod-db}}, ";
    fleet.write("fleet.yaml", FLEET.replacen("password", shared, 1).replace("  stage: {", hook));
    fleet.write("states/drain.sls", "/drained: {file.managed: [contents: published]}");
    fleet.apply();
    fleet.ok(&["call", "*", "mine.update"]);

    let for_sam = |target, name| {
        let call = ["call", "stage", "mine.get", target, name, "tgt_type=compound", "--out=json"];
        team.sam_elsewhere(&call).exits(0).json()["stage"].to_string()
    };
    fleet.ok(&["call", "stage", "mine.get", "*", "name"]).says("prod-db");
    assert_eq!(for_sam("*", "name"), r#"{"stage":"stage"}"#);
    assert_eq!(for_sam("*", "shared"), r#"{"prod-db":"prod-db"}"#);
    assert_eq!(for_sam("I@password:correct*", "shared"), "{}");

    fleet.write("states/drain.sls", "/drained: {file.managed: [contents: edited]}");
    fleet.write_states("/peers: {file.managed: [contents: \"{{ salt['mine.get']('*', 'name') | join(',') }}\"]}");
    team.sam(&["apply", "-y"]).exits(0);
    assert_eq!((team.staging.read("peers"), team.production.read("drained")), ("stage\n".into(), "published\n".into()));

    // A fleet-wide rollout that has stopped may still be resumed.
    fleet.write_states("broken: {cmd.run: [name: 'exit 1']}");
    fleet.run(&["apply", "-y"]).exits(1);
    let id = fleet.rollout()["id"].to_string();
    fleet.write_states(STATES);
    team.sam(&["apply", "-y"]).exits(2).says(&format!("would stop rollout {id}"));
    team.sam(&["rollout", "abort", &id]).exits(2).says("limited to tag staging");

    // One that is done with staging holds nobody up, and stays as it is.
    fleet.write("fleet.yaml", FLEET.replace("prod-db: {", "prod-db: {after: stage, "));
    fleet.write_states("run: {cmd.run: [name: 'test {{ grains.id }} = stage']}");
    fleet.run(&["apply", "-y"]).exits(1).says("prod-db");
    let id = fleet.rollout()["id"].to_string();
    fleet.write_states(STATES);
    team.sam(&["apply", "-y"]).exits(0);
    assert_eq!(fleet.json(&["rollout", "show", &id])["state"], "failed");
}

#[test]
fn a_sites_scope_makes_and_destroys_its_own_vms_and_no_others() {
    let site = Site::start();
    let fleet = &site.fleet;
    site.declare("old: {profile: bare}");
    fleet.apply();
    log_in(fleet, "olga", "operator", "--site=other");
    for command in [&["vm", "stop", "-y", "old"][..], &["vm", "snapshots", "old"], &["destroy", "-y", "old"]] {
        assert_eq!(remotely(fleet, command).code, Some(2), "{command:?}");
    }
    site.declare("old: {profile: bare}\nnew: {profile: bare}");
    remotely(fleet, &["apply", "-y", "--allow-destroy"]).exits(2).says("no machine");
    assert_eq!(site.vmids().len(), 1);

    log_in(fleet, "pia", "operator", "--site=pve");
    remotely(fleet, &["apply", "-y"]).exits(0);
    remotely(fleet, &["status", "new"]).exits(0).never_says("no longer declared");
    remotely(fleet, &["vm", "forget", "-y", "new"]).exits(2).says("limited to site pve");
    site.declare("old: {profile: bare}");
    fleet.write("vms/hosts.yaml", "hosts: {new: {tags: [prod]}}");
    fleet.run(&["publish"]).exits(2).says("the scope site pve has made a VM new");
    fleet.write("vms/hosts.yaml", "hosts: {}");
    remotely(fleet, &["apply", "-y", "--allow-destroy"]).exits(0);
    wait_for("the VM is gone", || site.vmids().len(), |count| *count == 1);
    let _host_of_that_name = fleet.join("new");
    assert_eq!(fleet.status("new")["revision"], 1);

    fleet.run(&["token", "create", "x", "--role=admin", "--site=pve"]).exits(2).says("always for the whole fleet");
    fleet.ok(&["token", "list"]).says("operator for site pve");
}
