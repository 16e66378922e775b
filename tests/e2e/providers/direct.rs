//! Drives a provider with no server, as the server would.

use std::collections::{BTreeMap, HashSet};
use std::net::UdpSocket;
use std::sync::Arc;

use fleetd_provision::first_boot::Invitation;
use fleetd_provision::fleet::{FLEET_FILE, Fleet};
use fleetd_provision::plan::{Applied, Observed, PlanOptions, Planner, Survey, VmPlan};
use fleetd_provision::providers::local::Local;
use fleetd_provision::providers::{Provider, ProviderError, SiteContext, SshKey, StepInput};
use fleetd_provision::vm::{FleetId, Operation, Power, Step, Vm};
use fleetd_shared::secret::Secret;
use fleetd_shared::tree::MemoryTree;
use proxmox_stand_in::{NoGuests, StandIn, TOKEN};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::harness::FLEETD;

/// A fleet of one site and one guest, called `a`.
pub struct Driver {
    pub provider: Arc<dyn Provider>,
    pub runtime: Runtime,
    fleet: Fleet,
    /// What an agent is told to dial. It never answers.
    server: UdpSocket,
    _folder: TempDir,
}

/// A stand-in whose guests run nothing, and the site that names it.
pub fn stand_in(folder: &TempDir) -> (StandIn, String) {
    let proxmox = StandIn::start(([127, 0, 0, 1], 0).into(), folder.path().into(), Box::new(NoGuests)).unwrap();
    let (url, fingerprint) = (proxmox.url(), proxmox.fingerprint());
    let site = format!("proxmox: {{url: '{url}', token: !secret token, fingerprint: '{fingerprint}'}}");
    (proxmox, site)
}

impl Driver {
    pub fn new(site: &str, vm_fields: &str) -> Self {
        Self::of(site, &format!("vms: {{a: {{{vm_fields}}}}}"))
    }

    pub fn of_container(site: &str, fields: &str) -> Self {
        Self::of(
            site,
            &format!("networks: {{lan: {{bridge: br0, cidr: 192.0.2.0/24}}}}\ncontainers: {{a: {{{fields}}}}}"),
        )
    }

    fn of(site: &str, guest: &str) -> Self {
        let text = format!("fleet: {{server: 127.0.0.1}}\nsites: {{site: {{{site}}}}}\n{guest}");
        let tree = MemoryTree::new(&[(FLEET_FILE, &text)]);
        let fleet = Fleet::load(&tree).unwrap();
        let folder = TempDir::new().unwrap();
        let runtime = Runtime::new().unwrap();
        let context = SiteContext {
            fleet_id: &FleetId::generate(),
            ssh_key: &runtime.block_on(SshKey::load_or_create(&folder.path().join("ssh"))).unwrap(),
            data_dir: folder.path(),
            tree: &tree,
            secrets: &|_| Ok(fleetd_shared::secret::Secret::new(TOKEN)),
            dev_machines: Some(Arc::new(Local::new(folder.path().join("machines"), FLEETD.into()))),
        };
        let provider = fleet.sites["site"].connect(&context).unwrap();
        Self { provider, runtime, fleet, server: UdpSocket::bind("127.0.0.1:0").unwrap(), _folder: folder }
    }

    fn survey(&self, vm: Option<&Vm>) -> Survey {
        let declared = self.fleet.machines["a"].vm.as_ref().unwrap();
        self.runtime.block_on(self.provider.survey(vm.as_slice(), &[&declared.spec])).unwrap()
    }

    pub fn plan(&self, vm: Option<&Vm>) -> VmPlan {
        let (id, machine) = self.fleet.machines.first_key_value().unwrap();
        let applied = vm.map(|vm| Applied { vm, unfinished: None });
        let survey = self.survey(vm);
        let options = PlanOptions::default();
        Planner::new(&survey, &options, HashSet::new()).plan(id, machine.vm.as_ref().unwrap(), applied).unwrap()
    }

    /// `None` if the site does not have it.
    pub fn power_of(&self, vm: &Vm) -> Option<Power> {
        match &self.survey(Some(vm)).vms[&vm.id] {
            Observed::Present(settings) if settings.running => Some(Power::Running),
            Observed::Present(_) => Some(Power::Stopped),
            Observed::Absent => None,
            other => panic!("the VM is neither there nor gone: {other:?}"),
        }
    }

    /// The record of a VM whose creation has not begun.
    pub fn planned_vm(&self) -> Vm {
        let plan = self.plan(None);
        assert_eq!(plan.operation, Some(Operation::Create));
        Vm::new(plan.id, plan.spec.unwrap())
    }

    pub fn input(&self, vm: &Vm, power: Power, force: bool) -> StepInput {
        let invitation = Invitation {
            id: vm.id.clone(),
            servers: vec![self.server.local_addr().unwrap().into()],
            server_key: "ab".repeat(32).parse().unwrap(),
            token: Secret::new("unused"),
            agents: BTreeMap::new(),
        };
        let mut wanted = vm.spec.clone();
        wanted.power = Some(power);
        let user_data = "#cloud-config\n".into();
        StepInput { invitation: Some(invitation), user_data, wanted, force, ..StepInput::default() }
    }

    pub fn take(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<(), ProviderError> {
        self.runtime.block_on(self.provider.take(step, vm, input))
    }

    /// A step that fails is taken again from what was recorded before it, a few times.
    pub fn operate_despite_failures(&self, operation: Operation, vm: &mut Vm, input: &StepInput) -> Result<(), String> {
        for &step in operation.steps() {
            let mut tries = (0..5).map(|_| {
                let mut vm = vm.clone();
                self.take(step, &mut vm, input).map(|()| vm)
            });
            let first = tries.next().unwrap();
            let taken = first.or_else(|error| tries.find(Result::is_ok).unwrap_or(Err(error)));
            *vm = taken.map_err(|error| format!("{step:?}: {error}"))?;
        }
        Ok(())
    }

    /// Takes each step twice, as after a crash that lost the record of the first time.
    pub fn operate(&self, operation: Operation, vm: &mut Vm, input: &StepInput) {
        for &step in operation.steps() {
            let mut forgotten = vm.clone();
            self.take(step, &mut forgotten, input).unwrap_or_else(|error| panic!("{step:?}: {error}"));
            self.take(step, vm, input).unwrap_or_else(|error| panic!("{step:?}, taken again: {error}"));
        }
    }
}
