//! Execution functions: what `fleetd call` and templates can ask of this machine.

use anyhow::{Result, bail};
use fleetd_shared::signatures::FunctionSignature;
use fleetd_shared::state::{Call, Returned};
use serde_json::Value;

use crate::host::Host;
use crate::states::{Arguments, shell_command};

pub(crate) fn call(host: &Host, call: &Call) -> Returned {
    dispatch(host, call).unwrap_or_else(|error| Returned::Error(format!("{error:#}")))
}

fn dispatch(host: &Host, call: &Call) -> Result<Returned> {
    let bound = FunctionSignature::find(&call.function).and_then(|signature| signature.bind(call));
    let bound = bound.map_err(anyhow::Error::msg)?;
    let arguments = Arguments(&bound);
    let metadata = || anyhow::Ok(host.path(&arguments.required("path")?).metadata().ok());
    let value: Value = match call.function.as_str() {
        "test.ping" => true.into(),
        "file.file_exists" => metadata()?.is_some_and(|metadata| metadata.is_file()).into(),
        "file.directory_exists" => metadata()?.is_some_and(|metadata| metadata.is_dir()).into(),
        function @ ("cmd.run" | "cmd.shell" | "cmd.run_all" | "cmd.retcode") => {
            let command = shell_command(host, &arguments.required("cmd")?, &arguments)?;
            let output = if function == "cmd.run_all" { command.run()? } else { command.merge_streams().run()? };
            let succeeded = output.code == 0 || arguments.flag("ignore_retcode", false);
            let value = match function {
                "cmd.run_all" => output.into_json().into(),
                "cmd.retcode" => output.code.into(),
                _ => output.stdout.into(),
            };
            if !succeeded {
                return Ok(Returned::Unsuccessful(value));
            }
            value
        }
        other => bail!("{other} does not run on the agent"),
    };
    Ok(Returned::Value(value))
}
