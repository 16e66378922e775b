//! HTTP to Proxmox: trust, errors and tasks.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fleetd_shared::limits;
use fleetd_shared::tls::{self, Pin, Verifier};
use hyper::ext::ReasonPhrase;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Certificate, Method, Url};
use serde_json::Value;

use super::ApiToken;
use crate::providers::{ProviderError, Setting};

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// Proxmox gives up on another node after 30 s, and should be the one to say so.
const REQUEST_TIME: Duration = Duration::from_secs(45);
/// Proxmox closes a connection after 5 s of rest.
const IDLE_TIME: Duration = Duration::from_secs(3);
const PASSING: &[&str] = &["got timeout", "can't lock file", "is locked", "checksum mismatch", "no quorum"];

pub enum Roots {
    Pinned(fleetd_shared::digest::Digest),
    Pem(Vec<u8>),
    System,
}

pub(super) type Parameters<'a> = &'a [(&'a str, String)];

pub(super) struct Client {
    http: reqwest::Client,
    base: Url,
    token: ApiToken,
}

/// A request that did not succeed.
#[derive(Debug)]
pub(super) struct Refusal {
    /// `None` if there was no answer.
    pub status: Option<u16>,
    error: ProviderError,
}

impl From<Refusal> for ProviderError {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

impl Client {
    pub fn new(base: Url, token: ApiToken, roots: Roots) -> Result<Self, ProviderError> {
        tls::install_provider();
        let misconfigured = |error: &dyn Error| ProviderError::Misconfigured {
            setting: Setting::Url,
            message: format!(
                "the site's certificate cannot be checked: {}; set `fingerprint` or a valid `ca_file`",
                causes(error)
            ),
        };
        let builder = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIME)
            .timeout(REQUEST_TIME)
            .pool_idle_timeout(IDLE_TIME);
        let builder = match roots {
            Roots::System => builder,
            Roots::Pem(pem) => {
                builder.tls_certs_only(Certificate::from_pem_bundle(&pem).map_err(|error| misconfigured(&error))?)
            }
            Roots::Pinned(digest) => builder.tls_backend_preconfigured(
                rustls::ClientConfig::builder_with_provider(Arc::new(tls::provider()))
                    .with_safe_default_protocol_versions()
                    .map_err(|error| misconfigured(&error))?
                    .dangerous()
                    .with_custom_certificate_verifier(Verifier::new(Pin::Certificate(digest)))
                    .with_no_client_auth(),
            ),
        };
        Ok(Self { http: builder.build().map_err(|error| misconfigured(&error))?, base, token })
    }

    pub fn host(&self) -> &str {
        self.base.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn token(&self) -> &ApiToken {
        &self.token
    }

    pub async fn get(&self, path: &str) -> Result<Value, Refusal> {
        self.request(Method::GET, path, &[]).await
    }

    /// Returns `data`. Nothing is sent twice: after a failure the caller looks again before it acts again.
    pub async fn request(&self, method: Method, path: &str, parameters: Parameters<'_>) -> Result<Value, Refusal> {
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        let request = match method {
            Method::GET | Method::DELETE if form.is_empty() => {
                self.http.request(method.clone(), format!("{}{path}", self.base))
            }
            Method::GET | Method::DELETE => self.http.request(method.clone(), format!("{}{path}?{form}", self.base)),
            _ => (self.http.request(method.clone(), format!("{}{path}", self.base)))
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .header(reqwest::header::CONTENT_LENGTH, form.len())
                .body(form),
        };
        let mut authorization = HeaderValue::try_from(self.token.header()).expect("a parsed token is visible ASCII");
        authorization.set_sensitive(true);
        let mut response =
            request.header(AUTHORIZATION, authorization).send().await.map_err(|error| self.unanswered(&error))?;

        let status = response.status();
        let phrase = response
            .extensions()
            .get::<ReasonPhrase>()
            .map(|phrase| String::from_utf8_lossy(phrase.as_bytes()).into_owned());
        let mut bytes = Vec::new();
        while let Some(piece) = response
            .chunk()
            .await
            .map_err(|error| self.unanswered(&error))?
            .filter(|_| bytes.len() < limits::API_REQUEST)
        {
            bytes.extend_from_slice(&piece);
        }
        let mut body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if let Some(data) = body.get_mut("data").filter(|_| status.is_success()) {
            return Ok(data.take());
        }
        let fields = body["errors"].as_object().into_iter().flatten();
        let fields: Vec<String> =
            fields.map(|(field, why)| format!("{field}: {}", why.as_str().unwrap_or_default().trim())).collect();
        let reason = Some(fields.join(", "))
            .filter(|fields| !fields.is_empty())
            .or_else(|| body["message"].as_str().map(|message| message.trim().into()))
            .or(phrase)
            .unwrap_or_else(|| status.to_string());
        let error = match status.as_u16() {
            401 => {
                ProviderError::Misconfigured { setting: Setting::Token, message: self.token.explain_refusal(&reason) }
            }
            403 => ProviderError::Misconfigured {
                setting: Setting::Token,
                message: format!(
                    "the Proxmox token lacks a privilege: {reason}; grant it to the token and its user, as in docs/proxmox.md"
                ),
            },
            200..=399 | 404 => ProviderError::Misconfigured {
                setting: Setting::Url,
                message: format!(
                    "{} answered {status}, which is not the Proxmox API; check the host and the port, usually 8006",
                    self.base
                ),
            },
            502..=504 | 595 | 596 => {
                ProviderError::Transient(format!("Proxmox could not reach the node for /{path}: {reason}"))
            }
            _ => failure(format!("Proxmox refused {method} /{path}: {reason}")),
        };
        Err(Refusal { status: Some(status.as_u16()), error })
    }

    /// Makes a request and waits for the task that it starts, if it starts one.
    pub async fn run(&self, method: Method, path: &str, parameters: Parameters<'_>) -> Result<(), ProviderError> {
        let started = self.request(method, path, parameters).await?;
        let Some(upid) = started.as_str() else { return Ok(()) };
        let parts: Vec<&str> = upid.split(':').collect();
        let (node, kind) = (parts.get(1).unwrap_or(&""), parts.get(5).unwrap_or(&""));
        let status_path = format!(
            "nodes/{node}/tasks/{}/status",
            form_urlencoded::byte_serialize(upid.as_bytes()).collect::<String>()
        );
        let mut poll = Poll::new(format!("the task {upid}"));
        loop {
            let status = self.get(&status_path).await?;
            match status["exitstatus"].as_str().filter(|_| status["status"] == "stopped") {
                None => poll.pause().await?,
                Some("OK") => return Ok(()),
                Some(warnings) if warnings.starts_with("WARNINGS") => {
                    log::warn!("the Proxmox task {upid} ended with {warnings}; see its log in Proxmox");
                    return Ok(());
                }
                Some(error) => return Err(failure(format!("the Proxmox task {kind} on {node} failed: {error}"))),
            }
        }
    }

    fn unanswered(&self, error: &reqwest::Error) -> Refusal {
        let (address, causes) = (self.base.origin().ascii_serialization(), causes(error));
        let error = if causes.contains("certificate") {
            let next_step = "compare it with `pvenode cert info` on the node, and set `fingerprint` to what that shows";
            ProviderError::Misconfigured {
                setting: Setting::Url,
                message: format!("{address} is not trusted: {causes}; {next_step}"),
            }
        } else {
            ProviderError::Transient(format!("cannot reach {address}: {causes}"))
        };
        Refusal { status: None, error }
    }
}

fn failure(message: String) -> ProviderError {
    if PASSING.iter().any(|sign| message.contains(sign)) {
        ProviderError::Transient(message)
    } else {
        ProviderError::Failed(message)
    }
}

/// The innermost cause, which is the one that says something.
fn causes(error: &dyn Error) -> String {
    let innermost = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
    innermost.to_string().trim_start_matches("unexpected error: ").into()
}

/// Waits for something in Proxmox: briskly at first, and not for ever.
pub(super) struct Poll {
    what: String,
    pause: Duration,
    deadline: Instant,
}

impl Poll {
    pub fn new(what: String) -> Self {
        Self { what, pause: Duration::from_millis(20), deadline: Instant::now() + limits::PROVIDER_TASK_TIME }
    }

    pub async fn pause(&mut self) -> Result<(), ProviderError> {
        if Instant::now() >= self.deadline {
            let time = fleetd_shared::units::show_duration(limits::PROVIDER_TASK_TIME);
            return Err(ProviderError::Failed(format!(
                "{} did not end within {time}; look at it in Proxmox",
                self.what
            )));
        }
        tokio::time::sleep(self.pause).await;
        self.pause = self.pause.mul_f32(1.5).min(Duration::from_secs(2));
        Ok(())
    }
}
