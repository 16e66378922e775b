//! Putting a file on a storage, by upload or by download.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;

use ring::digest;
use serde_json::Value;

use crate::cluster::hex_digest;
use crate::http::{Refusal, Request};
use crate::volumes::{Location, format_of};
use crate::{Cluster, Shared, Version, tasks};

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
        delivery.verify(&file)?;
        delivery.store(shared, file)
    }))
}

pub(crate) fn download(shared: &Arc<Shared>, request: &Request, node: &str, storage: &str) -> Result<Value, Refusal> {
    let cluster = shared.cluster();
    if !(cluster.may("/", "Sys.Audit") && cluster.may("/", "Sys.Modify")) {
        cluster.require(&format!("/nodes/{node}"), "Sys.AccessNetwork")?;
    }
    let (delivery, url) = (Delivery::new(&cluster, request, node, storage)?, request.required("url")?.to_owned());
    drop(cluster);
    let (compression, content) =
        (request.get("compression").map(String::from), request.required("content")?.to_owned());
    let name = delivery.location.0.rsplit('/').next().unwrap_or_default().to_owned();
    Ok(tasks::spawn(shared, request, (node, "download", &name), move |shared| {
        shared.take_time("download");
        if compression.is_some() && content != "iso" {
            return Err(format!("decompression not supported for {content}"));
        }
        let existing = shared.cluster().stored.files.get(&delivery.location).cloned();
        if let Some(existing) = existing {
            let refusal = format!("refusing to override existing file '{}'", delivery.location.0);
            return if delivery.checksum.is_some() { delivery.verify(&existing) } else { Err(refusal) };
        }
        let file = shared.cluster().urls.get(&url).cloned().ok_or("download failed: exit code 8")?;
        // The checksum is that of the download, so it will not match the file that a second download finds.
        delivery.verify(&file)?;
        let file = compression.map_or(Ok(file.clone()), |method| decompress(&method, file))?;
        delivery.store(shared, file.into())
    }))
}

/// With the same programs as Proxmox, which has none for xz.
fn decompress(method: &str, packed: Vec<u8>) -> Result<Vec<u8>, String> {
    let programs = [("gz", "gzip"), ("zst", "zstd"), ("bz2", "bzip2"), ("lzo", "lzop")];
    let (_, program) = programs.iter().find(|(name, _)| *name == method).ok_or("no decompression method found")?;
    let failed = |error: std::io::Error| format!("the stand-in cannot run {program}: {error}");
    let mut child =
        Command::new(program).arg("-dc").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(failed)?;
    let input = child.stdin.take();
    std::thread::spawn(move || input.map(|mut input| input.write_all(&packed)));
    let output = child.wait_with_output().map_err(failed)?;
    if output.status.success() { Ok(output.stdout) } else { Err(format!("command '{program}' failed: exit code 1")) }
}

impl Delivery {
    fn new(cluster: &Cluster, request: &Request, node: &str, storage: &str) -> Result<Self, Refusal> {
        cluster.require(&format!("/storage/{storage}"), "Datastore.AllocateTemplate")?;
        let content = request.required("content")?;
        let endings: &[&str] = match content {
            "iso" => &[".iso", ".img"],
            "import" => &[".qcow2", ".raw", ".vmdk", ".ova"],
            "vztmpl" if cluster.version == Version::Pve8 => &[".tar.gz", ".tar.xz", ".tar.zst", ".tar.bz2"],
            "vztmpl" => &[".tar.gz", ".tar.xz", ".tar.zst", ".tar.bz2", ".tar"],
            _ => return Err(Refusal::parameter("content", format!("content type '{content}' is not allowed"))),
        };
        if !cluster.storage_on(node, storage)?.holds(content) {
            return Err(format!("storage '{storage}' is not configured for content-type '{content}'").into());
        }
        let name = request.required("filename")?.rsplit(['/', '\\']).next().unwrap_or_default();
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c), "_");
        if !endings.iter().any(|ending| name.ends_with(ending)) {
            let why = if content == "import" { "invalid filename or wrong extension" } else { "wrong file extension" };
            return Err(Refusal::parameter("filename", why));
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

    /// An image is opened in the format of its ending. Any file passes for a raw one.
    fn store(self, shared: &Shared, file: Arc<Vec<u8>>) -> Result<(), String> {
        let volume = &self.location.0;
        let problem = match format_of(volume) {
            "qcow2" if !file.starts_with(QCOW2_MAGIC) => Some("Image is not in qcow2 format"),
            "vmdk" if !file.starts_with(b"KDMV") => Some("invalid VMDK image descriptor"),
            _ => None,
        };
        if let Some(problem) = problem {
            return Err(format!("qemu-img: Could not open '{volume}': {problem}"));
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

/// A qcow2 image that was named `.raw` is copied as it is, header and all.
pub(crate) fn is_bootable(volume: &str, image: &[u8]) -> bool {
    format_of(volume) != "raw" || !image.starts_with(QCOW2_MAGIC)
}

/// The size of the disk in an image: what a qcow2 header says, or else the file's length in whole MiB.
pub(crate) fn virtual_size(volume: &str, image: &[u8]) -> u64 {
    let has_header =
        format_of(volume) == "qcow2" && matches!(image.strip_prefix(QCOW2_MAGIC), Some([0, 0, 0, 2 | 3, ..]));
    let declared = image.get(24..32).filter(|_| has_header).and_then(|size| size.try_into().ok());
    declared.map_or((image.len() as u64).next_multiple_of(1 << 20), u64::from_be_bytes)
}
