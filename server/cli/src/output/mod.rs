//! Everything that the CLI prints. Data goes to stdout and progress to stderr, and machines' text stays text.

mod highstate;
pub mod markdown;
pub mod offline;
pub mod outcome;
pub mod patch;
pub mod plan;
pub mod results;
pub mod rollout;
pub mod stages;

use std::io::{Write, stderr, stdout};

use fleetd_daemon::api::words::names;
pub use fleetd_daemon::api::words::{ago, word};
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{counted, printable};
use serde::Serialize;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    /// Salt's layout for state runs, and text for the rest
    Highstate,
    /// A pull request's comment for `plan --offline`, and text for the rest
    Markdown,
    /// Text on stderr, for a step of a command that has other data for stdout
    #[value(skip)]
    Progress,
}

impl Format {
    /// Prints `value` as JSON, or else what `text` makes of it.
    pub fn print<T: Serialize>(self, value: &T, text: impl FnOnce(&T) -> String) {
        match self {
            Self::Json => json(value),
            Self::Text | Self::Highstate | Self::Markdown => data(&text(value)),
            Self::Progress => progress(&text(value)),
        }
    }

    /// Prints a plan that is about to be carried out. With JSON, stdout is kept for the result.
    pub fn preview(self, text: &str) {
        match self {
            Self::Json | Self::Progress => progress(text),
            Self::Text | Self::Highstate | Self::Markdown => data(text),
        }
    }
}

/// A reader that has gone away, as `head` does, must not stop a command that is changing things.
pub fn data(text: &str) {
    if !text.is_empty() {
        let _ = writeln!(stdout(), "{}", printable(text.trim_end_matches('\n')));
    }
}

pub fn json(value: &impl Serialize) {
    let _ = writeln!(stdout(), "{}", serde_json::to_string_pretty(value).unwrap_or_default());
}

pub fn progress(text: &str) {
    let _ = writeln!(stderr(), "{}", printable(text));
}

pub fn diagnostics(diagnostics: &[Diagnostic]) {
    diagnostics.iter().for_each(|diagnostic| progress(&format!("{diagnostic}\n")));
}

/// Like `2 machines (a, b)`.
pub fn counted_names(ids: &[NodeId]) -> String {
    let count = counted(ids.len(), "machine");
    if ids.is_empty() { count } else { format!("{count} ({})", names(ids)) }
}

pub fn indent(text: &str, spaces: usize) -> String {
    text.lines().map(|line| if line.is_empty() { "\n".into() } else { format!("{:spaces$}{line}\n", "") }).collect()
}

/// Aligned columns with no borders, so that `awk` can read them. An empty cell is `-`.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let cell = |text: String| if text.is_empty() { "-".into() } else { text.replace(['\n', '\t'], " ") };
    let rows: Vec<[String; N]> =
        std::iter::once(header.map(String::from)).chain(rows.into_iter().map(|row| row.map(cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    // `format!` cannot pad to more than 65,535 characters, and a command can be longer.
    let padded = |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width - cell.chars().count() + 2);
    let line = |row: &[String; N]| row.iter().zip(widths).map(padded).collect::<String>();
    rows.iter().map(|row| format!("{}\n", line(row).trim_end())).collect()
}
