//! The life of one link: the greeting, the wait for acceptance, heartbeats and reports.

use std::convert::Infallible;
use std::mem::discriminant;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fleetd_shared::service::ServiceReport;
use fleetd_shared::text::abridge;
use fleetd_shared::wire::{self, Bearings, Farewell, Hello, Json, MISSED_HEARTBEATS, Notice, Report, WireError};
use fleetd_shared::{JsonMap, limits, quic};
use fleetd_store::StoreError;
use jiff::Timestamp;
use quinn::{Incoming, RecvStream, SendStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::reports::{checked_grains, checked_report, is_accepted, take_services, update_facts};
use super::silence::Silence;
use super::{Link, refusal, trial};
use crate::api::KeyState;
use crate::keys::{self, Knock};
use crate::machines::{Facts, Twin};
use crate::server::Server;
use crate::shares::Share;
use crate::{jobs, vms};

/// QUIC sends a lost heartbeat again, so one that is this late is not just lost.
const OVERDUE_HEARTBEATS: f32 = 2.5;

struct Session {
    server: Arc<Server>,
    link: Arc<Link>,
    version: String,
    /// Where the machine said it was on its last link.
    earlier_address: Option<IpAddr>,
    admitted: AtomicBool,
    /// The pace that the agent was last told.
    heartbeat_ms: AtomicU32,
}

pub(super) fn serve(
    server: Arc<Server>,
    incoming: Incoming,
    slot: (OwnedSemaphorePermit, Share),
) -> impl Future<Output = ()> {
    let from = incoming.remote_address();
    // Boxed, so that an idle link does not keep the room that its handshake needed.
    let greeting = Box::pin(timeout(limits::HANDSHAKE_TIME, greet(server, incoming)));
    async move {
        let greeted = greeting.await.context("it timed out").flatten();
        drop(slot);
        match greeted {
            Ok(Some((session, send, receive))) => session.run(send, receive).await,
            Ok(None) => {}
            Err(error) => log::debug!("no link with {from}: {error:#}"),
        }
    }
}

/// A trial ends here, with no session.
async fn greet(server: Arc<Server>, incoming: Incoming) -> Result<Option<(Session, SendStream, RecvStream)>> {
    let connection = incoming.await?;
    let key = quic::peer_key(&connection).context("it showed no key")?;
    let (send, mut receive) = connection.accept_bi().await?;
    let Hello { id, token, version, boot, address, is_trial } =
        wire::receive(&mut receive, limits::STRANGER_FRAME).await?;

    // Another server may have just made its token. If the database is down, what is in memory decides.
    let _ = server.store.catch_up().await;
    let id = keys::known_as(&server, key, id);
    if is_trial {
        let state = server.keys.get(&id).and_then(|enrolment| enrolment.state_of(key));
        return trial::hear(&connection, state, send, receive).await.map(|()| None);
    }
    let from = connection.remote_address().ip().to_canonical();
    let knock = Knock { fingerprint: key, token: token.map(|token| token.digest()), from, now: Timestamp::now() };
    let state = keys::knock(&server, &id, knock).await?;
    if let Some(farewell) = state.map_or(Some(Farewell::Full), |state| refusal(Some(state))) {
        farewell.close(&connection);
        bail!("{id}: {farewell}");
    }
    let link = Arc::new(Link {
        id,
        key,
        boot,
        address: address.to_canonical(),
        connection,
        ready: AtomicBool::new(false),
        announced: AtomicBool::new(false),
        is_overdue: AtomicBool::new(false),
        review: Notify::new(),
        converge: Notify::new(),
        run_turn: tokio::sync::Mutex::default(),
        run_queue: Semaphore::new(limits::QUEUED_RUNS),
        unsaved_run: tokio::sync::Mutex::default(),
        services_seen: tokio::sync::Mutex::default(),
    });
    let heartbeat_ms = AtomicU32::new(server.links.heartbeat().as_millis() as u32);
    let version = abridge(&version, 32).into();
    let earlier_address = server.facts.get(&link.id).map(|facts| facts.address);
    let session = Session { server, link, version, earlier_address, admitted: AtomicBool::new(false), heartbeat_ms };
    Ok(Some((session, send, receive)))
}

impl Session {
    async fn run(self, send: SendStream, receive: RecvStream) {
        let Self { server, link, .. } = &self;
        server.links.add(link);
        let Err(error) = tokio::select! {
            ended = self.tell(send) => ended,
            ended = self.listen(receive) => ended,
            ended = jobs::converge(server, link) => ended,
        };
        let left = Farewell::of(&link.connection) == Some(Farewell::Leaving);
        let was_closed = link.connection.close_reason().is_some();
        error.downcast_ref().copied().unwrap_or(Farewell::Broken).close(&link.connection);
        server.links.remove(link);
        server.changed();
        if left {
            let _ = Box::pin(update_facts(server, link, |facts| facts.left = true)).await;
        } else if !was_closed && self.admitted.load(SeqCst) {
            log::warn!("lost {}: {error:#}", link.id);
        }
    }

    /// Tells the agent whenever its standing, its pace or the server's bearings change.
    async fn tell(&self, mut stream: SendStream) -> Result<Infallible> {
        let Self { server, link, .. } = self;
        let (mut told, mut bearings_told) = (None, None);
        loop {
            let state = server.keys.get(&link.id).and_then(|enrolment| enrolment.state_of(link.key));
            if let Some(farewell) = refusal(state) {
                bail!(farewell);
            }
            let heartbeat_ms = server.links.heartbeat().as_millis() as u32;
            let pace_changed = self.heartbeat_ms.swap(heartbeat_ms, SeqCst) != heartbeat_ms;
            let notice = match state {
                _ if state == told => pace_changed.then_some(Notice::Pace { heartbeat_ms }),
                Some(KeyState::Accepted) => {
                    self.admitted.store(true, SeqCst);
                    Some(Notice::Admitted { heartbeat_ms })
                }
                _ => {
                    log::info!("the key of {} is waiting; accept it with `fleetd-key accept {0}`", link.id);
                    Some(Notice::Pending { heartbeat_ms })
                }
            };
            told = state;
            if let Some(notice) = notice {
                wire::send(&mut stream, &notice).await?;
            }
            let bearings = self.admitted.load(SeqCst).then(|| Box::new(server.bearings()));
            if let Some(bearings) = bearings.filter(|bearings| Some(bearings) != bearings_told.as_ref()) {
                wire::send(&mut stream, &Notice::Bearings(Json::new(&*bearings))).await?;
                bearings_told = Some(bearings);
            }
            link.review.notified().await;
        }
    }

    async fn listen(&self, mut stream: RecvStream) -> Result<Infallible> {
        let limit = || if self.admitted.load(SeqCst) { limits::AGENT_FRAME } else { limits::STRANGER_FRAME };
        let mut unsaved: Vec<Report> = Vec::new();
        loop {
            match self.in_time(wire::receive_within(&mut stream, limit)).await?? {
                Report::Heartbeat if self.pace_told() != self.server.links.heartbeat() => self.link.review.notify_one(),
                Report::Heartbeat => {}
                _ if !self.admitted.load(SeqCst) => bail!(WireError::Unexpected),
                report => {
                    unsaved.retain(|older| discriminant(older) != discriminant(&report));
                    unsaved.push(report);
                }
            }
            // While the store is down the link stays up, and the newest report of each kind waits for it.
            while let Some(report) = unsaved.first() {
                match Box::pin(self.take(report)).await {
                    Ok(()) => drop(unsaved.remove(0)),
                    Err(error) if error.is::<StoreError>() => break,
                    Err(error) => return Err(error),
                }
            }
            unsaved.shrink_to_fit();
            jobs::save_run(&self.server, &self.link).await;
        }
    }

    fn pace_told(&self) -> Duration {
        Duration::from_millis(self.heartbeat_ms.load(SeqCst).into())
    }

    async fn in_time<T>(&self, report: impl Future<Output = T>) -> Result<T, Farewell> {
        // The agent may be about to hear of a slower pace.
        let pace = || self.pace_told().max(self.server.links.heartbeat());
        let (mut report, mut silence) = (std::pin::pin!(report), Silence::begin());
        if let Some(report) = silence.ended_within(OVERDUE_HEARTBEATS, pace, &mut report).await {
            return Ok(report);
        }
        let mark = |is_overdue| {
            self.link.is_overdue.store(is_overdue, SeqCst);
            self.server.changed();
        };
        mark(true);
        let late = silence.ended_within(MISSED_HEARTBEATS as f32, pace, report).await.ok_or(Farewell::Silent)?;
        log::warn!("lost {} for a moment: its heartbeat was late", self.link.id);
        mark(false);
        Ok(late)
    }

    async fn take(&self, report: &Report) -> Result<()> {
        let Self { server, link, .. } = self;
        match report {
            Report::Heartbeat => Ok(()),
            Report::Facts { grains, services } => self.introduce(grains, services).await,
            Report::Services(services) => take_services(server, link, services).await,
            Report::Pinned(key) => update_facts(server, link, |facts| facts.pinned = Some(*key)).await,
            Report::Displaced => {
                let addresses = self.earlier_address.into_iter().chain([link.address]).collect();
                let twin = Twin { seen: Timestamp::now(), addresses };
                if server.facts.get(&link.id).is_some_and(|facts| facts.twin().is_none()) {
                    log::warn!("{}: {}", link.id, twin.describe(&link.id));
                }
                update_facts(server, link, |facts| facts.twin = Some(twin.clone())).await
            }
        }
    }

    async fn introduce(&self, grains: &Json<JsonMap>, services: &Json<ServiceReport>) -> Result<()> {
        let Self { server, link, .. } = self;
        let grains = serde_json::to_string(&checked_grains(link, grains)?)?;
        let (sequence, report) = checked_report(server, link, services)?;
        let (address, version, pinned) = (link.address, self.version.clone(), quic::pinned_key(&link.connection));
        let facts = Facts { address, version, grains, report, left: false, pinned, twin: None };
        let replace = |slot: &mut Option<Facts>| {
            is_accepted(server, link)
                .then(|| *slot = Some(Facts { twin: slot.take().and_then(|old| old.twin), ..facts.clone() }))
        };
        let stored = server.facts.update(&link.id, replace).await;
        if stored.is_err() && server.facts.get(&link.id).is_none() {
            return Ok(stored.map(drop)?);
        }
        *link.services_seen.lock().await = sequence;
        // In this order, an operation that ends just now either sees the link, or has ended before the call home.
        let was_ready = link.ready.swap(true, SeqCst);
        let called_home = vms::called_home(server, &link.id).await;
        if !was_ready {
            server.links.due.add(link.id.clone());
            server.links.arrived(&link.id);
            link.converge.notify_one();
            server.changed();
            log::debug!("{} is linked", link.id);
        }
        Ok(stored.and(called_home)?)
    }
}

impl Server {
    /// An agent that is told of a new address or key keeps it, and so follows a server that moves.
    fn bearings(&self) -> Bearings {
        let declared = self.revisions.for_fleet().map(|revision| revision.fleet.settings.servers.clone());
        let servers = declared.iter().flatten().map(|address| address.or_port(self.config.listen.port())).collect();
        Bearings { key: self.keyring.keys().current(), servers }
    }
}
