//! `templates:`, and the `iso:` and `cdrom:` of a VM.

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::digest::Digest;
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::Node;
use reqwest::Url;

use crate::vm::Image;

pub(super) const TEMPLATE_FIELDS: &[&str] = &["site", "url", "file", "volume", "sha256", "sha512"];
const ISO_FIELDS: &[&str] = TEMPLATE_FIELDS.split_at(1).1;

/// Where a tree has the local image that the fleet file names.
pub fn tree_path(written: &str) -> String {
    format!("images/{}", Digest::of(written))
}

/// The local images that these documents name, as they are written.
pub fn files(documents: &[super::Document]) -> Vec<String> {
    let entries = |section: &'static str| {
        documents
            .iter()
            .filter_map(move |document| document.node.get(section)?.entries().ok())
            .flatten()
            .map(|(_, value)| value)
    };
    let isos = entries("profiles").chain(entries("vms")).flat_map(|vm| [vm.get("iso"), vm.get("cdrom")]).flatten();
    entries("templates").chain(isos).filter_map(|image| image.get("file")?.string().ok()).collect()
}

/// A single value names a volume.
pub(super) fn read_iso(node: &Node, tree: &dyn Tree) -> Result<Image, Diagnostic> {
    if node.as_text().is_some() { node.read(in_volume) } else { read(node, ISO_FIELDS, tree) }
}

/// The name goes into Proxmox's property strings.
fn in_volume(text: &str) -> Result<Image, Problem> {
    if text.contains("://") {
        return Err(Problem::new("a download needs a checksum").next("write it like {url: URL, sha256: CHECKSUM}"));
    }
    let is_unfit = text.is_empty() || text.starts_with('/') || text.contains("..");
    if is_unfit || text.contains(|c: char| c.is_control() || ",;=".contains(c)) {
        return Err(Problem::new(format!("`{text}` is not the name of a volume"))
            .next("write it like local:iso/name.iso, or use `file:` for a file of your own"));
    }
    Ok(Image::in_volume(text.into()))
}

pub(super) fn read(node: &Node, known: &[&str], tree: &dyn Tree) -> Result<Image, Diagnostic> {
    let fields = node.fields(known)?;
    let checksum = |key: &str, digits: usize| {
        // `sha256sum` prints the file's name after the digits.
        let digest = |text: &str| Some(text.split_whitespace().next()?.rsplit([':', '=']).next()?.to_lowercase());
        let is_valid = |hex: &String| hex.len() == digits && hex.chars().all(|c| c.is_ascii_hexdigit());
        fields.optional(key, |given| {
            given.read(|text| {
                digest(text).filter(is_valid).ok_or_else(|| {
                    Problem::new(format!("this is not a {key} checksum")).next(format!("it has {digits} hex digits"))
                })
            })
        })
    };
    let (sha256, sha512) = (checksum("sha256", 64)?, checksum("sha512", 128)?);
    match (fields.get("url"), fields.get("file"), fields.get("volume")) {
        (None, None, Some(volume)) if sha256.is_some() || sha512.is_some() => Err(volume
            .error("a volume that is already there cannot be checked")
            .hint("leave the checksum out, or give a `url`")),
        (None, None, Some(volume)) => volume.read(in_volume),
        (Some(url), None, None) => {
            let is_web = |url: &Url| ["http", "https"].contains(&url.scheme());
            let url = url.read(|text| {
                Url::parse(text).ok().filter(is_web).ok_or_else(|| {
                    Problem::new("this is not an http or https URL").next("use `file:` for a local image")
                })
            })?;
            let checksum = sha256.or(sha512).ok_or_else(|| {
                node.error("this image has no checksum").hint("add `sha256:` or `sha512:`, from its publisher")
            })?;
            Ok(Image::at_url(url.into(), checksum))
        }
        (None, Some(file), None) => {
            let missing = |_| {
                file.error("there is no such file").hint("write a path from the fleet directory, or an absolute one")
            };
            let checksum = tree.content(&tree_path(file.text()?)).map_err(missing)?.digest.to_string();
            if sha512.is_some() || sha256.is_some_and(|declared| declared != checksum) {
                return Err(file
                    .error(format!("this file's SHA-256 is {checksum}"))
                    .hint("correct `sha256`, or leave the checksum out"));
            }
            Ok(Image::of_file(checksum))
        }
        _ => Err(node.error("an image needs exactly one source").hint("give `url`, `file` or `volume`")),
    }
}
