//! Keeps a linked machine at its revision. What is due follows from stored records, so a restart loses nothing.

use std::convert::Infallible;
use std::time::Duration;

use fleetd_provision::fleet::DriftCheck;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::text::abridge;
use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::{Run, mine, run};
use crate::api::{Drift, Outcome, RunSummary};
use crate::links::Link;
use crate::machines::LastRun;
use crate::revision::Assigned;
use crate::server::Server;

const ERRORS_KEPT: usize = 5;
const USUAL_MINE_INTERVAL: Duration = Duration::from_secs(3600);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(366 * 24 * 3600);

/// Runs the machine's states once for each boot, once for each `apply`, and at the drift check's interval.
/// Acceptance counts as a boot.
pub(crate) async fn converge(server: &Server, link: &Link) -> anyhow::Result<Infallible> {
    link.converge.notified().await;
    let mut has_booted = server.runs.get(&link.id).is_none_or(|last| last.boot != link.boot);
    let (mut mine_due, mut last_check) = (None, None);
    loop {
        if mine_due.is_none_or(|due| due <= Instant::now()) {
            mine::refresh(server, link).await;
            let mine = &server.revisions.of_or_empty(&link.id).fleet.settings.mine;
            mine_due = mine.enabled.then(|| {
                Instant::now() + mine.interval.unwrap_or(USUAL_MINE_INTERVAL).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
            });
        }
        let turn = link.run_turn.lock().await;
        let last = server.runs.get(&link.id);
        if server.revisions.of(&link.id).is_some_and(|assigned| has_booted || assigned.is_due(last.as_deref())) {
            Box::pin(run::run_in_turn(server, link, None, Run::highstate(false), None)).await;
        } else if let Some((check, Duration::ZERO)) = next_check(server, link, last_check) {
            Box::pin(look_for_drift(server, link, check)).await;
            last_check = Some(Timestamp::now());
        }
        has_booted = false;
        drop(turn);
        server.changed();

        // An idle link holds no timer unless the mine or the drift check needs one.
        let check_due = next_check(server, link, last_check).map(|(_, wait)| Instant::now() + wait);
        let is_woken = match mine_due.into_iter().chain(check_due).min() {
            Some(due) => Box::pin(timeout_at(due, link.converge.notified())).await.is_ok(),
            None => link.converge.notified().map(|()| true).await,
        };
        mine_due = mine_due.filter(|_| !is_woken);
    }
}

/// The drift check that is set, with the time until it is due. Machines that ran together spread out by their keys.
fn next_check(server: &Server, link: &Link, last_check: Option<Timestamp>) -> Option<(DriftCheck, Duration)> {
    let (check, last) = (server.revisions.of(&link.id)?.revision.fleet.settings.drift?, server.runs.get(&link.id)?);
    let looked =
        last.drift.iter().map(|drift| drift.checked).chain(last_check).fold(last.summary.finished, Timestamp::max);
    let spread = link.key.to_string().bytes().fold(0, u8::wrapping_add);
    let interval = check.interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL).mul_f64(1.0 - f64::from(spread) / 2550.0);
    Some((check, interval.saturating_sub(Timestamp::now().duration_since(looked).try_into().unwrap_or_default())))
}

async fn look_for_drift(server: &Server, link: &Link, check: DriftCheck) {
    let ids: Vec<String> = match run::run_in_turn(server, link, None, Run::highstate(!check.enforces), None).await {
        Outcome::States(results) => {
            results.into_iter().filter(|result| result.changed() || result.failed()).map(|result| result.id).collect()
        }
        Outcome::NoAnswer(_) => return,
        _ => vec!["(the check itself failed; see `fleetd plan`)".into()],
    };
    let shown = ids.iter().take(ERRORS_KEPT).map(|id| abridge(id, 200).into()).collect();
    let drift = Drift { checked: Timestamp::now(), states: ids.len(), ids: shown, enforced: check.enforces };
    if let Err(error) =
        server.runs.update(&link.id, |slot| slot.as_mut().map(|last| last.drift = Some(drift.clone()))).await
    {
        log::error!("cannot record the drift of {}: {error}", link.id);
    }
}

/// A run that the link cut short is not recorded, so it is due again when the machine returns.
pub(super) async fn record(server: &Server, link: &Link, assigned: &Assigned, outcome: &Outcome) {
    let (results, errors): (&[_], Vec<String>) = match outcome {
        Outcome::NoAnswer(_) if link.connection.close_reason().is_none() => {
            (&[], vec!["the agent broke off the run; see its log".into()])
        }
        Outcome::NoAnswer(_) | Outcome::Skipped(_) | Outcome::Value { .. } => return,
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
    let run = LastRun { boot: link.boot.clone(), order: assigned.order, summary, drift: None };
    *link.unsaved_run.lock().await = Some(Box::new(run));
    save_run(server, link).await;
}

/// If the store is down, the link tries again at each heartbeat.
pub(crate) async fn save_run(server: &Server, link: &Link) {
    let mut unsaved = link.unsaved_run.lock().await;
    let Some(run) = unsaved.as_deref() else { return };
    let save = |slot: &mut Option<LastRun>| server.is_accepted(&link.id).then(|| *slot = Some(run.clone()));
    if Box::pin(server.runs.update(&link.id, save)).await.is_ok() {
        *unsaved = None;
    }
}
