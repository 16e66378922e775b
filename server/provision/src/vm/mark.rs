//! The line by which fleetd knows what it has made on a hypervisor.

use std::fmt;

use fleetd_shared::digest::{hex, random};
use serde::{Deserialize, Serialize};

use super::Vm;

const EXPLANATION: &str = "Managed by fleetd. Keep the next line.";

/// A random name for one server's fleet. Only VMs that carry it are ever changed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FleetId(String);

impl FleetId {
    pub fn generate() -> Self {
        Self(hex(&random::<8>()))
    }

    /// The line in a VM's description that says it is this one, of this fleet.
    pub fn mark(&self, vm: &Vm) -> String {
        format!("fleetd:{self}:{}", vm.identity())
    }

    /// A description with the mark added.
    pub fn described(&self, text: &str, vm: &Vm) -> String {
        format!("{text}\n\n{EXPLANATION}\n\n{}", self.mark(vm)).trim().into()
    }

    /// Whether a description has the mark of another server's fleet.
    pub fn is_rival_of(&self, description: &str) -> bool {
        description.lines().any(|line| is_mark(line) && !line.contains(&self.0))
    }
}

impl fmt::Display for FleetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn is_mark(line: &str) -> bool {
    line.trim().starts_with("fleetd:")
}

/// A description without fleetd's lines, and without the white space that a hypervisor may lose.
pub fn own_text(description: &str) -> String {
    let lines = description.lines().map(str::trim_end).filter(|line| !is_mark(line) && *line != EXPLANATION);
    lines.collect::<Vec<_>>().join("\n").trim().into()
}
