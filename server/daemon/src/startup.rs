//! How the server starts and stops.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetd_shared::digest::random;
use fleetd_shared::identity::Identity;
use fleetd_shared::{fs, quic};
use fleetd_store::Store;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::config::Config;
use crate::http::{self, Server};
use crate::keyring::Keyring;
use crate::services::Services;

/// A runtime whose threads have the stack that compiling needs.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    fleetd_shared::process::share_heaps();
    tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(fleetd_sls::STACK_SIZE).build()
}

/// A server that has started.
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
    let services = Arc::new(Services::load(config, store, keyring, endpoint).await?);
    let server = Arc::new(Server::new(services.clone()).await?);

    let mut tasks = JoinSet::new();
    services.start_tasks(&mut tasks);
    tasks.spawn(http::keep_certificate(server.clone()));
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
        self.tasks.shutdown().await;
        let _ = std::fs::remove_file(&self.server.config.socket);
        if let Some(local) = &self.server.registry.vms.sites.dev_machines {
            local.stop_all().await;
        }
        self.server.links.say_goodbye().await;
    }
}
