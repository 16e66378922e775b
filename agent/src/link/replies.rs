//! The sending half of a job's stream.

use std::sync::Arc;
use std::time::Duration;

use fleetd_shared::sync::lock;
use fleetd_shared::wire::{self, Reply, WireError};
use quinn::SendStream;
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

/// How long one message, or one piece of a file, may take before the link counts as lost.
pub(super) const STALL_TIME: Duration = Duration::from_secs(120);
/// Results that come within this time share their packets. A packet for each would cost more than most states do.
const QUEUE_TIME: Duration = Duration::from_millis(100);

/// After one failure it sends nothing more, because half a message may have gone.
#[derive(Clone)]
pub(super) struct ReplySender {
    stream: Arc<Mutex<Option<SendStream>>>,
    queued: Arc<std::sync::Mutex<Vec<Reply>>>,
    runtime: Handle,
}

impl ReplySender {
    pub fn new(stream: SendStream) -> Self {
        Self { stream: Arc::new(Mutex::new(Some(stream))), queued: Arc::default(), runtime: Handle::current() }
    }

    pub async fn send(&self, reply: &Reply) -> Result<(), WireError> {
        self.send_after_queue(Some(reply)).await
    }

    /// For a thread outside the runtime.
    pub fn send_blocking(&self, reply: &Reply) -> Result<(), WireError> {
        self.runtime.block_on(self.send(reply))
    }

    /// It goes before whatever is sent next, or else after a moment.
    pub fn queue(&self, reply: Reply) {
        let mut queued = lock(&self.queued);
        if queued.is_empty() {
            let sender = self.clone();
            self.runtime.spawn(async move {
                sleep(QUEUE_TIME).await;
                sender.send_after_queue(None).await
            });
        }
        queued.push(reply);
    }

    async fn send_after_queue(&self, last: Option<&Reply>) -> Result<(), WireError> {
        let mut slot = self.stream.lock().await;
        let queued = std::mem::take(&mut *lock(&self.queued));
        let mut stream = slot.take().ok_or(WireError::Lost)?;
        for reply in queued.iter().chain(last) {
            timeout(STALL_TIME, wire::send(&mut stream, reply)).await.map_err(|_| WireError::Lost)??;
        }
        *slot = Some(stream);
        Ok(())
    }
}
