//! The tables in the manual are generated from the code. `UPDATE_DOCS=1 cargo test manual` writes them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fleetd_shared::limits;
use fleetd_shared::signatures::{FLEET_FUNCTIONS, GLOBAL, HOST_FUNCTIONS, STATES};

use crate::harness::{TestFleet, http, read, write};

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub fn pages() -> Vec<String> {
    let names =
        repository("docs").read_dir().unwrap().map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let mut pages: Vec<_> =
        names.filter(|name| name.ends_with(".md")).chain(["README.md", "ARCHITECTURE.md"].map(String::from)).collect();
    pages.sort();
    pages
}

/// Each command that `--help` shows, with the words that lead to it.
pub fn commands() -> Vec<(String, clap::Command)> {
    let mut waiting = Vec::from(fleetd::programs().map(|program| (program.get_name().to_owned(), program)));
    waiting.reverse();
    let mut all = Vec::new();
    while let Some((path, command)) = waiting.pop() {
        let shown: Vec<_> = command.get_subcommands().filter(|it| !it.is_hide_set()).collect();
        waiting.extend(shown.into_iter().rev().map(|it| (format!("{path} {}", it.get_name()), it.clone())));
        all.push((path, command));
    }
    all
}

#[track_caller]
fn is_current(page: &str, wanted: String) {
    let path = repository("docs").join(page);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return write(&path, wanted);
    }
    assert!(read(&path) == wanted, "{page} is out of date; run `UPDATE_DOCS=1 cargo test manual`");
}

#[track_caller]
fn has_table(page: &str, heading: &str, rows: impl IntoIterator<Item = String>) {
    let text = read(&repository("docs").join(page));
    let (before, rest) = text.split_once(&format!("{heading}\n")).expect("the table's heading");
    let after = rest.find("\n\n").map_or("", |end| &rest[end + 1..]);
    let rule = "|---".repeat(heading.matches('|').count() - 1);
    let rows: String = rows.into_iter().map(|row| row + "\n").collect();
    is_current(page, format!("{before}{heading}\n{rule}|\n{rows}{after}"));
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

fn argument_row(path: &str, argument: &clap::Arg) -> String {
    let value =
        argument.get_value_names().map_or(argument.get_id().as_str().to_uppercase(), |names| names[0].to_string());
    let flags = [argument.get_short().map(|it| format!("-{it}")), argument.get_long().map(|it| format!("--{it}"))];
    let takes_value = argument.get_action().takes_values();
    let name =
        format!("{} {}", Vec::from_iter(flags.into_iter().flatten()).join(", "), if takes_value { &value } else { "" });
    let mut help = argument.get_help().unwrap_or_else(|| panic!("{path} {name} has no help")).to_string();
    let choices = Vec::from_iter(argument.get_possible_values().iter().map(|it| it.get_name().to_owned()));
    help.extend((takes_value && !choices.is_empty()).then(|| format!(": {}", choices.join(", "))));
    help.extend(argument.get_default_values().iter().map(|it| format!(" [default: {}]", it.display())));
    help.extend(argument.get_env().map(|it| format!(" [env: {}]", it.display())));
    format!("| `{}` | {} |\n", name.trim().replace('|', "\\|"), help.replace('*', "\\*"))
}

#[test]
fn the_commands_are_listed_and_every_argument_has_help() {
    let section = |(path, command): (String, clap::Command)| {
        let level = "#".repeat(path.split(' ').count() + 1);
        let rows: String = command.get_arguments().map(|argument| argument_row(&path, argument)).collect();
        let table = if rows.is_empty() { rows } else { format!("\n| Argument | |\n|---|---|\n{rows}") };
        format!("\n{level} {path}\n\n{}.\n{table}", command.get_about().unwrap().to_string().trim_end_matches('.'))
    };
    let start = "# Commands\n\nThis page, `--help` and the man pages come from the same definitions. A program's own arguments hold for all of its commands.\n";
    is_current("commands.md", start.to_owned() + &String::from_iter(commands().into_iter().map(section)));
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let anchor = |heading: &str| {
        heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for page in pages() {
        assert!(page == "README.md" || read(&repository("README.md")).contains(&format!("]({page})")), "{page}");
        let (path, text) = (repository(&page), read(&repository(&page)));
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0))
            .filter(|it| !it.contains("://") && !it.contains(' '))
        {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_part =
                part.is_empty() || read(&target).lines().any(|line| line.starts_with('#') && anchor(line) == part);
            assert!(target.exists() && has_part, "{page} links to {link}");
        }
    }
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
    let page = read(&repository("docs/security.md"));
    let rows: Vec<&str> =
        page.split("| Threat |").nth(1).unwrap().lines().skip(2).take_while(|row| !row.is_empty()).collect();
    let mut grep = std::process::Command::new("grep");
    grep.args(["-rhoE", "--include=*.rs", r"fn \w+\(\)", "agent", "server", "shared", "tests"])
        .current_dir(repository(""));
    let functions = crate::harness::Ran::of(&mut grep, "").stdout;
    assert_eq!(rows.len(), 23);
    for row in rows {
        let tests: Vec<&str> = row.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect();
        assert!(!tests.is_empty() && tests.iter().all(|test| functions.contains(&format!("fn {test}()"))), "{row}");
    }
}
