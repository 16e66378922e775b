//! `fleetd plan`, and the plans that it saves for `apply`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetd_daemon::api::{Info, Outcome, Plan, Rollout, routes};
use fleetd_provision::plan::PlanOptions;
use fleetd_shared::digest::Digest;
use fleetd_shared::{fs, limits};
use serde::{Deserialize, Serialize};

use super::apply::{Scope, send_directory};
use crate::client::Client;
use crate::exit::{self, bad_input};
use crate::{Context, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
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
    rollout: Rollout,
    digest: Digest,
}

/// Makes the plan, and holds the rollout to the nodes that it chose.
pub(super) async fn make(client: &Client, rollout: &mut Rollout) -> Result<Plan> {
    let plan = client.call(routes::PLAN, rollout).await?;
    output::diagnostics(&plan.warnings);
    rollout.options.nodes = plan.chosen_nodes();
    Ok(plan)
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let client = context.client()?;
    let options = PlanOptions { reboot: args.reboot, ..PlanOptions::default() };
    let mut rollout = Rollout { options, ..send_directory(context, &client, args.scope).await? };
    let Info { fleet_id, revision, .. } = client.call(routes::INFO, ()).await?;
    let plan = make(&client, &mut rollout).await?;
    if let Some(published) = revision.as_ref().filter(|revision| revision.snapshot != rollout.snapshot) {
        output::progress(&format!("note: the working copy differs from revision {}", published.number));
    }
    context.out.print(&plan, output::plan::text);
    if let Some(path) = args.save {
        let saved =
            Saved { fleet_id, revision: revision.map(|revision| revision.number), rollout, digest: plan.digest };
        fs::write_atomic(&path, &serde_json::to_vec_pretty(&saved)?, 0o644)?;
        output::progress(&format!("Saved. `fleetd apply --plan {}` does exactly this to the VMs.", path.display()));
    }
    exit::unless(
        plan.states.values().all(|outcome| outcome.succeeded() || matches!(outcome, Outcome::Skipped(_)))
            && plan.vms.iter().all(|vm| !vm.unknown)
            && !plan.left_out,
    )?;
    let differs = !plan.is_empty() || plan.vms.iter().any(|vm| !vm.changes.is_empty());
    if args.check && differs { Err(exit::differences()) } else { Ok(()) }
}

/// Makes a saved plan again, and refuses it unless it comes out the same.
pub(super) async fn load(context: &Context, client: &Client, path: &Path) -> Result<(Rollout, Plan)> {
    let missing = |error| bad_input(format!("{}; `fleetd plan --save FILE` makes one", fs::at(path, "read", error)));
    let bytes = fs::read_limited(path, limits::TEXT).map_err(missing)?;
    let unreadable =
        |_| bad_input(format!("{} is not a saved plan; make one with `fleetd plan --save`", path.display()));
    let Saved { fleet_id, revision, mut rollout, digest } = serde_json::from_slice(&bytes).map_err(unreadable)?;
    let stale =
        |reason: &str| Err(bad_input(format!("the plan in {} is stale: {reason}; make a new one", path.display())));
    let info = client.call(routes::INFO, ()).await?;
    if info.fleet_id != fleet_id {
        return stale("it was made on another server");
    }
    if let Some(newer) = info.revision.filter(|newest| Some(newest.number) != revision) {
        return stale(&format!("{} has since published revision {}", newer.author, newer.number));
    }
    if client.upload(&context.fleet_directory()?).await? != rollout.snapshot {
        return stale("the fleet's files or variables have changed");
    }
    let plan = make(client, &mut rollout).await?;
    if plan.digest == digest { Ok((rollout, plan)) } else { stale("the VMs have changed") }
}
