//! `--out highstate`: a state run in Salt's layout, for eyes and scripts that know it.

use fleetd_shared::names::NodeId;
use fleetd_shared::state::{StateResult, scalar_text};
use serde_json::Value;

use super::indent;

const RULE: &str = "----------\n";
const MARGIN: usize = 14;

/// `unlisted` counts the run's states that are not among the results.
pub fn text(id: &NodeId, results: &[StateResult], unlisted: usize) -> String {
    let count = |test: fn(&StateResult) -> bool| results.iter().filter(|result| test(result)).count();
    let failed = count(StateResult::failed);
    let total = results.len() + unlisted;
    let notes = [
        ("unchanged", count(|result| result.result.is_none())),
        ("changed", count(|result| !result.changes.is_empty())),
    ];
    let notes: Vec<String> =
        notes.iter().filter(|(_, count)| *count > 0).map(|(what, count)| format!("{what}={count}")).collect();
    let notes = if notes.is_empty() { String::new() } else { format!(" ({})", notes.join(", ")) };
    let (time, unit) = match results.iter().map(|result| result.duration).sum::<f64>() {
        long @ 1000.0.. => (long / 1000.0, "s"),
        short => (short, "ms"),
    };
    let width = total.to_string().len();
    let rule = "-".repeat(11 + width);
    format!(
        "{id}:\n{}\nSummary for {id}\n{rule}\nSucceeded: {:width$}{notes}\nFailed:    {failed:width$}\n{rule}\n\
         Total states run:     {total}\nTotal run time: {time:7.3} {unit}",
        results.iter().map(state).collect::<String>(),
        total - failed,
    )
}

fn state(result: &StateResult) -> String {
    let fields = [
        ("ID", Some(result.id.clone())),
        ("Function", Some(result.function.clone())),
        ("Name", Some(result.name.clone()).filter(|name| *name != result.id)),
        ("Result", Some(nested(&result.result.into()))),
        ("Comment", Some(result.comment.clone())),
        ("Started", Some(result.start_time.clone())),
        ("Duration", Some(format!("{} ms", result.duration))),
    ];
    let field =
        |(label, text): (&str, Option<String>)| Some(format!("{label:>12}: {}\n", indent(&text?, MARGIN).trim()));
    let changes =
        if result.changes.is_empty() { String::new() } else { indent(&nested(&result.changes.clone().into()), MARGIN) };
    let warnings =
        field(("Warnings", Some(result.warnings.join("\n")).filter(|all| !all.is_empty()))).unwrap_or_default();
    format!(
        "{RULE}{}{:>12}:   \n{changes}{warnings}",
        fields.into_iter().filter_map(field).collect::<String>(),
        "Changes"
    )
}

fn nested(value: &Value) -> String {
    match value {
        Value::Object(entries) => {
            let mut entries: Vec<_> = entries.iter().collect();
            entries.sort_by_key(|(key, _)| *key);
            RULE.to_owned()
                + &entries
                    .iter()
                    .map(|(key, value)| format!("{key}:\n{}", indent(&nested(value), 4)))
                    .collect::<String>()
        }
        Value::Array(items) => items.iter().map(|item| format!("- {}\n", indent(&nested(item), 2).trim())).collect(),
        scalar => scalar_text(scalar).unwrap_or("None".into()),
    }
}
