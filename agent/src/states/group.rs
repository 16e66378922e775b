//! `group.*`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use fleetd_shared::JsonMap;
use nix::unistd::Group;

use super::plan::Plan;
use super::{Context, Finding, Outcome, Task};
use crate::host::accounts;
use crate::host::command::Command;
use crate::states::prediction::Resource;

pub(super) fn present<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("groups")?;
    let (name, arguments) = (task.name, &task.arguments);
    accounts::check_name(name)?;
    let existing = Group::from_name(name)?;
    let gid = arguments.number("gid")?.filter(|gid| existing.as_ref().is_none_or(|group| group.gid.as_raw() != *gid));
    let gid_flag = gid.map(|gid| format!("--gid={gid}"));

    let mut predicted = JsonMap::new();
    let mut commands = Vec::new();
    if existing.is_none() {
        predicted.insert("name".into(), name.into());
        let system = arguments.flag("system", false).then_some("--system");
        commands.push(Command::tool("groupadd", gid_flag).args(system).args([name]));
    } else if gid.is_some() {
        commands.push(Command::tool("groupmod", gid_flag).args([name]));
    }
    predicted.extend(gid.map(|gid| ("gid".into(), gid.into())));

    let present: BTreeSet<String> = existing.into_iter().flat_map(|group| group.mem).collect();
    let (added, removed) = (arguments.texts("addusers"), arguments.texts("delusers"));
    let members: BTreeSet<String> = if arguments.get("members").is_some() {
        ensure!(added.is_empty() && removed.is_empty(), "use either `members`, or `addusers` and `delusers`");
        arguments.texts("members").into_iter().collect()
    } else {
        present.iter().cloned().chain(added).filter(|member| !removed.contains(member)).collect()
    };
    for member in members.difference(&present) {
        accounts::check_name(member)?;
        if accounts::user(member)?.is_none() {
            context.missing(
                Resource::Account(member),
                format!("the user {member} does not exist; add a user.present state before this one"),
            )?;
        }
    }
    if members != present {
        let members = Vec::from_iter(members);
        commands.push(Command::tool("gpasswd", ["--members", &members.join(","), name]));
        predicted.insert("members".into(), members.into());
    }

    if commands.is_empty() {
        return Ok(Finding::Correct(format!("Group {name} is present and up to date")));
    }
    Finding::differs(format!("Group {name} is set to be changed"), predicted, move |_, predicted| {
        commands.into_iter().try_for_each(|command| command.check().map(drop))?;
        Outcome::changed(format!("Group {name} updated"), predicted)
    })
}

pub(super) fn absent<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("groups")?;
    let (name, mut plan) = (task.name, Plan::default());
    accounts::check_name(name)?;
    if Group::from_name(name)?.is_some() {
        plan.describe(name, "removed").run(Command::tool("groupdel", [name]));
    }
    plan.about(format!("The group {name}"))
}
