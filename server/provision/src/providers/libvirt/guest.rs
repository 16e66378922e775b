//! Where guests are, and what goes through QEMU's guest agent.

use std::net::IpAddr;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::address::is_routable;
use fleetd_shared::limits;
use serde_json::{Value, json};

use super::Libvirt;
use super::domain::Domain;
use super::steps::POLL;
use crate::first_boot::Invitation;
use crate::providers::ProviderError::Transient;
use crate::providers::{Guest, GuestAccess, Result, not_installed};
use crate::vm::Vm;

impl Libvirt {
    pub(super) async fn list_guests(&self) -> Result<Vec<Guest>> {
        let running = self.virsh.list(&["list", "--uuid"]).await?;
        let guest = |domain: Domain| Guest {
            name: domain.called().clone(),
            node: self.node(),
            running: running.contains(&domain.uuid),
            uuid: Some(domain.uuid),
            ..Guest::default()
        };
        Ok(self.domains().await?.into_iter().map(guest).collect())
    }

    pub(super) async fn find_guest(&self, guest: &Guest) -> Result<GuestAccess> {
        let Some(uuid) = guest.uuid.as_ref().filter(|_| guest.running) else { return Ok(GuestAccess::default()) };
        let domain = Domain::parse(&self.virsh.run(&["dumpxml", "--domain", uuid]).await?)?;
        Ok(GuestAccess { addresses: self.addresses_of(&domain).await?, user: None })
    }

    pub(super) async fn guest_addresses(&self, vm: &Vm) -> Result<Vec<IpAddr>> {
        self.addresses_of(&self.ours(vm).await?.lasting).await
    }

    /// Without a guest agent, the leases of libvirt's own networks will do.
    async fn addresses_of(&self, domain: &Domain) -> Result<Vec<IpAddr>> {
        let questions =
            ["agent", "lease"].map(|source| vec!["domifaddr", "--full", "--source", source, "--domain", &domain.uuid]);
        let answers = self.virsh.batch(&questions).await?;
        let table = answers.iter().find(|table| !table.is_empty());
        let table = table.ok_or_else(|| Transient("its guest agent is not running".into()))?;
        Ok(domain.nics.values().flat_map(|nic| &nic.link.mac).flat_map(|mac| addresses_in(table, mac)).collect())
    }

    pub(super) async fn install_agent(&self, vm: &Vm, invitation: Option<&Invitation>) -> Result<()> {
        let Some(invitation) = invitation else { return Ok(()) };
        let uuid = self.ours(vm).await?.lasting.uuid;
        let ask = async |command: &str, arguments: Value| {
            let request = json!({"execute": command, "arguments": arguments}).to_string();
            let answer = self.virsh.run_hidden(&["qemu-agent-command", "--domain", &uuid, "--cmd", &request]).await;
            let answer = answer.map_err(|error| not_installed(vm, &error.to_string()))?;
            Result::<Value>::Ok(serde_json::from_str::<Value>(&answer).unwrap_or_default()["return"].take())
        };
        let script = BASE64_STANDARD.encode(invitation.join_command());
        let started =
            ask("guest-exec", json!({"path": "/bin/sh", "input-data": script, "capture-output": true})).await?;
        let deadline = Instant::now() + limits::TOKEN_LIFE;
        while Instant::now() < deadline {
            let status = ask("guest-exec-status", json!({"pid": started["pid"]})).await?;
            if status["exitcode"] == 0 {
                return Ok(());
            } else if status["exited"] == true {
                let said = status["err-data"].as_str().or(status["out-data"].as_str()).unwrap_or_default();
                let said = String::from_utf8_lossy(&BASE64_STANDARD.decode(said).unwrap_or_default()).into_owned();
                return Err(not_installed(vm, said.lines().last().unwrap_or("its installer failed")));
            }
            tokio::time::sleep(POLL).await;
        }
        Err(not_installed(vm, "its installer did not end"))
    }
}

fn addresses_in(table: &str, mac: &str) -> Vec<IpAddr> {
    let rows = table.lines().filter(|row| row.split_whitespace().any(|cell| cell.eq_ignore_ascii_case(mac)));
    let listed = rows.filter_map(|row| row.split_whitespace().last()?.split('/').next()?.parse().ok());
    let mut addresses: Vec<IpAddr> = listed.filter(is_routable).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

#[cfg(test)]
mod tests {
    #[test]
    fn fuzzing_what_virsh_prints() {
        fleetd_fuzz::texts(&[" ens2  52:54:00:AB:00:01  ipv4  192.0.2.9/24", "Capacity: 1024 bytes"], |text| {
            !super::addresses_in(text, "52:54:00:ab:00:01").is_empty() | super::super::observe::capacity(text).is_some()
        });
    }
}
