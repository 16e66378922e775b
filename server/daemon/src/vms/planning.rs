//! Gathers what the planner needs from the records and the sites.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use fleetd_provision::fleet::DeclaredVm;
use fleetd_provision::plan::{Applied, Observed, PlanOptions, Planner, Survey, VmPlan};
use fleetd_provision::providers::{Provider, ProviderError};
use fleetd_provision::vm::{Operation, Step};
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use futures_util::future::join_all;
use serde_json::json;

use super::protection::OwnMachine;
use super::{VmRecord, sites, unmanaged};
use crate::api::{NetworkPlan, Rollout};
use crate::error::Result;
use crate::revision::Revision;
use crate::server::Server;

const BUSY: &str = "fleetd is working on it; any other change to it needs a later apply";

/// A machine that is declared as a VM, recorded as one, or both.
struct Subject<'a> {
    id: &'a NodeId,
    declared: Option<&'a DeclaredVm>,
    record: Option<Arc<VmRecord>>,
}

#[derive(Default)]
pub(crate) struct Planned {
    /// One for each of the machines that is a VM, sorted by name.
    pub vms: Vec<VmPlan>,
    pub networks: Vec<NetworkPlan>,
    /// What keeps some sites out, while others go on.
    pub mistakes: Vec<Diagnostic>,
}

pub(crate) async fn plan(
    server: &Server,
    revision: &Arc<Revision>,
    machines: &[NodeId],
    rollout: &Rollout,
) -> Result<Planned> {
    let by_site = subjects(server, revision, machines, rollout);
    let surveys = join_all(by_site.iter().map(|(site, subjects)| survey(server, revision, site, subjects))).await;
    let judge = Judge {
        server,
        revision,
        records: server.vms.all().into_iter().map(|(_, record)| record).collect(),
        own: OwnMachine::read(),
        has_agent: !server.agent_binaries.list().await.is_empty(),
    };
    let (mut planned, mut addresses, mut misdeclared) = (Planned::default(), judge.addresses(), 0);
    for ((site, subjects), survey) in by_site.iter().zip(surveys) {
        let plans = survey.and_then(|(survey, networks)| {
            let plans = judge.site(&survey, &rollout.options, subjects, addresses.clone()).map_err(Blind::Mistakes)?;
            planned.networks.extend(networks.into_iter().map(|name| NetworkPlan { site: site.clone(), name }));
            Ok(plans)
        });
        let unknown = |reason: &str| subjects.iter().map(|subject| VmPlan::unknown(subject.id, site, reason)).collect();
        let plans: Vec<VmPlan> = match plans {
            Ok(plans) => plans,
            Err(Blind::Unreachable(reason)) => {
                planned
                    .mistakes
                    .extend(subjects.is_empty().then(|| Diagnostic::error(format!("the site {site}: {reason}"))));
                unknown(&reason)
            }
            Err(Blind::Mistakes(mistakes)) => {
                misdeclared += 1;
                planned.mistakes.extend(mistakes);
                unknown("its site is left out, for a mistake that is shown above")
            }
        };
        addresses.extend(
            plans.iter().flat_map(|plan| &plan.spec).flat_map(|spec| spec.addresses().map(|(address, _)| address)),
        );
        planned.vms.extend(plans);
    }
    planned.vms.sort_by(|a, b| a.id.cmp(&b.id));
    if misdeclared > 0 && misdeclared == by_site.len() { Err(planned.mistakes.into()) } else { Ok(planned) }
}

/// With no target, a site that only has networks to create is among them.
fn subjects<'a>(
    server: &Server,
    revision: &'a Revision,
    machines: &'a [NodeId],
    rollout: &Rollout,
) -> BTreeMap<String, Vec<Subject<'a>>> {
    let with_networks = revision
        .fleet
        .networks
        .values()
        .filter(|network| network.own.is_some())
        .filter_map(|network| network.site.clone());
    let is_asked = |site: &String| rollout.target.is_none() && rollout.site.as_ref().is_none_or(|only| only == site);
    let mut by_site: BTreeMap<_, Vec<_>> = with_networks.filter(is_asked).map(|site| (site, Vec::new())).collect();
    for id in machines {
        let (declared, record) =
            (revision.fleet.machines.get(id).and_then(|machine| machine.vm.as_ref()), server.vms.get(id));
        let record = record.filter(|record| record.holds_its_vm() || declared.is_none());
        if let Some(spec) = record.as_ref().map(|record| &record.vm.spec).or(declared.map(|declared| &declared.spec)) {
            by_site.entry(spec.site.clone()).or_default().push(Subject { id, declared, record });
        }
    }
    by_site
}

/// Holds a site's plans against what only the server knows.
struct Judge<'a> {
    server: &'a Server,
    revision: &'a Revision,
    records: Vec<Arc<VmRecord>>,
    own: OwnMachine,
    has_agent: bool,
}

impl Judge<'_> {
    /// Every address that is declared or applied.
    fn addresses(&self) -> HashSet<IpAddr> {
        let machines = || self.revision.fleet.machines.values();
        let specs = machines()
            .filter_map(|machine| Some(&machine.vm.as_ref()?.spec))
            .chain(self.records.iter().map(|record| &record.vm.spec));
        let of_vms = specs.flat_map(|spec| spec.addresses().map(|(address, _)| address));
        of_vms
            .chain(machines().filter_map(|machine| machine.address))
            .chain(self.own.addresses.iter().copied())
            .collect()
    }

    fn site(
        &self,
        survey: &Survey,
        options: &PlanOptions,
        subjects: &[Subject<'_>],
        addresses: HashSet<IpAddr>,
    ) -> Result<Vec<VmPlan>, Vec<Diagnostic>> {
        let mut planner = Planner::new(survey, options, addresses);
        let (mut plans, mut mistakes) = (Vec::new(), Vec::new());
        for subject in subjects {
            match self.vm(&mut planner, subject) {
                Ok(plan) => plans.extend(plan.map(|plan| with_intent(plan, subject.record.as_deref()))),
                Err(mistake) if mistakes.contains(&mistake) => {}
                Err(mistake) => mistakes.push(mistake),
            }
        }
        if mistakes.is_empty() { Ok(plans) } else { Err(mistakes) }
    }

    fn vm(
        &self,
        planner: &mut Planner<'_>,
        Subject { id, declared, record }: &Subject<'_>,
    ) -> Result<Option<VmPlan>, Diagnostic> {
        if let Some(record) = record.as_ref().filter(|record| {
            record.under_way().is_some_and(|progress| progress.operation.steps().contains(&Step::Remove))
        }) {
            return Ok(Some(VmPlan::idle(id, &record.vm.spec.site, Some(BUSY.into()))));
        }
        let objection = || self.own.objection(&record.as_ref()?.vm, Some(self.revision));
        let Some(declared) = declared else {
            let is_host = self.revision.fleet.machines.contains_key(*id);
            let kept = is_host.then(|| format!("it is now among `hosts`; `fleetd vm forget {id}` lets go of its VM"));
            return Ok(record.as_ref().map(|record| {
                match kept.or_else(|| Some(format!("it is no longer declared, but {}", objection()?))) {
                    None => planner.destroy(&record.vm),
                    note => VmPlan::idle(id, &record.vm.spec.site, note),
                }
            }));
        };
        let applied = record.as_ref().map(|record| Applied { vm: &record.vm, unfinished: record.unfinished() });
        let (plan, at) = (planner.plan(id, declared, applied)?, declared.place_of("name"));
        // A VM that comes into being between two requests of the survey looks like one that cannot be seen.
        if plan.unknown && record.as_ref().is_some_and(|record| record.is_busy()) {
            return Ok(Some(VmPlan::idle(id, &plan.site, Some(BUSY.into()))));
        }
        let is_made = matches!(plan.operation, Some(Operation::Create | Operation::Rebuild));
        let site = self.revision.fleet.sites.get(&plan.site);
        let downloads_agent = !declared.spec.agentless && site.is_none_or(|site| site.capabilities().downloads_agent);
        let holder =
            || self.records.iter().find(|other| other.vm.id != **id && other.vm.spec.address_clashes(&declared.spec));
        if let Some(objection) = (is_made && plan.is_destructive()).then(objection).flatten() {
            Err(at.explain(objection))
        } else if let Some(holder) = is_made.then(holder).flatten().map(|holder| &holder.vm.id) {
            let taken = declared.place_of("ip").error(format!("the VM {holder} still has this address"));
            Err(taken.hint(format!(
                "choose another, or run `fleetd destroy {holder}` first; `fleetd vm rename` gives a VM a new name"
            )))
        } else if is_made && record.is_none() && self.server.is_accepted(id) {
            Err(at
                .error(format!("a machine named {id} is already enrolled"))
                .hint(format!("move it to `hosts:`, or run `fleetd-key delete {id}`")))
        } else if is_made && downloads_agent && !self.has_agent {
            Err(Diagnostic::error(self.server.agent_binaries.none_found()))
        } else {
            Ok(Some(plan))
        }
    }
}

/// What is already under way is not this plan's doing, and may end at any moment.
fn with_intent(plan: VmPlan, record: Option<&VmRecord>) -> VmPlan {
    let operation = plan.operation.filter(|_| !record.is_some_and(VmRecord::is_busy));
    let instance = record.map(|record| &record.vm.instance);
    VmPlan {
        intent: operation
            .map(|operation| Digest::of(json!([plan.id, operation, plan.spec, instance, plan.changes]).to_string())),
        ..plan
    }
}

/// Why a site has no plan.
enum Blind {
    Mistakes(Vec<Diagnostic>),
    Unreachable(String),
}

/// With the networks that are missing.
async fn survey(
    server: &Server,
    working_copy: &Arc<Revision>,
    name: &str,
    subjects: &[Subject<'_>],
) -> Result<(Survey, Vec<String>), Blind> {
    let revision = Some(working_copy.clone())
        .filter(|revision| revision.fleet.sites.contains_key(name))
        .or_else(|| server.revisions.with_site(name));
    let revision = revision.ok_or_else(|| Blind::Unreachable(format!("no revision declares the site {name}")))?;
    let site = &revision.fleet.sites[name];
    let provider = sites::provider(server, &revision, name).map_err(|mistake| Blind::Mistakes(vec![mistake]))?;
    let look = async {
        let vms: Vec<_> = subjects.iter().filter_map(|subject| Some(&subject.record.as_ref()?.vm)).collect();
        let templates = subjects.iter().filter_map(|subject| subject.declared?.spec.template.as_deref()).collect();
        let mut survey = provider.survey(&vms, &templates).await?;
        look_at_imports(server, &*provider, subjects, &mut survey).await?;
        let wanted = working_copy.fleet.own_networks(name);
        Ok((survey, if wanted.is_empty() { Vec::new() } else { provider.networks(&wanted, false).await? }))
    };
    look.await.map_err(|error| match error {
        ProviderError::Misconfigured { setting, problem } => Blind::Mistakes(vec![site.locate(setting, problem)]),
        other => Blind::Unreachable(other.to_string()),
    })
}

async fn look_at_imports(
    server: &Server,
    provider: &dyn Provider,
    subjects: &[Subject<'_>],
    survey: &mut Survey,
) -> Result<(), ProviderError> {
    for Subject { id, declared, .. } in subjects.iter().filter(|subject| subject.record.is_none()) {
        let Some(spec) = declared.map(|declared| &declared.spec).filter(|spec| spec.imported) else { continue };
        let free = unmanaged::in_survey(server, &spec.site, survey);
        let Some(guest) = free.iter().find(|guest| guest.is_declared_as(spec)) else { continue };
        let settings = provider.inspect(guest).await?;
        let observed =
            unmanaged::obstacle(server, &settings).map_or(Observed::Present(Box::new(settings)), Observed::Unknown);
        survey.vms.insert((*id).clone(), observed);
    }
    Ok(())
}

/// Gives the reason for each site where that failed.
pub(crate) async fn create_networks(
    server: &Server,
    revision: &Revision,
    networks: &[NetworkPlan],
) -> BTreeMap<String, String> {
    let create = async |name: &String| {
        let provider = sites::provider(server, revision, name).map_err(|mistake| mistake.one_line())?;
        provider.networks(&revision.fleet.own_networks(name), true).await.map_err(|error| error.to_string())
    };
    let names: Vec<&String> =
        revision.fleet.sites.keys().filter(|name| networks.iter().any(|network| network.site == **name)).collect();
    let outcomes = join_all(names.iter().map(|name| create(name))).await;
    names.into_iter().zip(outcomes).filter_map(|(name, outcome)| Some((name.clone(), outcome.err()?))).collect()
}
