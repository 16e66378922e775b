//! A VM's settings in the words of the fleet file. What a hypervisor does anyway is left out, and so is what a
//! declaration would round.

use fleetd_provision::plan::Settings;
use fleetd_provision::vm::{
    Bus, Cache, Container, Device, DiskFormat, DiskOptions, Firmware, NicOptions, PciOptions, own_text,
};
use fleetd_shared::JsonMap;
use fleetd_shared::units::{GIB, MIB, Size};
use serde_json::{Value, json};

const KIB: u64 = 1 << 10;
/// What a VM gets that names no CPU type.
const DEFAULT_CPUS: &[&str] = &["kvm64", "qemu64"];
const DEFAULT_NIC_MODEL: &str = "virtio";

/// `ha` and `backup` are not among them: what others have set up stays theirs.
pub fn of_vm(settings: &Settings, nics: Vec<Value>) -> JsonMap {
    let iso = settings.cdroms.iter().flatten().find_map(|(_, volume)| volume.as_ref());
    let disks_field = if settings.container.is_some() { "mounts" } else { "disks" };
    let mut fields = given(json!({
        "description": Some(own_text(&settings.description)).filter(|text| !text.is_empty()),
        "power": (!settings.running).then_some("stopped"),
        "firmware": settings.firmware.filter(|firmware| *firmware != Firmware::Bios),
        "cores": settings.cores,
        "sockets": settings.sockets.filter(|sockets| *sockets > 1),
        "cpu": settings.cpu.as_deref().filter(|cpu| !DEFAULT_CPUS.contains(cpu)),
        "memory": settings.memory.and_then(size),
        "balloon": balloon(settings),
        "disk": boot_disk(settings),
        disks_field: further_disks(settings),
        "cdrom": iso,
        "nics": nics,
        "tpm": if_on(settings.tpm),
        "pci": Vec::from_iter(settings.pci.iter().flatten().map(|(mapping, options)| pci_device(mapping, options))),
        "usb": settings.usb,
        "tags": Vec::from_iter(settings.tags.iter().flatten().filter(|tag| **tag == tag.to_lowercase())),
        "pool": settings.pool.as_ref().filter(|pool| !pool.is_empty()),
        "start_at_boot": if_on(settings.start_at_boot),
    }));
    fields.extend(settings.container.iter().flat_map(|container| of_container(container, settings)));
    fields
}

/// With `start_order`, which for a VM would take a privilege that its token may lack.
fn of_container(container: &Container, settings: &Settings) -> JsonMap {
    let (file_systems, flags): (Vec<_>, Vec<_>) = container.features_on().into_iter().partition(|it| it.contains('='));
    let mut features = JsonMap::from_iter(flags.into_iter().map(|name| (name.into(), true.into())));
    let file_systems = Vec::from_iter(file_systems.iter().filter_map(|feature| Some(feature.split_once('=')?.1)));
    features.extend(given(json!({"mount": file_systems})));
    let device = |(path, Device { uid, gid, mode }): (&String, &Device)| {
        let device =
            given(json!({"path": path, "uid": uid, "gid": gid, "mode": mode.map(|mode| format!("{mode:04o}"))}));
        if device.len() == 1 { json!(path) } else { device.into() }
    };
    let startup = settings.startup.unwrap_or_default();
    given(json!({
        "privileged": if_on(Some(container.is_privileged)),
        "swap": container.swap.map(|swap| size(swap).unwrap_or(json!(0))),
        "features": features,
        "devices": Vec::from_iter(container.devices.iter().map(device)),
        "start_order": startup.order,
        "start_delay": startup.delay.map(|seconds| format!("{seconds}s")),
    }))
}

/// Those that differ from the network's, or else from the default. `None` if the network sets one that this NIC has no
/// value for, because a NIC cannot unset it.
pub fn of_nic(present: &NicOptions, network: &NicOptions) -> Option<JsonMap> {
    let written = |options: &NicOptions| {
        given(json!({
            "model": options.model,
            "mtu": options.mtu,
            "rate": options.rate.and_then(|limit| if limit.0 == 0 { Some(json!(0)) } else { rate(limit) }),
            "firewall": options.firewall,
            "link_down": options.link_down,
        }))
    };
    let defaults = json!({"model": DEFAULT_NIC_MODEL, "rate": 0, "firewall": false, "link_down": false});
    let (mut own, inherited) = (written(present), written(network));
    if inherited.keys().any(|key| !own.contains_key(key)) {
        return None;
    }
    own.retain(|key, value| value != inherited.get(key).unwrap_or(&defaults[key]));
    Some(own)
}

/// A mapping, without its empty values.
pub fn given(fields: Value) -> JsonMap {
    let Value::Object(mut fields) = fields else { return JsonMap::new() };
    fields.retain(|_, value| ![json!(null), json!([]), json!({})].contains(value));
    fields
}

/// A disk that has only its size is written as that.
pub fn shortened(disk: JsonMap) -> Value {
    match disk.get("size") {
        Some(size) if disk.len() == 1 => size.clone(),
        _ => disk.into(),
    }
}

fn balloon(settings: &Settings) -> Option<Value> {
    let least = settings.balloon.filter(|least| Some(*least) != settings.memory)?;
    if least.0 == 0 { Some(json!(0)) } else { size(least) }
}

fn boot_disk(settings: &Settings) -> Value {
    let options = settings.boot_slot.as_ref().and_then(|slot| settings.disk_options.get(slot));
    shortened(disk(settings.disk.and_then(size), options.unwrap_or(&DiskOptions::default())))
}

/// Each is named after its slot, which says what its bus is. In a container that is its path, as for a bind mount.
fn further_disks(settings: &Settings) -> JsonMap {
    let mut disks = JsonMap::new();
    for (slot, bytes) in settings.disks.iter().flatten() {
        let Some(size) = size(*bytes) else { continue };
        let options = DiskOptions { bus: None, ..settings.disk_options.get(slot).cloned().unwrap_or_default() };
        disks.insert(slot.clone(), shortened(disk(Some(size), &options)));
    }
    for (path, bind) in settings.container.iter().flat_map(|container| &container.binds) {
        let flags = [bind.is_read_only, bind.is_shared].map(|flag| if_on(Some(flag)));
        disks.insert(
            path.clone(),
            given(json!({"bind": bind.source, "read_only": flags[0], "shared": flags[1]})).into(),
        );
    }
    disks
}

fn disk(size: Option<Value>, options: &DiskOptions) -> JsonMap {
    given(json!({
        "size": size,
        "storage": options.storage,
        "bus": options.bus.filter(|bus| *bus != Bus::Scsi),
        "format": options.format.filter(|format| *format != DiskFormat::Raw),
        "discard": if_on(options.discard),
        "ssd": if_on(options.ssd),
        "iothread": if_on(options.iothread),
        "cache": options.cache.filter(|cache| *cache != Cache::None),
        "backup": if_off(options.backup),
        "replicate": if_off(options.replicate),
        "read_rate": options.read_rate.and_then(rate),
        "write_rate": options.write_rate.and_then(rate),
        "read_iops": options.read_iops.filter(|count| *count > 0),
        "write_iops": options.write_iops.filter(|count| *count > 0),
    }))
}

fn pci_device(mapping: &str, options: &PciOptions) -> Value {
    let device = given(json!({
        "mapping": mapping,
        "pcie": if_on(options.pcie),
        "primary_gpu": if_on(options.primary_gpu),
        "rombar": if_off(options.rombar),
        "mdev": options.mdev,
    }));
    if device.len() == 1 { mapping.into() } else { device.into() }
}

fn if_on(flag: Option<bool>) -> Option<bool> {
    flag.filter(|is_on| *is_on)
}

fn if_off(flag: Option<bool>) -> Option<bool> {
    flag.filter(|is_on| !is_on)
}

fn size(amount: Size) -> Option<Value> {
    in_whole(amount, &[(GIB, "GiB"), (MIB, "MiB")])
}

fn rate(each_second: Size) -> Option<Value> {
    in_whole(each_second, &[(MIB, "MiB/s"), (KIB, "KiB/s")])
}

/// In the first of these units that it is a multiple of.
fn in_whole(Size(bytes): Size, units: &[(u64, &str)]) -> Option<Value> {
    let (unit, name) = units.iter().find(|(unit, _)| bytes > 0 && bytes.is_multiple_of(*unit))?;
    Some(format!("{}{name}", bytes / unit).into())
}
