//! The leader's task: it fetches the branch, and takes the latest commit as far as it can go without a person.

use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};

use super::checkout::Workspace;
use super::record::{Following, Verdict};
use super::{Follower, pusher_of, snapshot};
use crate::api::{AppliedCommit, Commit, CommitState, FetchFailure, FollowMode, LatestCommit, RolloutKind};
use crate::config::git::GitSettings;
use crate::deploy::EVERY_MACHINE;
use crate::error::{Error, Result};

const TICK: Duration = Duration::from_secs(1);
/// However often the webhook calls, fetches are this far apart.
const WEBHOOK_PAUSE: Duration = Duration::from_secs(2);
const MISTAKES_KEPT: usize = 20;

/// What the leader remembers from one round to the next.
#[derive(Default)]
struct Memory {
    last_fetch: Option<Instant>,
    /// Settings may have changed since another server judged the commit, or its files may be missing after a restore.
    has_judged: bool,
}

impl Follower {
    pub async fn drive(self: &Arc<Self>) {
        while self.take_over().await.is_err() {
            sleep(TICK).await;
        }
        let Some(settings) = &self.settings else { return };
        let (touched, mut memory) = (self.records.watch(), Memory::default());
        loop {
            match self.round(settings, &mut memory).await {
                Ok(()) => drop(timeout(TICK, touched.take()).await),
                Err(error) => {
                    error.log("follow the git branch");
                    sleep(5 * TICK).await;
                }
            }
        }
    }

    async fn take_over(&self) -> Result<()> {
        self.deployer.registry.revisions.catch_up().await?;
        match &self.settings {
            Some(settings) => self.edit(|record| record.follow(&settings.shown())).await,
            None if self.is_following() => {
                log::warn!("this server has no git-url, so the branch is no longer followed");
                self.edit(|record| record.is_on = false).await
            }
            None => Ok(()),
        }
    }

    async fn round(self: &Arc<Self>, settings: &GitSettings, memory: &mut Memory) -> Result<()> {
        let before = self.record();
        let is_asked = before.asked > before.answered;
        let pause = if before.is_prompted { WEBHOOK_PAUSE.min(settings.every) } else { settings.every };
        let is_fetch_due = is_asked || memory.last_fetch.is_none_or(|last| last.elapsed() >= pause);
        if is_fetch_due {
            self.fetch(settings).await?;
            memory.last_fetch = Some(Instant::now());
        }
        self.notice_rollout().await?;

        let record = self.record();
        if let Some(latest) = record.latest.as_ref().filter(|_| record.fetch_failure.is_none()) {
            let is_check_due = match latest.state {
                CommitState::Checking => true,
                CommitState::ForcePushed | CommitState::Applied => false,
                _ => is_asked || !memory.has_judged || (is_fetch_due && latest.is_retried),
            };
            if is_check_due {
                let verdict = self.check(settings, &latest.commit).await;
                self.judge(&latest.commit, verdict).await?;
            }
            memory.has_judged = true;
            if self.record().latest.as_ref().is_some_and(|latest| latest.state == CommitState::Queued) {
                let verdict = self.roll_out(settings, &latest.commit).await;
                self.judge(&latest.commit, verdict).await?;
            }
        }
        if is_asked {
            self.edit(|record| record.answered = before.asked).await?;
        }
        Ok(())
    }

    async fn fetch(&self, settings: &GitSettings) -> Result<()> {
        self.edit(|record| record.is_prompted = false).await?;
        let error = match self.fetch_latest(settings).await {
            Ok((commit, follows)) => {
                return self.edit_and_log(|record| record.note_fetch(&commit, follows, Timestamp::now())).await;
            }
            Err(error) => error.to_string(),
        };
        let since = self.record().fetch_failure.as_ref().map(|earlier| earlier.since).unwrap_or_else(|| {
            log::warn!("cannot fetch {} from {}: {error}", settings.branch, settings.url);
            Timestamp::now()
        });
        self.edit(|record| record.fetch_failure = Some(FetchFailure { since, error: error.clone() })).await
    }

    /// With whether it follows from the commit that was accepted.
    async fn fetch_latest(&self, settings: &GitSettings) -> Result<(Commit, bool)> {
        let repository = Workspace::open(&self.folder, settings)?.followed_repository().await?;
        let commit = repository.fetch_branch(&settings.branch).await?;
        let follows = match &self.record().accepted {
            Some(accepted) if *accepted != commit.id => repository.leads_to(accepted, &commit.id).await?,
            _ => true,
        };
        Ok((commit, follows))
    }

    /// The latest commit needs nothing more once its files are rolled out. That may have been by an earlier commit with
    /// the same files, by someone's `fleetd apply`, or by a leader that died before it could note it.
    async fn notice_rollout(&self) -> Result<()> {
        let record = self.record();
        let Some(LatestCommit { commit, snapshot: Some(snapshot), state, .. }) = &record.latest else { return Ok(()) };
        if *state == CommitState::Applied {
            return Ok(());
        }
        let earlier = record.applied.as_ref();
        let mut rollouts = self.deployer.rollouts.list();
        rollouts.retain(|it| it.kind == RolloutKind::Apply && it.target == EVERY_MACHINE);
        rollouts.retain(|it| earlier.is_none_or(|earlier| it.id > earlier.rollout));
        let has_its_files =
            |number: &u64| self.deployer.registry.revisions.info(*number).is_some_and(|it| it.snapshot == *snapshot);
        let newer = rollouts.iter().rev().find_map(|it| Some((it.revision.filter(has_its_files)?, it.id)));
        let same = earlier.filter(|it| it.snapshot == *snapshot).map(|it| (it.revision, it.rollout));
        let Some((revision, rollout)) = newer.or(same) else { return Ok(()) };
        let applied = AppliedCommit { commit: commit.id.clone(), snapshot: *snapshot, revision, rollout };
        self.edit_and_log(|record| record.note_applied(&applied)).await
    }

    /// Reads and compiles the commit. It makes no plan, since a dry run executes commands on the machines.
    async fn check(&self, settings: &GitSettings, commit: &Commit) -> Result<Verdict> {
        let snapshot = self.read(settings, commit).await?;
        self.edit(|record| record.undecided(&commit.id).into_iter().for_each(|it| it.snapshot = Some(snapshot)))
            .await?;
        self.notice_rollout().await?;
        if self.record().latest.as_ref().is_some_and(|latest| latest.state == CommitState::Applied) {
            return Ok(Verdict::of(CommitState::Applied));
        }
        self.deployer.refuse_mistakes(&self.change_of(&commit.id)?, &pusher_of(commit)).await?;
        Ok(Verdict::of(if settings.mode == FollowMode::Apply { CommitState::Queued } else { CommitState::Waiting }))
    }

    async fn read(&self, settings: &GitSettings, commit: &Commit) -> Result<Digest> {
        let workspace = Workspace::open(&self.folder, settings)?;
        let stored = match workspace.check_out(&commit.id).await {
            Ok(()) => snapshot::store(&self.deployer.registry.revisions, &workspace.checkout, settings).await,
            Err(error) => Err(error),
        };
        workspace.remove_checkout().await?;
        stored
    }

    async fn judge(&self, commit: &Commit, outcome: Result<Verdict>) -> Result<()> {
        let verdict = outcome.unwrap_or_else(refusal);
        self.edit_and_log(|record| record.judge(&commit.id, verdict.clone())).await
    }

    async fn edit_and_log(&self, change: impl FnMut(&mut Following)) -> Result<()> {
        let line = || self.record().latest.as_ref().map(|it| format!("{} {}", it.commit.short_id(), it.standing()));
        let before = line();
        self.edit(change).await?;
        if let Some(line) = line().filter(|line| Some(line) != before.as_ref()) {
            log::info!("the commit {line}");
        }
        Ok(())
    }
}

fn refusal(error: Error) -> Verdict {
    let (state, reason, is_retried) = match &error {
        Error::Forbidden(_) => (CommitState::WaitingForAdmin, "an operator may not make this change", false),
        Error::Mistakes(_) => (CommitState::Refused, "it has mistakes", false),
        Error::Invalid(_) => (CommitState::Refused, "it cannot be read", false),
        _ => (CommitState::Refused, "it cannot be applied for now", true),
    };
    let mut mistakes = match error {
        Error::Mistakes(mistakes) => mistakes,
        Error::Forbidden(problem) => vec![Diagnostic::error(problem.cause).into_warning()],
        other => vec![Diagnostic::error(other.to_string())],
    };
    mistakes.sort_by_key(|mistake| !mistake.is_error());
    mistakes.truncate(MISTAKES_KEPT);
    Verdict { mistakes, is_retried, ..Verdict::because(state, reason) }
}
