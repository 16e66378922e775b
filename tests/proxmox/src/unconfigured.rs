//! Features that this cluster never has set up, but that monitoring asks about.

use serde_json::{Value, json};

use crate::Cluster;
use crate::http::Refusal;

pub(crate) fn quorum_device(cluster: &Cluster) -> Result<Value, Refusal> {
    cluster.require("/", "Sys.Audit").map(|()| json!({}))
}

pub(crate) fn subscription() -> Value {
    json!({"status": "notfound", "message": "There is no subscription key"})
}
