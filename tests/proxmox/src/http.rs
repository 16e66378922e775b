//! The HTTPS layer: limits, parameters, injected faults, and errors in the status line.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use hyper::ext::ReasonPhrase;
use hyper::http::request::Parts;
use hyper::service::service_fn;
use hyper::{Response, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::{Effect, Shared, Version, access, bridges, containers, faults, multipart, routes};

const BODY_LIMIT: usize = 512 << 10;
const UPLOAD_LIMIT: usize = 1 << 30;
const IDLE_TIME: Duration = Duration::from_secs(5);
const UNAUTHORIZED_DELAY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Request {
    pub method: String,
    /// Below `/api2/json`, decoded.
    pub path: String,
    pub parameters: BTreeMap<String, String>,
    /// The parameters as they were sent, where an array is a repeated key.
    pub pairs: Vec<(String, String)>,
    pub file: Option<Arc<Vec<u8>>>,
    /// The user or the token. Empty for a login.
    pub caller: String,
    /// A fault that the route or its task acts out.
    pub effect: Option<Effect>,
}

impl Request {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub fn is(&self, flag: &str) -> bool {
        self.get(flag) == Some("1")
    }

    pub fn all(&self, name: &str) -> Vec<String> {
        self.pairs.iter().filter(|(key, _)| key == name).map(|(_, value)| value.clone()).collect()
    }

    pub fn required(&self, name: &str) -> Result<&str, Refusal> {
        self.get(name).ok_or_else(|| Refusal::parameter(name, "property is missing and it is not optional"))
    }

    pub fn number(&self, name: &str) -> Result<u32, Refusal> {
        self.required(name)?.parse().map_err(|_| Refusal::parameter(name, "type check ('integer') failed"))
    }

    pub fn not_implemented(&self) -> Refusal {
        Refusal::new(501, format!("Method '{} {}' not implemented", self.method, self.path))
    }
}

#[derive(Debug)]
pub(crate) struct Refusal {
    status: u16,
    reason: String,
    errors: BTreeMap<String, String>,
}

impl Refusal {
    pub fn new(status: u16, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), errors: BTreeMap::new() }
    }

    pub fn parameter(name: &str, why: impl Into<String>) -> Self {
        Self::parameters([(name.into(), why.into())].into())
    }

    pub fn parameters(errors: BTreeMap<String, String>) -> Self {
        Self { errors, ..Self::new(400, "Parameter verification failed.") }
    }

    pub fn forbidden(why: String) -> Self {
        Self::new(403, format!("Permission check failed ({why})"))
    }

    pub fn saying(self, reason: String) -> Self {
        Self { reason, ..self }
    }

    /// As a task's exit status shows it.
    pub fn into_text(self) -> String {
        self.errors.iter().fold(self.reason, |text, (name, why)| format!("{text} {name}: {why}"))
    }
}

/// Nearly every error is a 500.
impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self::new(500, reason)
    }
}

pub(crate) struct Tls {
    pub acceptor: TlsAcceptor,
    pub fingerprint: String,
    pub pem: String,
}

impl Tls {
    #[allow(deprecated)] // ring, as in fleetd itself
    pub fn generate() -> anyhow::Result<Self> {
        let made = rcgen::generate_simple_self_signed(["localhost".into(), "127.0.0.1".into()])?;
        let digest = ring::digest::digest(&ring::digest::SHA256, made.cert.der());
        let config = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![made.cert.der().clone()],
                PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()).into(),
            )?;
        let fingerprint = digest.as_ref().iter().map(|byte| format!("{byte:02X}")).collect::<Vec<_>>().join(":");
        Ok(Self { acceptor: Arc::new(config).into(), fingerprint, pem: made.cert.pem() })
    }
}

pub(crate) async fn serve(shared: Arc<Shared>, listener: TcpListener, acceptor: TlsAcceptor) {
    while let Ok((stream, _)) = listener.accept().await {
        let (shared, acceptor) = (shared.clone(), acceptor.clone());
        tokio::spawn(async move {
            let _ = stream.set_nodelay(true);
            let Ok(stream) = acceptor.accept(stream).await else { return };
            let service = service_fn(|request| answer(shared.clone(), request));
            let mut http = hyper::server::conn::http1::Builder::new();
            let _ = http
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIME)
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades()
                .await;
        });
    }
}

async fn answer(
    shared: Arc<Shared>,
    mut request: hyper::Request<hyper::body::Incoming>,
) -> Result<Response<Body>, Infallible> {
    let upgrade = containers::Upgrade::asked_by(&mut request);
    let (head, body) = request.into_parts();
    let is_upload = upload_type(&head).is_some();
    let body = to_bytes(Body::new(body), if is_upload { UPLOAD_LIMIT } else { BODY_LIMIT }).await.ok();
    let (version, latency, changes) = {
        let cluster = shared.cluster();
        (cluster.version, cluster.latency, bridges::staged_changes(&cluster, head.uri.path()))
    };
    if !latency.is_zero() {
        tokio::time::sleep(latency).await;
    }
    let handler = shared.clone();
    let handled = tokio::task::spawn_blocking(move || handle(&handler, &head, body)).await;
    let mut handled = handled.unwrap_or_else(|panic| Err(panic.to_string().into()));
    if let (Some(upgrade), Ok(data)) = (upgrade, &handled) {
        match upgrade.accept(shared, data) {
            Ok(response) => return Ok(response),
            Err(why) => handled = Err(why.into()),
        }
    }
    let response = Response::builder().header(header::CONTENT_TYPE, "application/json;charset=UTF-8");
    let response = match handled {
        Ok(data) if is_upload => {
            response.header(header::CONNECTION, "close").body(json!({"data": data}).to_string().into())
        }
        Ok(data) if changes.is_some() => response.body(json!({"data": data, "changes": changes}).to_string().into()),
        Ok(data) => response.body(json!({"data": data}).to_string().into()),
        Err(Refusal { status, reason, errors }) => {
            let mut body = json!({"data": null});
            if !errors.is_empty() {
                body["errors"] = json!(errors);
            }
            if version == Version::Pve9 {
                body["message"] = format!("{reason}\n").into();
            }
            if status == 401 {
                tokio::time::sleep(UNAUTHORIZED_DELAY).await;
            }
            let phrase = ReasonPhrase::try_from(reason.lines().next().unwrap_or_default().as_bytes())
                .unwrap_or(ReasonPhrase::from_static(b"Error"));
            let body = if [401, 595, 596].contains(&status) { Body::empty() } else { body.to_string().into() };
            response.status(status).extension(phrase).header(header::CONNECTION, "close").body(body)
        }
    };
    Ok(response.unwrap_or_default())
}

pub(crate) fn handle(shared: &Arc<Shared>, head: &Parts, body: Option<Bytes>) -> Result<Value, Refusal> {
    let method = head.method.as_str();
    let path = head.uri.path().strip_prefix("/api2/json").ok_or_else(|| Refusal::new(501, "no such file"))?;
    let path = percent_decode(path);
    let mut cluster = shared.cluster();
    cluster.requests.push(format!("{method} {path}"));
    let body = body.ok_or_else(|| Refusal::new(501, "for data too large"))?;
    if head.headers.contains_key(header::TRANSFER_ENCODING) {
        return Err(Refusal::new(501, "chunked transfer encoding not supported"));
    }
    if !body.is_empty() && (method == "GET" || method == "DELETE") {
        return Err(Refusal::new(501, format!("Unexpected content for method '{method}'")));
    }
    let is_login = method == "POST" && path == "/access/ticket";
    let caller = if is_login { String::new() } else { access::authenticate(&cluster, head)? };
    let tripped = if is_login { None } else { faults::trip(&mut cluster.tripwire) };
    let effect = tripped.or_else(|| faults::take(&mut cluster.faults, method, &path));
    cluster.sync_config_files();
    drop(cluster);

    let mut request = Request { method: method.into(), path, caller, effect, ..Request::default() };
    read_parameters(&mut request, head, &body)?;
    shared.check_schema(&request)?;
    match &request.effect {
        Some(Effect::Refuse(status, reason)) => Err(Refusal::new(*status, reason)),
        Some(Effect::LoseAnswer) => {
            routes::dispatch(shared, &request).and(Err(Refusal::new(596, "Connection timed out")))
        }
        Some(Effect::Hang) => {
            let outcome = routes::dispatch(shared, &request);
            let mut cluster = shared.cluster();
            cluster.hanging = true;
            drop(shared.released.wait_while(cluster, |cluster| cluster.hanging));
            outcome
        }
        _ => routes::dispatch(shared, &request),
    }
}

impl Shared {
    pub(crate) fn check_schema(&self, request: &Request) -> Result<(), Refusal> {
        let Some(schema) = &self.schema else { return Ok(()) };
        let version = self.cluster().version;
        schema.check(request, version).inspect_err(|refusal| {
            self.cluster().violations.push(format!("{} {}: {refusal:?}", request.method, request.path));
        })
    }
}

pub(crate) fn percent_decode(text: &str) -> String {
    let protected = text.replace('+', "%2B").replace('=', "%3D").replace('&', "%26");
    form_urlencoded::parse(protected.as_bytes()).map(|(decoded, _)| decoded).collect()
}

fn content_type(head: &Parts) -> &str {
    head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default()
}

fn upload_type(head: &Parts) -> Option<&str> {
    Some(content_type(head))
        .filter(|kind| kind.starts_with("multipart/form-data") && head.uri.path().ends_with("/upload"))
}

fn read_parameters(request: &mut Request, head: &Parts, body: &[u8]) -> Result<(), Refusal> {
    // A raw `;` separates fields, as `&` does.
    let form = |text: &str| form_urlencoded::parse(text.replace(';', "&").as_bytes()).into_owned().collect::<Vec<_>>();
    request.pairs = form(head.uri.query().unwrap_or_default());
    if let Some(kind) = upload_type(head) {
        let upload = multipart::parse(kind, body).map_err(|why| Refusal::new(501, why))?;
        request.pairs.extend(upload.fields);
        request.file = Some(upload.file.into());
    } else if content_type(head).starts_with("application/json") {
        let fields: BTreeMap<String, Value> = serde_json::from_slice(body).map_err(|error| error.to_string())?;
        for (name, value) in fields {
            request.pairs.extend(json_texts(value).into_iter().map(|text| (name.clone(), text)));
        }
    } else {
        request.pairs.extend(form(&String::from_utf8_lossy(body)));
    }
    request.parameters = request.pairs.iter().cloned().collect();
    Ok(())
}

fn json_texts(value: Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.into_iter().flat_map(json_texts).collect(),
        Value::String(text) => vec![text],
        Value::Bool(flag) => vec![u8::from(flag).to_string()],
        other => vec![other.to_string()],
    }
}
