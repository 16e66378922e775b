//! Pools and their members.

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::properties::items;
use crate::schema::matches_whole;
use crate::{Cluster, Version, inventory};

const MOST_LEVELS: usize = 3;

impl Cluster {
    fn check_pool(&self, pool: &str) -> Result<(), String> {
        if self.pools.contains(pool) { Ok(()) } else { Err(format!("pool '{pool}' does not exist")) }
    }

    /// Where a pool is only a parameter, one that is missing is a 403.
    pub(crate) fn require_pool(&self, pool: &str) -> Result<(), Refusal> {
        self.check_pool(pool).map_err(Refusal::forbidden)
    }
}

/// `path` is below `/pools`. The older form with the id in the path cannot name a nested pool.
pub(crate) fn dispatch(cluster: &mut Cluster, request: &Request, path: &[&str]) -> Result<Value, Refusal> {
    let pool = match (request.method.as_str(), path) {
        ("GET", []) => return list(cluster, request.get("poolid")),
        ("GET", [pool]) => {
            cluster.require(&format!("/pool/{pool}"), "Pool.Audit")?;
            return Ok(list(cluster, Some(pool))?[0].take());
        }
        ("PUT" | "DELETE", [pool]) => pool,
        (_, []) => request.required("poolid")?,
        _ => return Err(request.not_implemented()),
    };
    check_name(pool)?;
    cluster.require(&format!("/pool/{pool}"), "Pool.Allocate")?;
    match request.method.as_str() {
        "POST" => create(cluster, pool).map_err(|why| format!("create pool failed: {why}"))?,
        "PUT" => update(cluster, request, pool)?,
        _ => delete(cluster, pool).map_err(|why| format!("delete pool failed: {why}"))?,
    }
    if let Some(comment) = request.get("comment") {
        cluster.pool_comments.insert(pool.into(), comment.into());
    }
    Ok(Value::Null)
}

fn check_name(pool: &str) -> Result<(), Refusal> {
    let levels = pool.split('/').count();
    let problem = if levels > MOST_LEVELS {
        format!("nested too deeply (levels used {levels}, max = {MOST_LEVELS})")
    } else if !pool.split('/').all(|part| matches_whole("[A-Za-z0-9._-]+", part)) {
        "contains invalid characters".into()
    } else {
        return Ok(());
    };
    Err(Refusal::parameter("poolid", format!("invalid format - pool name '{pool}' {problem}")))
}

/// Only a pool that is asked for by name shows its members, and it still comes in a list.
fn list(cluster: &Cluster, wanted: Option<&str>) -> Result<Value, Refusal> {
    let describe = |pool: &str| match cluster.pool_comments.get(pool).filter(|comment| !comment.is_empty()) {
        Some(comment) => json!({"poolid": pool, "comment": comment}),
        None => json!({"poolid": pool}),
    };
    let Some(pool) = wanted else {
        let visible = cluster.pools.iter().filter(|pool| cluster.may(&format!("/pool/{pool}"), "Pool.Audit"));
        return Ok(visible.map(|pool| describe(pool)).collect());
    };
    cluster.check_pool(pool)?;
    let members = cluster.guests().filter(|(_, vm)| vm.pool.as_deref() == Some(pool));
    let mut entry = describe(pool);
    entry["members"] = members.map(|(vmid, vm)| inventory::vm_resource(cluster, vmid, vm)).collect();
    Ok(json!([entry]))
}

fn create(cluster: &mut Cluster, pool: &str) -> Result<(), String> {
    if cluster.pools.contains(pool) {
        return Err(format!("pool '{pool}' already exists"));
    }
    let (parent, leaf) = pool.rsplit_once('/').unwrap_or(("", pool));
    if !parent.is_empty() && !cluster.pools.contains(parent) {
        return Err(format!("parent '{parent}' of pool '{pool}' does not exist"));
    }
    if cluster.version == Version::Pve9 && !leaf.starts_with(|first: char| first.is_ascii_alphabetic()) {
        return Err("pool name must start with a letter".into());
    }
    cluster.pools.insert(pool.into());
    Ok(())
}

fn update(cluster: &mut Cluster, request: &Request, pool: &str) -> Result<(), Refusal> {
    let explain = |why| format!("update pools failed: {why}");
    cluster.check_pool(pool).map_err(explain)?;
    let removes = request.is("delete");
    let mut vmids = Vec::new();
    for vmid in items(request.get("vms").unwrap_or_default()) {
        let vmid: u32 =
            vmid.parse().map_err(|_| Refusal::parameter("vms", "value does not look like a valid VM ID"))?;
        cluster.require_any(&format!("/vms/{vmid}"), &["Permissions.Modify", "VM.Allocate"])?;
        let problem = match cluster.guest(vmid).map(|vm| vm.pool.as_deref()) {
            None => Some("does not exist".into()),
            Some(own) if removes => (own != Some(pool)).then(|| "is not a pool member".into()),
            Some(Some(own)) if own == pool => Some("is already a pool member".into()),
            Some(Some(own)) if !request.is("allow-move") => {
                Some(format!("belongs already to pool '{own}' and 'allow-move' is not set"))
            }
            Some(Some(own)) => cluster.require(&format!("/pool/{own}"), "Pool.Allocate").map(|()| None)?,
            Some(None) => None,
        };
        if let Some(problem) = problem {
            return Err(explain(format!("VM {vmid} {problem}")).into());
        }
        vmids.push(vmid);
    }
    for vmid in vmids {
        cluster.vm(vmid)?.pool = (!removes).then(|| pool.into());
    }
    Ok(())
}

fn delete(cluster: &mut Cluster, pool: &str) -> Result<(), String> {
    cluster.check_pool(pool)?;
    if let Some(inner) = cluster.pools.iter().find(|other| other.starts_with(&format!("{pool}/"))) {
        return Err(format!("pool '{pool}' is not empty (contains pool '{inner}')"));
    }
    if let Some((vmid, _)) = cluster.guests().find(|(_, vm)| vm.pool.as_deref() == Some(pool)) {
        return Err(format!("pool '{pool}' is not empty (contains VM {vmid})"));
    }
    cluster.pools.remove(pool);
    cluster.pool_comments.remove(pool);
    cluster.acl.retain(|entry| entry.path != format!("/pool/{pool}"));
    Ok(())
}
