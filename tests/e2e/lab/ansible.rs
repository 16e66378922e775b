//! Real Ansible, over real ssh.

use serde_json::json;

use super::{operator_key, site};
use crate::harness::{FLEETD, Ran, TestFleet, read};
use crate::inventory::with_a_hand_made_vm;

/// Runs a program as an operator whose ssh and Ansible keep their files in the test's folder.
pub fn as_operator(fleet: &TestFleet, program: &str, arguments: &[&str]) -> Ran {
    let [key, hosts] = ["operator-key", "known_hosts"].map(|name| fleet.path(name).display().to_string());
    let mut command = fleet.command(program, arguments);
    command.env("HOME", fleet.path("home")).env("ANSIBLE_HOME", fleet.path("home")).env("LC_ALL", "C.UTF-8");
    Ran::of(command.env("ANSIBLE_SSH_ARGS", format!("-Fnone -i {key} -oUserKnownHostsFile={hosts}")), "")
}

const PLAYBOOK: &str = "
- hosts: tag_web
  become: true
  gather_facts: false
  tasks:
    - copy: {dest: /motto, content: '{{ grains.motto }}'}
    - shell: cat /first-boots /motto; echo ' {{ word }}'
      register: seen
    - lineinfile: {path: '{{ playbook_dir }}/../runs', line: '{{ seen.stdout_lines | join(\" \") }}', create: true, regexp: '^$'}
      delegate_to: localhost
      become: false
";

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_one_apply_makes_a_guest_and_runs_its_playbook_once_and_ansible_reads_the_inventory() {
    let site = with_a_hand_made_vm(site("container"));
    let fleet = &site.fleet;
    fleet.write("ansible/site.yml", PLAYBOOK);
    let fields = "profile: bare, cloud_init: lab, tags: [web], grains: {motto: '{{ 6 * 7 }}'}";
    let playbook = "ansible: {playbook: ansible/site.yml, vars: {word: first}}";
    site.declare(&format!("vm-01: {{{fields}, {playbook}, {}}}", operator_key(fleet)));
    let runs_after = |arguments: &[&str]| {
        as_operator(fleet, FLEETD, arguments).exits(0);
        read(&fleet.path("fleet/runs"))
    };
    assert_eq!(runs_after(&["apply", "-y"]), "booted {{ 6 * 7 }} first\n");
    std::fs::remove_file(fleet.path("fleet/runs")).unwrap();
    assert_eq!(runs_after(&["apply", "-y"]), "");
    assert_eq!(runs_after(&["vm", "rebuild", "-y", "vm-01"]), "booted {{ 6 * 7 }} first\n", "it has a new host key");

    let away = "{agent: false, ip: 192.0.2.3, ansible: {playbook: ansible/site.yml}}";
    fleet.write(
        "vms/hosts.yaml",
        format!("hosts: {{untagged: {away}, away: {}}}", away.replace("ip:", "tags: [web], ip:")),
    );
    fleet.edit("vms/all.yaml", "first", "second");
    let partly = as_operator(fleet, FLEETD, &["apply", "-y", "--timeout", "5s"]).exits(1);
    partly.says("untagged is in no play").says("away did not answer over ssh");
    assert!(read(&fleet.path("fleet/runs")).contains("second"), "they hold up no other");
    fleet.write("vms/hosts.yaml", "hosts:");
    fleet.ok(&["apply"]).says("No changes.");

    let commands = format!("PATH=$(dirname {FLEETD}):$PATH\n{}", super::guides::block("docs/ansible.md", "printf"));
    as_operator(fleet, "bash", &["-ec", &commands]).exits(0).says("pong");
    fleet.edit("inventory", "exec fleetd", &format!("exec {FLEETD}"));
    let listed =
        as_operator(fleet, "ansible-inventory", &["-i", "inventory", "--list"]).exits(0).never_says("WARNING").json();
    assert_eq!(
        [&listed["tag_web"]["hosts"], &listed["site_pve"]["hosts"]],
        [&json!(["vm-01"]), &json!(["legacy", "vm-01"])]
    );
    assert_eq!(listed["_meta"]["hostvars"]["legacy"]["ansible_host"], "192.0.2.77");
    let echo = ["-i", "inventory", "tag_web", "-m", "command", "-a", "echo '{{ grains.motto }}'"];
    as_operator(fleet, "ansible", &echo).exits(0).says("{{ 6 * 7 }}");
}
