//! What the API says about the git branch that the server follows.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Change, Checkout, PERSON_MARK, RolloutId, RolloutState, Time};

/// What becomes of a commit that compiles.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum FollowMode {
    /// It waits for a person
    #[default]
    Approve,
    /// It is rolled out, unless something about it needs a person
    Apply,
}

/// As the leading server's settings have it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FollowedBranch {
    /// It holds no credential.
    pub url: String,
    pub name: String,
    /// The fleet directory within the repository. Empty for its top.
    pub folder: String,
    pub mode: FollowMode,
    pub every_seconds: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Commit {
    pub id: String,
    /// As the commit claims it.
    pub author: String,
    pub subject: String,
    /// In seconds since 1970.
    pub committed: i64,
    pub parents: Vec<String>,
}

impl Commit {
    /// Fewer digits than this name no commit.
    const LEAST_DIGITS: usize = 7;

    pub fn short_id(&self) -> String {
        format!("{:.12}", self.id)
    }

    /// Whether someone who typed this meant this commit.
    pub fn is_named_by(&self, digits: &str) -> bool {
        digits.len() >= Self::LEAST_DIGITS && self.id.starts_with(&digits.to_lowercase())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CommitState {
    /// It is being read and compiled.
    Checking,
    /// It is rolled out as soon as no other change is under way.
    Queued,
    Waiting,
    /// It changes what only an admin may change.
    WaitingForAdmin,
    /// It cannot be read, compiled or applied.
    Refused,
    /// It does not follow from the commit that the branch had before.
    ForcePushed,
    /// A rollout of its files has been started.
    Applied,
}

impl CommitState {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Refused | Self::ForcePushed)
    }

    pub fn needs_approval(self) -> bool {
        matches!(self, Self::Waiting | Self::WaitingForAdmin)
    }
}

/// The commit at the end of the branch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LatestCommit {
    #[serde(flatten)]
    pub commit: Commit,
    /// When the server first saw it.
    #[schemars(with = "Time")]
    pub seen: Timestamp,
    pub state: CommitState,
    /// Why it is in that state, in the server's own words.
    pub reason: Option<String>,
    /// What is wrong with it, or needs an admin. A viewer gets none.
    pub mistakes: Vec<Diagnostic>,
    /// Whether it was refused for something that may pass, so that each fetch tries it again.
    pub is_retried: bool,
    /// Its fleet directory, once that has been read.
    pub snapshot: Option<Digest>,
}

impl LatestCommit {
    /// Completes "the commit …".
    pub fn standing(&self) -> String {
        let state = match self.state {
            CommitState::Checking => "is being checked",
            CommitState::Queued => "is queued",
            CommitState::Waiting => "waits for approval",
            CommitState::WaitingForAdmin => "waits for an admin's approval",
            CommitState::Refused => "is refused",
            CommitState::ForcePushed => "came by a force push, and waits to be accepted",
            CommitState::Applied => "is applied",
        };
        self.reason.as_ref().map_or(state.into(), |reason| format!("{state}, because {reason}"))
    }

    /// What applying it asks for. `None` until its files have been read.
    pub fn change(&self, branch: &FollowedBranch) -> Option<Change> {
        let Commit { id, author, subject, committed, parents } = self.commit.clone();
        let branch = Some(branch.name.clone());
        Some(Change {
            commit: Some(id),
            checkout: Some(Checkout { branch, is_main: true, is_whole_fleet: true, committed, ancestors: parents }),
            // A commit must not pass for the work of a person who has signed in.
            author: Some(author.replace(PERSON_MARK, " ")),
            as_operator: true,
            message: Some(subject),
            ..Change::of(self.snapshot?)
        })
    }
}

/// The last commit whose files were rolled out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AppliedCommit {
    pub commit: String,
    pub snapshot: Digest,
    pub revision: u64,
    pub rollout: RolloutId,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FetchFailure {
    #[schemars(with = "Time")]
    pub since: Timestamp,
    pub error: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct GitStatus {
    pub branch: FollowedBranch,
    /// When a fetch last worked.
    #[schemars(with = "Option<Time>")]
    pub fetched: Option<Timestamp>,
    pub fetch_failure: Option<FetchFailure>,
    pub latest: Option<LatestCommit>,
    pub applied: Option<AppliedCommit>,
    /// That of the applied commit's rollout, while it is on record.
    pub rollout_state: Option<RolloutState>,
    /// The revisions with other files that people have given to machines since.
    pub revisions_by_hand: Vec<u64>,
}

impl GitStatus {
    pub fn is_failing(&self) -> bool {
        self.fetch_failure.is_some() || self.latest.as_ref().is_some_and(|latest| latest.state.is_failure())
    }

    /// A sentence without its full stop, if following needs a person.
    pub fn notice(&self) -> Option<String> {
        let name = &self.branch.name;
        if self.fetch_failure.is_some() {
            return Some(format!("The branch {name} cannot be fetched"));
        }
        let latest = self.latest.as_ref().filter(|it| it.state.is_failure() || it.state.needs_approval())?;
        Some(format!("The commit {} of {name} {}", latest.commit.short_id(), latest.standing()))
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CommitChoice {
    /// Its id, or the first seven digits or more.
    pub commit: String,
}
