//! Whatever happens, no machine has two things in progress, no more than a batch is disturbed, and every rollout ends.
//! The simulation asserts the first two at every second, and `finish` the third.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const GUESTS: u8 = 5;

#[derive(Debug, Clone)]
enum Event {
    Apply(Quality, VmPart, Option<Batch>),
    RollBack,
    Reboot,
    Steer(RolloutAction),
    LoseLink { guest: usize, seconds: u64 },
    Crash { seconds: u64 },
    CrashAfter { writes: usize },
}

fn event() -> impl Strategy<Value = Event> {
    use Quality::{BreaksService, FailsState, Good, SlowRestart};
    let quality = select(vec![Good, Good, Good, SlowRestart, BreaksService, FailsState]);
    let part = select(vec![VmPart::Nothing, VmPart::Disk, VmPart::Restart]);
    let batch = select(vec![None, None, Some(Batch::Count(1)), Some(Batch::Count(2))]);
    let action = select(vec![RolloutAction::Pause, RolloutAction::Resume, RolloutAction::Skip, RolloutAction::Abort]);
    prop_oneof![
        3 => (quality, part, batch).prop_map(|(quality, part, batch)| Event::Apply(quality, part, batch)),
        1 => Just(Event::RollBack),
        1 => Just(Event::Reboot),
        1 => action.prop_map(Event::Steer),
        3 => (0..usize::from(GUESTS), 1..20u64).prop_map(|(guest, seconds)| Event::LoseLink { guest, seconds }),
        1 => (1..20u64).prop_map(|seconds| Event::Crash { seconds }),
        2 => (0..6usize).prop_map(|writes| Event::CrashAfter { writes }),
    ]
}

impl Simulation {
    fn happen(&mut self, event: Event) {
        match event {
            Event::Apply(quality, part, batch) => _ = self.apply(quality, part, batch),
            Event::RollBack => _ = self.roll_back(0),
            Event::Reboot => _ = self.reboot(),
            Event::Steer(action) => _ = self.rollouts.last_mut().map(|rollout| rollout.steer(action, "alice")),
            Event::LoseLink { guest, seconds } => {
                self.guests.values_mut().nth(guest).unwrap().lose_link(self.now + seconds)
            }
            Event::Crash { seconds } => self.crash(seconds),
            Event::CrashAfter { writes } => self.writes_until_crash = Some(writes),
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(13), failure_persistence: None, ..Config::default() })]

    #[test]
    fn rollouts_stay_in_order_and_end(events in prop::collection::vec((event(), 0..25u64), 1..14)) {
        let mut fleet = Simulation::new(GUESTS);
        for (event, pause) in events {
            fleet.happen(event);
            fleet.pass(pause);
        }
        for rollout in fleet.rollouts.iter_mut().filter(|rollout| rollout.info.state == RolloutState::Paused) {
            rollout.steer(RolloutAction::Resume, "alice").unwrap();
        }
        fleet.finish();

        let last_change = fleet.rollouts.iter().rfind(|rollout| rollout.info.revision.is_some());
        if let Some(rollout) = last_change.filter(|rollout| rollout.info.state == RolloutState::Succeeded) {
            prop_assert!(fleet.guests.values().all(|guest| Some(guest.revision) == rollout.info.revision));
        }
    }
}
