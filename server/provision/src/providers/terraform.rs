//! What the objects in a Terraform state are. Each provider knows the resource types of its own hypervisor.
//!
//! Attributes hold passwords and keys, so nothing here can be printed or serialised.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{GuestId, PROVIDERS};

/// One instance of a resource.
pub struct Object {
    pub kind: Kind,
    /// What other objects know it by.
    pub names: Vec<Reference>,
    /// The objects that it would miss if they were destroyed.
    pub needs: Vec<Reference>,
}

pub enum Kind {
    /// Or a container.
    Vm(Identity),
    Template,
    /// Something that a VM may need, like a volume, a snippet or its firewall rules.
    Part,
    Unknown,
}

/// What tells a VM from any other, as far as it is known.
#[derive(Default)]
pub struct Identity {
    pub guest_id: Option<GuestId>,
    pub name: Option<String>,
    /// In lower case, as are `macs`.
    pub uuid: Option<String>,
    pub macs: BTreeSet<String>,
}

/// It is only compared.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Reference {
    /// A file or a volume, by its name or its path.
    Volume(String),
    Pool(String),
    Network(String),
    /// What the hypervisor keeps about a guest outside the guest itself.
    SettingsOf(GuestId),
}

impl Object {
    pub fn read(resource_type: &str, attributes: &Value) -> Self {
        let known = PROVIDERS.iter().find_map(|provider| (provider.read_terraform)(resource_type, attributes));
        known.unwrap_or(Self::of(Kind::Unknown))
    }

    pub(super) fn of(kind: Kind) -> Self {
        Self { kind, names: Vec::new(), needs: Vec::new() }
    }
}

/// The texts and numbers at these paths, without the empty ones. A path is like `disk.file`: it goes through every item
/// of a list on its way, and `*` stands for every key.
pub(super) fn texts(attributes: &Value, paths: &[&str]) -> Vec<String> {
    let mut found = Vec::new();
    for path in paths {
        collect(attributes, &Vec::from_iter(path.split('.')), &mut found);
    }
    found
}

pub(super) fn text(attributes: &Value, path: &str) -> Option<String> {
    texts(attributes, &[path]).into_iter().next()
}

pub(super) fn macs(attributes: &Value, paths: &[&str]) -> BTreeSet<String> {
    texts(attributes, paths).iter().map(|mac| mac.to_lowercase().replace('-', ":")).collect()
}

fn collect(value: &Value, path: &[&str], found: &mut Vec<String>) {
    match (value, path) {
        (Value::Array(items), _) => items.iter().for_each(|item| collect(item, path, found)),
        (Value::Object(fields), ["*", rest @ ..]) => fields.values().for_each(|field| collect(field, rest, found)),
        (Value::Object(_), [key, rest @ ..]) => collect(&value[key], rest, found),
        (Value::String(text), []) if !text.is_empty() => found.push(text.clone()),
        (Value::Number(number), []) => found.push(number.to_string()),
        _ => {}
    }
}
