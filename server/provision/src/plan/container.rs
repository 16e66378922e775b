//! The fields that only a container has: how they differ, and whether its site can set them.

use std::collections::BTreeMap;
use std::fmt::Display;

use fleetd_shared::diagnostic::Diagnostic;

use super::compare::change;
use super::{Change, Impact, Inventory, Settings};
use crate::fleet::DeclaredVm;
use crate::vm::{Container, Dropped, VmSpec};

const WAYS_TO_ROOT: &str = "give the site `ssh: root`, or enrol the node with `fleetd join`";

fn features(container: &Container) -> String {
    let names = Vec::from_iter(container.features_on());
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

/// For one that is yet to be made.
pub(super) fn describe(container: &Container) -> Vec<Change> {
    let field = |name: &str, value: Option<String>| change(name, None, value?, Impact::Live);
    let mut changes = vec![
        field("privileged", container.is_privileged.then(|| "true".into())),
        field("swap", container.swap.map(|swap| swap.to_string())),
        field("features", Some(features(container))),
        field("id_map", (!container.id_map.is_empty()).then(|| container.id_map.to_string())),
    ];
    changes.extend(entries("mounts", &BTreeMap::new(), &container.binds, [Impact::Live; 2]).into_iter().map(Some));
    changes.extend(entries("devices", &BTreeMap::new(), &container.devices, [Impact::Live; 2]).into_iter().map(Some));
    changes.into_iter().flatten().collect()
}

/// `restart` is the impact of what a running container takes only when it starts.
pub(super) fn changes(wanted: &VmSpec, dropped: &Dropped, settings: &Settings, restart: Impact) -> Vec<Change> {
    let Some((container, present)) = wanted.container.as_ref().zip(settings.container.as_ref()) else {
        return Vec::new();
    };
    let target = container.laid_over(present, dropped);
    let limit_on_cores = wanted.cores.filter(|_| settings.cores.is_none());
    let swap = |container: &Container| container.swap.map(|swap| swap.to_string());
    let single = [
        limit_on_cores.and_then(|cores| change("cores", Some("all".into()), cores.to_string(), Impact::Live)),
        swap(&target).and_then(|to| change("swap", swap(present), to, Impact::Live)),
        change("features", Some(features(present)), features(&target), restart),
    ];
    let mut changes: Vec<Change> = single.into_iter().flatten().collect();
    changes.extend(entries("mounts", &present.binds, &target.binds, [Impact::Live, restart]));
    changes.extend(entries("devices", &present.devices, &target.devices, [restart; 2]));
    changes
}

/// The first impact is that of a new entry, and the second that of any other difference.
fn entries<T: Display>(
    field: &str,
    present: &BTreeMap<String, T>,
    target: &BTreeMap<String, T>,
    [of_new, of_other]: [Impact; 2],
) -> Vec<Change> {
    let gone = present.keys().filter(|path| !target.contains_key(*path));
    let compare = |path: &String| {
        let (from, to) =
            (present.get(path).map(T::to_string), target.get(path).map_or("taken out".into(), T::to_string));
        let impact = if from.is_none() { of_new } else { of_other };
        change(&format!("{field}.{path}"), from, to, impact)
    };
    target.keys().chain(gone).filter_map(compare).collect()
}

/// Both decide who owns each file, so neither can change under a system that has been installed.
pub(super) fn needs_rebuild(declared: &VmSpec, applied: &VmSpec) -> Vec<Change> {
    let Some((wanted, given)) = declared.container.as_ref().zip(applied.container.as_ref()) else { return Vec::new() };
    let compare = |field, from: &dyn Display, to: &dyn Display| {
        change(field, Some(from.to_string()), to.to_string(), Impact::NeedsRebuild)
    };
    let changes = [
        compare("privileged", &given.is_privileged, &wanted.is_privileged),
        compare("id_map", &given.id_map, &wanted.id_map),
    ];
    changes.into_iter().flatten().collect()
}

/// The old mount would still be there when the new one is made.
pub(super) fn check_mounts(declared: &DeclaredVm, wanted: &VmSpec, settings: &Settings) -> Result<(), Diagnostic> {
    let Some((container, present)) = wanted.container.as_ref().zip(settings.container.as_ref()) else { return Ok(()) };
    let has_volume = |path: &&String| settings.disks.as_ref().is_some_and(|disks| disks.contains_key(*path));
    let was_volume = container.binds.keys().find(has_volume).map(|path| (path, "a volume"));
    let was_bind =
        wanted.disks.keys().find(|path| present.binds.contains_key(*path)).map(|path| (path, "a bind mount"));
    let Some((path, what)) = was_volume.or(was_bind) else { return Ok(()) };
    let taken = declared.place_of("disks").error(format!("{} still has {what} at {path}", wanted.name));
    Err(taken.hint("first declare nothing at that path, and run `fleetd apply --reboot`"))
}

impl Inventory {
    /// Why a new container cannot be set up on `node`.
    pub(super) fn lack_of_access(&self, declared: &DeclaredVm, node: &str) -> Option<Diagnostic> {
        let spec = &declared.spec;
        let container = spec.container.as_ref().filter(|_| !self.root_shells.contains(node))?;
        if let Some(field) = container.field_for_root_at_creation() {
            return Some(only_for_root(declared, field, node));
        }
        let cause = format!("nothing can run a command in {}, to install its agent and its users", spec.name);
        let hint = format!("grant the site's login VM.Console, or {WAYS_TO_ROOT}");
        (spec.runs_commands_at_first_boot() && !self.has_consoles)
            .then(|| declared.place_of("name").error(cause).hint(hint))
    }

    /// For one that exists. What it already has needs no root.
    pub(super) fn check_access(
        &self,
        declared: &DeclaredVm,
        wanted: &VmSpec,
        dropped: &Dropped,
        settings: &Settings,
    ) -> Result<(), Diagnostic> {
        let node = settings.node.as_deref().unwrap_or_default();
        let pair = wanted.container.as_ref().zip(settings.container.as_ref());
        match pair.and_then(|(wanted, present)| wanted.laid_over(present, dropped).field_for_root(present)) {
            Some(field) if !self.root_shells.contains(node) => Err(only_for_root(declared, field, node)),
            _ => Ok(()),
        }
    }
}

fn only_for_root(declared: &DeclaredVm, field: &str, node: &str) -> Diagnostic {
    let what = match field {
        "mounts" => "the bind mounts".into(),
        other => format!("the `{other}`"),
    };
    let cause =
        format!("only root on {node} can set {what} of {}, and fleetd has no way to be that", declared.spec.name);
    declared.place_of(field).error(cause).hint(WAYS_TO_ROOT)
}
