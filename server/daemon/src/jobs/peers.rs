//! What one server asks of another that has a machine's link.
//!
//! Any message may be lost, so the other server keeps saying which requests it is working on. Silence counts as a lost
//! link, which jobs already recover from.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_store::{Cluster, ServerId};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::{JobSpec, Jobs};
use crate::api::{CallEvent, JobInfo, Outcome};
use crate::links::Reach;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Longer than a message may wait in the database, so a request that is given up never starts afterwards.
const SILENCE: Duration = Duration::from_secs(10);
const QUEUED: usize = 4096;

#[derive(Serialize, Deserialize)]
pub(super) enum PeerRequest {
    /// `info` is `None` for what is not put on record. The spec's time-out is the time that is left.
    Start {
        spec: Box<JobSpec>,
        info: Option<Box<JobInfo>>,
        may_have_begun: bool,
    },
    Collect(Box<JobInfo>),
    Release(JobId),
    Recheck(Duration),
    Disconnect,
}

/// Requests have numbers, which their senders choose.
#[derive(Serialize, Deserialize)]
enum Message {
    Request(u64, NodeId, PeerRequest),
    Working(Vec<u64>),
    Done(u64, Outcome),
    Event(JobId, CallEvent),
}

/// One queue, so that a job's events arrive before its outcome.
#[derive(Clone)]
pub(super) struct Outbox(mpsc::Sender<(ServerId, Message)>);

impl Outbox {
    fn start(cluster: Arc<Cluster>) -> Self {
        let (outbox, mut queue) = mpsc::channel::<(ServerId, Message)>(QUEUED);
        tokio::spawn(async move {
            while let Some((to, message)) = queue.recv().await {
                cluster.send(to, serde_json::to_vec(&message).unwrap_or_default()).await;
            }
        });
        Self(outbox)
    }

    async fn send(&self, to: ServerId, message: Message) {
        let _ = self.0.send((to, message)).await;
    }

    pub fn try_send_event(&self, to: ServerId, job: &JobId, event: CallEvent) -> bool {
        self.0.try_send((to, Message::Event(job.clone(), event))).is_ok()
    }
}

pub(super) struct Peers {
    pub outbox: Outbox,
    numbers: AtomicU64,
    sent: Mutex<HashMap<u64, Sent>>,
    serving: Mutex<BTreeSet<(ServerId, u64)>>,
}

struct Sent {
    to: ServerId,
    heard: Instant,
    done: oneshot::Sender<Outcome>,
}

impl Peers {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { outbox: Outbox::start(cluster), numbers: 0.into(), sent: Mutex::default(), serving: Mutex::default() }
    }

    pub async fn ask(&self, to: ServerId, machine: &NodeId, request: PeerRequest) -> Outcome {
        let number = self.numbers.fetch_add(1, SeqCst);
        let (done, outcome) = oneshot::channel();
        lock(&self.sent).insert(number, Sent { to, heard: Instant::now(), done });
        self.outbox.send(to, Message::Request(number, machine.clone(), request)).await;
        outcome.await.unwrap_or_else(|_| Outcome::NoAnswer("the server that has its link does not answer".into()))
    }

    async fn send_heartbeats(&self, cluster: &Cluster) {
        loop {
            sleep(HEARTBEAT).await;
            lock(&self.sent).retain(|_, sent| sent.heard.elapsed() < SILENCE && cluster.is_alive(sent.to));
            let mut by_sender: BTreeMap<ServerId, Vec<u64>> = BTreeMap::new();
            for (sender, number) in lock(&self.serving).iter() {
                by_sender.entry(*sender).or_default().push(*number);
            }
            for (sender, numbers) in by_sender {
                self.outbox.send(sender, Message::Working(numbers)).await;
            }
        }
    }
}

impl Jobs {
    pub async fn serve_peers(self: Arc<Self>) {
        let receive = async {
            loop {
                for (from, bytes) in self.cluster.receive().await {
                    match serde_json::from_slice(&bytes) {
                        Ok(message) => self.receive(from, message),
                        Err(error) => {
                            log::warn!("another server's message is not understood; upgrade this one: {error}")
                        }
                    }
                }
            }
        };
        tokio::join!(receive, self.peers.send_heartbeats(&self.cluster));
    }

    fn receive(self: &Arc<Self>, from: ServerId, message: Message) {
        match message {
            Message::Request(number, machine, request) => {
                lock(&self.peers.serving).insert((from, number));
                tokio::spawn(self.clone().serve(from, number, machine, request));
            }
            Message::Working(numbers) => {
                let mut sent = lock(&self.peers.sent);
                for number in numbers {
                    sent.entry(number).and_modify(|sent| sent.heard = Instant::now());
                }
            }
            Message::Done(number, outcome) => {
                if let Some(sent) = lock(&self.peers.sent).remove(&number) {
                    let _ = sent.done.send(outcome);
                }
            }
            Message::Event(job, event) => _ = self.watchers.pass(&job, event),
        }
    }

    async fn serve(self: Arc<Self>, from: ServerId, number: u64, machine: NodeId, request: PeerRequest) {
        // In a task of its own, so that even after a bug the sender hears an end.
        let outcome = tokio::spawn(self.clone().carry_out(machine, request)).await;
        let outcome = outcome.unwrap_or_else(|_| Outcome::Error("a server hit a bug; see its log".into()));
        self.peers.outbox.send(from, Message::Done(number, outcome)).await;
        lock(&self.peers.serving).remove(&(from, number));
    }

    async fn carry_out(self: Arc<Self>, machine: NodeId, request: PeerRequest) -> Outcome {
        let caught_up = self.registry.revisions.catch_up().await;
        let Some(reach) = self.links.ready(&machine).filter(|_| caught_up.is_ok()).map(Reach::Here) else {
            return Outcome::NoAnswer("it is not connected".into());
        };
        let done = |success| Outcome::Value { value: true.into(), success };
        match request {
            PeerRequest::Start { spec, info, may_have_begun } => match self.prepare(*spec).await {
                Ok(job) => {
                    let attempt = info.map(|info| self.attempt(&job, *info, &machine, job.spec.timeout));
                    self.start(&reach, &machine, &job, attempt.as_ref(), may_have_begun).await
                }
                Err(error) => Outcome::Error(error.to_string()),
            },
            PeerRequest::Collect(info) => self.collect(&reach, &self.attempt_to_collect(*info, &machine, None)).await,
            PeerRequest::Release(job) => {
                self.release(&machine, job).await;
                done(true)
            }
            PeerRequest::Recheck(time) => done(self.recheck(&machine, time).await),
            PeerRequest::Disconnect => {
                self.links.close(&machine);
                done(true)
            }
        }
    }
}
