//! Each machine, from its VM to its scrape targets.

use std::collections::BTreeSet;

use fleetd_provision::plan::needs_rebuild;
use fleetd_provision::vm::{Operation, Step};
use fleetd_shared::check::{CheckResult, Health, LINK_CHECK};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::abridge;
use fleetd_shared::units::show_duration;
use jiff::Timestamp;

use crate::api::{KeyState, MachineStatus, Role, Stage, Status};
use crate::catalog;
use crate::error::Result;
use crate::server::Server;
use crate::vms::{Progress, VmRecord};

pub(crate) fn status(server: &Server, target: Option<&str>, role: Role) -> Result<Status> {
    let version = *server.changes.borrow();
    let ids = ids(server);
    let ids = match target {
        None => ids.into_iter().collect(),
        Some(target) => server.select_some(ids, target, &server.parse_search(target, role)?, None)?,
    };
    Ok(Status { version, machines: ids.iter().map(|id| machine(server, id)).collect() })
}

/// Every machine that is declared, has a VM, or has shown a key.
pub(crate) fn ids(server: &Server) -> BTreeSet<NodeId> {
    let mut ids = server.known_ids(server.revisions.for_fleet().as_deref());
    ids.extend(server.keys.all().into_iter().filter(|(_, enrolment)| !enrolment.keys.is_empty()).map(|(id, _)| id));
    ids
}

pub(crate) fn machine(server: &Server, id: &NodeId) -> MachineStatus {
    let (assigned, record, facts, last) =
        (server.revisions.of(id), server.vms.get(id), server.facts.get(id), server.runs.get(id));
    let revision = assigned.as_ref().map(|assigned| &*assigned.revision);
    let declared = revision.and_then(|revision| revision.fleet.machines.get(id));
    let member = catalog::member(server, id);
    let situation = Situation {
        id,
        record: record.as_deref(),
        is_declared_vm: declared.is_some_and(|machine| machine.vm.is_some()),
        is_agentless_host: declared.is_some_and(|machine| machine.agentless && machine.vm.is_none()),
        key: server.keys.get(id).and_then(|enrolment| enrolment.best_state()),
        is_linked: server.links.has(id) || server.reach(id).is_some(),
        is_working: server.is_running_states(id).unwrap_or(true)
            || assigned.as_ref().is_some_and(|assigned| assigned.is_due(last.as_deref())),
        errors: last.as_ref().map_or(&[], |last| &last.summary.errors),
        has_downloaded: server.operator.has_downloaded(id),
        now: Timestamp::now(),
    };
    let (stage, detail) = situation.stage();

    let mut notes = facts.as_ref().map(|facts| facts.report.problems.clone()).unwrap_or_default();
    notes.extend(facts.as_ref().and_then(|facts| facts.twin()).map(|twin| twin.describe(id)));
    notes.extend(
        member.iter().flat_map(|member| &member.checks).filter(|_| stage != Stage::Stopped).filter_map(ailment),
    );
    match (declared.and_then(|machine| machine.vm.as_ref()), &record) {
        (Some(declared), Some(record)) => {
            let fields: Vec<String> =
                needs_rebuild(&declared.spec, &record.vm).into_iter().map(|change| change.field).collect();
            notes.extend((!fields.is_empty()).then(|| format!("needs a rebuild for: {}", fields.join(", "))));
        }
        (None, Some(_)) => notes.push(format!(
            "no longer declared; `fleetd destroy {id}` removes it, and `fleetd vm forget {id}` lets go of it"
        )),
        (_, None) => {}
    }
    let untidy =
        record.iter().flat_map(|record| &record.progress).filter(|progress| progress.operation == Operation::Tidy);
    notes.extend(
        untidy.filter_map(|progress| Some(format!("its first-boot ISO is not removed: {}", progress.error.as_ref()?))),
    );
    notes.extend(
        record.iter().filter_map(|record| Some(format!("its hypervisor warned: {}", record.vm.warning.as_ref()?))),
    );
    let scraped = member.iter().flat_map(|member| {
        member.services.iter().filter(|service| service.is_scraped()).map(move |service| (member, service))
    });
    MachineStatus {
        id: id.clone(),
        stage,
        detail,
        vm: record.as_ref().map(|record| record.info()),
        address: server.address_of(id, revision),
        key: situation.key,
        agent: member.as_ref().and_then(|member| member.status),
        revision: assigned.as_ref().map(|assigned| assigned.number),
        last_run: last.as_ref().map(|last| last.summary.clone()),
        drift: last.as_ref().and_then(|last| last.drift.clone()),
        targets: scraped.filter_map(|(member, service)| catalog::target_of(member, service)).collect(),
        notes,
    }
}

/// The stage says all there is to say about the link.
fn ailment(CheckResult { id, service, notes, status, output, .. }: &CheckResult) -> Option<String> {
    match status {
        _ if id == LINK_CHECK => None,
        Health::Passing => None,
        Health::Maintenance => Some(format!("{} is in maintenance: {notes}", service.as_deref().unwrap_or("it"))),
        _ => Some(format!(
            "the check {id} is {}: {}",
            status.name(),
            abridge(output.lines().next().unwrap_or("it has not run"), 200)
        )),
    }
}

/// All that decides a machine's stage.
struct Situation<'a> {
    id: &'a NodeId,
    record: Option<&'a VmRecord>,
    is_declared_vm: bool,
    is_agentless_host: bool,
    key: Option<KeyState>,
    is_linked: bool,
    /// A state run is due or under way.
    is_working: bool,
    errors: &'a [String],
    has_downloaded: bool,
    now: Timestamp,
}

impl Situation<'_> {
    /// An earlier problem hides the later ones that follow from it.
    fn stage(&self) -> (Stage, Option<String>) {
        let id = self.id;
        let matters = |progress: &&Progress| progress.operation != Operation::Tidy || progress.error.is_none();
        if let Some(progress) = self.record.and_then(|record| record.progress.as_ref()).filter(matters) {
            return operation_stage(progress);
        }
        let awaited_since = self.record.and_then(|record| record.awaited_since);
        let installs = self.key.is_none() && self.record.is_some_and(|record| record.vm.spec.installer.is_some());
        let patience = if installs { limits::INSTALL_TIME } else { limits::CALL_HOME_TIME };
        match (self.key, awaited_since) {
            _ if self.record.is_some_and(|record| record.stopped) => (Stage::Stopped, None),
            _ if self.record.is_some_and(|record| record.vm.spec.agentless) => (Stage::Ready, None),
            (None, _) if self.is_agentless_host => (Stage::Ready, None),
            (Some(KeyState::Pending), _) => (Stage::WaitingForKey, None),
            (Some(KeyState::Accepted), _) if self.is_linked => match self.errors {
                _ if self.is_working => (Stage::Applying, None),
                [] => (Stage::Ready, None),
                errors => (Stage::Failed, Some(errors.join("\n"))),
            },
            (Some(KeyState::Rejected), _) => {
                (Stage::Refused, Some(format!("its key is rejected; `fleetd-key delete {id}` lets it ask again")))
            }
            (_, Some(since)) if self.now <= since + patience => (Stage::Booting, Some(self.diagnosis())),
            (_, Some(_)) => {
                let time = show_duration(patience);
                (Stage::Failed, Some(format!("it did not call home within {time}: {}", self.diagnosis())))
            }
            (Some(KeyState::Accepted), None) => (Stage::Offline, None),
            (Some(_), None) => (
                Stage::Refused,
                Some(format!("its key is revoked or denied; `fleetd-key delete {id}` lets it ask again")),
            ),
            (None, None) if self.record.is_some() => (Stage::Offline, Some("it has no key".into())),
            (None, None) if self.is_declared_vm => (Stage::Declared, Some("`fleetd apply` creates it".into())),
            (None, None) => (Stage::Declared, Some(format!("`fleetd join {id}` enrols it"))),
        }
    }

    fn diagnosis(&self) -> String {
        if self.key == Some(KeyState::Accepted) {
            "its agent has not come back; look at its console, and at `journalctl -u fleetd-agent` there"
        } else if self.has_downloaded {
            "it fetched the agent, which has not dialled; check that UDP reaches the server's port, and read \
             /var/log/cloud-init-output.log there"
        } else {
            "it has not been seen to fetch the agent; check that the template runs cloud-init, that the address and gateway \
             are right, and that the VM can reach `fleet.server` on TCP and UDP"
        }
        .into()
    }
}

fn operation_stage(progress: &Progress) -> (Stage, Option<String>) {
    let stage = match (progress.operation, progress.step) {
        _ if progress.error.is_some() => Stage::Failed,
        (Operation::Destroy | Operation::Rebuild, _) => Stage::Destroying,
        (_, Step::Image | Step::Reserve | Step::Seed | Step::Clone) => Stage::Cloning,
        _ => Stage::Configuring,
    };
    (stage, progress.error.clone())
}

#[cfg(test)]
mod tests {
    use fleetd_provision::vm::{Vm, VmSpec};

    use super::*;

    #[test]
    fn a_vm_that_stays_silent_gets_a_diagnosis() {
        let (id, started): (NodeId, _) = ("a".parse().unwrap(), Timestamp::UNIX_EPOCH);
        let record =
            VmRecord { awaited_since: Some(started), ..VmRecord::new(Vm::new(id.clone(), VmSpec::default()), 1, None) };
        let stage = |waited, has_downloaded| {
            let (record, now) = (Some(&record), started + waited);
            Situation {
                id: &id,
                record,
                is_declared_vm: true,
                is_agentless_host: false,
                key: None,
                is_linked: false,
                is_working: true,
                errors: &[],
                has_downloaded,
                now,
            }
            .stage()
        };
        assert_eq!(stage(limits::CALL_HOME_TIME, false).0, Stage::Booting);
        for (has_downloaded, advice) in [(false, "runs cloud-init"), (true, "UDP reaches")] {
            let (stage, detail) = stage(limits::CALL_HOME_TIME * 2, has_downloaded);
            assert!(stage == Stage::Failed && detail.as_ref().unwrap().contains(advice), "{detail:?}");
        }
    }
}
