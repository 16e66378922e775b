//! `${vm.name}` and its like, in `cloud_init` and `network_config`.
//!
//! An address from a pool is not known while the files are read. So each name is first turned into a placeholder, which
//! `$${vm.name}` and a variable's text never become, and is filled in when the VM gets its first-boot data.

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::yaml::{Kind, Node};

use crate::vm::{Addressing, VmSpec};

pub(crate) const NAMES: [&str; 3] = ["vm.name", "vm.index", "vm.ip"];

/// Between two characters that Unicode keeps for private use.
pub(crate) fn placeholder(name: &str) -> String {
    format!("\u{e000}{name}\u{e001}")
}

/// Why a VM has no value for a name that its data uses.
pub(crate) fn lacking(spec: &VmSpec) -> Option<Problem> {
    let data = || [&spec.cloud_config].into_iter().chain(&spec.network_config);
    let uses = |name: &str| data().any(|text| text.contains(&placeholder(name)));
    let has_address =
        spec.nics.first().is_some_and(|nic| matches!(nic.addressing, Addressing::Static(_) | Addressing::Pool { .. }));
    if uses("vm.index") && spec.index.is_none() {
        let cause = format!("${{vm.index}} is used, and {} is not part of a range", spec.name);
        return Some(Problem::new(cause).next("declare it like db-[01:03], or use ${vm.name}"));
    }
    if uses("vm.ip") && !has_address {
        let cause = format!("${{vm.ip}} is used, and the address of {} is not known before it boots", spec.name);
        return Some(Problem::new(cause).next("give it an `ip`, or its network a `pool`"));
    }
    None
}

/// Values go into the parsed tree, so they stay text.
pub(super) fn fill(node: &mut Node, spec: &VmSpec) {
    match &mut node.kind {
        Kind::List(items) => items.iter_mut().for_each(|item| fill(item, spec)),
        Kind::Map(entries) => {
            for (key, value) in entries {
                fill(key, spec);
                fill(value, spec);
            }
        }
        Kind::Plain(text) | Kind::Quoted(text) => {
            let index = spec.index.map(|index| index.to_string());
            let values = [Some(spec.name.clone()), index, spec.address().map(|address| address.to_string())];
            for (name, value) in NAMES.into_iter().zip(values) {
                *text = text.replace(&placeholder(name), &value.unwrap_or_default());
            }
        }
    }
}
