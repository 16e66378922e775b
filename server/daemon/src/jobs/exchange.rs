//! The server's side of one job's stream.

use std::time::Duration;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::limits;
use fleetd_shared::state::{Call, Returned};
use fleetd_shared::wire::{self, Json, Reply, Request, WireError};
use quinn::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, timeout, timeout_at};

use crate::api::Outcome;
use crate::links::Link;

/// How long an agent may take to read one message, or one piece of a file.
const STALL_TIME: Duration = Duration::from_secs(120);

/// Why a job ended before its result.
#[derive(Debug)]
pub(super) enum Halt {
    Lost,
    Mistakes(Vec<Diagnostic>),
    Error(String),
}

impl From<WireError> for Halt {
    fn from(error: WireError) -> Self {
        if matches!(error, WireError::Lost) { Self::Lost } else { Self::Error(error.to_string()) }
    }
}

impl From<anyhow::Error> for Halt {
    fn from(error: anyhow::Error) -> Self {
        Self::Error(format!("{error:#}"))
    }
}

impl From<tokio::time::error::Elapsed> for Halt {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Error("the agent took too long".into())
    }
}

impl From<Halt> for Outcome {
    fn from(halt: Halt) -> Self {
        match halt {
            Halt::Lost => Self::NoAnswer("the link was lost before the job ended".into()),
            Halt::Mistakes(mistakes) => Self::Mistakes(mistakes),
            Halt::Error(error) => Self::Error(error),
        }
    }
}

pub(super) struct Exchange {
    send: SendStream,
    receive: RecvStream,
    deadline: Instant,
}

impl Exchange {
    pub async fn open(link: &Link, request: &Request) -> Result<Self, Halt> {
        let deadline = Instant::now() + limits::RUN_TIME;
        let (send, receive) = timeout_at(deadline, link.connection.open_bi()).await?.map_err(|_| Halt::Lost)?;
        let mut exchange = Self { send, receive, deadline };
        exchange.say(request).await.map(|()| exchange)
    }

    pub async fn say(&mut self, request: &Request) -> Result<(), Halt> {
        Ok(timeout(STALL_TIME, wire::send(&mut self.send, request)).await??)
    }

    pub async fn next(&mut self) -> Result<Reply, Halt> {
        match timeout_at(self.deadline, wire::receive(&mut self.receive, limits::AGENT_FRAME)).await?? {
            Reply::Failed(error) => Err(Halt::Error(error)),
            reply => Ok(reply),
        }
    }

    pub async fn send_file(&mut self, size: u64, mut content: impl AsyncRead + Unpin) -> Result<(), Halt> {
        self.say(&Request::File(Ok(size))).await?;
        let mut buffer = vec![0; size.min(128 << 10) as usize];
        let mut left = size;
        while left > 0 {
            let piece = &mut buffer[..left.min(128 << 10) as usize];
            content
                .read_exact(piece)
                .await
                .map_err(|error| Halt::Error(format!("cannot read a file of the revision: {error}")))?;
            timeout(STALL_TIME, self.send.write_all(piece)).await?.map_err(|_| Halt::Lost)?;
            left -= piece.len() as u64;
        }
        Ok(())
    }
}

pub(super) async fn call(link: &Link, call: &Call) -> Result<Returned, Halt> {
    match Exchange::open(link, &Request::Call(Json::new(call))).await?.next().await? {
        Reply::Returned(returned) => Ok(returned.open()?),
        _ => Err(WireError::Unexpected.into()),
    }
}
