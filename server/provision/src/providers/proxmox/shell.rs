//! Running a script as root on a node, through its agent or by ssh. No API does that.

use fleetd_shared::address::HostPort;
use fleetd_shared::limits;
use fleetd_shared::text::shell_quote;

use super::Proxmox;
use super::config::text;
use super::listing::Listing;
use super::settings::SshLogin;
use crate::providers::{Ended, NodeAgents, ProviderError, Result, Setting, SshKey, StepInput};

/// A login by ssh has no sbin in its path, unless it is root's.
const PRELUDE: &str = "set -eu\nPATH=$PATH:/usr/sbin:/sbin\nfail() { echo \"$*\" >&2; exit 1; }\n";

pub(super) enum Shell<'a> {
    Agent { agents: &'a dyn NodeAgents, node: String },
    Ssh { key: &'a SshKey, user: &'a str, host: HostPort },
}

impl Shell<'_> {
    pub async fn run(&self, script: &str, input: &str) -> Result<Ended> {
        let script = format!("{PRELUDE}{script}");
        match self {
            Self::Agent { agents, node } => agents.run(node, &script, input).await,
            Self::Ssh { key, user, host } => {
                let command =
                    format!("{}sh -c {}", if *user == "root" { "" } else { "sudo -n " }, shell_quote(&script));
                key.execute(Setting::Shell, user, host, &command, input, limits::FIRST_START_TIME).await
            }
        }
    }
}

impl Proxmox {
    /// A login that names a host reaches only one node, and in a cluster nothing says which.
    pub(super) fn ssh_login(&self, listing: &Listing) -> Option<&SshLogin> {
        self.site.ssh.as_ref().filter(|login| login.host.is_none() || listing.of_type("node").count() <= 1)
    }

    pub(super) async fn shell_on<'a>(&'a self, node: &str, input: &'a StepInput) -> Result<Option<Shell<'a>>> {
        if let Some(agents) = input.node_agents.as_deref()
            && agents.has_one_on(node).await
        {
            return Ok(Some(Shell::Agent { agents, node: node.into() }));
        }
        if self.site.ssh.is_none() {
            return Ok(None);
        }
        let Some(SshLogin { user, host, .. }) = self.ssh_login(&self.listing().await?) else { return Ok(None) };
        let host = match host {
            Some(host) => host.clone(),
            None => self.address_of(node, Setting::Shell).await?,
        };
        Ok(Some(Shell::Ssh { key: &self.ssh_key, user, host }))
    }

    /// `setting` is the one that has asked for ssh.
    pub(super) async fn address_of(&self, node: &str, setting: Setting) -> Result<HostPort> {
        let called = HostPort { host: self.client.host().into(), port: None };
        if self.listing().await?.inventory().nodes.len() <= 1 {
            return Ok(called);
        }
        let status = self.client.get("cluster/status").await?;
        let entry =
            status.as_array().into_iter().flatten().find(|entry| entry["type"] == "node" && entry["name"] == node);
        let address = entry.and_then(|entry| text(&entry["ip"])?.parse().ok());
        address.ok_or_else(|| {
            let cause = format!("the address of the node {node} is not known");
            ProviderError::misconfigured(setting, cause, "write `ssh: USER@HOST`")
        })
    }
}
