use fleetd_shared::text::json_name;
use serde_json::json;

use super::*;
use crate::api::Role;
use crate::notify::summary::tests::{failed_on_a, info, run};

const HOUR: Duration = Duration::from_secs(3600);

fn now() -> Timestamp {
    "2027-01-01T12:00:00Z".parse().unwrap()
}

/// Like `machine.down a, (drift a)`, with those that are excused in brackets.
fn shown(observed: &Observed) -> String {
    let show = |condition: &Condition| {
        let text = format!("{} {}", json_name(condition.kind), condition.item.name);
        if condition.is_excused { format!("({text})") } else { text }
    };
    conditions(observed, now()).iter().map(show).collect::<Vec<_>>().join(", ")
}

fn machine(liveness: Liveness) -> MachineView {
    MachineView {
        id: "a".parse().unwrap(),
        liveness,
        is_expected_back: false,
        is_worked_on: false,
        failed_run: None,
        drift: None,
    }
}

#[test]
fn a_machine_that_is_worked_on_or_expected_back_is_not_down() {
    let (alive, dead) = (|| machine(Liveness::Alive), || machine(Liveness::Failed));
    let failed = || Some(run(1, &["cmd.run a: no"]));
    let drift = || Some(Drift { checked: now(), states: 1, ids: vec!["a".into()], enforced: false });
    for (machine, expected) in [
        (alive(), ""),
        (dead(), "machine.down a"),
        (machine(Liveness::Left), "machine.down a"),
        (MachineView { is_expected_back: true, failed_run: failed(), ..dead() }, "(machine.down a), run.failed a"),
        (MachineView { is_worked_on: true, failed_run: failed(), ..dead() }, "(machine.down a), (run.failed a)"),
        (MachineView { drift: drift(), ..alive() }, "drift a"),
        (MachineView { drift: drift(), is_worked_on: true, ..alive() }, "(drift a)"),
        (MachineView { drift: drift(), failed_run: failed(), ..alive() }, "run.failed a, (drift a)"),
    ] {
        assert_eq!(shown(&Observed { machines: vec![machine], ..Observed::default() }), expected);
    }
}

#[test]
fn a_rollout_covers_no_machine_that_it_left_out() {
    for (is_left_out, failed_in) in [(false, Some("1")), (true, None)] {
        let rollouts = vec![Arc::new(failed_on_a("failed", is_left_out))];
        let observed = Observed { rollouts, machines: vec![machine(Liveness::Failed)], ..Observed::default() };
        assert_eq!(shown(&observed), "rollout.failed 1, machine.down a");
        assert_eq!(conditions(&observed, now())[1].failed_in.as_deref(), failed_in);
    }
}

#[test]
fn an_abandoned_rollout_has_failed_only_if_a_failure_was_not_skipped() {
    for state in ["aborted", "overtaken"] {
        for (is_skipped, expected) in [(false, "rollout.failed 1"), (true, "")] {
            let rollouts = vec![Arc::new(failed_on_a(state, is_skipped))];
            assert_eq!(shown(&Observed { rollouts, ..Observed::default() }), expected, "{state}");
        }
    }
}

#[test]
fn of_a_schedules_rollouts_only_the_last_counts() {
    let scheduled = json!({"kind": "call", "author": "schedule nightly", "revision": null});
    let rollouts = [
        info(1, "failed", json!({})),
        info(2, "succeeded", scheduled.clone()),
        info(3, "failed", scheduled.clone()),
        info(4, "failed", scheduled),
        info(5, "succeeded", json!({})),
    ];
    let rollouts = rollouts.iter().filter_map(EndedRollout::of).map(Arc::new).collect();
    assert_eq!(
        shown(&Observed { rollouts, ..Observed::default() }),
        "rollout.failed 1, rollout.failed schedule nightly, rollout.succeeded 5"
    );
}

#[test]
fn a_name_that_a_stranger_made_up_is_not_passed_on() {
    for (is_proven, is_declared, name) in
        [(true, false, "a.example"), (false, true, "a.example"), (false, false, "an undeclared machine")]
    {
        let key = PendingKey { id: "a.example".parse().unwrap(), from: [192, 0, 2, 7].into(), is_proven, is_declared };
        let condition = of_key(&key);
        assert_eq!((condition.item.name.as_str(), condition.is_from_stranger), (name, !is_proven));
    }
}

#[test]
fn a_token_counts_in_its_last_two_weeks() {
    for (expires, counts) in [
        (None, false),
        (Some(now() + 15 * 24 * HOUR), false),
        (Some(now() + 13 * 24 * HOUR), true),
        (Some(now() - HOUR), false),
    ] {
        let token = TokenInfo {
            name: "ada".into(),
            role: Role::Admin,
            scope: None,
            created: now(),
            expires,
            disabled: false,
            token: None,
        };
        assert_eq!(of_token(&token, now()).is_some(), counts, "{expires:?}");
    }
}

#[test]
fn a_backup_that_failed_counts_at_once_and_one_that_is_due_gets_time() {
    for (hours_ago, has_failed, delay) in
        [(1, false, None), (1, true, Some(Duration::ZERO)), (25, false, Some(BACKUP_TIME))]
    {
        let report = BackupReport { last: Some(now() - hours_ago * HOUR), interval: 24 * HOUR, has_failed };
        assert_eq!(of_backups("one", &report, now()).map(|condition| condition.delay), delay);
    }
}
