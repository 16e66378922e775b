//! Units, through `systemctl`.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::command::Command;
use super::container::{ALLOW_NESTING, lacks_nesting};

pub(crate) fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub(crate) struct Unit {
    pub exists: bool,
    pub masked: bool,
    /// Masked only until the next boot.
    pub masked_for_now: bool,
    pub active: bool,
    pub failed: bool,
    /// On its way up, as a unit that keeps crashing is.
    pub starting: bool,
    /// `None` for a unit that cannot be switched on or off, such as a static one.
    pub enabled: Option<bool>,
    /// Whether its file changed since systemd read it.
    pub stale: bool,
}

impl Unit {
    /// A static unit counts, as it does for `systemctl is-enabled`.
    pub fn starts_at_boot(&self) -> bool {
        self.enabled.unwrap_or(self.exists && !self.masked)
    }
}

pub(crate) fn inspect(name: &str) -> Result<Unit> {
    ensure!(is_running(), "systemd is not running on this machine, and no other init system is supported");
    let properties = "--property=LoadState,ActiveState,UnitFileState,NeedDaemonReload";
    let shown = Command::tool("systemctl", ["show", properties, "--", name]).check()?;
    let property =
        |key: &str| shown.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default();
    Ok(Unit {
        exists: property("LoadState") != "not-found",
        masked: property("LoadState") == "masked",
        masked_for_now: property("UnitFileState") == "masked-runtime",
        failed: property("ActiveState") == "failed",
        active: matches!(property("ActiveState"), "active" | "reloading"),
        starting: property("ActiveState") == "activating",
        enabled: match property("UnitFileState") {
            "enabled" => Some(true),
            "disabled" | "enabled-runtime" | "linked" => Some(false),
            // An init script, which only `is-enabled` knows about.
            "generated" => Some(Command::tool("systemctl", ["is-enabled", "--", name]).run()?.code == 0),
            _ => None,
        },
        stale: property("NeedDaemonReload") == "yes",
    })
}

pub(crate) fn reload_units() -> Result<()> {
    Command::tool("systemctl", ["daemon-reload"]).check().map(drop)
}

/// `verb` may have flags after it.
pub(crate) fn act(verb: &str, name: &str) -> Result<()> {
    Command::tool("systemctl", verb.split(' '))
        .args(["--", name])
        .check()
        .map(drop)
        .map_err(|error| with_journal(name, &error.to_string()))
}

/// An error with the unit's last log lines, which is where the cause is.
pub(crate) fn with_journal(name: &str, message: &str) -> anyhow::Error {
    let journal = Command::tool("journalctl", ["--no-pager", "--output=cat", "--lines=8", &format!("--unit={name}")]);
    let log = journal.check().unwrap_or_default();
    let has_failed_sandbox = ["226/NAMESPACE", "243/CREDENTIALS"].iter().any(|status| log.contains(status));
    if has_failed_sandbox && lacks_nesting(Path::new("/")) {
        return anyhow!("{message}\n{log}\nsystemd cannot make this service's sandbox here; {ALLOW_NESTING}");
    }
    anyhow!("{message}\n{log}")
}
