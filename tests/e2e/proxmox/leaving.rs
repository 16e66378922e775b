//! VMs and disks that have left the files, and wait for their confirmation.

use serde_json::json;

use crate::harness::site::Site;
use crate::harness::{column, read, wait_for};

const KEPT: &str = "kept: {profile: auto, vmid: 100, pillar: {role: web}}";
const LEAVING: &str = "leaving: {profile: auto, vmid: 101, pillar: {role: db}}";

#[test]
fn a_spared_vm_keeps_its_revision_until_it_is_declared_again() {
    let site = Site::start();
    let fleet = &site.fleet;
    let role = |vmid: u32| read(&fleet.path(&format!("guests/{vmid}/role")));
    site.declare(&format!("{KEPT}\n{LEAVING}"));
    fleet.write_states("/role: {file.managed: [contents: \"{{ pillar.get('role', 'none') }} 1\"]}");
    fleet.apply();

    site.declare(KEPT);
    fleet.edit("states/main.sls", "}} 1", "}} 2");
    fleet.run(&["apply", "-y"]).exits(1).says("--allow-destroy");
    assert_eq!([role(100), role(101)], ["web 2\n", "db 1\n"]);

    // Neither a later publish nor a boot moves it.
    fleet.ok(&["publish"]);
    site.proxmox.reboot(101).unwrap();
    let has_ended = |jobs: &Vec<serde_json::Value>| jobs.first().is_some_and(|job| job["awaited"] == 0);
    let boots = wait_for("its boot has run", || fleet.jobs_of("leaving", "boot"), has_ended);
    assert_eq!(json!([boots[0]["revision"], fleet.status("leaving")["revision"]]), json!([1, 1]));
    assert_eq!(role(101), "db 1\n");

    site.declare(&format!("{KEPT}\n{LEAVING}"));
    fleet.apply();
    assert_eq!(role(101), "db 2\n");
}

#[test]
fn a_vm_whose_states_need_its_own_pillar_can_be_destroyed() {
    let site = Site::start();
    site.declare(&format!("{KEPT}\n{LEAVING}"));
    site.fleet.write_states("/role: {file.managed: [contents: {{ pillar.role }}]}");
    site.fleet.apply();

    site.declare(KEPT);
    site.fleet.ok(&["plan"]).says("- leaving on pve: destroy").never_says("compile");
    site.fleet.ok(&["apply", "-y", "--allow-destroy"]).says("1 VM destroyed");
    assert_eq!(site.vmids(), [100]);
}

#[test]
fn the_result_and_the_audit_log_say_that_a_declined_removal_was_left_undone() {
    let site = Site::start();
    let fleet = &site.fleet;
    site.declare("a: {profile: bare, disks: {data: 1G}}");
    fleet.apply();
    let volumes = site.volumes();

    site.declare("a: {profile: bare, tags: [new]}");
    let declined = fleet.run(&["apply", "-y", "--out=json"]).exits(1).says("Nothing was destroyed");
    assert_eq!(declined.json()["spared"], json!(["a"]));
    assert_eq!(fleet.rollout()["spared"], json!(["a"]));
    assert_eq!(site.volumes(), volumes);
    let destructions = || {
        let actions = column(&fleet.json(&["audit"]), "action");
        actions.as_array().unwrap().iter().filter(|action| *action == "destroy").count()
    };
    assert_eq!(destructions(), 0);
    fleet.ok(&["audit"]).says("left undone");

    fleet.ok(&["apply", "-y", "--allow-destroy"]);
    assert_eq!(destructions(), 1);
}
