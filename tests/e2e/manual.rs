//! The tables in the manual are generated from the code. `UPDATE_DOCS=1 cargo test manual` writes them.

use std::collections::BTreeMap;
use std::path::Path;

use fleetd_shared::limits;
use fleetd_shared::signatures::{FLEET_FUNCTIONS, GLOBAL, HOST_FUNCTIONS, STATES};

use crate::harness::{TestFleet, http, read, write};

#[track_caller]
fn has_table(page: &str, heading: &str, rows: impl IntoIterator<Item = String>) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page);
    let text = read(&path);
    let (before, rest) = text.split_once(&format!("{heading}\n")).expect("the table's heading");
    let after = rest.find("\n\n").map_or("", |end| &rest[end + 1..]);
    let rule = "|---".repeat(heading.matches('|').count() - 1);
    let rows: String = rows.into_iter().map(|row| row + "\n").collect();
    let wanted = format!("{before}{heading}\n{rule}|\n{rows}{after}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return write(&path, wanted);
    }
    assert!(text == wanted, "{page} is out of date; run `UPDATE_DOCS=1 cargo test manual`");
}

fn list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    names.into_iter().map(|name| format!("`{}`", name.as_ref())).collect::<Vec<_>>().join(", ")
}

/// Like `cmd.`: `run`, `wait`.
fn by_module<'a>(kind: &'a str, names: impl IntoIterator<Item = &'a str>) -> impl Iterator<Item = String> {
    let mut modules: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (module, function) in names.into_iter().filter_map(|name| name.split_once('.')) {
        modules.entry(module).or_default().push(function);
    }
    modules.into_iter().map(move |(module, functions)| format!("| {kind} | `{module}` | {} |", list(functions)))
}

#[test]
fn the_limits_are_listed() {
    let rows = limits::table().into_iter().map(|limit| format!("| {} | {} |", limit.what, limit.value));
    has_table("security.md", "| What | Limit |", rows);
}

#[test]
fn the_routes_are_listed() {
    let fleet = TestFleet::start();
    let document: serde_json::Value =
        serde_json::from_str(&http::get(fleet.address, "/openapi.json", "").body).unwrap();
    let rows = fleetd_daemon::routes().into_iter().filter_map(|(method, path)| {
        let operation = &document["paths"][path][method.as_str().to_lowercase()];
        let summary = operation["summary"].as_str().filter(|summary| !summary.contains("Consul"))?;
        Some(format!("| `{method} {path}` | {} | {summary} |", operation["x-role"].as_str()?))
    });
    has_table("api.md", "| Route | Least role | What |", rows);
}

#[test]
fn the_state_functions_are_listed() {
    let rows = STATES.iter().chain([&GLOBAL]).map(|state| {
        let arguments: Vec<&str> = state.arguments().map(|(name, _)| name).filter(|name| *name != "**").collect();
        let lacking: Vec<&str> = state.lacking.split_whitespace().collect();
        format!("| `{}` | {} | {} |", state.name, arguments.join(", "), lacking.join(", "))
    });
    has_table("states.md", "| Function | Arguments, besides `name` | Salt's arguments that fleetd lacks |", rows);
}

#[test]
fn the_execution_functions_are_listed() {
    let rows = HOST_FUNCTIONS.iter().chain(FLEET_FUNCTIONS);
    let rows = rows
        .map(|function| format!("| `{}` | {} |", function.name, function.parameters.join(", ").replace('*', "\\*")));
    has_table("functions.md", "| Function | Arguments |", rows);
}

#[test]
fn the_support_for_salt_is_listed() {
    let jinja = fleetd_sls::vocabulary();
    let words = [
        ("Filters", list(jinja.filters)),
        ("Tests", list(jinja.tests)),
        ("Global functions", list(jinja.globals)),
        ("Filters that fleetd lacks", list(jinja.lacking_filters)),
    ];
    has_table("salt.md", "| Jinja | Names |", words.map(|(kind, names)| format!("| {kind} | {names} |")));
    let rows = by_module("State", STATES.iter().map(|state| state.name))
        .chain(by_module("Server", jinja.functions))
        .chain(by_module("Machine", HOST_FUNCTIONS.iter().map(|function| function.name)));
    has_table("salt.md", "| Kind | Module | Functions |", rows);
}

#[test]
fn each_threat_names_tests_that_exist() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let page = read(&repository.join("docs/security.md"));
    let rows: Vec<&str> =
        page.split("| Threat |").nth(1).unwrap().lines().skip(2).take_while(|row| !row.is_empty()).collect();
    let mut grep = std::process::Command::new("grep");
    grep.args(["-rhoE", "--include=*.rs", r"fn \w+\(\)", "agent", "server", "shared", "tests"]).current_dir(repository);
    let functions = crate::harness::Ran::of(&mut grep, "").stdout;
    assert_eq!(rows.len(), 18);
    for row in rows {
        let tests: Vec<&str> = row.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect();
        assert!(!tests.is_empty() && tests.iter().all(|test| functions.contains(&format!("fn {test}()"))), "{row}");
    }
}
