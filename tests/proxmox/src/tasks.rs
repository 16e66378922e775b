//! Tasks: starting them, and asking about them.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::http::{Refusal, Request};
use crate::routes::Target;
use crate::{Cluster, Effect, Shared};

pub(crate) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Answers with the task's id at once. Whatever goes wrong after that shows only in its exit status.
pub(crate) fn spawn(
    shared: &Arc<Shared>,
    request: &Request,
    (node, kind, subject): (&str, &str, &str),
    work: impl FnOnce(&Arc<Shared>) -> Result<(), String> + Send + 'static,
) -> Value {
    let mut cluster = shared.cluster();
    let (pid, now) = (cluster.next_serial(), unix_time());
    let upid = format!("UPID:{node}:{pid:08X}:{pid:08X}:{now:08X}:{kind}:{subject}:{}:", request.caller);
    cluster.tasks.insert(upid.clone(), None);
    let (shared, effect, id) = (Arc::clone(shared), request.effect.clone(), upid.clone());
    std::thread::spawn(move || {
        let exit = match effect {
            Some(Effect::FailTask(text)) => text,
            Some(Effect::Warn) => work(&shared).err().unwrap_or("WARNINGS: 1".into()),
            _ => work(&shared).err().unwrap_or("OK".into()),
        };
        shared.cluster().sync_config_files();
        shared.cluster().tasks.insert(id, Some(exit));
        shared.released.notify_all();
    });
    upid.into()
}

impl Target<'_> {
    pub fn task(
        &self,
        kind: &'static str,
        work: impl FnOnce(&Arc<Shared>) -> Result<(), String> + Send + 'static,
    ) -> Value {
        spawn(self.shared, self.request, (self.node, kind, &self.vmid.to_string()), work)
    }

    /// A task that holds the VM's file lock.
    pub fn locked_task(
        &self,
        kind: &'static str,
        work: impl FnOnce(&Arc<Shared>) -> Result<(), String> + Send + 'static,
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
        let time = self.cluster().task_time;
        std::thread::sleep(time);
        self.wait_while_held(kind);
    }

    pub(crate) fn wait_while_held(&self, kind: &str) {
        drop(self.released.wait_while(self.cluster(), |cluster| cluster.held.contains(kind)));
    }
}

fn last_line(text: &str) -> &str {
    text.lines().last().unwrap_or_default()
}

fn describe(upid: &str) -> Value {
    let field = |index| upid.split(':').nth(index).unwrap_or_default();
    let number = |index| u64::from_str_radix(field(index), 16).unwrap_or_default();
    json!({
        "upid": upid, "node": field(1), "pid": number(2), "pstart": number(3), "starttime": number(4),
        "type": field(5), "id": field(6), "user": field(7),
    })
}

/// The newest first, and without `source` only those that have ended.
pub(crate) fn list(cluster: &Cluster, request: &Request, node: &str) -> Value {
    let source = request.get("source").unwrap_or("archive");
    let tasks =
        cluster.tasks.iter().rev().filter(|(_, exit)| source == "all" || exit.is_none() == (source == "active"));
    let entries = tasks.map(|(upid, exit)| {
        let mut entry = describe(upid);
        entry["status"] = exit.as_deref().map_or("RUNNING", last_line).into();
        entry
    });
    let filters = [("node", Some(node)), ("type", request.get("typefilter")), ("id", request.get("vmid"))];
    entries
        .filter(|entry| filters.iter().all(|(field, wanted)| wanted.is_none_or(|wanted| entry[field] == wanted)))
        .skip(request.number("start").unwrap_or(0) as usize)
        .take(request.number("limit").unwrap_or(50) as usize)
        .collect()
}

fn exit_status<'a>(cluster: &'a Cluster, node: &str, upid: &str) -> Result<Option<&'a str>, Refusal> {
    let task = cluster.tasks.get(upid).filter(|_| upid.split(':').nth(1) == Some(node));
    task.map(Option::as_deref).ok_or_else(|| Refusal::parameter("upid", "no such task"))
}

pub(crate) fn status(cluster: &Cluster, node: &str, upid: &str) -> Result<Value, Refusal> {
    let (mut task, exit) = (describe(upid), exit_status(cluster, node, upid)?);
    task["status"] = if exit.is_some() { "stopped" } else { "running" }.into();
    if let Some(exit) = exit {
        task["exitstatus"] = last_line(exit).into();
    }
    Ok(task)
}

pub(crate) fn log(cluster: &Cluster, node: &str, upid: &str) -> Result<Value, Refusal> {
    let lines = match exit_status(cluster, node, upid)? {
        None => vec!["no content".into()],
        Some("OK") => vec!["TASK OK".into()],
        Some(exit) if exit.starts_with("WARNINGS") => vec!["WARN: an injected warning".into(), format!("TASK {exit}")],
        Some(exit) => {
            let earlier = exit.rsplit_once('\n').map_or("", |(earlier, _)| earlier);
            earlier.lines().map(String::from).chain([format!("TASK ERROR: {}", last_line(exit))]).collect()
        }
    };
    Ok(lines.iter().zip(1..).map(|(line, number)| json!({"n": number, "t": line})).collect())
}
