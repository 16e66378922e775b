//! The machine behind a link.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, ensure};
use fleetd_shared::digest::{hex, random};
use fleetd_shared::names::NodeId;
use fleetd_shared::service::ServiceReport;
use fleetd_shared::state::{Call, Returned, StateRun};
use fleetd_shared::{JsonMap, fs, limits};
use tokio::sync::watch;

use crate::engine::{self, Session, Tally};
use crate::host::Host;
use crate::kept::Kept;
use crate::services::{self, Catalog};
use crate::{control, functions, grains};

/// What the link needs from a machine. Benchmarks put thousands of idle ones behind the real link.
/// `grains`, `call`, `wait_for_turn` and `run` may block.
pub trait Machine: Send + Sync + 'static {
    /// Changes at every boot.
    fn boot(&self) -> String;

    fn grains(&self) -> JsonMap;

    fn services(&self) -> watch::Receiver<ServiceReport>;

    fn call(&self, call: &Call) -> Returned;

    fn wait_for_turn(&self) -> Result<Turn>;

    fn run(&self, turn: &Turn, run: &StateRun, session: &mut dyn Session);

    /// The server has said whether it accepts this machine's key.
    fn judged(&self, _is_accepted: bool) {}
}

/// The right to run states. A file lock backs it, so `fleetd call --local` and the agent take turns too.
#[derive(Default)]
pub struct Turn {
    _lock: Option<File>,
}

/// The machine that this process runs on.
pub struct LocalMachine {
    id: NodeId,
    host: Host,
    boot: String,
    catalog: Arc<Catalog>,
    kept: Kept,
    has_heard_server: AtomicBool,
    is_refused: AtomicBool,
    /// Not for `fleetd call --local`, which cloud-init itself may be running.
    pub(crate) waits_for_cloud_init: AtomicBool,
    pub(crate) metrics_port: Option<u16>,
}

impl LocalMachine {
    pub fn new(id: NodeId, host: Host, consul_dir: Option<PathBuf>) -> Self {
        // A scratch machine boots when its process starts.
        let kernel_boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let boot = kernel_boot.filter(|_| host.scratch_root.is_none()).unwrap_or_else(|| hex(&random::<16>()));
        Self {
            id,
            boot: boot.trim().into(),
            catalog: Arc::new(Catalog::new(&host, consul_dir)),
            kept: Kept::new(&host.data_dir),
            host,
            has_heard_server: false.into(),
            is_refused: false.into(),
            waits_for_cloud_init: false.into(),
            metrics_port: None,
        }
    }

    pub(crate) async fn watch_services(self: Arc<Self>) {
        tokio::join!(services::watch(&self.catalog), services::run_checks(self.catalog.clone()));
    }

    /// Applies the kept highstate if no server has answered by then.
    pub(crate) async fn fall_back_after(self: Arc<Self>, patience: Duration) {
        tokio::time::sleep(patience).await;
        let apply = move || {
            let turn = (!self.has_heard_server.load(SeqCst)).then(|| self.wait_for_turn());
            let apply =
                |_turn| self.kept.apply_once(&self.boot, |run, session| _ = engine::run(&self.host, run, session));
            let applied = turn.filter(|_| !self.has_heard_server.load(SeqCst)).map(|turn| turn.and_then(apply));
            let remark = applied.and_then(|applied| {
                applied.unwrap_or_else(|error| Some(format!("the kept highstate was not applied: {error:#}")))
            });
            self.catalog.remark("boot", remark);
        };
        tokio::task::spawn_blocking(apply);
    }

    /// First boot may still be adding the users, keys and repositories that states count on.
    fn wait_for_cloud_init(&self) -> Result<()> {
        let is_done = || {
            !self.host.path("/run/cloud-init/status.json").exists()
                || self.host.path("/run/cloud-init/result.json").exists()
        };
        if self.waits_for_cloud_init.load(SeqCst) && !is_done() {
            control::notice("waiting for cloud-init to finish");
            if !control::wait_until(limits::LOCK_TIME, || Ok(is_done()))? {
                control::notice("cloud-init has not finished; going on without it");
                self.waits_for_cloud_init.store(false, SeqCst);
            }
        }
        Ok(())
    }
}

impl Machine for LocalMachine {
    fn boot(&self) -> String {
        self.boot.clone()
    }

    fn grains(&self) -> JsonMap {
        let mut grains = grains::detect(&self.id);
        let own = grains::own(&self.host);
        self.catalog.remark("grains", own.as_ref().err().map(|error| format!("{error:#}")));
        grains.extend(own.unwrap_or_default());
        grains.extend(self.metrics_port.map(|port| ("metrics_port".into(), port.into())));
        grains
    }

    fn services(&self) -> watch::Receiver<ServiceReport> {
        self.catalog.subscribe()
    }

    fn call(&self, call: &Call) -> Returned {
        functions::call(&self.host, call)
    }

    fn wait_for_turn(&self) -> Result<Turn> {
        self.wait_for_cloud_init()?;
        fs::create_private_dir(&self.host.data_dir)?;
        let path = self.host.data_dir.join("run.lock");
        let lock = File::create(&path).map_err(|error| fs::at(&path, "open", error))?;
        let is_ours = control::wait_until(limits::RUN_TIME, || match lock.try_lock() {
            Err(TryLockError::Error(error)) => Err(fs::at(&path, "lock", error).into()),
            taken => Ok(taken.is_ok()),
        })?;
        ensure!(is_ours, "another state run still holds {}", path.display());
        Ok(Turn { _lock: Some(lock) })
    }

    fn run(&self, _turn: &Turn, run: &StateRun, session: &mut dyn Session) {
        let Tally { changed, failed } = engine::run(&self.host, run, session);
        self.catalog.rescan();
        let is_outdated = match run.keep && failed == 0 {
            true => self
                .kept
                .store(run, &self.boot, session)
                .inspect_err(|error| log::warn!("cannot keep the highstate: {error:#}"))
                .is_err(),
            false => !run.test && changed > 0,
        };
        if is_outdated || self.is_refused.load(SeqCst) {
            self.kept.discard();
        }
        fleetd_shared::process::trim_memory();
    }

    fn judged(&self, is_accepted: bool) {
        self.has_heard_server.store(true, SeqCst);
        self.is_refused.store(!is_accepted, SeqCst);
        if !is_accepted {
            self.kept.discard();
        }
    }
}
