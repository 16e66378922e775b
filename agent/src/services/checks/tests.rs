use fleetd_shared::check::CheckResult;
use fleetd_shared::check::Health::{Critical, Passing, Warning};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Reading::{Failing, Verdict};
use super::*;
use crate::host::Host;

const MINUTE: Duration = Duration::from_secs(60);

fn check(fields: Value) -> Check {
    Check::all_in(json!({"check": fields}).as_object().unwrap(), None).remove(0).unwrap()
}

fn catalog_with(folder: &TempDir, checks: &[Check]) -> Arc<Catalog> {
    let registered = json!({"services": {}, "checks": {"": checks}});
    std::fs::write(folder.path().join("services.json"), registered.to_string()).unwrap();
    let host = Host { scratch_root: None, config_dir: folder.path().into(), data_dir: folder.path().into() };
    Arc::new(Catalog::new(&host, None))
}

async fn next_verdict(catalog: &Catalog) -> CheckResult {
    let mut reports = catalog.subscribe();
    let fresh = tokio::time::timeout(MINUTE, reports.wait_for(|report| !report.checks[0].stale)).await;
    fresh.unwrap().unwrap().checks[0].clone()
}

#[test]
fn a_status_changes_only_after_enough_results_in_a_row() {
    let check = check(json!({
        "name": "a", "tcp": ":1", "success_before_passing": 2, "failures_before_warning": 2, "failures_before_critical": 3,
    }));
    let mut streak = Streak::default();
    assert_eq!(
        [Passing, Passing, Critical, Passing, Critical, Critical, Critical].map(|found| streak.add(&check, found)),
        [None, Some(Verdict(Passing)), None, None, None, Some(Failing), Some(Verdict(Critical))]
    );
}

#[tokio::test]
async fn a_recheck_probes_at_once_and_brings_the_fresh_output() {
    let folder = tempfile::tempdir().unwrap();
    let said = folder.path().join("said");
    std::fs::write(&said, "before").unwrap();
    let command = format!("cat {}; exit 2", said.display());
    let catalog = catalog_with(&folder, &[check(json!({"name": "a", "command": command, "interval": "1h"}))]);
    assert!(catalog.subscribe().borrow().checks[0].stale);
    tokio::spawn(run_checks(catalog.clone()));
    assert_eq!(next_verdict(&catalog).await.output, "before");

    std::fs::write(&said, "after").unwrap();
    let sequence = catalog.subscribe().borrow().sequence;
    let answer = catalog.recheck(MINUTE);
    assert!(answer.sequence > sequence && answer.checks[0].stale);
    assert_eq!(answer.checks[0].output, "before");
    let fresh = next_verdict(&catalog).await;
    assert_eq!((fresh.status, fresh.output.as_str()), (Critical, "after"));
}

#[test]
fn only_a_verdict_from_after_the_recheck_ends_staleness() {
    let folder = tempfile::tempdir().unwrap();
    let check = check(json!({"name": "a", "tcp": ":1"}));
    let catalog = catalog_with(&folder, std::slice::from_ref(&check));
    let record = |recheck, reading| {
        catalog.record(&check, recheck, reading, "");
        let result = catalog.subscribe().borrow().checks[0].clone();
        (result.status, result.stale)
    };
    let recheck = || {
        catalog.recheck(MINUTE);
        *catalog.recheck.borrow()
    };
    let at_start = Recheck::default();
    assert_eq!(record(at_start, Verdict(Passing)), (Passing, false));

    let first = recheck();
    assert_eq!(record(at_start, Verdict(Critical)), (Passing, true));
    assert_eq!(record(first, Failing), (Warning, true));
    assert_eq!(record(first, Verdict(Critical)), (Critical, false));

    let second = recheck();
    assert_eq!(record(second, Failing), (Critical, true), "a new streak of failures is no recovery");
    catalog.rescan();
    assert!(catalog.subscribe().borrow().checks[0].stale);
}

#[test]
fn checks_run_often_only_for_the_time_that_was_asked() {
    let now = Instant::now();
    let recheck = Recheck { number: 1, often_until: Some(now + MINUTE) };
    let [slow, quick] = ["5m", "2s"].map(|interval| check(json!({"name": "a", "tcp": ":1", "interval": interval})));
    assert_eq!(recheck.interval(&slow, now).as_secs(), 10);
    assert_eq!(recheck.interval(&quick, now).as_secs(), 2);
    assert_eq!(recheck.interval(&slow, now + MINUTE).as_secs(), 300);
}

#[test]
fn the_report_says_how_long_the_slowest_verdict_takes() {
    let folder = tempfile::tempdir().unwrap();
    let slow =
        check(json!({"name": "a", "tcp": ":1", "interval": "5m", "timeout": "2s", "failures_before_critical": 3}));
    let quick = check(json!({"name": "b", "tcp": ":1", "interval": "1s", "timeout": "4s"}));
    let verdict_ms = |checks: &[Check]| catalog_with(&folder, checks).recheck(MINUTE).within_rules().verdict_ms;
    assert_eq!(verdict_ms(std::slice::from_ref(&quick)), Some(5_000));
    assert_eq!(verdict_ms(&[quick, slow]), Some(32_000));
    assert_eq!(verdict_ms(&[]), None);
}

#[test]
fn with_no_checks_a_recheck_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let catalog = catalog_with(&folder, &[]);
    let reports = catalog.subscribe();
    let before = reports.borrow().clone();
    assert_eq!(catalog.recheck(MINUTE), before);
    assert!(!reports.has_changed().unwrap());
}
