//! Proxmox's list of container templates, and what a template holds.

use std::sync::Arc;

use ring::digest::SHA512;
use serde_json::{Value, json};

use crate::cluster::hex_digest;
use crate::http::{Refusal, Request};
use crate::{Cluster, Shared, tasks};

pub(crate) const APPLIANCES: [&str; 5] = [
    "debian-12-standard_12.12-1_amd64.tar.zst",
    "alpine-3.22-default_20250617_amd64.tar.xz",
    "debian-13-standard_13.6-1_amd64.tar.zst",
    "rockylinux-9-default_20240912_amd64.tar.xz",
    "ubuntu-24.04-standard_24.04-2_amd64.tar.zst",
];

/// Each distribution, and the `ostype` that Proxmox finds for it.
const SYSTEMS: [(&str, &str); 11] = [
    ("almalinux", "centos"),
    ("alpine", "alpine"),
    ("archlinux", "archlinux"),
    ("centos", "centos"),
    ("debian", "debian"),
    ("devuan", "devuan"),
    ("fedora", "fedora"),
    ("gentoo", "gentoo"),
    ("opensuse", "opensuse"),
    ("rockylinux", "centos"),
    ("ubuntu", "ubuntu"),
];

/// In no useful order. The file that each stands for holds its own name.
pub(crate) fn appliances(cluster: &Cluster) -> Value {
    cluster.appliances.iter().map(|template| describe(template)).collect()
}

fn describe(template: &str) -> Value {
    let mut fields = template.split(".tar").next().unwrap_or_default().split('_');
    let [package, version, architecture] = [(); 3].map(|()| fields.next().unwrap_or_default());
    let os = package.strip_suffix("-standard").or(package.split('-').next());
    let source = "http://templates.example/images";
    json!({
        "template": template, "package": package, "version": version, "architecture": architecture, "os": os,
        "type": "lxc", "section": "system", "source": source, "location": format!("{source}/system/{template}"),
        "headline": package, "description": "", "infopage": source, "sha512sum": hex_digest(&SHA512, template.as_bytes()),
    })
}

/// A file that is there already is no error, if it is the right one.
pub(crate) fn download_appliance(shared: &Arc<Shared>, request: &Request, node: &str) -> Result<Value, Refusal> {
    let (storage, template) = (request.required("storage")?, request.required("template")?);
    let cluster = shared.cluster();
    cluster.require(&format!("/storage/{storage}"), "Datastore.AllocateTemplate")?;
    if !cluster.appliances.iter().any(|listed| listed == template) {
        return Err(Refusal::parameter("template", "no such template"));
    }
    if !cluster.storage_on(node, storage)?.holds("vztmpl") {
        return Err(format!("storage '{storage}' does not support templates").into());
    }
    let location = cluster.locate(node, &format!("{storage}:vztmpl/{template}"));
    drop(cluster);
    let file = Arc::new(template.as_bytes().to_vec());
    Ok(tasks::spawn(shared, request, (node, "download", template), move |shared| {
        shared.take_time("download");
        let stored = shared.cluster().stored.files.entry(location).or_insert(file.clone()).clone();
        let [got, expected] = [stored, file].map(|file| hex_digest(&SHA512, &file));
        if got == expected { Ok(()) } else { Err(format!("checksum mismatch: got '{got}' != expect '{expected}'")) }
    }))
}

/// A template holds the distribution that its content starts with, or else its file's name, or else Debian.
pub(super) fn ostype(volume: &str, file: &[u8]) -> &'static str {
    let name = volume.rsplit('/').next().unwrap_or_default().as_bytes();
    let named_by = |text: &[u8]| SYSTEMS.iter().find(|(distribution, _)| text.starts_with(distribution.as_bytes()));
    named_by(file).or(named_by(name)).map_or("debian", |(_, ostype)| ostype)
}
