//! Templates and installers. Each is a volume in the site's pool, which the server fetches, checks and uploads.

use std::collections::BTreeSet;

use fleetd_shared::units::Size;

use super::Libvirt;
use super::domain::Domain;
use super::volumes::{Pool, Volume};
use crate::plan::Template;
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, StepInput, images};
use crate::vm::{Image, Vm, VmSpec};

/// libvirt cannot rename a volume, so an empty one with this ending stands beside an upload until that is whole.
const UNFINISHED: &str = ".unfinished";
/// Between a template's name and its image's checksum.
const BUILT: &str = ".fleetd-";

/// A template goes by its image's checksum too, so a new image never changes what linked clones are based on.
fn volume_name(spec: &VmSpec, image: &Image) -> String {
    match &spec.template {
        Some(name) => format!("{}{BUILT}{:.16}", name.replace('/', "-"), image.checksum),
        None => format!("fleetd-installer-{:.16}.iso", image.checksum),
    }
}

/// The volumes that a VM can be made from, each with the name that `template` knows it by.
pub(super) fn usable<'a>(pool: &'a Pool, domains: &[Domain]) -> Vec<(&'a str, &'a Volume)> {
    let disks: BTreeSet<&String> = domains.iter().flat_map(Domain::disks).flat_map(|disk| &disk.path).collect();
    let is_image = |volume: &&Volume| {
        let Volume { name, path } = volume;
        let is_disk = disks.contains(path) || disks.contains(&format!("{}/{name}", pool.name));
        !is_disk && !name.starts_with("fleetd-") && !name.ends_with(".iso") && is_whole(pool, name)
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
    pub(super) async fn templates(&self, domains: &[Domain], wanted: &BTreeSet<&str>) -> Result<Vec<Template>> {
        let pool = self.pool(&self.site.pool).await?;
        let images = usable(&pool, domains);
        let mut templates = Vec::new();
        for name in images.iter().map(|(name, _)| *name).chain(wanted.iter().copied()).collect::<BTreeSet<_>>() {
            let Some(volume) = called(&images, name) else { continue };
            // Of several images that were built under one name, it is not known here which is meant.
            let is_plain = wanted.contains(name) && images.iter().filter(|(other, _)| *other == name).count() <= 1;
            let disk = if is_plain { Some(self.describe(volume).await?.1) } else { None };
            templates.push(Template { name: name.into(), node: self.node(), disk, ..Template::default() });
        }
        Ok(templates)
    }

    /// The VM's template or installer.
    pub(super) async fn origin(&self, pool: &Pool, spec: &VmSpec) -> Result<Volume> {
        let name = spec.template.as_deref().unwrap_or_default();
        let found = match spec.image.as_ref().or(spec.installer.as_ref()) {
            Some(image) => pool.get(&volume_name(spec, image)).cloned(),
            None => called(&usable(pool, &self.domains().await?), name).cloned(),
        };
        found.ok_or_else(|| Failed(format!("the image of {} is gone from the pool {}", spec.name, pool.name)))
    }

    pub(super) async fn fetch_origin(&self, vm: &Vm, input: &StepInput) -> Result<()> {
        let Some(image) = vm.spec.image.as_ref().or(vm.spec.installer.as_ref()) else { return Ok(()) };
        let (pool, name) = (self.pool(&self.site.pool).await?, volume_name(&vm.spec, image));
        if is_whole(&pool, &name) {
            return Ok(());
        }
        let content = images::fetch(image, input.file_of(image), self.virsh.scratch_folder()).await?;
        let marker = format!("{name}{UNFINISHED}");
        if pool.get(&marker).is_none() {
            self.create_volume(&pool, &marker, "raw", Size(0)).await?;
        }
        // virsh opens the file anew, and so reads it from its start.
        self.upload(&pool, &name, &content.format.to_string(), content.file).await?;
        self.delete_volume(&self.pool(&pool.name).await?, &marker).await
    }
}
