//! Runs each health check at its interval.

mod probes;

use std::sync::Arc;

use fleetd_shared::check::{Check, Health};
use fleetd_shared::limits;
use fleetd_shared::text::abridge;
use tokio::task::{AbortHandle, JoinSet};

use super::Catalog;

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
                running.push((check.clone(), tasks.spawn(repeat(catalog.clone(), check))));
            }
        }
        while tasks.try_join_next().is_some() {}
        if defined.changed().await.is_err() {
            return;
        }
    }
}

async fn repeat(catalog: Arc<Catalog>, check: Check) {
    let (mut streak, mut reported, mut client) = (Streak::default(), None, None);
    loop {
        let (found, output) = probes::run(&check, &mut client).await;
        // Output that changes at every run must not cost the server a write each time.
        if let Some(status) = streak.judge(&check, found).filter(|status| reported != Some(*status)) {
            let output = abridge(output.trim(), limits::CHECK_OUTPUT).into_owned();
            if status != Health::Passing || reported.is_some() {
                log::info!("the check {} is {}", check.initial.id, status.name());
            }
            catalog.record(&check, status, output);
            reported = Some(status);
        }
        tokio::time::sleep(check.interval).await;
    }
}

/// Results in a row. As in Consul, a warning counts as a success.
#[derive(Default)]
struct Streak {
    successes: u32,
    failures: u32,
}

impl Streak {
    /// `None` while the status stays as it was.
    fn judge(&mut self, check: &Check, found: Health) -> Option<Health> {
        if found != Health::Critical {
            *self = Self { successes: self.successes.saturating_add(1), failures: 0 };
            return (self.successes >= check.success_before_passing).then_some(found);
        }
        *self = Self { successes: 0, failures: self.failures.saturating_add(1) };
        match self.failures {
            failures if failures >= check.failures_before_critical => Some(Health::Critical),
            failures => (failures >= check.failures_before_warning).then_some(Health::Warning),
        }
    }
}

#[cfg(test)]
mod tests {
    use fleetd_shared::check::Health::{Critical, Passing, Warning};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_status_changes_only_after_enough_results_in_a_row() {
        let fields = json!({"check": {
            "name": "a", "tcp": ":1", "success_before_passing": 2, "failures_before_warning": 2, "failures_before_critical": 3,
        }});
        let check = Check::all_in(fields.as_object().unwrap(), None).remove(0).unwrap();
        let mut streak = Streak::default();
        assert_eq!(
            [Passing, Passing, Critical, Passing, Critical, Critical, Critical]
                .map(|found| streak.judge(&check, found)),
            [None, Some(Passing), None, None, None, Some(Warning), Some(Critical)]
        );
    }
}
