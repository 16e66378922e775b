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

/// Gives freed memory back to the system. glibc would keep what the largest burst of work needed.
#[allow(unsafe_code)]
pub fn trim_memory() {
    // SAFETY: it takes no pointer, and any thread may call it at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
