//! Functions that read pillar, grains and settings.

use std::sync::Arc;

use fleetd_shared::text::glob_matches;
use fleetd_shared::yaml::Scalar;
use minijinja::Value;
use minijinja::value::ValueKind;

use super::Functions;
use super::merging::{self, merge_into};
use super::tree::only_base;
use crate::jinja::Outcome;
use crate::jinja::arguments::{Argument, bind, bind_after_values};
use crate::jinja::errors::fail;
use crate::jinja::python::convert::deep_copy;
use crate::jinja::python::objects::{Dict, List, as_dict, items, update};
use crate::jinja::python::print;
use crate::jinja::scope::Compilation;

pub(super) const FUNCTIONS: Functions = &[
    ("config.get", config_get),
    ("config.items", |compilation, _| Ok(compilation.opts.clone())),
    ("config.merge", |compilation, arguments| config_option(compilation, arguments, false)),
    ("config.option", |compilation, arguments| config_option(compilation, arguments, true)),
    ("grains.equals", grains_equal),
    ("grains.fetch", grains_get),
    ("grains.filter_by", |compilation, arguments| filter_by(&compilation.grains, "grain", arguments)),
    ("grains.get", grains_get),
    ("grains.has_value", |compilation, arguments| Ok(find(&compilation.grains, arguments)?.is_some().into())),
    ("grains.item", |compilation, arguments| pick(&compilation.grains, arguments)),
    ("grains.items", |compilation, _| Ok(compilation.grains.clone())),
    ("grains.ls", |compilation, _| {
        Ok(List::value(items(&compilation.grains)?.into_iter().collect::<std::collections::BTreeSet<_>>()))
    }),
    ("pillar.data", |compilation, _| deep_copy(&compilation.pillar)),
    ("pillar.fetch", pillar_get),
    ("pillar.filter_by", |compilation, arguments| filter_by(&compilation.pillar, "pillar", arguments)),
    ("pillar.get", pillar_get),
    ("pillar.item", |compilation, arguments| pick(&compilation.pillar, arguments)),
    ("pillar.items", |compilation, _| deep_copy(&compilation.pillar)),
    ("pillar.keys", pillar_keys),
    ("pillar.ls", |compilation, _| items(&compilation.pillar).map(List::value)),
    ("pillar.raw", pillar_raw),
];

/// Follows `a:b:c` through dicts and lists. The result is the value itself, not a copy.
pub(crate) fn traverse(data: &Value, key: &Value, delimiter: &str) -> Option<Value> {
    fn step(value: &Value, part: &Value) -> Option<Value> {
        let typed = match part.as_str().map(Scalar::resolve) {
            Some(Scalar::Int(number)) => number.into(),
            Some(Scalar::Bool(flag)) => flag.into(),
            Some(Scalar::Float(number)) => number.into(),
            _ => part.clone(),
        };
        if let Some(dict) = value.downcast_object_ref::<Dict>() {
            return dict.get(part).or_else(|| (typed != *part).then(|| dict.get(&typed))?);
        }
        let list = (value.kind() == ValueKind::Seq).then(|| items(value).ok())??;
        let key = if typed.is_integer() { &typed } else { part };
        let in_a_dict = list.iter().find_map(|item| item.downcast_object_ref::<Dict>()?.get(key));
        in_a_dict.or_else(|| value.get_item(key).ok().filter(|item| !item.is_undefined()))
    }
    let parts = match key.as_str() {
        Some(path) => path.split(delimiter).map(Value::from).collect(),
        None => items(key).unwrap_or_else(|_| vec![key.clone()]),
    };
    parts.iter().try_fold(data.clone(), |value, part| step(&value, part))
}

fn find(data: &Value, arguments: &[Value]) -> Outcome<Option<Value>> {
    let [key, delimiter] = bind(arguments, ["key", "delimiter"])?;
    Ok(traverse(data, key.required()?, delimiter.text_or(":")?))
}

fn pick(data: &Value, arguments: &[Value]) -> Outcome {
    let (keys, [default, delimiter]) = bind_after_values(arguments, ["default", "delimiter"])?;
    let (picked, delimiter) = (Dict::value([]), delimiter.text_or(":")?);
    for key in keys {
        as_dict(&picked)?.insert(key.clone(), &traverse(data, key, delimiter).unwrap_or_else(|| default.or("")))?;
    }
    Ok(picked)
}

fn pillar_get(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [key, default, merge, lists, delimiter, pillarenv, saltenv, _] = bind(
        arguments,
        ["key", "default", "merge", "merge_nested_lists", "delimiter", "pillarenv", "saltenv", "unmask"],
    )?;
    only_base(&pillarenv).and(only_base(&saltenv))?;
    let (default, lists_join) =
        (default.or(""), lists.some().map_or(compilation.templates.options.pillar.merge_lists, Value::is_true));
    match (traverse(&compilation.pillar, key.required()?, delimiter.text_or(":")?), default.kind()) {
        (None, ValueKind::Map | ValueKind::Seq) if merge.flag(false) => deep_copy(&default),
        (Some(found), kind) if !merge.flag(false) || found.kind() != kind => Ok(found),
        (Some(found), ValueKind::Map) => merge_into(deep_copy(&default)?, &found, lists_join),
        (Some(found), ValueKind::Seq) => merging::join_lists(&default, &found),
        (found, _) => Ok(found.unwrap_or(default)),
    }
}

fn pillar_keys(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let found = find(&compilation.pillar, arguments)?.ok_or_else(|| fail("the pillar has no such key"))?;
    as_dict(&found)?;
    items(&found).map(List::value)
}

fn pillar_raw(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [key, _] = bind(arguments, ["key", "unmask"])?;
    let Some(key) = key.some() else { return Ok(compilation.pillar.clone()) };
    Ok(as_dict(&compilation.pillar)?.get(key).unwrap_or_else(|| Dict::value([])))
}

fn grains_get(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [key, default, delimiter, _] = bind(arguments, ["key", "default", "delimiter", "ordered"])?;
    traverse(&compilation.grains, key.required()?, delimiter.text_or(":")?)
        .as_ref()
        .map_or(Ok(default.or("")), deep_copy)
}

fn grains_equal(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [key, value] = bind(arguments, ["key", "value"])?;
    Ok((print::text(&grains_get(compilation, &[key.required()?.clone()])?)? == value.printed()?).into())
}

/// Options beat grains, and grains beat pillar.
fn sources<'a>(compilation: &'a Compilation, omitted: [&'a Argument; 3]) -> impl DoubleEndedIterator<Item = &'a Value> {
    let sources = [&compilation.opts, &compilation.grains, &compilation.pillar].into_iter().zip(omitted);
    sources.filter(|(_, is_omitted)| !is_omitted.flag(false)).map(|(source, _)| source)
}

fn config_get(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [key, default, delimiter, merge, no_opts, no_pillar, _, no_grains] = bind(
        arguments,
        ["key", "default", "delimiter", "merge", "omit_opts", "omit_pillar", "omit_master", "omit_grains"],
    )?;
    let mut sources: Vec<Value> = sources(compilation, [&no_opts, &no_grains, &no_pillar]).cloned().collect();
    if let Some(strategy) = merge.some() {
        let merged = Dict::value([]);
        for source in sources.iter().rev().map(deep_copy) {
            match strategy.as_str() {
                Some("overwrite") => update(&merged, &source?)?,
                _ => drop(merge_into(merged.clone(), &source?, compilation.templates.options.pillar.merge_lists)?),
            }
        }
        sources = vec![merged];
    }
    let (key, delimiter) = (key.required()?, delimiter.text_or(":")?);
    Ok(sources.iter().find_map(|source| traverse(source, key, delimiter)).unwrap_or_else(|| default.or("")))
}

/// The key is taken whole, colons and all.
fn config_option(compilation: &Arc<Compilation>, arguments: &[Value], reads_grains: bool) -> Outcome {
    let [key, default, no_opts, no_grains, no_pillar, _] =
        bind(arguments, ["value", "default", "omit_opts", "omit_grains", "omit_pillar", "omit_master"])?;
    let key = key.required()?;
    let mut sources = sources(compilation, [&no_opts, &no_grains, &no_pillar])
        .filter(|source| reads_grains || !std::ptr::eq(*source, &compilation.grains));
    let found = sources.find_map(|source| source.downcast_object_ref::<Dict>()?.get(key));
    Ok(found.or_else(|| default.some().cloned()).unwrap_or_else(|| "".into()))
}

/// Picks the entry of a table whose key matches a grain, or a value of the pillar.
fn filter_by(data: &Value, key_name: &'static str, arguments: &[Value]) -> Outcome {
    let [table, key, merge, default, base] = bind(arguments, ["lookup_dict", key_name, "merge", "default", "base"])?;
    let (keys, table) = (table.items()?, as_dict(table.required()?)?);
    let entry = |key: &Value| table.get(key).filter(|entry| !entry.is_none());
    let values = match traverse(data, &key.or("os_family"), ":") {
        Some(list) if list.kind() == ValueKind::Seq => items(&list)?,
        value => value.into_iter().collect(),
    };
    let matching = |value: &Value| entry(keys.iter().find(|key| glob_matches(&key.to_string(), &value.to_string()))?);
    let mut chosen = values.iter().find_map(matching).or_else(|| entry(&default.or("default")));
    if let Some(base) = base.some().and_then(entry) {
        chosen = Some(match chosen {
            Some(chosen) if base.kind() == ValueKind::Map => merge_into(deep_copy(&base)?, &chosen, false)?,
            chosen => chosen.unwrap_or(base),
        });
    }
    match (chosen, merge.some().filter(|merge| merge.is_true())) {
        (Some(chosen), Some(merge)) => merge_into(chosen, &deep_copy(merge)?, false),
        (chosen, merge) => Ok(chosen.or_else(|| merge.cloned()).into()),
    }
}
