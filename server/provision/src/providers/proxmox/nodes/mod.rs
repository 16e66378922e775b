//! Emptying a node for its patch or its reboot. Only this acts on guests that do not have the fleet's mark.

mod actions;
mod cluster;
mod rights;
mod survey;

use std::time::Duration;

use async_trait::async_trait;
use fleetd_shared::JsonMap;

use super::Proxmox;
use super::config::text;
use crate::node::{ClusterState, GuestActivity, GuestRef, NodeSurvey};
use crate::providers::{Finding, NodeProvider, Result};

/// A container has its node's kernel.
pub fn looks_like_node(grains: &JsonMap) -> bool {
    let grain = |name: &str| grains.get(name).and_then(|grain| grain.as_str()).unwrap_or_default();
    grain("kernelrelease").ends_with("-pve") && !matches!(grain("virtual"), "container" | "systemd-nspawn")
}

#[async_trait]
impl NodeProvider for Proxmox {
    async fn node_names(&self) -> Result<Vec<String>> {
        Ok(self.client.get_list("nodes".into()).await?.iter().filter_map(|entry| text(&entry["node"])).collect())
    }

    async fn cluster_state(&self, node: &str) -> Result<ClusterState> {
        self.read_cluster(node).await
    }

    async fn survey_node(&self, node: &str, cluster: &ClusterState) -> Result<NodeSurvey> {
        self.look_at_node(node, cluster).await
    }

    async fn activity_of(&self, guest: &GuestRef) -> Result<GuestActivity> {
        let Some(located) = self.locate(guest).await? else { return Ok(GuestActivity::default()) };
        let is_in_backup = located.in_force.get("lock") == Some("backup");
        Ok(GuestActivity { is_running: self.is_running(&located).await?, is_in_backup })
    }

    async fn move_guest(&self, guest: &GuestRef, destination: &str) -> Result<()> {
        let Some(located) = self.locate(guest).await? else { return Ok(()) };
        self.move_to(located, destination).await
    }

    async fn shut_down_guest(&self, guest: &GuestRef, time: Duration) -> Result<()> {
        self.shut_down_any(guest, time).await
    }

    async fn start_guest(&self, guest: &GuestRef) -> Result<()> {
        self.start_any(guest).await
    }

    async fn pause_ha(&self, guest: &GuestRef) -> Result<()> {
        self.change_ha_state(guest, "started", "ignored").await?;
        self.await_release_by_ha(guest).await
    }

    async fn resume_ha(&self, guest: &GuestRef) -> Result<()> {
        self.change_ha_state(guest, "ignored", "started").await
    }

    async fn examine_nodes(&self) -> Vec<Finding> {
        self.examine_rights().await.unwrap_or_else(|error| vec![Finding::of_error("nodes", error)])
    }
}
