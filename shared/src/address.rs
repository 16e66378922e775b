//! Where an agent dials its server.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::str::FromStr;

use crate::diagnostic::Problem;

pub const DEFAULT_PORT: u16 = 7450;

/// A host name or IP address, with a port if one was written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostPort {
    pub host: String,
    pub port: Option<u16>,
}

impl HostPort {
    pub fn or_port(&self, port: u16) -> Self {
        Self { host: self.host.clone(), port: self.port.or(Some(port)) }
    }
}

impl FromStr for HostPort {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let text = text.trim();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(address.into());
        }
        if let Ok(ip) = text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
            return Ok(Self { host: ip.to_string(), port: None });
        }
        let invalid = || Problem::new(format!("`{}` is not HOST or HOST:PORT", text.escape_debug()));
        let (host, port) = match text.split_once(':') {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| invalid())?)),
            None => (text, None),
        };
        let is_broken_ip = host.chars().all(|c| c.is_ascii_digit() || c == '.');
        if crate::names::is_name(host) && !is_broken_ip { Ok(Self { host: host.into(), port }) } else { Err(invalid()) }
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: Some(address.port()) }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') { write!(f, "[{}]", self.host) } else { f.write_str(&self.host) }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

crate::serde_as_text!(HostPort);

/// The wildcard address of the same family as `peer`, with a port for the system to choose.
pub fn any_for(peer: SocketAddr) -> SocketAddr {
    let ip: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    (ip, 0).into()
}

/// This machine's address on its route to `peer`. Nothing is sent.
pub fn source_towards(peer: SocketAddr) -> std::io::Result<IpAddr> {
    let socket = UdpSocket::bind(any_for(peer))?;
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

/// Neither loopback nor link-local.
pub fn is_routable(address: &IpAddr) -> bool {
    !address.is_loopback()
        && match address {
            IpAddr::V4(address) => !address.is_link_local(),
            IpAddr::V6(address) => !address.is_unicast_link_local(),
        }
}

/// Whether an address is not reachable from the internet, as Python's `ipaddress` has it.
pub fn is_private(ip: std::net::IpAddr) -> bool {
    const NETWORKS: &str = "0.0.0.0/8 10.0.0.0/8 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/29 192.0.0.170/31 \
                            192.0.2.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4 \
                            ::/127 ::ffff:0:0/96 100::/64 2001::/23 2001:db8::/32 fc00::/7 fe80::/10";
    NETWORKS.split(' ').any(|network| network.parse::<ipnet::IpNet>().is_ok_and(|network| network.contains(&ip)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_with_and_without_ports() {
        for (text, shown) in
            [("fleet", "fleet:7450"), ("a.b:1", "a.b:1"), ("::1", "[::1]:7450"), ("[::1]:9", "[::1]:9")]
        {
            assert_eq!(text.parse::<HostPort>().unwrap().or_port(DEFAULT_PORT).to_string(), shown);
        }
        for text in ["", "https://fleet", "a:b", "a:70000", "$(reboot)", "192.0.2.300"] {
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }
}
