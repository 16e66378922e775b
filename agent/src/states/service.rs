//! `service.*`.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Context, Finding, Outcome, Task, changes, container};
use crate::host::systemd::{self, Unit};
use crate::job;
use crate::states::prediction::Resource;

/// A verb of `systemctl` with its flags, and its past tense.
type Step = (&'static str, &'static str);

/// A unit can have both masks, and systemd then shows only the lasting one.
const UNMASK: [Step; 2] = [("unmask", "unmasked"), ("unmask --runtime", "unmasked")];

fn inspect(context: &Context<'_>, task: &Task<'_>) -> Result<Unit> {
    context.host.require_whole_machine("services")?;
    systemd::inspect(task.name)
}

fn require_usable(context: &Context<'_>, task: &Task<'_>, unit: &Unit) -> Result<()> {
    let name = task.name;
    let may_be_masked = task.arguments.flag("unmask", false) || context.prediction.has_changes();
    ensure!(
        !unit.masked || may_be_masked,
        "the service {name} is masked; add a service.unmasked state, or `unmask: True`"
    );
    if !unit.exists {
        context.missing(
            Resource::Unit(name),
            format!("the service {name} does not exist; install its package or unit file first"),
        )?;
    }
    Ok(())
}

/// A unit that a dry run only expects counts as disabled.
fn at_boot(unit: &Unit, wanted: Option<bool>) -> Option<Step> {
    match (wanted?, unit.enabled) {
        (true, Some(false)) => Some(("enable", "enabled")),
        (true, None) if !unit.exists || unit.masked => Some(("enable", "enabled")),
        (false, Some(true)) => Some(("disable", "disabled")),
        _ => None,
    }
}

pub(super) fn running<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (unit, arguments) = (inspect(context, task)?, task.arguments);
    require_usable(context, task, &unit)?;
    if unit.exists && !unit.active {
        container::check_service(context.host, task.name)?;
    }
    let start = match (unit.active, task.triggered) {
        (false, _) => Some(("start", "started")),
        (true, true) if arguments.flag("reload", false) && !arguments.flag("full_restart", false) => {
            Some(("reload", "reloaded"))
        }
        (true, true) => Some(("restart", "restarted")),
        (true, false) => None,
    };
    let [unmask, unmask_for_now] = UNMASK.map(|step| (unit.masked && arguments.flag("unmask", false)).then_some(step));
    let enable = arguments.optional_flag("enable");
    // A mask hides whether the unit is enabled.
    let disable = (unit.masked && enable == Some(false)).then_some(("disable", "disabled"));
    take(task, &unit, [unmask, unmask_for_now, at_boot(&unit, enable).or(disable), start], "running")
}

pub(super) fn dead<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let unit = inspect(context, task)?;
    let at_boot = at_boot(&unit, task.arguments.optional_flag("enable")).filter(|_| unit.exists);
    take(task, &unit, [(unit.active || unit.starting).then_some(("stop", "stopped")), at_boot], "dead")
}

pub(super) fn enabled<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let unit = inspect(context, task)?;
    require_usable(context, task, &unit)?;
    take(task, &unit, [at_boot(&unit, Some(true))], "enabled")
}

pub(super) fn disabled<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let unit = inspect(context, task)?;
    take(task, &unit, [at_boot(&unit, Some(false))], "disabled")
}

pub(super) fn masked<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (unit, is_for_now) = (inspect(context, task)?, task.arguments.flag("runtime", false));
    let is_enough = unit.masked && (is_for_now || !unit.masked_for_now);
    let verb = if is_for_now { "mask --runtime" } else { "mask" };
    take(task, &unit, [(!is_enough).then_some((verb, "masked"))], "masked")
}

pub(super) fn unmasked<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (unit, [for_good, for_now]) = (inspect(context, task)?, UNMASK);
    let steps = match task.arguments.flag("runtime", false) {
        true => [None, unit.masked_for_now.then_some(for_now)],
        false => [for_good, for_now].map(|step| unit.masked.then_some(step)),
    };
    take(task, &unit, steps, "unmasked")
}

fn take<'a, const N: usize>(
    task: &'a Task<'a>,
    unit: &Unit,
    steps: [Option<Step>; N],
    goal: &'static str,
) -> Result<Finding<'a>> {
    let (name, steps, is_stale) = (task.name, Vec::from_iter(steps.into_iter().flatten()), unit.stale);
    if steps.is_empty() {
        return Ok(Finding::Correct(format!("The service {name} is already {goal}")));
    }
    let mut done: Vec<&str> = steps.iter().map(|(_, done)| *done).collect();
    done.dedup();
    let (done, has_failed) = (done.join(" and "), unit.failed);
    Finding::differs(
        format!("Service {name} is set to be {done}"),
        changes([(name, true.into())]),
        move |_, predicted| {
            if is_stale {
                systemd::reload_units()?;
            }
            // A unit that has crashed often refuses to start, even if the cause is gone. A reload may have cleared that.
            if has_failed && goal == "running" && !is_stale {
                systemd::act("reset-failed", name)?;
            }
            let waits = !task.arguments.flag("no_block", false);
            steps.iter().try_for_each(|(verb, _)| {
                systemd::act(&format!("{verb}{}", if waits { "" } else { " --no-block" }), name)
            })?;
            job::pause(Duration::from_secs(task.arguments.number("init_delay")?.unwrap_or(0).into()))?;
            if goal == "running" && waits && !systemd::inspect(name)?.active {
                return Err(systemd::with_journal(name, &format!("the service {name} stopped as soon as it started")));
            }
            Outcome::changed(format!("Service {name} has been {done}"), predicted)
        },
    )
}
