//! `salt['x.y']` and `salt.x.y`: functions that the server answers itself, and questions for the machine.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use fleetd_shared::signatures::{FunctionSignature, HOST_FUNCTIONS};
use fleetd_shared::state::{Call, Returned};
use fleetd_shared::text::{closest, glob_matches};
use fleetd_shared::{limits, sync};
use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{State, Value};

use super::arguments::{self, bind};
use super::errors::{ask, fail};
use super::merging::{self, deep_copy, merge_into};
use super::objects::{Dict, List, items, to_data, to_value};
use super::scope::Session;
use super::{Outcome, Powers, dump, serialize};

type Function = fn(&Session, &[Value]) -> Outcome;

const FUNCTIONS: &[(&str, Function)] = &[
    ("config.get", config_get),
    ("config.option", config_get),
    ("cp.list_master", |session, arguments| list_files(session, arguments, false)),
    ("cp.list_master_dirs", |session, arguments| list_files(session, arguments, true)),
    ("defaults.merge", |_, arguments| merging::defaults_merge(arguments)),
    ("file.basename", |_, arguments| split_path(arguments).map(|(_, name)| name)),
    ("file.dirname", |_, arguments| split_path(arguments).map(|(directory, _)| directory)),
    ("file.join", |_, arguments| {
        Ok(arguments.iter().map(Value::to_string).collect::<PathBuf>().to_string_lossy().into())
    }),
    ("grains.filter_by", |session, arguments| filter_by(&session.grains, arguments)),
    ("grains.get", grains_get),
    ("grains.items", |session, _| Ok(session.grains.clone())),
    ("log.debug", discard),
    ("log.error", discard),
    ("log.info", discard),
    ("log.warning", discard),
    ("pillar.get", pillar_get),
    ("pillar.items", |session, _| Ok(session.pillar.clone())),
    ("slsutil.merge", |_, arguments| merging::slsutil_merge(arguments)),
    ("slsutil.serialize", |_, arguments| serialize_as(arguments)),
    ("slsutil.update", |_, arguments| merging::slsutil_update(arguments)),
    ("status.time", |_, arguments| time(arguments)),
];

pub(super) fn root(session: &Arc<Session>) -> Value {
    Value::from_object(Name { session: session.clone(), name: String::new() })
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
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

/// A template's log lines may hold pillar, which the server's log must not.
fn discard(_: &Session, _: &[Value]) -> Outcome {
    Ok(true.into())
}

/// The server's clock, in UTC.
fn time(arguments: &[Value]) -> Outcome {
    let [format] = bind(arguments, ["format"])?;
    let text = jiff::fmt::strtime::format(format.text_or("%A, %d. %B %Y %I:%M%p")?, jiff::Timestamp::now());
    text.map(Value::from).map_err(|error| fail(error.to_string()))
}

fn split_path(arguments: &[Value]) -> Outcome<(Value, Value)> {
    let [path] = bind(arguments, ["path"])?;
    let path = path.text()?;
    let (directory, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
    Ok((
        Some(directory.trim_end_matches('/')).filter(|trimmed| !trimmed.is_empty()).unwrap_or(directory).into(),
        name.into(),
    ))
}

fn list_files(session: &Session, arguments: &[Value], directories: bool) -> Outcome {
    let [_, prefix] = bind(arguments, ["saltenv", "prefix"])?;
    let (paths, prefix) = (session.templates.paths(), prefix.text_or("")?);
    let folders = || paths.iter().flat_map(|path| path.match_indices('/').map(|(slash, _)| &path[..slash])).collect();
    let listed: BTreeSet<&str> = if directories { folders() } else { paths.iter().copied().collect() };
    Ok(List::value(listed.into_iter().filter(|path| path.starts_with(prefix)).map(Value::from)))
}

fn serialize_as(arguments: &[Value]) -> Outcome {
    let [format, value, flow, _] = bind(arguments, ["serializer", "obj", "default_flow_style", "allow_unicode"])?;
    let mut data = to_data(value.required()?)?;
    match format.text()? {
        "json" => Ok(serialize::json(&data, None).into()),
        "yaml" if flow.some().is_some() => {
            serialize::sort_keys(&mut data);
            Ok(dump::yaml(&data, flow.flag(false)).into())
        }
        _ => Err(fail("this serializer is not supported; use json, or yaml with default_flow_style")),
    }
}

fn pillar_get(session: &Session, arguments: &[Value]) -> Outcome {
    let [key, default, merge, lists, delimiter] =
        bind(arguments, ["key", "default", "merge", "merge_nested_lists", "delimiter"])?;
    let default = default.or("");
    let found = traverse(&session.pillar, key.required()?, delimiter.text_or(":")?);
    match (found, default.kind()) {
        (Some(found), kind) if !merge.flag(false) || found.kind() != kind => Ok(found),
        (Some(found), ValueKind::Map) => merge_into(deep_copy(&default)?, &found, lists.flag(false)),
        (Some(found), ValueKind::Seq) => merging::join_lists(&default, &found),
        (found, _) => Ok(found.unwrap_or(default)),
    }
}

fn grains_get(session: &Session, arguments: &[Value]) -> Outcome {
    let [key, default, delimiter] = bind(arguments, ["key", "default", "delimiter"])?;
    Ok(traverse(&session.grains, key.required()?, delimiter.text_or(":")?).unwrap_or_else(|| default.or("")))
}

/// Options beat grains, and grains beat pillar.
fn config_get(session: &Session, arguments: &[Value]) -> Outcome {
    let [key, default, delimiter, merge] = bind(arguments, ["key", "default", "delimiter", "merge"])?;
    let (key, delimiter) = (key.required()?, delimiter.text_or(":")?);
    let mut found = [&session.opts, &session.grains, &session.pillar]
        .into_iter()
        .filter_map(|source| traverse(source, key, delimiter));
    let Some(first) = found.next() else { return Ok(default.or("")) };
    if merge.text_or("overwrite")? == "overwrite" || first.kind() != ValueKind::Map {
        return Ok(first);
    }
    found
        .filter(|lower| lower.kind() == ValueKind::Map)
        .try_fold(first, |upper, lower| merge_into(deep_copy(&lower)?, &upper, false))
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
            Some(chosen) if base.kind() == ValueKind::Map => merge_into(deep_copy(&base)?, &chosen, false)?,
            chosen => chosen.unwrap_or(base),
        });
    }
    match (chosen, merge.some().filter(|merge| merge.is_true())) {
        (Some(chosen), Some(merge)) => merge_into(chosen, &deep_copy(merge)?, false),
        (chosen, merge) => Ok(chosen.or_else(|| merge.cloned()).into()),
    }
}
