//! Running order, as Salt 3008 has it.
//!
//! Of the states whose requisites have run, the one with the lowest order goes next. A state borrows the order of one
//! that needs it directly, if that is lower.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use fleetd_shared::diagnostic::{Diagnostic, Location};
use fleetd_shared::state::{Requisite, RequisiteKind};
use fleetd_shared::text::did_you_mean;
use fleetd_shared::yaml::{Node, Scalar};
use indexmap::IndexMap;

use crate::Stop;
use crate::declaration::{self, Declaration};
use crate::finder::Finder;
use crate::high::add_requisites;

/// The requisites that affect order, each with its weight in borrowing one.
pub(crate) const ORDERING: &[(&str, u8)] = &[
    ("require", 3),
    ("require_any", 4),
    ("watch", 7),
    ("watch_any", 8),
    ("prereq", 3),
    ("onfail", 0),
    ("onfail_any", 1),
    ("onfail_all", 2),
    ("onchanges", 5),
    ("onchanges_any", 6),
];
/// For any other module, `watch` is `require`.
const WATCHING_MODULES: &[&str] =
    &["at", "cmd", "docker_container", "etcd", "module", "mount", "pkg", "service", "supervisord", "test"];
/// Orders are counted in these parts of one, so that each of `names` has a place within its declaration's order.
pub(crate) const STEPS: i64 = 10_000;
const FAR_END: i64 = 1_000_000;

pub(crate) struct Ordered {
    pub declaration: Declaration,
    pub requisites: Vec<Requisite>,
    /// In [`STEPS`].
    pub order: i64,
    pub prereq: Prereq,
    /// Mistakes that fail this state alone.
    pub mistakes: Vec<Diagnostic>,
}

impl Ordered {
    /// For a state that is looked at apart from any other.
    pub fn alone(declaration: Declaration) -> Self {
        Self { declaration, requisites: Vec::new(), order: 0, prereq: Prereq::default(), mistakes: Vec::new() }
    }
}

/// Keeps the states with this ID, and all that they need.
pub(crate) fn needed_for(id: &str, ordered: Vec<Ordered>) -> Result<Vec<Ordered>, Diagnostic> {
    let ordered: Vec<Ordered> = ordered.into_iter().filter(|state| !state.prereq.is_trial).collect();
    let mut is_kept: Vec<bool> = ordered.iter().map(|state| state.declaration.id == id).collect();
    if !is_kept.contains(&true) {
        let hint = did_you_mean(id, ordered.iter().map(|state| &state.declaration.id));
        return Err(Diagnostic::error(format!("there is no state with the ID `{id}`")).hint(hint));
    }
    let mut unvisited: Vec<usize> = (0..ordered.len()).filter(|index| is_kept[*index]).collect();
    while let Some(index) = unvisited.pop() {
        let needed = ordered[index].requisites.iter().map(|requisite| requisite.state);
        unvisited.extend(needed.filter(|needed| !std::mem::replace(&mut is_kept[*needed], true)));
    }
    let kept: Vec<usize> = (0..ordered.len()).filter(|index| is_kept[*index]).collect();
    let renumber = |(mut state, _): (Ordered, bool)| {
        state.requisites.iter_mut().for_each(|needed| needed.state = kept.partition_point(|old| *old < needed.state));
        state
    };
    Ok(ordered.into_iter().zip(is_kept).filter(|(_, is_kept)| *is_kept).map(renumber).collect())
}

/// A state's part in `prereq`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Prereq {
    pub asks: bool,
    pub is_asked: bool,
    /// Set for the dry run of an asked state, which comes before those that ask, and is listed as a state of its own.
    pub is_trial: bool,
}

#[derive(Clone)]
struct Edge {
    kind: RequisiteKind,
    weight: u8,
    at: Location,
}

/// For each state, the states that must come after it.
type Followers = Vec<IndexMap<usize, Vec<Edge>>>;

pub(crate) fn sort(declarations: Vec<Declaration>) -> Result<Vec<Ordered>, Stop> {
    let mut states = Vec::new();
    for mut declaration in declarations {
        if !WATCHING_MODULES.contains(&declaration.module.as_str()) {
            for (watch, require) in [("watch", "require"), ("watch_any", "require_any")] {
                declaration
                    .arguments
                    .shift_remove(watch)
                    .into_iter()
                    .for_each(|watched| add_requisites(&mut declaration, require, watched));
            }
        }
        states.extend(declaration::expand_names(declaration)?);
    }
    let mut followers = followers(&states)?;
    let prereqs = add_trials(&mut states, &mut followers);
    let written = written_orders(&states)?;
    let last = written
        .iter()
        .filter_map(|order| order.ok())
        .fold(1, |last, order| if order >= last { order + 100 } else { last });
    let stated: Vec<i64> = written.iter().map(|order| order.unwrap_or_else(|beyond| last + beyond) * STEPS).collect();
    let own = |index: usize| {
        stated[index] + states[index].name_number + if stated[index] < 0 { (last + FAR_END) * STEPS } else { 0 }
    };
    let priority = |index: usize| {
        let (mut borrowed, mut heaviest) = (own(index), 0);
        for (follower, edge) in
            followers[index].iter().flat_map(|(follower, edges)| edges.iter().map(move |edge| (follower, edge)))
        {
            if edge.weight >= heaviest {
                (borrowed, heaviest) = (borrowed.min(stated[*follower]), edge.weight);
            }
        }
        let state = &states[index];
        Reverse((borrowed, own(index), format!("{}{}{}", state.module, state.name, state.function), &state.id, index))
    };

    let mut awaited = vec![0; states.len()];
    followers.iter().flat_map(IndexMap::keys).for_each(|follower| awaited[*follower] += 1);
    let mut ready: BinaryHeap<_> = (0..states.len()).filter(|index| awaited[*index] == 0).map(priority).collect();
    let mut sequence = Vec::new();
    while let Some(Reverse((.., index))) = ready.pop() {
        for follower in followers[index].keys() {
            awaited[*follower] -= 1;
            ready.extend((awaited[*follower] == 0).then(|| priority(*follower)));
        }
        sequence.push(index);
    }
    if let Some(stuck) = awaited.iter().position(|count| *count > 0) {
        return Err(cycle(&states, &followers, &awaited, stuck).into());
    }
    let real: Vec<usize> = sequence.iter().copied().filter(|index| !prereqs[*index].is_trial).collect();
    let (mut requisites, mut mistakes) = (requisites(&real, &followers), vec![Vec::new(); states.len()]);
    add_listeners(&states[..real.len()], &real, &mut requisites, &mut mistakes);
    let ordered = sequence.into_iter().map(|index| Ordered {
        declaration: states[index].clone(),
        requisites: std::mem::take(&mut requisites[index]),
        order: own(index),
        prereq: prereqs[index],
        mistakes: std::mem::take(&mut mistakes[index]),
    });
    Ok(ordered.collect())
}

/// Where each state stands in the run. Trials come last among the states, and have no place.
fn places(run: &[usize]) -> Vec<usize> {
    let mut places = vec![0; run.len()];
    run.iter().enumerate().for_each(|(place, index)| places[*index] = place);
    places
}

/// A `prereq` names the later state, which in turn requires the one that asks.
fn requisites(run: &[usize], followers: &Followers) -> Vec<Vec<Requisite>> {
    let (places, mut requisites) = (places(run), vec![Vec::new(); followers.len()]);
    for first in run.iter().copied() {
        for (then, edges) in followers[first].iter().filter(|(then, _)| **then < run.len()) {
            for Edge { kind, .. } in edges {
                let is_prereq = *kind == RequisiteKind::Prereq;
                requisites[first].extend(is_prereq.then_some(Requisite { kind: *kind, state: places[*then] }));
                let kind = if is_prereq { RequisiteKind::Require } else { *kind };
                requisites[*then].push(Requisite { kind, state: places[first] });
            }
        }
    }
    requisites
}

/// `listen` has no say in the order, and as in Salt a target that does not exist stops no other state.
fn add_listeners(
    states: &[Declaration],
    run: &[usize],
    requisites: &mut [Vec<Requisite>],
    mistakes: &mut [Vec<Diagnostic>],
) {
    let (finder, places) = (Finder::new(states), places(run));
    for (index, state) in states.iter().enumerate() {
        for name in ["listen", "listen_in"] {
            for item in state.argument(name).map_or(&[][..], Node::items) {
                for other in
                    finder.find(item, index).map_err(|mistake| mistakes[index].push(mistake)).unwrap_or_default()
                {
                    let (listener, heard) = if name == "listen" { (index, other) } else { (other, index) };
                    requisites[listener].push(Requisite { kind: RequisiteKind::Listen, state: places[heard] });
                }
            }
        }
    }
}

/// Each state's number, or as the error how far past the last number it goes.
fn written_orders(states: &[Declaration]) -> Result<Vec<Result<i64, i64>>, Diagnostic> {
    let order = |state: &Declaration| match state.argument("order").map(|order| (order.as_scalar(), order)) {
        None => Ok(state.position.ok_or(0)),
        Some((Some(Scalar::Text("first")), _)) => Ok(Ok(0)),
        Some((Some(Scalar::Int(number)), _)) if i32::try_from(number).is_ok() => Ok(Ok(number)),
        Some((Some(Scalar::Text("last")), _)) => Ok(Err(FAR_END)),
        Some((_, order)) => Err(order.error("this is not an order").hint("use a whole number, `first` or `last`")),
    };
    states.iter().map(order).collect()
}

fn followers(states: &[Declaration]) -> Result<Followers, Stop> {
    let finder = Finder::new(states);
    let mut followers: Followers = states.iter().map(|_| IndexMap::new()).collect();
    let mut mistakes = Vec::new();
    for (index, state) in states.iter().enumerate() {
        for (name, weight) in ORDERING {
            for item in state.argument(name).map_or(&[][..], Node::items) {
                for other in finder.find(item, index).map_err(|mistake| mistakes.push(mistake)).unwrap_or_default() {
                    let (first, then) = if *name == "prereq" { (index, other) } else { (other, index) };
                    let edge = Edge {
                        kind: RequisiteKind::parse(name).unwrap_or(RequisiteKind::Require),
                        weight: *weight,
                        at: item.at.clone(),
                    };
                    let edges = followers[first].entry(then).or_default();
                    if edges.last().is_none_or(|last| (last.weight, last.kind) != (edge.weight, edge.kind)) {
                        edges.push(edge);
                    }
                }
            }
        }
    }
    if mistakes.is_empty() { Ok(followers) } else { Err(Stop::Failed(mistakes)) }
}

/// Adds a trial for each state that a `prereq` names. It waits for what that state waits for, bar those that ask.
fn add_trials(states: &mut Vec<Declaration>, followers: &mut Followers) -> Vec<Prereq> {
    const WEIGHT: u8 = 9;
    let mut prereqs = vec![Prereq::default(); states.len()];
    let mut trials: IndexMap<usize, IndexMap<usize, Vec<Edge>>> = IndexMap::new();
    for (asker, after) in followers.iter().enumerate() {
        for (asked, edge) in after
            .iter()
            .filter_map(|(asked, edges)| Some((*asked, edges.iter().find(|edge| edge.kind == RequisiteKind::Prereq)?)))
        {
            (prereqs[asker].asks, prereqs[asked].is_asked) = (true, true);
            trials.entry(asked).or_default().insert(asker, vec![Edge { weight: WEIGHT, ..edge.clone() }]);
        }
    }
    for after in followers.iter_mut() {
        let copy = |(asked, edges): (&usize, &Vec<Edge>)| {
            let trial = states.len() + trials.get_index_of(asked)?;
            Some((trial, edges.clone())).filter(|_| edges.iter().all(|edge| edge.kind != RequisiteKind::Prereq))
        };
        let copies: Vec<_> = after.iter().filter_map(copy).collect();
        after.extend(copies);
    }
    for (asked, askers) in trials {
        states.push(states[asked].clone());
        prereqs.push(Prereq { is_trial: true, ..prereqs[asked] });
        followers.push(askers);
    }
    prereqs
}

/// Walks back from a state that could not run, through others that could not, until one comes round again.
fn cycle(states: &[Declaration], followers: &Followers, awaited: &[usize], stuck: usize) -> Diagnostic {
    let blocked = followers.iter().enumerate().filter(|(first, _)| awaited[*first] > 0);
    let needs: HashMap<usize, (usize, &Edge)> =
        blocked.flat_map(|(first, after)| after.iter().map(move |(then, edges)| (*then, (first, &edges[0])))).collect();
    let mut path = indexmap::IndexSet::from([stuck]);
    loop {
        let (needed, edge) = needs[&path[path.len() - 1]];
        if let (start, false) = path.insert_full(needed) {
            let ids: Vec<&str> =
                path.iter().skip(start).chain([&needed]).map(|index| states[*index].id.as_str()).collect();
            return edge
                .at
                .error(format!("these states need each other: {}", ids.join(" → ")))
                .hint("remove one of the requisites");
        }
    }
}
