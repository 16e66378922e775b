//! `user.present`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use fleetd_shared::JsonMap;
use nix::unistd::{Gid, User};

use super::{Context, Finding, Outcome, Task};
use crate::host::accounts;
use crate::host::command::Command;
use crate::host::files::{self, Attributes, Walk};

pub(super) fn present<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("users")?;
    let (name, arguments) = (task.state.name.as_str(), &task.arguments);
    accounts::check_name(name)?;
    let existing = User::from_name(name)?;

    let gid = arguments
        .text("gid")
        .map(|group| known_gid(context, &group).map(|gid| gid.map_or(group, |gid| gid.to_string())));
    let have = |field: fn(&User) -> String| existing.as_ref().map(field);
    // The state's argument, the flag of useradd and usermod, what is wanted, and what is there.
    let fields = [
        ("uid", "--uid", arguments.text("uid"), have(|user| user.uid.to_string())),
        ("gid", "--gid", gid.transpose()?, have(|user| user.gid.to_string())),
        ("home", "-d", arguments.text("home"), have(|user| user.dir.display().to_string())),
        ("shell", "--shell", arguments.text("shell"), have(|user| user.shell.display().to_string())),
        (
            "fullname",
            "--comment",
            arguments.text("fullname"),
            have(|user| user.gecos.to_string_lossy().trim_end_matches(',').into()),
        ),
    ];
    let mut predicted = JsonMap::new();
    let mut flags = Vec::new();
    for (field, flag, wanted, present) in fields {
        let Some(wanted) = wanted.filter(|wanted| Some(wanted) != present.as_ref()) else { continue };
        if let (Some(present), "uid" | "gid") = (present, field) {
            ensure!(
                arguments.flag(&format!("allow_{field}_change"), false),
                "changing the {field} of {name} from {present} to {wanted} would orphan files; set `allow_{field}_change: True` to do it"
            );
        }
        predicted.insert(field.into(), wanted.as_str().into());
        flags.extend([flag.to_owned(), wanted]);
    }
    if let Some(groups) = changed_groups(context, task, existing.as_ref())? {
        flags.extend(["--groups".to_owned(), groups.join(",")]);
        predicted.insert("groups".into(), groups.into());
    }

    let (program, done) = if existing.is_some() { ("usermod", "updated") } else { ("useradd", "created") };
    if existing.is_none() {
        predicted.insert("name".into(), name.into());
        flags.push(if arguments.flag("createhome", true) { "--create-home" } else { "--no-create-home" }.into());
        flags.extend(arguments.flag("system", false).then(|| "--system".into()));
        // useradd refuses to make the user's own group when a group.present state has made it already.
        if arguments.get("gid").is_none() && accounts::gid(name)?.is_some() {
            flags.extend(["--gid".into(), name.into()]);
        }
    }
    let is_missing =
        |home: &String| existing.is_some() && arguments.flag("createhome", true) && !Path::new(home).exists();
    let missing_home = arguments.text("home").filter(is_missing);
    predicted.extend(missing_home.clone().map(|home| ("homeDoesNotExist".into(), home.into())));
    if predicted.is_empty() {
        return Ok(Finding::Correct(format!("User {name} is present and up to date")));
    }
    Finding::differs(format!("User {name} is set to be {done}"), predicted, move |context, predicted| {
        if !flags.is_empty() {
            Command::tool(program, flags).args([name]).check()?;
        }
        if let Some((home, user)) = missing_home.zip(User::from_name(name)?) {
            let walk = Walk { parents: Some(Attributes::default()), ..Walk::default() };
            let own = Attributes { uid: Some(user.uid.as_raw()), gid: Some(user.gid.as_raw()), mode: Some(0o700) };
            files::find(context.host.root(), Path::new(&home), walk)?
                .map_or(Ok(()), |spot| spot.create_directory(own))?;
        }
        Outcome::changed(format!("User {name} {done}"), predicted)
    })
}

fn known_gid(context: &Context<'_>, group: &str) -> Result<Option<u32>> {
    accounts::check_name(group)?;
    let gid = accounts::gid(group)?;
    if gid.is_none() {
        context.missing(format!("the group {group} does not exist; add a group.present state before this one"))?;
    }
    Ok(gid)
}

/// The user's further groups, if they are to change. Without `groups` or `optional_groups` they are left alone.
fn changed_groups(context: &Context<'_>, task: &Task<'_>, user: Option<&User>) -> Result<Option<Vec<String>>> {
    let arguments = &task.arguments;
    if arguments.get("groups").is_none() && arguments.get("optional_groups").is_none() {
        return Ok(None);
    }
    let present = user.map(accounts::extra_groups).transpose()?.unwrap_or_default();
    let mut wanted = if arguments.flag("remove_groups", true) { BTreeSet::new() } else { present.clone() };
    for group in arguments.texts("groups") {
        let name = known_gid(context, &group)?.map(Gid::from_raw).map(accounts::group_name).transpose()?.flatten();
        wanted.insert(name.unwrap_or(group));
    }
    for group in arguments.texts("optional_groups") {
        wanted.extend(accounts::gid(&group)?.map(|_| group));
    }
    if let Some(primary) = user.map(|user| accounts::group_name(user.gid)).transpose()?.flatten() {
        wanted.remove(&primary);
    }
    Ok((wanted != present).then(|| wanted.into_iter().collect()))
}
