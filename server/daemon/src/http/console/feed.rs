//! What the machines of a running job have said so far. It is kept only for jobs that the console started, in the
//! memory of the server that started them, and only until a machine's result is stored.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use fleetd_shared::job::JobId;
use fleetd_shared::names::NodeId;
use fleetd_shared::state::StateResult;
use fleetd_shared::sync::lock;
use tokio::sync::mpsc;

use crate::api::CallEvent;
use crate::api::words::is_notable;
use crate::http::server::Server;

/// Of each machine's output the end is kept, and of its states the first.
const BYTES_PER_MACHINE: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Feeds(Mutex<HashMap<JobId, HashMap<NodeId, Feed>>>);

#[derive(Clone, Default)]
pub(super) struct Feed {
    pub output: String,
    /// Whether `output` lacks its start.
    pub is_cut: bool,
    pub states_done: usize,
    pub notable: Vec<StateResult>,
    notable_bytes: usize,
}

impl Feeds {
    pub fn of(&self, job: &JobId, id: &NodeId) -> Option<Feed> {
        lock(&self.0).get(job)?.get(id).cloned()
    }
}

pub(super) async fn follow(server: Arc<Server>, job: JobId, mut events: mpsc::Receiver<CallEvent>) {
    let feeds = &server.console.feeds.0;
    while let Some(event) = events.recv().await {
        let mut feeds = lock(feeds);
        let machines = feeds.entry(job.clone()).or_default();
        match event {
            CallEvent::Output { id, text, .. } => {
                let Feed { output, is_cut, .. } = machines.entry(id).or_default();
                *is_cut |= output.len() + text.len() > BYTES_PER_MACHINE;
                let keep_from = |text: &str| text.ceil_char_boundary(text.len().saturating_sub(BYTES_PER_MACHINE));
                output.push_str(&text[keep_from(&text)..]);
                output.drain(..keep_from(output));
            }
            CallEvent::State { id, result } => {
                let feed = machines.entry(id).or_default();
                feed.states_done += 1;
                if is_notable(&result) {
                    feed.notable_bytes += serde_json::to_vec(&result).map_or(0, |json| json.len());
                    feed.notable.extend((feed.notable_bytes <= BYTES_PER_MACHINE).then_some(*result));
                }
            }
            CallEvent::Returned { id, .. } => drop(machines.remove(&id)),
            CallEvent::Started { .. } | CallEvent::Stopped(_) => {}
        }
    }
    lock(feeds).remove(&job);
}
