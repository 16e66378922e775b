//! INI files. Comments, order and the spelling of untouched lines are kept.

use std::ops::Range;

use anyhow::{Result, ensure};
use fleetd_shared::JsonMap;
use serde_json::Value;

use super::with_lines;
use crate::arguments::Arguments;
use crate::arguments::single_value;

fn header(line: &str) -> Option<&str> {
    line.trim().strip_prefix('[')?.strip_suffix(']')
}

/// The lines under a section's header, or with no name those before the first header.
pub(crate) fn section(lines: &[String], name: Option<&str>) -> Option<Range<usize>> {
    let start = name.map_or(Some(0), |name| Some(lines.iter().position(|line| header(line) == Some(name))? + 1))?;
    Some(start..(start..lines.len()).find(|at| header(&lines[*at]).is_some()).unwrap_or(lines.len()))
}

fn option<'l>(line: &'l str, separator: &str) -> Option<(&'l str, &'l str)> {
    let (key, value) = line.split_once(separator).filter(|_| !line.trim_start().starts_with(['#', ';']))?;
    Some((key.trim(), value.trim()))
}

/// `spelling` is what stands between a key and its value in a new line.
pub(crate) fn set(lines: &mut Vec<String>, name: Option<&str>, key: &str, value: &str, spelling: &str) -> Result<()> {
    ensure!(
        ![name.unwrap_or_default(), key, value].iter().any(|text| text.contains('\n')),
        "the option {key} has a line break"
    );
    if section(lines, name).is_none() {
        lines.extend(lines.last().is_some_and(|last| !last.is_empty()).then(String::new));
        lines.push(format!("[{}]", name.unwrap_or_default()));
    }
    let range = section(lines, name).unwrap_or_default();
    let separator = Some(spelling.trim()).filter(|trimmed| !trimmed.is_empty()).unwrap_or(" ");
    let present = range
        .clone()
        .rev()
        .find_map(|at| Some((at, option(&lines[at], separator).filter(|(name, _)| *name == key)?.1 == value.trim())));
    let end = range.clone().rev().find(|at| !lines[*at].trim().is_empty()).map_or(range.start, |last| last + 1);
    match present {
        Some((at, true)) if extent(lines, at, separator).len() == 1 => {}
        Some((at, _)) => drop(lines.splice(extent(lines, at, separator), [format!("{key}{spelling}{value}")])),
        None => lines.insert(end, format!("{key}{spelling}{value}")),
    }
    Ok(())
}

/// An option's line, and the indented lines that continue its value.
fn extent(lines: &[String], at: usize, separator: &str) -> std::ops::Range<usize> {
    let depth = |line: &str| line.len() - line.trim_start().len();
    let continues = |line: &&String| {
        depth(line) > depth(&lines[at]) && !line.contains(separator) && line.trim().starts_with(|c| !"#;[".contains(c))
    };
    at..at + 1 + lines[at + 1..].iter().take_while(continues).count()
}

fn remove(lines: &mut Vec<String>, name: Option<&str>, separator: &str, is_unwanted: impl Fn(&str) -> bool) {
    for at in section(lines, name).unwrap_or_default().rev() {
        if option(&lines[at], separator).is_some_and(|(key, _)| is_unwanted(key)) {
            lines.drain(extent(lines, at, separator));
        }
    }
}

pub(crate) fn set_options(old: &str, sections: &JsonMap, arguments: Arguments<'_>) -> Result<String> {
    let separator = arguments.text_or("separator", "=");
    let spelling = if arguments.flag("no_spaces", false) || separator == " " {
        separator.clone()
    } else {
        format!(" {separator} ")
    };
    with_lines(old, |lines| {
        for (name, options) in sections {
            let Value::Object(options) = options else {
                set(lines, None, name, &single_value(name, options)?, &spelling)?;
                continue;
            };
            for (key, value) in options {
                set(lines, Some(name), key, &single_value(key, value)?, &spelling)?;
            }
            remove(lines, Some(name), &separator, |key| arguments.flag("strict", false) && !options.contains_key(key));
        }
        Ok(())
    })
}

/// A section with a list loses those keys. A name with none is a key before the first section.
pub(crate) fn remove_options(old: &str, sections: &JsonMap, separator: &str) -> String {
    let removed = with_lines(old, |lines| {
        for name in sections.keys() {
            match &Arguments(sections).texts(name)[..] {
                [] => remove(lines, None, separator, |key| key == name),
                keys => remove(lines, Some(name), separator, |key| keys.iter().any(|unwanted| unwanted == key)),
            }
        }
        Ok(())
    });
    removed.unwrap_or_else(|_| old.into())
}
