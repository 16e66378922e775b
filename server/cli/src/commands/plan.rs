//! `fleetd plan`, and the plans that it saves for `apply`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetd_daemon::api::{Change, Info, Outcome, Plan, RolloutId, RolloutKind, RolloutOptions, routes};
use fleetd_shared::digest::Digest;
use fleetd_shared::{fs, limits};
use serde::{Deserialize, Serialize};

use super::apply::{Scope, send_directory, send_even_if_behind};
use super::flags::ChangeFlags;
use crate::client::Client;
use crate::exit::{self, bad_input};
use crate::output::{Format, markdown};
use crate::{Context, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    rollout: ChangeFlags,
    /// Compare with each machine's present revision by its stored grains, and ask no machine or hypervisor
    #[arg(long, conflicts_with_all = ["reboot", "save", "batch", "settle", "deadline", "on_failure"])]
    offline: bool,
    /// Plan the restarts that changes wait for
    #[arg(long)]
    reboot: bool,
    /// Exit with 3 if anything differs from the files
    #[arg(long)]
    check: bool,
    /// Save the plan, for `fleetd apply --plan FILE`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

/// All that a plan rested on. It holds no secret.
#[derive(Serialize, Deserialize)]
struct Saved {
    fleet_id: String,
    revision: Option<u64>,
    #[serde(alias = "rollout")]
    change: Change,
    digest: Digest,
    /// 0.1.0 did not save this.
    parent: Option<u64>,
    /// Only to tell who has changed the fleet since.
    last_rollout: Option<RolloutId>,
}

pub(super) async fn make(client: &Client, change: &Change) -> Result<Plan> {
    let plan = client.call(routes::PLAN, change).await?;
    output::diagnostics(&plan.warnings);
    Ok(plan)
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    if args.offline {
        return run_offline(context, args).await.inspect_err(|error| say_in_markdown(context.out, error));
    }
    if context.out == Format::Markdown {
        return Err(bad_input("only an offline plan comes as Markdown; add --offline"));
    }
    let client = context.client()?;
    let mut change = send_directory(context, &client, args.scope).await?;
    change.vm_options.reboot = args.reboot;
    change.options = args.rollout.options();
    let info = client.call(routes::INFO, ()).await?;
    let plan = make(&client, &change).await?;
    if let Some(published) =
        info.revision.as_ref().filter(|revision| revision.snapshot != change.snapshot && info.caller.scope.is_none())
    {
        output::progress(&format!("note: the working copy differs from revision {}", published.number));
    }
    context.out.print(&plan, output::plan::text);
    if let Some(path) = args.save {
        save(&client, &path, info, change, &plan).await?;
    }

    let dry_runs_succeeded = plan.states.values().all(|run| run.succeeded() || matches!(run, Outcome::Skipped(_)));
    let every_vm_was_seen = !plan.left_out && plan.vms.iter().all(|vm| !vm.unknown);
    exit::unless(dry_runs_succeeded && every_vm_was_seen)?;
    let differs = !plan.is_empty() || plan.vms.iter().any(|vm| !vm.changes.is_empty());
    if args.check && differs { Err(exit::differences()) } else { Ok(()) }
}

async fn run_offline(context: &Context, args: Args) -> Result<()> {
    let client = context.client()?;
    let change = send_even_if_behind(context, &client, args.scope).await?;
    let plan = client.call(routes::PLAN_OFFLINE, &change).await?;
    output::diagnostics(&plan.warnings);
    context.out.print(&plan, if context.out == Format::Markdown { markdown::plan } else { output::offline::text });
    exit::unless(plan.failed.is_empty())?;
    if args.check && !plan.changed.is_empty() { Err(exit::differences()) } else { Ok(()) }
}

/// A pipeline posts what is on stdout, and a pull request's author needs to see the mistakes most of all.
fn say_in_markdown(format: Format, error: &anyhow::Error) {
    if format == Format::Markdown && !exit::is_shown(error) {
        output::data(&markdown::refusal(&format!("{error:#}")));
    }
}

async fn save(client: &Client, path: &Path, info: Info, mut change: Change, plan: &Plan) -> Result<()> {
    // When the plan is made again, each VM must go to the node that was shown.
    change.vm_options.nodes = plan.chosen_nodes();
    let saved = Saved {
        fleet_id: info.fleet_id,
        revision: info.revision.map(|revision| revision.number),
        change,
        digest: plan.digest,
        parent: Some(plan.parent),
        last_rollout: client.call(routes::ROLLOUTS, ()).await?.last().map(|rollout| rollout.id),
    };
    fs::write_atomic(path, &serde_json::to_vec_pretty(&saved)?, 0o644)?;
    output::progress(&format!("Saved. `fleetd apply --plan {}` does exactly this to the VMs.", path.display()));
    Ok(())
}

/// Makes a saved plan again, and refuses it unless it comes out the same. `options` win over those that were saved.
pub(super) async fn load(
    context: &Context,
    client: &Client,
    path: &Path,
    options: RolloutOptions,
) -> Result<(Change, Plan)> {
    let stale =
        |reason: &str| Err(bad_input(format!("the plan in {} is stale: {reason}; make a new one", path.display())));
    let saved = read(path)?;
    let Some(parent) = saved.parent else { return stale("an earlier version of fleetd made it") };
    let info = client.call(routes::INFO, ()).await?;
    if info.fleet_id != saved.fleet_id {
        return stale("it was made on another server");
    }
    if let Some(newer) = info.revision.filter(|newest| Some(newest.number) != saved.revision) {
        return stale(&format!("{} has since published revision {}", newer.author, newer.number));
    }
    let mut change = saved.change;
    if client.upload(&context.fleet_directory()?).await? != change.snapshot {
        return stale("the fleet's files or variables have changed");
    }

    change.options = RolloutOptions {
        batch: options.batch.or(change.options.batch),
        settle_ms: options.settle_ms.or(change.options.settle_ms),
        deadline_ms: options.deadline_ms.or(change.options.deadline_ms),
        on_failure: options.on_failure.or(change.options.on_failure),
    };
    let plan = make(client, &change).await?;
    if plan.parent != parent {
        return stale(&who_changed_the_fleet(client, saved.last_rollout).await?);
    }
    if plan.digest != saved.digest {
        return stale("the VMs have changed, or other machines match");
    }
    Ok((change, plan))
}

fn read(path: &Path) -> Result<Saved> {
    let bytes = fs::read_limited(path, limits::TEXT)
        .map_err(|error| bad_input(format!("{}; `fleetd plan --save FILE` makes one", fs::at(path, "read", error))))?;
    serde_json::from_slice(&bytes)
        .map_err(|_| bad_input(format!("{} is not a saved plan; make one with `fleetd plan --save`", path.display())))
}

/// For a change that made no new revision, such as a rollback.
async fn who_changed_the_fleet(client: &Client, last_seen: Option<RolloutId>) -> Result<String> {
    let rollouts = client.call(routes::ROLLOUTS, ()).await?;
    let newer = rollouts.iter().rfind(|rollout| Some(rollout.id) > last_seen && rollout.kind.changes_revision());
    let Some((rollout, revision)) = newer.and_then(|rollout| Some((rollout, rollout.revision?))) else {
        return Ok("machines have since been given another revision (see `fleetd audit`)".into());
    };
    let verb = if rollout.kind == RolloutKind::Rollback { "rolled back to" } else { "applied" };
    Ok(format!("{} has since {verb} revision {revision}, in rollout {}", rollout.author, rollout.id))
}
