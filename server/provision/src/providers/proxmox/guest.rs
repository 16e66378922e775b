//! Where guests are, and what goes through QEMU's guest agent.

use std::net::IpAddr;

use fleetd_shared::address::is_routable;
use reqwest::Method;
use serde_json::Value;

use super::Proxmox;
use super::config::{number, text};
use super::listing::kind_of;
use super::observe::Located;
use super::tasks::Poll;
use crate::first_boot::Invitation;
use crate::providers::ProviderError::Transient;
use crate::providers::{Guest, GuestAccess, GuestId, Result, not_installed};
use crate::vm::{Addressing, GuestKind, Vm};

/// For a container, early releases of Proxmox 8 have only one address of each version.
fn addresses_on(interface: &Value) -> Vec<IpAddr> {
    let written: Vec<&Value> = match interface["ip-addresses"].as_array() {
        Some(listed) => listed.iter().map(|address| &address["ip-address"]).collect(),
        None => vec![&interface["inet"], &interface["inet6"]],
    };
    written.iter().filter_map(|address| address.as_str()?.split('/').next()?.parse().ok()).collect()
}

impl Proxmox {
    pub(super) async fn list_guests(&self) -> Result<Vec<Guest>> {
        self.privileges().await?;
        let mut listing = self.listing().await?;
        // The cluster's listing is ten seconds old, and a node's own is not.
        for (node, _) in listing.inventory().nodes.iter().filter(|(_, free)| free.is_some()) {
            for mut live in self.live_guests(node, &listing).await.unwrap_or_default() {
                let entry = number(&live["vmid"]).and_then(|vmid| listing.guests.get_mut(&vmid)?.as_object_mut());
                entry.zip(live.as_object_mut()).into_iter().for_each(|(entry, live)| entry.append(live));
            }
        }
        let guest = |(vmid, entry): (u32, Value)| Guest {
            kind: kind_of(&entry),
            name: text(&entry["name"]).unwrap_or_else(|| format!("vm-{vmid}")),
            guest_id: Some(GuestId(vmid)),
            uuid: None,
            node: text(&entry["node"]).unwrap_or_default(),
            running: entry["status"] == "running",
            tags: text(&entry["tags"])
                .iter()
                .flat_map(|tags| tags.split_terminator(';'))
                .map(str::to_lowercase)
                .collect(),
        };
        let is_no_template = |(_, entry): &(u32, Value)| number(&entry["template"]) != Some(1);
        Ok(listing.guests.into_iter().filter(is_no_template).map(guest).collect())
    }

    pub(super) async fn find_guest(&self, guest: &Guest) -> Result<GuestAccess> {
        let located = self.read_guest(&guest.node, super::vmid_of(guest.guest_id), guest.kind, None).await?;
        let asked = if guest.running { self.addresses_of(&located).await.unwrap_or_default() } else { Vec::new() };
        let given = || located.own_settings().addressing.into_values().filter_map(Addressing::address).collect();
        let user = located.config.get("ciuser").map(String::from);
        Ok(GuestAccess { addresses: if asked.is_empty() { given() } else { asked }, user })
    }

    pub(super) async fn guest_addresses(&self, vm: &Vm) -> Result<Vec<IpAddr>> {
        self.addresses_of(&self.ours(&mut vm.clone()).await?).await
    }

    async fn interfaces_of(&self, located: &Located) -> Result<Value> {
        if located.kind == GuestKind::Container {
            return Ok(self.client.get(&format!("{}/interfaces", located.path)).await?);
        }
        match self.client.get(&format!("{}/agent/network-get-interfaces", located.path)).await {
            Err(refusal) if refusal.error.to_string().contains("guest agent is not running") => {
                Err(Transient("its guest agent is not running".into()))
            }
            answer => Ok(answer?["result"].take()),
        }
    }

    /// Only the guest's own NICs count, so that Docker's bridge is never taken for its address.
    async fn addresses_of(&self, located: &Located) -> Result<Vec<IpAddr>> {
        let interfaces = self.interfaces_of(located).await?;
        let on_nic = |mac: String| {
            let own = interfaces.as_array().into_iter().flatten().filter(|interface| {
                let own = text(&interface["hardware-address"]).or_else(|| text(&interface["hwaddr"]));
                own.is_some_and(|own| own.eq_ignore_ascii_case(&mac))
            });
            let mut addresses: Vec<IpAddr> = own.flat_map(addresses_on).filter(is_routable).collect();
            addresses.sort_by_key(IpAddr::is_ipv6);
            addresses
        };
        let links = located.own_settings().nics.into_iter().flatten();
        Ok(links.filter_map(|(_, link)| link.mac).flat_map(on_nic).collect())
    }

    pub(super) async fn install_agent(&self, vm: &mut Vm, invitation: Option<&Invitation>) -> Result<()> {
        let Some(invitation) = invitation else { return Ok(()) };
        let path = self.ours(vm).await?.path;
        let failed = |cause: &str| not_installed(vm, cause);
        let parameters = [("command", "/bin/sh".into()), ("input-data", invitation.join_command())];
        let started = self
            .client
            .request(Method::POST, &format!("{path}/agent/exec"), &parameters)
            .await
            .map_err(|refusal| failed(&refusal.error.to_string()))?;
        let mut poll = Poll::new("the agent's installer".into());
        loop {
            let status: Value = self
                .client
                .get(&format!("{path}/agent/exec-status?pid={}", number(&started["pid"]).unwrap_or(0)))
                .await?;
            match (number(&status["exited"]), number(&status["exitcode"])) {
                (Some(1), Some(0)) => return Ok(()),
                (Some(1), _) => {
                    return Err(failed(
                        status["err-data"]
                            .as_str()
                            .or(status["out-data"].as_str())
                            .and_then(|said| said.lines().last())
                            .unwrap_or("its installer failed"),
                    ));
                }
                _ => poll.pause().await?,
            }
        }
    }
}
