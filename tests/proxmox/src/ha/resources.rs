//! `/cluster/ha/resources`.

use serde_json::Value;

use super::full_sid;
use crate::http::{Refusal, Request};
use crate::properties::Values;
use crate::{Cluster, Version, sections};

pub(super) fn dispatch(cluster: &mut Cluster, request: &Request, path: &[&str]) -> Result<Value, Refusal> {
    if request.get("group").is_some() && cluster.groups_are_converted() {
        return Err(Refusal::new(500, "invalid parameter 'group': ha groups have been migrated to rules"));
    }
    match (request.method.as_str(), path) {
        ("GET", []) => {
            let sids = cluster.ha.resources.keys();
            let wanted = sids.filter(|sid| request.get("type").is_none_or(|kind| sid.starts_with(kind)));
            return Ok(wanted.map(|sid| show(cluster, sid)).collect::<Result<_, _>>()?);
        }
        ("GET", [sid]) => return Ok(show(cluster, &full_sid(cluster, sid))?),
        ("POST", []) => create(cluster, request, full_sid(cluster, request.required("sid")?))?,
        ("PUT", [sid]) => update(cluster, request, full_sid(cluster, sid))?,
        ("DELETE", [sid]) => {
            let sid = full_sid(cluster, sid);
            if !cluster.ha.resources.contains_key(&sid) {
                return Err(format!("cannot delete service '{sid}', not HA managed!").into());
            }
            cluster.ha.remove(&sid, cluster.version == Version::Pve9 && request.get("purge") != Some("0"));
        }
        _ => return Err(request.not_implemented()),
    }
    Ok(Value::Null)
}

/// Defaults are not filled in.
fn show(cluster: &Cluster, sid: &str) -> Result<Value, String> {
    let mut entry = sections::show(cluster.ha.resources.get(sid).ok_or_else(|| format!("no such resource '{sid}'"))?);
    entry["sid"] = sid.into();
    entry["type"] = sid.split(':').next().into();
    entry["digest"] = sections::digest(&cluster.ha.resources).into();
    Ok(entry)
}

/// Unlike an update, this does not check that the group exists.
fn create(cluster: &mut Cluster, request: &Request, sid: String) -> Result<(), String> {
    let vmid = cluster.guests().map(|(vmid, _)| vmid).find(|vmid| cluster.kind_of(*vmid).sid(*vmid) == sid);
    if vmid.is_none() {
        return Err(format!("resource '{sid}' does not exist in cluster"));
    }
    if cluster.ha.resources.contains_key(&sid) {
        return Err(format!("create resource failed: resource ID '{sid}' already defined"));
    }
    cluster.ha.unseen.extend(vmid);
    cluster.ha.resources.insert(sid, sections::updated(&Values::new(), request, "sid"));
    Ok(())
}

fn update(cluster: &mut Cluster, request: &Request, sid: String) -> Result<(), String> {
    if let Some(group) = request.get("group").filter(|group| !cluster.ha.groups.contains_key(*group)) {
        return Err(format!("HA group '{group}' does not exist"));
    }
    let explain = |why| format!("update resources config failed: {why}");
    sections::check_digest(&cluster.ha.resources, request).map_err(explain)?;
    let resource = cluster.ha.resources.get_mut(&sid).ok_or_else(|| explain(format!("no such resource '{sid}'")))?;
    *resource = sections::updated(resource, request, "sid");
    Ok(())
}
