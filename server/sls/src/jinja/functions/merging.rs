//! Salt's ways of merging dicts.

use fleetd_shared::diagnostic::Problem;
use minijinja::Value;
use minijinja::value::ValueKind;

use super::Functions;
use crate::jinja::Outcome;
use crate::jinja::arguments::{Argument, bind};
use crate::jinja::errors::{defined, fail};
use crate::jinja::python::convert::{Member, deep_copy};
use crate::jinja::python::objects::{Dict, List, as_dict, items, kind_of, pairs, update};

pub(super) const FUNCTIONS: Functions = &[
    ("defaults.deepcopy", |_, arguments| {
        bind(arguments, ["source"]).and_then(|[source]| deep_copy(source.required()?))
    }),
    ("defaults.merge", |_, arguments| defaults_merge(arguments)),
    ("defaults.update", |_, arguments| defaults_update(arguments)),
    ("slsutil.merge", |_, arguments| slsutil_merge(arguments)),
    ("slsutil.merge_all", |_, arguments| slsutil_merge_all(arguments)),
    ("slsutil.update", |_, arguments| slsutil_update(arguments)),
];

/// The first list, then what the second has and the first lacks.
pub(super) fn join_lists(first: &Value, second: &Value) -> Outcome {
    let first = items(&deep_copy(first)?)?;
    let known: indexmap::IndexSet<Member<'_>> = first.iter().map(Member).collect();
    let more: Vec<Value> = items(second)?.into_iter().filter(|item| !known.contains(&Member(item))).collect();
    Ok(List::value(first.into_iter().chain(more)))
}

/// Changes `base` in place and returns it. Dicts merge at every depth, and lists are replaced unless they are to join.
pub(super) fn merge_into(base: Value, update: &Value, lists_join: bool) -> Outcome {
    let (Some(dict), ValueKind::Map) = (defined(&base)?.downcast_object_ref::<Dict>(), defined(update)?.kind()) else {
        return Err(fail(format!("only dicts can be merged, not {} and {}", kind_of(&base), kind_of(update))));
    };
    for (key, value) in pairs(update)? {
        match (dict.get(&key).filter(|present| present.kind() == value.kind()), value.kind()) {
            (Some(present), ValueKind::Map) => drop(merge_into(present, &value, lists_join)?),
            (Some(present), ValueKind::Seq) if lists_join => dict.insert(key, &join_lists(&present, &value)?)?,
            _ => dict.insert(key, &value)?,
        }
    }
    Ok(base)
}

fn merge_by(strategy: &Argument, first: &Value, second: &Value, lists_join: &Argument) -> Outcome {
    match strategy.text_or("smart")? {
        "aggregate" => {
            Err(fail(Problem::new("the strategy `aggregate` is not supported").next("use recurse, overwrite or list")))
        }
        "list" => {
            let second = as_dict(second)?;
            let pair = |(key, value): (Value, Value)| match second.get(&key) {
                Some(other) => (key, List::value([value, other])),
                None => (key, value),
            };
            Ok(Dict::value(pairs(first)?.into_iter().map(pair)))
        }
        "overwrite" => deep_copy(first).and_then(|merged| update(&merged, second).map(|()| merged)),
        strategy => merge_into(deep_copy(first)?, second, lists_join.flag(false) && strategy != "none"),
    }
}

fn slsutil_merge(arguments: &[Value]) -> Outcome {
    let [first, second, strategy, _, lists] =
        bind(arguments, ["obj_a", "obj_b", "strategy", "renderer", "merge_lists"])?;
    merge_by(&strategy, first.required()?, second.required()?, &lists)
}

fn slsutil_merge_all(arguments: &[Value]) -> Outcome {
    let [dicts, strategy, _, lists] = bind(arguments, ["lst", "strategy", "renderer", "merge_lists"])?;
    dicts.items()?.iter().try_fold(Dict::value([]), |merged, next| merge_by(&strategy, &merged, next, &lists))
}

fn slsutil_update(arguments: &[Value]) -> Outcome {
    let [base, more, recursive, lists] = bind(arguments, ["dest", "upd", "recursive_update", "merge_lists"])?;
    let (base, more) = (base.required()?.clone(), more.required()?);
    if recursive.flag(true) { merge_into(base, more, lists.flag(false)) } else { update(&base, more).map(|()| base) }
}

fn destination(dict: &Argument, in_place: &Argument) -> Outcome {
    if in_place.flag(true) {
        dict.required().cloned()
    } else {
        dict.some().map_or_else(|| Ok(Dict::value([])), deep_copy)
    }
}

fn defaults_merge(arguments: &[Value]) -> Outcome {
    let [base, more, lists, in_place, _] = bind(arguments, ["dest", "src", "merge_lists", "in_place", "convert_none"])?;
    let base = destination(&base, &in_place)?;
    more.some().map_or(Ok(base.clone()), |more| merge_into(base, more, lists.flag(false)))
}

/// Lays each value of a dict over its own copy of the defaults.
fn defaults_update(arguments: &[Value]) -> Outcome {
    let [nodes, defaults, lists, in_place, _] =
        bind(arguments, ["dest", "defaults", "merge_lists", "in_place", "convert_none"])?;
    let nodes = destination(&nodes, &in_place)?;
    for (name, own) in pairs(&nodes)? {
        let defaults = defaults.some().map_or_else(|| Ok(Dict::value([])), deep_copy)?;
        let merged = if own.is_none() { defaults } else { merge_into(defaults, &own, lists.flag(true))? };
        as_dict(&nodes)?.insert(name, &merged)?;
    }
    Ok(nodes)
}
