//! `fleetd apply` and `publish`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use fleetd_daemon::api::endpoint::{Endpoint, Json};
use fleetd_daemon::api::words::names;
use fleetd_daemon::api::{ApplyRequest, Change, KeyState, MachineStatus, MemberState, Plan, Published, Stage, routes};
use fleetd_provision::vm::Operation;
use fleetd_shared::job::Batch;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, counted};
use serde_json::json;

use super::flags::{ChangeFlags, ConfirmFlags};
use super::plan;
use crate::ansible::play;
use crate::client::Client;
use crate::git::Repository;
use crate::watch::rollout::Progress;
use crate::watch::summary::Summary;
use crate::{Context, exit, git, output, terminal, watch};

/// A commit's subject is cut to this many characters, when it serves as the message.
const SUBJECT_LENGTH: usize = 200;

#[derive(Default, clap::Args)]
pub struct Scope {
    /// A glob, or a compound target like 'T@web and not db-*' [default: every machine]
    target: Option<String>,
    /// Only this site's VMs
    #[arg(long)]
    site: Option<String>,
    /// Go on despite a checkout that is behind, or mistakes in states
    #[arg(long)]
    force: bool,
}

impl Scope {
    pub(super) fn of(ids: &[NodeId]) -> Self {
        let ids: Vec<&str> = ids.iter().map(NodeId::as_str).collect();
        Self { target: Some(format!("L@{}", ids.join(","))), ..Self::default() }
    }
}

#[derive(clap::Args)]
pub struct PublishArgs {
    #[command(flatten)]
    scope: Scope,
    /// Say why, for `fleetd history` [default: the commit's subject]
    #[arg(short, long)]
    message: Option<String>,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// Say why, for `fleetd history` [default: the commit's subject]
    #[arg(short, long)]
    message: Option<String>,
    #[command(flatten)]
    confirm: ConfirmFlags,
    #[command(flatten)]
    rollout: ChangeFlags,
    /// Restart the VMs whose changes wait for that, one at a time unless --batch is given
    #[arg(long)]
    reboot: bool,
    /// Destroy the VMs and disks that have left the files, without asking
    #[arg(long)]
    allow_destroy: bool,
    /// Do what `fleetd plan --save` showed, or nothing if that is stale
    #[arg(long, value_name = "FILE", conflicts_with_all = ["target", "site", "force", "reboot"])]
    plan: Option<PathBuf>,
}

/// Whether changes that lose data need a question of their own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DataLoss {
    Ask,
    /// Each VM's name must be typed, or nothing is done.
    AskByName,
    Allowed,
}

/// Uploads the fleet directory, and describes it as a change.
pub(super) async fn send_directory(context: &Context, client: &Client, scope: Scope) -> Result<Change> {
    if !scope.force {
        git::refuse_if_behind(client, Repository::at(&context.fleet_root()?).as_ref()).await?;
    }
    send_even_if_behind(context, client, scope).await
}

/// A pull request that is behind the main branch can still be reviewed.
pub(super) async fn send_even_if_behind(context: &Context, client: &Client, scope: Scope) -> Result<Change> {
    let directory = context.fleet_directory()?;
    let repository = Repository::at(&directory.root);
    let mut change = Change::of(client.upload(&directory).await?);
    change.drop_vars = context.overrides.drop_vars.clone();
    change.other_fleet = context.other_fleet;
    if let Some(repository) = &repository
        && let Some(commit) = repository.head()
    {
        change.commit = Some(commit);
        change.checkout = Some(repository.checkout());
        change.modified = repository.is_modified();
        change.message = repository.subject().map(|subject| abridge(&subject, SUBJECT_LENGTH).into());
    }
    Ok(Change { target: scope.target, site: scope.site, force: scope.force, ..change })
}

pub async fn publish(context: &Context, args: PublishArgs) -> Result<()> {
    let client = context.client()?;
    let mut change = send_directory(context, &client, args.scope).await?;
    change.message = args.message.or(change.message);
    let published = client.call(routes::PUBLISH, &change).await?;
    output::diagnostics(&published.warnings);
    context.out.print(&published, |Published { revision, machines, .. }| {
        format!(
            "Published revision {revision} to {}. Each applies it in its next run: at boot, on `fleetd apply`, or by a schedule.",
            counted(machines.len(), "machine")
        )
    });
    Ok(())
}

pub async fn apply(context: &Context, args: Args) -> Result<()> {
    let client = context.client()?;
    let options = args.rollout.options();
    let (mut change, plan) = match &args.plan {
        Some(saved) => plan::load(context, &client, saved, options).await?,
        None => {
            let mut change = send_directory(context, &client, args.scope).await?;
            change.vm_options.reboot = args.reboot;
            change.options = options;
            let plan = plan::make(&client, &change).await?;
            (change, plan)
        }
    };
    change.message = args.message.or(change.message);
    let confirm = ConfirmFlags { yes: args.confirm.yes || args.plan.is_some(), ..args.confirm };
    let data_loss = if args.allow_destroy { DataLoss::Allowed } else { DataLoss::Ask };
    carry_out(context, &client, change, plan, confirm, data_loss).await
}

/// Applies the fleet directory to these machines, for a command that has already asked about its own part.
/// States that would change too take a question of their own.
pub(super) async fn these(context: &Context, client: &Client, ids: &[NodeId], confirm: ConfirmFlags) -> Result<()> {
    let change = send_directory(context, client, Scope::of(ids)).await?;
    let plan = plan::make(client, &change).await?;
    let yes = confirm.yes || !plan.changes_software();
    carry_out(context, client, change, plan, ConfirmFlags { yes, ..confirm }, DataLoss::Ask).await
}

/// Shows the plan, asks, starts its rollout and follows it, and then runs the playbooks.
pub(super) async fn carry_out(
    context: &Context,
    client: &Client,
    change: Change,
    plan: Plan,
    confirm: ConfirmFlags,
    data_loss: DataLoss,
) -> Result<()> {
    carry_out_by(routes::APPLY, context, client, change, plan, confirm, data_loss).await
}

/// `route` is the one that starts the rollout.
pub(super) async fn carry_out_by(
    route: Endpoint<Json<ApplyRequest>, Json<Published>>,
    context: &Context,
    client: &Client,
    change: Change,
    plan: Plan,
    confirm: ConfirmFlags,
    data_loss: DataLoss,
) -> Result<()> {
    context.out.preview(&output::plan::text(&plan));
    if !plan.playbooks.is_empty() {
        play::require_ansible()?;
    }
    let changes_nothing = plan.is_empty() && plan.overtakes.is_empty();
    terminal::confirm("Apply this?", confirm.yes || changes_nothing)?;
    let batch = change.options.batch;
    let mut request = ApplyRequest::of(change, &plan);
    request.destroy = confirm_data_loss(&plan, confirm.yes, data_loss)?;

    let Published { revision, rollout, spared, blocked, .. } = client.call(route, &request).await?;
    for (site, reason) in &blocked {
        output::progress(&format!("error: the site {site} is left alone: {reason}"));
    }
    let id = rollout.context("the server started no rollout; see `fleetd rollout list`")?;
    let timeout = confirm.wait.timeout;
    let progress = watch::rollout::follow(client, id, Some(&plan), timeout).await?;

    let mut summary = Summary::of(&progress, is_missed);
    for vm in plan.vms.iter().filter(|vm| vm.unknown || blocked.contains_key(&vm.site)) {
        summary.mark_not_ready(&vm.id);
    }
    let mut failed_playbooks = Vec::new();
    if progress.is_over() {
        failed_playbooks = run_playbooks(context, client, &plan, &summary, batch, timeout).await?;
    } else if !plan.playbooks.is_empty() {
        output::progress("No playbook has run; the next `fleetd apply` runs them.");
    }
    for id in &failed_playbooks {
        summary.mark_not_ready(id);
    }

    let result = json!({
        "revision": revision,
        "plan": plan,
        "machines": progress.machines(),
        "spared": spared,
        "blocked": blocked,
        "failed_playbooks": failed_playbooks,
        "rollout": progress.details,
    });
    context.out.print(&result, |_| summary.text(revision, count_destroyed(&plan, &progress)));
    if !spared.is_empty() {
        output::progress(&output::plan::left_undone(&plan, &spared));
    }
    exit::unless(summary.succeeded() && spared.is_empty() && blocked.is_empty() && !plan.left_out)
}

/// The VMs that may lose data: all of those in the plan, or none. `-y` alone never allows it.
fn confirm_data_loss(plan: &Plan, assume_yes: bool, data_loss: DataLoss) -> Result<Vec<NodeId>> {
    let losing: Vec<NodeId> = plan.vms.iter().filter(|vm| vm.is_destructive()).map(|vm| vm.id.clone()).collect();
    if losing.is_empty() || data_loss == DataLoss::Allowed {
        return Ok(losing);
    }
    if data_loss == DataLoss::AskByName {
        for id in &losing {
            if !terminal::is_confirmed_by(id.as_str(), &format!("This erases every disk of {id}."))? {
                bail!("nothing was changed");
            }
        }
        return Ok(losing);
    }
    let warning = format!("This loses data on {}.", names(&losing));
    let is_confirmed = !assume_yes && terminal::is_confirmed_by("destroy", &warning)?;
    Ok(if is_confirmed { losing } else { Vec::new() })
}

/// A host that has never joined is not this command's to wait for.
fn is_missed(machine: &MachineStatus) -> bool {
    let is_expected = machine.vm.is_some() || machine.key == Some(KeyState::Accepted);
    is_expected && !matches!(machine.stage, Stage::Ready | Stage::Stopped)
}

/// Runs them on the machines that are ready, and returns those on which they failed.
async fn run_playbooks(
    context: &Context,
    client: &Client,
    plan: &Plan,
    summary: &Summary,
    batch: Option<Batch>,
    timeout: Duration,
) -> Result<Vec<NodeId>> {
    let due: Vec<_> = plan.playbooks.iter().filter(|due| summary.is_ready(&due.id)).collect();
    if due.is_empty() {
        return Ok(Vec::new());
    }
    let root = context.fleet_root()?;
    // Watching the rollout has caught Ctrl-C, which from then on no longer ends the process by itself.
    tokio::select! {
        failed = play::run(client, &root, &due, batch, timeout) => failed,
        Ok(()) = tokio::signal::ctrl_c() => bail!("the playbooks were interrupted; the next `fleetd apply` runs the rest"),
    }
}

fn count_destroyed(plan: &Plan, progress: &Progress) -> usize {
    let is_gone = |id: &NodeId| {
        let is_done = progress.details.machines.iter().any(|it| it.id == *id && it.state == MemberState::Done);
        is_done && progress.statuses.get(id).is_none_or(|status| status.vm.is_none())
    };
    plan.vms.iter().filter(|vm| vm.operation == Some(Operation::Destroy) && is_gone(&vm.id)).count()
}
