//! Facts about this machine, under Salt's names. Nothing here waits for DNS or runs a command.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, ensure};
use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::names::NodeId;
use fleetd_shared::yaml::{self, Change, Node};
use fleetd_shared::{JsonMap, fs, limits};
use nix::unistd::{Group, User, getegid, geteuid};
use serde_json::{Value, json};
use sysinfo::System;

use crate::host::container::Container;
use crate::host::{Host, resources};

pub(crate) fn detect(id: &NodeId) -> JsonMap {
    let os_release = std::fs::read_to_string("/etc/os-release").unwrap_or_else(|_| read("/usr/lib/os-release"));
    let parts = [
        json!({"id": id}),
        fleetd_shared::state::salt_version_grains(),
        operating_system(&os_release, &System::cpu_arch()),
        names(&System::host_name().unwrap_or_default(), &read("/etc/hosts")),
        hardware(),
        network(),
        process(),
    ];
    let mut grains: JsonMap =
        parts.iter().filter_map(Value::as_object).flatten().map(|(k, v)| (k.clone(), v.clone())).collect();
    grains.sort_keys();
    grains
}

/// The machine's own grains, from the YAML file `grains` in the agent's config folder.
pub(crate) fn own(host: &Host) -> Result<JsonMap> {
    let read = || -> Result<JsonMap, Diagnostic> {
        let Some(source) = Source::read(&host.config_dir.join("grains"), limits::GRAINS / 2)? else {
            return Ok(JsonMap::new());
        };
        yaml::parse_settings(&source)?
            .entries()?
            .iter()
            .map(|(name, grain)| Ok((name.string()?, grain.to_json())))
            .collect()
    };
    read().map_err(|mistake| anyhow!(mistake.one_line()))
}

pub(crate) fn edit_own(host: &Host, change: impl FnOnce(&mut JsonMap) -> Result<Value>) -> Result<Value> {
    static EDITING: Mutex<()> = Mutex::new(());
    let (_turn, before) = (fleetd_shared::sync::lock(&EDITING), own(host)?);
    let (path, mut grains) = (host.config_dir.join("grains"), before.clone());
    let answer = change(&mut grains)?;
    let edit =
        || with_changes(Source::read(&path, limits::GRAINS / 2)?.unwrap_or(Source::new("", "")), &before, &grains);
    let text = edit().map_err(|mistake| anyhow!(mistake.one_line()))?;
    ensure!(text.len() <= limits::GRAINS / 2, "the file of grains would be over {}", limits::bytes(limits::GRAINS / 2));
    std::fs::create_dir_all(&host.config_dir)?;
    fs::write_atomic(&path, text.as_bytes(), path.metadata().map_or(0o644, |found| found.mode() & 0o777))?;
    Ok(answer)
}

/// People write this file too, so its comments and its other grains stay as they are.
fn with_changes(mut source: Arc<Source>, before: &JsonMap, after: &JsonMap) -> Result<String, Diagnostic> {
    for name in before.keys().filter(|name| before.get(*name) != after.get(*name)) {
        let value = after.get(name).map(Node::from_json);
        let text = yaml::edit(&source, &[name], value.as_ref().map_or(Change::Remove, Change::SetInline))?;
        source = Source::new(source.name.as_str(), text);
    }
    let mut new = after.clone();
    new.retain(|name, _| !before.contains_key(name));
    if new.is_empty() { Ok(source.text.clone()) } else { yaml::merge(&source, &Node::from_json(&new.into())) }
}

pub(crate) fn codename() -> String {
    operating_system(&read("/etc/os-release"), "")["oscodename"].as_str().unwrap_or_default().into()
}

fn read(path: &str) -> String {
    let bytes = std::fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim().into()
}

fn operating_system(os_release: &str, cpuarch: &str) -> Value {
    let field = |key: &str| {
        let value = os_release.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        value.unwrap_or_default().trim_matches(['"', '\'']).to_owned()
    };
    let (id, fullname, release) = (field("ID"), field("NAME"), field("VERSION_ID"));
    let os = match id.as_str() {
        "debian" => "Debian",
        "rhel" => "RedHat",
        "centos" if fullname.contains("Stream") => "CentOS Stream",
        "ol" => "OEL",
        "opensuse-leap" | "opensuse-tumbleweed" | "sles" => "SUSE",
        _ => fullname.trim_end_matches(" Linux").trim_end_matches(" GNU/Linux"),
    };
    let lineage = format!("{id} {}", field("ID_LIKE"));
    let family = lineage.split(' ').find_map(|ancestor| match ancestor {
        "debian" | "ubuntu" => Some("Debian"),
        "rhel" | "fedora" | "centos" => Some("RedHat"),
        "suse" | "opensuse" | "sles" => Some("Suse"),
        _ => None,
    });
    let osarch = match (family, cpuarch) {
        (Some("Debian"), "x86_64") => "amd64",
        (Some("Debian"), "aarch64") => "arm64",
        (Some("Debian"), "armv7l") => "armhf",
        (_, other) => other,
    };
    let numbers: Vec<u64> = release.split('.').map_while(|part| part.parse().ok()).collect();
    let finger_release = if os == "Ubuntu" { &release } else { release.split('.').next().unwrap_or_default() };
    let finger_name = if family == Some("Debian") { os } else { &fullname };
    let codename =
        Some(field("VERSION_CODENAME")).filter(|name| !name.is_empty()).unwrap_or_else(|| field("PRETTY_NAME"));
    json!({
        "os": os,
        "os_family": family.unwrap_or(os),
        "osfullname": fullname,
        "osrelease": release,
        "osrelease_info": numbers,
        "osmajorrelease": numbers.first(),
        "oscodename": codename,
        "osfinger": format!("{finger_name}-{finger_release}"),
        "osarch": osarch,
        "cpuarch": cpuarch,
        "lsb_distrib_id": fullname,
        "lsb_distrib_release": release,
        "lsb_distrib_codename": codename,
    })
}

fn names(nodename: &str, hosts: &str) -> Value {
    let host = nodename.split('.').next().unwrap_or_default();
    let prefix = format!("{host}.");
    let listed = hosts.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split_whitespace().skip(1));
    let fqdn = std::iter::once(nodename).chain(listed).find(|name| name.starts_with(&prefix)).unwrap_or(nodename);
    let domain = fqdn.strip_prefix(&prefix).unwrap_or_default();
    json!({"nodename": nodename, "localhost": nodename, "host": host, "fqdn": fqdn, "domain": domain})
}

fn hardware() -> Value {
    let memory = resources::memory(Path::new("/"));
    let cpuinfo = read("/proc/cpuinfo");
    let cpu_field = |key: &str| {
        let line = cpuinfo.lines().find(|line| line.starts_with(key));
        line.and_then(|line| line.split_once(':')).map_or("", |(_, value)| value.trim())
    };
    let flags: Vec<&str> = cpu_field("flags").split_whitespace().collect();
    let manufacturer = read("/sys/class/dmi/id/sys_vendor");
    let virtualisation = match manufacturer.as_str() {
        "VMware, Inc." => "VMware",
        "Xen" => "xen",
        "innotek GmbH" => "VirtualBox",
        _ if manufacturer == "QEMU" || flags.contains(&"hypervisor") => "kvm",
        _ => "physical",
    };
    let mut grains = json!({
        "kernel": "Linux",
        "kernelrelease": read("/proc/sys/kernel/osrelease"),
        "kernelversion": read("/proc/sys/kernel/version"),
        "machine_id": read("/etc/machine-id"),
        "init": if crate::host::systemd::is_running() { "systemd" } else { "unknown" },
        "efi": Path::new("/sys/firmware/efi").exists(),
        "virtual": virtualisation,
        "manufacturer": manufacturer,
        "productname": read("/sys/class/dmi/id/product_name"),
        "mem_total": memory.total >> 20,
        "swap_total": memory.swap_total >> 20,
        "num_cpus": resources::cores(Path::new("/")),
        "cpu_model": cpu_field("model name"),
        "cpu_flags": flags,
    });
    if let Some(container) = Container::current() {
        let (kind, subtype) = salts_names(container);
        grains["virtual"] = kind.into();
        if let Some(subtype) = subtype {
            grains["virtual_subtype"] = subtype.into();
        }
    }
    grains
}

/// The grains `virtual` and `virtual_subtype`.
fn salts_names(container: Container) -> (&'static str, Option<&'static str>) {
    match container {
        Container::Lxc => ("container", Some("LXC")),
        Container::Docker => ("container", Some("Docker")),
        Container::Podman => ("container", Some("Podman")),
        Container::Nspawn => ("systemd-nspawn", None),
        Container::Other => ("container", None),
    }
}

fn network() -> Value {
    let interfaces = crate::host::network::interfaces();
    let macs: BTreeMap<&String, &String> = interfaces.iter().map(|(name, interface)| (name, &interface.mac)).collect();
    let by_interface = |keep: fn(&IpAddr) -> bool| -> BTreeMap<&String, Vec<IpAddr>> {
        let ips = |networks: &[ipnet::IpNet]| networks.iter().map(ipnet::IpNet::addr).filter(keep).collect();
        interfaces.iter().map(|(name, interface)| (name, ips(&interface.networks))).collect()
    };
    let all = |keep| by_interface(keep).into_values().flatten().collect::<std::collections::BTreeSet<_>>();
    let resolver = read("/etc/resolv.conf");
    let listed = |key: &str| -> Vec<&str> {
        resolver.lines().filter_map(|line| line.strip_prefix(key)).flat_map(str::split_whitespace).collect()
    };
    json!({
        "ipv4": all(IpAddr::is_ipv4),
        "ipv6": all(IpAddr::is_ipv6),
        "ip_interfaces": by_interface(|_| true),
        "fqdn_ip4": all(|ip| ip.is_ipv4() && !ip.is_loopback()),
        "fqdn_ip6": all(|ip| matches!(ip, IpAddr::V6(ip) if !ip.is_loopback() && !ip.is_unicast_link_local())),
        "ip4_interfaces": by_interface(IpAddr::is_ipv4),
        "ip6_interfaces": by_interface(IpAddr::is_ipv6),
        "hwaddr_interfaces": macs,
        "dns": {"nameservers": listed("nameserver"), "search": listed("search")},
    })
}

fn process() -> Value {
    json!({
        "uid": geteuid().as_raw(),
        "gid": getegid().as_raw(),
        "username": User::from_uid(geteuid()).ok().flatten().map(|user| user.name),
        "groupname": Group::from_gid(getegid()).ok().flatten().map(|group| group.name),
        "shell": "/bin/sh",
        "path": crate::host::environment::search_path(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distributions_get_salts_names() {
        for (os_release, expected) in [
            ("NAME=\"Debian GNU/Linux\"\nVERSION_ID=\"12\"\nID=debian", "Debian Debian Debian-12 amd64"),
            ("NAME=\"Ubuntu\"\nVERSION_ID=\"24.04\"\nID=ubuntu\nID_LIKE=debian", "Ubuntu Debian Ubuntu-24.04 amd64"),
            (
                "NAME=\"Rocky Linux\"\nID=\"rocky\"\nID_LIKE=\"rhel\"\nVERSION_ID=\"9.4\"",
                "Rocky RedHat Rocky Linux-9 x86_64",
            ),
        ] {
            let grains = operating_system(os_release, "x86_64");
            let shown = ["os", "os_family", "osfinger", "osarch"].map(|key| grains[key].as_str().unwrap());
            assert_eq!(shown.join(" "), expected);
        }
    }

    #[test]
    fn fuzzing_os_release_and_the_hosts_file() {
        fleetd_fuzz::texts(
            &["NAME=\"Ubuntu\"\nVERSION_ID=\"24.04\"\nID=ubuntu", "127.0.1.1 vm.lab vm # old"],
            |text| (operating_system(text, "x86_64")["os"] == "Ubuntu") | (names("vm", text)["domain"] == "lab"),
        );
    }

    #[test]
    fn the_domain_comes_from_the_hosts_file() {
        let grains = names("vm", "127.0.0.1 localhost # vm.old\n127.0.1.1 vm.lab.example vm");
        assert_eq!((&grains["fqdn"], &grains["domain"]), (&json!("vm.lab.example"), &json!("lab.example")));
    }
}
