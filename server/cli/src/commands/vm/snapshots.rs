//! `fleetd vm snapshot`, `snapshots` and `restore`.

use anyhow::Result;
use fleetd_daemon::api::{SnapshotInfo, Stage, VmOrder, routes};
use fleetd_provision::vm::SnapshotName;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::did_you_mean;
use serde_json::json;

use super::{carry_out, report};
use crate::client::Client;
use crate::commands::flags::{ConfirmFlags, WaitFlags};
use crate::exit::{self, bad_input};
use crate::output::{ago, progress, table};
use crate::watch::machines::wait_for;
use crate::{Context, terminal};

#[derive(clap::Args)]
#[command(mut_arg("timeout", WaitFlags::without_batches))]
pub struct TakeArgs {
    /// The VM's name
    name: NodeId,
    /// The snapshot's name [default: like fleetd-20260131-180000, in UTC]
    snapshot: Option<String>,
    /// Say what it is for
    #[arg(short, long, conflicts_with = "delete")]
    message: Option<String>,
    /// Delete that snapshot instead
    #[arg(long, requires = "snapshot")]
    delete: bool,
    #[command(flatten)]
    confirm: ConfirmFlags,
}

#[derive(clap::Args)]
#[command(mut_arg("timeout", WaitFlags::without_batches))]
pub struct RestoreArgs {
    /// The VM's name
    name: NodeId,
    /// The snapshot's name
    snapshot: String,
    #[command(flatten)]
    confirm: ConfirmFlags,
}

pub(super) async fn take(context: &Context, client: &Client, args: TakeArgs) -> Result<()> {
    let (name, confirm) = (&args.name, &args.confirm);
    let snapshot = args.snapshot.unwrap_or_else(|| SnapshotName::for_now().to_string());
    let (order, done) = if args.delete {
        find(client, name, &snapshot).await?;
        terminal::confirm(&format!("Delete the snapshot {snapshot} of {name}?"), confirm.yes)?;
        (VmOrder::DeleteSnapshot(snapshot.clone()), format!("Deleted the snapshot {snapshot} of {name}."))
    } else {
        let order = VmOrder::Snapshot {
            name: snapshot.parse().map_err(bad_input)?,
            description: args.message.unwrap_or_default(),
        };
        (order, format!("Took the snapshot {snapshot}. `fleetd vm restore {name} {snapshot}` goes back to it."))
    };
    let machine = carry_out(client, name, &order, confirm.wait.timeout).await?;
    context.out.print(&json!({"id": machine.id, "snapshot": snapshot}), |_| done.clone());
    Ok(())
}

pub(super) async fn list(context: &Context, client: &Client, name: &NodeId) -> Result<()> {
    let row = |SnapshotInfo { snapshot, revision }: &SnapshotInfo| {
        [
            snapshot.name.clone(),
            snapshot.taken.map(ago).unwrap_or_default(),
            revision.map(|number| number.to_string()).unwrap_or_default(),
            snapshot.description.lines().next().unwrap_or_default().into(),
        ]
    };
    context.out.print(&client.call(routes::VM_SNAPSHOTS, name).await?, |snapshots| match snapshots.is_empty() {
        true => format!("{name} has no snapshots. `fleetd vm snapshot {name}` takes one."),
        false => table(["SNAPSHOT", "TAKEN", "REVISION", "DESCRIPTION"], snapshots.iter().map(row)),
    });
    Ok(())
}

pub(super) async fn restore(context: &Context, client: &Client, args: RestoreArgs) -> Result<()> {
    let RestoreArgs { name, snapshot, confirm } = args;
    let found = find(client, &name, &snapshot).await?;
    let when = found.snapshot.taken.map(|taken| format!(", taken {}", ago(taken))).unwrap_or_default();
    let question =
        format!("Put {name} back to {snapshot}{when}? It is switched off, and loses all that it has written since.");
    terminal::confirm(&question, confirm.yes)?;

    let timeout = confirm.wait.timeout;
    let machine = carry_out(client, &name, &VmOrder::Restore(snapshot), timeout).await?;
    let machines = wait_for(client, machine.id, timeout).await?;
    report(context, &machines);
    if let Some(revision) = found.revision.filter(|held| machines.iter().all(|machine| machine.revision == Some(*held)))
    {
        progress(&format!("It is on revision {revision} until the next `fleetd apply` or `publish` that covers it."));
    }
    exit::unless(machines.iter().all(|machine| matches!(machine.stage, Stage::Ready | Stage::Stopped)))
}

async fn find(client: &Client, name: &NodeId, snapshot: &str) -> Result<SnapshotInfo> {
    let mut all = client.call(routes::VM_SNAPSHOTS, name).await?;
    match all.iter().position(|info| info.snapshot.name == snapshot) {
        Some(position) => Ok(all.swap_remove(position)),
        None if all.is_empty() => {
            Err(bad_input(format!("{name} has no snapshots; `fleetd vm snapshot {name}` takes one")))
        }
        None => {
            let hint = did_you_mean(snapshot, all.iter().map(|info| &info.snapshot.name));
            Err(bad_input(format!("{name} has no snapshot `{snapshot}`; {hint}")))
        }
    }
}
