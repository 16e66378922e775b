//! `catalog.registered`, and the pruning of services that a full highstate no longer has.

use anyhow::{Result, ensure};
use fleetd_shared::limits;
use fleetd_shared::service::Service;
use fleetd_shared::state::State;
use serde_json::json;

use super::{Context, Finding, Outcome, Task, changes};
use crate::arguments::Arguments;
use crate::services::Registered;

pub(super) fn registered<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (service, checks) = Service::from_state(&task.state.name, &task.state.arguments)?;
    let id = service.id.clone();
    let mut registered = Registered::load(&context.host.data_dir)?;
    let old = registered.services.insert(id.clone(), service.clone());
    let has_new_checks = registered.checks.insert(id.clone(), checks.clone()).unwrap_or_default() != checks;
    if old.as_ref() == Some(&service) && !has_new_checks {
        return Ok(Finding::Correct(format!("Service {id} is registered")));
    }
    ensure!(registered.services.len() <= limits::SERVICES, "a machine can have {} services at most", limits::SERVICES);
    ensure!(
        registered.checks.values().flatten().count() <= limits::CHECKS,
        "a machine can have {} checks at most",
        limits::CHECKS
    );
    let shown =
        |service: &Service| service.port.map_or(service.name.clone(), |port| format!("{}:{port}", service.name));
    let predicted = match old {
        None => changes([("registered", shown(&service).into())]),
        Some(old) if old == service => changes([("checks", checks.iter().map(|check| &*check.initial.id).collect())]),
        Some(old) => changes([("old", json!(old)), ("new", json!(service))]),
    };
    Finding::differs(format!("Service {id} is set to be registered"), predicted, move |_, predicted| {
        registered.save()?;
        Outcome::changed(format!("Service {id} registered"), predicted)
    })
}

/// A service whose state is still declared stays, even if that state failed or was skipped this time.
pub(crate) fn prune(context: &Context<'_>, states: &[State]) -> Result<Finding<'static>> {
    let declared: Vec<String> = (states.iter().filter(|state| state.function == "catalog.registered"))
        .map(|state| Arguments(&state.arguments).text("id").unwrap_or_else(|| state.name.clone()))
        .collect();
    let mut registered = Registered::load(&context.host.data_dir)?;
    let gone: Vec<String> =
        registered.services.extract_if(.., |id, _| !declared.contains(id)).map(|(id, _)| id).collect();
    if gone.is_empty() {
        return Ok(Finding::Correct(String::new()));
    }
    registered.checks.retain(|id, _| !gone.contains(id));
    let forecast = "Services that no state declares are set to leave the catalog".into();
    Finding::differs(forecast, changes([("removed", gone.into())]), move |_, predicted| {
        registered.save()?;
        Outcome::changed("Services that no state declares left the catalog".into(), predicted)
    })
}
