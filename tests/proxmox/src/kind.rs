//! The two kinds of guest, and what Proxmox calls each.

use crate::Cluster;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Vm,
    Container,
}

impl Kind {
    pub fn pick<T>(self, for_vm: T, for_container: T) -> T {
        match self {
            Self::Vm => for_vm,
            Self::Container => for_container,
        }
    }

    /// In error messages.
    pub fn noun(self) -> &'static str {
        self.pick("VM", "CT")
    }

    pub fn api_name(self) -> &'static str {
        self.pick("qemu", "lxc")
    }

    /// The guest's id in HA.
    pub fn sid(self, vmid: u32) -> String {
        format!("{}:{vmid}", self.pick("vm", "ct"))
    }
}

impl Cluster {
    pub(crate) fn kind_of(&self, vmid: u32) -> Kind {
        if self.containers.contains_key(&vmid) { Kind::Container } else { Kind::Vm }
    }
}
