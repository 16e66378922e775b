//! Tokens for the API, and the console's sessions, which last no longer than their token. Only digests are kept.

use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::{NAME_RULE, is_name};
use fleetd_shared::secret::Secret;
use fleetd_shared::text::{did_you_mean, json_name};
use fleetd_store::{Record, Store, Table};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::{Action, Caller, Role, TokenInfo, TokenRequest};
use crate::audit::Audit;
use crate::error::{Error, Result};

pub(crate) fn unknown_token() -> Error {
    Error::unauthorized("that token is unknown, revoked or expired", "an admin makes one with `fleetd token create`")
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ApiToken {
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
pub(crate) struct ConsoleSession {
    token: Digest,
    expires: Timestamp,
}

impl Record for ConsoleSession {
    /// The digest of its cookie.
    type Key = Digest;
    const TABLE: &'static str = "sessions";
}

/// Who may use the API and the console.
pub(crate) struct Tokens {
    tokens: Table<ApiToken>,
    sessions: Table<ConsoleSession>,
    audit: Arc<Audit>,
}

impl Tokens {
    pub async fn load(store: &Store, audit: Arc<Audit>) -> Result<Self> {
        Ok(Self { tokens: Table::load(store).await?, sessions: Table::load(store).await?, audit })
    }

    pub async fn create(&self, request: TokenRequest, caller: &Caller) -> Result<TokenInfo> {
        let TokenRequest { name, role, life_ms } = request;
        if !is_name(&name) {
            return Err(Error::invalid(format!("`{name}` is not a valid token name"), NAME_RULE));
        }
        if self.tokens.len() >= limits::TOKENS {
            return Err(Error::conflict(format!("there are already {} tokens", limits::TOKENS), "revoke some"));
        }
        let (token, created) = (Secret::generate(), Timestamp::now());
        let expires = life_ms.and_then(|ms| created.checked_add(Duration::from_millis(ms)).ok());
        let record = ApiToken { digest: token.digest(), role, created, expires };
        if self.tokens.update(&name, |slot| *slot.get_or_insert_with(|| record.clone()) != record).await? {
            return Err(Error::conflict(
                format!("there is already a token named {name}"),
                "revoke it, or choose another name",
            ));
        }
        self.audit.record(caller, Action::Token, &name, format!("created, as {}", json_name(role))).await;
        Ok(TokenInfo { name, role, created, expires, token: Some(token) })
    }

    pub fn list(&self) -> Vec<TokenInfo> {
        let info = |name, &ApiToken { role, created, expires, .. }: &ApiToken| TokenInfo {
            name,
            role,
            created,
            expires,
            token: None,
        };
        self.tokens.all().into_iter().map(|(name, token)| info(name, &token)).collect()
    }

    pub async fn revoke(&self, name: &String, caller: &Caller) -> Result<()> {
        if self.tokens.update(name, Option::take).await?.is_none() {
            let hint = did_you_mean(name, self.list().iter().map(|token| &token.name));
            return Err(Error::not_found(format!("there is no token `{name}`"), hint));
        }
        self.audit.record(caller, Action::Token, name, "revoked").await;
        Ok(())
    }

    /// Whoever has the token with this digest, if it works.
    pub fn holder(&self, digest: Digest, via: String) -> Option<Caller> {
        let (name, token) = self.tokens.all().into_iter().find(|(_, known)| known.digest == digest)?;
        token.works_at(Timestamp::now()).then_some(Caller { name, role: token.role, via })
    }

    /// Returns the cookie.
    pub async fn open_session(&self, token: Digest) -> Result<Secret> {
        let (now, mut sessions) = (Timestamp::now(), self.sessions.all());
        sessions.sort_by_key(|(_, session)| std::cmp::Reverse(session.expires));
        let surplus = sessions.iter().filter(|(_, session)| session.token == token).skip(limits::SESSIONS - 1);
        for (cookie, _) in
            surplus.chain(sessions.iter().filter(|(_, session)| session.expires <= now)).collect::<Vec<_>>()
        {
            self.sessions.remove(cookie).await?;
        }
        let cookie = Secret::generate();
        self.sessions.set(&cookie.digest(), ConsoleSession { token, expires: now + limits::SESSION_LIFE }).await?;
        Ok(cookie)
    }

    pub fn session_holder(&self, cookie: &Secret, via: String) -> Option<Caller> {
        let session = self.sessions.get(&cookie.digest()).filter(|session| Timestamp::now() < session.expires)?;
        self.holder(session.token, via)
    }

    pub async fn close_session(&self, cookie: &Digest) -> Result<()> {
        Ok(self.sessions.remove(cookie).await?)
    }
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
