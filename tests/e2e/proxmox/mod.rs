//! VMs on the Proxmox stand-in. Their guests are agent processes; `lab` has real ones.

mod appliances;
mod bench;
mod cluster;
mod containers;
mod exercise;
mod first_boot;
mod guests;
mod hardware;
mod interrupted_steps;
mod interruptions;
mod leaving;
mod lifecycle;
mod mismatches;
pub mod nodes;
mod order;
mod property;
mod rebuild;
mod reported;
mod shutdown;
mod sites;
mod snapshots;

use proxmox_stand_in::{Effect, Fault, TOKEN, Version, Vm};
use serde_json::json;

use crate::harness::site::Site;
use crate::harness::{read, wait_for};

fn one_vm() -> Site {
    let site = Site::start();
    site.declare("vm-01: {profile: auto, cores: 2, memory: 2GiB, disk: 8GiB, tags: [Web, a]}");
    site.fleet.write_states("node: {catalog.registered: [port: 9100]}");
    site
}

#[test]
fn a_vm_goes_from_its_declaration_to_discovery_and_back_to_nothing() {
    for version in [Version::Pve8, Version::Pve9] {
        let site = one_vm();
        let fleet = &site.fleet;
        site.proxmox.with(|cluster| cluster.version = version);
        fleet.edit("vms/all.yaml", "profile: auto", "profile: debian, node: pve-01, ip: 192.0.2.99");
        fleet.ok(&["plan"]).says("+ vm-01 on pve: create").says("Plan: 1 VM to create.");
        assert!(site.writes().is_empty());

        let mut apply = fleet.in_background(&["apply", "-y"]);
        apply.wait_to_say("vm-01  waiting for `fleetd-key accept vm-01`");
        fleet.keys(&["list"]).says("its token proves it is VM 100 on pve-01");
        fleet.keys(&["accept", "vm-01"]).exits(0);
        assert_eq!(apply.wait(), Some(0));
        assert!(
            apply.log().contains("vm-01  cloning") && apply.log().contains("vm-01  ready: 1 state, 1 changed"),
            "{}",
            apply.log()
        );
        assert_eq!(fleet.targets("?site=pve")[0]["targets"], json!(["192.0.2.99:9100"]));
        let config = site.vm(100).config;
        let settings = ["name", "cores", "memory", "tags", "ipconfig0", "nameserver", "searchdomain"]
            .map(|key| config[key].as_str());
        assert_eq!(
            settings,
            ["vm-01", "2", "2048", "a;web", "ip=192.0.2.99/24,gw=192.0.2.1", "192.0.2.1", "lab.example"]
        );
        assert!(
            config["scsi0"].ends_with("size=8G") && config["net0"].ends_with("bridge=br0,firewall=1"),
            "{config:?}"
        );

        site.writes();
        fleet.ok(&["apply"]).says("No changes.");
        assert!(site.writes().is_empty());

        fleet.run(&["destroy", "vm-01"]).exits(2).says("pass -y");
        fleet.run(&["destroy", "-y", "G@kernel:Linux"]).exits(2).says("does not select by grain");
        fleet.ok(&["destroy", "-y", "T@web"]);
        assert!(site.vmids().is_empty() && site.snippets().is_empty() && fleet.targets("").is_empty());
        fleet.keys(&["list"]).never_says("vm-01");
    }
}

#[test]
fn several_vms_get_their_own_ids_and_addresses() {
    let site = Site::start();
    site.proxmox.with(|cluster| cluster.vms.insert(101, Vm::new("pve-01", &[("name", "by-hand")])));
    site.declare("db-[1:5]: {profile: auto}\nfixed: {profile: auto, vmid: 102, ip: 192.0.2.101}\nbare: {profile: debian, agent: false}");
    site.fleet.apply().says("7 machines ready");
    assert_eq!(site.vmids(), (100..=107).collect::<Vec<_>>());
    let addresses: std::collections::BTreeSet<_> =
        site.vmids().iter().filter_map(|vmid| site.vm(*vmid).config.remove("ipconfig0")).collect();
    assert_eq!(addresses.len(), 7);
    site.fleet.ok(&["plan"]).says("No changes.");
}

#[test]
fn a_wrong_token_says_which_part_is_wrong() {
    let cases = [
        (Version::Pve9, TOKEN.replace("@pve", ""), "has no realm"),
        (Version::Pve9, TOKEN.replace("!ci", ""), "has no token name"),
        (Version::Pve9, TOKEN[..TOKEN.len() - 1].into(), "35 characters"),
        (Version::Pve8, TOKEN.replace("@pve", "@pam"), "Proxmox has no user fleetd@pam"),
        (Version::Pve8, TOKEN.replace("!ci", "!cd"), "has no token named cd"),
        (Version::Pve8, TOKEN.replace("=0f", "=1f"), "the secret of the Proxmox token fleetd@pve!ci is wrong"),
        (Version::Pve9, TOKEN.replace("=0f", "=1f"), "pveum user token list fleetd@pve"),
    ];
    let site = one_vm();
    for (version, token, part) in cases {
        site.proxmox.with(|cluster| cluster.version = version);
        site.fleet.set_secret("pve-token", &token);
        site.fleet.run(&["plan"]).exits(2).says(part).says("--> fleet.yaml:6").never_says("7b52");
    }
}

#[test]
fn a_token_that_cannot_see_gives_an_error_and_not_a_plan() {
    let site = one_vm();
    site.fleet.apply();
    site.proxmox.with(|cluster| cluster.token.privileges.remove("VM.Audit"));
    site.fleet.run(&["plan"]).exits(2).says("lacks VM.Audit");
    site.proxmox.with(|cluster| cluster.token.privileges.clear());
    site.fleet.run(&["plan"]).exits(2).says("--privsep 0");
}

#[test]
fn the_token_goes_only_to_the_trusted_certificate() {
    let site = one_vm();
    let pinned = format!("fingerprint: '{}'", site.proxmox.fingerprint());
    let wrong = format!("fingerprint: '{}'", "AB".repeat(32));
    site.fleet.edit("fleet.yaml", &pinned, &wrong);
    site.fleet.run(&["plan"]).exits(2).says("not the pinned");
    site.fleet.edit("fleet.yaml", &wrong, "# the system's roots");
    site.fleet.run(&["plan"]).exits(2).says("fingerprint");
    assert!(site.proxmox.with(|cluster| cluster.requests.is_empty()));

    site.fleet.write("pve.pem", site.proxmox.certificate_pem());
    site.fleet.edit("fleet.yaml", "# the system's roots", "ca_file: pve.pem");
    site.fleet.ok(&["plan"]);
}

#[test]
fn faults_that_pass_are_ridden_out_and_leave_exactly_one_vm() {
    let lock = "can't lock file '/var/lock/pve-manager/pve-storage-local-lvm' - got timeout";
    let site = one_vm();
    site.proxmox.with(|cluster| {
        cluster.faults = vec![
            Fault::once("/clone", Effect::FailTask(lock.into())),
            Fault::once("/clone", Effect::StealId),
            Fault::once("/clone", Effect::LoseAnswer),
            Fault::once("POST /config", Effect::Refuse(500, "cluster not ready - no quorum?".into())),
            Fault::once("/resize", Effect::Warn),
            Fault::once("/status/start", Effect::LoseAnswer),
        ];
    });
    site.fleet.apply();
    assert!(
        site.proxmox.with(|cluster| cluster.faults.iter().all(|fault| fault.times == 0)),
        "every fault was reached"
    );
    assert_eq!((site.vmids(), site.snippets().len()), (vec![100, 101], 2));
    assert_eq!(
        (site.vm(100).config.len(), site.vm(101).running),
        (1, true),
        "the stranger that took the id is untouched"
    );
}

#[test]
fn a_failure_gives_proxmoxs_reason_and_the_next_apply_finishes_the_work() {
    let site = one_vm();
    site.proxmox.with(|cluster| {
        cluster.version = Version::Pve8;
        cluster.faults = vec![Fault::once("/resize", Effect::Refuse(500, "no space left on thin pool".into()))];
    });
    site.fleet.run(&["apply", "-y"]).exits(1).says("no space left on thin pool");
    site.fleet.ok(&["status"]).says("failed").says("no space left");
    site.fleet.apply().says("not finished");
    assert_eq!((site.vmids(), site.snippets().len()), (vec![100], 2));
}

#[test]
fn a_server_that_is_killed_during_any_task_resumes_and_the_waiting_apply_ends_well() {
    for (task, request) in
        [("qmclone", "/clone"), ("qmconfig", "100/config"), ("resize", "/resize"), ("qmstart", "/start")]
    {
        let mut site = one_vm();
        site.proxmox.with(|cluster| cluster.held.insert(task));
        let mut apply = site.fleet.in_background(&["apply", "-y"]);
        apply.wait_to_say("vm-01  c");
        wait_for(
            "the task is under way",
            || site.writes(),
            |writes| writes.iter().any(|write| write.ends_with(request)),
        );
        site.fleet.crash_server();
        site.proxmox.with(|cluster| cluster.held.clear());
        assert_eq!(apply.wait(), Some(0), "{task}: {}", apply.log());
        assert_eq!((site.vmids(), site.snippets().len(), site.fleet.targets("").len()), (vec![100], 2, 1), "{task}");
    }
}

#[test]
fn changes_are_made_in_place_and_what_needs_a_rebuild_is_only_shown() {
    let site = one_vm();
    let fleet = &site.fleet;
    fleet.apply();
    let (before, user_data) = (site.vm(100), site.snippets().iter().map(|path| read(path)).collect::<Vec<_>>());
    site.proxmox.with(|cluster| cluster.vms.get_mut(&100).unwrap().config.insert("tags".into(), "a;backup;web".into()));
    site.declare("vm-01: {profile: auto, cores: 4, memory: 2048, disk: 10G, tags: [web], users: [{name: ops}]}");
    fleet.edit("fleet.yaml", "bridge: br0", "bridge: br1, vlan: 7");
    fleet.apply().has_row("cores 2 → 4 (needs reboot)").says("8 GiB → 10 GiB  (live)").says("needs rebuild");

    let after = site.vm(100);
    assert_eq!((after.pending["cores"].as_str(), after.config["tags"].as_str()), ("4", "backup;web"));
    assert_eq!(after.config["net0"], before.config["net0"].replace("br0", "br1") + ",tag=7", "the MAC is kept");
    assert_eq!(site.snippets().iter().map(|path| read(path)).collect::<Vec<_>>(), user_data);
    fleet.ok(&["plan"]).says("`fleetd apply --reboot`: cores").says("1 VM left for a rebuild");
    fleet.ok(&["status"]).says("needs a rebuild for: users or cloud_init");
    fleet.edit("vms/all.yaml", "disk: 10G", "disk: 9G");
    fleet.run(&["plan"]).exits(2).says("cannot shrink");
}

#[test]
fn a_moved_vm_is_found_an_unreachable_one_is_unknown_and_a_strangers_is_left_alone() {
    let site = one_vm();
    let fleet = &site.fleet;
    fleet.apply();
    site.proxmox.with(|cluster| {
        cluster.nodes.insert("pve-02".into(), true);
        cluster.vms.get_mut(&100).unwrap().node = "pve-02".into();
    });
    fleet.ok(&["plan"]).says("No changes.");
    site.proxmox.with(|cluster| cluster.nodes.insert("pve-02".into(), false));
    fleet.run(&["plan"]).exits(1).says("? vm-01 on pve: unknown").never_says("create");

    // A copy has our mark in its notes, but its own uuid.
    site.proxmox.with(|cluster| {
        let copy = cluster.vms.get_mut(&100).unwrap();
        copy.node = "pve-01".into();
        copy.config.extend([("smbios1".into(), "uuid=other".into()), ("name".into(), "copy".into())]);
    });
    site.writes();
    fleet.apply().says("it is gone from its site");
    fleet.ok(&["destroy", "-y", "vm-01"]);
    assert!(site.vmids() == [100] && site.writes().iter().all(|write| !write.contains("/100")));
}

#[test]
fn a_template_with_no_cloud_init_drive_or_with_protection_still_works() {
    let site = one_vm();
    site.proxmox.with(|cluster| {
        let template = &mut cluster.vms.get_mut(&9000).unwrap().config;
        template.retain(|key, _| key != "ide2" && key != "net0");
        template.insert("protection".into(), "1".into());
    });
    site.fleet.apply();
    site.proxmox.with(|cluster| cluster.vms.get_mut(&100).unwrap().config.insert("protection".into(), "1".into()));
    site.fleet.run(&["destroy", "-y", "vm-01"]).exits(1).says("protected");
    site.fleet.ok(&["call", "vm-01", "test.ping"]);
    site.fleet.apply().says("No changes.");
}

#[test]
fn apply_gives_up_at_its_timeout_and_the_server_carries_on() {
    let site = one_vm();
    site.fleet.edit("vms/all.yaml", "profile: auto", "profile: debian");
    site.fleet.run(&["apply", "-y", "--timeout", "1ms"]).exits(1).says("The server carries on");
    site.fleet.wait_for_key("minions_pre", "vm-01");
}

#[test]
fn a_clone_that_was_killed_is_reported_at_once_with_the_way_out() {
    let site = one_vm();
    site.proxmox.with(|cluster| cluster.faults.push(Fault::once("/clone", Effect::KillClone)));
    site.fleet.run(&["apply", "-y"]).exits(1).says("unexpected status");
    site.fleet.run(&["apply", "-y"]).exits(1).says("qm unlock 100");
    site.proxmox.with(|cluster| cluster.vms.remove(&100));
    site.fleet.apply();
    assert_eq!((site.vmids(), site.snippets().len()), (vec![100], 2));
}

#[test]
fn a_second_apply_joins_the_first_unless_it_asks_for_something_else() {
    let site = one_vm();
    site.proxmox.with(|cluster| cluster.held.insert("qmclone"));
    let mut applies = [(); 2].map(|()| {
        let apply = site.fleet.in_background(&["apply", "-y"]);
        apply.wait_to_say("vm-01  cloning");
        apply
    });
    site.fleet.edit("vms/all.yaml", "2GiB", "4GiB");
    site.fleet.run(&["apply", "-y"]).exits(2).says("an earlier apply is still working on vm-01");
    site.proxmox.with(|cluster| cluster.held.clear());
    assert_eq!((applies.each_mut().map(|apply| apply.wait()), site.vmids()), ([Some(0); 2], vec![100]));
}

#[test]
fn no_plan_doubles_an_address_or_cuts_a_guest_off() {
    let site = one_vm();
    site.fleet.apply();
    site.declare("renamed: {profile: auto, ip: 192.0.2.100}");
    site.fleet.run(&["plan"]).exits(2).says("vm-01 still has this address");

    site.declare("vm-01: {profile: auto, network: other, cores: 4}");
    site.fleet.write("vms/other.yaml", "networks: {other: {bridge: br9}}");
    site.fleet.apply().says("192.0.2.100/24 → dhcp  (needs rebuild");
    assert!(site.vm(100).config["net0"].contains("bridge=br0"));
}

#[test]
fn a_template_on_an_offline_node_is_unknown_and_not_missing() {
    let site = one_vm();
    site.proxmox.with(|cluster| {
        cluster.nodes.insert("pve-02".into(), false);
        cluster.vms.get_mut(&9000).unwrap().node = "pve-02".into();
    });
    site.fleet.run(&["plan"]).exits(1).says("the node pve-02 is offline");
}
