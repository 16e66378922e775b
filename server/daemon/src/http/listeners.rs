//! The Unix socket and the TCP ports, and how long and how many their connections may be.

use std::fs::Permissions;
use std::future::ready;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::Router;
use fleetd_shared::{limits, tls};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::unistd::{Uid, User};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{consul, router, table};
use crate::address_limits::{AddressLimits, AddressSlot};
use crate::http::server::Server;

const HEADER_TIME: Duration = Duration::from_secs(20);
/// After this, a connection takes no further request.
const CONNECTION_TIME: Duration = Duration::from_secs(900);
/// For the last request of a known caller, which may be following a job.
const LONGEST_ANSWER: Duration = Duration::from_secs(24 * 3600);

/// How a request came.
#[derive(Clone)]
pub(crate) enum Channel {
    /// With the user at its other end.
    Socket(String),
    Plain(Arc<Peer>),
    Https(Arc<Peer>),
}

pub(crate) struct Peer {
    pub address: IpAddr,
    pub(super) share: Mutex<AddressSlot>,
    /// Set once it has shown a token that may use the API.
    pub(super) is_known: AtomicBool,
}

impl Channel {
    pub fn peer(&self) -> Option<&Peer> {
        match self {
            Self::Socket(_) => None,
            Self::Plain(peer) | Self::Https(peer) => Some(peer),
        }
    }
}

pub(crate) async fn bind_socket(path: &Path) -> anyhow::Result<UnixListener> {
    let bind = async {
        if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
            ensure!(UnixStream::connect(path).await.is_err(), "another fleetd is listening there");
            std::fs::remove_file(path)?;
        }
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let listener = UnixListener::bind(path)?;
        std::fs::set_permissions(path, Permissions::from_mode(0o660))?;
        Ok(listener)
    };
    bind.await.with_context(|| format!("cannot listen on {}", path.display()))
}

pub(crate) async fn serve_socket(server: Arc<Server>, listener: UnixListener) {
    let accept = || async {
        let (stream, _) = listener.accept().await?;
        let uid = Uid::from_raw(stream.peer_cred()?.uid());
        let user = User::from_uid(uid).ok().flatten().map_or_else(|| format!("uid {uid}"), |user| user.name);
        Ok((ready(Ok(stream)), Channel::Socket(user)))
    };
    serve(router(&server, table()), accept).await;
}

pub(crate) async fn serve_plain(server: Arc<Server>, listener: TcpListener) {
    serve_tcp(router(&server, table()), listener, Channel::Plain, |stream| ready(Ok(stream))).await;
}

pub(crate) async fn serve_consul(server: Arc<Server>, listener: TcpListener) {
    serve_tcp(router(&server, consul::routes().into_iter()), listener, Channel::Plain, |stream| ready(Ok(stream)))
        .await;
}

pub(crate) fn serve_https(server: Arc<Server>, listener: TcpListener) -> anyhow::Result<impl Future<Output = ()>> {
    let config =
        rustls::ServerConfig::builder_with_provider(tls::provider().into()).with_safe_default_protocol_versions()?;
    let acceptor =
        TlsAcceptor::from(Arc::new(config.with_no_client_auth().with_cert_resolver(server.certificate.clone())));
    Ok(serve_tcp(router(&server, table()), listener, Channel::Https, move |stream| acceptor.accept(stream)))
}

async fn serve_tcp<Io, Opening>(
    router: Router,
    listener: TcpListener,
    channel: fn(Arc<Peer>) -> Channel,
    open: impl Fn(TcpStream) -> Opening,
) where
    Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    Opening: Future<Output = io::Result<Io>> + Send + 'static,
{
    let shares = AddressLimits::default();
    let accept = || async {
        loop {
            let (stream, peer) = listener.accept().await?;
            let address = peer.ip().to_canonical();
            if let Some(share) = shares.take(address) {
                let _ = stream.set_nodelay(true);
                return Ok((
                    open(stream),
                    channel(Arc::new(Peer { address, share: share.into(), is_known: false.into() })),
                ));
            }
        }
    };
    serve(router, accept).await;
}

/// `accept` gives a connection that has yet to be opened, and its channel, which handlers get as an extension.
async fn serve<Io, Opening, Accepted>(router: Router, accept: impl Fn() -> Accepted)
where
    Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    Opening: Future<Output = io::Result<Io>> + Send + 'static,
    Accepted: Future<Output = io::Result<(Opening, Channel)>>,
{
    let slots = Arc::new(Semaphore::new(limits::HTTP_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((opening, channel)) =
            accept().await.inspect_err(|error| log::warn!("cannot accept a connection: {error}"))
        else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let router = router.clone();
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = timeout(HEADER_TIME, opening).await {
                converse(router, stream, channel).await;
            }
            drop(slot);
        });
    }
}

async fn converse(router: Router, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, channel: Channel) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request| {
        request.extensions_mut().insert(channel.clone());
        router.call(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    let connection = http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME);
    let mut connection = std::pin::pin!(connection.serve_connection(TokioIo::new(stream), service));
    if timeout(CONNECTION_TIME, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        // A blocking query that has begun gets its answer.
        let is_known = channel.peer().is_none_or(|peer| peer.is_known.load(SeqCst));
        let _ = timeout(if is_known { LONGEST_ANSWER } else { limits::BLOCKING_TIME + HEADER_TIME }, connection).await;
    }
}
