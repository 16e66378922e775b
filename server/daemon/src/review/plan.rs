//! Makes an offline plan from an order. This runs only in the plan's own process.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};

use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::edition::Edition;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, did_you_mean};
use fleetd_sls::target::{Candidate, Target};
use fleetd_sls::{Data, Subject};
use fleetd_store::Blobs;
use indexmap::IndexMap;

use super::compile::{Compared, Comparison};
use super::declarations;
use super::groups::Groups;
use super::order::{KnownMachine, Order};
use super::texts::Diffs;
use crate::api::{Change, Guess, Manifest, OfflinePlan};
use crate::check::Findings;
use crate::deploy::overrides;
use crate::error::{Error, Result};
use crate::names;
use crate::revisions::Revision;
use crate::vms::Sites;

/// A mistake may be a loop that takes seconds on each machine, and the plan is refused anyway.
const MACHINES_WITH_MISTAKES: usize = 4;
const MOST_LISTED: usize = 200;
const LONGEST_TEXT: usize = 2000;
/// How many machines a thread may be ahead of the one that is next in order.
const AHEAD: usize = 8;

pub(super) fn make(order: Order, threads: usize) -> Result<OfflinePlan> {
    let Order { change, mut machines, passed_over, mut published, of_fleet, port, scope, .. } = order;
    let stored = Blobs::open(&order.stored_folder)?;
    let proposals = order.proposals_folder.as_deref().map(Blobs::open).transpose()?;
    let manifest = Manifest { edition: Edition::CURRENT, ..order.proposed };
    let proposed = Arc::new(Revision::sealed(manifest, stored.clone(), proposals).map_err(shortened)?);

    let is_declared = |id: &NodeId| proposed.fleet.machines.contains_key(id);
    machines.retain(|id, known| known.is_enrolled || known.vm.is_some() || is_declared(id));
    let in_scope = proposed.fleet.machines.iter().filter(|(_, it)| scope.iter().all(|scope| scope.has(it, None)));
    for (id, _) in in_scope.filter(|(id, _)| !passed_over.contains(*id)) {
        machines.entry(id.clone()).or_default();
    }
    let all_ids: BTreeSet<NodeId> = machines.keys().chain(&passed_over).cloned().collect();
    narrow(&mut machines, &change, &proposed, port)?;

    let is_whole_fleet = change.target.is_none() && change.site.is_none() && scope.is_none();
    let mut present: BTreeMap<Digest, Arc<Revision>> = BTreeMap::from([(change.snapshot, proposed.clone())]);
    let mut replaced: BTreeSet<Digest> = machines.values().filter_map(|known| known.snapshot).collect();
    for snapshot in replaced.iter().chain(&of_fleet) {
        if let Some(manifest) = published.remove(snapshot).filter(|_| *snapshot != change.snapshot) {
            present.insert(*snapshot, Arc::new(Revision::sealed(manifest, stored.clone(), None)?));
        }
    }
    replaced.extend(of_fleet.filter(|_| is_whole_fleet));
    let replaced: Vec<Arc<Revision>> = replaced.iter().filter_map(|snapshot| present.get(snapshot).cloned()).collect();
    overrides::refuse_forgotten(&replaced, &proposed, &change.drop_vars)?;

    let present_of = |snapshot: Option<Digest>| present.get(&snapshot?).map(Arc::as_ref);
    let comparisons: Vec<Comparison> = machines
        .iter()
        .map(|(id, known)| Comparison { id, known, proposed: &proposed, present: present_of(known.snapshot), port })
        .collect();
    let mut tally = Tally { findings: fleet_findings(&proposed, all_ids, port), ..Tally::default() };
    compare_all(&comparisons, threads, |id, compared| {
        tally.add(id, compared);
        change.force || tally.with_mistakes < MACHINES_WITH_MISTAKES
    })?;

    let plan = tally.finish(&proposed, change.force)?;
    Ok(OfflinePlan {
        fleet: proposed.fleet.settings.name.clone(),
        machines: machines.keys().cloned().collect(),
        declarations: declarations::differences(present_of(of_fleet), &proposed),
        ..plan
    })
}

/// Keeps those that the change's site and target mean.
fn narrow(
    machines: &mut BTreeMap<NodeId, KnownMachine>,
    change: &Change,
    proposed: &Revision,
    port: u16,
) -> Result<()> {
    if let Some(site) = &change.site {
        Sites::require(proposed, site)?;
        machines.retain(|id, known| {
            let declared = || Some(&proposed.fleet.machines.get(id)?.vm.as_ref()?.spec);
            known.vm.as_ref().map(|vm| &vm.spec).or_else(declared).is_some_and(|spec| spec.site == *site)
        });
    }
    let Some(text) = &change.target else { return Ok(()) };
    let (settings, ids) = (&proposed.fleet.settings, machines.keys().cloned().collect());
    let mut target = Target::parse(text, &settings.nodegroups).map_err(Error::Invalid)?;
    names::resolve_target(&mut target, settings, &ids).map_err(Error::Invalid)?;
    machines.retain(|id, known| {
        let subject = || proposed.subject_on(port, id, known.grains().unwrap_or_default(), known.vm.as_ref());
        target.matches(&Targeted { id, proposed, subject: LazyCell::new(subject) })
    });
    if machines.is_empty() {
        return Err(Error::invalid(
            format!("no machine matches `{text}`"),
            did_you_mean(text, ids.iter().map(NodeId::as_str)),
        ));
    }
    Ok(())
}

struct Targeted<'a, F> {
    id: &'a NodeId,
    proposed: &'a Revision,
    subject: LazyCell<Subject, F>,
}

impl<F: FnOnce() -> Subject> Candidate for Targeted<'_, F> {
    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn grain(&self, name: &str) -> Option<Data> {
        self.subject.grains.get(name).map(Data::from)
    }

    fn pillar(&self, name: &str) -> Option<Data> {
        self.proposed.compiler.pillar(&self.subject).ok()?.get(name).cloned()
    }
}

/// What `plan` checks besides the machines' states, as far as that takes no secret and none of the server's files.
fn fleet_findings(proposed: &Revision, known: BTreeSet<NodeId>, port: u16) -> Findings {
    let mut findings = Findings::default();
    findings.sites(proposed);
    findings.passwords(proposed);
    findings.schedules(proposed);
    findings.hooks(proposed, |id, grains: JsonMap| proposed.subject_on(port, id, grains, None));
    findings.destinations(proposed);
    findings.order(proposed, || known);
    findings
}

/// Each thread takes every nth machine. `take` gets them in order, so the plan is always the same, and says whether
/// to go on.
fn compare_all(
    comparisons: &[Comparison<'_>],
    threads: usize,
    mut take: impl FnMut(&NodeId, Compared) -> bool,
) -> Result<()> {
    std::thread::scope(|scope| {
        let mut results = Vec::new();
        for first in 0..threads {
            let (sender, receiver) = mpsc::sync_channel(AHEAD);
            let work = move || {
                let mut diffs = Diffs::default();
                let mut own = comparisons.iter().skip(first).step_by(threads);
                own.all(|comparison| sender.send(comparison.make(&mut diffs)).is_ok())
            };
            std::thread::Builder::new().stack_size(fleetd_sls::STACK_SIZE).spawn_scoped(scope, work)?;
            results.push(receiver);
        }
        for (comparison, results) in comparisons.iter().zip(results.iter().cycle()) {
            // A thread that has panicked sends no more, and the scope then passes its panic on.
            if !results.recv().is_ok_and(|compared| take(comparison.id, compared)) {
                break;
            }
        }
        Ok(())
    })
}

#[derive(Default)]
struct Tally {
    plan: OfflinePlan,
    groups: Groups,
    guesses: IndexMap<String, Vec<NodeId>>,
    findings: Findings,
    with_mistakes: usize,
}

impl Tally {
    fn add(&mut self, id: &NodeId, compared: Compared) {
        self.plan.changed.extend((!compared.differences.is_empty()).then(|| id.clone()));
        self.plan.losing_data.extend(compared.loses_data.then(|| id.clone()));
        self.plan.failed.extend(compared.has_failed.then(|| id.clone()));
        self.with_mistakes += usize::from(compared.findings.iter().any(Diagnostic::is_error));
        compared.differences.into_iter().for_each(|difference| self.groups.add(id, difference));
        compared.guesses.into_iter().for_each(|guess| self.guesses.entry(guess).or_default().push(id.clone()));
        compared.findings.into_iter().for_each(|finding| self.findings.add(finding, Some(id)));
    }

    fn finish(self, proposed: &Revision, force: bool) -> Result<OfflinePlan> {
        let mut diagnostics = self.findings.into_diagnostics(proposed);
        if self.with_mistakes >= MACHINES_WITH_MISTAKES && !force {
            let stop = format!("the plan stopped after {MACHINES_WITH_MISTAKES} machines with mistakes");
            diagnostics.push(Diagnostic::error(stop).hint("pass --force to see all the others").into_warning());
        }
        let diagnostics = shortened(diagnostics);
        if diagnostics.iter().any(Diagnostic::is_error) && !force {
            return Err(diagnostics.into());
        }
        Ok(OfflinePlan {
            left_out: self.groups.left_out,
            groups: self.groups.finish(),
            guesses: self.guesses.into_iter().map(|(what, machines)| Guess { what, machines }).collect(),
            warnings: diagnostics.into_iter().map(Diagnostic::into_warning).collect(),
            ..self.plan
        })
    }
}

/// Errors first. A template decides how many messages there are, and how long.
fn shortened(mut diagnostics: Vec<Diagnostic>) -> Vec<Diagnostic> {
    diagnostics.sort_by_key(|diagnostic| !diagnostic.is_error());
    let more = diagnostics.split_off(diagnostics.len().min(MOST_LISTED)).len();
    diagnostics.extend((more > 0).then(|| Diagnostic::error(format!("{more} more are not listed")).into_warning()));
    for text in diagnostics.iter_mut().flat_map(Diagnostic::texts_mut) {
        *text = abridge(text, LONGEST_TEXT).into();
    }
    diagnostics
}
