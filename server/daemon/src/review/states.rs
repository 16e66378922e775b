//! How one machine's compiled states differ between two revisions.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use fleetd_provision::plan::FieldChange;
use fleetd_shared::state::{RequisiteKind, State, scalar_text};
use fleetd_shared::text::json_name;
use fleetd_shared::units::Mode;
use fleetd_sls::{Compiled, Written, files_of};
use serde_json::Value;

use super::texts::{Diffs, File, unified_diff};
use crate::api::{Difference, FileChange, FileDiff, Part};

/// Further files of one state are shown by their hashes.
const DIFFS_OF_ONE_STATE: usize = 100;

/// A state, among those of its revision.
#[derive(Clone, Copy)]
struct Placed<'a> {
    state: &'a State,
    all: &'a Compiled,
    /// A description of each of `all.groups`.
    groups: &'a [String],
}

pub(super) fn differences(old: Option<&Compiled>, new: &Compiled, diffs: &mut Diffs) -> Vec<Difference> {
    let (old_groups, new_groups) = (old.map(describe_groups).unwrap_or_default(), describe_groups(new));
    let old_states = old.map_or(&[][..], |old| &old.states);
    let in_old = |index: usize| old.map(|all| Placed { state: &all.states[index], all, groups: &old_groups });
    let partners = partners(old_states, &new.states);

    let mut differences = Vec::new();
    for (state, partner) in new.states.iter().zip(&partners) {
        let placed = Placed { state, all: new, groups: &new_groups };
        differences.extend(compare(partner.and_then(in_old), Some(placed), diffs));
    }
    let kept: Vec<usize> = partners.into_iter().flatten().collect();
    let kept_as_before: BTreeSet<usize> = kept.iter().copied().collect();
    for index in (0..old_states.len()).filter(|index| !kept_as_before.contains(index)) {
        differences.extend(compare(in_old(index), None, diffs));
    }
    if !kept.is_sorted() {
        let line = |index: &usize| title(&old_states[*index]) + "\n";
        let diff = unified_diff(
            &String::from_iter(kept_as_before.iter().map(line)),
            &String::from_iter(kept.iter().map(line)),
        );
        let files = vec![FileDiff { path: String::new(), change: FileChange::Changed, diff: Some(diff) }];
        let title = "the order of the states".into();
        differences.push(Difference {
            part: Part::Order,
            change: FileChange::Changed,
            title,
            fields: Vec::new(),
            files,
        });
    }
    differences
}

/// For each new state, the index of the old one that it follows on from. With `names`, several have one ID.
fn partners(old: &[State], new: &[State]) -> Vec<Option<usize>> {
    let mut by_name = HashMap::new();
    for (index, state) in old.iter().enumerate().rev() {
        by_name.insert((&state.id, &state.function, &state.name), index);
    }
    let mut partners: Vec<_> = new.iter().map(|it| by_name.remove(&(&it.id, &it.function, &it.name))).collect();

    let mut by_id: HashMap<_, VecDeque<usize>> = HashMap::new();
    for index in BTreeSet::from_iter(by_name.into_values()) {
        by_id.entry((&old[index].id, &old[index].function)).or_default().push_back(index);
    }
    for (state, partner) in new.iter().zip(&mut partners).filter(|(_, partner)| partner.is_none()) {
        *partner = by_id.get_mut(&(&state.id, &state.function)).and_then(VecDeque::pop_front);
    }
    partners
}

fn describe_groups(compiled: &Compiled) -> Vec<String> {
    let describe = |members: &Vec<usize>| {
        let files: BTreeSet<&str> = members.iter().map(|index| compiled.states[*index].sls.as_str()).collect();
        format!("{} states of {}", members.len(), Vec::from_iter(files).join(" and "))
    };
    compiled.groups.iter().map(describe).collect()
}

fn title(state: &State) -> String {
    match state.name == state.id {
        true => format!("{} {}", state.function, state.id),
        false => format!("{} {} ({})", state.function, state.id, state.name),
    }
}

fn compare<'a>(old: Option<Placed<'a>>, new: Option<Placed<'a>>, diffs: &mut Diffs) -> Option<Difference> {
    let title = || Some(title(new.or(old)?.state));
    let Some(new) = new else {
        // Nothing undoes what it did, so its arguments and files say nothing about the machine.
        let (fields, files) = (Vec::new(), Vec::new());
        return Some(Difference { part: Part::State, change: FileChange::Removed, title: title()?, fields, files });
    };
    let mut fields = Vec::new();
    if old.is_none_or(|old| !old.has_settings_of(new)) {
        let (before, after) = (old.map(Placed::settings).unwrap_or_default(), new.settings());
        for field in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
            let (from, to) = (before.get(field).cloned(), after.get(field).cloned());
            if from != to && (old.is_some() || field != "name") {
                fields.push(FieldChange { field: field.clone(), from, to, impact: None });
            }
        }
    }
    let files = compare_files(old, new, diffs, &mut fields);
    if old.is_some() && fields.is_empty() && files.is_empty() {
        return None;
    }
    let change = if old.is_some() { FileChange::Changed } else { FileChange::Added };
    Some(Difference { part: Part::State, change, title: title()?, fields, files })
}

/// One that cannot be shown as a diff is added to `fields`.
fn compare_files(
    old: Option<Placed<'_>>,
    new: Placed<'_>,
    diffs: &mut Diffs,
    fields: &mut Vec<FieldChange>,
) -> Vec<FileDiff> {
    let (before, after) = (old.map(Placed::files).unwrap_or_default(), new.files());
    let mut files = Vec::new();
    for path in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        let from = before.get(path).zip(old).map(|(written, old)| File { written, compiled: old.all });
        let to = after.get(path).map(|written| File { written, compiled: new.all });
        let change = match (&from, &to) {
            (Some(from), Some(to)) if from.content() == to.content() => continue,
            (Some(_), Some(_)) => FileChange::Changed,
            (Some(_), None) => FileChange::Removed,
            (None, _) => FileChange::Added,
        };
        let diff = if files.len() < DIFFS_OF_ONE_STATE { diffs.between(from.as_ref(), to.as_ref()) } else { None };
        match diff {
            Some(diff) => files.push(FileDiff { path: path.clone(), change, diff: Some(diff) }),
            None => {
                let [from, to] = [from, to].map(|file| file.map(|file| file.describe()));
                fields.push(FieldChange { field: path.clone(), from, to, impact: None });
            }
        }
    }
    files
}

impl<'a> Placed<'a> {
    /// Most states do not change, and this says so without making any text.
    fn has_settings_of(self, other: Self) -> bool {
        let (this, that) = (self.state, other.state);
        (&this.name, &this.arguments, &this.folders, &this.modes)
            == (&that.name, &that.arguments, &that.folders, &that.modes)
            && self.requisites().eq(other.requisites())
    }

    /// Each with the function and the ID of what it names.
    fn requisites(self) -> impl Iterator<Item = (RequisiteKind, &'a str, &'a str)> {
        let single = self.state.requisites.iter().map(move |requisite| {
            let named = &self.all.states[requisite.state];
            (requisite.kind, named.function.as_str(), named.id.as_str())
        });
        single.chain(self.state.group_requisites.iter().map(move |it| (it.kind, "all", self.groups[it.group].as_str())))
    }

    /// All that the state says, apart from its files.
    fn settings(self) -> BTreeMap<String, String> {
        let State { name, arguments, folders, modes, source, .. } = self.state;
        let has_contents_as_file = source.is_none() && self.files().contains_key(name);
        let mut settings = BTreeMap::from([("name".to_owned(), name.clone())]);
        for (name, value) in arguments.iter().filter(|(name, _)| !has_contents_as_file || *name != "contents") {
            settings.extend(argument_text(name, value).map(|text| (name.clone(), text)));
        }
        let mut requisites: BTreeMap<RequisiteKind, BTreeSet<String>> = BTreeMap::new();
        for (kind, function, id) in self.requisites() {
            requisites.entry(kind).or_default().insert(format!("{function} {id}"));
        }
        settings
            .extend(requisites.into_iter().map(|(kind, named)| (json_name(kind), Vec::from_iter(named).join(", "))));
        settings.extend((!folders.is_empty()).then(|| ("folders".into(), folders.join(", "))));
        for (path, mode) in modes {
            settings.insert(format!("kept mode {path}").trim_end().into(), Mode(*mode).to_string());
        }
        settings
    }

    fn files(self) -> BTreeMap<String, Written> {
        files_of(self.state).into_iter().collect()
    }
}

/// The compiler makes a list of each `source`, and gives a template in `contents` one that names nothing.
fn argument_text(name: &str, value: &Value) -> Option<String> {
    match value {
        Value::Array(items) if name == "source" && items.len() == 1 => scalar_text(&items[0]),
        _ if name == "source" && value == "salt://" => None,
        _ => Some(scalar_text(value).unwrap_or_else(|| value.to_string())),
    }
}
