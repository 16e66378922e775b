//! A server is killed at each step of a rollout. `lab::cluster` does the same to the leader of three.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::service::{Service, progress};
use crate::harness::terminal::Terminal;
use crate::harness::{Agent, FLEETD, TestFleet, column, wait_for};

const MACHINES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Apply,
    Command,
}

#[test]
fn an_apply_neither_repeats_nor_skips_a_machine_when_the_server_dies_at_each_step() {
    kill_the_leader_at_each_step(Work::Apply, TestFleet::start(), &mut []);
}

#[test]
fn a_batched_command_neither_repeats_nor_skips_a_machine_when_the_server_dies_at_each_step() {
    kill_the_leader_at_each_step(Work::Command, TestFleet::start(), &mut []);
}

/// One rollout takes six machines in turn, and loses its leader once for each. `peers` are the fleet's other servers.
pub fn kill_the_leader_at_each_step(work: Work, fleet: TestFleet, peers: &mut [TestFleet]) {
    let addresses: Vec<_> = peers.iter().map(|peer| peer.address).collect();
    let mut service = Service::start(fleet, &addresses, "1s", &MACHINES);
    for id in ["b", "c", "e", "f"] {
        service.create(id, "hold");
    }

    // When it is stored, and its first machine has not heard of it.
    let id = start_with_the_first_agent_frozen(work, &service);
    kill_the_leader(&mut service, peers, |service| signal(&service.agents["a"], Signal::SIGCONT));

    // During a machine's run, which ends while the server is away.
    service.wait_for_restarts("a b");
    kill_the_leader(&mut service, peers, |service| service.remove("b", "hold"));

    // While a machine settles.
    service.wait_for_restarts("a b c");
    service.create("c", "down");
    service.remove("c", "hold");
    let settling = "running a:done b:done c:settling d:waiting e:waiting f:waiting";
    service.wait_for_progress(settling);
    kill_the_leader(&mut service, peers, |_| ());
    service.fleet.wait_for_ping("*");
    assert_eq!(progress(&service.fleet.rollout()), settling, "it is still unwell");
    service.remove("c", "down");

    // Between two batches, as nearly as that moment can be met.
    wait_for("c is done", || service.fleet.rollout(), |rollout| rollout["machines"][2]["state"] == "done");
    kill_the_leader(&mut service, peers, |_| ());

    // While it is paused.
    service.wait_for_restarts("a b c d e");
    service.fleet.ok(&["rollout", "pause", &id]);
    service.remove("e", "hold");
    let paused = "paused a:done b:done c:done d:done e:done f:waiting";
    service.wait_for_progress(paused);
    kill_the_leader(&mut service, peers, |_| ());
    assert_eq!(progress(&service.fleet.rollout()), paused);
    service.fleet.ok(&["rollout", "resume", "--async", &id]);

    // During the last machine's run, which lasts until the server is back.
    service.wait_for_restarts("a b c d e f");
    kill_the_leader(&mut service, peers, |_| ());
    service.fleet.wait_for_ping("f");
    service.remove("f", "hold");

    let ended = service.wait_for_progress("succeeded a:done b:done c:done d:done e:done f:done");
    assert_eq!(service.restarts(), "a b c d e f");
    has_one_success_on_record_for_each_machine(work, &service, &ended);
}

/// The work is the service's restart, with nothing to keep it from running twice. Returns the rollout's id.
fn start_with_the_first_agent_frozen(work: Work, service: &Service) -> String {
    let fleet = &service.fleet;
    let hosts = MACHINES.map(|id| format!("{id}: {{rollout: {{batch: 1, settle: 1s}}}}"));
    service.declare(&hosts.join("\n"));
    match work {
        Work::Apply => {
            service.write_version("2");
            fleet.edit("states/main.sls", ", onchanges: [/version]", "");
            // The plan needs an answer from the agent, so it is frozen while the question waits.
            let mut apply = Terminal::start(fleet.command(FLEETD, &["apply"]));
            apply.wait_to_say("[y/N]");
            signal(&service.agents["a"], Signal::SIGSTOP);
            apply.type_line("y");
            fleet.rollout()["id"].to_string()
        }
        Work::Command => {
            fleet.ok(&["publish"]);
            signal(&service.agents["a"], Signal::SIGSTOP);
            fleet.ok(&["run", "--async", "--batch=1", "*", "--", &fleet.place("restart")]);
            fleet.rollout()["id"].to_string()
        }
    }
}

fn has_one_success_on_record_for_each_machine(work: Work, service: &Service, rollout: &Value) {
    let cause = if work == Work::Apply { "apply" } else { "call" };
    for id in MACHINES {
        // A run that the server began, and that never reached its agent, is on record too.
        let jobs = service.fleet.jobs_of(id, cause);
        let successes: Value = jobs.iter().filter(|job| job["succeeded"] == 1).cloned().collect();
        assert_eq!(column(&successes, "rollout"), json!([rollout["id"]]), "{id}: {jobs:#?}");
    }
    match work {
        Work::Apply => assert_eq!(service.revisions(), [2; 6]),
        Work::Command => {
            assert_eq!(service.fleet.json(&["jobs", "show", rollout["job"].as_str().unwrap()])["succeeded"], 6)
        }
    }
}

fn signal(agent: &Agent, signal: Signal) {
    kill(Pid::from_raw(agent.process.child.id().cast_signed()), signal).unwrap();
}

fn leads(server: &TestFleet) -> bool {
    let info = server.json(&["info"]);
    info["servers"].as_array().unwrap().iter().any(|it| it["this"] == true && it["leader"] == true)
}

/// With `kill -9`. It is started again after `meanwhile`, and after another server has taken over, if there is one.
fn kill_the_leader(service: &mut Service, peers: &mut [TestFleet], meanwhile: impl FnOnce(&Service)) {
    if peers.is_empty() {
        service.fleet.server = None;
        meanwhile(service);
        return service.fleet.start_server();
    }
    let leader = wait_for_a_leader(service, peers);
    server(service, peers, leader).server = None;
    meanwhile(service);
    wait_for_a_leader(service, peers);
    server(service, peers, leader).start_server();
}

/// Its place among the peers. The service's own server comes after them.
fn wait_for_a_leader(service: &Service, peers: &[TestFleet]) -> usize {
    let find = || peers.iter().chain([&service.fleet]).position(|it| it.server.is_some() && leads(it));
    wait_for("a server leads", find, Option::is_some).unwrap()
}

fn server<'a>(service: &'a mut Service, peers: &'a mut [TestFleet], place: usize) -> &'a mut TestFleet {
    peers.get_mut(place).unwrap_or(&mut service.fleet)
}
