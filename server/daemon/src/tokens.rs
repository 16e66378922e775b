//! Tokens for the API, and the console's sessions, which last no longer than their token. Only digests are kept.

use std::time::Duration;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::{NAME_RULE, is_name};
use fleetd_shared::secret::Secret;
use fleetd_shared::text::{did_you_mean, json_name};
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::{Action, Caller, Role, TokenInfo, TokenRequest};
use crate::error::{Error, Result};
use crate::server::Server;

pub(crate) const UNKNOWN: &str =
    "that token is unknown, revoked or expired; an admin makes one with `fleetd token create`";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ApiToken {
    digest: Digest,
    role: Role,
    created: Timestamp,
    expires: Option<Timestamp>,
}

impl ApiToken {
    fn works_at(&self, time: Timestamp) -> bool {
        self.expires.is_none_or(|expires| time < expires)
    }
}

impl Record for ApiToken {
    type Key = String;
    const TABLE: &'static str = "tokens";
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Session {
    token: Digest,
    expires: Timestamp,
}

impl Record for Session {
    /// The digest of its cookie.
    type Key = Digest;
    const TABLE: &'static str = "sessions";
}

pub(crate) async fn create(server: &Server, request: TokenRequest, caller: &Caller) -> Result<TokenInfo> {
    let TokenRequest { name, role, life_ms } = request;
    if !is_name(&name) {
        return Err(Error::Invalid(format!("`{name}` is not a valid token name; {NAME_RULE}")));
    }
    if server.tokens.all().len() >= limits::TOKENS {
        return Err(Error::Conflict(format!("there are already {} tokens; revoke some", limits::TOKENS)));
    }
    let (token, created) = (Secret::generate(), Timestamp::now());
    let expires = life_ms.and_then(|ms| created.checked_add(Duration::from_millis(ms)).ok());
    let record = ApiToken { digest: token.digest(), role, created, expires };
    if server.tokens.update(&name, |slot| *slot.get_or_insert_with(|| record.clone()) != record).await? {
        return Err(Error::Conflict(format!(
            "there is already a token named {name}; revoke it, or choose another name"
        )));
    }
    server.audit.record(caller, Action::Token, &name, format!("created, as {}", json_name(role))).await;
    Ok(TokenInfo { name, role, created, expires, token: Some(token) })
}

pub(crate) fn list(server: &Server) -> Vec<TokenInfo> {
    let info = |name, &ApiToken { role, created, expires, .. }: &ApiToken| TokenInfo {
        name,
        role,
        created,
        expires,
        token: None,
    };
    server.tokens.all().into_iter().map(|(name, token)| info(name, &token)).collect()
}

pub(crate) async fn revoke(server: &Server, name: &String, caller: &Caller) -> Result<()> {
    if server.tokens.update(name, Option::take).await?.is_none() {
        let hint = did_you_mean(name, list(server).iter().map(|token| &token.name));
        return Err(Error::NotFound(format!("there is no token `{name}`; {hint}")));
    }
    server.audit.record(caller, Action::Token, name, "revoked").await;
    Ok(())
}

/// Whoever has the token with this digest, if it works.
pub(crate) fn holder(server: &Server, digest: Digest, via: String) -> Option<Caller> {
    let (name, token) = server.tokens.all().into_iter().find(|(_, known)| known.digest == digest)?;
    token.works_at(Timestamp::now()).then_some(Caller { name, role: token.role, via })
}

/// Returns the cookie.
pub(crate) async fn open_session(server: &Server, token: Digest) -> Result<Secret> {
    let (now, mut sessions) = (Timestamp::now(), server.sessions.all());
    sessions.sort_by_key(|(_, session)| std::cmp::Reverse(session.expires));
    let surplus = sessions.iter().filter(|(_, session)| session.token == token).skip(limits::SESSIONS - 1);
    for (cookie, _) in surplus.chain(sessions.iter().filter(|(_, session)| session.expires <= now)).collect::<Vec<_>>()
    {
        server.sessions.remove(cookie).await?;
    }
    let cookie = Secret::generate();
    server.sessions.set(&cookie.digest(), Session { token, expires: now + limits::SESSION_LIFE }).await?;
    Ok(cookie)
}

pub(crate) fn session_holder(server: &Server, cookie: &Secret, via: String) -> Option<Caller> {
    let session = server.sessions.get(&cookie.digest()).filter(|session| Timestamp::now() < session.expires)?;
    holder(server, session.token, via)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_stops_at_its_expiry() {
        let (expires, tick) = (Timestamp::now(), Duration::from_nanos(1));
        let token = ApiToken { digest: Digest::of("t"), role: Role::Admin, created: expires, expires: Some(expires) };
        assert_eq!([expires - tick, expires, expires + tick].map(|time| token.works_at(time)), [true, false, false]);
    }
}
