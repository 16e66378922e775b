//! Fleet directories that come from someone whose role has a scope.
//!
//! The server writes the scope into such a snapshot, with the secrets that it may use. So the limit goes wherever the
//! files go: into a run, a hook, a revision and a rollback. Such a revision reaches only machines in its scope, and never
//! counts as the fleet's newest, so its sites, schedules and other settings take effect nowhere else.

mod declarations;
mod own_secrets;
mod secrets;

use std::collections::BTreeSet;
use std::sync::Arc;

use fleetd_shared::digest::Digest;
use fleetd_shared::names::NodeId;
use fleetd_store::{Store, Table};
use tokio::task::spawn_blocking;

use self::declarations::Standing;
use self::own_secrets::OwnSecret;
use crate::api::{Caller, Manifest, Scope, ScopeLimit, Stored};
use crate::error::{Error, Result};
use crate::registry::Registry;
use crate::revisions::Revision;

const NEXT_STEP: &str = "pull the published files, or have someone without a scope publish these";

pub(crate) struct Scopes {
    registry: Arc<Registry>,
    own_secrets: Table<OwnSecret>,
}

impl Scopes {
    pub async fn load(store: &Store, registry: Arc<Registry>) -> Result<Self> {
        Ok(Self { registry, own_secrets: Table::load(store).await? })
    }

    /// Stores a fleet directory's list of files, limited to the caller's scope.
    pub async fn store(&self, manifest: Manifest, caller: &Caller) -> Result<Stored> {
        self.registry.revisions.refuse_snapshots_as_files(&manifest)?;
        let stored = self.registry.revisions.snapshots.store(manifest).await?;
        let Some((snapshot, scope)) = stored.snapshot.zip(caller.scope()) else { return Ok(stored) };
        let limited = self.limit(snapshot, scope).await?;
        Ok(Stored { snapshot: Some(limited), ..stored })
    }

    /// A copy of a snapshot that is limited to the scope.
    pub async fn limit(&self, snapshot: Digest, scope: &Scope) -> Result<Digest> {
        let secrets = self.usable_secrets(snapshot, scope).await?;
        self.registry.revisions.snapshots.with_limit(snapshot, ScopeLimit { scope: scope.clone(), secrets }).await
    }

    /// Those that the published files give the scope's machines anyway, and those that it has set itself.
    async fn usable_secrets(&self, snapshot: Digest, scope: &Scope) -> Result<BTreeSet<String>> {
        let snapshots = &self.registry.revisions.snapshots;
        let file = snapshots.secrets_file(snapshot).await?;
        let published = self.registry.revisions.open_newest().await?;
        let own = self.own_secrets_in(&file, scope);
        let (registry, scope, key) = (self.registry.clone(), scope.clone(), snapshots.secrets_key());
        let published = spawn_blocking(move || secrets::usable(&registry, &published, &scope, &file, &key)).await?;
        Ok(&published | &own)
    }

    /// Refuses files that would reach beyond their scope, or that are not limited to the caller's.
    pub async fn guard(&self, working_copy: &Revision, caller: &Caller) -> Result<()> {
        let (snapshot, scope) = match (working_copy.snapshot.zip(working_copy.scope.as_ref()), caller.scope()) {
            (None, None) => return self.refuse_taking_over(working_copy),
            (Some((snapshot, scope)), own) if own.is_none_or(|own| own == scope) => (snapshot, scope),
            _ => return Err(Error::forbidden("these files were not sent with your scope", "send them yourself")),
        };
        // Anyone can upload a file that reads as a snapshot, so what it says of its secrets proves nothing.
        let usable = self.usable_secrets(snapshot, scope).await?;
        if let Some(name) = working_copy.vault.names_for_machines().find(|name| !usable.contains(*name)) {
            return Err(Error::forbidden(format!("the scope {scope} does not have the secret `{name}`"), NEXT_STEP));
        }
        let published = self.registry.revisions.open_newest().await?;
        let registry = &self.registry;
        let standing = |id: &NodeId| match (registry.is_in_scope(Some(scope), id), registry.is_unused_name(id)) {
            (true, _) => Standing::Inside,
            (false, true) => Standing::Unused,
            (false, false) => Standing::Outside,
        };
        let with_address = |id: NodeId| (id.clone(), registry.address_of(&id, Some(&published)));
        let known = registry.known_ids(Some(&published)).into_iter().map(with_address).collect();
        let refuse =
            |excess| Error::forbidden(format!("this directory {excess}, which is beyond the scope {scope}"), NEXT_STEP);
        declarations::check(scope, &working_copy.fleet, &published.fleet, &known, standing).map_err(refuse)
    }

    /// A scope may have made a VM under the name that the fleet's files now use for another machine. That VM would get
    /// the other's secrets, with the scope's people still root on it.
    fn refuse_taking_over(&self, working_copy: &Revision) -> Result<()> {
        for (id, machine) in &working_copy.fleet.machines {
            if let Some(scope) = self.registry.scope_that_made(id).filter(|scope| !scope.has(machine, None)) {
                return Err(Error::conflict(
                    format!("the scope {scope} has made a VM {id}, and this directory declares it outside that scope"),
                    format!("choose another name, run `fleetd destroy {id}`, or publish it inside the scope first"),
                ));
            }
        }
        Ok(())
    }
}
