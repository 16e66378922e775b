//! What is refused in a container's declaration, as far as that shows without asking Proxmox.

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::text::did_you_mean;

use super::super::media::path_of;
use super::super::settings::ProxmoxSite;
use crate::fleet::VmFields;
use crate::vm::{Source, VmSpec};

/// Those of Proxmox's keys that have no field of their own.
const OPTIONS: &[&str] =
    &["arch", "console", "cpulimit", "cpuunits", "debug", "ostype", "protection", "startup", "timezone", "tty"];
/// How the names of templates begin whose systems lack what the agent needs.
const UNFIT_SYSTEMS: [(&str, &str); 5] = [
    ("alpine", "glibc or systemd"),
    ("openwrt", "glibc or systemd"),
    ("devuan", "systemd"),
    ("gentoo-current-openrc", "systemd"),
    ("voidlinux", "systemd"),
];
const DISK_IMAGES: [&str; 4] = [".qcow2", ".img", ".raw", ".iso"];

pub fn check_option(key: &str) -> Result<(), Problem> {
    if OPTIONS.contains(&key) {
        return Ok(());
    }
    Err(Problem::new(format!("`{key}` is not an option that a container can have here"))
        .next(did_you_mean(key, OPTIONS)))
}

pub fn check_container(site: &ProxmoxSite, spec: &VmSpec, fields: &VmFields<'_>) -> Result<(), Diagnostic> {
    let Some(template) = spec.template.as_deref().filter(|_| !spec.imported) else { return Ok(()) };
    if site.storage.is_none() && spec.boot_disk.storage.is_none() {
        let no_storage = fields.error("template", "there is no storage for this container's root disk");
        return Err(no_storage.hint("give its site a `storage`"));
    }
    let (origin, is_volume) = match spec.image.as_ref().map(|image| image.source()) {
        Some(Source::Url(url)) => (path_of(url), false),
        Some(Source::Volume(volume)) => (volume, true),
        Some(Source::File) | None => (template, template.contains(':')),
    };
    let file = origin.rsplit('/').next().unwrap_or(origin).to_lowercase();
    let is_disk_image =
        spec.image.is_some() && !file.contains(".tar") && DISK_IMAGES.iter().any(|it| file.contains(it));
    if is_disk_image || (is_volume && !origin.contains(":vztmpl/")) {
        let for_vms = fields.error("template", format!("{origin} is no template for a container"));
        return Err(for_vms.hint("name one like debian-13-standard or local:vztmpl/NAME.tar.zst"));
    }
    match UNFIT_SYSTEMS.iter().find(|(start, _)| file.starts_with(start)) {
        Some((_, lack)) if !spec.agentless => Err(fields
            .error("template", format!("the agent cannot run in {template}, which has no {lack}"))
            .hint("choose a template like debian-13-standard, or set `agent: false`")),
        _ => Ok(()),
    }
}
