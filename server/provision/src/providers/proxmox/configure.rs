//! Writes a VM's settings: only what is declared and differs.

use std::net::IpAddr;

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::units::{MIB, Size};
use reqwest::Method;

use super::config::{Config, Properties};
use super::steps::allocation;
use super::{Proxmox, snippets};
use crate::plan::{option_holds, wanted_tags};
use crate::providers::ProviderError::Failed;
use crate::providers::Result;
use crate::vm::{Addressing, Dropped, Firmware, Link, Nic, Vm, VmSpec};

/// Proxmox's keys that have a field of their own, or that fleetd itself must set. Each with what to use.
const OWN_KEYS: &[(&str, &str)] = &[
    ("cores sockets cpu memory balloon tags name", "the VM's own field"),
    ("bios efidisk", "`firmware`"),
    ("onboot", "`start_at_boot`"),
    ("net ipconfig nameserver searchdomain", "`network` or `nics`"),
    ("scsi virtio sata ide unused", "`disks`"),
    ("cicustom ciuser cipassword sshkeys ciupgrade", "`users` or `cloud_init`"),
    ("description smbios digest delete revert force template lock skiplock vmid node", "another key"),
];

pub fn check_option(key: &str) -> Result<(), Problem> {
    let stem = key.trim_end_matches(|c: char| c.is_ascii_digit());
    match OWN_KEYS.iter().find(|(keys, _)| keys.split(' ').any(|own| own == stem)) {
        Some((_, instead)) => Err(Problem::new(format!("fleetd sets `{key}` itself")).next(format!("use {instead}"))),
        None => Ok(()),
    }
}

#[derive(Default)]
struct Writes {
    set: Vec<(String, String)>,
    deleted: Vec<String>,
}

impl Writes {
    fn set(&mut self, key: impl ToString, value: impl ToString) {
        self.set.push((key.to_string(), value.to_string()));
    }

    fn set_link(&mut self, config: &Config, number: usize, link: &Link) {
        let key = format!("net{number}");
        let present = config.properties(&key);
        if !present.as_ref().is_some_and(|present| link.is_met_by(&present.link())) {
            let mut nic = present.unwrap_or_else(|| Properties::parse("virtio"));
            nic.set_link(link);
            self.set(key, nic);
        }
    }

    fn into_parameters(mut self) -> Vec<(String, String)> {
        self.set.extend((!self.deleted.is_empty()).then(|| ("delete".into(), self.deleted.join(","))));
        self.set
    }
}

fn ipconfig(nic: &Nic) -> String {
    let part = |addressing: Addressing, gateway: Option<IpAddr>, version: &str| match addressing {
        Addressing::Static(address) => {
            let version = if address.addr().is_ipv6() { "6" } else { "" };
            format!(
                "ip{version}={address}{}",
                gateway.map(|gateway| format!(",gw{version}={gateway}")).unwrap_or_default()
            )
        }
        other => format!("ip{version}={other}"),
    };
    nic.addressing6
        .iter()
        .fold(part(nic.addressing, nic.gateway, ""), |first, six| format!("{first},{}", part(*six, nic.gateway6, "6")))
}

impl Proxmox {
    /// The site's, or else that of the boot disk.
    fn disk_storage(&self, config: &Config) -> Result<String> {
        let own = || Some(config.boot_disk()?.1.volume().split_once(':')?.0.into());
        self.site
            .storage
            .clone()
            .or_else(own)
            .ok_or_else(|| Failed("there is no storage for a new drive; give the site a `storage`".into()))
    }

    pub(super) async fn prepare(&self, vm: &mut Vm) -> Result<()> {
        let located = self.ours(vm).await?;
        let (config, spec, mut writes) = (&located.config, &vm.spec, Writes::default());
        // What is meant for the template itself would mislabel a clone, or keep it from ever being destroyed.
        writes
            .deleted
            .extend(["tags", "protection"].into_iter().filter(|key| config.get(key).is_some()).map(String::from));
        for (number, nic) in spec.nics.iter().enumerate() {
            writes.set_link(config, number, &Link { mac: Some(vm.mac(number)), ..nic.link.clone() });
        }
        if let Some(firmware) = spec.firmware {
            writes.set("bios", if firmware == Firmware::Uefi { "ovmf" } else { "seabios" });
        }
        if spec.firmware == Some(Firmware::Uefi) && config.get("efidisk0").is_none() {
            writes.set("efidisk0", format!("{}:1,efitype=4m", self.disk_storage(config)?));
        }
        let free_slot = |slots: &[&'static str]| {
            slots
                .iter()
                .copied()
                .find(|slot| config.get(slot).is_none())
                .ok_or_else(|| Failed("the template has no free slot for first boot's drive".into()))
        };
        if let Some(snippets) = &self.site.snippets {
            writes.set("cicustom", snippets::cicustom(snippets, vm));
            if config.cloud_init_drive().is_none() {
                writes.set(
                    free_slot(&["ide2", "ide0", "ide3", "ide1"])?,
                    format!("{}:cloudinit", self.disk_storage(config)?),
                );
            }
            spec.nics
                .iter()
                .enumerate()
                .for_each(|(number, nic)| writes.set(format!("ipconfig{number}"), ipconfig(nic)));
            if spec.nics.is_empty() && config.get("ipconfig0").is_none() {
                writes.set("ipconfig0", "ip=dhcp");
            }
            if let Some(nic) = spec.nics.iter().find(|nic| !nic.dns.is_empty()) {
                writes.set("nameserver", nic.dns.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "));
            }
            spec.nics
                .first()
                .and_then(|nic| nic.search_domain.as_ref())
                .into_iter()
                .for_each(|domain| writes.set("searchdomain", domain));
        } else {
            // With two seeds, cloud-init would pick either.
            writes.deleted.extend(config.cloud_init_drive().map(String::from));
            let medium = self.seed_volume(vm);
            if config.drives().all(|(_, drive)| drive.volume() != medium) {
                // Cloud kernels have a driver for the boot disk's controller, and may lack one for q35's IDE.
                let is_scsi = config.boot_disk().is_some_and(|(slot, ..)| slot.starts_with("scsi"));
                writes.set(
                    free_slot(&["scsi30", "ide0", "ide3", "ide1"][usize::from(!is_scsi)..])?,
                    format!("{medium},media=cdrom"),
                );
            }
        }
        self.write(&located, writes.into_parameters()).await
    }

    pub(super) async fn configure(&self, vm: &mut Vm, wanted: &VmSpec, dropped: &Dropped) -> Result<()> {
        let located = self.ours(vm).await?;
        self.write(&located, self.differences(&located.config, wanted, dropped)?.into_parameters()).await?;
        if let Some(pool) = wanted.pool.as_ref().filter(|_| wanted.pool != located.pool) {
            let parameters = [
                ("poolid", pool.clone()),
                ("vms", super::vmid_of(vm.guest_id).to_string()),
                ("allow-move", "1".into()),
            ];
            match self.client.run(Method::PUT, "pools", &parameters).await {
                Err(Failed(reason)) if reason.contains("already a pool member") => {}
                other => other?,
            }
        }

        let located = self.ours(vm).await?;
        let (boot, present) = (located.config.boot_disk(), located.config.settings().disks.unwrap_or_default());
        let further = wanted.disks.values().filter_map(|disk| {
            present.get_key_value(disk.slot.as_ref()?).map(|(slot, size)| (slot.as_str(), *size, disk.size))
        });
        let boot = boot.zip(wanted.disk).map(|((slot, _, size), wanted)| (slot, size, wanted));
        let too_small: Vec<(&str, Size, Size)> =
            boot.into_iter().chain(further).filter(|(_, size, wanted)| size < wanted).collect();
        for (slot, _, wanted) in too_small {
            let parameters = [("disk", slot.into()), ("size", format!("{}M", wanted.0 / MIB))];
            self.client.run(Method::PUT, &format!("{}/resize", located.path), &parameters).await?;
        }

        let to_erase: Vec<String> = dropped.disks.iter().filter(|slot| present.contains_key(*slot)).cloned().collect();
        if !to_erase.is_empty() {
            // Without `force` a disk would only be detached.
            let erase = Writes { set: vec![("force".into(), "1".into())], deleted: to_erase };
            self.write(&self.ours(vm).await?, erase.into_parameters()).await?;
        }
        Ok(())
    }

    fn differences(&self, config: &Config, wanted: &VmSpec, dropped: &Dropped) -> Result<Writes> {
        fn changed<T: PartialEq>(wanted: Option<T>, present: Option<T>) -> Option<T> {
            wanted.filter(|wanted| Some(wanted) != present.as_ref())
        }
        let (present, mut writes) = (config.settings(), Writes::default());
        // Proxmox refuses a balloon that is larger than the memory, and one that is not set follows it.
        let fitting = wanted.memory.filter(|memory| config.get("balloon").is_some() && Some(*memory) < present.balloon);
        let balloon_now = present
            .balloon
            .filter(|_| config.get("balloon").is_some() || changed(wanted.memory, present.memory).is_none());
        let numbers = [
            ("cores", changed(wanted.cores, present.cores).map(u64::from)),
            ("sockets", changed(wanted.sockets, present.sockets).map(u64::from)),
            ("memory", changed(wanted.memory, present.memory).map(|size| size.0 / MIB)),
            ("balloon", changed(wanted.balloon.or(fitting), balloon_now).map(|size| size.0 / MIB)),
            ("onboot", changed(wanted.start_at_boot, present.start_at_boot).map(u64::from)),
        ];
        numbers
            .into_iter()
            .filter_map(|(key, number)| Some((key, number?)))
            .for_each(|(key, number)| writes.set(key, number));
        if present.name.as_ref() != Some(&wanted.name) && !wanted.ignore.contains("name") {
            writes.set("name", &wanted.name);
        }
        if let Some(kind) = changed(wanted.cpu.as_ref(), present.cpu.as_ref()) {
            let mut cpu = config.properties("cpu").unwrap_or_else(|| Properties::parse(""));
            cpu.set_main("cputype", kind);
            writes.set("cpu", cpu);
        }
        wanted.nics.iter().enumerate().for_each(|(number, nic)| writes.set_link(config, number, &nic.link));
        writes
            .deleted
            .extend(dropped.nics.iter().map(|number| format!("net{number}")).filter(|key| config.get(key).is_some()));
        match wanted_tags(&config.tags(), &dropped.tags, &wanted.tags) {
            tags if tags == config.tags() => {}
            tags if tags.is_empty() => writes.deleted.push("tags".into()),
            tags => writes.set("tags", Vec::from_iter(tags).join(";")),
        }
        for (name, disk) in &wanted.disks {
            if let Some(slot) = disk.slot.as_ref().filter(|slot| config.get(slot).is_none()) {
                let storage = disk.storage.clone().map_or_else(|| self.disk_storage(config), Ok)?;
                writes.set(slot, format!("{},serial={name}", allocation(&storage, disk.size)));
            }
        }
        let unmet = wanted
            .options
            .iter()
            .filter(|(key, value)| !config.get(key).is_some_and(|present| option_holds(value, present)));
        unmet.for_each(|(key, value)| writes.set(key, value));
        Ok(writes)
    }
}
