//! `fleetd changes`.

use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::{ChangesQuery, StateChange, routes};
use fleetd_shared::text::counted;
use fleetd_shared::units::parse_duration;

use super::flags::milliseconds;
use crate::Context;
use crate::output::{indent, outcome, progress, word};

#[derive(clap::Args)]
pub struct Args {
    /// A glob, or a compound target like 'T@web and not db-*'
    target: String,
    /// Only changes to this file, or to what is in this folder
    #[arg(long)]
    path: Option<String>,
    /// Only changes that are at most this old, like 2h or 7d
    #[arg(long, value_name = "AGE", value_parser = parse_duration)]
    since: Option<Duration>,
}

pub async fn run(context: &Context, Args { target, path, since }: Args) -> Result<()> {
    let query = ChangesQuery { target, path, since_ms: since.map(milliseconds) };
    let answer = context.client()?.call(routes::CHANGES, &query).await?;
    context.out.print(&answer.changes, |changes| text(changes));
    if answer.left_out > 0 {
        let left_out = counted(answer.left_out, "older change");
        progress(&format!("note: this leaves out {left_out}; name fewer machines, or pass --path"));
    }
    Ok(())
}

fn text(changes: &[StateChange]) -> String {
    if changes.is_empty() {
        return "No such change is on record.".into();
    }
    let runs = changes.chunk_by(|one, next| one.machine == next.machine && one.job == next.job);
    runs.map(run_text).collect::<Vec<_>>().join("\n")
}

/// What one run changed on one machine, under a heading that says when, why and by whom.
fn run_text(changes: &[StateChange]) -> String {
    let StateChange { machine, time, job, cause, author, revision, message, .. } = &changes[0];
    let mut text = format!("{machine}: {time:.0}, {} by {author}", word(cause));
    if let Some(revision) = revision {
        text += &format!(", revision {revision}");
    }
    if let Some(subject) = message.as_ref().and_then(|message| message.lines().next()) {
        text += &format!(" \"{subject}\"");
    }
    text += &format!(", job {job}\n");
    for change in changes {
        text += &indent(&outcome::state(&change.result), 2);
    }
    text
}
