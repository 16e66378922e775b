//! Files on a node's storage: first boot's ISO, installers, and images on their way to a template.

use std::path::Path;

use fleetd_shared::digest::{Digest, hex, random};
use futures_util::{StreamExt, stream};
use reqwest::{Body, Method};
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

use super::Proxmox;
use super::client::escape;
use crate::first_boot;
use crate::providers::Result;
use crate::vm::{Image, Vm};

/// The kinds of task that put a file on a storage.
pub(super) const TRANSFERS: [&str; 2] = ["download", "imgcopy"];

/// The content type and the file name in a volume like `local:iso/a.iso`.
fn parts(volume: &str) -> (&str, &str) {
    volume.split_once(':').and_then(|(_, path)| path.split_once('/')).unwrap_or_default()
}

impl Proxmox {
    pub(super) fn seed_volume(&self, vm: &Vm) -> String {
        format!("{}:iso/{}.iso", self.site.iso_storage, vm.instance)
    }

    /// It is named by its checksum, so a file of that name is the right one.
    pub(super) fn image_volume(&self, image: &Image, content: &str) -> String {
        let is_raw = image.url.as_ref().is_some_and(|url| url.ends_with(".raw"));
        let ending = if content == "iso" {
            "iso"
        } else if is_raw {
            "raw"
        } else {
            "qcow2"
        };
        format!("{}:{content}/fleetd-image-{:.16}.{ending}", self.site.iso_storage, image.checksum)
    }

    fn storage_path(&self, node: &str) -> String {
        format!("nodes/{node}/storage/{}", self.site.iso_storage)
    }

    async fn has_volume(&self, node: &str, volume: &str) -> Result<bool> {
        let listed =
            self.client.get_list(format!("{}/content?content={}", self.storage_path(node), parts(volume).0)).await?;
        Ok(listed.iter().any(|entry| entry["volid"] == volume))
    }

    pub(super) async fn delete_volume(&self, node: &str, volume: &str) -> Result<()> {
        if !self.has_volume(node, volume).await? {
            return Ok(());
        }
        let deleted = self
            .client
            .run(Method::DELETE, &format!("{}/content/{}", self.storage_path(node), escape(volume)), &[])
            .await;
        // A deletion from before a crash may have got there first.
        if deleted.is_err() && !self.has_volume(node, volume).await? { Ok(()) } else { deleted }
    }

    /// The node downloads an image that has a URL by itself. Either way it verifies the checksum.
    pub(super) async fn fetch(&self, node: &str, volume: &str, image: &Image, file: Option<&Path>) -> Result<()> {
        if self.has_volume(node, volume).await? {
            return Ok(());
        }
        let Some(url) = image.url.clone() else {
            let file = tokio::fs::File::open(file.unwrap_or(Path::new(""))).await?;
            return self.upload(node, volume, &image.checksum, file.metadata().await?.len(), file).await;
        };
        let (content, name) = parts(volume);
        let parameters = [
            ("url", url),
            ("content", content.into()),
            ("filename", name.into()),
            ("checksum", image.checksum.clone()),
            ("checksum-algorithm", image.algorithm().into()),
        ];
        self.client.run(Method::POST, &format!("{}/download-url", self.storage_path(node)), &parameters).await
    }

    /// Proxmox reads the parts only in this order.
    async fn upload(
        &self,
        node: &str,
        volume: &str,
        sha256: &str,
        size: u64,
        content: impl AsyncRead + Send + 'static,
    ) -> Result<()> {
        let (boundary, (kind, name)) = (hex(&random::<16>()), parts(volume));
        let part = |name: &str| format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"");
        let fields = [("content", kind), ("checksum-algorithm", "sha256"), ("checksum", sha256)]
            .map(|(name, value)| format!("{}\r\n\r\n{value}\r\n", part(name)));
        let head = format!(
            "{}{}; filename=\"{name}\"\r\nContent-Type: application/octet-stream\r\n\r\n",
            fields.concat(),
            part("filename")
        );
        let tail = format!("\r\n--{boundary}--\r\n");
        let size = size + (head.len() + tail.len()) as u64;
        let body = stream::iter([Ok(head.into())])
            .chain(ReaderStream::with_capacity(content, 64 << 10))
            .chain(stream::iter([Ok(tail.into())]));
        let (path, content_type) =
            (format!("{}/upload", self.storage_path(node)), format!("multipart/form-data; boundary={boundary}"));
        self.client.follow(&self.client.upload(&path, &content_type, size, Body::wrap_stream(body)).await?).await
    }

    pub(super) async fn seed(&self, vm: &mut Vm, user_data: &str) -> Result<()> {
        vm.has_media = self.site.snippets.is_none() || vm.spec.installer.is_some();
        if let Some(snippets) = &self.site.snippets {
            return self.put_snippets(snippets, vm, Some(user_data)).await;
        }
        let (iso, node) = (first_boot::cidata(vm, user_data), vm.spec.node.as_deref().unwrap_or_default());
        // An upload from before a crash holds an older token, and must not land after this one.
        self.client.wait_out(node, &TRANSFERS[1..]).await?;
        self.upload(
            node,
            &self.seed_volume(vm),
            &Digest::of(&iso).to_string(),
            iso.len() as u64,
            std::io::Cursor::new(iso),
        )
        .await
    }

    /// The drives stay, because only their media can go while the VM runs. An installer's ISO stays for the next VM.
    pub(super) async fn eject(&self, vm: &mut Vm) -> Result<()> {
        let located = self.ours(vm).await?;
        let ours = located.config.drives().filter(|(_, drive)| drive.volume().contains(":iso/fleetd-"));
        self.write(&located, ours.map(|(slot, _)| (slot.into(), "none,media=cdrom".into())).collect()).await?;
        self.delete_seed(vm).await.map(|()| vm.has_media = false)
    }

    /// The ISO is on the node that the VM was made for, wherever the VM is now.
    async fn delete_seed(&self, vm: &Vm) -> Result<()> {
        self.delete_volume(vm.spec.node.as_deref().unwrap_or_default(), &self.seed_volume(vm)).await
    }

    pub(super) async fn unseed(&self, vm: &Vm) -> Result<()> {
        if let Some(snippets) = self.site.snippets.as_ref().filter(|_| !vm.spec.imported) {
            self.put_snippets(snippets, vm, None).await?;
        }
        if vm.has_media || (self.site.snippets.is_none() && !vm.spec.imported) {
            self.delete_seed(vm).await
        } else {
            Ok(())
        }
    }
}
