//! What holds for every state that edits part of a file.

mod preserving;
mod rewritten;
mod secrets;
mod taking_over;

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::state::{State, StateResult, Supply};
use serde_json::Value;

use super::file::Writing;
use super::plan::Plan;
use super::text::crontab;
use super::text::document::CarriageReturns;
use super::{Context, Finding, Outcome, Task, cron, fstab, kernel, pkgrepo, sysctl};
use crate::arguments::Arguments;
use crate::channel::RunChannel;
use crate::host::Host;

const KEY_1: &str = "AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB";
const KEY_2: &str = "AAAAC3NzaC1lZDI1NTE5AAAAIAICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgIC";

/// Stands for the server, which has written out each state's `dataset`.
struct Datasets(Vec<String>);

impl RunChannel for Datasets {
    fn fetch(&mut self, digest: Digest, out: &mut dyn Write) -> Result<()> {
        Ok(out.write_all(self.0.iter().find(|text| Digest::of(text) == digest).unwrap().as_bytes())?)
    }

    fn render(&mut self, _: usize) -> Result<Content> {
        bail!("these tests have no templates")
    }

    fn report(&mut self, _: StateResult) {}
}

/// `arguments` has the name too. The user `me` is whoever runs the tests.
fn state(function: &str, arguments: &Value) -> State {
    let mut arguments = arguments.as_object().unwrap().clone();
    if arguments.get("user").is_some_and(|user| user == "me") {
        arguments["user"] = nix::unistd::geteuid().to_string().into();
    }
    let given = Arguments(&arguments);
    let source = given.text("dataset").map(|text| Supply::Ready(Content::of(text.as_bytes())));
    let name = given.required("name").unwrap();
    State {
        id: "id".into(),
        sls: "main".into(),
        function: function.into(),
        name,
        source,
        arguments,
        ..State::default()
    }
}

/// A machine that is a folder.
struct Machine {
    host: Host,
    _folder: tempfile::TempDir,
}

impl Machine {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let data_dir = folder.path().join("data");
        let host = Host { scratch_root: Some(folder.path().into()), config_dir: data_dir.clone(), data_dir };
        Self { host, _folder: folder }
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.host.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.host.path(path)).unwrap()
    }

    fn run(&self, states: &[State], test: bool) -> Vec<Outcome> {
        let mut server =
            Datasets(states.iter().filter_map(|state| Arguments(&state.arguments).text("dataset")).collect());
        let mut context = Context::new(&self.host, crate::functions::call, &mut server, test);
        let mut outcomes = Vec::new();
        for state in states {
            let arguments = Arguments(&state.arguments);
            let task = Task { state, name: &state.name, arguments, triggered: false, others: states };
            context.secrets.clone_from(&state.secrets);
            outcomes.push(match inspect(&mut context, &task) {
                Ok(Finding::Correct(comment)) => Outcome::unchanged(comment),
                Ok(Finding::Differs { forecast, changes, .. }) if test => {
                    Outcome { result: None, comment: forecast, changes }
                }
                Ok(Finding::Differs { changes, make, .. }) => make(&mut context, changes).unwrap(),
                Err(error) => Outcome::failed(error),
            });
        }
        outcomes
    }

    /// Returns whether anything has changed.
    #[track_caller]
    fn apply(&self, states: &[State]) -> bool {
        let outcomes = self.run(states, false);
        for (state, outcome) in states.iter().zip(&outcomes) {
            assert_eq!(outcome.result, Some(true), "{state:?}: {}", outcome.comment);
        }
        outcomes.iter().any(|outcome| !outcome.changes.is_empty())
    }
}

/// A folder has no kernel, no package manager and no `crontab`, so of such states only the edit is made. The lab runs
/// them whole.
fn inspect<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (name, arguments, mut plan) = (task.name, task.arguments, Plan::default());
    let for_cron = || Writing { carriage_returns: CarriageReturns::Shown, ..Writing::default() };
    let is_wanted = !task.state.function.ends_with("absent");
    match task.state.function.as_str() {
        "cron.present" | "cron.absent" | "cron.env_present" | "cron.env_absent" => {
            plan.edit(context, "/crontab", for_cron(), |old| match (task.state.function.contains("env"), is_wanted) {
                (false, true) => crontab::set(old, &cron::job(task)?, &[]),
                (false, false) => crontab::remove(old, &[name], Some(name)),
                (true, true) => crontab::set_variable(old, name, &arguments.required("value")?),
                (true, false) => crontab::remove_variable(old, name),
            })?;
        }
        "kmod.present" => kernel::load_at_boot(context, task, &[name.into()], &mut plan)?,
        "kmod.absent" => kernel::stop_loading_at_boot(context, task, &[name.into()], &mut plan)?,
        "mount.mounted" => {
            let fields = ["tmpfs", name, "tmpfs", &arguments.text_or("opts", "defaults"), "0", "0"].map(String::from);
            fstab::keep_mount(context, task, arguments.flag("persist", true).then_some(fields), &mut plan)?;
        }
        "mount.swap" => fstab::keep_swap(context, task, &mut plan)?,
        "mount.unmounted" => fstab::remove_mount(context, task, &mut plan)?,
        "pkgrepo.managed" | "pkgrepo.absent" if name.starts_with("deb") => {
            pkgrepo::apt::plan(context, task, is_wanted.then_some(true), &mut plan)?
        }
        "pkgrepo.managed" | "pkgrepo.absent" => {
            pkgrepo::dnf::plan(context, task, is_wanted.then_some(true), &mut plan)?
        }
        "sysctl.present" => sysctl::persist(context, task, &arguments.required("value")?, &mut plan)?,
        function => {
            let finding = super::find(function).unwrap()(context, task)?;
            return super::take_over_from_proxmox(context, task, finding);
        }
    }
    plan.about(name.into())
}
