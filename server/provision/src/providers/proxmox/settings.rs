//! `proxmox:` in the fleet file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::{Diagnostic, Location, Problem};
use fleetd_shared::digest::Digest;
use fleetd_shared::names::is_name;
use fleetd_shared::yaml::{Fields, Node};
use reqwest::Url;
use serde_json::json;

use super::backup_settings;
use crate::fleet::schema::Shape::Text;
use crate::fleet::schema::{Key, Shape, key_names};
use crate::fleet::{plain_name, pool_name};
use crate::providers::{Credential, DraftCredential, ProviderKind, SiteDraft};
use crate::vm::BackupJob;

pub(in crate::providers) const KIND: ProviderKind = ProviderKind {
    name: "proxmox",
    description: "A Proxmox VE node or cluster",
    settings: SETTINGS,
    certificate_settings: &["ca_file"],
    credential_settings: &["token", "password"],
    read: |node, fields| Ok(Box::new(ProxmoxSite::read(node, fields)?)),
    draft,
    read_terraform: super::terraform::read,
};

const SETTINGS: &[Key] = &[
    ("url", Text, "Like https://pve.example:8006"),
    ("token", Text, "An API token, user@realm!name=uuid; use !secret"),
    ("user", Text, "user@realm, to log in with a password"),
    ("password", Text, "That user's password; use !secret"),
    ("fingerprint", Text, "The SHA-256 fingerprint of the node's certificate"),
    ("ca_file", Text, "A .pem or .crt file beside fleet.yaml, or an absolute path on the server"),
    ("storage", Text, "The storage for disks"),
    ("iso_storage", Text, "The storage for ISO images, and for containers' templates"),
    ("snippets", Shape::Fields(SNIPPETS), "Where cloud-init data goes; without it, an ISO is uploaded"),
    ("ssh", Text, "USER, or for a single node USER@HOST:PORT: how containers get what takes root on their node"),
    ("pools", Shape::List(&Text), "Resource pools that are created when a VM first names one"),
    ("backups", Shape::Named(&Shape::Fields(backup_settings::JOB)), "Backup jobs, which VMs name in `backup`"),
];

const SNIPPETS: &[Key] = &[
    ("storage", Text, "A storage that allows snippets"),
    ("ssh", Text, "USER, USER@HOST or USER@HOST:PORT"),
    ("dir", Text, "The storage's snippets folder"),
];

const PROXMOX_PORT: u16 = 8006;
const USUAL_SECRET: &str = "pve-token";

#[derive(Debug, Clone)]
pub(super) struct ProxmoxSite {
    /// Ends in `/api2/json/`.
    pub url: Url,
    pub url_at: Location,
    /// The token, or with `user` the password.
    pub credential: Credential,
    pub user: Option<String>,
    pub trust: Trust,
    /// Where clones get their disks. Without it, where the template has its own.
    pub storage: Option<String>,
    /// For ISOs, and for images on their way to a template.
    pub iso_storage: String,
    /// Without them, first-boot data goes up as an ISO.
    pub snippets: Option<Snippets>,
    /// How root on a node is reached.
    pub ssh: Option<SshLogin>,
    /// Those that fleetd may create.
    pub pools: BTreeSet<String>,
    pub backups: BTreeMap<String, BackupJob>,
}

#[derive(Debug, Clone)]
pub(super) enum Trust {
    Fingerprint(Digest),
    /// A path in the fleet directory, or an absolute one on the server.
    CaFile(String),
    SystemRoots,
}

#[derive(Debug, Clone)]
pub(super) struct SshLogin {
    /// Any but root must be allowed sudo with no password.
    pub user: String,
    /// Without it, each node's own address.
    pub host: Option<HostPort>,
    pub at: Location,
}

#[derive(Debug, Clone)]
pub(super) struct Snippets {
    pub storage: String,
    pub path: SnippetPath,
    pub at: Location,
}

#[derive(Debug, Clone)]
pub(super) enum SnippetPath {
    /// The storage's `snippets` folder, as the server sees it.
    Directory(PathBuf),
    /// Without `host`, the VM's node. Without `directory`, where Proxmox keeps that storage.
    Ssh { user: String, host: Option<HostPort>, directory: Option<String> },
}

impl ProxmoxSite {
    fn read(node: &Node, fields: &Fields<'_>) -> Result<Self, Diagnostic> {
        let trust = Trust::read(fields)?;
        let user = fields.optional("user", |user| user.read(user_with_realm))?;
        check_one_way_in(node, fields)?;
        let url = fields.required("url")?;
        let storage = |key| fields.optional(key, |storage| storage.read(plain_name));
        let snippets = fields.optional("snippets", Snippets::read)?;
        Ok(Self {
            url: url.read(api_url)?,
            url_at: url.at.clone(),
            credential: read_credential(fields)?,
            user,
            trust,
            storage: storage("storage")?,
            iso_storage: storage("iso_storage")?.unwrap_or("local".into()),
            ssh: SshLogin::read(fields.get("ssh"), snippets.as_ref())?,
            snippets,
            pools: fields.list("pools", |pool| pool.read(pool_name))?.into_iter().collect(),
            backups: fields.entries("backups")?.iter().map(backup_settings::read).collect::<Result<_, _>>()?,
        })
    }
}

/// These errors show no excerpt, which could hold the credential.
fn check_one_way_in(node: &Node, fields: &Fields<'_>) -> Result<(), Diagnostic> {
    let has_user = fields.get("user").is_some();
    let has_password = fields.get("password").is_some();
    if let Some(token) = fields.get("token").filter(|_| has_user || has_password) {
        let both = Diagnostic::error(format!("{}: both a token and a login are given", token.at));
        return Err(both.hint("keep `token`, or `user` and `password`"));
    }
    if has_password && !has_user {
        let no_user = Diagnostic::error(format!("{}: the password has no `user`", node.at));
        return Err(no_user.hint("add one, like fleetd@pve"));
    }
    Ok(())
}

fn read_credential(fields: &Fields<'_>) -> Result<Credential, Diagnostic> {
    Credential::read(fields.required(if fields.get("user").is_some() { "password" } else { "token" })?)
}

fn user_with_realm(text: &str) -> Result<String, Problem> {
    if text.contains('@') {
        return Ok(text.into());
    }
    Err(Problem::new("this user has no realm").next("write it like fleetd@pve"))
}

impl Trust {
    fn read(fields: &Fields<'_>) -> Result<Self, Diagnostic> {
        match (fields.get("fingerprint"), fields.get("ca_file")) {
            (Some(_), Some(ca_file)) => Err(ca_file.error("both `fingerprint` and `ca_file` are set").hint("keep one")),
            (Some(fingerprint), None) => fingerprint.parse().map(Self::Fingerprint).map_err(|mistake| {
                mistake.hint("copy the SHA-256 fingerprint that `pvenode cert info` shows on the node")
            }),
            (None, Some(ca_file)) => ca_file.string().map(Self::CaFile),
            (None, None) => Ok(Self::SystemRoots),
        }
    }
}

impl SshLogin {
    /// Without a setting of its own, it is that of the snippets, if that is root's.
    fn read(node: Option<&Node>, snippets: Option<&Snippets>) -> Result<Option<Self>, Diagnostic> {
        match (node, snippets) {
            (Some(node), _) if node.flag() == Ok(false) => Ok(None),
            (Some(node), _) if node.flag() == Ok(true) => {
                Err(node.error("this names no user").hint("write `ssh: root`"))
            }
            (Some(node), _) => {
                node.read(ssh_destination).map(|(user, host)| Some(Self { user, host, at: node.at.clone() }))
            }
            (None, Some(Snippets { path: SnippetPath::Ssh { user, host, .. }, at, .. })) if user == "root" => {
                Ok(Some(Self { user: user.clone(), host: host.clone(), at: at.clone() }))
            }
            (None, _) => Ok(None),
        }
    }
}

impl Snippets {
    fn read(node: &Node) -> Result<Self, Diagnostic> {
        let fields = node.fields(&key_names(SNIPPETS))?;
        let directory = fields.optional("dir", |dir| dir.read(absolute_path))?;
        let path = match (fields.optional("ssh", |ssh| ssh.read(ssh_destination))?, directory) {
            (Some((user, host)), directory) => SnippetPath::Ssh { user, host, directory },
            (None, Some(directory)) => SnippetPath::Directory(directory.into()),
            (None, None) => {
                let hint = "add `ssh: root`, or `dir: /var/lib/vz/snippets` if the server runs on the node";
                return Err(node.error("the snippets have no way to reach the storage").hint(hint));
            }
        };
        Ok(Self { storage: fields.required("storage")?.read(plain_name)?, path, at: node.at.clone() })
    }
}

/// Takes the address as the browser shows it, or as API guides write it.
fn api_url(text: &str) -> Result<Url, Problem> {
    let invalid = || {
        Problem::new(format!("`{text}` is not the address of a Proxmox node"))
            .next("write it like https://pve.example:8006")
    };
    let mut url = match text.split_once("://") {
        Some(("https", _)) => Url::parse(text).map_err(|_| invalid())?,
        Some(_) => return Err(invalid()),
        None => Url::parse(&format!(
            "https://{}",
            text.split('/').next().unwrap_or(text).parse::<HostPort>()?.or_port(PROXMOX_PORT)
        ))
        .map_err(|_| invalid())?,
    };
    if !url.username().is_empty() {
        return Err(Problem::new("the URL holds a user name").next("put the credentials in `token`"));
    }
    let prefix = url.path().trim_end_matches('/').trim_end_matches("/api2/json").to_owned();
    url.set_path(&format!("{prefix}/api2/json/"));
    url.set_fragment(None);
    url.set_query(None);
    Ok(url)
}

fn absolute_path(text: &str) -> Result<String, Problem> {
    if text.starts_with('/') {
        Ok(text.into())
    } else {
        Err(Problem::new(format!("`{text}` is not an absolute path")).next("start it with `/`"))
    }
}

fn ssh_destination(text: &str) -> Result<(String, Option<HostPort>), Problem> {
    let (user, host) = text.split_once('@').map_or((text, None), |(user, host)| (user, Some(host)));
    if !is_name(user) {
        return Err(
            Problem::new(format!("`{user}` is not a user name")).next("write USER, USER@HOST or USER@HOST:PORT")
        );
    }
    Ok((user.into(), host.map(str::parse).transpose()?))
}

fn draft(address: &str) -> Option<SiteDraft> {
    let url = match address.split_once("://") {
        Some(("https" | "http", _)) => address.into(),
        Some(_) => return None,
        None => format!("https://{address}"),
    };
    let request = "Paste an API token, as user@realm!name=uuid.";
    Some(SiteDraft {
        name: "pve",
        provider: KIND.name,
        settings: json!({"url": url}),
        credential: Some(DraftCredential { setting: "token", secret: USUAL_SECRET, request }),
        storage_setting: "storage",
        storage_question: "Storage for disks",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_url_may_be_typed_in_any_usual_way() {
        for url in ["https://pve:8006/", "https://pve:8006/api2/json", "https://pve:8006/#v1:0:18", "pve", "pve:8006"] {
            assert_eq!(api_url(url).unwrap().as_str(), "https://pve:8006/api2/json/");
        }
    }
}
