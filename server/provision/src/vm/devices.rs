//! The host's devices that a VM is given, through the mappings that the cluster has for them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Setting;

/// In a declaration, what is `None` stays as it is. In what was observed, it is not set.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PciOptions {
    pub pcie: Option<bool>,
    pub primary_gpu: Option<bool>,
    pub rombar: Option<bool>,
    /// The type of a mediated device, which is a share of the card.
    pub mdev: Option<String>,
}

impl PciOptions {
    pub fn settings(&self) -> [Setting; 4] {
        [
            Setting::at_start("pcie", self.pcie),
            Setting::at_start("primary_gpu", self.primary_gpu),
            Setting::at_start("rombar", self.rombar),
            Setting::at_start("mdev", self.mdev.as_ref()),
        ]
    }
}
