//! Gathers what the planner needs from the records and the sites.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use fleetd_provision::fleet::{DeclaredVm, OnFailure};
use fleetd_provision::plan::{Applied, Observed, PlanOptions, Planner, Survey, VmPlan};
use fleetd_provision::providers::{Provider, ProviderError};
use fleetd_provision::vm::{GuestKind, Operation, VmSpec};
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use futures_util::future::join_all;
use serde_json::json;

use super::protection::OwnMachine;
use super::{VmRecord, Vms};
use crate::api::{Change, NetworkPlan};
use crate::error::Result;
use crate::revisions::Revision;

const BUSY: &str = "fleetd is working on it; any other change to it needs a later apply";

/// A machine that is declared as a VM, recorded as one, or both.
struct Subject<'a> {
    id: &'a NodeId,
    declared: Option<&'a DeclaredVm>,
    record: Option<Arc<VmRecord>>,
}

impl Subject<'_> {
    fn kind(&self) -> GuestKind {
        let recorded = self.record.as_ref().map(|record| &record.vm.spec);
        recorded.or(self.declared.map(|declared| &declared.spec)).map(VmSpec::kind).unwrap_or_default()
    }
}

/// What is to be done on the sites.
#[derive(Default)]
pub(crate) struct Planned {
    /// One for each of the machines that is a VM, sorted by name.
    pub vms: Vec<VmPlan>,
    pub networks: Vec<NetworkPlan>,
    /// What keeps some sites out, while others go on.
    pub mistakes: Vec<Diagnostic>,
}

impl Vms {
    /// `node_agents` has, for each site, the nodes on which an agent can act for it.
    pub async fn plan(
        &self,
        revision: &Arc<Revision>,
        machines: &[NodeId],
        change: &Change,
        node_agents: BTreeMap<String, BTreeSet<String>>,
    ) -> Result<Planned> {
        let by_site = subjects(self, revision, machines, change);
        let surveys = join_all(by_site.iter().map(|(site, subjects)| survey(self, revision, site, subjects))).await;
        let reviewer = Reviewer {
            vms: self,
            revision,
            records: self.all().into_iter().map(|(_, record)| record).collect(),
            own: OwnMachine::read(),
            on_failure: change.options.on_failure,
            has_agent: !self.agent_binaries.list().await.is_empty(),
        };
        let (mut planned, mut addresses, mut misdeclared) = (Planned::default(), reviewer.addresses(), 0);
        for ((site, subjects), survey) in by_site.iter().zip(surveys) {
            let plans = survey.and_then(|(mut survey, networks)| {
                if let Some((inventory, nodes)) = survey.inventory.as_mut().zip(node_agents.get(site)) {
                    inventory.root_shells.extend(nodes.iter().cloned());
                }
                let plans = reviewer
                    .site(&survey, &change.vm_options, subjects, addresses.clone())
                    .map_err(NoPlan::Mistakes)?;
                planned.networks.extend(networks.into_iter().map(|name| NetworkPlan { site: site.clone(), name }));
                Ok(plans)
            });
            let unknown = |reason: &str| {
                subjects
                    .iter()
                    .map(|subject| VmPlan { kind: subject.kind(), ..VmPlan::unknown(subject.id, site, reason) })
                    .collect()
            };
            let plans: Vec<VmPlan> = match plans {
                Ok(plans) => plans,
                Err(NoPlan::Unreachable(reason)) => {
                    planned
                        .mistakes
                        .extend(subjects.is_empty().then(|| Diagnostic::error(format!("the site {site}: {reason}"))));
                    unknown(&reason)
                }
                Err(NoPlan::Mistakes(mistakes)) => {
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
}

/// With no target, a site that only has networks to create is among them.
fn subjects<'a>(
    vms: &Vms,
    revision: &'a Revision,
    machines: &'a [NodeId],
    change: &Change,
) -> BTreeMap<String, Vec<Subject<'a>>> {
    let with_networks = revision
        .fleet
        .networks
        .values()
        .filter(|network| network.own.is_some())
        .filter_map(|network| network.site.clone());
    let is_in_scope = |site: &String| revision.scope.as_ref().is_none_or(|scope| scope.sites.contains(site));
    let is_asked = |site: &String| {
        change.target.is_none() && change.site.as_ref().is_none_or(|only| only == site) && is_in_scope(site)
    };
    let mut by_site: BTreeMap<_, Vec<_>> = with_networks.filter(is_asked).map(|site| (site, Vec::new())).collect();
    for id in machines {
        let (declared, record) = (revision.fleet.machines.get(id).and_then(|machine| machine.vm.as_ref()), vms.get(id));
        let record = record.filter(|record| record.holds_its_vm() || declared.is_none());
        if let Some(spec) = record.as_ref().map(|record| &record.vm.spec).or(declared.map(|declared| &declared.spec)) {
            by_site.entry(spec.site.clone()).or_default().push(Subject { id, declared, record });
        }
    }
    by_site
}

/// Holds a site's plans against what only the server knows.
struct Reviewer<'a> {
    vms: &'a Vms,
    revision: &'a Revision,
    records: Vec<Arc<VmRecord>>,
    own: OwnMachine,
    /// The flag.
    on_failure: Option<OnFailure>,
    has_agent: bool,
}

impl Reviewer<'_> {
    /// Every address that is declared or applied.
    fn addresses(&self) -> HashSet<IpAddr> {
        // A scope's own files need not have the other machines.
        let published = self.vms.revisions.loaded().newest().filter(|_| self.revision.scope.is_some());
        let of_others = || published.iter().flat_map(|published| published.fleet.machines.values());
        let machines = || self.revision.fleet.machines.values().chain(of_others());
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
        for vm in self.records.iter().map(|record| &record.vm) {
            let range =
                self.revision.fleet.machines.get(&vm.id).and_then(|machine| machine.vm.as_ref()?.range.as_ref());
            if let Some((range, node)) = range.zip(vm.node.as_ref()) {
                planner.note_member(range, node);
            }
        }
        let (mut plans, mut mistakes) = (Vec::new(), Vec::new());
        for subject in subjects {
            match self.vm(&mut planner, subject) {
                Ok(plan) => plans.extend(
                    plan.map(|plan| with_intent(VmPlan { kind: subject.kind(), ..plan }, subject.record.as_deref())),
                ),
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
        if let Some(record) = record.as_ref().filter(|record| record.is_losing_its_system()) {
            return Ok(Some(VmPlan::idle(id, &record.vm.spec.site, Some(BUSY.into()))));
        }
        if let Some((record, node)) = record.as_ref().and_then(|it| Some((it, it.held_for_node.as_ref()?))) {
            let note =
                format!("it is making way for the patch or the reboot of {node}; any change to it needs a later apply");
            let applied = Applied { vm: &record.vm, unfinished: None };
            let observed = declared.and_then(|declared| planner.plan(id, declared, Some(applied)).ok()?.observed);
            return Ok(Some(VmPlan { observed, ..VmPlan::idle(id, &record.vm.spec.site, Some(note)) }));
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
        let (mut plan, at) = (planner.plan(id, declared, applied)?, declared.place_of("name"));
        // A VM that comes into being between two requests of the survey looks like one that cannot be seen.
        if plan.unknown && record.as_ref().is_some_and(|record| record.is_busy()) {
            return Ok(Some(VmPlan::idle(id, &plan.site, Some(BUSY.into()))));
        }
        let is_made = plan.operation.is_some_and(Operation::makes_system);
        if let Some(record) = record.as_ref().filter(|_| !is_made && !plan.unknown) {
            plan.changes.extend(record.replaced_password(&declared.spec, &self.revision.vault));
        }
        let policy = &self.revision.fleet.machines[*id].rollout;
        if self.on_failure.unwrap_or(policy.on_failure) == OnFailure::Restore {
            let place = policy.on_failure_at.as_ref().filter(|_| self.on_failure.is_none()).unwrap_or(at);
            planner.check_restorable(&plan).map_err(|problem| place.explain(problem))?;
        }
        let site = self.revision.fleet.sites.get(&plan.site);
        let downloads_agent = !declared.spec.agentless && site.is_none_or(|site| site.capabilities().downloads_agent);
        let takes_addresses = is_made || plan.observed.as_ref().is_some_and(|seen| seen.ip_settings.is_some());
        let holder =
            || self.records.iter().find(|other| other.vm.id != **id && other.vm.spec.address_clashes(&declared.spec));
        let restarted = record.as_ref().filter(|_| plan.operation == Some(Operation::Reboot));
        let to_restart = restarted.and_then(|record| self.own.objection_to_restart(&record.vm, Some(self.revision)));
        if let Some(objection) = (is_made && plan.is_destructive()).then(objection).flatten().or(to_restart) {
            Err(at.explain(objection))
        } else if let Some(other) = takes_addresses.then(holder).flatten().map(|holder| &holder.vm) {
            let holder = &other.id;
            let taken =
                declared.place_of("ip").error(format!("the {} {holder} still has this address", other.spec.kind()));
            if other.spec.container.is_some() && self.revision.fleet.machines.contains_key(holder) {
                return Err(taken.hint(format!("choose another, or first run `fleetd apply --reboot {holder}`")));
            }
            Err(taken.hint(format!(
                "choose another, or run `fleetd destroy {holder}` first; `fleetd vm rename` gives a VM a new name"
            )))
        } else if is_made && record.is_none() && self.vms.keys.is_accepted(id) {
            Err(at
                .error(format!("a machine named {id} is already enrolled"))
                .hint(format!("move it to `hosts:`, or run `fleetd-key delete {id}`")))
        } else if is_made && downloads_agent && !self.has_agent {
            Err(Diagnostic::error(self.vms.agent_binaries.none_found()))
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
enum NoPlan {
    Mistakes(Vec<Diagnostic>),
    Unreachable(String),
}

/// With the networks that are missing.
async fn survey(
    vms: &Vms,
    working_copy: &Arc<Revision>,
    name: &str,
    subjects: &[Subject<'_>],
) -> Result<(Survey, Vec<String>), NoPlan> {
    let revision = Some(working_copy.clone())
        .filter(|revision| revision.fleet.sites.contains_key(name))
        .or_else(|| vms.revisions.with_site(name));
    let revision = revision.ok_or_else(|| NoPlan::Unreachable(format!("no revision declares the site {name}")))?;
    let site = &revision.fleet.sites[name];
    let provider = vms.sites.provider(&revision, name).map_err(|mistake| NoPlan::Mistakes(vec![mistake]))?;
    let look = async {
        let recorded: Vec<_> = subjects.iter().filter_map(|subject| Some(&subject.record.as_ref()?.vm)).collect();
        let declared: Vec<_> = subjects.iter().filter_map(|subject| Some(&subject.declared?.spec)).collect();
        let mut survey = provider.survey(&recorded, &declared).await?;
        look_at_imports(vms, &*provider, subjects, &mut survey).await?;
        let wanted = working_copy.fleet.own_networks(name);
        Ok((survey, if wanted.is_empty() { Vec::new() } else { provider.networks(&wanted, false).await? }))
    };
    look.await.map_err(|error| match error {
        ProviderError::Misconfigured { setting, problem } => NoPlan::Mistakes(vec![site.locate(setting, problem)]),
        other => NoPlan::Unreachable(other.to_string()),
    })
}

async fn look_at_imports(
    vms: &Vms,
    provider: &dyn Provider,
    subjects: &[Subject<'_>],
    survey: &mut Survey,
) -> Result<(), ProviderError> {
    for Subject { id, declared, .. } in subjects.iter().filter(|subject| subject.record.is_none()) {
        let Some(spec) = declared.map(|declared| &declared.spec).filter(|spec| spec.imported) else { continue };
        let free = vms.unmanaged_in(&spec.site, survey);
        let Some(guest) = free.iter().find(|guest| guest.is_declared_as(spec)) else { continue };
        let settings = provider.inspect(guest).await?;
        let observed = vms.import_obstacle(&settings).map_or(Observed::Present(Box::new(settings)), Observed::Unknown);
        survey.vms.insert((*id).clone(), observed);
    }
    Ok(())
}

impl Vms {
    /// Gives the reason for each site where that failed.
    pub async fn create_networks(&self, revision: &Revision, networks: &[NetworkPlan]) -> BTreeMap<String, String> {
        let create = async |name: &String| {
            let provider = self.sites.provider(revision, name).map_err(|mistake| mistake.one_line())?;
            provider.networks(&revision.fleet.own_networks(name), true).await.map_err(|error| error.to_string())
        };
        let names: Vec<&String> =
            revision.fleet.sites.keys().filter(|name| networks.iter().any(|network| network.site == **name)).collect();
        let outcomes = join_all(names.iter().map(|name| create(name))).await;
        names.into_iter().zip(outcomes).filter_map(|(name, outcome)| Some((name.clone(), outcome.err()?))).collect()
    }
}
