//! What agents say about their machines. These are only their claims.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use fleetd_shared::JsonMap;
use fleetd_shared::check::Health;
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use fleetd_shared::service::ServiceReport;
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What an accepted agent last said about its machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Facts {
    /// On its route to the server.
    pub address: IpAddr,
    pub version: String,
    /// JSON text, which takes a tenth of the memory of its parsed form.
    pub grains: String,
    pub report: ServiceReport,
    pub left: bool,
    /// The server's key that it pins.
    pub pinned: Option<Fingerprint>,
    pub twin: Option<Twin>,
    /// When it was last heard on a link that has ended. It is not set if the server ended first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_seen: Option<Timestamp>,
    /// For each check that does not pass, since when it has had its status, by the server's clock.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unwell_since: BTreeMap<String, (Health, Timestamp)>,
}

/// The last time that two running machines were seen to have this one's key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Twin {
    pub seen: Timestamp,
    pub addresses: BTreeSet<IpAddr>,
}

impl Twin {
    pub fn describe(&self, id: &NodeId) -> String {
        let addresses = self.addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" and ");
        format!(
            "two running machines have its key, at {addresses}; on the copy, stop the agent, delete its agent.key and \
             give it another id, then run `fleetd rotate agent-key {id}`"
        )
    }
}

impl Record for Facts {
    type Key = NodeId;
    const TABLE: &'static str = "facts";
}

impl Facts {
    /// Twins take the link from each other every minute or so, for as long as both run.
    pub fn twin(&self) -> Option<&Twin> {
        const QUIET_TIME: Duration = Duration::from_secs(600);
        self.twin.as_ref().filter(|twin| Timestamp::now() < twin.seen + QUIET_TIME)
    }

    /// Brings `unwell_since` up to date with `report`.
    pub fn date_checks(&mut self, now: Timestamp) {
        let earlier = std::mem::take(&mut self.unwell_since);
        for check in self.report.checks.iter().filter(|check| check.status != Health::Passing) {
            // A stale status is no verdict: it neither starts a time, nor ends one.
            let known = earlier.get(&check.id).copied().filter(|(status, _)| check.stale || *status == check.status);
            let dated = known.or((!check.stale).then_some((check.status, now)));
            self.unwell_since.extend(dated.map(|dated| (check.id.clone(), dated)));
        }
    }

    pub fn grains(&self) -> JsonMap {
        serde_json::from_str(&self.grains).unwrap_or_default()
    }
}

fn is_broken(text: &str) -> bool {
    text.contains(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'])
}

pub(crate) fn has_line_break(value: &Value) -> bool {
    match value {
        Value::String(text) => is_broken(text),
        Value::Array(items) => items.iter().any(has_line_break),
        Value::Object(map) => map.iter().any(|(key, value)| is_broken(key) || has_line_break(value)),
        Value::Null | Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Drops each grain that has a line break, with which a machine could write its own YAML into a template's output.
pub(crate) fn without_line_breaks(id: &NodeId, mut grains: JsonMap) -> JsonMap {
    let claimed = grains.len();
    grains.retain(|name, value| !is_broken(name) && !has_line_break(value));
    if grains.len() < claimed {
        log::warn!("{id} sent grains with line breaks, which are ignored");
    }
    grains
}
