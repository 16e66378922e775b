//! The names of what fleetd makes for a VM. Each tells whose it is, so that none can be lost track of.
//!
//! The volumes of a system start with the VM's instance. Those of its further disks outlive a rebuild, and start with
//! its identity. The two are the same until its first rebuild.

use fleetd_shared::digest::Digest;

use super::devices::file_name;
use crate::vm::{Bus, DiskFormat, Vm};

const SEED: &str = "-cidata.iso";
const HELPER: &str = "-snapshot-helper";

/// That of a VM that fleetd makes is known before the VM exists, so a crash can never leave two.
pub(super) fn uuid_of(vm: &Vm) -> String {
    vm.uuid.clone().unwrap_or_else(|| uuid_from(vm.identity()))
}

pub(super) fn uuid_from(text: &str) -> String {
    let hex = Digest::of(text).to_string();
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..32])
}

pub(super) fn seed_name(vm: &Vm) -> String {
    format!("{}{SEED}", vm.instance)
}

pub(super) fn is_seed(volume: &str) -> bool {
    volume.starts_with("fleetd-") && volume.ends_with(SEED)
}

/// That of the domain through which libvirt works on the snapshots in a stopped VM's disks.
pub(super) fn helper_name(vm: &Vm) -> String {
    format!("{}{HELPER}", vm.identity())
}

pub(super) fn is_helper(domain: &str) -> bool {
    domain.starts_with("fleetd-") && domain.ends_with(HELPER)
}

/// Like `OWNER-vdb.qcow2`, or `OWNER-vdb-2.qcow2` if that is not free. A volume keeps its name when its slot changes.
pub(super) fn disk_name(owner: &str, slot: &str, format: DiskFormat, is_free: impl Fn(&str) -> bool) -> String {
    let mut name = format!("{owner}-{slot}.{format}");
    let mut number = 1;
    while !is_free(&name) {
        number += 1;
        name = format!("{owner}-{slot}-{number}.{format}");
    }
    name
}

/// Whether [`disk_name`] gives this name. A copy that someone keeps beside a disk has another.
pub(super) fn is_disk_of(owner: &str, volume: &str) -> bool {
    let stem = volume.strip_suffix(".qcow2").or(volume.strip_suffix(".raw"));
    let Some(rest) = stem.and_then(|stem| stem.strip_prefix(owner)?.strip_prefix('-')) else { return false };
    let (slot, number) = rest.split_once('-').unwrap_or((rest, "1"));
    let is_slot = matches!(slot.as_bytes(), [b'v' | b's' | b'h', b'd', b'a'..=b'z']);
    is_slot && number.parse::<u8>().is_ok()
}

/// Whether fleetd made a volume of this name for the VM.
pub(super) fn is_volume_of(vm: &Vm, volume: &str) -> bool {
    is_disk_of(&vm.instance, volume) || is_disk_of(vm.identity(), volume) || volume == seed_name(vm)
}

/// Also true of the overlay that `virsh` puts on one of its disks for an external snapshot.
pub(super) fn is_named_after(vm: &Vm, path: &str) -> bool {
    [vm.instance.as_str(), vm.identity()].iter().any(|owner| file_name(path).starts_with(owner))
}

/// All the slots of a bus. SCSI and SATA share their names.
pub(super) fn slots_on(bus: Bus) -> impl Iterator<Item = String> {
    let prefix = match bus {
        Bus::Virtio => "vd",
        Bus::Scsi | Bus::Sata => "sd",
        Bus::Ide => "hd",
    };
    ('a'..='z').map(move |letter| format!("{prefix}{letter}"))
}

/// The first slots are left to the boot disk and to three CD-ROMs: the first-boot data, `iso` and `cdrom`.
pub(super) fn slots_for_further_disks() -> Vec<(Bus, String)> {
    let offer = |(bus, left): (Bus, usize)| slots_on(bus).skip(left).map(move |slot| (bus, slot));
    [(Bus::Virtio, 1), (Bus::Scsi, 4), (Bus::Sata, 4)].into_iter().flat_map(offer).collect()
}

/// That of a disk which names none.
pub(super) fn usual_bus_of(slot: &str) -> Bus {
    if slot.starts_with("sd") { Bus::Scsi } else { Bus::Virtio }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_that_fleetd_gives_count_as_a_vms_disks() {
        let second = disk_name("fleetd-01", "vdb", DiskFormat::Raw, |name| name != "fleetd-01-vdb.raw");
        assert_eq!(second, "fleetd-01-vdb-2.raw");
        for own in [second.as_str(), "fleetd-01-vda.qcow2", "fleetd-01-sde.qcow2"] {
            assert!(is_disk_of("fleetd-01", own), "{own}");
        }
        for other in
            ["fleetd-01-vdb.qcow2.bak", "fleetd-01-vdb-old.qcow2", "fleetd-01-vdb-2026.raw", "fleetd-012-vda.raw"]
        {
            assert!(!is_disk_of("fleetd-01", other), "{other}");
        }
    }
}
