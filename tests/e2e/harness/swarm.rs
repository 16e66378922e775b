//! Many agents in one process: the real link and real handshakes, with machines that only count their commands.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use fleetd_agent::channel::RunChannel;
use fleetd_agent::host::Host;
use fleetd_agent::link::{Credentials, Link};
use fleetd_agent::{LocalMachine, Machine, Turn};
use fleetd_daemon::api::Joining;
use fleetd_shared::address::any_for;
use fleetd_shared::service::{Service, ServiceReport};
use fleetd_shared::state::{Call, Returned, State, StateResult, StateRun};
use fleetd_shared::wire::Bearings;
use fleetd_shared::{JsonMap, tls};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::watch;

use super::TestFleet;

const LINKS_PER_SOCKET: usize = 100;
const LONGEST_HOLD: Duration = Duration::from_secs(200);

/// What the machines share. Each has this machine's real grains and one service, so that the server holds what it
/// would for a real fleet.
pub struct Swarm {
    grains: JsonMap,
    pub services: watch::Sender<ServiceReport>,
    /// Each command that has begun, with its machine.
    begun: Mutex<Vec<(String, String)>>,
    /// The commands that may end.
    released: (Mutex<BTreeSet<String>>, Condvar),
}

struct Idle(String, Arc<Swarm>);

impl Machine for Idle {
    fn boot(&self) -> String {
        "1".into()
    }

    fn grains(&self) -> JsonMap {
        let own = ["id", "host", "nodename", "fqdn", "machine_id"].map(|name| (name.into(), self.0.as_str().into()));
        self.1.grains.clone().into_iter().chain(own).collect()
    }

    fn services(&self) -> watch::Receiver<ServiceReport> {
        self.1.services.subscribe()
    }

    fn call(&self, call: &Call) -> Returned {
        let (Self(id, swarm), Some(command)) = (self, call.args.first().and_then(|it| it.as_str())) else {
            return Returned::Value(true.into());
        };
        swarm.begun.lock().unwrap().push((command.into(), id.clone()));
        let (released, changed) = &swarm.released;
        drop(
            changed.wait_timeout_while(released.lock().unwrap(), LONGEST_HOLD, |released| !released.contains(command)),
        );
        Returned::Value(format!("{command} on {id}").into())
    }

    fn wait_for_turn(&self) -> anyhow::Result<Turn> {
        Ok(Turn::default())
    }

    fn run(&self, _: &Turn, run: &StateRun, session: &mut dyn RunChannel) {
        for (number, State { id, sls, function, name, fault, .. }) in run.states.iter().cloned().enumerate() {
            let (result, comment) = (Some(fault.is_none()), format!("{name} is in the correct state"));
            let (changes, warnings, start_time) = (JsonMap::new(), Vec::new(), "12:00:00.000000".into());
            session.report(StateResult {
                name,
                result,
                comment,
                changes,
                warnings,
                id,
                sls,
                function,
                number,
                start_time,
                duration: 0.025,
            });
        }
    }
}

impl Swarm {
    /// A command or a state run holds a thread while it lasts.
    pub fn runtime(threads: usize) -> tokio::runtime::Runtime {
        tokio::runtime::Builder::new_multi_thread().max_blocking_threads(threads).enable_all().build().unwrap()
    }

    /// Invites machines named like `vm-00000`. Each starts with another of the servers.
    pub async fn invite(fleet: &TestFleet, count: usize, servers: &[SocketAddr]) -> (Arc<Self>, Vec<Link>) {
        Self::invite_these(fleet, 0..count, servers).await
    }

    pub async fn invite_these(
        fleet: &TestFleet,
        numbers: Range<usize>,
        servers: &[SocketAddr],
    ) -> (Arc<Self>, Vec<Link>) {
        let count = numbers.len();
        let host = Host { scratch_root: None, config_dir: fleet.path("none"), data_dir: fleet.path("none") };
        let node = Service {
            name: "node".into(),
            id: "node".into(),
            port: Some(9100),
            scrape: Some(true),
            ..Service::default()
        };
        let swarm = Arc::new(Self {
            grains: LocalMachine::new("idle".parse().unwrap(), host, None).grains(),
            services: watch::Sender::new(ServiceReport {
                sequence: 1,
                services: vec![node],
                ..ServiceReport::default()
            }),
            begun: Mutex::default(),
            released: Default::default(),
        });

        tls::install_provider();
        let api = reqwest::Client::builder().unix_socket(fleet.path("socket")).tls_certs_only([]).build().unwrap();
        let invite = |number| {
            let request = api.post("http://fleetd/v1/join").json(&json!({"id": format!("vm-{number:05}")}));
            async { request.send().await.unwrap().json::<Joining>().await.unwrap() }
        };
        let invitations: Vec<Joining> = stream::iter(numbers).map(invite).buffered(64).collect().await;
        let sockets: Vec<_> = (0..count.div_ceil(LINKS_PER_SOCKET))
            .map(|_| quinn::Endpoint::client(any_for(servers[0])).unwrap())
            .collect();
        let link = |(index, Joining { id, server_key: key, token, .. }): (usize, Joining)| {
            let mut servers: Vec<_> = servers.iter().map(|server| (*server).into()).collect();
            let first = index % servers.len();
            servers.rotate_left(first);
            Link {
                credentials: Arc::new(Credentials::temporary(Bearings { key, servers })),
                token: Some(token),
                shared_endpoint: Some(sockets[index % sockets.len()].clone()),
                machine: Arc::new(Idle(id.to_string(), swarm.clone())),
                journal: Arc::default(),
                upgrader: None,
                id,
            }
        };
        (swarm.clone(), invitations.into_iter().enumerate().map(link).collect())
    }

    /// The machines that have begun a command, once for each time, in order.
    pub fn ran(&self, command: &str) -> Vec<String> {
        let mut ids: Vec<_> =
            self.begun.lock().unwrap().iter().filter(|(it, _)| it == command).map(|(_, id)| id.clone()).collect();
        ids.sort();
        ids
    }

    pub fn release(&self, command: &str) {
        self.released.0.lock().unwrap().insert(command.into());
        self.released.1.notify_all();
    }
}
