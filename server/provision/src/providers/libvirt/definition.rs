//! Writes what is declared and differs into a domain's XML. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::diagnostic::Problem;
use roxmltree::{Document, Node};

use super::devices::{EXTRA_ALIAS, is_extra};
use super::domain::{Domain, Note};
use super::drives::{flags_differ, new_disk};
use super::names::usual_bus_of;
use super::xml::{Edits, Element, element};
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{DiskFormat, Dropped, FleetId, Vm, VmSpec, own_text};

const TPM: &str = "<tpm model='tpm-crb'><backend type='emulator' version='2.0'/></tpm>";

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

/// What is to be changed in a domain.
pub(super) struct Revision<'a> {
    pub fleet: &'a FleetId,
    pub vm: &'a Vm,
    pub wanted: &'a VmSpec,
    pub dropped: &'a Dropped,
    /// The path and the format of each disk that it lacks, by the disk's name.
    pub volumes: &'a BTreeMap<String, (String, DiskFormat)>,
    /// libvirt's own networks.
    pub networks: &'a BTreeSet<String>,
}

impl Revision<'_> {
    /// `None` if nothing differs.
    pub fn of(&self, old: &Domain) -> Result<Option<String>> {
        let mut domain = self.extras(&self.disks(self.machine(old)?)?)?;
        for (number, nic) in self.wanted.nics.iter().enumerate() {
            domain = domain.with_nic(number, &nic.link, self.vm, self.networks)?;
        }
        domain = domain.without_nics(&self.dropped.nics)?;
        Ok((domain.xml != old.xml).then_some(domain.xml))
    }

    fn machine(&self, domain: &Domain) -> Result<Domain> {
        let mut note = domain.note.clone();
        if !self.wanted.ignore.contains("name") {
            note.name = Some(self.wanted.name.clone()).filter(|name| *name != domain.name);
        }
        let edited = domain.edited(|root, devices, edits| {
            if let Some(text) = self.wanted.description.as_ref().filter(|text| **text != own_text(&domain.description))
            {
                edits.put(root, "description", element("description", self.fleet.described(text, self.vm)));
            }
            if let Some(memory) = self.wanted.memory.filter(|memory| Some(*memory) != domain.memory) {
                for name in ["memory", "currentMemory"] {
                    edits.put(root, name, format!("<{name} unit='KiB'>{}</{name}>", memory.0 / 1024));
                }
            }
            if self.wanted.tpm == Some(true) && domain.tpm.is_none() {
                edits.append(devices, TPM);
            }
            self.processors(domain, root, edits, &mut note);
        })?;
        edited.with_note(&note)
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

    fn disks(&self, mut domain: Domain) -> Result<Domain> {
        if let Some(disk) = domain.boot_disk().filter(|disk| flags_differ(&self.wanted.boot_disk, &disk.options)) {
            domain = domain.with_drive(disk.tag.clone(), &self.wanted.boot_disk)?;
        }
        for (name, wanted) in &self.wanted.disks {
            let (slot, options) = (wanted.slot.as_deref().unwrap_or_default(), &wanted.options);
            let disk = match (domain.disk(slot), self.volumes.get(name)) {
                (Some(disk), _) if flags_differ(options, &disk.options) => disk.tag.clone(),
                (None, Some((path, format))) => {
                    new_disk(slot, options.bus.unwrap_or(usual_bus_of(slot)), path, *format).with("serial", name)
                }
                _ => continue,
            };
            domain = domain.with_drive(disk, options)?;
        }
        Ok(domain)
    }

    fn extras(&self, domain: &Domain) -> Result<Domain> {
        let applied = domain.note.devices.as_ref();
        let Some(text) = self.wanted.options.get("devices").filter(|text| Some(*text) != applied) else {
            return Ok(domain.clone());
        };
        let new = extra_devices(text).map_err(|problem| Failed(problem.into()))?;
        // libvirt keeps no alias for a display.
        let had_display = applied.is_some_and(|old| old.contains("<graphics"));
        let edited = domain.edited(|_, devices, edits| {
            let stale = devices.children().filter(|it| is_extra(*it) || (had_display && it.has_tag_name("graphics")));
            stale.for_each(|device| edits.replace(device.range(), ""));
            edits.append(devices, new);
        })?;
        edited.with_note(&Note { devices: Some(text.clone()), ..domain.note.clone() })
    }
}

#[cfg(test)]
mod tests {
    use fleetd_shared::units::{GIB, Size};

    use super::*;
    use crate::vm::{Addressing, Disk, DiskOptions, Link, Nic};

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
        let revision =
            Revision { fleet: &FleetId::generate(), vm, wanted, dropped, volumes: &BTreeMap::new(), networks };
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
    fn a_disk_gets_a_thread_that_no_other_device_has() {
        let disk = |slot: &str, bus: &str, more: &str| {
            format!("<disk device='disk'><target dev='{slot}' bus='{bus}'/>{more}</disk>")
        };
        let old = Domain::parse(&format!(
            "<domain><name>old</name><iothreads>1</iothreads><iothreadids><iothread id='2'/></iothreadids><devices>
             {}{}<controller type='scsi' index='0' model='lsilogic'/></devices></domain>",
            disk("vda", "virtio", "<driver iothread='2'/>"),
            disk("sda", "scsi", "<address type='drive' controller='0' unit='0'/>"),
        ))
        .unwrap();
        let with_thread = |iothread| {
            let options = DiskOptions { iothread: Some(iothread), ..DiskOptions::default() };
            let disks = [("data".into(), Disk { size: Size(GIB), slot: Some("sda".into()), options })].into();
            VmSpec { disks, ..on(&[]) }
        };
        let nothing = Dropped::default();
        assert!(revised(&old, &with_thread(false), &nothing).is_none());
        let new = revised(&old, &with_thread(true), &nothing).unwrap();
        assert_eq!(new.io_threads, [1, 2].into());
        assert_eq!(new.scsi_controllers[1].get("driver/@iothread"), Some("1"));
        assert_eq!(new.disk("sda").unwrap().tag.get("address/@controller"), Some("1"));
        assert!(revised(&new, &with_thread(true), &nothing).is_none());
    }

    #[test]
    fn the_devices_option_cannot_leave_its_element() {
        for text in ["</devices><name>x</name><devices>", "<watchdog", "watchdog"] {
            assert!(check_option("devices", text).unwrap_err().to_string().contains("write elements"), "{text}");
        }
    }
}
