//! `pkg.*`, `service.*`, `alternatives.*`, `environ.*` and `test.*`.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::Functions;
use crate::arguments::Arguments;
use crate::host::alternatives;
use crate::host::packages::Manager;
use crate::host::systemd::{self, Unit};

pub(super) const FUNCTIONS: Functions = &[
    ("alternatives.check_exists", |_, arguments| {
        Ok(alternatives::choices(&arguments.required("name")?)?.contains_key(&arguments.required("path")?).into())
    }),
    ("alternatives.check_installed", |_, arguments| {
        Ok((alternatives::current(&arguments.required("name")?) == arguments.text("path")).into())
    }),
    ("alternatives.show_current", |_, arguments| {
        Ok(alternatives::current(&arguments.required("name")?).map_or(false.into(), Value::from))
    }),
    ("environ.get", |_, arguments| Ok(environment(arguments))),
    ("pkg.latest_version", |_, arguments| newer_versions(arguments)),
    ("pkg.list_pkgs", |_, _| Ok(json!(Manager::detect()?.database()?.installed))),
    ("pkg.list_upgrades", |_, arguments| upgrades(arguments)),
    ("pkg.version", |_, arguments| versions(arguments)),
    ("service.available", |_, arguments| of_unit(arguments, |unit| unit.exists)),
    ("service.disabled", |_, arguments| of_unit(arguments, |unit| !unit.starts_at_boot())),
    ("service.enabled", |_, arguments| of_unit(arguments, Unit::starts_at_boot)),
    ("service.masked", |_, arguments| of_unit(arguments, |unit| unit.masked)),
    ("service.missing", |_, arguments| of_unit(arguments, |unit| !unit.exists)),
    ("service.status", |_, arguments| of_unit(arguments, |unit| unit.active)),
    ("test.echo", |_, arguments| Ok(arguments.get("text").cloned().into())),
    ("test.false", |_, _| Ok(false.into())),
    ("test.ping", |_, _| Ok(true.into())),
    ("test.sleep", |_, arguments| {
        crate::job::pause(Duration::from_secs(arguments.number("length")?.unwrap_or(0).into())).map(|()| true.into())
    }),
    ("test.true", |_, _| Ok(true.into())),
    ("test.version", |_, _| Ok(fleetd_shared::VERSION.into())),
];

fn environment(arguments: &Arguments<'_>) -> Value {
    let value = arguments.text("key").and_then(|name| std::env::var(name).ok());
    value.map(Value::from).or_else(|| arguments.get("default").cloned()).unwrap_or("".into())
}

fn of_unit(arguments: &Arguments<'_>, property: fn(&Unit) -> bool) -> Result<Value> {
    Ok(property(&systemd::inspect(&arguments.required("name")?)?).into())
}

/// One package's answer stands alone, and those of several are in a mapping.
fn for_each_name(arguments: &Arguments<'_>, answer: impl Fn(&String) -> Option<String>) -> Value {
    match &arguments.texts("names")[..] {
        [name] => answer(name).unwrap_or_default().into(),
        names => names.iter().map(|name| (name, answer(name).unwrap_or_default())).collect(),
    }
}

fn versions(arguments: &Arguments<'_>) -> Result<Value> {
    let installed = Manager::detect()?.database()?.installed;
    Ok(for_each_name(arguments, |name| installed.get(name).cloned()))
}

fn upgrades(arguments: &Arguments<'_>) -> Result<Value> {
    let manager = Manager::detect()?;
    if arguments.flag("refresh", true) {
        manager.refresh()?;
    }
    Ok(json!(manager.upgrades("dist-upgrade")?))
}

/// Empty for a package that is up to date.
fn newer_versions(arguments: &Arguments<'_>) -> Result<Value> {
    let manager = Manager::detect()?;
    if arguments.flag("refresh", false) {
        manager.refresh()?;
    }
    let (installed, offered) = (manager.database()?.installed, manager.candidates(&arguments.texts("names"), &[])?);
    let is_newer =
        |name: &String, offer: &str| installed.get(name).is_none_or(|own| manager.scheme().compare(offer, own).is_gt());
    Ok(for_each_name(arguments, |name| offered.get(name).filter(|offer| is_newer(name, offer)).cloned()))
}
