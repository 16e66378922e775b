//! A machine's fields, with its profiles and flavors beneath them.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::yaml::Node;

use super::Section;
use crate::providers::GuestId;
use crate::vm::GuestKind;

pub(super) const FLAVOR_FIELDS: &[&str] = &["cores", "sockets", "cpu", "memory", "balloon", "swap", "disk"];
pub(super) const HOST_FIELDS: &[&str] = &[
    "ip", "is_node", "family", "tags", "states", "pillar", "grains", "agent", "services", "ansible", "rollout",
    "after", "patch",
];
const VM_FIELDS: &[&str] = &[
    "iso",
    "cdrom",
    "clone",
    "firmware",
    "sockets",
    "cpu",
    "balloon",
    "disks",
    "model",
    "tpm",
    "pci",
    "usb",
    "cloud_init",
    "network_config",
];
const CONTAINER_FIELDS: &[&str] = &["privileged", "swap", "features", "mounts", "devices", "id_map"];
const COMMON_FIELDS: &[&str] = &[
    "site",
    "node",
    GuestId::NAME,
    "template",
    "description",
    "imported",
    "family",
    "flavor",
    "cores",
    "memory",
    "disk",
    "network",
    "ip",
    "ip6",
    "mac",
    "vlan",
    "mtu",
    "rate",
    "firewall",
    "link_down",
    "nics",
    "users",
    "tags",
    "pool",
    "ha",
    "backup",
    "start_at_boot",
    "start_order",
    "start_delay",
    "power",
    "shutdown_timeout",
    "options",
    "ignore",
    "protect",
    "accept",
    "agent",
    "states",
    "pillar",
    "grains",
    "services",
    "ansible",
    "rollout",
    "after",
    "patch",
];

/// A profile names its parent with `extends`, and a guest with `profile`.
pub(super) fn profile_fields() -> Vec<&'static str> {
    [COMMON_FIELDS, VM_FIELDS, CONTAINER_FIELDS, &["extends"]].concat()
}

pub(super) fn guest_fields(kind: GuestKind) -> Vec<&'static str> {
    [&["profile"], COMMON_FIELDS, own_fields(kind)].concat()
}

fn own_fields(kind: GuestKind) -> &'static [&'static str] {
    match kind {
        GuestKind::Vm => VM_FIELDS,
        GuestKind::Container => CONTAINER_FIELDS,
    }
}

fn other_kind(kind: GuestKind) -> GuestKind {
    match kind {
        GuestKind::Vm => GuestKind::Container,
        GuestKind::Container => GuestKind::Vm,
    }
}

/// Checks the keys of an entry of `vms`, of `containers`, or with no kind, of `hosts`.
pub(super) fn check_keys(entry: &Node, kind: Option<GuestKind>) -> Result<(), Diagnostic> {
    let Some(kind) = kind else { return entry.fields(HOST_FIELDS).map(drop) };
    let other = other_kind(kind);
    for (key, _) in entry.entries().unwrap_or_default() {
        let Some(name) = key.as_text().filter(|name| own_fields(other).contains(name)) else { continue };
        let hint = match name {
            "disks" | "mounts" => format!("use `{}`", kind.disks_field()),
            "cloud_init" | "network_config" => "use `users`, `network` and states".into(),
            _ => format!("remove it, or move this entry to `{}:`", other.section()),
        };
        return Err(key.error(format!("only a {other} has `{name}`")).hint(hint));
    }
    entry.fields(&guest_fields(kind)).map(drop)
}

pub(super) struct Layers<'a> {
    /// From the most specific to the most general.
    layers: Vec<&'a Node>,
    /// What a profile has for the other kind of guest.
    passed_over: &'static [&'static str],
}

impl<'a> Layers<'a> {
    pub fn of(
        machine: &'a Node,
        kind: GuestKind,
        profiles: &Section<'a>,
        flavors: &Section<'a>,
    ) -> Result<Self, Diagnostic> {
        let named = |layer: &'a Node, key| layer.get(key).filter(|name| !name.is_null());
        let mut layers: Vec<&Node> = Vec::new();
        let mut next = Some((machine, "profile"));
        while let Some((layer, parent_key)) = next.take() {
            layers.push(layer);
            layers.extend(named(layer, "flavor").map(|name| flavors.find(name)).transpose()?);
            if let Some(name) = named(layer, parent_key) {
                let parent = profiles.find(name)?;
                if layers.iter().any(|seen| std::ptr::eq(*seen, parent)) {
                    return Err(name
                        .error(format!("the profile `{}` extends itself", name.text()?))
                        .hint("break the circle"));
                }
                next = Some((parent, "extends"));
            }
        }
        Ok(Self { layers, passed_over: own_fields(other_kind(kind)) })
    }

    /// The machine's own entry.
    pub fn own(&self) -> &'a Node {
        self.layers[0]
    }

    /// The layers that count for this field.
    fn of_field(&self, key: &str) -> std::slice::Iter<'_, &'a Node> {
        if self.passed_over.contains(&key) { [].iter() } else { self.layers.iter() }
    }

    /// The most specific value. An explicit `null` unsets what a profile gave.
    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.of_field(key).find_map(|layer| layer.get(key)).filter(|value| !value.is_null())
    }

    /// How far from the VM itself the layer is that gives a field its value.
    pub fn depth(&self, key: &str) -> Option<usize> {
        self.of_field(key).position(|layer| layer.get(key).is_some())
    }

    /// The layers' values, the most specific first, as far as the first `null`.
    pub fn until_unset(&self, key: &'static str) -> impl Iterator<Item = &'a Node> {
        self.of_field(key).filter_map(move |layer| layer.get(key)).take_while(|value| !value.is_null())
    }

    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Node) -> Result<T, Diagnostic>,
    ) -> Result<Option<T>, Diagnostic> {
        self.get(key).map(read).transpose()
    }

    /// Every layer's value, the most general first, for the fields that add up.
    pub fn all(&self, key: &'static str) -> impl Iterator<Item = &'a Node> {
        self.of_field(key).rev().filter_map(move |layer| layer.get(key)).filter(|value| !value.is_null())
    }

    /// The entries of every layer's mapping. A more specific layer replaces one, or unsets it with `null`.
    pub fn entries(&self, key: &'static str) -> Result<Vec<&'a (Node, Node)>, Diagnostic> {
        let mut entries = std::collections::BTreeMap::new();
        for layer in self.all(key) {
            entries.extend(layer.entries()?.iter().map(|entry| (entry.0.as_text(), entry)));
        }
        Ok(entries.into_values().filter(|(_, value)| !value.is_null()).collect())
    }

    /// The items of every layer's list.
    pub fn items(&self, key: &'static str) -> impl Iterator<Item = &'a Node> {
        self.all(key).flat_map(Node::items)
    }
}
