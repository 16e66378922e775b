//! Lets the threads that work on jobs see that the agent has been told to stop.
//!
//! The process lives on for a moment after SIGTERM. A run that went on meanwhile would start states that it cannot
//! finish, and one whose own command sent the signal would be recorded as if nothing had happened.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

const STOP_SIGNALS: [Signal; 2] = [Signal::SIGTERM, Signal::SIGINT];

static IS_STOPPING: AtomicBool = AtomicBool::new(false);

/// The flag is set in the signal handler, because the async runtime hears of a signal only later.
#[allow(unsafe_code)]
pub(crate) fn watch_signals() -> io::Result<()> {
    for signal in STOP_SIGNALS {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal_hook_registry::register(signal as i32, || IS_STOPPING.store(true, SeqCst)) }?;
    }
    Ok(())
}

/// Never returns once the agent has been told to stop. The job is then collected as interrupted, just as after a kill.
pub(crate) fn halt_if_stopping() {
    // A signal may be waiting for another thread to wake. Unblocking it here has this thread handle it first.
    if let Ok(usual_mask) = SigSet::from_iter(STOP_SIGNALS).thread_swap_mask(SigmaskHow::SIG_BLOCK) {
        let _ = usual_mask.thread_set_mask();
    }
    while IS_STOPPING.load(SeqCst) {
        std::thread::park();
    }
}
