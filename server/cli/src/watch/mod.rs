//! Following what the server is doing. Nothing here drives it, so a command that stops watching stops nothing else.

mod key_offer;
pub mod machines;
pub mod rollout;
pub mod summary;

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::output::stages::StageLines;

/// A server that restarts carries on where it stopped, and so do we.
const SERVER_AWAY_TIME: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Asks until the server answers. Only the first try waits for a change since `after`, because a server that has
/// restarted counts its versions anew.
async fn ask_until_answered<T>(
    lines: &StageLines,
    mut after: Option<u64>,
    ask: impl AsyncFn(Option<u64>) -> Result<T>,
) -> Result<T> {
    let first_asked = Instant::now();
    loop {
        match ask(after).await {
            Err(_) if first_asked.elapsed() < SERVER_AWAY_TIME => {
                lines.set_live_text("waiting for the server");
                after = None;
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            answer => return answer,
        }
    }
}

/// A large fleet changes all the time, and listing it is not free.
async fn pause_between_polls(machines: usize) {
    tokio::time::sleep(Duration::from_micros(100) * machines as u32).await;
}
