//! `fleetd inventory`.

use anyhow::Result;
use fleetd_daemon::api::{Inventory, routes};
use fleetd_shared::text::did_you_mean;

use crate::ansible::inventory;
use crate::exit::bad_input;
use crate::{Context, output};

#[derive(clap::Args)]
pub struct Args {
    /// Print every group and host, which is the default
    #[arg(long)]
    list: bool,
    /// Print one host's variables
    #[arg(long, value_name = "NAME", conflicts_with = "list")]
    host: Option<String>,
}

/// Ansible drops a whole inventory for an exit code, so a site that is down is only a warning.
pub async fn run(context: &Context, args: Args) -> Result<()> {
    let Inventory { hosts, warnings } = context.client()?.call(routes::INVENTORY, ()).await?;
    warnings.iter().for_each(|warning| output::progress(&format!("warning: {warning}")));
    let Some(name) = args.host else {
        output::json(&inventory::dynamic(&hosts));
        return Ok(());
    };
    let unknown = || format!("there is no host `{name}`; {}", did_you_mean(&name, hosts.iter().map(|host| &host.name)));
    output::json(&inventory::variables(
        hosts.iter().find(|host| host.name == name).ok_or_else(|| bad_input(unknown()))?,
    ));
    Ok(())
}
