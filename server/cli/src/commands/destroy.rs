//! `fleetd destroy`.

use anyhow::Result;
use fleetd_daemon::api::words::counted_guests;
use fleetd_daemon::api::{DestroyRequest, Stage, routes};
use serde_json::json;

use super::flags::WaitFlags;
use super::status::place;
use crate::output::progress;
use crate::watch::machines::Follower;
use crate::{Context, exit, terminal};

#[derive(clap::Args)]
#[command(mut_arg("timeout", WaitFlags::without_batches))]
pub struct Args {
    /// A name, a glob, L@a,b or T@tag
    target: String,
    /// Only this site's VMs
    #[arg(long)]
    site: Option<String>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    wait: WaitFlags,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let client = context.client_of_this_fleet().await?;
    let mut request = DestroyRequest { target: args.target, site: args.site, instances: None };
    let listed = client.call(routes::DESTROY, &request).await?;
    listed.iter().for_each(|vm| progress(&format!("- {} ({})", vm.id, place(vm))));
    terminal::confirm(
        &format!("Destroy {}, with all disks?", counted_guests(listed.iter().map(|vm| vm.kind))),
        args.yes,
    )?;

    request.instances = Some(listed.into_iter().map(|vm| vm.instance).collect());
    let vms = client.call(routes::DESTROY, &request).await?;
    let mut follower = Follower::new(&client, vms.iter().map(|vm| vm.id.clone()));
    let remaining = loop {
        let mut machines = follower.next(|machine| machine.vm.is_some()).await?;
        machines.retain(|machine| machine.vm.is_some());
        if follower.lines.elapsed() >= args.wait.timeout
            || machines.iter().all(|machine| machine.stage != Stage::Destroying)
        {
            break machines;
        }
    };
    drop(follower);

    let destroyed: Vec<_> =
        vms.iter().map(|vm| &vm.id).filter(|id| remaining.iter().all(|machine| machine.id != **id)).collect();
    context.out.print(&json!({"destroyed": destroyed, "remaining": remaining}), |_| {
        let next = if remaining.is_empty() {
            "`fleetd apply` creates again any that fleet.yaml still declares"
        } else {
            "see `fleetd status` for the rest"
        };
        let gone = vms.iter().filter(|vm| destroyed.contains(&&vm.id));
        format!("Destroyed {}; {next}.", counted_guests(gone.map(|vm| vm.kind)))
    });
    exit::unless(remaining.is_empty())
}
