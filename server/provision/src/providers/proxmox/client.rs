//! HTTP to Proxmox: trust, logins and errors.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::digest::random;
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use fleetd_shared::tls::{self, Pin, Verifier};
use hyper::ext::ReasonPhrase;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{
    CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use reqwest::{Body, Certificate, Method, RequestBuilder, Response, StatusCode, Upgraded, Url};
use serde_json::Value;

use super::login::{Login, Ticket};
use crate::providers::{ProviderError, Setting, causes, transcript};

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// Proxmox gives up on another node after 30 s, and should be the one to say so.
const REQUEST_TIME: Duration = Duration::from_secs(45);
/// Proxmox closes a connection after 5 s of rest.
const IDLE_TIME: Duration = Duration::from_secs(3);
/// Proxmox gives up on work that has held a shared storage's lock for a minute.
pub(super) const LOCKED_WORK_TIMED_OUT: &str = "locked command timed out";
const PASSING: &[&str] = &[
    "got timeout",
    "can't lock file",
    "is locked",
    "by other user",
    "no quorum",
    "got lock request timeout",
    LOCKED_WORK_TIMED_OUT,
];

pub enum Roots {
    Pinned(fleetd_shared::digest::Digest),
    Pem(Vec<u8>),
    System,
}

pub(super) type Parameters<'a> = &'a [(&'a str, String)];

pub(super) struct Client {
    http: reqwest::Client,
    base: Url,
    pub login: Login,
}

/// A request that did not succeed.
#[derive(Debug)]
pub(super) struct Refusal {
    /// `None` if there was no answer.
    pub status: Option<u16>,
    pub error: ProviderError,
}

impl From<Refusal> for ProviderError {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

impl Client {
    pub fn new(base: Url, login: Login, roots: Roots) -> Result<Self, Problem> {
        tls::install_provider();
        let misconfigured = |error: &dyn Error| {
            Problem::new(format!("the site's certificate cannot be checked: {}", causes(error)))
                .next("set `fingerprint` or a valid `ca_file`")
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
        Ok(Self { http: builder.build().map_err(|error| misconfigured(&error))?, base, login })
    }

    pub fn host(&self) -> &str {
        self.base.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub async fn get(&self, path: &str) -> Result<Value, Refusal> {
        self.request(Method::GET, path, &[]).await
    }

    pub async fn get_list(&self, path: String) -> Result<Vec<Value>, ProviderError> {
        Ok(self.get(&path).await?.as_array_mut().map(std::mem::take).unwrap_or_default())
    }

    /// One field of the answer that stands beside `data`, or null.
    pub async fn get_beside_data(&self, path: &str, field: &str) -> Result<Value, Refusal> {
        let request = self.authorised(self.form(Method::GET, path, &[])).await?;
        Ok(self.whole_answer(request, &Method::GET, path).await?[field].take())
    }

    /// Returns `data`. Nothing is sent twice: after a failure the caller looks again before it acts again.
    pub async fn request(&self, method: Method, path: &str, parameters: Parameters<'_>) -> Result<Value, Refusal> {
        self.send(self.authorised(self.form(method.clone(), path, parameters)).await?, &method, path).await
    }

    /// Posts a body of its own type, which may take as long as a task.
    pub async fn upload(&self, path: &str, content_type: &str, size: u64, body: Body) -> Result<Value, Refusal> {
        let request = self
            .http
            .post(format!("{}{path}", self.base))
            .header(CONTENT_TYPE, content_type)
            .header(CONTENT_LENGTH, size);
        self.send(self.authorised(request.timeout(limits::PROVIDER_TASK_TIME).body(body)).await?, &Method::POST, path)
            .await
    }

    /// Gives the connection, once it has become a WebSocket.
    pub async fn upgrade(&self, path: &str, parameters: Parameters<'_>) -> Result<Upgraded, Refusal> {
        let request = (self.form(Method::GET, path, parameters))
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_VERSION, "13")
            .header(SEC_WEBSOCKET_KEY, BASE64_STANDARD.encode(random::<16>()));
        let response = self.authorised(request).await?.send().await.map_err(|error| self.unanswered(&error))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return response.upgrade().await.map_err(|error| self.unanswered(&error));
        }
        self.read_answer(response, &Method::GET, path).await?;
        let (cause, next_step) =
            ("the site's address does not pass on WebSockets", "allow them in the proxy that is in front");
        Err(Refusal { status: None, error: ProviderError::misconfigured(Setting::Address, cause, next_step) })
    }

    fn form(&self, method: Method, path: &str, parameters: Parameters<'_>) -> RequestBuilder {
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        match method {
            Method::GET | Method::DELETE if form.is_empty() => {
                self.http.request(method, format!("{}{path}", self.base))
            }
            Method::GET | Method::DELETE => self.http.request(method, format!("{}{path}?{form}", self.base)),
            _ => (self.http.request(method, format!("{}{path}", self.base)))
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .header(CONTENT_LENGTH, form.len())
                .body(form),
        }
    }

    async fn authorised(&self, request: RequestBuilder) -> Result<RequestBuilder, Refusal> {
        let hidden = |text: &str| {
            let mut value = HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static(""));
            value.set_sensitive(true);
            value
        };
        let ticket = match (&self.login, self.login.ticket(&self.base)) {
            (Login::Token(token), _) => return Ok(request.header("Authorization", hidden(&token.header()))),
            (_, Some(ticket)) => ticket,
            (Login::Password { user, password }, None) => {
                let (path, fields) =
                    ("access/ticket", [("username", user.clone()), ("password", password.expose().into())]);
                let granted = self.send(self.form(Method::POST, path, &fields), &Method::POST, path).await?;
                let part = |name: &str| Secret::new(granted[name].as_str().unwrap_or_default());
                let ticket = Ticket { cookie: part("ticket"), csrf: part("CSRFPreventionToken") };
                self.login.set_ticket(&self.base, Some(ticket.clone()));
                ticket
            }
        };
        let cookie = format!("PVEAuthCookie={}", escape(ticket.cookie.expose()));
        Ok(request.header("Cookie", hidden(&cookie)).header("CSRFPreventionToken", hidden(ticket.csrf.expose())))
    }

    async fn send(&self, request: RequestBuilder, method: &Method, path: &str) -> Result<Value, Refusal> {
        Ok(self.whole_answer(request, method, path).await?["data"].take())
    }

    async fn whole_answer(&self, request: RequestBuilder, method: &Method, path: &str) -> Result<Value, Refusal> {
        let response = request.send().await.map_err(|error| self.unanswered(&error))?;
        self.read_answer(response, method, path).await
    }

    async fn read_answer(&self, mut response: Response, method: &Method, path: &str) -> Result<Value, Refusal> {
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
        let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if status.is_success() && body.get("data").is_some() {
            if *method != Method::GET {
                transcript::note(|| format!("{method} /{path}: {}", status.as_u16()));
            }
            return Ok(body);
        }
        let fields = body["errors"].as_object().into_iter().flatten();
        let fields: Vec<String> =
            fields.map(|(field, why)| format!("{field}: {}", why.as_str().unwrap_or_default().trim())).collect();
        let reason = Some(fields.join(", "))
            .filter(|fields| !fields.is_empty())
            .or_else(|| body["message"].as_str().map(|message| message.trim().into()))
            .or(phrase)
            .unwrap_or_else(|| status.to_string());
        let reason = self.login.hide_secret_in(&reason);
        // The answer to a question such as whether an id is free says nothing about the site.
        if *method != Method::GET || ![400, 500].contains(&status.as_u16()) {
            transcript::note(|| format!("{method} /{path}: {} {reason}", status.as_u16()));
        }
        let error = match status.as_u16() {
            401 => {
                self.login.set_ticket(&self.base, None);
                ProviderError::Misconfigured {
                    setting: Setting::Credential,
                    problem: self.login.explain_refusal(&reason),
                }
            }
            403 if reason.contains("does not exist") => failure(format!("Proxmox refused {method} /{path}: {reason}")),
            403 => {
                ProviderError::Misconfigured { setting: Setting::Credential, problem: self.login.explain_lack(&reason) }
            }
            200..=399 | 404 => ProviderError::misconfigured(
                Setting::Address,
                format!("{} answered {status}, which is not the Proxmox API", self.base),
                "check the host and the port, usually 8006",
            ),
            502..=504 | 595 | 596 => {
                ProviderError::Transient(format!("Proxmox could not reach the node for /{path}: {reason}"))
            }
            _ => failure(format!("Proxmox refused {method} /{path}: {reason}")),
        };
        Err(Refusal { status: Some(status.as_u16()), error })
    }

    fn unanswered(&self, error: &reqwest::Error) -> Refusal {
        let (address, causes) = (self.base.origin().ascii_serialization(), causes(error));
        let error = if causes.contains("certificate") {
            let next_step =
                "compare it with `pvenode cert info` on the node, and set `fingerprint`, which `fleetd doctor` offers";
            ProviderError::misconfigured(Setting::Address, format!("{address} is not trusted: {causes}"), next_step)
        } else {
            ProviderError::Transient(format!("cannot reach {address}: {causes}"))
        };
        Refusal { status: None, error }
    }
}

/// Text as one part of a path.
pub(super) fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(text, RESERVED).to_string()
}

pub(super) fn failure(message: String) -> ProviderError {
    // Another node may not see a new disk on shared storage for some seconds.
    let is_disk_missing = message.contains("-disk-")
        && ["does not exist", "Could not determine current size", "No such file"]
            .iter()
            .any(|sign| message.contains(sign));
    if is_disk_missing || PASSING.iter().any(|sign| message.contains(sign)) {
        ProviderError::Transient(message)
    } else {
        ProviderError::Failed(message)
    }
}
