//! Containers' templates: those on a node's storages, those on Proxmox's own list, and those that the fleet declares.

use std::collections::BTreeSet;

use reqwest::Method;

use super::super::Proxmox;
use super::super::config::text;
use super::super::listing::Listing;
use super::super::media::{TRANSFERS, path_of};
use crate::plan::{Inventory, Template};
use crate::providers::ProviderError::Failed;
use crate::providers::{Result, StepInput, images};
use crate::vm::{GuestKind, Image, Source, VmSpec};

const CONTENT: &str = "vztmpl";
/// Those under which Proxmox downloads a template by itself.
const ENDINGS: [&str; 3] = ["tar.zst", "tar.gz", "tar.xz"];

/// The names that mean a volume or a file, like `local:vztmpl/debian-13-standard_13.1-2_amd64.tar.zst`: the whole of
/// it, its file's name, and its package's. One that is for another processor has no short name.
fn names_of(template: &str) -> impl Iterator<Item = &str> {
    let file = template.rsplit('/').next().unwrap_or(template);
    let package = file.split('_').next().filter(|_| !file.contains("_arm") && !file.contains("_aarch64"));
    [template, file].into_iter().chain(package)
}

fn newest(templates: Vec<String>, name: &str) -> Option<String> {
    let version = |template: &String| -> Vec<u64> {
        let numbers = template.rsplit('/').next().unwrap_or_default().split(|c: char| !c.is_ascii_digit());
        numbers.filter_map(|digits| digits.parse().ok()).collect()
    };
    templates.into_iter().filter(|template| names_of(template).any(|own| own == name)).max_by_key(version)
}

impl Proxmox {
    /// What planning these containers needs. Nothing is asked unless there is one.
    pub async fn add_for_containers(&self, inventory: &mut Inventory, listing: &Listing, declared: &[&VmSpec]) {
        if self.ssh_login(listing).is_some() {
            inventory.root_shells.extend(inventory.nodes.keys().cloned());
        }
        let to_make: Vec<_> = declared.iter().filter(|spec| spec.container.is_some() && !spec.imported).collect();
        let nodes = inventory.nodes.keys().filter(|node| listing.is_online(node) && !to_make.is_empty());
        for node in nodes {
            // A node that does not answer has none, and holds up no other.
            let mut known = self.stored_templates(node, listing).await;
            known.extend(self.listed_templates(node).await.unwrap_or_default());
            let mut names: BTreeSet<&str> = known.iter().flat_map(|template| names_of(template)).collect();
            names
                .extend(to_make.iter().filter(|spec| spec.image.is_some()).filter_map(|spec| spec.template.as_deref()));
            inventory.templates.extend(names.into_iter().map(|name| Template {
                kind: GuestKind::Container,
                name: name.into(),
                node: node.clone(),
                ..Template::default()
            }));
        }
    }

    async fn stored_templates(&self, node: &str, listing: &Listing) -> Vec<String> {
        let mut volumes = Vec::new();
        for (name, storage) in listing.storages() {
            if storage.nodes.contains(node) && listing.lacks_content(&name, CONTENT).is_none() {
                // One that is switched off or out of reach may play no part.
                volumes.extend(self.volumes(node, &name, CONTENT).await.unwrap_or_default());
            }
        }
        volumes
    }

    /// Their files' names.
    async fn listed_templates(&self, node: &str) -> Result<Vec<String>> {
        let listed = self.client.get_list(format!("nodes/{node}/aplinfo")).await?;
        Ok(listed.iter().filter_map(|entry| text(&entry["template"])).collect())
    }

    /// Its volume, if the node has it.
    pub(super) async fn find_archive(&self, node: &str, spec: &VmSpec) -> Result<Option<String>> {
        match &spec.image {
            Some(Image { volume: Some(volume), .. }) => self.require_volume(node, volume).await.map(Some),
            Some(image) => self.find_fetched(node, image, CONTENT).await,
            None => {
                let stored = self.stored_templates(node, &self.listing().await?).await;
                Ok(newest(stored, spec.template.as_deref().unwrap_or_default()))
            }
        }
    }

    /// A template stays on its storage, for the next container.
    pub(super) async fn fetch_archive(&self, node: &str, spec: &VmSpec, input: &StepInput) -> Result<()> {
        self.client.wait_out(node, &TRANSFERS).await?;
        if self.find_archive(node, spec).await?.is_some() {
            return Ok(());
        }
        if let Some(problem) = self.listing().await?.lacks_content(&self.site.iso_storage, CONTENT) {
            return Err(Failed(problem.to_string()));
        }
        if let Some(image) = &spec.image {
            return self.fetch_declared_archive(node, image, input).await;
        }
        let name = spec.template.as_deref().unwrap_or_default();
        let file = newest(self.listed_templates(node).await?, name).ok_or_else(|| {
            Failed(format!("{node} no longer lists the template {name}; see `pveam available` there"))
        })?;
        let parameters = [("storage", self.site.iso_storage.clone()), ("template", file)];
        match self.client.run(Method::POST, &format!("nodes/{node}/aplinfo"), &parameters).await {
            Err(Failed(reason)) => Err(Failed(format!("{reason}; if its list is old, run `pveam update` on {node}"))),
            other => other,
        }
    }

    /// Proxmox tells its compression by its ending, so one whose URL does not show that goes through the server.
    async fn fetch_declared_archive(&self, node: &str, image: &Image, input: &StepInput) -> Result<()> {
        if let Source::Url(url) = image.source()
            && let Some(ending) = ENDINGS.iter().find(|ending| path_of(url).ends_with(*ending))
        {
            return self.download(node, &self.image_volume(image, CONTENT, ending), url, image).await.map(drop);
        }
        let (file, ending) = images::fetch_archive(image, input.file_of(image), &self.scratch).await?;
        self.upload_file(node, &self.image_volume(image, CONTENT, &ending), file).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_means_the_newest_for_this_processor() {
        let all = ["13.9-1_amd64", "13.10-1_amd64", "13.11-1_arm64"]
            .map(|it| format!("l:vztmpl/debian-13-standard_{it}.tar.zst"));
        assert_eq!(newest(all.to_vec(), "debian-13-standard").as_ref(), Some(&all[1]));
        assert_eq!(newest(all.to_vec(), &all[0]["l:vztmpl/".len()..]).as_ref(), Some(&all[0]));
        assert_eq!(newest(all.to_vec(), "debian-13"), None);
    }
}
