//! Salt's filters, and Jinja's where minijinja's differ from Python's.

use fleetd_shared::diagnostic::Source;
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, State, Value};

use super::arguments::bind;
use super::objects::{Dict, items, to_data};
use super::{Outcome, dump, salt, salt_filters, serialize, strings};
use crate::Data;

/// The filtered value is the first argument.
pub(super) type Filter = fn(&[Value]) -> Outcome;

const FILTERS: &[(&str, Filter)] = &[
    ("d", default),
    ("default", default),
    ("indent", indent),
    ("json", |arguments| json(arguments, true)),
    ("load_json", |arguments| load(arguments, "json")),
    ("load_text", |arguments| load(arguments, "text")),
    ("load_yaml", |arguments| load(arguments, "yaml")),
    ("random", random),
    ("replace", replace),
    ("to_bool", to_bool),
    ("tojson", tojson),
    ("traverse", traverse),
    ("yaml", yaml),
    ("yaml_dquote", yaml_dquote),
    ("yaml_encode", yaml_encode),
];

const BUILT_IN: &str = "abs attr batch capitalize count dictsort escape first float format groupby int items join last \
                        length list lower map max min reject rejectattr reverse round select selectattr slice sort \
                        string sum title trim upper";

pub(super) fn names() -> Vec<String> {
    FILTERS
        .iter()
        .chain(salt_filters::FILTERS)
        .map(|(name, _)| *name)
        .chain(BUILT_IN.split(' '))
        .map(String::from)
        .collect()
}

pub(super) fn register(environment: &mut Environment<'static>) {
    for (name, filter) in FILTERS.iter().chain(salt_filters::FILTERS) {
        environment.add_filter(*name, move |state: &State, arguments: Rest<ValueOrKwargs>| {
            let result = filter(&arguments.into_values())?;
            state.consume_fuel(result.as_str().map_or(0, str::len) as u64 / 16).map(|()| result)
        });
    }
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    environment.add_test("iterable", |value: &Value| {
        value.as_str().is_some() || (value.as_object().is_some() && value.try_iter().is_ok())
    });
    environment.add_test("match", |arguments: Rest<ValueOrKwargs>| {
        salt_filters::groups(&arguments.into_values(), true).map(|found| !found.is_none())
    });
    // Macros are the only mappings with a `caller`, and functions the only plain objects.
    environment.add_test("callable", |value: &Value| {
        let is_macro = || {
            value.downcast_object_ref::<Dict>().is_none()
                && value.get_attr("caller").is_ok_and(|caller| !caller.is_undefined())
        };
        value.kind() == ValueKind::Plain || is_macro()
    });
    environment.add_test("list", |value: &Value| value.kind() == ValueKind::Seq && !value.is_tuple());
}

fn default(arguments: &[Value]) -> Outcome {
    let [value, default, boolean] = bind(arguments, ["value", "default_value", "boolean"])?;
    let value = value.or(());
    Ok(if value.is_undefined() || (boolean.flag(false) && !value.is_true()) { default.or("") } else { value })
}

fn indent(arguments: &[Value]) -> Outcome {
    let [text, width, first, blank] = bind(arguments, ["s", "width", "first", "blank"])?;
    let padding = match width.given().and_then(Value::as_str) {
        Some(padding) => padding.into(),
        None => " ".repeat(strings::within_limit(width.int_or(4)?.max(0) as usize)?),
    };
    let text = text.text()?;
    strings::within_limit(text.split('\n').count().saturating_mul(padding.len()))?;
    let lines = text.split('\n').enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { first.flag(false) } else { !line.is_empty() || blank.flag(false) };
        format!("{}{line}", if is_indented { &padding } else { "" })
    });
    Ok(lines.collect::<Vec<_>>().join("\n").into())
}

fn random(arguments: &[Value]) -> Outcome {
    let [choices] = bind(arguments, ["seq"])?;
    let choices = items(choices.required()?)?;
    let pick = usize::from_ne_bytes(fleetd_shared::digest::random()).checked_rem(choices.len());
    Ok(pick.map_or(Value::UNDEFINED, |index| choices[index].clone()))
}

fn replace(arguments: &[Value]) -> Outcome {
    let [text, old, new, count] = bind(arguments, ["s", "old", "new", "count"])?;
    let [text, old, new] = [text.required()?, old.required()?, new.required()?].map(Value::to_string);
    Ok(strings::replace(&text, &old, &new, count.int_or(-1)?)?.into())
}

fn json(arguments: &[Value], sorts_by_default: bool) -> Outcome {
    let (value, sort_keys, indent) = if sorts_by_default {
        bind(arguments, ["value", "sort_keys", "indent"])?.into()
    } else {
        bind(arguments, ["value", "indent", "sort_keys"])
            .map(|[value, indent, sort_keys]| (value, sort_keys, indent))?
    };
    let mut data = to_data(value.required()?)?;
    if sort_keys.flag(sorts_by_default) {
        serialize::sort_keys(&mut data);
    }
    let indent = indent.some().map(|_| indent.int_or(0)).transpose()?;
    Ok(serialize::json(&data, indent.map(|indent| indent.clamp(0, 64) as usize)).into())
}

/// Safe inside HTML, as Jinja's is.
fn tojson(arguments: &[Value]) -> Outcome {
    let escape = |c: char| if "<>&'".contains(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    Ok(json(arguments, false)?.to_string().chars().map(escape).collect::<String>().into())
}

fn yaml(arguments: &[Value]) -> Outcome {
    let [value, flow_style] = bind(arguments, ["value", "flow_style"])?;
    let mut data = to_data(value.required()?)?;
    serialize::sort_keys(&mut data);
    Ok(dump::yaml(&data, flow_style.flag(true)).into())
}

fn yaml_dquote(arguments: &[Value]) -> Outcome {
    let [text] = bind(arguments, ["text"])?;
    Ok(serde_json::Value::from(text.required()?.to_string()).to_string().into())
}

fn yaml_encode(arguments: &[Value]) -> Outcome {
    let [value] = bind(arguments, ["data"])?;
    match to_data(value.required()?)? {
        Data::Text(_) => yaml_dquote(arguments),
        other => Ok(dump::yaml(&other, true).into()),
    }
}

fn load(arguments: &[Value], format: &str) -> Outcome {
    let [text] = bind(arguments, ["value"])?;
    serialize::load(&Source::new(format!("the text given to load_{format}"), text.required()?.to_string()), format)
}

fn to_bool(arguments: &[Value]) -> Outcome {
    let [value] = bind(arguments, ["val"])?;
    let value = value.required()?;
    Ok(match value.as_str() {
        Some(text) => ["yes", "1", "true"].contains(&text.to_lowercase().as_str()),
        None if value.is_number() => *value > Value::from(0),
        None => value.is_true(),
    }
    .into())
}

fn traverse(arguments: &[Value]) -> Outcome {
    let [data, key, default, delimiter] = bind(arguments, ["data", "key", "default", "delimiter"])?;
    Ok(salt::traverse(data.required()?, key.required()?, delimiter.text_or(":")?).unwrap_or_else(|| default.or(())))
}
