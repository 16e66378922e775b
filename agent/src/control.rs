//! The job that this thread works for: when it must stop, and where its live output goes.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use fleetd_shared::job::Stream;

type Listener = Box<dyn Fn(Stream, String) + Send + Sync>;

pub(crate) struct Control {
    pub cancelled: Arc<AtomicBool>,
    pub deadline: Instant,
    /// Whether commands' output goes to the listener too, besides notices.
    pub is_live: bool,
    pub listener: Listener,
}

thread_local! {
    static CURRENT: RefCell<Option<Control>> = const { RefCell::new(None) };
}

impl Control {
    pub fn govern<T>(self, work: impl FnOnce() -> T) -> T {
        struct Release;
        impl Drop for Release {
            fn drop(&mut self) {
                CURRENT.take();
            }
        }
        CURRENT.set(Some(self));
        let _release = Release;
        work()
    }
}

/// Why the job must stop, if it must.
pub(crate) fn interruption() -> Option<&'static str> {
    CURRENT.with_borrow(|control| match control.as_ref()? {
        control if control.cancelled.load(SeqCst) => Some("the job was cancelled"),
        control => (Instant::now() >= control.deadline).then_some("the job ran out of time"),
    })
}

pub(crate) fn is_live() -> bool {
    CURRENT.with_borrow(|control| control.as_ref().is_some_and(|control| control.is_live))
}

pub(crate) fn emit(stream: Stream, text: String) {
    CURRENT.with_borrow(|control| control.iter().for_each(|control| (control.listener)(stream, text.clone())));
}

/// Tells the log and whoever waits for the job why it takes long.
pub(crate) fn notice(text: &str) {
    log::info!("{text}");
    emit(Stream::Notice, format!("{text}\n"));
}

/// Looks again and again until `is_done` holds. Returns whether it did in time.
pub(crate) fn wait_until(patience: Duration, mut is_done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(20));
    while !is_done()? {
        if let Some(reason) = interruption() {
            bail!(reason);
        }
        let Some(left) = patience.checked_sub(started.elapsed()) else { return Ok(false) };
        std::thread::sleep(pause.min(left));
        pause = (pause * 2).min(Duration::from_millis(500));
    }
    Ok(true)
}

pub(crate) fn pause(time: Duration) -> Result<()> {
    wait_until(time, || Ok(false)).map(drop)
}
