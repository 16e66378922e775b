//! The functions that change the machine's own grains, and `saltutil`'s refreshes.

use anyhow::{Context, Result, ensure};
use fleetd_shared::JsonMap;
use serde_json::{Value, json};

use super::Functions;
use crate::arguments::Arguments;
use crate::grains::edit_own;
use crate::host::Host;

// The server asks for the grains again after any function of this table. Pillar is compiled anew at each use, and there
// are no modules to sync, so that is all that a refresh needs.
pub(super) const FUNCTIONS: Functions = &[
    ("grains.append", |host, given| {
        edit_list(host, given, |items, value| items.extend((!items.contains(&value)).then_some(value)))
    }),
    ("grains.delkey", |host, given| {
        let key = given.required("key")?;
        edit_own(host, |grains| Ok(grains.shift_remove(&key).is_some().into()))
    }),
    ("grains.remove", |host, given| edit_list(host, given, |items, value| items.retain(|item| *item != value))),
    ("grains.setval", |host, given| {
        set(host, JsonMap::from_iter([(given.required("key")?, given.get("val").cloned().into())]))
    }),
    ("grains.setvals", |host, given| {
        set(host, given.get("grains").and_then(Value::as_object).context("`grains` must be a mapping")?.clone())
    }),
    ("saltutil.refresh_grains", |host, _| crate::grains::own(host).map(|_| true.into())),
    ("saltutil.refresh_modules", |_, _| Ok(true.into())),
    ("saltutil.refresh_pillar", |_, _| Ok(true.into())),
    ("saltutil.sync_all", |_, _| Ok(json!({}))),
    ("saltutil.sync_grains", |_, _| Ok(json!([]))),
];

fn set(host: &Host, values: JsonMap) -> Result<Value> {
    ensure!(
        !values.contains_key("id") && !values.contains_key("fleetd"),
        "the server sets the grains `id` and `fleetd`"
    );
    edit_own(host, |grains| {
        grains.extend(values.clone());
        Ok(values.into())
    })
}

fn edit_list(host: &Host, given: &Arguments<'_>, change: fn(&mut Vec<Value>, Value)) -> Result<Value> {
    let key = given.required("key")?;
    edit_own(host, |grains| {
        let list = grains
            .entry(&key)
            .or_insert(json!([]))
            .as_array_mut()
            .with_context(|| format!("the grain {key} is not a list"))?;
        given.items("val").iter().for_each(|value| change(list, value.clone()));
        Ok(json!({&key: list}))
    })
}
