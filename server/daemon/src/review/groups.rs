//! Shows each difference once, with the machines that have it.
//!
//! Two machines also have the same difference if it differs only in their own names. Marks then stand for the names,
//! and putting a machine's names back gives exactly its own difference.

use std::cmp::Reverse;

use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use indexmap::IndexMap;

use crate::api::{Difference, SharedDifferences};

const ID: &str = SharedDifferences::ID;
const HOST: &str = SharedDifferences::HOST;
/// What a difference costs besides its texts, and each of those besides its bytes.
const OVERHEAD: usize = 32;

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Marked {
    difference: Difference,
    has_own_names: bool,
}

impl Marked {
    pub fn new(mut difference: Difference, id: &NodeId) -> Self {
        let mut has_own_names = false;
        if !difference.texts_mut().any(|text| text.contains('‹')) {
            for text in difference.texts_mut() {
                has_own_names |= replace_word(text, id.as_str(), ID);
                has_own_names |= id.host() != id.as_str() && replace_word(text, id.host(), HOST);
            }
        }
        Self { difference, has_own_names }
    }

    fn restored(mut self, id: &NodeId) -> Self {
        if self.has_own_names {
            self.difference.texts_mut().for_each(|text| *text = text.replace(ID, id.as_str()).replace(HOST, id.host()));
        }
        Self { has_own_names: false, ..self }
    }
}

/// Only where it stands alone, as `db` does not in `mariadb`. Says whether it was there.
fn replace_word(text: &mut String, word: &str, mark: &str) -> bool {
    let (mut replaced, mut copied) = (String::new(), 0);
    for (start, _) in text.match_indices(word) {
        let is_part = |c: char| c.is_alphanumeric() || c == '‹' || c == '›';
        if !text[..start].ends_with(is_part) && !text[start + word.len()..].starts_with(is_part) {
            replaced.extend([&text[copied..start], mark]);
            copied = start + word.len();
        }
    }
    if copied > 0 {
        *text = replaced + &text[copied..];
    }
    copied > 0
}

#[derive(Default)]
pub(super) struct Groups {
    machines: IndexMap<Marked, Vec<NodeId>>,
    size: usize,
    pub left_out: usize,
}

impl Groups {
    /// Machines come in the order of their names.
    pub fn add(&mut self, id: &NodeId, mut marked: Marked) {
        if let Some(machines) = self.machines.get_mut(&marked) {
            return machines.extend((machines.last() != Some(id)).then(|| id.clone()));
        }
        let size = OVERHEAD + marked.difference.texts_mut().map(|text| text.len() + OVERHEAD).sum::<usize>();
        if self.size + size > limits::OFFLINE_DIFFERENCES {
            self.left_out += 1;
            return;
        }
        self.size += size;
        self.machines.insert(marked, vec![id.clone()]);
    }

    /// Those that lose data come first, and then those of the most machines.
    pub fn finish(self) -> Vec<SharedDifferences> {
        // What only one machine has is shown with its name. That may be a word which the others have too.
        let mut merged: IndexMap<Marked, Vec<NodeId>> = IndexMap::new();
        for (marked, machines) in self.machines {
            let marked = if let [only] = &machines[..] { marked.restored(only) } else { marked };
            merged.entry(marked).or_default().extend(machines);
        }
        let mut by_machines: IndexMap<Vec<NodeId>, Vec<Marked>> = IndexMap::new();
        for (marked, mut machines) in merged {
            machines.sort();
            by_machines.entry(machines).or_default().push(marked);
        }
        let group = |(machines, all): (Vec<NodeId>, Vec<Marked>)| SharedDifferences {
            machines,
            has_own_names: all.iter().any(|marked| marked.has_own_names),
            differences: all.into_iter().map(|marked| marked.difference).collect(),
        };
        let mut groups: Vec<SharedDifferences> = by_machines.into_iter().map(group).collect();
        groups.sort_by_key(|it| Reverse((it.differences.iter().any(Difference::loses_data), it.machines.len())));
        groups
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{FileChange, Part};

    fn grouped(titles: &[(&str, &str)]) -> (Vec<String>, usize) {
        let mut groups = Groups::default();
        for (id, title) in titles {
            let (id, title, fields, files) = (id.parse().unwrap(), title.to_string(), Vec::new(), Vec::new());
            groups.add(
                &id,
                Marked::new(Difference { part: Part::State, change: FileChange::Added, title, fields, files }, &id),
            );
        }
        let left_out = groups.left_out;
        let shown = |group: SharedDifferences| {
            let machines = Vec::from_iter(group.machines.iter().map(NodeId::as_str)).join("+");
            format!("{machines}: {:.40}", Vec::from_iter(group.differences.into_iter().map(|it| it.title)).join(", "))
        };
        (groups.finish().into_iter().map(shown).collect(), left_out)
    }

    #[test]
    fn machines_share_what_differs_only_in_their_own_names() {
        let (shown, _) = grouped(&[("a.lab", "a.lab is a"), ("b.lab", "b.lab is b"), ("c.lab", "c.lab is a")]);
        assert_eq!(shown, ["a.lab+b.lab: ‹id› is ‹host›", "c.lab: c.lab is a"]);
    }

    #[test]
    fn a_name_that_is_there_by_chance_and_a_mark_that_a_file_has_mislead_nobody() {
        assert_eq!(grouped(&[("db", "mariadb db"), ("web", "mariadb db")]).0, ["db+web: mariadb db"]);
        assert_eq!(grouped(&[("a", "‹id›"), ("b", "b")]).0, ["a: ‹id›", "b: b"]);
    }

    #[test]
    fn what_is_past_the_limit_is_counted() {
        let large = "x".repeat(limits::OFFLINE_DIFFERENCES);
        assert_eq!(grouped(&[("a", &large), ("b", "small")]), (vec!["b: small".to_owned()], 1));
    }
}
