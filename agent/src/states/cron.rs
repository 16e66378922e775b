//! `cron.*`.

use anyhow::{Result, ensure};
use fleetd_shared::digest::random;

use super::file::diff;
use super::plan::Plan;
use super::text::crontab::{self, Entry};
use super::{Context, Finding, Task};
use crate::host::accounts;
use crate::host::command::Command;
use crate::states::prediction::Resource;

/// Each with the first and the number of the values that `random` picks from.
const FIELDS: [(&str, u8, u8); 5] =
    [("minute", 0, 60), ("hour", 0, 24), ("daymonth", 1, 28), ("month", 1, 12), ("dayweek", 0, 7)];

fn edit<'a>(
    context: &Context<'_>,
    task: &'a Task<'a>,
    change: impl FnOnce(&str) -> Result<String>,
) -> Result<Finding<'a>> {
    context.host.require_whole_machine("cron")?;
    let (user, mut plan) = (task.arguments.text_or("user", "root"), Plan::default());
    let one_line = ["identifier", "value", "special"]
        .into_iter()
        .chain(FIELDS.map(|(name, ..)| name))
        .filter_map(|name| task.arguments.text(name));
    ensure!(
        !task.name.trim().contains('\n') && one_line.into_iter().all(|text| !text.contains('\n')),
        "a crontab's entry must be one line"
    );
    let mut old = String::new();
    if accounts::user(&user)?.is_some() {
        let listed = Command::tool("crontab", ["-u", &user, "-l"]).run()?;
        ensure!(
            listed.code == 0 || listed.stderr.contains("no crontab"),
            "cannot read the crontab of {user}: {}",
            listed.stderr
        );
        old = super::text::ended(&listed.stdout);
    } else if task.state.function.ends_with("present") {
        context.missing(Resource::Account(&user), format!("the user {user} does not exist"))?;
    }
    let new = change(&old)?;
    if new != old {
        plan.describe("diff", diff(&old, &new)).run(Command::tool("crontab", ["-u", &user, "-"]).input(&new)?);
    }
    plan.about(format!("The crontab of {user}"))
}

pub(super) fn present<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (command, arguments) = (task.name.trim(), task.arguments);
    let field = |(name, first, count): (&str, u8, u8)| match arguments.text_or(name, "*") {
        text if text == "random" => (None, (first + random::<1>()[0] % count).to_string()),
        text => (Some(text), String::new()),
    };
    let entry = Entry {
        identifier: arguments.text_or("identifier", command),
        command: command.into(),
        comment: arguments.text("comment"),
        schedule: arguments
            .text("special")
            .map_or_else(|| FIELDS.map(field).into(), |special| vec![(Some(special), String::new())]),
        is_disabled: arguments.flag("commented", false),
    };
    edit(context, task, |old| crontab::set(old, &entry))
}

pub(super) fn absent<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    edit(context, task, |old| {
        crontab::remove(old, &task.arguments.text_or("identifier", task.name.trim()), task.name.trim())
    })
}

pub(super) fn variable<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let value = (task.state.function == "cron.env_present").then(|| task.arguments.text_or("value", ""));
    edit(context, task, |old| crontab::set_variable(old, task.name, value.as_deref()))
}
