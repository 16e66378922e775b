//! `sites:`, the places where VMs run.

use std::path::PathBuf;

use fleetd_shared::address::HostPort;
use fleetd_shared::diagnostic::{Diagnostic, Location, Problem};
use fleetd_shared::digest::Digest;
use fleetd_shared::names::is_name;
use fleetd_shared::secret::Secret;
use fleetd_shared::yaml::Node;
use reqwest::Url;

use crate::providers::proxmox::ApiToken;

const PROXMOX_PORT: u16 = 8006;
pub(super) const PROXMOX_FIELDS: &[&str] =
    &["url", "token", "user", "password", "fingerprint", "ca_file", "storage", "iso_storage", "snippets"];
pub(super) const LIBVIRT_FIELDS: &[&str] = &["uri", "pool", "emulate"];

#[derive(Debug, Clone)]
pub enum Site {
    Proxmox(Box<ProxmoxSite>),
    Libvirt(LibvirtSite),
    Local(LocalSite),
    /// Its declaration has this mistake, which holds up no other site.
    Broken(Diagnostic),
}

#[derive(Debug, Clone)]
pub struct LibvirtSite {
    pub uri: String,
    /// The storage pool.
    pub pool: String,
    /// Whether to do without KVM. By default it is used where the host has it.
    pub emulate: Option<bool>,
    pub at: Location,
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
    /// The token, or with `user` the password.
    pub token: Credential,
    pub user: Option<String>,
    pub trust: Trust,
    /// Where clones get their disks. Without it, where the template has its own.
    pub storage: Option<String>,
    /// For ISOs, and for images on their way to a template.
    pub iso_storage: String,
    /// Without them, first-boot data goes up as an ISO.
    pub snippets: Option<Snippets>,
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
    pub(super) fn read(node: &Node) -> Self {
        let read = || match (
            node.fields(&["proxmox", "libvirt", "local"]).and(node.entries())?,
            node.get("proxmox"),
            node.get("libvirt"),
        ) {
            ([_], Some(proxmox), _) => ProxmoxSite::read(proxmox).map(|site| Self::Proxmox(Box::new(site))),
            ([_], _, Some(libvirt)) => LibvirtSite::read(libvirt).map(Self::Libvirt),
            ([(_, local)], ..) => local.fields(&[]).map(|_| Self::Local(LocalSite { at: local.at.clone() })),
            _ => Err(node
                .error("a site needs exactly one provider")
                .hint("put its settings under `proxmox:` or `libvirt:`")),
        };
        read().unwrap_or_else(Self::Broken)
    }

    /// Whether first-boot data comes on an ISO that is taken away after enrolment.
    pub fn uses_iso(&self) -> bool {
        matches!(self, Self::Libvirt(_)) || matches!(self, Self::Proxmox(site) if site.snippets.is_none())
    }
}

impl LibvirtSite {
    fn read(node: &Node) -> Result<Self, Diagnostic> {
        let fields = node.fields(LIBVIRT_FIELDS)?;
        // These parameters name a program to run on the server.
        let uri = |text: &str| match Url::parse(text) {
            Ok(uri)
                if uri.query_pairs().any(|(key, _)| ["command", "netcat", "argv"].contains(&&*key.to_lowercase())) =>
            {
                Err(Problem::new("a URI may not name a program").next("remove that parameter"))
            }
            Ok(uri) if ["qemu", "qemu+unix", "qemu+ssh", "qemu+tls"].contains(&uri.scheme()) => Ok(text.to_owned()),
            _ => Err(Problem::new("this is not a libvirt URI")
                .next("write it like qemu:///system, qemu:///session or qemu+ssh://user@host/system")),
        };
        Ok(Self {
            uri: fields.required("uri")?.read(uri)?,
            pool: fields.optional("pool", |pool| pool.read(proxmox_name))?.unwrap_or("default".into()),
            emulate: fields.optional("emulate", Node::flag)?,
            at: fields.required("uri")?.at.clone(),
        })
    }
}

impl ProxmoxSite {
    fn read(node: &Node) -> Result<Self, Diagnostic> {
        let fields = node.fields(PROXMOX_FIELDS)?;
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
        let realm = |text: &str| {
            text.contains('@')
                .then(|| text.to_owned())
                .ok_or_else(|| Problem::new("this user has no realm").next("write it like fleetd@pve"))
        };
        let user = fields.optional("user", |user| user.read(realm))?;
        if let Some(token) = fields.get("token").filter(|_| user.is_some() || fields.get("password").is_some()) {
            return Err(Diagnostic::error(format!("{}: both a token and a login are given", token.at))
                .hint("keep `token`, or `user` and `password`"));
        }
        if fields.get("password").is_some() && user.is_none() {
            return Err(
                Diagnostic::error(format!("{}: the password has no `user`", node.at)).hint("add one, like fleetd@pve")
            );
        }
        Ok(Self {
            url: fields.required("url")?.read(api_url)?,
            url_at: fields.required("url")?.at.clone(),
            token: Credential::read(
                fields.required(if user.is_some() { "password" } else { "token" })?,
                user.is_none(),
            )?,
            user,
            trust,
            storage: fields.optional("storage", |storage| storage.read(proxmox_name))?,
            iso_storage: fields
                .optional("iso_storage", |storage| storage.read(proxmox_name))?
                .unwrap_or("local".into()),
            snippets: fields.optional("snippets", Snippets::read)?,
        })
    }
}

impl Credential {
    fn read(node: &Node, is_token: bool) -> Result<Self, Diagnostic> {
        let is_reference = node.tag.as_deref() == Some("!secret");
        let untagged = Node { tag: node.tag.clone().filter(|_| !is_reference), ..node.clone() };
        let credential = Self { text: Secret::new(untagged.text()?), is_reference, at: node.at.clone() };
        if is_token && !is_reference {
            ApiToken::parse(&credential.text).map_err(|problem| credential.explain(problem))?;
        }
        Ok(credential)
    }

    /// An error at this value, which does not show the value if it is the credential itself.
    pub fn explain(&self, problem: impl Into<Problem>) -> Diagnostic {
        let mut diagnostic = self.at.explain(problem);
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

/// The rule for the names of storages, nodes and bridges, which go into URLs and property strings.
pub(super) fn proxmox_name(text: &str) -> Result<String, Problem> {
    if is_name(text) {
        Ok(text.into())
    } else {
        Err(Problem::new(format!("`{text}` is not a name that Proxmox allows")).next(fleetd_shared::names::NAME_RULE))
    }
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
