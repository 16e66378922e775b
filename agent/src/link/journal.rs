//! The jobs that this agent has begun, so that none runs twice, and their results until the server has them.
//!
//! Only ids go to disk. A result may hold secrets, which only the server can mask.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use fleetd_shared::job::JobId;
use fleetd_shared::sync::lock;
use fleetd_shared::wire::Reply;
use fleetd_shared::{fs, limits};
use tokio::sync::watch;

/// A result that the server has not taken in this time, over one link, is not wanted. No dead link lasts so long.
const DELIVERY_TIME: Duration = Duration::from_secs(150);

/// The default one is not kept on disk.
#[derive(Default)]
pub struct Journal {
    path: Option<PathBuf>,
    begun: Mutex<VecDeque<JobId>>,
    held: Mutex<VecDeque<(JobId, Arc<Entry>)>>,
    linked_since: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub(crate) struct Entry {
    pub cancelled: Arc<AtomicBool>,
    /// The replies that make up its result. The last of them is never a state's.
    replies: watch::Sender<Vec<Reply>>,
    ended: OnceLock<Instant>,
}

impl Entry {
    pub fn add(&self, reply: Reply) {
        self.replies.send_if_modified(|replies| {
            let is_open = !is_whole(replies);
            replies.extend(is_open.then_some(reply));
            is_whole(replies).then(|| self.ended.set(Instant::now()));
            is_open
        });
    }

    pub async fn result(&self) -> Vec<Reply> {
        self.replies.subscribe().wait_for(|replies| is_whole(replies)).await.map(|all| all.clone()).unwrap_or_default()
    }
}

fn is_whole(replies: &[Reply]) -> bool {
    !matches!(replies.last(), None | Some(Reply::Result(_)))
}

impl Journal {
    pub fn open(path: PathBuf) -> Self {
        let begun =
            std::fs::read_to_string(&path).unwrap_or_default().lines().filter_map(|id| id.parse().ok()).collect();
        Self { path: Some(path), begun: Mutex::new(begun), ..Self::default() }
    }

    /// A job's entry, and whether the job is new, in which case the caller must see it to its end. It may block.
    pub(super) fn enter(&self, id: &JobId) -> (Arc<Entry>, bool) {
        let mut begun = lock(&self.begun);
        if let Some((_, entry)) = lock(&self.held).iter().find(|(held, _)| held == id) {
            return (entry.clone(), false);
        }
        let entry = Arc::new(Entry::default());
        if begun.contains(id) {
            entry.add(Reply::Failed(
                "the agent began this job, and restarted before its result was collected; it was not run again".into(),
            ));
            return (entry, false);
        }
        begun.push_back(id.clone());
        if begun.len() > 2 * limits::JOBS {
            begun.pop_front();
        }
        let text: String = begun.iter().map(|id| format!("{id}\n")).collect();
        // A full disk must not stop the very job that would clear it.
        if let Some(Err(error)) = self.path.as_ref().map(|path| fs::write_atomic(path, text.as_bytes(), 0o600)) {
            log::warn!("{error}");
        }
        let mut held = lock(&self.held);
        let oldest_ended = held.iter().position(|(_, entry)| is_whole(&entry.replies.borrow()));
        oldest_ended.filter(|_| held.len() >= limits::HELD_RESULTS).and_then(|place| held.remove(place));
        held.push_back((id.clone(), entry.clone()));
        (entry, true)
    }

    /// For a job that an earlier process began, and that this one ends.
    pub(crate) fn take_over(&self, id: JobId) -> Arc<Entry> {
        let entry = Arc::new(Entry::default());
        lock(&self.held).push_back((id, entry.clone()));
        entry
    }

    pub(super) fn note_link(&self, is_up: bool) {
        *lock(&self.linked_since) = is_up.then(Instant::now);
    }

    /// Succeeds if the process could end now at the cost of no other job. None begins until the seal is dropped.
    pub(crate) fn seal(&self, own: &JobId) -> Option<impl Sized + use<'_>> {
        let (begun, linked) = (lock(&self.begun), (*lock(&self.linked_since))?);
        let is_over =
            |entry: &Entry| entry.ended.get().is_some_and(|ended| linked.max(*ended).elapsed() > DELIVERY_TIME);
        lock(&self.held).iter().all(|(id, entry)| id == own || is_over(entry)).then_some(begun)
    }

    /// It may block.
    pub(super) fn has(&self, id: &JobId) -> bool {
        lock(&self.begun).contains(id)
    }

    pub(super) fn forget(&self, id: &JobId) {
        lock(&self.held).retain(|(held, _)| held != id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_sealed_only_with_a_link_and_once_the_other_results_are_delivered() {
        let (journal, [own, other]) = (Journal::default(), ["1", "2"].map(|id| id.parse::<JobId>().unwrap()));
        journal.enter(&own);
        assert!(journal.seal(&own).is_none());
        journal.note_link(true);
        journal.enter(&other).0.add(Reply::Failed("ended".into()));
        assert!(journal.seal(&own).is_none());
        journal.forget(&other);
        assert!(journal.seal(&own).is_some());
    }

    #[test]
    fn a_job_is_new_only_once_across_a_restart_too() {
        let (folder, id) = (tempfile::tempdir().unwrap(), JobId::generate());
        let journal = Journal::open(folder.path().join("jobs"));
        assert_eq!([journal.enter(&id).1, journal.enter(&id).1], [true, false]);
        journal.forget(&id);
        assert!(!journal.enter(&id).1);
        let restarted = Journal::open(folder.path().join("jobs"));
        assert_eq!([restarted.enter(&id).1, restarted.enter(&JobId::generate()).1], [false, true]);
    }
}
