//! What a state's requisites say about running it.

use fleetd_shared::state::{RequisiteKind, State, StateRun};

/// How an earlier state ended.
#[derive(Debug, Clone, Copy)]
pub(super) struct Ending {
    pub failed: bool,
    pub changed: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Gate {
    Run { triggered: bool },
    Skip(&'static str),
    Fail(String),
}

pub(super) fn decide(state: &State, run: &StateRun, endings: &[Ending]) -> Gate {
    use RequisiteKind::{Onchanges, Onfail, Require, Watch};
    if state.requisites.iter().any(|requisite| requisite.state >= endings.len()) {
        return Gate::Fail("A requisite has not run yet".into());
    }
    let of =
        |kind| state.requisites.iter().filter(move |requisite| requisite.kind == kind).map(|requisite| requisite.state);
    let changed = |index: usize| endings[index].changed && !endings[index].failed;

    let mut failed: Vec<String> = (of(Require).chain(of(Watch)).filter(|index| endings[*index].failed))
        .map(|index| format!("{}.{}", run.states[index].sls, run.states[index].id))
        .collect();
    failed.dedup();
    if !failed.is_empty() {
        Gate::Fail(format!("One or more requisite failed: {}", failed.join(", ")))
    } else if of(Onfail).next().is_some() && !of(Onfail).any(|index| endings[index].failed) {
        Gate::Skip("State was not run because onfail req did not change")
    } else if of(Onchanges).next().is_some() && !of(Onchanges).any(changed) {
        Gate::Skip("State was not run because none of the onchanges reqs changed")
    } else {
        Gate::Run { triggered: of(Watch).any(changed) }
    }
}
