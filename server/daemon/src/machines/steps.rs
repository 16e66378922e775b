//! Takes the steps of a VM's recorded operation, one at a time. Each is safe to repeat.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_provision::first_boot::{self, Invitation};
use fleetd_provision::providers::{Provider, ProviderError, StepInput};
use fleetd_provision::vm::{Operation, Power, Source, Step, Vm, VmSpec};
use fleetd_shared::digest::random_fraction;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_sls::Secrets;
use jiff::Timestamp;
use tokio::sync::Semaphore;

use super::Machines;
use super::next::{Next, next};
use crate::error::Result;
use crate::revisions::Revision;
use crate::vms::{FirstBoot, Progress, VmRecord};

/// Failures in a row that may pass. With the pauses doubling, they span about a minute.
const RETRIES: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// What the leader keeps in memory about VM operations.
#[derive(Default)]
pub(crate) struct StepState {
    sites: Mutex<HashMap<String, Arc<SiteLimits>>>,
    /// VMs that have fetched the agent, for the diagnosis of one that then stays silent.
    downloaded: Mutex<HashSet<NodeId>>,
    /// How many of each operation have ended, well or not.
    ended: Mutex<BTreeMap<(Operation, bool), u64>>,
}

struct SiteLimits {
    operations: Semaphore,
    /// Held while a template is built, and from choosing a guest's id until it is recorded.
    choosing: tokio::sync::Mutex<()>,
    /// Held from reading which VMs a backup job has until the new list is written.
    registering: tokio::sync::Mutex<()>,
}

impl StepState {
    fn limits_of(&self, site: &str) -> Arc<SiteLimits> {
        let new = || SiteLimits {
            operations: Semaphore::new(limits::OPERATIONS_PER_SITE),
            choosing: tokio::sync::Mutex::default(),
            registering: tokio::sync::Mutex::default(),
        };
        lock(&self.sites).entry(site.into()).or_insert_with(|| Arc::new(new())).clone()
    }

    pub fn ended(&self) -> BTreeMap<(Operation, bool), u64> {
        lock(&self.ended).clone()
    }

    pub(super) fn has_downloaded(&self, id: &NodeId) -> bool {
        lock(&self.downloaded).contains(id)
    }
}

impl Machines {
    pub fn note_download(&self, from: IpAddr) {
        let vms = self.registry.vms.all().into_iter().filter(|(_, record)| record.vm.spec.address() == Some(from));
        lock(&self.steps.downloaded).extend(vms.map(|(id, _)| id));
    }

    /// The step that `next` asks for, by what all servers have stored.
    async fn due_step(&self, id: &NodeId) -> Result<Option<(Vm, Progress)>> {
        self.registry.revisions.catch_up().await?;
        let now = Timestamp::now();
        let view = self.own_view(id, now);
        let Some(record) = view.vm.as_ref().filter(|_| next(&view, now) == Next::VmStep) else { return Ok(None) };
        Ok(record.under_way().map(|progress| (record.vm.clone(), progress.clone())))
    }

    /// Goes on for as long as a step is next. It fails only if the store does.
    pub(super) async fn take_steps(&self, id: &NodeId) -> Result<()> {
        let Some(record) = self.registry.vms.get(id) else { return Ok(()) };
        let site = self.steps.limits_of(&record.vm.spec.site);
        let _slot = site.operations.acquire().await;
        let mut failures = 0;
        let mut ids_lost = 0;
        while let Some((mut vm, progress)) = self.due_step(id).await? {
            if progress.is_too_late(Timestamp::now()) {
                self.registry.vms.edit(id, VmRecord::give_up_restore).await?;
                continue;
            }
            let turn = match progress.step {
                Step::Image | Step::Reserve => Some(site.choosing.lock().await),
                Step::Register | Step::Deregister => Some(site.registering.lock().await),
                _ => None,
            };
            let taken = tokio::select! {
                taken = self.take_step(&mut vm, &progress) => taken?,
                () = self.until_forced(id), if !progress.is_forced() => continue,
            };
            let following = match taken {
                Ok(()) => {
                    failures = 0;
                    progress.next(&vm.spec)
                }
                Err(ProviderError::Transient(reason)) if failures < RETRIES => {
                    drop(turn);
                    log::info!("{id}: trying again after: {reason}");
                    self.registry.vms.edit(id, |record| record.retrying = Some(reason.to_string())).await?;
                    tokio::time::sleep((FIRST_PAUSE * 2u32.pow(failures)).mul_f64(0.5 + random_fraction())).await;
                    failures += 1;
                    continue;
                }
                Err(ProviderError::IdTaken(_)) if vm.spec.guest_id.is_none() && ids_lost < RETRIES => {
                    ids_lost += 1;
                    vm.guest_id = None;
                    vm.uuid = None;
                    Some(Progress { step: Step::Reserve, ..progress.clone() })
                }
                Err(error) => {
                    log::warn!("{id}: {error}");
                    self.start_if_left_off(&mut vm, &progress).await?;
                    Some(Progress { error: Some(failure_text(id, progress.step, &error)), ..progress.clone() })
                }
            };
            if following.as_ref().is_none_or(|following| following.error.is_some()) {
                *lock(&self.steps.ended).entry((progress.operation, following.is_none())).or_default() += 1;
            }
            self.record_step(vm, &progress, following).await?;
        }
        Ok(())
    }

    /// A container is shut down early for what it cannot take while it runs, and must not stay off because that failed.
    async fn start_if_left_off(&self, vm: &mut Vm, failed: &Progress) -> Result<()> {
        let is_before_stop = matches!(failed.step, Step::Configure | Step::Register | Step::Migrate);
        if vm.spec.container.is_some()
            && failed.operation == Operation::Reboot
            && is_before_stop
            && let Err(error) = self.take_step(vm, &Progress { step: Step::Power, ..failed.clone() }).await?
        {
            log::warn!("{} could not be started again: {error}", vm.id);
        }
        Ok(())
    }

    /// Ends when `--force` has replaced the operation, as it may while a guest is slow to shut down.
    async fn until_forced(&self, id: &NodeId) {
        let changed = self.registry.vms.watch();
        while !self.registry.vms.get(id).is_some_and(|record| record.under_way().is_some_and(|progress| progress.force))
        {
            changed.take().await;
        }
    }

    async fn record_step(&self, vm: Vm, taken: &Progress, following: Option<Progress>) -> Result<()> {
        let id = &vm.id;
        let step = TakenStep::new(&vm, taken, following);
        if step.has_switched_off() {
            self.jobs.disconnect(id).await?;
        }
        if step.following.is_none() && taken.step == Step::Unseed {
            lock(&self.steps.downloaded).remove(id);
            if taken.successor.is_none() {
                self.enrolments.forget(id).await?;
                return self.registry.vms.remove(id).await;
            }
        }
        self.registry
            .vms
            .edit(id, |record| step.record_in(record, self.links.reach(id).is_some(), Timestamp::now()))
            .await
    }

    /// The outer error is the store's.
    async fn take_step(&self, vm: &mut Vm, progress: &Progress) -> Result<Result<(), ProviderError>> {
        let (revision, provider) = match self.registry.vms.sites.current(&vm.spec.site) {
            Ok(found) => found,
            Err(message) => return Ok(Err(ProviderError::Failed(message))),
        };
        let mut successor = None;
        let vm = match &progress.successor {
            Some(spec) if progress.step == Step::Image => successor.insert(Vm::new(vm.id.clone(), (**spec).clone())),
            _ => vm,
        };
        let mut input = StepInput {
            wanted: progress.wanted(&vm.spec),
            dropped: progress.dropped.clone(),
            force: progress.is_forced(),
            destination: progress.destination.clone(),
            snapshot: progress.snapshot.clone().unwrap_or_default(),
            restarts: progress.operation == Operation::Reboot,
            node_agents: Some(self.node_agents(&revision, &vm.spec.site)),
            image_files: self.image_files(&vm.spec),
            ..StepInput::default()
        };
        match progress.step {
            Step::Image | Step::Reserve | Step::Clone => {
                input.reserved = self.registry.vms.reserved_ids(&revision, &vm.spec.site, Some(&vm.id));
            }
            step if vm.spec.first_boot_step() == Some(step) => {
                input.invitation = self.invite(&revision, vm).await?;
                let uses_iso = revision.fleet.sites[&vm.spec.site].capabilities().uses_iso;
                let reveal = |name: &str| revision.vault.reveal(name).map_err(String::from);
                vm.passwords = first_boot::password_digest(&vm.spec, &vm.instance, reveal);
                match first_boot::user_data(&vm.spec, input.invitation.as_ref(), uses_iso, reveal) {
                    Ok(user_data) => input.user_data = user_data,
                    Err(message) => return Ok(Err(ProviderError::Failed(message))),
                }
            }
            Step::InstallAgent if !self.registry.keys.is_accepted(&vm.id) => {
                input.invitation = self.invite(&revision, vm).await?;
                self.enrolments.start_token(&vm.id, limits::TOKEN_LIFE).await?;
            }
            Step::Power if input.wanted.power == Some(Power::Running) => {
                let life = if vm.spec.installer.is_some() { limits::INSTALL_TIME } else { limits::TOKEN_LIFE };
                self.enrolments.start_token(&vm.id, life).await?;
            }
            // Not before it has stopped: a VM that turns out to be protected must keep its key.
            Step::Remove | Step::Retire => self.enrolments.retire(&vm.id).await?,
            _ => {}
        }
        match provider.take(progress.step, vm, &input).await {
            Ok(()) => self.follow_up(&*provider, progress.step, vm, &input).await,
            failed => Ok(failed),
        }
    }

    /// What the server's own records need after a step. It is done again if the step is.
    async fn follow_up(
        &self,
        provider: &dyn Provider,
        step: Step,
        vm: &Vm,
        input: &StepInput,
    ) -> Result<Result<(), ProviderError>> {
        let (vms, name) = (&self.registry.vms, &input.snapshot.name);
        match step {
            Step::Snapshot => return self.note_snapshot(provider, vm, name).await,
            Step::DeleteSnapshot => vms.edit(&vm.id, |record| record.forget_snapshot(name)).await?,
            Step::Restore => {
                self.go_back_to(&vm.id, &input.snapshot).await?;
                vms.edit(&vm.id, |record| record.note_restore(name)).await?;
            }
            Step::Retire => _ = lock(&self.steps.downloaded).remove(&vm.id),
            _ => {}
        }
        Ok(Ok(()))
    }

    pub fn image_files(&self, spec: &VmSpec) -> BTreeMap<String, PathBuf> {
        let files = spec.images().filter(|image| matches!(image.source(), Source::File));
        files
            .filter_map(|image| Some((image.checksum.clone(), self.files.local.path(image.checksum.parse().ok()?))))
            .collect()
    }

    async fn invite(&self, revision: &Revision, vm: &Vm) -> Result<Option<Invitation>> {
        if vm.spec.agentless {
            return Ok(None);
        }
        // An operator who has rebuilt a machine that they had accepted has vouched for its successor.
        let replaces_a_key = self.registry.keys.get(&vm.id).is_some_and(|enrolment| enrolment.awaits_replacement);
        let auto_accept = vm.spec.auto_accept || vm.spec.imported || replaces_a_key;
        self.enrolments.invite_vm(&vm.id, &revision.fleet.settings.servers, auto_accept).await.map(Some)
    }
}

fn failure_text(id: &NodeId, step: Step, error: &ProviderError) -> String {
    match step {
        Step::Unseed => {
            format!("{error}; the VM is gone, and `fleetd vm forget {id}` leaves its first-boot data where it is")
        }
        _ => error.to_string(),
    }
}

/// A step that a provider has taken, with success or not. There is no I/O in what it does to the record.
pub(crate) struct TakenStep<'a> {
    /// With what the step learned.
    vm: &'a Vm,
    taken: &'a Progress,
    /// `None` once the operation has ended.
    following: Option<Progress>,
    has_succeeded: bool,
}

impl<'a> TakenStep<'a> {
    pub fn new(vm: &'a Vm, taken: &'a Progress, following: Option<Progress>) -> Self {
        let starts_over = |following: &Progress| following.step == Step::Reserve && taken.step != Step::Image;
        let has_succeeded =
            following.as_ref().is_none_or(|following| following.error.is_none() && !starts_over(following));
        Self { vm, taken, following, has_succeeded }
    }

    fn new_power(&self) -> Option<Power> {
        self.taken.wanted(&self.vm.spec).power.filter(|_| self.has_succeeded && self.taken.step == Step::Power)
    }

    pub fn has_switched_off(&self) -> bool {
        (self.has_succeeded && self.taken.step == Step::Stop) || self.new_power() == Some(Power::Stopped)
    }

    /// What the step learned is always kept. The progress is not, if another operation has replaced it meanwhile.
    pub fn record_in(&self, record: &mut VmRecord, is_linked: bool, now: Timestamp) {
        let taken = self.taken;
        // An apply may have recorded a new spec while it was being tidied.
        record.vm = self.vm.clone().with_spec(record.vm.spec.clone());
        record.retrying = None;
        record.prepared |= self.has_succeeded && matches!(taken.step, Step::Prepare | Step::Mark);
        if self.has_succeeded && taken.step == Step::Seed && !self.vm.spec.agentless && !self.vm.spec.lacks_cloud_init {
            record.first_boot = FirstBoot::Awaited;
        }
        record.stopped = self.new_power().map_or(record.stopped, |power| power == Power::Stopped);
        if self.has_switched_off() {
            record.pending_reboot.clear();
        }
        match (&taken.successor, self.following.clone()) {
            _ if record.progress.as_ref() != Some(taken) => {}
            (Some(spec), None) => *record = record.succeeded_by((**spec).clone(), taken),
            (None, None) if !taken.leaves_guest_alone() => {
                record.progress = None;
                record.awaited_since = (!record.vm.spec.agentless && !record.stopped && !is_linked).then_some(now);
                if is_linked {
                    record.tidy();
                }
            }
            (_, following) => record.progress = following,
        }
        record.keep_unerased_disks();
    }
}
