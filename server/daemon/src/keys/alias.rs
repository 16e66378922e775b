//! A renamed machine keeps its key, and its agent goes on giving the name that it enrolled with.

use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use fleetd_store::Record;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::server::Server;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Alias {
    claimed: NodeId,
    id: NodeId,
}

impl Record for Alias {
    /// The key's fingerprint.
    type Key = String;
    const TABLE: &'static str = "aliases";
}

pub(crate) fn known_as(server: &Server, key: Fingerprint, claimed: NodeId) -> NodeId {
    server
        .aliases
        .get(&key.to_string())
        .filter(|alias| alias.claimed == claimed)
        .map_or(claimed, |alias| alias.id.clone())
}

/// The old name goes last, so this is safe to repeat.
pub(crate) async fn rename(server: &Server, from: &NodeId, to: &NodeId) -> Result<()> {
    let Some(enrolment) = server.keys.get(from) else { return Ok(()) };
    server.keys.set(to, (*enrolment).clone()).await?;
    for key in &enrolment.keys {
        let redirect = |slot: &mut Option<Alias>| {
            *slot = Some(Alias {
                claimed: slot.take().map_or_else(|| from.clone(), |alias| alias.claimed),
                id: to.clone(),
            });
        };
        server.aliases.update(&key.fingerprint.to_string(), redirect).await?;
    }
    if let Some(facts) = server.facts.get(from) {
        server.facts.set(to, (*facts).clone()).await?;
    }
    if let Some(run) = server.runs.get(from) {
        server.runs.set(to, (*run).clone()).await?;
    }
    server.links.close(from);
    super::forget(server, from).await
}
