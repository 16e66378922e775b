//! Names like `db-[01:03]`.

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::limits;

/// The names that a declaration stands for. Leading zeros set the width.
pub(super) fn expand(name: &str) -> Result<Vec<String>, Problem> {
    let Some((before, rest)) = name.split_once('[') else { return Ok(vec![name.into()]) };
    let invalid = || Problem::new(format!("`{name}` is not a valid range of names")).next("write it like db-[01:03]");
    let (range, after) = rest.split_once(']').ok_or_else(invalid)?;
    let (first, last) = range.split_once(':').ok_or_else(invalid)?;
    let width = if first.starts_with('0') { first.len().min(limits::ID_LENGTH) } else { 0 };
    match (first.parse::<usize>(), last.parse::<usize>()) {
        (Ok(first), Ok(last)) if last.saturating_sub(first) >= limits::DECLARED_MACHINES => Err(too_many()),
        (Ok(first), Ok(last)) if first <= last => {
            Ok((first..=last).map(|number| format!("{before}{number:0width$}{after}")).collect())
        }
        _ => Err(invalid()),
    }
}

pub(super) fn too_many() -> Problem {
    Problem::new(format!("this passes the limit of {} machines", limits::DECLARED_MACHINES)).next("declare fewer")
}
