//! What goes through QEMU's guest agent.

use std::net::IpAddr;

use reqwest::Method;
use serde_json::Value;

use super::Proxmox;
use super::config::{number, text};
use super::tasks::Poll;
use crate::first_boot::Invitation;
use crate::providers::ProviderError::Transient;
use crate::providers::{Result, is_routable, not_installed};
use crate::vm::Vm;

impl Proxmox {
    /// Only the VM's own NICs count, so that Docker's bridge is never taken for its address.
    pub(super) async fn guest_addresses(&self, vm: &Vm) -> Result<Vec<IpAddr>> {
        let located = self.ours(&mut vm.clone()).await?;
        let answer = match self.client.get(&format!("{}/agent/network-get-interfaces", located.path)).await {
            Err(refusal) if refusal.error.to_string().contains("guest agent is not running") => {
                return Err(Transient("its guest agent is not running".into()));
            }
            answer => answer?,
        };
        let on_nic = |mac: String| {
            let interfaces = answer["result"].as_array().into_iter().flatten();
            let own = interfaces.filter(move |interface| {
                text(&interface["hardware-address"]).is_some_and(|own| own.eq_ignore_ascii_case(&mac))
            });
            let listed = own.filter_map(|interface| interface["ip-addresses"].as_array()).flatten();
            let mut addresses: Vec<IpAddr> =
                listed.filter_map(|address| address["ip-address"].as_str()?.parse().ok()).filter(is_routable).collect();
            addresses.sort_by_key(IpAddr::is_ipv6);
            addresses
        };
        Ok(located
            .config
            .settings()
            .nics
            .into_iter()
            .flatten()
            .filter_map(|(_, link)| link.mac)
            .flat_map(on_nic)
            .collect())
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
