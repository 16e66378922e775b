//! The listeners. The Unix socket has the whole API; the TCP ports have only what machines and Prometheus need.

mod access;
mod admin;
mod consul;
mod history;
mod public;

use std::fs::Permissions;
use std::net::IpAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::map_request;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use fleetd_shared::limits;
use fleetd_shared::text::abridge;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::unistd::{Uid, User};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::Semaphore;

use crate::api::Failure;
use crate::api::SUDO_USER_HEADER;
use crate::error::Error;
use crate::server::Server;
use crate::shares::{Share, Shares};

const HEADER_TIME: Duration = Duration::from_secs(20);
/// Long enough for the agent's download on a slow line.
const PUBLIC_CONNECTION_TIME: Duration = Duration::from_secs(900);
const ADMIN_CONNECTION_TIME: Duration = Duration::from_secs(24 * 3600);

/// The user at the other end of the Unix socket.
#[derive(Clone)]
struct Author(String);

/// The other end of a TCP connection.
#[derive(Clone)]
struct Peer {
    address: IpAddr,
    share: Arc<Mutex<Share>>,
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

pub(crate) async fn serve_admin(server: Arc<Server>, listener: UnixListener) {
    let accept = || async {
        let (stream, _) = listener.accept().await?;
        let uid = Uid::from_raw(stream.peer_cred()?.uid());
        Ok((stream, Author(User::from_uid(uid).ok().flatten().map_or_else(|| format!("uid {uid}"), |user| user.name))))
    };
    serve(admin::routes().layer(map_request(name_sudoer)).with_state(server), ADMIN_CONNECTION_TIME, accept).await;
}

/// Operators who share an account through sudo are told apart by their word, beside what the socket proves.
async fn name_sudoer(mut request: Request) -> Request {
    let claimed = request
        .headers()
        .get(SUDO_USER_HEADER)
        .and_then(|name| name.to_str().ok())
        .map(|name| abridge(name, 32).to_string());
    if let Some((Author(author), sudoer)) = request.extensions_mut().get_mut().zip(claimed) {
        *author = format!("{sudoer} (as {author})");
    }
    request
}

pub(crate) async fn serve_public(server: Arc<Server>, listener: TcpListener) {
    serve_tcp(public::routes().merge(consul::routes()).with_state(server), listener).await;
}

pub(crate) async fn serve_consul(server: Arc<Server>, listener: TcpListener) {
    serve_tcp(consul::routes().with_state(server), listener).await;
}

async fn serve_tcp(router: Router, listener: TcpListener) {
    let shares = Shares::default();
    let accept = || async {
        loop {
            let (stream, peer) = listener.accept().await?;
            let address = peer.ip().to_canonical();
            if let Some(share) = shares.take(address) {
                return Ok((stream, Peer { address, share: Arc::new(share.into()) }));
            }
        }
    };
    serve(router, PUBLIC_CONNECTION_TIME, accept).await;
}

/// `accept` gives a connection, and what is known about its peer, which handlers get as an extension.
async fn serve<Io, Who, Accepted>(router: Router, lifetime: Duration, accept: impl Fn() -> Accepted)
where
    Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    Who: Clone + Send + Sync + 'static,
    Accepted: Future<Output = std::io::Result<(Io, Who)>>,
{
    let slots = Arc::new(Semaphore::new(limits::HTTP_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, peer)) = accept().await.inspect_err(|error| log::warn!("cannot accept a connection: {error}"))
        else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let router = TowerToHyperService::new(router.clone());
        let service = service_fn(move |mut request| {
            request.extensions_mut().insert(peer.clone());
            router.call(request)
        });
        tokio::spawn(async move {
            let mut http = hyper::server::conn::http1::Builder::new();
            let connection = http
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_TIME)
                .serve_connection(TokioIo::new(stream), service);
            let mut connection = std::pin::pin!(connection);
            // A blocking query that has begun gets its answer.
            if tokio::time::timeout(lifetime, &mut connection).await.is_err() {
                connection.as_mut().graceful_shutdown();
                let _ = tokio::time::timeout(limits::BLOCKING_TIME + HEADER_TIME, connection).await;
            }
            drop(slot);
        });
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let error = self.to_string();
        let (status, diagnostics) = match self {
            Self::Invalid(_) => (StatusCode::BAD_REQUEST, Vec::new()),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, Vec::new()),
            Self::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, Vec::new()),
            Self::Conflict(_) => (StatusCode::CONFLICT, Vec::new()),
            Self::Mistakes(mistakes) => (StatusCode::UNPROCESSABLE_ENTITY, mistakes),
            Self::Internal(_) => {
                log::error!("{error}");
                (StatusCode::INTERNAL_SERVER_ERROR, Vec::new())
            }
        };
        (status, Json(Failure { error, diagnostics })).into_response()
    }
}
