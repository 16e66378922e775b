//! What a job or a dry run came to on one machine.

use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use maud::{Markup, html};
use serde_json::Value;

use super::parts::{Tone, diagnostics, prose, sanitize};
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
    recorded_outcome(id, outcome, 0)
}

/// A machine's history counts some states that it does not list.
pub(super) fn recorded_outcome(id: &NodeId, outcome: &Outcome, unlisted_states: usize) -> Markup {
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
    panel(id, badge, &summary, content)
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
        @if notable.len() > STATES_SHOWN { p.dim { "And " (notable.len() - STATES_SHOWN) " more, which the command line shows." } }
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
