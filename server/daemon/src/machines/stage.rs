//! How far a machine is on the way from its declaration to being ready, and what it waits for.

use fleetd_provision::vm::Step;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::units::show_duration;
use jiff::Timestamp;

use super::{Machines, View};
use crate::api::{Cause, KeyState, Stage};
use crate::vms::{FirstBoot, Progress, VmRecord};

impl Machines {
    pub fn situation(&self, id: &NodeId) -> Situation {
        let revision = self.registry.revisions.of_or_empty(id);
        let declared = revision.fleet.machines.get(id);
        Situation {
            id: id.clone(),
            view: self.view(id),
            is_declared_vm: declared.is_some_and(|machine| machine.vm.is_some()),
            is_agentless_host: declared.is_some_and(|machine| machine.agentless && machine.vm.is_none()),
            key: self.registry.keys.get(id).and_then(|enrolment| enrolment.best_state()),
            is_connecting: self.links.has(id),
            has_downloaded: self.steps.has_downloaded(id),
            now: Timestamp::now(),
        }
    }
}

/// All that decides a machine's stage.
pub(crate) struct Situation {
    pub id: NodeId,
    pub view: View,
    pub is_declared_vm: bool,
    pub is_agentless_host: bool,
    pub key: Option<KeyState>,
    /// Whether it has a connection to this server, which may not be able to take a job yet.
    pub is_connecting: bool,
    pub has_downloaded: bool,
    pub now: Timestamp,
}

impl Situation {
    /// A run that someone called for counts as applying too. A check for drift does not hide a failure.
    pub fn stage(&self) -> (Stage, Option<String>) {
        let is_running = self.view.runs.open.as_ref().is_some_and(|open| !open.is_dry_run);
        let is_checking = self.view.runs.open.as_ref().is_some_and(|open| open.info.cause == Cause::Drift);
        match self.progress_to_goal() {
            failure @ (Stage::Failed, _) if is_checking => failure,
            (Stage::Ready | Stage::Failed, _)
                if is_running && self.view.boot.is_some() && self.operation().is_none() =>
            {
                (Stage::Applying, None)
            }
            stage => stage,
        }
    }

    /// An earlier problem hides the later ones that follow from it.
    pub fn progress_to_goal(&self) -> (Stage, Option<String>) {
        match self.view.vm.as_deref().zip(self.operation()) {
            Some((record, progress)) => (
                operation_stage(progress),
                progress.error.clone().or_else(|| self.hold_up(record, progress)).or_else(|| long_work(progress)),
            ),
            None => self.progress_of_agent(),
        }
    }

    /// Whatever has become of its VM's operation.
    pub fn progress_of_agent(&self) -> (Stage, Option<String>) {
        let id = &self.id;
        let record = self.view.vm.as_deref();
        let awaited_since = record.and_then(|record| record.awaited_since);
        let installs = self.key.is_none() && record.is_some_and(|record| record.vm.spec.installer.is_some());
        let patience = if installs { limits::INSTALL_TIME } else { limits::CALL_HOME_TIME };
        let refused =
            |how: &str| (Stage::Refused, Some(format!("its key is {how}; `fleetd-key delete {id}` lets it ask again")));
        match (self.key, awaited_since) {
            _ if record.is_some_and(|record| record.stopped) => (Stage::Stopped, None),
            _ if record.is_some_and(|record| record.vm.spec.agentless) => (Stage::Ready, None),
            (None, _) if self.is_agentless_host => (Stage::Ready, None),
            (Some(KeyState::Pending), _) => (Stage::WaitingForKey, None),
            (Some(KeyState::Accepted), _) if self.view.boot.is_some() => self.stage_of_states(),
            (Some(KeyState::Accepted), _) if self.is_connecting => (Stage::Applying, None),
            (Some(KeyState::Rejected), _) => refused("rejected"),
            (_, Some(since)) if self.now <= since + patience => (Stage::Booting, Some(self.diagnosis())),
            (_, Some(_)) => {
                let time = show_duration(patience);
                (Stage::Failed, Some(format!("it did not call home within {time}: {}", self.diagnosis())))
            }
            (Some(KeyState::Accepted), None) => (Stage::Offline, self.lost_run()),
            (Some(_), None) => refused("revoked or denied"),
            (None, None) if record.is_some() => (Stage::Offline, Some("it has no key".into())),
            (None, None) if self.is_declared_vm => (Stage::Declared, Some("`fleetd apply` creates it".into())),
            (None, None) => (Stage::Declared, Some(format!("`fleetd join {id}` enrols it"))),
        }
    }

    /// A step that yields to a run is not the machine's stage yet, and one that failed and left the guest alone is only a note.
    fn operation(&self) -> Option<&Progress> {
        let progress = self.view.vm.as_ref()?.progress.as_ref()?;
        let is_hidden = match progress.error {
            Some(_) => progress.leaves_guest_alone(),
            None => progress.yields && self.view.due_run().is_some(),
        };
        (!is_hidden).then_some(progress)
    }

    fn stage_of_states(&self) -> (Stage, Option<String>) {
        if self.view.due_in_guest().is_some() {
            return (Stage::Applying, None);
        }
        if let Some(failure) = self.failure_in_guest().filter(|_| self.view.due_run().is_none()) {
            return (Stage::Failed, Some(failure));
        }
        match self.view.runs.last.as_ref().filter(|last| !last.summary.errors.is_empty()) {
            _ if self.view.due_run().is_some() => (Stage::Applying, None),
            None => (Stage::Ready, None),
            Some(last) => (Stage::Failed, Some(last.summary.failure_text())),
        }
    }

    fn failure_in_guest(&self) -> Option<String> {
        let (id, record) = (&self.id, self.view.vm.as_ref()?);
        if let FirstBoot::Failed(errors) = &record.first_boot {
            return Some(format!(
                "its first boot failed, so its states do not run; cloud-init says: {}\n\
                 `fleetd run {id} -- tail -n 50 /var/log/cloud-init-output.log` shows more. Correct the cause and run \
                 `fleetd vm rebuild {id}`, or repair the machine and run `fleetd vm continue {id}`",
                errors.join("\n")
            ));
        }
        let tried = record.disk_growth.as_ref()?.last_try.as_ref().filter(|tried| tried.has_failed)?;
        Some(format!(
            "a disk has grown, but the guest cannot use the room: {}\n\
             `fleetd apply {id}` tries again, and `fleetd vm continue {id}` leaves it as it is",
            tried.problem
        ))
    }

    /// Why an operation does not get on.
    fn hold_up(&self, record: &VmRecord, progress: &Progress) -> Option<String> {
        if let Some(reason) = &record.retrying {
            return Some(format!("waiting for the site {}, and trying again: {reason}", record.vm.spec.site));
        }
        let job = &self.view.runs.open.as_ref().filter(|_| !progress.is_forced() && !record.stopped)?.info.id;
        Some(format!("waiting for the run in progress; `fleetd jobs cancel {job}` ends it"))
    }

    fn lost_run(&self) -> Option<String> {
        let job = &self.view.runs.open.as_ref()?.info.id;
        Some(format!("its link ended during job {job}; if a state stopped the agent, start it again to see which"))
    }

    fn diagnosis(&self) -> String {
        if self.key == Some(KeyState::Accepted) {
            "its agent has not come back; look at its console, and at `journalctl -u fleetd-agent` there"
        } else if self.view.vm.as_ref().is_some_and(|record| record.vm.spec.container.is_some()) {
            "its agent is installed, and has not dialled; check that UDP reaches the server's port, and read \
             `journalctl -u fleetd-agent` there"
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

/// What a step does that may take long, and that its stage does not say.
fn long_work(progress: &Progress) -> Option<String> {
    let snapshot = || progress.snapshot.as_ref().map(|snapshot| &snapshot.name);
    Some(match progress.step {
        Step::Migrate => format!("moving to {}", progress.destination.as_ref()?),
        Step::Snapshot => format!("taking the snapshot {}", snapshot()?),
        Step::DeleteSnapshot => format!("deleting the snapshot {}", snapshot()?),
        Step::Restore => format!("going back to the snapshot {}", snapshot()?),
        _ => return None,
    })
}

fn operation_stage(progress: &Progress) -> Stage {
    match (progress.operation, progress.step) {
        _ if progress.error.is_some() => Stage::Failed,
        (operation, _) if operation.ends_system() => Stage::Destroying,
        (_, Step::Image | Step::Reserve | Step::Seed | Step::Clone) => Stage::Cloning,
        _ => Stage::Configuring,
    }
}

#[cfg(test)]
mod tests {
    use fleetd_provision::vm::{Vm, VmSpec};

    use super::*;

    #[test]
    fn a_vm_that_stays_silent_gets_a_diagnosis() {
        let id: NodeId = "a".parse().unwrap();
        let started = Timestamp::UNIX_EPOCH;
        let record =
            VmRecord { awaited_since: Some(started), ..VmRecord::new(Vm::new(id.clone(), VmSpec::default()), 1, None) };
        let stage = |waited, has_downloaded| {
            let situation = Situation {
                id: id.clone(),
                view: View { vm: Some(record.clone().into()), ..View::default() },
                is_declared_vm: true,
                is_agentless_host: false,
                key: None,
                is_connecting: false,
                has_downloaded,
                now: started + waited,
            };
            situation.stage()
        };
        assert_eq!(stage(limits::CALL_HOME_TIME, false).0, Stage::Booting);
        for (has_downloaded, advice) in [(false, "runs cloud-init"), (true, "UDP reaches")] {
            let (stage, detail) = stage(limits::CALL_HOME_TIME * 2, has_downloaded);
            assert!(stage == Stage::Failed && detail.as_ref().unwrap().contains(advice), "{detail:?}");
        }
    }
}
