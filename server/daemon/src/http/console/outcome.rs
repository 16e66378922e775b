//! What a job or a dry run came to on one machine.

use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use maud::{Markup, html};
use serde_json::Value;

use super::parts::{Tone, diagnostics, foreign, prose};
use crate::api::Outcome;
use crate::api::words::{Difference, differences, is_notable, states_summary, value_text};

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
        Outcome::States(results) => (states_summary(results), states(results)),
        Outcome::Value { value, .. } if value["retcode"].is_number() => {
            (format!("exit {}", value["retcode"]), command(value))
        }
        Outcome::Value { value, .. } => (String::new(), html! { pre { (foreign(&value_text(value))) } }),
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
            @if let Some(text) = value[stream].as_str().filter(|text| !text.is_empty()) { pre.(stream) { (foreign(text)) } }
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
                    code { (foreign(&result.function)) } span { (foreign(&result.id)) }
                }
                @for warning in &result.warnings { p.text.warning { (foreign(warning)) } }
                p.dim { (foreign(&result.comment)) }
                @for difference in differences(result) {
                    @match difference {
                        Difference::Diff(text) => (diff(&text)),
                        Difference::Line(text) => p.mono { (foreign(&text)) },
                        Difference::Block(name, text) => { p.mono { (foreign(name)) ":" } pre { (foreign(&text)) } }
                    }
                }
            }
        }
        @if notable.len() > STATES_SHOWN { p.dim { "And " (notable.len() - STATES_SHOWN) " more, which the command line shows." } }
    }
}

fn diff(text: &str) -> Markup {
    html! {
        pre.diff {
            @for line in foreign(text).lines() {
                @match line.as_bytes().first() {
                    Some(b'+') => ins { (line) },
                    Some(b'-') => del { (line) },
                    first => span.dim[first == Some(&b'@')] { (line) },
                }
            }
        }
    }
}
