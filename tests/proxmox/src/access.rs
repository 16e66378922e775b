//! Who is calling.

use std::time::{Duration, Instant};

use hyper::header;
use hyper::http::request::Parts;
use serde_json::{Value, json};

use crate::cluster::sha1;
use crate::http::{Refusal, Request, percent_decode};
use crate::{Cluster, PASSWORD, Version};

const TICKET_LIFE: Duration = Duration::from_secs(2 * 60 * 60);

impl Cluster {
    fn accepts_ticket(&self, ticket: &str) -> bool {
        self.tickets.get(ticket).is_some_and(|issued| issued.elapsed() < TICKET_LIFE)
    }
}

fn csrf_token(ticket: &str) -> String {
    format!("00000000:{}", sha1(ticket))
}

/// A valid ticket passes for the password, which is how a client renews it.
pub(crate) fn log_in(cluster: &mut Cluster, request: &Request) -> Result<Value, Refusal> {
    let (name, password) = (request.required("username")?, request.required("password")?);
    let realm = request.get("realm").filter(|_| !name.contains('@'));
    let user = realm.map_or(name.into(), |realm| format!("{name}@{realm}"));
    if user != cluster.token.user || (password != PASSWORD && !cluster.accepts_ticket(password)) {
        return Err(Refusal::new(401, "authentication failure"));
    }
    let serial = cluster.next_serial();
    let ticket = format!("PVE:{user}:{serial:08X}::{}+/==", sha1(&format!("{serial}{PASSWORD}")));
    cluster.tickets.insert(ticket.clone(), Instant::now());
    Ok(json!({"username": user, "CSRFPreventionToken": csrf_token(&ticket), "ticket": ticket}))
}

/// Returns the caller's name, as task ids show it.
pub(crate) fn authenticate(cluster: &Cluster, head: &Parts) -> Result<String, Refusal> {
    let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
    let token = header(header::AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("PVEAPIToken="));
    let cookies = header(header::COOKIE.as_str()).unwrap_or_default();
    let ticket = cookies.split(';').find_map(|cookie| cookie.trim().strip_prefix("PVEAuthCookie="));
    let caller = match (token.map(percent_decode), ticket.map(percent_decode)) {
        (Some(token), _) => check_token(cluster, &token),
        (None, None) => return Err(Refusal::new(401, "No ticket")),
        (None, Some(ticket)) if !cluster.accepts_ticket(&ticket) => Err("invalid PVE ticket".into()),
        (None, Some(ticket)) if head.method != "GET" && header("CSRFPreventionToken") != Some(&csrf_token(&ticket)) => {
            Err("Permission denied - invalid csrf token".into())
        }
        (None, Some(_)) => Ok(cluster.token.user.clone()),
    };
    caller.map_err(|why| {
        Refusal::new(401, if cluster.version == Version::Pve8 { &why } else { "Authentication failed!" })
    })
}

fn check_token(cluster: &Cluster, value: &str) -> Result<String, String> {
    let (id, secret) = value.rsplit_once('=').unwrap_or_default();
    let (user, name) = id.split_once('!').unwrap_or_default();
    if user != cluster.token.user {
        Err(format!("no such user ('{user}')"))
    } else if name != cluster.token.name {
        Err(format!("no such token '{name}' for user '{user}'"))
    } else if secret != cluster.token.secret {
        Err("invalid token value!".into())
    } else {
        Ok(id.into())
    }
}
