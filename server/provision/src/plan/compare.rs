//! How an existing VM differs from its declaration.

use std::collections::BTreeSet;

use fleetd_shared::text::abridge;

use super::rebuild::keeps_address;
use super::{Change, Impact, Settings, addresses, cluster, container, hardware};
use crate::vm::{Container, Dropped, Link, Nic, Power, VmSpec, own_text};

pub(super) fn change(field: &str, from: Option<String>, to: String, impact: Impact) -> Option<Change> {
    (from.as_ref() != Some(&to)).then(|| Change { field: field.into(), from, to, impact })
}

/// Like `network` for the first NIC, and `network 2` for the second.
pub(super) fn nic_field(field: &str, number: usize) -> String {
    if number == 0 { field.into() } else { format!("{field} {}", number + 1) }
}

pub(super) fn tags(tags: &BTreeSet<String>) -> String {
    if tags.is_empty() { "none".into() } else { tags.iter().cloned().collect::<Vec<_>>().join(", ") }
}

/// The tags that a VM should have: the declared ones, and any that someone else put there.
pub fn wanted_tags(
    present: &BTreeSet<String>,
    applied: &BTreeSet<String>,
    declared: &BTreeSet<String>,
) -> BTreeSet<String> {
    present.difference(applied).chain(declared).cloned().collect()
}

/// Whether a provider's setting says all that the declared one does. Proxmox reorders the parts, rewrites booleans, and
/// puts a volume in place of `STORAGE:SIZE`.
pub fn option_holds(wanted: &str, present: &str) -> bool {
    let spelling = |part: &str| {
        let (key, value) = part.trim().rsplit_once('=').unwrap_or(("", part.trim()));
        let value = match value.to_lowercase().as_str() {
            "on" | "yes" | "true" => "1".into(),
            "off" | "no" | "false" => "0".into(),
            other => other.to_owned(),
        };
        (key.to_owned(), value)
    };
    let allocates = |part: &str| {
        part.split_once(':').is_some_and(|(storage, size)| {
            size.parse::<u32>().is_ok() && present.starts_with(&format!("{storage}:")) && present.contains("-disk-")
        })
    };
    wanted.split(',').all(|part| allocates(part) || present.split(',').any(|own| spelling(own) == spelling(part)))
}

/// A text of any length on one line.
pub(super) fn excerpt(text: &str) -> String {
    format!("{:?}", abridge(text, 60))
}

/// A provider that has no names for its guests has no descriptions either.
fn description(wanted: &VmSpec, settings: &Settings) -> Option<Change> {
    let present = settings.name.as_ref().map(|_| own_text(&settings.description))?;
    let text = wanted.description.as_ref().filter(|text| **text != present)?;
    Some(Change { field: "description".into(), from: Some(excerpt(&present)), to: excerpt(text), impact: Impact::Live })
}

fn startup(wanted: &VmSpec, settings: &Settings) -> [Option<Change>; 2] {
    let Some(present) = settings.startup else { return [None, None] };
    let compare = |field, present: Option<u32>, wanted: Option<u32>, unit| {
        let text = |number| format!("{number}{unit}");
        change(field, Some(present.map_or("not set".into(), text)), text(wanted?), Impact::Live)
    };
    [
        compare("start_order", present.order, wanted.startup.order, ""),
        compare("start_delay", present.delay, wanted.startup.delay, "s"),
    ]
}

/// Only what is declared is compared.
pub(super) fn in_place(wanted: &VmSpec, applied: &VmSpec, settings: &Settings) -> Vec<Change> {
    fn compare<T: ToString>(field: &str, present: Option<T>, wanted: Option<T>, impact: Impact) -> Option<Change> {
        change(field, Some(present?.to_string()), wanted?.to_string(), impact)
    }
    let restart =
        if settings.running && wanted.power != Some(Power::Stopped) { Impact::NeedsReboot } else { Impact::Live };
    let unless_able = |is_able| if is_able { Impact::Live } else { restart };
    let is_off = |balloon: Option<fleetd_shared::units::Size>| balloon.is_some_and(|size| size.0 == 0);
    let (dropped, present_tags) = (Dropped::default().between(applied, wanted), settings.tags.as_ref());
    let power = |is_running| if is_running { "running" } else { "stopped" };
    let mut changes = Vec::from_iter([
        compare(
            "name",
            settings.name.as_ref(),
            Some(&wanted.name).filter(|_| !wanted.ignore.contains("name")),
            unless_able(settings.abilities.renames),
        ),
        compare("cores", settings.cores, wanted.cores, unless_able(settings.abilities.resizes)),
        compare("sockets", settings.sockets, wanted.sockets, restart),
        compare("cpu", settings.cpu.as_ref(), wanted.cpu.as_ref(), restart),
        compare("memory", settings.memory, wanted.memory, unless_able(settings.abilities.resizes)),
        compare(
            "balloon",
            settings.balloon,
            wanted.balloon,
            if is_off(settings.balloon) != is_off(wanted.balloon) { restart } else { Impact::Live },
        ),
        description(wanted, settings),
        compare(
            "tags",
            present_tags.map(tags),
            present_tags.map(|present| tags(&wanted_tags(present, &dropped.tags, &wanted.tags))),
            Impact::Live,
        ),
        compare("pool", settings.pool.as_ref(), wanted.pool.as_ref(), Impact::Live),
        compare("start_at_boot", settings.start_at_boot, wanted.start_at_boot, Impact::Live),
    ]);
    changes.extend(hardware::changes(wanted, &dropped, settings, restart).into_iter().map(Some));
    changes.extend(addresses::changes(wanted, settings, restart).into_iter().map(Some));
    changes.extend(container::changes(wanted, &dropped, settings, restart).into_iter().map(Some));
    changes.extend(startup(wanted, settings));
    changes.extend(cluster::changes(wanted, &dropped, settings).into_iter().map(Some));
    for (present, (key, value)) in
        settings.options.iter().flat_map(|present| std::iter::repeat(present).zip(&wanted.options))
    {
        let (present, impact) =
            (present.get(key), if settings.live_options.contains(&key.as_str()) { Impact::Live } else { restart });
        changes.push(
            change(&format!("options.{key}"), present.cloned(), value.clone(), impact)
                .filter(|_| !present.is_some_and(|present| option_holds(value, present))),
        );
    }
    changes.push(compare(
        "power",
        Some(power(settings.running)),
        wanted.power.map(|wanted| power(wanted == Power::Running)),
        Impact::Live,
    ));
    changes.into_iter().flatten().collect()
}

/// The declared spec, with what only creation sets taken from the applied one. A NIC whose address would have to change
/// stays as it is, because a new bridge or MAC alone would cut the guest off.
pub(super) fn updated(declared: &VmSpec, applied: &VmSpec) -> VmSpec {
    if applied.imported {
        return VmSpec { site: applied.site.clone(), guest_id: applied.guest_id, imported: true, ..declared.clone() };
    }
    let nic = |(number, wanted): (usize, &Nic)| match applied.nics.get(number) {
        Some(given) if keeps_address(wanted, Some(given)) => {
            Some(Nic { link: Link { mac: given.link.mac.clone(), ..wanted.link.clone() }, ..given.clone() })
        }
        None => keeps_address(wanted, None).then(|| wanted.clone()),
        given => given.cloned(),
    };
    let VmSpec {
        site,
        node,
        guest_id,
        template,
        image,
        installer,
        linked,
        firmware,
        agentless,
        family,
        cloud_config,
        network_config,
        lacks_cloud_init,
        ..
    } = applied.clone();
    let nics = declared.nics.iter().enumerate().map_while(nic).collect();
    let container = declared.container.clone().zip(applied.container.as_ref()).map(|(wanted, given)| Container {
        is_privileged: given.is_privileged,
        id_map: given.id_map.clone(),
        ..wanted
    });
    VmSpec {
        site,
        node: declared.node.clone().or(node),
        node_was_chosen: declared.node.is_none(),
        guest_id,
        template,
        image,
        installer,
        imported: false,
        linked,
        firmware,
        agentless,
        family,
        cloud_config,
        network_config,
        lacks_cloud_init,
        nics,
        container,
        ..declared.clone()
    }
}
