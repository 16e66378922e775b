//! Writes a domain's XML: a new one, and what is declared and differs. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::diagnostic::Problem;
use roxmltree::{Document, Node};

use super::domain::{Domain, EXTRA_ALIAS, NAMESPACE, Note, USER_NETWORK, is_extra};
use super::volumes::Volume;
use super::xml::{self, Edits, Element, element, escape};
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{Dropped, Firmware, Link, Vm, VmSpec};

pub(super) const BOOT_SLOT: &str = "vda";
/// A q35 machine takes a device while it runs only on a port that it was started with.
const PORTS: usize = 14;

/// The short names are QEMU's and Proxmox's.
pub fn check_option(key: &str, value: &str) -> Result<(), Problem> {
    if key != "devices" {
        return Err(Problem::new(format!("libvirt has no option `{key}`")).next("there is only `devices`, with XML"));
    }
    extra_devices(value).map(drop)
}

/// Each gets an alias, by which it is found again when the option changes.
fn extra_devices(text: &str) -> Result<String, Problem> {
    let wrapped = format!("<devices>{text}</devices>");
    let mistake = |cause: String| Problem::new(cause).next("write elements as they stand in a domain's <devices>");
    let document = Document::parse(&wrapped).map_err(|error| mistake(format!("this is not XML: {error}")))?;
    let root = document.root_element();
    if root.children().any(|child| child.is_text() && !child.source().trim().is_empty()) {
        return Err(mistake("this is text, not XML".into()));
    }
    let aliased = |(number, device): (usize, Node<'_, '_>)| {
        let (name, attributes) = (device.tag_name().name(), device.attributes_except(&[]));
        format!(
            "<{name}{attributes}>{}<alias name='{EXTRA_ALIAS}{number}'/></{name}>",
            device.children_except(&["alias"])
        )
    };
    Ok(root.children().filter(Node::is_element).enumerate().map(aliased).collect())
}

pub(super) struct Hardware<'a> {
    pub uuid: &'a str,
    pub description: &'a str,
    pub has_kvm: bool,
    pub disk: &'a Volume,
    pub installer: Option<&'a Volume>,
    pub seed: &'a Volume,
}

/// What only creation sets. The CD-ROMs are SCSI, because cloud kernels have no driver for q35's SATA.
pub(super) fn new(vm: &Vm, Hardware { uuid, description, has_kvm, disk, installer, seed }: &Hardware<'_>) -> String {
    let cdrom = |slot: &str, volume: &Volume, boot: &str| {
        let source = escape(&volume.path);
        format!(
            "<disk type='file' device='cdrom'><driver name='qemu' type='raw'/><source file='{source}'/>\
             <target dev='{slot}' bus='scsi'/><readonly/>{boot}</disk>"
        )
    };
    let (kind, cpu) = if *has_kvm { ("kvm", "host-passthrough") } else { ("qemu", "maximum") };
    let firmware = if vm.spec.firmware == Some(Firmware::Uefi) { " firmware='efi'" } else { "" };
    let (name, description) = (element("name", &vm.spec.name), element("description", description));
    let drives = [
        disk_xml(BOOT_SLOT, disk, "<boot order='1'/>"),
        cdrom("sda", seed, ""),
        // The firmware passes over the disk for as long as that is empty.
        installer.map(|iso| cdrom("sdb", iso, "<boot order='2'/>")).unwrap_or_default(),
    ];
    let (drives, ports) = (drives.concat(), "<controller type='pci' model='pcie-root-port'/>".repeat(PORTS));
    format!(
        "<domain type='{kind}'>{name}<uuid>{uuid}</uuid>{description}
           <memory unit='MiB'>2048</memory><vcpu>1</vcpu><cpu mode='{cpu}'/>
           <os{firmware}><type arch='x86_64' machine='q35'>hvm</type></os>
           <features><acpi/><apic/></features><clock offset='utc'/>
           <devices>{drives}
             <controller type='pci' model='pcie-root'/>{ports}
             <controller type='scsi' model='virtio-scsi'/><controller type='usb' model='none'/>
             <serial type='pty'/><console type='pty'/>
             <channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>
             <video><model type='vga'/></video>
             <rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>
           </devices>
         </domain>"
    )
}

fn disk_xml(slot: &str, volume: &Volume, more: &str) -> String {
    format!(
        "<disk type='file' device='disk'><driver name='qemu' type='qcow2' discard='unmap'/><source file='{}'/>\
         <target dev='{}' bus='virtio'/>{more}</disk>",
        escape(&volume.path),
        escape(slot)
    )
}

/// What is to be changed in a domain.
pub(super) struct Revision<'a> {
    pub vm: &'a Vm,
    pub wanted: &'a VmSpec,
    pub dropped: &'a Dropped,
    /// The volumes of the disks that it lacks, by the disks' names.
    pub volumes: &'a BTreeMap<String, Volume>,
    /// libvirt's own networks. Any other `bridge` is one of the host's.
    pub networks: &'a BTreeSet<String>,
}

impl Revision<'_> {
    /// `None` if nothing differs.
    pub fn of(&self, domain: &Domain) -> Result<Option<String>> {
        let document = xml::parse(&domain.xml)?;
        let (root, mut edits, mut note) = (document.root_element(), Edits::default(), domain.note.clone());
        let devices = root.at("devices").ok_or_else(|| Failed(format!("{} has no devices", domain.name)))?;
        if !self.wanted.ignore.contains("name") {
            note.name = Some(self.wanted.name.clone()).filter(|name| *name != domain.name);
        }
        if let Some(memory) = self.wanted.memory.filter(|memory| Some(*memory) != domain.memory) {
            for name in ["memory", "currentMemory"] {
                edits.put(root, name, format!("<{name} unit='KiB'>{}</{name}>", memory.0 / 1024));
            }
        }
        self.processors(domain, root, &mut edits, &mut note);
        self.disks(domain, devices, &mut edits);
        self.nics(domain, devices, &mut edits, &mut note);
        self.extras(devices, &mut edits, &mut note)?;
        if note != domain.note {
            let others = root.at("metadata").into_iter().flat_map(|metadata| metadata.children());
            let others: String =
                others.filter(|node| !node.has_tag_name((NAMESPACE, "vm"))).map(Element::source).collect();
            edits.put(root, "metadata", format!("<metadata>{others}{}</metadata>", note.to_xml()));
        }
        Ok((!edits.is_empty()).then(|| edits.applied_to(&domain.xml)))
    }

    fn processors<'a>(&self, domain: &Domain, root: Node<'a, 'a>, edits: &mut Edits, note: &mut Note) {
        let (sockets, cores) =
            (self.wanted.sockets.unwrap_or(domain.sockets), self.wanted.cores.unwrap_or(domain.cores));
        let (old, kind) = (root.at("cpu"), self.wanted.cpu.as_ref().filter(|kind| **kind != domain.cpu));
        let is_resized = (sockets, cores) != (domain.sockets, domain.cores);
        let (mut stale, mut topology) = (Vec::new(), String::new());
        if is_resized {
            let kept = root.at("vcpu").map(|vcpu| vcpu.attributes_except(&["current"])).unwrap_or_default();
            edits.put(root, "vcpu", format!("<vcpu{kept}>{}</vcpu>", sockets * cores));
            topology = format!("<topology sockets='{sockets}' cores='{cores}' threads='1'/>");
            stale.push("topology");
        }
        let (attributes, model) = match kind.map(String::as_str) {
            None if !is_resized => return,
            None => (old.map(|cpu| cpu.attributes_except(&[])).unwrap_or_default(), String::new()),
            Some("host") => (" mode='host-passthrough'".into(), String::new()),
            Some("host-model") => (" mode='host-model'".into(), String::new()),
            Some("max") => (" mode='maximum'".into(), String::new()),
            Some(model) => (" mode='custom'".into(), element("model", model)),
        };
        if kind.is_some() {
            note.cpu = kind.cloned();
            stale.extend(["model", "vendor", "cache"]);
        }
        let kept = old.map(|cpu| cpu.children_except(&stale)).unwrap_or_default();
        edits.put(root, "cpu", format!("<cpu{attributes}>{model}{topology}{kept}</cpu>"));
    }

    fn disks(&self, domain: &Domain, devices: Node<'_, '_>, edits: &mut Edits) {
        for (name, volume) in self.volumes {
            let slot = self.wanted.disks.get(name).and_then(|disk| disk.slot.as_deref()).unwrap_or_default();
            edits.append(devices, disk_xml(slot, volume, &element("serial", name)));
        }
        let gone = domain.disks().filter(|disk| self.dropped.disks.contains(&disk.slot));
        gone.for_each(|disk| edits.replace(disk.place.clone(), ""));
    }

    fn nics<'a>(&self, domain: &Domain, devices: Node<'a, 'a>, edits: &mut Edits, note: &mut Note) {
        for (number, nic) in self.wanted.nics.iter().enumerate() {
            let Some(present) = domain.nics.get(&number) else {
                let mac = nic.link.mac.clone().unwrap_or_else(|| self.vm.mac(number));
                let new = self.interface(&nic.link, Some(&mac), "<model type='virtio'/>");
                match domain.nics.range(number..).next() {
                    Some((_, later)) => edits.replace(later.place.start..later.place.start, new),
                    None => edits.append(devices, new),
                }
                note.gaps.remove(&number);
                continue;
            };
            let old = devices.all("interface").find(|old| old.range() == present.place);
            if let Some(old) = old.filter(|_| !nic.link.is_met_by(&present.link)) {
                let mac = nic.link.mac.as_ref().or(present.link.mac.as_ref());
                edits.replace(
                    old.range(),
                    self.interface(&nic.link, mac, &old.children_except(&["mac", "source", "vlan"])),
                );
            }
        }
        for (number, nic) in domain.nics.iter().filter(|(number, _)| self.dropped.nics.contains(number)) {
            edits.replace(nic.place.clone(), "");
            note.gaps.extend(
                domain.nics.keys().any(|later| later > number && !self.dropped.nics.contains(later)).then_some(*number),
            );
        }
    }

    fn interface(&self, link: &Link, mac: Option<&String>, rest: &str) -> String {
        let (kind, source) = match escape(&link.bridge) {
            name if self.networks.contains(&link.bridge) => ("network", format!("<source network='{name}'/>")),
            name if name == USER_NETWORK => ("user", String::new()),
            name => ("bridge", format!("<source bridge='{name}'/>")),
        };
        let mac = mac.map(|mac| format!("<mac address='{}'/>", escape(mac))).unwrap_or_default();
        let vlan = link.vlan.map(|vlan| format!("<vlan><tag id='{vlan}'/></vlan>")).unwrap_or_default();
        format!("<interface type='{kind}'>{mac}{source}{vlan}{rest}</interface>")
    }

    fn extras<'a>(&self, devices: Node<'a, 'a>, edits: &mut Edits, note: &mut Note) -> Result<()> {
        let Some(text) = self.wanted.options.get("devices").filter(|text| Some(*text) != note.devices.as_ref()) else {
            return Ok(());
        };
        // libvirt keeps no alias for a display.
        let had_display = note.devices.as_ref().is_some_and(|old| old.contains("<graphics"));
        let stale =
            devices.children().filter(|device| is_extra(*device) || (had_display && device.has_tag_name("graphics")));
        stale.for_each(|device| edits.replace(device.range(), ""));
        edits.append(devices, extra_devices(text).map_err(|problem| Failed(problem.into()))?);
        note.devices = Some(text.clone());
        Ok(())
    }
}

pub(super) fn with_description(domain: &Domain, description: &str) -> Result<String> {
    let mut edits = Edits::default();
    edits.put(xml::parse(&domain.xml)?.root_element(), "description", element("description", description));
    Ok(edits.applied_to(&domain.xml))
}

#[cfg(test)]
mod tests {
    use fleetd_shared::units::{GIB, Size};

    use super::*;
    use crate::vm::{Addressing, Nic};

    const HAND_MADE: &str = "<domain type='kvm' xmlns:qemu='urn:q'><name>old</name>
        <metadata><os:id xmlns:os='urn:os' os:kind='debian'/></metadata><memory unit='KiB'>1024</memory>
        <vcpu placement='static' current='2'>4</vcpu>
        <cpu mode='host-model' check='partial'><topology sockets='1' cores='2' threads='2'/></cpu>
        <devices>
          <interface type='bridge'><mac address='52:54:00:00:00:0A'/><source bridge='a'/><model type='e1000'/></interface>
          <interface type='bridge'><mac address='52:54:00:00:00:0B'/><source bridge='b'/></interface>
          <interface type='network'><mac address='52:54:00:00:00:0C'/><source network='theirs'/></interface>
        </devices><qemu:commandline/></domain>";

    fn revised(domain: &Domain, wanted: &VmSpec, dropped: &Dropped) -> Option<Domain> {
        let (vm, networks) = (&Vm::new("old".parse().unwrap(), wanted.clone()), &["inner".into()].into());
        let revision = Revision { vm, wanted, dropped, volumes: &BTreeMap::new(), networks };
        revision.of(domain).unwrap().map(|text| Domain::parse(&text).unwrap())
    }

    fn on(bridges: &[&str]) -> VmSpec {
        let nic = |bridge: &&str| Nic {
            link: Link { bridge: bridge.to_string(), ..Link::default() },
            addressing: Addressing::Dhcp,
            gateway: None,
            addressing6: None,
            gateway6: None,
            dns: Vec::new(),
            search_domain: None,
        };
        VmSpec { name: "old".into(), nics: bridges.iter().map(nic).collect(), ..VmSpec::default() }
    }

    #[test]
    fn only_what_differs_is_written_and_the_rest_is_kept() {
        let (old, nothing) = (Domain::parse(HAND_MADE).unwrap(), Dropped::default());
        assert!(revised(&old, &VmSpec { cores: Some(4), ..on(&["a"]) }, &nothing).is_none());

        let options = [("devices".into(), "<watchdog model='a&amp;b'/>".into())].into();
        let (cpu, memory) = (Some("EPYC".into()), Some(Size(GIB)));
        let wanted = VmSpec { name: "new".into(), sockets: Some(2), cpu, memory, options, ..on(&["inner"]) };
        let new = revised(&old, &wanted, &nothing).unwrap();
        assert_eq!((new.called().as_str(), new.sockets, new.cores, new.cpu.as_str()), ("new", 2, 4, "EPYC"));
        assert_eq!(new.nics[&0].link, Link { bridge: "inner".into(), ..old.nics[&0].link.clone() });
        for kept in ["os:kind='debian'", "<qemu:commandline/>", "type='e1000'", "<vcpu placement='static'>8<"] {
            assert!(new.xml.contains(kept), "{kept} in {}", new.xml);
        }
        assert!(revised(&new, &wanted, &nothing).is_none());
    }

    #[test]
    fn dropping_a_nic_twice_spares_the_one_that_someone_else_added() {
        let dropped = Dropped { nics: [1].into(), ..Dropped::default() };
        let bridges =
            |domain: &Domain| domain.nics.iter().map(|(n, nic)| format!("{n}{}", nic.link.bridge)).collect::<Vec<_>>();
        let fewer = revised(&Domain::parse(HAND_MADE).unwrap(), &on(&["a"]), &dropped).unwrap();
        assert_eq!(bridges(&fewer), ["0a", "2theirs"]);
        assert!(revised(&fewer, &on(&["a"]), &dropped).is_none());
        assert_eq!(bridges(&revised(&fewer, &on(&["a", "c"]), &Dropped::default()).unwrap()), ["0a", "1c", "2theirs"]);
    }

    #[test]
    fn the_devices_option_cannot_leave_its_element() {
        for text in ["</devices><name>x</name><devices>", "<watchdog", "watchdog"] {
            assert!(check_option("devices", text).unwrap_err().to_string().contains("write elements"), "{text}");
        }
    }
}
