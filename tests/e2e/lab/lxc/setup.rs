//! What Proxmox writes into a container's `/etc` before each start.

use std::os::unix::fs::chown;
use std::path::Path;

use proxmox_stand_in::ContainerBoot;

use crate::lab::BRIDGE;

const BEGIN: &str = "# --- BEGIN PVE ---\n";
const END: &str = "# --- END PVE ---\n";
/// The node's own, which a container gets unless it has others.
const SEARCH_DOMAIN: &str = "node.example";

pub struct Etc<'a> {
    pub folder: &'a Path,
    /// The ids that the container's root has on the node.
    pub owner: (u32, u32),
}

impl Etc<'_> {
    pub fn set_up(&self, boot: &ContainerBoot) {
        let setting = |key, usual: &str| boot.config.get(key).cloned().unwrap_or(usual.into());
        let (hostname, domains) = (setting("hostname", "localhost"), setting("searchdomain", SEARCH_DOMAIN));
        self.put("hostname", &format!("{}\n", hostname.split('.').next().unwrap()));

        let old = self.read("hosts");
        let (before, after) = around_section(&old).unwrap_or((&old, ""));
        let mut section = String::new();
        for address in ["127.0.0.1", "::1"] {
            if !before.lines().chain(after.lines()).any(|line| line.split_whitespace().next() == Some(address)) {
                section += &format!("{address} localhost.localnet localhost\n");
            }
        }
        section += &format!("{} {}\n", first_address(boot), names(&hostname, &domains));
        let gap = if before.is_empty() || before.ends_with('\n') { "" } else { "\n" };
        self.put("hosts", &format!("{before}{gap}{BEGIN}{section}{END}{after}"));

        // Unlike /etc/hosts, this file is replaced as a whole if it has no section.
        let old = self.read("resolv.conf");
        let (before, after) = around_section(&old).unwrap_or_default();
        let servers = setting("nameserver", &BRIDGE.to_string());
        let servers: String = servers.split(' ').map(|server| format!("nameserver {server}\n")).collect();
        self.put("resolv.conf", &format!("{before}{BEGIN}search {domains}\n{servers}{END}{after}"));
    }

    fn read(&self, name: &str) -> String {
        let path = self.folder.join(name);
        if path.is_symlink() { String::new() } else { std::fs::read_to_string(path).unwrap_or_default() }
    }

    /// A link is replaced, since it would lead out of the container from here.
    pub fn put(&self, name: &str, text: &str) {
        if self.folder.join(format!(".pve-ignore.{name}")).exists() {
            return;
        }
        let path = self.folder.join(name);
        let _ = std::fs::remove_file(&path);
        std::fs::write(&path, text).unwrap();
        chown(path, Some(self.owner.0), Some(self.owner.1)).unwrap();
    }
}

fn around_section(text: &str) -> Option<(&str, &str)> {
    let (before, rest) = text.split_once(BEGIN)?;
    Some((before, rest.split_once(END)?.1))
}

/// Only `net0` counts.
fn first_address(boot: &ContainerBoot) -> String {
    let nic = boot.numbered("net", "name").into_iter().find(|(key, _)| key == "net0").unwrap_or_default().1;
    let address = ["ip", "ip6"].into_iter().find_map(|family| nic.get(family)?.split_once('/'));
    address.map_or("127.0.1.1", |(address, _)| address).into()
}

fn names(hostname: &str, domains: &str) -> String {
    match hostname.split_once('.') {
        Some((short, _)) => format!("{hostname} {short}"),
        None => domains.split(' ').map(|domain| format!("{hostname}.{domain} ")).chain([hostname.into()]).collect(),
    }
}
