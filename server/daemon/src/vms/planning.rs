//! Gathers what the planner needs from the records and the sites.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use fleetd_provision::fleet::{DeclaredVm, Site};
use fleetd_provision::plan::{Applied, Planner, Survey, VmPlan};
use fleetd_provision::providers::ProviderError;
use fleetd_provision::vm::Operation;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use futures_util::future::join_all;

use super::{VmRecord, sites};
use crate::error::Result;
use crate::revision::Revision;
use crate::server::Server;

struct Subject<'a> {
    id: &'a NodeId,
    declared: &'a DeclaredVm,
    record: Option<Arc<VmRecord>>,
}

/// One entry for each of these machines that is a VM, sorted by name.
pub(crate) async fn plan(server: &Server, revision: &Arc<Revision>, machines: &[NodeId]) -> Result<Vec<VmPlan>> {
    let mut plans = Vec::new();
    let mut by_site: BTreeMap<String, Vec<Subject<'_>>> = BTreeMap::new();
    for id in machines {
        match (revision.fleet.machines.get(id).and_then(|machine| machine.vm.as_ref()), server.vms.get(id)) {
            (Some(declared), record) => {
                let site = record.as_ref().map_or(&declared.spec, |record| &record.vm.spec).site.clone();
                by_site.entry(site).or_default().push(Subject { id, declared, record });
            }
            (None, Some(record)) => {
                let note = format!("it is no longer declared; `fleetd destroy {id}` removes it");
                plans.push(VmPlan::idle(id, &record.vm.spec.site, Some(note)));
            }
            (None, None) => {}
        }
    }

    let surveys = join_all(by_site.iter().map(|(site, subjects)| survey(server, revision, site, subjects))).await;
    let records = server.vms.all();
    let declared = revision.fleet.machines.values().filter_map(|machine| machine.address);
    let mut addresses: HashSet<_> =
        declared.chain(records.iter().filter_map(|(_, record)| record.vm.spec.address())).collect();
    let has_agent = !server.agent_binaries.list().await.is_empty();
    let mut mistakes: Vec<Diagnostic> = Vec::new();
    for ((site, subjects), survey) in by_site.iter().zip(surveys) {
        let survey = match survey {
            Ok(survey) => survey,
            Err(Blind::Mistake(mistake)) => {
                mistakes.push(mistake);
                continue;
            }
            Err(Blind::Unreachable(reason)) => {
                plans.extend(subjects.iter().map(|subject| VmPlan::unknown(subject.id, site, &reason)));
                continue;
            }
        };
        let mut planner = Planner::new(&survey, addresses.clone());
        for Subject { id, declared, record } in subjects {
            let applied = record.as_ref().map(|record| Applied { vm: &record.vm, unfinished: record.unfinished() });
            let planned = planner.plan(id, declared, applied).and_then(|plan| {
                let at = declared.place_of("name");
                let downloads_agent =
                    !declared.spec.agentless && !matches!(revision.fleet.sites.get(site), Some(Site::Local(_)));
                let holds_address =
                    |other: &VmRecord| other.vm.id != **id && other.vm.spec.address_clashes(&declared.spec);
                match plan.operation {
                    Some(Operation::Create)
                        if let Some((holder, _)) = records.iter().find(|(_, other)| holds_address(other)) =>
                    {
                        let taken = declared.place_of("ip").error(format!("the VM {holder} still has this address"));
                        Err(taken.hint(format!("choose another, or run `fleetd destroy {holder}` first")))
                    }
                    Some(Operation::Create) if record.is_none() && server.is_accepted(id) => Err(at
                        .error(format!("a machine named {id} is already enrolled"))
                        .hint(format!("move it to `hosts:`, or run `fleetd-key delete {id}`"))),
                    Some(Operation::Create) if downloads_agent && !has_agent => {
                        Err(Diagnostic::error(server.agent_binaries.none_found()))
                    }
                    _ => Ok(plan),
                }
            });
            match planned {
                Ok(plan) => plans.push(plan),
                Err(mistake) if mistakes.contains(&mistake) => {}
                Err(mistake) => mistakes.push(mistake),
            }
        }
        addresses.extend(plans.iter().filter_map(|plan| plan.spec.as_ref()?.address()));
    }
    for plan in &mut plans {
        plan.intent =
            plan.operation.map(|operation| Digest::of(serde_json::json!([plan.id, operation, plan.spec]).to_string()));
    }
    plans.sort_by(|a, b| a.id.cmp(&b.id));
    if mistakes.is_empty() { Ok(plans) } else { Err(mistakes.into()) }
}

/// Why a site could not be surveyed.
enum Blind {
    Mistake(Diagnostic),
    Unreachable(String),
}

async fn survey(
    server: &Server,
    revision: &Arc<Revision>,
    name: &str,
    subjects: &[Subject<'_>],
) -> Result<Survey, Blind> {
    let revision = Some(revision.clone())
        .filter(|revision| revision.fleet.sites.contains_key(name))
        .or_else(|| server.revisions.with_site(name));
    let revision = revision.ok_or_else(|| Blind::Unreachable(format!("no revision declares the site {name}")))?;
    let site = &revision.fleet.sites[name];
    let provider = sites::provider(server, &revision, site).map_err(Blind::Mistake)?;
    let vms: Vec<_> = subjects.iter().filter_map(|subject| Some(&subject.record.as_ref()?.vm)).collect();
    let templates: BTreeSet<&str> =
        subjects.iter().filter_map(|subject| subject.declared.spec.template.as_deref()).collect();
    provider.survey(&vms, &templates).await.map_err(|error| match error {
        ProviderError::Misconfigured { .. } => Blind::Mistake(sites::locate(site, &error)),
        other => Blind::Unreachable(other.to_string()),
    })
}
