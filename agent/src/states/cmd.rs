//! `cmd.run`, and the shell commands of guards and execution functions.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use fleetd_shared::state::scalar_text;
use serde_json::Value;

use super::{Arguments, Context, Finding, Outcome, Task, changes};
use crate::host::command::Command;
use crate::host::{Host, accounts};

pub(super) fn run<'a>(_: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let script = &task.state.name;
    let forecast = format!("Command \"{script}\" would have been executed");
    Finding::differs(forecast, changes([("cmd", script.as_str().into())]), move |context, _| {
        let output = shell_command(context.host, script, &task.arguments)?.run()?;
        // The command may have installed something.
        context.packages = None;
        let succeeded = output.code == 0 || task.arguments.texts("success_retcodes").contains(&output.code.to_string());
        Ok(Outcome {
            result: Some(succeeded),
            comment: format!("Command \"{script}\" run"),
            changes: output.into_json(),
        })
    })
}

/// A script with its `shell`, `runas`, `cwd`, `env` and `timeout`.
pub(crate) fn shell_command(host: &Host, script: &str, arguments: &Arguments<'_>) -> Result<Command> {
    let words = if arguments.flag("python_shell", true) {
        vec![arguments.text("shell").unwrap_or_else(|| "/bin/sh".into()), "-c".into(), script.into()]
    } else {
        shlex::split(script).context("the command has an unclosed quote")?
    };
    let (program, words) = words.split_first().context("the command is empty")?;
    let mut command = Command::new(program).args(words);
    let user = match arguments.text("runas") {
        Some(name) => {
            Some(accounts::user(&name)?.with_context(|| format!("the user {name} of `runas` does not exist"))?)
        }
        None => accounts::user(&nix::unistd::geteuid().to_string())?,
    };
    let mut home = host.root();
    if let Some(user) = &user {
        command = command.user(user)?;
        home = Some(user.dir.as_path()).filter(|home| host.scratch_root.is_none() && home.is_dir()).unwrap_or(home);
    }
    command = match arguments.text("cwd") {
        Some(cwd) => {
            ensure!(
                Path::new(&cwd).is_absolute() && host.path(&cwd).is_dir(),
                "`cwd: {cwd}` is not an existing absolute directory"
            );
            command.directory(&host.path(&cwd))
        }
        None => command.directory(home),
    };
    for group in arguments.items("env") {
        let Value::Object(variables) = group else { bail!("`env` must be a mapping, or a list of `NAME: value`") };
        for (name, value) in variables {
            command = command.env(name, scalar_text(value).unwrap_or_default());
        }
    }
    if let Some(text) = arguments.text("stdin") {
        command = command.input(&text)?;
    }
    if let Some(mask) = arguments.mode("umask")? {
        command = command.umask(mask);
    }
    if let Some(seconds) = arguments.number("timeout")? {
        command = command.time_limit(Duration::from_secs(seconds.into()));
    }
    Ok(command)
}
