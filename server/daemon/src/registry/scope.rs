//! Which machines a scope has. Only what someone without a scope has declared counts, and never a claim.

use std::sync::Arc;

use fleetd_shared::names::NodeId;

use super::Registry;
use crate::api::Scope;
use crate::error::{Error, Result};
use crate::revisions::Revision;

impl Registry {
    /// With no scope, every machine is in it.
    pub fn is_in_scope(&self, scope: Option<&Scope>, id: &NodeId) -> bool {
        let Some(scope) = scope else { return true };
        let recorded_site = self.vms.get(id).map(|record| record.vm.spec.site.clone());
        let has_it = |revision: &Arc<Revision>| scope.has(&revision.fleet.machines[id], recorded_site.as_ref());
        let declarations = self.revisions_that_place(id);
        !declarations.is_empty() && declarations.iter().all(has_it)
    }

    /// A machine that is being moved between scopes is in neither: the newest revision and its own must agree.
    fn revisions_that_place(&self, id: &NodeId) -> Vec<Arc<Revision>> {
        let loaded = self.revisions.loaded();
        let declares_it = |revision: &Arc<Revision>| revision.fleet.machines.contains_key(id);
        let (own, own_scoped) = match loaded.of(id).map(|assigned| assigned.revision) {
            Some(revision) if revision.scope.is_some() => (None, Some(revision)),
            other => (other, None),
        };
        let unscoped: Vec<_> = loaded.newest().into_iter().chain(own).filter(declares_it).collect();
        if !unscoped.is_empty() {
            return unscoped.into_iter().chain(own_scoped.filter(declares_it)).collect();
        }
        // A VM that a scope has made for itself. Its name is free again once the VM is gone.
        let made_in_scope = own_scoped.filter(|_| self.vms.get(id).is_some());
        loaded.for_fleet().into_iter().chain(made_in_scope).filter(declares_it).take(1).collect()
    }

    /// For a VM that only a scope's own files declare.
    pub fn scope_that_made(&self, id: &NodeId) -> Option<Scope> {
        self.revisions.of(id)?.revision.scope.as_ref()?;
        self.revisions_that_place(id).first()?.scope.clone()
    }

    /// Whether a scope's files are placed under the name of a VM that was never made, or is gone.
    pub fn is_left_to_scope(&self, id: &NodeId) -> bool {
        let is_scoped = self.revisions.of(id).is_some_and(|assigned| assigned.revision.scope.is_some());
        is_scoped && !self.keys.is_accepted(id) && self.revisions_that_place(id).is_empty()
    }

    /// Whether no machine has the name, and nobody without a scope has declared one that will.
    pub fn is_unused_name(&self, id: &NodeId) -> bool {
        self.keys.get(id).is_none() && self.vms.get(id).is_none() && self.revisions_that_place(id).is_empty()
    }

    pub fn only_in_scope(&self, scope: Option<&Scope>, ids: impl IntoIterator<Item = NodeId>) -> Vec<NodeId> {
        ids.into_iter().filter(|id| self.is_in_scope(scope, id)).collect()
    }

    /// Every machine that a revision could go to, sorted. With a scope, those are its machines and its new ones.
    pub fn ids_for(&self, revision: &Revision) -> Vec<NodeId> {
        let Some(scope) = &revision.scope else { return self.known_ids(Some(revision)).into_iter().collect() };
        let mut ids = self.only_in_scope(Some(scope), self.known_ids(Some(revision)));
        ids.extend(revision.own_machines().map(|(id, _)| id).filter(|id| self.is_unused_name(id)).cloned());
        ids.sort();
        ids
    }

    /// The answer is the same whether or not such a machine exists.
    pub fn require_in_scope(&self, scope: Option<&Scope>, id: &NodeId) -> Result<()> {
        match scope.filter(|_| !self.is_in_scope(scope, id)) {
            Some(scope) => Err(Error::not_found(
                format!("there is no machine {id} in your scope, which is {scope}"),
                "see `fleetd status`",
            )),
            None => Ok(()),
        }
    }

    /// The id of the machine in the scope that a short or a long name means.
    pub fn resolve_in_scope(&self, scope: Option<&Scope>, name: &NodeId) -> Result<NodeId> {
        let id = self.resolve_name(name)?;
        self.require_in_scope(scope, &id).map(|()| id)
    }
}
