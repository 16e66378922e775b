//! What a change would do to each VM and on each machine, and in which order.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use fleetd_provision::plan::{Impact, VmPlan};
use fleetd_provision::vm::Operation;
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use futures_util::StreamExt;

use super::{Deployer, Selection, subject_of};
use crate::api::{
    Action, Caller, Change, MemberState, Outcome, Plan, RolloutKind, RolloutOptions, RolloutState, Safeguards, Sequence,
};
use crate::error::Result;
use crate::jobs::{JobSpec, Run, Work};
use crate::rollouts::{Candidate, Effect, Item, Order, Policy, sequence};
use crate::vms::{Planned, VmChange};

const MISTAKES_SHOWN: usize = 20;

impl Deployer {
    pub async fn plan(&self, change: Change, caller: &Caller) -> Result<Plan> {
        let parent = self.parent_of(Some(change.snapshot));
        let (selection, mut warnings) = self.verify(&change, caller).await?;
        let Planned { vms, networks, mistakes } = self.plan_guests(&selection, &change).await?;
        let left_out = !mistakes.is_empty();
        warnings.retain(|warning| mistakes.iter().all(|mistake| mistake.message != warning.message));
        warnings.extend(mistakes);
        // A dry run executes `unless` and `onlyif`, so it belongs in the log.
        self.audit.record_on(&selection.machines, caller, Action::Plan, subject_of(&change, &selection), "").await;
        let playbooks = self.playbooks.due(&selection.revision, &selection.machines, &vms);
        let plan = self.preview(&selection, vms, change.options, parent).await?;
        Ok(Plan { networks, playbooks, left_out, warnings, ..plan })
    }

    /// Makes the dry runs, and puts the machines in order by what those and `vms` change.
    pub(super) async fn preview(
        &self,
        selection: &Selection,
        mut vms: Vec<VmPlan>,
        options: RolloutOptions,
        parent: u64,
    ) -> Result<Plan> {
        self.refuse_overtaking_others(selection)?;
        let overtaken = self.rollouts.overtaken_by(selection.chosen(), selection.revision.scope.as_ref());
        let running = overtaken.iter().filter(|rollout| rollout.info.state == RolloutState::Running);
        let waiting =
            running.flat_map(|rollout| &rollout.members).filter(|(_, member)| member.state == MemberState::Waiting);
        let open = self.rollouts.open();
        let undoable = open.iter().flat_map(|rollout| &rollout.members).filter(|(_, member)| member.may_be_undone());
        let may_change_meanwhile: BTreeSet<&NodeId> = waiting.chain(undoable).map(|(id, _)| id).collect();

        self.refuse_unrestorable(selection, &vms, options).await?;

        let states = self.dry_runs(selection, &vms).await?;
        let sequence = self.sequence_of(selection, &vms, &states, &may_change_meanwhile, options);
        let safeguards = self.safeguards(selection, &vms, &sequence, options);
        for vm in vms.iter_mut().filter(|vm| selection.stays(&vm.id)) {
            let kept = self.registry.revisions.of(&vm.id).map(|assigned| assigned.number);
            if let Some((note, kept)) = vm.note.as_mut().zip(kept) {
                note.push_str(&format!("\nit keeps revision {kept} until it is destroyed or declared again"));
            }
        }
        Ok(Plan {
            machines: selection.machines.clone(),
            digest: digest_of(parent, selection.revision.snapshot, &vms),
            vms,
            networks: Vec::new(),
            playbooks: Vec::new(),
            left_out: false,
            states,
            sequence,
            safeguards,
            overtakes: overtaken.iter().map(|rollout| rollout.info.id).collect(),
            warnings: Vec::new(),
            parent,
        })
    }

    /// It looks at the machines that this plan leaves alone too, since their next change may be a patch at night.
    async fn refuse_unrestorable(&self, selection: &Selection, vms: &[VmPlan], options: RolloutOptions) -> Result<()> {
        let keeps_system =
            |id: &&NodeId| !plan_of(vms, id).and_then(|vm| vm.operation).is_some_and(Operation::makes_system);
        let machines = selection.moving().filter(keeps_system);
        let found = self.registry.vms.unrestorable(&selection.revision, machines, options.on_failure).await;
        let mistakes: Vec<_> = found.into_iter().take(MISTAKES_SHOWN).map(|(_, mistake)| mistake).collect();
        if mistakes.is_empty() { Ok(()) } else { Err(mistakes.into()) }
    }

    fn safeguards(
        &self,
        selection: &Selection,
        vms: &[VmPlan],
        sequence: &Sequence,
        options: RolloutOptions,
    ) -> Safeguards {
        let policy_of = |id: &NodeId| {
            let plan = plan_of(vms, id).filter(|plan| plan.operation.is_some());
            let change = plan.map(|plan| VmChange::of(plan.clone(), self.registry.vms.get(id).as_deref()));
            Policy::of(id, &selection.revision, RolloutKind::Apply, options.on_failure, change.as_ref())
        };
        let batched = sequence.batches.iter().flatten().map(|id| (id, policy_of(id)));
        let drained = sequence.at_once.iter().filter(|id| self.rollouts.drained_by(id).is_some());
        Safeguards::of(batched.chain(drained.map(|id| (id, Policy { post: policy_of(id).post, ..Policy::default() }))))
    }

    async fn dry_runs(&self, selection: &Selection, vms: &[VmPlan]) -> Result<BTreeMap<NodeId, Outcome>> {
        let is_new = |id: &NodeId| plan_of(vms, id).is_some_and(|vm| vm.operation.is_some() && vm.observed.is_none());
        let enrolled =
            selection.moving().filter(|id| self.registry.keys.is_accepted(id) && !is_new(id)).cloned().collect();
        let spec =
            JobSpec::new(Work::Run(Run::highstate(true)), selection.revision.snapshot, Some(limits::PREVIEW_TIME))?;
        let job = self.jobs.prepare(spec).await?;
        let mut states: BTreeMap<NodeId, Outcome> = self.jobs.clone().dispatch(job, enrolled).collect().await;
        for vm in vms.iter().filter(|vm| is_stopped(vm)) {
            if let Some(outcome) = states.get_mut(&vm.id) {
                *outcome = Outcome::Skipped("it is stopped, so its states are not previewed".into());
            }
        }
        Ok(states)
    }

    fn sequence_of(
        &self,
        selection: &Selection,
        vms: &[VmPlan],
        states: &BTreeMap<NodeId, Outcome>,
        may_change_meanwhile: &BTreeSet<&NodeId>,
        options: RolloutOptions,
    ) -> Sequence {
        // A mistake in `after` has been reported, and only `--force` gets past that.
        let order = Order::of(&selection.revision, || self.registry.known_ids(None)).unwrap_or_default();
        let shared = shared_state_ids(states);
        let candidate = |id: &NodeId| {
            let vm = plan_of(vms, id);
            let effect = match effect_on(id, vm, states.get(id), &shared, self.is_in_use(id), self.is_coming_up(id)) {
                Effect::Destroyed => Effect::Destroyed,
                _ if selection.stays(id) => return None,
                // What the dry run saw is no guide: an earlier rollout may get to the machine before this one starts.
                Effect::Unchanged if may_change_meanwhile.contains(id) => Effect::Changes([unknown_item()].into()),
                effect => effect,
            };
            Some(self.rollouts.candidate(id, effect, &selection.revision, &order))
        };
        let candidates: Vec<Candidate> = selection.machines.iter().filter_map(candidate).collect();
        sequence(&candidates, options.batch)
    }

    fn is_in_use(&self, id: &NodeId) -> bool {
        self.links.reach(id).is_some() || self.links.is_expected_back(id)
    }

    fn is_coming_up(&self, id: &NodeId) -> bool {
        let record = self.registry.vms.get(id);
        record.is_some_and(|record| record.awaited_since.is_some() || record.is_busy() || record.vm.spec.agentless)
    }
}

/// Covers what is to be changed, and not how far an unfinished operation has come.
pub(super) fn digest_of(parent: u64, snapshot: Option<Digest>, vms: &[VmPlan]) -> Digest {
    let intents = snapshot.into_iter().chain(vms.iter().filter_map(|vm| vm.intent));
    Digest::of(format!("{parent} {}", intents.map(|digest| digest.to_string()).collect::<String>()))
}

/// `vms` are sorted by name.
fn plan_of<'a>(vms: &'a [VmPlan], id: &NodeId) -> Option<&'a VmPlan> {
    vms.binary_search_by_key(&id, |vm| &vm.id).ok().map(|index| &vms[index])
}

fn is_stopped(vm: &VmPlan) -> bool {
    vm.observed.as_ref().is_some_and(|settings| !settings.running)
}

fn unknown_item() -> Item {
    Item { part: "(not previewed)".into(), name: String::new() }
}

/// The ids of the states that would change on more than one machine.
fn shared_state_ids(dry_runs: &BTreeMap<NodeId, Outcome>) -> HashSet<&str> {
    let mut first_machine: HashMap<&str, &NodeId> = HashMap::new();
    let mut shared = HashSet::new();
    for (machine, dry_run) in dry_runs {
        for result in dry_run.states().iter().filter(|result| result.changed() || result.failed()) {
            if *first_machine.entry(&result.id).or_insert(machine) != machine {
                shared.insert(result.id.as_str());
            }
        }
    }
    shared
}

/// A state that has the machine's own name in it is still the same state. In an id that other machines have too, the
/// name is there by chance, as `db` is in `mariadb`.
fn common_name(state_id: &str, machine: &NodeId, shared: &HashSet<&str>) -> String {
    if shared.contains(state_id) {
        return state_id.into();
    }
    state_id.replace(machine.as_str(), "").replace(machine.host(), "")
}

fn effect_on(
    id: &NodeId,
    vm: Option<&VmPlan>,
    dry_run: Option<&Outcome>,
    shared_states: &HashSet<&str>,
    is_in_use: bool,
    is_coming_up: bool,
) -> Effect {
    let mut items = BTreeSet::new();
    if let Some((vm, operation)) = vm.and_then(|vm| Some((vm, vm.operation?))) {
        match operation {
            Operation::Destroy => return Effect::Destroyed,
            Operation::Reinstall | Operation::Rebuild if vm.is_destructive() => return Effect::Restarts,
            Operation::Create | Operation::Rebuild | Operation::Import => return Effect::New,
            _ if is_stopped(vm) => return Effect::New,
            Operation::Reboot => return Effect::Restarts,
            _ => items.insert(Item { part: "(vm)".into(), name: String::new() }),
        };
        let changes = vm.changes.iter().filter(|change| change.impact != Impact::NeedsRebuild);
        items.extend(changes.map(|change| Item { part: "(vm)".into(), name: change.field.clone() }));
    }
    match dry_run {
        Some(Outcome::States(results)) => {
            for result in results.iter().filter(|result| result.changed() || result.failed()) {
                let name = format!("{} {}", result.function, common_name(&result.id, id, shared_states));
                items.insert(Item { part: result.sls.clone(), name });
            }
        }
        _ if is_in_use && !vm.is_some_and(is_stopped) => _ = items.insert(unknown_item()),
        _ if !items.is_empty() => {}
        _ if is_coming_up => return Effect::New,
        _ => return Effect::Offline,
    }
    if items.is_empty() { Effect::Unchanged } else { Effect::Changes(items) }
}
