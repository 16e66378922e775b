//! What a job or a dry run came to on one machine.

use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use maud::{Markup, html};
use serde_json::Value;

use super::parts::{Tone, characters_not_shown, diagnostics, prose, sanitize};
use crate::api::Outcome;
use crate::api::words::{Difference, differences, history_summary, is_notable, value_text};

const STATES_SHOWN: usize = 200;

pub(super) fn panel(id: &NodeId, badge: Markup, summary: &str, content: Markup) -> Markup {
    html! {
        details.card.result id={ "result-" (id) } open {
            summary { strong { (id) } (badge) span.dim { (summary) } }
            (content)
        }
    }
}

pub(super) fn outcome(id: &NodeId, outcome: &Outcome) -> Markup {
    recorded_outcome(id, outcome, 0, None)
}

/// A machine's history counts some states that it does not list. `download` is the address of the whole result.
pub(super) fn recorded_outcome(
    id: &NodeId,
    outcome: &Outcome,
    unlisted_states: usize,
    download: Option<&str>,
) -> Markup {
    let badge = match outcome {
        Outcome::NoAnswer(_) => Tone::Warning.badge("no answer"),
        Outcome::Skipped(_) => Tone::Quiet.badge("skipped"),
        _ if !outcome.succeeded() => Tone::Bad.badge("failed"),
        Outcome::States(results) if results.iter().any(|result| result.result.is_none()) => {
            Tone::Busy.badge("would change")
        }
        _ => Tone::Good.badge("succeeded"),
    };
    let (summary, content) = match outcome {
        Outcome::States(results) => (history_summary(results, unlisted_states), states(results)),
        Outcome::Value { value, .. } if value["retcode"].is_number() => {
            (format!("exit {}", value["retcode"]), command(value))
        }
        Outcome::Value { value, .. } => (String::new(), html! { pre { (sanitize(&value_text(value))) } }),
        Outcome::Mistakes(mistakes) => ("its states do not compile".into(), diagnostics(mistakes)),
        Outcome::Error(why) | Outcome::NoAnswer(why) | Outcome::Skipped(why) => {
            (String::new(), html! { p { (prose(why)) } })
        }
    };
    let has_content =
        matches!(outcome, Outcome::States(_) | Outcome::Value { .. } | Outcome::Mistakes(_)) || is_cut(outcome);
    let link =
        download.filter(|_| has_content).map(|path| html! { a href=(path) download { "Download the whole result" } });
    let content = html! {
        @if is_cut(outcome) {
            p.notice.warning { "This is too long to show in full. " (link.unwrap_or_else(|| html! { "The command line shows the whole." })) }
            (content)
        } @else {
            (content)
            @if let Some(link) = link { small { (link) } }
        }
    };
    panel(id, badge, &summary, content)
}

/// Whether the page leaves out a part of it.
fn is_cut(outcome: &Outcome) -> bool {
    let is_long = |text: &str| characters_not_shown(text) > 0;
    let has_long_text = |result: &StateResult| {
        is_long(&result.comment) || result.changes.values().any(|change| is_long(&value_text(change)))
    };
    match outcome {
        Outcome::States(results) => {
            results.iter().filter(|result| is_notable(result)).count() > STATES_SHOWN
                || results.iter().any(has_long_text)
        }
        Outcome::Value { value, .. } if value["retcode"].is_number() => {
            ["stdout", "stderr"].iter().any(|stream| value[*stream].as_str().is_some_and(is_long))
        }
        Outcome::Value { value, .. } => is_long(&value_text(value)),
        Outcome::Error(why) => is_long(why),
        Outcome::Mistakes(_) | Outcome::NoAnswer(_) | Outcome::Skipped(_) => false,
    }
}

fn command(value: &Value) -> Markup {
    html! {
        @for stream in ["stdout", "stderr"] {
            @if let Some(text) = value[stream].as_str().filter(|text| !text.is_empty()) { pre.(stream) { (sanitize(text)) } }
        }
    }
}

pub(super) fn states(results: &[StateResult]) -> Markup {
    let notable: Vec<&StateResult> = results.iter().filter(|result| is_notable(result)).collect();
    html! {
        @for result in notable.iter().take(STATES_SHOWN) {
            div.state {
                h3 {
                    @if result.failed() { span.text.bad { "failed" } }
                    @else if result.result.is_none() { span.text.busy { "to change" } }
                    @else if result.changed() { span.text.good { "changed" } }
                    @else { span.text.warning { "warning" } }
                    code { (sanitize(&result.function)) } span { (sanitize(&result.id)) }
                }
                @for warning in &result.warnings { p.text.warning { (sanitize(warning)) } }
                p.dim { (sanitize(&result.comment)) }
                @for difference in differences(result) {
                    @match difference {
                        Difference::Diff(text) => (diff(&text)),
                        Difference::Line(text) => p.mono { (sanitize(&text)) },
                        Difference::Block(name, text) => { p.mono { (sanitize(name)) ":" } pre { (sanitize(&text)) } }
                    }
                }
            }
        }
        @if notable.len() > STATES_SHOWN { p.dim { "And " (notable.len() - STATES_SHOWN) " more." } }
    }
}

pub(super) fn diff(text: &str) -> Markup {
    html! {
        pre.diff {
            @for line in sanitize(text).lines() {
                @match line.as_bytes().first() {
                    Some(b'+') => ins { (line) },
                    Some(b'-') => del { (line) },
                    first => span.dim[first == Some(&b'@')] { (line) },
                }
            }
        }
    }
}
