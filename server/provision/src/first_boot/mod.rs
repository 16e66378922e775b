//! What cloud-init is given: the family's template, the user's own cloud-config, and the agent's installer.

mod container;
mod iso9660;
mod network;
pub(crate) mod values;

use std::collections::BTreeMap;

use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::digest::{Digest, random};
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use fleetd_shared::state::as_flag;
use fleetd_shared::text::shell_quote;
use fleetd_shared::yaml::{self, Kind, Node};
use serde_json::{Value, json};
use sha_crypt::{PasswordHasher, ShaCrypt};

use crate::vm::{Family, Vm, VmSpec};

/// cloud-init runs the scripts in this folder by their names, so this one follows `runcmd`. It is no part of `runcmd`,
/// whose exit code is that of its last command, and which may end early.
const INSTALLER_PATH: &str = "/var/lib/cloud/instance/scripts/zz-fleetd-agent";
/// Once its ISO is gone, cloud-init would take the machine for a new one, replace its host keys and fall back on DHCP.
/// `manual_cache_clean` prevents that only until an upgrade of Python makes cloud-init drop its cache.
const DISABLE_CLOUD_INIT: &str = "touch /etc/cloud/cloud-init.disabled\n";
pub(crate) const SECRET_PREFIX: &str = "secret:";

#[derive(Debug, Clone)]
pub struct User {
    pub name: String,
    pub sudo: bool,
    pub ssh_keys: Vec<String>,
    /// A hash, or a secret's name after [`SECRET_PREFIX`].
    pub password: Option<String>,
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

    /// The installer, with its variables set.
    pub(crate) fn installer(&self) -> String {
        installer().replacen('\n', &format!("\n{}\n", self.variables().join("\n")), 1)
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
    let unit = include_str!("../../../../packaging/systemd/fleetd-agent.service");
    let unit = unit.replace("/usr/bin/", "/usr/local/bin/");
    include_str!("../../../../cloud-init/install-agent.sh").replace("@AGENT_UNIT@", unit.trim_end())
}

/// Everything but the agent. The user's files are laid over ours: mappings merge, lists join, and their values win.
pub(crate) fn cloud_config(
    family: Family,
    name: &str,
    domain: Option<&str>,
    users: &[User],
    own: Vec<Node>,
) -> Result<String, Diagnostic> {
    let template = match family {
        Family::Debian => Source::new("debian.yaml", include_str!("../../../../cloud-init/debian.yaml")),
        Family::Redhat => Source::new("redhat.yaml", include_str!("../../../../cloud-init/redhat.yaml")),
    };
    let mut ours = json!({"hostname": name.split('.').next()});
    if let Some(fqdn) = domain
        .map(|domain| format!("{name}.{domain}"))
        .filter(|_| !name.contains('.'))
        .or(name.contains('.').then(|| name.into()))
    {
        ours["fqdn"] = fqdn.into();
    }
    if !users.is_empty() {
        ours["users"] = user_entries(family, users);
    }
    let mut config = yaml::parse(&template)?;
    std::iter::once(Node::from_json(&ours)).chain(own).for_each(|layer| config.merge(layer));
    Ok(yaml::emit(&config))
}

/// All that a container's first start is given, besides the agent.
pub(crate) fn users_config(family: Family, users: &[User]) -> String {
    if users.is_empty() {
        return String::new();
    }
    yaml::emit(&Node::from_json(&json!({"users": user_entries(family, users)})))
}

fn user_entries(family: Family, users: &[User]) -> Value {
    let admin_group = if family == Family::Redhat { "wheel" } else { "sudo" };
    let user = |user: &User| {
        let mut entry = json!({"name": user.name, "shell": "/bin/bash", "lock_passwd": true});
        if user.sudo {
            entry["groups"] = json!([admin_group]);
            entry["sudo"] = "ALL=(ALL) NOPASSWD:ALL".into();
        }
        if let Some(password) = &user.password {
            (entry["hashed_passwd"], entry["lock_passwd"]) = (password.as_str().into(), false.into());
        }
        if !user.ssh_keys.is_empty() {
            entry["ssh_authorized_keys"] = json!(user.ssh_keys);
        }
        entry
    };
    users.iter().map(user).collect()
}

/// The secrets that hold the users' passwords.
pub fn password_secrets(cloud_config: &str) -> Vec<String> {
    let config = yaml::parse(&Source::new("", cloud_config)).map(|config| config.to_json()).unwrap_or_default();
    let name = |user: &Value| Some(user["hashed_passwd"].as_str()?.strip_prefix(SECRET_PREFIX)?.to_owned());
    config["users"].as_array().into_iter().flatten().filter_map(name).collect()
}

/// `None` if no password is a secret, or one cannot be opened.
pub fn password_digest(
    spec: &VmSpec,
    instance: &str,
    reveal: impl Fn(&str) -> Result<Secret, String>,
) -> Option<Digest> {
    let salted = |name: &String| Some(format!("{instance} {}\n", reveal(name).ok()?.digest()));
    let all: String = password_secrets(&spec.cloud_config).iter().map(salted).collect::<Option<_>>()?;
    (!all.is_empty()).then(|| Digest::of(all))
}

/// False if the user has told cloud-init to leave the root partition or its file system as it is.
pub fn may_grow_root(cloud_config: &str) -> bool {
    let config = yaml::parse(&Source::new("", cloud_config)).map(|config| config.to_json()).unwrap_or_default();
    ![&config["growpart"]["mode"], &config["resize_rootfs"]].into_iter().any(|setting| as_flag(setting) == Some(false))
}

fn hashed(password: &Secret) -> Result<String, String> {
    let hash = ShaCrypt::default().hash_password_with_salt(password.expose().as_bytes(), &random::<12>());
    hash.map(|hash| hash.to_string()).map_err(|error| format!("a password cannot be hashed: {error}"))
}

/// The installer runs last, after the user's own commands have prepared the machine. `uses_iso` is for data that is
/// taken away after first boot. A container gets a shell script.
pub fn user_data(
    spec: &VmSpec,
    invitation: Option<&Invitation>,
    uses_iso: bool,
    reveal: impl Fn(&str) -> Result<Secret, String>,
) -> Result<String, String> {
    let mut text = spec.cloud_config.clone();
    for name in password_secrets(&spec.cloud_config) {
        text = text.replace(&yaml::quote(&format!("{SECRET_PREFIX}{name}")), &yaml::quote(&hashed(&reveal(&name)?)?));
    }
    let mut config = yaml::parse(&Source::new("cloud-config", text)).map_err(|mistake| mistake.message)?;
    if let Some(container) = &spec.container {
        return Ok(container::script(&config, container, invitation));
    }
    values::fill(&mut config, spec);
    if let Some(invitation) = invitation {
        let mut script = invitation.installer();
        if uses_iso {
            script.push_str(DISABLE_CLOUD_INIT);
        }
        let file = json!({"path": INSTALLER_PATH, "permissions": "0700", "content": script});
        // cloud-init writes no file after one that has failed, and only the agent can report that failure.
        let mut ours = Node::from_json(&json!({"write_files": [file]}));
        ours.merge(config);
        config = ours;
    }
    Ok(format!("#cloud-config\n{}", yaml::emit(&for_installed_system(config))))
}

/// Ubuntu's installer reads `autoinstall`, and hands only its `user-data` on to the system that it installs.
fn for_installed_system(config: Node) -> Node {
    let Kind::Map(entries) = config.kind.clone() else { return config };
    let (own, rest): (Vec<_>, Vec<_>) = entries.into_iter().partition(|(key, _)| key.as_text() == Some("autoinstall"));
    if own.is_empty() {
        return config;
    }
    let map = |entries| Node { kind: Kind::Map(entries), ..config.clone() };
    let under = |key: &str, value| map(vec![(Node::from_json(&key.into()), value)]);
    let mut wrapped = map(own);
    wrapped.merge(under("autoinstall", under("user-data", map(rest))));
    wrapped
}

/// A NoCloud seed. With no NIC declared, cloud-init uses DHCP on the first that it finds.
pub fn cidata(vm: &Vm, user_data: &str) -> Vec<u8> {
    let (meta, network) = (meta_data(vm), own_network_config(&vm.spec).or_else(|| network::config(vm)));
    let files =
        [("META-DATA", Some(meta.as_str())), ("NETWORK-CONFIG", network.as_deref()), ("USER-DATA", Some(user_data))];
    iso9660::image(
        "CIDATA",
        &files.into_iter().filter_map(|(name, text)| Some((name, text?.as_bytes()))).collect::<Vec<_>>(),
    )
}

/// The VM's `network_config`, with its values filled in.
pub(crate) fn own_network_config(spec: &VmSpec) -> Option<String> {
    let mut config = yaml::parse(&Source::new("network-config", spec.network_config.as_deref()?)).ok()?;
    values::fill(&mut config, spec);
    Some(yaml::emit(&config))
}

pub fn meta_data(vm: &Vm) -> String {
    yaml::emit(&Node::from_json(&json!({"instance-id": vm.instance, "local-hostname": vm.id.host()})))
}
