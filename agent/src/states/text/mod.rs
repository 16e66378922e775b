//! Changes to text, with no I/O. Doing one twice gives what doing it once gave.

pub(super) mod blocks;
pub(super) mod crontab;
pub(super) mod ini;
pub(super) mod lines;
pub(super) mod patterns;

use anyhow::{Error, Result};
use fleetd_shared::pattern::{Flags, Pattern};

pub(super) fn ended(text: &str) -> String {
    if text.is_empty() || text.ends_with('\n') { text.into() } else { format!("{text}\n") }
}

/// Changes a text as a list of lines. If they stay as they are, so does a missing last line break.
pub(super) fn with_lines(text: &str, change: impl FnOnce(&mut Vec<String>) -> Result<()>) -> Result<String> {
    let mut lines: Vec<String> = text.split_terminator('\n').map(String::from).collect();
    change(&mut lines)?;
    let joined: String = lines.into_iter().map(|line| line + "\n").collect();
    Ok(if joined == ended(text) { text.into() } else { joined })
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

fn finds(pattern: &str, text: &str) -> Result<bool> {
    let pattern = Pattern::new(pattern, Flags { multiline: true, ..Flags::default() }).map_err(Error::msg)?;
    Ok(pattern.search(text).map_err(Error::msg)?.is_some())
}

#[cfg(test)]
mod tests;
