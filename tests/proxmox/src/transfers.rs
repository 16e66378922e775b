//! Putting a file on a storage, by upload or by download.

use std::sync::Arc;

use ring::digest;
use serde_json::Value;

use crate::cluster::hex_digest;
use crate::http::{Refusal, Request};
use crate::volumes::Location;
use crate::{Cluster, Shared, tasks};

const QCOW2_MAGIC: &[u8] = b"QFI\xfb";

/// Where a file is to go, and what it must be.
struct Delivery {
    location: Location,
    checksum: Option<(&'static digest::Algorithm, String)>,
}

/// Overwrites silently. The task runs on the node that was called, wherever the file goes.
pub(crate) fn upload(shared: &Arc<Shared>, request: &Request, node: &str, storage: &str) -> Result<Value, Refusal> {
    let delivery = Delivery::new(&shared.cluster(), request, node, storage)?;
    let file = request.file.clone().ok_or_else(|| Refusal::new(500, "missing temporary file name"))?;
    let called = shared.cluster().called_node();
    Ok(tasks::spawn(shared, request, (&called, "imgcopy", ""), move |shared| {
        shared.take_time("imgcopy");
        delivery.store(shared, file)
    }))
}

pub(crate) fn download(shared: &Arc<Shared>, request: &Request, node: &str, storage: &str) -> Result<Value, Refusal> {
    let cluster = shared.cluster();
    if !(cluster.may("Sys.Audit") && cluster.may("Sys.Modify")) {
        cluster.require(&format!("/nodes/{node}"), "Sys.AccessNetwork")?;
    }
    let (delivery, url) = (Delivery::new(&cluster, request, node, storage)?, request.required("url")?.to_owned());
    drop(cluster);
    match (request.get("compression"), request.required("content")?) {
        (None, _) => {}
        (Some(_), "iso") => return Err(Refusal::new(501, "the stand-in does not decompress")),
        (Some(_), content) => return Err(format!("decompression not supported for {content}").into()),
    }
    let name = delivery.location.0.rsplit('/').next().unwrap_or_default().to_owned();
    Ok(tasks::spawn(shared, request, (node, "download", &name), move |shared| {
        shared.take_time("download");
        let existing = shared.cluster().stored.files.get(&delivery.location).cloned();
        if let Some(existing) = existing {
            let refusal = format!("refusing to override existing file '{}'", delivery.location.0);
            return if delivery.checksum.is_some() { delivery.verify(&existing) } else { Err(refusal) };
        }
        let file = shared.cluster().urls.get(&url).cloned().ok_or("download failed: exit code 8")?;
        delivery.store(shared, file.into())
    }))
}

impl Delivery {
    fn new(cluster: &Cluster, request: &Request, node: &str, storage: &str) -> Result<Self, Refusal> {
        cluster.require(&format!("/storage/{storage}"), "Datastore.AllocateTemplate")?;
        let content = request.required("content")?;
        let endings: &[&str] = match content {
            "iso" => &[".iso", ".img"],
            "import" => &[".qcow2", ".raw", ".vmdk", ".ova"],
            "vztmpl" => &[".tar.gz", ".tar.xz", ".tar.zst"],
            _ => return Err(Refusal::parameter("content", format!("content type '{content}' is not allowed"))),
        };
        cluster.check_content(storage, content)?;
        let name = request.required("filename")?.rsplit(['/', '\\']).next().unwrap_or_default();
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c), "_");
        if !endings.iter().any(|ending| name.ends_with(ending)) {
            return Err(Refusal::parameter("filename", "wrong file extension"));
        }
        Ok(Self {
            location: cluster.locate(node, &format!("{storage}:{content}/{name}")),
            checksum: checksum(request)?,
        })
    }

    fn verify(&self, file: &[u8]) -> Result<(), String> {
        let Some((algorithm, expected)) = &self.checksum else { return Ok(()) };
        match hex_digest(algorithm, file) {
            got if got.eq_ignore_ascii_case(expected) => Ok(()),
            got => Err(format!("checksum mismatch: got '{got}' != expect '{expected}'")),
        }
    }

    fn store(self, shared: &Shared, file: Arc<Vec<u8>>) -> Result<(), String> {
        self.verify(&file)?;
        let volume = &self.location.0;
        if volume.contains(":import/") && volume.ends_with(".qcow2") != file.starts_with(QCOW2_MAGIC) {
            return Err(format!("the image '{volume}' is not in the format that its name says"));
        }
        shared.cluster().stored.files.insert(self.location, file);
        Ok(())
    }
}

fn checksum(request: &Request) -> Result<Option<(&'static digest::Algorithm, String)>, Refusal> {
    if request.get("checksum").or(request.get("checksum-algorithm")).is_none() {
        return Ok(None);
    }
    let algorithm = match request.required("checksum-algorithm")? {
        "sha1" => &digest::SHA1_FOR_LEGACY_USE_ONLY,
        "sha256" => &digest::SHA256,
        "sha384" => &digest::SHA384,
        "sha512" => &digest::SHA512,
        other => return Err(Refusal::new(501, format!("the stand-in does not compute {other}"))),
    };
    Ok(Some((algorithm, request.required("checksum")?.into())))
}

/// The size of the disk in an image: what a qcow2 header says, or else the file's length in whole MiB.
pub(crate) fn virtual_size(image: &[u8]) -> u64 {
    let has_header = matches!(image.strip_prefix(QCOW2_MAGIC), Some([0, 0, 0, 2 | 3, ..]));
    let declared = image.get(24..32).filter(|_| has_header).and_then(|size| size.try_into().ok());
    declared.map_or((image.len() as u64).next_multiple_of(1 << 20), u64::from_be_bytes)
}
