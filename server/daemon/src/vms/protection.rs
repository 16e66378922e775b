//! The VMs that are never destroyed.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fleetd_provision::vm::Vm;
use fleetd_shared::diagnostic::Problem;

use crate::revisions::Revision;

/// What the machine that the server runs on can be known by.
#[derive(Default)]
pub(crate) struct OwnMachine {
    uuid: Option<String>,
    macs: BTreeSet<String>,
    pub addresses: BTreeSet<IpAddr>,
}

impl OwnMachine {
    pub fn read() -> Self {
        let line = |path: std::path::PathBuf| Some(std::fs::read_to_string(path).ok()?.trim().to_lowercase());
        let interfaces = std::fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
        Self {
            // The packaged unit makes the second, because only root can read the first.
            uuid: ["/sys/class/dmi/id/product_uuid", "/run/fleetd/product_uuid"]
                .into_iter()
                .find_map(|it| line(it.into())),
            macs: interfaces.filter_map(|interface| line(interface.path().join("address"))).collect(),
            addresses: own_addresses().into_iter().collect(),
        }
    }

    /// By what a hypervisor knows of any guest. The MACs are in lower case.
    pub fn has_identity(&self, uuid: Option<&String>, macs: &BTreeSet<String>) -> bool {
        uuid.is_some_and(|uuid| Some(uuid.to_lowercase()) == self.uuid) || !self.macs.is_disjoint(macs)
    }

    /// Whether this server runs on the VM, or another that agents dial.
    pub fn is(&self, vm: &Vm, revision: Option<&Revision>) -> bool {
        let servers = revision.iter().flat_map(|revision| &revision.fleet.settings.servers);
        let dialled: BTreeSet<IpAddr> = servers.filter_map(|server| server.host.parse().ok()).collect();
        self.has_identity(vm.uuid.as_ref(), &(0..vm.spec.nics.len()).map(|nic| vm.mac(nic)).collect())
            || vm.spec.addresses().any(|(address, _)| self.addresses.contains(&address) || dialled.contains(&address))
    }

    /// With its container off, the server could not finish the change or start it again.
    pub fn objection_to_restart(&self, vm: &Vm, revision: Option<&Revision>) -> Option<Problem> {
        (vm.spec.container.is_some() && self.is(vm, revision)).then(|| {
            Problem::new(format!("this server runs on {}, and so cannot shut it down for this", vm.id))
                .next("make this change in Proxmox")
        })
    }

    /// Why the VM must stay. Either the last apply or `revision` can protect it.
    pub fn objection(&self, vm: &Vm, revision: Option<&Revision>) -> Option<Problem> {
        let declared = revision.and_then(|revision| revision.fleet.machines.get(&vm.id)?.vm.as_ref());
        if self.is(vm, revision) {
            return Some(
                Problem::new(format!("this server runs on {}", vm.id))
                    .next(format!("`fleetd vm forget {}` lets go of it", vm.id)),
            );
        }
        let is_protected = vm.spec.protect || declared.is_some_and(|declared| declared.spec.protect);
        is_protected.then(|| {
            Problem::new(format!("{} is protected", vm.id))
                .next("declare it without `protect: true`, and apply that first")
        })
    }
}

/// This machine's addresses, as others could reach them.
pub fn own_addresses() -> Vec<IpAddr> {
    let addresses = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    let ips = addresses.filter_map(|address| {
        let six = address.as_sockaddr_in6().map(|six| six.ip()).filter(|ip| !ip.is_unicast_link_local());
        address.as_sockaddr_in().map(|four| IpAddr::from(four.ip())).or(six.map(IpAddr::from))
    });
    ips.filter(|ip| !ip.is_loopback()).collect()
}

#[cfg(test)]
mod tests {
    use fleetd_provision::vm::VmSpec;

    use super::*;

    #[test]
    fn the_server_knows_its_own_machine_by_its_uuid() {
        let mut vm = Vm::new("a".parse().unwrap(), VmSpec::default());
        vm.uuid = Some("AB-12".into());
        let own = |uuid: &str| OwnMachine { uuid: Some(uuid.into()), ..OwnMachine::default() };
        assert!(own("ab-12").objection(&vm, None).unwrap().cause.contains("this server runs on a"));
        assert_eq!(own("ab-13").objection(&vm, None), None);
    }
}
