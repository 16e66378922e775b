//! `fleetd check`: compiles for machines that need not exist, and says how much of a tree fleetd supports.

use std::collections::{BTreeMap, HashSet};

use fleetd_provision::vm::Family;
use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::{Diagnostic, Topic};
use fleetd_shared::names::NodeId;
use fleetd_sls::{Answers, Compiled, Data, Selection, Stop, Subject};

use super::Findings;
use super::samples::{made_up_answer, sample_grains};
use crate::revisions::Revision;

/// Folders whose SLS files are pillar, not states.
const NOT_STATES: &[&str] = &["pillar", "pillars", "test", "tests"];

#[derive(Default)]
pub struct Scope {
    /// In place of the declared machines.
    pub machines: Vec<(NodeId, JsonMap)>,
    /// The families to try if there is no machine at all.
    pub families: Vec<Family>,
    /// Whether to look at the files and branches that no machine reaches, too.
    pub whole_tree: bool,
}

#[derive(Default)]
pub struct Report {
    pub findings: Findings,
    /// The states of all machines together.
    pub states: usize,
    /// For each SLS, ID and function, whether fleetd has all that it uses.
    pub support: BTreeMap<(String, String, String), bool>,
    /// SLS files whose states could not be counted.
    pub uncounted: Vec<String>,
    /// Machines whose templates ask about the host, and got made-up answers.
    pub guessed: Vec<NodeId>,
}

pub fn offline(revision: &Revision, scope: Scope) -> Report {
    let mut report = Report::default();
    report.findings.sites(revision);
    report.findings.passwords(revision);
    report.findings.schedules(revision);
    report.findings.hooks(revision, |id, grains| revision.subject(id, grains, None));
    report.findings.destinations(revision);
    report.findings.order(revision, || scope.machines.iter().map(|(id, _)| id.clone()).collect());
    let sample = |id: NodeId, family: Family| (sample_grains(revision, &id, family), id);
    let declared = revision.fleet.machines.iter().map(|(id, machine)| sample(id.clone(), machine.family));
    let mut machines: Vec<(JsonMap, NodeId)> = scope.machines.into_iter().map(|(id, grains)| (grains, id)).collect();
    if machines.is_empty() {
        machines.extend(declared);
    }
    if machines.is_empty() {
        let id = |family: Family| if family == Family::Debian { "sample-debian" } else { "sample-redhat" }.parse().ok();
        machines.extend(scope.families.iter().filter_map(|family| Some(sample(id(*family)?, *family))));
    }

    let (mut reached, mut kinds, mut one_of_each_kind) = (HashSet::new(), HashSet::new(), Vec::new());
    for (grains, id) in machines {
        let subject = revision.subject(&id, grains, None);
        let compile = |answers: &Answers| revision.compiler.compile(&subject, &Selection::Highstate, answers);
        if let Some(compiled) = report.compile(revision, &subject, compile, |found| found) {
            report.states += compiled.states.len();
            reached.extend(compiled.states.into_iter().map(|state| state.sls));
        }
        if kinds.insert(subject.grains.get("os_family").cloned()) {
            one_of_each_kind.push(subject);
        }
    }
    if scope.whole_tree {
        report.compile_the_rest(revision, &one_of_each_kind, &reached);
        revision.compiler.unsupported().into_iter().for_each(|lack| report.findings.add_unreached(lack));
    }
    report
}

impl Report {
    fn compile_the_rest(&mut self, revision: &Revision, subjects: &[Subject], reached: &HashSet<String>) {
        let compiler = &revision.compiler;
        let pillars: Vec<Data> =
            subjects.iter().map(|subject| compiler.pillar(subject).unwrap_or(Data::empty_map())).collect();
        let excuse = |found: Diagnostic| match found.topic {
            Some(Topic::Undefined) => {
                found.into_warning().note("this file was compiled alone, without the pillar of a machine that gets it")
            }
            _ => found,
        };
        let is_states = |name: &&String| !name.split('.').any(|folder| NOT_STATES.contains(&folder));
        for name in compiler.sls_names().iter().filter(|name| !reached.contains(*name)).filter(is_states) {
            let compiled = subjects.iter().zip(&pillars).filter_map(|(subject, pillar)| {
                self.compile(
                    revision,
                    subject,
                    |answers| compiler.compile_alone(subject, pillar, name, answers),
                    excuse,
                )
            });
            if compiled.count() == 0 {
                self.uncounted.push(name.clone());
            }
        }
    }

    fn compile(
        &mut self,
        revision: &Revision,
        subject: &Subject,
        compile: impl Fn(&Answers) -> Result<Compiled, Stop>,
        excuse: impl Fn(Diagnostic) -> Diagnostic,
    ) -> Option<Compiled> {
        let (mut answers, mut is_guess) = (Answers::default(), false);
        let (found, compiled) = loop {
            match compile(&answers) {
                Ok(mut compiled) => break (std::mem::take(&mut compiled.findings), Some(compiled)),
                Err(Stop::Failed(mistakes)) => break (mistakes, None),
                Err(Stop::Ask(call, _)) => {
                    let answer = made_up_answer(revision, subject, &call);
                    is_guess |= !matches!(answer, fleetd_shared::state::Returned::Error(_));
                    answers.add(*call, answer);
                }
            }
        };
        if is_guess && !self.guessed.contains(&subject.id) {
            self.guessed.push(subject.id.clone());
        }
        for found in found.into_iter().map(excuse) {
            let is_doubtful = is_guess && found.is_error() && !found.is_unsupported();
            let doubt = |found: Diagnostic| found.into_warning().note("the answers about the host were made up");
            self.findings.add(if is_doubtful { doubt(found) } else { found }, Some(&subject.id));
        }
        let compiled = compiled?;
        for (index, state) in compiled.states.iter().enumerate() {
            let key = (state.sls.clone(), state.id.clone(), state.function.clone());
            *self.support.entry(key).or_insert(true) &= compiled.unsupported.binary_search(&index).is_err();
        }
        Some(compiled)
    }
}
