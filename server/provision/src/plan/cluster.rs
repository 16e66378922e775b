//! How a VM's place in HA and in backup jobs differs from its declaration.

use fleetd_shared::diagnostic::Diagnostic;

use super::compare::change;
use super::{Change, HaStatus, Impact, Settings};
use crate::fleet::DeclaredVm;
use crate::vm::{Dropped, VmSpec};

pub(super) fn changes(wanted: &VmSpec, dropped: &Dropped, settings: &Settings) -> Vec<Change> {
    let live = |field: &str, from: Option<String>, to: String| change(field, from, to, Impact::Live);
    let mut changes = Vec::new();
    changes.extend(match (&settings.ha, &wanted.ha) {
        (Some(HaStatus::Absent), Some(ha)) => live("ha", None, ha.to_string()),
        (Some(HaStatus::Ours(present)), Some(ha)) => live("ha", Some(present.to_string()), ha.to_string()),
        (Some(HaStatus::Ours(present) | HaStatus::PartlyOurs(present)), None) if dropped.ha => {
            live("ha", Some(present.to_string()), "removed".into())
        }
        _ => None,
    });
    let Some(jobs) = &settings.backups else { return changes };
    for (name, job) in &wanted.backups {
        changes.extend(live(&format!("backup.{name}"), jobs.get(name).map(ToString::to_string), job.to_string()));
    }
    for (name, job) in jobs.iter().filter(|(name, _)| dropped.backups.contains(*name)) {
        changes.extend(live(&format!("backup.{name}"), Some(job.to_string()), "removed".into()));
    }
    changes
}

/// What someone else has set up is never changed, so it must already be as it is declared.
pub(super) fn check_owner(declared: &DeclaredVm, settings: &Settings) -> Result<(), Diagnostic> {
    match (&settings.ha, &declared.spec.ha) {
        (Some(HaStatus::Theirs(present) | HaStatus::PartlyOurs(present)), Some(wanted)) if present != wanted => {
            Err(declared
                .place_of("ha")
                .error(format!("someone else has set up HA for {}, and it differs: {present}", declared.spec.name))
                .hint("declare the same, or remove that in Proxmox, so that fleetd can set up its own"))
        }
        _ => Ok(()),
    }
}
