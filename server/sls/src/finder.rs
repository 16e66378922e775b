//! Finds the states that a requisite names.

use std::collections::HashMap;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::text::{closest, glob_matches, is_glob};
use fleetd_shared::yaml::{Kind, Node};

use crate::declaration::Declaration;

pub(crate) struct Finder<'a> {
    states: &'a [Declaration],
    by_id_or_name: HashMap<&'a str, Vec<usize>>,
}

impl<'a> Finder<'a> {
    pub fn new(states: &'a [Declaration]) -> Self {
        let mut by_id_or_name: HashMap<&str, Vec<usize>> = HashMap::new();
        for (index, state) in states.iter().enumerate() {
            let listed = state.argument("names").map_or(&[][..], Node::items).iter().filter_map(Node::as_text);
            for key in listed.chain([state.name.as_str()]).filter(|name| *name != state.id).chain([state.id.as_str()]) {
                by_id_or_name.entry(key).or_default().push(index);
            }
        }
        Self { states, by_id_or_name }
    }

    /// For the `_in` forms, where an ID beats a name, and `sls:` does not reach into includes.
    pub fn find_declared(&self, item: &Node, asking: usize) -> Result<Vec<usize>, Diagnostic> {
        let (module, wanted) = target_of(item)?;
        let mut found = self.find(item, asking)?;
        let is_exact = |index: &usize| {
            *wanted == *if module == "sls" { &self.states[*index].sls } else { &self.states[*index].id }
        };
        if found.iter().any(is_exact) || (module == "sls" && !is_glob(wanted)) {
            found.retain(is_exact);
        }
        Ok(found)
    }

    /// A pattern never matches the state that asks.
    pub fn find(&self, item: &Node, asking: usize) -> Result<Vec<usize>, Diagnostic> {
        let (module, wanted) = target_of(item)?;
        let in_module = |index: &usize| module == "id" || self.states[*index].module == module;
        let others = || (0..self.states.len()).filter(|index| *index != asking);
        let exact = self.by_id_or_name.get(wanted).map_or(&[][..], Vec::as_slice);
        let in_file =
            |state: &Declaration| state.included_from.iter().chain([&state.sls]).any(|sls| glob_matches(wanted, sls));
        let mut found: Vec<usize> = match module {
            "sls" => others().filter(|index| in_file(&self.states[*index])).collect(),
            _ => exact.iter().copied().filter(in_module).collect(),
        };
        if found.is_empty() && is_glob(wanted) {
            let matches = |state: &Declaration| glob_matches(wanted, &state.id) || glob_matches(wanted, &state.name);
            found = others().filter(in_module).filter(|index| matches(&self.states[*index])).collect();
        }
        if !found.is_empty() || wanted.is_empty() || (module == "sls" && is_glob(wanted)) {
            return Ok(found);
        }
        let near =
            closest(wanted, self.states.iter().map(|state| if module == "sls" { &state.sls } else { &state.id }));
        let hint = match (exact.first(), near) {
            (Some(other), _) => format!("did you mean `{}: {wanted}`?", self.states[*other].module),
            (None, Some(near)) => format!("did you mean `{near}`?"),
            (None, None) => "declare that state, or `include` the file that does".into(),
        };
        Err(item.error(format!("no state matches the requisite `{module}: {wanted}`")).hint(hint))
    }
}

/// Reads `module: id-or-name`, `sls: name` or a bare ID.
fn target_of(item: &Node) -> Result<(&str, &str), Diagnostic> {
    match &item.kind {
        Kind::Map(entries) if entries.len() == 1 => {
            let (module, wanted) = &entries[0];
            Ok((
                module.text()?.split('.').next().unwrap_or_default(),
                wanted.text().map(|_| wanted.as_text().unwrap_or_default())?,
            ))
        }
        Kind::Map(_) => Err(item.error("a requisite names one state").hint("start each with `- `")),
        _ => Ok(("id", item.text()?)),
    }
}
