//! Execution functions: what `fleetd call` and templates can ask of this machine.

use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, bail};
use fleetd_shared::signatures::FunctionSignature;
use fleetd_shared::state::{Call, Returned};
use serde_json::{Value, json};

use crate::host::packages::Manager;
use crate::host::{Host, accounts};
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
        "cmd.has_exec" => which(&arguments.required("cmd")?).is_some().into(),
        "cmd.which" => which(&arguments.required("cmd")?).into(),
        "pkg.version" => {
            Manager::detect()?.installed()?.remove(&arguments.required("name")?).unwrap_or_default().into()
        }
        "user.info" => user_info(&arguments.required("name")?)?,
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

fn which(program: &str) -> Option<String> {
    let search = format!("{}:/sbin:/bin:/usr/sbin:/usr/bin:/usr/local/bin", std::env::var("PATH").unwrap_or_default());
    let mut candidates = std::env::split_paths(&search).map(|folder| folder.join(program));
    let found = candidates
        .find(|path| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0));
    Some(found?.display().to_string())
}

/// Empty for a user that does not exist.
fn user_info(name: &str) -> Result<Value> {
    let Some(user) = nix::unistd::User::from_name(name)? else { return Ok(json!({})) };
    let mut groups = accounts::extra_groups(&user)?;
    groups.extend(accounts::group_name(user.gid)?);
    let mut info = json!({
        "name": user.name, "uid": user.uid.as_raw(), "gid": user.gid.as_raw(), "groups": groups,
        "home": user.dir, "shell": user.shell, "passwd": user.passwd.to_string_lossy(),
    });
    let gecos = user.gecos.to_string_lossy();
    let fields = gecos.splitn(5, ',').chain(std::iter::repeat(""));
    for (key, field) in ["fullname", "roomnumber", "workphone", "homephone", "other"].into_iter().zip(fields) {
        info[key] = field.into();
    }
    Ok(info)
}
