//! `salt['x.y']` and `salt.x.y`: functions that the server answers itself, and questions for the machine.

use std::sync::Arc;

use fleetd_shared::signatures::{FunctionSignature, HOST_FUNCTIONS};
use fleetd_shared::state::{Call, Returned};
use fleetd_shared::text::{closest, glob_matches};
use fleetd_shared::{limits, sync};
use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{State, Value};

use super::arguments::{self, bind};
use super::errors::{ask, fail};
use super::objects::{Dict, items, pairs, to_data, to_value};
use super::scope::Session;
use super::{Outcome, Powers};

type Function = fn(&Session, &[Value]) -> Outcome;

const FUNCTIONS: &[(&str, Function)] = &[
    ("config.get", config_get),
    ("grains.filter_by", |session, arguments| filter_by(&session.grains, arguments)),
    ("grains.get", grains_get),
    ("grains.items", |session, _| Ok(session.grains.clone())),
    ("pillar.get", pillar_get),
    ("pillar.items", |session, _| Ok(session.pillar.clone())),
];

pub(super) fn root(session: &Arc<Session>) -> Value {
    Value::from_object(Name { session: session.clone(), name: String::new() })
}

fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().map(|(name, _)| *name).chain(HOST_FUNCTIONS.iter().map(|function| function.name))
}

/// `salt` itself, a module in it, or a function.
struct Name {
    session: Arc<Session>,
    name: String,
}

impl std::fmt::Debug for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "<salt {}>", self.name)
    }
}

impl Name {
    fn below(&self, part: &str) -> String {
        if self.name.is_empty() { part.into() } else { format!("{}.{part}", self.name) }
    }
}

impl Object for Name {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    /// Any name can be looked up, so that calling a missing one gets a helpful error.
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        Some(Value::from_object(Self { session: self.session.clone(), name: self.below(key.as_str()?) }))
    }

    fn call(self: &Arc<Self>, _: &mut State<'_, '_>, arguments: &[Value]) -> Outcome {
        call(&self.session, &self.name, arguments)
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, arguments: &[Value]) -> Outcome {
        call(&self.session, &self.below(method), arguments)
    }
}

fn call(session: &Session, name: &str, arguments: &[Value]) -> Outcome {
    if let Some((_, function)) = FUNCTIONS.iter().find(|(known, _)| *known == name) {
        return function(session, arguments);
    }
    let Some(signature) = FunctionSignature::find_on_host(name) else {
        let hint = closest(name, names()).map(|near| format!("did you mean `{near}`?"));
        let hint = hint.unwrap_or_else(|| "docs/states.md lists the functions that templates can call".into());
        return Err(fail(format!("fleetd has no function `{name}`; {hint}")));
    };
    let (positional, keywords) = arguments::split(arguments)?;
    let json = |value: &Value| to_data(value).map(|data| data.to_json());
    let call = Call {
        function: name.into(),
        args: positional.iter().map(json).collect::<Outcome<_>>()?,
        kwargs: keywords.iter().map(|(key, value)| Ok((key.to_string(), json(value)?))).collect::<Outcome<_>>()?,
    };
    signature.bind(&call).map_err(fail)?;
    let Powers::Host(answers) = &mut *sync::lock(&session.powers) else {
        return Err(fail(format!(
            "pillar cannot call {name}, because the server runs nothing for a template; call it from a state file"
        )));
    };
    match answers.take(&call) {
        Some(Returned::Value(value) | Returned::Unsuccessful(value)) => Ok(to_value(&(&value).into())),
        Some(Returned::Error(error)) => Err(fail(format!("{name} failed on the machine: {error}"))),
        None if answers.0.len() >= limits::HOST_CALLS => Err(fail(format!(
            "the templates ask the machine more than the limit of {} questions; combine some",
            limits::HOST_CALLS
        ))),
        None => Err(ask(call)),
    }
}

/// Follows `a:b:c` through dicts and lists. The result is the value itself, not a copy.
pub(super) fn traverse(data: &Value, key: &Value, delimiter: &str) -> Option<Value> {
    fn step(value: &Value, part: &Value) -> Option<Value> {
        let number = || part.as_i64().or_else(|| part.as_str()?.parse().ok());
        if let Some(dict) = value.downcast_object_ref::<Dict>() {
            return dict.get(part).or_else(|| dict.get(&number()?.into()));
        }
        let list = items(value).ok().filter(|_| value.kind() == ValueKind::Seq)?;
        let in_a_dict = list.iter().filter(|item| item.kind() == ValueKind::Map).find_map(|item| step(item, part));
        in_a_dict.or_else(|| value.get_item(&number()?.into()).ok().filter(|item| !item.is_undefined()))
    }
    let parts = match key.as_str() {
        Some(path) => path.split(delimiter).map(Value::from).collect(),
        None => items(key).unwrap_or_else(|_| vec![key.clone()]),
    };
    parts.iter().try_fold(data.clone(), |value, part| step(&value, part))
}

/// Changes `base` in place: dicts merge at every depth, and anything else is replaced.
fn merge_into(base: &Value, update: &Value) -> Outcome<()> {
    let (Some(dict), ValueKind::Map) = (base.downcast_object_ref::<Dict>(), update.kind()) else {
        return Err(fail(format!("only dicts can be merged, not a {} and a {}", base.kind(), update.kind())));
    };
    pairs(update)?.into_iter().try_for_each(|(key, value)| match dict.get(&key) {
        Some(present) if present.kind() == ValueKind::Map && value.kind() == ValueKind::Map => {
            merge_into(&present, &value)
        }
        _ => dict.insert(key, &value),
    })
}

fn deep_copy(value: &Value) -> Outcome {
    to_data(value).map(|data| to_value(&data))
}

fn pillar_get(session: &Session, arguments: &[Value]) -> Outcome {
    let [key, default, merge, delimiter] = bind(arguments, ["key", "default", "merge", "delimiter"])?;
    let default = default.or("");
    match traverse(&session.pillar, key.required()?, delimiter.text_or(":")?) {
        Some(found) if merge.flag(false) && found.kind() == ValueKind::Map && default.kind() == ValueKind::Map => {
            let merged = deep_copy(&default)?;
            merge_into(&merged, &found).map(|()| merged)
        }
        found => Ok(found.unwrap_or(default)),
    }
}

fn grains_get(session: &Session, arguments: &[Value]) -> Outcome {
    let [key, default, delimiter] = bind(arguments, ["key", "default", "delimiter"])?;
    Ok(traverse(&session.grains, key.required()?, delimiter.text_or(":")?).unwrap_or_else(|| default.or("")))
}

fn config_get(session: &Session, arguments: &[Value]) -> Outcome {
    let [key, default, delimiter] = bind(arguments, ["key", "default", "delimiter"])?;
    let (key, delimiter) = (key.required()?, delimiter.text_or(":")?);
    let found = [&session.opts, &session.grains, &session.pillar]
        .into_iter()
        .find_map(|source| traverse(source, key, delimiter));
    Ok(found.unwrap_or_else(|| default.or("")))
}

/// Picks the entry of a table whose key matches a grain.
fn filter_by(grains: &Value, arguments: &[Value]) -> Outcome {
    let [table, grain, merge, default, base] = bind(arguments, ["lookup_dict", "grain", "merge", "default", "base"])?;
    let table = table.required()?;
    let entry = |key: &Value| table.get_item(key).ok().filter(|entry| !entry.is_undefined() && !entry.is_none());
    let values = match traverse(grains, &grain.or("os_family"), ":") {
        Some(list) if list.kind() == ValueKind::Seq => items(&list)?,
        value => value.into_iter().collect(),
    };
    let keys = items(table)?;
    let matching = |value: &Value| entry(keys.iter().find(|key| glob_matches(&key.to_string(), &value.to_string()))?);
    let mut chosen = values.iter().find_map(matching).or_else(|| entry(&default.or("default")));
    if let Some(base) = base.some().and_then(entry) {
        chosen = Some(match chosen {
            Some(chosen) if base.kind() == ValueKind::Map => {
                deep_copy(&base).and_then(|base| merge_into(&base, &chosen).map(|()| base))?
            }
            chosen => chosen.unwrap_or(base),
        });
    }
    match (chosen, merge.some().filter(|merge| merge.is_true())) {
        (Some(chosen), Some(merge)) => merge_into(&chosen, &deep_copy(merge)?).map(|()| chosen),
        (chosen, merge) => Ok(chosen.or_else(|| merge.cloned()).into()),
    }
}
