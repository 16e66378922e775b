//! Differences in what only creation or first boot sets.

use fleetd_shared::secret::Secret;

use super::compare::{change, nic_field};
use super::{Change, Impact, container};
use crate::first_boot::password_digest;
use crate::providers::GuestId;
use crate::vm::{Addressing, Nic, Vm, VmSpec};

/// Whether the addresses that first boot set are still the declared ones. A NIC that it never saw has none.
pub(super) fn keeps_address(declared: &Nic, applied: Option<&Nic>) -> bool {
    let keeps = match (declared.addressing, applied.map_or(Addressing::Dhcp, |nic| nic.addressing)) {
        (Addressing::Pool { first, last, .. }, Addressing::Static(address)) => (first..=last).contains(&address.addr()),
        (wanted, given) => wanted == given,
    };
    keeps && declared.addressing6 == applied.and_then(|nic| nic.addressing6)
}

/// The cloud-config without the host's names, which `fleetd vm rename` leaves as they are.
fn unnamed(spec: &VmSpec) -> impl Iterator<Item = &str> {
    spec.cloud_config.lines().filter(|line| !line.starts_with("hostname:") && !line.starts_with("fqdn:"))
}

/// Nobody knows how an imported VM was made, so nothing of that can differ.
pub fn needs_rebuild(declared: &VmSpec, vm: &Vm) -> Vec<Change> {
    fn compare<T: ToString>(field: &str, from: Option<T>, to: Option<T>) -> Option<Change> {
        change(field, from.map(|from| from.to_string()), to?.to_string(), Impact::NeedsRebuild)
    }
    let applied = &vm.spec;
    if applied.imported {
        return Vec::new();
    }
    let edited = |field: &str, differs: bool| compare(field, None, differs.then_some("edited"));
    let minds = |field: &str| !declared.ignore.contains(field);
    let firmware = |spec: &VmSpec| spec.firmware.map(|firmware| format!("{firmware:?}").to_lowercase());
    let mut changes = vec![
        compare("site", Some(&applied.site), Some(&declared.site)),
        compare(GuestId::NAME, vm.guest_id, declared.guest_id),
        compare("template", applied.template.as_ref(), declared.template.as_ref().filter(|_| minds("template"))),
        edited("iso", declared.installer.is_some() && declared.installer != applied.installer && minds("template")),
        edited("clone", declared.linked != applied.linked && minds("template")),
        compare("firmware", firmware(applied), firmware(declared)),
    ];
    changes.extend(container::needs_rebuild(declared, applied).into_iter().map(Some));
    // A container gets its addresses at every start.
    for (number, nic) in declared.nics.iter().enumerate().filter(|_| minds("nics") && declared.container.is_none()) {
        let given = applied.nics.get(number);
        let addresses =
            |nic: &Nic| nic.addressing6.iter().fold(nic.addressing.to_string(), |first, six| format!("{first}, {six}"));
        // A DHCP server names the gateway itself.
        let routing =
            |nic: &Nic| (nic.gateway.filter(|_| nic.addressing != Addressing::Dhcp), nic.gateway6, nic.dns.clone());
        changes.push(compare(
            &nic_field("ip", number),
            given.map(addresses),
            (!keeps_address(nic, given)).then(|| addresses(nic)),
        ));
        changes.push(
            given.and_then(|given| compare(&nic_field("mac", number), given.link.mac.as_ref(), nic.link.mac.as_ref())),
        );
        changes.push(edited("gateway or dns", given.is_some_and(|given| routing(nic) != routing(given))));
    }
    let users = if declared.container.is_some() { "users" } else { "users or cloud_init" };
    changes.push(edited(users, !unnamed(declared).eq(unnamed(applied)) && minds("users")));
    changes.push(edited("network_config", declared.network_config != applied.network_config && minds("nics")));
    changes.push(compare("agent", Some(!applied.agentless), Some(!declared.agentless)));
    changes.into_iter().flatten().collect()
}

/// A secret that holds a user's password has been set anew since first boot.
pub fn replaced_password(
    declared: &VmSpec,
    vm: &Vm,
    reveal: impl Fn(&str) -> Result<Secret, String>,
) -> Option<Change> {
    let given = vm.passwords.filter(|_| !declared.ignore.contains("users"))?;
    if password_digest(&vm.spec, &vm.instance, reveal)? == given {
        return None;
    }
    change("a user's password", None, "replaced".into(), Impact::NeedsRebuild)
}
