//! What a domain's XML says. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fleetd_shared::units::Size;
use roxmltree::Node;

use super::xml::{self, Element, escape};
use crate::plan::Settings;
use crate::providers::Result;
use crate::vm::{Firmware, Link};

pub(super) const NAMESPACE: &str = "urn:fleetd:vm";
/// How the alias of a device from `options.devices` starts.
pub(super) const EXTRA_ALIAS: &str = "ua-fleetd-";
/// The `bridge` that stands for QEMU's own network, which needs no privilege.
pub(super) const USER_NETWORK: &str = "user";

#[derive(Debug, Clone)]
pub(super) struct Domain {
    pub xml: String,
    pub name: String,
    pub uuid: String,
    pub description: String,
    pub is_running: bool,
    pub firmware: Firmware,
    pub sockets: u32,
    /// With its threads counted as cores.
    pub cores: u32,
    pub cpu: String,
    pub memory: Option<Size>,
    pub drives: Vec<Drive>,
    pub nics: BTreeMap<usize, Interface>,
    /// Every file or device that it reads, backing files too.
    pub paths: BTreeSet<String>,
    pub note: Note,
}

#[derive(Debug, Clone)]
pub(super) struct Drive {
    pub slot: String,
    /// `None` for an empty drive, or one on the network.
    pub path: Option<String>,
    /// False for a CD-ROM, for what is shared or read-only, and for what `options.devices` added.
    pub is_own_disk: bool,
    boot_order: Option<u32>,
    pub place: Range<usize>,
}

#[derive(Debug, Clone)]
pub(super) struct Interface {
    pub link: Link,
    pub place: Range<usize>,
}

/// What fleetd keeps in a domain's metadata. A running domain has the note that it was started with.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Note {
    /// The name that it is to get, because libvirt renames only a domain that is switched off.
    pub name: Option<String>,
    /// The CPU as it was asked for. A running domain shows only what that came to.
    pub cpu: Option<String>,
    /// The numbers of NICs that were removed, so that the later ones keep theirs.
    pub gaps: BTreeSet<usize>,
    /// `options.devices`, as it was last applied.
    pub devices: Option<String>,
}

impl Note {
    fn read<'a>(note: Node<'a, 'a>) -> Self {
        let text = |path| note.get(path).map(String::from);
        let gaps = note.get("@gaps").unwrap_or_default().split(' ').filter_map(|gap| gap.parse().ok()).collect();
        let devices = note.at("devices").map(|devices| devices.text().unwrap_or_default().into());
        Self { name: text("@name"), cpu: text("@cpu"), gaps, devices }
    }

    pub fn to_xml(&self) -> String {
        let gaps = self.gaps.iter().map(usize::to_string).reduce(|gaps, gap| format!("{gaps} {gap}"));
        let attributes: String = [("name", &self.name), ("cpu", &self.cpu), ("gaps", &gaps)]
            .iter()
            .filter_map(|(name, value)| Some(format!(" {name}='{}'", escape(value.as_ref()?))))
            .collect();
        let devices = self.devices.as_ref().map(|text| xml::element("fleetd:devices", text)).unwrap_or_default();
        format!("<fleetd:vm xmlns:fleetd='{NAMESPACE}'{attributes}>{devices}</fleetd:vm>")
    }
}

pub(super) fn is_extra<'a>(device: Node<'a, 'a>) -> bool {
    device.get("alias/@name").is_some_and(|alias| alias.starts_with(EXTRA_ALIAS))
}

impl Domain {
    pub fn parse(text: &str) -> Result<Self> {
        let document = xml::parse(text)?;
        let root = document.root_element();
        let string = |path| root.get(path).unwrap_or_default().to_owned();
        let number = |path| root.get(path).and_then(|digits| digits.parse::<u32>().ok()).unwrap_or(1).max(1);
        let devices = |name| root.at("devices").into_iter().flat_map(move |devices| devices.all(name));
        let note =
            root.descendants().find(|node| node.has_tag_name((NAMESPACE, "vm"))).map(Note::read).unwrap_or_default();
        let numbers = (0..).filter(|number| !note.gaps.contains(number));
        let is_uefi = root.get("os/@firmware") == Some("efi") || root.get("os/loader/@type") == Some("pflash");
        let cpu = match root.get("cpu/@mode") {
            Some(mode) if mode != "custom" => crate::vm::cpu_name(mode),
            _ => root.get("cpu/model").unwrap_or("default"),
        };
        let sources = devices("disk").flat_map(|disk| disk.descendants()).filter(|node| node.has_tag_name("source"));
        Ok(Self {
            name: string("name"),
            uuid: string("uuid"),
            description: string("description"),
            is_running: root.has_attribute("id"),
            firmware: if is_uefi { Firmware::Uefi } else { Firmware::Bios },
            sockets: number("cpu/topology/@sockets"),
            cores: number("vcpu") / number("cpu/topology/@sockets"),
            cpu: cpu.into(),
            memory: root.size("memory"),
            drives: devices("disk").map(Drive::read).collect(),
            nics: numbers.zip(devices("interface").filter(|nic| !is_extra(*nic)).map(Interface::read)).collect(),
            paths: sources.filter_map(path_of).collect(),
            note,
            xml: text.into(),
        })
    }

    /// The name that it has, or is about to get.
    pub fn called(&self) -> &String {
        self.note.name.as_ref().unwrap_or(&self.name)
    }

    pub fn disks(&self) -> impl Iterator<Item = &Drive> {
        self.drives.iter().filter(|drive| drive.is_own_disk)
    }

    pub fn disk(&self, slot: &str) -> Option<&Drive> {
        self.disks().find(|disk| disk.slot == slot)
    }

    pub fn boot_disk(&self) -> Option<&Drive> {
        self.disks().min_by_key(|disk| disk.boot_order.unwrap_or(u32::MAX))
    }

    pub fn nic_with(&self, mac: &Option<String>) -> Option<&Interface> {
        self.nics.values().find(|nic| nic.link.mac == *mac)
    }

    pub fn text_at(&self, place: &Range<usize>) -> &str {
        &self.xml[place.clone()]
    }

    /// `live` is the same domain as it runs, and `sizes` has each disk's by its slot.
    pub fn settings(&self, live: &Self, sizes: &BTreeMap<String, Size>, start_at_boot: bool) -> Settings {
        let boot = self.boot_disk().map(|disk| &disk.slot);
        let further = self.disks().map(|disk| &disk.slot).filter(|slot| Some(*slot) != boot);
        let sized = |slot: &String| (slot.clone(), sizes.get(slot).copied().unwrap_or(Size(0)));
        Settings {
            running: live.is_running,
            name: Some(self.called().clone()),
            uuid: Some(self.uuid.clone()),
            description: self.description.clone(),
            firmware: Some(self.firmware),
            cores: Some(self.cores),
            sockets: Some(self.sockets),
            cpu: Some(self.cpu.clone()),
            memory: self.memory,
            disk: boot.and_then(|slot| sizes.get(slot).copied()),
            disks: Some(further.map(sized).collect()),
            slots: self.drives.iter().chain(&live.drives).map(|drive| drive.slot.clone()).collect(),
            nics: Some(self.nics.iter().map(|(number, nic)| (*number, nic.link.clone())).collect()),
            start_at_boot: Some(start_at_boot),
            options: Some(self.note.devices.iter().map(|text| ("devices".into(), text.clone())).collect()),
            pending: if live.is_running { self.ahead_of(live) } else { Vec::new() },
            ..Settings::default()
        }
    }

    fn ahead_of(&self, live: &Self) -> Vec<String> {
        let runs_with = |nic: &Interface| live.nic_with(&nic.link.mac).is_some_and(|own| own.link == nic.link);
        let differences = [
            ("name", *self.called() != self.name),
            ("cores", self.cores != live.cores),
            ("sockets", self.sockets != live.sockets),
            ("cpu", self.note.cpu != live.note.cpu),
            ("memory", self.memory != live.memory),
            ("disks", self.disks().any(|disk| live.disk(&disk.slot).is_none())),
            ("nics", self.nics.len() != live.nics.len() || !self.nics.values().all(runs_with)),
            ("options", self.note.devices != live.note.devices),
        ];
        differences.into_iter().filter(|(_, differs)| *differs).map(|(field, _)| field.into()).collect()
    }
}

/// A volume that is named by its pool comes out as `pool/volume`, which no absolute path looks like.
fn path_of<'a>(source: Node<'a, 'a>) -> Option<String> {
    let in_pool = || Some(format!("{}/{}", source.get("@pool")?, source.get("@volume")?));
    source.get("@file").or(source.get("@dev")).map(String::from).or_else(in_pool)
}

impl Drive {
    fn read<'a>(disk: Node<'a, 'a>) -> Self {
        let is_shared = disk.at("readonly").or(disk.at("shareable")).is_some();
        Self {
            slot: disk.get("target/@dev").unwrap_or_default().into(),
            path: disk.at("source").and_then(path_of),
            is_own_disk: disk.get("@device") == Some("disk") && !is_shared && !is_extra(disk),
            boot_order: disk.get("boot/@order").and_then(|order| order.parse().ok()),
            place: disk.range(),
        }
    }
}

impl Interface {
    fn read<'a>(nic: Node<'a, 'a>) -> Self {
        let source =
            ["source/@network", "source/@bridge", "source/@dev", "@type"].into_iter().find_map(|path| nic.get(path));
        let link = Link {
            bridge: source.unwrap_or_default().into(),
            vlan: nic.get("vlan/tag/@id").and_then(|id| id.parse().ok()),
            mac: nic.get("mac/@address").map(str::to_lowercase),
            ..Link::default()
        };
        Self { link, place: nic.range() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzing_domains() {
        let sample = format!(
            "<domain id='1'><name>a</name><metadata><f:vm xmlns:f='{NAMESPACE}' gaps='0 2'/></metadata><vcpu>4</vcpu>\
             <memory unit='KiB'>1048576</memory><cpu mode='host-model'><topology sockets='2'/></cpu><devices>\
             <disk device='disk'><source file='/a'/><target dev='vda'/></disk><interface type='bridge'>\
             <mac address='52:54:00:00:00:01'/><source bridge='b'/><vlan><tag id='7'/></vlan></interface></devices></domain>"
        );
        fleetd_fuzz::texts(&[&sample], |text| {
            Domain::parse(text).map(|it| it.settings(&it, &BTreeMap::new(), true)).is_ok()
        });
    }
}
