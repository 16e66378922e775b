//! A job's output as it comes, for whoever follows it on any server. A watcher is never waited for.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use fleetd_shared::job::JobId;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::sync::lock;
use fleetd_store::ServerId;
use tokio::sync::mpsc;

use super::peers::Outbox;
use super::{Jobs, Work};
use crate::api::CallEvent;

/// Both streams of a command at their limit, with room for the agent's notices.
const BYTES_PER_MACHINE: usize = 3 * limits::COMMAND_OUTPUT;

/// Those who follow jobs on this server.
#[derive(Clone, Default)]
pub(super) struct Watchers(Arc<Mutex<HashMap<JobId, Watcher>>>);

struct Watcher {
    events: mpsc::WeakSender<CallEvent>,
    /// The machines that it has missed an event of. Going on after a gap would show wrong output.
    missed: HashSet<NodeId>,
}

impl Watchers {
    pub fn pass(&self, job: &JobId, event: CallEvent) -> bool {
        let (CallEvent::Output { id, .. } | CallEvent::State { id, .. }) = &event else { return false };
        let id = id.clone();
        let mut watchers = lock(&self.0);
        let Some(watcher) = watchers.get_mut(job).filter(|watcher| !watcher.missed.contains(&id)) else { return false };
        let is_sent = watcher.events.upgrade().is_some_and(|events| events.try_send(event).is_ok());
        if !is_sent {
            watcher.missed.insert(id);
        }
        is_sent
    }
}

/// Where one machine's events go.
pub(super) struct LiveFeed {
    job: JobId,
    destination: Destination,
    pub wants_commands: bool,
    room: AtomicUsize,
}

enum Destination {
    Here(Watchers),
    Peer(ServerId, Outbox),
}

impl LiveFeed {
    pub fn pass(&self, size: usize, event: CallEvent) {
        let room = self.room.load(SeqCst).saturating_sub(size);
        let is_sent = match &self.destination {
            _ if room == 0 => false,
            Destination::Here(watchers) => watchers.pass(&self.job, event),
            Destination::Peer(server, outbox) => outbox.try_send_event(*server, &self.job, event),
        };
        self.room.store(if is_sent { room } else { 0 }, SeqCst);
    }
}

impl Jobs {
    /// The events come for as long as the caller keeps the sender.
    pub fn watch(&self, job: &JobId, events: &mpsc::Sender<CallEvent>) {
        let mut watchers = lock(&self.watchers.0);
        watchers.retain(|_, watcher| watcher.events.strong_count() > 0);
        watchers.insert(job.clone(), Watcher { events: events.downgrade(), missed: HashSet::new() });
    }

    pub(super) fn live_feed(&self, server: ServerId, job: &JobId, work: &Work) -> LiveFeed {
        let destination = match server == self.cluster.id {
            true => Destination::Here(self.watchers.clone()),
            false => Destination::Peer(server, self.peers.outbox.clone()),
        };
        let wants_commands = matches!(work, Work::Host(_) | Work::Reboot(_));
        LiveFeed { job: job.clone(), destination, wants_commands, room: BYTES_PER_MACHINE.into() }
    }
}
