//! `fleetd vm rebuild`.

use anyhow::Result;
use fleetd_shared::names::NodeId;

use crate::client::Client;
use crate::commands::apply::{self, DataLoss, Scope};
use crate::commands::flags::ConfirmFlags;
use crate::commands::plan;
use crate::exit::bad_input;
use crate::{Context, names, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// The VMs' names
    #[arg(required = true)]
    names: Vec<NodeId>,
    /// Erase the further disks too; asks you to type each VM's name, which -y does not answer
    #[arg(long)]
    wipe: bool,
    /// With --wipe: erase them without asking
    #[arg(long, requires = "wipe")]
    allow_destroy: bool,
    #[command(flatten)]
    confirm: ConfirmFlags,
}

pub(super) async fn run(context: &Context, client: &Client, args: Args) -> Result<()> {
    let fleet = context.fleet()?;
    let names: Vec<NodeId> = args.names.iter().map(|name| names::in_files(&fleet, name)).collect::<Result<_>>()?;
    if let Some(name) = names.iter().find(|name| fleet.machines.get(*name).is_none_or(|it| it.vm.is_none())) {
        return Err(bad_input(format!("the files declare no VM {name}; see `fleetd status`")));
    }
    let asks_by_name = args.wipe && !args.allow_destroy;
    if asks_by_name && !terminal::is_interactive() {
        return Err(bad_input(
            "there is no terminal to confirm --wipe by name; pass --allow-destroy to erase the disks",
        ));
    }
    let mut change = apply::send_directory(context, client, Scope::of(&names)).await?;
    (change.vm_options.rebuild, change.vm_options.wipe) = (true, args.wipe);
    let plan = plan::make(client, &change).await?;
    let data_loss = if asks_by_name { DataLoss::AskByName } else { DataLoss::Allowed };
    apply::carry_out(context, client, change, plan, args.confirm, data_loss).await
}
