//! `pct`, and the scripts that a container is given. Each function returns the shell code that its caller runs.

use std::sync::Arc;

use super::settings::{self, ROOT};
use crate::http::{Refusal, Request};
use crate::routes::Target;
use crate::{Effect, Kind, Shared, faults};

/// What `sh` read from its input, in a container that is not real.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Script {
    pub vmid: u32,
    pub way: Way,
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Console,
    Pct,
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into()
}

fn print(text: &str) -> String {
    format!("printf %s {}", quoted(text))
}

/// `caller` is a container's id and a [`Way`].
pub(super) fn record(shared: &Shared, caller: &str, input: &[u8]) -> String {
    let (vmid, way) = caller.split_once(' ').unwrap_or_default();
    let way = if way == "Pct" { Way::Pct } else { Way::Console };
    let script = Script { vmid: vmid.parse().unwrap_or_default(), way, text: String::from_utf8_lossy(input).into() };
    shared.cluster().scripts.push(script);
    shared.wait_while_held("script");
    let (code, output) = shared.cluster().script_outcome.clone();
    format!("{}; exit {code}", print(&output))
}

/// A call shows in `Cluster::requests` as `pct set 100`. A fault for `pct set` can refuse it.
pub(super) fn run(shared: &Arc<Shared>, node: &str, arguments: &[&str]) -> String {
    carry_out(shared, node, arguments)
        .unwrap_or_else(|refusal| format!("{} >&2; exit 255", print(&format!("{}\n", refusal.into_text()))))
}

fn carry_out(shared: &Arc<Shared>, node: &str, arguments: &[&str]) -> Result<String, Refusal> {
    let [command, vmid, rest @ ..] = arguments else { return Err(Refusal::new(400, "400 not enough arguments")) };
    let mut cluster = shared.cluster();
    cluster.requests.push(format!("pct {command} {vmid}"));
    if let Some(Effect::Refuse(status, reason)) = faults::take(&mut cluster.faults, "pct", command) {
        return Err(Refusal::new(status, reason));
    }
    let vmid = vmid.parse().map_err(|_| Refusal::parameter("vmid", "type check ('integer') failed"))?;
    cluster.sync_config_files();
    let container = cluster.guest_on(Kind::Container, node, vmid)?.clone();
    let is_running = container.running;
    drop(cluster);
    match *command {
        "config" => Ok(print(&String::from_iter(container.config.iter().map(|(key, value)| line(key, value))))),
        "exec" if !is_running => Err(format!("container '{vmid}' not running!").into()),
        "exec" => exec(shared, vmid, rest),
        "set" => set(shared, node, vmid, rest).map(|()| "exit 0".into()),
        "status" => Ok(print(if is_running { "status: running\n" } else { "status: stopped\n" })),
        _ => Err(format!("the stand-in's pct has no command '{command}'").into()),
    }
}

/// The notes are escaped, and so stay on one line.
fn line(key: &str, value: &str) -> String {
    match key {
        "description" => format!("{key}: {}\n", value.replace('%', "%25").replace(':', "%3A").replace('\n', "%0A")),
        "lxc" => format!("{value}\n"),
        _ => format!("{key}: {value}\n"),
    }
}

fn exec(shared: &Shared, vmid: u32, arguments: &[&str]) -> Result<String, Refusal> {
    let words = arguments.iter().position(|word| *word == "--").map_or(arguments, |dashes| &arguments[dashes + 1..]);
    if words.is_empty() {
        return Err(Refusal::new(500, "missing command"));
    }
    let command = match shared.guests.containers() {
        Some(containers) => containers.attach(vmid, &words.iter().map(|word| (*word).into()).collect::<Vec<_>>()),
        None => shared.programs().inside(vmid, Way::Pct, words),
    };
    Ok(format!("exec {}", command.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")))
}

fn set(shared: &Arc<Shared>, node: &str, vmid: u32, arguments: &[&str]) -> Result<(), Refusal> {
    let (mut words, mut pairs) = (arguments.iter(), Vec::<(String, String)>::new());
    while let Some(word) = words.next() {
        let name = word.strip_prefix("--").or(word.strip_prefix('-')).ok_or("400 too many arguments".to_owned())?;
        let pair = name.split_once('=').or_else(|| Some((name, *words.next()?)));
        let (name, value) = pair.ok_or_else(|| format!("Option {name} requires an argument"))?;
        pairs.push((name.into(), value.into()));
    }
    let request = Request {
        method: "PUT".into(),
        path: format!("/nodes/{node}/lxc/{vmid}/config"),
        parameters: pairs.iter().cloned().collect(),
        pairs,
        caller: ROOT.into(),
        ..Request::default()
    };
    shared.check_schema(&request)?;
    settings::update(&Target { shared, request: &request, node, vmid, kind: Kind::Container }).map(drop)
}
