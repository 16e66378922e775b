//! The search on the fleet's page, in which words and the terms of a target combine.

use fleetd_shared::names::NodeId;
use fleetd_shared::text::is_glob;
use fleetd_sls::target::{Pattern, Target};

use super::fleet_status::FleetStatus;
use super::frame::PageContext;
use crate::api::MachineStatus;
use crate::api::words::word;
use crate::error::Result;
use crate::registry::Registry;
use crate::search::Word;

/// Put before a word, so that the parser of targets carries it along as a name. No machine's name has it.
const WORD_MARK: char = '~';
const OPERATORS: [&str; 3] = ["and", "or", "not"];
/// Further ones are ignored, so that a search stays cheap.
const TOKENS: usize = 60;

pub(super) fn search<'a>(
    context: &PageContext,
    status: &'a FleetStatus,
    typed: &str,
) -> Result<Vec<&'a MachineStatus>> {
    if typed.trim().is_empty() {
        return Ok(status.machines.iter().collect());
    }
    let registry = &context.server.registry;
    let target = registry.parse_search(&as_target(typed), context.caller().role)?;
    let is_found =
        |machine: &&MachineStatus| matches(registry, &target, &machine.id, &searchable_text(status, machine));
    Ok(status.machines.iter().filter(is_found).collect())
}

/// Marks each word, and puts `and` between neighbours that have no operator.
fn as_target(typed: &str) -> String {
    let tokens: Vec<&str> = typed.split_whitespace().take(TOKENS).collect();
    let mut parts = Vec::new();
    let mut follows_term = false;
    for token in &tokens {
        let inner = token.trim_start_matches('(');
        let brackets = &token[..token.len() - inner.len()];
        let is_operator = OPERATORS.contains(&inner) && tokens.len() > 1;
        let is_only_brackets = inner.chars().all(|c| c == ')');
        if follows_term && (!brackets.is_empty() || !(is_operator || is_only_brackets)) {
            parts.push("and".into());
        }
        let is_word = !is_operator && !is_only_brackets && !inner.contains('@') && !is_glob(inner);
        parts.push(if is_word { format!("{brackets}{WORD_MARK}{inner}") } else { (*token).into() });
        follows_term = !is_operator && !inner.is_empty();
    }
    parts.join(" ")
}

fn matches(registry: &Registry, target: &Target, id: &NodeId, text: &str) -> bool {
    match target {
        Target::All(terms) => terms.iter().all(|term| matches(registry, term, id, text)),
        Target::Any(terms) => terms.iter().any(|term| matches(registry, term, id, text)),
        Target::Not(term) => !matches(registry, term, id, text),
        Target::Id(Pattern::Glob(name)) if name.starts_with(WORD_MARK) => Word::new(&name[1..]).is_in(text),
        term => !registry.select([id.clone()], term, None).is_empty(),
    }
}

/// It has nothing that is hidden from a viewer, so that no search confirms a guess.
fn searchable_text(status: &FleetStatus, machine: &MachineStatus) -> String {
    let mut words = vec![machine.id.to_string(), word(&machine.stage)];
    words.extend(machine.address.map(|address| address.to_string()));
    words.extend(machine.tags.iter().cloned());
    if let Some(vm) = &machine.vm {
        words.push(vm.site.clone());
        words.extend(vm.node.clone());
    }
    let services = status.member(machine).into_iter().flat_map(|member| &member.services);
    words.extend(services.map(|service| service.name.clone()));
    words.join(" ").to_lowercase()
}

#[cfg(test)]
mod tests {
    #[test]
    fn words_and_terms_become_one_target() {
        for (typed, target) in [
            ("nginx G@os:Debian", "~nginx and G@os:Debian"),
            ("nginx and not \"prod\"", "~nginx and not ~\"prod\""),
            ("db (web-* or edge) 02", "~db and (web-* or ~edge) and ~02"),
            ("a ( b or c ) (not d)", "~a and ( ~b or ~c ) and (not ~d)"),
            ("or", "~or"),
        ] {
            assert_eq!(super::as_target(typed), target);
        }
    }
}
