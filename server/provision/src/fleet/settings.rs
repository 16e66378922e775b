//! What holds for the whole fleet: `fleet:`, `drift:`, `discovery:`, `pillar:`, `jinja:`, `mine:` and `nodegroups:`.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use fleetd_shared::JsonMap;
use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::{is_dns_name, is_name};
use fleetd_shared::service::Service;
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
    /// Fields that replace a service's own, by its name.
    pub services: BTreeMap<String, JsonMap>,
}

impl Default for Discovery {
    fn default() -> Self {
        let loopback = IpNet::new_assert(Ipv4Addr::new(127, 0, 0, 0).into(), 8);
        Self { allow: vec![loopback, IpAddr::from(Ipv6Addr::LOCALHOST).into()], services: BTreeMap::new() }
    }
}

impl Settings {
    pub(super) fn read(document: &Node) -> Result<Self, Diagnostic> {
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
            let discovery = discovery.fields(&["allow", "services"])?;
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

pub fn dns_name(text: &str) -> Result<String, String> {
    let name = text.trim_end_matches('.');
    if is_dns_name(name) {
        Ok(name.into())
    } else {
        Err(format!("`{text}` is not a DNS name; use letters, digits, `-` and `.`"))
    }
}

fn allowed_network(node: &Node) -> Result<IpNet, Diagnostic> {
    node.text()?
        .parse::<IpAddr>()
        .map(IpNet::from)
        .or_else(|_| node.parse_as("a network or an address", "192.0.2.0/24"))
}

fn service_fields(node: &Node) -> Result<JsonMap, Diagnostic> {
    node.entries()?;
    let Value::Object(fields) = node.to_json() else { return Ok(JsonMap::new()) };
    match Service::default().with(&fields) {
        Ok(_) => Ok(fields),
        Err(error) => Err(node.get(&error.field).unwrap_or(node).at.explain(&error.to_string())),
    }
}
