//! SDN zones, vnets and subnets. Writes are only staged, and applying them applies everyone's.

use std::time::Duration;

use reqwest::Method;
use serde_json::Value;

use super::Proxmox;
use super::client::escape;
use super::config::text;
use super::tasks::Poll;
use crate::providers::ProviderError::Failed;
use crate::providers::{OwnNetwork, ProviderError, Result};

/// How long a node may take to reload its network.
const RELOAD_TIME: Duration = Duration::from_secs(300);

/// A zone, a vnet or a subnet, as it would be once all that is staged is applied.
struct Object {
    /// Like `vnets/lab/subnets`.
    collection: String,
    id: String,
    fields: Value,
    is_staged: bool,
}

/// One that we need.
struct Wanted {
    collection: String,
    id: String,
    /// What only creating it takes.
    naming: Vec<(&'static str, String)>,
    settings: Vec<(&'static str, String)>,
}

fn wanted(network: &OwnNetwork) -> Vec<Wanted> {
    let OwnNetwork { bridge, zone, nat, .. } = network;
    let mut all = vec![
        Wanted {
            collection: "zones".into(),
            id: zone.clone(),
            naming: vec![("zone", zone.clone()), ("type", "simple".into())],
            settings: Vec::new(),
        },
        Wanted {
            collection: "vnets".into(),
            id: bridge.clone(),
            naming: vec![("vnet", bridge.clone())],
            settings: vec![("zone", zone.clone())],
        },
    ];
    all.extend(network.subnets.iter().map(|(cidr, gateway)| {
        Wanted {
            collection: format!("vnets/{bridge}/subnets"),
            id: format!("{zone}-{}-{}", cidr.addr(), cidr.prefix_len()),
            naming: vec![("subnet", cidr.to_string()), ("type", "subnet".into())],
            settings: gateway
                .iter()
                .map(|gateway| ("gateway", gateway.to_string()))
                .chain([("snat", u8::from(*nat && cidr.addr().is_ipv4()).to_string())])
                .collect(),
        }
    }));
    all
}

impl Wanted {
    fn is(&self, object: &Object) -> bool {
        (&self.collection, &self.id) == (&object.collection, &object.id)
    }

    fn is_met_by(&self, object: &Object) -> bool {
        self.settings.iter().all(|(key, value)| text(&object.fields[key]).unwrap_or("0".into()) == *value)
    }
}

fn staged_by_someone_else(name: &str) -> ProviderError {
    Failed(format!("someone else has staged a change to {name} in Proxmox's SDN; apply it or take it back there first"))
}

/// The name of the first entry of a list that has a staged change. A new one may have its name only under `pending`.
fn first_staged(list: &Value, key: &str) -> Option<String> {
    let entry = list.as_array()?.iter().find(|entry| !entry["state"].is_null())?;
    Some(text(&entry[key]).or_else(|| text(&entry["pending"][key])).unwrap_or_default())
}

impl Proxmox {
    async fn sdn_objects(&self, collection: String, key: &str) -> Result<Vec<Object>> {
        let object = |mut fields: Value| {
            if let (Value::Object(staged), Some(own)) = (fields["pending"].take(), fields.as_object_mut()) {
                own.extend(staged);
            }
            Some(Object {
                collection: collection.clone(),
                id: text(&fields[key])?,
                is_staged: !fields["state"].is_null(),
                fields,
            })
        };
        Ok(self
            .client
            .get_list(format!("cluster/sdn/{collection}?pending=1"))
            .await?
            .into_iter()
            .filter_map(object)
            .collect())
    }

    pub(super) async fn reconcile_networks(&self, networks: &[OwnNetwork], create: bool) -> Result<Vec<String>> {
        let (mut objects, vnets) =
            (self.sdn_objects("zones".into(), "zone").await?, self.sdn_objects("vnets".into(), "vnet").await?);
        for vnet in vnets {
            if vnet.fields["state"] != "deleted" {
                objects.extend(self.sdn_objects(format!("vnets/{}/subnets", vnet.id), "subnet").await?);
            }
            objects.push(vnet);
        }
        let is_done = |wanted: &Wanted| {
            objects.iter().any(|object| wanted.is(object) && wanted.is_met_by(object) && !object.is_staged)
        };
        let unfinished: Vec<&OwnNetwork> =
            networks.iter().filter(|network| !wanted(network).iter().all(is_done)).collect();
        let mut needed: Vec<Wanted> = unfinished.iter().flat_map(|network| wanted(network)).collect();
        // What is staged just as we want it is ours, from before a crash.
        let is_ours = |object: &Object| {
            object.fields["state"] != "deleted"
                && needed.iter().any(|wanted| wanted.is(object) && wanted.is_met_by(object))
        };
        if let Some(other) =
            objects.iter().find(|object| !unfinished.is_empty() && object.is_staged && !is_ours(object))
        {
            return Err(staged_by_someone_else(&other.id));
        }
        if !unfinished.is_empty() {
            self.check_routing_is_applied().await?;
            self.check_interfaces_are_applied().await?;
        }
        if let Some(vnet) = objects.iter().find(|object| {
            object.collection == "vnets" && needed.iter().any(|wanted| wanted.is(object) && !wanted.is_met_by(object))
        }) {
            return Err(Failed(format!(
                "the vnet {} is in the zone {}; write that in `zone`, or choose another `bridge`",
                vnet.id,
                text(&vnet.fields["zone"]).unwrap_or_default()
            )));
        }
        if create && !unfinished.is_empty() {
            needed.sort_by_key(|wanted| (wanted.collection != "zones", wanted.collection.clone(), wanted.id.clone()));
            needed.dedup_by(|next, last| (&next.collection, &next.id) == (&last.collection, &last.id));
            for wanted in needed {
                let path = format!("cluster/sdn/{}", wanted.collection);
                match objects.iter().find(|object| wanted.is(object)) {
                    None => self.client.run(Method::POST, &path, &[wanted.naming, wanted.settings].concat()).await?,
                    Some(object) if wanted.is_met_by(object) => {}
                    Some(_) => {
                        self.client
                            .run(Method::PUT, &format!("{path}/{}", escape(&wanted.id)), &wanted.settings)
                            .await?
                    }
                }
            }
            self.client.run(Method::PUT, "cluster/sdn", &[]).await?;
            for node in self.nodes_to_reload().await? {
                for network in &unfinished {
                    self.wait_for_vnet(&node, network).await?;
                }
            }
        }
        Ok(unfinished.iter().map(|network| network.name.clone()).collect())
    }

    async fn nodes_to_reload(&self) -> Result<Vec<String>> {
        let listing = self.listing().await?;
        let online = listing.of_type("node").filter(|node| node["status"] == "online");
        Ok(online.filter_map(|node| text(&node["node"])).collect())
    }

    /// Applying also commits controllers and fabrics, of which fleetd stages none.
    async fn check_routing_is_applied(&self) -> Result<()> {
        let controllers = self.client.get("cluster/sdn/controllers?pending=1").await?;
        if let Some(name) = first_staged(&controllers, "controller") {
            return Err(staged_by_someone_else(&format!("the controller {name}")));
        }
        if !self.has_fabrics().await? {
            return Ok(());
        }
        let all = self.client.get("cluster/sdn/fabrics/all?pending=1").await?;
        if let Some(name) = first_staged(&all["fabrics"], "id") {
            return Err(staged_by_someone_else(&format!("the fabric {name}")));
        }
        match first_staged(&all["nodes"], "node_id") {
            Some(name) => Err(staged_by_someone_else(&format!("the fabric node {name}"))),
            None => Ok(()),
        }
    }

    /// They came with Proxmox VE 9.
    async fn has_fabrics(&self) -> Result<bool> {
        let version = text(&self.client.get("version").await?["version"]).unwrap_or_default();
        Ok(!version.starts_with("7.") && !version.starts_with("8."))
    }

    /// Applying also activates what is staged for each node's own network, which could cut that node off.
    async fn check_interfaces_are_applied(&self) -> Result<()> {
        for node in self.nodes_to_reload().await? {
            if !self.client.get_beside_data(&format!("nodes/{node}/network"), "changes").await?.is_null() {
                return Err(Failed(format!(
                    "someone has staged a change to the network of the node {node}, which applying the SDN would \
                     activate; apply it or revert it first, under {node} > System > Network in Proxmox"
                )));
            }
        }
        Ok(())
    }

    /// The task that applies the SDN does not wait for the nodes, and ends well although one fails.
    async fn wait_for_vnet(&self, node: &str, network: &OwnNetwork) -> Result<()> {
        let OwnNetwork { bridge, zone, .. } = network;
        let mut poll = Poll::lasting(format!("reloading the network of {node}"), RELOAD_TIME);
        loop {
            let content = self.client.get_list(format!("nodes/{node}/sdn/zones/{zone}/content")).await?;
            // A zone may be limited to other nodes.
            let Some(vnet) = content.iter().find(|vnet| vnet["vnet"] == **bridge) else { return Ok(()) };
            match vnet["status"].as_str() {
                Some("available") => return Ok(()),
                Some("error") => {
                    return Err(Failed(format!(
                        "the vnet {bridge} failed on {node}: {}; look at its network in Proxmox",
                        vnet["statusmsg"]
                    )));
                }
                _ => poll.pause().await?,
            }
        }
    }
}
