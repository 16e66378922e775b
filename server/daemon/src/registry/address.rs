//! Which of a machine's addresses others should use. There is no I/O here.

use std::net::IpAddr;

use fleetd_provision::fleet::AddressRule;

/// The first rule that fits, or else the route to the server. `usable` has no container's bridge and no privacy
/// address, so a route that is not among them gives way to one that is.
pub(crate) fn choose(rules: &[AddressRule], usable: &[(String, IpAddr)], route: IpAddr) -> IpAddr {
    let fitting = |rule: &AddressRule| usable.iter().find(|(interface, ip)| rule.matches(interface, *ip));
    let is_fine = route.is_loopback() || usable.iter().any(|(_, ip)| *ip == route);
    let substitute = || usable.iter().min_by_key(|(_, ip)| ip.is_ipv4() != route.is_ipv4()).filter(|_| !is_fine);
    rules.iter().find_map(fitting).or_else(substitute).map_or(route, |(_, ip)| *ip)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_beats_the_route_and_a_second_lease_beats_nothing() {
        let usable =
            [("eth0", "192.0.2.9"), ("eth0", "192.0.2.150"), ("eth0", "2001:db8::9"), ("eth1", "198.51.100.9")]
                .map(|(interface, ip)| (interface.to_owned(), ip.parse().unwrap()));
        for (rules, route, chosen) in [
            (&[][..], "198.51.100.9", "198.51.100.9"),
            (&["192.0.2.0/24"], "198.51.100.9", "192.0.2.9"),
            (&["203.0.113.0/24", "eth1"], "192.0.2.9", "198.51.100.9"),
            (&["eth*"], "198.51.100.9", "192.0.2.9"),
            (&["::/0"], "192.0.2.9", "2001:db8::9"),
            (&["wg0"], "192.0.2.9", "192.0.2.9"),
            (&[], "172.17.0.1", "192.0.2.9"),
            (&[], "2001:db8::abcd", "2001:db8::9"),
            (&[], "127.0.0.1", "127.0.0.1"),
        ] {
            let rules: Vec<AddressRule> = rules.iter().map(|rule| rule.parse().unwrap()).collect();
            assert_eq!(choose(&rules, &usable, route.parse().unwrap()).to_string(), chosen, "{rules:?} {route}");
        }
    }
}
