//! The pieces that pages are made of.

use fleetd_shared::check::Health;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, printable};
use jiff::Timestamp;
use maud::{Markup, Render, html};
use serde::Deserialize;

pub(super) use super::tables::table;
use crate::api::words::{ago, word};
use crate::api::{Failure, Stage};
use crate::error::Error;
use crate::search::Word;

const ROWS: usize = 50;
/// Of one text, in characters.
const SHOWN: usize = 64 << 10;

/// A colour, which is never the only sign of its meaning.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tone {
    Good,
    Busy,
    Warning,
    Bad,
    Quiet,
}

impl Tone {
    pub fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Busy => "busy",
            Self::Warning => "warning",
            Self::Bad => "bad",
            Self::Quiet => "quiet",
        }
    }

    pub fn badge(self, text: impl Render) -> Markup {
        html! { span.badge.(self.class()) { (text) } }
    }

    pub fn of_health(health: Health) -> Self {
        match health {
            Health::Passing => Self::Good,
            Health::Warning => Self::Warning,
            Health::Critical => Self::Bad,
            Health::Maintenance => Self::Quiet,
        }
    }
}

pub(super) fn stage(stage: Stage) -> Markup {
    let tone = match stage {
        Stage::Ready => Tone::Good,
        Stage::Cloning | Stage::Configuring | Stage::Booting | Stage::Applying | Stage::Destroying => Tone::Busy,
        Stage::WaitingForKey | Stage::Offline => Tone::Warning,
        Stage::Failed | Stage::Refused => Tone::Bad,
        Stage::Declared | Stage::Stopped => Tone::Quiet,
    };
    tone.badge(word(&stage))
}

/// Empty values are left out.
pub(crate) fn address(path: &str, query: &[(&str, &str)]) -> String {
    let given = query.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    if query.is_empty() { path.into() } else { format!("{path}?{query}") }
}

pub(super) fn machine_link(id: &NodeId) -> Markup {
    html! { a.name href={ "/machines/" (id) } { (id) } }
}

pub(super) fn time(time: Timestamp) -> Markup {
    html! { time datetime=(time) title=(time.strftime("%Y-%m-%d %H:%M:%S UTC")) { (ago(time)) } }
}

pub(super) fn or_dash(value: Option<impl Render>) -> Markup {
    html! { @match value { Some(value) => (value), None => span.dim { "–" } } }
}

/// A machine's or a user's text, with what would hide or reorder other text made visible.
pub(super) fn sanitize(text: &str) -> String {
    let shown = printable(&abridge(text.trim_end(), SHOWN)).into_owned();
    match characters_not_shown(text) {
        0 => shown,
        more => format!("{shown}\n[{more} more characters are not shown]"),
    }
}

/// How many of them `sanitize` leaves out.
pub(super) fn characters_not_shown(text: &str) -> usize {
    text.trim_end().chars().count().saturating_sub(SHOWN)
}

/// A long text shows its start, and unfolds to the whole.
pub(super) fn folded(text: &str, characters: usize) -> Markup {
    let start = abridge(text, characters);
    html! {
        @if start == text { (printable(text)) }
        @else { details.folded { summary { span { (printable(&start)) } } (printable(text)) } }
    }
}

pub(super) fn chips(names: &[String]) -> Markup {
    html! { @for name in names { " " span.chip { (sanitize(name)) } } }
}

pub(super) fn empty(title: &str, advice: Markup) -> Markup {
    html! { div.empty { strong { (title) } p { (advice) } } }
}

pub(super) fn progress_bar(succeeded: usize, failed: usize, total: usize) -> Markup {
    html! {
        svg.progress viewBox={ "0 0 " (total) " 1" } preserveAspectRatio="none" aria-hidden="true" {
            rect.good width=(succeeded) height="1" {}
            rect.bad x=(succeeded) width=(failed) height="1" {}
        }
    }
}

pub(super) fn diagnostics(found: &[Diagnostic]) -> Markup {
    html! {
        @for one in found.iter().take(ROWS) { pre.notice.bad[one.is_error()].warning[!one.is_error()] { (sanitize(&one.to_string())) } }
        @if found.len() > ROWS { p.dim { "And " (found.len() - ROWS) " more." } }
    }
}

pub(super) fn failure(Failure { error, diagnostics: found }: &Failure) -> Markup {
    html! { div role="alert" { @if found.is_empty() { p.notice.bad { (prose(error)) } } @else { (diagnostics(found)) } } }
}

pub(super) fn refusal(error: Error) -> Markup {
    let text = error.to_string();
    failure(&Failure { error: text, diagnostics: if let Error::Mistakes(found) = error { found } else { Vec::new() } })
}

/// A message, with what is between backticks set as code. The backticks stay, as it may quote someone's command.
pub(super) fn prose(text: &str) -> Markup {
    let text = sanitize(text);
    let parts: Vec<&str> = text.split('`').collect();
    html! {
        @for (index, part) in parts.iter().enumerate() {
            @if index % 2 == 0 { (part) } @else if index + 1 < parts.len() { code { "`" (part) "`" } } @else { "`" (part) }
        }
    }
}

/// One of the console's own sentences, whose backticks only mark code.
pub(super) fn help(text: &'static str) -> Markup {
    html! { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

/// What a list is narrowed to.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Search {
    pub q: String,
    pub show: String,
    pub page: usize,
}

impl Search {
    /// Whether a text has every word that was typed, in either case.
    pub fn matcher(&self) -> impl Fn(&dyn Fn() -> String) -> bool + use<> {
        let words = Word::all_in(&self.q);
        move |text| {
            if words.is_empty() {
                return true;
            }
            let text = text().to_lowercase();
            words.iter().all(|word| word.is_in(&text))
        }
    }

    pub fn field(&self, hint: &str) -> Markup {
        html! {
            form.search role="search" {
                input type="search" name="q" value=(self.q) placeholder=(hint) aria-label=(hint) title="A word in double quotes is exact" aria-keyshortcuts="/" autocomplete="off" spellcheck="false";
                @if !self.show.is_empty() { input type="hidden" name="show" value=(self.show); }
                kbd aria-hidden="true" { "/" }
            }
        }
    }

    /// The rows of this page, and the links to its neighbours.
    pub fn page<'a, T>(&self, path: &str, all: &'a [T]) -> (&'a [T], Markup) {
        let last = all.len().div_ceil(ROWS).max(1);
        let number = self.page.clamp(1, last);
        let start = (number - 1) * ROWS;
        let end = all.len().min(number * ROWS);
        let link =
            |number: usize| address(path, &[("q", &self.q), ("show", &self.show), ("page", &number.to_string())]);
        let pager = html! {
            @if last > 1 {
                nav.pager aria-label="Pages" {
                    span { (start + 1) "–" (end) " of " (all.len()) }
                    @if number > 1 { a.button rel="prev" href=(link(number - 1)) { "Previous" } }
                    @if number < last { a.button rel="next" href=(link(number + 1)) { "Next" } }
                }
            }
        };
        (&all[start..end], pager)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_every_backtick() {
        assert_eq!(prose("echo `date` and ` <b>").0, "echo <code>`date`</code> and ` &lt;b&gt;");
        assert_eq!(prose("```").0, "<code>``</code>`");
    }

    #[test]
    fn a_text_that_is_cut_says_so() {
        assert_eq!(sanitize(&"é".repeat(SHOWN)).chars().count(), SHOWN);
        assert!(sanitize(&"é".repeat(SHOWN + 7)).ends_with("é…\n[7 more characters are not shown]"));
    }
}
