//! Answers a template's question in place of a machine that is not asked.

use std::collections::BTreeSet;

use fleetd_shared::diagnostic::{Diagnostic, Location};
use fleetd_shared::state::{Call, Returned};
use fleetd_sls::{Answers, Stop, Subject};

use crate::check::made_up_answer;
use crate::revisions::Revision;

pub(crate) struct Guesser<'a> {
    pub revision: &'a Revision,
    pub subject: &'a Subject,
}

impl Guesser<'_> {
    /// Notes it among the `guesses`. The call's arguments are left out, since they may hold a secret.
    pub fn guess(&self, call: &Call, at: &Location, guesses: &mut BTreeSet<String>) -> Returned {
        let answer = made_up_answer(self.revision, self.subject, call);
        if let Returned::Value(value) = &answer {
            let value = value.to_string();
            // An address differs from one machine to the next, and the guess is still the same one.
            let is_address = call.function.starts_with("network.") || call.function.starts_with("dnsutil.");
            let shown = if is_address { "a likely answer" } else { &value };
            guesses.insert(format!("{at}: {} was not called, and {shown} stands in", call.function));
        }
        answer
    }

    /// Renders again until no question is left.
    pub(super) fn render<T>(
        &self,
        answers: &mut Answers,
        guesses: &mut BTreeSet<String>,
        mut render: impl FnMut(&Answers) -> Result<T, Stop>,
    ) -> Result<T, Vec<Diagnostic>> {
        loop {
            match render(answers) {
                Ok(rendered) => return Ok(rendered),
                Err(Stop::Failed(mistakes)) => return Err(mistakes),
                Err(Stop::Ask(call, at)) => {
                    let answer = self.guess(&call, &at, guesses);
                    answers.add(*call, answer);
                }
            }
        }
    }
}
