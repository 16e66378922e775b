//! Tokens for the API, and the console's sessions, which last no longer than their token. Only digests are kept.

use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::fleet::tag_name;
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::{NAME_RULE, is_name};
use fleetd_shared::secret::Secret;
use fleetd_shared::text::did_you_mean;
use fleetd_store::{Record, Store, Table};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::words::ago;
use crate::api::{Action, Caller, Role, Scope, TokenInfo, TokenLife, TokenRequest};
use crate::audit::Audit;
use crate::error::{Error, Result};
use crate::trust::{Holder, Standing, Standings, TrustLog};

/// A discovery token does not expire by itself, because that would stop monitoring, and with it the alert.
fn expiry(role: Role, life: TokenLife, now: Timestamp) -> Option<Timestamp> {
    match life.life_ms {
        Some(ms) => Some(now.checked_add(Duration::from_millis(ms)).unwrap_or(Timestamp::MAX)),
        None if life.never_expires || role == Role::Discovery => None,
        None => Some(now + limits::API_TOKEN_LIFE),
    }
}

fn check_scope(role: Role, scope: &Scope) -> Result<()> {
    if matches!(role, Role::Discovery | Role::Admin) {
        return Err(Error::invalid("that role is always for the whole fleet", "choose planner, viewer or operator"));
    }
    // Many would read both together as "and", and so grant more than they meant.
    if scope.sites.is_empty() == scope.tags.is_empty() {
        return Err(Error::invalid("a scope has either sites or tags", "name one kind"));
    }
    if let Some(site) = scope.sites.iter().find(|site| !is_name(site)) {
        return Err(Error::invalid(format!("`{site}` is not the name of a site"), NAME_RULE));
    }
    scope.tags.iter().try_for_each(|tag| tag_name(tag).map(drop)).map_err(Error::Invalid)
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ApiToken {
    pub digest: Digest,
    pub role: Role,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scope: Option<Scope>,
    created: Timestamp,
    expires: Option<Timestamp>,
    /// Set by a restore that cannot tell whether it has been revoked.
    #[serde(default)]
    pub disabled: bool,
}

impl ApiToken {
    fn works_at(&self, time: Timestamp) -> bool {
        !self.disabled && self.expires.is_none_or(|expires| time < expires)
    }
}

impl Record for ApiToken {
    type Key = String;
    const TABLE: &'static str = "tokens";
}

impl Holder for ApiToken {
    fn standings(&self) -> Standings {
        [(self.digest, Standing::Trusted)].into()
    }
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
    pub async fn load(store: &Store, audit: Arc<Audit>, trust: &Arc<TrustLog>) -> Result<Self> {
        let tokens = Table::load(store).await.inspect(|table| trust.follow(table))?;
        Ok(Self { tokens, sessions: Table::load(store).await?, audit })
    }

    pub async fn create(&self, request: TokenRequest, caller: &Caller) -> Result<TokenInfo> {
        let TokenRequest { name, role, scope, life } = request;
        scope.iter().try_for_each(|scope| check_scope(role, scope))?;
        if !is_name(&name) {
            return Err(Error::invalid(format!("`{name}` is not a valid token name"), NAME_RULE));
        }
        if self.tokens.len() >= limits::TOKENS {
            return Err(Error::conflict(format!("there are already {} tokens", limits::TOKENS), "revoke some"));
        }
        let (token, created) = (Secret::generate(), Timestamp::now());
        let expires = expiry(role, life, created);
        let record = ApiToken { digest: token.digest(), role, scope: scope.clone(), created, expires, disabled: false };
        if self.tokens.update(&name, |slot| *slot.get_or_insert_with(|| record.clone()) != record).await? {
            return Err(Error::conflict(
                format!("there is already a token named {name}"),
                "revoke it, or choose another name",
            ));
        }
        self.audit
            .record(caller, Action::Token, &name, format!("created, as {}", role.with_scope(scope.as_ref())))
            .await;
        Ok(TokenInfo { name, role, scope, created, expires, disabled: false, token: Some(token) })
    }

    pub fn list(&self) -> Vec<TokenInfo> {
        let info = |name, &ApiToken { role, ref scope, created, expires, disabled, .. }: &ApiToken| TokenInfo {
            name,
            role,
            scope: scope.clone(),
            created,
            expires,
            disabled,
            token: None,
        };
        self.tokens.all().into_iter().map(|(name, token)| info(name, &token)).collect()
    }

    pub async fn revoke(&self, name: &String, caller: &Caller) -> Result<()> {
        if self.tokens.update(name, Option::take).await?.is_none() {
            return Err(self.not_found(name));
        }
        self.audit.record(caller, Action::Token, name, "revoked").await;
        Ok(())
    }

    /// The token stays the same, so whoever has it need do nothing. It may have expired, or be disabled.
    pub async fn renew(&self, name: &String, life: TokenLife, caller: &Caller) -> Result<TokenInfo> {
        let now = Timestamp::now();
        let renew = |token: &mut ApiToken| (token.expires, token.disabled) = (expiry(token.role, life, now), false);
        self.tokens.update(name, |slot| slot.as_mut().map(renew)).await?;
        let renewed = self.list().into_iter().find(|token| token.name == *name).ok_or_else(|| self.not_found(name))?;
        self.audit.record(caller, Action::Token, name, "renewed").await;
        Ok(renewed)
    }

    fn not_found(&self, name: &str) -> Error {
        let hint = did_you_mean(name, self.list().iter().map(|token| &token.name));
        Error::not_found(format!("there is no token `{name}`"), hint)
    }

    /// Why the token with this digest does not work.
    pub fn refusal(&self, digest: Digest) -> Error {
        let known = self.tokens.all().into_iter().find(|(_, known)| known.digest == digest);
        if let Some((name, _)) = known.as_ref().filter(|(_, token)| token.disabled) {
            return Error::unauthorized(
                format!("the token {name} was disabled by a restore, which could not tell whether it had been revoked"),
                format!("an admin on the server enables it with `fleetd token renew {name}`"),
            );
        }
        match known.and_then(|(name, token)| Some((name, token.expires.filter(|time| *time <= Timestamp::now())?))) {
            Some((name, expired)) => Error::unauthorized(
                format!("the token {name} expired {}", ago(expired)),
                format!("an admin extends it with `fleetd token renew {name}`"),
            ),
            None => {
                Error::unauthorized("that token is unknown or revoked", "an admin makes one with `fleetd token create`")
            }
        }
    }

    /// Whoever has the token with this digest, if it works.
    pub fn holder(&self, digest: Digest, via: String) -> Option<Caller> {
        let (name, token) = self.tokens.all().into_iter().find(|(_, known)| known.digest == digest)?;
        token.works_at(Timestamp::now()).then_some(Caller {
            name,
            role: token.role,
            scope: token.scope.clone(),
            via,
            expires: token.expires,
        })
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
    fn a_persons_token_expires_unless_it_is_told_not_to() {
        let now = Timestamp::now();
        let days = |role, life| expiry(role, life, now).map(|time| time.duration_since(now).as_hours() / 24);
        let usual =
            [Role::Discovery, Role::Viewer, Role::Operator, Role::Admin].map(|role| days(role, TokenLife::default()));
        assert_eq!(usual, [None, Some(90), Some(90), Some(90)]);
        assert_eq!(days(Role::Admin, TokenLife { life_ms: None, never_expires: true }), None);
    }

    #[test]
    fn a_token_stops_at_its_expiry() {
        let (expires, tick) = (Timestamp::now(), Duration::from_nanos(1));
        let token = ApiToken {
            digest: Digest::of("t"),
            role: Role::Admin,
            scope: None,
            created: expires,
            expires: Some(expires),
            disabled: false,
        };
        assert_eq!([expires - tick, expires, expires + tick].map(|time| token.works_at(time)), [true, false, false]);
    }
}
