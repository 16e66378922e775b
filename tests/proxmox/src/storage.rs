//! Listing storages and their content, and deleting a volume.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::properties::{is_among, items};
use crate::volumes::owner;
use crate::{Cluster, Shared, Storage, tasks};

pub(crate) const CAPACITY: u64 = 1 << 40;
const TO_SEE: &[&str] = &["Datastore.Audit", "Datastore.AllocateSpace"];

impl Storage {
    pub(crate) fn holds(&self, content: &str) -> bool {
        is_among(&self.content, content)
    }

    pub(crate) fn kind(&self) -> &'static str {
        match (self.path.is_some(), self.shared) {
            (true, false) => "dir",
            (true, true) => "nfs",
            (false, false) => "lvmthin",
            (false, true) => "rbd",
        }
    }
}

pub(crate) fn definition(cluster: &Cluster, id: &str) -> Result<Value, Refusal> {
    cluster.require(&format!("/storage/{id}"), "Datastore.Allocate")?;
    let storage = cluster.storage(id)?;
    Ok(json!({"storage": id, "type": storage.kind(), "content": storage.content, "path": storage.path}))
}

pub(crate) fn list(cluster: &Cluster, request: &Request) -> Value {
    let is_wanted = |(id, storage): &(&String, &Storage)| {
        cluster.require_any("/storage", TO_SEE).is_ok()
            && request.get("storage").is_none_or(|wanted| wanted == *id)
            && request.get("content").is_none_or(|wanted| items(wanted).any(|content| storage.holds(content)))
    };
    let entry = |(id, storage): (&String, &Storage)| {
        json!({
            "storage": id, "type": storage.kind(), "content": storage.content, "shared": u8::from(storage.shared),
            "active": 1, "enabled": 1, "total": CAPACITY, "used": 0, "avail": CAPACITY,
        })
    };
    cluster.storages.iter().filter(is_wanted).map(entry).collect()
}

pub(crate) fn content(cluster: &Cluster, request: &Request, node: &str, id: &str) -> Result<Value, Refusal> {
    cluster.require_any(&format!("/storage/{id}"), TO_SEE)?;
    let storage = cluster.storage(id)?;
    let files = cluster.stored.files.iter().map(|(location, file)| (location.clone(), file.len() as u64));
    let here = cluster.disks().into_iter().chain(files).filter(|((volume, place), _)| {
        volume.split(':').next() == Some(id) && place.as_ref().is_none_or(|place| place == node)
    });
    let snippets = snippets(storage, id).filter(|_| cluster.may("Datastore.Allocate"));
    let entries = here.map(|((volume, _), size)| (volume, size)).chain(snippets).filter_map(|(volume, size)| {
        let is_of = |content: &&str| volume.contains(&format!(":{content}/"));
        let (content, format) = match ["iso", "import", "vztmpl", "snippets"].into_iter().find(is_of) {
            None => ("images", "raw"),
            Some("snippets") => ("snippets", "snippet"),
            Some("iso") => ("iso", "iso"),
            Some(content) => (content, volume.rsplit('.').next()?),
        };
        let vmid = owner(&volume).filter(|_| content == "images");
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

fn snippets(storage: &Storage, id: &str) -> impl Iterator<Item = (String, u64)> {
    let folder = storage.path.as_ref().and_then(|path| std::fs::read_dir(path.join("snippets")).ok());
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
    let is_snippet = name.strip_prefix("snippets/").is_some_and(|file| !file.contains('/'));
    let snippet = cluster.storage(id)?.path.as_ref().filter(|_| is_snippet).map(|path| path.join(name));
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
