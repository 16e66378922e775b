//! Keeps a linked machine at its revision. What is due follows from stored records, so a restart loses nothing.

use std::convert::Infallible;
use std::time::Duration;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::text::abridge;
use jiff::Timestamp;

use super::{Run, mine, run};
use crate::api::{Outcome, RunSummary};
use crate::links::Link;
use crate::machines::LastRun;
use crate::revision::Assigned;
use crate::server::Server;

const ERRORS_KEPT: usize = 5;
const USUAL_MINE_INTERVAL: Duration = Duration::from_secs(3600);

/// Runs the machine's states once for each boot, and once for each `apply`. Acceptance counts as a boot.
pub(crate) async fn converge(server: &Server, link: &Link) -> anyhow::Result<Infallible> {
    let mut just_linked = true;
    loop {
        // An idle link holds no timer unless the mine needs one.
        let interval = Some(&server.revisions.of_or_empty(&link.id).fleet.settings.mine)
            .filter(|mine| mine.enabled)
            .map(|mine| mine.interval);
        match interval {
            Some(interval) if !just_linked => {
                let interval = interval.unwrap_or(USUAL_MINE_INTERVAL).max(Duration::from_secs(1));
                let _ = Box::pin(tokio::time::timeout(interval, link.converge.notified())).await;
            }
            _ => link.converge.notified().await,
        }
        mine::refresh(server, link).await;
        let _turn = link.run_turn.lock().await;
        let last = server.runs.get(&link.id);
        let has_booted = std::mem::take(&mut just_linked) && last.as_ref().is_none_or(|last| last.boot != link.boot);
        if server.revisions.of(&link.id).is_some_and(|assigned| has_booted || assigned.is_due(last.as_deref())) {
            Box::pin(run::run_in_turn(server, link, None, Run::highstate(false))).await;
        }
    }
}

/// A run that the link cut short is not recorded, so it is due again when the machine returns.
pub(super) async fn record(server: &Server, link: &Link, assigned: &Assigned, outcome: &Outcome) {
    let (results, errors): (&[_], Vec<String>) = match outcome {
        Outcome::NoAnswer(_) if link.connection.close_reason().is_none() => {
            (&[], vec!["the agent broke off the run; see its log".into()])
        }
        Outcome::NoAnswer(_) | Outcome::Value { .. } => return,
        Outcome::Error(error) => (&[], vec![error.clone()]),
        Outcome::Mistakes(mistakes) => (&[], mistakes.iter().map(Diagnostic::one_line).collect()),
        Outcome::States(results) => {
            let failures = results.iter().filter(|result| result.failed()).map(|result| {
                let said = result.changes.get("stderr").and_then(|stderr| stderr.as_str()?.lines().last());
                format!(
                    "{} {}: {}{}",
                    result.function,
                    result.id,
                    result.comment,
                    said.map(|line| format!(": {line}")).unwrap_or_default()
                )
            });
            (results, failures.collect())
        }
    };
    let summary = RunSummary {
        revision: assigned.number,
        finished: Timestamp::now(),
        states: results.len(),
        changed: results.iter().filter(|result| result.changed() && !result.failed()).count(),
        failed: results.iter().filter(|result| result.failed()).count(),
        errors: errors.iter().take(ERRORS_KEPT).map(|error| abridge(error, 1000).into()).collect(),
    };
    match summary.errors.first() {
        Some(error) => log::warn!("{} did not reach revision {}: {error}", link.id, summary.revision),
        None if summary.changed > 0 => {
            log::info!("{} reached revision {}, with {} changed", link.id, summary.revision, summary.changed)
        }
        None => {}
    }
    let run = LastRun { boot: link.boot.clone(), order: assigned.order, summary };
    if let Err(error) =
        server.runs.update(&link.id, |slot| server.is_accepted(&link.id).then(|| *slot = Some(run))).await
    {
        log::error!("cannot record the run of {}: {error}", link.id);
    }
}
