//! What a domain's XML says, and the simplest changes to it. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;

use fleetd_shared::units::Size;
use roxmltree::Node;

use super::devices::{Drive, Interface, is_extra, path_of};
use super::tag::Tag;
use super::xml::{self, Edits, Element, escape};
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::Firmware;

pub(super) const NAMESPACE: &str = "urn:fleetd:vm";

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
    pub scsi_controllers: Vec<Tag>,
    /// The ids of the threads that it has for disks.
    pub io_threads: BTreeSet<u32>,
    pub nics: BTreeMap<usize, Interface>,
    pub tpm: Option<Range<usize>>,
    /// Every file or device that it reads, backing files too.
    pub paths: BTreeSet<String>,
    pub note: Note,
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
    /// The disks that an imported VM kept through a rebuild. They are its own, though they have no name of ours.
    pub adopted: BTreeSet<String>,
    /// The two volumes of a disk that is being moved. The one that the domain does not end up with is deleted.
    pub moving: BTreeSet<String>,
}

impl Note {
    fn read<'a>(note: Node<'a, 'a>) -> Self {
        let text = |path| note.get(path).map(String::from);
        let texts = |name| note.all(name).filter_map(|child| child.text()).map(String::from).collect();
        let gaps = note.get("@gaps").unwrap_or_default().split(' ').filter_map(|gap| gap.parse().ok()).collect();
        let devices = note.at("devices").map(|devices| devices.text().unwrap_or_default().into());
        Self {
            name: text("@name"),
            cpu: text("@cpu"),
            gaps,
            devices,
            adopted: texts("adopted"),
            moving: texts("moving"),
        }
    }

    fn to_xml(&self) -> String {
        let gaps = self.gaps.iter().map(usize::to_string).reduce(|gaps, gap| format!("{gaps} {gap}"));
        let attributes: String = [("name", &self.name), ("cpu", &self.cpu), ("gaps", &gaps)]
            .iter()
            .filter_map(|(name, value)| Some(format!(" {name}='{}'", escape(value.as_ref()?))))
            .collect();
        let devices = self.devices.iter().map(|text| xml::element("fleetd:devices", text));
        let adopted = self.adopted.iter().map(|path| xml::element("fleetd:adopted", path));
        let moving = self.moving.iter().map(|path| xml::element("fleetd:moving", path));
        let children: String = devices.chain(adopted).chain(moving).collect();
        format!("<fleetd:vm xmlns:fleetd='{NAMESPACE}'{attributes}>{children}</fleetd:vm>")
    }
}

/// Those that are not listed get the lowest ids that are free.
fn io_threads<'a>(root: Node<'a, 'a>) -> BTreeSet<u32> {
    let listed = root.at("iothreadids").into_iter().flat_map(|ids| ids.all("iothread"));
    let mut ids: BTreeSet<u32> = listed.filter_map(|thread| thread.get("@id")?.parse().ok()).collect();
    let count: u16 = root.get("iothreads").and_then(|count| count.parse().ok()).unwrap_or(0);
    let unlisted = usize::from(count).saturating_sub(ids.len());
    let free: Vec<u32> = (1..).filter(|id| !ids.contains(id)).take(unlisted).collect();
    ids.extend(free);
    ids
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
        let scsi_controllers: Vec<Tag> =
            devices("controller").filter(|it| it.get("@type") == Some("scsi")).map(Tag::copy_of).collect();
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
            drives: devices("disk").map(|disk| Drive::read(disk, &scsi_controllers)).collect(),
            scsi_controllers,
            io_threads: io_threads(root),
            nics: numbers.zip(devices("interface").filter(|nic| !is_extra(*nic)).map(Interface::read)).collect(),
            tpm: devices("tpm").find(|tpm| !is_extra(*tpm)).map(|tpm| tpm.range()),
            paths: sources.filter_map(path_of).collect(),
            note,
            xml: text.into(),
        })
    }

    /// The name that it has, or is about to get.
    pub fn called(&self) -> &String {
        self.note.name.as_ref().unwrap_or(&self.name)
    }

    pub fn drive(&self, slot: &str) -> Option<&Drive> {
        self.drives.iter().find(|drive| drive.slot == slot)
    }

    pub fn cdroms(&self) -> impl Iterator<Item = &Drive> {
        self.drives.iter().filter(|drive| drive.is_cdrom)
    }

    pub fn disks(&self) -> impl Iterator<Item = &Drive> {
        self.drives.iter().filter(|drive| drive.is_own_disk)
    }

    pub fn disk(&self, slot: &str) -> Option<&Drive> {
        self.disks().find(|disk| disk.slot == slot)
    }

    pub fn boot_disk(&self) -> Option<&Drive> {
        self.disks().min_by_key(|disk| disk.boot_order().unwrap_or(u32::MAX))
    }

    pub fn further_disks(&self) -> impl Iterator<Item = &Drive> {
        let boot_slot = self.boot_disk().map(|disk| &disk.slot);
        self.disks().filter(move |disk| Some(&disk.slot) != boot_slot)
    }

    pub fn nic_with(&self, mac: &Option<String>) -> Option<&Interface> {
        self.nics.values().find(|nic| nic.link.mac == *mac)
    }

    /// The domain after some edits, which are given its root element and its `<devices>`.
    pub fn edited(&self, edit: impl for<'a> FnOnce(Node<'a, 'a>, Node<'a, 'a>, &mut Edits)) -> Result<Self> {
        let document = xml::parse(&self.xml)?;
        let (root, mut edits) = (document.root_element(), Edits::default());
        let devices = root.at("devices").ok_or_else(|| Failed(format!("{} has no devices", self.name)))?;
        edit(root, devices, &mut edits);
        Self::parse(&edits.applied_to(&self.xml))
    }

    pub fn with_device(&self, device: impl Display) -> Result<Self> {
        self.edited(|_, devices, edits| edits.append(devices, device.to_string()))
    }

    pub fn with_replaced(&self, place: &Range<usize>, text: impl Display) -> Result<Self> {
        self.edited(|_, _, edits| edits.replace(place.clone(), text.to_string()))
    }

    pub fn without_drives(&self, goes: impl Fn(&Drive) -> bool) -> Result<Self> {
        let gone = self.drives.iter().filter(|drive| goes(drive));
        self.edited(|_, _, edits| gone.for_each(|drive| edits.replace(drive.place.clone(), "")))
    }

    /// With this text in a child of its root, like `description`.
    pub fn with_text(&self, name: &'static str, text: impl Display) -> Result<Self> {
        self.edited(|root, _, edits| edits.put(root, name, xml::element(name, text)))
    }

    pub fn with_note(&self, note: &Note) -> Result<Self> {
        if *note == self.note {
            return Ok(self.clone());
        }
        self.edited(|root, _, edits| {
            let all = root.at("metadata").into_iter().flat_map(|metadata| metadata.children());
            let others: String =
                all.filter(|node| !node.has_tag_name((NAMESPACE, "vm"))).map(Element::source).collect();
            edits.put(root, "metadata", format!("<metadata>{others}{}</metadata>", note.to_xml()));
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::settings::Located;
    use super::*;

    #[test]
    fn fuzzing_domains() {
        let sample = format!(
            "<domain id='1'><name>a</name><metadata><f:vm xmlns:f='{NAMESPACE}' gaps='0 2'/></metadata><vcpu>4</vcpu>\
             <memory unit='KiB'>1048576</memory><cpu mode='host-model'><topology sockets='2'/></cpu>\
             <iothreads>2</iothreads><devices><disk device='disk'><source file='/a'/><target dev='vda'/>\
             <iotune><read_iops_sec>5</read_iops_sec></iotune></disk><interface type='bridge'>\
             <mac address='52:54:00:00:00:01'/><source bridge='b'/><vlan><tag id='7'/></vlan>\
             <bandwidth><outbound average='9'/></bandwidth></interface></devices></domain>"
        );
        fleetd_fuzz::texts(&[&sample], |text| {
            Domain::parse(text).map(|it| Located::new(it.clone(), it).settings("default", true)).is_ok()
        });
    }
}
