//! Zones, vnets and subnets. Writes are only staged, until someone applies everyone's.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::properties::{Values, is_among, items, values};
use crate::{Cluster, Version};

const NUMERIC: &str = "isolate-ports mtu snat tag vlanaware";
const TO_SEE: &[&str] = &["SDN.Audit", "SDN.Allocate"];

/// `zone`, `vnet`, `subnet`, `controller`, `fabric` or a fabric's `node`, and the id.
type Key = (&'static str, String);
type Objects = BTreeMap<Key, Values>;

#[derive(Default)]
pub(crate) struct Networks {
    staged: Objects,
    applied: Objects,
    /// By node: how many more looks find its vnets pending.
    pub reloading: BTreeMap<String, usize>,
}

impl Networks {
    /// Each with its zone.
    pub fn applied_vnets(&self) -> impl Iterator<Item = (&str, &str)> {
        let vnets = self.applied.iter().filter(|((kind, _), _)| *kind == "vnet");
        vnets.map(|((_, id), fields)| (id.as_str(), fields["zone"].as_str()))
    }

    pub fn zone_of(&self, vnet: &str) -> Option<&str> {
        self.applied_vnets().find(|(id, _)| *id == vnet).map(|(_, zone)| zone)
    }
}

impl Cluster {
    /// What has been applied, one line an object, sorted.
    pub fn sdn(&self) -> Vec<String> {
        let line = |((kind, id), fields): (&Key, &Values)| match *kind {
            "vnet" => format!("vnet {id} in {}", fields["zone"]),
            "subnet" => {
                let (_, network, mask) = subnet_parts(id);
                let option = |name| fields.get(name).map(|value| format!(" {name}={value}")).unwrap_or_default();
                format!("subnet {network}/{mask} in {}{}{}", fields["vnet"], option("gateway"), option("snat"))
            }
            _ => format!("{kind} {id}"),
        };
        self.networks.applied.iter().map(line).collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn stage_foreign_zone(&mut self, name: &str) {
        self.stage_foreign("zone", name);
    }

    /// As another administrator would, who has not applied it yet. `kind` is `zone`, `controller`, `fabric`, or `node` for
    /// a fabric's node.
    pub fn stage_foreign(&mut self, kind: &'static str, name: &str) {
        let fields = match kind {
            "zone" => values(&[("type", "simple")]),
            "controller" => values(&[("type", "evpn"), ("asn", "65000")]),
            _ => values(&[("protocol", "ospf")]),
        };
        self.networks.staged.insert((kind, name.into()), fields);
    }

    /// As that administrator's own apply would.
    pub fn commit_networks(&mut self) {
        self.networks.applied = self.networks.staged.clone();
        self.networks.reloading = self.nodes.keys().map(|node| (node.clone(), self.looks_while_reloading)).collect();
    }
}

/// A subnet's id is `zone-10.0.0.0-24`.
fn subnet_parts(id: &str) -> (&str, &str, &str) {
    let (zone, cidr) = id.split_once('-').unwrap_or_default();
    let (network, mask) = cidr.split_once('-').unwrap_or_default();
    (zone, network, mask)
}

/// Where the privileges on an object are held.
fn acl_path(networks: &Networks, key: &Key) -> String {
    let fields = networks.staged.get(key).or(networks.applied.get(key));
    let field = |name: &str| fields.and_then(|fields| fields.get(name)).map_or("", String::as_str);
    match key {
        ("vnet", id) => format!("/sdn/zones/{}/{id}", field("zone")),
        ("subnet", id) => format!("/sdn/zones/{}/{}", subnet_parts(id).0, field("vnet")),
        ("node", _) => "/sdn/fabrics".into(),
        (kind, id) => format!("/sdn/{kind}s/{id}"),
    }
}

fn list(cluster: &Cluster, request: &Request, kind: &str, vnet: Option<&str>) -> Value {
    let networks = &cluster.networks;
    let keys: BTreeSet<&Key> = networks.staged.keys().chain(networks.applied.keys()).collect();
    let visible = keys.into_iter().filter(|key| key.0 == kind && cluster.may_any(&acl_path(networks, key), TO_SEE));
    let entries = visible.filter_map(|key| show(networks, request, key)).filter(|entry| {
        vnet.is_none_or(|vnet| entry["vnet"] == vnet)
            && request.get("type").is_none_or(|wanted| entry["type"] == wanted)
    });
    entries.collect()
}

/// `path` is below `/cluster/sdn`.
pub(crate) fn dispatch(cluster: &mut Cluster, request: &Request, path: &[&str]) -> Result<Value, Refusal> {
    let (kind, vnet, rest) = match path {
        ["zones", rest @ ..] => ("zone", None, rest),
        ["vnets", vnet, "subnets", rest @ ..] => ("subnet", Some(*vnet), rest),
        ["vnets", rest @ ..] => ("vnet", None, rest),
        ["controllers"] if request.method == "GET" => return Ok(list(cluster, request, "controller", None)),
        ["fabrics", "all"] if request.method == "GET" && cluster.version == Version::Pve9 => {
            let [fabrics, nodes] = ["fabric", "node"].map(|kind| list(cluster, request, kind, None));
            return Ok(json!({"fabrics": fabrics, "nodes": nodes}));
        }
        _ => return Err(request.not_implemented()),
    };
    match (request.method.as_str(), rest) {
        ("GET", []) => Ok(list(cluster, request, kind, vnet)),
        ("GET", [id]) => {
            cluster.require_any("/sdn/zones", if kind == "zone" { &["SDN.Allocate"] } else { TO_SEE })?;
            let key = (kind, id.to_string());
            Ok(show(&cluster.networks, request, &key).ok_or_else(|| missing(&key))?)
        }
        ("POST", []) | ("PUT" | "DELETE", [_]) => {
            cluster.require("/sdn/zones", "SDN.Allocate")?;
            let mut staged = cluster.networks.staged.clone();
            match rest {
                [id] => change(&mut staged, request, (kind, id.to_string()))?,
                _ => create(&mut staged, request, kind, vnet)?,
            }
            staged.iter().try_for_each(|(key, fields)| check(&staged, key, fields))?;
            cluster.networks.staged = staged;
            Ok(Value::Null)
        }
        _ => Err(request.not_implemented()),
    }
}

fn missing((kind, id): &Key) -> String {
    format!("sdn {kind} '{id}' does not exist")
}

/// With `pending=1`, an object has its applied values, and those that differ are under `pending`.
fn show(networks: &Networks, request: &Request, key: &Key) -> Option<Value> {
    let typed = |(name, value): (&String, &String)| {
        let number = value.parse::<u64>().ok().filter(|_| is_among(NUMERIC, name));
        (name.clone(), number.map_or(json!(value), Value::from))
    };
    let (staged, applied) = (networks.staged.get(key), networks.applied.get(key));
    let mut entry: Value = match (request.is("pending"), staged, applied) {
        (false, ..) => if request.is("running") { applied } else { staged }?.iter().map(typed).collect(),
        (true, Some(staged), None) => {
            let (outside, inside): (Vec<_>, Vec<_>) =
                staged.iter().map(typed).partition(|(name, _)| name == "type" || name == "vnet");
            let state = [("state".into(), "new".into()), ("pending".into(), Value::from_iter(inside))];
            outside.into_iter().chain(state).collect()
        }
        (true, Some(staged), Some(applied)) if staged != applied => {
            let changed = staged.iter().filter(|(name, value)| applied.get(*name) != Some(value)).map(typed);
            let unset = applied.keys().filter(|name| !staged.contains_key(*name));
            let pending = changed.chain(unset.map(|name| (name.clone(), "deleted".into()))).collect();
            applied.iter().map(typed).chain([("state".into(), "changed".into()), ("pending".into(), pending)]).collect()
        }
        (true, staged, applied) => {
            applied?.iter().map(typed).chain(staged.is_none().then(|| ("state".into(), "deleted".into()))).collect()
        }
    };
    // A fabric's id is one of its values, so a new one has it only under `pending`.
    let is_new = entry.get("state").is_some_and(|state| state == "new");
    match key.0 {
        "fabric" if is_new => entry["pending"]["id"] = key.1.as_str().into(),
        "node" if is_new => entry["pending"]["node_id"] = key.1.as_str().into(),
        "fabric" => entry["id"] = key.1.as_str().into(),
        "node" => entry["node_id"] = key.1.as_str().into(),
        kind => entry[kind] = key.1.as_str().into(),
    }
    if key.0 == "subnet" {
        let (zone, network, mask) = subnet_parts(&key.1);
        for (name, value) in
            [("zone", zone), ("network", network), ("mask", mask), ("cidr", &format!("{network}/{mask}"))]
        {
            entry[name] = value.into();
        }
    }
    Some(entry)
}

fn fields(request: &Request, kind: &str) -> Values {
    let is_field = |name: &str| name != kind && !is_among("delete digest lock-token", name);
    request.parameters.clone().into_iter().filter(|(name, _)| is_field(name)).collect()
}

fn create(staged: &mut Objects, request: &Request, kind: &'static str, vnet: Option<&str>) -> Result<(), Refusal> {
    let (mut id, mut fields) = (request.required(kind)?.to_owned(), fields(request, kind));
    if let Some(vnet) = vnet {
        if !id.split_once('/').is_some_and(|(network, mask)| contains(network, mask, network)) {
            return Err(Refusal::parameter(kind, "value does not look like a valid CIDR network"));
        }
        let parent = ("vnet", vnet.to_owned());
        id = format!("{}-{}", staged.get(&parent).ok_or_else(|| missing(&parent))?["zone"], id.replace('/', "-"));
        fields.insert("vnet".into(), vnet.into());
    } else if !(2..=8).contains(&id.len())
        || !id.starts_with(|c: char| c.is_ascii_alphabetic())
        || !id.chars().all(|c| c.is_ascii_alphanumeric())
    {
        return Err(Refusal::parameter(kind, format!("{kind} ID '{id}' must be 2 to 8 letters or digits")));
    }
    fields.insert("type".into(), if kind == "vnet" { kind } else { request.required("type")? }.into());
    match staged.insert((kind, id.clone()), fields) {
        Some(_) => Err(format!("create sdn {kind} object failed: sdn {kind} object ID '{id}' already defined").into()),
        None => Ok(()),
    }
}

fn change(staged: &mut Objects, request: &Request, key: Key) -> Result<(), Refusal> {
    let mut object = staged.remove(&key).ok_or_else(|| missing(&key))?;
    if request.method == "PUT" {
        let unset = items(request.get("delete").unwrap_or_default()).filter(|name| !is_among("type vnet", name));
        unset.for_each(|name| drop(object.remove(name)));
        object.extend(fields(request, key.0));
        staged.insert(key, object);
    } else if let Some(((kind, id), _)) = staged.iter().find(|(_, fields)| fields.get(key.0) == Some(&key.1)) {
        return Err(format!("delete sdn {0} object failed: {0} {1} is used by {kind} {id}", key.0, key.1).into());
    }
    Ok(())
}

fn check(staged: &Objects, (kind, id): &Key, fields: &Values) -> Result<(), Refusal> {
    let parent = |kind: &'static str| {
        let key = (kind, fields.get(kind).cloned().unwrap_or_default());
        staged.get(&key).ok_or_else(|| Refusal::parameter(kind, missing(&key)))
    };
    let (zone, network, mask) = subnet_parts(id);
    let (name, problem) = match *kind {
        "zone" if is_among("vlan qinq", &fields["type"]) && !fields.contains_key("bridge") => {
            ("bridge", "this type of zone needs a bridge")
        }
        "vnet" => match (parent("zone")?["type"].as_str(), fields.contains_key("tag")) {
            ("simple", true) => ("tag", "vlan tag is not allowed on simple zone"),
            ("vlan" | "vxlan" | "evpn", false) => ("tag", "missing vlan tag"),
            _ => return Ok(()),
        },
        "subnet" if parent("vnet")?.get("zone").is_none_or(|own| own != zone) => {
            ("zone", "can't change zone if subnets exist")
        }
        "subnet" if fields.get("gateway").is_some_and(|gateway| !contains(network, mask, gateway)) => {
            ("gateway", "the gateway is not in the subnet")
        }
        _ => return Ok(()),
    };
    Err(Refusal::parameter(name, problem))
}

fn contains(network: &str, mask: &str, address: &str) -> bool {
    let (difference, width) = match (network.parse(), address.parse()) {
        (Ok(IpAddr::V4(network)), Ok(IpAddr::V4(address))) => (u128::from(network.to_bits() ^ address.to_bits()), 32),
        (Ok(IpAddr::V6(network)), Ok(IpAddr::V6(address))) => (network.to_bits() ^ address.to_bits(), 128),
        _ => return false,
    };
    mask.parse::<u32>().is_ok_and(|mask| mask <= width && difference.checked_shr(width - mask).unwrap_or(0) == 0)
}
