//! The files that Proxmox writes each time it starts a container. No state makes a change that the next start undoes.
//!
//! A state that declares all of such a file takes it over, with the mark that tells Proxmox to leave a file alone. An
//! edit must stay outside Proxmox's section. The host name comes from the fleet file only.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, anyhow};
use fleetd_shared::JsonMap;

use super::Writing;
use crate::states::text::pve_section::lines_of_section;
use crate::states::{Context, Finding, Outcome, Task};

const HOSTS: &str = "/etc/hosts";
const RESOLVER: &str = "/etc/resolv.conf";
const HOST_NAME: &str = "/etc/hostname";
/// Proxmox writes these if the container has a `timezone`, which cannot be seen from inside.
const TIME_ZONE: [&str; 2] = ["/etc/localtime", "/etc/timezone"];

const MARK_PREFIX: &str = "/etc/.pve-ignore.";
const MARK_TEXT: &str =
    "A state of fleetd declares the file that this one names. Delete this to give it back to Proxmox.\n";

fn mark_of(file: &str) -> String {
    file.replacen("/etc/", MARK_PREFIX, 1)
}

/// Which of these files a path is, if Proxmox would write it at the next start.
fn written_at_start(context: &Context<'_>, path: &str) -> Option<&'static str> {
    let mut files = [HOSTS, RESOLVER, HOST_NAME].into_iter().chain(TIME_ZONE);
    let file = files.find(|file| Path::new(file) == Path::new(path))?;
    let mark = mark_of(file);
    let is_marked = context.host.path(&mark).is_file() || context.prediction.content(&mark).is_some();
    (!is_marked && is_started_by_proxmox(context)).then_some(file)
}

fn is_started_by_proxmox(context: &Context<'_>) -> bool {
    let has_trace = |file: &str| {
        let bytes = std::fs::read(context.host.path(file)).unwrap_or_default();
        lines_of_section(&String::from_utf8_lossy(&bytes)).is_some() || context.host.path(&mark_of(file)).exists()
    };
    context.host.container().is_some() && (has_trace(HOSTS) || has_trace(RESOLVER))
}

fn refusal(file: &str) -> anyhow::Error {
    let next_step = match file {
        HOSTS => {
            "its section has the container's name and address, so change those in the fleet file, or declare the whole \
             file with file.managed"
        }
        RESOLVER => {
            "set `dns` of the container's network in the fleet file, or declare the whole file with file.managed"
        }
        _ => "the container's name in the fleet file is its host name, so rename it there",
    };
    anyhow!("Proxmox would undo this change to {file} when it next starts this container; {next_step}")
}

/// Fails for an edit that would not last.
pub(super) fn check_edit(context: &Context<'_>, path: &str, old: &[u8], new: &[u8]) -> Result<()> {
    let Some(file) = written_at_start(context, path) else { return Ok(()) };
    let (old, new) = (String::from_utf8_lossy(old), String::from_utf8_lossy(new));
    let (before, after) = (lines_of_section(&old), lines_of_section(&new));
    let lasts = match file {
        HOSTS => before == after,
        // Without its section, Proxmox replaces the whole file.
        RESOLVER => before == after && after.is_some(),
        HOST_NAME => false,
        _ => true,
    };
    if lasts { Ok(()) } else { Err(refusal(file)) }
}

/// Adds the marks for the files that a state declares as a whole.
pub(crate) fn take_over<'a>(context: &Context<'_>, task: &Task<'_>, finding: Finding<'a>) -> Result<Finding<'a>> {
    if context.test && task.name.starts_with(MARK_PREFIX) && matches!(finding, Finding::Differs { .. }) {
        // The user's own mark, on which a later state may count.
        context.prediction.will_hold(task.name, Vec::new());
    }
    let mut marks = Vec::new();
    for file in whole_files(task, &finding).into_iter().filter_map(|path| written_at_start(context, path)) {
        if file != HOST_NAME {
            marks.push(mark_of(file));
        } else if changes_content(task, &finding) {
            return Err(refusal(file));
        }
    }
    if marks.is_empty() {
        return Ok(finding);
    }
    if context.test {
        marks.iter().for_each(|mark| context.prediction.will_hold(mark, MARK_TEXT.into()));
    }
    with_marks(finding, marks)
}

fn whole_files<'t>(task: &Task<'t>, finding: &Finding<'_>) -> Vec<&'t str> {
    let arguments = task.arguments;
    let has_content = task.state.source.is_some() || arguments.get("contents").or(arguments.get("source")).is_some();
    match task.state.function.as_str() {
        "timezone.system" => TIME_ZONE.to_vec(),
        "file.managed" if has_content && arguments.flag("replace", true) => vec![task.name],
        "file.symlink" | "file.absent" => vec![task.name],
        "file.copy" | "file.rename" if changes_content(task, finding) => vec![task.name],
        _ => Vec::new(),
    }
}

fn changes_content(task: &Task<'_>, finding: &Finding<'_>) -> bool {
    let Finding::Differs { changes, .. } = finding else { return false };
    task.state.function != "file.managed" || changes.contains_key("diff")
}

/// The marks come last, so that a change which fails leaves the file with Proxmox.
fn with_marks(finding: Finding<'_>, marks: Vec<String>) -> Result<Finding<'_>> {
    const KEY: &str = "kept_from_proxmox";
    let (forecast, mut changes, make) = match finding {
        Finding::Differs { forecast, changes, make } => (forecast, changes, Some(make)),
        Finding::Correct(_) => ("Proxmox is set to be told to leave this alone".into(), JsonMap::new(), None),
    };
    changes.insert(KEY.into(), marks.clone().into());
    Finding::differs(forecast, changes, move |context, mut changes| {
        changes.remove(KEY);
        let mut outcome = match make {
            Some(make) => make(context, changes)?,
            None => Outcome::unchanged("Proxmox was told to leave this alone"),
        };
        if outcome.result == Some(true) {
            for mark in &marks {
                Writing::default().write(context, mark, |_, out| Ok(out.write_all(MARK_TEXT.as_bytes())?))?;
            }
            outcome.changes.insert(KEY.into(), marks.into());
        }
        Ok(outcome)
    })
}
