//! `service.running`.

use anyhow::{Result, ensure};

use super::{Context, Finding, Outcome, Task, changes};
use crate::host::systemd;

pub(super) fn running<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("services")?;
    let name = &task.state.name;
    let unit = systemd::inspect(name)?;
    ensure!(!unit.masked, "the service {name} is masked; run `systemctl unmask {name}`");
    if !unit.exists {
        context.missing(format!("the service {name} does not exist; install its package or unit file first"))?;
    }

    let mut steps = Vec::new();
    match (task.arguments.get("enable").and_then(serde_json::Value::as_bool), unit.enabled) {
        (Some(true), Some(false)) => steps.push(("enable", "enabled")),
        (Some(false), Some(true)) => steps.push(("disable", "disabled")),
        _ => {}
    }
    if !unit.active {
        steps.push(("start", "started"));
    } else if task.triggered {
        steps.push(if task.arguments.flag("reload", false) {
            ("reload", "reloaded")
        } else {
            ("restart", "restarted")
        });
    }
    if steps.is_empty() {
        return Ok(Finding::Correct(format!("The service {name} is already running")));
    }

    let done = steps.iter().map(|(_, done)| *done).collect::<Vec<_>>().join(" and ");
    Finding::differs(
        format!("Service {name} is set to be {done}"),
        changes([(name, true.into())]),
        move |_, predicted| {
            if unit.stale {
                systemd::reload_units()?;
            }
            steps.iter().try_for_each(|(verb, _)| systemd::act(verb, name))?;
            if !systemd::inspect(name)?.active {
                return Err(systemd::with_journal(name, &format!("the service {name} stopped as soon as it started")));
            }
            Outcome::changed(format!("Service {name} has been {done}"), predicted)
        },
    )
}
