//! `pkg.installed`.

use anyhow::{Context as _, Result, bail, ensure};
use fleetd_shared::JsonMap;
use fleetd_shared::state::scalar_text;
use serde_json::{Value, json};

use super::{Context, Finding, Outcome, Task};
use crate::host::packages::{Installed, Manager, Wanted};

pub(super) fn installed<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("packages")?;
    let manager = Manager::detect()?;
    let before = context.packages.take().map_or_else(|| manager.installed(), Ok)?;
    let missing = missing_of(manager, wanted(task)?, context.packages.insert(before))?;
    if missing.is_empty() {
        return Ok(Finding::Correct("All specified packages are already installed".into()));
    }

    let names = names_of(&missing);
    let predicted = missing.iter().map(|package| {
        (package.name.clone(), json!({"old": "", "new": package.version.as_deref().unwrap_or("installed")}))
    });
    let forecast = format!("The following packages would be installed/updated: {names}");
    Finding::differs(forecast, predicted.collect(), move |context, _| {
        let mut refreshed = Ok(());
        if task.arguments.flag("refresh", !context.package_lists_are_fresh) {
            refreshed = manager.refresh();
            context.package_lists_are_fresh = refreshed.is_ok();
        }
        let before = context.packages.take().unwrap_or_default();
        // One unreachable repository should not stop an install from the others, but it may explain a failure.
        let installed = manager.install(&missing, task.arguments.flag("install_recommends", true));
        if let (Err(error), Err(cause)) = (&installed, refreshed) {
            bail!("{error}\nBefore that, {cause}");
        }
        installed?;
        let after = context.packages.insert(manager.installed()?);
        let still_missing = missing_of(manager, missing, after)?;
        ensure!(
            still_missing.is_empty(),
            "the package manager succeeded, but did not install {}",
            names_of(&still_missing)
        );
        Outcome::changed(format!("The following packages were installed/updated: {names}"), differences(&before, after))
    })
}

fn wanted(task: &Task<'_>) -> Result<Vec<Wanted>> {
    let Some(pkgs) = task.arguments.get("pkgs") else {
        return Ok(vec![Wanted::new(task.state.name.clone(), task.arguments.text("version"))?]);
    };
    ensure!(
        task.arguments.get("version").is_none(),
        "`version` cannot go with `pkgs`; write `name: version` in the list"
    );
    const SHAPE: &str = "`pkgs` must be a list of names, or of `name: version`";
    let mut wanted = Vec::new();
    for item in pkgs.as_array().context(SHAPE)? {
        match item {
            Value::Object(pinned) => {
                for (name, version) in pinned {
                    wanted.push(Wanted::new(name.clone(), scalar_text(version))?);
                }
            }
            name => wanted.push(Wanted::new(scalar_text(name).context(SHAPE)?, None)?),
        }
    }
    Ok(wanted)
}

fn missing_of(manager: Manager, wanted: Vec<Wanted>, installed: &Installed) -> Result<Vec<Wanted>> {
    let mut missing = Vec::new();
    for package in wanted.into_iter().filter(|package| !package.is_among(installed)) {
        if package.version.is_some() || !manager.is_provided(&package.name)? {
            missing.push(package);
        }
    }
    Ok(missing)
}

fn names_of(packages: &[Wanted]) -> String {
    packages.iter().map(|package| package.name.as_str()).collect::<Vec<_>>().join(", ")
}

fn differences(before: &Installed, after: &Installed) -> JsonMap {
    let changed = after.keys().chain(before.keys()).filter(|name| before.get(*name) != after.get(*name));
    let version = |packages: &Installed, name: &String| packages.get(name).cloned().unwrap_or_default();
    changed.map(|name| (name.clone(), json!({"old": version(before, name), "new": version(after, name)}))).collect()
}
