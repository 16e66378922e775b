//! What the agent does differently in a container.

use serde_json::json;

use super::cases::{guests, holds};
use super::{BOOT_TIME, shell};
use crate::harness::{TestFleet, verdicts, wait_within};

/// This borrows the guest `box` of another test.
pub fn the_agent_knows_that_it_shares_a_kernel(fleet: &TestFleet) {
    it_reports_the_container(fleet);
    what_belongs_to_the_host_is_left_alone(fleet);
}

fn it_reports_the_container(fleet: &TestFleet) {
    let call = |function: &str| fleet.json(&["call", "box", function])["box"].take();
    shell(fleet, "box", "taskset -p 1 1");
    fleet.ok(&["call", "box", "saltutil.refresh_grains"]);
    let grains = call("grains.items");
    assert_eq!((&grains["virtual"], &grains["num_cpus"]), (&json!("systemd-nspawn"), &json!(1)));

    let age_of_init = || shell(fleet, "box", "ps -o etimes= -p 1").trim().parse::<u64>().unwrap();
    let (before, uptime, after) = (age_of_init(), call("status.uptime")["seconds"].as_u64().unwrap(), age_of_init());
    assert!((before.saturating_sub(1)..=after + 1).contains(&uptime), "{before} {uptime} {after}");
    fleet.run(&["call", "box", "disk.grow"]).says("raise the size in the fleet file");
}

/// Nothing here would change the host, even if it were let through.
const STATES: &str = "
module: {kmod.present: [name: no_such_module, persist: True]}
swap: {mount.swap: [name: /no-such-file]}
setting: {sysctl.present: [name: kernel.ostype, value: Other]}
label: {selinux.boolean: [name: no_such_boolean, value: True]}
clock: {service.running: [name: lab-clock, enable: True]}
no-module: {kmod.absent: [name: no_such_module]}
same-setting: {sysctl.present: [name: kernel.ostype, value: Linux]}
own-setting: {sysctl.present: [name: net.ipv4.tcp_fin_timeout, value: 17]}
";

pub fn what_belongs_to_the_host_is_left_alone(fleet: &TestFleet) {
    let unit = "[Unit]\nConditionVirtualization=!container\n[Service]\nExecStart=sleep infinity\n\
                [Install]\nWantedBy=multi-user.target";
    shell(fleet, "box", &format!("echo '{unit}' >/etc/systemd/system/lab-clock.service"));
    fleet.write("states/kernel.sls", STATES);
    for (test, verdict) in [("test=True", "would"), ("test=False", "changed")] {
        let results = fleet.results("box", &["state.apply", "kernel", test]);
        let refused = "module:failed swap:failed setting:failed label:failed clock:failed";
        assert_eq!(verdicts(&results), format!("{refused} no-module:ok same-setting:ok own-setting:{verdict}"));
        let next_steps =
            ["load it on the node", "declare `swap`", "set it on the node", "use a VM", "run it on the node"];
        for (result, next_step) in results.iter().zip(next_steps) {
            assert!(result["comment"].to_string().contains(next_step), "{result}");
        }
    }
    assert_eq!(shell(fleet, "box", "cat /etc/sysctl.d/99-fleetd.conf"), "net.ipv4.tcp_fin_timeout = 17");
    assert!(!holds(fleet, "box", "grep -rq no.such /etc/fstab /etc/modules-load.d || systemctl is-enabled lab-clock"));
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_only_a_restart_of_the_container_is_a_boot() {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    let site = guests("container", &["box"], "");
    let fleet = &site.fleet;
    let last_run = || fleet.status("box")["last_run"].take();
    let runs_again_after = |restart: &dyn Fn()| {
        let before = last_run();
        restart();
        wait_within(BOOT_TIME, "it has run again", last_run, |run| *run != before);
    };
    let restart_agent = || {
        let process = || fleet.run(&["call", "box", "cmd.run", "echo process $PPID", "--timeout=5s"]).stdout;
        let before = process();
        shell(
            fleet,
            "box",
            "systemd-run --on-active=1 --timer-property=AccuracySec=100ms systemctl restart fleetd-agent",
        );
        wait_within(BOOT_TIME, "a new agent answers", process, |now| now.contains("process ") && *now != before);
    };
    // The agent notes its boot beside the highstate that it keeps.
    fleet.write_states("each-time: {cmd.run: [name: 'true']}");
    let boot_of_a_new_run = || {
        fleet.apply();
        shell(fleet, "box", "cat /var/lib/fleetd-agent/kept/boot")
    };
    assert_eq!(boot_of_a_new_run(), shell(fleet, "box", &format!("cat {BOOT_ID}")), "nspawn gives it an id of its own");

    // From here on the agent sees its host's boot id.
    let folder = "/etc/systemd/system/fleetd-agent.service.d";
    let uncover = format!("[Service]\nExecStartPre=-umount {BOOT_ID}");
    shell(fleet, "box", &format!("mkdir -p {folder}; echo '{uncover}' >{folder}/lab.conf; systemctl daemon-reload"));
    runs_again_after(&restart_agent);
    let boot = boot_of_a_new_run();
    restart_agent();
    assert_eq!(boot_of_a_new_run(), boot);

    runs_again_after(&|| site.proxmox.reboot(100).unwrap());
    assert_eq!(shell(fleet, "box", &format!("cat {BOOT_ID}")), std::fs::read_to_string(BOOT_ID).unwrap().trim());
    assert_ne!(boot_of_a_new_run(), boot);
}
