//! A question about a machine that is offline is answered from what is stored, and the answer says so.

use std::collections::BTreeSet;
use std::sync::Arc;

use fleetd_shared::job;
use fleetd_shared::names::NodeId;
use fleetd_shared::signatures::MINE_GET;
use fleetd_shared::state::Returned;
use fleetd_shared::yaml::Node;
use fleetd_sls::Stop;
use futures_util::{Stream, StreamExt, stream};

use super::Calls;
use crate::api::{CallEvent, Outcome, Scope};
use crate::jobs::{Job, Query, Work};
use crate::review::Guesser;
use crate::revisions::Revision;

const ANSWERED_AT_ONCE: usize = 8;

/// What `state.show_sls` and its like ask.
struct Question {
    query: Query,
    pillar: Option<Node>,
    working_copy: Option<Arc<Revision>>,
    scope: Option<Scope>,
}

impl Calls {
    /// Every target ends with one `Returned`.
    pub(super) fn answers(self: Arc<Self>, job: Job, targets: Vec<NodeId>) -> impl Stream<Item = CallEvent> {
        let question = match &job.spec.work {
            Work::Show(query, pillar) => Some(Arc::new(Question {
                query: query.clone(),
                pillar: pillar.clone().map(|pillar| Node::from_json(&pillar.into())),
                working_copy: job.working_copy.clone(),
                scope: job.spec.scope.clone(),
            })),
            _ => None,
        };
        let (mut stored, mut asked) = (Vec::new(), Vec::new());
        for id in targets {
            match &question {
                Some(question) if self.links.reach(&id).is_none() && self.registry.facts.get(&id).is_some() => {
                    stored.push((id, question.clone()));
                }
                _ => asked.push(id),
            }
        }
        let of_machines =
            self.jobs.clone().dispatch(job, asked).map(|(id, outcome)| CallEvent::Returned { id, outcome });
        let of_store = stream::iter(stored).map(move |(id, question)| self.clone().events_from_store(id, question));
        stream::select(of_machines, of_store.buffered(ANSWERED_AT_ONCE).flat_map(stream::iter))
    }

    async fn events_from_store(self: Arc<Self>, id: NodeId, question: Arc<Question>) -> [CallEvent; 2] {
        let _slot = self.jobs.compiling.acquire().await;
        let (calls, machine) = (self.clone(), id.clone());
        let answered = tokio::task::spawn_blocking(move || calls.answer_from_store(&machine, &question)).await;
        let (outcome, text) =
            answered.unwrap_or_else(|bug| (Outcome::Error(format!("the compiler hit a bug: {bug}")), String::new()));
        [CallEvent::Output { id: id.clone(), stream: job::Stream::Notice, text }, CallEvent::Returned { id, outcome }]
    }

    /// With the notice that goes before it.
    fn answer_from_store(&self, id: &NodeId, question: &Question) -> (Outcome, String) {
        let own = self.registry.revisions.of_or_empty(id);
        let published = question.scope.as_ref().map_or(own.clone(), |scope| own.read_by(scope));
        let revision = question.working_copy.as_ref().unwrap_or(&published);
        let mut subject = self.registry.subject(id, revision, self.registry.claimed_grains(id));
        subject.pillar.extend(question.pillar.clone());

        let (mut answers, mut guesses) = (fleetd_sls::Answers::default(), BTreeSet::new());
        let mut outcome = loop {
            match question.query.answer(&revision.compiler, &subject, &answers) {
                Ok(value) => break Outcome::Value { value, success: true },
                Err(Stop::Failed(mistakes)) => break Outcome::Mistakes(mistakes),
                Err(Stop::Ask(call, _)) if call.function == MINE_GET.name => {
                    let read = self.jobs.read_mine(id, revision, &call);
                    answers.add(*call, read.map_or_else(|problem| Returned::Error(problem.into()), Returned::Value));
                }
                Err(Stop::Ask(call, at)) => {
                    let answer = Guesser { revision, subject: &subject }.guess(&call, &at, &mut guesses);
                    answers.add(*call, answer);
                }
            }
        };
        self.registry.mask(id, revision, &mut outcome);
        self.registry.mask(id, &own, &mut outcome);
        let start = "it is offline, so this is from the grains that it last reported\n".to_owned();
        (outcome, guesses.iter().fold(start, |notice, guess| format!("{notice}  {guess}\n")))
    }
}
