//! Which guest an entry of a state means. Ids and names are used again, so neither proves it alone. There is no I/O here.

use fleetd_daemon::api::{Unmanaged, UnmanagedVm, VmInfo};
use fleetd_provision::fleet::Fleet;
use fleetd_provision::providers::GuestId;
use fleetd_provision::providers::terraform::Identity;
use fleetd_shared::names::NodeId;

pub const FORGET: &str = "have Terraform forget it and its parts with `tofu state rm`";

/// A guest that is on a site now.
pub struct Candidate<'a> {
    pub site: &'a str,
    pub identity: Identity,
    pub standing: Standing<'a>,
}

pub enum Standing<'a> {
    Unmanaged(&'a UnmanagedVm),
    Imported(&'a NodeId),
    /// fleetd made it, or this directory does not declare it.
    Other(&'a NodeId),
}

pub enum Match<'a> {
    One(&'a Candidate<'a>),
    /// With their sites.
    Several(Vec<&'a str>),
    /// With the reason.
    Nothing(String),
}

/// The guests on the sites that were asked.
pub fn candidates<'a>(sites: &'a [Unmanaged], managed: &'a [VmInfo], fleet: &Fleet) -> Vec<Candidate<'a>> {
    let mut all = Vec::new();
    for Unmanaged { site, vms, .. } in sites {
        all.extend(vms.iter().map(|vm| Candidate {
            site,
            identity: of_unmanaged(vm),
            standing: Standing::Unmanaged(vm),
        }));
        for vm in managed.iter().filter(|vm| vm.site == *site) {
            let declared = fleet.machines.get(&vm.id).and_then(|machine| machine.vm.as_ref());
            let (name, uuid) = (Some(vm.id.to_string()), vm.uuid.as_ref().map(|uuid| uuid.to_lowercase()));
            let mut identity = Identity { guest_id: vm.guest_id, name, uuid, ..Identity::default() };
            let Some(spec) = declared.map(|vm| &vm.spec).filter(|spec| spec.imported) else {
                all.push(Candidate { site, identity, standing: Standing::Other(&vm.id) });
                continue;
            };
            // An import that failed is on record, and its guest is still unmanaged.
            if vms.iter().all(|listed| !listed.guest.is_declared_as(spec)) {
                identity.name = (!spec.ignore.contains("name")).then(|| spec.name.clone());
                identity.macs = spec.macs().cloned().collect();
                all.push(Candidate { site, identity, standing: Standing::Imported(&vm.id) });
            }
        }
    }
    all
}

fn of_unmanaged(vm: &UnmanagedVm) -> Identity {
    let settings = vm.settings.as_ref();
    let links = settings.and_then(|settings| settings.nics.as_ref()).into_iter().flat_map(|nics| nics.values());
    Identity {
        guest_id: vm.guest.guest_id,
        // A listing may be a few seconds old.
        name: settings.and_then(|settings| settings.name.clone()).or(vm.guest.name.clone()),
        uuid: settings.and_then(|settings| Some(settings.uuid.as_ref()?.to_lowercase())),
        macs: links.filter_map(|link| link.mac.clone()).collect(),
    }
}

/// `silent_sites` are those that did not answer.
pub fn find<'a>(wanted: &Identity, candidates: &'a [Candidate<'a>], silent_sites: &[&str]) -> Match<'a> {
    if wanted.guest_id.is_none() && wanted.uuid.is_none() && wanted.name.is_none() {
        return Match::Nothing("the state has no id for it".into());
    }
    let (mut same, mut reasons) = (Vec::new(), Vec::new());
    for candidate in candidates.iter().filter(|candidate| has_its_place(wanted, &candidate.identity)) {
        match objection(wanted, candidate) {
            None => same.push(candidate),
            Some(reason) => reasons.push(reason),
        }
    }
    // A copy may have the name and the MAC of the guest that has the uuid.
    if same.iter().any(|candidate| shares_uuid(wanted, &candidate.identity)) {
        same.retain(|candidate| shares_uuid(wanted, &candidate.identity));
    }
    let is_proven = |found: &Identity| shares_uuid(wanted, found) || shares_mac(wanted, found);
    match (&same[..], silent_sites) {
        ([one], _) if silent_sites.is_empty() || is_proven(&one.identity) => Match::One(one),
        ([] | [_], [site, ..]) => {
            Match::Nothing(format!("it may be on {site}, which did not answer; try again, or pass --site"))
        }
        ([], _) if reasons.is_empty() => {
            Match::Nothing("it is gone, or on a site that was not asked, or hidden from fleetd's token".into())
        }
        ([], _) => Match::Nothing(reasons.join("; ")),
        _ => Match::Several(same.iter().map(|candidate| candidate.site).collect()),
    }
}

/// Whether a guest has the id of the entry, or, where there are no ids, anything else of it.
fn has_its_place(wanted: &Identity, found: &Identity) -> bool {
    let is_namesake = wanted.name.is_some() && wanted.name == found.name;
    wanted.guest_id == found.guest_id
        && (wanted.guest_id.is_some() || is_namesake || shares_uuid(wanted, found) || shares_mac(wanted, found))
}

fn shares_uuid(wanted: &Identity, found: &Identity) -> bool {
    wanted.uuid.is_some() && wanted.uuid == found.uuid
}

fn shares_mac(wanted: &Identity, found: &Identity) -> bool {
    !wanted.macs.is_disjoint(&found.macs)
}

/// Why this is not taken for the guest of the entry. It has only what the site said, and nothing from the state.
fn objection(wanted: &Identity, Candidate { site, identity: found, standing }: &Candidate<'_>) -> Option<String> {
    let name = found.name.as_deref().unwrap_or_default();
    let word = found.guest_id.map_or(name.into(), |guest_id| guest_id.to_string());
    let is_renamed = wanted.name.is_some() && found.name.is_some() && wanted.name != found.name;
    let difference = match standing {
        Standing::Other(id) => {
            let what = if found.guest_id.is_some() { GuestId::NAME } else { "name" };
            return Some(format!("its {what} on {site} belongs to {id}, which fleetd manages"));
        }
        _ if shares_uuid(wanted, found) => return None,
        _ if wanted.uuid.is_some() && found.uuid.is_some() => "has another uuid than the state has",
        // `fleetd vm rename` may have renamed it since.
        Standing::Imported(_) if shares_mac(wanted, found) => return None,
        _ if is_renamed => "has another name than the state has",
        _ if !wanted.macs.is_empty() && !found.macs.is_empty() && !shares_mac(wanted, found) => {
            "has another MAC than the state has"
        }
        Standing::Unmanaged(_) if wanted.name.is_none() && !shares_mac(wanted, found) => {
            "has the id, but the state has nothing else to know it by"
        }
        _ => return None,
    };
    let shown = if found.guest_id.is_some() { format!("VM {word} ({name})") } else { word.clone() };
    let next_step = match standing {
        Standing::Unmanaged(_) => format!("if it is the same VM, run `fleetd import {word}`"),
        _ => "fleetd manages it already; see whether it is the same VM".into(),
    };
    Some(format!("{shown} on {site} {difference}; {next_step}, and {FORGET}"))
}
