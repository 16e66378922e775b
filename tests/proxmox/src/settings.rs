//! Writes to a VM's configuration, and how Proxmox rewrites what it is given.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::Cluster;
use crate::http::Refusal;
use crate::lifecycle::Target;

/// On a running VM these wait for the next start.
const NOT_HOT_PLUGGED: &[&str] = &["cores", "sockets", "cpu", "memory"];
const ROOT_ONLY: &[&str] = &["lock", "args", "hookscript", "affinity", "arch", "hugepages", "vmgenid"];
const UNITS: [(char, u64); 4] = [('T', 1 << 40), ('G', 1 << 30), ('M', 1 << 20), ('K', 1 << 10)];

fn is_numbered(key: &str, prefix: &str) -> bool {
    key.strip_prefix(prefix).is_some_and(|index| index.parse::<u8>().is_ok())
}

pub(crate) fn is_drive(key: &str) -> bool {
    ["scsi", "virtio", "sata", "ide"].iter().any(|bus| is_numbered(key, bus))
}

pub(crate) fn is_nic(key: &str) -> bool {
    is_numbered(key, "net")
}

pub(crate) fn storage_of(drive: &str) -> Option<&str> {
    Some(drive.split(',').next()?.split_once(':')?.0)
}

pub(crate) fn property<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split(',').find_map(|part| part.split_once('=').filter(|(key, _)| *key == name)).map(|(_, value)| value)
}

/// A bare number is bytes.
pub(crate) fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) =
        UNITS.iter().find_map(|(letter, unit)| Some((text.strip_suffix(*letter)?, *unit))).unwrap_or((text, 1));
    Some((number.parse::<f64>().ok()? * unit as f64) as u64)
}

fn show_size(bytes: u64) -> String {
    UNITS
        .iter()
        .find(|(_, unit)| bytes.is_multiple_of(*unit))
        .map_or(bytes.to_string(), |(letter, unit)| format!("{}{letter}", bytes / unit))
}

fn privilege_for(key: &str) -> &'static str {
    match key {
        "cores" | "sockets" | "cpu" => "VM.Config.CPU",
        "memory" | "balloon" => "VM.Config.Memory",
        "cicustom" | "nameserver" | "searchdomain" => "VM.Config.Cloudinit",
        _ if is_numbered(key, "ipconfig") => "VM.Config.Cloudinit",
        _ if is_nic(key) => "VM.Config.Network",
        _ if is_drive(key) => "VM.Config.Disk",
        _ => "VM.Config.Options",
    }
}

/// `PUT` finishes within the request, and `POST` in a task.
pub(crate) fn update(target: &Target<'_>) -> Result<Value, Refusal> {
    let mut values = target.request.parameters.clone();
    let digest = values.remove("digest");
    let deleted: Vec<String> =
        values.remove("delete").iter().flat_map(|keys| keys.split([',', ';', ' '])).map(String::from).collect();
    let vm = target.require(&values.keys().chain(&deleted).map(|key| privilege_for(key)).collect::<Vec<_>>())?;
    if let Some(key) = deleted.iter().find(|key| values.contains_key(*key)) {
        return Err(Refusal::parameter(
            "delete",
            format!("you can't use '-{key}' and -delete '{key}' at the same time"),
        ));
    }
    if let Some(key) = values.keys().find(|key| ROOT_ONLY.contains(&key.as_str())) {
        return Err(format!("only root can set '{key}' config").into());
    }
    check_digest(digest.as_deref(), &vm)?;

    let vmid = target.vmid;
    let write = move |shared: &crate::Shared| {
        let mut cluster = shared.cluster();
        let values: BTreeMap<String, String> =
            values.iter().map(|(key, value)| (key.clone(), rewrite(&mut cluster, vmid, key, value))).collect();
        let vm = cluster.vms.get_mut(&vmid).ok_or("unable to find configuration file")?;
        check_digest(digest.as_deref(), vm)?;
        vm.config.retain(|key, _| !deleted.contains(key));
        for (key, value) in values {
            vm.pending.remove(&key);
            let waits = vm.running && NOT_HOT_PLUGGED.contains(&key.as_str()) && vm.config.get(&key) != Some(&value);
            if waits { &mut vm.pending } else { &mut vm.config }.insert(key, value);
        }
        Ok(())
    };
    if target.request.method == "POST" {
        return Ok(target.locked_task("qmconfig", write));
    }
    Ok(target.shared.with_file_lock(vmid, || write(target.shared)).map(|()| Value::Null)?)
}

fn check_digest(digest: Option<&str>, vm: &crate::Vm) -> Result<(), String> {
    if digest.is_some_and(|digest| digest != vm.digest()) {
        return Err("checksum mismatch (file change by other user?)".into());
    }
    vm.check_lock()
}

fn rewrite(cluster: &mut Cluster, vmid: u32, key: &str, value: &str) -> String {
    let (first, rest) = value.split_once(',').unwrap_or((value, ""));
    let mut options: BTreeSet<String> = rest.split(',').filter(|option| !option.is_empty()).map(String::from).collect();
    let main = match first.split_once(':') {
        _ if key == "tags" => {
            let tags: BTreeSet<String> =
                value.split([',', ';', ' ']).filter(|tag| !tag.is_empty()).map(str::to_lowercase).collect();
            return if tags.is_empty() { " ".into() } else { Vec::from_iter(tags).join(";") };
        }
        // A NIC that is written without its MAC gets a new one.
        _ if is_nic(key) && first.matches(':').count() != 5 => {
            options.retain(|option| !option.starts_with("macaddr="));
            let mac = property(value, "macaddr").map_or_else(|| cluster.new_mac(), String::from);
            format!("{}={mac}", first.trim_start_matches("model="))
        }
        Some((storage, "cloudinit")) if is_drive(key) => {
            options.insert("media=cdrom".into());
            format!("{storage}:vm-{vmid}-cloudinit")
        }
        Some((storage, gibibytes)) if is_drive(key) && gibibytes.parse::<u32>().is_ok() => {
            options.insert(format!("size={gibibytes}G"));
            format!("{storage}:vm-{vmid}-disk-{}", cluster.next_serial())
        }
        _ if is_nic(key) || is_drive(key) => first.into(),
        _ => return value.trim_end().into(),
    };
    std::iter::once(main).chain(options).collect::<Vec<_>>().join(",")
}

/// A refusal to shrink shows only in the task.
pub(crate) fn resize(target: &Target<'_>) -> Result<Value, Refusal> {
    target.require(&["VM.Config.Disk", "Datastore.AllocateSpace"])?;
    let [disk, size] = ["disk", "size"].map(|name| target.request.get(name).unwrap_or_default().to_owned());
    let amount = parse_size(size.trim_start_matches('+'))
        .ok_or_else(|| Refusal::parameter("size", "value does not match the regex pattern"))?;
    let vmid = target.vmid;
    Ok(target.locked_task("resize", move |shared| {
        let mut cluster = shared.cluster();
        let vm = cluster.vms.get_mut(&vmid).ok_or("unable to find configuration file")?;
        vm.check_lock()?;
        let drive = vm.config.get_mut(&disk).ok_or_else(|| format!("disk '{disk}' does not exist"))?;
        let shown = property(drive, "size").unwrap_or("0");
        let present = parse_size(shown).unwrap_or(0);
        let wanted = if size.starts_with('+') { present + amount } else { amount };
        if wanted < present {
            return Err("shrinking disks is not supported".into());
        }
        *drive = drive.replace(&format!("size={shown}"), &format!("size={}", show_size(wanted)));
        Ok(())
    }))
}
