//! Things that go wrong on request.

#[derive(Debug, Clone)]
pub struct Fault {
    /// Matches the end of `METHOD /path` if it has no space, or else the method and the end of the path.
    pub request: String,
    pub times: usize,
    pub effect: Effect,
}

#[derive(Debug, Clone)]
pub enum Effect {
    /// Nothing is done. With the status and the reason phrase.
    Refuse(u16, String),
    /// The work is done, but the answer is a 596.
    LoseAnswer,
    /// The request gets its task, which does nothing and ends with this text.
    FailTask(String),
    /// The task works, and ends with `WARNINGS: 1`.
    Warn,
    /// Someone else creates a VM with the clone's id just before it.
    StealId,
    /// The clone's worker is killed halfway, which leaves the new VM locked.
    KillClone,
    /// The work is done, but the answer is held until `Cluster::hanging` is cleared.
    Hang,
}

/// What goes wrong with the cluster-wide lock of a shared storage.
#[derive(Debug, Clone, Copy)]
pub enum StorageFault {
    /// Another node held it for too long. Nothing is allocated.
    LockTimesOut,
    /// The work under the lock took too long. A disk is left that no VM names.
    WorkTimesOut,
}

impl Fault {
    pub fn once(request: &str, effect: Effect) -> Self {
        Self { request: request.into(), times: 1, effect }
    }
}

pub(crate) fn trip(tripwire: &mut Option<(usize, Effect)>) -> Option<Effect> {
    match tripwire.take()? {
        (0, effect) => Some(effect),
        (left, effect) => {
            *tripwire = Some((left - 1, effect));
            None
        }
    }
}

pub(crate) fn take(faults: &mut [Fault], method: &str, path: &str) -> Option<Effect> {
    let matches = |fault: &&mut Fault| {
        let (wanted_method, ending) = fault.request.split_once(' ').unwrap_or((method, &fault.request));
        fault.times > 0 && wanted_method == method && path.ends_with(ending)
    };
    let fault = faults.iter_mut().find(matches)?;
    fault.times -= 1;
    Some(fault.effect.clone())
}
