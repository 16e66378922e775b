//! Follows machines through their stages, for work that is no rollout: starting, stopping and destroying VMs.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use fleetd_daemon::api::{Liveness, MachineStatus, Stage, Status, StatusQuery, routes};
use fleetd_shared::names::NodeId;
use fleetd_shared::units::show_duration;

use super::key_offer::KeyOffer;
use super::{ask_until_answered, pause_between_polls};
use crate::client::Client;
use crate::output::stages::{StageLine, StageLines};

/// A machine that is offline may be booting, or finding a restarted server.
const OFFLINE_GRACE: Duration = Duration::from_secs(120);
/// For an agent that is up, and only has to dial again.
const RELINK_TIME: Duration = Duration::from_secs(20);

pub(super) async fn fetch_status(client: &Client, lines: &StageLines, after: Option<u64>) -> Result<Status> {
    let ask = async |after| client.call(routes::STATUS, &StatusQuery { target: None, after }).await;
    ask_until_answered(lines, after, ask).await
}

pub struct Follower<'a> {
    client: &'a Client,
    ids: BTreeSet<NodeId>,
    version: Option<u64>,
    pub lines: StageLines,
}

impl<'a> Follower<'a> {
    pub fn new(client: &'a Client, ids: impl IntoIterator<Item = NodeId>) -> Self {
        Self { client, ids: ids.into_iter().collect(), version: None, lines: StageLines::new() }
    }

    /// Waits a moment for a change. `is_worth_a_line` picks the machines whose new stage is shown.
    pub async fn next(&mut self, is_worth_a_line: impl Fn(&MachineStatus) -> bool) -> Result<Vec<MachineStatus>> {
        if self.version.is_some() {
            pause_between_polls(self.ids.len()).await;
        }
        let Status { version, mut machines } = fetch_status(self.client, &self.lines, self.version).await?;
        self.version = Some(version);
        machines.retain(|machine| self.ids.contains(&machine.id));

        self.lines.align(&self.ids);
        for machine in machines.iter().filter(|machine| is_worth_a_line(machine)) {
            self.lines.show(&machine.id, StageLine::of(machine));
        }
        self.lines.count(machines.iter().map(|machine| machine.stage));
        Ok(machines)
    }
}

/// Follows one machine until it is no longer on its way. The answer is empty if the machine has gone.
pub async fn wait_for(client: &Client, id: NodeId, timeout: Duration) -> Result<Vec<MachineStatus>> {
    let mut follower = Follower::new(client, [id]);
    let mut offer = KeyOffer::default();
    let mut last_online = Instant::now();
    loop {
        let machines = follower.next(|_| true).await?;
        let Some(machine) = machines.first() else { return Ok(machines) };
        if machine.stage != Stage::Offline {
            last_online = Instant::now();
        }
        let is_on_its_way = match machine.stage {
            Stage::Cloning | Stage::Configuring | Stage::Booting | Stage::Applying | Stage::Destroying => true,
            Stage::WaitingForKey => machine.vm.is_some(),
            Stage::Offline => last_online.elapsed() < OFFLINE_GRACE,
            Stage::Declared | Stage::Ready | Stage::Failed | Stage::Refused | Stage::Stopped => false,
        };
        if !is_on_its_way {
            return Ok(machines);
        }
        if follower.lines.elapsed() >= timeout {
            let waited = show_duration(timeout);
            follower.lines.say(&format!("Stopped waiting after {waited}. The server carries on with:"));
            follower.lines.say(&format!("  {}  {}", machine.id, StageLine::of(machine).in_one_line()));
            return Ok(machines);
        }
        offer.update(client, &follower.lines, [machine]).await?;
    }
}

/// Follows one machine until its VM's operation has ended, whatever its agent does. `None` if time ran out.
pub async fn wait_for_operation(client: &Client, id: NodeId, timeout: Duration) -> Result<Option<MachineStatus>> {
    let mut follower = Follower::new(client, [id]);
    while follower.lines.elapsed() < timeout {
        let is_under_way = |machine: &MachineStatus| machine.stage == Stage::Configuring;
        let machine = follower.next(is_under_way).await?.pop();
        if !machine.as_ref().is_some_and(is_under_way) {
            return Ok(machine);
        }
    }
    Ok(None)
}

pub async fn is_linked(client: &Client, id: &NodeId) -> Result<bool> {
    let status = client.call(routes::STATUS, &StatusQuery::default()).await?;
    Ok(status.machines.iter().any(|machine| machine.id == *id && has_link(machine)))
}

/// Waits a short while, in silence. It is no error if the machine stays away.
pub async fn wait_for_link(client: &Client, id: &NodeId) -> Result<()> {
    let mut follower = Follower::new(client, [id.clone()]);
    while follower.lines.elapsed() < RELINK_TIME {
        if follower.next(|_| false).await?.iter().any(has_link) {
            break;
        }
    }
    Ok(())
}

fn has_link(machine: &MachineStatus) -> bool {
    machine.agent == Some(Liveness::Alive)
}
