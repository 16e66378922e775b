//! `fleetd call`.

use anyhow::Result;
use fleetd_daemon::jobs::Work;
use fleetd_shared::diagnostic::Source;
use fleetd_shared::signatures::FunctionSignature;
use fleetd_shared::state::Call;
use fleetd_shared::yaml::{self, Kind};
use serde_json::Value;

use super::{apply, jobs, local};
use crate::Context;
use crate::directory::{self, FleetDirectory};
use crate::exit::bad_input;
use crate::output::results::Layout;

/// A required argument is text, except these.
const DATA: &[&str] = &["val", "grains", "cmds", "groups"];

#[derive(clap::Args)]
#[command(
    override_usage = "fleetd call [OPTIONS] TARGET FUNCTION [ARG]...\n       fleetd call --local [OPTIONS] FUNCTION [ARG]..."
)]
pub struct Args {
    /// The target (a glob, or a compound target like 'T@web and not db-*'), the function, and its arguments, such as test=True
    #[arg(required = true, value_name = "WORD")]
    pub words: Vec<String>,
    /// Run states from another fleet's directory, or from a checkout that is behind
    #[arg(long, conflicts_with = "enabled")]
    force: bool,
    #[command(flatten)]
    job: jobs::Flags,
    #[command(flatten)]
    pub local: local::Flags,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let [target, function, arguments @ ..] = &args.words[..] else {
        return Err(bad_input("give a target and a function, as in: fleetd call '*' test.ping"));
    };
    let call = parse(function, arguments).map_err(|error| match function.contains('.') {
        false => bad_input(format!("{error}\nIf the shell expanded a * in the target, put it in quotes.")),
        true => error,
    })?;
    let work = Work::parse(call.clone()).map_err(bad_input)?;
    if args.job.detach && !work.is_job() {
        return Err(bad_input(format!("{function} leaves no job to look at later; leave out --async")));
    }
    let client = context.client()?;
    let root = if work.needs_fleet_directory() { directory::find(context.directory.as_deref())? } else { None };
    if let (Some(root), Work::Run(_)) = (&root, work) {
        apply::commit_of(&client, root, args.force).await?;
    }
    let snapshot = match root {
        Some(root) => Some(client.upload(&FleetDirectory::read(&root, &context.overrides)?).await?),
        None => None,
    };

    let request = fleetd_daemon::api::CallRequest { snapshot, force: args.force, ..args.job.request(target, call) };
    args.job.follow(context, &client, request, Layout::Call).await
}

/// `key=value` names an argument, unless it stands where the command itself is expected, as in `cmd.run 'A=1 env'`.
pub(super) fn parse(function: &str, arguments: &[String]) -> Result<Call> {
    let signature = FunctionSignature::find(function).map_err(bad_input)?;
    let mut call = Call::new(function);
    for argument in arguments {
        let is_name = |key: &str| {
            let is_word = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            signature.parameters.contains(&key)
                || (is_word && (call.args.len() >= signature.required || signature.parameters.contains(&"**")))
        };
        match argument.split_once('=').filter(|(key, _)| is_name(key)) {
            Some((key, value)) => {
                drop(call.kwargs.insert(key.into(), if key == "cmd" { value.into() } else { typed(value) }))
            }
            None if call.args.len() < signature.required && !DATA.contains(&signature.parameters[call.args.len()]) => {
                call.args.push(argument.as_str().into())
            }
            None => call.args.push(typed(argument)),
        }
    }
    Ok(call)
}

/// As in Salt, a number, a boolean or YAML in brackets is that, and anything else is text.
fn typed(text: &str) -> Value {
    match yaml::parse(&Source::new("", text)) {
        Ok(node)
            if text.starts_with(['[', '{'])
                || matches!(&node.kind, Kind::Plain(plain) if plain == text && !text.is_empty()) =>
        {
            node.to_json()
        }
        _ => text.into(),
    }
}
