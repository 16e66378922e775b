//! How far the branch has been followed. It is one record, which every server reads.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::{AppliedCommit, Commit, CommitState, FetchFailure, FollowedBranch, LatestCommit};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Following {
    /// It stays when the settings go, so that a force push meanwhile is still noticed.
    pub branch: Option<FollowedBranch>,
    /// Whether the leader has settings for git.
    pub is_on: bool,
    /// The commit that the next one must follow from.
    pub accepted: Option<String>,
    pub latest: Option<LatestCommit>,
    pub applied: Option<AppliedCommit>,
    pub fetched: Option<Timestamp>,
    pub fetch_failure: Option<FetchFailure>,
    /// Whether a webhook has called since the last fetch began.
    pub is_prompted: bool,
    /// How many fetches people have asked for, and how many of those are done.
    pub asked: u64,
    pub answered: u64,
}

impl Record for Following {
    type Key = String;
    const TABLE: &'static str = "git";
}

/// What is to be said of the latest commit.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Verdict {
    pub state: CommitState,
    pub reason: Option<String>,
    pub mistakes: Vec<Diagnostic>,
    pub is_retried: bool,
}

impl Verdict {
    pub fn of(state: CommitState) -> Self {
        Self { state, reason: None, mistakes: Vec::new(), is_retried: false }
    }

    pub fn because(state: CommitState, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..Self::of(state) }
    }
}

impl Following {
    /// Another branch has a history of its own. A repository that has only moved keeps the one that it had.
    pub fn follow(&mut self, branch: &FollowedBranch) {
        if let Some(earlier) = &self.branch {
            if earlier.name != branch.name {
                self.accepted = None;
            }
            if (&earlier.url, &earlier.name, &earlier.folder) != (&branch.url, &branch.name, &branch.folder) {
                (self.latest, self.fetched, self.fetch_failure) = (None, None, None);
            }
        }
        self.branch = Some(branch.clone());
        self.is_on = true;
    }

    pub fn note_fetch(&mut self, commit: &Commit, follows_accepted: bool, now: Timestamp) {
        (self.fetched, self.fetch_failure) = (Some(now), None);
        if self.latest.as_ref().is_some_and(|latest| latest.commit.id == commit.id) {
            return;
        }
        if follows_accepted {
            self.accepted = Some(commit.id.clone());
        }
        self.latest = Some(LatestCommit {
            commit: commit.clone(),
            seen: now,
            state: if follows_accepted { CommitState::Checking } else { CommitState::ForcePushed },
            reason: None,
            mistakes: Vec::new(),
            is_retried: false,
            snapshot: None,
        });
    }

    /// Says whether there was a force push to this commit.
    pub fn accept_force_push(&mut self, digits: &str) -> bool {
        let is_meant = |it: &&mut LatestCommit| it.state == CommitState::ForcePushed && it.commit.is_named_by(digits);
        let Some(latest) = self.latest.as_mut().filter(is_meant) else { return false };
        latest.state = CommitState::Checking;
        self.accepted = Some(latest.commit.id.clone());
        true
    }

    /// The latest commit, if it is this one and nobody has applied it meanwhile.
    pub fn undecided(&mut self, commit: &str) -> Option<&mut LatestCommit> {
        self.latest.as_mut().filter(|latest| latest.commit.id == commit && latest.state != CommitState::Applied)
    }

    pub fn judge(&mut self, commit: &str, verdict: Verdict) {
        if let Some(latest) = self.undecided(commit) {
            Verdict {
                state: latest.state,
                reason: latest.reason,
                mistakes: latest.mistakes,
                is_retried: latest.is_retried,
            } = verdict;
        }
    }

    pub fn note_applied(&mut self, applied: &AppliedCommit) {
        self.judge(&applied.commit, Verdict::of(CommitState::Applied));
        if self.applied.as_ref().is_none_or(|earlier| earlier.rollout <= applied.rollout) {
            self.applied = Some(applied.clone());
        }
    }
}
