//! `fleetd plan`, `apply` and `publish`.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::{
    ApplyRequest, Info, KeyAction, KeyInfo, KeyState, MachineStatus, Outcome, Plan, Published, RevisionInfo, Rollout,
    Stage,
};
use fleetd_shared::job::Batch;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::counted;
use fleetd_shared::units::{parse_duration, show_duration};
use serde_json::json;

use super::keys;
use crate::client::Client;
use crate::output::stages::{Follower, describe};
use crate::output::{self, Format};
use crate::{Context, exit, git, terminal};

/// A machine that was there for the plan may be rebooting, or finding a restarted server.
const OFFLINE_GRACE: Duration = Duration::from_secs(120);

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

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// Do not ask before changing things
    #[arg(short, long)]
    yes: bool,
    /// Stop waiting after this long; the server carries on
    #[arg(long, default_value = "30m", value_parser = parse_duration)]
    timeout: Duration,
    /// Move this many machines at a time, like 5 or 10%. After a failure the rest keep their revision
    #[arg(short, long, value_name = "N|N%")]
    batch: Option<Batch>,
}

pub(super) async fn send_directory(
    context: &Context,
    client: &Client,
    Scope { target, site, force }: Scope,
) -> Result<Rollout> {
    let directory = context.fleet_directory()?;
    let commit = commit_of(client, &directory.root, force).await?;
    Ok(Rollout { snapshot: client.upload(&directory).await?, target, site, commit, force })
}

/// The checkout's commit, if it is one. One that is behind what was published would undo someone's work.
pub(super) async fn commit_of(client: &Client, root: &Path, force: bool) -> Result<Option<String>> {
    let commit = git::head(root);
    if commit.is_some()
        && !force
        && let Some(RevisionInfo { commit: Some(published), author, .. }) =
            client.get::<Info>("/v1/info").await?.revision
        && !git::contains(root, &published)
    {
        let behind = format!("this checkout lacks the commit {published:.12}, which {author} published");
        return Err(exit::bad_input(format!("{behind}; pull first, or pass --force")));
    }
    Ok(commit)
}

pub async fn plan(context: &Context, scope: Scope) -> Result<()> {
    let client = context.client()?;
    let rollout = send_directory(context, &client, scope).await?;
    let plan: Plan = client.post("/v1/plan", &rollout).await?;
    output::diagnostics(&plan.warnings);
    if let Some(published) =
        client.get::<Info>("/v1/info").await?.revision.filter(|revision| revision.snapshot != rollout.snapshot)
    {
        output::progress(&format!("note: the working copy differs from revision {}", published.number));
    }
    context.out.print(&plan, output::plan::text);
    exit::unless(plan.states.values().all(Outcome::succeeded) && plan.vms.iter().all(|vm| !vm.unknown))
}

pub async fn publish(context: &Context, scope: Scope) -> Result<()> {
    let client = context.client()?;
    let published: Published = client.post("/v1/publish", &send_directory(context, &client, scope).await?).await?;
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
    let rollout = send_directory(context, &client, args.scope).await?;
    let plan: Plan = client.post("/v1/plan", &rollout).await?;
    output::diagnostics(&plan.warnings);
    let show = if context.out == Format::Json { output::progress } else { output::data };
    show(&output::plan::text(&plan));
    terminal::confirm("Apply this?", args.yes || output::plan::is_empty(&plan))?;

    let (revision, machines) = match args.batch.filter(|_| !plan.machines.is_empty()) {
        Some(batch) => in_batches(&client, rollout, &plan, batch, args.timeout).await?,
        None => move_and_wait(&client, ApplyRequest { rollout, plan: plan.digest }, &plan, args.timeout).await?,
    };
    let mut unready: BTreeSet<&NodeId> =
        machines.iter().filter(|machine| is_unready(machine)).map(|machine| &machine.id).collect();
    unready.extend(plan.vms.iter().filter(|vm| vm.unknown).map(|vm| &vm.id));
    let ready = machines.iter().filter(|machine| machine.stage == Stage::Ready && !unready.contains(&machine.id));
    let (changed, ready) =
        (ready.clone().filter_map(|machine| machine.last_run.as_ref()).map(|run| run.changed).sum(), ready.count());

    context.out.print(&json!({"revision": revision, "plan": plan, "machines": machines}), |_| {
        let rest = if unready.is_empty() {
            String::new()
        } else {
            format!("; {} not ready (see `fleetd status`)", unready.len())
        };
        format!(
            "Revision {revision}: {} ready, {} changed{rest}.",
            counted(ready, "machine"),
            counted(changed, "state")
        )
    });
    exit::unless(unready.is_empty())
}

/// A host that has never joined is not this command's to wait for.
fn is_unready(machine: &MachineStatus) -> bool {
    machine.stage != Stage::Ready && (machine.vm.is_some() || machine.key == Some(KeyState::Accepted))
}

fn was_offline(plan: &Plan, id: &NodeId) -> bool {
    matches!(plan.states.get(id), Some(Outcome::NoAnswer(_)))
}

async fn move_and_wait(
    client: &Client,
    request: ApplyRequest,
    plan: &Plan,
    timeout: Duration,
) -> Result<(u64, Vec<MachineStatus>)> {
    let Published { revision, machines, .. } = client.post("/v1/apply", &request).await?;
    Ok((revision, wait(client, machines, plan, timeout).await?))
}

/// Each batch is an apply of its own, so a rollout that is cut short leaves the rest of the fleet as it was.
/// Machines that are offline go last, because nobody would see them fail.
async fn in_batches(
    client: &Client,
    rollout: Rollout,
    plan: &Plan,
    batch: Batch,
    timeout: Duration,
) -> Result<(u64, Vec<MachineStatus>)> {
    let (offline, online): (Vec<&NodeId>, Vec<&NodeId>) = plan.machines.iter().partition(|id| was_offline(plan, id));
    let (mut revision, mut done) = (0, Vec::new());
    for ids in online.chunks(batch.of(plan.machines.len())).chain([&offline[..]]).filter(|ids| !ids.is_empty()) {
        let names = ids.iter().map(|id| id.as_str()).collect::<Vec<_>>().join(",");
        output::progress(&format!("Batch: {}", fleetd_shared::text::abridge(&names, 100)));
        let request = ApplyRequest {
            rollout: Rollout { target: Some(format!("L@{names}")), ..rollout.clone() },
            plan: Plan::digest_of(plan.vms.iter().filter(|vm| ids.contains(&&vm.id))),
        };
        let machines;
        (revision, machines) = move_and_wait(client, request, plan, timeout).await?;
        let has_failed = machines.iter().any(|machine| is_unready(machine) && !was_offline(plan, &machine.id));
        done.extend(machines);
        if has_failed {
            output::progress(&format!(
                "Stopped after a failure, with {} not moved.",
                counted(plan.machines.len() - done.len(), "machine")
            ));
            return Ok((revision, done));
        }
    }
    if rollout.target.is_none() && rollout.site.is_none() {
        revision = client.post::<Published>("/v1/publish", &rollout).await?.revision;
    }
    Ok((revision, done))
}

/// Follows the machines until none is still on its way.
async fn wait(client: &Client, ids: Vec<NodeId>, plan: &Plan, timeout: Duration) -> Result<Vec<MachineStatus>> {
    let mut follower = Follower::new(client, ids);
    let mut offer = Offer::default();
    let is_worth_a_line = |machine: &MachineStatus| match machine.stage {
        Stage::Applying | Stage::Ready if plan.states.contains_key(&machine.id) => {
            machine.stage == Stage::Ready && machine.last_run.as_ref().is_some_and(|run| run.changed > 0)
        }
        _ => true,
    };
    loop {
        let machines = follower.next(is_worth_a_line).await?;
        let is_on_its_way = |machine: &&MachineStatus| match machine.stage {
            Stage::Cloning | Stage::Configuring | Stage::Booting | Stage::Applying => true,
            Stage::WaitingForKey => machine.vm.is_some(),
            Stage::Offline => !was_offline(plan, &machine.id) && follower.time_in_stage(&machine.id) < OFFLINE_GRACE,
            Stage::Declared | Stage::Ready | Stage::Failed | Stage::Refused | Stage::Destroying => false,
        };
        let waiting: Vec<&MachineStatus> = machines.iter().filter(is_on_its_way).collect();
        if waiting.is_empty() {
            return Ok(machines);
        }
        if follower.elapsed() >= timeout {
            follower.say(&format!("Stopped waiting after {}. The server carries on with:", show_duration(timeout)));
            for machine in waiting {
                let detail = machine.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
                follower.say(&format!("  {}  {}{detail}", machine.id, describe(machine)));
            }
            return Ok(machines);
        }
        if terminal::is_interactive() {
            offer.update(client, &follower, &waiting).await?;
        }
    }
}

/// Offers to accept waiting keys without blocking, so that `fleetd-key` in another terminal works too.
#[derive(Default)]
struct Offer {
    keys: Vec<KeyInfo>,
    answers: Option<std::sync::mpsc::Receiver<String>>,
}

impl Offer {
    async fn update(&mut self, client: &Client, follower: &Follower<'_>, machines: &[&MachineStatus]) -> Result<()> {
        // An answer counts only for the keys that had been shown when it was typed.
        if self.answers.iter().flat_map(|answers| answers.try_iter()).any(|answer| terminal::is_yes(&answer)) {
            let refused = keys::change(client, KeyAction::Accept, &self.keys, false).await?;
            refused.iter().filter_map(|changed| changed.error.as_ref()).for_each(|error| follower.say(error));
        }
        let is_waiting =
            |id: &NodeId| machines.iter().any(|machine| machine.id == *id && machine.stage == Stage::WaitingForKey);
        self.keys.retain(|key| is_waiting(&key.id));
        if machines
            .iter()
            .all(|machine| machine.stage != Stage::WaitingForKey || self.keys.iter().any(|key| key.id == machine.id))
        {
            return Ok(());
        }
        let mut new: Vec<KeyInfo> = client.get("/v1/keys").await?;
        new.retain(|key| {
            key.state == KeyState::Pending && is_waiting(&key.id) && self.keys.iter().all(|shown| shown.id != key.id)
        });
        for (key, proof) in new.into_iter().filter_map(|key| key.proof.clone().map(|proof| (key, proof))) {
            follower.say(&format!(
                "       Its token proves that {} is {proof}. Type y and Enter to accept it here.",
                key.id
            ));
            self.keys.push(key);
            self.answers.get_or_insert_with(|| {
                let (lines, answers) = std::sync::mpsc::sync_channel(1);
                std::thread::spawn(move || {
                    std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| lines.send(line))
                });
                answers
            });
        }
        Ok(())
    }
}
