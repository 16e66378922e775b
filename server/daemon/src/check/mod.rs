//! Finds the mistakes in a fleet directory without touching a machine.

mod offline;
mod samples;

use std::collections::{BTreeMap, BTreeSet};

use fleetd_provision::first_boot::password_secrets;
use fleetd_provision::fleet::DeclaredHook;
use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::counted;
use fleetd_shared::yaml::Node;
use fleetd_sls::target::Target;
use fleetd_sls::{Answers, Secrets, Selection, Stop, Subject};
use indexmap::IndexMap;

pub use self::offline::{Report, Scope, offline};
pub use self::samples::sample_grains;
pub(crate) use self::samples::{likely_family, made_up_answer};
use crate::jobs::Work;
use crate::revisions::Revision;
use crate::rollouts::{Order, hook_pillar};

/// What a check found, each thing once, with the machines that it concerns.
#[derive(Default)]
pub struct Findings {
    /// By message and place.
    found: IndexMap<String, (Diagnostic, Vec<NodeId>)>,
}

fn identity(diagnostic: &Diagnostic) -> String {
    let place = diagnostic.place.as_ref().map(|place| (&place.file, place.line));
    format!("{place:?} {}", diagnostic.message)
}

impl Findings {
    pub fn into_diagnostics(self, revision: &Revision) -> Vec<Diagnostic> {
        let describe = |(diagnostic, ids): (Diagnostic, Vec<NodeId>)| match &ids[..] {
            [] => diagnostic,
            [id] => diagnostic.note(format!("for {id}")),
            [id, others @ ..] => diagnostic.note(format!("for {id} and {}", counted(others.len(), "other machine"))),
        };
        let mut diagnostics: Vec<Diagnostic> = self.found.into_values().map(describe).collect();
        revision.vault.mask_diagnostics(&mut diagnostics);
        revision.vault.with_starts().mask_diagnostics(&mut diagnostics);
        diagnostics
    }

    pub(crate) fn add(&mut self, diagnostic: Diagnostic, id: Option<&NodeId>) {
        const ENOUGH: usize = 10_000;
        let key = identity(&diagnostic);
        let is_first_error = || diagnostic.is_error() && !self.found.values().any(|(found, _)| found.is_error());
        if self.found.len() < ENOUGH || self.found.contains_key(&key) || is_first_error() {
            let (known, ids) = self.found.entry(key).or_insert_with(|| (diagnostic.clone(), Vec::new()));
            ids.extend(id.filter(|id| ids.last() != Some(id)).cloned());
            if diagnostic.is_error() && !known.is_error() {
                *known = diagnostic;
            }
        }
    }

    /// For what was found by reading. Unless a compile has met it too, it is only a warning.
    fn add_unreached(&mut self, diagnostic: Diagnostic) {
        self.add(diagnostic.into_warning().note("no compile that was tried met this"), None);
    }

    /// Compiles one machine's highstate, as far as it does not ask about the host.
    pub fn compile(&mut self, revision: &Revision, subject: &Subject) {
        self.compile_selection(revision, subject, &Selection::Highstate);
    }

    fn compile_selection(&mut self, revision: &Revision, subject: &Subject, selection: &Selection) {
        let diagnostics = match revision.compiler.compile(subject, selection, &Answers::default()) {
            Ok(compiled) => compiled.findings,
            Err(Stop::Failed(mistakes)) => mistakes,
            Err(Stop::Ask(..)) => Vec::new(),
        };
        diagnostics.into_iter().for_each(|diagnostic| self.add(diagnostic, Some(&subject.id)));
    }

    /// For a machine's own grains. If only they cause a mistake it is a warning, or one machine could block the fleet.
    pub(crate) fn compile_claimed(&mut self, revision: &Revision, subject: &Subject, sample: impl FnOnce() -> Subject) {
        let find = |subject: &Subject| {
            let mut findings = Self::default();
            findings.compile(revision, subject);
            findings.found.into_values().map(|(diagnostic, _)| diagnostic).collect::<Vec<_>>()
        };
        let found = find(subject);
        let is_own = found.iter().any(Diagnostic::is_error) && !find(&sample()).iter().any(Diagnostic::is_error);
        for diagnostic in found {
            self.add(if is_own { diagnostic.into_warning() } else { diagnostic }, Some(&subject.id));
        }
    }

    /// Checks that the secrets which hold users' passwords exist.
    pub fn passwords(&mut self, revision: &Revision) {
        let vms = revision.fleet.machines.values().filter_map(|machine| machine.vm.as_ref());
        // A scope's VMs get theirs from the published files.
        for vm in vms.filter(|_| revision.scope.is_none()) {
            let missing = password_secrets(&vm.spec.cloud_config)
                .into_iter()
                .filter_map(|name| revision.vault.reveal(&name).err());
            missing.for_each(|problem| self.add(vm.place_of("users").explain(problem), None));
        }
    }

    /// Checks what reading the file could not: each schedule's target, and that its call leaves a job to look at.
    pub fn schedules(&mut self, revision: &Revision) {
        for schedule in revision.fleet.schedules.values() {
            if let Err(problem) = Target::parse(&schedule.target, &revision.fleet.settings.nodegroups) {
                self.add(schedule.target_at.explain(problem), None);
            }
            match Work::parse(schedule.call.clone()) {
                Ok(work) if work.is_job() => {}
                Ok(_) => self
                    .add(schedule.call_at.error("this function leaves no job to look at").hint("choose another"), None),
                Err(problem) => self.add(schedule.call_at.explain(problem), None),
            }
        }
    }

    /// Compiles each hook once for each machine that runs it, so that a mistake does not wait for a turn.
    pub(crate) fn hooks(&mut self, revision: &Revision, subject_of: impl Fn(&NodeId, JsonMap) -> Subject) {
        let machines: BTreeMap<_, _> = revision.own_machines().collect();
        let mut seen = BTreeSet::new();
        for (&id, machine) in &machines {
            let hooks = [&machine.rollout.pre, &machine.rollout.post].into_iter().flatten();
            for DeclaredHook { hook, at, .. } in hooks.filter(|declared| seen.insert(&declared.hook)) {
                let runners = if hook.on.is_empty() { std::slice::from_ref(id) } else { &hook.on };
                for runner in runners.iter().filter(|runner| machines.contains_key(runner)) {
                    let mut subject = subject_of(runner, sample_grains(revision, runner, machines[runner].family));
                    subject.pillar.push(Node::from_json(&hook_pillar(id, machine.address).into()));
                    let mut found = Self::default();
                    found.compile_selection(revision, &subject, &Selection::Named(hook.states.clone()));
                    for (diagnostic, _) in found.found.into_values() {
                        let place = diagnostic.place.clone().or_else(|| at.error("").place);
                        self.add(Diagnostic { place, ..diagnostic }, Some(runner));
                    }
                }
            }
        }
    }

    /// Checks each `after`, and that they make no cycle.
    pub(crate) fn order(&mut self, revision: &Revision, enrolled: impl FnOnce() -> BTreeSet<NodeId>) {
        match Order::of(revision, enrolled) {
            Ok(order) => order.warnings.into_iter().for_each(|warning| self.add(warning, None)),
            Err(mistake) => self.add(mistake, None),
        }
    }

    /// Checks each destination's secrets and certificates. Only the server sees the secrets' values, and its own files.
    pub fn destinations(&mut self, revision: &Revision) {
        let (tree, secrets) = (&*revision.tree, |name: &str| revision.vault.credential(name));
        for destination in revision.fleet.notify.values() {
            let checked = match revision.snapshot {
                Some(_) => destination.check(tree, &secrets),
                None => destination.check_offline(tree, &secrets),
            };
            if let Err(mistake) = checked {
                self.add(mistake, None);
            }
        }
    }

    /// Checks that each site is declared well, and that its credentials can be had.
    pub fn sites(&mut self, revision: &Revision) {
        for site in revision.fleet.sites.values() {
            let secrets = |name: &str| revision.vault.credential(name);
            let about_credential = site.credential().and_then(|credential| credential.check(&secrets));
            if let Some(finding) = site.mistake().cloned().or(about_credential) {
                self.add(finding, None);
            }
        }
    }
}
