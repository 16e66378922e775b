//! The tables in the manual say what the code says.

use fleetd_shared::limits;
use fleetd_shared::signatures::{FLEET_FUNCTIONS, HOST_FUNCTIONS, STATES};

#[track_caller]
fn has_table(page: &str, rows: impl Iterator<Item = String>) {
    let table: String = rows.map(|row| row + "\n").collect();
    assert!(page.contains(&table), "the page should have these rows:\n{table}");
}

#[test]
fn the_limits_are_listed() {
    let rows = limits::table().into_iter().map(|limit| format!("| {} | {} |", limit.what, limit.value));
    has_table(include_str!("../../docs/security.md"), rows);
}

#[test]
fn the_functions_are_listed() {
    let page = include_str!("../../docs/states.md");
    let row = |name: &str, arguments: Vec<&str>| format!("| `{name}` | {} |", arguments.join(", "));
    has_table(
        page,
        STATES.iter().map(|state| row(state.name, state.arguments.iter().map(|(name, _)| *name).collect())),
    );
    has_table(
        page,
        HOST_FUNCTIONS.iter().chain(FLEET_FUNCTIONS).map(|function| row(function.name, function.parameters.into())),
    );
}
