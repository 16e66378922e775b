//! Listing storages and their content, and deleting a volume.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::properties::items;
use crate::volumes::{format_of, owner};
use crate::{Cluster, Shared, Storage, tasks};

pub(crate) const CAPACITY: u64 = 1 << 40;
const TO_SEE: &[&str] = &["Datastore.Audit", "Datastore.AllocateSpace"];

pub(crate) fn definition(cluster: &Cluster, id: &str) -> Result<Value, Refusal> {
    cluster.require(&format!("/storage/{id}"), "Datastore.Allocate")?;
    let storage = cluster.storage(id)?;
    Ok(json!({"storage": id, "type": storage.plugin().name(), "content": storage.content, "path": storage.path}))
}

/// A storage that the node does not have is listed too, as neither enabled nor active.
pub(crate) fn list(cluster: &Cluster, request: &Request, node: &str) -> Value {
    let is_wanted = |(id, storage): &(&String, &Storage)| {
        cluster.may_any(&format!("/storage/{id}"), TO_SEE)
            && (storage.is_on(node) || !request.is("enabled"))
            && request.get("storage").is_none_or(|wanted| wanted == *id)
            && request.get("content").is_none_or(|wanted| items(wanted).any(|content| storage.holds(content)))
    };
    let entry = |(id, storage): (&String, &Storage)| {
        let (is_here, total) = if storage.is_on(node) { (1, CAPACITY) } else { (0, 0) };
        json!({
            "storage": id, "type": storage.plugin().name(), "content": storage.content, "shared": u8::from(storage.shared),
            "active": is_here, "enabled": is_here, "total": total, "used": 0, "avail": total,
        })
    };
    cluster.storages.iter().filter(is_wanted).map(entry).collect()
}

pub(crate) fn content(cluster: &Cluster, request: &Request, node: &str, id: &str) -> Result<Value, Refusal> {
    cluster.require_any(&format!("/storage/{id}"), TO_SEE)?;
    let storage = cluster.storage_on(node, id)?;
    let files = cluster.stored.files.iter().map(|(location, file)| (location.clone(), file.len() as u64));
    let here = cluster.disks().into_iter().chain(files).filter(|((volume, place), _)| {
        volume.split(':').next() == Some(id) && place.as_ref().is_none_or(|place| place == node)
    });
    let snippets = snippets(cluster, node, id).filter(|_| cluster.may(&format!("/storage/{id}"), "Datastore.Allocate"));
    let entries = here.map(|((volume, _), size)| (volume, size)).chain(snippets).filter_map(|(volume, size)| {
        let is_of = |content: &&str| volume.contains(&format!(":{content}/"));
        let (content, format) = match ["iso", "import", "vztmpl", "snippets"].into_iter().find(is_of) {
            None if is_containers(cluster, &volume) => ("rootdir", format_of(&volume)),
            None => ("images", format_of(&volume)),
            Some("snippets") => ("snippets", "snippet"),
            Some("iso") => ("iso", "iso"),
            Some("vztmpl") => ("vztmpl", template_format(&volume)),
            Some(content) => (content, volume.rsplit('.').next()?),
        };
        let vmid = owner(&volume).filter(|_| content == "images" || content == "rootdir");
        let mut entry = json!({"volid": volume, "content": content, "format": format, "size": size});
        if let Some(vmid) = vmid {
            entry["vmid"] = vmid.into();
        }
        let is_wanted = request.get("content").is_none_or(|wanted| wanted == content)
            && (request.get("vmid").is_none() || request.number("vmid").ok() == vmid);
        (is_wanted && storage.holds(content)).then_some(entry)
    });
    Ok(entries.collect())
}

/// Only its owner tells a container's raw volume from a VM's.
fn is_containers(cluster: &Cluster, volume: &str) -> bool {
    format_of(volume) == "subvol" || owner(volume).is_some_and(|vmid| cluster.containers.contains_key(&vmid))
}

fn template_format(volume: &str) -> &'static str {
    match format_of(volume) {
        "gz" => "tgz",
        "xz" => "txz",
        "zst" => "tzst",
        "bz2" => "tbz2",
        _ => "tar",
    }
}

fn snippets(cluster: &Cluster, node: &str, id: &str) -> impl Iterator<Item = (String, u64)> {
    let folder = cluster.snippet_folder(node, id).and_then(|folder| std::fs::read_dir(folder).ok());
    folder.into_iter().flatten().flatten().filter_map(move |file| {
        Some((format!("{id}:snippets/{}", file.file_name().to_str()?), file.metadata().ok()?.len()))
    })
}

/// `name` is a volume id, with or without its storage. Nothing checks whether a VM uses the volume.
pub(crate) fn delete(
    shared: &Arc<Shared>,
    request: &Request,
    node: &str,
    id: &str,
    name: &str,
) -> Result<Value, Refusal> {
    let name = match name.split_once(':') {
        Some((other, _)) if other != id => return Err(Refusal::parameter("volume", "storage ID mismatch")),
        Some((_, name)) => name,
        None => name,
    };
    let cluster = shared.cluster();
    cluster.require(&format!("/storage/{id}"), "Datastore.Allocate")?;
    cluster.storage_on(node, id)?;
    let file = name.strip_prefix("snippets/").filter(|file| !file.contains('/'));
    let snippet = cluster.snippet_folder(node, id).zip(file).map(|(folder, file)| folder.join(file));
    let location = cluster.locate(node, &format!("{id}:{name}"));
    drop(cluster);
    Ok(tasks::spawn(shared, request, (node, "imgdel", id), move |shared| {
        shared.take_time("imgdel");
        let mut cluster = shared.cluster();
        if cluster.disks().contains_key(&location) {
            cluster.stored.strays.remove(&location);
            cluster.stored.erased.insert(location);
        } else if cluster.stored.files.remove(&location).is_none()
            && snippet.is_none_or(|path| std::fs::remove_file(path).is_err())
        {
            return Err(format!("volume '{}' does not exist", location.0));
        }
        Ok(())
    }))
}
