//! `pip.*` and `virtualenv.managed`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use fleetd_shared::text::glob_matches;
use fleetd_shared::version::Scheme;
use serde_json::{Value, json};

use super::plan::Plan;
use super::source::Source;
use super::{Context, Finding, Task};
use crate::arguments::Arguments;
use crate::arguments::plain;
use crate::host::command::Command;

/// Versions by normalised name.
type Installed = BTreeMap<String, String>;

#[derive(Clone)]
struct Pip<'a> {
    /// A program with its first arguments.
    words: Vec<String>,
    arguments: Arguments<'a>,
}

impl<'a> Pip<'a> {
    /// `environment` is a virtual environment, a Python or a pip.
    fn of(environment: Option<String>, arguments: Arguments<'a>) -> Self {
        let program = environment.unwrap_or_else(|| "python3".into());
        let is_named = |start: &str| {
            !Path::new(&program).is_dir() && program.rsplit('/').next().is_some_and(|name| name.starts_with(start))
        };
        let words = match (is_named("pip"), is_named("python")) {
            (true, _) => vec![program],
            (_, true) => vec![program, "-m".into(), "pip".into()],
            _ => vec![format!("{program}/bin/python"), "-m".into(), "pip".into()],
        };
        Self { words, arguments }
    }

    fn command(&self, verb: &str) -> Result<Command> {
        let pip =
            Command::tool(&self.words[0], &self.words[1..]).args(["--disable-pip-version-check", "--no-input", verb]);
        let pip = pip
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .runas(self.arguments.runner())?
            .directory(Path::new(&self.arguments.text_or("cwd", "/")));
        Ok(self.arguments.pairs("env_vars")?.into_iter().fold(pip, |pip, (name, value)| pip.env(&name, value)))
    }

    fn with_index(&self, verb: &str) -> Result<Command> {
        let valued = ["index_url", "extra_index_url", "find_links", "trusted_host", "proxy"].into_iter();
        let flags =
            [("no_index", "--no-index"), ("no_cache_dir", "--no-cache-dir"), ("pre_releases", "--pre")].into_iter();
        let command = self
            .command(verb)?
            .args(valued.flat_map(|name| self.arguments.options(name, &format!("--{}", name.replace('_', "-")))));
        Ok(command.args(flags.filter(|(name, _)| self.arguments.flag(name, false)).map(|(_, flag)| flag)))
    }

    fn list(command: Command) -> Result<Installed> {
        let listed: Vec<Value> =
            serde_json::from_str(&command.args(["--format=json"]).check()?).context("pip's list is not JSON")?;
        Ok(listed
            .iter()
            .filter_map(|package| Some((normalised(package["name"].as_str()?), package["version"].as_str()?.into())))
            .collect())
    }

    /// Adds the step that installs the requirements that are not met. `is_new` is for an environment that is yet to be made.
    fn plan(
        self,
        context: &mut Context<'_>,
        task: &Task<'_>,
        names: Vec<String>,
        upgrades: bool,
        is_new: bool,
        plan: &mut Plan<'a>,
    ) -> Result<()> {
        let files: Vec<String> = (self.arguments.texts("requirements").iter())
            .map(|url| Source::named(context, task, url)?.text(context))
            .collect::<Result<_>>()?;
        let text = names.iter().chain(&files).map(|part| format!("{part}\n")).collect::<String>();
        if text.trim().is_empty() {
            return Ok(());
        }
        let mut installed = if is_new { Installed::new() } else { Self::list(self.command("list")?)? };
        if upgrades && !is_new {
            let outdated = Self::list(self.with_index("list")?.args(["--outdated"]))?;
            installed.retain(|name, _| {
                !outdated.contains_key(name)
                    || text.lines().any(|line| line.contains(['=', '<']) && requirement(line).0 == *name)
            });
        }
        // A line with a marker, like `; python_version < "3"`, may not be meant for this machine.
        let lines =
            text.lines().map(|line| line.split(" #").next().unwrap_or_default().trim().trim_start_matches("-e "));
        let unmet: Vec<&str> = lines
            .filter(|line| {
                !line.is_empty() && !line.starts_with(['#', '-']) && !line.contains(';') && !is_met(line, &installed)
            })
            .collect();
        if !unmet.is_empty() {
            unmet.iter().for_each(|line| {
                _ = plan.describe(
                    &requirement(line).0,
                    json!({"old": installed.get(&requirement(line).0), "new": "installed"}),
                )
            });
            let flags = [
                (upgrades, "--upgrade"),
                (self.arguments.flag("no_deps", false), "--no-deps"),
                (self.arguments.flag("ignore_installed", false), "--ignore-installed"),
            ];
            plan.then(move |_| {
                let install =
                    self.with_index("install")?.args(flags.iter().filter(|(is_on, _)| *is_on).map(|(_, flag)| flag));
                install
                    .args(self.arguments.texts("extra_args"))
                    .args(["--requirement=/dev/stdin"])
                    .input(&text)?
                    .check()
                    .map(drop)
            });
        }
        Ok(())
    }
}

fn normalised(name: &str) -> String {
    name.trim().to_lowercase().replace(['_', '.'], "-")
}

/// A requirement's name, and the bounds on its version.
fn requirement(line: &str) -> (String, String) {
    let file = line.rsplit('/').next().filter(|file| file.ends_with(".whl")).and_then(|file| file.split_once('-'));
    if let Some((name, rest)) = file {
        return (normalised(name), format!("=={}", rest.split('-').next().unwrap_or_default()));
    }
    let line = line.split_once("#egg=").map_or(line, |(_, name)| name);
    let (name, rest) = line.split_at(line.find(|c: char| "[<>=!~@& ".contains(c)).unwrap_or(line.len()));
    let bounds = rest.rsplit(']').next().unwrap_or_default().split(['@', '&', '\\']).next().unwrap_or_default();
    (normalised(name), bounds.split(" --").next().unwrap_or_default().replace(' ', ""))
}

fn is_met(line: &str, installed: &Installed) -> bool {
    let (name, bounds) = requirement(line);
    let Some(version) = installed.get(&name) else { return false };
    // With trailing zeros gone and a `~` before a pre-release, dpkg's order is Python's.
    let sortable = |version: &str| {
        ["a", "b", "rc", ".dev"]
            .iter()
            .fold(version.trim_end_matches(".0").to_owned(), |text, mark| text.replacen(mark, &format!("~{mark}"), 1))
    };
    bounds.split(',').all(|bound| {
        let wanted = bound.trim_start_matches(['<', '>', '=', '!', '~']);
        let order = Scheme::Dpkg.compare(&sortable(version), &sortable(wanted));
        match &bound[..bound.len() - wanted.len()] {
            "==" | "===" => order.is_eq() || glob_matches(wanted, version),
            "!=" => order.is_ne() && !glob_matches(wanted, version),
            ">=" => order.is_ge(),
            "<=" => order.is_le(),
            ">" => order.is_gt(),
            "<" => order.is_lt(),
            "~=" => {
                order.is_ge()
                    && wanted
                        .rsplit_once('.')
                        .is_some_and(|(series, _)| format!("{version}.").starts_with(&format!("{series}.")))
            }
            _ => true,
        }
    })
}

pub(super) fn installed<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (arguments, mut plan) = (task.arguments, Plan::default());
    let is_listed = arguments.get("pkgs").or(arguments.get("requirements")).is_some();
    let names = if is_listed { arguments.texts("pkgs") } else { vec![task.name.into()] };
    Pip::of(arguments.text("bin_env"), arguments).plan(
        context,
        task,
        names,
        arguments.flag("upgrade", false),
        false,
        &mut plan,
    )?;
    plan.about(format!("The Python package {}", task.name))
}

pub(super) fn removed<'a>(_: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (pip, mut plan) = (Pip::of(task.arguments.text("bin_env"), task.arguments), Plan::default());
    if let Some(version) = Pip::list(pip.command("list")?)?.remove(&normalised(task.name)) {
        plan.describe(task.name, json!({"old": version, "new": ""}))
            .run(pip.command("uninstall")?.args(["--yes", plain(task.name, "package name")?]));
    }
    plan.about(format!("The Python package {}", task.name))
}

pub(super) fn virtualenv<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("Python")?;
    let (name, arguments, mut plan) = (task.name, task.arguments, Plan::default());
    ensure!(name.starts_with('/'), "{name} is not an absolute path");
    // pip comes last, so a run that was cut short is made again.
    let is_new = !["bin/python", "bin/pip"].iter().all(|file| Path::new(name).join(file).exists());
    if is_new {
        plan.describe("new", name).then(move |_| {
            let venv = Command::tool(&arguments.text_or("python", "python3"), ["-m", "venv"])
                .runas(arguments.runner())?
                .directory(Path::new("/"));
            venv.args(arguments.flag("system_site_packages", false).then_some("--system-site-packages"))
                .args([name])
                .check()
                .map(drop)
        });
    }
    let pip = Pip { words: vec![format!("{name}/bin/python"), "-m".into(), "pip".into()], arguments };
    pip.plan(context, task, arguments.texts("pip_pkgs"), arguments.flag("pip_upgrade", false), is_new, &mut plan)?;
    plan.about(format!("The virtual environment {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requirements_are_compared_as_pip_does() {
        let installed = Installed::from([("my-lib".into(), "1.10.0".into())]);
        for met in [
            "My_Lib",
            "my-lib[x] >=1.9, <2",
            "my.lib==1.10",
            "my-lib~=1.2",
            "my-lib>1.10rc1",
            "/a/my_lib-1.10.0-py3-none-any.whl",
            "git+https://a/b#egg=my-lib",
        ] {
            assert!(is_met(met, &installed), "{met}");
        }
        for unmet in ["other", "my-lib==1.1", "my-lib<1.9", "my-lib~=1.2.0", "my-lib!=1.*"] {
            assert!(!is_met(unmet, &installed), "{unmet}");
        }
    }
}
