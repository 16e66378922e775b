//! Carries out recorded operations, one step at a time. A restart and a normal run take the same path.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_provision::first_boot::{self, Invitation};
use fleetd_provision::providers::{ProviderError, StepInput};
use fleetd_provision::vm::{Operation, Power, Step, Vm};
use fleetd_shared::digest::random_fraction;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_sls::Secrets;
use jiff::Timestamp;
use tokio::sync::Semaphore;

use super::turns::Turns;
use super::{Progress, VmRecord, sites};
use crate::error::{Error, Result};
use crate::revision::Revision;
use crate::server::Server;
use crate::{jobs, keys};

/// Failures in a row that may pass. With the pauses doubling, they span about a minute.
const RETRIES: u32 = 8;
const STORE_PAUSE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Operator {
    busy: Mutex<HashSet<NodeId>>,
    sites: Mutex<HashMap<String, Arc<SiteLimits>>>,
    pub(super) turns: Turns,
    /// VMs that have fetched the agent, for the diagnosis of one that then stays silent.
    downloaded: Mutex<HashSet<NodeId>>,
    /// How many of each operation have ended, well or not.
    ended: Mutex<BTreeMap<(Operation, bool), u64>>,
}

struct SiteLimits {
    operations: Semaphore,
    /// Held while a template is built, and from choosing a guest's id until it is recorded.
    choosing: tokio::sync::Mutex<()>,
}

impl Operator {
    fn limits_of(&self, site: &str) -> Arc<SiteLimits> {
        let new = || SiteLimits {
            operations: Semaphore::new(limits::OPERATIONS_PER_SITE),
            choosing: tokio::sync::Mutex::default(),
        };
        lock(&self.sites).entry(site.into()).or_insert_with(|| Arc::new(new())).clone()
    }

    pub fn note_download(&self, server: &Server, from: IpAddr) {
        let vms = server.vms.all().into_iter().filter(|(_, record)| record.vm.spec.address() == Some(from));
        lock(&self.downloaded).extend(vms.map(|(id, _)| id));
    }

    pub fn ended(&self) -> BTreeMap<(Operation, bool), u64> {
        lock(&self.ended).clone()
    }

    pub fn has_downloaded(&self, id: &NodeId) -> bool {
        lock(&self.downloaded).contains(id)
    }
}

fn pending(server: &Server, id: &NodeId) -> Option<(Arc<VmRecord>, Progress)> {
    let record = server.vms.get(id)?;
    let progress = record.under_way()?.clone();
    Some((record, progress))
}

/// Sees to it that the VM's recorded operation is being carried out.
pub(super) fn wake(server: &Arc<Server>, id: &NodeId) {
    let Some((record, _)) = pending(server, id) else { return };
    if !server.cluster.leads() || !lock(&server.operator.busy).insert(id.clone()) {
        return;
    }
    let site = server.operator.limits_of(&record.vm.spec.site);
    let (server, id) = (server.clone(), id.clone());
    tokio::spawn(async move {
        let work = async {
            let _slot = site.operations.acquire().await;
            if let Err(error) = operate(&server, &id, &site).await {
                log::error!("the operation on {id} must wait: {error}");
                tokio::time::sleep(STORE_PAUSE).await;
            }
        };
        server.cluster.while_leading(work).await;
        lock(&server.operator.busy).remove(&id);
        // An operation that was recorded just now found this task still busy.
        wake(&server, &id);
    });
}

/// Fails only if the store does.
async fn operate(server: &Server, id: &NodeId, site: &SiteLimits) -> Result<()> {
    let (mut failures, mut ids_lost) = (0, 0);
    while let Some((record, progress)) = server.catch_up().await.map(|()| pending(server, id))? {
        let reserving =
            if matches!(progress.step, Step::Image | Step::Reserve) { Some(site.choosing.lock().await) } else { None };
        let mut vm = record.vm.clone();
        let next = match take(server, &mut vm, &progress).await? {
            Ok(()) => {
                failures = 0;
                progress.next()
            }
            Err(ProviderError::Transient(reason)) if failures < RETRIES => {
                log::info!("{id}: trying again after: {reason}");
                drop(reserving);
                tokio::time::sleep((FIRST_PAUSE * 2u32.pow(failures)).mul_f64(0.5 + random_fraction())).await;
                failures += 1;
                continue;
            }
            Err(ProviderError::IdTaken(_)) if vm.spec.guest_id.is_none() && ids_lost < RETRIES => {
                ids_lost += 1;
                (vm.guest_id, vm.uuid) = (None, None);
                Some(Progress { step: Step::Reserve, ..progress.clone() })
            }
            Err(error) => {
                log::warn!("{id}: {error}");
                let way_out =
                    format!("; the VM is gone, and `fleetd vm forget {id}` leaves its first-boot data where it is");
                let error = format!("{error}{}", if progress.step == Step::Unseed { &way_out } else { "" });
                Some(Progress { error: Some(error), ..progress.clone() })
            }
        };
        if next.as_ref().is_none_or(|next| next.error.is_some()) {
            *lock(&server.operator.ended).entry((progress.operation, next.is_none())).or_default() += 1;
        }
        advance(server, vm, &progress, next).await?;
    }
    Ok(())
}

/// What the step learned is always kept. The progress is not, if another operation has replaced it meanwhile.
async fn advance(server: &Server, vm: Vm, taken: &Progress, next: Option<Progress>) -> Result<()> {
    let id = vm.id.clone();
    let is_done = next
        .as_ref()
        .is_none_or(|next| next.error.is_none() && (next.step != Step::Reserve || taken.step == Step::Image));
    let power = taken.wanted(&vm.spec).power.filter(|_| is_done && taken.step == Step::Power);
    if is_done && (taken.step == Step::Stop || power == Some(Power::Stopped)) {
        jobs::hang_up(server, &id).await?;
    }
    if next.is_none() && taken.step == Step::Unseed {
        lock(&server.operator.downloaded).remove(&id);
        if taken.successor.is_none() {
            keys::forget(server, &id).await?;
            return Ok(server.vms.remove(&id).await?);
        }
    }
    let update = |record: &mut VmRecord| {
        let is_linked = server.reach(&id).is_some();
        // An apply may have recorded a new spec while it was being tidied.
        record.vm = Vm { spec: record.vm.spec.clone(), ..vm.clone() };
        record.prepared |= is_done && matches!(taken.step, Step::Prepare | Step::Mark);
        record.stopped = power.map_or(record.stopped, |power| power == Power::Stopped);
        match (&taken.successor, next.clone()) {
            _ if record.progress.as_ref() != Some(taken) => {}
            (Some(spec), None) => *record = record.succeeded_by((**spec).clone(), &taken.author),
            (None, None) if taken.operation != Operation::Tidy => {
                record.progress = None;
                record.awaited_since =
                    (!record.vm.spec.agentless && !record.stopped && !is_linked).then(Timestamp::now);
                if is_linked {
                    record.tidy();
                }
            }
            (_, next) => record.progress = next,
        }
        record.reprieve_disks();
    };
    Ok(server.vms.update(&id, |slot| slot.as_mut().map(update)).await.map(drop)?)
}

/// The outer error is the store's.
async fn take(server: &Server, vm: &mut Vm, progress: &Progress) -> Result<Result<(), ProviderError>, Error> {
    let (revision, provider) = match sites::current(server, &vm.spec.site) {
        Ok(found) => found,
        Err(message) => return Ok(Err(ProviderError::Failed(message))),
    };
    let mut input =
        StepInput { wanted: progress.wanted(&vm.spec), dropped: progress.dropped.clone(), ..StepInput::default() };
    // Its disks are about to be erased, so a clean shutdown would save nothing.
    input.force = matches!(progress.operation, Operation::Destroy | Operation::Rebuild);
    match progress.step {
        Step::Image | Step::Reserve => {
            let others =
                server.vms.all().into_iter().filter(|(id, record)| *id != vm.id && record.vm.spec.site == vm.spec.site);
            let declared = revision.fleet.machines.values().filter_map(|machine| machine.vm.as_ref()?.spec.guest_id);
            input.reserved = others.filter_map(|(_, record)| record.vm.guest_id).chain(declared).collect();
            let local = vm.spec.image.iter().chain(&vm.spec.installer).find(|image| image.url.is_none());
            input.image_file =
                local.and_then(|image| image.checksum.parse().ok()).map(|digest| server.store.files.local.path(digest));
        }
        Step::Seed => {
            input.invitation = invite(server, &revision, vm).await?;
            let uses_iso = revision.fleet.sites[&vm.spec.site].capabilities().uses_iso;
            match first_boot::user_data(&vm.spec.cloud_config, input.invitation.as_ref(), uses_iso, |name| {
                revision.vault.reveal(name).map_err(String::from)
            }) {
                Ok(user_data) => input.user_data = user_data,
                Err(message) => return Ok(Err(ProviderError::Failed(message))),
            }
        }
        Step::InstallAgent if !server.is_accepted(&vm.id) => {
            input.invitation = invite(server, &revision, vm).await?;
            keys::start_token(server, &vm.id, limits::TOKEN_LIFE).await?;
        }
        Step::Power if input.wanted.power == Some(Power::Running) => {
            let life = if vm.spec.installer.is_some() { limits::INSTALL_TIME } else { limits::TOKEN_LIFE };
            keys::start_token(server, &vm.id, life).await?;
        }
        // Not before it has stopped: a VM that turns out to be protected must keep its key.
        Step::Remove => keys::retire(server, &vm.id).await?,
        _ => {}
    }
    Ok(provider.take(progress.step, vm, &input).await)
}

async fn invite(server: &Server, revision: &Revision, vm: &Vm) -> Result<Option<Invitation>> {
    if vm.spec.agentless {
        return Ok(None);
    }
    let declared = &revision.fleet.settings.servers;
    let servers = if declared.is_empty() { &vec![server.config.listen.into()] } else { declared };
    // An operator who has rebuilt a machine that they had accepted has vouched for its successor.
    let replaces_a_key = server.keys.get(&vm.id).is_some_and(|enrolment| enrolment.has_heir);
    keys::invite_vm(server, &vm.id, servers, vm.spec.auto_accept || vm.spec.imported || replaces_a_key).await.map(Some)
}
