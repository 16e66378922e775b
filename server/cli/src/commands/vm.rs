//! `fleetd vm`: what is done to one VM, besides declaring it.

use anyhow::Result;
use fleetd_daemon::api::{Rollout, Stage, VmOrder, routes};
use fleetd_daemon::names::{declared_name, id_of_vm};
use fleetd_provision::plan::PlanOptions;
use fleetd_shared::names::NodeId;

use super::apply::{self, Consent, Scope};
use super::status::place;
use super::{declare, plan, rollout};
use crate::client::Client;
use crate::exit::{self, bad_input};
use crate::output::progress;
use crate::output::stages::describe;
use crate::{Context, block_on, names, terminal};

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Declare(declare::Command),
    #[command(flatten)]
    Operate(Operation),
}

#[derive(clap::Subcommand)]
pub enum Operation {
    /// Start a VM, and wait until it is ready
    Start(Switch),
    /// Shut a VM down, and switch it off if it does not
    Stop(Switch),
    /// Stop a VM and start it again, which also makes its pending changes
    Reboot(Switch),
    /// Destroy VMs and create them again, each with a new key
    Rebuild {
        /// The VMs' names
        #[arg(required = true)]
        names: Vec<NodeId>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Stop managing a VM, and leave it and its key as they are
    Forget {
        /// The VM's name
        name: NodeId,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
    /// Rename a VM in the fleet's files, on the server and on its hypervisor
    Rename {
        /// The VM's name
        name: NodeId,
        /// The name that it is to have
        new_name: NodeId,
        #[command(flatten)]
        consent: Consent,
    },
    /// Print a VM's addresses
    Address {
        /// The VM's name
        name: NodeId,
    },
}

#[derive(clap::Args)]
pub struct Switch {
    /// The VM's name
    name: NodeId,
    #[command(flatten)]
    patience: rollout::Patience,
}

pub fn run(context: &Context, command: Command) -> Result<()> {
    match command {
        Command::Declare(command) => declare::run(context, command),
        Command::Operate(operation) => block_on(operate(context, operation)),
    }
}

async fn operate(context: &Context, operation: Operation) -> Result<()> {
    let client = context.client()?;
    match operation {
        Operation::Start(args) => switch(context, &client, args, VmOrder::Start).await,
        Operation::Stop(args) => switch(context, &client, args, VmOrder::Stop).await,
        Operation::Reboot(args) => switch(context, &client, args, VmOrder::Reboot).await,
        Operation::Rebuild { names, consent } => rebuild(context, &client, &names, consent).await,
        Operation::Rename { name, new_name, consent } => rename(context, &client, &name, &new_name, consent).await,
        Operation::Forget { name, yes } => {
            let name = client.call(routes::RESOLVE_NAME, &name).await?;
            terminal::confirm(&format!("Stop managing {name}?"), yes)?;
            let vm = client.call(routes::ORDER_VM, (&name, &VmOrder::Forget)).await?;
            let next = format!(
                "Take it out of `vms` with `fleetd vm remove {name}`; `fleetd-key delete {name}` also shuts its agent out."
            );
            context.out.print(&vm, |vm| format!("Forgot {name}, which stays on {}. {next}", place(vm)));
            Ok(())
        }
        Operation::Address { name } => {
            let addresses = client.call(routes::VM_ADDRESSES, &name).await?;
            context.out.print(&addresses, |addresses| addresses.iter().map(|address| format!("{address}\n")).collect());
            Ok(())
        }
    }
}

async fn switch(context: &Context, client: &Client, Switch { name, patience }: Switch, order: VmOrder) -> Result<()> {
    let vm = client.call(routes::ORDER_VM, (&name, &order)).await?;
    let machines = rollout::wait(client, vec![vm.id], None, patience.timeout).await?;
    context.out.print(&machines, |machines| {
        machines.iter().map(|machine| format!("{}: {}\n", machine.id, describe(machine))).collect()
    });
    if order == VmOrder::Stop {
        progress("`fleetd apply` starts it again, unless it has `power: stopped` or `ignore: [power]`.");
    }
    let wanted = if order == VmOrder::Stop { Stage::Stopped } else { Stage::Ready };
    exit::unless(machines.iter().all(|machine| machine.stage == wanted))
}

async fn rebuild(context: &Context, client: &Client, names: &[NodeId], consent: Consent) -> Result<()> {
    let fleet = context.fleet()?;
    let names: Vec<NodeId> = names.iter().map(|name| names::in_files(&fleet, name)).collect::<Result<_>>()?;
    let options = PlanOptions { rebuild: true, ..PlanOptions::default() };
    let mut rollout = Rollout { options, ..apply::send_directory(context, client, Scope::of(&names)).await? };
    let plan = plan::make(client, &mut rollout).await?;
    if let Some(name) = names.iter().find(|name| {
        !plan.vms.iter().any(|vm| vm.id == **name && (vm.unknown || vm.node.is_some() || vm.changes.len() > 1))
    }) {
        return Err(bad_input(format!("the files declare no VM {name}; see `fleetd status`")));
    }
    apply::carry_out(context, client, rollout, plan, Consent { destruction_is_asked_for: true, ..consent }).await
}

async fn rename(context: &Context, client: &Client, from: &NodeId, to: &NodeId, consent: Consent) -> Result<()> {
    let fleet = context.fleet()?;
    let from = &names::in_files(&fleet, from)?;
    let to = &id_of_vm(to, &fleet.settings).map_err(bad_input)?;
    let edit = crate::edit::rename(context, from.as_str(), declared_name(to.as_str(), &fleet.settings))?;
    terminal::confirm(&format!("Rename {from} to {to}, and apply it? The guest keeps its host name."), consent.yes)?;
    client.call(routes::ORDER_VM, (from, &VmOrder::Rename(to.clone()))).await?;
    edit.write().map_err(|error| {
        error.context(format!("the server now knows {from} as {to}; rename it in the files by hand"))
    })?;
    apply::these(context, client, std::slice::from_ref(to), Consent { yes: true, ..consent }).await
}
