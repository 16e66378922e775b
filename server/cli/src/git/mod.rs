//! The checkout that the fleet directory is in, and whether it is behind what has been published.

mod behind;
mod repository;

use anyhow::Result;
use fleetd_daemon::api::{RevisionInfo, routes};

use self::behind::Position;
pub use self::repository::Repository;
use crate::client::Client;
use crate::exit::bad_input;

/// A checkout that is behind would undo someone's work.
pub async fn refuse_if_behind(client: &Client, repository: Option<&Repository>) -> Result<()> {
    let Some(repository) = repository else { return Ok(()) };
    let info = client.call(routes::INFO, ()).await?;
    let Some(newest) = info.revision.filter(|it| it.commit.is_some()) else {
        return Ok(());
    };
    if !repository.is_readable() {
        return Err(refusal("git cannot tell whether this checkout has", &newest, "see what `git status` says"));
    }
    if repository.head().is_none() {
        return Ok(());
    }
    // A server that has lost a revision's files lists none, and publishing is what mends that.
    let mut history: Vec<RevisionInfo> = match client.call(routes::REVISIONS, ()).await {
        Ok(history) => history.into_iter().map(|entry| entry.revision).collect(),
        Err(_) => vec![newest],
    };
    // What one scope has applied holds up nobody else.
    history.retain(|revision| revision.scope.is_none() || revision.scope == info.caller.scope);
    let position = Position { checkout: repository.checkout(), cut_at: repository.shallow_ends() };
    match position.first_missed(&history, |commit| repository.find(commit)) {
        Some(missed) => Err(refusal("this checkout lacks", missed, "pull first")),
        None => Ok(()),
    }
}

fn refusal(doubt: &str, RevisionInfo { commit, author, .. }: &RevisionInfo, next_step: &str) -> anyhow::Error {
    let commit = commit.as_deref().unwrap_or_default();
    bad_input(format!("{doubt} the commit {commit:.12}, which {author} published; {next_step}, or pass --force"))
}
