//! `fleetd history` and `rollback`.

use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::{HistoryEntry, KeyState, MachineStatus, Rollback, RollbackRequest, Stage, routes};
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, counted};
use fleetd_shared::units::show_duration;
use serde_json::json;

use super::rollout;
use crate::client::Client;
use crate::output::stages::Follower;
use crate::{Context, exit, output, terminal};

#[derive(clap::Args)]
pub struct RollbackArgs {
    /// A number from `fleetd history`
    #[arg(value_name = "N")]
    revision: u64,
    /// A glob, or a compound target like 'T@web and not db-*' [default: every machine]
    target: Option<String>,
    /// Do not ask before changing things
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    patience: rollout::Patience,
}

pub async fn list(context: &Context) -> Result<()> {
    let history = context.client()?.call(routes::REVISIONS, ()).await?;
    let row = |HistoryEntry { revision, machines }: &HistoryEntry| {
        [
            revision.number.to_string(),
            format!("{:.0}", revision.time),
            revision.author.clone(),
            format!("{:.12}", revision.commit.as_deref().unwrap_or_default()),
            machines.to_string(),
        ]
    };
    context.out.print(&history, |history| {
        output::table(["REVISION", "TIME", "AUTHOR", "COMMIT", "MACHINES"], history.iter().map(row))
    });
    Ok(())
}

pub async fn rollback(context: &Context, args: RollbackArgs) -> Result<()> {
    let client = context.client()?;
    let (number, mut request) =
        (args.revision, RollbackRequest { revision: args.revision, target: args.target, machines: None });
    let Rollback { revision, machines, left } = client.call(routes::ROLLBACK, &request).await?;
    output::progress(&format!(
        "Revision {number}, published by {} {}, goes to {}. No VM changes.",
        revision.author,
        output::ago(revision.time),
        named(&machines)
    ));
    if !left.is_empty() {
        output::progress(&format!("Left alone, because revision {number} does not declare them: {}.", named(&left)));
    }
    terminal::confirm("Roll back?", args.yes)?;
    request.machines = Some(machines.clone());
    client.call(routes::ROLLBACK, &request).await?;

    let machines = wait(&client, machines, args.patience.timeout).await?;
    // A machine that has not enrolled gets the revision when it does.
    let (ready, unready): (Vec<&MachineStatus>, Vec<_>) = machines
        .iter()
        .filter(|machine| machine.key == Some(KeyState::Accepted))
        .partition(|machine| machine.stage == Stage::Ready);
    let changed = ready.iter().filter_map(|machine| machine.last_run.as_ref()).map(|run| run.changed).sum();
    context.out.print(&json!({"revision": number, "machines": machines, "left": left}), |_| {
        let rest = match unready.len() {
            0 => String::new(),
            count => format!("; {count} not ready (see `fleetd status`)"),
        };
        let (ready, changed) = (counted(ready.len(), "machine"), counted(changed, "state"));
        format!("Revision {number}: {ready} ready, {changed} changed{rest}.")
    });
    exit::unless(unready.is_empty())
}

/// Like `2 machines (a, b)`.
fn named(ids: &[NodeId]) -> String {
    let names = ids.iter().map(NodeId::as_str).collect::<Vec<_>>().join(", ");
    let count = counted(ids.len(), "machine");
    if ids.is_empty() { count } else { format!("{count} ({})", abridge(&names, 200)) }
}

async fn wait(client: &Client, ids: Vec<NodeId>, timeout: Duration) -> Result<Vec<MachineStatus>> {
    let mut follower = Follower::new(client, ids);
    loop {
        let machines = follower.next(|machine| !matches!(machine.stage, Stage::Applying | Stage::Declared)).await?;
        let running: Vec<NodeId> = machines
            .iter()
            .filter(|machine| machine.stage == Stage::Applying)
            .map(|machine| machine.id.clone())
            .collect();
        if running.is_empty() {
            return Ok(machines);
        }
        if follower.elapsed() >= timeout {
            let waited = show_duration(timeout);
            follower.say(&format!("Stopped waiting after {waited}. The server carries on with {}.", named(&running)));
            return Ok(machines);
        }
    }
}
