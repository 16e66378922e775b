//! Starting a container, and what a test provides to have real ones.

use std::collections::BTreeMap;

use super::apply_pending;
use crate::config_file::{RAW_LINES, raw_pairs};
use crate::properties::{has_image, is_numbered, main_value, options, volume_of};
use crate::{Cluster, Shared, Values, power};

/// Real containers. A volume is named by its [`crate::Disk::identity`].
pub trait Containers: Send + Sync {
    fn start(&self, boot: &ContainerBoot) -> Result<(), String>;

    /// Blocks until the container that was just started has ended, for whatever reason.
    fn wait(&self, vmid: u32) -> ContainerExit;

    /// Returns once the container is off. It may be off already.
    fn stop(&self, vmid: u32, gracefully: bool);

    /// The configuration of a running container was written.
    fn update(&self, boot: &ContainerBoot) -> Result<(), String>;

    /// The container may be running.
    fn snapshot(&self, vmid: u32, volumes: &[String], name: &str);

    /// The volume's container is off.
    fn roll_back(&self, volume: &str, name: &str);

    /// The command line that runs `command` inside, for `pct exec`.
    fn attach(&self, vmid: u32, command: &[String]) -> Vec<String>;

    /// The command line that joins the container's console session, and opens one in that `cmode` if there is none.
    fn console(&self, vmid: u32, mode: &str) -> Vec<String>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ContainerExit {
    Halted,
    Rebooted,
}

#[derive(Debug, Clone)]
pub struct ContainerBoot {
    pub vmid: u32,
    pub config: Values,
    /// The file name of the template that its root was unpacked from. Empty if a test planted it.
    pub template: String,
    /// The identity of each volume, by `rootfs` or `mpN`. Bind mounts are not among them.
    pub volumes: BTreeMap<String, String>,
}

impl ContainerBoot {
    /// The options of each key such as `net0`, for `net`. A value that comes without a name is given the name `main`.
    pub fn numbered(&self, prefix: &str, main: &str) -> Vec<(String, Values)> {
        let parse = |value: &str| {
            let mut options = options(value);
            options.extend(main_value(value, main).map(|value| (main.into(), value.into())));
            options
        };
        let entries = self.config.iter().filter(|(key, _)| is_numbered(key, prefix));
        entries.map(|(key, value)| (key.clone(), parse(value))).collect()
    }

    /// The key and the value of each `lxc.*` line.
    pub fn raw_lines(&self) -> Vec<(&str, &str)> {
        self.config.get(RAW_LINES).into_iter().flat_map(|lines| raw_pairs(lines)).collect()
    }
}

impl Cluster {
    pub(crate) fn container_boot(&self, vmid: u32) -> Option<ContainerBoot> {
        let container = self.containers.get(&vmid)?;
        let volumes = container.drives().filter(|(_, mount)| has_image(mount));
        let volumes = volumes.map(|(key, mount)| (key.clone(), self.content(volume_of(mount)).identity)).collect();
        let source = self.disk(vmid, "rootfs").and_then(|root| root.copied_from).unwrap_or_default();
        let template = source.rsplit('/').next().unwrap_or_default().into();
        Some(ContainerBoot { vmid, config: container.config.clone(), template, volumes })
    }
}

/// The caller holds the container's file lock, and marks it as running.
pub(crate) fn boot(shared: &Shared, vmid: u32) -> Result<(), String> {
    let mut cluster = shared.cluster();
    cluster.check_unlocked(vmid)?;
    if cluster.vm(vmid)?.is("template") {
        return Err("you can't start a CT if it's a template".into());
    }
    if cluster.vm(vmid)?.running {
        return Err(format!("CT {vmid} already running"));
    }
    cluster.sync_config_files();
    apply_pending(&mut cluster, vmid)?;
    // The cause is only in the task's log.
    let failed = |why| format!("{why}\nstartup for container '{vmid}' failed");
    check_startable(&mut cluster, vmid).map_err(failed)?;
    let real = shared.guests.containers().and_then(|containers| Some((containers, cluster.container_boot(vmid)?)));
    let start = cluster.starts.get(&vmid).map_or(1, |earlier| earlier + 1);
    drop(cluster);
    let Some((containers, boot)) = real else { return Ok(()) };
    containers.start(&boot).map_err(failed)?;
    let watcher = shared.this.clone();
    std::thread::spawn(move || watcher.upgrade().map(|shared| follow(&shared, vmid, start)));
    Ok(())
}

fn check_startable(cluster: &mut Cluster, vmid: u32) -> Result<(), String> {
    let container = cluster.vm(vmid)?.clone();
    for (_, mount) in container.drives().filter(|(_, mount)| has_image(mount)) {
        cluster.activate(&container.node, volume_of(mount))?;
    }
    if cluster.disk(vmid, "rootfs").is_some_and(|root| root.is_blank) {
        return Err("unable to detect OS distribution".into());
    }
    container.nics().try_for_each(|(key, nic)| cluster.check_nic(key, nic))
}

/// Notices that a real container has shut down or rebooted by itself. `start` is its count in `Cluster::starts`.
fn follow(shared: &Shared, vmid: u32, start: usize) -> Result<(), String> {
    let Some(containers) = shared.guests.containers() else { return Ok(()) };
    let exit = containers.wait(vmid);
    shared.with_file_lock(vmid, || {
        let mut cluster = shared.cluster();
        if !cluster.vm(vmid)?.running || cluster.starts.get(&vmid) != Some(&start) {
            return Ok(());
        }
        drop(cluster);
        power::power_off(shared, vmid, true)?;
        if exit == ContainerExit::Rebooted { power::power_on(shared, vmid) } else { Ok(()) }
    })
}

impl Shared {
    pub(super) fn update_container(&self, vmid: u32) -> Result<(), String> {
        let Some(containers) = self.guests.containers() else { return Ok(()) };
        let is_running = self.cluster().vm(vmid)?.running;
        let boot = self.cluster().container_boot(vmid).filter(|_| is_running);
        boot.map_or(Ok(()), |boot| containers.update(&boot))
    }
}
