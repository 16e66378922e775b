//! Files on a node's storage: first boot's ISO, installers, and images on their way to a template.

use std::io::Seek;

use fleetd_shared::digest::{Content, Digest, hex, random};
use futures_util::{StreamExt, stream};
use reqwest::{Body, Method};
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

use super::Proxmox;
use super::client::escape;
use super::config::text;
use super::drives::{Drive, EMPTY_CDROM};
use super::observe::Located;
use super::writes::Writes;
use crate::first_boot;
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, StepInput, images};
use crate::vm::{Image, Source, Vm};

/// The kinds of task that put a file on a storage.
pub(super) const TRANSFERS: [&str; 2] = ["download", "imgcopy"];

/// The content type and the file name in a volume like `local:iso/a.iso`.
fn parts(volume: &str) -> (&str, &str) {
    volume.split_once(':').and_then(|(_, path)| path.split_once('/')).unwrap_or_default()
}

/// A URL without its query.
pub(super) fn path_of(url: &str) -> &str {
    url.split(['?', '#']).next().unwrap_or(url)
}

impl Proxmox {
    pub(super) fn seed_volume(&self, vm: &Vm) -> String {
        format!("{}:iso/{}.iso", self.site.iso_storage, vm.instance)
    }

    /// It is named by its checksum, so a file of that name is the right one.
    pub(super) fn image_volume(&self, image: &Image, content: &str, ending: &str) -> String {
        format!("{}:{content}/fleetd-image-{}.{ending}", self.site.iso_storage, image.short_checksum())
    }

    pub(super) fn iso_volume(&self, iso: &Image) -> String {
        iso.volume.clone().unwrap_or_else(|| self.image_volume(iso, "iso", "iso"))
    }

    fn storage_path(&self, node: &str) -> String {
        format!("nodes/{node}/storage/{}", self.site.iso_storage)
    }

    pub(super) async fn volumes(&self, node: &str, storage: &str, content: &str) -> Result<Vec<String>> {
        let listed =
            self.client.get_list(format!("nodes/{node}/storage/{}/content?content={content}", escape(storage))).await?;
        Ok(listed.iter().filter_map(|entry| text(&entry["volid"])).collect())
    }

    async fn has_volume(&self, node: &str, volume: &str) -> Result<bool> {
        let storage = volume.split(':').next().unwrap_or_default();
        Ok(self.volumes(node, storage, parts(volume).0).await?.iter().any(|listed| listed == volume))
    }

    pub(super) async fn require_volume(&self, node: &str, volume: &str) -> Result<String> {
        if self.has_volume(node, volume).await? {
            return Ok(volume.into());
        }
        Err(Failed(format!("{node} has no {volume}; upload it there, or correct the name")))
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

    /// Gives its volume.
    pub(super) async fn fetch_iso(&self, node: &str, iso: &Image, input: &StepInput) -> Result<String> {
        let volume = self.iso_volume(iso);
        if iso.volume.is_some() {
            return self.require_volume(node, &volume).await;
        }
        self.client.wait_out(node, &TRANSFERS).await?;
        if self.has_volume(node, &volume).await? {
            return Ok(volume);
        }
        match iso.source() {
            Source::Url(url) if !images::is_named_as_compressed(path_of(url)) => {
                self.download(node, &volume, url, iso).await
            }
            _ => self.upload_image(node, iso, "iso", input).await,
        }
    }

    /// The volume that fleetd has made from an image, whatever its ending.
    pub(super) async fn find_fetched(&self, node: &str, image: &Image, content: &str) -> Result<Option<String>> {
        let own = self.image_volume(image, content, "");
        Ok(self
            .volumes(node, &self.site.iso_storage, content)
            .await?
            .into_iter()
            .find(|volume| volume.starts_with(&own)))
    }

    /// Gives its volume, whose ending Proxmox takes for its format. The node downloads the usual cloud image by itself.
    /// Any other goes through the server, which unpacks it and looks at its first bytes.
    pub(super) async fn fetch_disk_image(&self, node: &str, image: &Image, input: &StepInput) -> Result<String> {
        if let Some(volume) = &image.volume {
            return self.require_volume(node, volume).await;
        }
        if let Some(volume) = self.find_fetched(node, image, "import").await? {
            return Ok(volume);
        }
        if let Some(url) = image.url.as_ref().filter(|url| !images::is_named_as_compressed(path_of(url))) {
            let ending = if path_of(url).ends_with(".raw") { "raw" } else { "qcow2" };
            match self.download(node, &self.image_volume(image, "import", ending), url, image).await {
                Err(Failed(reason)) if reason.contains("not in qcow2 format") => {}
                outcome => return outcome,
            }
        }
        self.upload_image(node, image, "import", input).await
    }

    /// It has served once its template is built.
    pub(super) async fn delete_disk_image(&self, node: &str, image: &Image) -> Result<()> {
        if image.volume.is_some() {
            return Ok(());
        }
        match self.find_fetched(node, image, "import").await? {
            Some(volume) => self.delete_volume(node, &volume).await,
            None => Ok(()),
        }
    }

    async fn upload_image(&self, node: &str, image: &Image, content: &str, input: &StepInput) -> Result<String> {
        let images::Unpacked { file, format } = images::fetch(image, input.file_of(image), &self.scratch).await?;
        let volume =
            self.image_volume(image, content, &if content == "iso" { "iso".into() } else { format.to_string() });
        self.upload_file(node, &volume, file).await.map(|()| volume)
    }

    pub(super) async fn upload_file(&self, node: &str, volume: &str, mut file: std::fs::File) -> Result<()> {
        let read = move || Content::read(&file).and_then(|read| file.rewind().map(|()| (read, file)));
        let (read, file) = tokio::task::spawn_blocking(read).await.map_err(std::io::Error::from)??;
        self.upload(node, volume, &read.digest.to_string(), read.size, tokio::fs::File::from_std(file)).await
    }

    /// The node verifies the checksum.
    pub(super) async fn download(&self, node: &str, volume: &str, url: &str, image: &Image) -> Result<String> {
        let (content, name) = parts(volume);
        let parameters = [
            ("url", url.into()),
            ("content", content.into()),
            ("filename", name.into()),
            ("checksum", image.checksum.clone()),
            ("checksum-algorithm", image.algorithm().into()),
        ];
        self.client.run(Method::POST, &format!("{}/download-url", self.storage_path(node)), &parameters).await?;
        Ok(volume.into())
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
        if vm.spec.lacks_cloud_init {
            return Ok(());
        }
        vm.has_media = self.site.snippets.is_none() || vm.spec.installer.is_some();
        if let Some(snippets) = &self.site.snippets {
            return self.put_snippets(snippets, vm, Some(user_data)).await;
        }
        let (iso, node) = (first_boot::cidata(vm, user_data), vm.seed_node());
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

    pub(super) async fn eject(&self, vm: &mut Vm) -> Result<()> {
        self.take_out_first_boot_media(self.ours(vm).await?, vm).await?;
        self.delete_seed(vm).await.map(|()| vm.has_media = false)
    }

    /// The drives stay, because only their media can go while the VM runs. An installer's ISO stays for the next VM.
    pub(super) async fn take_out_first_boot_media(&self, located: Located, vm: &Vm) -> Result<Located> {
        let is_installer = |volume: &str| {
            vm.spec.installer.as_ref().is_some_and(|iso| iso.is_in(volume)) && vm.spec.installer != vm.spec.cdrom
        };
        let is_ours =
            |drive: &Drive| (drive.holds_first_boot_data() && !drive.is_cloud_init()) || is_installer(drive.volume());
        let mut writes = Writes::default();
        located.config.drives().filter(|(_, drive)| is_ours(drive)).for_each(|(slot, _)| writes.set(slot, EMPTY_CDROM));
        self.change(located, writes).await
    }

    /// The ISO is on the node that the VM was made for, wherever the VM is now.
    async fn delete_seed(&self, vm: &Vm) -> Result<()> {
        self.delete_volume(vm.seed_node(), &self.seed_volume(vm)).await
    }

    pub(super) async fn unseed(&self, vm: &Vm) -> Result<()> {
        if vm.spec.lacks_cloud_init {
            return Ok(());
        }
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
