//! Hides secrets in what a machine has said.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;

use super::Registry;
use crate::api::Outcome;
use crate::revisions::Revision;
use crate::secrets::{CUT_MARK, mask_cut_words};

impl Registry {
    /// A secret that a message has cut short is masked only if the machine was given it. Whoever controls the machine
    /// could otherwise find another's secret a character at a time, by echoing guesses.
    pub fn mask(&self, id: &NodeId, revision: &Revision, outcome: &mut Outcome) {
        outcome.mask(&revision.vault);
        if revision.vault.is_empty() || !has_cut_text(outcome) {
            return;
        }
        match revision.compiler.pillar(&self.subject(id, revision, self.claimed_grains(id))) {
            Ok(pillar) => outcome.mask(&revision.vault.known_from(&pillar.to_json())),
            // The mistake may quote any secret that the pillar had opened, or a guess at one.
            Err(_) => {
                if let Outcome::Mistakes(mistakes) = outcome {
                    mistakes.iter_mut().flat_map(Diagnostic::texts_mut).for_each(mask_cut_words);
                }
            }
        }
    }
}

fn has_cut_text(outcome: &Outcome) -> bool {
    let is_cut = |text: &String| text.contains(CUT_MARK);
    let Outcome::States(results) = outcome else { return serde_json::to_string(outcome).is_ok_and(|it| is_cut(&it)) };
    results.iter().any(|result| {
        [&result.id, &result.name, &result.comment].into_iter().chain(&result.warnings).any(is_cut)
            || result.changes.values().any(|change| is_cut(&change.to_string()))
    })
}
