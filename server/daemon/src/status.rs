//! Each machine, from its VM to its scrape targets, and each revision with its machines. It only reads.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use fleetd_provision::plan::needs_rebuild;
use fleetd_provision::vm::Operation;
use fleetd_shared::check::{CheckResult, Health, LINK_CHECK};
use fleetd_shared::names::NodeId;
use fleetd_shared::text::abridge;
use jiff::Timestamp;

use crate::api::{
    Caller, HistoryEntry, Liveness, MachineStatus, MemberState, RevisionInfo, RolloutKind, RolloutState, Scope, Stage,
    Status,
};
use crate::catalog::{self, Catalog};
use crate::error::Result;
use crate::jobs::Jobs;
use crate::links::Links;
use crate::machines::Machines;
use crate::problems::Evidence;
use crate::registry::Registry;
use crate::revisions::{Revision, Slot};
use crate::rollouts::{Rollout, Rollouts};
use crate::viewers::FAILED_IN_ROLLOUT;
use crate::vms::VmRecord;

/// Puts together what the other modules know.
pub(crate) struct Overview {
    pub registry: Arc<Registry>,
    pub links: Arc<Links>,
    pub jobs: Arc<Jobs>,
    pub catalog: Arc<Catalog>,
    pub machines: Arc<Machines>,
    pub rollouts: Arc<Rollouts>,
}

impl Overview {
    pub fn status(&self, target: Option<&str>, caller: &Caller) -> Result<Status> {
        let version = *self.rollouts.subscribe().borrow();
        let mut ids = self.registry.only_in_scope(caller.scope(), self.ids());
        if let Some(text) = target {
            ids = self.registry.select_some(ids, text, &self.registry.parse_search(text, caller.role)?, None)?;
        }
        let rollouts = self.rollouts.open();
        Ok(Status { version, machines: ids.iter().map(|id| self.describe(id, &rollouts)).collect() })
    }

    /// Every machine that is declared, has a VM, has shown a key, or is in a rollout.
    pub fn ids(&self) -> BTreeSet<NodeId> {
        let mut ids = self.registry.fleet_ids();
        ids.extend(
            self.registry.keys.all().into_iter().filter(|(_, enrolment)| !enrolment.keys.is_empty()).map(|(id, _)| id),
        );
        for rollout in self.rollouts.open() {
            let waiting = rollout
                .members
                .iter()
                .filter(|(_, it)| matches!(it.state, MemberState::Waiting | MemberState::Starting));
            ids.extend(waiting.map(|(id, _)| id.clone()));
        }
        ids
    }

    pub fn machine(&self, id: &NodeId) -> MachineStatus {
        self.describe(id, &self.rollouts.open())
    }

    fn has_critical_check(&self, id: &NodeId) -> bool {
        let verdicts = self.registry.facts.get(id).map(|facts| facts.report.verdicts()).unwrap_or_default();
        verdicts.iter().any(|check| check.status == Health::Critical)
    }

    fn describe(&self, id: &NodeId, rollouts: &[Arc<Rollout>]) -> MachineStatus {
        let assigned = self.registry.revisions.of(id);
        let revision = assigned.as_ref().map(|assigned| &*assigned.revision);
        let situation = self.machines.situation(id);
        let record = situation.view.vm.as_deref();
        let last = situation.view.runs.last.as_ref();
        let member = self.catalog.member(id);
        let (stage, detail) = situation.stage();

        let facts = self.registry.facts.get(id);
        let agent = member.as_ref().and_then(|member| member.status);
        let silent = facts.as_ref().filter(|_| agent != Some(Liveness::Alive));
        let declaring = self.registry.declaring_revision(id);
        let declared = declaring.fleet.machines.get(id);

        let mut notes = Vec::new();
        if let Some(facts) = &facts {
            notes.extend(facts.report.problems.iter().cloned());
            notes.extend(facts.twin().map(|twin| twin.describe(id)));
        }
        if let Some(member) = member.as_ref().filter(|_| stage != Stage::Stopped) {
            notes.extend(member.checks.iter().filter_map(check_note));
        }
        if let Some(record) = record {
            notes.extend(vm_notes(record, &self.registry.revisions.of_or_empty(id)));
            let has_left =
                self.registry.revisions.loaded().newest().is_some_and(|newest| !newest.fleet.machines.contains_key(id));
            let is_of_scope = revision.is_some_and(|own| own.scope.is_some() && own.fleet.machines.contains_key(id));
            if has_left && is_of_scope {
                notes
                    .push("only its scope's files declare it; add it to the fleet's, or their plan destroys it".into());
            } else if has_left {
                notes.push(format!(
                    "no longer declared; `fleetd destroy {id}` removes it, and `fleetd vm forget {id}` lets go of it"
                ));
            }
        }
        notes.extend(self.notes_on_earlier_turns(id, rollouts));
        let targets = member.iter().flat_map(|member| {
            let scraped = member.services.iter().filter(|service| service.is_scraped());
            scraped.filter_map(|service| catalog::target_of(member, service))
        });
        let mut status = MachineStatus {
            id: id.clone(),
            stage,
            detail,
            vm: record.map(VmRecord::info),
            address: self.registry.address_of(id, revision),
            key: situation.key,
            agent,
            last_seen: silent.and_then(|facts| self.links.last_seen(id, facts)),
            tags: declared.into_iter().flat_map(|machine| machine.tags.iter().cloned()).collect(),
            problems: Vec::new(),
            revision: assigned.as_ref().map(|assigned| assigned.number),
            last_run: last.map(|last| last.summary.clone()),
            rollout: None,
            pending_reboot: record.map(|record| record.pending_reboot.clone()).unwrap_or_default(),
            failed_order: record.and_then(failed_order).map(|(_, error)| error.clone()),
            drift: last.and_then(|last| last.drift.clone()),
            updates: facts.as_ref().and_then(|facts| facts.report.updates.clone()),
            last_patch: self.jobs.patches.get(id).map(|last| (*last).clone()),
            targets: targets.collect(),
            notes,
        };
        let enrolment = self.registry.keys.get(id);
        let evidence = Evidence {
            status: &status,
            member: member.as_ref(),
            facts: facts.as_deref(),
            runs: &situation.view.runs,
            enrolment: enrolment.as_deref(),
            is_declared: declared.is_some(),
            guest_failed_at: record.and_then(|record| record.awaited_since).or_else(|| stopped_at(id, rollouts)),
        };
        status.problems = evidence.problems();
        rollouts.iter().for_each(|rollout| add_rollout(&mut status, rollout, || self.has_critical_check(id)));
        status
    }

    fn notes_on_earlier_turns(&self, id: &NodeId, rollouts: &[Arc<Rollout>]) -> Vec<String> {
        let mut notes = Vec::new();
        if rollouts.iter().any(|rollout| rollout.members.get(id).is_some_and(|member| member.state.is_in_progress())) {
            return notes;
        }
        if let Some(Slot { revision, rollout }) = self.registry.revisions.loaded().placement.undone_on(id) {
            notes.push(format!("rollout {rollout} undid revision {revision} here; only `fleetd apply` moves it on"));
        }
        let has_post = || {
            self.registry.revisions.of_or_empty(id).fleet.machines.get(id).is_some_and(|it| it.rollout.post.is_some())
        };
        if let Some(rollout) = self.rollouts.drained_by(id).filter(|_| has_post()) {
            notes.push(format!(
                "rollout {rollout} left it drained; once it is well, `fleetd apply {id}` runs its `post` hook"
            ));
        }
        notes
    }

    /// The newest first.
    /// With a scope, only its machines are counted, and other scopes' revisions are left out.
    pub fn history(&self, scope: Option<&Scope>) -> Vec<HistoryEntry> {
        let mut assigned: HashMap<u64, usize> = HashMap::new();
        for slot in self
            .registry
            .only_in_scope(scope, self.registry.fleet_ids())
            .iter()
            .filter_map(|id| self.registry.revisions.of(id))
        {
            *assigned.entry(slot.number).or_default() += 1;
        }
        let mut applied: HashMap<u64, usize> = HashMap::new();
        for (_, runs) in self.jobs.runs.all().into_iter().filter(|(id, _)| self.registry.is_in_scope(scope, id)) {
            if let Some(last) = runs.last.as_ref().filter(|last| last.summary.errors.is_empty()) {
                *applied.entry(last.summary.revision).or_default() += 1;
            }
        }
        let entry = |revision: RevisionInfo| HistoryEntry {
            machines: assigned.get(&revision.number).copied().unwrap_or(0),
            applied: applied.get(&revision.number).copied().unwrap_or(0),
            revision,
        };
        let is_shown = |info: &RevisionInfo| scope.zip(info.scope.as_ref()).is_none_or(|(own, its)| own.includes(its));
        self.registry.revisions.all().into_iter().rev().filter(is_shown).map(entry).collect()
    }
}

/// A machine is not ready while a rollout has yet to change it, is still watching it, or has stopped at a check
/// that is still critical.
fn add_rollout(status: &mut MachineStatus, rollout: &Rollout, is_unwell: impl Fn() -> bool) {
    let Some(member) = rollout.members.get(&status.id) else { return };
    let id = rollout.info.id;
    let changes_machine = !matches!(rollout.info.kind, RolloutKind::Call | RolloutKind::Upgrade);
    let is_at_rest = match status.stage {
        Stage::Ready | Stage::Failed => true,
        Stage::Declared | Stage::Stopped => member.has_vm_operation,
        _ => false,
    };
    let awaited = match member.state {
        MemberState::Waiting if rollout.info.state != RolloutState::Running => {
            status.notes.push(format!("rollout {id} has stopped before its turn; see `fleetd rollout show {id}`"));
            None
        }
        MemberState::Waiting | MemberState::Starting if is_at_rest => {
            Some(format!("waiting for its turn in rollout {id}"))
        }
        MemberState::Preparing | MemberState::Settling | MemberState::Undoing | MemberState::Finishing => {
            member.detail.clone()
        }
        MemberState::Running if rollout.info.kind == RolloutKind::Patch => member.detail.clone(),
        MemberState::Failed if !member.is_excused && status.stage != Stage::Failed => {
            let failure = format!("{FAILED_IN_ROLLOUT} {id}: {}", member.detail.as_deref().unwrap_or_default());
            if changes_machine && status.stage == Stage::Ready && is_unwell() {
                (status.stage, status.detail) = (Stage::Failed, Some(failure));
            } else {
                status.notes.push(failure);
            }
            None
        }
        MemberState::Done | MemberState::Offline | MemberState::Skipped => return,
        _ => None,
    };
    status.rollout = Some(id);
    if awaited.is_some() && changes_machine {
        status.stage = Stage::Applying;
        status.detail = awaited;
    }
}

/// When the newest rollout in which the machine has failed stopped.
fn stopped_at(id: &NodeId, rollouts: &[Arc<Rollout>]) -> Option<Timestamp> {
    let has_failed =
        |rollout: &&Arc<Rollout>| rollout.members.get(id).is_some_and(|it| it.state == MemberState::Failed);
    rollouts.iter().rfind(has_failed)?.info.ended
}

fn failed_order(record: &VmRecord) -> Option<(&'static str, &String)> {
    let progress = record.progress.as_ref().filter(|progress| progress.leaves_guest_alone())?;
    let what = match progress.operation {
        // A container is restarted for its move.
        Operation::Migrate | Operation::Reboot => "it has not moved",
        Operation::Snapshot => "no snapshot was taken",
        Operation::DeleteSnapshot => "a snapshot was not deleted",
        Operation::Restore => "it was not restored",
        _ => return None,
    };
    Some((what, progress.error.as_ref()?))
}

fn vm_notes(record: &VmRecord, revision: &Revision) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(declared) = revision.fleet.machines.get(&record.vm.id).and_then(|machine| machine.vm.as_ref()) {
        let mut changes = needs_rebuild(&declared.spec, &record.vm);
        changes.extend(record.replaced_password(&declared.spec, &revision.vault));
        let fields: Vec<String> = changes.into_iter().map(|change| change.field).collect();
        notes.extend((!fields.is_empty()).then(|| format!("needs a rebuild for: {}", fields.join(", "))));
    }
    let tidying = record.progress.as_ref().filter(|progress| progress.operation == Operation::Tidy);
    if let Some(error) = tidying.and_then(|progress| progress.error.as_ref()) {
        notes.push(format!("its first-boot ISO is not removed: {error}"));
    }
    notes.extend(failed_order(record).map(|(what, error)| format!("{what}: {error}")));
    let tried = record.disk_growth.as_ref().and_then(|growth| growth.last_try.as_ref());
    if let Some(tried) = tried.filter(|tried| !tried.has_failed) {
        let id = &record.vm.id;
        notes.push(format!(
            "a disk's new room is not in use: {}. `fleetd vm continue {id}` drops this note",
            tried.problem
        ));
    }
    for (name, ours) in &record.rollout_snapshots {
        notes.extend(
            ours.removal_error.as_ref().map(|error| format!("the snapshot {name} is not removed yet: {error}")),
        );
    }
    notes.extend(record.vm.warning.as_ref().map(|warning| format!("its hypervisor warned: {warning}")));
    notes
}

/// The stage says all there is to say about the link.
pub(crate) fn check_note(CheckResult { id, service, notes, status, output, .. }: &CheckResult) -> Option<String> {
    match status {
        _ if id == LINK_CHECK => None,
        Health::Passing => None,
        Health::Maintenance => Some(format!("{} is in maintenance: {notes}", service.as_deref().unwrap_or("it"))),
        _ => Some(format!(
            "the check {id} is {}: {}",
            status.name(),
            abridge(output.lines().next().unwrap_or("it has not run"), 200)
        )),
    }
}
