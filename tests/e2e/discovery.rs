use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::limits;
use serde_json::json;

use crate::harness::{TestFleet, http, wait_for, write};

#[test]
fn a_states_service_carries_all_that_prometheus_needs_and_leaves_with_its_state() {
    let fleet = TestFleet::start();
    let _agent = fleet.join("a");
    fleet.write(
        "fleet.yaml",
        "hosts: {a: {ip: '2001:db8::1', tags: [hypervisor]}}\ndiscovery: {services: {pve: {path: /pve}}}",
    );
    fleet.write_states(
        "pve:\n  catalog.registered:\n    - port: 9221\n    - path: /overridden\n    - interval: 5s\n    - params: {module: [default]}\n    \
         - labels: {team: ops}\n    - meta: {rack-no: 7}\n    - tags: [x, y]\nssh: {catalog.registered: [port: 22, scrape: False]}",
    );
    fleet.apply();
    let labels = json!({
        "job": "pve", "node": "a", "team": "ops", "__metrics_path__": "/pve", "__param_module": "default",
        "__scrape_interval__": "5s", "__scrape_timeout__": "5s", "__meta_fleetd_service": "pve", "__meta_fleetd_service_id": "pve",
        "__meta_fleetd_tags": ",x,y,", "__meta_fleetd_node_tags": ",hypervisor,", "__meta_fleetd_health": "passing", "__meta_fleetd_meta_rack_no": "7",
    });
    assert_eq!(fleet.targets(""), [json!({"targets": ["[2001:db8::1]:9221"], "labels": labels})]);
    assert!(http::get(fleet.address, "/sd", "").head.contains("content-type: application/json\r\n"));
    let counts = ["?all=1", "?service=pve&tag=x", "?tag=hypervisor", "?tag=z", "?site=pve", "?service=&health="]
        .map(|query| fleet.targets(query).len());
    assert_eq!(counts, [2, 1, 1, 0, 0, 1]);
    assert_eq!(http::get(fleet.address, "/sd?servce=pve", "").status, 400);
    assert_eq!(fleet.ok(&["catalog", "services", "--tags"]).stdout, "pve  x,y\nssh\n");
    fleet.ok(&["catalog", "nodes", "--service", "pve"]).says("a     2001:db8::1  alive");

    fleet.write_states("ssh: {catalog.registered: [port: 22, scrape: False]}");
    fleet.ok(&["call", "a", "state.apply", "main"]);
    assert_eq!(fleet.targets("").len(), 1, "only a full highstate removes a service");
    fleet.apply().says("leave the catalog");
    assert!(fleet.targets("").is_empty());
}

#[test]
fn service_files_are_picked_up_live_and_a_bad_one_spoils_nothing() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    let jobs = || {
        fleet.targets("").iter().map(|group| group["labels"]["job"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let folder = agent.path("/etc/fleetd/services.d");
    write(
        &folder.join("a.json"),
        "\u{feff}{\"service\": {\"name\": \"app\", \"port\": 1, \"tags\": [\"metrics\"]}}\r\n",
    );
    write(
        &folder.join("b.json"),
        "{\"service\": {\"name\": \"bad\", \"port\": 2, \"path\": \"/m\",\n\"labels\": {\"a-b\": \"c\"}}}",
    );
    write(
        &folder.join("c.hcl"),
        "service {\n  name = \"db\"\n  port = 3\n  path = \"/m\"\n}\nservice {\n  name = \"plain\"\n  port = 4\n}\n",
    );
    wait_for("both are listed", jobs, |jobs| *jobs == ["app", "db"]);
    let complaint = "b.json:2: `labels`: `a-b` is not valid";
    fleet.ok(&["status"]).says(complaint);
    agent.process.wait_to_say(complaint);
    fleet.server.as_ref().unwrap().wait_to_say(complaint);
    std::fs::remove_file(folder.join("a.json")).unwrap();
    wait_for("one is left", jobs, |jobs| *jobs == ["db"]);

    let many: Vec<_> = (0..limits::SERVICES).map(|number| json!({"name": format!("s{number}")})).collect();
    write(&folder.join("d.json"), json!({"services": many}).to_string());
    agent.process.wait_to_say("d.json: s127 is past the limit of 128 services");
    assert_eq!(jobs(), ["db"]);
}

#[test]
fn a_dead_machine_stays_listed_and_is_reported_at_once() {
    let fleet = TestFleet::start();
    let (killed, mut stopped) = (fleet.join("killed"), fleet.join("stopped"));
    fleet.write_states("node: {catalog.registered: [port: 9100]}");
    fleet.apply();
    drop(killed);
    assert_eq!(stopped.process.terminate(), Some(0));
    let statuses = || {
        fleet.json(&["members"]).as_array().unwrap().iter().map(|member| member["status"].clone()).collect::<Vec<_>>()
    };
    wait_for("both are gone", statuses, |statuses| *statuses == ["failed", "left"]);
    assert_eq!(["", "?health=critical", "?health=passing"].map(|query| fleet.targets(query).len()), [2, 2, 0]);
    fleet.wait_for_stage("killed", "offline");
    fleet.run(&["call", "*", "test.ping"]).exits(1).says("killed: no answer: it is not connected");
    fleet.run(&["apply", "-y"]).exits(1).says("2 not ready");
}

#[test]
fn outside_the_allowed_networks_discovery_needs_a_token_which_opens_nothing_else() {
    let fleet = TestFleet::start();
    fleet.write("fleet.yaml", "discovery: {allow: [192.0.2.0/24]}");
    fleet.ok(&["publish"]);
    let token = fleet.ok(&["token", "create", "prometheus", "--role", "discovery"]).stdout.trim().to_owned();
    let status = |authorization: &str| http::get(fleet.address, "/sd", authorization).status;
    let (bearer, basic) =
        (format!("Bearer {token}"), format!("Basic {}", BASE64_STANDARD.encode(format!("any:{token}"))));
    assert_eq!(["", "Bearer wrong", &token, &bearer, &basic].map(status), [401, 401, 200, 200, 200]);
    for request in
        ["GET /v1/info", "GET /v1/keys", "POST /v1/call", "POST /v1/secrets/open", "GET /agent/..%2Fdata%2Fserver.key"]
    {
        assert!([400, 403].contains(&http::request(fleet.address, request, &bearer).status), "{request}");
    }
    fleet.ok(&["token", "list"]).says("prometheus").never_says(&token);
    fleet.ok(&["token", "revoke", "prometheus"]);
    assert_eq!(status(&bearer), 401);
}

#[test]
fn things_with_no_agent_have_their_services_in_the_fleet_file() {
    let fleet = TestFleet::start();
    let switch = "switch: {agent: false, services: [{name: snmp, address: exporter.example, port: 9116, params: {target: sw1}}]}";
    fleet.write(
        "fleet.yaml",
        format!("hosts:\n  {switch}\n  nas: {{agent: false, services: [{{name: node, port: 9100}}]}}"),
    );
    fleet.run(&["check"]).exits(2).says("fleet.yaml:3:").says("nothing says where this service is");
    fleet.edit("fleet.yaml", "nas: {", "nas: {ip: '2001:db8::9', ");
    fleet.apply().says("2 machines ready");
    let targets = fleet.targets("?health=passing");
    let seen = targets
        .iter()
        .map(|group| json!([group["targets"][0], group["labels"]["node"], group["labels"]["__param_target"]]));
    assert_eq!(
        seen.collect::<Vec<_>>(),
        [json!(["[2001:db8::9]:9100", "nas", null]), json!(["exporter.example:9116", "switch", "sw1"])]
    );
    assert_eq!(fleet.json(&["members"]), json!([]));
    fleet.ok(&["catalog", "nodes"]).says("switch");
    fleet.write("fleet.yaml", "");
    fleet.ok(&["publish"]);
    assert!(fleet.targets("").is_empty());
}

#[test]
fn a_machine_that_stalls_is_failed_until_its_next_heartbeat() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    let process = nix::unistd::Pid::from_raw(agent.process.child.id().cast_signed());
    for (signal, status) in [(nix::sys::signal::SIGSTOP, "failed"), (nix::sys::signal::SIGCONT, "alive")] {
        nix::sys::signal::kill(process, signal).unwrap();
        wait_for(status, || fleet.json(&["members"])[0]["status"].take(), |seen| seen == status);
    }
}
