//! Looking at a change before it runs: offline plans, planners, `fleetd render`, and answers from what is stored.

mod planners;
mod plans;
mod rendering;

use crate::harness::site::Site;
use crate::harness::{Agent, TestFleet, wait_for};

const PASSWORD: &str = "correct-horse-battery";

/// Every machine gets the secret `db` as `pillar.password`.
fn give_password(fleet: &TestFleet) {
    fleet.set_secret("db", PASSWORD);
    fleet.write("pillar/top.sls", "base: {'*': [common]}");
    fleet.write("pillar/common.sls", "password: {{ secret('db') | yaml_encode }}\nport: 80\n");
}

fn switch_off(fleet: &TestFleet, mut agent: Agent, id: &str) {
    agent.process.terminate();
    let ping = || fleet.run(&["call", id, "test.ping"]);
    wait_for(&format!("{id} is offline"), ping, |ran| ran.stdout.contains("it is not connected"));
}

fn requests_to(site: &Site) -> usize {
    site.proxmox.with(|cluster| cluster.requests.len())
}
