//! The server's API, over its Unix socket or over HTTPS.

mod request;

use std::collections::HashMap;
use std::io::{ErrorKind, Write};
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use fleetd_daemon::api::endpoint::{Download, Endpoint, Json, Lines};
use fleetd_daemon::api::{Failure, SUDO_USER_HEADER, Stored, routes};
use fleetd_daemon::config::{SYSTEM_SOCKET, user_socket};
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use futures_util::{StreamExt, TryStreamExt, stream};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::CONTENT_TYPE;
use reqwest::redirect::Policy;
use reqwest::{ClientBuilder, Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;

use self::request::{Input, Parts};
use crate::directory::FleetDirectory;
use crate::exit::{bad_input, mistakes};
use crate::login::{self, Login, Logins};

const UPLOADS_AT_ONCE: usize = 8;
const READ_TIME: Duration = Duration::from_secs(60);
const CONNECT_TIME: Duration = Duration::from_secs(10);

pub struct Client {
    http: reqwest::Client,
    place: Place,
}

enum Place {
    Socket(PathBuf),
    Https { origin: String, token: Secret },
}

impl Client {
    /// `given` is a socket or a URL.
    pub fn connect(given: Option<&Path>) -> Result<Self> {
        let origin = match given {
            Some(url) if is_remote(url) => login::origin(&url.to_string_lossy())?,
            Some(socket) => return Self::on_socket(socket.into()),
            None => match find_socket() {
                Some(socket) => return Self::on_socket(socket),
                None => match Logins::load()?.last {
                    Some(origin) => origin,
                    // A system server that this user may not use is named only if there is no other.
                    None if is_forbidden(SYSTEM_SOCKET) => return Self::on_socket(SYSTEM_SOCKET.into()),
                    None => bail!(
                        "no server is running here; start `fleetd server` or `fleetd dev`, or run `fleetd login URL`"
                    ),
                },
            },
        };
        let known = Logins::load()?.servers.remove(&origin);
        let login = known
            .ok_or_else(|| bad_input(format!("you are not logged in to {origin}; run `fleetd login {origin}`")))?;
        Self::over_https(origin, login)
    }

    /// It uses no proxy, follows no redirect, and so sends a token only where it was meant to go.
    pub fn builder() -> ClientBuilder {
        fleetd_shared::tls::install_provider();
        let http = reqwest::Client::builder().no_proxy().redirect(Policy::none());
        http.connect_timeout(CONNECT_TIME).pool_idle_timeout(Duration::from_secs(5))
    }

    fn on_socket(socket: PathBuf) -> Result<Self> {
        Ok(Self {
            http: Self::builder().unix_socket(socket.clone()).tls_certs_only([]).build()?,
            place: Place::Socket(socket),
        })
    }

    pub fn over_https(origin: String, Login { token, trust }: Login) -> Result<Self> {
        Ok(Self { http: trust.configure(Self::builder())?.build()?, place: Place::Https { origin, token } })
    }

    pub async fn call<I: Input, T: DeserializeOwned>(
        &self,
        route: Endpoint<I, Json<T>>,
        input: I::Value<'_>,
    ) -> Result<T> {
        let response = self.send(self.request(&route, input)?).await?;
        let body = response.bytes().await.map_err(|error| self.unreachable(&error))?;
        serde_json::from_slice(&body).context("the server's answer is not understood; is it another version of fleetd?")
    }

    /// Into a file that is already open.
    pub async fn download(&self, route: Endpoint<(), Download>, file: &mut impl Write) -> Result<()> {
        let mut response = self.send(self.request(&route, ())?).await?;
        while let Some(piece) = response.chunk().await.map_err(|error| self.unreachable(&error))? {
            file.write_all(&piece)?;
        }
        Ok(())
    }

    /// Hands each line of the answer to `each`, as it arrives.
    pub async fn follow<I: Input, T: DeserializeOwned>(
        &self,
        route: Endpoint<I, Lines<T>>,
        input: I::Value<'_>,
        mut each: impl FnMut(T) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut response = self.send(self.request(&route, input)?).await?;
        let mut unfinished = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(|error| self.unreachable(&error))? {
            for part in piece.split_inclusive(|byte| *byte == b'\n') {
                unfinished.extend_from_slice(part);
                if part.ends_with(b"\n") && each(serde_json::from_slice(&std::mem::take(&mut unfinished))?).is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Sends the files that the server lacks, and returns the directory's digest.
    pub async fn upload(&self, directory: &FleetDirectory) -> Result<Digest> {
        let manifest = directory.manifest()?;
        let Stored { snapshot: None, missing } = self.call(routes::STORE_SNAPSHOT, &manifest).await? else {
            return Ok(Digest::of(serde_json::to_vec(&manifest)?));
        };
        let paths: HashMap<Digest, &str> =
            manifest.files.iter().map(|(path, entry)| (entry.content.digest, path.as_str())).collect();
        let send = async |digest: Digest| {
            let file = directory.file(paths.get(&digest).unwrap_or(&""))?;
            self.call(routes::STORE_FILE, (&digest, file)).await
        };
        stream::iter(missing).map(send).buffer_unordered(UPLOADS_AT_ONCE).try_collect::<()>().await?;
        self.call(routes::STORE_SNAPSHOT, &manifest).await?.snapshot.context("the server did not keep the files")
    }

    fn request<I: Input, A>(&self, route: &Endpoint<I, A>, input: I::Value<'_>) -> Result<RequestBuilder> {
        let mut parts = Parts { address: route.path.into(), body: None };
        I::put(input, &mut parts)?;
        let origin = match &self.place {
            Place::Https { origin, .. } => origin,
            Place::Socket(_) => "http://fleetd",
        };
        // A plan or a call lasts as long as the machines take, which the server bounds.
        let time = if route.method == Method::GET { READ_TIME } else { limits::RUN_TIME * 6 };
        let mut request = self.http.request(route.method.clone(), format!("{origin}{}", parts.address)).timeout(time);
        if let Some((media_type, body)) = parts.body {
            request = request.header(CONTENT_TYPE, media_type).body(body);
        }
        Ok(match (&self.place, std::env::var("SUDO_USER")) {
            (Place::Https { token, .. }, _) => request.bearer_auth(token.expose().trim()),
            (Place::Socket(_), Ok(name)) => {
                request.header(SUDO_USER_HEADER, utf8_percent_encode(&name, NON_ALPHANUMERIC).to_string())
            }
            (Place::Socket(_), Err(_)) => request,
        })
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.unreachable(&error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.text().await.unwrap_or_default();
        let failure = serde_json::from_str(&body).unwrap_or_else(|_| Failure {
            error: format!("the server answered {status} {body}"),
            diagnostics: Vec::new(),
        });
        Err(match failure {
            Failure { diagnostics, .. } if !diagnostics.is_empty() => mistakes(diagnostics),
            Failure { error, .. } if status.is_client_error() => bad_input(error),
            Failure { error, .. } => anyhow!(error),
        })
    }

    fn unreachable(&self, error: &dyn std::error::Error) -> anyhow::Error {
        let cause = root_cause(error);
        let (place, next_step) = match &self.place {
            Place::Socket(socket) if cause.contains("Permission denied") => {
                (socket.to_string_lossy(), "run this with sudo, or join the group that owns that socket")
            }
            Place::Socket(socket) => (socket.to_string_lossy(), "is `fleetd server` running?"),
            Place::Https { origin, .. } if cause.contains("pinned") || cause.contains("certificate") => (
                origin.into(),
                "compare that with `fleetd info` on the server, and if it is right, run `fleetd login` again",
            ),
            Place::Https { origin, .. } => (origin.into(), "is the server running, and its port open?"),
        };
        anyhow!("cannot reach the server at {place}: {cause}; {next_step}")
    }
}

/// A URL, or `HOST:PORT` as `fleetd login` takes it.
fn is_remote(given: &Path) -> bool {
    let text = given.to_string_lossy();
    text.contains("://") || (text.contains(':') && !text.contains('/') && !given.exists())
}

pub fn root_cause(error: &dyn std::error::Error) -> String {
    let root = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
    root.to_string().trim_start_matches("unexpected error: ").into()
}

pub fn find_socket() -> Option<PathBuf> {
    let own = ["server", "dev"].into_iter().filter_map(|name| user_socket(name).ok());
    std::iter::once(PathBuf::from(SYSTEM_SOCKET)).chain(own).find(|socket| UnixStream::connect(socket).is_ok())
}

fn is_forbidden(socket: &str) -> bool {
    UnixStream::connect(socket).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}
