//! The examples, and with them the built-in formulas. Every guest is Debian, whatever its grains say.

use std::process::Command;

use proxmox_stand_in::TOKEN;
use serde_json::{Value, json};

use super::cases::{guests, set_up};
use super::prometheus::{Prometheus, promtool};
use super::{BOOT_TIME, BRIDGE, cache, container_site, node_exporter_archive, shell};
use crate::harness::site::Site;
use crate::harness::{Ran, http, wait_for, wait_within};

const DASHBOARD: &str = include_str!("../../../packaging/grafana/fleetd.json");
const TARGETS: [&str; 7] = [
    "node 192.0.2.100:9100/metrics",
    "node 192.0.2.101:9100/metrics",
    "node 192.0.2.102:9100/metrics",
    "node 192.0.2.20:9100/metrics",
    "node 192.0.2.50:9100/metrics",
    "prometheus 192.0.2.20:9090/metrics",
    "pve 192.0.2.50:9221/pve",
];

/// Its Fedora VM has Rocky's grains, and so takes the archive. A guest that joins at first boot plays the hypervisor.
fn homelab() -> Site {
    let (site, _) = container_site();
    let (fleet, url) = (&site.fleet, site.proxmox.url());
    std::fs::remove_file(fleet.path("fleet/states/top.sls")).unwrap();
    fleet.copy_example("homelab");
    Ran::of(Command::new("cp").arg("-r").arg(cache().join("wheels")).arg(fleet.path("vz")), "").exits(0);
    let pillar = json!({"fleetd": {
        "node_exporter": {"url": node_exporter_archive()},
        "prometheus": {"interval": "2s", "refresh_interval": "1s"},
        "grafana": {"repository": false},
    }});
    let exporter = json!({"fleetd": {"pve_exporter": {
        "target": url.trim_start_matches("https://"), "pip": {"no_index": true, "find_links": "/var/lib/vz/wheels"},
    }}});
    for (from, to) in [
        ("192.0.2.5", BRIDGE.to_string()),
        ("https://pve-01.lab.example:8006", url),
        (&"0".repeat(64), site.proxmox.fingerprint().into()),
        ("vmbr0", "br0".into()),
        ("debian: debian-13", "debian: debian-12".into()),
        ("fedora-43", "debian-12".into()),
        ("  base:\n", format!("  base:\n    cloud_init: lab\n    pillar: {pillar}\n")),
        ("family: redhat", "family: redhat, grains: {os_family: RedHat, os: Rocky}".into()),
        ("tags: [hypervisor]", format!("tags: [hypervisor], pillar: {exporter}")),
        // The guest that plays it has no `pct`.
        ("is_node: pve-01, ", String::new()),
        ("192.0.2.20]", "192.0.2.20, 192.0.2.1]".into()),
    ] {
        fleet.edit("fleet.yaml", from, &to);
    }
    fleet.run(&["doctor"]).says("pveum acl modify / --users prometheus@pve --roles PVEAuditor");
    fleet.set_secret("pve-exporter-token", TOKEN);
    fleet.set_secret("grafana-password", r#"a#b"c\d"#);
    fleet.write("cloud-init/join.yaml", json!({"runcmd": [fleet.ok(&["join", "pve-01"]).stdout]}).to_string());
    site.declare("node: {template: debian-12, network: lan, ip: 192.0.2.50, agent: false, cloud_init: [lab, join]}");
    fleet.ok(&["apply", "-y", "--timeout", "10m"]);
    let is_settled = |status: &Value| status["stage"] == "ready" || status["stage"] == "failed";
    let hypervisor = wait_within(BOOT_TIME, "the hypervisor has run", || fleet.status("pve-01"), is_settled);
    assert_eq!(hypervisor["stage"], "ready", "{hypervisor:#}");
    site
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_the_homelab_is_scraped_drawn_and_alerted_on() {
    let mut site = homelab();
    site.fleet.ok(&["apply"]).says("No changes.").says("0 states changed");
    nothing_is_open_or_trusted_unless_asked(&site);
    let prometheus = Prometheus::in_guest("192.0.2.20:9090");
    let exporters = || {
        Vec::from_iter(
            prometheus.targets().into_iter().filter(|it| !it.starts_with("fleetd") && !it.starts_with("grafana")),
        )
    };
    wait_for("one job finds them all", exporters, |targets| *targets == TARGETS);
    prometheus.await_series("count(node_uname_info) == 5");
    prometheus.await_series("pve_up{job='pve', node='pve-01', id='node/pve-01'} == 1");
    http::get("192.0.2.50:9221".parse().unwrap(), "/pve?target=192.0.2.20:9090", "");
    let journal = || shell(&site.fleet, "pve-01", "journalctl -u prometheus-pve-exporter");
    wait_for("the exporter has not reached another target", journal, |journal| journal.contains("ProxyError"));
    shell(&site.fleet, "fedora-01", "echo 'own_metric 7' >/var/lib/prometheus/node-exporter/own.prom");
    prometheus.await_series("own_metric{node='fedora-01'} == 7");
    site.fleet.ok(&["maintenance", "enable", "fedora-01"]);
    for id in ["debian-01", "fedora-01"] {
        site.fleet.ok(&["run", id, "--async", "--", "systemctl --force --force poweroff"]);
    }

    is_found_through_consuls_api_too(&site);
    every_query_of_the_dashboard_has_data(&prometheus);
    promtool(&["check", "metrics"], &http::get(site.fleet.address, "/metrics", "").body);
    let provisioned = "cd /etc/grafana; grep -h 'url:\\|path:' provisioning/*/fleetd.yaml; grep admin_ grafana.ini; cat /var/lib/grafana/*/*";
    let provisioned = shell(&site.fleet, "monitor", provisioned);
    for part in [
        "url: http://localhost:9090",
        "path: /var/lib/grafana/dashboards",
        "$__file{/etc/grafana/admin-password}",
        DASHBOARD.trim(),
    ] {
        assert!(provisioned.contains(part), "{part} in {provisioned}");
    }

    let firing = prometheus.await_series("ALERTS{alertname='FleetdTargetDown', alertstate='firing', job='node'}");
    assert_eq!(Vec::from_iter(firing.iter().map(|alert| &alert["metric"]["node"])), ["debian-01"]);
    let refreshes = || {
        let count = prometheus
            .await_series("prometheus_sd_refresh_duration_seconds_count{mechanism='http', instance='192.0.2.20:9090'}");
        count[0]["value"][1].as_str().unwrap().parse::<u32>().unwrap()
    };
    site.fleet.crash_server();
    let before = refreshes();
    let look = || (exporters(), refreshes());
    wait_for("it has asked again", look, |(targets, count)| {
        assert_eq!(*targets, TARGETS, "the list was short");
        *count > before + 8
    });
    site.fleet.ok(&["destroy", "-y", "debian-01"]);
    assert!(site.fleet.targets("").iter().all(|group| group["labels"]["node"] != "debian-01"));
    wait_for("it is gone", exporters, |targets| *targets == TARGETS[1..]);
}

/// Grafana's API for passwords, as one that was first started with no setting has it.
const GRAFANA_WITH_DEFAULT_PASSWORD: &str = r#"
import base64, http.server, json, pathlib
class Api(http.server.BaseHTTPRequestHandler):
    def answer(self, is_allowed):
        self.send_response(200 if is_allowed else 401)
        self.end_headers()
    def is_admin(self):
        return self.headers["Authorization"] == "Basic " + base64.b64encode(b"admin:admin").decode()
    def do_GET(self):
        self.answer(self.path == "/api/health" or self.is_admin())
    def do_PUT(self):
        change = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pathlib.Path("/new-password").write_text(change["newPassword"])
        self.answer(self.is_admin() and self.path == "/api/user/password" and change["oldPassword"] == "admin")
http.server.HTTPServer(("", 3000), Api).serve_forever()
"#;

/// It ends by opening what the rest of the test needs.
fn nothing_is_open_or_trusted_unless_asked(site: &Site) {
    let fleet = &site.fleet;
    let status =
        |from: &str, url: &str| shell(fleet, from, &format!("curl -so /dev/null -w %{{http_code}} {url}; true"));
    assert_eq!(status("debian-01", "http://192.0.2.20:9090/-/ready"), "000");
    let own_job =
        || shell(fleet, "monitor", r#"curl -s localhost:9090/api/v1/query -d 'query=up{job="prometheus"}==1'; true"#);
    wait_for("Prometheus scrapes itself", own_job, |series| series.contains(r#""node":"monitor""#));
    assert_eq!(["debian-01", "monitor"].map(|from| status(from, "http://192.0.2.50:9221/metrics")), ["000", "200"]);

    let target = site.proxmox.url().replace("https://", "");
    assert_eq!(status("monitor", &format!("http://192.0.2.50:9221/pve?target={target}")), "500");
    let journal = || shell(fleet, "pve-01", "journalctl -u prometheus-pve-exporter");
    wait_for("the exporter says why", journal, |journal| {
        journal.contains("CERTIFICATE_VERIFY_FAILED") && journal.contains("refused 192.0.2.100")
    });

    let unit = "/usr/lib/systemd/system/grafana-server.service";
    shell(
        fleet,
        "monitor",
        &format!(
            "cat >/api.py <<'END'{GRAFANA_WITH_DEFAULT_PASSWORD}END\nsed -i 's,python3 .*,python3 /api.py,' {unit}\n\
         systemctl daemon-reload; systemctl restart grafana-server; rm /etc/grafana/admin-password.checked"
        ),
    );
    fleet.edit("fleet.yaml", r#""interval":"2s""#, r#""interval":"2s","listen":"0.0.0.0""#);
    fleet.edit("fleet.yaml", r#""target":"#, r#""verify_ssl":false,"target":"#);
    fleet.ok(&["apply", "-y", "--batch=100%", "--settle=0s"]);
    shell(fleet, "monitor", r#"grep -qxF 'a#b"c\d' /new-password"#);
}

/// With the relabelling that Consul's users have.
fn is_found_through_consuls_api_too(site: &Site) {
    let relabelling = json!([
        {"source_labels": ["__meta_consul_tags"], "regex": ".*,prometheus,.*", "action": "keep"},
        {"source_labels": ["__meta_consul_service"], "regex": "grafana", "action": "drop"},
        {"source_labels": ["__meta_consul_service"], "target_label": "job"},
        {"source_labels": ["__meta_consul_service"], "regex": "pve", "target_label": "__metrics_path__", "replacement": "/pve"},
    ]);
    let job = json!({"job_name": "consul", "consul_sd_configs": [{"server": site.fleet.address}], "relabel_configs": relabelling});
    let prometheus = Prometheus::upstream(&site.fleet, json!([job]));
    wait_for("it finds the same targets", || prometheus.targets(), |targets| *targets == TARGETS);
}

fn every_query_of_the_dashboard_has_data(prometheus: &Prometheus) {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let queries = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    for query in queries.map(|query| query["expr"].as_str().unwrap()) {
        prometheus.await_series(&query.replace("$node", ".+").replace("$__rate_interval", "5m"));
    }
    assert_eq!(dashboard["templating"]["list"][1]["query"], "label_values(fleetd_node_info, node)");
    prometheus.await_series("count(count by (node) (fleetd_node_info)) == 5");
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_the_docker_host_serves_its_stack() {
    let site = guests("qemu", &["docker-01"], "memory: 2GiB, ip: 192.0.2.99");
    let fleet = &site.fleet;
    set_up(fleet, "docker-01", "registry");
    let fleet_file = site.fleet_file();
    fleet.copy_example("docker-host");
    fleet.write("fleet.yaml", fleet_file);
    fleet.write("states/top.sls", "base: {'*': [fleetd.node_exporter, fleetd.docker, web]}");
    fleet.edit("pillar/stack.sls", "busybox:1.37", "localhost:5000/box:1");
    fleet.edit(
        "pillar/stack.sls",
        "- name: {{ image }}",
        "- {name: '{{ image }}', username: lab, password: lab-password}",
    );
    fleet.ok(&["apply", "-y", "--timeout", "15m"]);
    let page = || http::get("192.0.2.99:8080".parse().unwrap(), "/", "").body;
    wait_for("it serves its page", page, |page| page == "Hello from docker-01\n");
    fleet.ok(&["apply"]).says("No changes.").says("0 states changed");
    wait_for("its check passes", || fleet.json(&["catalog", "checks", "--failing"]), |failing| *failing == json!([]));
}
