//! Every guest of a node with what it needs, and what the other nodes have.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::limits;
use serde_json::Value;

use super::super::config::{Config, number, text};
use super::super::ha::HaConfig;
use super::super::listing::{Listing, bytes, kind_of};
use super::super::observe::Located;
use super::super::status::HaState;
use super::super::{Proxmox, migration};
use super::actions::{identify, sid_of};
use crate::node::{ClusterState, Destination, NodeGuest, NodeHa, NodeSurvey};
use crate::providers::Result;
use crate::vm::VmSpec;

/// What the guests of one node are held against.
struct Surroundings {
    listing: Listing,
    ha: HaConfig,
    replication_jobs: Vec<Value>,
    own: Hardware,
    others: BTreeMap<String, Hardware>,
}

struct Hardware {
    room: Destination,
    /// The node's `cpuinfo`.
    cpu: Value,
}

impl Proxmox {
    pub(super) async fn look_at_node(&self, node: &str, cluster: &ClusterState) -> Result<NodeSurvey> {
        let cannot_pause_ha = self.require_rights(cluster.members.len() > 1).await?;
        let around = self.surroundings(node, cluster).await?;
        let mut guests = Vec::new();
        for (vmid, entry) in around.listing.guests.iter().filter(|(_, entry)| entry["node"] == node) {
            let located = self.read_guest(node, *vmid, kind_of(entry), None).await?;
            if located.in_force.get("template") != Some("1") {
                guests.push(self.look_at_guest(&located, &around).await?);
            }
        }
        Ok(NodeSurvey {
            guests,
            destinations: around.others.into_iter().map(|(name, hardware)| (name, hardware.room)).collect(),
            is_backing_up: self.client.is_busy_with(node, &["vzdump"]).await?,
            cannot_pause_ha,
        })
    }

    async fn surroundings(&self, node: &str, cluster: &ClusterState) -> Result<Surroundings> {
        let (listing, mut others) = (self.listing().await?, BTreeMap::new());
        for (name, member) in &cluster.members {
            if name != node && member.is_online && member.ha == NodeHa::Ready {
                others.insert(name.clone(), self.hardware_of(name, &listing).await?);
            }
        }
        Ok(Surroundings {
            ha: self.ha_config().await?,
            replication_jobs: self.client.get_list("cluster/replication".into()).await?,
            own: self.hardware_of(node, &listing).await?,
            others,
            listing,
        })
    }

    /// The listing's figures for memory are too old to count guests that have just arrived.
    async fn hardware_of(&self, node: &str, listing: &Listing) -> Result<Hardware> {
        let mut status = self.client.get(&format!("nodes/{node}/status")).await?;
        let bridges = self.client.get_list(format!("nodes/{node}/network?type=any_bridge")).await?;
        let storages = listing.of_type("storage").filter(|it| it["node"] == node && it["status"] == "available");
        let free = |storage: &Value| bytes(&storage["maxdisk"]).saturating_sub(bytes(&storage["disk"]));
        let room = Destination {
            free_memory: bytes(&status["memory"]["total"]).saturating_sub(bytes(&status["memory"]["used"])),
            storages: storages.filter_map(|storage| Some((text(&storage["storage"])?, free(storage)))).collect(),
            bridges: bridges.iter().filter_map(|bridge| text(&bridge["iface"])).collect(),
        };
        Ok(Hardware { room, cpu: status["cpuinfo"].take() })
    }

    async fn look_at_guest(&self, located: &Located, around: &Surroundings) -> Result<NodeGuest> {
        let (config, status) = (&located.in_force, self.status(located).await?);
        let guest = identify(located);
        let is_container = guest.is_container;
        let startup = config.properties("startup").unwrap_or_default();
        let seconds = |key| Some(Duration::from_secs(startup.get(key)?.parse().ok()?).min(limits::SHUTDOWN_TIME));
        let nics: Vec<_> = config.numbered("net").map(|(_, nic)| nic).collect();
        let values = nics.iter().flat_map(|nic| nic.pairs()).map(|(_, value)| value);
        let is_under_ha = status.ha != HaState::Unmanaged;
        let mut seen = NodeGuest {
            is_running: status.is_running,
            is_paused: status.is_paused,
            // A guest that hibernates keeps this lock for as long as it is off.
            lock: config.get("lock").filter(|lock| *lock != "suspended").map(String::from),
            hindrance: ha_hindrance(status.is_running, status.ha),
            carries_server: false,
            tags: config.tags(),
            macs: values
                .filter(|value| value.len() == 17 && value.split(':').count() == 6)
                .map(str::to_lowercase)
                .collect(),
            memory: config.memory(),
            storages: bytes_to_copy(config, &around.listing),
            bridges: nics.iter().filter_map(|nic| nic.get("bridge")).map(String::from).collect(),
            obstacle: is_container.then(|| "a container cannot migrate while it runs".into()),
            barred_from: barred_nodes(located, around),
            ha: is_under_ha.then(|| around.ha.rules_for(&sid_of(&guest), &around.listing)),
            // The node leaves a guest that HA manages to HA.
            starts_with_node: config.get("onboot") == Some("1") && !is_under_ha,
            start_order: startup.main("order").and_then(|order| order.parse().ok()),
            start_delay: seconds("up").unwrap_or_default(),
            shutdown_time: seconds("down")
                .filter(|time| !time.is_zero())
                .unwrap_or(VmSpec::default().time_to_shut_down()),
            guest,
        };
        if seen.is_running && !is_container && seen.lock.is_none() && !around.others.is_empty() {
            seen.obstacle = self.obstacle_to_moving(located, &around.listing).await?;
        }
        Ok(seen)
    }

    async fn obstacle_to_moving(&self, located: &Located, listing: &Listing) -> Result<Option<String>> {
        let config = &located.in_force;
        if let Some(obstacle) = migration::obstacles(config, true, listing).into_iter().next() {
            return Ok(Some(obstacle.cause));
        }
        let shared = listing.shared_storages();
        for (slot, drive) in config.volumes().filter(|(_, drive)| drive.medium().is_some()) {
            match drive.storage() {
                None if !drive.is_marked_shared() => return Ok(Some(format!("its {slot} is a device of its node"))),
                Some(storage) if !shared.contains(storage) && drive.volume().contains("base-") => {
                    return Ok(Some("it is a linked clone on its node's own storage".into()));
                }
                _ => {}
            }
        }
        let answer = self.client.get(&format!("{}/migrate", located.path)).await?;
        let bound: Vec<String> = answer["local_resources"].as_array().into_iter().flatten().filter_map(text).collect();
        Ok((!bound.is_empty()).then(|| format!("it uses {} of its node", bound.join(", "))))
    }
}

fn ha_hindrance(is_running: bool, state: HaState) -> Option<Problem> {
    match (state, is_running) {
        (HaState::Unmanaged, _) | (HaState::Started, true) | (HaState::Stopped | HaState::Error, false) => None,
        _ => Some(Problem::new("HA is busy with it, or has given up on it").next("see `ha-manager status`")),
    }
}

fn bytes_to_copy(config: &Config, listing: &Listing) -> BTreeMap<String, u64> {
    let (shared, mut storages) = (listing.shared_storages(), BTreeMap::new());
    for (_, drive) in config.volumes() {
        let Some(storage) = drive.storage() else { continue };
        let size = drive.size().filter(|_| !shared.contains(storage));
        *storages.entry(storage.to_owned()).or_default() += size.map_or(0, |size| size.0);
    }
    storages
}

fn barred_nodes(located: &Located, around: &Surroundings) -> BTreeMap<String, String> {
    let jobs = around.replication_jobs.iter().filter(|job| number(&job["guest"]) == Some(located.vmid));
    let replicas: BTreeSet<String> = jobs.filter_map(|job| text(&job["target"])).collect();
    let objection = |node: &String, hardware: &Hardware| match replicas.is_empty() || replicas.contains(node) {
        true => cpu_objection(&located.in_force, &around.own.cpu, &hardware.cpu),
        false => Some("has no replica of it"),
    };
    around.others.iter().filter_map(|(node, it)| Some((node.clone(), objection(node, it)?.into()))).collect()
}

/// QEMU refuses a move to a processor that lacks what a named type has. With `host` the guest may crash after it.
fn cpu_objection(config: &Config, own: &Value, other: &Value) -> Option<&'static str> {
    let settings = config.settings();
    let has = |flag: &str| other["flags"].as_str().is_some_and(|flags| flags.split(' ').any(|it| it == flag));
    let count = settings.cores.unwrap_or(1).saturating_mul(settings.sockets.unwrap_or(1));
    match settings.cpu.as_deref().unwrap_or_default() {
        _ if number(&other["cpus"]).is_some_and(|cpus| cpus < count) => Some("has too few processors"),
        "host" | "max" if own["model"] != other["model"] => Some("has another processor model"),
        "x86-64-v3" if !has("avx2") => Some("has too old a processor"),
        "x86-64-v4" if !has("avx512f") => Some("has too old a processor"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_vm_moves_only_to_a_processor_that_can_run_it() {
        let own = json!({"model": "EPYC", "cpus": 16, "flags": "aes avx2"});
        let older = json!({"model": "Xeon", "cpus": 8, "flags": "aes"});
        for (config, expected) in [
            (json!({}), None),
            (json!({"cpu": "host,flags=+aes"}), Some("has another processor model")),
            (json!({"cpu": "cputype=x86-64-v3"}), Some("has too old a processor")),
            (json!({"cores": 6, "sockets": 2}), Some("has too few processors")),
        ] {
            assert_eq!(cpu_objection(&Config::new(&config), &own, &older), expected);
            assert_eq!(cpu_objection(&Config::new(&config), &own, &own), None);
        }
    }
}
