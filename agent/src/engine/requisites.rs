//! What a state's requisites say about running it.

use fleetd_shared::state::{RequisiteKind, State, StateRun};

/// How an earlier state ended.
#[derive(Debug, Clone, Copy)]
pub(super) struct Ending {
    pub failed: bool,
    pub changed: bool,
}

impl Ending {
    pub fn triggers(self) -> bool {
        self.changed && !self.failed
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Gate {
    Run { triggered: bool },
    Skip(&'static str),
    Fail(String),
}

pub(super) fn of_kind(state: &State, kind: RequisiteKind) -> impl Iterator<Item = usize> {
    state.requisites.iter().filter(move |requisite| requisite.kind == kind).map(|requisite| requisite.state)
}

/// A state that has not run yet, as when a `prereq` looks ahead, counts for nothing.
pub(super) fn decide(state: &State, run: &StateRun, endings: &[Ending]) -> Gate {
    use RequisiteKind::{Onchanges, Onfail, OnfailAll, Require, RequireAny, Watch, WatchAny};
    let of = |kind| of_kind(state, kind).filter(|index| *index < endings.len());
    let has = |kind| of_kind(state, kind).next().is_some();
    let (failed, changed) = (|index: usize| endings[index].failed, |index: usize| endings[index].triggers());

    let all_failed = [RequireAny, WatchAny].into_iter().filter(|kind| of(*kind).all(failed)).flat_map(of);
    let culprits = of(Require).chain(of(Watch)).filter(|index| failed(*index)).chain(all_failed);
    let mut culprits: Vec<String> =
        culprits.map(|index| format!("{}.{}", run.states[index].sls, run.states[index].id)).collect();
    culprits.dedup();
    if !culprits.is_empty() {
        Gate::Fail(format!("One or more requisite failed: {}", culprits.join(", ")))
    } else if (has(Onfail) && !of(Onfail).any(failed)) || !of(OnfailAll).all(failed) {
        Gate::Skip("State was not run because onfail req did not change")
    } else if has(Onchanges) && !of(Onchanges).any(changed) {
        Gate::Skip("State was not run because none of the onchanges reqs changed")
    } else {
        Gate::Run { triggered: of(Watch).chain(of(WatchAny)).any(changed) }
    }
}
