//! Which path does what.

use std::sync::Arc;

use serde_json::Value;

use crate::http::{Refusal, Request};
use crate::{
    Cluster, Kind, Shared, Vm, access, backups, bridges, cloning, containers, devices, guest_agent, ha, inventory,
    lifecycle, migration, moving, nodes, permissions, pools, power, quorum, replication, resizing, sdn, sdn_reload,
    settings, snapshots, storage, tasks, transfers, unconfigured,
};

/// A request about one VM or container.
pub(crate) struct Target<'a> {
    pub shared: &'a Arc<Shared>,
    pub request: &'a Request,
    pub node: &'a str,
    pub vmid: u32,
    pub kind: Kind,
}

impl Target<'_> {
    /// Permissions are checked before existence.
    pub fn require(&self, privileges: &[&str]) -> Result<Vm, Refusal> {
        let mut cluster = self.shared.cluster();
        privileges.iter().try_for_each(|privilege| cluster.require(&format!("/vms/{}", self.vmid), privilege))?;
        Ok(cluster.guest_on(self.kind, self.node, self.vmid)?.clone())
    }

    pub fn require_any(&self, privileges: &[&str]) -> Result<Vm, Refusal> {
        self.shared.cluster().require_any(&format!("/vms/{}", self.vmid), privileges)?;
        self.require(&[])
    }
}

pub(crate) fn dispatch(shared: &Arc<Shared>, request: &Request) -> Result<Value, Refusal> {
    let segments: Vec<&str> = request.path.split('/').filter(|segment| !segment.is_empty()).collect();
    if let ["nodes", node, ..] = segments[..] {
        match shared.cluster().nodes.get(node) {
            Some(true) => {}
            Some(false) => return Err(Refusal::new(595, "No route to host")),
            None => return Err(format!("hostname lookup '{node}' failed - failed to get address info").into()),
        }
    }
    if request.get("skiplock").is_some() {
        return Err(Refusal::parameter("skiplock", "Only root may use this option."));
    }
    match (request.method.as_str(), &segments[..]) {
        ("POST", ["access", "ticket"]) => access::log_in(&mut shared.cluster(), request),
        (_, ["pools", rest @ ..]) => pools::dispatch(&mut shared.cluster(), request, rest),
        (_, ["cluster", "ha", rest @ ..]) => ha::dispatch(shared, request, rest),
        (_, ["cluster", "backup", rest @ ..]) => backups::dispatch(&mut shared.cluster(), request, rest),
        ("GET", ["nodes", node, "sdn", "zones", zone, "content"]) => {
            sdn_reload::zone_content(&mut shared.cluster(), node, zone)
        }
        ("PUT", ["cluster", "sdn"]) => sdn_reload::apply(shared, request),
        (_, ["cluster", "sdn", rest @ ..]) => sdn::dispatch(&mut shared.cluster(), request, rest),
        ("POST", ["nodes", node, "storage", id, "upload"]) => transfers::upload(shared, request, node, id),
        ("POST", ["nodes", node, "storage", id, "download-url"]) => transfers::download(shared, request, node, id),
        ("DELETE", ["nodes", node, "storage", id, "content", volume @ ..]) if !volume.is_empty() => {
            storage::delete(shared, request, node, id, &volume.join("/"))
        }
        ("POST", ["nodes", node, "qemu"]) => {
            lifecycle::create(&Target { shared, request, node, vmid: request.number("vmid")?, kind: Kind::Vm })
        }
        ("POST", ["nodes", node, "lxc"]) => {
            containers::create(&Target { shared, request, node, vmid: request.number("vmid")?, kind: Kind::Container })
        }
        ("POST", ["nodes", node, "aplinfo"]) => containers::download_appliance(shared, request, node),
        (_, ["nodes", node, kind @ ("qemu" | "lxc"), vmid, rest @ ..]) => {
            let vmid = vmid.parse().map_err(|_| Refusal::parameter("vmid", "type check ('integer') failed"))?;
            let kind = if *kind == "lxc" { Kind::Container } else { Kind::Vm };
            dispatch_guest(&Target { shared, request, node, vmid, kind }, rest)
        }
        ("GET", path) => read(&shared.cluster(), request, path),
        _ => Err(request.not_implemented()),
    }
}

fn read(cluster: &Cluster, request: &Request, path: &[&str]) -> Result<Value, Refusal> {
    match path {
        ["version"] | ["nodes", _, "version"] => Ok(nodes::version(cluster)),
        ["access", "permissions"] => Ok(permissions::list(cluster, request)),
        ["cluster", "resources"] => Ok(inventory::resources(cluster, request.get("type"))),
        ["cluster", "nextid"] => inventory::next_id(cluster, request),
        ["cluster", "status"] => nodes::membership(cluster),
        ["cluster", "backup-info", "not-backed-up"] => backups::not_backed_up(cluster),
        ["cluster", "config", "qdevice"] => quorum::device(cluster),
        ["cluster", "config", "nodes"] => quorum::node_list(cluster),
        ["nodes", _, "ceph", "status"] => quorum::ceph_status(cluster),
        ["access", "acl"] => Ok(permissions::entries(cluster)),
        ["nodes", _, "subscription"] => Ok(unconfigured::subscription()),
        ["nodes", node, "lxc"] => Ok(containers::on(cluster, node)),
        ["nodes", _, "aplinfo"] => Ok(containers::appliances(cluster)),
        ["nodes", node, "replication"] => Ok(replication::list(cluster, Some(node))),
        ["cluster", "replication"] => Ok(replication::list(cluster, None)),
        ["cluster", "mapping", kind @ ("pci" | "usb")] => Ok(devices::list(cluster, request, kind)),
        ["cluster", "mapping", kind @ ("pci" | "usb"), name] => devices::read(cluster, kind, name),
        ["storage", id] => storage::definition(cluster, id),
        ["nodes"] => Ok(cluster.nodes.keys().map(|node| nodes::summary(cluster, node)).collect()),
        ["nodes", node, "status"] => nodes::status(cluster, node),
        ["nodes", node, "qemu"] => Ok(inventory::vms_on(cluster, node)),
        ["nodes", _, "network"] => Ok(bridges::list(cluster, request)),
        ["nodes", node, "storage"] => Ok(storage::list(cluster, request, node)),
        ["nodes", node, "storage", id, "content"] => storage::content(cluster, request, node, id),
        ["nodes", node, "tasks"] => Ok(tasks::list(cluster, request, node)),
        ["nodes", node, "tasks", upid, "status"] => tasks::status(cluster, node, upid),
        ["nodes", node, "tasks", upid, "log"] => tasks::log(cluster, node, upid),
        _ => Err(request.not_implemented()),
    }
}

/// What VMs and containers have in common.
fn dispatch_guest(target: &Target<'_>, path: &[&str]) -> Result<Value, Refusal> {
    let audited = || target.require(&["VM.Audit"]);
    match (target.request.method.as_str(), path) {
        ("GET", ["config"]) => Ok(inventory::config(target.kind, &audited()?, target.request.is("current"))),
        ("GET", ["pending"]) => Ok(inventory::pending(target.kind, &audited()?)),
        ("GET", ["status", "current"]) => {
            audited().map(|vm| inventory::current_status(&target.shared.cluster(), target.vmid, &vm))
        }
        ("GET", ["firewall", "rules"]) => Ok(inventory::firewall_rules(&audited()?)),
        ("DELETE", []) => lifecycle::destroy(target),
        ("GET", ["feature"]) => snapshots::feature(target),
        ("GET", ["snapshot"]) => Ok(snapshots::list(target.kind, &audited()?)),
        ("POST", ["snapshot"]) => snapshots::create(target),
        ("DELETE", ["snapshot", name]) => snapshots::delete(target, name),
        ("GET", ["snapshot", name, "config"]) => snapshots::config(target, name),
        ("POST", ["snapshot", name, "rollback"]) => snapshots::rollback(target, name),
        ("POST", ["status", action @ ("start" | "stop" | "shutdown" | "reboot")]) => power::change(target, action),
        _ if target.kind == Kind::Container => containers::dispatch(target, path),
        _ => dispatch_vm(target, path),
    }
}

fn dispatch_vm(target: &Target<'_>, path: &[&str]) -> Result<Value, Refusal> {
    match (target.request.method.as_str(), path) {
        ("POST", ["clone"]) => cloning::clone_vm(target),
        ("POST", ["template"]) => lifecycle::make_template(target),
        ("POST" | "PUT", ["config"]) => settings::update(target),
        ("PUT", ["resize"]) => resizing::resize(target),
        ("POST", ["move_disk"]) => moving::move_disk(target),
        ("GET", ["migrate"]) => migration::preconditions(target),
        ("POST", ["migrate"]) => migration::migrate(target),
        ("POST", ["agent", "ping"]) => guest_agent::ping(target),
        ("GET", ["agent", "network-get-interfaces"]) => guest_agent::interfaces(target),
        ("POST", ["agent", "exec"]) => guest_agent::exec(target),
        ("GET", ["agent", "exec-status"]) => guest_agent::exec_status(target),
        _ => Err(target.request.not_implemented()),
    }
}
