//! Proxmox's property strings.

use std::fmt;

use fleetd_shared::units::{MIB, Size};

/// Like `virtio=BC:24:11:00:00:01,bridge=vmbr0`. Writing one replaces all of it, so it is read, changed and written.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Properties(Vec<String>);

impl Properties {
    pub fn parse(text: &str) -> Self {
        Self(text.split(',').filter(|part| !part.is_empty()).map(String::from).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find_map(|part| part.strip_prefix(key)?.strip_prefix('='))
    }

    /// The value that may be written with or without its key.
    pub fn main(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|part| !part.contains('=')).map(String::as_str).or_else(|| self.get(key))
    }

    pub fn set(&mut self, key: &str, value: Option<String>) {
        self.0.retain(|part| part.split_once('=').is_none_or(|(name, _)| name != key));
        self.0.extend(value.map(|value| format!("{key}={value}")));
    }

    /// Replaces the value that may be written with or without its key.
    pub fn set_main(&mut self, key: &str, value: &str) {
        self.0.retain(|part| part.split_once('=').is_some_and(|(name, _)| name != key));
        self.0.insert(0, value.into());
    }

    /// Each part that has a key.
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|part| part.split_once('='))
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.get(key).map(|value| ["1", "on", "yes", "true"].contains(&value))
    }

    /// Proxmox takes an explicit default for a change, which waits for a restart, so a default is left out.
    pub fn set_flag(&mut self, key: &str, wanted: Option<bool>, default: bool) {
        if let Some(wanted) = wanted.filter(|wanted| *wanted != self.flag(key).unwrap_or(default)) {
            self.set(key, (wanted != default).then(|| u8::from(wanted).to_string()));
        }
    }

    /// Proxmox has rates in MiB each second, and no key for no limit.
    pub fn rate(&self, key: &str) -> Size {
        let mebibytes = self.get(key).and_then(|rate| rate.parse::<f64>().ok()).unwrap_or(0.0);
        Size(((mebibytes * 1024.0).round() as u64).saturating_mul(1024))
    }

    pub fn set_rate(&mut self, key: &str, wanted: Option<Size>) {
        if let Some(Size(bytes)) = wanted.filter(|wanted| *wanted != self.rate(key)) {
            self.set(key, (bytes > 0).then(|| (bytes as f64 / MIB as f64).to_string()));
        }
    }

    /// Does nothing for `None`, or for the value that it has.
    pub fn update(&mut self, key: &str, wanted: Option<String>) {
        if wanted.is_some() && wanted.as_deref() != self.get(key) {
            self.set(key, wanted);
        }
    }
}

impl fmt::Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(","))
    }
}
