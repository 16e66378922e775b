//! `fleetd vm`: what is done to one VM or container, besides declaring it.

mod rebuild;
mod snapshots;

use std::time::Duration;

use anyhow::{Result, bail};
use fleetd_daemon::api::{MachineStatus, Stage, VmOrder, routes};
use fleetd_daemon::names::{declared_name, id_of_vm};
use fleetd_provision::vm::GuestKind;
use fleetd_shared::names::NodeId;

use super::flags::{ConfirmFlags, WaitFlags};
use super::status::place;
use super::{apply, declare};
use crate::client::Client;
use crate::exit::{self, bad_input};
use crate::output::progress;
use crate::output::stages::describe;
use crate::watch::machines::{is_linked, wait_for, wait_for_link, wait_for_operation};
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
    /// Ask a VM's guest to shut down, and fail if it does not in time
    Stop(Shutdown),
    /// Shut a VM down and start it again, which also makes its pending changes
    Reboot(Shutdown),
    /// Give VMs a new system and a new key, and keep their further disks
    Rebuild(rebuild::Args),
    /// Take a snapshot of a VM's disks, or delete one
    Snapshot(snapshots::TakeArgs),
    /// List a VM's snapshots
    Snapshots {
        /// The VM's name
        name: NodeId,
    },
    /// Put a VM's disks back as a snapshot has them, and wait until it is ready
    Restore(snapshots::RestoreArgs),
    /// Move a VM to another node of its cluster; a container that runs is restarted there
    #[command(mut_arg("timeout", WaitFlags::without_batches))]
    Migrate {
        /// The VM's name
        name: NodeId,
        /// The node that it is to be on
        node: String,
        #[command(flatten)]
        wait: WaitFlags,
    },
    /// Go on with a VM whose first boot failed, or that cannot fill a disk, and wait until it is ready
    Continue(Switch),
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
        confirm: ConfirmFlags,
    },
    /// Print a VM's addresses
    Address {
        /// The VM's name
        name: NodeId,
    },
}

#[derive(clap::Args)]
#[command(mut_arg("timeout", WaitFlags::without_batches))]
pub struct Switch {
    /// The VM's name
    name: NodeId,
    #[command(flatten)]
    wait: WaitFlags,
}

#[derive(clap::Args)]
pub struct Shutdown {
    #[command(flatten)]
    switch: Switch,
    /// Cut the power at once, even during a state run; the guest may lose data
    #[arg(long)]
    force: bool,
}

pub fn run(context: &Context, command: Command) -> Result<()> {
    match command {
        Command::Declare(command) => declare::run(context, command),
        Command::Operate(operation) => block_on(operate(context, operation)),
    }
}

async fn operate(context: &Context, operation: Operation) -> Result<()> {
    let client = context.client_of_this_fleet().await?;
    match operation {
        Operation::Start(args) => switch(context, &client, args, VmOrder::Start).await,
        Operation::Continue(args) => switch(context, &client, args, VmOrder::Continue).await,
        Operation::Stop(args) => {
            let order = if args.force { VmOrder::ForceStop } else { VmOrder::Stop };
            switch(context, &client, args.switch, order).await
        }
        Operation::Reboot(args) => {
            let order = if args.force { VmOrder::ForceReboot } else { VmOrder::Reboot };
            switch(context, &client, args.switch, order).await
        }
        Operation::Rebuild(args) => rebuild::run(context, &client, args).await,
        Operation::Snapshot(args) => snapshots::take(context, &client, args).await,
        Operation::Snapshots { name } => snapshots::list(context, &client, &name).await,
        Operation::Restore(args) => snapshots::restore(context, &client, args).await,
        Operation::Migrate { name, node, wait } => {
            let machine = carry_out(&client, &name, &VmOrder::Migrate(node.clone()), wait.timeout).await?;
            context.out.print(&machine, |machine| format!("{} is on {node}.", machine.id));
            Ok(())
        }
        Operation::Rename { name, new_name, confirm } => rename(context, &client, &name, &new_name, confirm).await,
        Operation::Forget { name, yes } => {
            let name = client.call(routes::RESOLVE_NAME, &name).await?;
            terminal::confirm(&format!("Stop managing {name}?"), yes)?;
            let vm = client.call(routes::ORDER_VM, (&name, &VmOrder::Forget)).await?;
            let next = format!(
                "Take it out of the files with `fleetd vm remove {name}`; `fleetd-key delete {name}` also shuts its agent out."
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

async fn switch(context: &Context, client: &Client, Switch { name, wait }: Switch, order: VmOrder) -> Result<()> {
    let vm = client.call(routes::ORDER_VM, (&name, &order)).await?;
    let machines = wait_for(client, vm.id, wait.timeout).await?;
    report(context, &machines);
    let stops = matches!(order, VmOrder::Stop | VmOrder::ForceStop);
    let wanted = if stops { Stage::Stopped } else { Stage::Ready };
    let succeeded = machines.iter().all(|machine| machine.stage == wanted);
    if stops && succeeded {
        progress("`fleetd apply` starts it again, unless it has `power: stopped` or `ignore: [power]`.");
    }
    exit::unless(succeeded)
}

fn report(context: &Context, machines: &Vec<MachineStatus>) {
    context.out.print(machines, |machines| {
        machines.iter().map(|machine| format!("{}: {}\n", machine.id, describe(machine))).collect()
    });
}

/// For an order that may fail and leave the guest as it was.
async fn carry_out(client: &Client, name: &NodeId, order: &VmOrder, timeout: Duration) -> Result<MachineStatus> {
    let vm = client.call(routes::ORDER_VM, (name, order)).await?;
    let Some(machine) = wait_for_operation(client, vm.id, timeout).await? else {
        bail!("stopped waiting; the server carries on, and `fleetd status {name}` shows how far it is");
    };
    match &machine.failed_order {
        Some(error) => bail!("{name} is as it was: {error}"),
        // A container has to start on its new node.
        None if matches!(order, VmOrder::Migrate(_)) && machine.stage == Stage::Failed && is_container(&machine) => {
            bail!("{name} has moved, and is not well: {}", describe(&machine))
        }
        None => Ok(machine),
    }
}

fn is_container(machine: &MachineStatus) -> bool {
    machine.vm.as_ref().is_some_and(|vm| vm.kind == GuestKind::Container)
}

async fn rename(context: &Context, client: &Client, from: &NodeId, to: &NodeId, confirm: ConfirmFlags) -> Result<()> {
    let fleet = context.fleet()?;
    let from = &names::in_files(&fleet, from)?;
    let to = &id_of_vm(to, &fleet.settings).map_err(bad_input)?;
    let edit = crate::edit::rename(context, from.as_str(), declared_name(to.as_str(), &fleet.settings))?;
    let host_name = match fleet.machines.get(from).and_then(|machine| machine.vm.as_ref()).map(|vm| vm.spec.kind()) {
        Some(GuestKind::Container) => "It gets the new host name at its next start.",
        _ => "The guest keeps its host name.",
    };
    terminal::confirm(&format!("Rename {from} to {to}, and apply it? {host_name}"), confirm.yes)?;
    let was_linked = is_linked(client, from).await?;
    client.call(routes::ORDER_VM, (from, &VmOrder::Rename(to.clone()))).await?;
    edit.write().map_err(|error| {
        error.context(format!("the server now knows {from} as {to}; rename it in the files by hand"))
    })?;
    // The agent links again under its new name. Until then, the plan would take it for offline.
    if was_linked {
        wait_for_link(client, to).await?;
    }
    apply::these(context, client, std::slice::from_ref(to), confirm).await
}
