//! Changes to single lines.

use anyhow::{Result, bail, ensure};

use super::{finds, with_lines};
use crate::arguments::Arguments;

/// The lines that hold the text, or match it as a regular expression.
fn matching(lines: &[String], wanted: &str) -> Vec<usize> {
    (0..lines.len()).filter(|at| lines[*at].contains(wanted) || finds(wanted, &lines[*at]).unwrap_or(false)).collect()
}

pub(crate) fn line(old: &str, arguments: Arguments<'_>) -> Result<String> {
    let mode = arguments.required("mode")?.to_lowercase();
    let content = if mode == "delete" { arguments.text_or("content", "") } else { arguments.required("content")? };
    let content = content.trim_end_matches('\n');
    let like = |model: &str| match arguments.flag("indent", true) {
        true => format!("{}{}", &model[..model.len() - model.trim_start().len()], content.trim_start()),
        false => content.into(),
    };
    with_lines(old, |lines| {
        let only = |argument: &str| match arguments.text(argument).map(|wanted| matching(lines, &wanted)).as_deref() {
            None => Ok(None),
            Some([at]) => Ok(Some(*at)),
            Some(found) => bail!("`{argument}` must match one line, and matches {}", found.len()),
        };
        let is_there =
            |at: Option<usize>| at.and_then(|at| lines.get(at)).is_some_and(|line| line.trim() == content.trim());
        let wanted = arguments.text_or("match", content);
        match (mode.as_str(), arguments.text("location").as_deref(), only("after")?, only("before")?) {
            ("delete" | "replace", ..) if wanted.is_empty() => bail!("give `match` or `content`"),
            ("delete", ..) => matching(lines, &wanted).into_iter().rev().for_each(|at| drop(lines.remove(at))),
            ("replace", ..) => matching(lines, &wanted).into_iter().take(1).for_each(|at| lines[at] = like(&lines[at])),
            ("insert", Some("start"), ..) if !is_there(Some(0)) => lines.insert(0, content.into()),
            ("insert", Some("end"), ..) if !(0..lines.len()).any(|at| is_there(Some(at))) => {
                lines.push(like(lines.last().map_or("", String::as_str)))
            }
            ("insert", Some("start" | "end"), ..) => {}
            ("insert" | "ensure", None, Some(after), Some(before)) if (after..before).any(|at| is_there(Some(at))) => {}
            ("ensure", None, Some(after), Some(before)) => {
                ensure!(
                    (after + 1..=after + 2).contains(&before),
                    "there must be one line at most between `after` and `before`"
                );
                lines.splice(after + 1..before, [like(&lines[after])]);
            }
            ("insert" | "ensure", None, Some(after), None) if !is_there(Some(after + 1)) => {
                lines.insert(after + 1, like(&lines[after]))
            }
            ("insert" | "ensure", None, _, Some(before)) if !is_there(before.checked_sub(1)) => {
                lines.insert(before, like(&lines[before]))
            }
            ("insert" | "ensure", None, after, before) if after.or(before).is_some() => {}
            ("insert" | "ensure", ..) => bail!("give `before` or `after`, or for insert a `location` of start or end"),
            _ => bail!("`mode` must be ensure, replace, delete or insert"),
        }
        Ok(())
    })
}

pub(crate) fn key_values(old: &str, arguments: Arguments<'_>) -> Result<String> {
    let pairs = match arguments.get("key_values") {
        Some(_) => arguments.pairs("key_values")?,
        None => vec![(arguments.required("key")?, arguments.required("value")?)],
    };
    let (separator, marks) = (arguments.text_or("separator", "="), arguments.text_or("uncomment", ""));
    let same = |left: &str, right: &str, flag: &str| {
        left == right || (arguments.flag(flag, false) && left.eq_ignore_ascii_case(right))
    };
    let most = arguments.text_or("count", "1").parse().unwrap_or(usize::MAX);
    let value_in = |line: &str, key: &str| {
        let parts = if separator.trim().is_empty() {
            line.trim().split_once(char::is_whitespace)
        } else {
            line.split_once(separator.trim())
        };
        parts.filter(|(name, _)| same(name.trim(), key, "key_ignore_case")).map(|(_, value)| value.trim().to_owned())
    };
    let new = with_lines(old, |lines| {
        for (key, value) in &pairs {
            let wanted = format!("{key}{separator}{value}");
            let with = |marks: &str| -> Vec<usize> {
                (0..lines.len())
                    .filter(|at| value_in(lines[*at].trim_start_matches(|c| marks.contains(c)), key).is_some())
                    .take(most)
                    .collect()
            };
            let places = Some(with("")).filter(|active| !active.is_empty()).unwrap_or_else(|| with(&marks));
            match (
                places.is_empty(),
                arguments.flag("append_if_not_found", false),
                arguments.flag("prepend_if_not_found", false),
            ) {
                (true, true, _) => lines.push(wanted.clone()),
                (true, _, true) => lines.insert(0, wanted.clone()),
                (true, ..) => bail!("the file has no key {key}; set `append_if_not_found: True` to add it"),
                _ => {}
            }
            for at in places {
                if !value_in(&lines[at], key).is_some_and(|present| same(&present, value, "value_ignore_case")) {
                    lines[at].clone_from(&wanted);
                }
            }
        }
        Ok(())
    })?;
    ensure!(
        new == old || !arguments.flag("search_only", false),
        "the file does not have these values, and `search_only` is set"
    );
    Ok(new)
}
