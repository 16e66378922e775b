//! The operations on a VM, and the steps that each is made of.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One step of an operation. Each is recorded before it is taken, and is safe to repeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Build the template or fetch the ISOs, if they are missing.
    Image,
    /// Choose the id.
    Reserve,
    /// Put the first-boot data where the hypervisor will read it.
    Seed,
    /// Make the VM, with its mark. A VM that is being rebuilt gets a new boot disk, and only then loses its old one.
    Clone,
    /// Set what only first boot reads. A container has that boot here, and is off again afterwards.
    Prepare,
    /// Write what is wanted and differs, and take away what is dropped. What cannot change live waits for a start.
    Configure,
    /// Give it its place in HA and in backup jobs, and take it out of those that are dropped.
    Register,
    /// Move it to another node, if one is asked for. One that cannot move while it runs is shut down first.
    Migrate,
    /// Start or stop it, as is wanted.
    Power,
    /// Take out and delete the ISOs that only first boot needed.
    Eject,
    /// Put our mark on a VM that someone else made.
    Mark,
    /// Run the agent's installer in a guest that someone else made.
    InstallAgent,
    /// Fail if the hypervisor protects it.
    Guard,
    /// Ask it to shut down, and fail if it outlasts its `shutdown_timeout`. With `force`, cut its power.
    Stop,
    /// Note its MACs and which volume is which. Delete its snapshots, its first-boot data, and the disks that are dropped.
    Retire,
    /// Take it out of what this fleet has set up for HA and backups.
    Deregister,
    /// Remove it with its disks.
    Remove,
    /// Remove its first-boot data.
    Unseed,
    /// Take a snapshot of all its disks, unless there is one of that name.
    Snapshot,
    DeleteSnapshot,
    /// Fail if it cannot go back to the snapshot, and note which volume is which.
    CheckRestore,
    /// Put its disks back as the snapshot has them. A newer disk stays as it is, and attached.
    Restore,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Create,
    Import,
    Update,
    /// An update, and a restart for what waits for one.
    Reboot,
    /// Only the power, for `fleetd vm start` and `stop`.
    Switch,
    /// What follows enrolment.
    Tidy,
    /// The end of its system. The VM and its further disks stay, and a creation then gives it a new system.
    Reinstall,
    /// A destruction that a creation follows, for a VM that is gone or is to have another id.
    Rebuild,
    Destroy,
    Migrate,
    Snapshot,
    DeleteSnapshot,
    Restore,
}

impl Operation {
    pub fn steps(self) -> &'static [Step] {
        use Step::*;
        match self {
            // Seeding comes before cloning, so that a wrong ssh set-up is found before there is a VM.
            Self::Create => &[Image, Reserve, Seed, Clone, Prepare, Configure, Register, Power],
            Self::Import => &[Mark, Configure, Register, Migrate, Power, InstallAgent],
            // A disk may have to move to shared storage, and HA to allow the node, before the VM can go there.
            Self::Update => &[Configure, Register, Migrate, Power],
            Self::Reboot => &[Configure, Register, Migrate, Stop, Power],
            Self::Switch => &[Power],
            Self::Tidy => &[Eject],
            // The new system's image comes first, so that a download that fails costs nothing.
            Self::Reinstall => &[Guard, Image, Stop, Retire],
            Self::Rebuild => &[Guard, Image, Stop, Deregister, Remove, Unseed],
            Self::Destroy => &[Guard, Stop, Deregister, Remove, Unseed],
            Self::Migrate => &[Migrate],
            Self::Snapshot => &[Snapshot],
            Self::DeleteSnapshot => &[DeleteSnapshot],
            Self::Restore => &[CheckRestore, Stop, Restore, Power],
        }
    }

    /// Whether it ends the system that the VM has.
    pub fn ends_system(self) -> bool {
        matches!(self, Self::Reinstall | Self::Rebuild | Self::Destroy)
    }

    /// Whether it leaves a system that has never booted.
    pub fn makes_system(self) -> bool {
        matches!(self, Self::Create | Self::Reinstall | Self::Rebuild)
    }
}
