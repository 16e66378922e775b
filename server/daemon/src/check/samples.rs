//! What stands in for a machine that does not exist, or cannot be asked.

use fleetd_provision::vm::Family;
use fleetd_shared::JsonMap;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::{Call, Returned, salt_version_grains};
use fleetd_sls::Subject;
use serde_json::{Value, json};

use crate::jobs::SWITCHED_OFF;
use crate::revisions::Revision;

/// What a freshly installed machine would likely say.
pub(crate) fn made_up_answer(revision: &Revision, subject: &Subject, call: &Call) -> Returned {
    let address = subject.grains.get("fqdn_ip4").and_then(|list| list.get(0)).cloned().unwrap_or("192.0.2.10".into());
    Returned::Value(match call.function.split_once('.').unwrap_or_default() {
        ("mine", _) if !revision.fleet.settings.mine.enabled && revision.tree.contains("fleet.yaml") => {
            return Returned::Error(SWITCHED_OFF.into());
        }
        ("cmd", "run_all") => json!({"pid": 1, "retcode": 0, "stdout": "", "stderr": ""}),
        ("cmd", "retcode") => 0.into(),
        ("cmd", "which" | "which_bin") => Value::Null,
        ("network", "interface_ip") => address,
        ("network", "ip_addrs" | "ipaddrs") | ("dnsutil", "A") => json!([address]),
        ("network", "default_route") => json!([{"addr_family": "inet", "gateway": "192.0.2.1", "interface": "eth0"}]),
        ("mine", _) | (_, "info" | "stats" | "interfaces" | "list_pkgs") => json!({}),
        (_, "ip_addrs6" | "AAAA" | "subnets" | "find" | "readdir" | "list_users" | "list_groups") => json!([]),
        ("service", _) | (_, "has_exec" | "file_exists" | "directory_exists" | "is_link" | "in_subnet") => false.into(),
        _ => "".into(),
    })
}

pub(crate) fn likely_family(grains: &JsonMap) -> Family {
    if grains.get("os_family").is_some_and(|family| family == "RedHat") { Family::Redhat } else { Family::Debian }
}

/// The grains of a machine that does not exist yet.
pub fn sample_grains(revision: &Revision, id: &NodeId, family: Family) -> JsonMap {
    let declared = revision.fleet.machines.get(id).and_then(|machine| machine.address);
    let ip = declared.map_or("192.0.2.10".into(), |address| address.to_string());
    let domain = id
        .as_str()
        .split_once('.')
        .map(|(_, domain)| domain)
        .or(revision.fleet.settings.domain.as_deref())
        .unwrap_or_default();
    let (os, fullname, release, codename, arch) = match family {
        Family::Debian => ("Debian", "Debian GNU/Linux", 13, "trixie", "amd64"),
        Family::Redhat => ("Rocky", "Rocky Linux", 9, "Blue Onyx", "x86_64"),
    };
    let system = json!({
        "os": os, "os_family": if family == Family::Debian { "Debian" } else { "RedHat" }, "osfullname": fullname,
        "osrelease": release.to_string(), "osrelease_info": [release], "osmajorrelease": release, "oscodename": codename,
        "osfinger": format!("{}-{release}", if family == Family::Debian { os } else { fullname }), "osarch": arch,
        "lsb_distrib_id": fullname, "lsb_distrib_release": release.to_string(), "lsb_distrib_codename": codename,
        "kernel": "Linux", "kernelrelease": "6.12.0", "kernelversion": "#1 SMP", "init": "systemd", "machine_id": "0".repeat(32),
        "uid": 0, "gid": 0, "username": "root", "groupname": "root", "shell": "/bin/sh", "path": "/usr/sbin:/usr/bin",
    });
    let hardware = json!({
        "cpuarch": "x86_64", "cpu_model": "QEMU Virtual CPU", "cpu_flags": [], "num_cpus": 2, "mem_total": 2048, "swap_total": 0,
        "virtual": "kvm", "manufacturer": "QEMU", "productname": "Standard PC", "efi": false,
    });
    let network = json!({
        "host": id.host(), "nodename": id.host(), "localhost": id.host(), "domain": domain,
        "fqdn": format!("{}.{domain}", id.host()).trim_end_matches('.'),
        "ipv4": ["127.0.0.1", ip], "ipv6": ["::1"], "fqdn_ip4": [ip], "fqdn_ip6": [],
        "ip_interfaces": {"eth0": [ip], "lo": ["127.0.0.1", "::1"]},
        "ip4_interfaces": {"eth0": [ip], "lo": ["127.0.0.1"]}, "ip6_interfaces": {"eth0": [], "lo": ["::1"]},
        "hwaddr_interfaces": {"eth0": "02:00:00:00:00:01", "lo": "00:00:00:00:00:00"},
        "dns": {"nameservers": ["192.0.2.1"], "search": []},
    });
    [system, hardware, network, salt_version_grains()]
        .iter()
        .filter_map(Value::as_object)
        .flatten()
        .map(|(name, grain)| (name.clone(), grain.clone()))
        .collect()
}
