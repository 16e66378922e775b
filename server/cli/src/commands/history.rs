//! `fleetd history` and `diff`: the fleet's revisions, and how they differ.

use anyhow::Result;
use fleetd_daemon::api::{DiffQuery, FileChange, FileDiff, HistoryEntry, RevisionInfo, routes};
use fleetd_shared::text::abridge;

use crate::{Context, output};

#[derive(clap::Args)]
pub struct DiffArgs {
    /// A number from `fleetd history`
    #[arg(value_name = "A")]
    from: u64,
    /// The revision to compare it with [default: the newest]
    #[arg(value_name = "B")]
    to: Option<u64>,
}

pub async fn list(context: &Context) -> Result<()> {
    let history = context.client()?.call(routes::REVISIONS, ()).await?;
    context.out.print(&history, |history| {
        output::table(["REVISION", "TIME", "AUTHOR", "COMMIT", "MACHINES", "MESSAGE"], history.iter().map(row))
    });
    Ok(())
}

fn row(entry: &HistoryEntry) -> [String; 6] {
    let revision = &entry.revision;
    [
        revision.number.to_string(),
        format!("{:.0}", revision.time),
        revision.author.clone(),
        revision.commit_text(),
        entry.machines_text(),
        message(revision),
    ]
}

fn message(revision: &RevisionInfo) -> String {
    let message = abridge(revision.message.as_deref().unwrap_or_default(), 72);
    let scope = revision.scope.as_ref().map(|scope| format!("(only {scope}) ")).unwrap_or_default();
    match revision.rollback_of {
        Some(earlier) => format!("{scope}(rollback to {earlier}) {message}"),
        None => format!("{scope}{message}"),
    }
}

pub async fn diff(context: &Context, DiffArgs { from, to }: DiffArgs) -> Result<()> {
    let diff = context.client()?.call(routes::DIFF, &DiffQuery { from, to }).await?;
    if diff.files.is_empty() {
        output::progress(&format!("Revisions {} and {} have the same files.", diff.from.number, diff.to.number));
    }
    context.out.print(&diff, |diff| diff.files.iter().map(unified).collect());
    Ok(())
}

/// With the headings that git writes, so that tools which colour or apply a diff can read it.
fn unified(FileDiff { path, change, diff }: &FileDiff) -> String {
    let old = if *change == FileChange::Added { "/dev/null".into() } else { format!("a/{path}") };
    let new = if *change == FileChange::Removed { "/dev/null".into() } else { format!("b/{path}") };
    match diff {
        Some(diff) => format!("--- {old}\n+++ {new}\n{}\n", diff.trim_end_matches('\n')),
        None => format!("Files {old} and {new} differ\n"),
    }
}
