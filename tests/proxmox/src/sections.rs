//! What HA resources, groups, rules and backup jobs have in common: each is a named section of settings.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::cluster::sha1;
use crate::http::Request;
use crate::properties::{Values, is_among, items};

/// Each section's settings, by its id.
pub type Sections = BTreeMap<String, Values>;

const NUMERIC: &str = "all bwlimit disable enabled failback max_relocate max_restart nofailback protected remove \
    repeat-missed restricted strict";

pub(crate) fn show(settings: &Values) -> Value {
    let typed = |(name, value): (&String, &String)| {
        let number = value.parse::<u64>().ok().filter(|_| is_among(NUMERIC, name));
        (name.clone(), number.map_or(value.as_str().into(), Value::from))
    };
    settings.iter().map(typed).collect()
}

/// Of the whole file, not of one section.
pub(crate) fn digest(sections: &Sections) -> String {
    sha1(&format!("{sections:?}"))
}

pub(crate) fn check_digest(sections: &Sections, request: &Request) -> Result<(), String> {
    if request.get("digest").is_some_and(|given| given != digest(sections)) {
        return Err("detected modified configuration - file changed by other user? Try again.".into());
    }
    Ok(())
}

/// The settings after a request has set some and deleted others. `id` names the parameter that is the section's id.
pub(crate) fn updated(old: &Values, request: &Request, id: &str) -> Values {
    let mut settings = old.clone();
    let given = request.parameters.iter().filter(|(name, _)| *name != id && !is_among("delete digest", name));
    settings.extend(given.map(|(name, value)| (name.clone(), value.clone())));
    for name in items(request.get("delete").unwrap_or_default()) {
        settings.remove(name);
    }
    settings
}
