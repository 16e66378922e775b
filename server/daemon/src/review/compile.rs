//! One machine's part of an offline plan.

use std::collections::BTreeSet;

use fleetd_provision::plan::{FieldChange, Impact, declared_changes};
use fleetd_provision::vm::VmSpec;
use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::Supply;
use fleetd_sls::{Answers, Compiled, Occasion, Selection, Subject};

use super::groups::Marked;
use super::guess::Guesser;
use super::order::KnownMachine;
use super::states;
use super::texts::Diffs;
use crate::api::{Difference, FileChange, Part};
use crate::check::{likely_family, sample_grains};
use crate::revisions::Revision;

const UNKNOWN_GRAINS: &str = "it has reported no grains yet, and those of a new machine of its family stand in";

pub(super) struct Comparison<'a> {
    pub id: &'a NodeId,
    pub known: &'a KnownMachine,
    pub proposed: &'a Revision,
    /// `None` for a machine that no revision has.
    pub present: Option<&'a Revision>,
    pub port: u16,
}

#[derive(Default)]
pub(super) struct Compared {
    pub differences: Vec<Marked>,
    pub loses_data: bool,
    pub guesses: BTreeSet<String>,
    pub findings: Vec<Diagnostic>,
    /// Set if its states could not be compared, or some of them would fail.
    pub has_failed: bool,
}

impl Comparison<'_> {
    pub fn make(&self, diffs: &mut Diffs) -> Compared {
        let mut compared = Compared::default();
        if let Some(guest) = self.guest() {
            compared.loses_data = guest.loses_data();
            compared.differences.push(Marked::new(guest, self.id));
        }
        let declared = self.proposed.fleet.machines.get(self.id);
        let grains = match (declared, self.known.grains()) {
            (Some(machine), _) if machine.agentless => return compared,
            // A VM that has left the files keeps its revision until it is destroyed.
            (None, _) if self.known.vm.is_some() => return compared,
            (_, Some(grains)) => grains,
            (declared, None) => {
                compared.guesses.insert(UNKNOWN_GRAINS.into());
                sample_grains(self.proposed, self.id, declared.map(|machine| machine.family).unwrap_or_default())
            }
        };
        self.compare_states(grains, diffs, &mut compared);
        compared
    }

    fn guest(&self) -> Option<Difference> {
        let machine = self.proposed.fleet.machines.get(self.id);
        let declared = machine.and_then(|machine| machine.vm.as_ref()).map(|vm| &vm.spec);
        let difference = |spec: &VmSpec, change, fields| {
            let title = format!("{} on {}", spec.kind(), spec.site);
            Some(Difference { part: Part::Guest, change, title, fields, files: Vec::new() })
        };
        match (declared, &self.known.vm) {
            (Some(declared), None) => difference(declared, FileChange::Added, declared_changes(declared, None)),
            (Some(declared), Some(vm)) => {
                let fields = declared_changes(declared, Some(vm));
                if fields.is_empty() { None } else { difference(&vm.spec, FileChange::Changed, fields) }
            }
            (None, Some(vm)) if machine.is_none() && !vm.spec.protect => {
                let (from, impact) = (Some("all of them".into()), Some(Impact::Destructive));
                let loss = FieldChange { field: "disks".into(), from, to: None, impact };
                difference(&vm.spec, FileChange::Removed, vec![loss])
            }
            // One that is protected, or is now among `hosts`, is left as it is.
            (None, _) => None,
        }
    }

    /// Both sides get the same clock and dice, so that those alone make no difference.
    fn subject(&self, revision: &Revision, grains: JsonMap, occasion: &Occasion) -> Subject {
        let subject = revision.subject_on(self.port, self.id, grains, self.known.vm.as_ref());
        Subject { occasion: occasion.clone(), ..subject }
    }

    fn compare_states(&self, grains: JsonMap, diffs: &mut Diffs, compared: &mut Compared) {
        let (occasion, family) = (Occasion::now(), likely_family(&grains));
        let (mut answers, mut guesses) = (Answers::default(), BTreeSet::new());
        let subject = self.subject(self.proposed, grains.clone(), &occasion);
        let (new, mut findings) = compile(self.proposed, &subject, &mut answers, &mut guesses);

        let has_mistakes = findings.iter().any(Diagnostic::is_error);
        if has_mistakes && self.known.grains.is_some() {
            // As in `plan`, one machine's claims must not block the fleet.
            let sample = self.subject(self.proposed, sample_grains(self.proposed, self.id, family), &occasion);
            let (_, of_sample) = compile(self.proposed, &sample, &mut Answers::default(), &mut BTreeSet::new());
            if !of_sample.iter().any(Diagnostic::is_error) {
                findings = findings.into_iter().map(Diagnostic::into_warning).collect();
            }
        }
        compared.has_failed =
            has_mistakes || new.as_ref().is_none_or(|new| new.states.iter().any(|state| state.fault.is_some()));
        compared.findings = findings;

        let is_unchanged = self.present.is_some_and(|present| std::ptr::eq(present, self.proposed));
        if let Some(new) = new.filter(|_| !is_unchanged) {
            let old = self.present.and_then(|present| {
                let (old, _) = compile(present, &self.subject(present, grains, &occasion), &mut answers, &mut guesses);
                let all_new = "its present revision does not compile, so all its states are shown as new";
                compared.findings.extend(old.is_none().then(|| Diagnostic::error(all_new).into_warning()));
                old
            });
            let differences = states::differences(old.as_ref(), &new, diffs);
            compared.differences.extend(differences.into_iter().map(|difference| Marked::new(difference, self.id)));
        }
        compared.guesses.append(&mut guesses);
    }
}

/// With every template rendered that can be. A mistake that a guess may have caused is only a warning.
fn compile(
    revision: &Revision,
    subject: &Subject,
    answers: &mut Answers,
    guesses: &mut BTreeSet<String>,
) -> (Option<Compiled>, Vec<Diagnostic>) {
    let guesser = Guesser { revision, subject };
    let doubt = |found: Diagnostic| match found.is_error() && !found.is_unsupported() {
        true => found.into_warning().note("the answers about the host were made up"),
        false => found,
    };
    let highstate = |answers: &Answers| revision.compiler.compile(subject, &Selection::Highstate, answers);
    let mut compiled = match guesser.render(answers, guesses, highstate) {
        Ok(compiled) => compiled,
        Err(mistakes) if guesses.is_empty() => return (None, mistakes),
        Err(mistakes) => return (None, mistakes.into_iter().map(doubt).collect()),
    };
    let mut findings = std::mem::take(&mut compiled.findings);
    if !guesses.is_empty() {
        findings = findings.into_iter().map(doubt).collect();
    }

    let mut states = std::mem::take(&mut compiled.states);
    for supply in states.iter_mut().flat_map(|state| state.source.iter_mut().chain(state.files.values_mut())) {
        let Supply::Deferred(ticket) = *supply else { continue };
        match guesser.render(&mut Answers::default(), guesses, |answers| compiled.render_deferred(ticket, answers)) {
            Ok(content) => *supply = Supply::Ready(content),
            Err(mistakes) => findings.extend(mistakes.into_iter().map(doubt)),
        }
    }
    compiled.states = states;
    (Some(compiled), findings)
}
