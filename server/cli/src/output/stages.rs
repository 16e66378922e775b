//! Follows machines through their stages: a line for each change, and on a terminal a live count beneath.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
pub use fleetd_daemon::api::words::run_text;
use fleetd_daemon::api::{MachineStatus, Stage, Status, StatusQuery, routes};
use fleetd_shared::names::NodeId;
use indicatif::ProgressBar;

use super::{indent, progress, word};
use crate::client::Client;

/// A server that restarts carries on where it stopped, and so do we.
const SERVER_AWAY_TIME: Duration = Duration::from_secs(60);

pub fn describe(machine: &MachineStatus) -> String {
    match (machine.stage, &machine.last_run) {
        (Stage::WaitingForKey, _) => format!("waiting for `fleetd-key accept {}`", machine.id),
        (Stage::Ready, Some(run)) => format!("ready: {}", run_text(run)),
        (stage, _) => word(&stage),
    }
}

pub struct Follower<'a> {
    client: &'a Client,
    ids: BTreeSet<NodeId>,
    /// Each machine's stage, and since when it has been seen in it.
    stages: BTreeMap<NodeId, (Stage, Instant)>,
    version: Option<u64>,
    started: Instant,
    spinner: ProgressBar,
}

impl<'a> Follower<'a> {
    pub fn new(client: &'a Client, ids: impl IntoIterator<Item = NodeId>) -> Self {
        let spinner = ProgressBar::new_spinner();
        spinner.enable_steady_tick(Duration::from_millis(120));
        Self {
            client,
            ids: ids.into_iter().collect(),
            stages: BTreeMap::new(),
            version: None,
            started: Instant::now(),
            spinner,
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn time_in_stage(&self, id: &NodeId) -> Duration {
        self.stages.get(id).map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }

    pub fn say(&self, text: &str) {
        self.spinner.suspend(|| progress(text));
    }

    /// Waits a moment for a change. `is_worth_a_line` picks the machines whose new stage is shown.
    pub async fn next(&mut self, is_worth_a_line: impl Fn(&MachineStatus) -> bool) -> Result<Vec<MachineStatus>> {
        let Status { version, mut machines } = self.fetch().await?;
        self.version = Some(version);
        machines.retain(|machine| self.ids.contains(&machine.id));
        let width = self.ids.iter().map(|id| id.as_str().len()).max().unwrap_or(0);
        let mut counts: BTreeMap<String, usize> = BTreeMap::new();
        for machine in &machines {
            *counts.entry(word(&machine.stage)).or_default() += 1;
            if self.stages.get(&machine.id).is_some_and(|(stage, _)| *stage == machine.stage) {
                continue;
            }
            self.stages.insert(machine.id.clone(), (machine.stage, Instant::now()));
            if is_worth_a_line(machine) {
                let detail = machine.detail.as_deref().filter(|_| machine.stage != Stage::Booting).unwrap_or_default();
                let line = format!(
                    "{:>4}s  {:width$}  {}\n{}",
                    self.elapsed().as_secs(),
                    machine.id,
                    describe(machine),
                    indent(detail, width + 11)
                );
                self.say(line.trim_end());
            }
        }
        self.spinner
            .set_message(counts.iter().map(|(stage, count)| format!("{count} {stage}")).collect::<Vec<_>>().join(", "));
        Ok(machines)
    }

    async fn fetch(&mut self) -> Result<Status> {
        let asked = Instant::now();
        if self.version.is_some() {
            // A large fleet changes all the time, and listing it is not free.
            tokio::time::sleep(Duration::from_micros(100) * self.ids.len() as u32).await;
        }
        loop {
            match self.client.call(routes::STATUS, &StatusQuery { target: None, after: self.version }).await {
                Err(_) if asked.elapsed() < SERVER_AWAY_TIME => {
                    self.spinner.set_message("waiting for the server");
                    self.version = None;
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
                answer => return answer,
            }
        }
    }
}

impl Drop for Follower<'_> {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}
