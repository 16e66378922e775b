//! Runs each health check at its interval.

mod probes;

use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::check::{Check, Health};
use fleetd_shared::limits;
use fleetd_shared::text::abridge;
use reqwest::Client;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use super::Catalog;

/// While a rollout watches this machine, no check waits longer between two probes.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

/// The server's latest request for new verdicts.
#[derive(Clone, Copy, Default)]
pub(super) struct Recheck {
    /// Counts the requests. A probe that began under an earlier number says nothing about now.
    pub number: u64,
    pub often_until: Option<Instant>,
}

impl Recheck {
    fn interval(self, check: &Check, now: Instant) -> Duration {
        let is_often = self.often_until.is_some_and(|until| now < until);
        if is_often { check.interval.min(RECHECK_INTERVAL) } else { check.interval }
    }
}

/// How long a check takes to find a failure after a [`Recheck`].
pub(super) fn verdict_time(check: &Check) -> Duration {
    let probes = check.failures_before_critical.max(1);
    check.interval.min(RECHECK_INTERVAL).saturating_mul(probes).saturating_add(check.timeout)
}

/// A check keeps running, and keeps its status, for as long as its definition stays the same.
pub(crate) async fn run_checks(catalog: Arc<Catalog>) {
    let mut defined = catalog.checks.subscribe();
    let mut tasks = JoinSet::new();
    let mut running: Vec<(Check, AbortHandle)> = Vec::new();
    loop {
        let wanted = defined.borrow_and_update().clone();
        running.extract_if(.., |(check, _)| !wanted.contains(check)).for_each(|(_, task)| task.abort());
        for check in wanted {
            if running.iter().all(|(known, _)| *known != check) {
                running.push((check.clone(), tasks.spawn(run_check(catalog.clone(), check))));
            }
        }
        while tasks.try_join_next().is_some() {}
        if defined.changed().await.is_err() {
            return;
        }
    }
}

/// Each recheck starts the check afresh, and drops a probe that is under way.
async fn run_check(catalog: Arc<Catalog>, check: Check) {
    let mut rechecks = catalog.recheck.subscribe();
    let mut client = None;
    loop {
        let recheck = *rechecks.borrow_and_update();
        tokio::select! {
            biased;
            _ = rechecks.changed() => {}
            () = probe_repeatedly(&catalog, &check, recheck, &mut client) => {}
        }
    }
}

async fn probe_repeatedly(catalog: &Catalog, check: &Check, recheck: Recheck, client: &mut Option<Client>) {
    let mut streak = Streak::default();
    loop {
        let (found, output) = probes::run(check, client).await;
        if let Some(reading) = streak.add(check, found) {
            catalog.record(check, recheck, reading, &abridge(output.trim(), limits::CHECK_OUTPUT));
        }
        sleep(recheck.interval(check, Instant::now())).await;
    }
}

/// What enough results in a row say about a check.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Reading {
    Verdict(Health),
    /// It has failed often enough for a warning, and not yet often enough to be critical.
    Failing,
}

/// Results in a row. As in Consul, a warning counts as a success.
#[derive(Default)]
struct Streak {
    successes: u32,
    failures: u32,
}

impl Streak {
    /// `None` while the status stays as it was.
    fn add(&mut self, check: &Check, found: Health) -> Option<Reading> {
        if found != Health::Critical {
            *self = Self { successes: self.successes.saturating_add(1), failures: 0 };
            return (self.successes >= check.success_before_passing).then_some(Reading::Verdict(found));
        }
        *self = Self { successes: 0, failures: self.failures.saturating_add(1) };
        if self.failures >= check.failures_before_critical {
            return Some(Reading::Verdict(Health::Critical));
        }
        (self.failures >= check.failures_before_warning).then_some(Reading::Failing)
    }
}

#[cfg(test)]
mod tests;
