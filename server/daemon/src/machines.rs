//! What the server knows about each machine, and which machines a target means.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fleetd_provision::fleet::Discovery;
use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::names::NodeId;
use fleetd_shared::service::ServiceReport;
use fleetd_shared::text::did_you_mean;
use fleetd_sls::target::{Candidate, Nodegroups, Target};
use fleetd_sls::{Data, Subject};
use fleetd_store::Record;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{Drift, Liveness, Role, RunSummary};
use crate::catalog::address;
use crate::error::{Error, Result};
use crate::links::Reach;
use crate::names;
use crate::revision::Revision;
use crate::server::Server;

/// What an accepted agent last said about its machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Facts {
    /// On its route to the server.
    pub address: IpAddr,
    pub version: String,
    /// JSON text, which takes a tenth of the memory of its parsed form.
    pub grains: String,
    pub report: ServiceReport,
    pub left: bool,
    /// The server's key that it pins.
    pub pinned: Option<Fingerprint>,
    pub twin: Option<Twin>,
}

/// The last time that two running machines were seen to have this one's key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Twin {
    pub seen: Timestamp,
    pub addresses: BTreeSet<IpAddr>,
}

impl Twin {
    pub fn describe(&self, id: &NodeId) -> String {
        let addresses = self.addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" and ");
        format!(
            "two running machines have its key, at {addresses}; on the copy, stop the agent, delete its agent.key and \
             give it another id, then run `fleetd rotate agent-key {id}`"
        )
    }
}

impl Record for Facts {
    type Key = NodeId;
    const TABLE: &'static str = "facts";
}

impl Facts {
    /// Twins take the link from each other every minute or so, for as long as both run.
    pub fn twin(&self) -> Option<&Twin> {
        const QUIET_TIME: Duration = Duration::from_secs(600);
        self.twin.as_ref().filter(|twin| Timestamp::now() < twin.seen + QUIET_TIME)
    }

    pub fn grains(&self) -> JsonMap {
        serde_json::from_str(&self.grains).unwrap_or_default()
    }
}

/// A machine's last full run of its own revision.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastRun {
    pub boot: String,
    /// The latest `apply` that this run answers.
    pub order: u64,
    pub summary: RunSummary,
    /// A later run clears it.
    pub drift: Option<Drift>,
}

impl Record for LastRun {
    type Key = NodeId;
    const TABLE: &'static str = "runs";
}

fn is_broken(text: &str) -> bool {
    text.contains(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'])
}

pub(crate) fn has_line_break(value: &Value) -> bool {
    match value {
        Value::String(text) => is_broken(text),
        Value::Array(items) => items.iter().any(has_line_break),
        Value::Object(map) => map.iter().any(|(key, value)| is_broken(key) || has_line_break(value)),
        Value::Null | Value::Bool(_) | Value::Number(_) => false,
    }
}

/// Drops each grain that has a line break, with which a machine could write its own YAML into a template's output.
pub(crate) fn without_line_breaks(id: &NodeId, mut grains: JsonMap) -> JsonMap {
    let claimed = grains.len();
    grains.retain(|name, value| !is_broken(name) && !has_line_break(value));
    if grains.len() < claimed {
        log::warn!("{id} sent grains with line breaks, which are ignored");
    }
    grains
}

impl Server {
    pub fn is_accepted(&self, id: &NodeId) -> bool {
        self.keys.get(id).is_some_and(|enrolment| enrolment.is_accepted())
    }

    pub fn accepted_ids(&self) -> impl Iterator<Item = NodeId> {
        self.keys.all().into_iter().filter(|(_, enrolment)| enrolment.is_accepted()).map(|(id, _)| id)
    }

    /// Every machine that has an accepted key or a VM, or that `revision` declares.
    pub fn known_ids(&self, revision: Option<&Revision>) -> BTreeSet<NodeId> {
        let declared = revision.into_iter().flat_map(|revision| revision.fleet.machines.keys().cloned());
        self.accepted_ids().chain(self.vms.all().into_iter().map(|(id, _)| id)).chain(declared).collect()
    }

    pub fn liveness(&self, id: &NodeId, facts: &Facts) -> Liveness {
        match self.reach(id) {
            Some(Reach::Here(link)) if link.is_overdue.load(SeqCst) => Liveness::Failed,
            Some(_) => Liveness::Alive,
            None if facts.left => Liveness::Left,
            None => Liveness::Failed,
        }
    }

    pub fn declared_address(&self, id: &NodeId, revision: Option<&Revision>) -> Option<IpAddr> {
        let of_host = || revision?.fleet.machines.get(id).filter(|machine| machine.vm.is_none())?.address;
        self.vms.get(id).and_then(|record| record.vm.spec.address()).or_else(of_host)
    }

    /// The declared address, or else the best of those that the agent reports.
    pub fn address_of(&self, id: &NodeId, revision: Option<&Revision>) -> Option<IpAddr> {
        let rules = revision.map_or(&[][..], |revision| &revision.fleet.settings.discovery.address);
        let reported =
            || self.facts.get(id).map(|facts| address::choose(rules, &facts.report.addresses, facts.address));
        self.declared_address(id, revision).or_else(reported)
    }

    pub fn discovery(&self) -> Discovery {
        self.revisions.for_fleet().map(|revision| revision.fleet.settings.discovery.clone()).unwrap_or_default()
    }

    pub fn site_of(&self, id: &NodeId, revision: Option<&Revision>) -> Option<String> {
        let declared = || Some(revision?.fleet.machines.get(id)?.vm.as_ref()?.spec.site.clone());
        self.vms.get(id).map(|record| record.vm.spec.site.clone()).or_else(declared)
    }

    pub fn subject(&self, id: &NodeId, revision: &Revision, claimed: JsonMap) -> Subject {
        revision.subject_on(self.config.listen.port(), id, claimed, self.vms.get(id).as_ref().map(|record| &record.vm))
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
        let matches = |text: &String| {
            self.parse_target(text, working_copy)
                .is_ok_and(|it| !self.select(ids.clone(), &it, working_copy).is_empty())
        };
        let meant =
            ["L@", "T@"].map(|kind| format!("{kind}{text}")).into_iter().filter(|_| !text.contains(' ')).find(matches);
        let hint = meant
            .map_or_else(|| did_you_mean(text, ids.iter().map(NodeId::as_str)), |it| format!("did you mean `{it}`?"));
        Err(Error::Invalid(format!("no machine matches `{text}`; {hint}")))
    }

    /// Short names in it come out as ids.
    pub fn parse_target(&self, text: &str, working_copy: Option<&Arc<Revision>>) -> Result<Target> {
        let Some(revision) = working_copy.cloned().or_else(|| self.revisions.for_fleet()) else {
            return Target::parse(text, &Nodegroups::new()).map_err(invalid);
        };
        let settings = &revision.fleet.settings;
        let mut target = Target::parse(text, &settings.nodegroups).map_err(invalid)?;
        if settings.fqdn_ids {
            let mut known = self.known_ids(Some(&revision));
            known.extend(self.revisions.declared_ids());
            names::resolve_target(&mut target, settings, &known).map_err(invalid)?;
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
        names::resolve(name, settings, &known).map_err(invalid)
    }

    /// A pillar is matched unmasked, so a viewer could guess at its secrets a character at a time.
    pub fn parse_search(&self, text: &str, role: Role) -> Result<Target> {
        let target = self.parse_target(text, None)?;
        if role < Role::Operator && target.grains().contains(&"*") {
            return Err(Error::Forbidden(
                "searching the pillar takes an operator; search by name, tag or grain".into(),
            ));
        }
        Ok(target)
    }

    /// The ids that match. Declared grains and tags come from `working_copy`, or else from each machine's revision.
    pub fn select(
        &self,
        ids: impl IntoIterator<Item = NodeId>,
        target: &Target,
        working_copy: Option<&Arc<Revision>>,
    ) -> Vec<NodeId> {
        ids.into_iter().filter(|id| target.matches(&Known { server: self, id, working_copy })).collect()
    }
}

fn invalid(problem: Problem) -> Error {
    Error::Invalid(problem.into())
}

struct Known<'a> {
    server: &'a Server,
    id: &'a NodeId,
    working_copy: Option<&'a Arc<Revision>>,
}

impl Candidate for Known<'_> {
    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn pillar(&self, name: &str) -> Option<Data> {
        let Self { server, id, working_copy } = *self;
        let revision = working_copy.cloned().unwrap_or_else(|| server.revisions.of_or_empty(id));
        let subject = server.subject(id, &revision, server.facts.get(id)?.grains());
        tokio::task::block_in_place(|| revision.compiler.pillar(&subject)).ok()?.get(name).cloned()
    }

    fn grain(&self, name: &str) -> Option<Data> {
        let Self { server, id, working_copy } = *self;
        let revision = working_copy.cloned().unwrap_or_else(|| server.revisions.of_or_empty(id));
        let set_by_server = server.subject(id, &revision, JsonMap::new()).grains.remove(name);
        set_by_server.or_else(|| server.facts.get(id)?.grains().remove(name)).map(|grain| Data::from(&grain))
    }
}
