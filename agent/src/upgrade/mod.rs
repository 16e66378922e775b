//! Replaces the agent's own program, so that no fault of the new one loses the machine.
//!
//! 1. The new program is fetched into a folder beside the installed one.
//! 2. It stands *trial* as a child: a server must admit it, take its facts and ping it. The old link stays up.
//! 3. Once no job runs, this process becomes the new program, on *probation*.
//! 4. When a server asks that for the result, it moves itself over the installed one. Until then, any restart brings
//!    the old one back.

mod probation;

use std::fs::File;
use std::io::Seek;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::fs::{self, StagedFile};
use fleetd_shared::job::JobId;
use fleetd_shared::state::Returned;
use fleetd_shared::wire::{Json, Reply, Upgrade, Upgraded};
use fleetd_shared::{VERSION, limits};
use nix::unistd::alarm;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::channel::RunChannel;
use crate::host::command::{Command, STAGE_VARIABLE};
use crate::job;
use crate::journal::Journal;
use crate::machine::Machine;

/// The last line of a program that has passed its trial. Any program can exit with 0.
pub(crate) const TRIAL_PASSED: &str = "fleetd-agent has passed its trial";
/// After its patience, this is how long a program on probation has to go back by itself before the kernel ends it.
const GRACE_SECONDS: u64 = 5;

/// Why the program was started. Earlier releases start later ones this way, so it never changes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Trial,
    Probation,
}

impl Stage {
    pub fn of_this_process() -> Option<Self> {
        let given = std::env::var(STAGE_VARIABLE).ok()?;
        [Self::Trial, Self::Probation].into_iter().find(|stage| stage.name() == given)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Trial => "trial",
            Self::Probation => "probation",
        }
    }
}

/// What the old program leaves on disk for whichever one runs next.
#[derive(Serialize, Deserialize)]
struct Handover {
    job: JobId,
    installed: PathBuf,
    old_version: String,
    #[serde(flatten)]
    order: Upgrade,
}

/// Knows where this agent's program is installed, and replaces it.
pub struct Upgrader {
    installed: PathBuf,
    handover_file: PathBuf,
    under_way: Mutex<()>,
    /// A server has asked for a result, so both the link and its jobs work.
    pub(crate) asked: Notify,
}

pub(crate) fn reply(outcome: Result<Upgraded>) -> Reply {
    let value = outcome.and_then(|upgraded| Ok(serde_json::to_value(upgraded)?));
    Reply::Returned(Json::new(&value.map_or_else(|error| Returned::Error(format!("{error:#}")), Returned::Value)))
}

impl Upgrader {
    /// Returns only if this program stays.
    pub(crate) fn upgrade(
        &self,
        machine: &dyn Machine,
        journal: &Journal,
        job: &JobId,
        order: &Upgrade,
        channel: &mut dyn RunChannel,
    ) -> Result<Upgraded> {
        let _only = self.under_way.try_lock().ok().context("another upgrade is under way on this machine")?;
        if own_digest()? == order.program.digest {
            return Ok(Upgraded { changed: false, old: VERSION.into(), new: VERSION.into() });
        }
        let Err(error) = self.replace(machine, journal, job, order, channel);
        self.clean_up();
        Err(error.context(format!("it keeps version {VERSION}")))
    }

    fn replace(
        &self,
        machine: &dyn Machine,
        journal: &Journal,
        job: &JobId,
        order: &Upgrade,
        channel: &mut dyn RunChannel,
    ) -> Result<std::convert::Infallible> {
        self.fetch(order.program, channel)?;
        self.try_out(Duration::from_millis(order.patience_ms)).context("the new agent failed its trial")?;
        let mut idle = None;
        let look = || {
            let turn = machine.wait_for_turn()?;
            idle = journal.lock_if_idle(job).map(|guard| (turn, guard));
            Ok(idle.is_some())
        };
        ensure!(job::wait_until(limits::RUN_TIME, look)?, "its other jobs did not end");
        if let Some(reason) = job::interruption() {
            bail!(reason);
        }

        let handover = Handover {
            job: job.clone(),
            installed: self.installed.clone(),
            old_version: VERSION.into(),
            order: order.clone(),
        };
        fs::write_atomic(&self.handover_file, &serde_json::to_vec(&handover)?, 0o600)?;
        log::info!("handing over to the agent with the checksum {}", order.program.digest);
        // It outlasts the exec, and so ends even a program that hangs in its first instruction.
        alarm::set((order.patience_ms.div_ceil(1000) + GRACE_SECONDS).try_into()?);
        Err(self.exec(&self.staged(), Some(Stage::Probation)))
    }

    /// In the same file system as the installed program, and under the name that process lists should show.
    fn staged(&self) -> PathBuf {
        self.staging_folder().join("fleetd-agent")
    }

    fn staging_folder(&self) -> PathBuf {
        self.installed.with_file_name(".fleetd-upgrade")
    }

    fn fetch(&self, program: Content, channel: &mut dyn RunChannel) -> Result<()> {
        let folder = self.staging_folder();
        let path = self.staged();
        fs::create_private_dir(&folder)?;
        let mut staged = StagedFile::new(&folder).map_err(|error| fs::at(&path, "write", error))?;
        channel.fetch(program.digest, staged.file()).with_context(|| format!("cannot fetch {}", path.display()))?;
        staged.file().rewind()?;
        ensure!(
            Content::read(staged.file())? == program,
            "the new agent has the wrong checksum; if the server's file was being replaced, try again"
        );
        Ok(staged.commit(&path, 0o755).map_err(|error| fs::at(&path, "write", error))?)
    }

    fn try_out(&self, patience: Duration) -> Result<()> {
        let trial = Command::new(self.staged()).args(std::env::args_os().skip(1));
        let said = trial.env(STAGE_VARIABLE, Stage::Trial.name()).time_limit(patience).check()?;
        ensure!(
            said.lines().last() == Some(TRIAL_PASSED),
            "it ended without linking; is the server's file a fleetd-agent?"
        );
        Ok(())
    }

    /// The process keeps its id, so systemd sees no restart.
    fn exec(&self, program: &Path, stage: Option<Stage>) -> Error {
        let mut command = std::process::Command::new(program);
        command.arg0(&self.installed).args(std::env::args_os().skip(1)).env_remove(STAGE_VARIABLE);
        fs::at(program, "start", command.envs(stage.map(|stage| (STAGE_VARIABLE, stage.name()))).exec()).into()
    }

    fn clean_up(&self) {
        alarm::cancel();
        let _ = std::fs::remove_file(&self.handover_file);
        let _ = std::fs::remove_dir_all(self.staging_folder());
    }
}

/// Of the program that runs, whatever has become of its file.
fn own_digest() -> Result<Digest> {
    Ok(File::open("/proc/self/exe").and_then(Content::read).context("cannot read the agent's own program")?.digest)
}
