//! A planner's files are not trusted.

use std::io::ErrorKind;
use std::net::TcpListener;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use serde_json::{Value, json};

use super::{PASSWORD, give_password, requests_to};
use crate::harness::https::Web;
use crate::harness::measure::family;
use crate::harness::site::Site;
use crate::harness::{Ran, TestFleet, read, wait_for, write};
use crate::remote::{log_in, remotely};

fn plan(fleet: &TestFleet) -> Ran {
    remotely(fleet, &["plan", "--offline"]).never_says(PASSWORD)
}

fn plan_file(fleet: &TestFleet, template: &str) -> Ran {
    fleet.write_states("/tmp/shown: {file.managed: [source: salt://shown, template: jinja]}");
    fleet.write("states/shown", template);
    plan(fleet)
}

fn files_in(fleet: &TestFleet, folder: &str) -> usize {
    fleet.path(folder).read_dir().unwrap().count()
}

#[test]
fn a_planners_files_run_nothing_read_no_secret_and_redirect_nothing() {
    let site = Site::start();
    let fleet = &site.fleet;
    give_password(fleet);
    let mine = "mine: {enabled: true, functions: {kept: {mine_function: cmd.run, cmd: echo only-in-the-mine}}}";
    fleet.write("fleet.yaml", format!("{mine}\n{}", site.fleet_file()));
    fleet.ok(&["publish"]);
    let _agent = fleet.join("host");
    fleet.ok(&["call", "host", "mine.update"]);
    fleet.ok(&["call", "host", "mine.get", "*", "kept"]).says("only-in-the-mine");
    fleet.ok(&["call", "host", "grains.setval", "careless", PASSWORD]);
    log_in(fleet, "ci", "planner");
    let state = || {
        (["history", "audit"].map(|it| fleet.json(&[it])), fleet.json(&["jobs", "list"]), files_in(fleet, "data/files"))
    };
    let (before, requests) = (state(), requests_to(&site));

    remotely(fleet, &["info", "--out=json"]).exits(0).never_says(&fleet.place("data"));
    for command in [&["plan"][..], &["publish"], &["status"], &["render", "host"], &["call", "host", "pillar.items"]] {
        remotely(fleet, command).exits(2).says("has the role planner");
    }

    let trace = fleet.place("trace");
    fleet.write_states(&format!(
        "{{% do salt['cmd.run']('touch {trace}') %}}\nrun: {{cmd.run: [name: touch {trace}, unless: touch {trace}]}}"
    ));
    plan(fleet).exits(0).says("states/main.sls:1: cmd.run was not called");
    assert!(!fleet.path("trace").exists());

    reads_no_secret(fleet);

    let elsewhere = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", elsewhere.local_addr().unwrap());
    write(&fleet.path("servers-own"), "only-on-the-server");
    fleet.edit("fleet.yaml", &site.proxmox.url(), &url);
    let notify = format!(
        "notify: {{ops: {{webhook: '{url}', token: !secret pve-token, ca_file: {}}}}}",
        fleet.place("servers-own")
    );
    fleet.write("fleet.yaml", format!("{notify}\nvms: {{new: {{profile: auto}}}}\n{}", site.fleet_file()));
    plan_file(fleet, "").exits(0).has_row("~ sites.pve").has_row("+ notify.ops").never_says("servers-own");
    elsewhere.set_nonblocking(true).unwrap();
    assert_eq!(elsewhere.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!((state(), requests_to(&site)), (before, requests));
}

fn reads_no_secret(fleet: &TestFleet) {
    plan_file(fleet, "{{ pillar.password | reverse }} {{ pillar.password }}").exits(0).says("-bd-terces secret-db-");
    plan_file(fleet, "{{ raise(pillar.password) }}").exits(2).says("secret-db-");
    plan_file(fleet, "{{ grains.careless | upper }}").exits(0).says("<SECRET>");
    plan_file(fleet, "{{ salt['mine.get']('*', 'kept') }}").exits(0).never_says("only-in-the-mine");
    plan_file(fleet, &format!("{{{{ pillar.password == '{PASSWORD}' }}}}")).exits(0).has_row("+ False");
    plan_file(fleet, "{% include '../secrets.yaml' %}").exits(2);
    plan_file(fleet, "").exits(0);
    remotely(fleet, &["plan", "--offline", "I@password:correct*"]).exits(2).says("no machine matches");

    // A mask on a right guess would confirm it.
    fleet.write("states/shown", PASSWORD);
    remotely(fleet, &["plan", "--offline"]).exits(0).says(PASSWORD).never_says("<secret>");

    let pillar = read(&fleet.path("fleet/pillar/common.sls"));
    fleet.write("pillar/common.sls", "password: {{ secret('pve-token') }}");
    plan(fleet).exits(2).says("a site's credential");
    fleet.write("pillar/common.sls", pillar);
}

#[test]
fn a_planner_exhausts_neither_the_compiler_nor_the_disk() {
    let fleet = TestFleet::start();
    fleet.write("fleet.yaml", "fleet: {name: test}\nhosts: {a: {}}");
    fleet.ok(&["publish"]);
    log_in(&fleet, "ci", "planner");
    let workers = || family(fleet.server_id()).len() - 1;

    let doubling = "{% set n = namespace(t='x') %}{% for i in range(99) %}{% set n.t = n.t ~ n.t %}{% endfor %}";
    plan_file(&fleet, doubling).exits(2).says("limit of");
    let shown = plan_file(&fleet, "{{ 'x' * 1000000 }}").exits(0).says("sha256");
    assert!(shown.stdout.len() < 2000);

    // No limit of the compiler's holds this back: each machine has its own copy of the pillar.
    let large = "x".repeat(1 << 20);
    fleet.write("fleet.yaml", format!("fleet: {{name: test}}\nhosts:\n  h[1:9999]: {{pillar: {{a: {large}}}}}"));
    let snapshot = propose(&fleet, &[("fleet.yaml", &read(&fleet.path("fleet/fleet.yaml")))]);
    let refusal = as_planner(&fleet, "POST", "/v1/plan/offline", &json!({"snapshot": snapshot}).to_string());
    assert!(refusal["error"].as_str().unwrap().contains("past the limit of 512 MiB of memory"), "{refusal}");

    fleet.write("fleet.yaml", "fleet: {name: test}\nhosts:\n  h[1:999]: {}");
    fleet.write("states/shown", "{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}");
    let clients: Vec<_> =
        (0..6).map(|_| fleet.in_background(&["--server", &fleet.url(), "plan", "--offline", "--force"])).collect();
    wait_for("a plan is being made", workers, |count| *count > 0);
    clients.last().unwrap().wait_to_say("still working on");
    fleet.ok(&["status"]);
    assert_eq!(workers(), 1);
    drop(clients);
    wait_for("no plan is left running", workers, |count| *count == 0);

    fills_no_disk(&fleet);
}

fn as_planner(fleet: &TestFleet, method: &str, path: &str, body: &str) -> Value {
    let token = read(&fleet.path("token"));
    let headers = [("authorization", &*format!("Bearer {token}")), ("content-type", "application/json")];
    let answer = Web::new().send(method, &format!("{}{path}", fleet.url()), &headers, body);
    serde_json::from_str(&answer.body).unwrap_or_else(|_| panic!("{answer:?}"))
}

/// Sends files as a client would that checks nothing first.
fn propose(fleet: &TestFleet, files: &[(&str, &str)]) -> Value {
    write(&fleet.path("token"), fleet.api_token("raw", "planner"));
    let mut manifest = json!({"files": {}});
    for (path, text) in files {
        as_planner(fleet, "PUT", &format!("/v1/files/{}", Digest::of(text)), text);
        manifest["files"][path] = json!({"digest": Digest::of(text), "size": text.len()});
    }
    as_planner(fleet, "POST", "/v1/snapshots", &manifest.to_string())["snapshot"].take()
}

fn fills_no_disk(fleet: &TestFleet) {
    let list = |size: usize| json!({"files": {"big": {"digest": Digest::of("unpublished"), "size": size}}}).to_string();
    let refusal = as_planner(fleet, "POST", "/v1/snapshots", &list(limits::PROPOSED_FILE + 1));
    assert!(refusal["error"].as_str().unwrap().contains("big is over a planner's limit"), "{refusal}");

    // What an operator has sent and not published is out of a planner's reach.
    fleet.write("fleet.yaml", "fleet: {name: test}");
    fleet.write("states/shown", "unpublished");
    fleet.ok(&["plan", "--offline"]);
    assert_eq!(as_planner(fleet, "POST", "/v1/snapshots", &list(11))["missing"], json!([Digest::of("unpublished")]));

    let earlier = fleet.path("data/proposals/earlier");
    std::fs::File::create(&earlier).unwrap().set_len(limits::PROPOSALS as u64).unwrap();
    plan_file(fleet, "one more").exits(0);
    assert!(!earlier.exists());
}
