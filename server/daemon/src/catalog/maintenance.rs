//! Machines and services that someone is working on. They stay listed, and the shipped alerts leave them alone.

use std::collections::BTreeSet;

use fleetd_shared::check::{CheckResult, Health};
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, did_you_mean};
use fleetd_store::Record;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::api::{Action, Caller, Maintenance, MaintenanceRequest, RolloutId, RolloutInfo};
use crate::error::{Error, Result};

const REASON_LENGTH: usize = 500;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Windows(Vec<Maintenance>);

impl Record for Windows {
    type Key = NodeId;
    const TABLE: &'static str = "maintenance";
}

/// The maintenance of a machine's turn in a rollout. It is kept apart, so that it ends none that a person began.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Turn {
    rollout: RolloutId,
    window: Maintenance,
}

impl Record for Turn {
    type Key = NodeId;
    const TABLE: &'static str = "turn_maintenance";
}

/// When a machine's last such turn ended. A turn may be over before Prometheus has seen that it began.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct TurnEnd {
    time: Timestamp,
}

impl Record for TurnEnd {
    type Key = NodeId;
    const TABLE: &'static str = "turn_ends";
}

impl Windows {
    /// They take the machine's present name.
    fn open(&self, id: &NodeId) -> Vec<Maintenance> {
        let open = self.0.iter().filter(|window| window.until.is_none_or(|until| until > Timestamp::now()));
        open.map(|window| Maintenance { id: id.clone(), ..window.clone() }).collect()
    }
}

impl Catalog {
    pub fn maintenance(&self) -> Vec<Maintenance> {
        let of_turns = self.turns.all().into_iter().map(|(_, turn)| turn.window.clone());
        self.maintenance.all().iter().flat_map(|(id, windows)| windows.open(id)).chain(of_turns).collect()
    }

    /// Whether a person has put the whole machine in maintenance.
    pub fn is_being_worked_on(&self, id: &NodeId) -> bool {
        self.maintenance.get(id).is_some_and(|windows| windows.open(id).iter().any(|window| window.service.is_none()))
    }

    pub fn turn_ends(&self) -> Vec<(NodeId, Timestamp)> {
        self.turn_ends.all().into_iter().map(|(id, end)| (id, end.time)).collect()
    }

    /// Makes these the machines that are in maintenance for the rollout.
    pub async fn set_turns(&self, rollout: &RolloutInfo, machines: &BTreeSet<NodeId>) -> Result<()> {
        let is_its = |turn: &Turn| turn.rollout == rollout.id;
        let ended = self.turns.all().into_iter().filter(|(id, turn)| is_its(turn) && !machines.contains(id));
        let end = async |(id, _): (NodeId, _)| {
            self.turn_ends.set(&id, TurnEnd { time: Timestamp::now() }).await?;
            self.turns.update(&id, |slot| drop(slot.take_if(|turn| is_its(turn)))).await
        };
        try_join_all(ended.map(end)).await?;

        let begin = async |id: &NodeId| {
            let window = Maintenance {
                id: id.clone(),
                service: None,
                reason: format!("its turn in rollout {}, a {}", rollout.id, rollout.subject()),
                author: rollout.author.clone(),
                since: Timestamp::now(),
                until: None,
            };
            self.turns.set(id, Turn { rollout: rollout.id, window }).await
        };
        let begun = machines.iter().filter(|id| !self.turns.get(*id).is_some_and(|turn| is_its(&turn)));
        try_join_all(begun.map(begin)).await?;
        Ok(())
    }

    /// Under the ids that Consul gives them. Nobody wants an alert about a VM that they had fleetd switch off.
    pub(super) fn maintenance_checks(&self, id: &NodeId, is_switched_off: bool) -> Vec<CheckResult> {
        let windows = self.maintenance.get(id).map(|windows| windows.open(id)).unwrap_or_default();
        let mut reasons: Vec<_> = windows.into_iter().map(|window| (window.service, window.reason)).collect();
        if reasons.iter().all(|(service, _)| service.is_some()) {
            let of_turn = self.turns.get(id).map(|turn| turn.window.reason.clone());
            let own_reason = of_turn.or_else(|| is_switched_off.then(|| "fleetd switched it off".into()));
            reasons.extend(own_reason.map(|reason| (None, reason)));
        }
        let check = |(service, reason): (Option<String>, String)| CheckResult {
            id: service.as_ref().map_or("_node_maintenance".into(), |id| format!("_service_maintenance:{id}")),
            name: "Maintenance".into(),
            service,
            kind: "maintenance".into(),
            notes: reason,
            status: Health::Maintenance,
            ..CheckResult::default()
        };
        reasons.into_iter().map(check).collect()
    }

    /// Gives the windows that it opened, or else those that it closed.
    pub async fn change_maintenance(&self, request: MaintenanceRequest, caller: &Caller) -> Result<Vec<Maintenance>> {
        let MaintenanceRequest { target, service, reason, duration_ms } = request;
        let view = self.view().await;
        let mut known = self.registry.fleet_ids();
        known.extend(view.members.iter().map(|member| member.id.clone()));
        known.extend(self.maintenance.all().into_iter().map(|(id, _)| id));
        let known = self.registry.only_in_scope(caller.scope(), known);
        let ids = self.registry.select_some(known, &target, &self.registry.parse_target(&target, None)?, None)?;
        let matched: Vec<_> = view.members.iter().filter(|member| ids.binary_search(&member.id).is_ok()).collect();
        let meant = |id: &NodeId| -> Vec<Option<String>> {
            let Some(wanted) = &service else { return vec![None] };
            let member = matched.binary_search_by_key(&id, |member| &member.id).ok().map(|index| matched[index]);
            let its = member.into_iter().flat_map(|member| &member.services);
            its.filter(|its| its.id == *wanted || its.name == *wanted).map(|its| Some(its.id.clone())).collect()
        };
        if let (Some(wanted), Some(_)) = (&service, &reason)
            && ids.iter().all(|id| meant(id).is_empty())
        {
            let hint = did_you_mean(wanted, matched.iter().flat_map(|member| &member.services).map(|its| &its.name));
            return Err(Error::invalid(format!("no machine that matches has a service `{wanted}`"), hint));
        }

        let since = Timestamp::now();
        let until = duration_ms.and_then(|ms| since.checked_add(std::time::Duration::from_millis(ms)).ok());
        let edit = |id: &NodeId, slot: &mut Option<Windows>| {
            let (meant, mut windows) = (meant(id), slot.take().unwrap_or_default().open(id));
            let ends_all = reason.is_none() && service.is_none();
            let is_meant =
                |window: &mut Maintenance| ends_all || meant.contains(&window.service) || window.service == service;
            let mut changed: Vec<Maintenance> = windows.extract_if(.., is_meant).collect();
            if let Some(reason) = &reason {
                let (reason, author) = (abridge(reason, REASON_LENGTH).into_owned(), caller.name.clone());
                let window = Maintenance { id: id.clone(), service: None, reason, author, since, until };
                changed = meant.into_iter().map(|service| Maintenance { service, ..window.clone() }).collect();
                windows.extend(changed.iter().cloned());
            }
            *slot = (!windows.is_empty()).then_some(Windows(windows));
            changed
        };
        let edit = &edit;
        let changed =
            try_join_all(ids.iter().map(|id| self.maintenance.update(id, move |slot| edit(id, slot)))).await?;
        let subject = service.as_ref().map_or(target.clone(), |service| format!("{service} on {target}"));
        let detail = reason.as_ref().map_or("ended".into(), |reason| format!("began: {reason}"));
        self.audit.record_on(&ids, caller, Action::Maintenance, subject, detail).await;
        Ok(changed.concat())
    }
}
