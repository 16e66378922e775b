//! `rollback`. It changes only which revision machines have, so no VM is touched.

use std::collections::BTreeMap;
use std::sync::Arc;

use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, counted};
use jiff::Timestamp;
use serde_json::json;

use super::apply::MESSAGE_LENGTH;
use super::{Deployer, Selection};
use crate::api::{Action, Caller, RevisionInfo, Rollback, RollbackRequest, RolloutKind, Scope};
use crate::error::{Error, Result};
use crate::revisions::Revision;
use crate::secrets::SECRETS_FILE;

impl Deployer {
    pub async fn roll_back(&self, request: RollbackRequest, caller: &Caller) -> Result<Rollback> {
        request.options.check()?;
        let revisions = &self.registry.revisions;
        let parent = request.parent.unwrap_or_else(|| self.parent_of(None));
        self.refuse_if_stale(None, parent)?;
        let info = revisions.find(request.revision)?;
        let mut revision = revisions.open(info.snapshot).await?;
        let mut newer_secrets = Vec::new();
        if !request.old_secrets {
            (revision, newer_secrets) =
                self.with_newest_secrets(&info, revision, caller.scope().or(info.scope.as_ref())).await?;
        }
        if let Some((scope, snapshot)) = caller.scope().or(info.scope.as_ref()).zip(revision.snapshot) {
            revision = revisions.open(self.scopes.limit(snapshot, scope).await?).await?;
            self.scopes.guard(&revision, caller).await?;
        }
        let selection = self.select_for_rollback(&request, revision)?;
        let subject = &selection.described(request.target.as_deref());
        let machines: Vec<NodeId> = selection.moving().cloned().collect();
        let answer = Rollback {
            revision: info,
            machines,
            left: selection.stay.clone(),
            newer_secrets,
            plan: None,
            rollout: None,
        };

        let Some(confirmed) = &request.machines else {
            self.audit
                .record_on(
                    &answer.machines,
                    caller,
                    Action::Plan,
                    subject,
                    format!("a rollback to revision {}", request.revision),
                )
                .await;
            return Ok(Rollback {
                plan: Some(self.preview(&selection, Vec::new(), request.options, parent).await?),
                ..answer
            });
        };
        if *confirmed != answer.machines {
            return Err(Error::conflict("the machines have changed meanwhile", "run `fleetd rollback` again"));
        }
        let sequence = match request.sequence {
            Some(sequence) => sequence,
            None => self.preview(&selection, Vec::new(), request.options, parent).await?.sequence,
        };

        let _held = revisions.lock(limits::PREVIEW_TIME).await?;
        self.refuse_if_stale(None, parent)?;
        let number = self.number_for(&answer.revision, &selection.revision, caller).await?;
        let mut rollout = self.rollouts.draft(RolloutKind::Rollback, subject, caller).await?;
        rollout.info.message = request.message.map(|message| abridge(&message, MESSAGE_LENGTH).into());
        let id = rollout.info.id;
        rollout.info.revision = Some(number);
        let description = format!("{} rolled back to revision {}", caller.name, request.revision);
        let baselines = self.take_over(&selection, None, &description, Some(&rollout.info)).await?;
        self.start(rollout, &selection, &sequence, request.options, BTreeMap::new(), baselines).await?;
        let detail = format!("{}, to revision {number}, in rollout {id}", counted(answer.machines.len(), "machine"));
        self.audit.record_on(&answer.machines, caller, Action::Rollback, subject, detail).await;
        Ok(Rollback { rollout: Some(id), ..answer })
    }

    /// A secret is usually replaced because the old value has leaked or stopped working. Gives the names of those that
    /// were replaced since this revision.
    async fn with_newest_secrets(
        &self,
        info: &RevisionInfo,
        old: Arc<Revision>,
        scope: Option<&Scope>,
    ) -> Result<(Arc<Revision>, Vec<String>)> {
        let revisions = &self.registry.revisions;
        let counts =
            |info: &RevisionInfo| info.rollback_of.is_none() && info.scope.iter().all(|its| Some(its) == scope);
        let newest = revisions.all().into_iter().rfind(counts).map_or(info.snapshot, |newest| newest.snapshot);
        let newest = revisions.open(newest).await?;
        let mut sealed = old.secrets.sealed.clone();
        let mut replaced = Vec::new();
        for (name, value) in &mut sealed {
            if let Some(newer) = newest.secrets.sealed.get(name).filter(|_| newest.vault.replaces(name, &old.vault)) {
                value.clone_from(newer);
                replaced.push(name.clone());
            }
        }
        if replaced.is_empty() {
            return Ok((old, replaced));
        }
        let file = format!("{:#}\n", json!({"recipients": newest.secrets.recipients, "secrets": sealed}));
        let snapshot = revisions.snapshots.with_file(info.snapshot, SECRETS_FILE, file).await?;
        Ok((revisions.open(snapshot).await?, replaced))
    }

    fn select_for_rollback(&self, request: &RollbackRequest, revision: Arc<Revision>) -> Result<Selection> {
        let registry = &self.registry;
        let mut machines = registry.only_in_scope(revision.scope.as_ref(), registry.fleet_ids());
        if let Some(text) = &request.target {
            machines = registry.select_some(machines, text, &registry.parse_target(text, None)?, None)?;
        }
        // Such a machine would lose its own states, pillar and tags, and run the top file without them.
        let is_declared_later = |id: &&NodeId| {
            !revision.fleet.machines.contains_key(*id)
                && (revision.scope.is_some() || registry.revisions.of_or_empty(id).fleet.machines.contains_key(*id))
        };
        let stay: Vec<NodeId> = machines.iter().filter(is_declared_later).cloned().collect();
        if let Some(first) = stay.first().filter(|_| stay.len() == machines.len()) {
            let cause = format!("revision {} does not declare {first}, so nothing would move", request.revision);
            return Err(Error::invalid(cause, "choose a later one from `fleetd history`"));
        }
        let is_whole_fleet = request.target.is_none() && revision.scope.is_none();
        Ok(Selection { revision, machines, stay, is_whole_fleet })
    }

    /// Files with newer secrets, or with another scope, are a revision of their own.
    async fn number_for(&self, original: &RevisionInfo, used: &Revision, caller: &Caller) -> Result<u64> {
        let Some(snapshot) = used.snapshot.filter(|snapshot| *snapshot != original.snapshot) else {
            return Ok(original.number);
        };
        let info = RevisionInfo {
            snapshot,
            author: caller.name.clone(),
            message: Some(format!("Revision {}, with the newest secrets", original.number)),
            rollback_of: Some(original.number),
            scope: used.scope.clone(),
            time: Timestamp::now(),
            ..original.clone()
        };
        self.registry.revisions.add(info).await
    }
}
