//! The jobs that this agent has begun, so that none runs twice, and their results until the server has them.
//!
//! In the data folder, `jobs` lists the ids and `results/` has a file for each job that the server has yet to forget.
//! A result may hold secrets, which only the server can mask, so only root can read them.

mod job_log;

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use fleetd_shared::job::JobId;
use fleetd_shared::sync::lock;
use fleetd_shared::wire::Reply;
use fleetd_shared::{fs, limits};
use tokio::sync::watch;

use self::job_log::{JobLog, Record};

const IDS_FILE: &str = "jobs";
const RESULTS_FOLDER: &str = "results";

/// An agent's record of its jobs. The default one is not kept on disk.
#[derive(Default)]
pub struct Journal {
    data_dir: Option<PathBuf>,
    /// Oldest first, like `held`.
    begun: Mutex<VecDeque<JobId>>,
    held: Mutex<VecDeque<(JobId, Arc<Entry>)>>,
    is_linked: AtomicBool,
}

/// One job, with as much of its result as there is.
#[derive(Default)]
pub(crate) struct Entry {
    pub cancelled: Arc<AtomicBool>,
    /// The results of its states, and then one reply of another kind, which ends it.
    replies: watch::Sender<Vec<Reply>>,
    log: Mutex<Option<JobLog>>,
}

impl Entry {
    fn ended_with(replies: Vec<Reply>) -> Arc<Self> {
        Arc::new(Self { replies: watch::Sender::new(replies), ..Self::default() })
    }

    pub fn begin_state(&self, id: &str) {
        self.write(|log| log.append(&Record::State(id.into())));
    }

    /// Does nothing once the job has ended.
    pub fn add(&self, reply: Reply) {
        if self.has_ended() {
            return;
        }
        self.write(|log| log.append(&Record::Reply(reply.clone())));
        self.replies.send_modify(|replies| replies.push(reply));
    }

    /// Makes what there is so far outlast a power cut. It blocks.
    pub fn sync(&self) {
        self.write(JobLog::sync);
    }

    /// Waits until the job has ended.
    pub async fn result(&self) -> Vec<Reply> {
        let mut replies = self.replies.subscribe();
        let whole = replies.wait_for(|replies| is_whole(replies)).await;
        whole.map(|all| all.clone()).unwrap_or_default()
    }

    fn has_ended(&self) -> bool {
        is_whole(&self.replies.borrow())
    }

    fn write(&self, action: impl FnOnce(&mut JobLog) -> io::Result<()>) {
        let mut log = lock(&self.log);
        if let Some(Err(error)) = log.as_mut().map(action) {
            warn_of_disk(&error);
            *log = None;
        }
    }
}

fn is_whole(replies: &[Reply]) -> bool {
    !matches!(replies.last(), None | Some(Reply::Result(_)))
}

/// A full disk must not stop the very job that would clear it.
fn warn_of_disk(error: &io::Error) {
    log::warn!("{error}; a restart of the agent would lose the record of this job");
}

impl Journal {
    /// A job that an earlier process did not end counts as interrupted.
    pub fn open(data_dir: &Path) -> Self {
        let ids = std::fs::read_to_string(data_dir.join(IDS_FILE)).unwrap_or_default();
        let begun: VecDeque<JobId> = ids.lines().filter_map(|id| id.parse().ok()).collect();
        let mut held = Vec::new();
        for file in std::fs::read_dir(data_dir.join(RESULTS_FOLDER)).into_iter().flatten().flatten() {
            let Ok(id) = file.file_name().to_string_lossy().parse::<JobId>() else { continue };
            match job_log::read(&file.path()) {
                Ok(replies) => held.push((id, Entry::ended_with(replies))),
                Err(error) => log::warn!("{error}"),
            }
        }
        held.sort_by_key(|(id, _)| begun.iter().position(|known| known == id));
        Self {
            data_dir: Some(data_dir.into()),
            begun: Mutex::new(begun),
            held: Mutex::new(held.into()),
            is_linked: false.into(),
        }
    }

    /// A job's entry, and whether the job is new, in which case the caller must see it to its end. It may block.
    pub(crate) fn enter(&self, id: &JobId) -> (Arc<Entry>, bool) {
        let mut begun = lock(&self.begun);
        if let Some(entry) = self.find(id) {
            return (entry, false);
        }
        if begun.contains(id) {
            let reason = "the agent began this job, and no longer has its result; it was not run again";
            return (Entry::ended_with(vec![Reply::Failed(reason.into())]), false);
        }
        self.make_room();
        // The result's file comes first, so that the sync of the ids takes it along.
        let entry = self.hold(id);
        begun.push_back(id.clone());
        if begun.len() > 2 * limits::JOBS {
            begun.pop_front();
        }
        self.save_ids(&begun);
        (entry, true)
    }

    /// For a job that an earlier process began, and that this one ends.
    pub(crate) fn take_over(&self, id: &JobId) -> Arc<Entry> {
        self.forget(id);
        self.hold(id)
    }

    /// It may block.
    pub(crate) fn has(&self, id: &JobId) -> bool {
        let is_listed = lock(&self.begun).contains(id);
        is_listed || self.find(id).is_some()
    }

    /// Drops a job's result. Its id stays.
    pub(crate) fn forget(&self, id: &JobId) {
        lock(&self.held).retain(|(held, _)| held != id);
        let Some(path) = self.result_path(id) else { return };
        if let Err(error) = fs::if_exists(std::fs::remove_file(&path)) {
            log::warn!("{}", fs::at(&path, "remove", error));
        }
    }

    /// For when no server will come for the results.
    pub(crate) fn forget_ended(&self) {
        while let Some(id) = self.oldest_ended() {
            self.forget(&id);
        }
    }

    pub(crate) fn note_link(&self, is_up: bool) {
        self.is_linked.store(is_up, SeqCst);
    }

    /// Succeeds if there is a link, and no job but `own` is running. None begins until the guard is dropped.
    pub(crate) fn lock_if_idle(&self, own: &JobId) -> Option<impl Sized + use<'_>> {
        let guard = lock(&self.begun);
        let is_idle = lock(&self.held).iter().all(|(id, entry)| id == own || entry.has_ended());
        (is_idle && self.is_linked.load(SeqCst)).then_some(guard)
    }

    fn find(&self, id: &JobId) -> Option<Arc<Entry>> {
        lock(&self.held).iter().find(|(held, _)| held == id).map(|(_, entry)| entry.clone())
    }

    fn oldest_ended(&self) -> Option<JobId> {
        lock(&self.held).iter().find(|(_, entry)| entry.has_ended()).map(|(id, _)| id.clone())
    }

    fn make_room(&self) {
        while lock(&self.held).len() >= limits::HELD_RESULTS {
            let Some(id) = self.oldest_ended() else { return };
            self.forget(&id);
        }
    }

    fn hold(&self, id: &JobId) -> Arc<Entry> {
        let log = self.result_path(id).and_then(|path| JobLog::create(path).inspect_err(warn_of_disk).ok());
        let entry = Arc::new(Entry { log: Mutex::new(log), ..Entry::default() });
        lock(&self.held).push_back((id.clone(), entry.clone()));
        entry
    }

    fn save_ids(&self, ids: &VecDeque<JobId>) {
        let Some(data_dir) = &self.data_dir else { return };
        let text: String = ids.iter().map(|id| format!("{id}\n")).collect();
        if let Err(error) = fs::write_atomic(&data_dir.join(IDS_FILE), text.as_bytes(), 0o600) {
            warn_of_disk(&error);
        }
    }

    fn result_path(&self, id: &JobId) -> Option<PathBuf> {
        Some(self.data_dir.as_ref()?.join(RESULTS_FOLDER).join(id.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use fleetd_shared::wire::Interruption;

    use super::*;

    fn job(number: usize) -> JobId {
        number.to_string().parse().unwrap()
    }

    fn last_reply(journal: &Journal, id: &JobId) -> Reply {
        journal.enter(id).0.replies.borrow().last().unwrap().clone()
    }

    #[test]
    fn it_is_idle_only_with_a_link_and_once_the_other_jobs_have_ended() {
        let journal = Journal::default();
        journal.enter(&job(1));
        assert!(journal.lock_if_idle(&job(1)).is_none());
        journal.note_link(true);
        let (other, _) = journal.enter(&job(2));
        assert!(journal.lock_if_idle(&job(1)).is_none());
        other.add(Reply::Failed("ended".into()));
        assert!(journal.lock_if_idle(&job(1)).is_some());
    }

    #[test]
    fn a_job_is_new_only_once_across_a_restart_too() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::open(folder.path());
        assert_eq!([journal.enter(&job(1)).1, journal.enter(&job(1)).1], [true, false]);
        journal.forget(&job(1));
        assert!(!journal.enter(&job(1)).1);
        let restarted = Journal::open(folder.path());
        assert_eq!([restarted.enter(&job(1)).1, restarted.enter(&job(2)).1], [false, true]);
    }

    #[test]
    fn only_the_newest_results_stay_on_disk_whatever_the_clock_in_their_ids() {
        let folder = tempfile::tempdir().unwrap();
        let newest_last = Vec::from_iter((0..=limits::HELD_RESULTS).rev().map(job));
        for id in &newest_last {
            Journal::open(folder.path()).enter(id).0.add(Reply::Failed(id.to_string()));
        }
        assert_eq!(folder.path().join(RESULTS_FOLDER).read_dir().unwrap().count(), limits::HELD_RESULTS);
        let journal = Journal::open(folder.path());
        assert!(matches!(last_reply(&journal, &newest_last[0]), Reply::Failed(text) if text.contains("no longer")));
        assert!(
            matches!(last_reply(&journal, &newest_last[1]), Reply::Failed(text) if text == newest_last[1].to_string())
        );
    }

    #[test]
    fn a_line_that_a_crash_cut_short_costs_only_itself() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::open(folder.path());
        journal.enter(&job(1)).0.begin_state("slow");
        let mut file = std::fs::File::options().append(true).open(journal.result_path(&job(1)).unwrap()).unwrap();
        file.write_all(br#"{"reply":{"Res"#).unwrap();
        let Reply::Interrupted(why) = last_reply(&Journal::open(folder.path()), &job(1)) else { panic!() };
        assert_eq!(why.open().unwrap(), Interruption::AgentStopped { state: Some("slow".into()) });
    }

    #[test]
    fn a_job_that_is_taken_over_is_not_interrupted() {
        let folder = tempfile::tempdir().unwrap();
        Journal::open(folder.path()).enter(&job(1));
        Journal::open(folder.path()).take_over(&job(1)).add(Reply::Failed("went back".into()));
        assert!(
            matches!(last_reply(&Journal::open(folder.path()), &job(1)), Reply::Failed(text) if text == "went back")
        );
    }
}
