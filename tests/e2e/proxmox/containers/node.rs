//! What takes root on the node, through the node's own agent. The lab also has a real sshd, and id maps.

use std::fs;
use std::os::unix::fs::symlink;

use proxmox_stand_in::Way;

use super::{WITH_RESTARTS, assert_has, assert_is_closed, quick};
use crate::harness::site::Site;
use crate::harness::{Agent, read, write};
use crate::remote::{log_in, remotely};

/// Its commands find the stand-in's `pct`.
pub(super) fn enrol_node(site: &Site) -> Agent {
    let fleet = &site.fleet;
    fleet.write("vms/hosts.yaml", "hosts:\n  rack-1: {is_node: pve-01}\n");
    let settings = fleet.agent_settings("rack-1", Some(&fleet.token_for("rack-1")));
    // Its commands may write only under its root, and `pct` writes next to its own folder.
    let (root, programs) = (fleet.path("rack-1"), site.proxmox.node_programs("pve-01"));
    symlink(programs.parent().unwrap(), &root).unwrap();
    let agent = Agent::with_programs(root, Some(settings), Some(&programs));
    fleet.wait_for_ping("rack-1");
    agent
}

#[test]
fn bind_mounts_devices_and_features_go_through_the_nodes_agent() {
    let site = quick(Site::start());
    let fleet = &site.fleet;
    let source = fleet.path("").canonicalize().unwrap().join("it's media");
    let declare = |fields: &str| site.declare_containers(&format!("a: {{profile: ct, {fields}}}"));
    let bound = format!("mounts: {{/media: {{bind: \"{}\", read_only: true}}}}", source.display());
    for (fields, what) in [
        (bound.as_str(), "the bind mounts"),
        ("devices: [/dev/null]", "the `devices`"),
        ("features: [keyctl]", "the `features`"),
        ("id_map: {uid: {1000: 1000}}", "the `id_map`"),
    ] {
        declare(fields);
        let refusal = fleet.run(&["apply", "-y"]).exits(2).says(&format!("only root on pve-01 can set {what} of a"));
        refusal.says("give the site `ssh: root`, or enrol the node").says("vms/containers.yaml:4");
    }
    assert_eq!(site.writes(), [""; 0]);

    // A machine that merely has the node's name is given no token.
    let _namesake = fleet.join("pve-01");
    fleet.run(&["plan"]).exits(2).says("only root on pve-01");
    let _node = enrol_node(&site);
    declare(&format!(
        "{bound}, features: {{keyctl: true, mount: [nfs]}}, devices: [{{path: /dev/null, gid: 44, mode: 0660}}]"
    ));
    fleet.run(&["apply", "-y"]).exits(1).says("there is no folder");
    write(&fleet.path("real/film"), "");
    symlink(fleet.path("real"), &source).unwrap();
    fleet.run(&["apply", "-y"]).exits(1).says("leads through a link");
    assert_eq!(site.container_ids(), [0; 0]);
    fs::remove_file(&source).unwrap();
    write(&source.join("film"), "reel");

    fleet.apply();
    let config = site.container(100).config;
    assert_has(&config, "mp0", &[source.to_str().unwrap(), "mp=/media", "ro=1"]);
    assert_has(&config, "dev0", &["/dev/null", "gid=44", "mode=0660"]);
    assert_has(&config, "features", &["nesting=1", "keyctl=1", "mount=nfs"]);
    assert_eq!(Vec::from_iter(site.scripts().iter().map(|script| script.way)), [Way::Pct]);
    assert!(site.writes().iter().all(|request| !request.contains("termproxy")));
    assert_is_closed(&site, 100);
    site.is_quiet();
    fleet.ok(&["jobs", "list"]).never_says("cmd.run");
    fleet.run(&["vm", "snapshot", "a"]).says("has a bind mount");

    // Each of these lies in another, and protection forbids them all.
    let nested = format!("/media/cache: 1G, /srv: 1G, /srv/in: {{bind: \"{}\"}}, /media: {{bind", source.display());
    fleet.edit("vms/containers.yaml", "profile: ct,", "profile: ct, options: {protection: true},");
    fleet.apply();
    fleet.edit("vms/containers.yaml", "/media: {bind", &nested);
    fleet.apply();
    let mounted = site.container(100).config;
    for (key, path) in [("mp1", "mp=/srv"), ("mp2", "mp=/srv/in"), ("mp3", "mp=/media/cache"), ("protection", "1")] {
        assert_has(&mounted, key, &[path]);
    }
    fleet.edit("vms/containers.yaml", "protection: true", "protection: false");
    fleet.apply();

    fleet.ok(&["vm", "rebuild", "-y", "--wipe", "--allow-destroy", "a"]);
    assert_eq!(site.container(100).config["mp0"], config["mp0"]);
    declare("mounts: {/media: 1G}");
    fleet.run(&["plan"]).exits(2).says("a has a volume at /media/cache, which a mount at /media would hide");
    declare("mounts: {/srv/in: 1G}");
    fleet.run(&["plan"]).exits(2).says("a still has a bind mount at /srv/in");
    declare("cores: 1");
    fleet.ok(WITH_RESTARTS).says("taken out");
    let config = site.container(100).config;
    assert!(
        config["features"] == "nesting=1" && !config.contains_key("mp0") && !config.contains_key("dev0"),
        "{config:#?}"
    );
    fleet.ok(&["destroy", "-y", "a"]);
    assert_eq!(read(&source.join("film")), "reel");
}

#[test]
fn only_an_admin_lets_a_container_reach_into_its_node() {
    let site = quick(Site::start());
    let fleet = &site.fleet;
    let declare = |name, fields| site.declare_containers(&format!("{name}: {{profile: ct, {fields}}}"));
    declare("a", "mounts: {/media: {bind: /tank, read_only: true}}");
    fleet.ok(&["publish"]);
    log_in(fleet, "ada", "operator");
    for (fields, access) in [
        ("mounts: {/media: {bind: /tank}}", "a bind mount of /tank,"),
        ("mounts: {/media: {bind: /etc, read_only: true}}", "a bind mount of /etc"),
        ("privileged: true", "`privileged`"),
        ("devices: [/dev/sda]", "the device /dev/sda"),
        ("features: [mknod]", "the feature mknod"),
        ("id_map: {gid: {6: 6}}", "the id map gid 6 as 6"),
    ] {
        declare("a", fields);
        remotely(fleet, &["publish"]).exits(2).says(&format!("gives the container a {access}")).says("takes an admin");
    }
    declare("b", "cores: 4, mounts: {/films: {bind: /tank, read_only: true}, /srv: 1G}");
    remotely(fleet, &["publish"]).exits(0);
    fleet.edit("fleet.yaml", "storage: local-lvm", "storage: local-lvm\n      ssh: root");
    remotely(fleet, &["publish"]).exits(2).says("takes an admin");
}
