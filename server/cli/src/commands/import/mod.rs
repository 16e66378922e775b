//! `fleetd import`.

mod declarations;
mod fields;
mod profiles;
mod terraform;

use std::path::PathBuf;

use anyhow::Result;
use fleetd_daemon::api::words::counted_guests;
use fleetd_daemon::api::{SiteQuery, Unmanaged, routes};
use fleetd_provision::providers::GuestId;
use fleetd_shared::text::did_you_mean;

use self::declarations::Declarations;
use super::flags::ConfirmFlags;
use super::{apply, doctor, status};
use crate::client::Client;
use crate::exit::{self, bad_input};
use crate::output::progress;
use crate::{Context, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// Names or vmids [default: only list what could be imported]
    vms: Vec<String>,
    /// Every VM and container that is not managed
    #[arg(long, conflicts_with = "vms")]
    all: bool,
    /// The VMs in this state of Terraform or OpenTofu; - reads it from a pipe
    #[arg(long, value_name = "FILE", conflicts_with_all = ["vms", "all"])]
    terraform_state: Option<PathBuf>,
    /// Also the networks that none of these VMs is on
    #[arg(long)]
    networks: bool,
    /// Only this site
    #[arg(long)]
    site: Option<String>,
    /// Install the agent in each: through qemu-guest-agent in a VM, and through its node in a container
    #[arg(long)]
    agent: bool,
    /// Where the declarations go
    #[arg(long, default_value = "vms/imported.yaml")]
    file: String,
    #[command(flatten)]
    confirm: ConfirmFlags,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    if let Some(state) = &args.terraform_state {
        return terraform::run(context, state, &args).await;
    }
    let client = context.client_of_this_fleet().await?;
    let mut declarations = begin(context, &client, &args).await?;
    let inspect = if args.all { vec!["*".into()] } else { args.vms.clone() };
    let sites = unmanaged(context, &client, &args, inspect).await?;
    let mut is_whole = sites.iter().all(|site| site.error.is_none());
    if args.vms.is_empty() && !args.all && !args.networks {
        context.out.print(&sites, |sites| status::unmanaged(sites).unwrap_or("Every VM is managed.".into()));
        return exit::unless(is_whole);
    }
    warn_of_silent(&sites);
    for word in &args.vms {
        check_names_one(word, &sites)?;
    }

    for (site, vm) in sites.iter().flat_map(|site| site.vms.iter().map(move |vm| (&site.site, vm))) {
        let added = vm.settings.as_ref().map(|settings| declarations.add_vm(site, &vm.guest, settings));
        if let Some(obstacle) = added.and_then(Result::err).or(vm.obstacle.clone()) {
            progress(&format!("Left out {}: {obstacle}", vm.guest.name.as_deref().unwrap_or("a VM with no name")));
            is_whole = false;
        }
    }
    if declarations.is_empty() {
        progress("There is nothing to import.");
        return exit::unless(is_whole);
    }
    write(context, &args, &declarations)?;
    let ids = Vec::from_iter(declarations.vms.into_iter().map(|vm| vm.id));
    if !ids.is_empty() {
        apply::these(context, &client, &ids, args.confirm).await?;
    }
    exit::unless(is_whole)
}

/// No VMs yet, and the networks that `--networks` asks for.
async fn begin(context: &Context, client: &Client, args: &Args) -> Result<Declarations> {
    let mut declarations = Declarations::new(context.fleet()?, args.agent);
    if args.networks {
        for (site, examination) in doctor::examine(context, client, args.site.clone()).await? {
            for (bridge, address, gateway) in &examination.bridges {
                declarations.add_network(&site, bridge, *address, *gateway);
            }
        }
    }
    Ok(declarations)
}

/// Each site's unmanaged VMs. Those that `inspect` names come with their settings.
async fn unmanaged(context: &Context, client: &Client, args: &Args, inspect: Vec<String>) -> Result<Vec<Unmanaged>> {
    let snapshot = Some(client.upload(&context.fleet_directory()?).await?);
    client.call(routes::UNMANAGED, &SiteQuery { snapshot, site: args.site.clone(), inspect }).await
}

fn warn_of_silent(sites: &[Unmanaged]) {
    for site in sites {
        if let Some(error) = &site.error {
            progress(&format!("warning: {}: {error}", site.site));
        }
    }
}

fn check_names_one(word: &str, sites: &[Unmanaged]) -> Result<()> {
    let guests = || sites.iter().flat_map(|site| &site.vms).map(|vm| &vm.guest);
    match guests().filter(|guest| guest.is_called(word)).count() {
        0 => {
            let hint = did_you_mean(word, guests().filter_map(|guest| guest.name.as_ref()));
            Err(bad_input(format!("there is no unmanaged VM `{word}`; {hint}")))
        }
        1 => Ok(()),
        _ => Err(bad_input(format!("several VMs are called `{word}`; give the {}, or pass --site", GuestId::NAME))),
    }
}

/// Shows the declarations, asks, and adds them to the file.
fn write(context: &Context, args: &Args, declarations: &Declarations) -> Result<()> {
    let entries = declarations.entries();
    let edit = crate::edit::add_all(context, &args.file, &entries)?;
    for (section, name, fields) in &entries {
        progress(&format!("+ {section}.{name}: {fields}"));
    }
    let question = format!(
        "Write this to {}, and manage {}?",
        args.file,
        counted_guests(declarations.vms.iter().map(|vm| vm.kind))
    );
    terminal::confirm(&question, args.confirm.yes)?;
    edit.write()
}
