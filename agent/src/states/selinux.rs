//! `selinux.*`.

use anyhow::{Context as _, Result};
use serde_json::json;

use super::plan::Plan;
use super::{Context, Finding, Task, container, listed};
use crate::arguments::plain;
use crate::host::command::Command;

/// The letters of `filetype`, as `semanage` lists them.
const FILE_TYPES: &[(&str, &str)] = &[
    ("a", "all files"),
    ("f", "regular file"),
    ("d", "directory"),
    ("c", "character device"),
    ("b", "block device"),
    ("s", "socket"),
    ("l", "symbolic link"),
    ("p", "named pipe"),
];

pub(super) fn policy_present<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("SELinux")?;
    container::check_selinux(context.host)?;
    let (name, arguments, mut plan) = (plain(task.name, "pattern")?, task.arguments, Plan::default());
    let (letter, kind) = (arguments.text_or("filetype", "a"), arguments.required("sel_type")?);
    let (_, files) = FILE_TYPES
        .iter()
        .find(|(known, _)| *known == letter)
        .context("`filetype` must be one of a, f, d, c, b, s, l and p")?;
    let listing = Command::tool("semanage", ["fcontext", "--list", "--noheading"]).check()?;
    let label =
        |line: &'_ str| Some(line.strip_prefix(name)?.strip_prefix(' ')?.trim().strip_prefix(files)?.trim().to_owned());
    let present = listing.lines().rev().find_map(label);
    let wanted = [arguments.text("sel_user"), None, Some(kind.clone()), arguments.text("sel_level")];
    let is_right = |label: &String| {
        label.splitn(4, ':').zip(&wanted).all(|(part, wanted)| wanted.as_ref().is_none_or(|wanted| wanted == part))
    };
    if !present.as_ref().is_some_and(is_right) {
        let semanage = Command::tool(
            "semanage",
            ["fcontext", if present.is_some() { "--modify" } else { "--add" }, "--ftype", &letter, "--type", &kind],
        );
        let semanage =
            semanage.args(arguments.options("sel_user", "--seuser")).args(arguments.options("sel_level", "--range"));
        plan.describe(name, json!({"old": present, "new": kind})).run(semanage.args([name]));
    }
    plan.about(format!("The SELinux policy for {name}"))
}

pub(super) fn policy_applied<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("SELinux")?;
    container::check_selinux(context.host)?;
    let (name, mut plan) = (plain(task.name, "path")?, Plan::default());
    let restorecon =
        || Command::tool("restorecon", task.arguments.flag("recursive", false).then_some("-R")).args(["-F", "-v"]);
    let wrong: Vec<String> = restorecon().args(["-n", name]).check()?.lines().map(String::from).collect();
    if !wrong.is_empty() {
        plan.describe("labels", listed(wrong)).run(restorecon().args([name]));
    }
    plan.about(format!("The SELinux label of {name}"))
}

pub(super) fn boolean<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("SELinux")?;
    container::check_selinux(context.host)?;
    let (name, persists, mut plan) =
        (plain(task.name, "boolean")?, task.arguments.flag("persist", false), Plan::default());
    let wanted = if task.arguments.optional_flag("value").context("`value` must be on or off")? { "on" } else { "off" };
    // A line is like `name (now , at boot) description`.
    let listing = Command::tool("semanage", ["boolean", "--list", "--noheading"]).check()?;
    let values = listing
        .lines()
        .find_map(|line| line.strip_prefix(name)?.trim_start().strip_prefix('(')?.split(')').next()?.split_once(','));
    let (now, at_boot) = values
        .map(|(now, at_boot)| (now.trim(), at_boot.trim()))
        .with_context(|| format!("SELinux has no boolean {name}"))?;
    if now != wanted || (persists && at_boot != wanted) {
        let set = match persists {
            true => Command::tool("semanage", ["boolean", "--modify", &format!("--{wanted}"), name]),
            false => Command::tool("setsebool", [name, wanted]),
        };
        plan.describe(name, json!({"old": now, "new": wanted})).run(set);
    }
    plan.about(format!("The SELinux boolean {name}"))
}
