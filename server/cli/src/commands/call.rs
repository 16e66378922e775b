//! `fleetd call`.

use anyhow::Result;
use fleetd_daemon::jobs::{Work, parse_call};
use fleetd_shared::state::Call;

use super::{jobs, local};
use crate::Context;
use crate::directory::{self, FleetDirectory};
use crate::exit::bad_input;
use crate::git::{self, Repository};
use crate::output::results::Layout;

#[derive(clap::Args)]
#[command(
    override_usage = "fleetd call [OPTIONS] TARGET FUNCTION [ARG]...\n       fleetd call --local [OPTIONS] FUNCTION [ARG]..."
)]
pub struct Args {
    /// The target (a glob, or a compound target like 'T@web and not db-*'), the function, and its arguments, such as test=True
    #[arg(required = true, value_name = "WORD")]
    pub words: Vec<String>,
    /// Run states from a checkout that is behind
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
    let client = context.client_of_this_fleet().await?;
    let root = if work.needs_fleet_directory() { directory::find(context.directory.as_deref())? } else { None };
    if let (Some(root), Work::Run(_)) = (&root, work)
        && !args.force
    {
        git::refuse_if_behind(&client, Repository::at(root).as_ref()).await?;
    }
    let snapshot = match root {
        Some(root) => Some(client.upload(&FleetDirectory::read(&root, &context.overrides)?).await?),
        None => None,
    };

    let request = fleetd_daemon::api::CallRequest {
        snapshot,
        force: context.other_fleet,
        drop_vars: context.overrides.drop_vars.clone(),
        ..args.job.request(target, call)
    };
    args.job.follow(context, &client, request, Layout::Call).await
}

pub(super) fn parse(function: &str, arguments: &[String]) -> Result<Call> {
    parse_call(function, arguments).map_err(bad_input)
}
