//! Salt, Consul, CFEngine and fleetd on the same work. While one is timed, the others are idle.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde_json::json;

use super::cfengine::Cfengine;
use super::salt::Salt;
use super::work::write_tree;
use super::{consul, fleetd, installed};
use crate::harness::measure::{
    as_soon_as, cpu_time, family, mebibytes, mebibytes_on_disk, median, report, shown, timed,
};
use crate::harness::swarm::Swarm;
use crate::harness::{Process, Ran, TestFleet, read, wait_for, write};

const STATES: usize = 200;
const AGENTS: usize = 10;
const IDLE_TIME: Duration = Duration::from_secs(60);
const LOOK: Duration = Duration::from_micros(200);

/// The time of a run that looked at every state, and changed none.
pub fn unchanged((time, ran): (Duration, Ran), states: usize) -> Duration {
    let results = ran.json()["m0"].take();
    let is_quiet = |result: &&serde_json::Value| result["result"] == true && result["changes"] == json!({});
    assert_eq!(results.as_object().unwrap().values().filter(is_quiet).count(), states, "{results}");
    time
}

fn compare(what: &str, ours: Duration, peers: &[(&str, Duration)]) {
    let peer =
        |(name, time): &(&str, Duration)| format!("; {name} {} ({:.1}x)", shown(*time), time.div_duration_f64(ours));
    report(what, format!("fleetd {}{}", shown(ours), peers.iter().map(peer).collect::<String>()));
}

fn pss(process: &Process) -> f64 {
    family(process.child.id()).into_iter().map(|pid| mebibytes(pid, "Pss")).sum()
}

#[test]
#[ignore = "a benchmark: run tests/bench/run"]
fn side_by_side() {
    let mut fleet = TestFleet::start();
    write_tree(&fleet.path("fleet"), &fleet.path("by-fleetd"), "m0", STATES);
    write_tree(&fleet.path("salt"), &fleet.path("by-salt"), "m0", STATES);
    let salt = Salt::start(fleet.path("salt"));
    let (agent, minion) = states(&mut fleet, &salt);
    let (agents, minions) = enrolment(&fleet, &salt);
    let consuls: Vec<Process> = (0..=AGENTS).map(|number| consul::start(&fleet.path("consul"), number)).collect();

    let idlers = [&agent, &minion, &consuls[1]];
    let used = || idlers.map(|process| family(process.child.id()).into_iter().map(cpu_time).sum::<Duration>());
    let before = used();
    std::thread::sleep(IDLE_TIME);
    let after = used();
    let [ours, salts, consuls_share] =
        [0, 1, 2].map(|index| 100.0 * after[index].saturating_sub(before[index]).div_duration_f64(IDLE_TIME));
    report("Idle agent, CPU", format!("fleetd {ours:.2}%; Salt {salts:.2}%; Consul {consuls_share:.2}%"));
    let rss = |pid| mebibytes(pid, "VmRSS");
    report(
        "Idle agent, memory",
        format!(
            "fleetd {:.1} MiB RSS; Salt {:.0} and Consul {:.0} MiB PSS",
            rss(agent.child.id()),
            pss(&minion),
            pss(&consuls[1])
        ),
    );
    report(
        "Idle server, 10 agents",
        format!(
            "fleetd {:.1} MiB RSS; Salt {:.0} and Consul {:.0} MiB PSS",
            rss(fleet.server_id()),
            pss(&salt.master),
            pss(&consuls[0])
        ),
    );
    let own = [agent.child.id(), fleet.server_id()].map(|pid| mebibytes(pid, "RssAnon"));
    report(
        "  of those, not mapped from programs",
        format!("{:.1} MiB in the agent, {:.1} in the server", own[0], own[1]),
    );
    let [salts, consuls_size] = [installed("FLEETD_LAB_SALT"), consul::program()].map(|path| mebibytes_on_disk(&path));
    let linters: f64 = ["bin/ruff", "lib/python3.11/site-packages/mypy"]
        .iter()
        .map(|path| mebibytes_on_disk(&installed("FLEETD_LAB_SALT").join(path)))
        .sum();
    let ours = fleetd::agent_program().metadata().unwrap().len() as f64 / 1e6;
    report(
        "Agent on disk",
        format!("fleetd {ours:.1} MB; Salt {:.0} and Consul {consuls_size:.0} MiB", salts - linters),
    );

    minions.into_iter().chain([minion, salt.master]).for_each(|mut process| _ = process.terminate());
    discovery(&fleet, agents, consuls);
}

fn states(fleet: &mut TestFleet, salt: &Salt) -> (Process, Process) {
    let cfengine = Cfengine::new(fleet.path("cfengine"), &fleet.path("by-cfengine/m0"));
    let (agent, mut minion) = (fleetd::agent(fleet, "m0"), salt.minion("m0", false));
    fleet.wait_for_key("minions_pre", "m0");
    fleet.keys(&["accept", "m0"]).exits(0);
    salt.wait_for_key("m0");
    salt.accept("m0");
    salt.wait_for_ping("m0");
    let first = [fleetd::call(fleet, "m0", "state.highstate").0, salt.call("m0", "state.highstate").0, cfengine.run()];
    compare("First highstate, 200 states, all changed", first[0], &[("Salt", first[1]), ("cf-agent", first[2])]);
    for other in ["by-salt/m0", "by-cfengine/m0"] {
        Ran::of(
            &mut fleet.command(
                "diff",
                &["-r", "--exclude=*.cf-before-edit", &fleet.place("by-fleetd/m0"), &fleet.place(other)],
            ),
            "",
        )
        .exits(0);
    }

    // With nothing published, the agent applies nothing as it starts.
    drop(agent);
    fleet.crash_server();
    let agent = fleetd::agent(fleet, "m0");
    fleet.wait_for_ping("m0");
    minion.terminate();
    let minion = salt.minion("m0", false);
    salt.wait_for_ping("m0");
    let ours = || unchanged(fleetd::call(fleet, "m0", "state.highstate"), STATES);
    let salts = || unchanged(salt.call("m0", "state.highstate"), STATES);
    compare("No-change highstate, cold", ours(), &[("Salt", salts()), ("cf-agent", cfengine.run())]);
    let peers = [("Salt", median((0..5).map(|_| salts()))), ("cf-agent", median((0..21).map(|_| cfengine.run())))];
    compare("No-change highstate, warm", median((0..21).map(|_| ours())), &peers);
    profile(fleet);
    let salts = median((0..5).map(|_| salt.call("m0", "test.ping").0));
    compare(
        "test.ping, one agent",
        median((0..21).map(|_| fleetd::call(fleet, "m0", "test.ping").0)),
        &[("Salt", salts)],
    );
    (agent, minion)
}

/// Where the time of a highstate with no change goes.
fn profile(fleet: &TestFleet) {
    let runs: Vec<_> = (0..21).map(|_| fleetd::call(fleet, "m0", "state.highstate").1.json()["m0"].take()).collect();
    let time_in = |module: &str| {
        median(runs.iter().map(|run| {
            let own = run.as_object().unwrap().iter().filter(|(key, _)| key.starts_with(module));
            Duration::from_secs_f64(own.map(|(_, result)| result["duration"].as_f64().unwrap()).sum::<f64>() / 1e3)
        }))
    };
    let shells =
        || timed(|| (0..STATES / 10).for_each(|_| _ = fleet.command("/bin/sh", &["-c", "test -e /"]).status())).0;
    report("  of that, the guards", shown(time_in("cmd_")));
    report("  as many bare shells", shown(median((0..21).map(|_| shells()))));
    report("  of that, the files and directories", shown(time_in("file_")));
    report(
        "  state.show_lowstate, which only compiles",
        shown(median((0..21).map(|_| fleetd::call(fleet, "m0", "state.show_lowstate").0))),
    );
}

/// Brings each fleet up to its size. Each key is accepted as soon as it shows.
fn enrolment(fleet: &TestFleet, salt: &Salt) -> (Vec<Process>, Vec<Process>) {
    fleet.ok(&["publish"]);
    let until_applied = |folder: &Path, id: &str, accept: &dyn Fn()| {
        let accept_and_wait = || {
            accept();
            as_soon_as(LOOK, || folder.join(format!("{id}.applied")).exists());
        };
        timed(accept_and_wait).0
    };
    let ids = || (1..AGENTS).map(|number| format!("m{number}"));
    let ours = ids().map(|id| {
        let agent = fleetd::agent(fleet, &id);
        fleet.wait_for_key("minions_pre", &id);
        (agent, until_applied(&fleet.path("by-fleetd"), &id, &|| drop(fleet.keys(&["accept", &id]).exits(0))))
    });
    let (agents, ours): (Vec<_>, Vec<_>) = ours.collect();
    let salts = ids().enumerate().map(|(index, id)| {
        let minion = salt.minion(&id, true);
        salt.wait_for_key(&id);
        let time = (index < 3).then(|| until_applied(&fleet.path("by-salt"), &id, &|| salt.accept(&id)));
        (minion, time)
    });
    let (minions, salts): (Vec<_>, Vec<_>) = salts.collect();
    salt.accept("*");
    salt.wait_for_ping("*");
    compare("Key accepted until first state applied", median(ours), &[("Salt", median(salts.into_iter().flatten()))]);
    (agents, minions)
}

fn discovery(fleet: &TestFleet, mut agents: Vec<Process>, mut consuls: Vec<Process>) {
    let names = || (0..11).map(|number| format!("service{number:02}"));
    let write_file = |name: &str| {
        write(
            &fleet.path(&format!("m1/services.d/{name}.json")),
            json!({"service": {"name": name, "port": 1}}).to_string(),
        )
    };
    let ours = median(names().map(|name| consul::until_visible(fleet.address, &name, || write_file(&name))));
    let theirs =
        median(names().map(|name| consul::until_visible(consul::address(0), &name, || consul::register(1, &name))));
    compare("New service until a blocking query has it", ours, &[("Consul", theirs)]);

    let kill_three = |server, processes: &mut Vec<Process>, first_number: usize| {
        let mut kill = || {
            let process = processes.pop().unwrap();
            consul::until_failed(server, &format!("m{}", processes.len() + first_number), process)
        };
        median([kill(), kill(), kill()])
    };
    let theirs = kill_three(consul::address(0), &mut consuls, 0);
    drop(consuls);
    compare(
        "kill -9 of an agent until marked failed, 10 agents",
        kill_three(fleet.address, &mut agents, 1),
        &[("Consul", theirs)],
    );

    let runtime = Swarm::runtime(64);
    let (_, links) = runtime.block_on(Swarm::invite(fleet, 1000 - agents.len() - 1, &[fleet.address]));
    links.into_iter().for_each(|link| drop(runtime.spawn(link.run(std::future::pending()))));
    wait_for("all are linked", || fleet.json(&["info"])["linked"].take(), |linked| *linked == 1000);
    fleet.wait_for_ping("vm-*");
    let is_done = AtomicBool::new(false);
    let ours = std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..1000)
                .take_while(|_| !is_done.load(SeqCst))
                .for_each(|_| drop(fleetd::call(fleet, "vm-*", "state.highstate")))
        });
        (kill_three(fleet.address, &mut agents, 1), is_done.store(true, SeqCst)).0
    });
    compare("The same, 1,000 agents that run highstates without pause", ours, &[("Consul with 10", theirs)]);
    report("False alarms meanwhile", read(&fleet.path("server.log")).matches("lost vm-").count());
    runtime.shutdown_background();
}
