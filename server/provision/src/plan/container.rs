//! The fields that only a container has: how they differ, and whether its site can set them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use fleetd_shared::diagnostic::Diagnostic;

use super::compare::change;
use super::{Change, Impact, Inventory, Settings};
use crate::fleet::DeclaredVm;
use crate::vm::{Container, Dropped, VmSpec};

const WAYS_TO_ROOT: &str = "give the site `ssh: root`, or enrol the node and declare it under `hosts:` with `is_node`";
const TAKEN_OUT: &str = "taken out";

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
        let (from, to) = (present.get(path).map(T::to_string), target.get(path).map_or(TAKEN_OUT.into(), T::to_string));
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

/// Refuses the changes to its mounts that Proxmox would refuse, or that would hide a mount which it has.
pub(super) fn check_mounts(declared: &DeclaredVm, wanted: &VmSpec, settings: &Settings) -> Result<(), Diagnostic> {
    let Some((container, present)) = wanted.container.as_ref().zip(settings.container.as_ref()) else { return Ok(()) };
    let volumes = settings.disks.clone().unwrap_or_default();
    let new_binds = container.binds.keys().filter(|path| !present.binds.contains_key(*path));
    for path in wanted.disks.keys().filter(|path| !volumes.contains_key(*path)).chain(new_binds) {
        let mut existing =
            volumes.keys().map(|it| (it, "a volume")).chain(present.binds.keys().map(|it| (it, "a bind mount")));
        let (cause, hint) = match existing.find(|(other, _)| Path::new(other).starts_with(path)) {
            Some((other, what)) if other == path => (
                format!("still has {what} at {path}"),
                "first declare nothing at that path, and run `fleetd apply --reboot`",
            ),
            Some((other, what)) => {
                (format!("has {what} at {other}, which a mount at {path} would hide"), "choose another path")
            }
            None if settings.protected && !wanted.options.contains_key("protection") => (
                "is protected in Proxmox, which forbids a new mount".into(),
                "declare `options: {protection: true}`, so that fleetd may lift it meanwhile",
            ),
            None => continue,
        };
        return Err(declared.place_of("disks").error(format!("{} {cause}", wanted.name)).hint(hint));
    }
    Ok(())
}

/// Whoever has an agent in a container has all that it can reach. Only an admin may declare that, so an adopted one must
/// have it declared before it gets an agent.
pub(super) fn check_adopted(declared: &DeclaredVm, settings: &Settings, gets_agent: bool) -> Result<(), Diagnostic> {
    let Some((container, present)) = declared.spec.container.as_ref().zip(settings.container.as_ref()) else {
        return Ok(());
    };
    let (name, is_privileged) = (&declared.spec.name, present.is_privileged);
    if container.is_privileged != is_privileged {
        let cause =
            format!("{name} is {}, which cannot change", if is_privileged { "privileged" } else { "unprivileged" });
        return Err(declared
            .place_of("privileged")
            .error(cause)
            .hint(format!("declare `privileged: {is_privileged}`")));
    }
    // No file can declare a disk of the node as a mount, and it gives only its own files.
    let mut present = present.clone();
    present.binds.retain(|_, bind| !bind.source.starts_with("/dev/"));
    let afterwards = container.laid_over(&present, &Dropped::default()).access_to_node();
    match afterwards.difference(&container.access_to_node()).next().filter(|_| gets_agent) {
        Some(access) => Err(declared
            .place_of("imported")
            .error(format!("{name} has {access}, which is not declared"))
            .hint("declare that, as `fleetd import` does, or set `agent: false`")),
        None => Ok(()),
    }
}

/// What a rebuild in place takes from it, besides its system.
pub(super) fn losses_at_rebuild(spec: &VmSpec, dropped: &Dropped, settings: &Settings) -> Vec<Change> {
    changes(spec, dropped, settings, Impact::Live).into_iter().filter(|change| change.to == TAKEN_OUT).collect()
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

    /// For one that is rebuilt in place, which must not lose its system and then stop for lack of root.
    pub(super) fn check_access_to_rebuild(
        &self,
        declared: &DeclaredVm,
        applied: &VmSpec,
        settings: &Settings,
    ) -> Result<(), Diagnostic> {
        let node = settings.node.as_deref().unwrap_or_default();
        if applied.container.as_ref().is_some_and(|it| !it.id_map.is_empty()) && !self.root_shells.contains(node) {
            return Err(only_for_root(declared, "id_map", node));
        }
        self.check_access(declared, &declared.spec, &Dropped::default().between(applied, &declared.spec), settings)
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
