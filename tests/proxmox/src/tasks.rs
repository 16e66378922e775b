//! Tasks, and the per-VM file lock that they take.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::lifecycle::Target;
use crate::{Effect, Shared};

/// Long enough that a client must poll.
const TASK_TIME: Duration = Duration::from_millis(30);
const LOCK_WAIT: Duration = Duration::from_secs(10);

impl Target<'_> {
    /// Answers with the task's id at once. Whatever goes wrong after that shows only in its exit status.
    pub fn task(&self, kind: &'static str, work: impl FnOnce(&Shared) -> Result<(), String> + Send + 'static) -> Value {
        let mut cluster = self.shared.cluster();
        let (pid, now) =
            (cluster.next_serial(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
        let upid = format!(
            "UPID:{}:{pid:08X}:{pid:08X}:{now:08X}:{kind}:{}:{}!{}:",
            self.node, self.vmid, cluster.token.user, cluster.token.name
        );
        cluster.tasks.insert(upid.clone(), None);
        let (shared, effect, id) = (Arc::clone(self.shared), self.request.effect.clone(), upid.clone());
        std::thread::spawn(move || {
            let exit = match effect {
                Some(Effect::FailTask(text)) => text,
                Some(Effect::Warn) => work(&shared).err().unwrap_or("WARNINGS: 1".into()),
                _ => work(&shared).err().unwrap_or("OK".into()),
            };
            shared.cluster().tasks.insert(id, Some(exit));
        });
        upid.into()
    }

    /// A task that holds the VM's file lock.
    pub fn locked_task(
        &self,
        kind: &'static str,
        work: impl FnOnce(&Shared) -> Result<(), String> + Send + 'static,
    ) -> Value {
        let vmid = self.vmid;
        self.task(kind, move |shared| {
            shared.with_file_lock(vmid, || {
                shared.take_time(kind);
                work(shared)
            })
        })
    }
}

impl Shared {
    /// The slow part of a task, where a test can hold it.
    pub(crate) fn take_time(&self, kind: &str) {
        std::thread::sleep(TASK_TIME);
        drop(self.released.wait_while(self.cluster(), |cluster| cluster.held.contains(kind)));
    }

    pub(crate) fn with_file_lock(&self, vmid: u32, work: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
        let waited =
            self.released.wait_timeout_while(self.cluster(), LOCK_WAIT, |cluster| cluster.file_locks.contains(&vmid));
        if !waited.is_ok_and(|(mut cluster, _)| cluster.file_locks.insert(vmid)) {
            return Err(format!("can't lock file '/var/lock/qemu-server/lock-{vmid}.conf' - got timeout"));
        }
        let outcome = work();
        self.cluster().file_locks.remove(&vmid);
        self.released.notify_all();
        outcome
    }
}
