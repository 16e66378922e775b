//! Moves what new VMs share into profiles. Each VM means the same afterwards.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_provision::providers::GuestId;
use fleetd_shared::JsonMap;
use fleetd_shared::names::NodeId;
use serde_json::{Value, json};

use super::declarations::{NewVm, free_name};
use super::fields::{given, shortened};

/// These are about one VM, and would be wrong for a new VM that is given the same profile.
const OWN_FIELDS: &[&str] =
    &["imported", GuestId::NAME, "ignore", "power", "ip", "mac", "link_down", "nics", "ip6", "privileged", "devices"];
/// A profile that saves less than this is only in the reader's way.
const FEWEST_FIELDS: usize = 2;

/// Returns the profiles. `hints` has a name for each VM's kind, for those whose own names show none.
pub fn fold(vms: &mut [NewVm], hints: &BTreeMap<NodeId, String>, taken: BTreeSet<String>) -> Vec<(String, JsonMap)> {
    let mut by_site: BTreeMap<String, Vec<&mut NewVm>> = BTreeMap::new();
    for vm in vms {
        by_site.entry(vm.fields["site"].as_str().unwrap_or_default().into()).or_default().push(vm);
    }
    let has_one_site = by_site.len() == 1;
    let mut profiles = Profiles { made: Vec::new(), taken };
    for (site, mut vms) in by_site {
        let kinds = kinds(&vms, hints);
        if kinds.iter().any(|kind| kind.is_none() || *kind != kinds[0]) {
            profiles.add(if has_one_site { "base" } else { &site }, &mut vms);
        }
        let mut groups: BTreeMap<String, Vec<&mut NewVm>> = BTreeMap::new();
        for (kind, vm) in kinds.into_iter().zip(vms).filter_map(|(kind, vm)| Some((kind?, vm))) {
            groups.entry(kind).or_default().push(vm);
        }
        for (kind, mut members) in groups {
            profiles.add(&kind, &mut members);
        }
    }
    profiles.made
}

/// `web` for `web-1` and `web-2`. A VM with no such namesake has its hint.
fn kinds(vms: &[&mut NewVm], hints: &BTreeMap<NodeId, String>) -> Vec<Option<String>> {
    let stem = |vm: &NewVm| {
        let host = vm.name.split('.').next().unwrap_or_default();
        let stem = host.trim_end_matches(|c: char| c.is_ascii_digit() || c == '-').to_lowercase();
        // One that is named after its site and its id has no name of its own here.
        (!stem.is_empty() && !vm.fields.contains_key("ignore")).then_some(stem)
    };
    let stems = Vec::from_iter(vms.iter().map(|vm| stem(vm)));
    let is_shared = |stem: &String| stems.iter().flatten().filter(|other| *other == stem).count() > 1;
    vms.iter().zip(&stems).map(|(vm, stem)| stem.clone().filter(is_shared).or(hints.get(&vm.id).cloned())).collect()
}

struct Profiles {
    made: Vec<(String, JsonMap)>,
    taken: BTreeSet<String>,
}

impl Profiles {
    /// The members have one profile so far, or none. The new one extends that.
    fn add(&mut self, wanted_name: &str, members: &mut [&mut NewVm]) {
        let [first, others @ ..] = &*members else { return };
        let mut shared = first.fields.clone();
        let parent = shared.shift_remove("profile");
        shared.retain(|key, _| !OWN_FIELDS.contains(&key.as_str()));
        for other in others {
            let in_both =
                |(key, value): (String, Value)| Some((key.clone(), common(&key, &value, other.fields.get(&key)?)));
            shared = given(shared.into_iter().filter_map(in_both).collect());
        }
        if others.is_empty() || shared.len() < FEWEST_FIELDS {
            return;
        }

        let name = free_name(wanted_name, "imported", |name| self.taken.contains(name));
        for member in members {
            let mut rest = given(json!({"profile": name}));
            for (key, value) in std::mem::take(&mut member.fields).into_iter().filter(|(key, _)| key != "profile") {
                let own = shared.get(&key).map_or(value.clone(), |shared| remainder(&key, &value, shared));
                rest.insert(key, own);
            }
            member.fields = given(rest.into());
        }
        let mut profile = given(json!({"extends": parent}));
        profile.extend(shared);
        self.taken.insert(name.clone());
        self.made.push((name, profile));
    }
}

/// What two values of a field have in common, which may be empty.
fn common(key: &str, one: &Value, other: &Value) -> Value {
    select(key, one, other, true).unwrap_or(if one == other { one.clone() } else { Value::Null })
}

/// What a VM must still say when its profile has `shared`.
fn remainder(key: &str, own: &Value, shared: &Value) -> Value {
    select(key, own, shared, false).unwrap_or(Value::Null)
}

/// For the fields whose parts add up from a profile and a VM: the parts of `one` that `other` has too, or those that
/// it lacks.
fn select(key: &str, one: &Value, other: &Value, in_other: bool) -> Option<Value> {
    match key {
        "tags" | "usb" | "pci" => {
            let theirs = other.as_array()?;
            Some(one.as_array()?.iter().filter(|item| theirs.contains(item) == in_other).cloned().collect())
        }
        "disk" | "disks" => {
            let entries = |disk: &Value| disk.as_object().cloned().unwrap_or_else(|| given(json!({"size": disk})));
            let (mut selected, theirs) = (entries(one), entries(other));
            selected.retain(|name, value| (theirs.get(name) == Some(value)) == in_other);
            Some(if key == "disk" { shortened(selected) } else { selected.into() })
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use fleetd_provision::fleet::Fleet;
    use fleetd_provision::vm::VmSpec;
    use fleetd_shared::tree::MemoryTree;

    use super::*;

    fn vm(name: &str, fields: Value) -> NewVm {
        let mut all = given(json!({"site": "dev", "imported": true}));
        all.extend(given(fields));
        NewVm { kind: Default::default(), id: name.parse().unwrap(), name: name.into(), fields: all }
    }

    fn specs(vms: &[NewVm], profiles: &[(String, JsonMap)]) -> Vec<VmSpec> {
        let fleet = json!({
            "sites": {"dev": {"local": {}}, "other": {"local": {}}},
            "profiles": Value::from_iter(profiles.iter().cloned()),
            "vms": Value::from_iter(vms.iter().map(|vm| (vm.name.clone(), vm.fields.clone()))),
        });
        let fleet = Fleet::load(&MemoryTree::new(&[("fleet.yaml", &fleet.to_string())])).unwrap();
        fleet.machines.into_values().map(|machine| machine.vm.unwrap().spec).collect()
    }

    #[test]
    fn profiles_are_named_after_their_vms_and_take_no_name_that_the_fleet_has() {
        let sized = |cores: u32, tag: &str| json!({"agent": false, "cores": cores, "tags": [tag]});
        let mut vms = [
            vm("web-01", sized(2, "web")),
            vm("web-02", sized(2, "web")),
            vm("castor", sized(4, "db")),
            vm("pollux", sized(4, "db")),
            vm("mail", sized(1, "mail")),
        ];
        let hints = ["castor", "pollux"].map(|name| (name.parse().unwrap(), "database".into())).into();
        assert_eq!(
            Value::from_iter(fold(&mut vms, &hints, ["web".into()].into())),
            json!({
                "base": {"site": "dev", "agent": false},
                "database": {"extends": "base", "cores": 4, "tags": ["db"]},
                "imported-web": {"extends": "base", "cores": 2, "tags": ["web"]},
            })
        );
        assert_eq!(json!(vms[0].fields), json!({"profile": "imported-web", "imported": true}));
        assert_eq!(json!(vms[4].fields), json!({"profile": "base", "imported": true, "cores": 1, "tags": ["mail"]}));
    }

    #[test]
    fn folding_changes_no_vm() {
        let choices = json!({
            "site": ["dev", "dev", "dev", "other"],
            "agent": [false],
            "cores": [null, 2, 2],
            "description": [null, "a", "a"],
            "disk": [null, "8GiB", {"size": "8GiB", "ssd": true}, {"size": "9GiB", "ssd": true}, {"storage": "a"}],
            "disks": [null, {"a": "1GiB"}, {"a": "1GiB", "b": "2GiB"}, {"a": {"size": "1GiB", "backup": false}}],
            "tags": [null, ["a"], ["a", "b"], ["b", "c"]],
            "pci": [null, ["gpu"], [{"mapping": "gpu", "pcie": true}, "nic"], ["gpu", "nic"]],
        });
        let (mut dice, mut made) = (fleetd_fuzz::Dice::default(), 0);
        for _ in 0..100 {
            let mut pick = |(key, values): (&String, &Value)| {
                (key.clone(), values[dice.below(values.as_array().unwrap().len())].clone())
            };
            let mut vms = ["web-1", "web-2", "db-1", "db-2"]
                .map(|name| vm(name, choices.as_object().unwrap().iter().map(&mut pick).collect()));
            let before = specs(&vms, &[]);
            let profiles = fold(&mut vms, &BTreeMap::new(), BTreeSet::new());
            assert_eq!(specs(&vms, &profiles), before, "{profiles:?}");
            made += profiles.len();
        }
        assert!(made > 100, "{made}");
    }
}
