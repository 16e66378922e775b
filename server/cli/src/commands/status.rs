//! `fleetd status`.

use anyhow::Result;
use fleetd_daemon::api::{MachineStatus, SiteQuery, Stage, StatusQuery, Unmanaged, VmInfo, routes};
use fleetd_provision::plan::UnmanagedGuest;
use fleetd_shared::text::counted;

use crate::Context;
use crate::output::stages::{describe, run_text};
use crate::output::{Format, ago, data, indent, table, word};

#[derive(clap::Args)]
pub struct Args {
    /// A glob, or a compound target like 'T@web and not db-*' [default: every machine]
    target: Option<String>,
    /// Only the VMs that fleetd does not manage
    #[arg(long, conflicts_with = "target")]
    unmanaged: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let client = context.client()?;
    let ask_sites = async || client.call(routes::UNMANAGED, &SiteQuery::default()).await;
    if args.unmanaged {
        context.out.print(&ask_sites().await?, |sites| unmanaged(sites).unwrap_or("Every VM is managed.".into()));
        return Ok(());
    }
    let status = client.call(routes::STATUS, &StatusQuery { target: args.target.clone(), after: None }).await?;
    context.out.print(&status.machines, |machines| text(machines));
    if args.target.is_none()
        && context.out != Format::Json
        && let Some(listing) = unmanaged(&ask_sites().await?)
    {
        data(&format!("\n{listing}"));
    }
    Ok(())
}

pub(super) fn unmanaged(sites: &[Unmanaged]) -> Option<String> {
    let row = |site: &str, vm: &UnmanagedGuest| {
        [
            vm.name.clone().unwrap_or_default(),
            site.into(),
            vm.node.clone(),
            vm.guest_id.map(|guest_id| guest_id.to_string()).unwrap_or_default(),
        ]
    };
    let rows: Vec<_> = sites.iter().flat_map(|site| site.vms.iter().map(|vm| row(&site.site, &vm.guest))).collect();
    let listing = (!rows.is_empty())
        .then(|| table(["UNMANAGED", "SITE", "NODE", "VMID"], rows) + "`fleetd import NAME` adopts one.\n");
    let errors = sites
        .iter()
        .filter_map(|site| Some(format!("The site {} is not listed: {}\n", site.site, site.error.as_ref()?)));
    Some(listing.into_iter().chain(errors).collect::<String>()).filter(|text| !text.is_empty())
}

/// Like `pve/pve-01/100`.
pub(super) fn place(vm: &VmInfo) -> String {
    let parts = [Some(vm.site.clone()), vm.node.clone(), vm.guest_id.map(|guest_id| guest_id.to_string())];
    parts.into_iter().flatten().collect::<Vec<_>>().join("/")
}

pub(super) fn text(machines: &[MachineStatus]) -> String {
    if machines.is_empty() {
        return "There are no machines yet. Declare a VM and run `fleetd apply`, or enrol one with `fleetd join`."
            .into();
    }
    let row = |machine: &MachineStatus| {
        [
            machine.id.to_string(),
            word(&machine.stage),
            machine.vm.as_ref().map(place).unwrap_or_default(),
            machine.address.map(|address| address.to_string()).unwrap_or_default(),
            machine.revision.map(|revision| revision.to_string()).unwrap_or_default(),
            machine
                .last_run
                .as_ref()
                .map(|run| format!("{}: {}", ago(run.finished), run_text(run)))
                .unwrap_or_default(),
            machine.targets.join(","),
        ]
    };
    let notes = |machine: &MachineStatus| {
        let waiting = (machine.stage == Stage::WaitingForKey).then(|| describe(machine));
        let drift = machine.drift.as_ref().filter(|drift| drift.states > 0).map(|drift| {
            let (states, more) =
                (counted(drift.states, "state"), if drift.states > drift.ids.len() { ", …" } else { "" });
            let verb = if drift.enforced { "had drifted before the enforcing run" } else { "had drifted" };
            format!("{}, {states} {verb}: {}{more}", ago(drift.checked), drift.ids.join(", "))
        });
        let notes: Vec<String> =
            waiting.into_iter().chain(drift).chain(machine.detail.clone()).chain(machine.notes.clone()).collect();
        (!notes.is_empty()).then(|| format!("\n{}:\n{}", machine.id, indent(&notes.join("\n"), 2)))
    };
    let table =
        table(["MACHINE", "STAGE", "VM", "ADDRESS", "REVISION", "LAST RUN", "TARGETS"], machines.iter().map(row));
    table + &machines.iter().filter_map(notes).collect::<String>()
}
