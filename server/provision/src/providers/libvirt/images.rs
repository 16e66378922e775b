//! Templates and ISOs. Each is a volume that is there already, or that the server fetches, checks and uploads.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::text::did_you_mean;
use fleetd_shared::units::Size;

use super::Libvirt;
use super::domain::Domain;
use super::volumes::{Pool, Volume};
use crate::plan::Template;
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, StepInput, images, templates_of};
use crate::vm::{Bus, DiskFormat, Image, Source, VmSpec};

/// libvirt cannot rename a volume, so an empty one with this ending stands beside an upload until that is whole.
const UNFINISHED: &str = ".unfinished";
/// Between a template's name and its image's checksum.
const BUILT: &str = ".fleetd-";

/// A template goes by its image's checksum too, so a new image never changes what linked clones are based on.
fn volume_name(image: &Image, template: Option<&str>) -> String {
    match template {
        Some(name) => format!("{}{BUILT}{}", name.replace('/', "-"), image.short_checksum()),
        None => format!("fleetd-installer-{}.iso", image.short_checksum()),
    }
}

fn is_a_disk(pool: &str, volume: &Volume, domains: &[Domain]) -> bool {
    let by_pool = format!("{pool}/{}", volume.name);
    let mut paths = domains.iter().flat_map(Domain::disks).flat_map(|disk| &disk.path);
    paths.any(|path| *path == volume.path || *path == by_pool)
}

/// The volumes that a VM can be made from, each with the name that `template` knows it by.
pub(super) fn usable<'a>(pool: &'a Pool, domains: &[Domain]) -> Vec<(&'a str, &'a Volume)> {
    let is_image = |volume: &&Volume| {
        let name = &volume.name;
        !name.starts_with("fleetd-")
            && !name.ends_with(".iso")
            && is_whole(pool, name)
            && !is_a_disk(&pool.name, volume, domains)
    };
    let named = |volume: &'a Volume| {
        let name = volume.name.as_str();
        let stem = [".qcow2", ".img", ".raw"].iter().find_map(|ending| name.strip_suffix(ending));
        (name.split_once(BUILT).map(|(name, _)| name).or(stem).unwrap_or(name), volume)
    };
    pool.volumes.iter().filter(is_image).map(named).collect()
}

fn is_whole(pool: &Pool, name: &str) -> bool {
    pool.get(name).is_some() && !name.ends_with(UNFINISHED) && pool.get(&format!("{name}{UNFINISHED}")).is_none()
}

/// The volume that a template's name stands for when no image is declared.
pub(super) fn called<'a>(images: &[(&'a str, &'a Volume)], wanted: &str) -> Option<&'a Volume> {
    let found = images.iter().filter(|(name, volume)| *name == wanted || volume.name == wanted);
    found.map(|(_, volume)| *volume).min_by_key(|volume| volume.name.contains(BUILT))
}

impl Libvirt {
    pub(super) async fn templates(&self, domains: &[Domain], declared: &[&VmSpec]) -> Result<Vec<Template>> {
        let wanted = templates_of(declared);
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let pool = self.pool(&self.site.pool).await?;
        let images = usable(&pool, domains);
        let template = |name: &str, disk| Template {
            name: name.into(),
            node: self.node(),
            disk,
            bus: Some(Bus::Virtio),
            ..Template::default()
        };
        let mut templates = BTreeMap::new();
        for name in images.iter().map(|(name, _)| *name).chain(wanted.iter().copied()).collect::<BTreeSet<_>>() {
            let Some(volume) = called(&images, name) else { continue };
            // Of several images that were built under one name, it is not known here which is meant.
            let is_plain = wanted.contains(name) && images.iter().filter(|(other, _)| *other == name).count() <= 1;
            let disk = if is_plain { Some(self.describe(&volume.path).await?.size) } else { None };
            templates.insert(name, template(name, disk));
        }
        let in_volumes = declared.iter().filter_map(|spec| spec.template.as_deref().zip(spec.image.as_ref()));
        for (name, image) in in_volumes.filter(|(_, image)| image.volume.is_some()).collect::<BTreeMap<_, _>>() {
            // One that is missing holds up only the VMs that are yet to be made from it.
            if let Ok(volume) = self.volume_of(image, Some(name)).await {
                templates.insert(name, template(name, Some(self.describe(&volume.path).await?.size)));
            }
        }
        Ok(templates.into_values().collect())
    }

    /// `None` for a VM that starts with an empty disk.
    pub(super) async fn template_volume(&self, spec: &VmSpec) -> Result<Option<Volume>> {
        let Some(name) = &spec.template else { return Ok(None) };
        let Some(image) = &spec.image else {
            let pool = self.pool(&self.site.pool).await?;
            let found = called(&usable(&pool, &self.domains().await?), name).cloned();
            return found
                .map(Some)
                .ok_or_else(|| Failed(format!("the template {name} is gone from the pool {}", pool.name)));
        };
        let volume = self.volume_of(image, Some(name)).await?;
        if image.volume.is_some() && is_a_disk(&self.place_of(image, Some(name)).0, &volume, &self.domains().await?) {
            return Err(Failed(format!("{image} is the disk of a domain, and so is no template; name a copy of it")));
        }
        Ok(Some(volume))
    }

    /// The names of the pool and the volume that have an image, or will. Without a `template` it is an ISO.
    fn place_of(&self, image: &Image, template: Option<&str>) -> (String, String) {
        let Source::Volume(written) = image.source() else {
            return (self.site.pool.clone(), volume_name(image, template));
        };
        let (pool, volume) = written.split_once('/').unwrap_or((&self.site.pool, written));
        (pool.into(), volume.into())
    }

    pub(super) async fn volume_of(&self, image: &Image, template: Option<&str>) -> Result<Volume> {
        let (pool, name) = self.place_of(image, template);
        let pool = self.pool(&pool).await?;
        pool.get(&name).cloned().ok_or_else(|| {
            let hint = did_you_mean(&name, pool.volumes.iter().map(|volume| &volume.name));
            Failed(format!("the pool {} has no volume {name}; upload it, or name another: {hint}", pool.name))
        })
    }

    /// Uploads an image, unless it is there.
    pub(super) async fn provide(&self, image: &Image, template: Option<&str>, input: &StepInput) -> Result<Volume> {
        if image.volume.is_some() {
            return self.volume_of(image, template).await;
        }
        let (pool, name) = (self.pool(&self.site.pool).await?, volume_name(image, template));
        if is_whole(&pool, &name) {
            return Ok(pool.place(&name));
        }
        let content = images::fetch(image, input.file_of(image), self.virsh.scratch_folder()).await?;
        let marker = format!("{name}{UNFINISHED}");
        if pool.get(&marker).is_none() {
            self.create_volume(&pool, &marker, DiskFormat::Raw, Size(0)).await?;
        }
        // virsh opens the file anew, and so reads it from its start.
        self.upload(&pool, &name, content.format, content.file).await?;
        self.delete_volume(&self.pool(&pool.name).await?, &marker).await?;
        Ok(pool.place(&name))
    }

    /// It fails for whatever image a new system would lack, since a rebuild has erased nothing yet.
    pub(super) async fn provide_images(&self, spec: &VmSpec, input: &StepInput) -> Result<()> {
        if let Some(image) = &spec.image {
            self.provide(image, spec.template.as_deref(), input).await?;
        }
        for iso in spec.installer.iter().chain(&spec.cdrom) {
            self.provide(iso, None, input).await?;
        }
        self.template_volume(spec).await.map(drop)
    }
}
