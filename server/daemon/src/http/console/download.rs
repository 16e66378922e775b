//! One machine's whole result, as a file. A page shows only the start of a long one.

use axum::extract::{Path, Query};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use fleetd_shared::text::printable;
use serde::Deserialize;
use serde_json::Value;

use super::frame::PageContext;
use super::parts::address;
use crate::api::Outcome;
use crate::api::words::{Difference, differences, history_summary, value_text};
use crate::error::{Error, Result};

#[derive(Deserialize)]
pub(super) struct OfMachine {
    machine: NodeId,
}

pub(super) fn path(job: &JobId, machine: &NodeId) -> String {
    address(&format!("/jobs/{job}/output"), &[("machine", machine.as_str())])
}

pub(super) async fn result(
    context: PageContext,
    Path(id): Path<JobId>,
    Query(query): Query<OfMachine>,
) -> Result<Response> {
    let machine = context.server.registry.resolve_name(&query.machine)?;
    let mut details = context.server.jobs.details_for(&id, Some(&machine), &context.caller()).await?;
    let Some(outcome) = details.results.remove(&machine).flatten() else {
        return Err(Error::not_found(format!("{machine} has not finished job {id}"), "try again when it has"));
    };
    let headers = [
        (header::CONTENT_TYPE, "text/plain; charset=utf-8".into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{machine}-{id}.txt\"")),
    ];
    // The file may well be printed to a terminal.
    let text = printable(&text(&outcome, details.unlisted_states)).into_owned() + "\n";
    Ok((headers, text).into_response())
}

fn text(outcome: &Outcome, unlisted_states: usize) -> String {
    match outcome {
        Outcome::Value { value, .. } if value["retcode"].is_number() => command_text(value),
        Outcome::Value { value, .. } => value_text(value),
        Outcome::States(results) => {
            let states: Vec<String> = results.iter().map(state_text).collect();
            format!("{}\n\n{}", states.join("\n\n"), history_summary(results, unlisted_states))
        }
        Outcome::Mistakes(mistakes) => mistakes.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n\n"),
        Outcome::Error(why) | Outcome::NoAnswer(why) | Outcome::Skipped(why) => why.clone(),
    }
}

fn command_text(value: &Value) -> String {
    let [stdout, stderr] = ["stdout", "stderr"].map(|stream| value[stream].as_str().unwrap_or_default());
    let stderr = if stderr.is_empty() { String::new() } else { format!("\n--- stderr\n{stderr}") };
    format!("{stdout}{stderr}\n--- exit {}", value["retcode"])
}

fn state_text(result: &StateResult) -> String {
    let verdict = match result.result {
        Some(false) => "failed",
        None => "to change",
        Some(true) if result.changed() => "changed",
        Some(true) => "unchanged",
    };
    let mut lines = vec![format!("--- {} {}: {verdict}", result.function, result.id), result.comment.clone()];
    lines.extend(result.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.extend(differences(result).map(|difference| match difference {
        Difference::Diff(text) | Difference::Line(text) => text,
        Difference::Block(name, text) => format!("{name}:\n{text}"),
    }));
    lines.join("\n")
}
