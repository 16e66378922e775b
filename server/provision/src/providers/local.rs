//! Machines that are agent processes, each with a folder for its `/`. `fleetd dev` uses them.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

use async_trait::async_trait;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_shared::{fs, yaml};
use serde_json::json;
use tokio::process::{Child, Command};

use super::{Provider, ProviderError, StepInput};
use crate::first_boot::Invitation;
use crate::plan::{Observed, Settings, Survey};
use crate::vm::{Step, Vm};

pub struct Local {
    directory: PathBuf,
    /// Run as `PROGRAM local-machine FOLDER`. It must end when its standard input closes.
    program: PathBuf,
    running: Mutex<HashMap<NodeId, Child>>,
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
        self.directory.join(vm.id.as_str())
    }

    fn is_running(&self, vm: &Vm) -> bool {
        lock(&self.running).get_mut(&vm.id).is_some_and(|child| matches!(child.try_wait(), Ok(None)))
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
        lock(&self.running).insert(vm.id.clone(), child);
        Ok(())
    }
}

#[async_trait]
impl Provider for Local {
    async fn survey(&self, vms: &[&Vm], _templates: &BTreeSet<&str>) -> Result<Survey, ProviderError> {
        let observe = |vm: &Vm| match self.root(vm).exists() {
            true => {
                Observed::Present(Settings { running: vm.spec.agentless || self.is_running(vm), ..Settings::default() })
            }
            false => Observed::Absent,
        };
        Ok(Survey { vms: vms.iter().map(|vm| (vm.id.clone(), observe(vm))).collect(), inventory: None })
    }

    async fn take(&self, step: Step, vm: &mut Vm, input: &StepInput) -> Result<(), ProviderError> {
        match step {
            Step::Seed => input.invitation.iter().try_for_each(|invitation| self.seed(vm, invitation))?,
            Step::Clone => fs::create_private_dir(&self.root(vm).join("tmp"))?,
            Step::Start if !vm.spec.agentless && !self.is_running(vm) => self.start(vm)?,
            Step::Stop => {
                let child = lock(&self.running).remove(&vm.id);
                if let Some(mut child) = child {
                    child.kill().await?;
                }
            }
            Step::Remove => drop(fs::if_exists(std::fs::remove_dir_all(self.root(vm)))?),
            Step::Reserve | Step::Prepare | Step::Configure | Step::Start | Step::Unseed => {}
        }
        Ok(())
    }
}
