//! Waiting for Proxmox's tasks. A request that is answered with one has not succeeded yet.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use fleetd_shared::limits;
use reqwest::Method;
use serde_json::Value;

use super::client::{Client, Parameters, escape, failure};
use crate::providers::{ProviderError, Result, transcript};

tokio::task_local! {
    static WARNING: RefCell<Option<String>>;
}

/// Does the work, and also returns the last warning of its tasks.
pub(super) async fn noting_warnings<T>(work: impl Future<Output = T>) -> (T, Option<String>) {
    WARNING.scope(RefCell::default(), async { (work.await, WARNING.with(RefCell::take)) }).await
}

/// For what went wrong in a step that succeeds all the same.
pub(super) fn warn(warning: String) {
    log::warn!("{warning}");
    let _ = WARNING.try_with(|last| last.replace(Some(warning)));
}

/// What a task's id says about it.
pub(super) struct Task {
    pub node: String,
    /// Like `qmclone`.
    pub kind: String,
    /// The vmid, for a task on a VM.
    pub subject: String,
}

impl Task {
    /// From `UPID:node:pid:pstart:start:kind:subject:user:`.
    fn of(upid: &str) -> Self {
        let part = |index| upid.split(':').nth(index).unwrap_or_default().to_owned();
        Self { node: part(1), kind: part(5), subject: part(6) }
    }

    /// Whether this answer is a task that only files a request with the HA manager.
    pub fn is_ha_request(started: &Value) -> bool {
        Self::of(started.as_str().unwrap_or_default()).kind.starts_with("ha")
    }
}

impl Client {
    /// Makes a request and waits for the task that it starts, if it starts one.
    pub async fn run(&self, method: Method, path: &str, parameters: Parameters<'_>) -> Result<()> {
        self.follow(&self.request(method, path, parameters).await?).await
    }

    pub async fn follow(&self, started: &Value) -> Result<()> {
        self.follow_for(started, limits::PROVIDER_TASK_TIME).await
    }

    pub async fn follow_for(&self, started: &Value, time: Duration) -> Result<()> {
        let Some(upid) = started.as_str() else { return Ok(()) };
        let Task { node, kind, .. } = Task::of(upid);
        let mut poll = Poll::lasting(format!("the task {upid}"), time);
        loop {
            let status = self.get(&format!("nodes/{node}/tasks/{}/status", escape(upid))).await?;
            let ending = status["exitstatus"].as_str().filter(|_| status["status"] == "stopped");
            ending.into_iter().for_each(|ending| transcript::note(|| format!("task {kind} on {node}: {ending}")));
            match ending {
                None => poll.pause().await?,
                Some("OK") => return Ok(()),
                Some(warnings) if warnings.starts_with("WARNINGS") => {
                    warn(format!("the Proxmox task {kind} on {node} ended with {warnings}; see its log in Proxmox"));
                    return Ok(());
                }
                Some(error) => {
                    let cause = if kind.ends_with("migrate") && !kind.starts_with("ha") {
                        self.errors_in_log(&node, upid).await
                    } else {
                        String::new()
                    };
                    return Err(failure(format!("the Proxmox task {kind} on {node} failed: {error}{cause}")));
                }
            }
        }
    }

    /// A migration's exit status says only that it has failed.
    async fn errors_in_log(&self, node: &str, upid: &str) -> String {
        let log =
            self.get_list(format!("nodes/{node}/tasks/{}/log?limit=10000", escape(upid))).await.unwrap_or_default();
        let lines = log.iter().filter_map(|line| line["t"].as_str()).filter(|line| !line.starts_with("TASK "));
        let errors =
            lines.filter_map(|line| line.find("ERROR: ").or(line.find("can't migrate")).map(|start| &line[start..]));
        errors.take(3).map(|error| format!("; {error}")).collect()
    }

    pub async fn active_tasks(&self, node: &str) -> Result<Vec<Task>> {
        let active = self.get_list(format!("nodes/{node}/tasks?source=active&limit=1000")).await?;
        Ok(active.iter().filter_map(|task| task["upid"].as_str()).map(Task::of).collect())
    }

    /// Whether a task of these kinds is running, as one from before a crash may be.
    pub async fn is_busy_with(&self, node: &str, kinds: &[&str]) -> Result<bool> {
        Ok(self.active_tasks(node).await?.iter().any(|task| kinds.contains(&task.kind.as_str())))
    }

    pub async fn wait_out(&self, node: &str, kinds: &[&str]) -> Result<()> {
        let mut poll = Poll::new(format!("an earlier task on {node}"));
        while self.is_busy_with(node, kinds).await? {
            poll.pause().await?;
        }
        Ok(())
    }
}

/// Waits for something in Proxmox: briskly at first, and not for ever.
pub(super) struct Poll {
    what: String,
    pause: Duration,
    started: Instant,
    time: Duration,
}

impl Poll {
    pub fn new(what: String) -> Self {
        Self::lasting(what, limits::PROVIDER_TASK_TIME)
    }

    pub fn lasting(what: String, time: Duration) -> Self {
        Self { what, pause: Duration::from_millis(20), started: Instant::now(), time }
    }

    pub async fn pause(&mut self) -> Result<(), ProviderError> {
        if self.started.elapsed() >= self.time {
            let time = fleetd_shared::units::show_duration(self.time);
            return Err(ProviderError::Failed(format!(
                "{} did not end within {time}; look at it in Proxmox",
                self.what
            )));
        }
        tokio::time::sleep(self.pause).await;
        self.pause = self.pause.mul_f32(1.5).min(Duration::from_secs(2));
        Ok(())
    }
}
