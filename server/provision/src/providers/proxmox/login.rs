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

    /// The command that grants these privileges on these paths. A token needs them itself, and through its user.
    pub(super) fn grant(&self, role: &str, privileges: &str, path: &str) -> String {
        let whom = match self {
            Self::Token(ApiToken { user, name, .. }) => format!("--users '{user}' --tokens '{user}!{name}'"),
            Self::Password { user, .. } => format!("--users '{user}'"),
        };
        format!("pveum role add {role} --privs '{privileges}'; pveum acl modify {path} {whom} --roles {role}")
    }

    /// For a 403, whose reason is like `Permission check failed (/vms/100, VM.Snapshot)`.
    pub(super) fn explain_lack(&self, reason: &str) -> Problem {
        let is_plain = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
        let checked = reason.split_once('(').and_then(|(_, rest)| rest.split([')', '|']).next()?.split_once(", "));
        let next_step = match checked.filter(|(path, privilege)| is_plain(path) && is_plain(privilege)) {
            Some((path, privilege)) => format!(
                "add it to the role that the login has on {path}, as in `pveum role modify Fleetd --append 1 --privs {privilege}`"
            ),
            None => "`fleetd doctor` prints the command that grants it".into(),
        };
        Problem::new(format!("{} lacks a privilege: {reason}", self.described())).next(next_step)
    }

    /// For what an answer says, since a proxy in between may repeat the request.
    pub(super) fn hide_secret_in(&self, text: &str) -> String {
        let secret = match self {
            Self::Token(token) => token.secret.expose(),
            Self::Password { password, .. } => password.expose(),
        };
        if secret.is_empty() { text.into() } else { text.replace(secret, "***") }
    }

    /// Only this login may set some options, and no token, not even one of its own.
    pub(super) fn is_root(&self) -> bool {
        matches!(self, Self::Password { user, .. } if user == "root@pam")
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
