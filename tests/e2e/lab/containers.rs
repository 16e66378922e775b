//! Declared containers, as real LXC containers behind the Proxmox stand-in.

use std::process::Command;

use fleetd_shared::digest::Digest;
use serde_json::json;

use super::lxc::Node;
use super::prometheus::Prometheus;
use super::{BOOT_TIME, BRIDGE, apt_source, container_site, inside_container, operator_key, shell};
use crate::harness::site::Site;
use crate::harness::{Ran, column, http, read, wait_for, wait_within, write, write_program};

const APPLY: &[&str] = &["apply", "-y", "--timeout=10m"];
const DEBIAN: &str = "profile: auto, template: debian-13-standard";

fn declare(site: &Site, containers: &[String]) {
    site.fleet.write("vms/containers.yaml", format!("containers:\n  {}\n", containers.join("\n  ")));
}

/// No shell, script, key or password remains from the first start.
#[track_caller]
fn assert_is_closed(site: &Site, node: &Node, vmid: u32) {
    let container = site.proxmox.with(|cluster| cluster.containers[&vmid].clone());
    assert!(container.pending.is_empty() && !container.config.contains_key("cmode"), "{container:#?}");
    node.shell(&format!("test -e /run/dtach/vzctlconsole{vmid}")).exits(1);
    let leftovers = "find /root /tmp -type f -size +0 ! -name .bashrc ! -name .profile";
    assert_eq!(node.inside(vmid, leftovers), "");
    assert_eq!(node.inside(vmid, "getent shadow root | cut -d: -f2"), "*");
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn one_apply_takes_a_container_to_prometheus_by_each_way_in() {
    let (site, node) = container_site();
    let fleet = &site.fleet;
    fleet.write("states/top.sls", "base: {'by-*': [fleetd.node_exporter]}");
    let prometheus = Prometheus::start(fleet);
    let mut containers = Vec::new();
    // It says whether the console was used.
    let mut add = |name: &str, fields: &str| {
        containers.push(format!("{name}: {{{DEBIAN}, {fields}}}"));
        declare(&site, &containers);
        fleet.ok(APPLY);
        site.writes().iter().any(|request| request.contains("termproxy"))
    };

    assert!(add("by-console", "memory: 400MiB, cores: 1"));
    let grains = fleet.json(&["call", "by-console", "grains.items"])["by-console"].take();
    assert_eq!(
        ["virtual", "virtual_subtype", "mem_total", "num_cpus"].map(|grain| &grains[grain]),
        [&json!("container"), &json!("LXC"), &json!(400), &json!(1)]
    );

    let sshd = node.start_sshd(fleet);
    fleet.edit("fleet.yaml", "storage: local-lvm", "storage: local-lvm\n      ssh: root");
    node.shell("install -d -o 1000 -g 1000 -m 700 /srv/media").exits(0);
    let from_node = "mounts: {/media: {bind: /srv/media}}, devices: [/dev/fuse]";
    assert!(!add("by-ssh", &format!("{from_node}, id_map: {{uid: {{1000: 1000}}, gid: {{1000: 1000}}}}")));
    let as_user = "test -c /dev/fuse && setpriv --reuid=1000 --regid=1000 --clear-groups touch /media/film";
    shell(fleet, "by-ssh", as_user);

    drop(sshd);
    fleet.edit("fleet.yaml", "ssh: root", "ssh: false");
    fleet.write("vms/hosts.yaml", "hosts: {pve-01: {is_node: pve-01}}");
    fleet.ok(&["publish"]);
    let _agent = node.start_agent(fleet);
    assert!(!add("by-agent", "features: [keyctl]"));

    for (name, vmid) in ["by-console", "by-ssh", "by-agent"].into_iter().zip(100..) {
        let labels = format!("job='node', node='{name}', nodename='{name}', instance='192.0.2.{vmid}:9100'");
        prometheus.await_series(&format!("node_uname_info{{{labels}}}"));
        assert_is_closed(&site, &node, vmid);
    }
    fleet.ok(&["plan", "--check"]);
    fleet.ok(&["destroy", "-y", "by-*"]);
    node.shell("stat -c %u:%g:%a /srv/media /srv/media/film | xargs").says("1000:1000:700 1000:1000:644");
}

const NAMES: &str = "
database: {host.present: [ip: 192.0.2.77]}
/etc/resolv.conf: {file.managed: [contents: nameserver 192.0.2.53]}
";

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_the_agent_shares_a_container_with_proxmox() {
    let (site, node) = container_site();
    let fleet = &site.fleet;
    fleet.write_states(NAMES);
    declare(&site, &[format!("box: {{{DEBIAN}, features: {{nesting: false}}}}")]);
    fleet.ok(APPLY);
    inside_container::what_belongs_to_the_host_is_left_alone(fleet);
    fleet.write("states/name.sls", "/etc/hostname: {file.managed: [contents: other]}");
    fleet.run(&["call", "box", "state.apply", "name"]).exits(1).says("so rename it there");

    let last_run = || fleet.status("box")["last_run"].take();
    fleet.apply();
    let before = last_run();
    site.proxmox.reboot(100).unwrap();
    let at_boot = wait_within(BOOT_TIME, "it has run again", last_run, |run| *run != before);
    assert_eq!((&at_boot["changed"], &at_boot["failed"]), (&json!(0), &json!(0)), "Proxmox has undone nothing");
    assert_eq!(
        node.inside(100, "getent hosts database box | xargs; cat /etc/resolv.conf"),
        "192.0.2.77 database 192.0.2.100 box.lab.example box\nnameserver 192.0.2.53"
    );
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_rebuilt_container_has_its_users_and_its_mounts() {
    let (site, node) = container_site();
    let fleet = &site.fleet;
    fleet.write_states("");
    let (users, key) = (operator_key(fleet), fleet.path("operator-key").display().to_string());
    let declare_from = |template: &str| {
        declare(&site, &[format!("box: {{profile: auto, template: {template}, mounts: {{/home: 1G}}, {users}}}")]);
    };
    let log_in = |script: &str| {
        let options = ["-Fnone", "-i", &key, "-oBatchMode=yes", "-oStrictHostKeyChecking=no"];
        let ssh = || {
            Ran::of(
                fleet.command("ssh", &options).args(["-oUserKnownHostsFile=/dev/null", "ops@192.0.2.100", script]),
                "",
            )
        };
        wait_for("the declared user can log in", ssh, |ran| ran.code == Some(0)).stdout
    };
    declare_from("debian-12-standard");
    fleet.ok(APPLY);
    assert_eq!(log_in("echo kept >notes; sudo touch /etc/lost; cut -d. -f1 /etc/debian_version"), "12\n");

    declare_from("debian-13-standard");
    fleet.ok(&["vm", "rebuild", "-y", "box"]);
    let seen = "cat notes; stat -c %U notes; wc -l <.ssh/authorized_keys; sudo find /etc -name lost; cut -d. -f1 /etc/debian_version";
    assert_eq!(node.inside(100, &format!("su - ops -c '{seen}'")), "kept\nops\n1\n13");
    assert_eq!(shell(fleet, "box", "hostname"), "box");
    assert_is_closed(&site, &node, 100);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_container_is_patched_and_a_change_that_cuts_it_off_is_undone() {
    let (site, node) = container_site();
    let fleet = &site.fleet;
    let (package, repository) = (fleet.path("tool"), fleet.path("packages"));
    let release = |version: u32| {
        let control =
            format!("Package: tool\nVersion: {version}\nArchitecture: all\nMaintainer: lab\nDescription: a tool\n");
        write(&package.join("DEBIAN/control"), control);
        write_program(&package.join("DEBIAN/postinst"), "[ -z \"$2\" ] || touch /run/reboot-required");
        let build = "dpkg-deb --build ../tool . && apt-ftparchive packages . >Packages && rm -f Release && \
                     apt-ftparchive release . >../Release && mv ../Release .";
        std::fs::create_dir_all(&repository).unwrap();
        Ran::of(Command::new("sh").args(["-ec", build]).current_dir(&repository), "").exits(0);
    };
    release(1);
    let sources =
        [apt_source(), format!("deb [trusted=yes] http://{}/ ./", http::serve(BRIDGE.into(), repository.clone()))];
    let states =
        format!("/etc/apt/sources.list: {{file.managed: [contents: {}]}}\ntool: pkg.installed\n", json!(sources));
    fleet.write_states(&states);
    let policy = "rollout: {on_failure: restore, settle: 2s, deadline: 20s}";
    declare(&site, &[format!("box: {{{DEBIAN}, mounts: {{/srv: 1G}}, {policy}}}")]);
    fleet.ok(APPLY);
    let starts = || site.proxmox.with(|cluster| cluster.starts[&100]);

    let before = starts();
    release(2);
    fleet.ok(&["patch", "-y", "box"]);
    assert_eq!((node.inside(100, "dpkg-query -W -f '${Version}' tool"), starts()), ("2".into(), before + 1));

    node.inside(100, "echo 'from just before' >/srv/data");
    let cut_off = "rm /srv/data; systemctl disable --now --no-block fleetd-agent";
    fleet.write_states(&format!("{states}cut-off: {{cmd.run: [name: {cut_off}]}}"));
    fleet.run(APPLY).exits(1).says("box failed and was undone").says("is well again");
    assert_eq!(shell(fleet, "box", "cat /srv/data"), "from just before");
    assert_eq!(column(&fleet.json(&["vm", "snapshots", "box"]), "name"), json!([]));
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_system_that_cannot_run_the_agent_is_refused_whatever_its_template_is_called() {
    let (site, node) = container_site();
    let (fleet, url) = (&site.fleet, "https://images.example/small.tar.xz");
    site.proxmox.with(|cluster| cluster.urls.insert(url.into(), b"alpine".to_vec()));
    let templates = json!({"small": {"url": url, "sha256": Digest::of("alpine")}});
    fleet.write("vms/templates.yaml", json!({"templates": templates}).to_string());
    declare(&site, &["box: {profile: auto, template: small}".into()]);
    fleet.run(APPLY).exits(1).says("its system has no systemd, which the agent needs").says("`agent: false`");
    assert!(!read(&node.path("/etc/pve/lxc/100.conf")).contains("cmode"));
    assert!(!site.proxmox.with(|cluster| cluster.containers[&100].running));

    declare(&site, &["box: {profile: bare, template: small}".into()]);
    fleet.ok(&["vm", "rebuild", "-y", "box"]);
    assert!(node.inside(100, "cat /etc/os-release").contains("ID=alpine"));
}
