//! Crashes, a full disk, a bad network, floods and churn. The server has a network namespace of its own.
//! `FLEETD_SEED` gives other faults, and the tests named `slow` are the long forms.

mod churn;
mod crashes;
mod floods;
mod network;

use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use serde_json::Value;

use super::BRIDGE;
use crate::harness::{Agent, FLEETD, Process, Ran, TestFleet, wait_for, write};

fn sh(script: &str) {
    Ran::of(Command::new("sh").args(["-ec", script]), "").exits(0);
}

/// A network namespace with a cable to the lab's bridge.
struct Host {
    ip: Ipv4Addr,
    /// The bridge's end of it.
    cable: String,
    holder: Process,
}

impl Host {
    fn new(fleet: &TestFleet) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(200);
        let number = NEXT.fetch_add(1, SeqCst);
        let (ip, cable) = (Ipv4Addr::new(192, 0, 2, number), format!("cable{number}"));
        let mut hold = Command::new("unshare");
        let holder = Process::start(hold.args(["--net", "sh", "-c", "echo apart; exec cat"]), fleet.path(&cable));
        holder.wait_to_say("apart");
        sh(&format!("ip link add {cable} master br0 up type veth peer name eth0 netns {}", holder.child.id()));
        let host = Self { ip, cable, holder };
        host.sh(&format!("ip link set lo up; ip address add {ip}/24 dev eth0; ip link set eth0 up"));
        host
    }

    fn entry(&self) -> Vec<String> {
        vec!["nsenter".into(), format!("--net=/proc/{}/ns/net", self.holder.child.id())]
    }

    fn sh(&self, script: &str) {
        sh(&format!("{} sh -ec '{script}'", self.entry().join(" ")));
    }

    /// An agent that is enrolled, and dials `server`.
    fn agent(&self, fleet: &TestFleet, id: &str, server: std::net::SocketAddr) -> Agent {
        let (root, mut settings) = (fleet.path(id), fleet.agent_settings(id, Some(&fleet.token_for(id))));
        (settings["server"], settings["data-dir"]) =
            (server.to_string().into(), fleet.place(&format!("{id}/data")).into());
        write(&root.join("etc/fleetd/agent.yaml"), settings.to_string());
        let mut command = Command::new("env");
        command.args(self.entry()).args([FLEETD, "local-machine"]).arg(&root);
        let agent = Agent { process: Process::start(&mut command, root.with_extension("log")), root };
        fleet.wait_for_stage(id, "ready");
        agent
    }
}

fn server_apart(prepare: impl FnOnce(&TestFleet)) -> (TestFleet, Host) {
    let mut host = None;
    let fleet = TestFleet::start_after(|fleet| {
        let host = host.insert(Host::new(fleet));
        (fleet.address, fleet.launcher) = ((host.ip, 0).into(), host.entry());
        prepare(fleet);
    });
    fleet.write("fleet.yaml", format!("fleet: {{name: test}}\ndiscovery: {{allow: [{BRIDGE}]}}"));
    fleet.ok(&["publish"]);
    (fleet, host.unwrap())
}

fn results_of(fleet: &TestFleet, job: &str) -> Value {
    wait_for("the job ends", || fleet.json(&["jobs", "show", job]), |job| job["awaited"] == 0)["results"].take()
}

fn wait_until_linked(fleet: &TestFleet, count: usize) {
    let alive = || fleet.json(&["members"]).as_array().unwrap().iter().filter(|it| it["status"] == "alive").count();
    wait_for("all are alive", alive, |alive| *alive == count);
}
