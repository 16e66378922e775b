//! Builds a template from a cloud image.

use reqwest::Method;

use super::Proxmox;
use super::config::text;
use super::listing::Listing;
use super::media::TRANSFERS;
use super::steps::is_id_taken;
use crate::providers::ProviderError::{Failed, Transient};
use crate::providers::{Result, StepInput};
use crate::vm::{Image, Vm};

/// By custom, templates have high ids.
pub(super) const FIRST_ID: u32 = 9000;
const IMAGE_LABEL: &str = "The image's checksum: ";

/// The checksum of the image that a template with these notes was built from.
pub(super) fn built_from(notes: &str) -> Option<String> {
    notes.lines().find_map(|line| line.trim().strip_prefix(IMAGE_LABEL)).map(String::from)
}

impl Proxmox {
    fn template_mark(&self, name: &str) -> String {
        format!("fleetd:{}:template:{name}", self.fleet)
    }

    /// What this fleet has built under a name: each id and node, and whether it has become a template.
    pub(super) async fn built(
        &self,
        listing: &Listing,
        name: &str,
        is_wanted: impl Fn(&u32) -> bool,
    ) -> Result<Vec<(u32, String, bool)>> {
        let mut built = Vec::new();
        for (vmid, guest) in
            listing.guests.range(FIRST_ID..).filter(|(vmid, guest)| is_wanted(vmid) && guest["type"] == "qemu")
        {
            let node = text(&guest["node"]).unwrap_or_default();
            // A listing has a new VM's name only some seconds later.
            if text(&guest["name"]).is_none_or(|listed| listed == name) && listing.is_online(&node) {
                let config = self.read(&node, *vmid, None).await?.config;
                let is_marked = config
                    .get("description")
                    .is_some_and(|notes| notes.lines().any(|line| line == self.template_mark(name)));
                built.extend(is_marked.then(|| (*vmid, node, config.get("template") == Some("1"))));
            }
        }
        Ok(built)
    }

    /// Sees to it that the VM's node has its template and its ISOs.
    pub(super) async fn fetch_origin(&self, vm: &Vm, input: &StepInput) -> Result<()> {
        let (spec, node) = (&vm.spec, vm.node.as_deref().unwrap_or_default());
        for iso in spec.installer.iter().chain(&spec.cdrom) {
            self.fetch_iso(node, iso, input).await?;
        }
        match spec.template.as_ref().zip(spec.image.as_ref()) {
            Some((name, image)) => self.build_template(vm, name, image, input).await,
            None => Ok(()),
        }
    }

    async fn build_template(&self, vm: &Vm, name: &str, image: &Image, input: &StepInput) -> Result<()> {
        let node = vm.node.as_deref().unwrap_or_default();
        let is_there = async |listing: &Listing| -> Result<bool> {
            Ok(self.inventory(listing, &[name].into()).await?.template_for(&vm.spec, node).is_some())
        };
        let mut listing = self.listing().await?;
        let lacks_import = listing.lacks_content(&self.site.iso_storage, "import").filter(|_| image.volume.is_none());
        if !is_there(&listing).await? {
            self.client.wait_out(node, &[&TRANSFERS[..], &["qmcreate", "qmtemplate"]].concat()).await?;
            listing = self.listing().await?;
        }
        if !is_there(&listing).await? {
            let begun = self.built(&listing, name, |_| true).await?.into_iter().find(|(_, on, _)| on == node);
            let vmid = match (begun, &lacks_import) {
                (Some((vmid, ..)), _) => vmid,
                (None, Some(problem)) => {
                    return Err(Failed(format!("a template needs PVE 8.4 or later, and {problem}")));
                }
                (None, None) => self.import(vm, name, image, input).await?,
            };
            self.client.run(Method::POST, &format!("nodes/{node}/qemu/{vmid}/template"), &[]).await?;
        }
        if lacks_import.is_none() { self.delete_disk_image(node, image).await } else { Ok(()) }
    }

    async fn import(&self, vm: &Vm, name: &str, image: &Image, input: &StepInput) -> Result<u32> {
        let (spec, node) = (&vm.spec, vm.node.as_deref().unwrap_or_default());
        let volume = self.fetch_disk_image(node, image, input).await?;
        let vmid = self.free_id(FIRST_ID, &input.reserved).await?;
        let storage = self.site.storage.as_deref().unwrap_or(self.first_storage(spec));
        let mut parameters = self.new_hardware(node, spec).await?;
        parameters.extend([
            ("vmid", vmid.to_string()),
            ("name", name.into()),
            (
                "description",
                format!("Built by fleetd.\n\n{IMAGE_LABEL}{}\n\n{}", image.checksum, self.template_mark(name)),
            ),
            ("memory", "1024".into()),
            ("scsi0", format!("{storage}:0,import-from={volume},discard=on")),
            ("boot", "order=scsi0".into()),
        ]);
        parameters.extend(spec.nics.first().map(|nic| ("net0", format!("virtio,bridge={}", nic.link.bridge))));
        match self.client.run(Method::POST, &format!("nodes/{node}/qemu"), &parameters).await {
            Err(Failed(reason)) if is_id_taken(&reason, vmid) => Err(Transient(reason)),
            other => other.map(|()| vmid),
        }
    }
}
