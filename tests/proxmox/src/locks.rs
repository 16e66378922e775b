//! The file locks of VMs and storages.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Shared;

const VM_LOCK_WAIT: Duration = Duration::from_secs(10);

impl Shared {
    pub(crate) fn with_file_lock<E: From<String>>(
        &self,
        vmid: u32,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        self.with_lock((format!("/var/lock/qemu-server/lock-{vmid}.conf"), None), VM_LOCK_WAIT, work)
    }

    /// The time that allocating takes, during which nothing else can allocate on that storage.
    pub(crate) fn queue_for_storages(&self, node: &str, storages: BTreeSet<&str>) -> Result<(), String> {
        storages.into_iter().try_for_each(|storage| {
            let cluster = self.cluster();
            let ((_, place), wait, time) =
                (cluster.locate(node, storage), cluster.storage_lock_wait, cluster.task_time);
            drop(cluster);
            self.with_lock((format!("/var/lock/pve-manager/pve-storage-{storage}"), place), wait, || {
                std::thread::sleep(time);
                Ok(())
            })
        })
    }

    fn with_lock<E: From<String>>(
        &self,
        lock: (String, Option<String>),
        wait: Duration,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let waited =
            self.released.wait_timeout_while(self.cluster(), wait, |cluster| cluster.file_locks.contains(&lock));
        if !waited.is_ok_and(|(mut cluster, _)| cluster.file_locks.insert(lock.clone())) {
            return Err(format!("can't lock file '{}' - got timeout", lock.0).into());
        }
        let outcome = work();
        self.cluster().file_locks.remove(&lock);
        self.released.notify_all();
        outcome
    }
}
