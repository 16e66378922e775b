//! Applying the SDN: what else that commits, and how long the nodes take to follow.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::{Cluster, Shared, tasks};

/// Everything that is staged is committed at once. The task only tells each node to reload, and waits for none.
pub(crate) fn apply(shared: &Arc<Shared>, request: &Request) -> Result<Value, Refusal> {
    let mut cluster = shared.cluster();
    cluster.require("/sdn", "SDN.Allocate")?;
    cluster.commit_networks();
    let node = cluster.called_node();
    drop(cluster);
    Ok(tasks::spawn(shared, request, (&node, "reloadnetworkall", ""), |shared| {
        shared.take_time("reloadnetworkall");
        let cluster = &mut *shared.cluster();
        cluster.staged_interfaces.retain(|node, _| cluster.nodes.get(node) != Some(&true));
        Ok(())
    }))
}

impl Cluster {
    /// Whether the node has yet to follow the last change to the SDN.
    pub fn is_reloading(&self, node: &str) -> bool {
        self.networks.reloading.get(node).is_some_and(|looks| *looks > 0)
    }
}

pub(crate) fn zone_content(cluster: &mut Cluster, node: &str, zone: &str) -> Result<Value, Refusal> {
    cluster.require(&format!("/sdn/zones/{zone}"), "SDN.Audit")?;
    let (status, message) = match cluster.failing_reloads.get(node) {
        _ if cluster.is_reloading(node) => {
            ("pending", Some("local sdn network configuration is too old, please reload"))
        }
        Some(message) => ("error", Some(message.as_str())),
        None => ("available", None),
    };
    let vnets = cluster.networks.applied_vnets().filter(|(_, own)| *own == zone);
    let content = vnets.map(|(vnet, _)| json!({"vnet": vnet, "status": status, "statusmsg": message})).collect();
    cluster.networks.reloading.entry(node.into()).and_modify(|looks| *looks = looks.saturating_sub(1));
    Ok(content)
}
