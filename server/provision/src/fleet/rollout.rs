//! `rollout:` and `after:`, which say how a change reaches a machine.

use std::time::Duration;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::job::Batch;
use fleetd_shared::limits;
use fleetd_shared::units::{parse_duration, show_duration};
use fleetd_shared::yaml::Node;

use super::layers::Layers;

pub(super) const FIELDS: &[&str] = &["batch", "settle", "deadline"];

/// How a rollout treats a machine. What is `None` is left to the rollout's flags and defaults.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RolloutPolicy {
    /// How many machines change at once.
    pub batch: Option<Batch>,
    /// How long its checks must stay out of critical after a change.
    pub settle: Option<Duration>,
    /// How long it has to become well, before it counts as failed.
    pub deadline: Option<Duration>,
}

impl RolloutPolicy {
    /// Each key comes from the most specific layer that has it.
    pub(super) fn read(layers: &Layers<'_>) -> Result<Self, Diagnostic> {
        for layer in layers.all("rollout") {
            layer.fields(FIELDS)?;
        }
        let entries = layers.entries("rollout")?;
        let given = |key: &str| entries.iter().find(|(name, _)| name.as_text() == Some(key)).map(|(_, value)| value);

        let batch = given("batch").map(Node::parse).transpose()?;
        let settle = given("settle").map(waiting_time).transpose()?;
        let deadline = given("deadline").map(|node| deadline(node, settle)).transpose()?;
        Ok(Self { batch, settle, deadline })
    }
}

/// The targets of every layer's `after`. Only the server can match them, so they keep their places for its errors.
pub(super) fn after(layers: &Layers<'_>) -> Result<Vec<Node>, Diagnostic> {
    let mut targets = Vec::new();
    for target in layers.items("after") {
        if target.text()?.is_empty() {
            return Err(target.error("this target is empty").hint("name the machines that go first, like T@db"));
        }
        targets.push(target.clone());
    }
    Ok(targets)
}

fn waiting_time(node: &Node) -> Result<Duration, Diagnostic> {
    let time = node.read(parse_duration)?;
    if time > limits::ROLLOUT_WAIT {
        let limit = show_duration(limits::ROLLOUT_WAIT);
        return Err(node.error(format!("this time is over the limit of {limit}")).hint("shorten it"));
    }
    Ok(time)
}

fn deadline(node: &Node, settle: Option<Duration>) -> Result<Duration, Diagnostic> {
    let deadline = waiting_time(node)?;
    if deadline.is_zero() {
        return Err(node.error("no machine can meet a deadline of zero").hint("give it some time, like 5m"));
    }
    if let Some(settle) = settle.filter(|settle| *settle >= deadline) {
        let cause = format!("this deadline passes before a machine has settled for {}", show_duration(settle));
        return Err(node.error(cause).hint("make `deadline` longer than `settle`"));
    }
    Ok(deadline)
}
