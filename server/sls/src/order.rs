//! Running order, as Salt 3008 has it.
//!
//! Of the states whose requisites have run, the one with the lowest order goes next. A state borrows the order of one
//! that needs it directly, if that is lower.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use fleetd_shared::diagnostic::{Diagnostic, Location};
use fleetd_shared::state::{Requisite, RequisiteKind};
use fleetd_shared::text::{closest, did_you_mean, glob_matches, is_glob};
use fleetd_shared::yaml::{Kind, Node, Scalar};
use indexmap::IndexMap;

use crate::Stop;
use crate::declaration::{self, Declaration};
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
}

impl Ordered {
    /// For a state that is looked at apart from any other.
    pub fn alone(declaration: Declaration) -> Self {
        Self { declaration, requisites: Vec::new(), order: 0, prereq: Prereq::default() }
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
    kind: Option<RequisiteKind>,
    is_prereq: bool,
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
    let mut requisites = vec![Vec::new(); states.len()];
    let (mut ordered, mut run) = (Vec::new(), 0);
    while let Some(Reverse((.., index))) = ready.pop() {
        for (follower, edges) in &followers[index] {
            requisites[*follower]
                .extend(edges.iter().filter_map(|edge| Some(Requisite { kind: edge.kind?, state: run })));
            awaited[*follower] -= 1;
            ready.extend((awaited[*follower] == 0).then(|| priority(*follower)));
        }
        ordered.push(Ordered {
            declaration: states[index].clone(),
            requisites: std::mem::take(&mut requisites[index]),
            order: own(index),
            prereq: prereqs[index],
        });
        run += usize::from(!prereqs[index].is_trial);
    }
    match awaited.iter().position(|count| *count > 0) {
        Some(stuck) => Err(cycle(&states, &followers, &awaited, stuck).into()),
        None => Ok(ordered),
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
                        kind: RequisiteKind::parse(name),
                        is_prereq: *name == "prereq",
                        weight: *weight,
                        at: item.at.clone(),
                    };
                    let edges = followers[first].entry(then).or_default();
                    if edges.last().is_none_or(|last| (last.weight, last.is_prereq) != (edge.weight, edge.is_prereq)) {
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
        for (asked, edge) in
            after.iter().filter_map(|(asked, edges)| Some((*asked, edges.iter().find(|edge| edge.is_prereq)?)))
        {
            (prereqs[asker].asks, prereqs[asked].is_asked) = (true, true);
            trials.entry(asked).or_default().insert(asker, vec![Edge { weight: WEIGHT, ..edge.clone() }]);
        }
    }
    for after in followers.iter_mut() {
        let copy = |(asked, edges): (&usize, &Vec<Edge>)| {
            let trial = states.len() + trials.get_index_of(asked)?;
            Some((trial, edges.clone())).filter(|_| edges.iter().all(|edge| !edge.is_prereq))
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

/// Finds the states that a requisite names.
pub(crate) struct Finder<'a> {
    states: &'a [Declaration],
    by_id_or_name: HashMap<&'a str, Vec<usize>>,
}

impl<'a> Finder<'a> {
    pub fn new(states: &'a [Declaration]) -> Self {
        let mut by_id_or_name: HashMap<&str, Vec<usize>> = HashMap::new();
        for (index, state) in states.iter().enumerate() {
            let listed = state.argument("names").map_or(&[][..], Node::items).iter().filter_map(Node::as_text);
            for key in listed.chain([state.name.as_str()]).filter(|name| *name != state.id).chain([state.id.as_str()]) {
                by_id_or_name.entry(key).or_default().push(index);
            }
        }
        Self { states, by_id_or_name }
    }

    /// For the `_in` forms, where an ID beats a name, and `sls:` does not reach into includes.
    pub fn find_declared(&self, item: &Node, asking: usize) -> Result<Vec<usize>, Diagnostic> {
        let (module, wanted) = target_of(item)?;
        let mut found = self.find(item, asking)?;
        let is_exact = |index: &usize| {
            *wanted == *if module == "sls" { &self.states[*index].sls } else { &self.states[*index].id }
        };
        if found.iter().any(is_exact) || (module == "sls" && !is_glob(wanted)) {
            found.retain(is_exact);
        }
        Ok(found)
    }

    /// A pattern never matches the state that asks.
    fn find(&self, item: &Node, asking: usize) -> Result<Vec<usize>, Diagnostic> {
        let (module, wanted) = target_of(item)?;
        let in_module = |index: &usize| module == "id" || self.states[*index].module == module;
        let others = || (0..self.states.len()).filter(|index| *index != asking);
        let exact = self.by_id_or_name.get(wanted).map_or(&[][..], Vec::as_slice);
        let in_file =
            |state: &Declaration| state.included_from.iter().chain([&state.sls]).any(|sls| glob_matches(wanted, sls));
        let mut found: Vec<usize> = match module {
            "sls" => others().filter(|index| in_file(&self.states[*index])).collect(),
            _ => exact.iter().copied().filter(in_module).collect(),
        };
        if found.is_empty() && is_glob(wanted) {
            let matches = |state: &Declaration| glob_matches(wanted, &state.id) || glob_matches(wanted, &state.name);
            found = others().filter(in_module).filter(|index| matches(&self.states[*index])).collect();
        }
        if !found.is_empty() || wanted.is_empty() || (module == "sls" && is_glob(wanted)) {
            return Ok(found);
        }
        let near =
            closest(wanted, self.states.iter().map(|state| if module == "sls" { &state.sls } else { &state.id }));
        let hint = match (exact.first(), near) {
            (Some(other), _) => format!("did you mean `{}: {wanted}`?", self.states[*other].module),
            (None, Some(near)) => format!("did you mean `{near}`?"),
            (None, None) => "declare that state, or `include` the file that does".into(),
        };
        Err(item.error(format!("no state matches the requisite `{module}: {wanted}`")).hint(hint))
    }
}

/// Reads `module: id-or-name`, `sls: name` or a bare ID.
fn target_of(item: &Node) -> Result<(&str, &str), Diagnostic> {
    match &item.kind {
        Kind::Map(entries) if entries.len() == 1 => {
            let (module, wanted) = &entries[0];
            Ok((
                module.text()?.split('.').next().unwrap_or_default(),
                wanted.text().map(|_| wanted.as_text().unwrap_or_default())?,
            ))
        }
        Kind::Map(_) => Err(item.error("a requisite names one state").hint("start each with `- `")),
        _ => Ok(("id", item.text()?)),
    }
}
