//! Machines on their way: a line for each change, and on a terminal a live count beneath.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fleetd_daemon::api::words::run_text;
use fleetd_daemon::api::{MachineStatus, Stage};
use fleetd_shared::names::NodeId;
use indicatif::ProgressBar;
use serde::Serialize;

use super::{indent, progress, word};

pub fn describe(machine: &MachineStatus) -> String {
    match (machine.stage, &machine.last_run) {
        (Stage::WaitingForKey, _) => format!("waiting for `fleetd-key accept {}`", machine.id),
        (Stage::Ready, Some(run)) => format!("ready: {}", run_text(run)),
        (stage, _) => word(&stage),
    }
}

/// Where one machine is.
#[derive(PartialEq)]
pub struct StageLine {
    pub heading: String,
    /// What it waits for, or why it failed.
    pub detail: Option<String>,
}

impl StageLine {
    pub fn of(machine: &MachineStatus) -> Self {
        Self { heading: describe(machine), detail: machine.detail.clone() }
    }

    pub fn in_one_line(&self) -> String {
        match &self.detail {
            Some(detail) => format!("{}: {}", self.heading, detail.replace('\n', " ")),
            None => self.heading.clone(),
        }
    }
}

pub struct StageLines {
    shown: BTreeMap<NodeId, Shown>,
    id_width: usize,
    started: Instant,
    spinner: ProgressBar,
}

/// A machine's last line.
struct Shown {
    line: StageLine,
    at: Instant,
    /// How many lines in a row have had this heading.
    repeats: u32,
}

impl StageLines {
    /// A check's output may differ at every run, and must not fill the screen. So only a few new details come at once.
    const PROMPT_DETAILS: u32 = 3;
    const TIME_BETWEEN_DETAILS: Duration = Duration::from_secs(10);

    pub fn new() -> Self {
        let spinner = ProgressBar::new_spinner();
        spinner.enable_steady_tick(Duration::from_millis(120));
        Self { shown: BTreeMap::new(), id_width: 0, started: Instant::now(), spinner }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// Makes room for the longest of these.
    pub fn align<'a>(&mut self, ids: impl IntoIterator<Item = &'a NodeId>) {
        self.id_width = ids.into_iter().map(|id| id.as_str().len()).max().unwrap_or(0);
    }

    pub fn say(&self, text: &str) {
        self.spinner.suspend(|| progress(text));
    }

    pub fn has_shown(&self, id: &NodeId) -> bool {
        self.shown.contains_key(id)
    }

    /// Prints the line if it is news.
    pub fn show(&mut self, id: &NodeId, mut line: StageLine) {
        // A guest that boots is only waiting for its agent, which goes without saying.
        if line.heading == word(&Stage::Booting) {
            line.detail = None;
        }
        if !self.is_news(id, &line) {
            return;
        }
        let seconds = self.elapsed().as_secs();
        let width = self.id_width;
        let detail = indent(line.detail.as_deref().unwrap_or_default(), width + 11);
        self.say(format!("{seconds:>4}s  {:width$}  {}\n{detail}", id.as_str(), line.heading).trim_end());
        let same_heading = self.shown.get(id).filter(|shown| shown.line.heading == line.heading);
        let repeats = same_heading.map_or(1, |shown| shown.repeats + 1);
        self.shown.insert(id.clone(), Shown { line, at: Instant::now(), repeats });
    }

    fn is_news(&self, id: &NodeId, line: &StageLine) -> bool {
        let Some(shown) = self.shown.get(id) else { return true };
        if shown.line.heading != line.heading {
            return true;
        }
        let has_new_detail = line.detail.is_some() && line.detail != shown.line.detail;
        has_new_detail && (shown.repeats < Self::PROMPT_DETAILS || shown.at.elapsed() >= Self::TIME_BETWEEN_DETAILS)
    }

    /// Sets the live text to something like `2 booting, 1 ready`.
    pub fn count(&self, stages: impl Iterator<Item = impl Serialize>) {
        let mut counts: BTreeMap<String, usize> = BTreeMap::new();
        for stage in stages {
            *counts.entry(word(&stage)).or_default() += 1;
        }
        let parts: Vec<String> = counts.iter().map(|(stage, count)| format!("{count} {stage}")).collect();
        self.set_live_text(&parts.join(", "));
    }

    pub fn set_live_text(&self, text: &str) {
        self.spinner.set_message(text.to_owned());
    }
}

impl Drop for StageLines {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}
