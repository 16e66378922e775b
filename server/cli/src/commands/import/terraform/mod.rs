//! `fleetd import --terraform-state`. The state only says which guests are meant: all that is declared comes from the
//! hypervisor, and nothing from the state goes to the server.

mod address;
mod handover;
mod matching;
mod state;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{IsTerminal, Read, stdin};
use std::path::Path;

use anyhow::Result;
use fleetd_daemon::api::{StatusQuery, Unmanaged, VmInfo, routes};
use fleetd_provision::fleet::Document;
use fleetd_provision::plan::UnmanagedGuest;
use fleetd_provision::providers::terraform::{Identity, Kind};
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{counted, did_you_mean};
use fleetd_shared::{fs, limits};

use self::handover::{Handover, Outcomes};
use self::matching::{Candidate, Match, Standing};
use self::state::Instance;
use super::declarations::Declarations;
use super::{Args, apply, begin, profiles, unmanaged, warn_of_silent, write};
use crate::client::Client;
use crate::exit::{self, bad_input};
use crate::output::{Format, progress};
use crate::{Context, terminal};

const TAINTED: &str =
    "tainted, so Terraform would replace it; if it is sound, run `tofu untaint` on it and import again";
const NAMED_TWICE: &str = "another resource means the same VM; import that VM by its name";
const UNFINISHED: &str = "it is declared, but not adopted yet; run this command again";

pub async fn run(context: &Context, file: &Path, args: &Args) -> Result<()> {
    let instances = read_state(file)?;
    let client = context.client_of_this_fleet().await?;
    let mut declarations = begin(context, &client, args).await?;
    let known_sites = &declarations.fleet.sites;
    if let Some(site) = args.site.as_ref().filter(|site| !known_sites.contains_key(*site)) {
        return Err(bad_input(format!("there is no site `{site}`; {}", did_you_mean(site, known_sites.keys()))));
    }

    let sites = inspect(context, &client, args, &instances).await?;
    warn_of_silent(&sites);
    let status = client.call(routes::STATUS, &StatusQuery::default()).await?;
    let managed = Vec::from_iter(status.machines.into_iter().filter_map(|machine| machine.vm));
    let (mut outcomes, due) = choose(&instances, &sites, &managed, &mut declarations)?;

    if !declarations.is_empty() {
        fold(context, &instances, &outcomes, &mut declarations)?;
        write(context, args, &declarations)?;
    }
    let mut applied = Ok(());
    if !due.is_empty() {
        if declarations.is_empty() {
            let question = format!("Manage {}, as already declared?", counted(due.len(), "VM"));
            terminal::confirm(&question, args.confirm.yes)?;
        }
        // Stdout is kept for what Terraform is to be told.
        let aside = Context { out: Format::Progress, ..context.clone() };
        applied = apply::these(&aside, &client, &due, args.confirm).await;
    }
    // Terraform must keep what fleetd has failed to take.
    if applied.is_err() {
        let after = unmanaged(context, &client, args, Vec::new()).await.unwrap_or_default();
        for outcome in outcomes.values_mut() {
            if outcome.as_ref().is_ok_and(|id| due.contains(id) && !has_left(id, &after, &declarations)) {
                *outcome = Err(UNFINISHED.into());
            }
        }
    }
    report(context, &Handover::new(&instances, &outcomes), due.is_empty());
    applied?;
    exit::unless(outcomes.values().all(Result::is_ok))
}

/// The file may be a pipe.
fn read_state(file: &Path) -> Result<Vec<Instance>> {
    let is_piped = file == Path::new("-");
    if is_piped && stdin().is_terminal() {
        return Err(bad_input("`-` reads the state from a pipe; put `tofu state pull |` before this command"));
    }
    let mut bytes = Vec::new();
    let most = limits::TERRAFORM_STATE as u64 + 1;
    let (shown, reading) = match is_piped {
        true => ("the input".into(), stdin().take(most).read_to_end(&mut bytes)),
        false => (file.display().to_string(), File::open(file).and_then(|it| it.take(most).read_to_end(&mut bytes))),
    };
    reading.map_err(|error| {
        bad_input(format!("{}; name a file like terraform.tfstate, or `-` for a pipe", fs::at(file, "read", error)))
    })?;
    if bytes.len() > limits::TERRAFORM_STATE {
        let limit = limits::bytes(limits::TERRAFORM_STATE);
        return Err(bad_input(format!(
            "{shown} is over the limit of {limit} for a state; import the VMs by their names"
        )));
    }
    if is_piped {
        terminal::take_answers_from_terminal();
    }
    state::read(&bytes).map_err(|problem| bad_input(format!("{shown} {problem}")))
}

/// The VMs that Terraform means to have, each with its place among the instances.
fn wanted(instances: &[Instance]) -> impl Iterator<Item = (usize, &Identity)> {
    instances.iter().enumerate().filter_map(|(index, instance)| match &instance.object.kind {
        Kind::Vm(identity) if !instance.is_deposed => Some((index, identity)),
        _ => None,
    })
}

/// The unmanaged guests, with the settings of those that the state may mean. Where guests have no ids that is all of
/// them, because one may have been renamed.
async fn inspect(context: &Context, client: &Client, args: &Args, instances: &[Instance]) -> Result<Vec<Unmanaged>> {
    let ids = BTreeSet::from_iter(wanted(instances).map(|(_, identity)| identity.guest_id));
    let word = |guest: &UnmanagedGuest| guest.guest_id.map(|guest_id| guest_id.to_string()).or(guest.name.clone());
    let listed = unmanaged(context, client, args, Vec::new()).await?;
    let guests = listed.iter().flat_map(|site| &site.vms).map(|vm| &vm.guest);
    let words = guests.filter(|guest| ids.contains(&guest.guest_id)).filter_map(word).collect();
    unmanaged(context, client, args, words).await
}

/// Finds each VM's guest and declares it. Also returns the VMs that an apply has yet to adopt.
fn choose(
    instances: &[Instance],
    sites: &[Unmanaged],
    managed: &[VmInfo],
    declarations: &mut Declarations,
) -> Result<(Outcomes, Vec<NodeId>)> {
    let candidates = matching::candidates(sites, managed, &declarations.fleet);
    let silent = Vec::from_iter(sites.iter().filter(|site| site.error.is_some()).map(|site| site.site.as_str()));
    let (mut outcomes, mut found) = (Outcomes::new(), Vec::new());
    for (index, identity) in wanted(instances) {
        match matching::find(identity, &candidates, &silent) {
            _ if instances[index].is_tainted => drop(outcomes.insert(index, Err(TAINTED.into()))),
            Match::One(candidate) => found.push((index, candidate)),
            Match::Nothing(reason) => drop(outcomes.insert(index, Err(reason))),
            Match::Several(sites) => {
                let (address, sites) = (&instances[index].address, sites.join(" and "));
                return Err(bad_input(format!("{address} fits VMs on {sites}; pass --site to say which is meant")));
            }
        }
    }

    let mut due = Vec::new();
    for (index, candidate) in &found {
        let is_named_twice = found.iter().filter(|(_, other)| std::ptr::eq(*other, *candidate)).count() > 1;
        let outcome = if is_named_twice {
            Err(format!("{NAMED_TWICE}, and {}", matching::FORGET))
        } else {
            declare(candidate, &instances[*index], declarations)
        };
        if let (Ok(id), Standing::Unmanaged(_)) = (&outcome, &candidate.standing) {
            due.push(id.clone());
        }
        outcomes.insert(*index, outcome);
    }
    Ok((outcomes, due))
}

fn declare(candidate: &Candidate<'_>, instance: &Instance, declarations: &mut Declarations) -> Result<NodeId, String> {
    let vm = match candidate.standing {
        Standing::Unmanaged(vm) => vm,
        Standing::Imported(id) | Standing::Other(id) => return Ok(id.clone()),
    };
    let Some(mut settings) = vm.settings.clone() else {
        return Err(vm.obstacle.clone().unwrap_or("it has only just appeared; run this command again".into()));
    };
    if instance.has_secret_notes {
        settings.description.clear();
    }
    match declarations.declared_as(candidate.site, &vm.guest) {
        Some(id) => Ok(id.clone()),
        None => declarations.add_vm(candidate.site, &vm.guest, &settings),
    }
}

fn fold(context: &Context, instances: &[Instance], outcomes: &Outcomes, declarations: &mut Declarations) -> Result<()> {
    let documents = Document::read_all(&context.fleet_directory()?).map_err(exit::mistakes)?;
    let profiles = documents.iter().filter_map(|document| document.node.get("profiles")?.entries().ok()).flatten();
    let taken = profiles.filter_map(|(name, _)| name.string().ok()).collect();
    let hint = |(index, id): (&usize, &Result<NodeId, String>)| {
        Some((id.clone().ok()?, instances[*index].address.telling_name()?))
    };
    let hints = BTreeMap::from_iter(outcomes.iter().filter_map(hint));
    declarations.profiles = profiles::fold(&mut declarations.vms, &hints, taken);
    Ok(())
}

/// Whether a declared VM's site has answered, and no longer lists it as unmanaged.
fn has_left(id: &NodeId, sites: &[Unmanaged], declarations: &Declarations) -> bool {
    let Some(vm) = declarations.fleet.machines.get(id).and_then(|machine| machine.vm.as_ref()) else { return false };
    let site = sites.iter().find(|site| site.site == vm.spec.site && site.error.is_none());
    site.is_some_and(|site| site.vms.iter().all(|listed| !listed.guest.is_declared_as(&vm.spec)))
}

fn report(context: &Context, handover: &Handover, changed_nothing: bool) {
    let summary = match counted(handover.adopted.len(), "VM") {
        _ if handover.adopted.is_empty() => "No VM of this state was adopted.".into(),
        vms if changed_nothing => format!("fleetd already manages {vms} of this state, which Terraform must forget."),
        vms => format!("fleetd now manages {vms} of this state, which Terraform must forget."),
    };
    progress(&format!("{}{summary}", handover.leftovers()));
    context.out.print(handover, Handover::configuration);
}
