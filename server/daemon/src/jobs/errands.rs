//! What one server asks of another that has a machine's link.
//!
//! Any letter may be lost, so the other server keeps saying which errands it is on. Silence counts as a lost link,
//! which jobs already recover from.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_store::ServerId;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::attempt::Attempt;
use super::{EVENTS_QUEUED, Job, Order, delivery};
use crate::api::{CallEvent, Outcome};
use crate::links::Reach;
use crate::server::Server;

const PULSE: Duration = Duration::from_secs(1);
/// Longer than a letter may wait in the database, so an errand that is given up never starts afterwards.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    Start(Box<Start>),
    Collect(JobId),
    Release(JobId),
    HangUp,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    pub order: Order,
    pub job: Option<JobId>,
    pub time_left: Duration,
    pub is_live: bool,
    pub may_have_begun: bool,
}

/// Errands have numbers, which their senders choose.
#[derive(Serialize, Deserialize)]
enum Letter {
    Errand(u64, NodeId, Errand),
    Working(Vec<u64>),
    Event(u64, CallEvent),
    Done(u64, Outcome),
}

#[derive(Default)]
pub(crate) struct Errands {
    numbers: AtomicU64,
    sent: Mutex<HashMap<u64, Sent>>,
    running: Mutex<BTreeSet<(ServerId, u64)>>,
}

struct Sent {
    to: ServerId,
    heard: Instant,
    attempt: Option<Arc<Attempt>>,
    done: oneshot::Sender<Outcome>,
}

async fn post(server: &Server, to: ServerId, letter: Letter) {
    server.cluster.send(to, serde_json::to_vec(&letter).unwrap_or_default()).await;
}

/// `attempt` gets the live events.
pub(super) async fn send(
    server: &Server,
    to: ServerId,
    id: &NodeId,
    errand: Errand,
    attempt: Option<&Arc<Attempt>>,
) -> Outcome {
    let (number, (done, outcome)) = (server.errands.numbers.fetch_add(1, SeqCst), oneshot::channel());
    lock(&server.errands.sent).insert(number, Sent { to, heard: Instant::now(), attempt: attempt.cloned(), done });
    post(server, to, Letter::Errand(number, id.clone(), errand)).await;
    outcome.await.unwrap_or_else(|_| Outcome::NoAnswer("the server that has its link does not answer".into()))
}

pub(crate) async fn serve(server: Arc<Server>) {
    tokio::join!(read_mail(&server), pulse(&server));
}

async fn pulse(server: &Server) {
    let Errands { sent, running, .. } = &server.errands;
    loop {
        sleep(PULSE).await;
        lock(sent).retain(|_, sent| sent.heard.elapsed() < SILENCE && server.cluster.is_alive(sent.to));
        let mut by_sender: BTreeMap<ServerId, Vec<u64>> = BTreeMap::new();
        lock(running).iter().for_each(|(sender, number)| by_sender.entry(*sender).or_default().push(*number));
        for (sender, numbers) in by_sender {
            post(server, sender, Letter::Working(numbers)).await;
        }
    }
}

async fn read_mail(server: &Arc<Server>) {
    let Errands { sent, running, .. } = &server.errands;
    loop {
        for (from, bytes) in server.cluster.receive().await {
            match serde_json::from_slice(&bytes) {
                Ok(Letter::Errand(number, id, errand)) => {
                    lock(running).insert((from, number));
                    tokio::spawn(attend(server.clone(), from, number, id, errand));
                }
                Ok(Letter::Working(numbers)) => {
                    let mut sent = lock(sent);
                    numbers
                        .iter()
                        .for_each(|number| sent.get_mut(number).into_iter().for_each(|it| it.heard = Instant::now()));
                }
                Ok(Letter::Event(number, event)) => {
                    let attempt = lock(sent).get(&number).and_then(|sent| sent.attempt.clone());
                    attempt.into_iter().zip([event]).for_each(|(attempt, event)| attempt.pass_on(event));
                }
                Ok(Letter::Done(number, outcome)) => {
                    drop(lock(sent).remove(&number).map(|sent| sent.done.send(outcome)))
                }
                Err(error) => log::warn!("a letter from another server is not understood; upgrade this one: {error}"),
            }
        }
    }
}

async fn attend(server: Arc<Server>, from: ServerId, number: u64, id: NodeId, errand: Errand) {
    let (events, mut unsent) = mpsc::channel(EVENTS_QUEUED);
    // In a task of its own, so that even after a bug the sender hears an end.
    let running = tokio::spawn(run(server.clone(), id, errand, events));
    while let Some(event) = unsent.recv().await {
        post(&server, from, Letter::Event(number, event)).await;
    }
    let outcome = running.await.unwrap_or_else(|_| Outcome::Error("a server hit a bug; see its log".into()));
    post(&server, from, Letter::Done(number, outcome)).await;
    lock(&server.errands.running).remove(&(from, number));
}

async fn run(server: Arc<Server>, id: NodeId, errand: Errand, events: mpsc::Sender<CallEvent>) -> Outcome {
    let caught_up = server.catch_up().await;
    let Some(reach) = server.links.ready(&id).filter(|_| caught_up.is_ok()).map(Reach::Here) else {
        return Outcome::NoAnswer("it is not connected".into());
    };
    match errand {
        Errand::Start(start) => {
            let Start { order, job, time_left, is_live, may_have_begun } = *start;
            let (open, live_events) = (job.map(|job| server.jobs.visit(job)), is_live.then(|| events.downgrade()));
            let job = match Job::prepare(&server, order).await {
                Ok(job) => Job { open, live_events, timeout: time_left, ..job },
                Err(error) => return Outcome::Error(error.to_string()),
            };
            return delivery::start(&server, &reach, &id, &job, job.attempt(&server, &id).as_ref(), may_have_begun)
                .await;
        }
        Errand::Collect(job) => {
            return delivery::collect(&server, &reach, &Attempt::new(&server, server.jobs.visit(job), &id, None)).await;
        }
        Errand::Release(job) => delivery::release(&server, &reach, &id, job).await,
        Errand::HangUp => server.links.close(&id),
    }
    Outcome::Value { value: true.into(), success: true }
}
