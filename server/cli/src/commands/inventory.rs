//! `fleetd inventory`.

use anyhow::Result;
use fleetd_daemon::api::{Inventory, routes};
use fleetd_shared::text::did_you_mean;

use crate::ansible::inventory;
use crate::exit::bad_input;
use crate::{Context, names, output};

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
    let client = context.client()?;
    let Inventory { hosts, warnings } = client.call(routes::INVENTORY, ()).await?;
    warnings.iter().for_each(|warning| output::progress(&format!("warning: {warning}")));
    let Some(name) = args.host else {
        output::json(&inventory::dynamic(&hosts));
        return Ok(());
    };
    // A VM that fleetd does not manage may have another machine's short name as its own.
    let is_exact = hosts.iter().any(|host| host.name == name);
    let name = if is_exact { name } else { names::on_server(&client, &name).await? };
    let unknown = || format!("there is no host `{name}`; {}", did_you_mean(&name, hosts.iter().map(|host| &host.name)));
    output::json(&inventory::variables(
        hosts.iter().find(|host| host.name == name).ok_or_else(|| bad_input(unknown()))?,
    ));
    Ok(())
}
