//! The HA manager. A task only files a request and ends well; the manager acts later, and reports to nobody.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{is_set, members, nodes_of};
use crate::migration::Migration;
use crate::routes::Target;
use crate::tasks::unix_time;
use crate::{Cluster, Kind, Shared, containers, power, sections};

/// The seconds that the manager gives a guest before it cuts the power, unless a request says otherwise.
const SHUTDOWN_SECONDS: u32 = 60;

pub(crate) enum Command {
    Start,
    /// With the seconds that the guest has to shut down. With none, its power is cut at once.
    Stop(u32),
    Migrate(String),
    /// Only brings the VM in line with what is configured.
    Review,
}

/// Answers with a task of that type, which files the request.
pub(crate) fn file(target: &Target<'_>, kind: &'static str, command: Command) -> Value {
    let vmid = target.vmid;
    target.task(kind, move |shared| {
        shared.take_time(kind);
        request(shared, vmid, command);
        Ok(())
    })
}

/// A start is written to the resource at once, and a stop only when the manager gets to it. So a start that follows a
/// stop too soon is lost, and so is a stop or a move of a VM that the manager has not seen yet.
pub(crate) fn request(shared: &Arc<Shared>, vmid: u32, command: Command) {
    let mut cluster = shared.cluster();
    match command {
        Command::Start => set_state(&mut cluster, vmid, "started"),
        Command::Stop(_) | Command::Migrate(_) if cluster.ha.unseen.contains(&vmid) => return,
        _ => {}
    }
    cluster.ha.open_requests += 1;
    let (shared, delay) = (Arc::clone(shared), cluster.ha.delay);
    std::thread::spawn(move || {
        std::thread::sleep(delay);
        shared.wait_while_held("ha");
        let outcome = act(&shared, vmid, command);
        let mut cluster = shared.cluster();
        cluster.ha_failures.extend(outcome.err());
        cluster.ha.open_requests -= 1;
    });
}

fn set_state(cluster: &mut Cluster, vmid: u32, state: &str) {
    let sid = cluster.kind_of(vmid).sid(vmid);
    if let Some(resource) = cluster.ha.resources.get_mut(&sid) {
        resource.insert("state".into(), state.into());
    }
}

fn act(shared: &Shared, vmid: u32, command: Command) -> Result<(), String> {
    let mut cluster = shared.cluster();
    cluster.ha.unseen.remove(&vmid);
    if !cluster.ha.manages(vmid) || cluster.ha.in_error.contains(&vmid) {
        return Ok(());
    }
    drop(cluster);
    let mut seconds = SHUTDOWN_SECONDS;
    match command {
        Command::Stop(given) => {
            seconds = given;
            set_state(&mut shared.cluster(), vmid, "stopped");
        }
        Command::Migrate(node) => migrate(shared, vmid, node)?,
        Command::Start | Command::Review => {}
    }
    shared.with_file_lock(vmid, || {
        let mut cluster = shared.cluster();
        let (is_running, should_run) = (cluster.vm(vmid)?.running, cluster.ha.state(vmid) == Some("started"));
        drop(cluster);
        match (is_running, should_run) {
            (false, true) => power::power_on(shared, vmid),
            (true, false) if seconds == 0 => power::power_off(shared, vmid, false),
            (true, false) => power::shut_down(shared, vmid, seconds, true),
            _ => Ok(()),
        }
    })?;
    let better = better_node(&shared.cluster(), vmid);
    better.map_or(Ok(()), |node| migrate(shared, vmid, node))
}

fn migrate(shared: &Shared, vmid: u32, target: String) -> Result<(), String> {
    if shared.cluster().vm(vmid)?.node == target {
        return Ok(());
    }
    let kind = shared.cluster().kind_of(vmid);
    let migration = Migration { vmid, target, with_local_disks: true, storages: String::new() };
    match kind {
        Kind::Vm => migration.carry_out(shared),
        Kind::Container => containers::relocate(shared, &migration, SHUTDOWN_SECONDS, true),
    }
}

/// Where a running VM is moved because of its group or its rule, even just after it was migrated by hand.
fn better_node(cluster: &Cluster, vmid: u32) -> Option<String> {
    let (ha, sid) = (&cluster.ha, cluster.kind_of(vmid).sid(vmid));
    let (vm, resource) = (cluster.guest(vmid).filter(|vm| vm.running)?, ha.resource(vmid)?);
    let rule = ha.rules.values().find(|rule| {
        rule.contains_key("nodes") && !is_set(rule, "disable") && members(rule).any(|member| member == sid)
    });
    let placement = rule.or(resource.get("group").and_then(|group| ha.groups.get(group)))?;
    let online: Vec<(&str, u32)> =
        nodes_of(placement.get("nodes")?).filter(|(node, _)| cluster.nodes.get(*node) == Some(&true)).collect();
    let (best, top) = *online.iter().rev().max_by_key(|(_, rank)| *rank)?;

    let own_rank = online.iter().find(|(node, _)| *node == vm.node).map(|(_, rank)| *rank);
    let is_allowed = own_rank.is_some() || !(is_set(placement, "strict") || is_set(placement, "restricted"));
    let fails_back = !is_set(placement, "nofailback") && resource.get("failback").is_none_or(|value| value != "0");
    (own_rank != Some(top) && (fails_back || !is_allowed)).then(|| best.into())
}

impl Cluster {
    /// What the manager says that a VM is doing.
    pub(crate) fn ha_state(&self, vmid: u32) -> Option<&str> {
        Some(match (self.ha.state(vmid)?, self.guest(vmid)?.running) {
            _ if self.ha.unseen.contains(&vmid) => return None,
            _ if self.ha.in_error.contains(&vmid) => "error",
            ("stopped" | "disabled", true) => "request_stop",
            ("disabled", false) => "stopped",
            (state, _) => state,
        })
    }
}

pub(super) fn status(cluster: &Cluster) -> Value {
    let (first, now) = (cluster.called_node(), unix_time());
    let mut entries = vec![json!({"id": "quorum", "type": "quorum", "node": first, "status": "OK", "quorate": "1"})];
    if cluster.ha.resources.is_empty() {
        return entries.into();
    }
    let daemon = |id: String, kind: &str, node: &str| json!({"id": id, "type": kind, "node": node, "status": format!("{node} (active)"), "timestamp": now});
    entries.push(daemon("master".into(), "master", &first));
    entries.extend(cluster.nodes.keys().map(|node| daemon(format!("lrm:{node}"), "lrm", node)));
    for (vmid, vm) in cluster.guests() {
        let sid = cluster.kind_of(vmid).sid(vmid);
        let (Some(resource), Some(crm_state)) = (cluster.ha.resource(vmid), cluster.ha_state(vmid)) else { continue };
        let state = match crm_state {
            "started" if !vm.running => "starting",
            "request_stop" => "stopping",
            other => other,
        };
        let mut entry = sections::show(resource);
        for (key, value) in [
            ("id", format!("service:{sid}").as_str()),
            ("type", "service"),
            ("sid", &sid),
            ("node", &vm.node),
            ("state", state),
            ("crm_state", crm_state),
            ("request_state", cluster.ha.state(vmid).unwrap_or_default()),
            ("status", &format!("{sid} ({}, {state})", vm.node)),
        ] {
            entry[key] = value.into();
        }
        entries.push(entry);
    }
    entries.into()
}

/// The manager drops a resource that is ignored.
pub(super) fn own_status(cluster: &Cluster) -> Value {
    let mut services = json!({});
    for (vmid, guest) in cluster.guests().filter(|(vmid, _)| cluster.ha.manages(*vmid)) {
        services[cluster.kind_of(vmid).sid(vmid)] = json!({"node": guest.node, "state": cluster.ha_state(vmid)});
    }
    let nodes = cluster.nodes.iter().map(|(node, is_online)| (node, if *is_online { "online" } else { "unknown" }));
    let local = |node: &String| {
        let is_active = cluster.guests().any(|(vmid, guest)| guest.node == *node && cluster.ha.manages(vmid));
        json!({"mode": "active", "state": if is_active { "active" } else { "wait_for_agent_lock" }, "timestamp": unix_time()})
    };
    json!({
        "manager_status": {"master_node": cluster.called_node(), "node_status": nodes.collect::<Value>(), "service_status": services},
        "lrm_status": cluster.nodes.keys().map(|node| (node, local(node))).collect::<Value>(),
        "quorum": {"node": cluster.called_node(), "quorate": u8::from(cluster.is_quorate())},
    })
}
