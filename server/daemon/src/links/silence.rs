//! How long a link may say nothing. That is counted in heartbeats, whose pace slows as the fleet grows.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

pub(super) struct Silence {
    since: Instant,
    slowest_pace: Duration,
}

impl Silence {
    pub fn begin() -> Self {
        Self { since: Instant::now(), slowest_pace: Duration::ZERO }
    }

    /// Waits for `word` until the silence has lasted that many heartbeats. The pace is read again when time is up:
    /// if thousands have dialled in meanwhile, their handshakes are what holds the word up.
    pub async fn ended_within<T>(
        &mut self,
        heartbeats: f32,
        pace: impl Fn() -> Duration,
        mut word: impl Future<Output = T> + Unpin,
    ) -> Option<T> {
        self.slowest_pace = self.slowest_pace.max(pace());
        loop {
            if let Ok(word) = timeout_at(self.since + self.slowest_pace.mul_f32(heartbeats), &mut word).await {
                return Some(word);
            }
            self.slowest_pace = Some(pace()).filter(|pace| *pace > self.slowest_pace)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::pin::pin;

    use tokio::sync::Notify;

    use super::*;

    /// The word comes only after the first deadline has passed.
    async fn is_heard(paces_in_ms: [u64; 2]) -> bool {
        let (paces, has_expired) = (RefCell::new(paces_in_ms.into_iter()), Notify::new());
        let pace = || {
            let pace = paces.borrow_mut().next().unwrap();
            if paces.borrow().len() == 0 {
                has_expired.notify_one();
            }
            Duration::from_millis(pace)
        };
        Silence::begin().ended_within(2.5, pace, pin!(has_expired.notified())).await.is_some()
    }

    #[tokio::test]
    async fn only_a_pace_that_has_slowed_during_the_silence_gives_more_time() {
        assert!(is_heard([2, 60_000]).await);
        assert!(!is_heard([2, 2]).await);
        assert!(!is_heard([2, 1]).await);
    }
}
