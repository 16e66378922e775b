//! Tokens for the HTTP port. Only their digests are kept.

use fleetd_shared::digest::Digest;
use fleetd_shared::names::{NAME_RULE, is_name};
use fleetd_shared::secret::Secret;
use fleetd_shared::text::did_you_mean;
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::{Role, TokenInfo, TokenRequest};
use crate::error::{Error, Result};
use crate::server::Server;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ApiToken {
    digest: Digest,
    role: Role,
    created: Timestamp,
}

impl Record for ApiToken {
    type Key = String;
    const TABLE: &'static str = "tokens";
}

pub(crate) async fn create(server: &Server, TokenRequest { name, role }: TokenRequest) -> Result<TokenInfo> {
    if !is_name(&name) {
        return Err(Error::Invalid(format!("`{name}` is not a valid token name; {NAME_RULE}")));
    }
    let (token, created) = (Secret::generate(), Timestamp::now());
    let record = ApiToken { digest: token.digest(), role, created };
    if server.tokens.update(&name, |slot| *slot.get_or_insert_with(|| record.clone()) != record).await? {
        return Err(Error::Conflict(format!(
            "there is already a token named {name}; revoke it, or choose another name"
        )));
    }
    Ok(TokenInfo { name, role, created, token: Some(token) })
}

pub(crate) fn list(server: &Server) -> Vec<TokenInfo> {
    server
        .tokens
        .all()
        .into_iter()
        .map(|(name, token)| TokenInfo { name, role: token.role, created: token.created, token: None })
        .collect()
}

pub(crate) async fn revoke(server: &Server, name: &String) -> Result<()> {
    server.tokens.update(name, Option::take).await?.map(drop).ok_or_else(|| {
        Error::Invalid(format!(
            "there is no token `{name}`; {}",
            did_you_mean(name, list(server).iter().map(|token| &token.name))
        ))
    })
}

pub(crate) fn role_of(server: &Server, token: &Secret) -> Option<Role> {
    let digest = token.digest();
    server.tokens.all().iter().find(|(_, known)| known.digest == digest).map(|(_, known)| known.role)
}
