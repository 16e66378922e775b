//! libvirt's own networks. One that fleetd creates has the name of its bridge.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::Libvirt;
use super::domain::NAMESPACE;
use super::virsh::INPUT;
use super::xml::{self, Element, element, escape};
use crate::providers::ProviderError::Failed;
use crate::providers::{OwnNetwork, Result};

/// What a network's XML says.
pub(super) struct Network {
    pub name: String,
    /// The host's own, on the network's bridge.
    pub addresses: Vec<IpNet>,
    /// Like `nat` or `route`. An isolated network has none.
    pub forwarding: Option<String>,
    pub is_active: bool,
    has_dhcp: bool,
    has_guests: bool,
    uuid: String,
    /// The fleet that created it.
    fleet: Option<String>,
}

impl Network {
    fn parse(text: &str, active: &[String]) -> Result<Self> {
        let document = xml::parse(text)?;
        let root = document.root_element();
        let address = |ip: roxmltree::Node<'_, '_>| {
            let from_mask = || ipnet::ip_mask_to_prefix(ip.attribute("netmask")?.parse().ok()?).ok();
            let prefix = ip.attribute("prefix").and_then(|prefix| prefix.parse().ok()).or_else(from_mask)?;
            IpNet::new(ip.attribute("address")?.parse().ok()?, prefix).ok()
        };
        let name = root.get("name").unwrap_or_default().to_owned();
        Ok(Self {
            addresses: root.all("ip").filter_map(address).collect(),
            forwarding: root.at("forward").map(|forward| forward.attribute("mode").unwrap_or("nat").into()),
            is_active: active.contains(&name),
            has_dhcp: root.all("ip").any(|ip| ip.at("dhcp/range").is_some()),
            has_guests: root.has_attribute("connections"),
            uuid: root.get("uuid").unwrap_or_default().into(),
            fleet: root.get("metadata/network/@fleet").map(String::from),
            name,
        })
    }

    /// Whether someone else's network serves DHCP is their business.
    fn is_as(&self, wanted: &OwnNetwork) -> bool {
        let has_dhcp = addresses(wanted).any(|address| dhcp_range(wanted, address).is_some());
        self.addresses.iter().copied().eq(addresses(wanted))
            && self.forwarding.as_deref() == wanted.nat.then_some("nat")
            && (self.has_dhcp == has_dhcp || self.fleet.is_none())
    }
}

/// The host is the gateway.
fn addresses(network: &OwnNetwork) -> impl Iterator<Item = IpNet> {
    network.subnets.iter().filter_map(|(subnet, gateway)| IpNet::new((*gateway)?, subnet.prefix_len()).ok())
}

/// The half of an IPv4 subnet that the gateway is not in, which leaves the other for static addresses.
fn dhcp_range(network: &OwnNetwork, gateway: IpNet) -> Option<(Ipv4Addr, Ipv4Addr)> {
    let (IpNet::V4(subnet), IpAddr::V4(own), true) = (gateway.trunc(), gateway.addr(), network.dhcp) else {
        return None;
    };
    let half = subnet.subnets(subnet.prefix_len() + 1).ok()?.find(|half| !half.contains(&own))?;
    // dnsmasq takes no more than 65,535 addresses.
    let mut hosts = half.subnets(half.prefix_len().max(17)).ok()?.next()?.hosts();
    Some((hosts.next()?, hosts.next_back()?))
}

impl Libvirt {
    pub(super) async fn network_names(&self) -> Result<BTreeSet<String>> {
        Ok(self.virsh.list(&["net-list", "--all", "--name"]).await?.into_iter().collect())
    }

    /// Each as it runs, if it does.
    pub(super) async fn all_networks(&self) -> Result<Vec<Network>> {
        let (names, active) = (self.network_names().await?, self.virsh.list(&["net-list", "--name"]).await?);
        let questions: Vec<_> = names.iter().map(|name| vec!["net-dumpxml", "--network", name]).collect();
        self.virsh.batch(&questions).await?.iter().map(|answer| Network::parse(answer, &active)).collect()
    }

    pub(super) async fn reconcile_networks(&self, wanted: &[OwnNetwork], create: bool) -> Result<Vec<String>> {
        let (present, mut owed) = (self.all_networks().await?, Vec::new());
        for network in wanted {
            let found = present.iter().find(|found| found.name == network.bridge);
            if !found.is_some_and(|found| found.is_active && found.is_as(network)) {
                owed.push(network.name.clone());
                if create {
                    self.put_right(network, found).await?;
                }
            }
        }
        Ok(owed)
    }

    async fn put_right(&self, wanted: &OwnNetwork, found: Option<&Network>) -> Result<()> {
        let name = &wanted.bridge;
        let order = async |command: &str| self.virsh.run(&[command, "--network", name]).await.map(drop);
        match found {
            Some(found) if found.is_as(wanted) => return order("net-start").await,
            Some(found) if found.fleet != Some(self.fleet.to_string()) => {
                return Err(Failed(format!(
                    "the network {name} is not as declared, and this server did not create it; remove `create`, or name another `bridge`"
                )));
            }
            Some(found) if found.has_guests => {
                return Err(Failed(format!(
                    "the network {name} must restart to change, which would cut its guests off; stop them with `fleetd vm stop` first"
                )));
            }
            Some(found) if found.is_active => order("net-destroy").await?,
            _ => {}
        }
        self.virsh.feed(&["net-define", "--file", INPUT], &self.network_xml(wanted, found)).await?;
        order("net-autostart").await?;
        order("net-start").await
    }

    fn network_xml(&self, network: &OwnNetwork, earlier: Option<&Network>) -> String {
        let ip = |address: IpNet| {
            let family = if address.addr().is_ipv4() { "ipv4" } else { "ipv6" };
            let dhcp = dhcp_range(network, address)
                .map(|(first, last)| format!("<dhcp><range start='{first}' end='{last}'/></dhcp>"));
            format!(
                "<ip family='{family}' address='{}' prefix='{}'>{}</ip>",
                address.addr(),
                address.prefix_len(),
                dhcp.unwrap_or_default()
            )
        };
        let (name, fleet, ips) = (escape(&network.bridge), &self.fleet, addresses(network).map(ip).collect::<String>());
        let uuid = earlier.map(|earlier| element("uuid", &earlier.uuid)).unwrap_or_default();
        let forward = if network.nat { "<forward mode='nat'/>" } else { "" };
        format!(
            "<network><name>{name}</name>{uuid}{forward}<bridge name='{name}' delay='0'/>{ips}
               <metadata><fleetd:network xmlns:fleetd='{NAMESPACE}' fleet='{fleet}'/></metadata>
             </network>"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzing_networks() {
        let sample = "<network><name>a</name><forward/><ip address='192.0.2.1' netmask='255.255.255.0'/><ip address='::1' prefix='64'/></network>";
        fleetd_fuzz::texts(&[sample], |text| Network::parse(text, &[]).is_ok());
    }
}
