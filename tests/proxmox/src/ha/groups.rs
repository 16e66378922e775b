//! `/cluster/ha/groups`.

use serde_json::Value;

use super::Ha;
use crate::http::{Refusal, Request};
use crate::properties::Values;
use crate::{Cluster, Version, sections};

impl Cluster {
    /// 9 takes having no groups for having converted them, so a new cluster cannot make one.
    pub(super) fn groups_are_converted(&self) -> bool {
        self.version == Version::Pve9 && self.ha.groups.is_empty()
    }
}

pub(super) fn dispatch(cluster: &mut Cluster, request: &Request, path: &[&str]) -> Result<Value, Refusal> {
    let action = match (request.method.as_str(), path) {
        ("GET", []) => "index groups",
        ("GET", [_]) => "read group",
        ("POST", []) => "create group",
        ("PUT", [_]) => "update group",
        ("DELETE", [_]) => "delete group",
        _ => return Err(request.not_implemented()),
    };
    if cluster.groups_are_converted() {
        return Err(format!("cannot {action}: ha groups have been migrated to rules").into());
    }
    let ha = &mut cluster.ha;
    match (request.method.as_str(), path) {
        ("GET", [name]) => return Ok(show(ha, name)?),
        ("GET", _) => return Ok(ha.groups.keys().map(|name| show(ha, name)).collect::<Result<_, _>>()?),
        ("PUT", [name]) => update(ha, request, name).map_err(|why| format!("update ha group failed: {why}"))?,
        ("DELETE", [name]) => delete(ha, name)?,
        _ => create(ha, request)?,
    }
    Ok(Value::Null)
}

fn show(ha: &Ha, name: &str) -> Result<Value, String> {
    let mut entry = sections::show(ha.groups.get(name).ok_or_else(|| format!("no such ha group '{name}'"))?);
    entry["group"] = name.into();
    entry["type"] = "group".into();
    entry["digest"] = sections::digest(&ha.groups).into();
    // Proxmox keeps the nodes in a hash, so their order is lost.
    entry["nodes"] = entry["nodes"].as_str().map(|nodes| nodes.rsplit(',').collect::<Vec<_>>().join(",")).into();
    Ok(entry)
}

/// Whether its nodes exist is not checked.
fn create(ha: &mut Ha, request: &Request) -> Result<(), Refusal> {
    let (name, _) = (request.required("group")?, request.required("nodes")?);
    if ha.groups.contains_key(name) {
        return Err(format!("create ha group failed: ha group ID '{name}' already defined").into());
    }
    ha.groups.insert(name.into(), sections::updated(&Values::new(), request, "group"));
    Ok(())
}

fn update(ha: &mut Ha, request: &Request, name: &str) -> Result<(), String> {
    sections::check_digest(&ha.groups, request)?;
    let group = ha.groups.get_mut(name).ok_or_else(|| format!("no such ha group '{name}'"))?;
    let updated = sections::updated(group, request, "group");
    if !updated.contains_key("nodes") {
        return Err("unable to delete required option 'nodes'".into());
    }
    *group = updated;
    Ok(())
}

/// Deleting one that does not exist is no error.
fn delete(ha: &mut Ha, name: &str) -> Result<(), String> {
    let user = ha.resources.iter().find(|(_, resource)| resource.get("group").is_some_and(|group| group == name));
    if let Some((sid, _)) = user {
        return Err(format!("delete ha group failed: ha group is used by service '{sid}'"));
    }
    ha.groups.remove(name);
    Ok(())
}
