//! A NIC as a VM's configuration has it, like `virtio=BC:24:11:00:00:01,bridge=vmbr0`. There is no I/O here.

use std::net::IpAddr;

use super::properties::Properties;
use crate::vm::{Addressing, Link, Nic, NicOptions};

pub(super) const MODELS: [&str; 14] = [
    "virtio",
    "e1000",
    "e1000e",
    "e1000-82540em",
    "e1000-82544gc",
    "e1000-82545em",
    "i82551",
    "i82557b",
    "i82559er",
    "ne2k_isa",
    "ne2k_pci",
    "pcnet",
    "rtl8139",
    "vmxnet3",
];

/// The MAC is the value of the model's name.
fn model_and_mac(nic: &Properties) -> Option<(&str, &str)> {
    nic.pairs().find(|(_, value)| value.matches(':').count() == 5)
}

pub(super) fn link(nic: &Properties) -> Link {
    let (model, mac) = model_and_mac(nic).unzip();
    Link {
        bridge: nic.get("bridge").unwrap_or("none").into(),
        vlan: nic.get("tag").and_then(|tag| tag.parse().ok()),
        mac: mac.map(str::to_lowercase),
        options: NicOptions {
            model: model.map(String::from),
            // A 1 stands for the bridge's own.
            mtu: nic.get("mtu").and_then(|mtu| mtu.parse().ok()).filter(|mtu| *mtu > 1),
            rate: Some(nic.rate("rate")),
            firewall: Some(nic.flag("firewall").unwrap_or(false)),
            link_down: Some(nic.flag("link_down").unwrap_or(false)),
        },
    }
}

/// Keeps all that the link leaves open: above all the MAC, which Proxmox would otherwise choose anew.
pub(super) fn with_link(present: Option<Properties>, wanted: &Link) -> Properties {
    let mut nic = present.unwrap_or_default();
    let present = link(&nic);
    let model = wanted.options.model.as_ref().or(present.options.model.as_ref()).map_or("virtio", String::as_str);
    let mac = wanted.mac.as_ref().or(present.mac.as_ref());
    if (Some(model), mac) != (present.options.model.as_deref(), present.mac.as_ref()) {
        let main = mac.map_or(model.into(), |mac| format!("{model}={}", mac.to_uppercase()));
        nic.set_main(present.options.model.as_deref().unwrap_or(model), &main);
    }
    set_link(&mut nic, wanted);
    nic
}

/// The part that a container's NIC has under the same keys.
pub(super) fn set_link(nic: &mut Properties, wanted: &Link) {
    nic.update("bridge", Some(wanted.bridge.clone()));
    if wanted.vlan != link(nic).vlan {
        nic.set("tag", wanted.vlan.map(|vlan| vlan.to_string()));
    }
    nic.update("mtu", wanted.options.mtu.map(|mtu| mtu.to_string()));
    nic.set_rate("rate", wanted.options.rate);
    nic.set_flag("firewall", wanted.options.firewall, false);
    nic.set_flag("link_down", wanted.options.link_down, false);
}

/// Without what makes Proxmox unplug the NIC of a running VM.
pub(super) fn live_part(link: &Link) -> Link {
    Link { options: NicOptions { model: None, mtu: None, ..link.options.clone() }, ..link.clone() }
}

/// The addresses, for Proxmox's own cloud-init drive.
pub(super) fn ipconfig(nic: &Nic) -> String {
    let part = |addressing: Addressing, gateway: Option<IpAddr>, version: &str| match addressing {
        Addressing::Static(address) => {
            let version = if address.addr().is_ipv6() { "6" } else { "" };
            let gateway = gateway.map(|gateway| format!(",gw{version}={gateway}")).unwrap_or_default();
            format!("ip{version}={address}{gateway}")
        }
        other => format!("ip{version}={other}"),
    };
    let first = part(nic.addressing, nic.gateway, "");
    match nic.addressing6 {
        Some(six) => format!("{first},{}", part(six, nic.gateway6, "6")),
        None => first,
    }
}
