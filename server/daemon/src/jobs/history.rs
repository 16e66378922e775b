//! Each machine's own jobs. They are read from the store when someone asks, so they take no memory.

use fleetd_shared::digest::random_fraction;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use fleetd_shared::text::abridge;
use fleetd_store::{Record, Shelf, Store};
use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::words::is_notable;
use crate::api::{JobInfo, Outcome, Tally};
use crate::error::Result;

/// Finding the entries that are too old means reading them all, so only this share of additions does it. Reading leaves
/// out those that are still there.
const TRIM_CHANCE: f64 = 0.05;
/// Of each text in a result that is over its limit.
const SHORTENED_LENGTH: usize = 4096;

/// One job on one machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    /// With this machine's own start, duration and revision.
    pub info: JobInfo,
    /// Masked. Of a state run, only the states that changed, failed or warned.
    pub outcome: Outcome,
    pub unlisted_states: usize,
    pub is_dry_run: bool,
}

impl Record for Entry {
    /// Like `boot.ID` or `boot+changes.ID`.
    type Key = String;
    const TABLE: &'static str = "history";
}

impl Entry {
    pub fn new(mut info: JobInfo, outcome: &Outcome, is_dry_run: bool, now: Timestamp) -> Self {
        info.tally = Tally::of(1, [outcome]);
        info.duration_ms = Some(info.elapsed_ms(now));
        let kept = within_limit(outcome);
        Self { info, unlisted_states: outcome.states().len() - kept.states().len(), outcome: kept, is_dry_run }
    }

    pub fn changes(&self) -> impl Iterator<Item = &StateResult> {
        self.outcome.states().iter().filter(|result| !self.is_dry_run && !result.changes.is_empty())
    }

    /// Whether it changed a state, failed to, or was a command, which can change anything.
    pub fn may_have_changed_machine(&self) -> bool {
        match &self.outcome {
            _ if self.is_dry_run => false,
            Outcome::States(_) => self.changes().next().is_some() || !self.outcome.succeeded(),
            Outcome::Skipped(_) => false,
            _ => true,
        }
    }

    /// Runs that changed something are a series of their own, so that quiet ones never push them out.
    fn series(&self) -> String {
        self.info.series() + if self.changes().next().is_some() { "+changes" } else { "" }
    }

    fn key(&self) -> String {
        format!("{}.{}", self.series(), self.info.id)
    }
}

pub(super) fn within_limit(outcome: &Outcome) -> Outcome {
    match outcome {
        Outcome::States(results) => Outcome::States(notable_within_limit(results)),
        Outcome::Value { value, success } if size(value) > limits::HISTORY_RESULT => {
            let mut value = value.clone();
            shorten(&mut value);
            if size(&value) > limits::HISTORY_RESULT {
                value = shortened(&value.to_string()).into();
            }
            Outcome::Value { value, success: *success }
        }
        Outcome::Error(error) => Outcome::Error(shortened(error)),
        other => other.clone(),
    }
}

/// Failures get the room first. Long diffs and output are shortened before any state is left out.
fn notable_within_limit(results: &[StateResult]) -> Vec<StateResult> {
    let mut notable: Vec<StateResult> = results.iter().filter(|result| is_notable(result)).cloned().collect();
    if size(&notable) <= limits::HISTORY_RESULT {
        return notable;
    }
    for result in &mut notable {
        result.changes.values_mut().for_each(shorten);
        result.comment = shortened(&result.comment);
    }
    notable.sort_by_key(|result| !result.failed());
    let mut room = limits::HISTORY_RESULT;
    notable.retain(|result| room.checked_sub(size(result)).map(|left| room = left).is_some());
    notable.sort_by_key(|result| result.number);
    notable
}

fn shorten(value: &mut Value) {
    match value {
        Value::String(text) => *text = shortened(text),
        Value::Array(items) => items.iter_mut().for_each(shorten),
        Value::Object(map) => map.values_mut().for_each(shorten),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn shortened(text: &str) -> String {
    match text.chars().count().saturating_sub(SHORTENED_LENGTH) {
        0 => text.into(),
        more => format!("{}\n[{more} more characters are not kept in the history]", abridge(text, SHORTENED_LENGTH)),
    }
}

fn size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

pub(super) struct History(Shelf<Entry>);

impl History {
    pub fn new(store: &Store) -> Self {
        Self(Shelf::new(store))
    }

    /// Adding the same job again changes nothing.
    pub async fn add(&self, machine: &NodeId, entry: &Entry) -> Result<()> {
        self.0.add(machine, &entry.key(), entry).await?;
        if random_fraction() < TRIM_CHANCE {
            let (_, surplus) = split_surplus(self.read(machine).await?);
            let keys: Vec<String> = surplus.iter().map(Entry::key).collect();
            try_join_all(keys.iter().map(|key| self.0.remove(machine, key))).await?;
        }
        Ok(())
    }

    /// The oldest first.
    pub async fn of(&self, machine: &NodeId) -> Result<Vec<Entry>> {
        let (mut kept, _) = split_surplus(self.read(machine).await?);
        kept.sort_by(|a, b| a.info.id.cmp(&b.info.id));
        kept.dedup_by(|a, b| a.info.id == b.info.id);
        Ok(kept)
    }

    /// By series, and in each the newest first.
    async fn read(&self, machine: &NodeId) -> Result<Vec<Entry>> {
        Ok(self.0.list(machine).await?.into_iter().map(|(_, entry)| entry).collect())
    }

    pub async fn copy(&self, from: &NodeId, to: &NodeId) -> Result<()> {
        let entries = self.0.list(from).await?;
        try_join_all(entries.iter().map(|(key, entry)| self.0.add(to, key, entry))).await?;
        Ok(())
    }

    pub async fn clear(&self, machine: &NodeId) -> Result<()> {
        Ok(self.0.clear(machine, None).await?)
    }
}

/// Those that are kept, and those past their series' limit.
fn split_surplus(entries: Vec<Entry>) -> (Vec<Entry>, Vec<Entry>) {
    let mut newer_in_series = std::collections::HashMap::new();
    entries.into_iter().partition(|entry| {
        let count = newer_in_series.entry(entry.series()).or_insert(0);
        *count += 1;
        *count <= limits::HISTORY
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::Cause;

    fn state(number: usize, result: bool, changes: Value) -> StateResult {
        let fields = json!({
            "name": "a", "result": result, "comment": "", "changes": changes, "__id__": "a", "__sls__": "a",
            "__function__": "file.managed", "__run_num__": number, "start_time": "", "duration": 0.0,
        });
        serde_json::from_value(fields).unwrap()
    }

    fn entry(number: usize, cause: Cause, states: Vec<StateResult>) -> Entry {
        let info = JobInfo { cause, ..JobInfo::begin(format!("{number:04}").parse().unwrap(), "", "", "") };
        Entry::new(info, &Outcome::States(states), false, Timestamp::now())
    }

    #[test]
    fn a_quiet_run_is_small_and_a_huge_one_keeps_its_failure() {
        let quiet = entry(1, Cause::Boot, (0..200).map(|number| state(number, true, json!({}))).collect());
        assert_eq!(quiet.unlisted_states, 200);
        assert!(size(&quiet) < 500, "{}", size(&quiet));

        let diff = json!({"diff": "x".repeat(100_000)});
        let huge = entry(2, Cause::Boot, (0..200).map(|number| state(number, number < 199, diff.clone())).collect());
        assert!(size(&huge.outcome) < limits::HISTORY_RESULT + 1000);
        assert!(huge.outcome.states().last().unwrap().failed());
        assert_eq!(huge.outcome.states().len() + huge.unlisted_states, 200);
    }

    #[test]
    fn quiet_checks_push_out_neither_a_change_nor_a_boot() {
        let mut entries =
            vec![entry(0, Cause::Boot, Vec::new()), entry(1, Cause::Drift, vec![state(0, true, json!({"a": 1}))])];
        entries.extend((2..200).map(|number| entry(number, Cause::Drift, Vec::new())));
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.key()));
        let mut kept: Vec<usize> =
            split_surplus(entries).0.iter().map(|it| it.info.id.to_string().parse().unwrap()).collect();
        kept.sort();
        assert_eq!(kept, [0, 1].into_iter().chain(200 - limits::HISTORY..200).collect::<Vec<_>>());
    }
}
