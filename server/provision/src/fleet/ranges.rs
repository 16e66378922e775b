//! Names like `db-[01:03]`.

use fleetd_shared::diagnostic::Problem;
use fleetd_shared::limits;

/// One of the machines that a declaration stands for.
pub(super) struct Member {
    pub name: String,
    /// The number in its name, if it is part of a range.
    pub index: Option<usize>,
    /// How many come before it.
    pub offset: u32,
}

/// Leading zeros set the width.
pub(super) fn expand(name: &str) -> Result<Vec<Member>, Problem> {
    let Some((before, rest)) = name.split_once('[') else {
        return Ok(vec![Member { name: name.into(), index: None, offset: 0 }]);
    };
    let invalid = || Problem::new(format!("`{name}` is not a valid range of names")).next("write it like db-[01:03]");
    let (range, after) = rest.split_once(']').ok_or_else(invalid)?;
    let (first, last) = range.split_once(':').ok_or_else(invalid)?;
    let width = if first.starts_with('0') { first.len().min(limits::ID_LENGTH) } else { 0 };
    match (first.parse::<usize>(), last.parse::<usize>()) {
        (Ok(first), Ok(last)) if last.saturating_sub(first) >= limits::DECLARED_MACHINES => Err(too_many()),
        (Ok(first), Ok(last)) if first <= last => {
            let member = |(index, offset)| Member {
                name: format!("{before}{index:0width$}{after}"),
                index: Some(index),
                offset,
            };
            Ok((first..=last).zip(0..).map(member).collect())
        }
        _ => Err(invalid()),
    }
}

pub(super) fn too_many() -> Problem {
    Problem::new(format!("this passes the limit of {} machines", limits::DECLARED_MACHINES)).next("declare fewer")
}
