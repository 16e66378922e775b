//! The server's state, and how it starts and stops.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fleetd_provision::providers::SshKey;
use fleetd_provision::providers::local::Local;
use fleetd_provision::vm::FleetId;
use fleetd_shared::digest::random;
use fleetd_shared::identity::{Fingerprint, Identity};
use fleetd_shared::wire::Farewell;
use fleetd_shared::{fs, limits, quic};
use fleetd_store::{Blobs, Metered, Record, SledStore, Store, Table};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::agent_binaries::AgentBinaries;
use crate::catalog::Views;
use crate::catalog::maintenance::Windows;
use crate::config::Config;
use crate::http;
use crate::jobs::{self, Ledger, Published};
use crate::keys::{Alias, Enrolment};
use crate::links::{self, Links};
use crate::machines::{Facts, LastRun};
use crate::playbooks::Played;
use crate::revision::Revisions;
use crate::secrets::SecretsKey;
use crate::shares::Shares;
use crate::tokens::ApiToken;
use crate::vms::listing::Listings;
use crate::vms::{self, Operator, VmRecord};

pub(crate) struct Server {
    pub config: Config,
    pub key: Fingerprint,
    pub fleet_id: FleetId,
    pub secrets_key: Arc<SecretsKey>,
    pub ssh_key: SshKey,
    pub started: Instant,

    pub keys: Table<Enrolment>,
    pub aliases: Table<Alias>,
    pub facts: Table<Facts>,
    pub runs: Table<LastRun>,
    pub mine: Table<Published>,
    pub jobs: Ledger,
    pub vms: Table<VmRecord>,
    pub tokens: Table<ApiToken>,
    pub maintenance: Table<Windows>,
    pub playbooks: Table<Played>,
    pub revisions: Revisions,
    pub store: Arc<Metered>,
    pub blobs: Blobs,
    /// Counts every change that `status` could show.
    pub changes: watch::Sender<u64>,

    pub links: Links,
    pub views: Views,
    pub listings: Listings,
    pub blocking_queries: Semaphore,
    /// The HTTP connections of those who may read discovery.
    pub admitted: Shares,
    pub operator: Operator,
    pub agent_binaries: AgentBinaries,
    pub local: Option<Arc<Local>>,
    pub compiling: Semaphore,
    pub running: Semaphore,
    /// Held while a key with no token is added, so that their number stays within its limit.
    pub admitting_stranger: tokio::sync::Mutex<()>,
    /// Held while a revision is published and its intentions are recorded.
    pub applying: tokio::sync::Mutex<()>,
}

impl Server {
    pub fn changed(&self) {
        self.changes.send_modify(|count| *count += 1);
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct FleetIdRecord(FleetId);

impl Record for FleetIdRecord {
    type Key = String;
    const TABLE: &'static str = "fleet";
}

/// A runtime whose threads have the stack that compiling needs.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(fleetd_sls::STACK_SIZE).build()
}

pub struct Running {
    server: Arc<Server>,
    endpoint: quinn::Endpoint,
    tasks: JoinSet<()>,
}

/// Everything is loaded before anything is answered, so the first answer after a restart is already whole.
pub async fn start(mut config: Config) -> Result<Running> {
    fs::create_private_dir(&config.data_dir)?;
    let metered = Arc::new(Metered::new(SledStore::open(&config.data_dir.join("store"))?));
    let store: Arc<dyn Store> = metered.clone();
    let identity = Identity::load_or_create(&config.data_dir.join("server.key"))?;
    let restart_secret = fs::read_or_create(&config.data_dir.join("restart.key"), || random::<32>().into())?;
    let (public, endpoint) = listen(config.listen, &identity, &restart_secret).await?;
    config.listen = endpoint.local_addr()?;
    let consul = match config.consul {
        Some(address) => Some(TcpListener::bind(address).await.with_context(|| {
            format!("cannot listen on {address} for Consul's clients; stop Consul, or choose another with --consul")
        })?),
        None => None,
    };
    let admin = http::bind_socket(&config.socket).await?;

    let changes = watch::Sender::new(0);
    let fleet_ids = Table::<FleetIdRecord>::load(&store, &changes).await?;
    let fleet_id = fleet_ids
        .update(&"id".into(), |id| id.get_or_insert_with(|| FleetIdRecord(FleetId::generate())).0.clone())
        .await?;
    let blobs = Blobs::open(&config.data_dir.join("files"))?;
    let secrets_key = Arc::new(SecretsKey::load_or_create(&config.data_dir.join("secrets.key"))?);
    let local = config
        .local_machines
        .clone()
        .map(|folder| std::env::current_exe().map(|program| Arc::new(Local::new(folder, program))));
    let server = Arc::new(Server {
        key: identity.fingerprint(),
        fleet_id,
        ssh_key: SshKey::load_or_create(&config.data_dir.join("ssh")).await?,
        started: Instant::now(),
        keys: Table::load(&store, &changes).await?,
        aliases: Table::load(&store, &changes).await?,
        facts: Table::load(&store, &changes).await?,
        runs: Table::load(&store, &changes).await?,
        mine: Table::load(&store, &changes).await?,
        jobs: Ledger::load(&store).await?,
        vms: Table::load(&store, &changes).await?,
        tokens: Table::load(&store, &changes).await?,
        maintenance: Table::load(&store, &changes).await?,
        playbooks: Table::load(&store, &changes).await?,
        store: metered,
        revisions: Revisions::load(&store, &changes, blobs.clone(), secrets_key.clone()).await?,
        secrets_key,
        blobs,
        changes,
        links: Links::default(),
        views: Views::default(),
        listings: Listings::default(),
        blocking_queries: Semaphore::new(limits::BLOCKING_QUERIES),
        admitted: Shares::default(),
        operator: Operator::default(),
        agent_binaries: AgentBinaries::new(config.agent_dir.clone()),
        local: local.transpose()?,
        compiling: Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from) * 2),
        running: Semaphore::new(limits::RUNS_AT_ONCE),
        admitting_stranger: tokio::sync::Mutex::default(),
        applying: tokio::sync::Mutex::default(),
        config,
    });
    server.revisions.keep(vms::revisions_in_use(&server)).await?;

    vms::resume(&server).await?;
    let mut tasks = JoinSet::new();
    tasks.spawn(links::accept(server.clone(), endpoint.clone()));
    tasks.spawn(http::serve_public(server.clone(), public));
    if let Some(listener) = consul {
        tasks.spawn(http::serve_consul(server.clone(), listener));
    }
    tasks.spawn(http::serve_admin(server.clone(), admin));
    jobs::resume(&server).await?;
    log::info!(
        "listening on {} and {}, with the key {}",
        server.config.listen,
        server.config.socket.display(),
        server.key
    );
    Ok(Running { server, endpoint, tasks })
}

/// TCP and UDP share one port number. For port 0, that can take more than one try.
async fn listen(
    address: SocketAddr,
    identity: &Identity,
    restart_secret: &[u8],
) -> Result<(TcpListener, quinn::Endpoint)> {
    let mut tries_left = if address.port() == 0 { 20 } else { 0 };
    loop {
        let tcp = TcpListener::bind(address).await;
        let tcp = tcp.with_context(|| format!("cannot listen on {address} (TCP); choose another with --listen"))?;
        match quic::server(identity, restart_secret, tcp.local_addr()?) {
            Err(_) if tries_left > 0 => tries_left -= 1,
            udp => return Ok((tcp, udp?)),
        }
    }
}

impl Running {
    pub fn address(&self) -> SocketAddr {
        self.server.config.listen
    }

    pub async fn stop(mut self) {
        const GOODBYE_TIME: Duration = Duration::from_millis(500);
        self.tasks.shutdown().await;
        let _ = std::fs::remove_file(&self.server.config.socket);
        if let Some(local) = &self.server.local {
            local.stop_all().await;
        }
        self.endpoint.close((Farewell::Leaving as u32).into(), b"");
        let _ = tokio::time::timeout(GOODBYE_TIME, self.endpoint.wait_idle()).await;
    }
}
