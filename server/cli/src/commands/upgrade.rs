//! `fleetd upgrade-agents`.

use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::CallRequest;
use fleetd_shared::job::Batch;
use fleetd_shared::state::Call;
use fleetd_shared::units::{parse_duration, show_duration};

use super::jobs;
use crate::Context;
use crate::output::results::Layout;

const USUAL_BATCH: Batch = Batch::Percent(10);

#[derive(clap::Args)]
#[command(mut_arg("batch", |batch| batch.help("Upgrade this many machines at once, and start no more after a failure [default: 10%]")))]
pub struct Args {
    /// A glob, or a compound target like 'T@web and not db-*'
    #[arg(default_value = "*")]
    target: String,
    /// How long a new agent has to reach the server, before the old one takes over again [default: 45s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    patience: Option<Duration>,
    #[command(flatten)]
    job: jobs::Flags,
}

pub async fn run(context: &Context, Args { target, patience, job }: Args) -> Result<()> {
    let mut call = Call::new(Layout::UPGRADE_FUNCTION);
    call.kwargs.extend(patience.map(|patience| ("patience".into(), show_duration(patience).into())));
    let request = job.request(&target, call);
    let request = CallRequest { batch: request.batch.or(Some(USUAL_BATCH)), ..request };
    job.follow(context, &context.client()?, request, Layout::Upgrade).await
}
