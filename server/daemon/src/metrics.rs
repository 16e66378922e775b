//! `/metrics`, in Prometheus's text format.

use fleetd_shared::names::NodeId;

use crate::machines::LastRun;
use crate::server::Server;

type Reading = fn(&LastRun) -> Option<i64>;

/// Each gauge of a machine, after `fleetd_node_`, with its help.
const GAUGES: &[(&str, &str, Reading)] = &[
    ("last_run_timestamp_seconds", "When the last full run ended.", |run| Some(run.summary.finished.as_second())),
    ("last_run_success", "Whether the last full run had no failure.", |run| Some(run.summary.errors.is_empty().into())),
    ("last_run_changed_states", "States that the last full run changed.", |run| run.summary.changed.try_into().ok()),
    ("last_run_failed_states", "States that failed in the last full run.", |run| run.summary.failed.try_into().ok()),
    ("drift_check_timestamp_seconds", "When drift was last looked for.", |run| {
        Some(run.drift.as_ref()?.checked.as_second())
    }),
    ("drifted_states", "States that the last check found not as declared.", |run| {
        run.drift.as_ref()?.states.try_into().ok()
    }),
];

pub(crate) fn text(server: &Server) -> String {
    let runs = server.runs.all();
    let family = |(name, help, read): &(&str, &str, Reading)| {
        // An id has no character that a label would need to escape.
        let sample = |id: &NodeId, run: &LastRun| Some(format!("fleetd_node_{name}{{node=\"{id}\"}} {}\n", read(run)?));
        let samples: String = runs.iter().filter_map(|(id, run)| sample(id, run)).collect();
        format!("# HELP fleetd_node_{name} {help}\n# TYPE fleetd_node_{name} gauge\n{samples}")
    };
    GAUGES.iter().map(family).collect()
}
