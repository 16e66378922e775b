//! Pools and their members.

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::properties::items;
use crate::{Cluster, inventory};

impl Cluster {
    pub(crate) fn check_pool(&self, pool: &str) -> Result<(), String> {
        if self.pools.contains(pool) { Ok(()) } else { Err(format!("pool '{pool}' does not exist")) }
    }
}

/// Only a pool that is asked for by name shows its members, and it still comes in a list.
pub(crate) fn list(cluster: &Cluster, request: &Request) -> Result<Value, Refusal> {
    let Some(pool) = request.get("poolid") else {
        let visible = cluster.pools.iter().filter(|_| cluster.may("Pool.Audit"));
        return Ok(visible.map(|pool| json!({"poolid": pool})).collect());
    };
    cluster.require(&format!("/pool/{pool}"), "Pool.Audit")?;
    cluster.check_pool(pool)?;
    let members = cluster.vms.iter().filter(|(_, vm)| vm.pool.as_deref() == Some(pool));
    let members: Value = members.map(|(vmid, vm)| inventory::vm_resource(cluster, *vmid, vm)).collect();
    Ok(json!([{"poolid": pool, "members": members}]))
}

pub(crate) fn update(cluster: &mut Cluster, request: &Request) -> Result<Value, Refusal> {
    let (pool, removes) = (request.required("poolid")?, request.is("delete"));
    cluster.require(&format!("/pool/{pool}"), "Pool.Allocate")?;
    cluster.check_pool(pool)?;
    let mut vmids = Vec::new();
    for vmid in items(request.get("vms").unwrap_or_default()) {
        let vmid: u32 =
            vmid.parse().map_err(|_| Refusal::parameter("vms", "value does not look like a valid VM ID"))?;
        cluster.require_any(&format!("/vms/{vmid}"), &["Permissions.Modify", "VM.Allocate"])?;
        let problem = match cluster.vms.get(&vmid).map(|vm| vm.pool.as_deref()) {
            None => Some("does not exist".into()),
            Some(own) if removes => (own != Some(pool)).then(|| "is not a pool member".into()),
            Some(Some(own)) if own == pool => Some("is already a pool member".into()),
            Some(Some(own)) if !request.is("allow-move") => {
                Some(format!("belongs already to pool '{own}' and 'allow-move' is not set"))
            }
            Some(_) => None,
        };
        if let Some(problem) = problem {
            return Err(format!("update pools failed: VM {vmid} {problem}").into());
        }
        vmids.push(vmid);
    }
    for vmid in vmids {
        cluster.vm(vmid)?.pool = (!removes).then(|| pool.into());
    }
    Ok(Value::Null)
}
