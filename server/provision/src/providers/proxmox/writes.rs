//! One change to a guest's configuration, and how it is sent.

use std::collections::BTreeSet;

use reqwest::Method;

use super::Proxmox;
use super::config::Config;
use super::drives::Drive;
use super::observe::Located;
use crate::providers::Result;
use crate::vm::GuestKind;

#[derive(Default, PartialEq)]
pub(super) struct Writes {
    set: Vec<(String, String)>,
    deleted: Vec<String>,
}

impl Writes {
    pub fn of(key: &str, value: impl ToString) -> Self {
        Self { set: vec![(key.into(), value.to_string())], deleted: Vec::new() }
    }

    /// Takes drives out, and keeps their volumes as `unusedN`.
    pub fn deleting(keys: Vec<String>) -> Self {
        Self { set: Vec::new(), deleted: keys }
    }

    /// Takes drives out, and deletes their volumes.
    pub fn erasing(keys: Vec<String>) -> Self {
        let force = (!keys.is_empty()).then(|| ("force".into(), "1".into()));
        Self { set: Vec::from_iter(force), deleted: keys }
    }

    pub fn set(&mut self, key: &str, value: impl ToString) {
        self.set.push((key.into(), value.to_string()));
    }

    pub fn set_if_changed(&mut self, config: &Config, key: &str, value: impl ToString) {
        if config.get(key) != Some(&value.to_string()) {
            self.set(key, value);
        }
    }

    /// Does nothing if the VM lacks the key.
    pub fn delete(&mut self, config: &Config, key: &str) {
        self.deleted.extend(config.get(key).map(|_| key.to_owned()));
    }

    pub fn add(&mut self, other: Self) {
        self.set.extend(other.set);
        self.deleted.extend(other.deleted);
    }

    pub fn sets(&self, key: &str) -> bool {
        self.set.iter().any(|(own, _)| own == key)
    }

    pub fn is_empty(&self) -> bool {
        self.set.is_empty() && self.deleted.is_empty()
    }

    /// The digest makes Proxmox refuse the write if the guest has changed since it was checked to be ours.
    pub fn parameters(&self, located: &Located) -> Vec<(&str, String)> {
        let mut parameters: Vec<_> = self.set.iter().map(|(key, value)| (key.as_str(), value.clone())).collect();
        parameters.extend((!self.deleted.is_empty()).then(|| ("delete", self.deleted.join(","))));
        parameters.extend(located.digest());
        parameters
    }

    /// Those on which it makes a volume.
    fn storages(&self) -> BTreeSet<String> {
        let drives = self.set.iter().map(|(_, value)| Drive::parse(value)).filter(Drive::allocates);
        drives.filter_map(|drive| drive.storage().map(String::from)).collect()
    }
}

impl Proxmox {
    pub(super) async fn write(&self, located: &Located, writes: Writes) -> Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        let (path, parameters) = (format!("{}/config", located.path), writes.parameters(located));
        let method = if located.kind == GuestKind::Vm { Method::POST } else { Method::PUT };
        let (storages, writing) =
            (&writes.storages() & &located.shared_storages, self.client.run(method, &path, &parameters));
        self.allocating(&located.node, located.kind, located.vmid, storages, writing).await
    }

    /// Writes, and gives the VM as it is afterwards.
    pub(super) async fn change(&self, located: Located, writes: Writes) -> Result<Located> {
        if writes.is_empty() {
            return Ok(located);
        }
        self.write(&located, writes).await?;
        self.read_again(located).await
    }
}
