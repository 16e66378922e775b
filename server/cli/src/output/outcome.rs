//! What a job came to on one machine.

use fleetd_daemon::api::Outcome;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::{StateResult, scalar_text};
use fleetd_shared::text::counted;
use fleetd_shared::yaml::{self, Node};
use serde_json::Value;

use super::indent;

pub fn text(id: &NodeId, outcome: &Outcome) -> String {
    match outcome {
        Outcome::Value { value, .. } => format!("{id}:\n{}", indent(&value_text(value), 4)),
        Outcome::States(results) => {
            let notable =
                results.iter().filter(|result| result.failed() || result.changed() || !result.warnings.is_empty());
            format!(
                "{id}: {}\n{}",
                summary(results),
                notable.map(|result| indent(&state(result), 2)).collect::<String>()
            )
        }
        Outcome::Mistakes(mistakes) => {
            format!(
                "{id}: its states do not compile\n{}",
                mistakes.iter().map(|mistake| indent(&mistake.to_string(), 4)).collect::<String>()
            )
        }
        Outcome::Error(error) => format!("{id}: error\n{}", indent(error, 4)),
        Outcome::NoAnswer(reason) => format!("{id}: no answer: {reason}\n"),
        Outcome::Skipped(reason) => format!("{id}: skipped: {reason}\n"),
    }
}

/// The shapes that `salt --out=json` has, so that programs written for it keep working.
pub fn salt_json(outcome: Outcome) -> Value {
    let entry = |result: StateResult| {
        let mut value = serde_json::to_value(&result).unwrap_or_default();
        value.as_object_mut().map(|fields| fields.shift_remove("__function__"));
        (result.key(), value)
    };
    match outcome {
        Outcome::Value { value, .. } => value,
        Outcome::States(results) => results.into_iter().map(entry).collect(),
        Outcome::Mistakes(mistakes) => mistakes.iter().map(Diagnostic::one_line).collect(),
        Outcome::Error(error) => format!("ERROR: {error}").into(),
        Outcome::NoAnswer(reason) => format!("Minion did not return. [No response] {reason}").into(),
        Outcome::Skipped(reason) => format!("Not run: {reason}").into(),
    }
}

fn value_text(value: &Value) -> String {
    scalar_text(value).unwrap_or_else(|| yaml::emit(&Node::from_json(value)))
}

fn summary(results: &[StateResult]) -> String {
    let count = |test: fn(&StateResult) -> bool| results.iter().filter(|result| test(result)).count();
    let counts = [
        (count(|result| result.result == Some(true) && result.changed()), "changed"),
        (count(|result| result.result.is_none()), "would change"),
        (count(StateResult::failed), "failed"),
    ];
    let parts: Vec<String> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect();
    format!(
        "{}, {}",
        counted(results.len(), "state"),
        if parts.is_empty() { "no changes".into() } else { parts.join(", ") }
    )
}

fn state(result: &StateResult) -> String {
    let mark = if result.failed() {
        "✗"
    } else if result.changed() {
        "~"
    } else {
        "!"
    };
    let mut details: Vec<String> = result.warnings.iter().map(|warning| format!("warning: {warning}")).collect();
    details.extend((result.failed() || result.changed()).then(|| result.comment.clone()));
    for (key, value) in
        result.changes.iter().filter(|(key, value)| !["pid", "cmd"].contains(&key.as_str()) && *value != "")
    {
        let text = value_text(value);
        details.push(match value.get("new").filter(|new| new.is_string()) {
            _ if key == "diff" => text.trim_start_matches("--- \n+++ \n").into(),
            Some(new) => format!(
                "{key}: {} → {}",
                value["old"].as_str().filter(|old| !old.is_empty()).unwrap_or("none"),
                value_text(new)
            ),
            None if text.trim_end().contains('\n') || value.is_object() || value.is_array() => {
                format!("{key}:\n{}", indent(&text, 2))
            }
            None => format!("{key}: {text}"),
        });
    }
    format!(
        "{mark} {} {}\n{}",
        result.function,
        result.id,
        details.iter().map(|detail| indent(detail, 4)).collect::<String>()
    )
}
