//! `fleetd patch` and patch windows. A dry run finds what each machine would get, and a rollout then does it.

mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fleetd_provision::fleet::{PatchSettings, RebootWhen, package_glob};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, counted};
use fleetd_store::{Store, Table};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;

use self::windows::Served;
use crate::api::{
    Action, Caller, LastPatch, MachinePatch, MemberState, NodePlan, PatchPlan, PatchRelease, PatchRequest, PatchResult,
    PatchStart, RolloutInfo, RolloutKind, Safeguards, Sequence,
};
use crate::audit::Audit;
use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::jobs::{JobSpec, Jobs, Work};
use crate::links::Links;
use crate::registry::Registry;
use crate::rollouts::{Baseline, Effect, Item, Member, Rollout, Rollouts, patch_call, patch_report};

const PROBLEM_LENGTH: usize = 1000;

pub(crate) struct Patches {
    served: Table<Served>,
    registry: Arc<Registry>,
    links: Arc<Links>,
    jobs: Arc<Jobs>,
    catalog: Arc<Catalog>,
    rollouts: Arc<Rollouts>,
    audit: Arc<Audit>,
}

impl Patches {
    pub async fn load(
        store: &Store,
        registry: Arc<Registry>,
        links: Arc<Links>,
        jobs: Arc<Jobs>,
        catalog: Arc<Catalog>,
        rollouts: Arc<Rollouts>,
        audit: Arc<Audit>,
    ) -> Result<Self> {
        Ok(Self { served: Table::load(store).await?, registry, links, jobs, catalog, rollouts, audit })
    }

    pub async fn plan(&self, request: &PatchRequest, caller: &Caller) -> Result<PatchPlan> {
        let machines = self.select(request, caller)?;
        self.audit.record_on(&machines, caller, Action::Plan, &request.target, "a patch").await;
        self.plan_for(machines, request).await
    }

    pub async fn start(&self, start: PatchStart, caller: &Caller) -> Result<RolloutInfo> {
        let PatchStart { request, mut sequence, nodes: shown } = start;
        let mut left_out: BTreeSet<NodeId> = self.select(&request, caller)?.into_iter().collect();
        let stale = |cause: String| Err(Error::conflict(cause, "run `fleetd patch` again"));
        let mut planned = sequence.batches.iter().flatten().chain(&sequence.at_once).chain(&sequence.last);
        if let Some(stranger) = planned.find(|id| !left_out.remove(*id)) {
            return stale(format!("{stranger} no longer matches"));
        }
        if let Some(failed) = sequence.at_once.iter().find(|id| self.hold_of(id).is_some()) {
            return stale(format!("another patch has failed on {failed} meanwhile"));
        }
        let may_reboot = |id: &NodeId| self.may_reboot(id, &request);
        let nodes = self.rollouts.nodes.confirm(&sequence.batches.concat(), may_reboot, Some(&shown)).await?;
        sequence.batches = self.rollouts.nodes.put_in_order(&sequence.batches, &nodes);
        let mut rollout = self.draft(&request, &sequence, &nodes, caller).await?;
        add_problems(&mut rollout, left_out.into_iter().map(|id| (id, "the plan left it out".into())).collect());
        self.add(rollout, &sequence, caller).await
    }

    /// Gives the machines that held a window.
    pub async fn release(&self, PatchRelease { target }: PatchRelease, caller: &Caller) -> Result<Vec<NodeId>> {
        let mut machines = self.select(&PatchRequest { target: target.clone(), ..PatchRequest::default() }, caller)?;
        machines.retain(|id| self.hold_of(id).is_some());
        let release = |slot: &mut Option<LastPatch>| slot.iter_mut().for_each(|last| last.holds_window = false);
        try_join_all(machines.iter().map(|id| self.jobs.patches.update(id, release))).await?;
        let detail = format!("released the hold of {}", counted(machines.len(), "machine"));
        self.audit.record_on(&machines, caller, Action::Patch, target, detail).await;
        Ok(machines)
    }

    /// Sorted.
    fn select(&self, request: &PatchRequest, caller: &Caller) -> Result<Vec<NodeId>> {
        request.options.check()?;
        request.exclude.iter().try_for_each(|glob| package_glob(glob).map(drop)).map_err(Error::Invalid)?;
        let target = self.registry.parse_target(&request.target, None)?;
        let enrolled = self.registry.only_in_scope(caller.scope(), self.registry.keys.accepted_ids());
        self.registry.select_some(enrolled, &request.target, &target, None)
    }

    /// What the request sets wins over what the machine's own revision declares.
    fn settings(&self, id: &NodeId, request: &PatchRequest) -> PatchSettings {
        let revision = self.registry.revisions.of_or_empty(id);
        let declared =
            revision.fleet.machines.get(id).map(|machine| machine.patch.settings.clone()).unwrap_or_default();
        PatchSettings {
            only: request.only.unwrap_or(declared.only),
            reboot: request.reboot.unwrap_or(declared.reboot),
            exclude: [declared.exclude, request.exclude.clone()].concat(),
        }
    }

    fn may_reboot(&self, id: &NodeId, request: &PatchRequest) -> bool {
        self.settings(id, request).reboot != RebootWhen::Never
    }

    fn member(&self, id: &NodeId, request: &PatchRequest, nodes: &BTreeMap<NodeId, NodePlan>) -> Member {
        let revision = self.registry.revisions.of_or_empty(id);
        let mut member = self.rollouts.member(id, RolloutKind::Patch, &revision, request.options, None);
        member.policy.patch = Some(self.settings(id, request));
        member.policy.node = nodes.get(id).cloned();
        // What its last patch broke would otherwise count as broken before, and pass the gate.
        let is_broken = self.hold_of(id).is_some_and(|last| last.result == PatchResult::Failed);
        Member { awaits_agent: true, baseline: is_broken.then(Baseline::default), ..member }
    }

    async fn plan_for(&self, machines: Vec<NodeId>, request: &PatchRequest) -> Result<PatchPlan> {
        let mut plan = PatchPlan::default();
        let (linked, offline): (Vec<_>, Vec<_>) = machines.into_iter().partition(|id| self.links.reach(id).is_some());
        let dry_runs = stream::iter(linked).map(async |id| (self.dry_run(&id, request).await, id));
        for (found, id) in dry_runs.buffer_unordered(limits::FAN_OUT).collect::<Vec<_>>().await {
            match found {
                Ok(patch) => drop(plan.machines.insert(id, patch)),
                Err(problem) => drop(plan.problems.insert(id, abridge(&problem, PROBLEM_LENGTH).into())),
            }
        }
        let nodes = self.plan_nodes(&mut plan, request).await;
        let mut ids: Vec<NodeId> = plan.machines.keys().cloned().collect();
        // Those that are in trouble go first, and then those that a window had no time for.
        ids.sort_by_cached_key(|id| {
            let MachinePatch { hold, is_drained, .. } = &plan.machines[id];
            (hold.is_none(), !is_drained, self.jobs.patches.get(id).map(|last| last.rollout))
        });
        plan.sequence = self.rollouts.sequence_of(&ids, request.options, |id| effect_of(&plan.machines[id]));
        plan.sequence.batches = self.rollouts.nodes.put_in_order(&plan.sequence.batches, &nodes);
        plan.sequence.last = offline;
        let batched = plan.sequence.batches.iter().flatten();
        plan.safeguards = Safeguards::of(batched.map(|id| (id, *self.member(id, request, &nodes).policy)));
        Ok(plan)
    }

    /// A node that its cluster cannot spare becomes one of the plan's problems.
    async fn plan_nodes(&self, plan: &mut PatchPlan, request: &PatchRequest) -> BTreeMap<NodeId, NodePlan> {
        let with_work = plan.machines.iter().filter(|(_, patch)| effect_of(patch) != Effect::Unchanged);
        let ids: Vec<NodeId> = with_work.map(|(id, _)| id.clone()).collect();
        let mut nodes = BTreeMap::new();
        for (id, node) in self.rollouts.nodes.preview(&ids, |id| self.may_reboot(id, request)).await {
            match node {
                Ok(node) => drop(nodes.insert(id, node)),
                Err(refusal) => {
                    plan.machines.remove(&id);
                    plan.problems.insert(id, refusal);
                }
            }
        }
        nodes
    }

    async fn dry_run(&self, id: &NodeId, request: &PatchRequest) -> Result<MachinePatch, String> {
        if !self.registry.agent_level(id).can_patch() {
            return Err("its agent is too old to patch; run `fleetd upgrade-agents`".into());
        }
        let revision = self.registry.revisions.of_or_empty(id);
        let obstacles = self.registry.vms.unrestorable(&revision, [id], request.options.on_failure).await;
        if let Some((_, obstacle)) = obstacles.first() {
            return Err(obstacle.one_line());
        }
        let settings = self.settings(id, request);
        let spec = JobSpec::new(Work::Patch(patch_call(&settings, true)), None, Some(limits::PREVIEW_TIME));
        let job = async { self.jobs.prepare(spec?).await }.await.map_err(|error| error.to_string())?;
        let report = patch_report(&self.jobs.clone().run_on(Arc::new(job), id.clone(), false).await);
        if let Some(failure) = report.failure {
            return Err(failure);
        }
        let (hold, declared) = (self.hold_of(id), revision.fleet.machines.get(id));
        Ok(MachinePatch {
            report,
            reboots: settings.reboot,
            keeps_hold: hold.is_some() && declared.is_some_and(|it| settings.is_narrower_than(&it.patch.settings)),
            hold,
            is_drained: self.catalog.drained_by(id).is_some() && declared.is_some_and(|it| it.rollout.post.is_some()),
        })
    }

    fn hold_of(&self, id: &NodeId) -> Option<LastPatch> {
        self.jobs.patches.get(id).filter(|last| last.holds_window).map(|last| (*last).clone())
    }

    async fn draft(
        &self,
        request: &PatchRequest,
        sequence: &Sequence,
        nodes: &BTreeMap<NodeId, NodePlan>,
        caller: &Caller,
    ) -> Result<Rollout> {
        let mut rollout = self.rollouts.draft(RolloutKind::Patch, &request.target, caller).await?;
        let up_to_date =
            Member { state: MemberState::Done, detail: Some("it is up to date".into()), ..Member::default() };
        rollout.members.extend(sequence.at_once.iter().map(|id| (id.clone(), up_to_date.clone())));
        rollout.members.extend(sequence.last.iter().map(|id| (id.clone(), Member::offline())));
        rollout.arrange(sequence, |id| Some(self.member(id, request, nodes)));
        Ok(rollout)
    }

    async fn add(&self, rollout: Rollout, sequence: &Sequence, caller: &Caller) -> Result<RolloutInfo> {
        let info = rollout.info.clone();
        let touched: Vec<NodeId> = rollout.members.keys().chain(&sequence.at_once).cloned().collect();
        self.rollouts.add(rollout).await?;
        let up_to_date = LastPatch {
            time: Timestamp::now(),
            rollout: info.id,
            result: PatchResult::Succeeded,
            packages: 0,
            rebooted: false,
            holds_window: false,
        };
        let note = |slot: &mut Option<LastPatch>| {
            if slot.as_ref().is_none_or(|last| !last.holds_window) {
                *slot = Some(up_to_date.clone());
            }
        };
        try_join_all(sequence.at_once.iter().map(|id| self.jobs.patches.update(id, note))).await?;
        let machines = counted(sequence.batches.iter().map(Vec::len).sum(), "machine");
        self.audit
            .record_on(&touched, caller, Action::Patch, &info.target, format!("{machines}, in rollout {}", info.id))
            .await;
        Ok(info)
    }
}

/// Whether an update needs a reboot is known only once it is installed, so those that may restart go one at a time.
fn effect_of(MachinePatch { report, reboots, hold, is_drained, .. }: &MachinePatch) -> Effect {
    let may_reboot = *reboots != RebootWhen::Never;
    // One that is in trouble may have all the packages, and must still pass the gate.
    let has_work =
        !report.packages.is_empty() || (may_reboot && report.reboot.is_some()) || hold.is_some() || *is_drained;
    match (has_work, may_reboot) {
        (false, _) => Effect::Unchanged,
        (true, true) => Effect::Restarts,
        (true, false) => Effect::Changes([Item { part: "(restart)".into(), name: "updates".into() }].into()),
    }
}

/// The machines that cannot be patched. They stop no other, and the rollout fails in the end.
fn add_problems(rollout: &mut Rollout, problems: BTreeMap<NodeId, String>) {
    rollout.members.extend(problems.into_iter().map(|(id, problem)| (id, Member::left_out(problem))));
}
