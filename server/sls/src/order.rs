//! Running order: as written, but for `order`, and with each requisite pulled ahead of the state that needs it.

use std::collections::HashMap;

use fleetd_shared::diagnostic::{Diagnostic, Location};
use fleetd_shared::state::{Requisite, RequisiteKind};
use fleetd_shared::text::{closest, glob_matches, is_glob};
use fleetd_shared::yaml::{Kind, Node, Scalar};

use crate::Stop;
use crate::declaration::Declaration;

pub(crate) struct Ordered {
    pub declaration: Declaration,
    pub requisites: Vec<Requisite>,
}

struct Edge {
    kind: RequisiteKind,
    to: usize,
    at: Location,
}

pub(crate) fn sort(declarations: Vec<Declaration>) -> Result<Vec<Ordered>, Stop> {
    let ranked = declarations.into_iter().enumerate().map(|(index, state)| Ok((rank(&state, index)?, state)));
    let mut ranked: Vec<_> = ranked.collect::<Result<_, Diagnostic>>()?;
    ranked.sort_by_key(|(rank, _)| *rank);
    let states: Vec<Declaration> = ranked.into_iter().map(|(_, state)| state).collect();

    let edges = edges(&states)?;
    let position = positions(&states, &edges)?;
    let ordered = states.into_iter().zip(edges).zip(&position).map(|((declaration, edges), place)| {
        let requisites = edges.iter().map(|edge| Requisite { kind: edge.kind, state: position[edge.to] }).collect();
        (place, Ordered { declaration, requisites })
    });
    let mut ordered: Vec<_> = ordered.collect();
    ordered.sort_by_key(|(place, _)| **place);
    Ok(ordered.into_iter().map(|(_, state)| state).collect())
}

/// A band and a number: `first`, then numbers (written order counts from 10000), then negative ones, then `last`.
fn rank(state: &Declaration, index: usize) -> Result<(u8, i64), Diagnostic> {
    let Some(order) = state.argument("order") else { return Ok((1, 10_000 + index as i64)) };
    match order.as_scalar() {
        Some(Scalar::Text("first")) => Ok((0, 0)),
        Some(Scalar::Int(number)) => Ok((if number < 0 { 2 } else { 1 }, number)),
        Some(Scalar::Text("last")) => Ok((3, 0)),
        _ => Err(order.error("this is not an order").hint("use a whole number, `first` or `last`")),
    }
}

fn edges(states: &[Declaration]) -> Result<Vec<Vec<Edge>>, Stop> {
    let finder = Finder::new(states);
    let mut edges: Vec<Vec<Edge>> = states.iter().map(|_| Vec::new()).collect();
    let mut mistakes = Vec::new();
    for (index, state) in states.iter().enumerate() {
        for (name, argument) in &state.arguments {
            let Some((kind, inverse)) = RequisiteKind::parse(name) else { continue };
            for item in argument.value.items() {
                for other in finder.find(item, index).map_err(|mistake| mistakes.push(mistake)).unwrap_or_default() {
                    let (from, to) = if inverse { (other, index) } else { (index, other) };
                    edges[from].push(Edge { kind, to, at: item.at.clone() });
                }
            }
        }
    }
    edges.iter_mut().for_each(|edges| edges.sort_by_key(|edge| edge.to));
    if mistakes.is_empty() { Ok(edges) } else { Err(Stop::Failed(mistakes)) }
}

/// Where each state runs. The walk keeps its own stack, because a chain of requisites can be as long as the tree.
fn positions(states: &[Declaration], edges: &[Vec<Edge>]) -> Result<Vec<usize>, Diagnostic> {
    let mut position = vec![None; states.len()];
    let mut entered = vec![false; states.len()];
    let mut placed = 0;
    for start in 0..states.len() {
        let mut path = if entered[start] { Vec::new() } else { vec![(start, edges[start].iter())] };
        while let Some((state, pending)) = path.last_mut() {
            entered[*state] = true;
            match pending.find(|edge| position[edge.to].is_none()) {
                Some(edge) if entered[edge.to] => {
                    let cycle =
                        path.iter().map(|(state, _)| *state).skip_while(|state| *state != edge.to).chain([edge.to]);
                    let cycle: Vec<&str> = cycle.map(|state| states[state].id.as_str()).collect();
                    let message = format!("these states need each other: {}", cycle.join(" → "));
                    return Err(edge.at.error(message).hint("remove one of the requisites"));
                }
                Some(edge) => path.push((edge.to, edges[edge.to].iter())),
                None => {
                    position[*state] = Some(placed);
                    placed += 1;
                    path.pop();
                }
            }
        }
    }
    Ok(position.into_iter().flatten().collect())
}

/// Finds the states that a requisite names.
struct Finder<'a> {
    states: &'a [Declaration],
    by_id_or_name: HashMap<&'a str, Vec<usize>>,
}

impl<'a> Finder<'a> {
    fn new(states: &'a [Declaration]) -> Self {
        let mut by_id_or_name: HashMap<&str, Vec<usize>> = HashMap::new();
        for (index, state) in states.iter().enumerate() {
            by_id_or_name.entry(&state.id).or_default().push(index);
            if state.name != state.id {
                by_id_or_name.entry(&state.name).or_default().push(index);
            }
        }
        Self { states, by_id_or_name }
    }

    /// `item` is `module: id-or-name`, `sls: name` or a bare ID. A pattern never matches the state that asks.
    fn find(&self, item: &Node, asking: usize) -> Result<Vec<usize>, Diagnostic> {
        let (module, wanted) = match &item.kind {
            Kind::Map(entries) if entries.len() == 1 => (entries[0].0.text()?, entries[0].1.text()?),
            Kind::Map(_) => return Err(item.error("a requisite names one state").hint("start each with `- `")),
            _ => ("id", item.text()?),
        };
        let module = module.split('.').next().unwrap_or(module);
        let in_module = |index: &usize| module == "id" || self.states[*index].module == module;
        let others = || (0..self.states.len()).filter(|index| *index != asking);
        let exact = self.by_id_or_name.get(wanted).map_or(&[][..], Vec::as_slice);
        let mut found: Vec<usize> = match module {
            "sls" => others().filter(|index| glob_matches(wanted, &self.states[*index].sls)).collect(),
            _ => exact.iter().copied().filter(in_module).collect(),
        };
        if found.is_empty() && is_glob(wanted) {
            let matches = |state: &Declaration| glob_matches(wanted, &state.id) || glob_matches(wanted, &state.name);
            found = others().filter(in_module).filter(|index| matches(&self.states[*index])).collect();
        }
        if !found.is_empty() {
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
