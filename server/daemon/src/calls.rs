//! `call`, `run`, `upgrade-agents` and `reboot`. A call goes to all its machines at once, or in batches as a rollout.

mod stored;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::Call;
use fleetd_shared::text::{abridge, counted};
use fleetd_store::ServerId;
use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::sync::mpsc;

use crate::api::{
    Action, CallEvent, CallRequest, Caller, Cause, JobInfo, MemberState, Outcome, Reboot, RebootRequest,
    RolloutDetails, RolloutId, RolloutKind, RolloutMember, RolloutOptions, RolloutState, Safeguards, Sequence,
};
use crate::audit::Audit;
use crate::deploy::overrides;
use crate::error::{Error, Result};
use crate::jobs::{Job, JobSpec, Jobs, Work, shown_arguments};
use crate::links::Links;
use crate::registry::Registry;
use crate::rollouts::{Effect, Item, Member, Policy, Rollout, Rollouts};
use crate::scopes::Scopes;
use crate::vms::VmChange;

const EVENTS_QUEUED: usize = 1024;
/// A reader that takes no event for this long gets no more.
const STALL_TIME: Duration = Duration::from_secs(600);
/// Of the command in a rollout's message. Its job has the whole.
const MESSAGE_LENGTH: usize = 500;

/// Turns what operators and schedules ask for into jobs and rollouts.
pub(crate) struct Calls {
    pub registry: Arc<Registry>,
    pub scopes: Arc<Scopes>,
    pub links: Arc<Links>,
    pub jobs: Arc<Jobs>,
    pub rollouts: Arc<Rollouts>,
    pub audit: Arc<Audit>,
    pub this_server: ServerId,
}

impl Calls {
    /// It runs to its end even if nobody reads the events.
    pub async fn call(
        self: Arc<Self>,
        request: CallRequest,
        cause: Cause,
        caller: &Caller,
    ) -> Result<mpsc::Receiver<CallEvent>> {
        let (mut job, targets) = self.prepare(&request, caller).await?;
        let arguments = self.masked_arguments(&request.call, &job, &targets);
        let kind = match job.spec.work {
            Work::UpgradeAgent { .. } => Some(RolloutKind::Upgrade),
            _ => (job.spec.work.is_job() && request.options.batch.is_some()).then_some(RolloutKind::Call),
        };
        let rollout = match kind {
            Some(kind) => Some(self.rollouts.draft(kind, &request.target, caller).await?),
            None => None,
        };
        let rollout_id = rollout.as_ref().map(|rollout| rollout.info.id);
        let function = &request.call.function;
        if job.spec.work.is_job() {
            let info = JobInfo::begin(
                self.jobs.next_id(),
                function,
                &abridge(&request.target, limits::CALL_TEXT),
                &caller.name,
            );
            let info = JobInfo {
                cause,
                rollout: rollout_id,
                arguments: abridge(&arguments, limits::CALL_TEXT).into(),
                ..info
            };
            self.jobs.put_on_record(&mut job, info, targets.clone()).await?;
        }
        if !matches!(job.spec.work, Work::Ping) {
            let id = job.id().map(|id| format!("job {id}, ")).unwrap_or_default();
            self.audit
                .record_on(
                    &targets,
                    caller,
                    Action::Run,
                    &request.target,
                    format!("{id}{function} {arguments}").trim_end(),
                )
                .await;
        }

        let (events, receiver) = mpsc::channel(EVENTS_QUEUED);
        let differs = |id: &NodeId| {
            let own = self.registry.revisions.of_or_empty(id);
            job.working_copy.as_ref().is_some_and(|working_copy| !working_copy.has_same_files(&own))
        };
        let working_copy_differs = targets.iter().any(differs);
        let started = CallEvent::Started {
            job: job.id().cloned(),
            rollout: rollout_id,
            targets: targets.clone(),
            working_copy_differs,
        };
        let _ = events.try_send(started);
        if let Some(id) = job.id().filter(|_| request.live) {
            self.jobs.watch(id, &events);
        }
        match rollout {
            None => drop(tokio::spawn(report_all(self.clone().answers(job, targets), events))),
            Some(mut rollout) => {
                let id = rollout.info.id;
                rollout.info.message =
                    Some(abridge(format!("{function} {arguments}").trim_end(), MESSAGE_LENGTH).into());
                self.start_in_batches(rollout, &job, targets, request.options).await?;
                tokio::spawn(async move { self.follow(id, events).await });
            }
        }
        Ok(receiver)
    }

    async fn prepare(&self, request: &CallRequest, caller: &Caller) -> Result<(Job, Vec<NodeId>)> {
        request.options.check_without_undo()?;
        self.registry.vms.sites.guard_credentials(caller, request.snapshot).await?;
        let work = Work::parse(request.call.clone()).map_err(Error::Invalid)?;
        let mut spec = JobSpec::new(work, request.snapshot, request.timeout_ms.map(Duration::from_millis))?;
        spec.watched_on = request.live.then_some(self.this_server);
        spec.scope = caller.scope.clone();
        let job = self.jobs.prepare(spec).await?;
        let working_copy = job.working_copy.as_ref();
        if let Some(working_copy) = working_copy {
            self.scopes.guard(working_copy, caller).await?;
        }
        if let (Some(working_copy), Work::Run(_), false) = (working_copy, &job.spec.work, request.force) {
            self.registry.revisions.refuse_other_fleet(working_copy)?;
        }
        let target = self.registry.parse_target(&request.target, working_copy)?;
        let scope = working_copy.map_or(caller.scope(), |working_copy| working_copy.scope.as_ref());
        let accepted = self.registry.only_in_scope(scope, self.registry.keys.accepted_ids());
        let targets = self.registry.select(accepted, &target, working_copy);
        if targets.is_empty() {
            return Err(Error::invalid(
                format!("no accepted machine matches `{}`", request.target),
                "see `fleetd-key list`",
            ));
        }
        if let (Some(working_copy), Work::Run(_)) = (working_copy, &job.spec.work) {
            let in_use = self.registry.revisions.loaded().replaced_by_change(&targets, false);
            overrides::refuse_forgotten(&in_use, working_copy, &request.drop_vars)?;
        }
        Ok((job, targets))
    }

    fn masked_arguments(&self, call: &Call, job: &Job, targets: &[NodeId]) -> String {
        let mut arguments = shown_arguments(call);
        let revisions =
            targets.iter().map(|id| self.registry.revisions.of_or_empty(id)).chain(job.working_copy.clone());
        revisions.for_each(|revision| revision.vault.mask(&mut arguments));
        arguments
    }

    /// A machine that is offline is reported at once, and stops no batch.
    async fn start_in_batches(
        &self,
        mut rollout: Rollout,
        job: &Job,
        targets: Vec<NodeId>,
        options: RolloutOptions,
    ) -> Result<()> {
        rollout.info.job = job.id().cloned();
        rollout.job_restarts = matches!(job.spec.work, Work::Reboot(_));
        let same_command = Effect::Changes([Item { part: String::new(), name: String::new() }].into());
        let sequence = self.rollouts.sequence_of(&targets, options, |id| match self.links.reach(id) {
            Some(_) => same_command.clone(),
            None if self.links.is_expected_back(id) => same_command.clone(),
            None => Effect::Offline,
        });
        join_all(sequence.last.iter().map(|id| self.jobs.pass_over_offline(job, id))).await;
        rollout.members.extend(sequence.last.iter().map(|id| (id.clone(), Member::offline())));
        let kind = rollout.info.kind;
        rollout.arrange(&sequence, |id| Some(self.member(id, kind, options, None)));
        self.rollouts.add(rollout).await
    }

    fn member(&self, id: &NodeId, kind: RolloutKind, options: RolloutOptions, vm: Option<VmChange>) -> Member {
        self.rollouts.member(id, kind, &self.registry.revisions.of_or_empty(id), options, vm)
    }

    /// Reports each machine's outcome, by what is stored, since another server may be driving the rollout.
    async fn follow(&self, id: RolloutId, events: mpsc::Sender<CallEvent>) -> Option<()> {
        let mut changes = self.rollouts.subscribe();
        let mut reported = BTreeSet::new();
        loop {
            let looked = tokio::time::Instant::now();
            let is_over = !self.rollouts.is_open(id);
            let RolloutDetails { rollout, machines, .. } = self.rollouts.details(id).await.ok()?;
            for member in machines {
                let has_outcome = match member.state {
                    MemberState::Waiting | MemberState::Starting | MemberState::Running => false,
                    MemberState::Skipped => is_over,
                    _ => true,
                };
                if has_outcome && reported.insert(member.id.clone()) {
                    let outcome = self.outcome_of(rollout.job.as_ref()?, &member).await;
                    events.send_timeout(CallEvent::Returned { id: member.id, outcome }, STALL_TIME).await.ok()?;
                }
            }
            if is_over && rollout.state != RolloutState::Succeeded {
                events.send_timeout(CallEvent::Stopped(Box::new(rollout)), STALL_TIME).await.ok()?;
            }
            if is_over {
                return None;
            }
            tokio::time::sleep(looked.elapsed().min(Duration::from_secs(1))).await;
            tokio::select! {
                changed = changes.changed() => changed.ok()?,
                () = events.closed() => return None,
            }
        }
    }

    async fn outcome_of(&self, job: &JobId, member: &RolloutMember) -> Outcome {
        match self.jobs.records.result(job, &member.id).await {
            Ok(Some(outcome)) => outcome,
            Ok(None) => {
                Outcome::NoAnswer(member.detail.clone().unwrap_or_else(|| "its result is still awaited".into()))
            }
            Err(error) => Outcome::NoAnswer(format!("its result cannot be read: {error}")),
        }
    }

    pub async fn cancel(&self, id: &JobId, caller: &Caller) -> Result<JobInfo> {
        let machines = self.jobs.machines_of(id).await?;
        if !machines.iter().all(|machine| self.registry.is_in_scope(caller.scope(), machine)) {
            caller.require_no_scope("ending a job of other machines")?;
        }
        let job = self.jobs.cancel(id).await?;
        self.audit.record_on(&machines, caller, Action::Cancel, &job.target, format!("job {id}")).await;
        Ok(job)
    }

    /// A VM is restarted by its hypervisor, which also makes the changes that wait for that. Any other machine is
    /// restarted by its agent.
    pub async fn reboot(&self, request: RebootRequest, caller: &Caller) -> Result<Reboot> {
        request.options.check_without_undo()?;
        let registry = &self.registry;
        let target = registry.parse_target(&request.target, None)?;
        let known = registry.only_in_scope(caller.scope(), registry.known_ids(None));
        let matched = registry.select_some(known, &request.target, &target, None)?;
        let is_up = |id: &NodeId| {
            let runs_without_agent =
                registry.vms.get(id).is_some_and(|record| record.vm.spec.agentless && !record.stopped);
            self.links.reach(id).is_some() || runs_without_agent
        };
        let sequence = self
            .rollouts
            .sequence_of(&matched, request.options, |id| if is_up(id) { Effect::Restarts } else { Effect::Offline });
        let machines: Vec<NodeId> = matched.into_iter().filter(|id| sequence.last.binary_search(id).is_err()).collect();
        if machines.is_empty() {
            return Err(Error::conflict(
                format!("no machine that matches `{}` is up", request.target),
                "see `fleetd status`",
            ));
        }
        let shown = request.machines.as_ref().map(|_| &request.nodes);
        let nodes = self.rollouts.nodes.confirm(&machines, |_| true, shown).await?;
        let policy_of = |id| Policy {
            node: nodes.get(id).cloned(),
            ..*self.member(id, RolloutKind::Reboot, request.options, None).policy
        };
        let safeguards = Safeguards::of(machines.iter().map(|id| (id, policy_of(id))));
        let Sequence { batches, last: offline, .. } = sequence;
        let batches = self.rollouts.nodes.put_in_order(&batches, &nodes);
        let mut answer = Reboot { machines, batches, offline, safeguards, rollout: None };
        match &request.machines {
            None => {}
            Some(confirmed) if *confirmed == answer.machines => {
                answer.rollout = Some(self.start_reboot(&request, &answer, caller).await?)
            }
            Some(_) => return Err(Error::conflict("the machines have changed meanwhile", "run `fleetd reboot` again")),
        }
        Ok(answer)
    }

    async fn start_reboot(&self, request: &RebootRequest, shown: &Reboot, caller: &Caller) -> Result<RolloutId> {
        let mut rollout = self.rollouts.draft(RolloutKind::Reboot, &request.target, caller).await?;
        let id = rollout.info.id;
        let sequence = Sequence { batches: shown.batches.clone(), ..Sequence::default() };
        rollout.arrange(&sequence, |machine| {
            let restart = self.registry.vms.get(machine).map(|record| VmChange::restart(&record));
            let mut member = self.member(machine, RolloutKind::Reboot, request.options, restart);
            member.policy.node = shown.safeguards.nodes.get(machine).cloned();
            Some(member)
        });
        let call = Call::new("system.reboot");
        let mut job = self.jobs.prepare(JobSpec::new(Work::Reboot(call.clone()), None, None)?).await?;
        let hosts: Vec<NodeId> =
            rollout.members.iter().filter(|(_, it)| !it.has_vm_operation).map(|(id, _)| id.clone()).collect();
        if !hosts.is_empty() {
            let info = JobInfo::begin(self.jobs.next_id(), &call.function, &rollout.info.target, &caller.name);
            self.jobs.put_on_record(&mut job, JobInfo { rollout: Some(id), ..info }, hosts).await?;
            rollout.info.job = job.id().cloned();
            rollout.job_restarts = true;
        }
        self.rollouts.add(rollout).await?;
        let detail = format!("{}, in rollout {id}", counted(shown.machines.len(), "machine"));
        self.audit.record_on(&shown.machines, caller, Action::Reboot, &request.target, detail).await;
        Ok(id)
    }
}

async fn report_all(answers: impl futures_util::Stream<Item = CallEvent>, events: mpsc::Sender<CallEvent>) {
    let mut answers = std::pin::pin!(answers);
    let mut reader = Some(events);
    while let Some(answer) = answers.next().await {
        if let Some(events) = &reader
            && events.send_timeout(answer, STALL_TIME).await.is_err()
        {
            reader = None;
        }
    }
}
