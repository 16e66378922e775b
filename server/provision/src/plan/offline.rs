//! How a declaration differs from what was last applied, with no look at the site.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::state::scalar_text;
use fleetd_shared::units::{Size, show_duration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::compare::updated;
use super::rebuild::keeps_address;
use super::{Change, Impact, needs_rebuild};
use crate::vm::{Vm, VmSpec};

/// What follows from other fields, or is chosen by a plan. `needs_rebuild` speaks for the first-boot data.
const NOT_SHOWN: &[&str] =
    &["node_was_chosen", "index", "lists_first_nic", "slot", "family", "cloud_config", "network_config"];
const SIZES: &[&str] = &["memory", "balloon", "disk", "size", "swap", "rate", "read_rate", "write_rate"];
/// The fleet file has no key for these, and takes their fields one level up.
const UNNAMED: &[&str] = &["link", "container"];

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct FieldChange {
    pub field: String,
    /// `None` where it is not set, here and in `to`.
    pub from: Option<String>,
    pub to: Option<String>,
    /// Only the site knows whether a change needs a restart, so this is set only for a rebuild or a loss.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub impact: Option<Impact>,
}

/// For a guest that does not exist yet, all that is declared.
pub fn declared_changes(declared: &VmSpec, vm: Option<&Vm>) -> Vec<FieldChange> {
    let Some(vm) = vm else {
        let set = fields(declared).into_iter().filter(|(_, value)| value != "false");
        return set.map(|(field, to)| FieldChange { field, from: None, to: Some(to), impact: None }).collect();
    };
    let applied = VmSpec { ignore: declared.ignore.clone(), ..vm.spec.clone() }.without_ignored();
    let old = fields(&VmSpec { ignore: vm.spec.ignore.clone(), ..applied });
    let new = fields(&wanted(declared, &vm.spec).without_ignored());

    let mut changes = Vec::new();
    for field in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
        let (from, to) = (old.get(field).cloned(), new.get(field).cloned());
        if from != to {
            let loses_disk = field.starts_with("disks.") && field.ends_with(".size") && to.is_none();
            let loses_tpm = field == "tpm" && from.as_deref() == Some("true");
            let impact = (loses_disk || loses_tpm).then_some(Impact::Destructive);
            changes.push(FieldChange { field: field.clone(), from, to, impact });
        }
    }
    for Change { field, from, to, impact } in needs_rebuild(declared, vm) {
        changes.push(FieldChange { field, from, to: Some(to), impact: Some(impact) });
    }
    changes
}

/// What an apply would record.
fn wanted(declared: &VmSpec, applied: &VmSpec) -> VmSpec {
    let mut spec = updated(declared, applied);
    // A container gets its addresses at every start, so they need no rebuild.
    if declared.container.is_some() {
        spec.nics = declared.nics.clone();
    }
    for (nic, given) in spec.nics.iter_mut().zip(&applied.nics) {
        if keeps_address(nic, Some(given)) {
            nic.addressing = given.addressing;
        }
        if applied.imported {
            (nic.gateway, nic.gateway6) = (nic.gateway.or(given.gateway), nic.gateway6.or(given.gateway6));
        }
    }
    spec
}

/// Each field that is set, by a name like `disks.data.size`. Going by the stored form, it misses no field.
fn fields(spec: &VmSpec) -> BTreeMap<String, String> {
    let mut stored = serde_json::to_value(spec).unwrap_or_default();
    stored["shutdown_timeout"] = spec.shutdown_timeout.map(show_duration).into();
    for (number, nic) in spec.nics.iter().enumerate() {
        stored["nics"][number]["addressing"] = Value::Null;
        stored["nics"][number]["ip"] = nic.addressing.to_string().into();
    }
    let mut fields = BTreeMap::new();
    flatten(&stored, &[], &mut fields);
    fields
}

fn flatten(value: &Value, path: &[&str], fields: &mut BTreeMap<String, String>) {
    let mut below = |key: &str, value: &Value| {
        let path = if UNNAMED.contains(&key) && value.is_object() { path.to_vec() } else { [path, &[key]].concat() };
        flatten(value, &path, fields);
    };
    let name = path.last().copied().unwrap_or_default();
    let text = match value {
        Value::Null => return,
        Value::Object(map) => return map.iter().for_each(|(key, value)| below(key, value)),
        Value::Array(items) if items.iter().all(Value::is_object) => {
            return items.iter().enumerate().for_each(|(number, item)| below(&number.to_string(), item));
        }
        _ if NOT_SHOWN.contains(&name) => return,
        Value::Array(items) => items.iter().filter_map(scalar_text).collect::<Vec<_>>().join(", "),
        Value::Number(bytes) if SIZES.contains(&name) => Size(bytes.as_u64().unwrap_or_default()).to_string(),
        Value::String(text) => text.clone(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
    };
    fields.insert(path.join("."), text);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vm::Disk;

    fn with_disk(slot: Option<&str>) -> VmSpec {
        let disk = Disk { slot: slot.map(String::from), ..Disk::of_size(Size(1 << 30)) };
        VmSpec { memory: Some(Size(1 << 30)), disks: [("data".into(), disk)].into(), ..VmSpec::default() }
    }

    fn shown(declared: &VmSpec) -> Vec<String> {
        let applied = VmSpec { node: Some("pve-02".into()), node_was_chosen: true, ..with_disk(Some("scsi1")) };
        let changes = declared_changes(declared, Some(&Vm::new("a".parse().unwrap(), applied)));
        changes.iter().map(|it| format!("{} {:?} {:?} {:?}", it.field, it.from, it.to, it.impact)).collect()
    }

    #[test]
    fn what_a_plan_chose_or_the_files_ignore_is_no_change() {
        assert_eq!(shown(&with_disk(None)), [""; 0]);
        let ignoring = VmSpec { memory: Some(Size(2 << 30)), ignore: ["memory".into()].into(), ..with_disk(None) };
        assert_eq!(shown(&ignoring), [r#"ignore None Some("memory") None"#]);
    }

    #[test]
    fn a_dropped_disk_is_a_loss_and_a_new_template_needs_a_rebuild() {
        let declared = VmSpec { memory: Some(Size(2 << 30)), template: Some("new".into()), ..VmSpec::default() };
        let expected = [
            r#"disks.data.size Some("1 GiB") None Some(Destructive)"#,
            r#"memory Some("1 GiB") Some("2 GiB") None"#,
            r#"template None Some("new") Some(NeedsRebuild)"#,
        ];
        assert_eq!(shown(&declared), expected);
    }
}
