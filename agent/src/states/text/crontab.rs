//! Crontabs, marked as Salt marks them, so that either program finds the other's entries.

use anyhow::Result;

use super::with_lines;

const MANAGED_PART: &str = "# Lines below here are managed by Salt, do not edit";
const IDENTIFIER: &str = "SALT_CRON_IDENTIFIER:";
const DISABLED: &str = "#DISABLED#";

pub(crate) struct Entry {
    pub identifier: String,
    pub command: String,
    pub comment: Option<String>,
    /// Five fields, or one like `@daily`. `None` keeps the field that is there.
    pub schedule: Vec<(Option<String>, String)>,
    pub is_disabled: bool,
}

/// A job's schedule and command.
fn split(line: &str) -> Option<(Vec<&str>, &str)> {
    let mut rest = line.strip_prefix(DISABLED).unwrap_or(line).trim_start();
    let count = if rest.starts_with('@') {
        1
    } else {
        rest.starts_with(|c: char| c == '*' || c.is_ascii_digit()).then_some(5)?
    };
    let mut fields = Vec::new();
    while fields.len() < count {
        let (field, after) = rest.split_once(char::is_whitespace)?;
        (rest, _) = (after.trim_start(), fields.push(field));
    }
    Some((fields, rest))
}

/// The job's line and the comments above it. An entry with no identifier is known by its command.
fn find(lines: &[String], identifier: &str, command: &str) -> Option<std::ops::Range<usize>> {
    let tag_above = |at: usize| Some(lines[at.checked_sub(1)?].split_once(IDENTIFIER)?.1.trim());
    let jobs = || (0..lines.len()).filter_map(|at| Some((at, split(&lines[at])?.1)));
    let by_identifier = jobs().find(|(at, _)| tag_above(*at) == Some(identifier));
    let (at, _) =
        by_identifier.or_else(|| jobs().find(|(at, present)| *present == command && tag_above(*at).is_none()))?;
    let is_comment = |line: &&String| line.starts_with("# ") && *line != MANAGED_PART;
    let comments = if tag_above(at).is_some() { lines[..at].iter().rev().take_while(is_comment).count() } else { 0 };
    Some(at - comments..at + 1)
}

fn managed_start(lines: &mut Vec<String>) -> usize {
    if !lines.iter().any(|line| line == MANAGED_PART) {
        lines.push(MANAGED_PART.into());
    }
    lines.iter().position(|line| line == MANAGED_PART).map_or(0, |at| at + 1)
}

pub(crate) fn set(old: &str, entry: &Entry) -> Result<String> {
    with_lines(old, |lines| {
        let place = find(lines, &entry.identifier, &entry.command).unwrap_or_else(|| {
            managed_start(lines);
            lines.len()..lines.len()
        });
        let present = lines[place.clone()]
            .last()
            .and_then(|line| split(line))
            .filter(|(fields, _)| fields.len() == entry.schedule.len());
        let field = |(at, (fixed, otherwise)): (usize, &(Option<String>, String))| {
            let kept = present.as_ref().map(|(fields, _)| fields[at]).filter(|field| *field != "*");
            fixed.as_deref().or(kept).unwrap_or(otherwise).to_owned()
        };
        let schedule = entry.schedule.iter().enumerate().map(field).collect::<Vec<_>>().join(" ");
        let comment = entry
            .comment
            .as_ref()
            .map(|comment| format!(" {}", comment.trim_end().replace('\n', "\n# ")))
            .unwrap_or_default();
        let job = format!("{}{schedule} {}", if entry.is_disabled { DISABLED } else { "" }, entry.command);
        lines.splice(place, [format!("#{comment} {IDENTIFIER}{}", entry.identifier), job]);
        Ok(())
    })
}

pub(crate) fn remove(old: &str, identifier: &str, command: &str) -> Result<String> {
    with_lines(old, |lines| {
        lines.drain(find(lines, identifier, command).unwrap_or_default());
        Ok(())
    })
}

/// A new variable goes before the jobs, because cron applies it only to those below.
pub(crate) fn set_variable(old: &str, name: &str, value: Option<&str>) -> Result<String> {
    with_lines(old, |lines| {
        let present = lines.iter().position(|line| line.split_once('=').is_some_and(|(key, _)| key.trim() == name));
        let place = match (present, value) {
            (Some(at), _) => at..at + 1,
            (None, Some(_)) => Some(managed_start(lines)).map_or(0..0, |start| start..start),
            (None, None) => 0..0,
        };
        lines.splice(place, value.map(|value| format!("{name}={value}")));
        Ok(())
    })
}
