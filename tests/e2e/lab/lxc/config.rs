//! What LXC is told, for a container's configuration in Proxmox.

use std::path::Path;

use proxmox_stand_in::{ContainerBoot, Values};

const USUAL_MAPS: [&str; 2] = ["u 0 100000 65536", "g 0 100000 65536"];

/// The container's folder on the node.
pub fn home(vmid: u32) -> String {
    format!("/var/lib/lxc/{vmid}")
}

fn id_maps(boot: &ContainerBoot) -> Vec<&str> {
    let own: Vec<&str> =
        boot.raw_lines().into_iter().filter(|(key, _)| *key == "lxc.idmap").map(|(_, map)| map).collect();
    if own.is_empty() && is_unprivileged(boot) { USUAL_MAPS.into() } else { own }
}

pub fn is_unprivileged(boot: &ContainerBoot) -> bool {
    boot.config.get("unprivileged").is_some_and(|flag| flag == "1")
}

/// The node's ids for a user and a group of the container's.
pub fn on_node(boot: &ContainerBoot, user: u32, group: u32) -> (u32, u32) {
    let shift = |kind, id: u32| {
        let mapped = id_maps(boot).into_iter().find_map(|map| {
            let numbers: Vec<u32> = map.strip_prefix(kind)?.split_whitespace().flat_map(str::parse).collect();
            let [inside, outside, count] = numbers[..] else { return None };
            (inside..inside + count).contains(&id).then(|| id - inside + outside)
        });
        mapped.unwrap_or(id)
    };
    (shift('u', user), shift('g', group))
}

/// The files of its control groups, with their values.
pub fn limits(boot: &ContainerBoot) -> Vec<(&'static str, String)> {
    let number = |key| boot.config.get(key).and_then(|number| number.parse::<usize>().ok());
    let present = std::thread::available_parallelism().unwrap().get();
    let cores = number("cores").unwrap_or(present).min(present);
    let memory = if has_only_cgroup2() { "memory.max" } else { "memory.limit_in_bytes" };
    vec![(memory, (number("memory").unwrap_or(512) << 20).to_string()), ("cpuset.cpus", format!("0-{}", cores - 1))]
}

fn has_only_cgroup2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.procs").exists()
}

/// The static addresses of a NIC, each with its gateway.
pub fn addresses(nic: &Values) -> Vec<(&'static str, &String, Option<&String>)> {
    let families = [("ipv4", "ip", "gw"), ("ipv6", "ip6", "gw6")].into_iter();
    families
        .filter_map(|(family, ip, gateway)| {
            Some((family, nic.get(ip).filter(|ip| ip.contains('/'))?, nic.get(gateway)))
        })
        .collect()
}

pub fn veth(vmid: u32, key: &str) -> String {
    format!("veth{vmid}i{}", key.trim_start_matches("net"))
}

/// `attachments` are the names in the container's `staged` folder, each with its path inside.
pub fn text(boot: &ContainerBoot, has_systemd: bool, attachments: &[(String, String)]) -> String {
    let home = home(boot.vmid);
    let mut lines = vec!["lxc.include = /usr/share/lxc/config/common.conf".to_owned()];
    if !id_maps(boot).is_empty() {
        lines.push("lxc.include = /usr/share/lxc/config/userns.conf".into());
    }
    lines.extend(id_maps(boot).iter().map(|map| format!("lxc.idmap = {map}")));
    // As on a node, a container sees only cgroup2, and a reboot from inside ends LXC, for Proxmox to start it again.
    lines.push(format!(
        "lxc.rootfs.path = {home}/rootfs
lxc.uts.name = {}
lxc.tty.max = 2
lxc.signal.halt = {}
lxc.apparmor.profile = unconfined
lxc.cgroup.relative = 1
lxc.mount.auto =
lxc.mount.auto = proc:mixed sys:mixed
lxc.mount.entry = cgroup2 sys/fs/cgroup cgroup2 rw 0 0
lxc.mount.entry = {home}/staged dev/.staged none rbind,create=dir 0 0
lxc.hook.version = 1
lxc.hook.post-stop = sh -c 'test $LXC_TARGET != reboot || ! touch {home}/reboot'",
        boot.config.get("hostname").map_or("localhost", String::as_str),
        if has_systemd { "SIGRTMIN+3" } else { "SIGUSR1" },
    ));
    if boot.config.get("features").is_some_and(|features| features.contains("nesting=1")) {
        lines.push("lxc.mount.entry = proc dev/.lxc/proc proc create=dir 0 0".into());
        lines.push("lxc.mount.entry = sys dev/.lxc/sys sysfs create=dir 0 0".into());
    }
    let cgroup = if has_only_cgroup2() { "cgroup2" } else { "cgroup" };
    lines.extend(limits(boot).iter().map(|(file, value)| format!("lxc.{cgroup}.{file} = {value}")));
    for (name, path) in attachments {
        let path = path.trim_start_matches('/').replace(' ', "\\040");
        let kind = if name.starts_with("dev") { "file" } else { "dir" };
        lines.push(format!("lxc.mount.entry = {home}/staged/{name} {path} none bind,create={kind} 0 0"));
    }
    for (index, (key, nic)) in boot.numbered("net", "name").iter().enumerate() {
        let mut set = |name: &str, value: &str| lines.push(format!("lxc.net.{index}.{name} = {value}"));
        set("type", "veth");
        set("flags", "up");
        set("veth.pair", &veth(boot.vmid, key));
        for (name, option) in [("name", "name"), ("link", "bridge"), ("hwaddr", "hwaddr"), ("mtu", "mtu")] {
            nic.get(option).into_iter().for_each(|value| set(name, value));
        }
        for (family, address, gateway) in addresses(nic) {
            set(&format!("{family}.address"), address);
            gateway.into_iter().for_each(|gateway| set(&format!("{family}.gateway"), gateway));
        }
    }
    let others = boot.raw_lines().into_iter().filter(|(key, _)| *key != "lxc.idmap");
    lines.extend(others.map(|(key, value)| format!("{key} = {value}")));
    lines.join("\n") + "\n"
}
