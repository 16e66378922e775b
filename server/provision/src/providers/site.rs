//! A provider's part of the fleet file: what each must offer, so that no other code needs to tell them apart.

use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::secret::Secret;
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::{Fields, Node};
use serde_json::Value;

use super::{Credential, Finding, GuestId, Provider, Setting, SshKey, terraform};
use crate::fleet::schema::Key;
use crate::fleet::{Fleet, VmFields};
use crate::vm::{BackupJob, FleetId, VmSpec};

/// A provider's entry in the list of them all.
pub(crate) struct ProviderKind {
    /// The key under which a site has this provider's settings.
    pub name: &'static str,
    pub description: &'static str,
    /// The keys that it takes, for the parser and for the JSON Schema.
    pub settings: &'static [Key],
    /// The settings that may name a certificate beside fleet.yaml.
    pub certificate_settings: &'static [&'static str],
    /// The settings that hold a token or a password.
    pub credential_settings: &'static [&'static str],
    pub read: ReadSite,
    /// For `fleetd init`: a first declaration, if the address is one of this provider's.
    pub draft: fn(address: &str) -> Option<SiteDraft>,
    /// For `fleetd import`: what an object in a Terraform state is, if its type is for this hypervisor.
    pub read_terraform: fn(resource_type: &str, attributes: &Value) -> Option<terraform::Object>,
}

/// Reads a provider's settings, whose keys have been checked.
type ReadSite = fn(node: &Node, fields: &Fields<'_>) -> Result<Box<dyn Site>, Diagnostic>;

/// Opens a secret of the fleet directory by its name.
pub type SecretLookup<'a> = &'a dyn Fn(&str) -> Result<Secret, Problem>;

/// One entry of `sites:`, as its provider has read it. Nothing here speaks to a hypervisor.
pub trait Site: Debug + Send + Sync {
    /// The provider that acts on this site. It sends nothing until it is used.
    fn connect(&self, context: &SiteContext<'_>) -> Result<Arc<dyn Provider>, Diagnostic>;

    fn capabilities(&self) -> Capabilities;

    /// All that decides who sees the site's credential, and where the server's SSH key is used. It is only compared:
    /// a change to it takes an admin.
    fn destination(&self, tree: &dyn Tree, secrets: SecretLookup<'_>) -> String;

    /// Where the server connects, for an admin who is to approve that.
    fn address(&self) -> Option<String> {
        None
    }

    /// Points a problem at the setting that caused it.
    fn locate(&self, setting: Setting, problem: Problem) -> Diagnostic;

    /// Set if the declaration could not be read. Such a site holds up no other.
    fn mistake(&self) -> Option<&Diagnostic> {
        None
    }

    /// What the server logs in with.
    fn credential(&self) -> Option<&Credential> {
        None
    }

    /// What `fleetd doctor` can tell from the fleet directory alone. `secrets` has those that machines may be given.
    fn findings(&self, _fleet: &Fleet, _tree: &dyn Tree, _secrets: SecretLookup<'_>) -> Vec<Finding> {
        Vec::new()
    }

    /// The id that a VM asks for, or `None` from a provider that has no use for one. In a range, what is declared is
    /// the first member's, and `offset` counts on from it.
    fn read_guest_id(&self, _declared: &Node, _offset: u32) -> Result<Option<GuestId>, Diagnostic> {
        Ok(None)
    }

    /// The job that an entry of a VM's `backup` names.
    fn backup_job(&self, name: &Node) -> Result<BackupJob, Diagnostic> {
        Err(name.error("this VM's site has no backup jobs").hint("remove it, or set it to null for this VM"))
    }

    /// Checks one entry of a VM's `options`.
    fn check_option(&self, _key: &str, _value: &str) -> Result<(), Problem> {
        Ok(())
    }

    /// Checks one key of a container's `options`.
    fn check_container_option(&self, _key: &str) -> Result<(), Problem> {
        Ok(())
    }

    /// Refuses a VM or a container that this site cannot make.
    fn check_vm(&self, _spec: &VmSpec, _fields: &VmFields<'_>) -> Result<(), Diagnostic> {
        Ok(())
    }

    /// Refuses a network that this site cannot create.
    fn check_own_network(&self, _fields: &Fields<'_>) -> Result<(), Diagnostic> {
        Ok(())
    }
}

/// What differs between sites, for code that must act on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    /// Its guests boot from a disk, so they need a template or an installer, and a way to the server.
    pub boots_images: bool,
    /// Its guests fetch the agent from the server, which must have one to give.
    pub downloads_agent: bool,
    /// First-boot data comes on an ISO that is taken away after enrolment.
    pub uses_iso: bool,
    pub takes_snapshots: bool,
    /// Its guests can move from one node to another.
    pub migrates: bool,
    /// The guests of a node can be taken off it for its patch or its reboot.
    pub evacuates_nodes: bool,
    pub has_containers: bool,
}

/// What a site needs from the server and the fleet directory, to become a provider.
pub struct SiteContext<'a> {
    pub fleet_id: &'a FleetId,
    pub ssh_key: &'a SshKey,
    /// The server's data folder. A provider may keep a folder of its own name in it.
    pub data_dir: &'a Path,
    pub tree: &'a dyn Tree,
    pub secrets: SecretLookup<'a>,
    /// The provider that holds the processes of `fleetd dev`, which must outlive any one step. Other servers have none.
    pub dev_machines: Option<Arc<dyn Provider>>,
}

/// The start of a site's declaration, with what `fleetd init` must ask to complete it.
pub struct SiteDraft {
    /// A name for the site.
    pub name: &'static str,
    /// The key under which `settings` go.
    pub provider: &'static str,
    pub settings: Value,
    pub credential: Option<DraftCredential>,
    /// The setting that says where disks go.
    pub storage_setting: &'static str,
    pub storage_question: &'static str,
}

/// A credential that `fleetd init` asks for, and keeps as a secret.
pub struct DraftCredential {
    pub setting: &'static str,
    /// A name for the secret.
    pub secret: &'static str,
    /// What to tell the user to type.
    pub request: &'static str,
}
