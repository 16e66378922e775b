//! `fleetd apply` and `publish`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetd_daemon::api::{ApplyRequest, Plan, Published, RevisionInfo, Rollout, Stage, routes};
use fleetd_provision::plan::PlanOptions;
use fleetd_provision::vm::Operation;
use fleetd_shared::job::Batch;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, counted};
use serde_json::json;

use super::plan;
use super::rollout::{self, Moved, Patience, is_unready};
use crate::ansible::play;
use crate::client::Client;
use crate::output::{self, Format};
use crate::{Context, exit, git, terminal};

#[derive(Default, clap::Args)]
pub struct Scope {
    /// A glob, or a compound target like 'T@web and not db-*' [default: every machine]
    target: Option<String>,
    /// Only this site's VMs
    #[arg(long)]
    site: Option<String>,
    /// Go on despite another fleet's name, a checkout that is behind, or mistakes in states
    #[arg(long)]
    force: bool,
}

impl Scope {
    pub(super) fn of(ids: &[NodeId]) -> Self {
        Self { target: Some(rollout::list(ids)), ..Self::default() }
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    consent: Consent,
    /// Move this many machines at a time, like 5 or 10%. After a failure the rest keep their revision
    #[arg(short, long, value_name = "N|N%")]
    batch: Option<Batch>,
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

/// What the operator has agreed to.
#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask before changing things
    #[arg(short, long)]
    pub yes: bool,
    #[command(flatten)]
    pub patience: Patience,
    #[arg(skip)]
    pub batch: Option<Batch>,
    /// Destruction needs no question of its own.
    #[arg(skip)]
    pub destruction_is_asked_for: bool,
}

pub(super) async fn send_directory(
    context: &Context,
    client: &Client,
    Scope { target, site, force }: Scope,
) -> Result<Rollout> {
    let directory = context.fleet_directory()?;
    let commit = commit_of(client, &directory.root, force).await?;
    let snapshot = client.upload(&directory).await?;
    let drop_vars = context.overrides.drop_vars.clone();
    Ok(Rollout { snapshot, target, site, commit, force, options: PlanOptions::default(), drop_vars })
}

/// The checkout's commit, if it is one. One that is behind what was published would undo someone's work.
pub(super) async fn commit_of(client: &Client, root: &Path, force: bool) -> Result<Option<String>> {
    let commit = git::head(root);
    if commit.is_some()
        && !force
        && let Some(RevisionInfo { commit: Some(published), author, .. }) =
            client.call(routes::INFO, ()).await?.revision
        && !git::contains(root, &published)
    {
        let behind = format!("this checkout lacks the commit {published:.12}, which {author} published");
        return Err(exit::bad_input(format!("{behind}; pull first, or pass --force")));
    }
    Ok(commit)
}

pub async fn publish(context: &Context, scope: Scope) -> Result<()> {
    let client = context.client()?;
    let published = client.call(routes::PUBLISH, &send_directory(context, &client, scope).await?).await?;
    output::diagnostics(&published.warnings);
    context.out.print(&published, |Published { revision, machines, .. }| {
        format!(
            "Published revision {revision} to {}. Each applies it at its next boot, or on `fleetd apply`.",
            counted(machines.len(), "machine")
        )
    });
    Ok(())
}

pub async fn apply(context: &Context, args: Args) -> Result<()> {
    let client = context.client()?;
    let (rollout, plan) = match &args.plan {
        Some(saved) => plan::load(context, &client, saved).await?,
        None => {
            let options = PlanOptions { reboot: args.reboot, ..PlanOptions::default() };
            let mut rollout = Rollout { options, ..send_directory(context, &client, args.scope).await? };
            let plan = plan::make(&client, &mut rollout).await?;
            (rollout, plan)
        }
    };
    let yes = args.consent.yes || args.plan.is_some();
    carry_out(
        context,
        &client,
        rollout,
        plan,
        Consent { yes, batch: args.batch, destruction_is_asked_for: args.allow_destroy, ..args.consent },
    )
    .await
}

pub(super) async fn these(context: &Context, client: &Client, ids: &[NodeId], consent: Consent) -> Result<()> {
    let mut rollout = send_directory(context, client, Scope::of(ids)).await?;
    let plan = plan::make(client, &mut rollout).await?;
    carry_out(context, client, rollout, plan, consent).await
}

pub(super) async fn carry_out(
    context: &Context,
    client: &Client,
    rollout: Rollout,
    plan: Plan,
    consent: Consent,
) -> Result<()> {
    let show = if context.out == Format::Json { output::progress } else { output::data };
    show(&output::plan::text(&plan));
    if !plan.playbooks.is_empty() {
        play::require_ansible()?;
    }
    terminal::confirm("Apply this?", consent.yes || plan.is_empty())?;
    let doomed: Vec<NodeId> = plan.vms.iter().filter(|vm| vm.is_destructive()).map(|vm| vm.id.clone()).collect();
    let names = doomed.iter().map(NodeId::as_str).collect::<Vec<_>>().join(", ");
    let question = format!("This loses data on {}.", abridge(&names, 400));
    let destroys = doomed.is_empty()
        || consent.destruction_is_asked_for
        || (!consent.yes && terminal::is_confirmed_by("destroy", &question)?);
    let (destroy, spared) = if destroys { (doomed, Vec::new()) } else { (Vec::new(), doomed) };

    let request = ApplyRequest { rollout, plan: plan.digest, destroy, newest: None };
    let Moved { revision, machines, blocked } =
        rollout::run(client, request, &plan, consent.batch, consent.patience.timeout).await?;
    let mut unready: BTreeSet<&NodeId> =
        machines.iter().filter(|machine| is_unready(machine)).map(|machine| &machine.id).collect();
    unready.extend(plan.vms.iter().filter(|vm| vm.unknown || blocked.contains_key(&vm.site)).map(|vm| &vm.id));
    let is_ready = |id: &NodeId| machines.iter().any(|machine| machine.id == *id && machine.stage == Stage::Ready);
    let due: Vec<_> = plan.playbooks.iter().filter(|due| is_ready(&due.id) && !unready.contains(&due.id)).collect();
    let unplayed = play::run(client, &context.fleet_root()?, &due, consent.patience.timeout).await?;
    unready.extend(&unplayed);
    let ready = machines.iter().filter(|machine| machine.stage == Stage::Ready && !unready.contains(&machine.id));
    let (changed, ready) =
        (ready.clone().filter_map(|machine| machine.last_run.as_ref()).map(|run| run.changed).sum(), ready.count());

    context.out.print(
        &json!({"revision": revision, "plan": plan, "machines": machines, "spared": spared, "blocked": blocked, "failed_playbooks": unplayed}),
        |_| {
            let rest = if unready.is_empty() {
                String::new()
            } else {
                format!("; {} not ready (see `fleetd status`)", unready.len())
            };
            let is_gone = |id: &NodeId| !spared.contains(id) && !unready.contains(id);
            let gone = plan.vms.iter().filter(|vm| vm.operation == Some(Operation::Destroy) && is_gone(&vm.id)).count();
            let gone = if gone > 0 { format!(", {} destroyed", counted(gone, "VM")) } else { String::new() };
            format!(
                "Revision {revision}: {} ready, {} changed{gone}{rest}.",
                counted(ready, "machine"),
                counted(changed, "state")
            )
        },
    );
    if !destroys {
        output::progress(&format!(
            "Nothing was destroyed on {}; confirm that at a terminal, or pass --allow-destroy.",
            abridge(&names, 400)
        ));
    }
    exit::unless(unready.is_empty() && destroys && blocked.is_empty() && !plan.left_out)
}
