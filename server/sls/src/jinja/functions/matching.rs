//! `match.*`: whether this machine is among a target's.

use std::sync::Arc;

use fleetd_shared::diagnostic::Problem;
use minijinja::Value;
use minijinja::value::ValueKind;

use super::Functions;
use super::merging::merge_into;
use crate::Data;
use crate::jinja::Outcome;
use crate::jinja::arguments::{Argument, bind, bind_after_values};
use crate::jinja::errors::fail;
use crate::jinja::python::convert::{deep_copy, to_data};
use crate::jinja::python::objects::{Dict, List, as_dict, items, pairs};
use crate::jinja::python::print;
use crate::jinja::scope::Compilation;
use crate::target::{Candidate, Target};

pub(super) const FUNCTIONS: Functions = &[
    ("match.compound", |compilation, arguments| of_kind(compilation, "compound", arguments)),
    ("match.filter_by", filter_by),
    ("match.glob", |compilation, arguments| of_kind(compilation, "glob", arguments)),
    ("match.grain", |compilation, arguments| of_kind(compilation, "grain", arguments)),
    ("match.grain_pcre", |compilation, arguments| of_kind(compilation, "grain_pcre", arguments)),
    ("match.ifelse", if_else),
    ("match.ipcidr", |compilation, arguments| of_kind(compilation, "ipcidr", arguments)),
    ("match.list", |compilation, arguments| of_kind(compilation, "list", arguments)),
    ("match.pcre", |compilation, arguments| of_kind(compilation, "pcre", arguments)),
    ("match.pillar", |compilation, arguments| of_kind(compilation, "pillar", arguments)),
    ("match.pillar_pcre", |compilation, arguments| of_kind(compilation, "pillar_pcre", arguments)),
    ("match.search_by", search_by),
];

struct Machine<'a> {
    compilation: &'a Compilation,
    id: &'a str,
}

impl<'a> Machine<'a> {
    fn new(compilation: &'a Compilation, other_id: &'a Argument) -> Outcome<Self> {
        Ok(Self { compilation, id: other_id.text_or(&compilation.id)? })
    }

    fn matches(&self, kind: &str, target: &Value) -> Outcome<bool> {
        let text = match target.kind() {
            ValueKind::Seq => {
                let words: Vec<String> = items(target)?.iter().map(print::text).collect::<Outcome<_>>()?;
                words.join(if kind == "list" { "," } else { " " })
            }
            _ => print::text(target)?,
        };
        Ok(Target::for_compile(kind, &text, &self.compilation.templates.options.nodegroups)
            .map_err(fail)?
            .matches(self))
    }
}

fn entry(dict: &Value, name: &str) -> Option<Data> {
    to_data(&dict.downcast_object_ref::<Dict>()?.get(&name.into())?).ok()
}

impl Candidate for Machine<'_> {
    fn id(&self) -> &str {
        self.id
    }

    fn grain(&self, name: &str) -> Option<Data> {
        entry(&self.compilation.grains, name)
    }

    fn pillar(&self, name: &str) -> Option<Data> {
        entry(&self.compilation.pillar, name)
    }
}

fn of_kind(compilation: &Compilation, kind: &str, arguments: &[Value]) -> Outcome {
    let [target, id] = bind(arguments, ["tgt", "minion_id"])?;
    Machine::new(compilation, &id)?.matches(kind, target.required()?).map(Value::from)
}

fn with_merge(chosen: Value, merge: &Argument, lists_join: &Argument) -> Outcome {
    match merge.some().filter(|merge| merge.is_true()) {
        Some(merge) if chosen.is_none() => Ok(merge.clone()),
        Some(merge) => merge_into(chosen, &deep_copy(merge)?, lists_join.flag(false)),
        None => Ok(chosen),
    }
}

fn filter_by(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [table, kind, id, merge, lists_join, default] =
        bind(arguments, ["lookup", "tgt_type", "minion_id", "merge", "merge_lists", "default"])?;
    let (machine, fallback) = (Machine::new(compilation, &id)?, default.or("default"));
    for (target, chosen) in pairs(table.required()?)? {
        if machine.matches(kind.text_or("compound")?, &target)? {
            return with_merge(chosen, &merge, &lists_join);
        }
    }
    Ok(as_dict(table.required()?)?.get(&fallback).into())
}

fn search_by(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let [table, kind, id] = bind(arguments, ["lookup", "tgt_type", "minion_id"])?;
    let (machine, mut found) = (Machine::new(compilation, &id)?, Vec::new());
    for (name, targets) in pairs(table.required()?)? {
        for target in items(&targets)? {
            found.extend(machine.matches(kind.text_or("compound")?, &target)?.then(|| name.clone()));
        }
    }
    Ok(if found.is_empty() { ().into() } else { List::value(found) })
}

/// Takes a target or a boolean and its value, as often as wanted, and then the value for when none holds.
pub(crate) fn if_else(compilation: &Arc<Compilation>, arguments: &[Value]) -> Outcome {
    let (values, [kind, id, merge, lists_join]) =
        bind_after_values(arguments, ["tgt_type", "minion_id", "merge", "merge_lists"])?;
    let (choices, [otherwise]) = values.as_chunks() else {
        return Err(fail(
            Problem::new("ifelse needs an odd number of values").next("end with the one for when nothing matches"),
        ));
    };
    let machine = Machine::new(compilation, &id)?;
    for [condition, chosen] in choices {
        let is_flag = condition.kind() == ValueKind::Bool;
        if if is_flag { condition.is_true() } else { machine.matches(kind.text_or("compound")?, condition)? } {
            return with_merge(chosen.clone(), &merge, &lists_join);
        }
    }
    Ok(otherwise.clone())
}
