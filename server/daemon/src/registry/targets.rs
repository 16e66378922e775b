//! Which machines a target means.

use std::sync::Arc;

use fleetd_shared::JsonMap;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::did_you_mean;
use fleetd_sls::Data;
use fleetd_sls::target::{Candidate, Nodegroups, Target};

use super::Registry;
use crate::api::Role;
use crate::error::{Error, Result};
use crate::names;
use crate::revisions::Revision;

impl Registry {
    /// Short names in it come out as ids.
    pub fn parse_target(&self, text: &str, working_copy: Option<&Arc<Revision>>) -> Result<Target> {
        let Some(revision) = working_copy.cloned().or_else(|| self.revisions.for_fleet()) else {
            return Target::parse(text, &Nodegroups::new()).map_err(Error::Invalid);
        };
        let settings = &revision.fleet.settings;
        let mut target = Target::parse(text, &settings.nodegroups).map_err(Error::Invalid)?;
        if settings.fqdn_ids {
            let mut known = self.known_ids(Some(&revision));
            known.extend(self.revisions.declared_ids());
            names::resolve_target(&mut target, settings, &known).map_err(Error::Invalid)?;
        }
        Ok(target)
    }

    /// The id of the machine that a short or a long name means.
    pub fn resolve_name(&self, name: &NodeId) -> Result<NodeId> {
        let Some(revision) = self.revisions.for_fleet().filter(|it| it.fleet.settings.fqdn_ids) else {
            return Ok(name.clone());
        };
        let settings = &revision.fleet.settings;
        let mut known = self.known_ids(None);
        known.extend(self.revisions.declared_ids());
        // Anyone can offer a key under any name, so one that is not accepted counts only within the fleet's domain.
        known.extend(names::id_of_vm(name, settings).ok().filter(|id| self.keys.get(id).is_some()));
        names::resolve(name, settings, &known).map_err(Error::Invalid)
    }

    /// A pillar is matched unmasked, so a viewer could guess at its secrets a character at a time.
    pub fn parse_search(&self, text: &str, role: Role) -> Result<Target> {
        let target = self.parse_target(text, None)?;
        if role < Role::Operator && target.grains().contains(&"*") {
            return Err(Error::forbidden("searching the pillar takes an operator", "search by name, tag or grain"));
        }
        Ok(target)
    }

    /// The machine's own revision. One that has none yet still has the tags that the fleet's declares for it.
    pub fn declaring_revision(&self, id: &NodeId) -> Arc<Revision> {
        let own = self.revisions.of(id).map(|assigned| assigned.revision);
        let of_fleet = || self.revisions.for_fleet().filter(|revision| revision.fleet.machines.contains_key(id));
        own.or_else(of_fleet).unwrap_or_else(|| self.revisions.of_or_empty(id))
    }

    /// The ids that match. Declared grains and tags come from `working_copy`, or else from each machine's revision.
    pub fn select(
        &self,
        ids: impl IntoIterator<Item = NodeId>,
        target: &Target,
        working_copy: Option<&Arc<Revision>>,
    ) -> Vec<NodeId> {
        ids.into_iter().filter(|id| target.matches(&KnownMachine { registry: self, id, working_copy })).collect()
    }

    /// Like `select`, but a target that matches none of them is an error.
    pub fn select_some(
        &self,
        ids: impl IntoIterator<Item = NodeId>,
        text: &str,
        target: &Target,
        working_copy: Option<&Arc<Revision>>,
    ) -> Result<Vec<NodeId>> {
        let ids: Vec<NodeId> = ids.into_iter().collect();
        let selected = self.select(ids.clone(), target, working_copy);
        if !selected.is_empty() {
            return Ok(selected);
        }
        let matches_some = |text: &String| match self.parse_target(text, working_copy) {
            Ok(target) => !self.select(ids.clone(), &target, working_copy).is_empty(),
            Err(_) => false,
        };
        let with_prefix = [format!("L@{text}"), format!("T@{text}"), format!("C@{text}")];
        let hint = match with_prefix.into_iter().filter(|_| !text.contains(' ')).find(matches_some) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => did_you_mean(text, ids.iter().map(NodeId::as_str)),
        };
        Err(Error::invalid(format!("no machine matches `{text}`"), hint))
    }
}

struct KnownMachine<'a> {
    registry: &'a Registry,
    id: &'a NodeId,
    working_copy: Option<&'a Arc<Revision>>,
}

impl KnownMachine<'_> {
    fn revision(&self) -> Arc<Revision> {
        self.working_copy.cloned().unwrap_or_else(|| self.registry.declaring_revision(self.id))
    }
}

impl Candidate for KnownMachine<'_> {
    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn pillar(&self, name: &str) -> Option<Data> {
        let revision = self.revision();
        let subject = self.registry.subject(self.id, &revision, self.registry.facts.get(self.id)?.grains());
        tokio::task::block_in_place(|| revision.compiler.pillar(&subject)).ok()?.get(name).cloned()
    }

    fn grain(&self, name: &str) -> Option<Data> {
        let set_by_server = self.registry.subject(self.id, &self.revision(), JsonMap::new()).grains.remove(name);
        let grain = set_by_server.or_else(|| self.registry.facts.get(self.id)?.grains().remove(name))?;
        Some(Data::from(&grain))
    }

    fn services(&self) -> Vec<String> {
        let (revision, facts) = (self.revision(), self.registry.facts.get(self.id));
        let declared = revision.fleet.machines.get(self.id).into_iter().flat_map(|machine| &machine.services);
        let reported = facts.iter().flat_map(|facts| &facts.report.services);
        declared.chain(reported).map(|service| service.name.clone()).collect()
    }
}
