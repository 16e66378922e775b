//! Containers on the Proxmox stand-in. Nothing runs in them; `lab::containers` has real ones.

mod cluster;
mod importing;
mod interruptions;
mod node;

use std::time::Duration;

use fleetd_shared::digest::Digest;
use proxmox_stand_in::{Script, Values, Version, Vm, Way, values};
use serde_json::json;

use crate::harness::site::{Site, agent_settings_in};
use crate::harness::{Agent, wait_for};

const WITH_RESTARTS: &[&str] = &["apply", "-y", "--reboot", "--allow-destroy"];

impl Site {
    /// Each line is one entry of `containers:`. The profile `ct` has no agent, and a user so that a script has to run.
    fn declare_containers(&self, containers: &str) {
        let profile = "{extends: bare, template: debian-13-standard, users: [{name: ops}]}";
        let entries: String = containers.lines().map(|line| format!("  {line}\n")).collect();
        self.fleet.write("vms/containers.yaml", format!("profiles:\n  ct: {profile}\ncontainers:\n{entries}"));
    }

    fn container(&self, vmid: u32) -> Vm {
        self.proxmox.with(|cluster| cluster.containers[&vmid].clone())
    }

    fn container_ids(&self) -> Vec<u32> {
        self.proxmox.with(|cluster| cluster.containers.keys().copied().collect())
    }

    /// Since the last call.
    fn scripts(&self) -> Vec<Script> {
        self.proxmox.with(|cluster| std::mem::take(&mut cluster.scripts))
    }

    fn starts(&self, vmid: u32) -> usize {
        self.proxmox.with(|cluster| cluster.starts[&vmid])
    }
}

fn quick(site: Site) -> Site {
    site.proxmox.with(|cluster| cluster.task_time = Duration::ZERO);
    site
}

#[track_caller]
fn assert_has(config: &Values, key: &str, parts: &[&str]) {
    let has = |part: &&str| config.get(key).is_some_and(|value| value.split(',').any(|own| own == *part));
    assert!(parts.iter().all(has), "{key} lacks one of {parts:?}: {config:#?}");
}

#[track_caller]
fn assert_is_closed(site: &Site, vmid: u32) {
    let (container, has_console) = (site.container(vmid), site.proxmox.with(|cluster| cluster.has_console(vmid)));
    assert!(!has_console && container.pending.is_empty() && !container.config.contains_key("cmode"), "{container:#?}");
}

#[test]
fn a_container_goes_from_its_declaration_to_discovery_with_a_token_alone() {
    for version in [Version::Pve8, Version::Pve9] {
        let site = quick(Site::start());
        let fleet = &site.fleet;
        site.proxmox.with(|cluster| cluster.version = version);
        // The profile is one that VMs use too.
        fleet.edit("fleet.yaml", "accept: auto", "accept: auto, cpu: host, disk: {ssd: true}, options: {vga: std}");
        site.declare_containers(
            "dns-01: {profile: auto, template: debian-13-standard, cores: 2, memory: 1GiB, swap: 0, disk: 4GiB, tags: [dns],
  start_order: 1, start_delay: 20s, mounts: {/srv/data/: 1536MiB}, users: [{name: ops, sudo: true}]}",
        );
        fleet.write_states("node: {catalog.registered: [port: 9100]}");
        let plan = fleet.ok(&["plan"]).says("+ dns-01 on pve: create").says("Plan: 1 container to create.");
        plan.says("mounts./srv/data").never_says("cloud_init");
        assert_eq!(site.writes(), [""; 0]);

        let mut apply = fleet.in_background(&["apply", "-y"]);
        apply.wait_to_say("dns-01  booting");
        let [Script { way: Way::Console, text, .. }] = &site.scripts()[..] else { panic!("one script is typed") };
        assert!(text.contains("\nallow_sudo ops\n"), "{text}");
        let settings = agent_settings_in(text).unwrap();
        let _agent = Agent::start(fleet.path("guests/100"), Some(settings.clone()));
        assert_eq!(apply.wait(), Some(0), "{}", apply.log());
        assert_is_closed(&site, 100);
        let token = settings["token"].as_str().unwrap();
        assert!(
            !fleet.server.as_ref().unwrap().log().contains(token)
                && !format!("{:?}", site.container(100)).contains(token)
        );

        let target = &fleet.targets("")[0];
        assert_eq!(target["targets"], json!(["192.0.2.100:9100"]));
        assert_eq!(["kind", "vmid"].map(|it| &target["labels"][format!("__meta_fleetd_{it}")]), ["container", "100"]);
        let config = site.container(100).config;
        let keys =
            ["hostname", "unprivileged", "features", "cores", "memory", "swap", "tags", "nameserver", "searchdomain"];
        let values = ["dns-01", "1", "nesting=1", "2", "1024", "0", "dns", "192.0.2.1", "lab.example"];
        assert_eq!(keys.map(|key| config[key].as_str()), values);
        assert_has(&config, "startup", &["order=1", "up=20"]);
        assert_has(&config, "rootfs", &["size=4G"]);
        assert_has(&config, "mp0", &["mp=/srv/data", "backup=1", "size=1536M"]);
        assert_has(&config, "net0", &["name=eth0", "bridge=br0", "ip=192.0.2.100/24", "gw=192.0.2.1"]);
        fleet.ok(&["vm", "address", "dns-01"]).says("192.0.2.100");
        site.is_quiet();
        fleet.run(&["doctor"]).says("local-lvm holds `rootdir`").says("debian-13-standard");

        fleet.ok(&["destroy", "-y", "T@dns"]).says("Destroyed 1 container");
        assert!(site.container_ids().is_empty() && site.volumes().iter().all(|volume| !volume.contains("-100-")));
    }
}

#[test]
fn only_what_the_plan_calls_live_reaches_a_running_container() {
    let site = quick(Site::start());
    let fleet = &site.fleet;
    site.proxmox.with(|cluster| cluster.storages.insert("tank".into(), cluster.storages["local-lvm"].clone()));
    site.declare_containers("a: {profile: ct, ip: 192.0.2.7, mounts: {/srv: 1G, /old: 1G}}");
    fleet.apply();
    site.proxmox.with(|cluster| cluster.write_disk(100, "mp1", "rows"));
    let (before, starts) = (site.container(100).config, site.starts(100));

    site.declare_containers(
        "a: {profile: ct, ip: 192.0.2.8, vlan: 7, cores: 2, memory: 1GiB, swap: 1GiB, disk: 9G, features: {nesting: false},
  mounts: {/srv: {size: 2G, storage: tank}, /new: 1G}, nics: [{network: lan, ip: 192.0.2.9}]}",
    );
    let plan = fleet.json(&["plan"]);
    let fields = |impact: &str| {
        let changes = plan["vms"][0]["changes"].as_array().unwrap().iter();
        Vec::from_iter(changes.filter(|it| it["impact"] == impact).map(|it| it["field"].as_str().unwrap()))
    };
    assert_eq!(fields("live"), ["memory", "disk", "mounts./new", "mounts./srv", "network 2", "ip 2", "cores", "swap"]);
    assert_eq!(fields("needs_reboot"), ["mounts./srv.storage", "network", "ip", "features", "mounts./old"]);
    fleet.ok(&["apply", "-y", "--allow-destroy"]);
    let config = site.container(100).config;
    assert_eq!(["cores", "memory", "swap"].map(|key| config[key].as_str()), ["2", "1024", "1024"]);
    assert_has(&config, "rootfs", &["size=9G"]);
    assert_has(&config, "mp1", &["mp=/srv", "size=2G"]);
    assert_has(&config, "mp2", &["mp=/new"]);
    assert_has(&config, "net1", &["ip=192.0.2.9/24"]);
    assert!(["net0", "mp0", "features"].iter().all(|key| config[*key] == before[*key]), "{config:#?}");
    assert_eq!((site.starts(100), &fleet.status("a")["address"]), (starts, &json!("192.0.2.7")));

    // A restart alone erases nothing.
    fleet.run(&["apply", "-y", "--reboot"]).says("Left undone on a");
    assert_has(&site.container(100).config, "mp0", &["mp=/old"]);
    fleet.ok(WITH_RESTARTS);
    let config = site.container(100).config;
    assert_has(&config, "net0", &["ip=192.0.2.8/24", "tag=7"]);
    assert!(config["mp1"].starts_with("tank:") && !config.contains_key("features"), "{config:#?}");
    assert_eq!(site.proxmox.with(|cluster| cluster.disk(100, "mp1")).unwrap().data, "rows");
    assert_eq!(site.volumes().iter().filter(|volume| volume.contains("-100-")).count(), 3);
    assert!(site.container(100).running && !config["description"].contains("erasing"));
    site.is_quiet();

    site.proxmox.run("PUT /nodes/pve-01/lxc/100/config?memory=64").unwrap();
    fleet.run(&["plan", "--check"]).exits(3).says("memory").says("64 MiB");
    fleet.ok(&["vm", "rename", "-y", "a", "b"]).says("needs reboot");
    assert_eq!(["hostname", "memory"].map(|key| site.container(100).config[key].clone()), ["b", "1024"]);
    fleet.ok(&["vm", "set", "b", "cores=1"]).says("vms/containers.yaml");
}

#[test]
fn a_rebuild_and_a_restore_keep_the_container_and_its_mounts() {
    let site = quick(Site::start());
    let fleet = &site.fleet;
    let disk = |slot| site.proxmox.with(|cluster| cluster.disk(100, slot)).unwrap();
    site.declare_containers("a: {profile: ct, mounts: {/srv: 1G}}");
    fleet.apply();
    site.proxmox.with(|cluster| cluster.write_disk(100, "rootfs", "good"));
    fleet.ok(&["vm", "snapshot", "a", "first"]);
    site.declare_containers("a: {profile: ct, mounts: {/srv: 1G, /var/log: 1G}}");
    fleet.apply();
    site.proxmox
        .with(|cluster| [("rootfs", "bad"), ("mp1", "logs")].map(|(slot, data)| cluster.write_disk(100, slot, data)));
    fleet.ok(&["vm", "restore", "-y", "a", "first"]);
    assert_eq!([disk("rootfs").data, disk("mp1").data], ["good", "logs"]);
    site.is_quiet();

    site.proxmox
        .with(|cluster| cluster.containers.get_mut(&100).unwrap().firewall_rules = vec![values(&[("action", "DROP")])]);
    site.declare_containers("a: {profile: ct, mounts: {/srv: 1G}}");
    let starts = site.starts(100);
    fleet.run(&["apply", "-y", "--reboot"]).says("Left undone on a");
    assert_eq!(site.starts(100), starts, "it is not restarted for an erasure that is not confirmed");
    let before = site.container(100);
    site.declare_containers("a: {profile: ct, template: rockylinux-9-default, mounts: {/srv: 1G, /var/log: 1G}}");
    fleet.run(&["plan"]).says("needs rebuild");
    site.scripts();
    fleet.ok(&["vm", "rebuild", "-y", "a"]).says("mounts./var/log").says("kept");
    let after = site.container(100);
    assert!(["net0", "mp0", "mp1"].iter().all(|key| after.config[*key] == before.config[*key]), "{after:#?}");
    assert_eq!(
        (&after.firewall_rules, &*after.config["ostype"], after.running),
        (&before.firewall_rules, "centos", true)
    );
    assert_eq!([disk("rootfs").data, disk("mp1").data], ["", "logs"]);
    assert_eq!((site.container_ids(), site.scripts().len()), (vec![100], 1));
    assert_eq!(site.volumes().iter().filter(|volume| volume.contains("-100-")).count(), 3, "{:?}", site.volumes());
    assert_is_closed(&site, 100);
    site.is_quiet();

    site.declare_containers(
        "a: {profile: ct, template: rockylinux-9-default, privileged: true, mounts: {/srv: 1G, /var/log: 1G}}",
    );
    fleet.run(&["vm", "rebuild", "-y", "a"]).exits(2).says("cannot keep its further disks");
    fleet.ok(&["vm", "rebuild", "-y", "--wipe", "--allow-destroy", "a"]);
    assert_eq!((site.container(100).config.get("unprivileged"), disk("mp1").data), (None, String::new()));
}

#[test]
fn a_template_comes_from_the_list_a_url_a_file_or_a_volume() {
    let site = quick(Site::start());
    let (fleet, url, packed) = (&site.fleet, "https://images.example/own.tar.zst", include_bytes!("../image.qcow2.xz"));
    site.proxmox.with(|cluster| {
        cluster.urls.insert(url.into(), b"debian".to_vec());
        cluster.add_file("pve-01", "local:vztmpl/debian-12-standard_12.2-1_amd64.tar.zst", b"debian");
        cluster.add_file("pve-01", "local:vztmpl/mine.tar.gz", b"debian");
    });
    fleet.write("made.bin", packed);
    let templates = json!({"own": {"url": url, "sha256": Digest::of("debian")}, "made": {"file": "made.bin"}});
    fleet.write("vms/templates.yaml", json!({"templates": templates}).to_string());
    site.declare_containers("a: {profile: ct, template: debian-13-standart}");
    fleet.run(&["plan"]).exits(2).says("no container template `debian-13-standart`").says("debian-13-standard");

    let names = ["debian-13-standard", "debian-12-standard", "local:vztmpl/mine.tar.gz", "own", "made"];
    let entries =
        names.iter().zip(100..).map(|(name, id)| format!("c{id}: {{profile: bare, vmid: {id}, template: '{name}'}}\n"));
    site.declare_containers(&String::from_iter(entries));
    fleet.apply();
    let origin = |vmid| site.proxmox.with(|cluster| cluster.disk(vmid, "rootfs")).unwrap().copied_from.unwrap();
    let endings = ["13-standard_13.6-1_amd64.tar.zst", "_12.2-1_amd64.tar.zst", "mine.tar.gz", ".tar.zst", ".tar.xz"];
    for (ending, vmid) in endings.into_iter().zip(100..) {
        assert!(origin(vmid).ends_with(ending), "{}", origin(vmid));
        assert_eq!(site.starts(vmid), 1, "with no agent and no user, nothing has to run in it");
    }
    site.is_quiet();
}

#[test]
fn a_first_start_that_fails_leaves_the_container_off_and_closed() {
    let site = quick(Site::start());
    let fleet = &site.fleet;
    site.declare_containers("a: {profile: ct}");
    site.proxmox.with(|cluster| cluster.token.privileges.remove("VM.Console"));
    fleet.run(&["apply", "-y"]).exits(2).says("nothing can run a command in a").says("VM.Console");
    assert_eq!(site.writes(), [""; 0]);
    site.proxmox.with(|cluster| cluster.token.privileges.insert("VM.Console".into()));

    site.proxmox.with(|cluster| cluster.consoles_take_tokens = false);
    fleet.run(&["apply", "-y"]).exits(1).says("did not let the token into the container's console");
    assert_is_closed(&site, 100);
    site.proxmox
        .with(|it| (it.consoles_take_tokens, it.script_outcome) = (true, (1, "x\nfleetd: it has no glibc\n".into())));
    fleet.run(&["apply", "-y"]).exits(1).says("its first start failed: it has no glibc");
    assert_is_closed(&site, 100);
    assert!(!site.container(100).running);

    // The server dies while the shell is open, and its successor must not find the half-read script there.
    site.proxmox.with(|cluster| (cluster.script_outcome = (0, String::new()), cluster.held.insert("script")));
    site.scripts();
    let mut site = site;
    let _apply = site.fleet.in_background(&["apply", "-y"]);
    wait_for("the script runs", || site.scripts(), |scripts| !scripts.is_empty());
    site.fleet.server = None;
    site.proxmox.with(|cluster| cluster.held.clear());
    site.fleet.start_server();
    site.fleet.wait_for_stage("a", "ready");
    assert_is_closed(&site, 100);
    assert!(site.container(100).running && site.container_ids() == [100]);
}

#[test]
fn a_container_that_is_not_ours_is_never_written_to() {
    let site = quick(Site::start());
    let fleet = &site.fleet;
    site.declare_containers("a: {profile: ct}");
    fleet.apply();
    site.writes();
    // It is on its way back from a backup.
    site.proxmox.with(|it| it.containers.get_mut(&100).unwrap().config.insert("lock".into(), "create".into()));
    fleet.run(&["apply", "-y"]).says("container 100 is being created or restored");
    site.proxmox
        .with(|it| it.containers.get_mut(&100).unwrap().config.retain(|key, _| key != "description" && key != "lock"));
    fleet.run(&["apply", "-y"]).says("container 100 has lost its mark");
    assert_eq!(site.writes(), [""; 0]);

    let stranger = Vm::new("pve-01", &[("hostname", "theirs"), ("rootfs", "local-lvm:vm-100-disk-0,size=8G")]);
    site.proxmox.with(|cluster| cluster.containers.insert(100, stranger.clone()));
    fleet.apply().says("it is gone from its site");
    assert_eq!((site.container(100).config, site.container_ids()), (stranger.config, vec![100, 101]));

    site.declare_containers("");
    site.declare("a: {profile: bare}");
    fleet.run(&["plan"]).exits(2).says("a is still a container");
}
