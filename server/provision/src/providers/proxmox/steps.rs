//! The steps of making, changing and destroying a VM. Each looks first, so repeating one does no harm.

use std::collections::BTreeSet;

use fleetd_shared::units::MIB;
use reqwest::Method;

use super::Proxmox;
use super::client::Poll;
use super::config::{Properties, number};
use super::observe::{Found, Located};
use crate::plan::wanted_tags;
use crate::providers::ProviderError::{self, Failed, IdTaken, Transient};
use crate::vm::{Addressing, Vm};

/// How long a guest may take to shut down before it is switched off.
const SHUTDOWN_SECONDS: u32 = 60;
const IDS_TRIED: usize = 1000;

impl Proxmox {
    /// Proxmox reserves nothing, so the clone may still find the id taken.
    pub(super) async fn reserve(&self, vm: &mut Vm, reserved: &BTreeSet<u32>) -> Result<(), ProviderError> {
        if vm.vmid.is_some() || vm.spec.vmid.is_some() {
            vm.vmid = vm.vmid.or(vm.spec.vmid);
            return Ok(());
        }
        let lowest = number(&self.client.get("cluster/nextid").await?).unwrap_or(100);
        let listing = self.listing().await?;
        for vmid in (lowest..u32::MAX).filter(|vmid| !reserved.contains(vmid) && !listing.has(*vmid)).take(IDS_TRIED) {
            if self.is_free(vmid).await? {
                vm.vmid = Some(vmid);
                return Ok(());
            }
        }
        Err(Failed(format!("no free vmid was found above {lowest}; set `vmid`")))
    }

    pub(super) async fn clone_template(&self, vm: &mut Vm) -> Result<(), ProviderError> {
        let vmid = vm.vmid.ok_or_else(|| Failed("the VM has no id yet".into()))?;
        let mut cloned = false;
        loop {
            match self.settled(vm).await? {
                Found::Ours(located) => {
                    vm.uuid = located.config.uuid();
                    return Ok(());
                }
                Found::Nothing if cloned => return Err(Transient(format!("VM {vmid} was cloned, but is not listed"))),
                Found::Nothing => {}
                Found::Foreign | Found::BeingCloned { .. } => return Err(IdTaken(vmid)),
            }
            let inventory = self.listing().await?.inventory();
            let reference = vm.spec.template.as_deref().unwrap_or_default();
            let template = inventory
                .template(reference, vm.node.as_deref())
                .ok_or_else(|| Failed(format!("the template {reference} is gone")))?;
            let description = format!("Managed by fleetd. Keep the next line.\n\n{}", self.mark(vm));
            let mut parameters = vec![
                ("newid", vmid.to_string()),
                ("name", vm.spec.name.clone()),
                ("description", description),
                ("full", "1".into()),
            ];
            parameters.extend(self.site.storage.clone().map(|storage| ("storage", storage)));
            parameters.extend(vm.node.clone().filter(|node| *node != template.node).map(|node| ("target", node)));
            let path = format!("nodes/{}/qemu/{}/clone", template.node, template.vmid);
            match self.client.run(Method::POST, &path, &parameters).await {
                // Another clone to this id got there first. It may be our own, from before a crash.
                Err(Failed(reason)) if reason.contains("already exists") => {}
                other => other?,
            }
            cloned = true;
        }
    }

    pub(super) async fn prepare(&self, vm: &mut Vm) -> Result<(), ProviderError> {
        let located = self.ours(vm).await?;
        let config = &located.config;
        let mut settings = vec![("cicustom", self.cicustom(vm))];
        if !config.has_cloud_init_drive() {
            let slot = ["ide2", "ide0", "ide3", "ide1"].into_iter().find(|slot| config.get(slot).is_none());
            let storage = self
                .site
                .storage
                .clone()
                .or_else(|| Some(config.boot_disk()?.1.main("file")?.split_once(':')?.0.into()));
            let (slot, storage) = slot.zip(storage).ok_or_else(|| {
                Failed("the template has no cloud-init drive and no room for one; add one to it".into())
            })?;
            settings.push((slot, format!("{storage}:cloudinit")));
        }
        // A clone inherits its template's protection, and could then never be destroyed.
        settings.extend(config.get("protection").map(|_| ("protection", "0".into())));
        match &vm.spec.nic {
            None if config.get("ipconfig0").is_some() => {}
            None => settings.push(("ipconfig0", "ip=dhcp".into())),
            Some(nic) => {
                let ipconfig = match nic.addressing {
                    Addressing::Static(address) => {
                        let version = if address.addr().is_ipv6() { "6" } else { "" };
                        let gateway = nic.gateway.map(|gateway| format!(",gw{version}={gateway}")).unwrap_or_default();
                        format!("ip{version}={address}{gateway}")
                    }
                    Addressing::Dhcp | Addressing::Pool { .. } => "ip=dhcp".into(),
                };
                let dns: Vec<String> = nic.dns.iter().map(ToString::to_string).collect();
                settings.push(("ipconfig0", ipconfig));
                settings.extend((!dns.is_empty()).then(|| ("nameserver", dns.join(" "))));
                settings.extend(nic.search_domain.clone().map(|domain| ("searchdomain", domain)));
            }
        }
        // The template's tags describe the template.
        settings.extend((!config.tags().is_empty()).then(|| ("delete", "tags".into())));
        self.write(&located, settings).await
    }

    /// Writes only what is declared and differs.
    pub(super) async fn configure(&self, vm: &mut Vm, dropped_tags: &BTreeSet<String>) -> Result<(), ProviderError> {
        let located = self.ours(vm).await?;
        let (config, spec) = (&located.config, &vm.spec);
        let mut settings = Vec::new();
        if let Some(cores) = spec.cores.filter(|cores| *cores != config.cores()) {
            settings.push(("cores", cores.to_string()));
            settings.extend(config.get("sockets").filter(|sockets| *sockets != "1").map(|_| ("sockets", "1".into())));
        }
        if let Some(memory) = spec.memory.filter(|memory| *memory != config.memory()) {
            let mebibytes = memory.0 / MIB;
            settings.push(("memory", mebibytes.to_string()));
            // Proxmox refuses a balloon that is larger than the memory.
            let balloon = config.get("balloon").and_then(|balloon| balloon.parse::<u64>().ok());
            settings.extend(balloon.filter(|balloon| *balloon > mebibytes).map(|_| ("balloon", mebibytes.to_string())));
        }
        if let Some(nic) = spec.nic.as_ref().filter(|nic| (nic.bridge.clone(), nic.vlan) != config.link()) {
            let mut properties = config.properties("net0").unwrap_or_else(|| Properties::parse("virtio"));
            properties.set("bridge", Some(nic.bridge.clone()));
            properties.set("tag", nic.vlan.map(|vlan| vlan.to_string()));
            settings.push(("net0", properties.to_string()));
        }
        match wanted_tags(&config.tags(), dropped_tags, &spec.tags) {
            tags if tags == config.tags() => {}
            tags if tags.is_empty() => settings.push(("delete", "tags".into())),
            tags => settings.push(("tags", Vec::from_iter(tags).join(";"))),
        }
        self.write(&located, settings).await?;

        let Some(wanted) = spec.disk else { return Ok(()) };
        let (disk, _, size) = config.boot_disk().ok_or_else(|| Failed("the VM has no disk to resize".into()))?;
        if size < wanted {
            let parameters = [("disk", disk.into()), ("size", format!("{}M", wanted.0 / MIB))];
            self.client.run(Method::PUT, &format!("{}/resize", located.path), &parameters).await?;
        }
        Ok(())
    }

    pub(super) async fn start(&self, vm: &mut Vm) -> Result<(), ProviderError> {
        let located = self.ours(vm).await?;
        if self.is_running(&located).await? {
            return Ok(());
        }
        match self.client.run(Method::POST, &format!("{}/status/start", located.path), &[]).await {
            Err(Failed(reason)) if reason.contains("already running") => Ok(()),
            other => other,
        }
    }

    pub(super) async fn stop(&self, vm: &mut Vm) -> Result<(), ProviderError> {
        let Found::Ours(located) = self.settled(vm).await? else { return Ok(()) };
        if located.config.get("protection") == Some("1") {
            return Err(Failed("the VM is protected in Proxmox; switch its protection off to destroy it".into()));
        }
        if self.is_running(&located).await? {
            let parameters = [("timeout", SHUTDOWN_SECONDS.to_string()), ("forceStop", "1".into())];
            self.client.run(Method::POST, &format!("{}/status/shutdown", located.path), &parameters).await?;
        }
        Ok(())
    }

    /// A stranger's VM that has taken over the id is left alone.
    pub(super) async fn remove(&self, vm: &mut Vm) -> Result<(), ProviderError> {
        self.stop(vm).await?;
        let Found::Ours(located) = self.settled(vm).await? else { return Ok(()) };
        self.client.run(Method::DELETE, &located.path, &[("purge", "1".into())]).await
    }

    /// What has the VM's id, once any clone to it has ended.
    async fn settled(&self, vm: &Vm) -> Result<Found, ProviderError> {
        let vmid = vm.vmid.unwrap_or_default();
        let mut poll = Poll::new(format!("the clone to VM {vmid}"));
        let mut had_task = true;
        loop {
            let node = match self.find(vm, &self.listing().await?).await? {
                Found::BeingCloned { node } => node,
                found => return Ok(found),
            };
            // A clone that was killed leaves its lock for ever, and no token may clear that.
            if !had_task {
                return Err(Failed(format!(
                    "a clone to VM {vmid} was cut short; on {node}, run `qm unlock {vmid} && qm destroy {vmid}`"
                )));
            }
            let active = [("source", "active".into()), ("typefilter", "qmclone".into())];
            had_task =
                self.client.request(Method::GET, &format!("nodes/{node}/tasks"), &active).await?.get(0).is_some();
            poll.pause().await?;
        }
    }

    async fn ours(&self, vm: &mut Vm) -> Result<Located, ProviderError> {
        let Found::Ours(located) = self.settled(vm).await? else {
            return Err(Failed(format!(
                "VM {} is gone, or is not the one that fleetd made",
                vm.vmid.unwrap_or_default()
            )));
        };
        vm.node = Some(located.node.clone());
        Ok(located)
    }

    /// The digest makes Proxmox refuse the write if the VM has changed since it was checked to be ours.
    async fn write(&self, located: &Located, mut settings: Vec<(&str, String)>) -> Result<(), ProviderError> {
        if settings.is_empty() {
            return Ok(());
        }
        settings.extend(located.config.get("digest").map(|digest| ("digest", digest.into())));
        self.client.run(Method::POST, &format!("{}/config", located.path), &settings).await
    }
}
