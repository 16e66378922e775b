//! What `fleetd doctor` tests on a libvirt host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fleetd_shared::text::did_you_mean;

use super::devices::USER_NETWORK;
use super::{Libvirt, images};
use crate::providers::{Finding, OwnNetwork, ProviderError, Result, SiteReport};
use crate::vm::{Firmware, VmSpec};

impl Libvirt {
    pub(super) async fn diagnose(&self, vms: &[&VmSpec], networks: &[OwnNetwork]) -> SiteReport {
        let mut seen = SiteReport { nodes: vec![self.node()], ..SiteReport::default() };
        let look = async {
            self.examine_host(vms, &mut seen).await?;
            self.examine_storage(vms, &mut seen).await?;
            self.examine_volumes(vms, &mut seen).await;
            self.examine_links(vms, networks, &mut seen).await
        };
        if let Err(error) = look.await {
            seen.findings.push(Finding::of_error("connection", error));
        }
        seen
    }

    async fn examine_host(&self, vms: &[&VmSpec], seen: &mut SiteReport) -> Result<()> {
        let versions = self.virsh.run(&["version", "--daemon"]).await?;
        let version = versions.lines().last().and_then(|line| line.split(' ').next_back()).unwrap_or_default();
        seen.findings.push(Finding::ok("connection", format!("libvirt {version}")));
        let enable = "switch virtualisation on in the host's firmware, and let libvirt's user open /dev/kvm";
        seen.findings.push(match (self.site.emulate, self.has_kvm().await?) {
            (Some(true), _) => Finding::ok("KVM", "not used, because `emulate` is set"),
            (_, true) => Finding::ok("KVM", "the host has it"),
            (None, false) => Finding::warning("KVM", "the host lacks it, so guests are emulated and slow", enable),
            (Some(false), false) => Finding::failed("KVM", "the host lacks it", enable),
        });
        let needs_uefi = vms.iter().any(|vm| vm.firmware == Some(Firmware::Uefi));
        let needs_tpm = vms.iter().any(|vm| vm.tpm == Some(true));
        if !needs_uefi && !needs_tpm {
            return Ok(());
        }
        let abilities = self.virsh.run(&["domcapabilities", "--arch", "x86_64", "--machine", "q35"]).await?;
        if needs_uefi {
            seen.findings.push(match abilities.contains("<value>efi</value>") {
                true => Finding::ok("UEFI", "the host has its firmware"),
                false => {
                    Finding::failed("UEFI", "the host has no firmware for it", "install the package ovmf or edk2-ovmf")
                }
            });
        }
        if needs_tpm {
            seen.findings.push(match abilities.contains("<value>emulator</value>") {
                true => Finding::ok("TPM", "the host has swtpm"),
                false => Finding::failed("TPM", "the host lacks swtpm", "install the packages swtpm and swtpm-tools"),
            });
        }
        Ok(())
    }

    async fn examine_storage(&self, vms: &[&VmSpec], seen: &mut SiteReport) -> Result<()> {
        seen.storages = self.pools().await?;
        let further = vms.iter().flat_map(|vm| vm.disks.values()).map(|disk| &disk.options);
        let named = further.chain(vms.iter().map(|vm| &vm.boot_disk)).flat_map(|disk| &disk.storage);
        for name in named.chain([&self.site.pool]).collect::<BTreeSet<_>>() {
            let check = format!("pool {name}");
            let pool = match self.pool(name).await {
                Ok(pool) => pool,
                Err(error) => {
                    seen.findings.push(Finding::of_error(&check, error));
                    continue;
                }
            };
            seen.findings.push(Finding::ok(&check, format!("{}, with {} GiB free", pool.folder, pool.free.0 >> 30)));
            if *name != self.site.pool {
                continue;
            }
            let usable = images::usable(&pool, &self.domains().await?);
            seen.templates =
                usable.iter().map(|(name, _)| name.to_string()).collect::<BTreeSet<_>>().into_iter().collect();
            let uploaded = vms.iter().filter(|vm| vm.image.as_ref().is_none_or(|image| image.volume.is_none()));
            let named = uploaded.filter_map(|vm| Some((vm.template.as_ref()?, vm.image.is_some())));
            for (template, is_declared) in named.collect::<BTreeSet<_>>() {
                let check = format!("template {template}");
                seen.findings.push(match images::called(&usable, template) {
                    _ if is_declared => Finding::ok(&check, "fleetd uploads its image when a VM first needs it"),
                    Some(volume) => Finding::ok(&check, &volume.path),
                    None => Finding::failed(
                        &check,
                        format!("the pool {name} has no such volume"),
                        format!(
                            "declare its image under `templates:`, or name another: {}",
                            did_you_mean(template, &seen.templates)
                        ),
                    ),
                });
            }
        }
        Ok(())
    }

    /// The images that fleetd does not upload.
    async fn examine_volumes(&self, vms: &[&VmSpec], seen: &mut SiteReport) {
        let images = vms.iter().flat_map(|vm| vm.images()).filter_map(|image| Some((image.volume.as_ref()?, image)));
        for (name, image) in images.collect::<BTreeMap<_, _>>() {
            let check = format!("volume {name}");
            seen.findings.push(match self.volume_of(image, None).await {
                Ok(volume) => Finding::ok(&check, volume.path),
                Err(ProviderError::Failed(cause)) => {
                    Finding::failed(&check, cause, "write it as VOLUME or POOL/VOLUME")
                }
                Err(error) => Finding::of_error(&check, error),
            });
        }
    }

    async fn examine_links(&self, vms: &[&VmSpec], own: &[OwnNetwork], seen: &mut SiteReport) -> Result<()> {
        let networks = self.all_networks().await?;
        for network in &networks {
            let address = network.addresses.first().copied();
            let gateway = address.map(|address| address.addr()).filter(|_| network.forwarding.is_some());
            seen.bridges.push((network.name.clone(), address, gateway));
        }
        let is_local = self.virsh.host().is_none();
        let interfaces = std::fs::read_dir("/sys/class/net").into_iter().flatten().flatten().filter(|_| is_local);
        let bridges = interfaces.filter(|interface| interface.path().join("bridge").exists());
        let bridges = bridges.filter_map(|bridge| bridge.file_name().into_string().ok());
        let bridges = bridges.filter(|bridge| networks.iter().all(|network| network.name != *bridge));
        seen.bridges
            .extend(bridges.chain(self.virsh.is_session().then(|| USER_NETWORK.into())).map(|name| (name, None, None)));

        let nics = vms.iter().flat_map(|vm| &vm.nics);
        for name in
            nics.map(|nic| &nic.link.bridge).chain(own.iter().map(|network| &network.bridge)).collect::<BTreeSet<_>>()
        {
            let check = format!("bridge {name}");
            seen.findings.push(match networks.iter().find(|network| network.name == *name) {
                Some(network) if network.is_active => Finding::ok(&check, "a network of libvirt's"),
                _ if own.iter().any(|network| network.bridge == *name) => {
                    Finding::ok(&check, "`fleetd apply` creates it")
                }
                Some(_) => Finding::failed(
                    &check,
                    "this network is not active",
                    self.virsh.shown(&[format!("net-start {name}"), format!("net-autostart {name}")]),
                ),
                None if name == USER_NETWORK => Finding::ok(&check, "QEMU's own network, where the host is 10.0.2.2"),
                None if !is_local => Finding::warning(
                    &check,
                    "it is no network of libvirt's, and the host's own bridges cannot be seen from here",
                    format!("run `ip link show {name}` on the host"),
                ),
                None if Path::new("/proc/sys/net/ipv4/conf").join(name).exists() => {
                    Finding::ok(&check, "a bridge of the host's")
                }
                None => Finding::failed(
                    &check,
                    "the host has no such bridge or network",
                    format!(
                        "give the network `create: true`, or name another: {}",
                        did_you_mean(name, seen.bridges.iter().map(|(name, ..)| name))
                    ),
                ),
            });
        }
        Ok(())
    }
}
