//! Features that this cluster never has set up, but that monitoring asks about.

use serde_json::{Value, json};

use crate::Cluster;
use crate::http::Refusal;

/// There are no backup jobs, so this is every VM.
pub(crate) fn not_backed_up(cluster: &Cluster) -> Result<Value, Refusal> {
    cluster.require("/", "Sys.Audit")?;
    let vms = cluster.vms.iter().filter(|_| cluster.may("VM.Audit"));
    Ok(vms.map(|(vmid, vm)| json!({"vmid": vmid, "type": "qemu", "name": vm.config.get("name")})).collect())
}

pub(crate) fn quorum_device(cluster: &Cluster) -> Result<Value, Refusal> {
    cluster.require("/", "Sys.Audit").map(|()| json!({}))
}

pub(crate) fn subscription() -> Value {
    json!({"status": "notfound", "message": "There is no subscription key"})
}
