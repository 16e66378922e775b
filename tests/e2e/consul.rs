//! Consul's API and its folder. The lab holds both against real Consul.

use serde_json::{Value, json};

use crate::harness::{TestFleet, http, wait_for, write};

fn ask(fleet: &TestFleet, path: &str) -> (u64, Value) {
    let answer = http::get(fleet.address, path, "");
    assert_eq!(answer.status, 200, "{answer:?}");
    let index = answer.head.lines().find_map(|line| line.strip_prefix("x-consul-index: ")).unwrap();
    (index.parse().unwrap(), serde_json::from_str(&answer.body).unwrap())
}

#[test]
fn a_consul_agents_folder_is_read_and_a_blocking_query_waits_for_it() {
    let mut fleet = TestFleet::start();
    let folder = fleet.path("consul.d");
    write(&folder.join("consul.hcl"), "datacenter = \"dc1\"\nui_config { \"enabled\" = true, }\n");
    write(&folder.join("consul.env"), "");
    write(&folder.join("meta.json"), json!({"server": false, "node_meta": {"rack": "7"}}).to_string());
    let mut settings = fleet.agent_settings("a", Some(&fleet.token_for("a")));
    settings["consul-dir"] = json!(folder);
    let _agent = fleet.agent("a", settings);
    assert_eq!(fleet.wait_for_stage("a", "ready")["notes"], json!([]));

    let (index, services) = ask(&fleet, "/v1/catalog/services");
    assert_eq!(ask(&fleet, &format!("/v1/catalog/services?index={index}&wait=20ms")), (index, json!({})), "{services}");
    let (later, services) = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| ask(&fleet, &format!("/v1/catalog/services?stale=&index={index}&wait=50000ms")));
        write(&folder.join(".web"), "service {\n  name = \"web\"\n  port = 80\n  tags = [\"b\", \"a\"]\n}\n");
        std::fs::rename(folder.join(".web"), folder.join("web.hcl")).unwrap();
        waiting.join().unwrap()
    });
    assert_eq!((later > index, services), (true, json!({"web": ["a", "b"]})));

    let count = |query: &str| ask(&fleet, &format!("/v1/health/service/{query}")).1.as_array().unwrap().len();
    let queries = ["web", "none", "web?tag=a&tag=b", "web?tag=c", "web?node-meta=rack%3A7", "web?node-meta=rack%3A8"];
    assert_eq!(queries.map(count), [1, 0, 1, 0, 1, 0]);
    fleet.ok(&["maintenance", "enable", "a"]);
    assert_eq!(["web", "web?passing"].map(count), [1, 0]);
    assert_eq!(ask(&fleet, "/v1/health/state/critical").1[0]["CheckID"], "_node_maintenance");

    let (before, _) = ask(&fleet, "/v1/catalog/nodes");
    fleet.crash_server();
    let (after, services) = ask(&fleet, &format!("/v1/catalog/services?index={before}"));
    assert_eq!((after > before, services), (true, json!({"web": ["a", "b"]})));
    wait_for("it is back", || ask(&fleet, "/v1/agent/members").1[0]["Status"].take(), |status| *status == 1);
}

#[test]
fn queries_need_discoverys_token_and_what_cannot_be_answered_says_so() {
    let fleet = TestFleet::start();
    fleet.write("fleet.yaml", "discovery: {allow: [], datacenter: home}");
    fleet.ok(&["publish"]);
    let token = fleet.ok(&["token", "create", "prometheus"]).stdout.trim().to_owned();
    let status = |query: &str| http::get(fleet.address, &format!("/v1/catalog/nodes?{query}"), &token).status;
    assert_eq!(["dc=home", "dc=dc1", "filter=a", "index=x", "wait=x"].map(status), [200, 500, 400, 400, 400]);
    assert_eq!(http::get(fleet.address, "/v1/agent/self", "").status, 403);
    assert_eq!(ask(&fleet, &format!("/v1/agent/self?token={token}")).1["Config"]["Datacenter"], "home");
}
