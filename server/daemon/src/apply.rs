//! `plan`, `publish` and `apply`. Each checks the whole request before it changes anything.

use std::collections::BTreeMap;
use std::sync::Arc;

use fleetd_provision::plan::VmPlan;
use fleetd_provision::vm::Family;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::Call;
use fleetd_shared::text::{counted, did_you_mean};
use fleetd_shared::{JsonMap, limits};
use futures_util::StreamExt;
use futures_util::future::join_all;

use crate::api::words::vm_change;
use crate::api::{Action, ApplyRequest, Caller, Outcome, Plan, Published, Rollout};
use crate::check::{Findings, sample_grains};
use crate::error::{Error, Result};
use crate::jobs::{self, Job, Order};
use crate::revision::Revision;
use crate::server::Server;
use crate::vms::{self, Planned};
use crate::{overrides, playbooks};

/// A working copy that has passed its checks, and the machines that it is for.
struct Checked {
    revision: Arc<Revision>,
    machines: Vec<NodeId>,
    warnings: Vec<Diagnostic>,
}

pub(crate) async fn plan(server: Arc<Server>, rollout: Rollout, caller: Caller) -> Result<Plan> {
    let Checked { revision, machines, mut warnings } = check(&server, &rollout, &caller).await?;
    let Planned { vms, networks, mistakes } = vms::plan(&server, &revision, &machines, &rollout).await?;
    let left_out = !mistakes.is_empty();
    warnings.retain(|warning| mistakes.iter().all(|mistake| mistake.message != warning.message));
    warnings.extend(mistakes);
    let is_new = |id: &NodeId| vms.iter().any(|vm| vm.id == *id && vm.operation.is_some() && vm.observed.is_none());
    let enrolled = machines.iter().filter(|id| server.is_accepted(id) && !is_new(id)).cloned().collect();
    let playbooks = playbooks::due(&server, &revision, &machines, &vms);
    // A dry run executes `unless` and `onlyif`, so it belongs in the log.
    server.audit.record(&caller, Action::Plan, scope(&rollout), "").await;
    let call = Call { kwargs: JsonMap::from_iter([("test".into(), true.into())]), ..Call::new("state.highstate") };
    let order = Order {
        call,
        snapshot: Some(rollout.snapshot),
        timeout: Some(limits::PREVIEW_TIME),
        batch: None,
        agents: BTreeMap::new(),
    };
    let job = Job::prepare(&server, order).await?;
    let mut states: BTreeMap<_, _> = jobs::dispatch(server, enrolled, job).collect().await;
    for vm in vms.iter().filter(|vm| vm.observed.as_ref().is_some_and(|settings| !settings.running)) {
        states
            .entry(vm.id.clone())
            .and_modify(|it| *it = Outcome::Skipped("it is stopped, so its states are not previewed".into()));
    }
    Ok(Plan { machines, digest: Plan::digest_of(&vms), vms, networks, playbooks, states, warnings, left_out })
}

pub(crate) async fn publish(server: Arc<Server>, rollout: Rollout, caller: Caller) -> Result<Published> {
    let _turn = server.apply_lock(limits::PREVIEW_TIME).await?;
    let checked = check(&server, &rollout, &caller).await?;
    let revision = move_machines(&server, rollout, &checked.machines, &caller, Action::Publish).await?;
    Ok(Published { revision, machines: checked.machines, warnings: checked.warnings, blocked: BTreeMap::new() })
}

/// Records what is to be done, and returns. The links and the VM operator do the work.
pub(crate) async fn apply(
    server: Arc<Server>,
    ApplyRequest { rollout, plan, destroy, newest }: ApplyRequest,
    caller: Caller,
) -> Result<Published> {
    let Checked { revision, machines, warnings } = check(&server, &rollout, &caller).await?;
    let sites = machines.iter().filter_map(|id| server.site_of(id, Some(&revision))).collect();
    let _sites = vms::turns::take(&server, sites, &caller.name).await?;
    let busy = vms::busy(&server);
    let Planned { vms, networks, .. } = vms::plan(&server, &revision, &machines, &rollout).await?;
    if Plan::digest_of(&vms) != plan {
        return Err(Error::Conflict("the VMs have changed since this plan was made; make a new plan".into()));
    }
    let confirmed = vms.into_iter().map(|vm| if destroy.contains(&vm.id) { vm } else { vm.spared() });
    let mut vms = vms::without_busy(confirmed.collect(), &busy)?;
    let blocked = vms::create_networks(&server, &revision, &networks).await;
    vms.retain(|vm| !blocked.contains_key(&vm.site));

    let _turn = server.apply_lock(limits::PREVIEW_TIME).await?;
    if let Some(newer) = server.revisions.newest().filter(|it| newest.is_some_and(|expected| expected != it.number)) {
        return Err(Error::Conflict(format!(
            "{} has since published revision {}; make a new plan",
            newer.author, newer.number
        )));
    }
    let revision = move_machines(&server, rollout, &machines, &caller, Action::Apply).await?;
    let operations: Vec<_> = vms.iter().filter(|vm| vm.operation.is_some()).map(operation).collect();
    vms::begin(&server, vms, revision, &caller.name).await?;
    join_all(operations.iter().map(|(action, id, what)| server.audit.record(&caller, *action, id, what))).await;
    server.take_up_revisions().await?;
    Ok(Published { revision, machines, warnings, blocked })
}

fn operation(vm: &VmPlan) -> (Action, NodeId, String) {
    let action = if vm.is_destructive() { Action::Destroy } else { Action::Vm };
    (action, vm.id.clone(), format!("{}, on {}", vm_change(vm).1, vm.site))
}

fn scope(Rollout { target, site, .. }: &Rollout) -> String {
    let site = site.as_ref().map(|site| format!(" on {site}")).unwrap_or_default();
    format!("{}{site}", target.as_deref().unwrap_or("every machine"))
}

async fn move_machines(
    server: &Server,
    rollout: Rollout,
    machines: &[NodeId],
    caller: &Caller,
    action: Action,
) -> Result<u64> {
    let (scope, only) = (scope(&rollout), (rollout.target.is_some() || rollout.site.is_some()).then_some(machines));
    let run = action == Action::Apply;
    let revision = server.revisions.publish(rollout.snapshot, &caller.name, rollout.commit, only, run).await?;
    let detail = format!("revision {revision}, to {}", counted(machines.len(), "machine"));
    server.audit.record(caller, action, scope, detail).await;
    server.take_up_revisions().await?;
    server.revisions.trim().await.map(|()| revision)
}

async fn check(server: &Arc<Server>, rollout: &Rollout, caller: &Caller) -> Result<Checked> {
    vms::credentials::guard(server, caller, Some(rollout.snapshot)).await?;
    let revision = server.revisions.open(rollout.snapshot).await?;
    if !rollout.force {
        server.revisions.refuse_other_fleet(&revision)?;
    }
    let machines = select(server, &revision, rollout)?;
    let is_whole_fleet = rollout.target.is_none() && rollout.site.is_none();
    let replaced = server.revisions.loaded().replaced_by_change(&machines, is_whole_fleet);
    overrides::refuse_forgotten(&replaced, &revision, &rollout.drop_vars)?;

    let _slot = server.compiling.acquire().await;
    let (server, compiled, ids) = (server.clone(), revision.clone(), machines.clone());
    let find = move || {
        let mut findings = Findings::default();
        findings.passwords(&compiled);
        findings.schedules(&compiled);
        for id in &ids {
            let declared = compiled.fleet.machines.get(id);
            let claimed = server.facts.get(id).map(|facts| facts.grains());
            let family = match (declared, &claimed) {
                (Some(machine), _) if machine.agentless => continue,
                (_, Some(grains)) if grains.get("os_family").is_some_and(|family| family == "RedHat") => Family::Redhat,
                (_, Some(_)) => Family::Debian,
                (Some(machine), None) => machine.family,
                (None, None) => continue,
            };
            let sample = || server.subject(id, &compiled, sample_grains(&compiled, id, family));
            match claimed {
                Some(grains) => findings.compile_claimed(&compiled, &server.subject(id, &compiled, grains), sample),
                None => findings.compile(&compiled, &sample()),
            }
        }
        findings.into_diagnostics(&compiled)
    };
    let mut diagnostics = tokio::task::spawn_blocking(find).await?;
    if diagnostics.iter().any(Diagnostic::is_error) && !rollout.force {
        return Err(diagnostics.into());
    }
    // A site's mistake stops only that site, when it is planned.
    let mut of_sites = Findings::default();
    of_sites.sites(&revision);
    diagnostics.extend(of_sites.into_diagnostics(&revision));
    Ok(Checked { revision, machines, warnings: diagnostics.into_iter().map(Diagnostic::into_warning).collect() })
}

fn select(server: &Server, revision: &Arc<Revision>, rollout: &Rollout) -> Result<Vec<NodeId>> {
    if rollout.options.rebuild && rollout.target.as_ref().is_none_or(|target| !target.starts_with("L@")) {
        return Err(Error::Invalid("a rebuild takes a list of names, like L@a,b".into()));
    }
    let mut machines: Vec<NodeId> = server.known_ids(Some(revision)).into_iter().collect();
    if let Some(site) = &rollout.site {
        if !revision.fleet.sites.contains_key(site) {
            return Err(Error::Invalid(format!(
                "there is no site `{site}`; {}",
                did_you_mean(site, revision.fleet.sites.keys())
            )));
        }
        machines.retain(|id| server.site_of(id, Some(revision)).as_ref() == Some(site));
    }
    if let Some(target) = &rollout.target {
        machines =
            server.select_some(machines, target, &server.parse_target(target, Some(revision))?, Some(revision))?;
    }
    Ok(machines)
}
