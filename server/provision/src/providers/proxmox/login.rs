//! Who fleetd is to Proxmox: an API token, or a user whose password buys a ticket.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::digest::Digest;
use fleetd_shared::secret::Secret;
use fleetd_shared::sync::lock;
use reqwest::Url;

use super::ApiToken;

/// Half of a ticket's life.
const TICKET_TIME: Duration = Duration::from_secs(3600);

/// A client lives for one step, and a login for each would fill Proxmox's log.
static TICKETS: Mutex<BTreeMap<Digest, (Instant, Ticket)>> = Mutex::new(BTreeMap::new());

pub enum Login {
    Token(ApiToken),
    Password { user: String, password: Secret },
}

#[derive(Clone)]
pub(super) struct Ticket {
    pub cookie: Secret,
    pub csrf: Secret,
}

impl Login {
    /// Like `the Proxmox token a@pve!b`.
    pub(super) fn described(&self) -> String {
        match self {
            Self::Token(ApiToken { user, name, .. }) => format!("the Proxmox token {user}!{name}"),
            Self::Password { user, .. } => format!("the Proxmox user {user}"),
        }
    }

    /// The command that grants these privileges everywhere. A token needs them itself, and through its user.
    pub(super) fn grant(&self, role: &str, privileges: &str) -> String {
        let whom = match self {
            Self::Token(ApiToken { user, name, .. }) => format!("--users '{user}' --tokens '{user}!{name}'"),
            Self::Password { user, .. } => format!("--users '{user}'"),
        };
        format!("pveum role add {role} --privs '{privileges}'; pveum acl modify / {whom} --roles {role}")
    }

    pub(super) fn explain_refusal(&self, reason: &str) -> Problem {
        match self {
            Self::Token(token) => token.explain_refusal(reason),
            Self::Password { user, .. } => Problem::new(format!("Proxmox refused the login of {user}"))
                .next("check the realm and the password, and that the user needs no second factor"),
        }
    }

    fn key(&self, base: &Url) -> Digest {
        let Self::Password { user, password } = self else { return Digest::of("") };
        Digest::of(format!("{base} {user} {}", password.expose()))
    }

    pub(super) fn ticket(&self, base: &Url) -> Option<Ticket> {
        let mut tickets = lock(&TICKETS);
        tickets.retain(|_, (issued, _)| issued.elapsed() < TICKET_TIME);
        Some(tickets.get(&self.key(base))?.1.clone())
    }

    pub(super) fn set_ticket(&self, base: &Url, ticket: Option<Ticket>) {
        match ticket {
            Some(ticket) => lock(&TICKETS).insert(self.key(base), (Instant::now(), ticket)),
            None => lock(&TICKETS).remove(&self.key(base)),
        };
    }
}
