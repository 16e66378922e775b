//! The agent's side of one job's stream.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, ensure};
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::limits;
use fleetd_shared::state::StateResult;
use fleetd_shared::wire::{self, Json, Reply, Request, WireError};
use quinn::{RecvStream, SendStream};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::Machine;
use crate::engine::Session;

/// How long one piece of a file may take.
const STALL_TIME: Duration = Duration::from_secs(120);

pub(super) async fn serve(machine: Arc<dyn Machine>, send: SendStream, receive: RecvStream) {
    let mut stream = JobStream { send, receive, runtime: Handle::current() };
    let served = match stream.next().await {
        Ok(Request::Call(call)) => {
            let answer = async {
                let call = call.open()?;
                let returned = spawn_blocking(move || machine.call(&call)).await?;
                stream.say(&Reply::Returned(Json::new(&returned))).await
            };
            answer.await
        }
        Ok(Request::BeginRun) => {
            spawn_blocking(move || stream.run_states(&*machine)).await.unwrap_or_else(|panic| Err(panic.into()))
        }
        Ok(_) => Err(WireError::Unexpected.into()),
        Err(error) => Err(error),
    };
    if let Err(error) = served {
        log::debug!("a job ended early: {error:#}");
    }
}

struct JobStream {
    send: SendStream,
    receive: RecvStream,
    runtime: Handle,
}

impl JobStream {
    async fn next(&mut self) -> Result<Request> {
        Ok(timeout(limits::RUN_TIME, wire::receive(&mut self.receive, limits::SERVER_FRAME)).await??)
    }

    async fn say(&mut self, reply: &Reply) -> Result<()> {
        Ok(timeout(STALL_TIME, wire::send(&mut self.send, reply)).await??)
    }

    fn tell(&mut self, reply: &Reply) -> Result<()> {
        self.runtime.clone().block_on(self.say(reply))
    }

    fn ask(&mut self, reply: &Reply) -> Result<Request> {
        self.tell(reply)?;
        self.runtime.clone().block_on(self.next())
    }

    fn run_states(mut self, machine: &dyn Machine) -> Result<()> {
        let turn = match machine.wait_for_turn() {
            Ok(turn) => turn,
            Err(error) => return self.tell(&Reply::Failed(format!("{error:#}"))),
        };
        let Request::Run(run) = self.ask(&Reply::Ready { grains: Json::new(&machine.grains()) })? else {
            return Err(WireError::Unexpected.into());
        };
        machine.run(&turn, &run.open()?, &mut self);
        let services = Json::new(&*machine.services().borrow());
        self.tell(&Reply::Finished(services))
    }

    fn read_some(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let read = self.runtime.block_on(async { timeout(STALL_TIME, self.receive.read(buffer)).await })?;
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

    fn render(&mut self, state: usize) -> Result<Content> {
        match self.ask(&Reply::Render(state.try_into()?))? {
            Request::Rendered(content) => content.map_err(Error::msg),
            _ => Err(WireError::Unexpected.into()),
        }
    }

    fn report(&mut self, result: StateResult) {
        // With the link gone, finishing the run leaves the machine in better shape than stopping halfway.
        let _ = self.tell(&Reply::Result(Json::new(&result)));
    }
}
