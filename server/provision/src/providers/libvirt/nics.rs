//! Writes NICs into a domain's XML. There is no I/O here.

use std::collections::BTreeSet;

use super::devices::{Interface, USER_NETWORK};
use super::domain::Domain;
use super::tag::Tag;
use crate::providers::Result;
use crate::vm::{Link, NicOptions, Vm};

/// Plugs a NIC in where `link` says. `networks` are libvirt's own, and any other `bridge` is one of the host's.
fn plugged_in(nic: Tag, link: &Link, networks: &BTreeSet<String>) -> Tag {
    let nic = nic.without(&["source", "vlan"]);
    let mut nic = match &link.bridge {
        name if networks.contains(name) => nic.with("@type", "network").with("source/@network", name),
        name if name == USER_NETWORK => nic.with("@type", "user"),
        name => nic.with("@type", "bridge").with("source/@bridge", name),
    };
    nic.set_or_remove("vlan/tag/@id", link.vlan);
    if let Some(mac) = &link.mac {
        nic.set("mac/@address", mac);
    }
    nic
}

/// Sets what is wanted and is not `present`.
fn with_options(mut nic: Tag, wanted: &NicOptions, present: &NicOptions) -> Tag {
    if let Some(model) = wanted.model.as_ref().filter(|_| wanted.model != present.model) {
        nic.set("model/@type", model);
    }
    if let Some(mtu) = wanted.mtu {
        nic.set("mtu/@size", mtu);
    }
    if let Some(rate) = wanted.rate.filter(|_| wanted.rate != present.rate) {
        nic.remove("bandwidth");
        if rate.0 > 0 {
            nic.set("bandwidth/inbound/@average", rate.0 / 1024);
            nic.set("bandwidth/outbound/@average", rate.0 / 1024);
        }
    }
    if let Some(is_down) = wanted.link_down.filter(|_| wanted.link_down != present.link_down) {
        nic.set("link/@state", if is_down { "down" } else { "up" });
    }
    nic
}

/// A NIC as a running guest can take it: with the model and the MTU that it has now.
pub(super) fn for_running_guest(nic: &Interface, running: &Interface) -> Tag {
    let mut tag = nic.tag.clone().without(&["mtu"]);
    tag.set_or_remove("model/@type", running.tag.get("model/@type"));
    tag.set_or_remove("mtu/@size", running.link.options.mtu);
    tag
}

impl Domain {
    pub fn with_nic(&self, number: usize, link: &Link, vm: &Vm, networks: &BTreeSet<String>) -> Result<Self> {
        if let Some(present) = self.nics.get(&number) {
            let nic = present.tag.clone();
            let nic = if link.is_met_by(&present.link) { nic } else { plugged_in(nic, link, networks) };
            let nic = with_options(nic, &link.options, &present.link.options);
            return if nic == present.tag { Ok(self.clone()) } else { self.with_replaced(&present.place, nic) };
        }
        let nic = Tag::new("interface").with("mac/@address", vm.mac(number)).with("model/@type", "virtio");
        let nic = with_options(plugged_in(nic, link, networks), &link.options, &NicOptions::default());
        let domain = match self.nics.range(number..).next() {
            Some((_, later)) => self.with_replaced(&(later.place.start..later.place.start), nic)?,
            None => self.with_device(nic)?,
        };
        let mut note = self.note.clone();
        note.gaps.remove(&number);
        domain.with_note(&note)
    }

    pub fn without_nics(&self, numbers: &BTreeSet<usize>) -> Result<Self> {
        let (gone, kept): (Vec<_>, Vec<_>) = self.nics.iter().partition(|(number, _)| numbers.contains(number));
        let last_kept = kept.last().map(|(number, _)| **number);
        let mut note = self.note.clone();
        note.gaps.extend(gone.iter().map(|(number, _)| **number).filter(|number| Some(*number) < last_kept));
        self.edited(|_, _, edits| gone.iter().for_each(|(_, nic)| edits.replace(nic.place.clone(), "")))?
            .with_note(&note)
    }
}
