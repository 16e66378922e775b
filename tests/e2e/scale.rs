//! Many agents in one process: the real link and real handshakes, with machines that do nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fleetd_agent::engine::Session;
use fleetd_agent::host::Host;
use fleetd_agent::link::{Credentials, Link};
use fleetd_agent::{LocalMachine, Machine, Turn};
use fleetd_daemon::api::Joining;
use fleetd_shared::service::{Service, ServiceReport};
use fleetd_shared::state::{Call, Returned, StateRun};
use fleetd_shared::wire::Bearings;
use fleetd_shared::{JsonMap, tls};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::watch;

use crate::harness::{TestFleet, read, wait_within};

const LINKS_PER_SOCKET: usize = 100;
const PATIENCE: Duration = Duration::from_secs(300);

struct Idle {
    grains: JsonMap,
    services: watch::Sender<ServiceReport>,
}

impl Machine for Idle {
    fn boot(&self) -> String {
        "1".into()
    }

    fn grains(&self) -> JsonMap {
        self.grains.clone()
    }

    fn services(&self) -> watch::Receiver<ServiceReport> {
        self.services.subscribe()
    }

    fn call(&self, _: &Call) -> Returned {
        Returned::Value(true.into())
    }

    fn wait_for_turn(&self) -> anyhow::Result<Turn> {
        Ok(Turn::default())
    }

    fn run(&self, _: &Turn, _: &StateRun, _: &mut dyn Session) {}
}

/// Each has this machine's real grains and one service, so that the server holds what it would for a real fleet.
async fn links(fleet: &TestFleet, count: usize) -> Vec<Link> {
    let host = Host { scratch_root: None, config_dir: fleet.path("none"), data_dir: fleet.path("none") };
    let node =
        Service { name: "node".into(), id: "node".into(), port: Some(9100), scrape: Some(true), ..Service::default() };
    let services = watch::Sender::new(ServiceReport { sequence: 1, services: vec![node], ..ServiceReport::default() });
    let machine = Arc::new(Idle { grains: LocalMachine::new("idle".parse().unwrap(), host, None).grains(), services });

    tls::install_provider();
    let api = reqwest::Client::builder().unix_socket(fleet.path("socket")).tls_certs_only([]).build().unwrap();
    let invite = |number| {
        let request = api.post("http://fleetd/v1/join").json(&json!({"id": format!("vm-{number:05}")}));
        async { request.send().await.unwrap().json::<Joining>().await.unwrap() }
    };
    let invitations: Vec<Joining> = stream::iter(0..count).map(invite).buffered(64).collect().await;
    let sockets: Vec<_> = (0..count.div_ceil(LINKS_PER_SOCKET))
        .map(|_| quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap())
        .collect();
    let link = |(index, Joining { id, servers, server_key, token, .. }): (usize, Joining)| Link {
        id,
        credentials: Arc::new(Credentials::temporary(Bearings { key: server_key, servers })),
        token: Some(token),
        shared_endpoint: Some(sockets[index % sockets.len()].clone()),
        machine: machine.clone(),
        journal: Arc::default(),
    };
    invitations.into_iter().enumerate().map(link).collect()
}

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let outcome = work();
    println!("{what:<52}{:>8.2} s", started.elapsed().as_secs_f64());
    outcome
}

fn show_memory(fleet: &TestFleet, when: &str) {
    let status = read(format!("/proc/{}/status", fleet.server.as_ref().unwrap().child.id()).as_ref());
    let mebibytes = |field| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok())
            .unwrap()
            >> 10
    };
    println!("{:<52}{:>8} MiB (peak {})", format!("server RSS {when}"), mebibytes("VmRSS:"), mebibytes("VmHWM:"));
}

/// `tests/bench/smoke` runs this with 10,000 agents and shows its figures. No time is asserted.
#[test]
fn many_agents_link_answer_a_ping_and_return_after_a_crash() {
    let count = std::env::var("FLEETD_SMOKE_AGENTS").map_or(100, |count| count.parse().unwrap());
    let mut fleet = TestFleet::start();
    let runtime = tokio::runtime::Builder::new_multi_thread().max_blocking_threads(4).enable_all().build().unwrap();
    let links = runtime.block_on(links(&fleet, count));
    let all_alive = |fleet: &TestFleet| {
        wait_within(PATIENCE, "all are linked", || fleet.json(&["info"])["linked"].clone(), |linked| *linked == count);
        let alive =
            || fleet.json(&["members"]).as_array().unwrap().iter().filter(|member| member["status"] == "alive").count();
        wait_within(PATIENCE, "all are alive", alive, |alive| *alive == count);
    };
    let ping = |fleet: &TestFleet| {
        let answers = timed("fleetd call '*' test.ping", || fleet.ok(&["call", "*", "test.ping", "--out=json"])).json();
        assert_eq!(answers.as_object().unwrap().values().filter(|answer| **answer == true).count(), count);
    };

    timed(&format!("{count} agents, started together, enrolled and alive"), || {
        links.into_iter().for_each(|link| drop(runtime.spawn(link.run(std::future::pending()))));
        all_alive(&fleet);
    });
    show_memory(&fleet, "with all linked");
    (0..3).for_each(|_| ping(&fleet));
    show_memory(&fleet, "after the pings");
    assert_eq!(timed("GET /sd, with the test's parsing", || fleet.targets("").len()), count);
    println!("{:<52}{:>8}", "links lost", read(&fleet.path("server.log")).matches("lost vm-").count());

    timed("all alive again after kill -9 of the server", || {
        fleet.crash_server();
        assert_eq!(fleet.targets("").len(), count);
        all_alive(&fleet);
    });
    ping(&fleet);
}
