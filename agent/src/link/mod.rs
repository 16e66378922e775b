//! Keeps one link to a server alive, for ever.

mod backoff;
mod control;
mod credentials;
mod jobs;
mod replies;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use fleetd_shared::address::{self, DEFAULT_PORT, HostPort};
use fleetd_shared::digest::random_fraction;
use fleetd_shared::names::NodeId;
use fleetd_shared::quic;
use fleetd_shared::secret::Secret;
use fleetd_shared::wire::{Farewell, Hello};
use quinn::{Connection, ConnectionError, Endpoint};
use tokio::time::{sleep, timeout};

use self::backoff::Backoff;
use self::control::ControlStream;
pub use self::credentials::Credentials;
use crate::journal::Journal;
use crate::machine::Machine;
use crate::upgrade::Upgrader;

const DIAL_TIME: Duration = Duration::from_secs(10);
const GOODBYE_TIME: Duration = Duration::from_millis(200);

/// An agent as its server sees it: who it is, and what carries out its jobs.
#[derive(Clone)]
pub struct Link {
    pub id: NodeId,
    /// Its servers are tried in turn. There must be at least one.
    pub credentials: Arc<Credentials>,
    pub token: Option<Secret>,
    /// Lets many links share one socket. Without it, each attempt gets a new one.
    pub shared_endpoint: Option<Endpoint>,
    pub machine: Arc<dyn Machine>,
    pub journal: Arc<Journal>,
    /// Only an agent that is a program of its own has one.
    pub upgrader: Option<Arc<Upgrader>>,
}

struct Dialled {
    endpoint: Endpoint,
    connection: Connection,
    hello: Hello,
}

impl Link {
    /// Dials, serves the connection, and dials again, until `stop` ends.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let mut stop = pin!(stop);
        let mut backoff = Backoff::default();
        let mut last_problem = String::new();
        let mut turn = 0;
        let was_displaced = AtomicBool::new(false);
        loop {
            let servers = self.credentials.bearings().servers;
            let Some(server) = servers.iter().cycle().nth(turn) else { return };
            let next_turn = (turn + 1) % servers.len();
            let dialled = tokio::select! {
                dialled = async { sleep(backoff.wait(random_fraction())).await; self.dial(server).await } => dialled,
                () = &mut stop => return,
            };
            let problem = match dialled {
                Ok(Dialled { endpoint, connection, hello }) => {
                    let control = ControlStream::new(&connection, &self, server, &was_displaced);
                    let error = tokio::select! {
                        biased;
                        () = self.credentials.rekeyed.notified() => {
                            self.journal.note_link(false);
                            log::info!("the agent now has the key {}", self.credentials.identity().fingerprint());
                            Farewell::Broken.close(&connection);
                            backoff = Backoff::default();
                            continue;
                        }
                        error = control.serve(hello) => error,
                        () = &mut stop => {
                            Farewell::Leaving.close(&connection);
                            let _ = timeout(GOODBYE_TIME, endpoint.wait_idle()).await;
                            return;
                        }
                    };
                    self.journal.note_link(false);
                    let farewell = Farewell::of(&connection);
                    if matches!(
                        farewell,
                        Some(Farewell::Revoked | Farewell::Rejected | Farewell::Denied | Farewell::Deleted)
                    ) {
                        self.machine.set_accepted(false);
                        self.journal.forget_ended();
                    }
                    was_displaced.fetch_or(farewell == Some(Farewell::Replaced), SeqCst);
                    // A server that has restarted resets the link, and is the best one to dial.
                    if connection.close_reason() != Some(ConnectionError::Reset) {
                        turn = next_turn;
                    }
                    Farewell::Broken.close(&connection);
                    match (farewell, control.heartbeat()) {
                        (Some(farewell), _) if farewell.is_refusal() => backoff.refused(),
                        (_, Some(heartbeat)) => {
                            last_problem.clear();
                            backoff.lost(heartbeat);
                        }
                        (_, None) => backoff.failed(),
                    }
                    format!("the link to {server} ended: {}", farewell.map_or(error.to_string(), |why| why.to_string()))
                }
                Err(error) => {
                    turn = next_turn;
                    backoff.failed();
                    format!("cannot reach {server}: {error:#}")
                }
            };
            if problem != last_problem {
                log::warn!("{problem}; the agent keeps trying");
                last_problem = problem;
            }
        }
    }

    /// Has any one server admit this program and take its facts, and leaves the machine's real link alone.
    pub(crate) async fn link_on_trial(&self) -> Result<()> {
        let mut problems = Vec::new();
        for server in &self.credentials.bearings().servers {
            let error = match self.dial(server).await {
                Ok(Dialled { connection, hello, .. }) => {
                    let hello = Hello { is_trial: true, ..hello };
                    let error = ControlStream::new(&connection, self, server, &false.into()).serve(hello).await;
                    match Farewell::of(&connection) {
                        Some(Farewell::Proven) => return Ok(()),
                        farewell => farewell.map_or(error, Into::into),
                    }
                }
                Err(error) => error,
            };
            problems.push(format!("cannot link to {server}: {error:#}"));
        }
        Err(anyhow!(problems.join("; ")))
    }

    /// The name is resolved at every attempt, so a server that has moved is found.
    async fn dial(&self, server: &HostPort) -> Result<Dialled> {
        let lookup = tokio::net::lookup_host((server.host.as_str(), server.port.unwrap_or(DEFAULT_PORT)));
        let mut addresses: Vec<_> =
            timeout(DIAL_TIME, lookup).await.context("the name did not resolve in time")??.collect();
        // A server listens on IPv4 unless it is told otherwise, and UDP gives no quick "no".
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let mut outcome = Err(anyhow!("the name has no address"));
        for address in addresses {
            outcome = self.dial_address(address).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn dial_address(&self, address: SocketAddr) -> Result<Dialled> {
        let endpoint = self.shared_endpoint.clone().map_or_else(|| Endpoint::client(address::any_for(address)), Ok)?;
        let hello = Hello {
            id: self.id.clone(),
            token: self.token.clone(),
            version: fleetd_shared::VERSION.into(),
            boot: self.machine.boot(),
            address: address::source_towards(address)?,
            is_trial: false,
        };
        let pinned = self.credentials.bearings().key;
        let tls = quic::client(&self.credentials.identity(), pinned)?;
        let connection =
            timeout(DIAL_TIME, endpoint.connect_with(tls, address, &quic::server_name(pinned))?)
                .await
                .map_err(|_| anyhow!("no answer from {address}; is the server running, and its UDP port open?"))??;
        Ok(Dialled { endpoint, connection, hello })
    }
}
