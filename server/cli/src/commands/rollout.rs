//! Moving machines to a revision, in batches or all at once, and following them until they are there.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::{
    ApplyRequest, KeyAction, KeyInfo, KeyState, MachineStatus, Outcome, Plan, Published, Rollout, Stage, routes,
};
use fleetd_provision::vm::Operation;
use fleetd_shared::job::Batch;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, counted};
use fleetd_shared::units::{parse_duration, show_duration};

use super::keys;
use crate::client::Client;
use crate::output::stages::{Follower, describe};
use crate::{output, terminal};

/// A machine that was there for the plan may be rebooting, or finding a restarted server.
const OFFLINE_GRACE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Patience {
    /// Stop waiting after this long; the server carries on
    #[arg(short, long, value_name = "TIME", default_value = "30m", value_parser = parse_duration)]
    pub timeout: Duration,
}

#[derive(Default)]
pub(super) struct Moved {
    pub revision: u64,
    pub machines: Vec<MachineStatus>,
    pub blocked: BTreeMap<String, String>,
}

pub(super) fn list<'a>(ids: impl IntoIterator<Item = &'a NodeId>) -> String {
    format!("L@{}", ids.into_iter().map(NodeId::as_str).collect::<Vec<_>>().join(","))
}

/// A host that has never joined is not this command's to wait for.
pub(super) fn is_unready(machine: &MachineStatus) -> bool {
    !matches!(machine.stage, Stage::Ready | Stage::Stopped)
        && (machine.vm.is_some() || machine.key == Some(KeyState::Accepted))
}

fn was_offline(plan: &Plan, id: &NodeId) -> bool {
    matches!(plan.states.get(id), Some(Outcome::NoAnswer(_) | Outcome::Skipped(_)))
}

/// Machines that are offline go last, because nobody would see them fail. With no size given, only restarts go in turn.
fn batches(plan: &Plan, size: Option<Batch>) -> Vec<Vec<&NodeId>> {
    let restarts = |id: &&NodeId| plan.vms.iter().any(|vm| vm.id == **id && vm.operation == Some(Operation::Reboot));
    let batches: Vec<Vec<&NodeId>> = match size {
        Some(size) => {
            let (offline, online): (Vec<&NodeId>, Vec<&NodeId>) =
                plan.machines.iter().partition(|id| was_offline(plan, id));
            online.chunks(size.of(plan.machines.len()).max(1)).map(Vec::from).chain([offline]).collect()
        }
        None => {
            let (restarted, others): (Vec<&NodeId>, Vec<&NodeId>) = plan.machines.iter().partition(restarts);
            [others].into_iter().chain(restarted.into_iter().map(|id| vec![id])).collect()
        }
    };
    batches.into_iter().filter(|ids| !ids.is_empty()).collect()
}

/// Each batch is an apply of its own, so a rollout that is cut short leaves the rest of the fleet as it was.
pub(super) async fn run(
    client: &Client,
    request: ApplyRequest,
    plan: &Plan,
    size: Option<Batch>,
    timeout: Duration,
) -> Result<Moved> {
    let (batches, mut moved) = (batches(plan, size), Moved::default());
    if batches.len() < 2 {
        moved.add(client, &request, plan, timeout).await?;
        return Ok(moved);
    }
    let ApplyRequest { rollout, destroy, .. } = request;
    for ids in batches {
        let target = list(ids.iter().copied());
        output::progress(&format!("Batch: {}", abridge(target.trim_start_matches("L@"), 100)));
        let digest = Plan::digest_of(plan.vms.iter().filter(|vm| ids.contains(&&vm.id)));
        let request = ApplyRequest {
            rollout: Rollout { target: Some(target), ..rollout.clone() },
            plan: digest,
            destroy: destroy.clone(),
            newest: None,
        };
        moved.add(client, &request, plan, timeout).await?;
        if moved.machines.iter().any(|machine| is_unready(machine) && !was_offline(plan, &machine.id)) {
            let rest = counted(plan.machines.len() - moved.machines.len(), "machine");
            output::progress(&format!("Stopped after a failure, with {rest} not moved."));
            return Ok(moved);
        }
    }
    if rollout.target.is_none() && rollout.site.is_none() {
        moved.revision = client.call(routes::PUBLISH, &rollout).await?.revision;
    }
    Ok(moved)
}

impl Moved {
    async fn add(&mut self, client: &Client, request: &ApplyRequest, plan: &Plan, timeout: Duration) -> Result<()> {
        let Published { revision, machines, blocked, .. } = client.call(routes::APPLY, request).await?;
        blocked
            .iter()
            .for_each(|(site, reason)| output::progress(&format!("error: the site {site} is left alone: {reason}")));
        self.revision = revision;
        self.blocked.extend(blocked);
        self.machines.extend(wait(client, machines, Some(plan), timeout).await?);
        Ok(())
    }
}

/// Follows the machines until none is still on its way.
pub(super) async fn wait(
    client: &Client,
    ids: Vec<NodeId>,
    plan: Option<&Plan>,
    timeout: Duration,
) -> Result<Vec<MachineStatus>> {
    let mut follower = Follower::new(client, ids);
    let mut offer = Offer::default();
    let is_worth_a_line = |machine: &MachineStatus| match machine.stage {
        Stage::Applying | Stage::Ready if plan.is_some_and(|plan| plan.states.contains_key(&machine.id)) => {
            machine.stage == Stage::Ready && machine.last_run.as_ref().is_some_and(|run| run.changed > 0)
        }
        _ => true,
    };
    loop {
        let machines = follower.next(is_worth_a_line).await?;
        let is_on_its_way = |machine: &&MachineStatus| match machine.stage {
            Stage::Cloning | Stage::Configuring | Stage::Booting | Stage::Applying | Stage::Destroying => true,
            Stage::WaitingForKey => machine.vm.is_some(),
            Stage::Offline => {
                plan.is_none_or(|plan| !was_offline(plan, &machine.id))
                    && follower.time_in_stage(&machine.id) < OFFLINE_GRACE
            }
            Stage::Declared | Stage::Ready | Stage::Failed | Stage::Refused | Stage::Stopped => false,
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
        let mut new = client.call(routes::KEYS, ()).await?;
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
