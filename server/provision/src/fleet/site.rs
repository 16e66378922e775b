//! `sites:`, the places where VMs run.

use std::path::PathBuf;

use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::{Diagnostic, Location};
use fleetd_shared::digest::Digest;
use fleetd_shared::names::is_name;
use fleetd_shared::secret::Secret;
use fleetd_shared::yaml::Node;
use reqwest::Url;

use crate::providers::proxmox::ApiToken;

const PROXMOX_PORT: u16 = 8006;

#[derive(Debug, Clone)]
pub enum Site {
    Proxmox(Box<ProxmoxSite>),
    Local(LocalSite),
}

/// Machines that are agent processes, for `fleetd dev`.
#[derive(Debug, Clone)]
pub struct LocalSite {
    pub at: Location,
}

#[derive(Debug, Clone)]
pub struct ProxmoxSite {
    /// Ends in `/api2/json/`.
    pub url: Url,
    pub url_at: Location,
    pub token: Credential,
    pub trust: Trust,
    /// Where clones get their disks. Without it, where the template has its own.
    pub storage: Option<String>,
    pub snippets: Snippets,
}

#[derive(Debug, Clone)]
pub struct Credential {
    /// The value itself, or the name of a secret.
    pub text: Secret,
    pub is_reference: bool,
    pub at: Location,
}

#[derive(Debug, Clone)]
pub enum Trust {
    Fingerprint(Digest),
    /// A path in the fleet directory, or an absolute one on the server.
    CaFile(String),
    SystemRoots,
}

#[derive(Debug, Clone)]
pub struct Snippets {
    pub storage: String,
    pub path: SnippetPath,
    pub at: Location,
}

#[derive(Debug, Clone)]
pub enum SnippetPath {
    /// The storage's `snippets` folder, as the server sees it.
    Directory(PathBuf),
    /// Without `host`, the VM's node. Without `directory`, where Proxmox keeps that storage.
    Ssh { user: String, host: Option<HostPort>, directory: Option<String> },
}

impl Site {
    pub(super) fn read(node: &Node) -> Result<Self, Diagnostic> {
        node.fields(&["proxmox", "local"])?;
        match (node.get("proxmox"), node.get("local")) {
            (Some(proxmox), None) => ProxmoxSite::read(proxmox).map(|site| Self::Proxmox(Box::new(site))),
            (None, Some(local)) => local.fields(&[]).map(|_| Self::Local(LocalSite { at: local.at.clone() })),
            _ => Err(node.error("a site needs exactly one provider").hint("put its settings under `proxmox:`")),
        }
    }
}

impl ProxmoxSite {
    fn read(node: &Node) -> Result<Self, Diagnostic> {
        let fields = node.fields(&["url", "token", "fingerprint", "ca_file", "storage", "snippets"])?;
        let trust = match (fields.get("fingerprint"), fields.get("ca_file")) {
            (Some(_), Some(ca_file)) => {
                return Err(ca_file.error("both `fingerprint` and `ca_file` are set").hint("keep one"));
            }
            (Some(fingerprint), None) => Trust::Fingerprint(fingerprint.parse().map_err(|mistake: Diagnostic| {
                mistake.hint("copy the SHA-256 fingerprint that `pvenode cert info` shows on the node")
            })?),
            (None, Some(ca_file)) => Trust::CaFile(ca_file.string()?),
            (None, None) => Trust::SystemRoots,
        };
        let snippets = fields.required("snippets").map_err(|missing| {
            missing.hint("the Proxmox API cannot store cloud-init data; add `snippets: {storage: local, ssh: root}`")
        })?;
        Ok(Self {
            url: fields.required("url")?.read(api_url)?,
            url_at: fields.required("url")?.at.clone(),
            token: Credential::read(fields.required("token")?)?,
            trust,
            storage: fields.optional("storage", |storage| storage.read(proxmox_name))?,
            snippets: Snippets::read(snippets)?,
        })
    }
}

impl Credential {
    fn read(node: &Node) -> Result<Self, Diagnostic> {
        let is_reference = node.tag.as_deref() == Some("!secret");
        let untagged = Node { tag: node.tag.clone().filter(|_| !is_reference), ..node.clone() };
        let credential = Self { text: Secret::new(untagged.text()?), is_reference, at: node.at.clone() };
        if !is_reference {
            ApiToken::parse(&credential.text).map_err(|message| credential.explain(&message))?;
        }
        Ok(credential)
    }

    /// An error at this value, which does not show the value if it is the credential itself.
    pub fn explain(&self, message: &str) -> Diagnostic {
        let mut diagnostic = self.at.explain(message);
        if !self.is_reference && !self.text.expose().is_empty() {
            let mask = "*".repeat(self.text.expose().chars().count());
            diagnostic
                .place
                .iter_mut()
                .for_each(|place| place.excerpt = place.excerpt.replace(self.text.expose(), &mask));
        }
        diagnostic
    }
}

impl Snippets {
    fn read(node: &Node) -> Result<Self, Diagnostic> {
        let fields = node.fields(&["storage", "ssh", "dir"])?;
        let directory = fields.optional("dir", |dir| dir.read(absolute_path))?;
        let path = match (fields.optional("ssh", |ssh| ssh.read(ssh_destination))?, directory) {
            (Some((user, host)), directory) => SnippetPath::Ssh { user, host, directory },
            (None, Some(directory)) => SnippetPath::Directory(directory.into()),
            (None, None) => {
                let hint = "add `ssh: root`, or `dir: /var/lib/vz/snippets` if the server runs on the node";
                return Err(node.error("the snippets have no way to reach the storage").hint(hint));
            }
        };
        Ok(Self { storage: fields.required("storage")?.read(proxmox_name)?, path, at: node.at.clone() })
    }
}

/// Takes the address as the browser shows it, or as API guides write it.
fn api_url(text: &str) -> Result<Url, String> {
    let invalid = || format!("`{text}` is not the address of a Proxmox node; write it like https://pve.example:8006");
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
        return Err("the URL holds a user name; put the credentials in `token`".into());
    }
    let prefix = url.path().trim_end_matches('/').trim_end_matches("/api2/json").to_owned();
    url.set_path(&format!("{prefix}/api2/json/"));
    url.set_fragment(None);
    url.set_query(None);
    Ok(url)
}

/// The rule for the names of storages, nodes and bridges, which go into URLs and property strings.
pub(super) fn proxmox_name(text: &str) -> Result<String, String> {
    if is_name(text) {
        Ok(text.into())
    } else {
        Err(format!("`{text}` is not a name that Proxmox allows; {}", fleetd_shared::names::NAME_RULE))
    }
}

fn absolute_path(text: &str) -> Result<String, String> {
    if text.starts_with('/') {
        Ok(text.into())
    } else {
        Err(format!("`{text}` is not an absolute path; start it with `/`"))
    }
}

fn ssh_destination(text: &str) -> Result<(String, Option<HostPort>), String> {
    let (user, host) = text.split_once('@').map_or((text, None), |(user, host)| (user, Some(host)));
    if !is_name(user) {
        return Err(format!("`{user}` is not a user name; write USER, USER@HOST or USER@HOST:PORT"));
    }
    Ok((user.into(), host.map(str::parse).transpose()?))
}
