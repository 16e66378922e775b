//! What every long-running fleetd process needs from its surroundings.

use tokio::signal::unix::{SignalKind, signal};

/// Starts listening for SIGTERM and SIGINT. The future ends at the first of them.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
