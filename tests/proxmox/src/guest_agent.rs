//! The QEMU guest agent.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::Version;
use crate::http::Refusal;
use crate::properties::{is_on, main_value};
use crate::routes::Target;

const TO_READ: &[&str] = &["VM.GuestAgent.Audit", "VM.GuestAgent.Unrestricted"];
const TO_RUN: &[&str] = &["VM.GuestAgent.Unrestricted"];

fn reach(target: &Target<'_>, privileges: &[&str]) -> Result<(), Refusal> {
    let (mut cluster, vmid) = (target.shared.cluster(), target.vmid);
    let privileges = if cluster.version == Version::Pve8 { &["VM.Monitor"] } else { privileges };
    cluster.require_any(&format!("/vms/{vmid}"), privileges)?;
    let vm = cluster.guest_on(target.kind, target.node, vmid)?;
    if !vm.config.get("agent").and_then(|agent| main_value(agent, "enabled")).is_some_and(is_on) {
        Err(Refusal::new(500, "No QEMU guest agent configured"))
    } else if !vm.running {
        Err(format!("VM {vmid} is not running").into())
    } else if !cluster.guest_interfaces.contains_key(&vmid) {
        Err(Refusal::new(500, "QEMU guest agent is not running"))
    } else {
        Ok(())
    }
}

pub(crate) fn ping(target: &Target<'_>) -> Result<Value, Refusal> {
    reach(target, TO_READ).map(|()| json!({"result": {}}))
}

pub(crate) fn interfaces(target: &Target<'_>) -> Result<Value, Refusal> {
    reach(target, TO_READ)?;
    let cluster = target.shared.cluster();
    let interfaces = cluster.guest_interfaces.get(&target.vmid).into_iter().flatten().map(|(name, mac, addresses)| {
        let mut interface = json!({"name": name, "hardware-address": mac.to_lowercase()});
        if !addresses.is_empty() {
            interface["ip-addresses"] = addresses.iter().map(|text| address(text)).collect();
        }
        interface
    });
    Ok(json!({"result": interfaces.collect::<Value>()}))
}

fn address(text: &str) -> Value {
    let (kind, usual_prefix) = if text.contains(':') { ("ipv6", "64") } else { ("ipv4", "24") };
    let (address, prefix) = text.split_once('/').unwrap_or((text, usual_prefix));
    json!({"ip-address": address, "ip-address-type": kind, "prefix": prefix.parse::<u8>().ok()})
}

pub(crate) fn exec(target: &Target<'_>) -> Result<Value, Refusal> {
    reach(target, TO_RUN)?;
    target.request.required("command")?;
    if target.shared.cluster().refusing_commands.contains(&target.vmid) {
        return Err(Refusal::new(500, "Agent error: Command guest-exec has been disabled: the command is not allowed"));
    }
    let (command, input) = (target.request.all("command"), target.request.get("input-data").map(String::from));
    let (shared, vmid) = (Arc::clone(target.shared), target.vmid);
    let pid = shared.cluster().next_serial();
    shared.cluster().guest_commands.insert((vmid, pid), None);
    std::thread::spawn(move || {
        shared.take_time("exec");
        let outcome = shared.guests.exec(vmid, &command, &input.unwrap_or_default());
        shared.cluster().guest_commands.insert((vmid, pid), Some(outcome));
    });
    Ok(json!({"pid": pid}))
}

pub(crate) fn exec_status(target: &Target<'_>) -> Result<Value, Refusal> {
    reach(target, TO_RUN)?;
    match target.shared.cluster().guest_commands.get(&(target.vmid, target.request.number("pid")?)) {
        None => Err(Refusal::new(500, "Agent error: Invalid parameter 'pid'")),
        Some(None) => Ok(json!({"exited": 0})),
        Some(Some((code, output))) if output.is_empty() => Ok(json!({"exited": 1, "exitcode": code})),
        Some(Some((code, output))) => Ok(json!({"exited": 1, "exitcode": code, "out-data": output})),
    }
}
