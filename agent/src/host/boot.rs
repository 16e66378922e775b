//! Which boot the machine is in, and since when. A container boots when its first process starts.

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{PROC_SUPER_MAGIC, statfs};

use super::container::Container;
use super::run_lock::{start_time_of_init, uptime as shown_uptime};
use super::{BOOT_ID, kernel_boot_id};

/// The unit of a process's start time.
const MILLISECONDS_PER_TICK: u64 = 10;

/// Changes at every boot, and not when the agent restarts.
pub(crate) fn id() -> Option<String> {
    let shown = kernel_boot_id()?;
    Some(match container_start_hidden_by(BOOT_ID) {
        Some(ticks) => format!("{shown}-{ticks}"),
        None => shown,
    })
}

pub(crate) fn uptime() -> Result<Duration> {
    let shown = shown_uptime().context("cannot read /proc/uptime")?;
    let ticks = container_start_hidden_by("/proc/uptime").unwrap_or(0);
    Ok(shown.saturating_sub(Duration::from_millis(ticks * MILLISECONDS_PER_TICK)))
}

/// When the container started, in ticks since its host booted, if this file of /proc speaks of the host. LXC, lxcfs and
/// systemd-nspawn mount the container's own over some of those files, but none of them does so always.
fn container_start_hidden_by(file: &str) -> Option<u64> {
    Container::current()?;
    statfs(file).ok().filter(|found| found.f_type == PROC_SUPER_MAGIC)?;
    start_time_of_init()
}
