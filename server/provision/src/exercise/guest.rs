//! Plans for the scratch guest and takes its steps, as the server does for a fleet's own VMs.

use std::collections::HashSet;
use std::time::Duration;

use fleetd_shared::names::NodeId;

use super::{Journal, NAME};
use crate::first_boot;
use crate::fleet::DeclaredVm;
use crate::plan::{Applied, Inventory, Observed, PlanOptions, Planner, Settings, Survey, VmPlan};
use crate::providers::{Provider, ProviderError, StepInput};
use crate::vm::{Dropped, Operation, Snapshot, Step, Vm, VmSpec};

/// Before each further try of a step whose failure may pass.
const PAUSES: [Duration; 4] =
    [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(15)];

/// Why a trial did not succeed.
pub(super) enum Stop {
    Failed(String),
    /// The site cannot do it as it is set up, and nothing was tried.
    Skipped(String),
    Cancelled,
}

impl From<ProviderError> for Stop {
    fn from(error: ProviderError) -> Self {
        Self::Failed(error.to_string())
    }
}

pub(super) struct Guest<'a> {
    pub provider: &'a dyn Provider,
    pub journal: &'a dyn Journal,
    pub uses_iso: bool,
    pub vm: Vm,
    /// Set while it is removed, which goes on whatever the user asks.
    pub ignores_cancelling: bool,
}

pub(super) fn id() -> NodeId {
    NAME.parse().expect("the name is a valid id")
}

impl Guest<'_> {
    async fn survey(&self, spec: &VmSpec) -> Result<Survey, Stop> {
        Ok(self.provider.survey(&[&self.vm], &[spec]).await?)
    }

    pub async fn look(&self) -> Result<(Settings, Inventory), Stop> {
        let mut survey = self.survey(&self.vm.spec).await?;
        match survey.vms.remove(&self.vm.id) {
            Some(Observed::Present(settings)) => Ok((*settings, survey.inventory.unwrap_or_default())),
            Some(Observed::Unknown(reason)) => Err(Stop::Failed(reason)),
            _ => Err(Stop::Failed("the guest is gone".into())),
        }
    }

    async fn plan(&self, spec: &VmSpec, options: &PlanOptions, exists: bool) -> Result<VmPlan, Stop> {
        let mut survey = self.survey(spec).await?;
        if let Some(inventory) = survey.inventory.as_mut().filter(|_| spec.container.is_some()) {
            let agents = self.journal.node_agents();
            for node in inventory.nodes.keys() {
                inventory.root_shells.extend(agents.has_one_on(node).await.then(|| node.clone()));
            }
        }
        let applied = exists.then_some(Applied { vm: &self.vm, unfinished: None });
        let planned =
            Planner::new(&survey, options, HashSet::new()).plan(&self.vm.id, &DeclaredVm::of(spec.clone()), applied);
        match planned.map_err(|mistake| Stop::Skipped(mistake.message))? {
            VmPlan { unknown: true, note, .. } => Err(Stop::Failed(note.unwrap_or_default())),
            plan => Ok(plan),
        }
    }

    /// The spec that it was given, as the files would declare it.
    pub fn declared(&self) -> VmSpec {
        VmSpec { node: None, ..self.vm.spec.clone() }
    }

    pub async fn create(&mut self) -> Result<(), Stop> {
        let plan = self.plan(&self.declared(), &PlanOptions::default(), false).await?;
        self.vm = Vm::new(id(), plan.spec.unwrap_or_default());
        self.operate(Operation::Create, self.input()).await?;
        self.check_nothing_is_left_to_do().await
    }

    /// With a restart, if the change needs one.
    pub async fn change(&mut self, edit: impl FnOnce(&mut VmSpec)) -> Result<(), Stop> {
        let mut spec = self.declared();
        edit(&mut spec);
        let plan = self.plan(&spec, &PlanOptions { reboot: true, ..PlanOptions::default() }, true).await?;
        let (Some(operation), Some(spec)) = (plan.operation, plan.spec) else {
            return Err(Stop::Failed("the plan does not see the change".into()));
        };
        let (before, dropped) = (self.vm.spec.clone(), Dropped::default().between(&self.vm.spec, &spec));
        self.vm = self.vm.clone().with_spec(spec);
        if let Err(stop) = self.operate(operation, StepInput { dropped, ..self.input() }).await {
            // Later trials are not to stumble over this one.
            self.vm = self.vm.clone().with_spec(before);
            return Err(stop);
        }
        self.check_nothing_is_left_to_do().await
    }

    pub async fn rebuild(&mut self) -> Result<(), Stop> {
        let plan = self.plan(&self.declared(), &PlanOptions { rebuild: true, ..PlanOptions::default() }, true).await?;
        self.operate(Operation::Reinstall, self.input()).await?;
        self.vm = self.vm.with_new_system(plan.spec.unwrap_or_default());
        // No step may make a further disk, so one that is there afterwards has been kept.
        let mut input = self.input();
        input.wanted.disks.clear();
        self.operate(Operation::Create, input).await?;
        self.check_nothing_is_left_to_do().await
    }

    async fn check_nothing_is_left_to_do(&self) -> Result<(), Stop> {
        let plan = self.plan(&self.declared(), &PlanOptions::default(), true).await?;
        let Some(change) = plan.changes.first() else { return Ok(()) };
        let (field, from) = (&change.field, change.from.as_deref().unwrap_or("missing"));
        Err(Stop::Failed(format!("every request succeeded, but `{field}` is {from}, and not {}", change.to)))
    }

    /// The guest has nothing to lose, and may have no system that could shut down.
    pub fn input(&self) -> StepInput {
        StepInput {
            wanted: self.vm.spec.clone(),
            reserved: self.journal.reserved_ids(),
            force: true,
            image_files: self.journal.image_files(&self.vm.spec),
            node_agents: Some(self.journal.node_agents()),
            snapshot: Snapshot { name: NAME.into(), ..Snapshot::default() },
            ..StepInput::default()
        }
    }

    pub async fn operate(&mut self, operation: Operation, mut input: StepInput) -> Result<(), Stop> {
        input.restarts = operation == Operation::Reboot;
        for &step in operation.steps() {
            if self.vm.spec.first_boot_step() == Some(step) {
                let no_secrets = |name: &str| Err(format!("there is no secret {name}"));
                input.user_data =
                    first_boot::user_data(&self.vm.spec, None, self.uses_iso, no_secrets).map_err(Stop::Failed)?;
            }
            self.take(step, &input).await?;
        }
        Ok(())
    }

    pub async fn take(&mut self, step: Step, input: &StepInput) -> Result<(), Stop> {
        let mut pauses = PAUSES.into_iter();
        loop {
            self.journal.keep(Some(&self.vm)).await.map_err(Stop::Failed)?;
            if self.journal.is_cancelled() && !self.ignores_cancelling {
                return Err(Stop::Cancelled);
            }
            match (self.provider.take(step, &mut self.vm, input).await, pauses.next()) {
                (Err(ProviderError::Transient(_)), Some(pause)) => tokio::time::sleep(pause).await,
                (outcome, _) => return Ok(outcome?),
            }
        }
    }
}
