//! Compiles for one machine, and serves a run with its files and templates while it executes.

use std::sync::Arc;

use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::signatures::MINE_GET;
use fleetd_shared::state::{Returned, StateRun};
use fleetd_shared::wire::{Json, Reply, Request, WireError};
use fleetd_shared::yaml::Node;
use fleetd_sls::{Answers, Body, Compiled, Selection, Stop, Subject};
use fleetd_store::StoreError;

use super::attempt::{self, Attempt};
use super::exchange::{self, Exchange, Halt, Results};
use super::{Jobs, Query, Run};
use crate::links::Link;
use crate::revisions::Revision;

impl Jobs {
    /// With `keep`, the agent keeps the run for a boot without the server.
    pub(super) async fn execute(
        &self,
        link: &Link,
        revision: &Arc<Revision>,
        wanted: &Run,
        keep: bool,
        attempt: Option<&Arc<Attempt>>,
        results: &mut Results,
    ) -> Result<(), Halt> {
        let mut exchange = Exchange::open(link, attempt, &Request::BeginRun).await?;
        let grains = match exchange.next().await? {
            Reply::Ready { grains } => grains,
            // The agent has had this job from another server, so its results are to be collected.
            Reply::Result(_) | Reply::Finished(_) | Reply::Interrupted(_) if attempt.is_some() => {
                return Err(Halt::Lost);
            }
            _ => return Err(WireError::Unexpected.into()),
        };
        let mut subject = self.registry.subject(&link.id, revision, self.links.take_grains(link, &grains).await?);
        subject.pillar.extend(wanted.pillar.as_ref().map(as_node));
        subject.occasion.test = wanted.test;
        let mut compiled =
            attempt::unless_ended(attempt, self.compile(link, revision, subject, wanted.selection.clone())).await??;
        let states = std::mem::take(&mut compiled.states);
        let groups = std::mem::take(&mut compiled.groups);
        let run = StateRun { states, groups, test: wanted.test, full: wanted.is_full(), keep };
        let request = Request::Run(Json::new(&self.fit_for_agent(link, run)?));
        exchange.say(&request).await?;
        drop(request);

        loop {
            match exchange.next().await? {
                Reply::Need(digest) => self.send_file(&mut exchange, compiled.body(digest), digest).await?,
                Reply::Render(ticket) => {
                    let render = move |compiled: &mut Compiled, answers: &Answers| {
                        compiled.render_deferred(ticket as usize, answers)
                    };
                    let rendered;
                    (compiled, rendered) = self.with_host(link, revision, compiled, render).await?;
                    let first_mistake =
                        |mistakes: Vec<_>| mistakes.first().map(Diagnostic::one_line).unwrap_or_default();
                    exchange.say(&Request::Rendered(rendered.map_err(first_mistake))).await?;
                }
                Reply::Result(result) => {
                    let result = results.add(&result)?;
                    attempt.iter().for_each(|attempt| attempt.pass_state(result));
                }
                Reply::Finished(services) => {
                    // The link gets the same report, and waits for the store with it.
                    let taken = self.links.take_services(link, &services).await;
                    return Ok(taken.or_else(|error| if error.is::<StoreError>() { Ok(()) } else { Err(error) })?);
                }
                Reply::Interrupted(interruption) => return Err(Halt::Interrupted(interruption.open()?)),
                _ => return Err(WireError::Unexpected.into()),
            }
        }
    }

    fn fit_for_agent(&self, link: &Link, run: StateRun) -> Result<StateRun, Halt> {
        if self.registry.agent_level(&link.id).has_requisite_groups() {
            return Ok(run);
        }
        let too_old = || Halt::Error("its agent is too old for so many requisites; run `fleetd upgrade-agents`".into());
        run.without_groups().ok_or_else(too_old)
    }

    async fn send_file(&self, exchange: &mut Exchange, body: Option<&Body>, digest: Digest) -> Result<(), Halt> {
        let refusal = match body {
            None => "no state of this run names that file".into(),
            Some(Body::Rendered(bytes)) => return exchange.send_file(bytes.len() as u64, &bytes[..]).await,
            Some(Body::File(path)) => {
                match self.store.files.open(digest).await.and_then(|file| Ok((file.metadata()?.len(), file))) {
                    Ok((size, file)) => return exchange.send_file(size, tokio::fs::File::from_std(file)).await,
                    // A built-in formula's file is no blob.
                    Err(error) => match fleetd_sls::built_in(path).filter(|text| Digest::of(text) == digest) {
                        Some(text) => return exchange.send_file(text.len() as u64, text.as_bytes()).await,
                        None => format!("the server cannot read {path}: {error}"),
                    },
                }
            }
        };
        exchange.say(&Request::File(Err(refusal))).await
    }

    pub(super) async fn show(
        &self,
        link: &Link,
        revision: &Arc<Revision>,
        query: Query,
        pillar: Option<&JsonMap>,
    ) -> Result<serde_json::Value, Halt> {
        let mut subject = self.registry.subject(&link.id, revision, self.registry.claimed_grains(&link.id));
        subject.pillar.extend(pillar.map(as_node));
        let answer = |(revision, subject, query): &mut (Arc<Revision>, Subject, Query), answers: &Answers| {
            query.answer(&revision.compiler, subject, answers)
        };
        self.with_host(link, revision, (revision.clone(), subject, query), answer).await?.1.map_err(Halt::Mistakes)
    }

    async fn compile(
        &self,
        link: &Link,
        revision: &Arc<Revision>,
        subject: Subject,
        selection: Selection,
    ) -> Result<Compiled, Halt> {
        let compile = |(revision, subject, selection): &mut (Arc<Revision>, Subject, Selection), answers: &Answers| {
            revision.compiler.compile(subject, selection, answers)
        };
        let (_, compiled) = self.with_host(link, revision, (revision.clone(), subject, selection), compile).await?;
        compiled.map_err(Halt::Mistakes)
    }

    /// Renders off the runtime. At each question for the host it stops, asks, and starts again: no thread waits.
    async fn with_host<S: Send + 'static, T: Send + 'static>(
        &self,
        link: &Link,
        revision: &Arc<Revision>,
        mut state: S,
        render: impl Fn(&mut S, &Answers) -> Result<T, Stop> + Copy + Send + 'static,
    ) -> Result<(S, Result<T, Vec<Diagnostic>>), Halt> {
        let mut answers = Answers::default();
        loop {
            let slot = self.compiling.acquire().await;
            let rendered;
            let rendering = tokio::task::spawn_blocking(move || (render(&mut state, &answers), state, answers));
            (rendered, state, answers) =
                rendering.await.map_err(|bug| Halt::Error(format!("the compiler hit a bug: {bug}")))?;
            drop(slot);
            match rendered {
                Ok(value) => return Ok((state, Ok(value))),
                Err(Stop::Failed(mistakes)) => return Ok((state, Err(mistakes))),
                Err(Stop::Ask(call, _)) => {
                    let returned = match call.function == MINE_GET.name {
                        true => self
                            .read_mine(&link.id, revision, &call)
                            .map_or_else(|problem| Returned::Error(problem.to_string()), Returned::Value),
                        false => exchange::call(link, None, &call).await?,
                    };
                    answers.add(*call, returned);
                }
            }
        }
    }
}

fn as_node(pillar: &JsonMap) -> Node {
    Node::from_json(&pillar.clone().into())
}
