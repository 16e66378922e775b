//! `kmod.*` and `mount.swap`: each sets the running kernel, and the file that sets it at the next boot.

use std::path::Path;

use anyhow::{Result, ensure};

use super::file::{Writing, existing};
use super::ownership::{Entry, Ownership};
use super::plan::Plan;
use super::text::{set_line, with_lines};
use super::{Context, Finding, Task, container, fstab};
use crate::arguments::plain;
use crate::host::command::Command;
use crate::host::glob::expand;
use crate::host::mounts;

pub(super) const MODULES_FILE: &str = "/etc/modules-load.d/fleetd.conf";

pub(super) fn module<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("kernel modules")?;
    let (is_wanted, mut plan) = (task.state.function == "kmod.present", Plan::default());
    let names =
        Some(task.arguments.texts("mods")).filter(|given| !given.is_empty()).unwrap_or_else(|| vec![task.name.into()]);
    if context.host.container().is_some() {
        return modules_of_host(&names, is_wanted);
    }
    for name in &names {
        let is_loaded = is_loaded(name);
        let is_built_in = || {
            Ok::<_, anyhow::Error>(
                Command::tool("modprobe", ["--show-depends", plain(name, "module")?]).check()?.starts_with("builtin"),
            )
        };
        if is_wanted && !is_loaded && !is_built_in()? {
            plan.describe(name, "loaded").run(Command::tool("modprobe", [name]));
        } else if !is_wanted && is_loaded {
            plan.describe(name, "removed").run(Command::tool("modprobe", ["--remove", name]));
        }
    }
    if is_wanted {
        load_at_boot(context, task, &names, &mut plan)?;
    } else if task.arguments.flag("persist", false) {
        stop_loading_at_boot(context, task, &names, &mut plan)?;
    }
    plan.about(format!("The kernel module {}", names.join(", ")))
}

fn is_loaded(name: &str) -> bool {
    let loaded = std::fs::read_to_string("/proc/modules").unwrap_or_default();
    loaded.lines().any(|line| line.split(' ').next() == Some(&name.replace('-', "_")))
}

/// A container can only look. Its own files load nothing, so they stay as they are.
fn modules_of_host(names: &[String], is_wanted: bool) -> Result<Finding<'static>> {
    for name in names {
        if is_wanted {
            // A container has no list of the modules that are built into the kernel, but most of them show here.
            let is_built_in = Path::new("/sys/module").join(plain(name, "module")?.replace('-', "_")).exists();
            ensure!(
                is_loaded(name) || is_built_in,
                "a container cannot load the module {name}, since it runs on its host's kernel; load it on the node"
            );
        } else {
            ensure!(
                !is_loaded(name),
                "a container cannot remove the module {name}, since it runs on its host's kernel; remove it on the node"
            );
        }
    }
    Ok(Finding::Correct(format!("The kernel module {} is in the correct state on the host", names.join(", "))))
}

/// modprobe takes `-` and `_` for the same.
fn names_module(line: &str, name: &str) -> bool {
    line.trim().replace('-', "_") == name.replace('-', "_")
}

pub(super) fn load_at_boot(
    context: &Context<'_>,
    task: &Task<'_>,
    names: &[String],
    plan: &mut Plan<'_>,
) -> Result<()> {
    let names = if task.arguments.flag("persist", false) { names } else { &[] };
    let add = |lines: &mut Vec<String>| {
        for name in names {
            if !lines.iter().any(|line| names_module(line, name)) {
                lines.push(name.clone());
            }
        }
        Ok(())
    };
    let ownership = Ownership::declare(context, task, names.iter().map(|name| Entry::new(MODULES_FILE, name)))?;
    ownership.edit(
        context,
        plan,
        (MODULES_FILE, Writing::with_parents()),
        |old| with_lines(old, add),
        |old, name| set_line(old, |line| names_module(line, name), None),
    )
}

pub(super) fn stop_loading_at_boot(
    context: &Context<'_>,
    task: &Task<'_>,
    names: &[String],
    plan: &mut Plan<'_>,
) -> Result<()> {
    let is_named = |line: &str| names.iter().any(|name| names_module(line, name));
    let change = |lines: &mut Vec<String>| {
        if task.arguments.flag("comment", true) {
            lines.iter_mut().filter(|line| is_named(line)).for_each(|line| line.insert(0, '#'));
        } else {
            lines.retain(|line| !is_named(line));
        }
        Ok(())
    };
    for file in expand(context.host, "/etc/modules-load.d/*.conf") {
        // A link to /dev/null masks a package's file.
        if existing(context, &file, Default::default())?.is_some_and(|(_, found)| found.is_file()) {
            plan.edit(context, &file, Writing::default(), |old| with_lines(old, change))?;
        }
    }
    Ok(())
}

pub(super) fn swap<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("swap")?;
    container::check_swap(context.host)?;
    let (name, mut plan) = (plain(task.name, "device")?, Plan::default());
    let active = std::fs::read_to_string("/proc/swaps").unwrap_or_default();
    if !active
        .lines()
        .filter_map(|line| line.split_whitespace().next())
        .any(|device| mounts::is_same_device(device, name))
    {
        plan.describe("swap", true).run(Command::tool("swapon", [name]));
    }
    fstab::keep_swap(context, task, &mut plan)?;
    plan.about(format!("The swap space {name}"))
}
