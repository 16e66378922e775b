//! A container's console: the proxy that `termproxy` starts, its ticket, and the session that outlives a connection.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use serde_json::{Value, json};

use super::Way;
use super::terminal::{Follower, Terminal};
use crate::cluster::sha1;
use crate::http::Refusal;
use crate::routes::Target;
use crate::tasks::unix_time;
use crate::{Cluster, Effect, PASSWORD, Shared};

/// For the connection, and then again for the ticket line.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
const TICKET_SECONDS: u64 = 40;
const LOGIN: &str = r#"while printf '\n%s login: ' "$0" && read -r name && printf 'Password: ' && read -r word; do
    echo 'Login incorrect'; done"#;

#[derive(Default)]
pub(crate) struct Consoles {
    /// By port, those that wait for their one connection.
    pub(super) proxies: BTreeMap<u16, Proxy>,
    /// Those of containers that are not real.
    sessions: BTreeMap<u32, Arc<Terminal>>,
}

pub(super) struct Proxy {
    vmid: u32,
    /// The `cmode` that was in force when the proxy was asked for.
    mode: String,
    user: String,
    ticket: String,
    /// To its task: once for the connection, and once for how that ended.
    pub news: Sender<Result<(), String>>,
}

impl Consoles {
    pub fn close(&mut self, vmid: u32) {
        if let Some(session) = self.sessions.remove(&vmid) {
            session.close();
        }
    }
}

impl Cluster {
    /// Whether a container that is not real has a shell or a login prompt open, with or without a connection to it.
    pub fn has_console(&self, vmid: u32) -> bool {
        self.consoles.sessions.get(&vmid).is_some_and(|session| session.is_open())
    }
}

/// It has the characters that need encoding in a URL, as a real one has.
fn ticket(target: &Target<'_>, port: u32, time: u64) -> String {
    let signature = sha1(&format!("{} {} {port} {time} {PASSWORD}", target.request.caller, target.vmid));
    format!("PVEVNC:{time:08X}::{signature}+/==")
}

/// The container need not be running.
pub(super) fn listen(target: &Target<'_>) -> Result<Value, Refusal> {
    let container = target.require(&["VM.Console"])?;
    let mode = container.config.get("cmode").map_or("tty", String::as_str).into();
    let mut cluster = target.shared.cluster();
    let port = (5900..6000).find(|port| !cluster.consoles.proxies.contains_key(port));
    let port = port.ok_or("unable to find free port (5900-6000)".to_owned())?;
    if matches!(target.request.effect, Some(Effect::FailTask(_))) {
        return Err(format!("Timeout while waiting for port '{port}' to get ready!").into());
    }
    let (user, ticket) = (target.request.caller.clone(), ticket(target, port.into(), unix_time()));
    let (news, heard) = mpsc::channel();
    let proxy = Proxy { vmid: target.vmid, mode, user: user.clone(), ticket: ticket.clone(), news };
    cluster.consoles.proxies.insert(port, proxy);
    drop(cluster);
    let upid = target.task("vncproxy", move |shared| {
        wait_for_end(shared, port, &heard)
            .map_err(|why| format!("{why}\ncommand '/usr/bin/termproxy {port}' failed: exit code 1"))
    });
    Ok(json!({"user": user, "ticket": ticket, "port": port, "upid": upid}))
}

fn wait_for_end(shared: &Shared, port: u16, heard: &Receiver<Result<(), String>>) -> Result<(), String> {
    if heard.recv_timeout(PATIENCE).is_err() {
        shared.cluster().consoles.proxies.remove(&port);
        return Err("failed waiting for client: timed out".into());
    }
    heard.recv().unwrap_or(Ok(()))
}

pub(super) fn check_ticket(target: &Target<'_>) -> Result<Value, Refusal> {
    target.shared.cluster().require(&format!("/vms/{}", target.vmid), "VM.Console")?;
    let (given, port) = (target.request.required("vncticket")?, target.request.number("port")?);
    let time = given.split(':').nth(1).and_then(|time| u64::from_str_radix(time, 16).ok()).unwrap_or_default();
    if given != ticket(target, port, time) || unix_time() > time + TICKET_SECONDS {
        return Err(Refusal::new(401, "permission denied - invalid PVEVNC ticket"));
    }
    Ok(json!({"port": port.to_string()}))
}

impl Proxy {
    pub fn admits(&self, cluster: &Cluster, line: &[u8]) -> bool {
        let is_token = self.user.contains('!');
        line == format!("{}:{}", self.user, self.ticket).as_bytes() && (cluster.consoles_take_tokens || !is_token)
    }

    /// Joins the session that is open, whatever `cmode` says by now, or else opens one.
    pub fn join(&self, shared: &Shared, follower: Follower) -> Result<Arc<Terminal>, String> {
        let open = |command: &[String], follower| Terminal::open(command, follower).map_err(|error| error.to_string());
        if let Some(containers) = shared.guests.containers() {
            return open(&containers.console(self.vmid, &self.mode), follower);
        }
        // dtach clears the screen.
        let _ = follower.send(b"\x1b[H\x1b[J".into());
        let mut cluster = shared.cluster();
        if let Some(session) = cluster.consoles.sessions.get(&self.vmid).filter(|session| session.follow(&follower)) {
            return Ok(session.clone());
        }
        let container = cluster.vm(self.vmid)?;
        let hostname = container.config.get("hostname").map_or("localhost", String::as_str);
        let prompt = format!("PS1=root@{hostname}:~# ");
        let words: &[&str] = match self.mode.as_str() {
            _ if !container.running => &["/bin/echo", "lxc-attach: Failed to get init pid"],
            "shell" => &[&prompt, "/bin/sh", "-i"],
            _ => &["/bin/sh", "-c", LOGIN, hostname],
        };
        let session = open(&shared.programs().inside(self.vmid, Way::Console, words), follower)?;
        cluster.consoles.sessions.insert(self.vmid, session.clone());
        Ok(session)
    }
}
