//! Why a commit that compiles is not rolled out unattended. It reads no clock and does no I/O.

use std::collections::BTreeSet;

use fleetd_shared::names::NodeId;

use crate::api::words::names;
use crate::api::{AppliedCommit, Plan, RolloutInfo, RolloutState, Sequence};
use crate::revisions::Slot;

/// The revisions that machines have been given by an apply, a rollback or a publish since the applied commit. A machine
/// that its rollout has not reached, or has put back, has an older revision from no later rollout.
pub(super) fn placed_by_hand(slots: impl Iterator<Item = Slot>, applied: Option<&AppliedCommit>) -> BTreeSet<u64> {
    let is_by_hand = |slot: &Slot| {
        applied
            .is_none_or(|it| slot.revision > it.revision || (slot.revision < it.revision && slot.rollout > it.rollout))
    };
    slots.filter(is_by_hand).map(|slot| slot.revision).collect()
}

/// `changes` are the rollouts that give machines a revision, the oldest first.
pub(super) fn unfinished(changes: &[RolloutInfo]) -> Option<String> {
    let rollout = changes.iter().find(|rollout| rollout.ended.is_none())?;
    let how = if rollout.state == RolloutState::Paused { "paused" } else { "not finished" };
    Some(format!("rollout {} is {how}", rollout.id))
}

/// The next commit still has what someone stopped.
pub(super) fn aborted(changes: &[RolloutInfo]) -> Option<String> {
    let rollout = changes.last().filter(|rollout| rollout.state == RolloutState::Aborted)?;
    Some(format!("rollout {} was aborted", rollout.id))
}

pub(super) fn in_plan(plan: &Plan) -> Option<String> {
    let losing: Vec<&NodeId> = plan.vms.iter().filter(|vm| vm.is_destructive()).map(|vm| &vm.id).collect();
    if !losing.is_empty() {
        return Some(format!("it loses data on {}", names(losing)));
    }
    let is_partial = plan.left_out || plan.vms.iter().any(|vm| vm.unknown);
    is_partial.then(|| "a site or a guest could not be planned".into())
}

/// The next commit may still have what made a rollout fail. So the machines that failed get a batch of their own before
/// all others, and the change spreads only if they are well then. `is_ordered` says whether the fleet has an `after`.
pub(super) fn failed_first(
    mut sequence: Sequence,
    failed: &BTreeSet<NodeId>,
    is_ordered: bool,
) -> Result<Sequence, String> {
    if let Some(id) = sequence.last.iter().find(|id| failed.contains(*id)) {
        return Err(format!("{id} failed in the last rollout, and is offline"));
    }
    if is_ordered && let Some(id) = sequence.batches.iter().skip(1).flatten().find(|id| failed.contains(*id)) {
        return Err(format!("{id} failed in the last rollout, and other machines would go before it"));
    }
    let lanes = std::iter::once(&mut sequence.at_once).chain(&mut sequence.batches);
    let first = lanes.flat_map(|ids| ids.extract_if(.., |id| failed.contains(id))).collect();
    sequence.batches.insert(0, first);
    sequence.batches.retain(|batch| !batch.is_empty());
    Ok(sequence)
}

#[cfg(test)]
mod tests {
    use fleetd_shared::digest::Digest;

    use super::*;
    use crate::api::RolloutId;

    #[test]
    fn only_what_people_did_after_the_applied_commit_counts_as_by_hand() {
        let applied =
            AppliedCommit { commit: "c".into(), snapshot: Digest::of(""), revision: 5, rollout: RolloutId(8) };
        for (what, revision, rollout, is_by_hand) in [
            ("reached", 5, 8, false),
            ("not reached", 4, 7, false),
            ("put back by its policy", 4, 8, false),
            ("applied again", 5, 9, false),
            ("rolled back", 4, 9, true),
            ("applied", 6, 9, true),
            ("published", 6, 8, true),
        ] {
            let slots = [Slot { revision, rollout: RolloutId(rollout) }].into_iter();
            assert_eq!(!placed_by_hand(slots, Some(&applied)).is_empty(), is_by_hand, "{what}");
        }
    }

    #[test]
    fn machines_that_failed_go_first_or_the_commit_waits() {
        let ids = |text: &str| text.split_whitespace().map(|id| id.parse().unwrap()).collect::<Vec<NodeId>>();
        let planned = Sequence { at_once: ids("a"), batches: vec![ids("b"), ids("c d")], last: ids("e") };
        let after = |failed, is_ordered| failed_first(planned.clone(), &ids(failed).into_iter().collect(), is_ordered);

        assert_eq!(after("", true), Ok(planned.clone()));
        let expected = Sequence { at_once: ids(""), batches: vec![ids("a c"), ids("b"), ids("d")], last: ids("e") };
        assert_eq!(after("a c", false), Ok(expected));
        assert_eq!(after("b", true), Ok(planned.clone()));
        assert!(after("c", true).unwrap_err().contains("would go before it"));
        assert!(after("e", false).unwrap_err().contains("is offline"));
    }
}
