//! What cloud-init is given: the family's template, the user's own cloud-config, and the agent's installer.

use std::collections::BTreeMap;

use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::digest::Digest;
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use fleetd_shared::text::shell_quote;
use fleetd_shared::yaml::{self, Node};
use serde_json::json;

use crate::vm::{Family, Vm};

const INSTALLER_PATH: &str = "/var/lib/cloud/fleetd-install-agent.sh";

#[derive(Debug, Clone)]
pub struct User {
    pub name: String,
    pub sudo: bool,
    pub ssh_keys: Vec<String>,
}

/// All that a machine needs in order to enrol.
#[derive(Debug, Clone)]
pub struct Invitation {
    pub id: NodeId,
    pub servers: Vec<HostPort>,
    pub server_key: Fingerprint,
    pub token: Secret,
    /// The agent's checksum for each architecture.
    pub agents: BTreeMap<String, Digest>,
}

impl Invitation {
    /// `NAME=value` words for a shell, which the installer reads.
    fn variables(&self) -> Vec<String> {
        let servers: Vec<String> = self.servers.iter().map(HostPort::to_string).collect();
        let agents: Vec<String> =
            self.agents.iter().map(|(architecture, digest)| format!("{architecture}={digest}")).collect();
        let variables = [
            ("ID", self.id.to_string()),
            ("SERVERS", servers.join(" ")),
            ("SERVER_KEY", self.server_key.to_string()),
            ("AGENTS", agents.join(" ")),
            ("TOKEN", self.token.expose().into()),
        ];
        variables.iter().map(|(name, value)| format!("FLEETD_{name}={}", shell_quote(value))).collect()
    }

    /// One shell command that enrols an existing machine, whether it is pasted or piped to `sh`.
    pub fn join_command(&self) -> String {
        let url = self.servers.first().map(|server| format!("http://{server}/install-agent.sh")).unwrap_or_default();
        let (url, checksum) = (shell_quote(&url), Digest::of(installer()));
        let variables = self.variables().join(" \\\n  ");
        format!(
            "script=$(mktemp) &&\n  {{ curl -fsSgo \"$script\" {url} || wget -qO \"$script\" {url}; }} &&\n  \
             echo \"{checksum}  $script\" | sha256sum --check --quiet &&\n  {variables} \\\n  sh \"$script\"\n"
        )
    }
}

/// The installer is the same for every machine, and holds no secret.
pub fn installer() -> String {
    let unit = include_str!("../../../packaging/systemd/fleetd-agent.service");
    include_str!("../../../cloud-init/install-agent.sh").replace("@AGENT_UNIT@", unit.trim_end())
}

/// Everything but the agent. The user's files are laid over ours: mappings merge, lists join, and their values win.
pub(crate) fn cloud_config(
    family: Family,
    name: &str,
    domain: Option<&str>,
    users: &[User],
    own: Vec<Node>,
) -> Result<String, Diagnostic> {
    let (template, admin_group) = match family {
        Family::Debian => (Source::new("debian.yaml", include_str!("../../../cloud-init/debian.yaml")), "sudo"),
        Family::Redhat => (Source::new("redhat.yaml", include_str!("../../../cloud-init/redhat.yaml")), "wheel"),
    };
    let mut ours = json!({"hostname": name.split('.').next()});
    if let Some(fqdn) = domain
        .map(|domain| format!("{name}.{domain}"))
        .filter(|_| !name.contains('.'))
        .or(name.contains('.').then(|| name.into()))
    {
        ours["fqdn"] = fqdn.into();
    }
    let user = |user: &User| {
        let mut entry = json!({"name": user.name, "shell": "/bin/bash", "lock_passwd": true});
        if user.sudo {
            entry["groups"] = json!([admin_group]);
            entry["sudo"] = "ALL=(ALL) NOPASSWD:ALL".into();
        }
        if !user.ssh_keys.is_empty() {
            entry["ssh_authorized_keys"] = json!(user.ssh_keys);
        }
        entry
    };
    if !users.is_empty() {
        ours["users"] = users.iter().map(user).collect();
    }
    let mut config = yaml::parse(&template)?;
    std::iter::once(Node::from_json(&ours)).chain(own).for_each(|layer| config.merge(layer));
    Ok(yaml::emit(&config))
}

/// The installer runs last, after the user's own commands have prepared the machine.
pub fn user_data(cloud_config: &str, invitation: Option<&Invitation>) -> Result<String, Diagnostic> {
    let mut config = yaml::parse(&Source::new("cloud-config", cloud_config))?;
    if let Some(invitation) = invitation {
        let script = installer().replacen('\n', &format!("\n{}\n", invitation.variables().join("\n")), 1);
        config.merge(Node::from_json(&json!({
            "write_files": [{"path": INSTALLER_PATH, "permissions": "0600", "content": script}],
            "runcmd": [["sh", INSTALLER_PATH]],
        })));
    }
    Ok(format!("#cloud-config\n{}", yaml::emit(&config)))
}

pub fn meta_data(vm: &Vm) -> String {
    yaml::emit(&Node::from_json(&json!({"instance-id": vm.instance, "local-hostname": vm.id.host()})))
}
