//! What a domain's XML says of its drives and NICs. There is no I/O here.

use std::ops::Range;

use fleetd_shared::units::Size;
use roxmltree::Node;

use super::tag::Tag;
use super::xml::Element;
use crate::vm::{Bus, Cache, DiskFormat, DiskOptions, Link, NicOptions};

/// How the alias of a device from `options.devices` starts.
pub(super) const EXTRA_ALIAS: &str = "ua-fleetd-";
/// The `bridge` that stands for QEMU's own network, which needs no privilege.
pub(super) const USER_NETWORK: &str = "user";

#[derive(Debug, Clone)]
pub(super) struct Drive {
    pub slot: String,
    /// `None` for an empty drive, or one on the network.
    pub path: Option<String>,
    /// False for a CD-ROM, for what is shared or read-only, and for what `options.devices` added.
    pub is_own_disk: bool,
    /// False for one that `options.devices` added.
    pub is_cdrom: bool,
    /// All but `storage`, which the XML does not tell.
    pub options: DiskOptions,
    pub tag: Tag,
    pub place: Range<usize>,
}

#[derive(Debug, Clone)]
pub(super) struct Interface {
    pub link: Link,
    pub tag: Tag,
    pub place: Range<usize>,
}

pub(super) fn is_extra<'a>(device: Node<'a, 'a>) -> bool {
    device.get("alias/@name").is_some_and(|alias| alias.starts_with(EXTRA_ALIAS))
}

/// A volume that is named by its pool comes out as `pool/volume`, which no absolute path looks like.
pub(super) fn path_of<'a>(source: Node<'a, 'a>) -> Option<String> {
    let in_pool = || Some(format!("{}/{}", source.get("@pool")?, source.get("@volume")?));
    source.get("@file").or(source.get("@dev")).map(String::from).or_else(in_pool)
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Each limit of a disk, by libvirt's name for it.
pub(super) fn limits(options: &DiskOptions) -> [(&'static str, Option<u64>); 4] {
    [
        ("read_bytes_sec", options.read_rate.map(|rate| rate.0)),
        ("write_bytes_sec", options.write_rate.map(|rate| rate.0)),
        ("read_iops_sec", options.read_iops.map(u64::from)),
        ("write_iops_sec", options.write_iops.map(u64::from)),
    ]
}

/// A SCSI disk's thread is that of its controller.
pub(super) fn has_thread(disk: &Tag, scsi_controllers: &[Tag]) -> bool {
    if disk.get("target/@bus") != Some("scsi") {
        return disk.get("driver/@iothread").is_some();
    }
    let controller = scsi_controllers.iter().find(|it| it.get("@index") == disk.get("address/@controller"));
    controller.is_some_and(|controller| controller.get("driver/@iothread").is_some())
}

impl Drive {
    pub fn read<'a>(disk: Node<'a, 'a>, scsi_controllers: &[Tag]) -> Self {
        let tag = Tag::copy_of(disk);
        let is_shared = disk.at("readonly").or(disk.at("shareable")).is_some();
        let options = DiskOptions {
            storage: None,
            bus: tag.get("target/@bus").and_then(Bus::named),
            format: DiskFormat::named(tag.get("driver/@type").unwrap_or("raw")),
            discard: Some(tag.get("driver/@discard") == Some("unmap")),
            ssd: Some(tag.get("target/@rotation_rate") == Some("1")),
            iothread: Some(has_thread(&tag, scsi_controllers)),
            cache: tag.get("driver/@cache").and_then(Cache::named).or(Some(Cache::Writeback)),
            backup: Some(false),
            replicate: Some(false),
            read_rate: Some(Size(tag.number("iotune/read_bytes_sec").unwrap_or(0))),
            write_rate: Some(Size(tag.number("iotune/write_bytes_sec").unwrap_or(0))),
            read_iops: Some(tag.number("iotune/read_iops_sec").unwrap_or(0)),
            write_iops: Some(tag.number("iotune/write_iops_sec").unwrap_or(0)),
        };
        Self {
            slot: disk.get("target/@dev").unwrap_or_default().into(),
            path: disk.at("source").and_then(path_of),
            is_own_disk: disk.get("@device") == Some("disk") && !is_shared && !is_extra(disk),
            is_cdrom: disk.get("@device") == Some("cdrom") && !is_extra(disk),
            options,
            tag,
            place: disk.range(),
        }
    }

    pub fn boot_order(&self) -> Option<u32> {
        self.tag.number("boot/@order")
    }

    /// Empty if it has no path.
    pub fn file_name(&self) -> &str {
        file_name(self.path.as_deref().unwrap_or_default())
    }
}

impl Interface {
    pub fn read(nic: Node<'_, '_>) -> Self {
        let tag = Tag::copy_of(nic);
        let source =
            ["source/@network", "source/@bridge", "source/@dev", "@type"].into_iter().find_map(|path| tag.get(path));
        let kibibytes: u64 = tag.number("bandwidth/outbound/@average").unwrap_or(0);
        let link = Link {
            bridge: source.unwrap_or_default().into(),
            vlan: tag.number("vlan/tag/@id"),
            mac: tag.get("mac/@address").map(str::to_lowercase),
            options: NicOptions {
                model: tag.get("model/@type").map(str::to_lowercase),
                mtu: tag.number("mtu/@size"),
                rate: Some(Size(kibibytes.saturating_mul(1024))),
                firewall: Some(false),
                link_down: Some(tag.get("link/@state") == Some("down")),
            },
        };
        Self { link, tag, place: nic.range() }
    }

    /// Whether the NIC of a running guest differs from this one only in what waits for a start, if at all.
    pub fn is_plugged_in_like(&self, running: &Self) -> bool {
        let live_part = |nic: &Self| (nic.link.options.rate, nic.link.options.link_down);
        self.link.is_met_by(&running.link) && live_part(self) == live_part(running)
    }
}
