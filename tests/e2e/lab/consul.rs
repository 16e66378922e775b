//! Real Consul beside fleetd, on the same service files, as Prometheus and Consul's own CLI see the two.

use std::process::Command;

use serde_json::{Value, json};

use super::prometheus::Prometheus;
use super::{BRIDGE, cache};
use crate::harness::{Process, Ran, TestFleet, http, wait_for, write};

const FILES: [(&str, &str); 3] = [
    ("meta.json", r#"{"node_meta": {"rack-no": "7"}}"#),
    (
        "exporters.json",
        r#"{"services": [
          {"name": "node", "port": 9100, "tags": ["prometheus", "a"], "meta": {"team-name": "ops"},
           "check": {"http": "http://192.0.2.1:7450/healthz", "interval": "1s"}},
          {"name": "pve", "id": "pve-1", "address": "192.0.2.9", "port": 9221, "check": {"tcp": "127.0.0.1:1", "interval": "1s"}},
          {"name": "pve", "id": "pve-2", "address": "2001:db8::9", "port": 9221, "tags": ["six"]},
          {"name": "worked-on", "port": 1}
        ]}"#,
    ),
    (
        "app.hcl",
        "service {\n  name = \"app\"\n  check {\n    args = [\"sh\", \"-c\", \"exit 1\"]\n    interval = \"1s\"\n  }\n}\n",
    ),
];

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn prometheus_and_consuls_cli_see_what_real_consul_shows() {
    let mut fleet = TestFleet::offline();
    let (real, ours) = ("127.0.0.1:8500", format!("{BRIDGE}:8500"));
    write(&fleet.path("server.yaml"), format!("consul: {ours}"));
    fleet.address = (BRIDGE, 7450).into();
    fleet.start_server();
    let (folder, token) = (fleet.path("consul.d"), fleet.ok(&["token", "create", "consul"]).stdout.trim().to_owned());
    FILES.iter().for_each(|(name, text)| write(&folder.join(name), text));
    let mut settings = fleet.agent_settings("n1", Some(&fleet.token_for("n1")));
    settings["consul-dir"] = json!(folder);
    let _agent = fleet.agent("n1", settings);
    fleet.wait_for_stage("n1", "ready");

    let program = cache().join("peers/bin/consul");
    let mut server = Command::new(&program);
    server.args([
        "agent",
        "-server",
        "-bootstrap-expect=1",
        "-node=n1",
        "-enable-local-script-checks",
        "-data-dir=consul",
    ]);
    server.args([&format!("-bind={BRIDGE}"), "-config-dir=consul.d", "-hcl=disable_update_check=true"]);
    let _consul = Process::start(server.current_dir(fleet.path("")), fleet.path("consul.log"));
    let consul = |address: &str, words: &str| {
        let mut command = Command::new(&program);
        command.args(words.split(' ')).env("CONSUL_HTTP_ADDR", address).env("CONSUL_HTTP_TOKEN", &token);
        Ran::of(command.env("no_proxy", "*"), "")
    };
    wait_for("Consul has its services", || consul(real, "catalog services").stdout, |listed| listed.contains("pve"));
    consul(real, "maint -enable -service worked-on").exits(0);
    fleet.ok(&["maintenance", "enable", "n1", "--service", "worked-on"]);

    let job = |name, server: &str| json!({"job_name": name, "consul_sd_configs": [{"server": server, "token": token, "refresh_interval": "1s"}]});
    let prometheus = Prometheus::upstream(&fleet, json!([job("real", real), job("ours", &ours)]));
    let both = || {
        let targets = prometheus.api("targets")["activeTargets"].as_array().cloned().unwrap_or_default();
        ["real", "ours"].map(|job| {
            let of_job = targets.iter().filter(|target| target["scrapePool"] == job);
            let mut labels: Vec<Value> = of_job.map(|target| target["discoveredLabels"].clone()).collect();
            labels.retain(|labels| labels["__meta_consul_service"] != "consul");
            labels.iter_mut().for_each(|labels| labels["job"] = Value::Null);
            labels.sort_by_key(|labels| labels["__meta_consul_service_id"].to_string());
            labels
        })
    };
    let agree = |healths: [&str; 5]| {
        let has_them = |labels: &[Value]| {
            labels.iter().map(|labels| &labels["__meta_consul_health"]).eq(healths.map(Value::from).iter())
        };
        wait_for("the labels are the same", both, |[real, ours]| real == ours && has_them(ours));
    };
    agree(["warning", "passing", "critical", "passing", "maintenance"]);
    consul(real, "maint -disable -service worked-on").exits(0);
    fleet.ok(&["maintenance", "disable", "n1"]);
    agree(["warning", "passing", "critical", "passing", "passing"]);

    let columns = |address: &str, words: &str, kept: &[usize]| -> Vec<Vec<String>> {
        let cells = |line: &str| {
            kept.iter().filter_map(|column| line.split_whitespace().nth(*column)).map(String::from).collect()
        };
        consul(address, words).exits(0).stdout.lines().filter(|line| !line.starts_with("consul")).map(cells).collect()
    };
    for (words, kept) in [
        ("members", &[0, 2, 6][..]),
        ("catalog services -tags", &[0, 1]),
        ("catalog services -node=n1", &[0]),
        ("catalog nodes -service=node", &[0, 2, 3]),
        ("catalog nodes -node-meta=rack-no=7", &[0, 2, 3]),
        ("catalog datacenters", &[0]),
    ] {
        let shown = columns(&ours, words, kept);
        assert!(!shown.is_empty() && shown == columns(real, words, kept), "{words}: {shown:?}");
    }
    assert_eq!(http::get(ours.parse().unwrap(), "/v1/catalog/nodes", "").status, 403);
}
