//! How long to wait before dialling again. Every wait is spread out, so that a fleet does not return in step.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(20);

#[derive(Debug, Default)]
pub(super) struct Backoff {
    window: Duration,
}

impl Backoff {
    /// A working link ended. The heartbeat grows with the fleet, so it says how many others are returning too.
    pub fn lost(&mut self, heartbeat: Duration) {
        self.window = heartbeat / 2;
    }

    pub fn failed(&mut self) {
        self.window = (self.window * 2).max(SHORTEST).min(LONGEST);
    }

    /// Only an operator can change the server's mind, so ask slowly.
    pub fn refused(&mut self) {
        self.window = LONGEST;
    }

    /// `jitter` is from 0 to 1.
    pub fn wait(&self, jitter: f64) -> Duration {
        self.window.mul_f64(0.25 + 0.75 * jitter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_a_ceiling_and_shrink_after_a_good_link() {
        let mut backoff = Backoff::default();
        let longest: Vec<u128> = (0..8).map(|_| (backoff.failed(), backoff.wait(1.0).as_millis()).1).collect();
        assert_eq!(longest, [500, 1000, 2000, 4000, 8000, 16000, 20000, 20000]);
        assert_eq!(backoff.wait(0.0), Duration::from_secs(5));
        backoff.lost(Duration::from_secs(2));
        assert_eq!(backoff.wait(1.0), Duration::from_secs(1));
    }
}
