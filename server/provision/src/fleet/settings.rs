//! What holds for the whole fleet: `fleet:`, `drift:`, `discovery:`, `pillar:`, `jinja:`, `mine:` and `nodegroups:`.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::time::Duration;

use fleetd_shared::JsonMap;
use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::names::{is_dns_name, is_name};
use fleetd_shared::service::{FieldError, Service};
use fleetd_shared::text::glob_matches;
use fleetd_shared::units::parse_duration;
use fleetd_shared::yaml::Node;
use ipnet::IpNet;
use serde_json::Value;

#[derive(Debug, Default)]
pub struct Settings {
    pub name: Option<String>,
    pub domain: Option<String>,
    /// What agents dial.
    pub servers: Vec<HostPort>,
    /// Whether a VM's id has the domain added.
    pub fqdn_ids: bool,
    pub roots: Roots,
    pub pillar: PillarSettings,
    /// Jinja's settings for SLS files and for other templates, which the compiler reads.
    pub jinja: [Option<Node>; 2],
    pub mine: Mine,
    pub drift: Option<DriftCheck>,
    pub discovery: Discovery,
    /// Compound targets by name.
    pub nodegroups: BTreeMap<String, String>,
}

#[derive(Debug, Default)]
pub struct PillarSettings {
    pub trust_grains: bool,
    pub merge_lists: bool,
    pub overwrite: bool,
    pub includes_override: bool,
}

#[derive(Debug, Default)]
pub struct Mine {
    pub enabled: bool,
    pub interval: Option<Duration>,
    /// For every machine, besides `mine_functions` in its pillar.
    pub functions: JsonMap,
    /// The entries that may hold line breaks.
    pub multiline: Vec<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct DriftCheck {
    pub interval: Duration,
    /// Whether what has drifted is put right, and not only reported.
    pub enforces: bool,
}

/// Folders that stand for `states/` and `pillar/`, as written. The first that has a file wins.
#[derive(Debug, Default)]
pub struct Roots {
    pub states: Vec<Node>,
    pub pillar: Vec<Node>,
}

#[derive(Debug, Clone)]
pub struct Discovery {
    /// Networks that need no token.
    pub allow: Vec<IpNet>,
    pub address: Vec<AddressRule>,
    /// As Consul's clients see it.
    pub datacenter: String,
    /// Fields that replace a service's own, by its name.
    pub services: BTreeMap<String, JsonMap>,
}

/// Picks one of a machine's addresses.
#[derive(Debug, Clone)]
pub enum AddressRule {
    Subnet(IpNet),
    /// A name or a glob.
    Interface(String),
}

impl AddressRule {
    pub fn matches(&self, interface: &str, address: IpAddr) -> bool {
        match self {
            Self::Subnet(subnet) => subnet.contains(&address),
            Self::Interface(pattern) => glob_matches(pattern, interface),
        }
    }
}

impl FromStr for AddressRule {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let is_name = text.starts_with(|c: char| c.is_ascii_alphabetic())
            && !text.contains(['/', ' ', ','])
            && text.parse::<IpAddr>().is_err();
        text.parse().map(Self::Subnet).or_else(|_| match is_name {
            true => Ok(Self::Interface(text.into())),
            false => Err(Problem::new(format!("`{text}` is neither a subnet nor an interface"))
                .next("write it like 192.0.2.0/24 or eth1")),
        })
    }
}

impl Default for Discovery {
    fn default() -> Self {
        let loopback = IpNet::new_assert(Ipv4Addr::new(127, 0, 0, 0).into(), 8);
        Self {
            allow: vec![loopback, IpAddr::from(Ipv6Addr::LOCALHOST).into()],
            address: Vec::new(),
            datacenter: "dc1".into(),
            services: BTreeMap::new(),
        }
    }
}

impl Settings {
    pub fn read(document: &Node) -> Result<Self, Diagnostic> {
        let mut settings = Self::default();
        if let Some(fleet) = document.get("fleet") {
            let fleet = fleet.fields(&["name", "domain", "server", "ids", "roots"])?;
            settings.name = fleet.optional("name", Node::string)?;
            settings.domain = fleet.optional("domain", |domain| domain.read(dns_name))?;
            settings.servers = fleet.list("server", Node::parse)?;
            settings.fqdn_ids =
                fleet.optional("ids", |ids| ids.choice(&[("name", false), ("fqdn", true)]))?.unwrap_or(false);
            if settings.fqdn_ids {
                fleet.required("domain")?;
            }
            if let Some(roots) = fleet.optional("roots", |roots| roots.fields(&["states", "pillar"]))? {
                let folder = |folder: &Node| folder.text().map(|_| folder.clone());
                settings.roots = Roots { states: roots.list("states", folder)?, pillar: roots.list("pillar", folder)? };
            }
        }
        if let Some(pillar) = document.get("pillar") {
            let pillar = pillar.fields(&["trust_grains", "merge_lists", "merge_strategy", "includes_override_sls"])?;
            let flag = |name| pillar.optional(name, Node::flag).map(Option::unwrap_or_default);
            let strategy = |name: &Node| name.choice(&[("recurse", false), ("smart", false), ("overwrite", true)]);
            settings.pillar = PillarSettings {
                trust_grains: flag("trust_grains")?,
                merge_lists: flag("merge_lists")?,
                overwrite: pillar.optional("merge_strategy", strategy)?.unwrap_or(false),
                includes_override: flag("includes_override_sls")?,
            };
        }
        if let Some(jinja) = document.get("jinja") {
            let jinja = jinja.fields(&["sls", "files"])?;
            settings.jinja = ["sls", "files"].map(|kind| jinja.get(kind).cloned());
        }
        if let Some(drift) = document.get("drift") {
            let drift = drift.fields(&["interval", "mode"])?;
            let enforces = drift.optional("mode", |mode| mode.choice(&[("report", false), ("enforce", true)]))?;
            settings.drift = Some(DriftCheck {
                interval: drift.required("interval")?.read(parse_duration)?,
                enforces: enforces.unwrap_or(false),
            });
        }
        if let Some(mine) = document.get("mine") {
            let mine = mine.fields(&["enabled", "interval", "functions", "multiline"])?;
            let function = |(name, arguments): &(Node, Node)| Ok((name.string()?, arguments.to_json()));
            settings.mine = Mine {
                enabled: mine.optional("enabled", Node::flag)?.unwrap_or(true),
                interval: mine.optional("interval", |interval| interval.read(parse_duration))?,
                functions: mine.entries("functions")?.iter().map(function).collect::<Result<_, Diagnostic>>()?,
                multiline: mine.list("multiline", Node::string)?,
            };
        }
        for (name, definition) in document.get("nodegroups").map_or(Ok(&[][..]), Node::entries)? {
            let words: Vec<&str> = definition.items().iter().map(Node::text).collect::<Result<_, _>>()?;
            // As in Salt, a list is either plain ids or the words of a compound target.
            let are_ids = words.iter().all(|word| is_name(word) && !["and", "or", "not"].contains(word));
            settings
                .nodegroups
                .insert(name.string()?, if are_ids { format!("L@{}", words.join(",")) } else { words.join(" ") });
        }
        if let Some(discovery) = document.get("discovery") {
            let discovery = discovery.fields(&["allow", "address", "datacenter", "services"])?;
            settings.discovery.address = discovery.list("address", Node::parse)?;
            if let Some(name) = discovery.get("datacenter") {
                settings.discovery.datacenter = name.string()?.to_lowercase();
            }
            if discovery.get("allow").is_some() {
                settings.discovery.allow = discovery.list("allow", allowed_network)?;
            }
            for (name, fields) in discovery.entries("services")? {
                settings.discovery.services.insert(name.string()?, service_fields(fields)?);
            }
        }
        Ok(settings)
    }
}

pub fn dns_name(text: &str) -> Result<String, Problem> {
    let name = text.trim_end_matches('.');
    if is_dns_name(name) {
        Ok(name.into())
    } else {
        Err(Problem::new(format!("`{text}` is not a DNS name")).next("use letters, digits, `-` and `.`"))
    }
}

fn allowed_network(node: &Node) -> Result<IpNet, Diagnostic> {
    node.text()?
        .parse::<IpAddr>()
        .map(IpNet::from)
        .or_else(|_| node.parse_as("a network or an address", "192.0.2.0/24"))
}

fn service_fields(node: &Node) -> Result<JsonMap, Diagnostic> {
    service_with(node, |fields| Service::default().with(fields).map(|_| fields.clone()))
}

/// Reads a service's fields, and points a mistake at the one that has it.
pub(super) fn service_with<T>(node: &Node, read: impl Fn(&JsonMap) -> Result<T, FieldError>) -> Result<T, Diagnostic> {
    node.entries()?;
    let fields = if let Value::Object(fields) = node.to_json() { fields } else { JsonMap::new() };
    if let Some(check) = node.get("check").or(node.get("checks")) {
        return Err(check.error("only an agent runs checks").hint("declare this service with `catalog.registered`"));
    }
    read(&fields).map_err(|error| node.get(&error.field).unwrap_or(node).at.explain(error))
}
