//! What the caller may do, and where. The user and the token hold the same privileges.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::properties::items;
use crate::{Cluster, Version};

/// The paths that `/access/permissions` always considers.
const TOP_PATHS: &str = "/ /access /access/groups /nodes /pool /sdn /storage /vms";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AclEntry {
    pub path: String,
    pub user: String,
    /// Those of its role.
    pub privileges: BTreeSet<String>,
    pub propagates: bool,
}

impl AclEntry {
    /// It propagates. `privileges` are separated by spaces.
    pub fn new(path: &str, user: &str, privileges: &str) -> Self {
        let privileges = items(privileges).map(String::from).collect();
        Self { path: path.into(), user: user.into(), privileges, propagates: true }
    }
}

impl Cluster {
    /// Gives the token exactly these privileges on a path and below it, in place of what it inherits there.
    pub fn grant(&mut self, path: &str, privileges: &str) {
        self.acl.push(AclEntry::new(path, &self.token.user, privileges));
    }

    /// Moves some of the token's privileges from `/` to one path.
    pub fn confine(&mut self, privileges: &str, path: &str) {
        let inherited = self.inherited(path).into_keys().collect::<Vec<_>>().join(" ");
        self.grant(path, &format!("{inherited} {privileges}"));
        for privilege in items(privileges) {
            self.token.privileges.remove(privilege);
        }
    }

    /// Each with whether it propagates. The entries of a deeper path replace those above it.
    fn inherited(&self, path: &str) -> BTreeMap<&str, bool> {
        let mut held: BTreeMap<&str, bool> = self.token.privileges.iter().map(|name| (name.as_str(), true)).collect();
        let above = path.match_indices('/').skip(1).map(|(end, _)| &path[..end]);
        for level in above.chain([path]) {
            let applies = |entry: &&AclEntry| {
                entry.user == self.token.user && entry.path == level && (entry.propagates || level == path)
            };
            let entries: Vec<&AclEntry> = self.acl.iter().filter(applies).collect();
            if !entries.is_empty() {
                held.clear();
            }
            for entry in entries {
                held.extend(entry.privileges.iter().map(|name| (name.as_str(), entry.propagates)));
            }
        }
        held
    }

    /// A VM also has what is held on its pool. Each version knows only its own privileges for the guest agent.
    fn held(&self, path: &str) -> BTreeMap<&str, bool> {
        let mut held = self.inherited(path);
        let vm = path.strip_prefix("/vms/").and_then(|vmid| self.guest(vmid.parse().ok()?));
        if let Some(pool) = vm.and_then(|vm| vm.pool.as_ref()) {
            for name in self.inherited(&format!("/pool/{pool}")).into_keys() {
                held.entry(name).or_insert(false);
            }
        }
        let foreign = if self.version == Version::Pve8 { "VM.GuestAgent." } else { "VM.Monitor" };
        held.retain(|name, _| !name.starts_with(foreign));
        held
    }

    pub(crate) fn may(&self, path: &str, privilege: &str) -> bool {
        self.held(path).contains_key(privilege)
    }

    pub(crate) fn may_any(&self, path: &str, privileges: &[&str]) -> bool {
        privileges.iter().any(|privilege| self.may(path, privilege))
    }

    pub(crate) fn may_audit(&self, vmid: u32) -> bool {
        self.may(&format!("/vms/{vmid}"), "VM.Audit")
    }

    pub(crate) fn require(&self, path: &str, privilege: &str) -> Result<(), Refusal> {
        self.require_any(path, &[privilege])
    }

    pub(crate) fn require_any(&self, path: &str, privileges: &[&str]) -> Result<(), Refusal> {
        if self.may_any(path, privileges) {
            return Ok(());
        }
        Err(Refusal::forbidden(format!("{path}, {}", privileges.join("|"))))
    }

    pub(crate) fn require_space(&self, storage: &str) -> Result<(), Refusal> {
        self.require(&format!("/storage/{storage}"), "Datastore.AllocateSpace")
    }
}

/// A VM, and the pool that it is being made in. A privilege on either will do.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub vmid: u32,
    pub pool: Option<&'a str>,
}

impl Subject<'_> {
    pub fn existing(vmid: u32) -> Self {
        Self { vmid, pool: None }
    }

    pub fn require_any(self, cluster: &Cluster, privileges: &[&str]) -> Result<(), Refusal> {
        if self.pool.is_some_and(|pool| cluster.may_any(&format!("/pool/{pool}"), privileges)) {
            return Ok(());
        }
        cluster.require_any(&format!("/vms/{}", self.vmid), privileges)
    }

    pub fn require(self, cluster: &Cluster, privilege: &str) -> Result<(), Refusal> {
        self.require_any(cluster, &[privilege])
    }

    /// This refusal names neither the path nor the privilege.
    pub fn require_allocation(self, cluster: &Cluster) -> Result<(), Refusal> {
        self.require(cluster, "VM.Allocate").map_err(|_| Refusal::new(403, "Permission check failed"))
    }
}

/// A privilege is held if its key is there. The value says only whether it propagates.
pub(crate) fn list(cluster: &Cluster, request: &Request) -> Value {
    let held =
        |path: &str| -> Value { cluster.held(path).into_iter().map(|(name, on)| (name, u8::from(on))).collect() };
    if let Some(path) = request.get("path") {
        return json!({path: held(path)});
    }
    let members = cluster.guests().filter(|(_, vm)| vm.pool.is_some()).map(|(vmid, _)| format!("/vms/{vmid}"));
    let paths = items(TOP_PATHS).map(String::from).chain(cluster.acl.iter().map(|entry| entry.path.clone()));
    let all = paths.chain(members).map(|path| (path.clone(), held(&path)));
    all.filter(|(_, held)| *held != json!({})).collect()
}

/// A caller that may not audit `/access` sees none. An entry without privileges has the role `NoAccess`.
pub(crate) fn entries(cluster: &Cluster) -> Value {
    let entry = |entry: &AclEntry| {
        let role = if entry.privileges.is_empty() { "NoAccess" } else { "Custom" };
        json!({"path": entry.path, "type": "user", "ugid": entry.user, "roleid": role, "propagate": u8::from(entry.propagates)})
    };
    cluster.acl.iter().filter(|_| cluster.may("/access", "Sys.Audit")).map(entry).collect()
}
