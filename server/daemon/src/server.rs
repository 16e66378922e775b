//! The server's state, and how it starts and stops.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fleetd_provision::providers::SshKey;
use fleetd_provision::providers::local::Local;
use fleetd_provision::vm::FleetId;
use fleetd_shared::digest::random;
use fleetd_shared::identity::Identity;
use fleetd_shared::wire::Farewell;
use fleetd_shared::{fs, limits, quic};
use fleetd_store::{Cluster, Record, Store, Table};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::agent_binaries::AgentBinaries;
use crate::api::BackupInfo;
use crate::audit::Audit;
use crate::catalog::Views;
use crate::catalog::maintenance::Windows;
use crate::config::Config;
use crate::console::Console;
use crate::http::{self, Certificate};
use crate::jobs::{Errands, Ledger, Published};
use crate::keyring::Keyring;
use crate::keys::{Alias, Enrolment};
use crate::links::presence::Presence;
use crate::links::{self, Links};
use crate::machines::{Facts, LastRun};
use crate::playbooks::Played;
use crate::revision::Revisions;
use crate::schedules::Served;
use crate::shares::Shares;
use crate::tokens::{ApiToken, Session};
use crate::vms::listing::Listings;
use crate::vms::{Operator, VmRecord};
use crate::{error, upkeep};

pub(crate) struct Server {
    pub config: Config,
    pub store: Store,
    pub cluster: Arc<Cluster>,
    pub fleet_id: FleetId,
    pub keyring: Arc<Keyring>,
    pub certificate: Arc<Certificate>,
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
    pub presence: Table<Presence>,
    pub sessions: Table<Session>,
    pub schedules: Table<Served>,
    pub audit: Audit,
    /// Counts every change that `status` could show.
    pub changes: watch::Sender<u64>,

    pub endpoint: quinn::Endpoint,
    pub links: Links,
    pub errands: Errands,
    pub console: Console,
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
    pub backing_up: tokio::sync::Mutex<()>,
    pub last_backup: Mutex<Option<BackupInfo>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct FleetIdRecord(FleetId);

impl Record for FleetIdRecord {
    type Key = String;
    const TABLE: &'static str = "fleet";
}

/// A runtime whose threads have the stack that compiling needs.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    fleetd_shared::process::share_heaps();
    tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(fleetd_sls::STACK_SIZE).build()
}

/// Runs a change to its end even if the client goes away, which would otherwise stop it between two writes.
pub(crate) async fn to_the_end<T: Send + 'static>(
    change: impl Future<Output = error::Result<T>> + Send + 'static,
) -> error::Result<T> {
    tokio::spawn(change).await?
}

pub struct Running {
    server: Arc<Server>,
    tasks: JoinSet<()>,
}

/// Everything is loaded before anything is answered, so the first answer after a restart is already whole.
pub async fn start(mut config: Config) -> Result<Running> {
    let store = Store::open(&config.data_dir, config.store.as_ref()).await?;
    let keyring = Arc::new(Keyring::load(&store).await?);
    let restart_secret = fs::read_or_create(&config.data_dir.join("restart.key"), || random::<32>().into())?;
    let (public, endpoint) = listen(config.listen, &keyring.keys().identities, &restart_secret).await?;
    let https = TcpListener::bind(config.https).await;
    let https = https.with_context(|| format!("cannot listen on {}; choose another with --https", config.https))?;
    (config.listen, config.https) = (endpoint.local_addr()?, https.local_addr()?);
    let consul = match config.consul {
        Some(address) => Some(TcpListener::bind(address).await.with_context(|| {
            format!("cannot listen on {address} for Consul's clients; stop Consul, or choose another with --consul")
        })?),
        None => None,
    };
    let socket = http::bind_socket(&config.socket).await?;
    let server = Arc::new(Server::load(config, store, keyring, endpoint).await?);

    let mut tasks = JoinSet::new();
    upkeep::start(&server, &mut tasks);
    tasks.spawn(links::accept(server.clone(), server.endpoint.clone()));
    tasks.spawn(http::serve_plain(server.clone(), public));
    tasks.spawn(http::serve_https(server.clone(), https)?);
    if let Some(listener) = consul {
        tasks.spawn(http::serve_consul(server.clone(), listener));
    }
    tasks.spawn(http::serve_socket(server.clone(), socket));
    let Config { listen, https, socket, .. } = &server.config;
    log::info!("listening on {listen} and {}, with the key {}", socket.display(), server.keyring.keys().current());
    log::info!("the API and the console are at https://{https}, with the key {}", server.certificate.fingerprint());
    Ok(Running { server, tasks })
}

impl Server {
    async fn load(config: Config, store: Store, keyring: Arc<Keyring>, endpoint: quinn::Endpoint) -> Result<Self> {
        let keep_id =
            |id: &mut Option<FleetIdRecord>| id.get_or_insert_with(|| FleetIdRecord(FleetId::generate())).0.clone();
        let local = config
            .local_machines
            .clone()
            .map(|folder| std::env::current_exe().map(|program| Arc::new(Local::new(folder, program))));
        let name = format!("{}:{}", nix::unistd::gethostname()?.display(), config.listen.port());
        let presence = Table::load(&store).await?;
        let server = Self {
            cluster: store.join(&name).await?,
            fleet_id: Table::load(&store).await?.update(&"id".into(), keep_id).await?,
            certificate: Arc::new(Certificate::load(&config, &keyring).await?),
            ssh_key: keyring.ssh_key(&config.data_dir.join("ssh")).await?,
            started: Instant::now(),
            keys: Table::load(&store).await?,
            aliases: Table::load(&store).await?,
            facts: Table::load(&store).await?,
            runs: Table::load(&store).await?,
            mine: Table::load(&store).await?,
            jobs: Ledger::load(&store).await?,
            vms: Table::load(&store).await?,
            tokens: Table::load(&store).await?,
            maintenance: Table::load(&store).await?,
            playbooks: Table::load(&store).await?,
            revisions: Revisions::load(&store, keyring.clone()).await?,
            sessions: Table::load(&store).await?,
            schedules: Table::load(&store).await?,
            audit: Audit::new(&store),
            changes: store.changes.clone(),
            links: Links::new(presence.watch()),
            errands: Errands::default(),
            console: Console::default(),
            views: Views::default(),
            listings: Listings::default(),
            blocking_queries: Semaphore::new(limits::BLOCKING_QUERIES),
            admitted: Shares::default(),
            operator: Operator::default(),
            agent_binaries: AgentBinaries::new(&config),
            local: local.transpose()?,
            compiling: Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from) * 2),
            running: Semaphore::new(limits::RUNS_AT_ONCE),
            admitting_stranger: tokio::sync::Mutex::default(),
            backing_up: tokio::sync::Mutex::default(),
            last_backup: Mutex::default(),
            config,
            store,
            keyring,
            presence,
            endpoint,
        };
        server.take_up_revisions().await?;
        server.certificate.refresh(&server)?;
        Ok(server)
    }

    pub fn changed(&self) {
        self.changes.send_modify(|count| *count += 1);
    }
}

/// TCP and UDP share one port number. For port 0, that can take more than one try.
async fn listen(
    address: SocketAddr,
    identities: &[Identity],
    restart_secret: &[u8],
) -> Result<(TcpListener, quinn::Endpoint)> {
    let mut tries_left = if address.port() == 0 { 20 } else { 0 };
    loop {
        let tcp = TcpListener::bind(address).await;
        let tcp = tcp.with_context(|| format!("cannot listen on {address} (TCP); choose another with --listen"))?;
        match quic::server(identities, restart_secret, tcp.local_addr()?) {
            Err(_) if tries_left > 0 => tries_left -= 1,
            udp => return Ok((tcp, udp?)),
        }
    }
}

impl Running {
    pub fn address(&self) -> SocketAddr {
        self.server.config.listen
    }

    pub fn https_address(&self) -> SocketAddr {
        self.server.config.https
    }

    pub async fn stop(mut self) {
        const GOODBYE_TIME: Duration = Duration::from_millis(500);
        self.tasks.shutdown().await;
        let _ = std::fs::remove_file(&self.server.config.socket);
        if let Some(local) = &self.server.local {
            local.stop_all().await;
        }
        self.server.endpoint.close((Farewell::Leaving as u32).into(), b"");
        let _ = tokio::time::timeout(GOODBYE_TIME, self.server.endpoint.wait_idle()).await;
    }
}
