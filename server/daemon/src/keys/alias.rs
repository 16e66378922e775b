//! A renamed machine keeps its key, and its agent goes on giving the name that it enrolled with.

use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use fleetd_store::{Record, Table};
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

/// A new key gets its predecessor's alias. False if it has another machine's, which it must not be able to undo.
pub(super) async fn pass_on(server: &Server, from: Fingerprint, to: Fingerprint) -> Result<bool> {
    let Some(alias) = server.aliases.get(&from.to_string()) else { return Ok(true) };
    Ok(server.aliases.update(&to.to_string(), |slot| *slot.get_or_insert_with(|| (*alias).clone()) == *alias).await?)
}

/// The old name goes last, so this is safe to repeat.
pub(crate) async fn rename(server: &Server, from: &NodeId, to: &NodeId) -> Result<()> {
    copy(&server.maintenance, from, to).await?;
    copy(&server.playbooks, from, to).await?;
    let Some(enrolment) = server.keys.get(from) else { return super::forget(server, from).await };
    copy(&server.keys, from, to).await?;
    for key in &enrolment.keys {
        let redirect = |slot: &mut Option<Alias>| {
            *slot = Some(Alias {
                claimed: slot.take().map_or_else(|| from.clone(), |alias| alias.claimed),
                id: to.clone(),
            });
        };
        server.aliases.update(&key.fingerprint.to_string(), redirect).await?;
    }
    copy(&server.facts, from, to).await?;
    copy(&server.runs, from, to).await?;
    crate::jobs::hang_up(server, from).await?;
    super::forget(server, from).await
}

async fn copy<R: Record<Key = NodeId>>(table: &Table<R>, from: &NodeId, to: &NodeId) -> Result<()> {
    let Some(record) = table.get(from) else { return Ok(()) };
    Ok(table.set(to, (*record).clone()).await?)
}
