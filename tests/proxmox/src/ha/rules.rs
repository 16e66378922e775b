//! `/cluster/ha/rules`, which only 9 has.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Ha, full_sid, is_set, members, nodes_of};
use crate::http::{Refusal, Request};
use crate::properties::Values;
use crate::{Cluster, sections};

pub(super) fn dispatch(cluster: &mut Cluster, request: &Request, path: &[&str]) -> Result<Value, Refusal> {
    let ha = &mut cluster.ha;
    match (request.method.as_str(), path) {
        ("GET", []) => {
            let is_wanted = |rule: &Values| {
                request.get("type").is_none_or(|kind| rule.get("type").is_some_and(|own| own == kind))
                    && request.get("resource").is_none_or(|sid| members(rule).any(|member| member == sid))
            };
            let wanted = ha.rules.iter().filter(|(_, rule)| is_wanted(rule));
            return Ok(wanted.map(|(name, _)| show(ha, name)).collect::<Result<_, _>>()?);
        }
        ("GET", [name]) => return Ok(show(ha, name)?),
        ("POST", []) => create(cluster, request)?,
        ("PUT", [name]) => update(cluster, request, name)?,
        ("DELETE", [name]) => drop(ha.rules.remove(*name)),
        _ => return Err(request.not_implemented()),
    }
    Ok(Value::Null)
}

fn show(ha: &Ha, name: &str) -> Result<Value, String> {
    let mut entry = sections::show(ha.rules.get(name).ok_or_else(|| format!("no such ha rule '{name}'"))?);
    entry["rule"] = name.into();
    entry["digest"] = sections::digest(&ha.rules).into();
    entry["order"] = ha.rules.keys().take_while(|other| *other != name).count().saturating_add(1).into();
    Ok(entry)
}

fn create(cluster: &mut Cluster, request: &Request) -> Result<(), Refusal> {
    if !cluster.groups_are_converted() {
        return Err(Refusal::new(500, "cannot create ha rule: ha groups have not been migrated yet"));
    }
    let name = request.required("rule")?;
    if cluster.ha.rules.contains_key(name) {
        return Err(format!("create ha rule failed: HA rule '{name}' already defined").into());
    }
    save(cluster, request, name, &Values::new(), "create ha rule failed")
}

fn update(cluster: &mut Cluster, request: &Request, name: &str) -> Result<(), Refusal> {
    if !cluster.groups_are_converted() {
        return Err(Refusal::new(500, "cannot update ha rule: ha groups have not been migrated yet"));
    }
    let failed = "update HA rules failed";
    sections::check_digest(&cluster.ha.rules, request).map_err(|why| format!("{failed}: {why}"))?;
    let old = cluster.ha.rules.get(name).ok_or_else(|| format!("{failed}: HA rule '{name}' does not exist"))?.clone();
    save(cluster, request, name, &old, failed)
}

/// `disable=0` is ignored: only `delete=disable` enables a rule again.
fn save(cluster: &mut Cluster, request: &Request, name: &str, old: &Values, failed: &str) -> Result<(), Refusal> {
    request.required("type")?;
    let mut rule = sections::updated(old, request, "rule");
    if request.get("disable") == Some("0") {
        rule.remove("disable");
        rule.extend(is_set(old, "disable").then(|| ("disable".into(), "1".into())));
    }
    let sids: BTreeSet<String> = members(&rule).map(|sid| full_sid(cluster, sid)).collect();
    rule.insert("resources".into(), Vec::from_iter(sids).join(","));
    rule.entry("nodes".into()).and_modify(|nodes| *nodes = sorted_nodes(nodes));
    check_names(cluster, &rule).map_err(|why| format!("{failed}: {why}"))?;
    if let Some(why) = conflict(cluster, name, &rule) {
        return Err(Refusal::parameter("resources", why).saying(format!("{failed}: Rule '{name}' is invalid.")));
    }
    cluster.ha.rules.insert(name.into(), rule);
    Ok(())
}

/// By name, and without a priority of 0.
pub(super) fn sorted_nodes(list: &str) -> String {
    let shown = |(node, rank): (&str, u32)| if rank == 0 { node.into() } else { format!("{node}:{rank}") };
    nodes_of(list).collect::<BTreeMap<_, _>>().into_iter().map(shown).collect::<Vec<String>>().join(",")
}

fn check_names(cluster: &Cluster, rule: &Values) -> Result<(), String> {
    let needed = if rule.get("type").is_some_and(|kind| kind == "node-affinity") { "nodes" } else { "affinity" };
    if !rule.contains_key(needed) {
        return Err(format!("missing value for required option '{needed}'"));
    }
    if members(rule).next().is_none() {
        return Err("no resources were specified".into());
    }
    let unmanaged: Vec<&str> = members(rule).filter(|sid| !cluster.ha.resources.contains_key(*sid)).collect();
    if !unmanaged.is_empty() {
        return Err(format!("cannot use unmanaged resource(s) {}.", unmanaged.join(", ")));
    }
    let nodes = nodes_of(rule.get("nodes").map_or("", String::as_str)).map(|(node, _)| node);
    let unknown: Vec<&str> = nodes.filter(|node| !cluster.nodes.contains_key(*node)).collect();
    if unknown.is_empty() { Ok(()) } else { Err(format!("cannot use non-existent node(s) {}.", unknown.join(", "))) }
}

fn conflict(cluster: &Cluster, name: &str, rule: &Values) -> Option<String> {
    if is_set(rule, "disable") {
        return None;
    }
    let count = members(rule).count();
    match rule.get("affinity").map(String::as_str) {
        Some(_) if count < 2 => Some("rule is ineffective as there are less than two resources".into()),
        Some("negative") if count > cluster.nodes.len() => {
            Some("rule defines more resources than available nodes".into())
        }
        Some(_) => None,
        None => {
            let others = cluster.ha.rules.iter().filter(|(other, _)| *other != name).map(|(_, other)| other);
            let mut placed =
                others.filter(|other| other.contains_key("nodes") && !is_set(other, "disable")).flat_map(members);
            let twice = placed.find(|sid| members(rule).any(|member| member == *sid))?;
            Some(format!("resource '{twice}' is already used in another node affinity rule"))
        }
    }
}
