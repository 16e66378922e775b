//! The agents that run on a site's own nodes, as a way to be root there.

use async_trait::async_trait;

use super::Result;

/// How a script has ended.
#[derive(Debug)]
pub struct Ended {
    pub code: i64,
    /// With its errors last.
    pub output: String,
}

#[async_trait]
pub trait NodeAgents: Send + Sync {
    async fn has_one_on(&self, node: &str) -> bool;

    /// `input` may hold a token, so nothing of this is put on record.
    async fn run(&self, node: &str, script: &str, input: &str) -> Result<Ended>;
}

impl Ended {
    /// For a script that has failed: the line that it gave as its reason, or else its last.
    pub(super) fn reason(&self) -> String {
        let last = self.output.lines().map(str::trim).rfind(|line| !line.is_empty());
        match last {
            Some(line) => line.trim_start_matches("fleetd: ").into(),
            None => format!("it ended with the code {}", self.code),
        }
    }
}
