//! `mount.mounted` and `mount.unmounted`: each sets the live mount, and the line of fstab for the next boot.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};

use super::file::{Writing, directory, existing};
use super::note::Note;
use super::plan::Plan;
use super::{Context, Finding, Task, container, fstab};
use crate::arguments::plain;
use crate::host::boot;
use crate::host::command::Command;
use crate::host::mount_options::Options;
use crate::host::mounts::{self, Mount};

/// Their options are agreed with a server or a program, once.
const KINDS_WITHOUT_REMOUNT: [&str; 4] = ["nfs", "cifs", "smb", "fuse"];

/// The kernel shows options in its own words, so the state notes what it last mounted with.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Mounting {
    device: String,
    kind: String,
    options: String,
    /// A later boot has mounted what fstab says.
    boot: Option<String>,
}

impl Mounting {
    fn command(&self, point: &str) -> Command {
        Command::tool("mount", ["-t", &self.kind, "-o", &self.options, &self.device, point])
    }
}

pub(super) fn mounted<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("mounts")?;
    let (name, arguments, mut plan) = (task.name, task.arguments, Plan::default());
    ensure!(name.starts_with('/'), "{name} is not an absolute path");
    let (device, kind) = (arguments.required("device")?, arguments.required("fstype")?);
    let options =
        Some(arguments.words("opts").join(",")).filter(|given| !given.is_empty()).unwrap_or("defaults".into());
    plain(&device, "device")?;
    let wanted = Mounting { device, kind, options, boot: boot::id() };
    let (note, present) = (Note::<Mounting>::new(context, "mount", &[name]), mounts::at(name));
    if present.is_none() {
        existing(context, name, Default::default())?;
    }
    let [dump, pass] = ["dump", "pass_num"].map(|argument| arguments.text_or(argument, "0"));
    let fields = [wanted.device.clone(), name.into(), wanted.kind.clone(), wanted.options.clone(), dump, pass];
    let fields = arguments.flag("persist", true).then_some(fields);
    let last = match note.read()?.filter(|last| last.boot == wanted.boot) {
        Some(last) => Some(last),
        None => fstab::line_of(context, task)?.map(|[device, _, kind, options, ..]| Mounting {
            device,
            kind,
            options,
            boot: wanted.boot.clone(),
        }),
    };

    // The kernel judges the options before fstab gets them, since a bad line there can stop a boot.
    let mut last_step = None;
    match present {
        _ if !arguments.flag("mount", true) => {}
        None => mount_anew(context, task, &wanted, &mut plan)?,
        Some(present) if !is_right_source(&present, &wanted) => {
            let is_own = last.as_ref().is_some_and(|last| is_right_source(&present, last));
            ensure!(
                present.kind != "tmpfs" && (is_own || present.is_indirect(&wanted.options)) || is_bind(&wanted, &last),
                "{name} has {} mounted on it; unmount that first",
                present.device
            );
            let (wanted, last) = (wanted.clone(), last.clone());
            plan.describe("device", wanted.device.as_str()).then(move |_| mount_again(name, &wanted, last.as_ref()));
        }
        Some(present) => last_step = change_options(name, &present, &wanted, last.clone(), &mut plan),
    }
    fstab::keep_mount(context, task, fields, &mut plan)?;
    if let Some(step) = last_step {
        plan.then(move |_| step());
    }
    match (arguments.flag("mount", true), plan.is_empty()) {
        (true, true) => note.write(&wanted)?,
        (true, false) => {
            // Until the end it says what is live, which fstab may no longer do.
            last.iter().try_for_each(|last| note.write(last))?;
            plan.then(move |_| note.write(&wanted));
        }
        (false, _) => last.iter().try_for_each(|last| note.write(last))?,
    }
    plan.about(format!("The mount {name}"))
}

fn is_right_source(present: &Mount, mounting: &Mounting) -> bool {
    present.is_of(&mounting.device, &mounting.kind, &mounting.options)
}

/// Unmounting a bind mount loses nothing, even if its folder is on a tmpfs.
fn is_bind(wanted: &Mounting, last: &Option<Mounting>) -> bool {
    last.as_ref().is_some_and(|last| Options(&last.options).is_bind()) && Options(&wanted.options).is_bind()
}

fn mount_anew<'a>(context: &mut Context<'_>, task: &'a Task<'a>, wanted: &Mounting, plan: &mut Plan<'a>) -> Result<()> {
    let name = task.name;
    container::check_mount(context.host, &wanted.kind, &wanted.options)?;
    if !Path::new(name).exists() {
        if !task.arguments.flag("mkmnt", false) {
            return Err(context.not_there(name).context("the mount point is missing; set `mkmnt: True`"));
        }
        directory::create(context, name, Writing::with_parents(), plan)?;
    }
    plan.describe("mount", true).run(wanted.command(name));
    Ok(())
}

/// If the new mount fails, the former one comes back.
fn mount_again(point: &str, wanted: &Mounting, last: Option<&Mounting>) -> Result<()> {
    // The kernel takes that for a request to make it read-only.
    ensure!(Path::new(point).canonicalize()? != Path::new("/"), "the root file system needs a reboot for this change");
    let unmounted = Command::tool("umount", [point]).check();
    unmounted.with_context(|| format!("{point} must be mounted anew for this change; stop what uses it"))?;
    let mounted = wanted.command(point).uninterrupted().check();
    if let Some(last) = last.filter(|_| mounted.is_err()) {
        last.command(point).uninterrupted().run()?;
    }
    mounted.map(drop)
}

/// Returns a step for after the change to fstab, so that a reboot puts right a mount that is in use.
fn change_options<'a>(
    point: &'a str,
    present: &Mount,
    wanted: &Mounting,
    last: Option<Mounting>,
    plan: &mut Plan<'a>,
) -> Option<impl FnOnce() -> Result<()> + use<'a>> {
    let (options, former) = (Options(&wanted.options), Options(last.as_ref().map_or("", |last| &last.options)));
    let switches = options.switches(&present.given_switches(&wanted.device, options));
    let is_fixed = KINDS_WITHOUT_REMOUNT.iter().any(|kind| present.kind.starts_with(kind));
    let has_other_settings = options.settings() != former.settings() && (last.is_some() || !is_fixed);
    if present.has_switches(&switches) && !has_other_settings {
        return None;
    }
    plan.describe("remount", wanted.options.as_str());
    // What the kernel now shows for the settings that change. A remount leaves many of them as they are.
    let (settings, former_settings) = (options.settings(), former.settings());
    let shown = settings.symmetric_difference(&former_settings).filter_map(|setting| present.shown_for(setting));
    let outdated: Vec<String> = shown.filter(|it| last.is_some() && !settings.contains(it)).map(String::from).collect();
    let is_tmpfs = present.kind == "tmpfs" && !options.is_bind();
    let wanted = wanted.clone();
    // These belong to the file system, which `remount,bind` does not reach.
    let changes_file_system = (present.shows("ro") && switches.contains(&"rw"))
        || ["sync", "lazytime"].iter().any(|on| present.shows(on) != switches.contains(on));
    if is_fixed && (has_other_settings || changes_file_system) {
        let (wanted, last) = (wanted.clone(), last.clone());
        plan.then(move |_| mount_again(point, &wanted, last.as_ref()));
    } else {
        let mut words = vec![if options.is_bind() || is_fixed { "remount,bind" } else { "remount" }];
        words.extend((is_tmpfs && former.value("size").is_some()).then_some("size=50%"));
        words.extend(settings.iter().copied().filter(|_| !is_fixed));
        words.extend(switches);
        // With both the device and the folder, mount adds nothing from fstab.
        plan.run(Command::tool("mount", ["-o", &words.join(","), &wanted.device, point]));
    }
    let former = former.0.to_owned();
    Some(move || {
        if is_tmpfs {
            return set_top_folder(point, Options(&wanted.options), Options(&former));
        }
        let is_stale = mounts::at(point).is_some_and(|mount| outdated.iter().any(|it| mount.shows(it)));
        if is_stale && !is_fixed { mount_again(point, &wanted, last.as_ref()) } else { Ok(()) }
    })
}

/// A remount ignores these settings of a tmpfs, and unmounting it would lose its files.
fn set_top_folder(point: &str, options: Options<'_>, former: Options<'_>) -> Result<()> {
    let changed = |name: &str, usual: &str, base: u32| {
        let value = (options.value(name) != former.value(name)).then(|| options.value(name).unwrap_or(usual))?;
        u32::from_str_radix(value, base).ok()
    };
    chown(point, changed("uid", "0", 10), changed("gid", "0", 10))?;
    if let Some(mode) = changed("mode", "1777", 8) {
        std::fs::set_permissions(point, Permissions::from_mode(mode))?;
    }
    Ok(())
}

pub(super) fn unmounted<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("mounts")?;
    let (name, mut plan) = (plain(task.name, "path")?, Plan::default());
    if mounts::at(name).is_some_and(|present| {
        task.arguments
            .text("device")
            .is_none_or(|device| present.is_of(&device, "", "") || present.is_of(&device, "", "bind"))
    }) {
        plan.describe("umount", true).run(Command::tool("umount", [name]));
    }
    if task.arguments.flag("persist", false) {
        fstab::remove_mount(context, task, &mut plan)?;
    }
    plan.about(format!("The mount {name}"))
}
