//! Each fault strikes in the middle of a job. The job runs once, its result arrives, and the machine converges.

use fleetd_fuzz::Dice;

use super::{Host, results_of, server_apart, sh};
use crate::harness::relay::{Relay, Weather};
use crate::harness::{Agent, TestFleet, until, wait_for, write};
use crate::lab::BRIDGE;

/// `fault` begins while the job runs, and `then` comes after it has ended on the machine.
fn amid_a_job(fleet: &TestFleet, agent: &Agent, name: &str, fault: impl FnOnce(), then: impl FnOnce()) {
    let id = agent.root.file_name().unwrap().to_str().unwrap();
    let script = format!("echo once >>{name}; {}; touch {name}-ended; echo {name}", until(&format!("{name}-go")));
    let job = fleet.ok(&["run", "--async", id, "--", &script]).stdout;
    wait_for("it has begun", || agent.read(name), |text| !text.is_empty());
    fault();
    write(&agent.path(&format!("{name}-go")), "");
    wait_for("it has ended", || agent.path(&format!("{name}-ended")).exists(), |has_ended| *has_ended);
    then();
    assert_eq!(results_of(fleet, job.trim())[id]["stdout"], name);
    assert_eq!(agent.read(name), "once\n");
}

/// A file of many packets, which the machine must get by itself once `apply` has asked for it.
fn converges(fleet: &TestFleet, agent: &Agent, name: &str, apply: impl FnOnce()) {
    let content = [name.as_bytes(), &Dice::default().bytes(30_000)].concat();
    fleet.write("states/payload", &content);
    fleet.write_states("/payload: {file.managed: [source: 'salt://payload']}");
    fleet.wait_for_ping("*");
    apply();
    wait_for("it has the file", || std::fs::read(agent.path("payload")).is_ok_and(|it| it == content), |has| *has);
    fleet.wait_for_ping("*");
    assert_eq!(agent.read(name), "once\n");
}

fn faults(rounds: usize) {
    let (fleet, server) = server_apart(|_| {});
    let host = Host::new(&fleet);
    let mut agent = host.agent(&fleet, "direct", fleet.address);
    let plug = |state: &str| sh(&format!("ip link set {} {state}", host.cable));
    let has_address = |last: usize| {
        let address = format!("192.0.2.{last}");
        wait_for("its address is known", || fleet.json(&["members"])[0]["address"].take(), |known| *known == address);
    };
    let set_mtu = |mtu: usize| [&host, &server].map(|host| sh(&format!("ip link set {} mtu {mtu}", host.cable)));
    for round in 0..rounds {
        let survives = |kind: &str, fault: &dyn Fn(), then: &dyn Fn()| {
            amid_a_job(&fleet, &agent, &format!("{kind}{round}"), fault, then);
            converges(&fleet, &agent, &format!("{kind}{round}"), || drop(fleet.apply()));
        };
        survives("partition", &|| plug("nomaster"), &|| {
            fleet.wait_for_stage("direct", "offline");
            plug("master br0");
        });
        // Only the bridge knows, and it drops larger packets without a word.
        survives("mtu", &|| _ = set_mtu(1280), &|| {});
        set_mtu(1500);
        let last = 150 + round;
        let move_it = || host.sh(&format!("ip address flush eth0; ip address add 192.0.2.{last}/24 dev eth0"));
        survives("address", &move_it, &|| has_address(last));
    }
    agent.process.terminate();
    fleet.keys(&["delete", "-y", "direct"]).exits(0);

    let relay = Relay::at(BRIDGE.into(), fleet.address);
    let agent = host.agent(&fleet, "relayed", relay.address);
    for round in 0..rounds {
        for (name, loss_percent, delay_ms) in [("loss", 20, 0), ("delay", 0, 300), ("both", 20, 100)] {
            let name = format!("{name}{round}");
            amid_a_job(&fleet, &agent, &name, || relay.set(Weather { loss_percent, delay_ms }), || {});
            // In such weather a link can fall silent, and `apply` then says that its machine is not ready.
            converges(&fleet, &agent, &name, || {
                assert!(matches!(fleet.run(&["apply", "-y", "--timeout", "60s"]).code, Some(0 | 1)));
                relay.set(Weather::default());
            });
        }
    }
    assert!(relay.dropped() > 0);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn partitions_loss_delay_a_small_mtu_and_a_new_address_run_no_job_twice() {
    faults(1);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_ten_rounds_of_a_bad_network() {
    faults(10);
}
