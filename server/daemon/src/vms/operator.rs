//! Carries out recorded operations, one step at a time. A restart and a normal run take the same path.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_provision::providers::{Provider, ProviderError, StepInput};
use fleetd_provision::vm::{Operation, Step, Vm};
use fleetd_shared::digest::random_fraction;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use jiff::Timestamp;
use tokio::sync::Semaphore;

use super::{Progress, VmRecord, sites};
use crate::error::{Error, Result};
use crate::keys;
use crate::revision::Revision;
use crate::server::Server;

/// Failures in a row that may pass. With the pauses doubling, they span about a minute.
const RETRIES: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Operator {
    busy: Mutex<HashSet<NodeId>>,
    slots: Mutex<HashMap<String, Arc<Semaphore>>>,
    /// Held from choosing a vmid until it is recorded.
    reserving: tokio::sync::Mutex<()>,
    /// VMs that have fetched the agent, for the diagnosis of one that then stays silent.
    downloaded: Mutex<HashSet<NodeId>>,
}

impl Operator {
    pub fn note_download(&self, server: &Server, from: IpAddr) {
        let vms = server.vms.all().into_iter().filter(|(_, record)| record.vm.spec.address() == Some(from));
        lock(&self.downloaded).extend(vms.map(|(id, _)| id));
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
    if !lock(&server.operator.busy).insert(id.clone()) {
        return;
    }
    let slots = lock(&server.operator.slots)
        .entry(record.vm.spec.site.clone())
        .or_insert_with(|| Arc::new(Semaphore::new(limits::OPERATIONS_PER_SITE)))
        .clone();
    let (server, id) = (server.clone(), id.clone());
    tokio::spawn(async move {
        let slot = slots.acquire().await;
        if let Err(error) = operate(&server, &id).await {
            const STORE_PAUSE: Duration = Duration::from_secs(30);
            log::error!("the operation on {id} must wait: {error}");
            tokio::time::sleep(STORE_PAUSE).await;
        }
        drop(slot);
        lock(&server.operator.busy).remove(&id);
        // An operation that was recorded just now found this task still busy.
        wake(&server, &id);
    });
}

/// Fails only if the store does.
async fn operate(server: &Server, id: &NodeId) -> Result<()> {
    let (mut failures, mut ids_lost) = (0, 0);
    while let Some((record, progress)) = pending(server, id) {
        let reserving =
            if progress.step == Step::Reserve { Some(server.operator.reserving.lock().await) } else { None };
        let mut vm = record.vm.clone();
        let steps = progress.operation.steps();
        let next = match take(server, &mut vm, &progress).await? {
            Ok(()) => {
                failures = 0;
                steps
                    .iter()
                    .skip_while(|step| **step != progress.step)
                    .nth(1)
                    .map(|step| Progress { step: *step, ..progress.clone() })
            }
            Err(ProviderError::Transient(reason)) if failures < RETRIES => {
                log::info!("{id}: trying again after: {reason}");
                drop(reserving);
                tokio::time::sleep((FIRST_PAUSE * 2u32.pow(failures)).mul_f64(0.5 + random_fraction())).await;
                failures += 1;
                continue;
            }
            Err(ProviderError::IdTaken(_)) if vm.spec.vmid.is_none() && ids_lost < RETRIES => {
                ids_lost += 1;
                (vm.vmid, vm.uuid) = (None, None);
                Some(Progress { step: Step::Reserve, ..progress.clone() })
            }
            // The VM is gone and its token is spent. A node that was retired must not keep its name taken for ever.
            Err(error) if progress.step == Step::Unseed => {
                log::warn!("{id} is destroyed, but remove its snippets {}-* by hand: {error}", vm.instance);
                None
            }
            Err(error) => {
                log::warn!("{id}: {error}");
                Some(Progress { error: Some(error.to_string()), ..progress.clone() })
            }
        };
        advance(server, vm, &progress, next).await?;
    }
    Ok(())
}

/// What the step learned is always kept. The progress is not, if `destroy` has replaced the operation meanwhile.
async fn advance(server: &Server, vm: Vm, taken: &Progress, next: Option<Progress>) -> Result<()> {
    let id = vm.id.clone();
    if next.is_none() && taken.operation == Operation::Destroy {
        keys::forget(server, &id).await?;
        lock(&server.operator.downloaded).remove(&id);
        return Ok(server.vms.remove(&id).await?);
    }
    let is_awaited = next.is_none() && !vm.spec.agentless && server.links.ready(&id).is_none();
    let update = |record: &mut VmRecord| {
        record.vm = vm;
        record.prepared |=
            taken.step == Step::Prepare && next.as_ref().is_some_and(|next| next.step == Step::Configure);
        if record.progress.as_ref() == Some(taken) {
            record.progress = next;
            record.awaited_since = if is_awaited { Some(Timestamp::now()) } else { record.awaited_since };
        }
    };
    Ok(server.vms.update(&id, |slot| slot.as_mut().map(update)).await.map(drop)?)
}

/// The outer error is the store's.
async fn take(server: &Server, vm: &mut Vm, progress: &Progress) -> Result<Result<(), ProviderError>, Error> {
    let (revision, provider) = match provider_of(server, &vm.spec.site) {
        Ok(found) => found,
        Err(message) => return Ok(Err(ProviderError::Failed(message))),
    };
    let mut input = StepInput { dropped_tags: progress.dropped_tags.clone(), ..StepInput::default() };
    match progress.step {
        Step::Reserve => {
            let others =
                server.vms.all().into_iter().filter(|(id, record)| *id != vm.id && record.vm.spec.site == vm.spec.site);
            let declared = revision.fleet.machines.values().filter_map(|machine| machine.vm.as_ref()?.spec.vmid);
            input.reserved = others.filter_map(|(_, record)| record.vm.vmid).chain(declared).collect();
        }
        Step::Seed if !vm.spec.agentless => {
            let declared = &revision.fleet.settings.servers;
            let servers = if declared.is_empty() { &vec![server.config.listen.into()] } else { declared };
            input.invitation = Some(keys::invite_vm(server, &vm.id, servers, vm.spec.auto_accept).await?);
        }
        Step::Start => keys::start_token(server, &vm.id).await?,
        // Not before it has stopped: a VM that turns out to be protected must keep its key.
        Step::Remove => keys::retire(server, &vm.id).await?,
        _ => {}
    }
    Ok(provider.take(progress.step, vm, &input).await)
}

fn provider_of(server: &Server, site: &str) -> Result<(Arc<Revision>, Arc<dyn Provider>), String> {
    let revision = server.revisions.with_site(site).ok_or_else(|| format!("no revision declares the site {site}"))?;
    let provider =
        sites::provider(server, &revision, &revision.fleet.sites[site]).map_err(|mistake| mistake.one_line())?;
    Ok((revision, provider))
}
