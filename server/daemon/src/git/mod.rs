//! Follows a git branch. The leader fetches it and judges its latest commit. Any server can show how that stands, and
//! take a person's decision.

mod checkout;
mod driver;
mod holds;
mod program;
mod record;
mod repository;
mod signature;
mod snapshot;
mod unattended;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::digest::Digest;
use fleetd_shared::secret::Secret;
use fleetd_store::{Store, Table};
use tokio::sync::watch;
use tokio::time::timeout;

use self::record::Following;
pub(crate) use self::signature::Signature;
use crate::api::{
    Action, AppliedCommit, ApplyRequest, Caller, Change, Commit, CommitState, GitStatus, Published, RevisionInfo, Role,
};
use crate::config::Config;
use crate::config::git::GitSettings;
use crate::deploy::Deployer;
use crate::error::{Error, Result};
use crate::revisions::Placement;

const KEY: &str = "branch";
/// How long whoever asks for a fetch waits for it.
const FETCH_PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Follower {
    settings: Option<GitSettings>,
    folder: PathBuf,
    records: Table<Following>,
    changes: watch::Sender<u64>,
    deployer: Arc<Deployer>,
}

impl Follower {
    pub async fn load(store: &Store, config: &Config, deployer: Arc<Deployer>) -> Result<Self> {
        Ok(Self {
            settings: config.git.clone(),
            folder: config.data_dir.join("git"),
            records: Table::load(store).await?,
            changes: store.changes.clone(),
            deployer,
        })
    }

    fn record(&self) -> Arc<Following> {
        self.records.get(KEY).unwrap_or_default()
    }

    async fn edit<T>(&self, mut change: impl FnMut(&mut Following) -> T) -> Result<T> {
        Ok(self.records.update(&KEY.into(), |slot| change(slot.get_or_insert_default())).await?)
    }

    pub fn is_following(&self) -> bool {
        self.record().is_on
    }

    /// Its files must be kept, though they may be of no revision yet.
    pub fn latest_snapshot(&self) -> Option<Digest> {
        self.record().latest.as_ref()?.snapshot
    }

    pub fn status(&self) -> Option<GitStatus> {
        let record = Following::clone(&self.record());
        let branch = record.branch.filter(|_| record.is_on)?;
        let placement = self.deployer.registry.revisions.loaded().placement.clone();
        let applied = record.applied.as_ref();
        let rollout =
            applied.and_then(|it| self.deployer.rollouts.list().into_iter().find(|info| info.id == it.rollout));
        Some(GitStatus {
            branch,
            fetched: record.fetched,
            fetch_failure: record.fetch_failure,
            latest: record.latest,
            rollout_state: rollout.map(|info| info.state),
            revisions_by_hand: self.revisions_by_hand(&placement, applied).iter().map(|info| info.number).collect(),
            applied: record.applied,
        })
    }

    pub fn require_status(&self) -> Result<GitStatus> {
        self.status().ok_or_else(|| Error::conflict("the server follows no branch", "set git-url in its server.yaml"))
    }

    fn revisions_by_hand(&self, placement: &Placement, applied: Option<&AppliedCommit>) -> Vec<Arc<RevisionInfo>> {
        let numbers = holds::placed_by_hand(placement.slots().copied(), applied);
        let known = numbers.into_iter().filter_map(|number| self.deployer.registry.revisions.info(number));
        known.filter(|info| applied.is_none_or(|applied| applied.snapshot != info.snapshot)).collect()
    }

    pub fn webhook_secret(&self) -> Result<Secret> {
        let file = self.settings.as_ref().and_then(|settings| settings.webhook_secret.as_ref());
        let missing = || Error::not_found("this server has no webhook", "set git-webhook-secret-file in its settings");
        file.ok_or_else(missing)?.read().map_err(|problem| {
            log::error!("the webhook has no secret: {problem}");
            Error::unavailable("the webhook's secret cannot be read", "see the server's log")
        })
    }

    /// Has the leader fetch soon.
    pub async fn prompt(&self) -> Result<()> {
        self.edit(|record| record.is_prompted = true).await
    }

    /// Has the leader fetch at once and judge the latest commit again, and waits for that.
    pub async fn fetch_now(&self) -> Result<GitStatus> {
        if self.settings.is_none() {
            self.require_status()?;
        }
        let mut changes = self.changes.subscribe();
        let ask = |record: &mut Following| {
            record.asked += 1;
            record.asked
        };
        let asked = self.edit(ask).await?;
        let is_answered = timeout(FETCH_PATIENCE, changes.wait_for(|_| self.record().answered >= asked)).await.is_ok();
        let status = self.require_status()?;
        let late = || Error::unavailable("the server is still fetching or planning", "see `fleetd git status` later");
        is_answered.then_some(status).ok_or_else(late)
    }

    pub async fn accept_force_push(&self, commit: &str, caller: &Caller) -> Result<GitStatus> {
        let branch = self.require_status()?.branch.name;
        if !self.edit(|record| record.accept_force_push(commit)).await? {
            return Err(Error::conflict("no force push to that commit waits", "see `fleetd git status`"));
        }
        self.deployer.audit.record(caller, Action::Git, branch, format!("accepted the force push to {commit}")).await;
        self.fetch_now().await
    }

    /// What applying the latest commit asks for, if `commit` names that one.
    pub fn change_of(&self, commit: &str) -> Result<Change> {
        let GitStatus { branch, latest, .. } = self.require_status()?;
        let latest = latest.filter(|latest| latest.commit.is_named_by(commit)).ok_or_else(|| {
            let cause = format!("{commit:.12} is not the latest commit of {}", branch.name);
            Error::conflict(cause, "nothing was changed; make a plan of the one that is")
        })?;
        latest.change(&branch).filter(|_| latest.state != CommitState::ForcePushed).ok_or_else(|| {
            Error::conflict(format!("the commit {commit:.12} {}", latest.standing()), "see `fleetd git status`")
        })
    }

    /// Applies a plan of the latest commit, with the rights of whoever asks.
    pub async fn approve(&self, mut request: ApplyRequest, caller: &Caller) -> Result<Published> {
        let asked = request.change;
        let latest = self.change_of(asked.commit.as_deref().unwrap_or_default())?;
        if asked.snapshot != latest.snapshot || asked.target.is_some() || asked.site.is_some() {
            return Err(Error::conflict("this is not a plan of that commit for every machine", "make a new plan"));
        }
        let (commit, snapshot) = (latest.commit.clone().unwrap_or_default(), latest.snapshot);
        let Change { options, vm_options, drop_vars, other_fleet, as_operator, .. } = asked;
        request.change = Change { options, vm_options, drop_vars, other_fleet, as_operator, ..latest };

        let published = self.deployer.apply(request, caller).await?;
        let (revision, rollout) = (published.revision, published.rollout.unwrap_or_default());
        let applied = AppliedCommit { commit, snapshot, revision, rollout };
        self.edit(|record| record.note_applied(&applied)).await?;
        Ok(published)
    }
}

/// Whoever can push has an operator's rights at most.
fn pusher_of(commit: &Commit) -> Caller {
    Caller::new(format!("{} (git)", commit.author), Role::Operator, format!("commit {}", commit.short_id()))
}
