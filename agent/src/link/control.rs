//! One connection: the greeting, heartbeats, reports, and the streams of jobs.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Error, Result, bail};
use fleetd_shared::address::HostPort;
use fleetd_shared::limits;
use fleetd_shared::wire::{self, Bearings, Hello, Json, MISSED_HEARTBEATS, Notice, Report, WireError};
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};

use super::{Link, jobs};

/// What the server last said.
#[derive(Clone, Copy)]
struct Admission {
    admitted: bool,
    heartbeat: Duration,
}

pub(super) struct ControlStream<'a> {
    connection: &'a Connection,
    link: &'a Link,
    dialled: &'a HostPort,
    /// Set until the server has been told.
    was_displaced: &'a AtomicBool,
    admission: watch::Sender<Option<Admission>>,
    has_new_pin: Notify,
}

impl<'a> ControlStream<'a> {
    pub fn new(
        connection: &'a Connection,
        link: &'a Link,
        dialled: &'a HostPort,
        was_displaced: &'a AtomicBool,
    ) -> Self {
        Self {
            connection,
            link,
            dialled,
            was_displaced,
            admission: watch::Sender::new(None),
            has_new_pin: Notify::new(),
        }
    }

    /// The pace that the server set, if it answered the greeting.
    pub fn heartbeat(&self) -> Option<Duration> {
        self.admission.borrow().map(|admission| admission.heartbeat)
    }

    /// Runs until the link fails, and says why it did.
    pub async fn serve(&self, hello: Hello) -> Error {
        let serve = async {
            let (mut send, receive) = timeout(limits::HANDSHAKE_TIME, self.connection.open_bi()).await??;
            wire::send(&mut send, &hello).await?;
            tokio::select! {
                ended = self.listen(receive, &hello) => ended,
                ended = self.report(send) => ended,
                ended = self.watch_for_silence() => ended,
                ended = self.accept_jobs() => ended,
            }
        };
        let Err(error) = serve.await;
        error
    }

    async fn listen(&self, mut stream: RecvStream, hello: &Hello) -> Result<Infallible> {
        let mut admitted = false;
        loop {
            let limit = if admitted { limits::SERVER_FRAME } else { limits::UNADMITTED_FRAME };
            let notice = match wire::receive(&mut stream, limit).await {
                // A later server may say more than this agent knows.
                Err(WireError::Malformed(_)) => continue,
                notice => notice?,
            };
            let heartbeat_ms = match notice {
                Notice::Pending { heartbeat_ms } => {
                    self.link.machine.set_accepted(false);
                    log::info!("waiting for `fleetd-key accept {}` on the server", hello.id);
                    heartbeat_ms
                }
                Notice::Admitted { heartbeat_ms } => {
                    log::info!("linked to {}", self.connection.remote_address());
                    self.link.machine.set_accepted(true);
                    self.link.journal.note_link(true);
                    admitted = true;
                    heartbeat_ms
                }
                Notice::Pace { heartbeat_ms } => heartbeat_ms,
                Notice::Bearings(bearings) => {
                    self.learn(bearings.open()?).await?;
                    continue;
                }
            };
            let heartbeat = Duration::from_millis(heartbeat_ms.max(100).into());
            self.admission.send_replace(Some(Admission { admitted, heartbeat }));
        }
    }

    async fn learn(&self, bearings: Bearings) -> Result<()> {
        let credentials = self.link.credentials.clone();
        let key = bearings.key;
        let dialled = self.dialled.clone();
        match spawn_blocking(move || credentials.learn(bearings, dialled)).await? {
            Ok(true) => {
                log::info!("the server's key is now {key}");
                self.has_new_pin.notify_one();
            }
            Ok(false) => {}
            Err(error) => log::warn!("cannot keep the server's key and addresses: {error:#}"),
        }
        Ok(())
    }

    async fn report(&self, mut stream: SendStream) -> Result<Infallible> {
        let mut admission = self.admission.subscribe();
        let mut services = self.link.machine.services();
        let mut introduced = false;
        let mut last_report = Instant::now();
        loop {
            let Some(Admission { admitted, heartbeat }) = *admission.borrow_and_update() else {
                admission.changed().await?;
                continue;
            };
            let report = if admitted && !introduced {
                introduced = true;
                let machine = self.link.machine.clone();
                let grains = Json::new(&spawn_blocking(move || machine.grains()).await?);
                Report::Facts { grains, services: Json::new(&*services.borrow_and_update()) }
            } else if introduced && self.was_displaced.swap(false, SeqCst) {
                Report::Displaced
            } else {
                tokio::select! {
                    () = self.has_new_pin.notified(), if introduced => Report::Pinned(self.link.credentials.bearings().key),
                    () = sleep_until(last_report + heartbeat) => Report::Heartbeat,
                    Ok(()) = services.changed(), if introduced => Report::Services(Json::new(&*services.borrow_and_update())),
                    _ = admission.changed() => continue,
                }
            };
            wire::send(&mut stream, &report).await?;
            last_report = Instant::now();
        }
    }

    /// A live server acknowledges every heartbeat, so it needs no heartbeat of its own.
    async fn watch_for_silence(&self) -> Result<Infallible> {
        let mut admission = self.admission.subscribe();
        timeout(limits::HANDSHAKE_TIME, admission.wait_for(Option::is_some)).await??;
        let mut missed = 0;
        while missed < MISSED_HEARTBEATS {
            let received = self.connection.stats().udp_rx.datagrams;
            sleep_until(Instant::now() + self.heartbeat().unwrap_or(limits::HANDSHAKE_TIME)).await;
            missed = if self.connection.stats().udp_rx.datagrams == received { missed + 1 } else { 0 };
        }
        bail!("the server fell silent")
    }

    /// QUIC caps the streams that are open at once, and so the jobs.
    async fn accept_jobs(&self) -> Result<Infallible> {
        loop {
            let (send, receive) = self.connection.accept_bi().await?;
            tokio::spawn(jobs::serve(self.link.clone(), send, receive));
        }
    }
}
