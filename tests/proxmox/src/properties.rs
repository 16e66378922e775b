//! Configuration keys, property strings and sizes.

use std::collections::BTreeMap;

const UNITS: [(char, u64); 4] = [('T', 1 << 40), ('G', 1 << 30), ('M', 1 << 20), ('K', 1 << 10)];
const BOOLEANS: &str = "backup detect_zeroes firewall iothread link_down pre-enrolled-keys replicate ro scsiblock \
    shared snapshot ssd";

/// Settings by their names.
pub type Values = BTreeMap<String, String>;

pub fn values(pairs: &[(&str, &str)]) -> Values {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

pub(crate) fn is_numbered(key: &str, prefix: &str) -> bool {
    key.strip_prefix(prefix).is_some_and(|index| index.parse::<u8>().is_ok())
}

pub(crate) fn is_drive(key: &str) -> bool {
    ["scsi", "virtio", "sata", "ide", "efidisk", "tpmstate"].iter().any(|bus| is_numbered(key, bus))
}

/// A container's root or one of its mount points.
pub(crate) fn is_mount(key: &str) -> bool {
    key == "rootfs" || is_numbered(key, "mp")
}

pub(crate) fn can_name_volume(key: &str) -> bool {
    is_drive(key) || is_mount(key) || is_unused(key)
}

pub(crate) fn is_unused(key: &str) -> bool {
    is_numbered(key, "unused")
}

pub(crate) fn is_nic(key: &str) -> bool {
    is_numbered(key, "net")
}

pub(crate) fn is_cloud_init_key(key: &str) -> bool {
    is_numbered(key, "ipconfig")
        || is_among("cicustom cipassword citype ciupgrade ciuser nameserver searchdomain sshkeys", key)
}

pub(crate) fn is_on(value: &str) -> bool {
    ["1", "on", "yes", "true"].contains(&value)
}

pub(crate) fn is_among(words: &str, word: &str) -> bool {
    items(words).any(|listed| listed == word)
}

pub(crate) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ';', ' ']).filter(|item| !item.is_empty())
}

pub(crate) fn property<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split(',').find_map(|part| part.split_once('=').filter(|(key, _)| *key == name)).map(|(_, value)| value)
}

/// The value whose key, `name`, may be left out.
pub(crate) fn main_value<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    property(text, name).or_else(|| text.split(',').find(|part| !part.is_empty() && !part.contains('=')))
}

/// The parts that have a key, with booleans as 0 or 1.
pub(crate) fn options(text: &str) -> BTreeMap<String, String> {
    let stored = |key, value| if is_among(BOOLEANS, key) { u8::from(is_on(value)).to_string() } else { value.into() };
    text.split(',')
        .filter_map(|part| part.split_once('='))
        .map(|(key, value)| (key.into(), stored(key, value)))
        .collect()
}

pub(crate) fn join(main: &str, options: &BTreeMap<String, String>) -> String {
    options.iter().fold(main.into(), |text, (key, value)| format!("{text},{key}={value}"))
}

/// A bare number is bytes.
pub(crate) fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) =
        UNITS.iter().find_map(|(letter, unit)| Some((text.strip_suffix(*letter)?, *unit))).unwrap_or((text, 1));
    Some((number.parse::<f64>().ok()? * unit as f64) as u64)
}

pub(crate) fn show_size(bytes: u64) -> String {
    UNITS
        .iter()
        .find(|(_, unit)| bytes.is_multiple_of(*unit))
        .map_or(bytes.to_string(), |(letter, unit)| format!("{}{letter}", bytes / unit))
}

pub(crate) fn memory_mib(memory: Option<&String>) -> u64 {
    memory.and_then(|memory| main_value(memory, "current")?.parse().ok()).unwrap_or(512)
}

pub(crate) fn volume_of(drive: &str) -> &str {
    main_value(drive, "file").or_else(|| property(drive, "volume")).unwrap_or_default()
}

/// `None` for a path on the node.
pub(crate) fn storage_of(drive: &str) -> Option<&str> {
    Some(volume_of(drive).split_once(':')?.0).filter(|storage| !storage.starts_with('/'))
}

/// `store:32` asks for a new disk of that many GiB.
pub(crate) fn new_size(drive: &str) -> Option<u64> {
    let gibibytes: f64 = volume_of(drive).split_once(':')?.1.parse().ok()?;
    Some((gibibytes * f64::from(1 << 30)) as u64)
}

pub(crate) fn size_of(drive: &str) -> Option<u64> {
    parse_size(property(drive, "size")?)
}

pub(crate) fn is_cloud_init(drive: &str) -> bool {
    volume_of(drive).trim_end_matches(".qcow2").trim_end_matches(".raw").ends_with("cloudinit")
}

pub(crate) fn is_iso(drive: &str) -> bool {
    volume_of(drive).contains(":iso/")
}

pub(crate) fn is_cdrom(drive: &str) -> bool {
    property(drive, "media") == Some("cdrom") || is_cloud_init(drive)
}

/// Whether the drive is a disk or a cloud-init drive, as opposed to an ISO or an empty tray.
pub(crate) fn has_image(drive: &str) -> bool {
    storage_of(drive).is_some() && !is_iso(drive)
}
