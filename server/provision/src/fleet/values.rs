//! Kinds of value that both a VM's fields and the providers' settings have.

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::{NAME_RULE, is_name};

/// The rule for the names of storages, nodes and bridges, which go into URLs and property strings.
pub(crate) fn plain_name(text: &str) -> Result<String, Problem> {
    if is_name(text) {
        return Ok(text.into());
    }
    Err(Problem::new(format!("`{text}` is not a name that a hypervisor allows")).next(NAME_RULE))
}

pub(crate) fn whole_number(text: &str, least: u32, most: u32) -> Result<u32, Problem> {
    let number = text.parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| {
        Problem::new(format!("`{text}` is not a valid number here"))
            .next(format!("use a whole number from {least} to {most}"))
    })
}
