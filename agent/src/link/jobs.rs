//! The agent's side of one job's stream.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, ensure};
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::job::{JobId, JobStart};
use fleetd_shared::limits;
use fleetd_shared::state::StateResult;
use fleetd_shared::sync::lock;
use fleetd_shared::wire::{self, Json, Reply, Request, WireError};
use quinn::{RecvStream, SendStream};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::Link;
use super::journal::{Entry, Journal};
use crate::control::Control;
use crate::engine::Session;
use crate::{Machine, upgrade};

/// How long one message, or one piece of a file, may take.
const STALL_TIME: Duration = Duration::from_secs(120);
/// Results that come within this time share their packets. A packet for each would cost more than most states do.
const GATHER_TIME: Duration = Duration::from_millis(100);

pub(super) async fn serve(link: Link, send: SendStream, receive: RecvStream) {
    let (journal, credentials) = (link.journal.clone(), link.credentials.clone());
    let abandoned = send.stopped();
    let voice = Voice { send: Arc::new(Mutex::new(Some(send))), gathered: Arc::default(), runtime: Handle::current() };
    let mut stream = JobStream { voice, receive, entry: None };
    let served = async {
        match stream.next().await? {
            Request::Job(start) => {
                let request = stream.next().await?;
                let (entry, is_new) = enter(&journal, start.id.clone()).await?;
                if !is_new {
                    return stream.replay(&entry).await;
                }
                stream.entry = Some(entry.clone());
                let performed = stream.perform(link, request, Some(start), entry.cancelled.clone()).await;
                let cause = performed.as_ref().err().map_or(String::new(), |error| format!(": {error:#}"));
                entry.add(Reply::Failed(format!("the job was broken off{cause}")));
                performed
            }
            Request::Collect(id) => {
                link.upgrader.iter().for_each(|upgrader| upgrader.asked.notify_one());
                stream.replay(&*close(&journal, id, "it never reached this machine, and was not run").await?).await
            }
            Request::Cancel(id) => close(&journal, id, "it was cancelled before it began")
                .await
                .map(|entry| entry.cancelled.store(true, SeqCst)),
            Request::Forget(id) => {
                journal.forget(&id);
                Ok(())
            }
            Request::HasBegun(id) => {
                stream.voice.say(&Reply::Begun(spawn_blocking(move || journal.has(&id)).await?)).await
            }
            Request::Recheck { .. } => {
                let report = Json::new(&*link.machine.services().borrow());
                stream.voice.say(&Reply::Finished(report)).await
            }
            Request::NewKey => stream.voice.say(&Reply::NewKey(credentials.prepare_key())).await,
            Request::UseKey(key) => match spawn_blocking(move || credentials.switch_key(key)).await? {
                Err(error) => stream.voice.say(&Reply::Failed(format!("{error:#}"))).await,
                switched => switched,
            },
            // A template's question is of no use once nobody waits for the answer.
            request @ Request::Call(_) => {
                let cancelled = Arc::new(AtomicBool::new(false));
                tokio::select! {
                    biased;
                    performed = stream.perform(link, request, None, cancelled.clone()) => performed,
                    _ = abandoned => {
                        cancelled.store(true, SeqCst);
                        Ok(())
                    }
                }
            }
            request => stream.perform(link, request, None, Arc::default()).await,
        }
    };
    if let Err(error) = served.await {
        log::debug!("a job ended early: {error:#}");
    }
}

async fn enter(journal: &Arc<Journal>, id: JobId) -> Result<(Arc<Entry>, bool)> {
    let journal = journal.clone();
    Ok(spawn_blocking(move || journal.enter(&id)).await?)
}

/// A job's entry. If the job has not begun, it ends for this reason, and can no longer begin.
async fn close(journal: &Arc<Journal>, id: JobId, reason: &str) -> Result<Arc<Entry>> {
    let (entry, is_new) = enter(journal, id).await?;
    if is_new {
        entry.add(Reply::Failed(reason.into()));
    }
    Ok(entry)
}

/// The sending half of the stream. After one failure it stays silent, because half a message may have gone.
#[derive(Clone)]
struct Voice {
    send: Arc<Mutex<Option<SendStream>>>,
    gathered: Arc<std::sync::Mutex<Vec<Reply>>>,
    runtime: Handle,
}

impl Voice {
    async fn say(&self, reply: &Reply) -> Result<()> {
        self.send_gathered(Some(reply)).await
    }

    async fn send_gathered(&self, last: Option<&Reply>) -> Result<()> {
        let mut slot = self.send.lock().await;
        let gathered = std::mem::take(&mut *lock(&self.gathered));
        let mut send = slot.take().ok_or(WireError::Lost)?;
        for reply in gathered.iter().chain(last) {
            timeout(STALL_TIME, wire::send(&mut send, reply)).await??;
        }
        *slot = Some(send);
        Ok(())
    }

    /// It goes before whatever is said next, or else after a moment.
    fn mention(&self, reply: Reply) {
        let mut gathered = lock(&self.gathered);
        if gathered.is_empty() {
            let voice = self.clone();
            self.runtime.spawn(async move {
                sleep(GATHER_TIME).await;
                voice.send_gathered(None).await
            });
        }
        gathered.push(reply);
    }

    fn tell(&self, reply: &Reply) -> Result<()> {
        self.runtime.block_on(self.say(reply))
    }
}

struct JobStream {
    voice: Voice,
    receive: RecvStream,
    entry: Option<Arc<Entry>>,
}

impl JobStream {
    async fn next(&mut self) -> Result<Request> {
        let request = timeout(limits::RUN_TIME, wire::receive(&mut self.receive, limits::SERVER_FRAME)).await?;
        if let Err(WireError::Malformed(_)) = request {
            let refusal = format!("the request is not understood; {}", crate::too_old());
            self.voice.say(&Reply::Failed(refusal)).await?;
        }
        Ok(request?)
    }

    async fn replay(&self, entry: &Entry) -> Result<()> {
        for reply in timeout(limits::RUN_TIME, entry.result()).await? {
            self.voice.say(&reply).await?;
        }
        Ok(())
    }

    async fn perform(
        mut self,
        link: Link,
        request: Request,
        start: Option<JobStart>,
        cancelled: Arc<AtomicBool>,
    ) -> Result<()> {
        let time = start
            .as_ref()
            .map_or(limits::RUN_TIME, |start| Duration::from_millis(start.timeout_ms).min(limits::RUN_TIME));
        let voice = self.voice.clone();
        let control = Control {
            cancelled,
            deadline: Instant::now() + time,
            is_live: start.as_ref().is_some_and(|start| start.live),
            listener: Box::new(move |stream, text| drop(voice.tell(&Reply::Output(stream, text)))),
        };
        let work = move || match (request, start) {
            (Request::Call(call), _) => self.conclude(Reply::Returned(Json::new(&link.machine.call(&call.open()?)))),
            (Request::BeginRun, _) => self.run_states(&*link.machine),
            (Request::Grains, _) => self.voice.tell(&Reply::Ready { grains: Json::new(&link.machine.grains()) }),
            (Request::Upgrade(order), Some(start)) => {
                let outcome = upgrade::carry_out(&link, &start.id, &order.open()?, &mut self);
                self.conclude(upgrade::reply(outcome))
            }
            _ => Err(WireError::Unexpected.into()),
        };
        spawn_blocking(|| control.govern(work)).await?
    }

    /// Sends a part of the result, and holds it in case it does not arrive.
    fn conclude(&self, reply: Reply) -> Result<()> {
        self.entry.iter().for_each(|entry| entry.add(reply.clone()));
        self.voice.tell(&reply)
    }

    fn ask(&mut self, reply: &Reply) -> Result<Request> {
        self.voice.tell(reply)?;
        self.voice.runtime.clone().block_on(self.next())
    }

    fn run_states(&mut self, machine: &dyn Machine) -> Result<()> {
        let turn = match machine.wait_for_turn() {
            Ok(turn) => turn,
            Err(error) => return self.conclude(Reply::Failed(format!("{error:#}"))),
        };
        let Request::Run(run) = self.ask(&Reply::Ready { grains: Json::new(&machine.grains()) })? else {
            return Err(WireError::Unexpected.into());
        };
        machine.run(&turn, &run.open()?, self);
        let services = Json::new(&*machine.services().borrow());
        self.conclude(Reply::Finished(services))
    }

    fn read_some(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let read = self.voice.runtime.block_on(async { timeout(STALL_TIME, self.receive.read(buffer)).await })?;
        Ok(read.ok().flatten().ok_or(WireError::Lost)?)
    }
}

impl Session for JobStream {
    fn fetch(&mut self, digest: Digest, out: &mut dyn Write) -> Result<()> {
        let Request::File(size) = self.ask(&Reply::Need(digest))? else { return Err(WireError::Unexpected.into()) };
        let mut left = size.map_err(Error::msg)?;
        ensure!(left <= limits::FILE as u64, "the file is over the limit of {}", limits::bytes(limits::FILE));
        let mut buffer = vec![0; left.min(64 << 10) as usize];
        // After a failed write the rest is still read, or it would be taken for the next message.
        let mut written = Ok(());
        while left > 0 {
            let wanted = left.min(buffer.len() as u64) as usize;
            let read = self.read_some(&mut buffer[..wanted])?;
            written = written.and_then(|()| out.write_all(&buffer[..read]));
            left -= read as u64;
        }
        Ok(written?)
    }

    fn render(&mut self, ticket: usize) -> Result<Content> {
        match self.ask(&Reply::Render(ticket.try_into()?))? {
            Request::Rendered(content) => content.map_err(Error::msg),
            _ => Err(WireError::Unexpected.into()),
        }
    }

    fn report(&mut self, result: StateResult) {
        // With the link gone, finishing the run leaves the machine in better shape than stopping halfway.
        let reply = Reply::Result(Json::new(&result));
        let has_changed = !result.changes.is_empty();
        self.entry.iter().for_each(|entry| entry.add(reply.clone()));
        // A change is told at once, because the next state may reboot the machine.
        if has_changed { drop(self.voice.tell(&reply)) } else { self.voice.mention(reply) }
    }
}
