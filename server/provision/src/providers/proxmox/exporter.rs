//! What `fleetd doctor` says to a fleet that uses the formula for Proxmox's Prometheus exporter.

use fleetd_shared::tree::Tree;

use crate::fleet::Fleet;
use crate::providers::{Finding, SecretLookup};

const FORMULA: &str = "fleetd.pve_exporter";
const SECRET: &str = "pve-exporter-token";

/// The exporter has a token of its own, which should be able to read and no more.
pub(super) fn check_login(fleet: &Fleet, tree: &dyn Tree, secrets: SecretLookup<'_>) -> Option<Finding> {
    if !is_used(fleet, tree) {
        return None;
    }
    if secrets(SECRET).is_ok() {
        return Some(Finding::ok(FORMULA, format!("the secret {SECRET} is set")));
    }
    let steps = [
        "pveum user add prometheus@pve",
        "pveum acl modify / --users prometheus@pve --roles PVEAuditor",
        "pveum user token add prometheus@pve exporter --privsep 0",
        &format!("and here, with prometheus@pve!exporter=VALUE as the secret: fleetd secret set {SECRET}"),
    ];
    Some(Finding::warning(FORMULA, "it needs a read-only token; on the node, run", steps.join("\n")))
}

fn is_used(fleet: &Fleet, tree: &dyn Tree) -> bool {
    let mut declared = fleet.machines.values().flat_map(|machine| &machine.states);
    declared.any(|name| name.as_text() == Some(FORMULA))
        || tree.source("states/top.sls").is_ok_and(|top| top.text.contains(FORMULA))
}
