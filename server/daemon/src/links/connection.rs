//! The life of one link: the greeting, the wait for acceptance, heartbeats and reports.

use std::convert::Infallible;
use std::mem::discriminant;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fleetd_shared::service::ServiceReport;
use fleetd_shared::sync::lock;
use fleetd_shared::text::abridge;
use fleetd_shared::wire::{self, Bearings, Farewell, Hello, Json, MISSED_HEARTBEATS, Notice, Report, WireError};
use fleetd_shared::{JsonMap, limits, quic};
use fleetd_store::StoreError;
use jiff::Timestamp;
use quinn::{Incoming, RecvStream, SendStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::reports::checked_grains;
use super::silence::Silence;
use super::{Link, Links, refusal, trial};
use crate::address_limits::AddressSlot;
use crate::api::KeyState;
use crate::facts::{Facts, Twin};
use crate::keys::Application;

/// QUIC sends a lost heartbeat again, so one that is this late is not just lost.
const OVERDUE_HEARTBEATS: f32 = 2.5;

/// The stream that an agent opens, and what has been said on it.
struct ControlStream {
    links: Arc<Links>,
    link: Arc<Link>,
    version: String,
    /// Where the machine said it was on its last link.
    earlier_address: Option<IpAddr>,
    admitted: AtomicBool,
    /// The pace that the agent was last told.
    heartbeat_ms: AtomicU32,
}

pub(super) fn serve(
    links: Arc<Links>,
    incoming: Incoming,
    slot: (OwnedSemaphorePermit, AddressSlot),
) -> impl Future<Output = ()> {
    let from = incoming.remote_address();
    // Boxed, so that an idle link does not keep the room that its handshake needed.
    let greeting = Box::pin(timeout(limits::HANDSHAKE_TIME, greet(links, incoming)));
    async move {
        let greeted = greeting.await.context("it timed out").flatten();
        drop(slot);
        match greeted {
            Ok(Some((control, send, receive))) => control.run(send, receive).await,
            Ok(None) => {}
            Err(error) => log::debug!("no link with {from}: {error:#}"),
        }
    }
}

/// A trial ends here, with no link.
async fn greet(links: Arc<Links>, incoming: Incoming) -> Result<Option<(ControlStream, SendStream, RecvStream)>> {
    let connection = incoming.await?;
    let key = quic::peer_key(&connection).context("it showed no key")?;
    let (send, mut receive) = connection.accept_bi().await?;
    let Hello { id, token, version, boot, address, is_trial } =
        wire::receive(&mut receive, limits::UNADMITTED_FRAME).await?;

    // Another server may have just made its token. If the database is down, what is in memory decides.
    let _ = links.store.catch_up().await;
    let id = links.registry.keys.known_as(key, id);
    if is_trial {
        let state = links.registry.keys.state_of(&id, key);
        return trial::hear(&connection, state, send, receive).await.map(|()| None);
    }
    let from = connection.remote_address().ip().to_canonical();
    let application =
        Application { fingerprint: key, token: token.map(|token| token.digest()), from, now: Timestamp::now() };
    let state = links.registry.keys.apply(&id, application).await?;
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
        had_revision: AtomicBool::new(false),
        announced: AtomicBool::new(false),
        is_overdue: AtomicBool::new(false),
        last_heard: Mutex::new(Timestamp::now()),
        review: Notify::new(),
        run_turn: tokio::sync::Mutex::default(),
        run_queue: Semaphore::new(limits::QUEUED_RUNS),
        services_seen: tokio::sync::Mutex::default(),
    });
    let heartbeat_ms = AtomicU32::new(links.heartbeat().as_millis() as u32);
    let version = abridge(&version, 32).into();
    let earlier_address = links.registry.facts.get(&link.id).map(|facts| facts.address);
    let control =
        ControlStream { links, link, version, earlier_address, admitted: AtomicBool::new(false), heartbeat_ms };
    Ok(Some((control, send, receive)))
}

impl ControlStream {
    async fn run(self, send: SendStream, receive: RecvStream) {
        let Self { links, link, .. } = &self;
        links.add(link);
        let Err(error) = tokio::select! {
            ended = self.tell(send) => ended,
            ended = self.listen(receive) => ended,
        };
        let left = Farewell::of(&link.connection) == Some(Farewell::Leaving);
        let was_closed = link.connection.close_reason().is_some();
        error.downcast_ref().copied().unwrap_or(Farewell::Broken).close(&link.connection);
        links.remove(link);
        if !left && !was_closed && self.admitted.load(SeqCst) {
            log::warn!("lost {}: {error:#}", link.id);
        }
        // A server that stops ends every link at once, which says nothing about the machines.
        let is_gone = links.reach(&link.id).is_none() && !links.is_stopping.load(SeqCst);
        let last_seen = is_gone.then(|| *lock(&link.last_heard));
        let note_end = |facts: &mut Facts| {
            facts.left |= left;
            facts.last_seen = last_seen.or(facts.last_seen);
        };
        if (left || is_gone) && links.is_accepted(link) {
            let _ = Box::pin(links.update_facts(link, note_end)).await;
        }
    }

    /// Tells the agent whenever its standing, its pace or the server's bearings change.
    async fn tell(&self, mut stream: SendStream) -> Result<Infallible> {
        let Self { links, link, .. } = self;
        let (mut told, mut bearings_told) = (None, None);
        loop {
            let state = links.registry.keys.state_of(&link.id, link.key);
            if let Some(farewell) = refusal(state) {
                bail!(farewell);
            }
            let heartbeat_ms = links.heartbeat().as_millis() as u32;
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
            let bearings = self.admitted.load(SeqCst).then(|| Box::new(links.bearings()));
            if let Some(bearings) = bearings.filter(|bearings| Some(bearings) != bearings_told.as_ref()) {
                wire::send(&mut stream, &Notice::Bearings(Json::new(&*bearings))).await?;
                bearings_told = Some(bearings);
            }
            link.review.notified().await;
        }
    }

    async fn listen(&self, mut stream: RecvStream) -> Result<Infallible> {
        let limit = || if self.admitted.load(SeqCst) { limits::AGENT_FRAME } else { limits::UNADMITTED_FRAME };
        let mut unsaved: Vec<Report> = Vec::new();
        loop {
            let report = self.in_time(wire::receive_within(&mut stream, limit)).await??;
            *lock(&self.link.last_heard) = Timestamp::now();
            match report {
                Report::Heartbeat if self.pace_told() != self.links.heartbeat() => self.link.review.notify_one(),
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
        }
    }

    fn pace_told(&self) -> Duration {
        Duration::from_millis(self.heartbeat_ms.load(SeqCst).into())
    }

    async fn in_time<T>(&self, report: impl Future<Output = T>) -> Result<T, Farewell> {
        // The agent may be about to hear of a slower pace.
        let pace = || self.pace_told().max(self.links.heartbeat());
        let (mut report, mut silence) = (std::pin::pin!(report), Silence::begin());
        if let Some(report) = silence.ended_within(OVERDUE_HEARTBEATS, pace, &mut report).await {
            return Ok(report);
        }
        let mark = |is_overdue| {
            self.link.is_overdue.store(is_overdue, SeqCst);
            self.links.announce_change();
        };
        mark(true);
        let late = silence.ended_within(MISSED_HEARTBEATS as f32, pace, report).await.ok_or(Farewell::Silent)?;
        log::warn!("lost {} for a moment: its heartbeat was late", self.link.id);
        mark(false);
        Ok(late)
    }

    async fn take(&self, report: &Report) -> Result<()> {
        let Self { links, link, .. } = self;
        match report {
            Report::Heartbeat => Ok(()),
            Report::Facts { grains, services } => self.introduce(grains, services).await,
            Report::Services(services) => links.take_services(link, services).await,
            Report::Pinned(key) => links.update_facts(link, |facts| facts.pinned = Some(*key)).await,
            Report::Displaced => {
                let addresses = self.earlier_address.into_iter().chain([link.address]).collect();
                let twin = Twin { seen: Timestamp::now(), addresses };
                if links.registry.facts.get(&link.id).is_some_and(|facts| facts.twin().is_none()) {
                    log::warn!("{}: {}", link.id, twin.describe(&link.id));
                }
                links.update_facts(link, |facts| facts.twin = Some(twin.clone())).await
            }
        }
    }

    async fn introduce(&self, grains: &Json<JsonMap>, services: &Json<ServiceReport>) -> Result<()> {
        let Self { links, link, .. } = self;
        let grains = serde_json::to_string(&checked_grains(link, grains)?)?;
        let (sequence, report) = links.checked_report(link, services)?;
        let (address, version, pinned) = (link.address, self.version.clone(), quic::pinned_key(&link.connection));
        let facts = Facts {
            address,
            version,
            grains,
            report,
            left: false,
            pinned,
            twin: None,
            last_seen: None,
            unwell_since: Default::default(),
        };
        let replace = |slot: &mut Option<Facts>| {
            if links.is_accepted(link) {
                let (twin, unwell_since) = slot.take().map(|old| (old.twin, old.unwell_since)).unwrap_or_default();
                slot.insert(Facts { twin, unwell_since, ..facts.clone() }).date_checks(Timestamp::now());
            }
        };
        let stored = links.registry.facts.update(&link.id, replace).await;
        if stored.is_err() && links.registry.facts.get(&link.id).is_none() {
            return Ok(stored?);
        }
        *link.services_seen.lock().await = sequence;
        if !link.ready.load(SeqCst) {
            link.had_revision.store(links.registry.revisions.of(&link.id).is_some(), SeqCst);
            link.ready.store(true, SeqCst);
            links.to_record.add(link.id.clone());
            links.arrivals.add(link.id.clone());
            links.arrived(&link.id);
            links.announce_change();
            log::debug!("{} is linked", link.id);
        }
        Ok(stored?)
    }
}

impl Links {
    /// An agent that is told of a new address or key keeps it, and so follows a server that moves.
    fn bearings(&self) -> Bearings {
        Bearings { key: self.keyring.keys().current(), servers: self.registry.declared_servers() }
    }
}
