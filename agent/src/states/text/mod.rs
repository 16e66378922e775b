//! Changes to text, with no I/O. Doing one twice gives what doing it once gave.

pub(super) mod apt_sources;
pub(super) mod blocks;
pub(super) mod crontab;
pub(super) mod document;
pub(super) mod fstab;
pub(super) mod hosts;
pub(super) mod ini;
pub(super) mod json;
pub(super) mod key_values;
pub(super) mod known_hosts;
pub(super) mod lines;
pub(super) mod patterns;
pub(super) mod pve_section;
pub(super) mod sysctl;

use std::ops::Range;

use anyhow::{Error, Result};
use fleetd_shared::pattern::{Flags, Pattern};

pub(super) fn ended(text: &str) -> String {
    if text.is_empty() || text.ends_with('\n') { text.into() } else { format!("{text}\n") }
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with(['#', ';'])
}

fn indentation(line: &str) -> &str {
    &line[..line.len() - line.trim_start().len()]
}

/// Where each word of a line is.
fn word_places(line: &str) -> impl Iterator<Item = Range<usize>> {
    line.split_whitespace().map(|word| {
        let start = word.as_ptr().addr() - line.as_ptr().addr();
        start..start + word.len()
    })
}

/// Changes a text as a list of lines. A last line with no line break gets one only if lines are added after it.
pub(super) fn with_lines(text: &str, change: impl FnOnce(&mut Vec<String>) -> Result<()>) -> Result<String> {
    let old: Vec<&str> = text.split_terminator('\n').collect();
    let mut lines: Vec<String> = old.iter().map(|line| line.to_string()).collect();
    change(&mut lines)?;
    if lines == old {
        return Ok(text.into());
    }
    let is_same_last =
        |last: &String| !last.is_empty() && (lines.len() == old.len() || old.last() == Some(&last.as_str()));
    let stays_open = !text.ends_with('\n') && lines.last().is_some_and(is_same_last);
    Ok(lines.join("\n") + if stays_open || lines.is_empty() { "" } else { "\n" })
}

/// Leaves `wanted` as the only line that `is_it` picks: where the first was, or else at the end.
pub(super) fn set_line(text: &str, is_it: impl Fn(&str) -> bool, wanted: Option<String>) -> Result<String> {
    with_lines(text, |lines| {
        let place = lines.iter().position(|line| is_it(line)).unwrap_or(lines.len());
        lines.retain(|line| !is_it(line));
        lines.splice(place..place, wanted);
        Ok(())
    })
}

/// A regular expression that picks lines.
struct Finder(Pattern);

impl Finder {
    fn new(pattern: &str) -> Result<Self> {
        Pattern::new(pattern, Flags { multiline: true, ..Flags::default() }).map(Self).map_err(Error::msg)
    }

    fn finds(&self, line: &str) -> Result<bool> {
        Ok(self.0.search(line).map_err(Error::msg)?.is_some())
    }
}

#[cfg(test)]
mod tests;
