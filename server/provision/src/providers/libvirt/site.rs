//! `libvirt:` in the fleet file.

use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Location, Problem};
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::{Fields, Node};
use reqwest::Url;
use serde_json::json;

use super::virsh::Virsh;
use super::{Libvirt, definition, refusals};
use crate::fleet::schema::Shape::{Flag, Text};
use crate::fleet::{VmFields, plain_name};
use crate::providers::{Capabilities, Provider, ProviderKind, SecretLookup, Setting, Site, SiteContext, SiteDraft};
use crate::vm::VmSpec;

pub(in crate::providers) const KIND: ProviderKind = ProviderKind {
    name: "libvirt",
    description: "A libvirt host",
    settings: &[
        ("uri", Text, "Like qemu:///system or qemu+ssh://user@host/system"),
        ("pool", Text, "The storage pool for volumes"),
        ("emulate", Flag, "Run guests without KVM"),
    ],
    certificate_settings: &[],
    credential_settings: &[],
    read,
    draft,
    read_terraform: super::terraform::read,
};

const SCHEMES: [&str; 4] = ["qemu", "qemu+unix", "qemu+ssh", "qemu+tls"];
/// These parameters of a URI name a program to run on the server.
const PROGRAM_PARAMETERS: [&str; 3] = ["command", "netcat", "argv"];

#[derive(Debug, Clone)]
pub(super) struct LibvirtSite {
    pub uri: String,
    /// The storage pool.
    pub pool: String,
    /// Whether to do without KVM. By default it is used where the host has it.
    pub emulate: Option<bool>,
    uri_at: Location,
}

impl Site for LibvirtSite {
    fn connect(&self, context: &SiteContext<'_>) -> Result<Arc<dyn Provider>, Diagnostic> {
        let scratch = context.data_dir.join(KIND.name);
        let virsh = Virsh::new(&self.uri, context.ssh_key.clone(), scratch);
        Ok(Arc::new(Libvirt { virsh, site: self.clone(), fleet: context.fleet_id.clone() }))
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            boots_images: true,
            downloads_agent: true,
            uses_iso: true,
            takes_snapshots: true,
            migrates: false,
            evacuates_nodes: false,
            has_containers: false,
        }
    }

    fn address(&self) -> Option<String> {
        Some(self.uri.clone())
    }

    fn destination(&self, _: &dyn Tree, _: SecretLookup<'_>) -> String {
        self.uri.clone()
    }

    fn locate(&self, _: Setting, problem: Problem) -> Diagnostic {
        self.uri_at.explain(problem)
    }

    fn check_option(&self, key: &str, value: &str) -> Result<(), Problem> {
        definition::check_option(key, value)
    }

    fn check_vm(&self, spec: &VmSpec, fields: &VmFields<'_>) -> Result<(), Diagnostic> {
        refusals::check(spec, fields, &self.pool)
    }
}

fn read(_: &Node, fields: &Fields<'_>) -> Result<Box<dyn Site>, Diagnostic> {
    let uri = fields.required("uri")?;
    Ok(Box::new(LibvirtSite {
        uri: uri.read(checked_uri)?,
        pool: fields.optional("pool", |pool| pool.read(plain_name))?.unwrap_or("default".into()),
        emulate: fields.optional("emulate", Node::flag)?,
        uri_at: uri.at.clone(),
    }))
}

fn checked_uri(text: &str) -> Result<String, Problem> {
    let Some(uri) = Url::parse(text).ok().filter(|uri| SCHEMES.contains(&uri.scheme())) else {
        return Err(Problem::new("this is not a libvirt URI")
            .next("write it like qemu:///system, qemu:///session or qemu+ssh://user@host/system"));
    };
    if uri.query_pairs().any(|(key, _)| PROGRAM_PARAMETERS.contains(&key.to_lowercase().as_str())) {
        return Err(Problem::new("a URI may not name a program").next("remove that parameter"));
    }
    Ok(text.into())
}

fn draft(address: &str) -> Option<SiteDraft> {
    let (scheme, _) = address.split_once("://")?;
    scheme.starts_with("qemu").then(|| SiteDraft {
        name: "kvm",
        provider: KIND.name,
        settings: json!({"uri": address}),
        credential: None,
        storage_setting: "pool",
        storage_question: "Pool for disks",
    })
}
