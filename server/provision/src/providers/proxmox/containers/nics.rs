//! A container's NIC, like `name=eth0,bridge=vmbr0,hwaddr=…,ip=192.0.2.7/24,gw=192.0.2.1`. There is no I/O here.

use super::super::nics::{link, live_part, set_link};
use super::super::properties::Properties;
use crate::vm::{Addressing, Nic};

/// One whose addresses are left to the guest reads as one that asks for them.
pub(super) fn read(nic: &Properties) -> Nic {
    let addressing = |key| match nic.get(key)? {
        "dhcp" => Some(Addressing::Dhcp),
        "auto" => Some(Addressing::Auto),
        address => address.parse().ok().map(Addressing::Static),
    };
    let gateway = |key| nic.get(key).and_then(|gateway| gateway.parse().ok());
    let (first, six) = match (addressing("ip"), addressing("ip6")) {
        (None, Some(only @ Addressing::Static(_))) => ((only, gateway("gw6")), (None, None)),
        (four, six) => ((four.unwrap_or(Addressing::Dhcp), gateway("gw")), (six, gateway("gw6"))),
    };
    let mut link = link(nic);
    (link.mac, link.options.model) = (nic.get("hwaddr").map(str::to_lowercase), None);
    Nic {
        link,
        addressing: first.0,
        gateway: first.1,
        addressing6: six.0,
        gateway6: six.1,
        dns: Vec::new(),
        search_domain: None,
    }
}

pub(super) fn new(number: usize, mac: &str, wanted: &Nic) -> Properties {
    let mut nic = Properties::parse(&format!("name=eth{number},hwaddr={}", mac.to_uppercase()));
    set_link(&mut nic, &wanted.link);
    set_addresses(&mut nic, wanted);
    nic
}

/// A running container gets only what leaves its addresses as they are.
pub(super) fn changed(mut nic: Properties, wanted: &Nic, is_running: bool) -> Properties {
    match (is_running, wanted.needs_restart_from(&read(&nic))) {
        (true, true) => {}
        (true, false) => set_link(&mut nic, &live_part(&wanted.link)),
        (false, has_other_addresses) => {
            set_link(&mut nic, &wanted.link);
            if has_other_addresses {
                nic.update("hwaddr", wanted.link.mac.as_ref().map(|mac| mac.to_uppercase()));
                set_addresses(&mut nic, wanted);
            }
        }
    }
    nic
}

fn set_addresses(nic: &mut Properties, wanted: &Nic) {
    ["ip", "gw", "ip6", "gw6"].into_iter().for_each(|key| nic.set(key, None));
    for (position, (addressing, gateway)) in wanted.routes().enumerate() {
        let version = if addressing.address().map_or(position > 0, |address| address.is_ipv6()) { "6" } else { "" };
        nic.set(&format!("ip{version}"), Some(addressing.to_string()));
        nic.set(&format!("gw{version}"), gateway.map(|gateway| gateway.to_string()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_read_is_written_the_same() {
        for addresses in [
            "ip=dhcp",
            "ip=192.0.2.7/24,gw=192.0.2.1,ip6=auto",
            "ip=dhcp,ip6=2001:db8::7/64,gw6=2001:db8:1:2::1",
            "ip6=2001:db8::7/64,gw6=2001:db8::1",
        ] {
            let text = format!("name=eth1,hwaddr=BC:24:11:00:00:01,bridge=vmbr0,tag=7,{addresses}");
            let nic = read(&Properties::parse(&text));
            assert_eq!(new(1, nic.link.mac.as_ref().unwrap(), &nic).to_string(), text);
        }
    }

    #[test]
    fn addresses_that_are_left_to_the_guest_stay_so() {
        let manual = Properties::parse("name=eth0,bridge=vmbr0,hwaddr=BC:24:11:00:00:01,ip=manual,type=veth");
        assert_eq!(changed(manual.clone(), &read(&manual), false), manual);
    }
}
