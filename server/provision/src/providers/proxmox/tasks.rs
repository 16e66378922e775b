//! Waiting for Proxmox's tasks. A request that is answered with one has not succeeded yet.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use fleetd_shared::limits;
use reqwest::Method;
use serde_json::Value;

use super::client::{Client, Parameters, escape, failure};
use crate::providers::{ProviderError, Result};

tokio::task_local! {
    static WARNING: RefCell<Option<String>>;
}

/// Does the work, and also returns the last warning of its tasks.
pub(super) async fn noting_warnings<T>(work: impl Future<Output = T>) -> (T, Option<String>) {
    WARNING.scope(RefCell::default(), async { (work.await, WARNING.with(RefCell::take)) }).await
}

impl Client {
    /// Makes a request and waits for the task that it starts, if it starts one.
    pub async fn run(&self, method: Method, path: &str, parameters: Parameters<'_>) -> Result<()> {
        self.follow(&self.request(method, path, parameters).await?).await
    }

    pub async fn follow(&self, started: &Value) -> Result<()> {
        let Some(upid) = started.as_str() else { return Ok(()) };
        let parts: Vec<&str> = upid.split(':').collect();
        let (node, kind) = (parts.get(1).unwrap_or(&""), parts.get(5).unwrap_or(&""));
        let mut poll = Poll::new(format!("the task {upid}"));
        loop {
            let status = self.get(&format!("nodes/{node}/tasks/{}/status", escape(upid))).await?;
            match status["exitstatus"].as_str().filter(|_| status["status"] == "stopped") {
                None => poll.pause().await?,
                Some("OK") => return Ok(()),
                Some(warnings) if warnings.starts_with("WARNINGS") => {
                    let warning =
                        format!("the Proxmox task {kind} on {node} ended with {warnings}; see its log in Proxmox");
                    log::warn!("{warning}");
                    let _ = WARNING.try_with(|last| last.replace(Some(warning)));
                    return Ok(());
                }
                Some(error) => return Err(failure(format!("the Proxmox task {kind} on {node} failed: {error}"))),
            }
        }
    }

    /// Whether a task of these kinds is running, as one from before a crash may be.
    pub async fn is_busy_with(&self, node: &str, kinds: &[&str]) -> Result<bool> {
        let active = self
            .request(
                Method::GET,
                &format!("nodes/{node}/tasks"),
                &[("source", "active".into()), ("limit", "1000".into())],
            )
            .await?;
        let kind = |task: &Value| Some(task["upid"].as_str()?.split(':').nth(5)?.to_owned());
        Ok(active.as_array().into_iter().flatten().filter_map(kind).any(|kind| kinds.contains(&kind.as_str())))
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
    deadline: Instant,
}

impl Poll {
    pub fn new(what: String) -> Self {
        Self { what, pause: Duration::from_millis(20), deadline: Instant::now() + limits::PROVIDER_TASK_TIME }
    }

    pub async fn pause(&mut self) -> Result<(), ProviderError> {
        if Instant::now() >= self.deadline {
            let time = fleetd_shared::units::show_duration(limits::PROVIDER_TASK_TIME);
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
