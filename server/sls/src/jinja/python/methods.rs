//! Python's methods of dicts and lists.

use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::objects::{self, Dict, List, items, pairs, tuple};
use super::{operators, strings};
use crate::jinja::Outcome;
use crate::jinja::arguments::bind;
use crate::jinja::errors::{defined, fail};

const OF_DICTS: &[&str] =
    &["get", "keys", "values", "items", "copy", "update", "setdefault", "pop", "popitem", "clear", "fromkeys"];
const OF_LISTS: &[&str] =
    &["append", "extend", "insert", "pop", "remove", "sort", "reverse", "clear", "copy", "index", "count"];
/// Those that templates look for without calling them, to tell a string from a list.
const OF_STRINGS: &[&str] = &["split", "startswith", "endswith", "strip", "lower", "upper", "format", "replace"];

pub(crate) fn is_method(name: &str) -> bool {
    [OF_DICTS, OF_LISTS, OF_STRINGS].iter().any(|names| names.contains(&name))
}

/// A method that has been looked up and not yet called.
#[derive(Debug)]
struct Bound(Value, String);

impl Object for Bound {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State<'_, '_>, arguments: &[Value]) -> Outcome {
        call(state, &self.0, &self.1, arguments)
    }
}

fn bound(value: &Value, name: &str) -> Option<Value> {
    let names = match value.kind() {
        ValueKind::String => OF_STRINGS,
        _ if value.downcast_object_ref::<Dict>().is_some() => OF_DICTS,
        _ if objects::is_list(value) => OF_LISTS,
        _ => &[],
    };
    names.contains(&name).then(|| Value::from_object(Bound(value.clone(), name.into())))
}

/// `value[key]` or `value.key`, which falls back on a method, as in `pillar['get']('a')`.
pub(super) fn item(value: &Value, key: &Value) -> Outcome {
    let found = defined(value)?.get_item(key)?;
    Ok(key.as_str().filter(|_| found.is_undefined()).and_then(|name| bound(value, name)).unwrap_or(found))
}

pub(crate) fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Outcome {
    if let Some(text) = value.as_str().filter(|_| value.kind() == ValueKind::String) {
        let result = strings::call(text, method, arguments)?;
        state.consume_fuel(result.len().unwrap_or(0) as u64)?;
        return Ok(result);
    }
    if !["get", "append", "setdefault"].contains(&method) {
        state.consume_fuel(arguments.iter().chain([value]).filter_map(Value::len).sum::<usize>() as u64)?;
    }
    match (value.downcast_object_ref::<Dict>(), value.downcast_object_ref::<List>(), value.kind()) {
        (Some(dict), ..) => on_dict(value, dict, method, arguments),
        (_, Some(list), _) => on_list(value, list, method, arguments),
        (.., ValueKind::Bytes) if method == "decode" => str::from_utf8(value.as_bytes().unwrap_or_default())
            .map(Value::from)
            .map_err(|_| fail("the bytes are not UTF-8")),
        (.., ValueKind::Seq) => on_sequence(value, method, arguments),
        _ => Err(unknown()),
    }
}

pub(super) fn unknown() -> Error {
    ErrorKind::UnknownMethod.into()
}

fn on_dict(value: &Value, dict: &Dict, method: &str, arguments: &[Value]) -> Outcome {
    Ok(match method {
        "get" => {
            let [key, default] = bind(arguments, ["key", "default"])?;
            dict.get(key.required()?).unwrap_or_else(|| default.or(()))
        }
        "keys" => List::value(items(value)?),
        "values" => List::value(pairs(value)?.into_iter().map(|(_, value)| value)),
        "items" => List::value(pairs(value)?.into_iter().map(|(key, value)| tuple(vec![key, value]))),
        "copy" => Dict::of_kind(Dict::keeps_order(value), pairs(value)?),
        "update" => arguments.iter().try_for_each(|source| objects::update(value, source))?.into(),
        "setdefault" => {
            let [key, default] = bind(arguments, ["key", "default"])?;
            if dict.get(key.required()?).is_none() {
                dict.insert(key.required()?.clone(), &default.or(()))?;
            }
            dict.get(key.required()?).into()
        }
        "pop" => {
            let [key, default] = bind(arguments, ["key", "default"])?;
            let key = key.required()?;
            let removed = dict.get(key).and_then(|_| dict.entries().shift_remove(key));
            removed.or_else(|| default.given().cloned()).ok_or_else(|| fail(format!("the dict has no key `{key}`")))?
        }
        "fromkeys" => {
            let [keys, value] = bind(arguments, ["iterable", "value"])?;
            let made = Dict::value([]);
            items(keys.required()?)?
                .into_iter()
                .try_for_each(|key| objects::as_dict(&made)?.insert(key, &value.or(())))?;
            made
        }
        "popitem" => {
            dict.entries().pop().map(|(key, value)| tuple(vec![key, value])).ok_or_else(|| fail("the dict is empty"))?
        }
        "clear" => {
            dict.entries().clear();
            ().into()
        }
        _ => return Err(unknown()),
    })
}

fn on_list(value: &Value, list: &List, method: &str, arguments: &[Value]) -> Outcome {
    let length = list.items().len() as i64;
    let from_either_end = |index: i64| if index < 0 { index.saturating_add(length) } else { index };
    match method {
        "append" => {
            let [item] = bind(arguments, ["object"])?;
            let item = list.admit(item.required()?)?;
            list.items().push(item);
        }
        "extend" => {
            let [more] = bind(arguments, ["iterable"])?;
            let more: Vec<Value> =
                items(more.required()?)?.iter().map(|item| list.admit(item)).collect::<Outcome<_>>()?;
            list.items().extend(more);
        }
        "insert" => {
            let [index, item] = bind(arguments, ["index", "object"])?;
            let (index, item) = (from_either_end(index.int_or(0)?).clamp(0, length), list.admit(item.required()?)?);
            list.items().insert(index as usize, item);
        }
        "pop" => {
            let [index] = bind(arguments, ["index"])?;
            let index = Some(from_either_end(index.int_or(-1)?)).filter(|index| (0..length).contains(index));
            return Ok(list.items().remove(index.ok_or_else(|| fail("the list has no such item to pop"))? as usize));
        }
        "remove" => {
            let index = on_sequence(value, "index", arguments)?.as_usize().unwrap_or_default();
            list.items().remove(index);
        }
        "sort" => {
            let [reverse] = bind(arguments, ["reverse"])?;
            let keyed = items(value)?.into_iter().map(|item| (item.clone(), item)).collect();
            let sorted = operators::sorted(keyed, reverse.flag(false))?.into_iter().map(|(_, item)| item).collect();
            *list.items() = sorted;
        }
        "reverse" => list.items().reverse(),
        "clear" => list.items().clear(),
        "copy" => return Ok(List::value(items(value)?)),
        _ => return on_sequence(value, method, arguments),
    }
    Ok(().into())
}

fn on_sequence(value: &Value, method: &str, arguments: &[Value]) -> Outcome {
    if method != "index" && method != "count" {
        return Err(unknown());
    }
    let [wanted] = bind(arguments, ["value"])?;
    let (wanted, items) = (wanted.required()?, items(value)?);
    match method {
        "count" => Ok(items.iter().filter(|item| *item == wanted).count().into()),
        _ => items
            .iter()
            .position(|item| item == wanted)
            .map(Value::from)
            .ok_or_else(|| fail(format!("`{wanted}` is not in the list"))),
    }
}
