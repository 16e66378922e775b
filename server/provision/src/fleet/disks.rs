//! `disk` and `disks`.

use std::collections::BTreeMap;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::text::did_you_mean;
use fleetd_shared::units::{GIB, MIB, Size};
use fleetd_shared::yaml::Node;

use super::layers::Layers;
use super::schema::{DISK, key_names};
use super::values::{rate, size};
use super::{plain_name, whole_number};
use crate::vm::{Bus, Cache, Disk, DiskFormat, DiskOptions};

/// The name is also the disk's serial number.
const NAME_LENGTH: usize = 20;

/// Each key comes from the most specific layer that has it, so a flavor's size leaves a profile's flags as they are.
pub(super) fn boot_disk(layers: &Layers<'_>) -> Result<(Option<Size>, DiskOptions), Diagnostic> {
    let written: Vec<&Node> = layers.until_unset("disk").collect();
    written.iter().try_for_each(|disk| check_keys(disk))?;
    let field = |key: &str| written.iter().find_map(|disk| value_of(disk, key)).filter(|value| !value.is_null());
    Ok((field("size").map(disk_size).transpose()?, options(field)?))
}

pub(super) fn further_disks(layers: &Layers<'_>) -> Result<BTreeMap<String, Disk>, Diagnostic> {
    let mut disks = BTreeMap::new();
    for (name, disk) in layers.entries("disks")? {
        check_keys(disk)?;
        let field = |key: &str| value_of(disk, key).filter(|value| !value.is_null());
        let size = field("size").ok_or_else(|| disk.error("this disk has no `size`").hint("add one, like 100GiB"))?;
        disks.insert(name.read(disk_name)?, Disk { size: disk_size(size)?, slot: None, options: options(field)? });
    }
    Ok(disks)
}

fn check_keys(disk: &Node) -> Result<(), Diagnostic> {
    if disk.as_text().is_some() { Ok(()) } else { disk.fields(&key_names(DISK)).map(drop) }
}

/// A single value stands for the size.
fn value_of<'a>(disk: &'a Node, key: &str) -> Option<&'a Node> {
    if disk.as_text().is_some() { (key == "size").then_some(disk) } else { disk.get(key) }
}

pub(super) fn disk_size(node: &Node) -> Result<Size, Diagnostic> {
    node.read(|text| size(text, GIB, MIB))
}

fn disk_name(text: &str) -> Result<String, Problem> {
    if text.len() > NAME_LENGTH {
        return Err(
            Problem::new("this name is too long for a disk").next(format!("use {NAME_LENGTH} characters at most"))
        );
    }
    plain_name(text)
}

fn options<'a>(field: impl Fn(&str) -> Option<&'a Node>) -> Result<DiskOptions, Diagnostic> {
    let flag = |key| field(key).map(Node::flag).transpose();
    let speed = |key| field(key).map(|node| node.read(rate)).transpose();
    let iops = |key| field(key).map(|node| node.read(|text| whole_number(text, 0, 100_000_000))).transpose();
    let options = DiskOptions {
        storage: field("storage").map(|storage| storage.read(plain_name)).transpose()?,
        bus: field("bus").map(|bus| one_of(bus, Bus::ALL)).transpose()?,
        format: field("format").map(|format| one_of(format, DiskFormat::ALL)).transpose()?,
        discard: flag("discard")?,
        ssd: flag("ssd")?,
        iothread: flag("iothread")?,
        cache: field("cache").map(|cache| one_of(cache, Cache::ALL)).transpose()?,
        backup: flag("backup")?,
        replicate: flag("replicate")?,
        read_rate: speed("read_rate")?,
        write_rate: speed("write_rate")?,
        read_iops: iops("read_iops")?,
        write_iops: iops("write_iops")?,
    };
    if let Some(bus) = options.bus
        && let Some(name) = options.flag_unknown_to(bus)
        && let Some(node) = field(name)
    {
        return Err(node.error(format!("a disk on {bus} cannot have `{name}`")).hint("remove it, or use `bus: scsi`"));
    }
    Ok(options)
}

fn one_of<T: Copy + ToString>(node: &Node, all: &[T]) -> Result<T, Diagnostic> {
    let (text, names) = (node.text()?, Vec::from_iter(all.iter().map(T::to_string)));
    match names.iter().position(|name| name.eq_ignore_ascii_case(text)) {
        Some(index) => Ok(all[index]),
        None => Err(node.error(format!("`{text}` is not one of the choices here")).hint(did_you_mean(text, &names))),
    }
}
