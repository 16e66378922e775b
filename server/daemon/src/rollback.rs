//! `history` and `rollback`. A rollback changes only which revision machines converge to, so no VM is touched.

use std::collections::BTreeMap;
use std::sync::Arc;

use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::counted;

use crate::api::{Action, Caller, HistoryEntry, RevisionInfo, Rollback, RollbackRequest};
use crate::error::{Error, Result};
use crate::server::Server;

/// The newest first.
pub(crate) fn history(server: &Server) -> Vec<HistoryEntry> {
    let mut machines: BTreeMap<u64, usize> = BTreeMap::new();
    for assigned in known(server).iter().filter_map(|id| server.revisions.of(id)) {
        *machines.entry(assigned.number).or_default() += 1;
    }
    let entry = |revision: RevisionInfo| HistoryEntry {
        machines: machines.get(&revision.number).copied().unwrap_or(0),
        revision,
    };
    server.revisions.all().into_iter().rev().map(entry).collect()
}

pub(crate) async fn rollback(server: Arc<Server>, request: RollbackRequest, caller: Caller) -> Result<Rollback> {
    let _turn = server.apply_lock(limits::PREVIEW_TIME).await?;
    let RollbackRequest { revision: number, target, machines: confirmed } = request;
    let info = find(&server, number)?;
    let revision = server.revisions.open(info.snapshot).await?;

    let mut selected = known(&server);
    if let Some(target) = &target {
        selected = server.select_some(selected, target, &server.parse_target(target, None)?, None)?;
    }
    // Such a machine would lose its own states, pillar and tags, and run the top file without them.
    let is_declared_later = |id: &NodeId| {
        !revision.fleet.machines.contains_key(id) && server.revisions.of_or_empty(id).fleet.machines.contains_key(id)
    };
    let (left, machines): (Vec<NodeId>, Vec<NodeId>) = selected.into_iter().partition(is_declared_later);
    if let (Some(first), true) = (left.first(), machines.is_empty()) {
        return Err(Error::Invalid(format!(
            "revision {number} does not declare {first}, so nothing would move; choose a later one from `fleetd history`"
        )));
    }

    if let Some(confirmed) = confirmed {
        if confirmed != machines {
            return Err(Error::Conflict("the machines have changed meanwhile; run `fleetd rollback` again".into()));
        }
        server.revisions.return_to(number, target.is_some().then_some(&machines), &left).await?;
        let detail = format!("{}, to revision {number}", counted(machines.len(), "machine"));
        server.audit.record(&caller, Action::Rollback, target.as_deref().unwrap_or("every machine"), detail).await;
        server.take_up_revisions().await?;
    }
    Ok(Rollback { revision: info, machines, left })
}

fn known(server: &Server) -> Vec<NodeId> {
    server.known_ids(server.revisions.for_fleet().as_deref()).into_iter().collect()
}

fn find(server: &Server, number: u64) -> Result<RevisionInfo> {
    let all = server.revisions.all();
    let why = match all.last() {
        None => "nothing has been published yet, so run `fleetd apply`",
        Some(newest) if (1..newest.number).contains(&number) => "it is no longer kept, so choose from `fleetd history`",
        Some(_) => "`fleetd history` lists them",
    };
    let found = all.into_iter().find(|info| info.number == number);
    found.ok_or_else(|| Error::Invalid(format!("there is no revision {number}; {why}")))
}
