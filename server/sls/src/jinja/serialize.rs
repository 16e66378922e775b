//! Values to and from JSON and YAML text.

use std::sync::Arc;

use fleetd_shared::diagnostic::Source;
use fleetd_shared::yaml;

use super::Outcome;
use super::errors::raise;
use super::objects::to_value;
use crate::Data;
use crate::data::float_text;

/// `format` is `yaml`, `json` or `text`.
pub(super) fn load(source: &Arc<Source>, format: &str) -> Outcome {
    let data = match format {
        "text" => return Ok(source.text.as_str().into()),
        "json" => serde_json::from_str::<serde_json::Value>(&source.text)
            .map(|json| Data::from(&json))
            .map_err(|error| source.line(error.line()).error(format!("invalid JSON: {error}"))),
        _ => yaml::parse(source).and_then(|node| Data::from_node(&node)),
    };
    Ok(to_value(&data.map_err(raise)?))
}

pub(super) fn sort_keys(data: &mut Data) {
    match data {
        Data::List(items) => items.iter_mut().for_each(sort_keys),
        Data::Map(map) => {
            map.sort_by_cached_key(|key, _| to_value(key));
            map.values_mut().for_each(sort_keys);
        }
        _ => {}
    }
}

/// Python's `json.dumps`.
pub(super) fn json(data: &Data, indent: Option<usize>) -> String {
    fn write(data: &Data, indent: Option<usize>, depth: usize, out: &mut String) {
        let Some((brackets, children)) = data.children() else {
            return match data {
                Data::Text(text) => json_string(text, out),
                Data::Float(number) => out.push_str(&float_text(*number)),
                scalar => out.push_str(&scalar.to_json().to_string()),
            };
        };
        let new_line = |depth: usize| indent.map(|indent| format!("\n{}", " ".repeat(indent * depth)));
        out.push(brackets[0]);
        for (index, (key, value)) in children.iter().enumerate() {
            out.push_str(if index == 0 { "" } else { "," });
            out.push_str(&new_line(depth + 1).unwrap_or_else(|| if index == 0 { "" } else { " " }.into()));
            if let Some(key) = key {
                json_string(&key.json_key(), out);
                out.push_str(": ");
            }
            write(value, indent, depth + 1, out);
        }
        out.extend(new_line(depth).filter(|_| !children.is_empty()));
        out.push(brackets[1]);
    }
    let mut out = String::new();
    write(data, indent, 0, &mut out);
    out
}

fn json_string(text: &str, out: &mut String) {
    for c in serde_json::Value::from(text).to_string().chars() {
        if c.is_ascii() {
            out.push(c);
        } else {
            out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
}
