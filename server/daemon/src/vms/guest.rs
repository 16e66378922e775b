//! What a VM's record says about its inside: how its first boot went, and which disks it has yet to fill.

use std::collections::BTreeSet;

use fleetd_provision::first_boot::may_grow_root;
use fleetd_provision::vm::VmSpec;
use fleetd_shared::level::AgentLevel;
use serde::{Deserialize, Serialize};

use crate::api::RolloutId;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FirstBoot {
    /// Also for a VM that was imported, or was in use before fleetd asked about first boots.
    #[default]
    Done,
    /// Its agent has yet to say.
    Awaited,
    /// With cloud-init's errors.
    Failed(Vec<String>),
}

/// Disks that have grown, and whose new room the guest does not use yet.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DiskGrowth {
    pub boot_disk: bool,
    /// By their names.
    pub further_disks: BTreeSet<String>,
    /// Set if it is not known that any disk grew. That is tried once, and is no failure whatever comes of it.
    pub is_guess: bool,
    pub last_try: Option<GrowthTry>,
}

/// A try that left something undone. It is repeated for each boot, rollout and new agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct GrowthTry {
    pub boot: String,
    pub agent: AgentLevel,
    pub goal: Option<RolloutId>,
    pub problem: String,
    /// Whether a tool failed. Otherwise the guest does not allow it.
    pub has_failed: bool,
}

impl DiskGrowth {
    /// For a record of 0.1.0, which grew boot disks and left the rest to a cloud-init that no longer ran.
    pub(super) fn guess() -> Option<Self> {
        Some(Self { boot_disk: true, is_guess: true, ..Self::default() })
    }

    /// Adds the disks that are larger in `new` to what is still owed.
    pub(super) fn between(owed: Option<Self>, old: &VmSpec, new: &VmSpec) -> Option<Self> {
        // A container's hypervisor grows its file systems too.
        if new.container.is_some() {
            return None;
        }
        let new = new.without_ignored();
        let is_larger = |name: &&String| old.disks.get(*name).is_some_and(|disk| disk.size < new.disks[*name].size);
        let mut grown = Self {
            boot_disk: new.disk > old.disk,
            further_disks: new.disks.keys().filter(is_larger).cloned().collect(),
            ..Self::default()
        };
        if grown == Self::default() {
            return owed;
        }
        if let Some(owed) = owed.filter(|owed| !owed.is_guess) {
            grown.boot_disk |= owed.boot_disk;
            grown.further_disks.extend(owed.further_disks);
        }
        Some(grown)
    }

    /// In bytes: the boot disk's, if it is to be filled, and those of the further disks.
    pub fn sizes(&self, spec: &VmSpec) -> (Option<u64>, Vec<u64>) {
        // Whoever made an imported VM may have left room on purpose.
        let fills_boot_disk = self.boot_disk && !(self.is_guess && spec.imported) && may_grow_root(&spec.cloud_config);
        let further = self.further_disks.iter().filter_map(|name| Some(spec.disks.get(name)?.size.0));
        (spec.disk.filter(|_| fills_boot_disk).map(|size| size.0), further.collect())
    }
}

#[cfg(test)]
mod tests {
    use fleetd_provision::vm::{Disk, Vm};
    use fleetd_shared::units::Size;

    use super::*;
    use crate::vms::VmRecord;

    fn spec(boot: u64, further: &[(&str, u64)]) -> VmSpec {
        let disk = |(name, size): &(&str, u64)| ((*name).into(), Disk::of_size(Size(*size)));
        VmSpec { disk: Some(Size(boot)), disks: further.iter().map(disk).collect(), ..VmSpec::default() }
    }

    #[test]
    fn only_disks_that_grew_are_owed_and_stay_so_through_other_changes() {
        let (old, new) = (spec(10, &[("a", 1), ("b", 1)]), spec(10, &[("a", 2), ("b", 1), ("c", 5)]));
        assert_eq!(DiskGrowth::between(None, &old, &old), None);
        let owed = DiskGrowth::between(DiskGrowth::guess(), &old, &new);
        assert_eq!(owed.as_ref().unwrap().sizes(&new), (None, vec![2]));
        assert_eq!(DiskGrowth::between(owed.clone(), &new, &new), owed);

        let mut newest = VmSpec { disk: Some(Size(20)), ..new.clone() };
        let owed = DiskGrowth::between(owed, &new, &newest).unwrap();
        assert_eq!(owed.sizes(&newest), (Some(20), vec![2]));
        for refusal in ["growpart: {mode: off}", "growpart: {mode: 'off'}", "resize_rootfs: false"] {
            newest.cloud_config = refusal.into();
            assert_eq!(owed.sizes(&newest), (None, vec![2]), "{refusal}");
        }
    }

    #[test]
    fn a_vm_of_the_first_release_has_booted_and_gets_its_boot_disk_filled() {
        let new = VmRecord::new(Vm::new("a".parse().unwrap(), spec(10, &[("a", 1)])), 1, None);
        let mut stored = serde_json::to_value(&new).unwrap();
        assert_eq!(serde_json::from_value::<VmRecord>(stored.clone()).unwrap().disk_growth, None);

        stored.as_object_mut().unwrap().retain(|field, _| field != "first_boot" && field != "disk_growth");
        let VmRecord { vm, first_boot, disk_growth, .. } = serde_json::from_value(stored).unwrap();
        let growth = disk_growth.unwrap();
        assert_eq!((first_boot, growth.sizes(&vm.spec)), (FirstBoot::Done, (Some(10), Vec::new())));
        assert_eq!(growth.sizes(&VmSpec { imported: true, ..vm.spec }), (None, Vec::new()));
    }
}
