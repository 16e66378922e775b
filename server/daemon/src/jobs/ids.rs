//! Job ids. Each reads like the time of its start, but is a counter: a clock that was wrong cannot put them out of order.

use std::sync::Mutex;

use fleetd_shared::digest::random;
use fleetd_shared::hashing::Algorithm;
use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use jiff::Timestamp;

const COUNTER_DIGITS: usize = 20;

#[derive(Default)]
pub(super) struct JobIds {
    last: Mutex<u128>,
}

impl JobIds {
    /// Later ids will sort after this one.
    pub fn observe(&self, id: &JobId) {
        let counter = id.to_string().get(..COUNTER_DIGITS).and_then(|digits| digits.parse().ok()).unwrap_or(0);
        let mut last = lock(&self.last);
        *last = (*last).max(counter);
    }

    /// The random digits keep two servers' ids apart.
    pub fn for_fleet(&self, now: Timestamp) -> JobId {
        self.next(now, &format!("{:02}", u16::from_ne_bytes(random()) % 100))
    }

    /// Such a job is only in its machine's history, which the last digits lead to.
    pub fn for_machine(&self, now: Timestamp, machine: &NodeId) -> JobId {
        self.next(now, &digits_of(machine))
    }

    fn next(&self, now: Timestamp, ending: &str) -> JobId {
        let by_the_clock = now.strftime("%Y%m%d%H%M%S%6f").to_string().parse().unwrap_or(0);
        let mut last = lock(&self.last);
        *last = (*last + 1).max(by_the_clock);
        format!("{:0COUNTER_DIGITS$}{ending}", *last).parse().expect("it has only digits")
    }
}

/// Whether the job can be one of this machine's own runs. About one machine in 10,000 passes by chance.
pub(super) fn may_belong_to(job: &JobId, machine: &NodeId) -> bool {
    job.to_string().get(COUNTER_DIGITS..) == Some(&digits_of(machine))
}

fn digits_of(machine: &NodeId) -> String {
    let hash = Algorithm::Sha256.of(machine.as_str().as_bytes());
    format!("{:04}", u16::from_be_bytes([hash[0], hash[1]]) % 10_000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_ascend_after_the_clock_was_a_year_ahead_and_across_a_restart() {
        let [today, next_year]: [Timestamp; 2] =
            ["2027-01-01T00:00:00Z", "2028-01-01T00:00:00Z"].map(|it| it.parse().unwrap());
        let machine: NodeId = "web-01".parse().unwrap();
        let ids = JobIds::default();
        let mut made = vec![ids.for_fleet(today), ids.for_fleet(next_year), ids.for_machine(today, &machine)];
        let restarted = JobIds::default();
        restarted.observe(&made[2]);
        made.push(restarted.for_fleet(today));
        assert!(made.is_sorted(), "{made:?}");
        assert_eq!(made.iter().map(|id| may_belong_to(id, &machine)).collect::<Vec<_>>(), [false, false, true, false]);
    }
}
