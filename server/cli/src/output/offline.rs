//! An offline plan, in words. Every line of a difference starts with a mark or a space, as in a diff.

use fleetd_daemon::api::words::names;
use fleetd_daemon::api::{Declaration, Difference, FileChange, Guess, OfflinePlan, Part, SharedDifferences};
use fleetd_provision::plan::{FieldChange, Impact};
use fleetd_shared::text::counted;

use super::{counted_names, indent};

pub fn text(plan: &OfflinePlan) -> String {
    let mut parts = Vec::new();
    for group in &plan.groups {
        let lines: Vec<String> = group.differences.iter().flat_map(lines).collect();
        parts.push(format!(
            "{}{}:\n{}",
            counted_names(&group.machines),
            own_names(group),
            indent(&lines.join("\n"), 2)
        ));
    }
    if !plan.declarations.is_empty() {
        parts.push(format!("{DECLARATIONS}:\n{}", indent(&declarations(&plan.declarations).join("\n"), 2)));
    }
    if !plan.guesses.is_empty() {
        parts.push(format!("{GUESSES}:\n{}", indent(&guesses(&plan.guesses).join("\n"), 2)));
    }
    parts.push(summary(plan).join("\n"));
    parts.join("\n")
}

pub(super) const DECLARATIONS: &str = "In the fleet's files";
pub(super) const GUESSES: &str = "Guessed, so the real change may differ";

pub(super) fn own_names(group: &SharedDifferences) -> String {
    let (id, host) = (SharedDifferences::ID, SharedDifferences::HOST);
    if group.has_own_names { format!(", where {id} or {host} is each one's own name") } else { String::new() }
}

/// Sentences with numbers alone, and so with nobody's text.
pub(super) fn summary(plan: &OfflinePlan) -> Vec<String> {
    let all = counted(plan.machines.len(), "machine");
    let mut sentences = vec![match plan.changed.len() {
        0 => format!("No change to the states, files or VMs of {all}."),
        changed => format!("{changed} of {all} would change."),
    }];
    if !plan.losing_data.is_empty() {
        sentences.push(format!("{} would lose data.", counted(plan.losing_data.len(), "machine")));
    }
    if !plan.failed.is_empty() {
        sentences.push(format!(
            "The states of {} do not all compile; see the warnings.",
            counted(plan.failed.len(), "machine")
        ));
    }
    if plan.left_out > 0 {
        let left_out = counted(plan.left_out, "difference");
        sentences.push(format!("Not shown, for its size: {left_out}; give a target with fewer machines."));
    }
    sentences.push("No machine or hypervisor was asked, so drift is not seen.".into());
    sentences
}

fn mark(change: FileChange) -> char {
    match change {
        FileChange::Added => '+',
        FileChange::Changed => '~',
        FileChange::Removed => '-',
    }
}

/// So that a name cannot pass for further lines of the plan.
fn on_one_line(text: &str) -> String {
    text.replace('\n', "\\n")
}

pub(super) fn declarations(declarations: &[Declaration]) -> Vec<String> {
    declarations.iter().map(|it| format!("{} {}", mark(it.change), on_one_line(&it.name))).collect()
}

pub(super) fn guesses(guesses: &[Guess]) -> Vec<String> {
    guesses.iter().map(|guess| format!("? {}: {}", names(&guess.machines), on_one_line(&guess.what))).collect()
}

/// Its title comes first.
pub(super) fn lines(difference: &Difference) -> Vec<String> {
    let fate = match (difference.part, difference.change) {
        (Part::Guest, FileChange::Added) => ": create",
        (Part::Guest, FileChange::Removed) => ": destroy",
        (Part::State, FileChange::Removed) => ": no longer managed, and left as it is",
        _ => "",
    };
    let mut lines = vec![format!("{} {}{fate}", mark(difference.change), on_one_line(&difference.title))];
    lines.extend(difference.fields.iter().flat_map(field));
    for file in &difference.files {
        let path = on_one_line(&file.path);
        let is_named_in_title = difference.files.len() == 1 && difference.title.trim_end_matches(')').ends_with(&path);
        lines.extend((!is_named_in_title).then(|| format!("{}   file {path}", mark(file.change))));
        for line in file.diff.iter().flat_map(|diff| diff.split_terminator('\n')) {
            lines.push(match line.split_at_checked(1) {
                Some((sign @ ("+" | "-" | " "), rest)) => format!("{sign}     {rest}"),
                _ => format!("      {line}"),
            });
        }
    }
    lines
}

fn field(FieldChange { field, from, to, impact }: &FieldChange) -> Vec<String> {
    let remark = match impact {
        Some(Impact::NeedsRebuild) => "  (needs a rebuild)",
        Some(Impact::Destructive) => "  (erased)",
        _ => "",
    };
    let mut lines = Vec::new();
    for (sign, value) in [('-', from), ('+', to)] {
        let Some(value) = value else { continue };
        let text = format!("{}: {}", on_one_line(field), value.replace('\n', "\n  "));
        lines.extend(text.trim_end().split('\n').map(|line| format!("{sign}   {line}")));
    }
    lines.last_mut().into_iter().for_each(|last| last.push_str(remark));
    lines
}
