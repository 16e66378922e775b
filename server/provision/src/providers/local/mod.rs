//! Machines that are agent processes, each with a folder for its `/`. `fleetd dev` uses them.

mod site;

use std::collections::HashMap;
use std::fs::File;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

use async_trait::async_trait;
use fleetd_shared::sync::lock;
use fleetd_shared::{fs, yaml};
use serde_json::json;
use tokio::process::{Child, Command};

pub(super) use self::site::KIND;
use super::{Guest, GuestAccess, OwnNetwork, Provider, ProviderError, Result, SiteReport, StepInput};
use crate::first_boot::Invitation;
use crate::plan::{Observed, Settings, Survey, UnmanagedGuest};
use crate::vm::{Power, Step, Vm, VmSpec};

/// The machines' folders and processes. A server keeps one for as long as it runs.
pub struct Local {
    directory: PathBuf,
    /// Run as `PROGRAM local-machine FOLDER`. It must end when its standard input closes.
    program: PathBuf,
    running: Mutex<HashMap<String, Child>>,
}

impl Local {
    pub fn new(directory: PathBuf, program: PathBuf) -> Self {
        Self { directory, program, running: Mutex::default() }
    }

    pub async fn stop_all(&self) {
        let children = std::mem::take(&mut *lock(&self.running));
        for mut child in children.into_values() {
            let _ = child.kill().await;
        }
    }

    fn root(&self, vm: &Vm) -> PathBuf {
        // The folder keeps its first name if the machine is renamed.
        self.directory.join(vm.uuid.as_deref().unwrap_or(vm.id.as_str()))
    }

    fn is_running(&self, vm: &Vm) -> bool {
        lock(&self.running).get_mut(&vm.instance).is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    fn seed(&self, vm: &Vm, invitation: &Invitation) -> std::io::Result<()> {
        let config_dir = self.root(vm).join("etc/fleetd");
        fs::create_private_dir(&config_dir.join("services.d"))?;
        let settings = json!({
            "id": invitation.id,
            "server": invitation.servers,
            "server-key": invitation.server_key,
            "token": invitation.token,
            "data-dir": self.root(vm).join("var/lib/fleetd-agent"),
            "metrics-listen": "127.0.0.1:0",
        });
        fs::write_atomic(
            &config_dir.join("agent.yaml"),
            yaml::emit(&yaml::Node::from_json(&settings)).as_bytes(),
            0o600,
        )
    }

    fn start(&self, vm: &Vm) -> std::io::Result<()> {
        let logs = self.root(vm).join("var/log");
        fs::create_private_dir(&logs)?;
        let log = File::options().create(true).append(true).open(logs.join("fleetd-agent.log"))?;
        let mut command = Command::new(&self.program);
        command.arg("local-machine").arg(self.root(vm)).stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
        // In a group of its own, so that Ctrl-C reaches the server first.
        let child = command.process_group(0).kill_on_drop(true).spawn()?;
        lock(&self.running).insert(vm.instance.clone(), child);
        Ok(())
    }
}

#[async_trait]
impl Provider for Local {
    async fn survey(&self, vms: &[&Vm], _declared: &[&VmSpec]) -> Result<Survey> {
        // A machine with no agent has no process, so it is as it should be.
        let running =
            |vm: &Vm| if vm.spec.agentless { vm.spec.power != Some(Power::Stopped) } else { self.is_running(vm) };
        let observe = |vm: &Vm| match self.root(vm).exists() {
            true => Observed::Present(Box::new(Settings { running: running(vm), ..Settings::default() })),
            false => Observed::Absent,
        };
        Ok(Survey { vms: vms.iter().map(|vm| (vm.id.clone(), observe(vm))).collect(), inventory: None })
    }

    async fn take(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<()> {
        match (step, input.wanted.power) {
            (Step::Reserve, _) => vm.uuid = Some(vm.id.to_string()),
            (Step::Seed, _) => input.invitation.iter().try_for_each(|invitation| self.seed(vm, invitation))?,
            (Step::Clone, _) => fs::create_private_dir(&self.root(vm).join("tmp"))?,
            (Step::Power, Some(Power::Running)) if !vm.spec.agentless && !self.is_running(vm) => self.start(vm)?,
            (Step::Stop, _) | (Step::Power, Some(Power::Stopped)) => {
                let child = lock(&self.running).remove(&vm.instance);
                if let Some(mut child) = child {
                    child.kill().await?;
                }
            }
            (Step::Remove | Step::Retire, _) => drop(fs::if_exists(std::fs::remove_dir_all(self.root(vm)))?),
            _ => {}
        }
        Ok(())
    }

    async fn inspect(&self, _: &UnmanagedGuest) -> Result<Settings> {
        Err(ProviderError::Failed("a local site has only fleetd's own machines".into()))
    }

    async fn addresses(&self, _: &Vm) -> Result<Vec<IpAddr>> {
        Ok(vec![[127, 0, 0, 1].into()])
    }

    async fn guests(&self) -> Result<Vec<Guest>> {
        Ok(Vec::new())
    }

    async fn access(&self, _: &Guest) -> Result<GuestAccess> {
        Ok(GuestAccess::default())
    }

    async fn networks(&self, _: &[OwnNetwork], _create: bool) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    async fn examine(&self, _: &[&VmSpec], _: &[OwnNetwork]) -> SiteReport {
        SiteReport::default()
    }
}
