//! What a container's configuration says, with Proxmox's defaults filled in. There is no I/O here.

use std::collections::BTreeMap;

use fleetd_shared::units::{MIB, Size};

use super::super::config::Config;
use super::super::properties::Properties;
use super::mounts::{Mount, MountPoints, ROOT, ROOT_PATH};
use super::nics;
use crate::plan::{Abilities, Settings};
use crate::vm::{Addressing, Container, Device, IdMap, Nic};

/// The options that a running container takes at once.
const LIVE_OPTIONS: &[&str] = &["protection", "startup", "cpulimit", "cpuunits"];
const DEFAULT_SWAP_MIB: u64 = 512;

pub fn settings(config: &Config) -> Settings {
    let (root, mounts, container) = (Mount::at(config, ROOT), MountPoints::of(config), container(config));
    let nics: BTreeMap<usize, Nic> = config.numbered("net").map(|(number, nic)| (number, nics::read(&nic))).collect();
    let fixed = nics.iter().filter(|(_, nic)| matches!(nic.addressing, Addressing::Static(_)));
    let options = mounts.volumes().map(|(path, mount)| (path.clone(), mount.options()));
    Settings {
        name: Some(config.get("hostname").unwrap_or_default().into()),
        cores: config.get("cores").and_then(|cores| cores.parse().ok()),
        disk: root.as_ref().map(Mount::size),
        boot_slot: Some(ROOT_PATH.into()),
        disks: Some(mounts.volumes().map(|(path, mount)| (path.clone(), mount.size())).collect()),
        disk_options: options.chain(root.map(|root| (ROOT_PATH.into(), root.options()))).collect(),
        nics: Some(nics.iter().map(|(number, nic)| (*number, nic.link.clone())).collect()),
        addressing: fixed.map(|(number, nic)| (*number, nic.addressing)).collect(),
        ip_settings: Some(nics),
        name_servers: config.get("nameserver").map(String::from),
        search_domain: config.get("searchdomain").map(String::from),
        has_other_storage: !container.binds.is_empty() || !container.devices.is_empty(),
        container: Some(container),
        abilities: Abilities { resizes: true, renames: false, moves: false },
        live_options: LIVE_OPTIONS,
        ..config.common_settings()
    }
}

pub(super) fn container(config: &Config) -> Container {
    let swap = config.get("swap").and_then(|mebibytes| mebibytes.parse::<u32>().ok());
    Container {
        is_privileged: config.get("unprivileged") != Some("1"),
        swap: Some(Size(swap.map_or(DEFAULT_SWAP_MIB, u64::from) * MIB)),
        features: features(&config.properties("features").unwrap_or_default()),
        binds: MountPoints::of(config).binds(),
        devices: config.numbered("dev").filter_map(|(_, it)| Some((it.main("path")?.into(), device(&it)))).collect(),
        id_map: IdMap::default(),
    }
}

fn features(written: &Properties) -> BTreeMap<String, bool> {
    let flags = written.pairs().filter(|(name, _)| written.flag(name) == Some(true)).map(|(name, _)| name.to_owned());
    let file_systems = written.get("mount").unwrap_or_default().split_terminator(';');
    flags.chain(file_systems.map(|kind| format!("mount={kind}"))).map(|name| (name, true)).collect()
}

/// Only what differs is touched, since a token may change `nesting` only if the rest stays as it is spelled.
pub(super) fn with_features(mut written: Properties, target: &Container) -> Properties {
    let (on, present) = (target.features_on(), features(&written));
    for name in present.keys().map(String::as_str).chain(on.iter().copied()).filter(|name| !name.contains('=')) {
        written.set_flag(name, Some(on.contains(name)), false);
    }
    if features(&written).keys().map(String::as_str).ne(on.iter().copied()) {
        let file_systems = Vec::from_iter(on.iter().filter_map(|name| name.strip_prefix("mount=")));
        written.set("mount", (!file_systems.is_empty()).then(|| file_systems.join(";")));
    }
    written
}

fn device(written: &Properties) -> Device {
    let number = |key, radix| written.get(key).and_then(|digits| u32::from_str_radix(digits, radix).ok());
    Device { uid: number("uid", 10), gid: number("gid", 10), mode: number("mode", 8) }
}

pub(super) fn with_device(mut written: Properties, path: &str, device: &Device) -> Properties {
    written.set_main("path", path);
    written.set("uid", device.uid.map(|uid| uid.to_string()));
    written.set("gid", device.gid.map(|gid| gid.to_string()));
    written.set("mode", device.mode.map(|mode| format!("{mode:04o}")));
    written
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fuzzing_a_containers_configuration() {
        let sample = json!({"hostname": "a", "swap": 0, "rootfs": "l:a,size=8G", "mp0": "/tank,mp=/a,ro=1", "mp1": "l:b,mp=/b",
            "net0": "name=eth0,bridge=b,ip=192.0.2.7/24,ip6=auto", "dev0": "/dev/fuse,mode=0660", "features": "fuse=1,mount=a;b"});
        fleetd_fuzz::texts(&[&sample.to_string()], |text| {
            serde_json::from_str(text).map(|data| settings(&Config::new(&data))).is_ok()
        });
    }
}
