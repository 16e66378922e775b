//! `fleetd doctor --exercise`, against the stand-in. The lab runs it against libvirt.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use proxmox_stand_in::{Effect, Fault, TOKEN, Version};

use super::cluster::three_nodes;
use crate::harness::site::Site;
use crate::harness::wait_for;

const EXERCISE: &[&str] = &["doctor", "--exercise", "-y"];

/// All that an exercise could leave or touch.
fn contents(site: &Site) -> String {
    let cluster = site.proxmox.with(|it| {
        let vms: Vec<_> = it.vms.iter().map(|(vmid, vm)| (vmid, &vm.node, &vm.config, vm.running)).collect();
        format!("{:#?}", (vms, &it.pools, it.volumes(), &it.backup_jobs, &it.ha.resources, &it.ha.groups, &it.ha.rules))
    });
    format!("{cluster} {:?}", site.snippets())
}

fn wait_for_request(site: &Site, ending: &str) {
    wait_for("the request is made", || site.writes(), |writes| writes.iter().any(|write| write.ends_with(ending)));
}

#[test]
fn every_operation_is_tried_and_nothing_is_left() {
    for version in [Version::Pve8, Version::Pve9] {
        let site = three_nodes(version);
        site.make_by_hand(100, "theirs");
        site.declare("vm-01: {profile: auto, ha: true, backup: nightly, pool: prod, disks: {data: {size: 1G, storage: local-lvm}}}");
        let before = contents(&site);
        let preview =
            site.fleet.run(&EXERCISE[..2]).exits(2).says("a VM called fleetd-exercise, cloned from debian-12");
        preview.says("a backup job for it alone").says("pass -y");
        assert_eq!(site.writes(), [""; 0]);

        let report = site.fleet.ok(EXERCISE).says("16 trials passed, 0 failed, 0 skipped. The guest is gone.");
        report
            .says("task qmclone on pve-01: OK")
            .says("task qmigrate on")
            .never_says(TOKEN.rsplit('=').next().unwrap());
        assert_eq!(contents(&site), before);
        assert!(site.writes().iter().all(|write| !write.contains("/100")));
    }
}

#[test]
fn a_failure_is_reported_with_proxmoxs_own_answer_and_the_rest_goes_on() {
    let site = Site::start();
    let before = contents(&site);
    let refusal = Effect::Refuse(500, format!("a proxy says no to {TOKEN}"));
    site.proxmox.with(|cluster| cluster.faults.push(Fault::once("POST /snapshot", refusal)));
    let report = site.fleet.run(&[EXERCISE, &["--out", "json"]].concat()).exits(1).says("with an empty disk").json();
    let trials = report["trials"].as_array().unwrap();
    let failed: Vec<_> = trials.iter().filter(|trial| trial["outcome"] == "failed").collect();
    let answer = "POST /nodes/pve-01/qemu/100/snapshot: 500 a proxy says no to fleetd@pve!ci=***";
    assert!(matches!(&failed[..], [only] if only["answers"][0] == answer), "{report:#}");
    assert!(trials.iter().any(|trial| trial["name"] == "rebuild, and keep a disk" && trial["outcome"] == "ok"));
    assert_eq!(contents(&site), before);
    site.fleet.run(&[EXERCISE, &["--template", "debian-13"]].concat()).exits(2).says("did you mean `debian-12`");
}

#[test]
fn the_guest_is_removed_after_ctrl_c_after_a_crash_and_at_a_second_try() {
    let mut site = Site::start();
    site.declare("vm-01: {profile: auto}");
    let before = contents(&site);

    site.proxmox.with(|cluster| cluster.held.insert("qmclone"));
    let mut exercise = site.fleet.in_background(EXERCISE);
    wait_for_request(&site, "/clone");
    site.fleet.run(EXERCISE).exits(2).says("an exercise is under way");
    kill(Pid::from_raw(exercise.child.id() as i32), Signal::SIGINT).unwrap();
    exercise.wait_to_say("Cancelling.");
    site.proxmox.with(|cluster| cluster.held.clear());
    assert_eq!(exercise.wait(), Some(1));
    assert!(
        exercise.log().contains("The guest is gone.") && !exercise.log().contains("snapshot\n"),
        "{}",
        exercise.log()
    );
    assert_eq!(contents(&site), before);

    site.proxmox.with(|cluster| cluster.held.insert("qmsnapshot"));
    let _killed = site.fleet.in_background(EXERCISE);
    wait_for_request(&site, "/snapshot");
    site.proxmox
        .with(|cluster| cluster.faults.push(Fault::once("DELETE /qemu/100", Effect::Refuse(400, "not now".into()))));
    site.fleet.crash_server();
    site.proxmox.with(|cluster| cluster.held.clear());
    let try_again = || site.fleet.run(&EXERCISE[..2]).stderr;
    wait_for("the server has given up", try_again, |said| said.contains("could not remove its guest"));
    site.fleet.run(EXERCISE).says("The guest is gone.");
    assert_eq!(contents(&site), before);
}
