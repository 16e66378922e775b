//! Real cloud-init, systemd, apt, sshd, node_exporter and Prometheus. `tests/lab/run` sets up what these need.

mod alertmanager;
mod ansible;
mod browser;
mod cases;
mod clocks;
mod cluster;
mod console;
mod console_keys;
mod console_layout;
mod consul;
mod containers;
mod contract;
mod endurance;
mod examples;
mod faults;
mod first_boot;
mod first_release;
mod git;
mod guests;
pub mod guides;
mod inside_container;
mod libvirt;
mod lxc;
mod moving;
mod nodes;
mod notify;
mod packages;
mod patching;
mod postgres;
mod prometheus;
mod rollouts;
mod sign_in;
mod terraform;
mod twins;
mod undo;
mod updates;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use tar::EntryType;

use self::guests::RealGuests;
use self::lxc::{Lxc, Node};
use self::prometheus::Prometheus;
use crate::files::tarball;
use crate::harness::site::Site;
use crate::harness::{FLEETD, Ran, TestFleet, http, read, verdicts, wait_for, wait_within, write};

/// The namespace's bridge.
const BRIDGE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const BOOT_TIME: Duration = Duration::from_secs(500);

fn cache() -> PathBuf {
    std::env::var("FLEETD_LAB").expect("this test runs under tests/lab/run").into()
}

/// Serves the lab's packages, and returns the line for a guest's `sources.list`.
fn apt_source() -> String {
    format!("deb [trusted=yes] http://{}/ ./", http::serve(BRIDGE.into(), cache().join("repository")))
}

/// A server that guests can reach, and the fleet directory that `fleetd init` makes.
fn fleet() -> TestFleet {
    let fleet = TestFleet::start_on((BRIDGE, 0).into());
    std::fs::copy(std::env::var("FLEETD_LAB_AGENT").unwrap(), fleet.path("agents/fleetd-agent")).unwrap();
    std::fs::remove_file(fleet.path("fleet/fleet.yaml")).unwrap();
    fleet.ok(&["init"]);
    let sources = apt_source();
    fleet.write("cloud-init/lab.yaml", format!("#cloud-config\nwrite_files:\n- path: /etc/apt/sources.list\n  content: {sources}\nruncmd:\n- echo booted >>/first-boots\n"));
    fleet
}

/// The Proxmox stand-in, with real guests.
fn site(kind: &'static str) -> Site {
    site_of(fleet(), kind, None)
}

/// The stand-in with real LXC containers, and their node. Its VMs' guests are of the kind `container`.
fn container_site() -> (Site, Arc<Node>) {
    let fleet = fleet();
    let node = Arc::new(Node::start(fleet.path("node")));
    let site = site_of(fleet, "container", Some(Lxc::new(node.clone(), apt_source())));
    node.join(&site.proxmox);
    (site, node)
}

fn site_of(fleet: TestFleet, kind: &'static str, lxc: Option<Lxc>) -> Site {
    let guests =
        RealGuests { kind, folder: fleet.path("guests"), storage: fleet.path("vz"), running: Mutex::default(), lxc };
    Site::with_guests(fleet, Box::new(guests))
}

fn shell(fleet: &TestFleet, id: &str, script: &str) -> String {
    fleet.ok(&["call", id, "cmd.run", script, "--out=json"]).json()[id].as_str().unwrap().into()
}

fn node_exporter_archive() -> String {
    format!("http://{}/node_exporter.tar.gz", http::serve(BRIDGE.into(), cache().join("repository")))
}

/// Makes `operator-key`, and gives the VM field that admits it as `ops`.
fn operator_key(fleet: &TestFleet) -> String {
    let key = fleet.path("operator-key").display().to_string();
    Ran::of(&mut fleet.command("ssh-keygen", &["-q", "-t", "ed25519", "-N", "", "-f", &key]), "").exits(0);
    format!("users: [{{name: ops, sudo: true, ssh_keys: ['{}']}}]", read(&fleet.path("operator-key.pub")).trim())
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn a_qemu_guest_goes_from_one_declared_line_to_prometheus() {
    from_one_line_to_prometheus(&site("qemu"));
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_guest_boots_from_the_uploaded_iso_and_has_no_second_first_boot_without_it() {
    from_one_line_to_prometheus(&site("qemu").without_snippets());
}

fn from_one_line_to_prometheus(site: &Site) {
    let fleet = &site.fleet;
    site.declare("vm-01: {profile: debian, ip: 192.0.2.99, cores: 1, memory: 1GiB, disk: 4GiB, cloud_init: lab}");
    let mut apply = fleet.in_background(&["apply", "-y", "--timeout", "15m"]);
    wait_within(
        BOOT_TIME,
        "cloud-init has installed the agent",
        || apply.log(),
        |log| log.contains("waiting for `fleetd-key accept vm-01`"),
    );
    assert!(
        fleet.keys(&["--out=json"]).json()["minions_pre"] == json!(["vm-01"]) && fleet.json(&["members"]) == json!([])
    );
    fleet.keys(&["accept", "vm-01"]).exits(0);
    assert_eq!(apply.wait_within(BOOT_TIME), Some(0), "{}", apply.log());
    println!("{}", apply.log());
    assert_eq!(
        shell(fleet, "vm-01", "systemd-detect-virt; systemctl is-active prometheus-node-exporter"),
        "qemu\nactive"
    );

    let prometheus = Prometheus::start(fleet);
    prometheus.scrapes("vm-01", "192.0.2.99:9100");

    site.writes();
    fleet.ok(&["apply"]).says("No changes.").says("0 states changed");
    assert!(site.writes().is_empty());

    let managed = "/etc/default/prometheus-node-exporter";
    let (content, run) = (shell(fleet, "vm-01", &format!("cat {managed}")), fleet.status("vm-01")["last_run"].take());
    shell(fleet, "vm-01", &format!("echo '# broken' >{managed}"));
    assert!(site.volumes().iter().all(|volume| !volume.ends_with(".iso")));
    let identity = "cat /etc/ssh/ssh_host_ed25519_key.pub /var/lib/cloud/data/instance-id";
    let before = shell(fleet, "vm-01", identity);
    site.proxmox.reboot(100).unwrap();
    let repaired =
        wait_within(BOOT_TIME, "it has run again", || fleet.status("vm-01"), |status| status["last_run"] != run);
    assert_eq!(
        (&repaired["last_run"]["changed"], &repaired["last_run"]["failed"]),
        (&json!(2), &json!(0)),
        "the file, and the service that watches it"
    );
    assert_eq!(shell(fleet, "vm-01", &format!("cat {managed}")), content);
    assert_eq!(shell(fleet, "vm-01", "cloud-init status --wait >/dev/null; cat /first-boots"), "booted");
    assert_eq!(shell(fleet, "vm-01", identity), before);

    fleet.ok(&["destroy", "-y", "vm-01"]);
    assert!(site.vmids().is_empty() && site.snippets().is_empty());
    fleet.keys(&["list"]).never_says("vm-01");
    wait_for(
        "Prometheus has dropped it",
        || prometheus.api("targets")["activeTargets"].take(),
        |targets| *targets == json!([]),
    );
}

const APP: &str = "
app-group: {group.present: [name: app, gid: 990, system: True]}
app-user: {user.present: [name: app, gid: app, groups: [adm], remove_groups: False, home: /srv/app, shell: /bin/sh, fullname: The app]}
readers: {group.present: [members: [app]]}
data: {file.directory: [name: /srv/app/data, user: app, group: readers, mode: 2750]}
tools: {pkg.installed: [pkgs: [jq, awk]]}
code: {archive.extracted: [name: /opt, source: salt://app.tgz, user: app]}
unit:
  file.managed:
    - name: /etc/systemd/system/app.service
    - contents: |
        [Service]
        User=app
        Environment=VERSION={{ pillar.version }}
        ExecStart=/opt/app/run
        [Install]
        WantedBy=multi-user.target
app: {service.running: [enable: True, watch: [unit, code]]}
identity: {cmd.run: [name: id -Gn >groups, cwd: /srv/app/data, runas: app, creates: /srv/app/data/groups]}
";

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn states_that_build_on_each_other_are_predicted_on_a_fresh_host() {
    let site = site("container");
    let fleet = &site.fleet;
    fleet.write_states("");
    site.declare("box: {profile: auto, cloud_init: lab, pillar: {version: 1}}");
    fleet.apply();
    let run = |arguments: &[&str]| {
        let results = fleet.results("box", arguments);
        results.iter().filter(|result| result["result"] == false).for_each(|failure| println!("{failure:#}"));
        verdicts(&results)
    };
    let all = |verdict: &str| {
        ["app-group", "app-user", "readers", "data", "tools", "code", "unit", "app", "identity"]
            .map(|id| format!("{id}:{verdict}"))
            .join(" ")
    };
    fleet.write(
        "states/app.tgz",
        tarball(&[(
            "app/run",
            EntryType::Regular,
            "#!/bin/sh\necho $VERSION >>/srv/app/starts\nexec sleep infinity\n",
        )]),
    );
    fleet.write_states(APP);

    assert_eq!(run(&["state.apply", "test=True"]), all("would"));
    assert_eq!(
        shell(fleet, "box", "getent passwd app; getent group app; ls /opt /srv/app 2>/dev/null; which jq; true"),
        "/opt:"
    );
    assert_eq!(run(&["state.apply"]), all("changed"));
    let seen = shell(
        fleet,
        "box",
        "cat /srv/app/data/groups; stat -c '%U:%G %a' /srv/app/data /opt/app/run; getent passwd app | cut -d: -f4-; echo 1 | jq .",
    );
    assert_eq!(
        seen, "app adm readers\napp:readers 2750\napp:root 755\n990:The app:/srv/app:/bin/sh\n1",
        "a command has its user's groups, and none of root's"
    );
    assert_eq!(run(&["state.apply"]), all("ok"));

    shell(
        fleet,
        "box",
        "systemctl -q disable app; usermod -s /bin/false app; gpasswd -d app readers; chown root /srv/app/data; dpkg -r jq",
    );
    fleet.edit("vms/all.yaml", "version: 1", "version: 2");
    let repaired = "app-group:ok app-user:changed readers:changed data:changed tools:changed code:ok unit:changed app:changed identity:ok";
    assert_eq!(run(&["state.apply"]), repaired);
    wait_for(
        "it was enabled, and restarted once",
        || shell(fleet, "box", "systemctl is-enabled app; cat /srv/app/starts"),
        |seen| seen == "enabled\n1\n2",
    );

    shell(
        fleet,
        "box",
        "echo marker >/etc/marker; chmod 600 /etc/marker; runuser -u app -- sh -c 'cd /srv/app; ln -s /etc/marker file; ln -s /etc dir; touch tool; chmod 4755 tool'",
    );
    fleet.write_states(
        "/srv/app/tool: {file.managed: [user: root]}\n/srv/copy: {file.managed: [source: /srv/app/file]}\n\
         /srv/app/file: {file.managed: [contents: x, mode: 666]}\n/srv/app/dir/marker: {file.managed: [user: app]}\n\
         no-such-package: pkg.installed\nno-such-unit: service.running",
    );
    assert_eq!(
        run(&["state.apply"]),
        "/srv/app/tool:changed /srv/copy:failed /srv/app/file:failed /srv/app/dir/marker:failed no-such-package:failed no-such-unit:failed"
    );
    assert_eq!(
        shell(fleet, "box", "cat /etc/marker; stat -c '%U %a' /etc/marker /srv/app/tool"),
        "marker\nroot 600\nroot 755"
    );
    assert_eq!(
        shell(fleet, "box", "ss -Hltnp | grep -c fleetd; stat -c %a /etc/fleetd/agent.yaml"),
        "0\n600",
        "the agent listens on nothing"
    );

    inside_container::the_agent_knows_that_it_shares_a_kernel(fleet);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_hypervisor_joins_and_takes_snippets_over_ssh_that_cloud_init_finds_valid() {
    let site = site("container");
    let fleet = &site.fleet;
    let (users, key) = (operator_key(fleet), fleet.path("operator-key").display().to_string());
    let node = format!("node: {{profile: debian, ip: 192.0.2.50, agent: false, cloud_init: lab, {users}}}");
    site.declare(&node);
    fleet.apply();
    let options = [
        "-Fnone",
        "-i",
        &key,
        "-oBatchMode=yes",
        "-oConnectTimeout=5",
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null",
    ];
    let as_root = |script: &str| {
        Ran::of(&mut fleet.command("ssh", &[&options[..], &["ops@192.0.2.50", "sudo", "sh"]].concat()), script)
    };
    wait_for("the declared user can log in", || as_root("cloud-init status --wait"), |ran| ran.code == Some(0));

    fleet.write("vms/hosts.yaml", "hosts: {pve-01: {tags: [hypervisor]}}");
    fleet.ok(&["publish"]);
    let ssh = format!("#!/bin/sh\nexec /usr/bin/ssh {} \"$@\"\n", options.join(" "));
    write(&fleet.path("operator/ssh"), ssh);
    Ran::of(fleet.command("chmod", &["+x"]).arg(fleet.path("operator/ssh")), "").exits(0);
    let mut join = fleet.command(FLEETD, &["join", "pve-01", "--ssh", "ops@192.0.2.50"]);
    Ran::of(join.env("PATH", fleet.path("operator")), "").exits(0);
    wait_for(
        "it has applied its states",
        || fleet.status("pve-01"),
        |status| status["targets"] == json!(["192.0.2.50:9100"]),
    );

    // The stand-in tells where its storage is on this machine.
    as_root(&format!("mkdir -p {0} && ln -s /var/lib/vz {0}/vz", fleet.path("").display())).exits(0);
    fleet.edit("fleet.yaml", &format!("dir: {}", fleet.path("vz/snippets").display()), "ssh: root@192.0.2.50");
    site.declare(&format!("{node}\nvm-01: {{profile: auto, cloud_init: lab, {users}}}\nvm-02: {{profile: auto, family: redhat, cloud_init: lab, {users}}}"));
    let server_key = fleet.json(&["info"])["ssh_key"].as_str().unwrap().to_owned();
    fleet.run(&["apply", "-y"]).exits(1).says(&format!("authorized_keys: {server_key}"));
    assert_eq!(site.vmids(), [100], "nothing is cloned before its snippets are in place");
    as_root(&format!("mkdir -p /root/.ssh; echo '{server_key}' >/root/.ssh/authorized_keys")).exits(0);
    fleet.apply();
    assert_eq!(shell(fleet, "vm-01", "hostname; hostname -f"), "vm-01\nvm-01.lab.example");

    let checked =
        as_root("for file in /var/lib/vz/snippets/*-user.yaml; do cloud-init schema --config-file $file || exit; done")
            .exits(0);
    assert_eq!(checked.stdout.matches("Valid cloud-config").count(), 3, "{checked:?}");
    fleet.ok(&["destroy", "-y", "vm-*"]);
    assert_eq!((site.vmids(), site.snippets().len()), (vec![100], 2));
}
