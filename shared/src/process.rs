//! What every long-running fleetd process needs from its surroundings.

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

/// What systemd tells a service about itself. A child that saw these would take itself for the service.
pub const SYSTEMD_VARIABLES: [&str; 4] = ["JOURNAL_STREAM", "NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC"];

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

/// Tells systemd, if it started us, that we are ready. It restarts us if the runtime stops running tasks.
pub fn report_ready() {
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    let Some(patience) = sd_notify::watchdog_enabled() else { return };
    tokio::spawn(async move {
        loop {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            tokio::time::sleep(patience / 3).await;
        }
    });
}

/// On Linux this holds for the calling thread alone, and for the programs that it starts.
#[allow(unsafe_code)]
pub fn lower_thread_priority() {
    // SAFETY: it takes no pointer.
    #[cfg(target_os = "linux")]
    unsafe {
        nix::libc::nice(19);
    }
}

/// The kernel refuses this process more memory than that, and kills it after that much work. It leaves no core file.
#[allow(unsafe_code)]
pub fn limit_resources(memory: usize, processor_time: std::time::Duration) -> std::io::Result<()> {
    use nix::libc::{RLIMIT_CORE, RLIMIT_CPU, RLIMIT_DATA, rlim_t, rlimit, setrlimit};
    for (resource, most) in
        [(RLIMIT_DATA, memory as rlim_t), (RLIMIT_CPU, processor_time.as_secs() as rlim_t), (RLIMIT_CORE, 0)]
    {
        // SAFETY: it only reads the value, which outlives the call.
        let outcome =
            nix::errno::Errno::result(unsafe { setrlimit(resource, &rlimit { rlim_cur: most, rlim_max: most }) });
        // Only raising a limit is refused, and then the lower one holds.
        if outcome != Err(nix::errno::Errno::EPERM) {
            outcome?;
        }
    }
    Ok(())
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

/// glibc would give each of many threads a heap of its own, and each heap keeps what its busiest moment needed.
#[allow(unsafe_code)]
pub fn share_heaps() {
    // SAFETY: it takes no pointer, and only changes where later memory comes from.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, std::thread::available_parallelism().map_or(1, usize::from) as i32);
    }
}
