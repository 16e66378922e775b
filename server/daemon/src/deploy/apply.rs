//! `publish` and `apply`. An apply stores a revision and a rollout, and returns.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_provision::plan::{Impact, VmPlan};
use fleetd_provision::vm::Operation;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, counted};
use futures_util::future::try_join_all;
use jiff::Timestamp;

use super::plan::digest_of;
use super::{Deployer, Selection, subject_of};
use crate::api::words::names;
use crate::api::{
    Action, ApplyRequest, Caller, Change, Checkout, Published, RevisionInfo, RolloutInfo, RolloutKind, RolloutOptions,
    Sequence,
};
use crate::error::{Error, Result};
use crate::revisions::Slot;
use crate::rollouts::{Baseline, Member, Rollout};
use crate::vms::{self, Planned, VmChange};

pub(super) const MESSAGE_LENGTH: usize = 500;

impl Deployer {
    pub async fn publish(&self, change: Change, caller: &Caller) -> Result<Published> {
        let revisions = &self.registry.revisions;
        let _held = revisions.lock(limits::PREVIEW_TIME).await?;
        let (mut selection, mut warnings) = self.verify(&change, caller).await?;
        self.refuse_overtaking_others(&selection)?;
        let revision = self.add_revision(&change, &selection, caller).await?;
        warnings.extend(self.leave_out_undone(&mut selection));
        self.take_over(
            &selection,
            Some(change.snapshot),
            &format!("{} published revision {revision}", caller.name),
            None,
        )
        .await?;

        let moving: Vec<NodeId> = selection.moving().cloned().collect();
        let mut known: BTreeSet<NodeId> = selection.machines.iter().cloned().collect();
        // A scope's new VM may have begun meanwhile, and must not lose its revision.
        for scoped in revisions.loaded().in_use.values().filter(|revision| revision.scope.is_some()) {
            known.extend(scoped.own_machines().map(|(id, _)| id.clone()));
        }
        let assign = |placement: &mut crate::revisions::Placement| {
            placement.assign(revision, &moving);
            if selection.is_whole_fleet {
                let rollout = placement.default.map(|slot| slot.rollout).unwrap_or_default();
                placement.set_default(Slot { revision, rollout }, &selection.stay, &known);
            }
        };
        revisions.place(assign).await?;
        let detail = format!("revision {revision}, to {}", counted(moving.len(), "machine"));
        self.audit.record_on(&moving, caller, Action::Publish, subject_of(&change, &selection), detail).await;
        self.trim_revisions().await?;
        Ok(Published {
            revision,
            rollout: None,
            machines: moving,
            warnings,
            spared: Vec::new(),
            blocked: BTreeMap::new(),
        })
    }

    /// A published revision runs at the next boot, with no snapshot and nobody watching.
    fn leave_out_undone(&self, selection: &mut Selection) -> Option<Diagnostic> {
        let placement = self.registry.revisions.loaded().placement.clone();
        let undone: Vec<NodeId> = selection.moving().filter(|id| placement.undone_on(id).is_some()).cloned().collect();
        let cause = format!("a change was undone on {}, so this is not published there", names(&undone));
        let warning = (!undone.is_empty()).then(|| Diagnostic::error(cause).hint("use `fleetd apply`").into_warning());
        selection.stay.extend(undone);
        selection.stay.sort();
        warning
    }

    pub async fn apply(&self, request: ApplyRequest, caller: &Caller) -> Result<Published> {
        let ApplyRequest { change, plan: digest, parent, sequence, destroy } = request;
        let vms = &self.registry.vms;
        let parent = parent.unwrap_or_else(|| self.parent_of(Some(change.snapshot)));
        self.refuse_if_stale(Some(change.snapshot), parent)?;
        let (selection, warnings) = self.verify(&change, caller).await?;

        let sites =
            selection.machines.iter().filter_map(|id| self.registry.site_of(id, Some(&selection.revision))).collect();
        let _sites = vms.lock_sites(sites, &caller.name).await?;
        let busy = vms.busy();
        let Planned { vms: plans, networks, .. } = self.plan_guests(&selection, &change).await?;
        if digest_of(parent, Some(change.snapshot), &plans) != digest {
            return Err(Error::conflict(
                "the VMs have changed since this plan was made, or the fleet has",
                "make a new plan",
            ));
        }
        let sequence = match sequence {
            Some(sequence) => sequence,
            None => self.preview(&selection, plans.clone(), change.options, parent).await?.sequence,
        };
        let is_spared = |plan: &&VmPlan| plan.is_destructive() && !destroy.contains(&plan.id);
        let spared: Vec<NodeId> = plans.iter().filter(is_spared).map(|plan| plan.id.clone()).collect();
        let confirmed =
            plans.into_iter().map(|plan| if spared.contains(&plan.id) { without_destruction(plan) } else { plan });
        let plans = vms::without_busy(confirmed.collect(), &busy)?;
        let blocked = vms.create_networks(&selection.revision, &networks).await;

        let _held = self.registry.revisions.lock(limits::PREVIEW_TIME).await?;
        self.refuse_if_stale(Some(change.snapshot), parent)?;
        let revision = self.add_revision(&change, &selection, caller).await?;
        let mut rollout = self.rollouts.draft(RolloutKind::Apply, &subject_of(&change, &selection), caller).await?;
        rollout.info.message = message_of(&change);
        rollout.info.spared = spared.clone();
        let id = rollout.info.id;
        rollout.info.revision = Some(revision);
        let description = format!("{} applied revision {revision}", caller.name);
        let baselines = self.take_over(&selection, Some(change.snapshot), &description, Some(&rollout.info)).await?;
        let operations = self.record_what_needs_no_operation(plans, &blocked).await?;
        self.start(rollout, &selection, &sequence, change.options, operations, baselines).await?;

        let mut detail =
            format!("revision {revision}, to {}, in rollout {id}", counted(selection.moving().count(), "machine"));
        if !spared.is_empty() {
            let all: Vec<&str> = spared.iter().map(NodeId::as_str).collect();
            detail.push_str(&format!("; left undone, as it was not confirmed: the loss of data on {}", all.join(", ")));
        }
        self.audit.record_on(&selection.machines, caller, Action::Apply, subject_of(&change, &selection), detail).await;
        Ok(Published { revision, rollout: Some(id), machines: selection.machines, warnings, spared, blocked })
    }

    async fn add_revision(&self, change: &Change, selection: &Selection, caller: &Caller) -> Result<u64> {
        let info = RevisionInfo {
            number: 0,
            snapshot: change.snapshot,
            fleet: selection.revision.fleet.settings.name.clone(),
            author: change.author.as_ref().unwrap_or(&caller.name).clone(),
            message: message_of(change),
            commit: change.commit.clone(),
            modified: change.modified,
            checkout: change.checkout.as_ref().map(|given| checkout_to_keep(given, selection)),
            rollback_of: None,
            scope: selection.revision.scope.clone(),
            time: Timestamp::now(),
        };
        self.registry.revisions.add(info).await
    }

    /// Makes earlier plans stale, and stops earlier rollouts on the same machines. The caller holds the lock.
    pub(super) async fn take_over(
        &self,
        selection: &Selection,
        snapshot: Option<Digest>,
        description: &str,
        successor: Option<&RolloutInfo>,
    ) -> Result<BTreeMap<NodeId, Baseline>> {
        self.refuse_overtaking_others(selection)?;
        self.registry.revisions.place(|placement| placement.latest.replace(snapshot, description)).await?;
        self.rollouts.overtake(selection.chosen(), selection.revision.scope.as_ref(), description, successor).await
    }

    /// Gives the rest, by machine. `None` is an operation that cannot be done, since its site lacks a network.
    async fn record_what_needs_no_operation(
        &self,
        plans: Vec<VmPlan>,
        blocked: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<NodeId, Option<VmChange>>> {
        let mut operations = BTreeMap::new();
        let mut updates = Vec::new();
        for plan in plans {
            let (id, is_blocked) = (plan.id.clone(), blocked.contains_key(&plan.site));
            let change = VmChange::of(plan, self.registry.vms.get(&id).as_deref());
            match change.operation {
                Some(_) => drop(operations.insert(id, Some(change).filter(|_| !is_blocked))),
                None => updates.push((id, change)),
            }
        }
        try_join_all(updates.iter().map(|(id, change)| self.machines.update_record(id, change))).await?;
        Ok(operations)
    }

    /// Only what the plan showed is done, so a machine that `sequence` lacks is left out.
    pub(super) async fn start(
        &self,
        mut rollout: Rollout,
        selection: &Selection,
        sequence: &Sequence,
        options: RolloutOptions,
        mut operations: BTreeMap<NodeId, Option<VmChange>>,
        mut baselines: BTreeMap<NodeId, Baseline>,
    ) -> Result<()> {
        rollout.info.parent = self.registry.revisions.loaded().placement.default.map(|slot| slot.revision);
        let blocked = operations.iter().filter(|(_, change)| change.is_none()).map(|(id, _)| id);
        rollout.fleet_except =
            selection.is_whole_fleet.then(|| selection.stay.iter().chain(blocked).cloned().collect());
        let kind = rollout.info.kind;
        rollout.arrange(sequence, |id| {
            let change = match operations.remove(id) {
                Some(change) => Some(change?),
                None if selection.stays(id) || selection.machines.binary_search(id).is_err() => return None,
                None => None,
            };
            Some(Member {
                baseline: baselines.remove(id),
                ..self.rollouts.member(id, kind, &selection.revision, options, change)
            })
        });
        self.rollouts.add(rollout).await?;
        self.trim_revisions().await
    }

    async fn trim_revisions(&self) -> Result<()> {
        let mut kept: BTreeSet<u64> = self.rollouts.open().iter().filter_map(|rollout| rollout.info.revision).collect();
        kept.extend(self.registry.vms.all().iter().flat_map(|(_, record)| record.snapshot_revisions()));
        self.registry.revisions.trim(&kept).await
    }
}

fn message_of(change: &Change) -> Option<String> {
    let message = change.message.as_deref().map(str::trim).filter(|message| !message.is_empty())?;
    Some(abridge(message, MESSAGE_LENGTH).into())
}

fn checkout_to_keep(given: &Checkout, selection: &Selection) -> Checkout {
    let short = |text: &String| abridge(text, MESSAGE_LENGTH).into();
    Checkout {
        branch: given.branch.as_ref().map(short),
        is_whole_fleet: selection.is_whole_fleet,
        ancestors: given.ancestors.iter().take(Checkout::ANCESTORS).map(short).collect(),
        ..*given
    }
}

/// What is left of a plan whose destructive part is not confirmed.
fn without_destruction(plan: VmPlan) -> VmPlan {
    let mut plan = plan.spared();
    plan.changes.retain(|change| change.impact != Impact::Destructive);
    // A container restarts to lose a mount.
    let needs_restart = plan.note.is_some() || plan.changes.iter().any(|change| change.impact == Impact::NeedsReboot);
    if plan.operation == Some(Operation::Reboot) && !needs_restart {
        plan.operation = Some(Operation::Update);
    }
    let has_nothing_left =
        plan.changes.iter().all(|change| change.impact == Impact::NeedsRebuild) && plan.note.is_none();
    plan.operation.take_if(|operation| *operation == Operation::Update && has_nothing_left);
    plan
}
