//! The machine behind a link.

use std::fs::{File, TryLockError};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fleetd_shared::digest::{hex, random};
use fleetd_shared::names::NodeId;
use fleetd_shared::service::ServiceReport;
use fleetd_shared::state::{Call, Returned, StateRun};
use fleetd_shared::{JsonMap, fs, limits};
use tokio::sync::watch;

use crate::engine::{self, Session};
use crate::host::Host;
use crate::services::{self, Catalog};
use crate::{functions, grains};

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
    catalog: Catalog,
    pub(crate) metrics_port: Option<u16>,
}

impl LocalMachine {
    pub fn new(id: NodeId, host: Host) -> Self {
        // A scratch machine boots when its process starts.
        let kernel_boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let boot = kernel_boot.filter(|_| host.scratch_root.is_none()).unwrap_or_else(|| hex(&random::<16>()));
        Self { id, boot: boot.trim().into(), catalog: Catalog::new(&host), host, metrics_port: None }
    }

    pub(crate) async fn watch_services(self: Arc<Self>) {
        services::watch(&self.catalog).await;
    }
}

impl Machine for LocalMachine {
    fn boot(&self) -> String {
        self.boot.clone()
    }

    fn grains(&self) -> JsonMap {
        let mut grains = grains::detect(&self.id);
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
        fs::create_private_dir(&self.host.data_dir)?;
        let path = self.host.data_dir.join("run.lock");
        let lock = File::create(&path).map_err(|error| fs::at(&path, "open", error))?;
        let deadline = Instant::now() + limits::RUN_TIME;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Turn { _lock: Some(lock) }),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(50)),
                Err(TryLockError::Error(error)) => return Err(fs::at(&path, "lock", error).into()),
            }
            ensure!(Instant::now() < deadline, "another state run still holds {}", path.display());
        }
    }

    fn run(&self, _turn: &Turn, run: &StateRun, session: &mut dyn Session) {
        engine::run(&self.host, run, session);
        self.catalog.rescan();
    }
}
