//! What a working copy must pass before it is planned or published.

use std::collections::BTreeSet;
use std::sync::Arc;

use fleetd_provision::vm::Family;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;

use super::{Deployer, Selection, overrides};
use crate::api::{Caller, Change, Role};
use crate::check::{Findings, sample_grains};
use crate::error::{Error, Result};
use crate::registry::Registry;
use crate::revisions::Revision;
use crate::vms::Sites;

impl Deployer {
    /// Gives the warnings too.
    pub(super) async fn verify(&self, change: &Change, caller: &Caller) -> Result<(Selection, Vec<Diagnostic>)> {
        let revisions = &self.registry.revisions;
        change.options.check()?;
        let role = if change.as_operator { Role::Operator } else { caller.role };
        self.registry.vms.sites.guard_credentials(&Caller { role, ..caller.clone() }, Some(change.snapshot)).await?;
        let revision = revisions.open(change.snapshot).await?;
        revisions.refuse_earlier_edition(&revision)?;
        self.scopes.guard(&revision, caller).await?;
        if !change.other_fleet {
            revisions.refuse_other_fleet(&revision)?;
        }
        let selection = self.select(revision, change)?;
        let moving: Vec<NodeId> = selection.moving().cloned().collect();
        let mut replaced = revisions.loaded().replaced_by_change(&moving, selection.is_whole_fleet);
        replaced.extend(self.shaped_before_rollback(&moving).await?);
        overrides::refuse_forgotten(&replaced, &selection.revision, &change.drop_vars)?;

        let _slot = self.jobs.compiling.acquire().await;
        let (registry, revision) = (self.registry.clone(), selection.revision.clone());
        let mut diagnostics = tokio::task::spawn_blocking(move || find_mistakes(&registry, &revision, &moving)).await?;
        if diagnostics.iter().any(Diagnostic::is_error) && !change.force {
            return Err(diagnostics.into());
        }
        // A site's mistake stops only that site, when it is planned.
        let mut of_sites = Findings::default();
        of_sites.sites(&selection.revision);
        diagnostics.extend(of_sites.into_diagnostics(&selection.revision));
        diagnostics
            .extend(selection.revision.secrets.lack_of_operators(&revisions.snapshots.secrets_key().recipients()));
        Ok((selection, diagnostics.into_iter().map(Diagnostic::into_warning).collect()))
    }

    /// A rollback leaves a VM as a later revision shaped it, with that one's variables.
    async fn shaped_before_rollback(&self, machines: &[NodeId]) -> Result<Vec<Arc<Revision>>> {
        let revisions = &self.registry.revisions;
        let loaded = revisions.loaded();
        let shaped_by = |id: &NodeId| {
            Some(self.registry.vms.get(id)?.revision).filter(|number| loaded.is_rolled_back_past(id, *number))
        };
        let numbers: BTreeSet<u64> = machines.iter().filter_map(shaped_by).collect();
        let mut found = Vec::new();
        for info in numbers.into_iter().filter_map(|number| revisions.info(number)) {
            found.push(revisions.open(info.snapshot).await?);
        }
        Ok(found)
    }

    fn select(&self, revision: Arc<Revision>, change: &Change) -> Result<Selection> {
        let registry = &self.registry;
        if change.vm_options.rebuild && change.target.as_ref().is_none_or(|target| !target.starts_with("L@")) {
            return Err(Error::invalid("a rebuild takes a list of names", "write it like L@a,b"));
        }
        let mut machines: Vec<NodeId> = registry.ids_for(&revision);
        if let Some(site) = &change.site {
            Sites::require(&revision, site)?;
            machines.retain(|id| registry.site_of(id, Some(&revision)).as_ref() == Some(site));
        }
        if let Some(text) = &change.target {
            let target = registry.parse_target(text, Some(&revision))?;
            machines = registry.select_some(machines, text, &target, Some(&revision))?;
        }
        if let Some(scope) = revision.scope.as_ref().filter(|_| machines.is_empty()) {
            return Err(Error::invalid(
                format!("no machine is in the scope {scope}"),
                "an admin sees it in `fleetd token list`",
            ));
        }
        // A VM that has left the files would run the top file without its own states, pillar and tags. So would a
        // machine that moves into or out of a scope's own files, which could choose its name to match more.
        let has_scope = |id: &NodeId| revision.scope.is_some() || registry.revisions.of_or_empty(id).scope.is_some();
        let is_leaving = |id: &&NodeId| {
            !revision.fleet.machines.contains_key(*id) && (registry.vms.get(id).is_some() || has_scope(id))
        };
        let stay = machines.iter().filter(is_leaving).cloned().collect();
        let is_whole_fleet = change.target.is_none() && change.site.is_none() && revision.scope.is_none();
        Ok(Selection { revision, machines, stay, is_whole_fleet })
    }
}

/// Compiles each machine with its own grains, or with made-up ones if it has not reported any.
fn find_mistakes(registry: &Registry, revision: &Revision, machines: &[NodeId]) -> Vec<Diagnostic> {
    let mut findings = Findings::default();
    findings.passwords(revision);
    findings.schedules(revision);
    findings.hooks(revision, |id, grains| registry.subject(id, revision, grains));
    findings.destinations(revision);
    findings.order(revision, || registry.known_ids(None));
    for id in machines {
        let claimed = registry.facts.get(id).map(|facts| facts.grains());
        let family = match (revision.fleet.machines.get(id), &claimed) {
            (Some(machine), _) if machine.agentless => continue,
            (_, Some(grains)) if grains.get("os_family").is_some_and(|family| family == "RedHat") => Family::Redhat,
            (_, Some(_)) => Family::Debian,
            (Some(machine), None) => machine.family,
            (None, None) => continue,
        };
        let sample = || registry.subject(id, revision, sample_grains(revision, id, family));
        match claimed {
            Some(grains) => findings.compile_claimed(revision, &registry.subject(id, revision, grains), sample),
            None => findings.compile(revision, &sample()),
        }
    }
    findings.into_diagnostics(revision)
}
