//! The locks of VMs and storages.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::volumes::{NewVolume, SMALL_DISK};
use crate::{Cluster, Shared, StorageFault};

impl Cluster {
    /// For a VM or a container.
    pub(crate) fn check_unlocked(&mut self, vmid: u32) -> Result<(), String> {
        let noun = self.kind_of(vmid).noun();
        self.vm(vmid)?.config.get("lock").map_or(Ok(()), |lock| Err(format!("{noun} is locked ({lock})")))
    }

    /// What an allocation leaves when it is cut short.
    pub(crate) fn leave_disk(&mut self, node: &str, storage: &str, vmid: u32) -> Result<(), String> {
        let new = NewVolume { node, storage, vmid, format: "raw", bytes: SMALL_DISK, is_cloud_init: false, base: None };
        self.allocate(&new).map(drop)
    }
}

impl Shared {
    pub(crate) fn with_file_lock<E: From<String>>(
        &self,
        vmid: u32,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let kind = self.cluster().kind_of(vmid);
        let file = kind
            .pick(format!("/var/lock/qemu-server/lock-{vmid}.conf"), format!("/run/lock/lxc/pve-config-{vmid}.lock"));
        let wait = self.cluster().vm_lock_wait;
        let timeout = format!("can't lock file '{file}' - got timeout");
        self.with_lock((file, None), (wait, timeout), work)
    }

    /// Sets `lock` in the VM's configuration. Until that is removed, other changes are refused at once.
    pub(crate) fn lock_config(&self, vmid: u32, lock: &str) -> Result<(), String> {
        self.with_file_lock(vmid, || {
            let mut cluster = self.cluster();
            cluster.check_unlocked(vmid)?;
            cluster.vm(vmid)?.config.insert("lock".into(), lock.into());
            Ok(())
        })
    }

    /// The time that allocating takes, during which nothing else can allocate on that storage.
    pub(crate) fn queue_for_storages(&self, node: &str, vmid: u32, storages: BTreeSet<&str>) -> Result<(), String> {
        storages.into_iter().try_for_each(|storage| self.queue_for_storage(node, vmid, storage))
    }

    fn queue_for_storage(&self, node: &str, vmid: u32, storage: &str) -> Result<(), String> {
        let mut cluster = self.cluster();
        let (file, (_, place)) =
            (format!("/var/lock/pve-manager/pve-storage-{storage}"), cluster.locate(node, storage));
        let is_shared = cluster.storage_on(node, storage)?.shared;
        let timeout = match is_shared {
            true => format!("cfs-lock 'storage-{storage}' error: got lock request timeout"),
            false => format!("can't lock file '{file}' - got timeout"),
        };
        if is_shared && !cluster.storage_faults.is_empty() {
            return match cluster.storage_faults.remove(0) {
                StorageFault::LockTimesOut => Err(timeout),
                StorageFault::WorkTimesOut => {
                    cluster.leave_disk(node, storage, vmid)?;
                    Err(format!("'storage-{storage}'-locked command timed out - aborting"))
                }
            };
        }
        let (wait, time) = (cluster.storage_lock_wait, cluster.task_time);
        drop(cluster);
        self.with_lock((file, place), (wait, timeout), || {
            std::thread::sleep(time);
            Ok(())
        })
    }

    fn with_lock<E: From<String>>(
        &self,
        lock: (String, Option<String>),
        (wait, timeout): (Duration, String),
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let waited =
            self.released.wait_timeout_while(self.cluster(), wait, |cluster| cluster.file_locks.contains(&lock));
        if !waited.is_ok_and(|(mut cluster, _)| cluster.file_locks.insert(lock.clone())) {
            return Err(timeout.into());
        }
        let outcome = work();
        self.cluster().file_locks.remove(&lock);
        self.released.notify_all();
        outcome
    }
}
