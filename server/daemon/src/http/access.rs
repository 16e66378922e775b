//! Who may read discovery and metrics.

use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use fleetd_shared::sync::lock;

use super::Peer;
use crate::api::Role;
use crate::error::{Error, Result};
use crate::server::Server;
use crate::tokens;

/// A connection that is admitted moves to a larger share, because Prometheus keeps one for each service.
pub(super) fn admit(server: &Server, peer: &Peer, token: Option<Secret>) -> Result<()> {
    let has_token = || token.and_then(|token| tokens::role_of(server, &token)) == Some(Role::Discovery);
    if !server.discovery().allow.iter().any(|network| network.contains(&peer.address)) && !has_token() {
        return Err(Error::Unauthorized);
    }
    if let Some(larger) = server.admitted.take_within(peer.address, limits::ADMITTED_PER_ADDRESS) {
        *lock(&peer.share) = larger;
    }
    Ok(())
}

/// Prometheus sends a token as `Bearer T`, as a bare `T`, or as a password, depending on how it is configured.
pub(super) fn token_in(headers: &HeaderMap) -> Option<Secret> {
    let value = headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim();
    match value.split_once(' ') {
        None => Some(Secret::new(value)),
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Some(Secret::new(token)),
        Some((scheme, pair)) if scheme.eq_ignore_ascii_case("basic") => {
            Some(Secret::new(String::from_utf8(BASE64_STANDARD.decode(pair).ok()?).ok()?.split_once(':')?.1))
        }
        Some(_) => None,
    }
}
