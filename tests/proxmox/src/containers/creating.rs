//! Creating a container from a template.

use std::time::Instant;

use serde_json::Value;

use super::privileges::Writer;
use super::settings::{Update, allocations};
use super::{mounts, templates};
use crate::http::{Refusal, Request};
use crate::permissions::Subject;
use crate::privileges::check_volume;
use crate::properties::{is_mount, is_unused, storage_of, volume_of};
use crate::routes::Target;
use crate::{Cluster, Disk, Effect, Values, Version, Vm, lifecycle, power};

const NOT_SETTINGS: [&str; 11] = [
    "bwlimit",
    "force",
    "ignore-unpack-errors",
    "ostemplate",
    "password",
    "pool",
    "ssh-public-keys",
    "start",
    "storage",
    "unprivileged",
    "vmid",
];

struct Creation {
    vmid: u32,
    template: String,
    /// Without its root and its mount points.
    container: Vm,
    mounts: Values,
}

/// Until the task ends, the container is nothing but `lock: create`, and is in no pool.
pub(crate) fn create(target: &Target<'_>) -> Result<Value, Refusal> {
    let Target { shared, request, node, vmid, .. } = *target;
    if request.is("restore") || request.is("ha-managed") {
        return Err(request.not_implemented());
    }
    let mut cluster = shared.cluster();
    if matches!(request.effect, Some(Effect::StealId)) && cluster.holder_of(vmid).is_none() {
        cluster.containers.insert(vmid, Vm::new(node, &[("hostname", "stranger")]));
    }
    let creation = Creation::read(&mut cluster, request, node, vmid)?;
    if !matches!(request.effect, Some(Effect::FailTask(_))) {
        cluster.containers.insert(vmid, Vm { created: Some(Instant::now()), ..Vm::new(node, &[("lock", "create")]) });
    }
    drop(cluster);

    let starts = request.is("start");
    Ok(target.locked_task("vzcreate", move |shared| {
        let outcome = shared.queue_for_storages(&creation.container.node, vmid, allocations(&creation.mounts));
        let mut cluster = shared.cluster();
        if let Err(why) = outcome.and_then(|()| cluster.keeping_volumes(|cluster| creation.furnish(cluster))) {
            cluster.keeping_volumes(|cluster| lifecycle::remove(cluster, vmid));
            return Err(format!("unable to create CT {vmid} - {why}"));
        }
        drop(cluster);
        if starts { power::power_on(shared, vmid) } else { Ok(()) }
    }))
}

impl Creation {
    fn read(cluster: &mut Cluster, request: &Request, node: &str, vmid: u32) -> Result<Self, Refusal> {
        let is_nine = cluster.version == Version::Pve9;
        let is_unprivileged = request.get("unprivileged").map_or(is_nine, |flag| flag == "1");
        if is_nine && !is_unprivileged {
            cluster.require("/", "Sys.Modify")?;
        }
        if let Some((kind, node)) = cluster.holder_of(vmid) {
            return Err(format!("{kind} {vmid} already exists on node '{node}'").into());
        }
        let subject = Subject { vmid, pool: request.get("pool") };
        subject.pool.map_or(Ok(()), |pool| cluster.require_pool(pool))?;
        subject.require_allocation(cluster)?;

        let mut values = request.parameters.clone();
        values.retain(|key, _| !NOT_SETTINGS.contains(&key.as_str()) && !is_unused(key));
        let writer = Writer { cluster, subject, current: &Values::new(), is_unprivileged };
        values.iter().try_for_each(|(key, value)| writer.check(key, Some(value)))?;
        let template = request.required("ostemplate")?.to_owned();
        if storage_of(&template).is_some() && !template.contains(":vztmpl/") {
            return Err(format!("unable to use volume {template} - content type needs to be 'vztmpl'").into());
        }
        check_volume(cluster, vmid, &template)?;

        let (mut mounts, values): (Values, Values) = values.into_iter().partition(|(key, _)| is_mount(key));
        if mounts.is_empty() {
            mounts.insert("rootfs".into(), format!("{}:4", request.get("storage").unwrap_or("local")));
        }
        check_mounts(cluster, node, &mounts)?;
        let mut container = Vm { pool: subject.pool.map(String::from), ..Vm::new(node, &[]) };
        Update { vmid, values, ..Update::default() }.carry_out(cluster, &mut container)?;
        container.config.extend(is_unprivileged.then(|| ("unprivileged".into(), "1".into())));
        Ok(Self { vmid, template, container, mounts })
    }

    /// The root is allocated first, so it is disk 0.
    fn furnish(&self, cluster: &mut Cluster) -> Result<(), String> {
        let (vmid, node) = (self.vmid, &self.container.node);
        let ostype = templates::ostype(&self.template, cluster.file(node, &self.template)?);
        let (root, others): (Vec<_>, Vec<_>) = self.mounts.iter().partition(|(key, _)| *key == "rootfs");
        for (key, mount) in root.into_iter().chain(others) {
            let stored = mounts::realize(cluster, node, vmid, mount)?;
            cluster.vm(vmid)?.config.insert(key.clone(), stored);
        }
        let container = cluster.vm(vmid)?;
        container.config.remove("lock");
        container.config.extend(self.container.config.clone());
        let hostname = format!("CT{vmid}");
        let defaults =
            [("arch", "amd64"), ("hostname", &hostname), ("memory", "512"), ("ostype", ostype), ("swap", "512")];
        for (key, value) in defaults {
            container.config.entry(key.into()).or_insert(value.into());
        }
        container.pool = self.container.pool.clone();
        let root = volume_of(&container.config["rootfs"]).to_owned();
        cluster.fill(&root, &self.template, Disk { is_blank: false, ..cluster.content(&root) });
        Ok(())
    }
}

fn check_mounts(cluster: &Cluster, node: &str, mounts: &Values) -> Result<(), Refusal> {
    if !mounts.contains_key("rootfs") {
        return Err(Refusal::new(500, "mount points configured, but 'rootfs' not set - aborting"));
    }
    for storage in mounts.values().filter_map(|mount| storage_of(mount)) {
        if !cluster.storage_on(node, storage)?.holds("rootdir") {
            let why = format!("storage '{storage}' does not support container directories");
            return Err(Refusal::parameter("storage", why));
        }
        cluster.require_space(storage)?;
    }
    Ok(())
}
