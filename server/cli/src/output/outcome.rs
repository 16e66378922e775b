//! What a job came to on one machine.

use fleetd_daemon::api::Outcome;
use fleetd_daemon::api::words::{Difference, differences, history_summary, is_notable, value_text};
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use serde_json::Value;

use super::indent;

pub fn text(id: &NodeId, outcome: &Outcome) -> String {
    match outcome {
        Outcome::Value { value, .. } => format!("{id}:\n{}", indent(&value_text(value), 4)),
        Outcome::States(results) => states(id, results, 0),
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

/// `unlisted` counts the run's states that are not among the results.
pub fn states(id: &NodeId, results: &[StateResult], unlisted: usize) -> String {
    let notable = results.iter().filter(|result| is_notable(result));
    let listing: String = notable.map(|result| indent(&state(result), 2)).collect();
    format!("{id}: {}\n{listing}", history_summary(results, unlisted))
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

pub fn state(result: &StateResult) -> String {
    let mark = if result.failed() {
        "✗"
    } else if result.changed() {
        "~"
    } else {
        "!"
    };
    let mut details: Vec<String> = result.warnings.iter().map(|warning| format!("warning: {warning}")).collect();
    details.extend((result.failed() || result.changed()).then(|| result.comment.clone()));
    details.extend(differences(result).map(|difference| match difference {
        Difference::Diff(text) | Difference::Line(text) => text,
        Difference::Block(key, text) => format!("{key}:\n{}", indent(&text, 2)),
    }));
    format!(
        "{mark} {} {}\n{}",
        result.function,
        result.id,
        details.iter().map(|detail| indent(detail, 4)).collect::<String>()
    )
}
