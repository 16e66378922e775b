//! One state run on one machine: wait for its turn, compile, and serve it while it executes.

use std::sync::Arc;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::signatures::MINE_GET;
use fleetd_shared::state::{Returned, StateResult, StateRun};
use fleetd_shared::sync::lock;
use fleetd_shared::wire::{Json, Reply, Request, WireError};
use fleetd_sls::{Answers, Body, Compiled, Selection, Stop, Subject};
use fleetd_store::StoreError;

use super::attempt::{self, Attempt};
use super::exchange::{self, Exchange, Halt, Results};
use super::{Query, Run, convergence, mine};
use crate::api::Outcome;
use crate::links::{self, Link};
use crate::revision::Revision;
use crate::server::Server;

/// A full, real run of the machine's own revision is recorded as its last run.
pub(super) async fn run(
    server: &Server,
    link: &Link,
    working_copy: Option<Arc<Revision>>,
    wanted: Run,
    attempt: Option<&Arc<Attempt>>,
) -> Outcome {
    let Ok(_place) = link.run_queue.try_acquire() else {
        return Outcome::Error(format!(
            "{} state runs are already waiting for this machine; try again later",
            limits::QUEUED_RUNS
        ));
    };
    match attempt::unless_ended(attempt, link.run_turn.lock()).await {
        Ok(_turn) => run_in_turn(server, link, working_copy, wanted, attempt).await,
        Err(halt) => halt.into(),
    }
}

pub(super) async fn run_in_turn(
    server: &Server,
    link: &Link,
    working_copy: Option<Arc<Revision>>,
    wanted: Run,
    attempt: Option<&Arc<Attempt>>,
) -> Outcome {
    let _slot = server.running.acquire().await;
    let assigned = server.revisions.of(&link.id);
    let Some(revision) = working_copy.or_else(|| Some(assigned.as_ref()?.revision.clone())) else {
        return Outcome::Error("no revision has been published for this machine; run this in the fleet directory, or `fleetd publish` there".into());
    };
    let is_real = !wanted.test;
    let assigned =
        assigned.filter(|assigned| is_real && wanted.is_full() && assigned.revision.snapshot == revision.snapshot);
    let mut results = Results::default();
    let mut outcome = match execute(server, link, &revision, wanted, assigned.is_some(), attempt, &mut results).await {
        Ok(()) => Outcome::States(results.all),
        Err(Halt::Error(error)) => results.ended_by(error),
        Err(halt) => {
            attempt.into_iter().zip([results]).for_each(|(attempt, results)| *lock(&attempt.before_loss) = results);
            halt.into()
        }
    };
    revision.mask(&mut outcome);
    if is_real && matches!(&outcome, Outcome::States(results) if results.iter().any(StateResult::changed)) {
        exchange::refresh_grains(server, link).await;
    }
    if is_real {
        mine::refresh(server, link).await;
    }
    if let Some(assigned) = assigned {
        convergence::record(server, link, &assigned, &outcome).await;
    }
    outcome
}

async fn execute(
    server: &Server,
    link: &Link,
    revision: &Arc<Revision>,
    wanted: Run,
    keep: bool,
    attempt: Option<&Arc<Attempt>>,
    results: &mut Results,
) -> Result<(), Halt> {
    let mut exchange = Exchange::open(link, attempt, &Request::BeginRun).await?;
    let grains = match exchange.next().await? {
        Reply::Ready { grains } => grains,
        // The agent has had this job from another server, so its results are to be collected.
        Reply::Result(_) | Reply::Finished(_) if attempt.is_some() => return Err(Halt::Lost),
        _ => return Err(WireError::Unexpected.into()),
    };
    let mut subject = server.subject(&link.id, revision, links::take_grains(server, link, &grains).await?);
    let (full, Run { selection, test, pillar }) = (wanted.is_full(), wanted);
    subject.pillar.extend(pillar);
    subject.occasion.test = test;
    let mut compiled = attempt::unless_ended(attempt, compile(server, link, revision, subject, selection)).await??;
    let states = std::mem::take(&mut compiled.states);
    exchange.say(&Request::Run(Json::new(&StateRun { states, test, full, keep }))).await?;

    loop {
        match exchange.next().await? {
            Reply::Need(digest) => send_file(server, &mut exchange, compiled.body(digest), digest).await?,
            Reply::Render(ticket) => {
                let render = move |compiled: &mut Compiled, answers: &Answers| {
                    compiled.render_deferred(ticket as usize, answers)
                };
                let rendered;
                (compiled, rendered) = with_host(server, link, revision, compiled, render).await?;
                let first_mistake = |mistakes: Vec<_>| mistakes.first().map(Diagnostic::one_line).unwrap_or_default();
                exchange.say(&Request::Rendered(rendered.map_err(first_mistake))).await?;
            }
            Reply::Result(result) => {
                let result = results.add(&result)?;
                attempt.iter().for_each(|attempt| attempt.pass_state(result));
            }
            Reply::Finished(services) => {
                // The link gets the same report, and waits for the store with it.
                let taken = links::take_services(server, link, &services).await;
                return Ok(taken.or_else(|error| if error.is::<StoreError>() { Ok(()) } else { Err(error) })?);
            }
            _ => return Err(WireError::Unexpected.into()),
        }
    }
}

async fn send_file(server: &Server, exchange: &mut Exchange, body: Option<&Body>, digest: Digest) -> Result<(), Halt> {
    let refusal = match body {
        None => "no state of this run names that file".into(),
        Some(Body::Rendered(bytes)) => return exchange.send_file(bytes.len() as u64, &bytes[..]).await,
        Some(Body::File(path)) => {
            match exchange.send_from_disk(&server.store.files.local.path(digest)).await? {
                Ok(()) => return Ok(()),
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
    server: &Server,
    link: &Link,
    revision: &Arc<Revision>,
    subject: Subject,
    query: Query,
) -> Result<serde_json::Value, Halt> {
    let answer = |(revision, subject, query): &mut (Arc<Revision>, Subject, Query), answers: &Answers| {
        query.answer(&revision.compiler, subject, answers)
    };
    with_host(server, link, revision, (revision.clone(), subject, query), answer).await?.1.map_err(Halt::Mistakes)
}

async fn compile(
    server: &Server,
    link: &Link,
    revision: &Arc<Revision>,
    subject: Subject,
    selection: Selection,
) -> Result<Compiled, Halt> {
    let compile = |(revision, subject, selection): &mut (Arc<Revision>, Subject, Selection), answers: &Answers| {
        revision.compiler.compile(subject, selection, answers)
    };
    let (_, compiled) = with_host(server, link, revision, (revision.clone(), subject, selection), compile).await?;
    compiled.map_err(Halt::Mistakes)
}

/// Renders off the runtime. At each question for the host it stops, asks, and starts again: no thread waits.
async fn with_host<S: Send + 'static, T: Send + 'static>(
    server: &Server,
    link: &Link,
    revision: &Arc<Revision>,
    mut state: S,
    render: impl Fn(&mut S, &Answers) -> Result<T, Stop> + Copy + Send + 'static,
) -> Result<(S, Result<T, Vec<Diagnostic>>), Halt> {
    let mut answers = Answers::default();
    loop {
        let slot = server.compiling.acquire().await;
        let rendered;
        let rendering = tokio::task::spawn_blocking(move || (render(&mut state, &answers), state, answers));
        (rendered, state, answers) =
            rendering.await.map_err(|bug| Halt::Error(format!("the compiler hit a bug: {bug}")))?;
        drop(slot);
        match rendered {
            Ok(value) => return Ok((state, Ok(value))),
            Err(Stop::Failed(mistakes)) => return Ok((state, Err(mistakes))),
            Err(Stop::Ask(call)) => {
                let returned = match call.function == MINE_GET.name {
                    true => mine::get(server, &link.id, revision, &call).map_or_else(Returned::Error, Returned::Value),
                    false => exchange::call(link, None, &call).await?,
                };
                answers.add(*call, returned);
            }
        }
    }
}
