//! The machine behind a link.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use fleetd_shared::digest::{hex, random};
use fleetd_shared::names::NodeId;
use fleetd_shared::patch::PatchReport;
use fleetd_shared::process::lower_thread_priority;
use fleetd_shared::service::ServiceReport;
use fleetd_shared::state::{Call, Returned, StateRun};
use fleetd_shared::{JsonMap, limits};
use tokio::sync::watch;

use crate::channel::RunChannel;
use crate::engine::{self, RunSummary};
use crate::host::run_lock::{self, RunLock};
use crate::host::{Host, boot, cloud_init};
use crate::offline::HighstateCache;
use crate::patch::pending;
use crate::services::{self, Catalog};
use crate::{functions, grains, job};

/// How often the agent looks whether its packages or their lists have changed.
const COUNT_INTERVAL: Duration = Duration::from_secs(60);

/// What the link needs from a machine. Benchmarks put thousands of idle ones behind the real link.
/// `grains`, `call`, `wait_for_turn` and `run` may block.
pub trait Machine: Send + Sync + 'static {
    /// Changes at every boot.
    fn boot(&self) -> String;

    fn grains(&self) -> JsonMap;

    fn services(&self) -> watch::Receiver<ServiceReport>;

    /// Has every health check give a new verdict, and run often for `period`. Returns the report that says so.
    fn recheck(&self, _period: Duration) -> ServiceReport {
        self.services().borrow().clone()
    }

    fn call(&self, call: &Call) -> Returned;

    fn wait_for_turn(&self) -> Result<Turn>;

    fn run(&self, turn: &Turn, run: &StateRun, channel: &mut dyn RunChannel);

    /// The server has said whether it accepts this machine's key.
    fn set_accepted(&self, _is_accepted: bool) {}
}

/// The right to run states, which one run has at a time.
#[derive(Default)]
pub struct Turn {
    lock: Option<RunLock>,
}

/// The machine that this process runs on.
pub struct LocalMachine {
    id: NodeId,
    host: Host,
    boot: String,
    catalog: Arc<Catalog>,
    cache: HighstateCache,
    counting: Mutex<()>,
    has_heard_server: AtomicBool,
    is_refused: AtomicBool,
    /// Not for `fleetd call --local`, which cloud-init itself may be running.
    pub(crate) waits_for_cloud_init: AtomicBool,
    pub(crate) metrics_port: Option<u16>,
}

impl LocalMachine {
    pub fn new(id: NodeId, host: Host, consul_dir: Option<PathBuf>) -> Self {
        // A scratch machine boots when its process starts.
        let real_boot = boot::id().filter(|_| host.scratch_root.is_none());
        let catalog = Arc::new(Catalog::new(&host, consul_dir));
        if let Some(updates) = pending::last_known(&host) {
            catalog.set_updates(updates);
        }
        Self {
            id,
            boot: real_boot.unwrap_or_else(|| hex(&random::<16>())),
            catalog,
            cache: HighstateCache::new(&host.data_dir),
            host,
            counting: Mutex::default(),
            has_heard_server: false.into(),
            is_refused: false.into(),
            waits_for_cloud_init: false.into(),
            metrics_port: None,
        }
    }

    pub(crate) async fn watch_services(self: Arc<Self>) {
        tokio::join!(services::watch(&self.catalog), services::run_checks(self.catalog.clone()));
    }

    /// Keeps the count of pending updates current. It begins with a wait, so that it is no part of a boot.
    pub(crate) async fn watch_updates(self: Arc<Self>) {
        while self.host.scratch_root.is_none() {
            tokio::time::sleep(COUNT_INTERVAL).await;
            let machine = self.clone();
            // On a thread of its own, because the lower priority stays with a thread and with what it starts.
            let (done, is_done) = tokio::sync::oneshot::channel();
            let counter = std::thread::Builder::new().spawn(move || {
                if !run_lock::is_held(&machine.host) && !cloud_init::is_running(&machine.host) {
                    lower_thread_priority();
                    machine.count_updates();
                }
                done.send(())
            });
            match counter {
                Ok(_) => drop(is_done.await),
                Err(error) => log::warn!("cannot count the pending updates: {error}"),
            }
        }
    }

    fn count_updates(&self) {
        // Or a slow count from before a patch would overwrite the one after it.
        let _alone = fleetd_shared::sync::lock(&self.counting);
        if let Some(updates) = pending::count(&self.host) {
            self.catalog.set_updates(updates);
        }
    }

    /// The machine may restart before its key is accepted, and so before the server can ask.
    pub(crate) fn keep_first_boot_result(&self) {
        if let Err(error) = cloud_init::first_boot_errors(&self.host) {
            log::warn!("{error:#}");
        }
    }

    /// Applies the kept highstate if no server has answered by then.
    pub(crate) async fn fall_back_after(self: Arc<Self>, patience: Duration) {
        tokio::time::sleep(patience).await;
        tokio::task::spawn_blocking(move || {
            let note = match self.apply_cached_highstate() {
                Ok(note) => note,
                Err(error) => Some(format!("the kept highstate was not applied: {error:#}")),
            };
            self.catalog.set_note("boot", note);
        });
    }

    /// Returns what became of it, for the operator.
    fn apply_cached_highstate(&self) -> Result<Option<String>> {
        if self.has_heard_server.load(SeqCst) {
            return Ok(None);
        }
        let turn = self.wait_for_turn()?;
        // The wait may have been long.
        if self.has_heard_server.load(SeqCst) {
            return Ok(None);
        }
        self.cache.apply_once(&self.boot, |run, channel| _ = self.run_states(&turn, run, channel))
    }

    fn run_states(&self, turn: &Turn, run: &StateRun, channel: &mut dyn RunChannel) -> RunSummary {
        engine::run(&self.host, functions::call, turn.lock.as_ref(), run, channel)
    }

    /// The cache holds a highstate that succeeded, for as long as no other run has changed the machine.
    fn update_cache(&self, run: &StateRun, summary: RunSummary, channel: &mut dyn RunChannel) {
        if run.keep && summary.has_succeeded {
            if let Err(error) = self.cache.store(run, &self.boot, channel) {
                log::warn!("cannot keep the highstate: {error:#}");
                self.cache.discard();
            }
        } else if !run.test && summary.has_changes {
            self.cache.discard();
        }
        if self.is_refused.load(SeqCst) {
            self.cache.discard();
        }
    }

    /// A patch takes turns with state runs. Within one, as `module.run`, it has that run's turn.
    fn patch(&self, call: &Call) -> Returned {
        match self.wait_for_cloud_init().and_then(|()| RunLock::acquire(&self.host)) {
            Ok(lock) => {
                let returned = lock.record_commands(|| functions::call(&self.host, call));
                // Before the answer, because a reboot may follow that at once.
                job::without_interruption(|| self.count_updates());
                returned
            }
            Err(error) => {
                let report = PatchReport { failure: Some(format!("{error:#}")), ..PatchReport::default() };
                Returned::Unsuccessful(serde_json::json!(report))
            }
        }
    }

    /// First boot may still be adding the users, keys and repositories that states count on.
    fn wait_for_cloud_init(&self) -> Result<()> {
        let is_done = || !cloud_init::is_running(&self.host);
        if self.waits_for_cloud_init.load(SeqCst) && !is_done() {
            job::notice("waiting for cloud-init to finish");
            if !job::wait_until(limits::LOCK_TIME, || Ok(is_done()))? {
                job::notice("cloud-init has not finished; going on without it");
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
        self.catalog.set_note("grains", own.as_ref().err().map(|error| format!("{error:#}")));
        grains.extend(own.unwrap_or_default());
        grains.extend(self.metrics_port.map(|port| ("metrics_port".into(), port.into())));
        grains
    }

    fn services(&self) -> watch::Receiver<ServiceReport> {
        self.catalog.subscribe()
    }

    fn recheck(&self, period: Duration) -> ServiceReport {
        self.catalog.recheck(period)
    }

    fn call(&self, call: &Call) -> Returned {
        if call.function == functions::PATCH {
            return self.patch(call);
        }
        functions::call(&self.host, call)
    }

    fn wait_for_turn(&self) -> Result<Turn> {
        self.wait_for_cloud_init()?;
        // Without them, the machine would get the states and the values of one that has none.
        grains::own(&self.host).map_err(|error| error.context("no state is run while the grains cannot be read"))?;
        Ok(Turn { lock: Some(RunLock::acquire(&self.host)?) })
    }

    fn run(&self, turn: &Turn, run: &StateRun, channel: &mut dyn RunChannel) {
        let summary = self.run_states(turn, run, channel);
        self.catalog.rescan();
        self.update_cache(run, summary, channel);
        fleetd_shared::process::trim_memory();
    }

    fn set_accepted(&self, is_accepted: bool) {
        self.has_heard_server.store(true, SeqCst);
        self.is_refused.store(!is_accepted, SeqCst);
        if !is_accepted {
            self.cache.discard();
        }
    }
}
