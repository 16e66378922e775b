//! Salt's ways of merging dicts.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::Outcome;
use super::arguments::bind;
use super::errors::fail;
use super::objects::{Dict, List, items, pairs, to_data, to_value, update};

pub(super) fn deep_copy(value: &Value) -> Outcome {
    to_data(value).map(|data| to_value(&data))
}

/// The first list, then what the second has and the first lacks.
pub(super) fn join_lists(first: &Value, second: &Value) -> Outcome {
    let first = items(&deep_copy(first)?)?;
    let known: indexmap::IndexSet<&Value> = first.iter().collect();
    let more: Vec<Value> = items(second)?.into_iter().filter(|item| !known.contains(item)).collect();
    Ok(List::value(first.into_iter().chain(more)))
}

/// Changes `base` in place and returns it. Dicts merge at every depth, and lists are replaced unless they are to join.
pub(super) fn merge_into(base: Value, update: &Value, lists_join: bool) -> Outcome {
    let (Some(dict), ValueKind::Map) = (base.downcast_object_ref::<Dict>(), update.kind()) else {
        return Err(fail(format!("only dicts can be merged, not a {} and a {}", base.kind(), update.kind())));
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

pub(super) fn slsutil_merge(arguments: &[Value]) -> Outcome {
    let [first, second, strategy, _, lists] =
        bind(arguments, ["obj_a", "obj_b", "strategy", "renderer", "merge_lists"])?;
    let merged = deep_copy(first.required()?)?;
    match strategy.text_or("smart")? {
        "overwrite" => update(&merged, second.required()?).map(|()| merged),
        other @ ("list" | "aggregate") => {
            Err(fail(format!("the strategy `{other}` is not supported; use recurse or overwrite")))
        }
        _ => merge_into(merged, second.required()?, lists.flag(false)),
    }
}

pub(super) fn slsutil_update(arguments: &[Value]) -> Outcome {
    let [base, more, recursive, lists] = bind(arguments, ["dest", "upd", "recursive_update", "merge_lists"])?;
    let (base, more) = (base.required()?.clone(), more.required()?);
    if recursive.flag(true) { merge_into(base, more, lists.flag(false)) } else { update(&base, more).map(|()| base) }
}

pub(super) fn defaults_merge(arguments: &[Value]) -> Outcome {
    let [base, more, lists, in_place, _] = bind(arguments, ["dest", "src", "merge_lists", "in_place", "convert_none"])?;
    let base = if in_place.flag(true) {
        base.required()?.clone()
    } else {
        base.some().map_or_else(|| Ok(Dict::value([])), deep_copy)?
    };
    more.some().map_or(Ok(base.clone()), |more| merge_into(base, more, lists.flag(false)))
}
