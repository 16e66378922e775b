//! `sysctl.*`, `kmod.*` and `mount.*`: each sets the running kernel, and the file that sets it at the next boot.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};

use super::file::Writing;
use super::plan::Plan;
use super::text::set_line;
use super::{Context, Finding, Task};
use crate::arguments::plain;
use crate::host::command::Command;
use crate::host::glob::expand;
use crate::host::mounts;

const MODULES_FILE: &str = "/etc/modules-load.d/fleetd.conf";

fn squeezed(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub(super) fn sysctl<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("kernel settings")?;
    let (name, value, mut plan) =
        (plain(task.name, "setting")?, squeezed(&task.arguments.required("value")?), Plan::default());
    // A slash in the name stands for a dot in the path, as in the name of a VLAN's interface.
    let path = match name.split('.').next().is_some_and(|first| first.contains('/')) {
        true => format!("/proc/sys/{name}"),
        false => {
            format!("/proc/sys/{}", name.split('.').map(|part| part.replace('/', ".")).collect::<Vec<_>>().join("/"))
        }
    };
    ensure!(!path.contains(".."), "`{name}` is not a kernel setting");
    let present = std::fs::read_to_string(&path).ok().map(|text| squeezed(&text));
    ensure!(
        present.is_some() || context.prediction.has_changes(),
        "the kernel has no setting {name}; is its module loaded?"
    );
    if present.as_ref() != Some(&value) {
        let value = value.clone();
        plan.describe(name, value.as_str()).then(move |_| {
            std::fs::write(path, &value).with_context(|| format!("the kernel refuses {name} = {value}"))
        });
    }
    // Salt's file would be read after ours, and undo it.
    let usual = ["/etc/sysctl.d/99-salt.conf"]
        .into_iter()
        .find(|file| Path::new(file).exists())
        .unwrap_or("/etc/sysctl.d/99-fleetd.conf");
    let setting =
        |line: &str| line.split_once('=').filter(|(key, _)| key.trim() == name).map(|(_, value)| squeezed(value));
    plan.edit(context, &task.arguments.text_or("config", usual), Writing::with_parents(), |old| {
        match old.lines().rev().find_map(setting) {
            Some(present) if present == value => Ok(old.into()),
            _ => set_line(old, |line| setting(line).is_some(), Some(format!("{name} = {value}"))),
        }
    })?;
    plan.about(format!("The kernel setting {name}"))
}

pub(super) fn module<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("kernel modules")?;
    let (is_wanted, mut plan) = (task.state.function == "kmod.present", Plan::default());
    let names =
        Some(task.arguments.texts("mods")).filter(|given| !given.is_empty()).unwrap_or_else(|| vec![task.name.into()]);
    let loaded = std::fs::read_to_string("/proc/modules").unwrap_or_default();
    for name in &names {
        let is_loaded = loaded.lines().any(|line| line.split(' ').next() == Some(&name.replace('-', "_")));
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
    let others = expand(context.host, "/etc/modules-load.d/*.conf").into_iter().filter(|_| !is_wanted);
    let files = others.chain(is_wanted.then(|| MODULES_FILE.into())).filter(|_| task.arguments.flag("persist", false));
    for file in files {
        let line = |name: &String| {
            if is_wanted {
                Some(name.clone())
            } else {
                task.arguments.flag("comment", true).then(|| format!("#{name}"))
            }
        };
        let change = |text: String, name: &String| match is_wanted || text.lines().any(|line| line.trim() == name) {
            true => set_line(&text, |present| present.trim() == name, line(name)),
            false => Ok(text),
        };
        plan.edit(context, &file, Writing::with_parents(), |old| names.iter().try_fold(old.into(), change))?;
    }
    plan.about(format!("The kernel module {}", names.join(", ")))
}

/// Sets the line of fstab whose field of this number is `key`, or removes it.
fn persist<'a>(
    context: &Context<'_>,
    task: &Task<'_>,
    field: usize,
    key: &str,
    fields: Option<[String; 6]>,
    plan: &mut Plan<'a>,
) -> Result<bool> {
    let fields = fields.map(|fields| fields.map(|field| mounts::escaped(&field)));
    let is_it = |line: &str| {
        !line.starts_with('#')
            && line
                .split_whitespace()
                .nth(field)
                .is_some_and(|present| Path::new(present) == Path::new(&mounts::escaped(key)))
    };
    plan.edit(context, &task.arguments.text_or("config", "/etc/fstab"), Writing::default(), |old| {
        let kept = old.lines().find(|line| fields.as_ref().is_some_and(|fields| line.split_whitespace().eq(fields)));
        set_line(old, is_it, kept.map(String::from).or(fields.as_ref().map(|fields| fields.join("\t"))))
    })
}

pub(super) fn mounted<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("mounts")?;
    let (name, arguments, mut plan) = (task.name, task.arguments, Plan::default());
    ensure!(name.starts_with('/'), "{name} is not an absolute path");
    let (device, kind) = (arguments.required("device")?, arguments.required("fstype")?);
    let options =
        Some(arguments.words("opts").join(",")).filter(|given| !given.is_empty()).unwrap_or("defaults".into());
    plain(&device, "device")?;
    if mounts::at(name).is_none() {
        super::file::existing(context, name, Default::default())?;
    }
    match mounts::at(name).filter(|_| arguments.flag("mount", true)) {
        Some(present) => {
            ensure!(
                present.is_of(&device, &kind, &options),
                "{name} has {} mounted on it; unmount that first",
                present.device
            );
            if !present.has_options(&options) {
                plan.describe("remount", options.as_str())
                    .run(Command::tool("mount", ["-o", &format!("remount,{options}"), name]));
            }
        }
        None if arguments.flag("mount", true) => {
            if !Path::new(name).exists() && !arguments.flag("mkmnt", false) {
                return Err(context.not_there(name).context("the mount point is missing; set `mkmnt: True`"));
            }
            if !Path::new(name).exists() {
                super::file::directory::create(context, name, Writing::with_parents(), &mut plan)?;
            }
            plan.describe("mount", true).run(Command::tool("mount", ["-t", &kind, "-o", &options, &device, name]));
        }
        None => {}
    }
    if arguments.flag("persist", true) {
        let fields =
            [device, name.into(), kind, options, arguments.text_or("dump", "0"), arguments.text_or("pass_num", "0")];
        persist(context, task, 1, name, Some(fields), &mut plan)?;
    }
    plan.about(format!("The mount {name}"))
}

pub(super) fn unmounted<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("mounts")?;
    let (name, mut plan) = (plain(task.name, "path")?, Plan::default());
    if mounts::at(name)
        .is_some_and(|present| task.arguments.text("device").is_none_or(|device| present.is_of(&device, "", "")))
    {
        plan.describe("umount", true).run(Command::tool("umount", [name]));
    }
    if task.arguments.flag("persist", false) {
        persist(context, task, 1, name, None, &mut plan)?;
    }
    plan.about(format!("The mount {name}"))
}

pub(super) fn swap<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("swap")?;
    let (name, mut plan) = (plain(task.name, "device")?, Plan::default());
    let active = std::fs::read_to_string("/proc/swaps").unwrap_or_default();
    if !active
        .lines()
        .filter_map(|line| line.split_whitespace().next())
        .any(|device| mounts::is_same_device(device, name))
    {
        plan.describe("swap", true).run(Command::tool("swapon", [name]));
    }
    if task.arguments.flag("persist", true) {
        persist(
            context,
            task,
            0,
            name,
            Some([name, "none", "swap", "defaults", "0", "0"].map(String::from)),
            &mut plan,
        )?;
    }
    plan.about(format!("The swap space {name}"))
}
