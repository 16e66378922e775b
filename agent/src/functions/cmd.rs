//! `cmd.*`.

use anyhow::{Result, bail};
use serde_json::Value;

use super::{Functions, Unsuccessful};
use crate::arguments::Arguments;
use crate::host::Host;
use crate::host::command::{Output, which};
use crate::shell::shell_command;

pub(super) const FUNCTIONS: Functions = &[
    ("cmd.has_exec", |_, arguments| Ok(which(&arguments.required("cmd")?).is_some().into())),
    ("cmd.retcode", |host, arguments| run(host, arguments, true, |output| output.code.into())),
    ("cmd.run", |host, arguments| run(host, arguments, true, |output| output.stdout.into())),
    ("cmd.run_all", |host, arguments| run(host, arguments, false, |output| output.into_json().into())),
    ("cmd.run_stderr", |host, arguments| run(host, arguments, false, |output| output.stderr.into())),
    ("cmd.run_stdout", |host, arguments| run(host, arguments, false, |output| output.stdout.into())),
    ("cmd.shell", |host, arguments| run(host, arguments, true, |output| output.stdout.into())),
    ("cmd.which", |_, arguments| Ok(which(&arguments.required("cmd")?).into())),
    ("cmd.which_bin", |_, arguments| Ok(arguments.texts("cmds").iter().find_map(|name| which(name)).into())),
];

fn run(host: &Host, arguments: &Arguments<'_>, merges_streams: bool, pick: fn(Output) -> Value) -> Result<Value> {
    let script = match arguments.get("cmd") {
        Some(Value::Array(_)) => shlex::try_join(arguments.texts("cmd").iter().map(String::as_str))?,
        _ => arguments.required("cmd")?,
    };
    let command = shell_command(host, &script, arguments)?;
    let output =
        if arguments.flag("redirect_stderr", merges_streams) { command.merge_streams() } else { command }.run()?;
    if output.code != 0 && !arguments.flag("ignore_retcode", false) {
        bail!(Unsuccessful(pick(output)));
    }
    Ok(pick(output))
}
