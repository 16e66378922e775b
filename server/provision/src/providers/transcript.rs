//! What a hypervisor was asked and what it answered, for `fleetd doctor --exercise`.
//!
//! A line holds no parameter of a request and no part of a login, so a transcript can go into a bug report.

use std::cell::RefCell;

tokio::task_local! {
    static LINES: RefCell<Vec<String>>;
}

/// Does the work, and also returns the lines that were noted during it.
pub async fn record<T>(work: impl Future<Output = T>) -> (T, Vec<String>) {
    LINES.scope(RefCell::default(), async { (work.await, LINES.with(RefCell::take)) }).await
}

/// For a request that changes something, or one that failed. Outside [`record`] it does nothing.
pub(super) fn note(line: impl FnOnce() -> String) {
    let _ = LINES.try_with(|lines| lines.borrow_mut().push(line()));
}
