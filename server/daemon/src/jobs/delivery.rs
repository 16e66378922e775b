//! One step of a job on one machine. The server that has the link takes it, and a lost link is `NoAnswer`.

use std::sync::Arc;

use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_shared::wire::{Reply, Request};
use tokio::time::Instant;

use super::attempt::Attempt;
use super::errands::{self, Errand, Start};
use super::exchange::{self, Halt};
use super::{Job, Work, agents, answer, mine, run};
use crate::api::Outcome;
use crate::error::Result;
use crate::links::{Link, Reach};
use crate::server::Server;

/// With `may_have_begun`, the agent is asked first, and if it has the job, its result is collected.
pub(super) async fn start(
    server: &Server,
    reach: &Reach,
    id: &NodeId,
    job: &Job,
    attempt: Option<&Arc<Attempt>>,
    may_have_begun: bool,
) -> Outcome {
    match (reach, attempt) {
        (Reach::Here(link), None) => perform(server, link, job, None).await,
        (Reach::Here(link), Some(attempt)) => {
            let asking = exchange::ask(link, Request::HasBegun(attempt.job.id.clone()));
            match if may_have_begun { Box::pin(asking).await } else { Ok(Reply::Begun(false)) } {
                Ok(Reply::Begun(false)) => attempt.over(link, perform(server, link, job, Some(attempt))).await,
                _ => collect(server, reach, attempt).await,
            }
        }
        (Reach::Through(other), _) => {
            let start = Start {
                order: job.order.clone(),
                job: attempt.map(|attempt| attempt.job.id.clone()),
                time_left: attempt.map_or(job.timeout, |attempt| attempt.deadline.duration_since(Instant::now())),
                is_live: job.live_events.is_some(),
                may_have_begun,
            };
            errands::send(server, *other, id, Errand::Start(Box::new(start)), attempt).await
        }
    }
}

/// A job that has not begun by now never will.
pub(super) async fn collect(server: &Server, reach: &Reach, attempt: &Attempt) -> Outcome {
    let job = attempt.job.id.clone();
    match reach {
        Reach::Here(link) => match attempt.over(link, exchange::collect(link, job)).await {
            Err(Halt::Error(error)) => std::mem::take(&mut *lock(&attempt.before_loss)).ended_by(error),
            collected => collected.unwrap_or_else(Outcome::from),
        },
        Reach::Through(other) => errands::send(server, *other, &attempt.id, Errand::Collect(job), None).await,
    }
}

/// Tells the agent that it need no longer hold the job's result.
pub(super) async fn release(server: &Server, reach: &Reach, id: &NodeId, job: JobId) {
    match reach {
        Reach::Here(link) => drop(exchange::ask(link, Request::Forget(job)).await),
        Reach::Through(other) => drop(errands::send(server, *other, id, Errand::Release(job), None).await),
    }
}

/// For a machine that is known to be off, or to have another name now. An agent that still runs dials again.
pub(crate) async fn hang_up(server: &Server, id: &NodeId) -> Result<()> {
    server.links.close(id);
    if let Some(Reach::Through(other)) = server.reach(id) {
        errands::send(server, other, id, Errand::HangUp, None).await;
    }
    Ok(server.presence.remove(id).await?)
}

async fn perform(server: &Server, link: &Link, job: &Job, attempt: Option<&Arc<Attempt>>) -> Outcome {
    let own = server.revisions.of_or_empty(&link.id);
    let mut outcome = match job.work.clone() {
        Work::Run(wanted) => Box::pin(run::run(server, link, job.working_copy.clone(), wanted, attempt)).await,
        Work::UpdateMine => Box::pin(mine::update(server, link)).await.map(|()| true.into()).into(),
        Work::RotateKey => Box::pin(agents::rotate_key(server, link)).await.unwrap_or_else(Outcome::from),
        Work::UpgradeAgent { patience } => {
            Box::pin(agents::upgrade(server, link, &job.order, patience, attempt)).await.unwrap_or_else(Outcome::from)
        }
        Work::Host(call) => {
            let returned = exchange::call(link, attempt, &call).await;
            if ["grains.", "saltutil."].iter().any(|module| call.function.starts_with(module)) {
                Box::pin(exchange::refresh_grains(server, link)).await;
            }
            returned.map_or_else(Outcome::from, Outcome::from)
        }
        work => answer(server, link, job.working_copy.as_ref().unwrap_or(&own), work).await,
    };
    own.mask(&mut outcome);
    outcome
}
