//! What travels between an agent and its server.
//!
//! The agent opens one control stream, and the server opens one stream for each job. No message from an agent
//! names its sender or its job: the connection's key and the stream say that, so one agent cannot speak for another.
//!
//! bincode is not self-describing. Within a protocol version, variants may only be appended and fields never change.
//! Anything open-ended travels as [`Json`]. An agent passes over a notice that it does not know, and refuses such a
//! request. `docs/compatibility.md` has the promise.

mod codec;

use std::marker::PhantomData;
use std::net::IpAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::codec::{WireError, receive, receive_within, send};
use crate::JsonMap;
use crate::address::HostPort;
use crate::digest::{Content, Digest};
use crate::identity::Fingerprint;
use crate::job::{JobId, JobStart, Stream};
use crate::names::NodeId;
use crate::secret::Secret;
use crate::service::ServiceReport;
use crate::state::{Call, Returned, StateResult, StateRun};

/// Protocol versions, newest first. TLS picks the first that both sides know (ALPN).
pub const PROTOCOLS: &[&str] = &["fleetd/1"];

/// A peer counts as gone after this many heartbeats of silence.
pub const MISSED_HEARTBEATS: u32 = 4;

/// The first message on the control stream, and all that a peer can say before it is admitted.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub id: NodeId,
    pub token: Option<Secret>,
    pub version: String,
    /// Changes at every boot.
    pub boot: String,
    /// The machine's address on its route to the server.
    pub address: IpAddr,
    /// A new program is only showing that it can link, beside the agent that it is to replace.
    pub is_trial: bool,
}

/// From the agent, on the control stream.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Heartbeat,
    /// The answer to [`Notice::Admitted`].
    Facts {
        grains: Json<JsonMap>,
        services: Json<ServiceReport>,
    },
    Services(Json<ServiceReport>),
    /// The agent has stored the new key of [`Notice::Bearings`].
    Pinned(Fingerprint),
    /// Its last link ended with [`Farewell::Replaced`], so another machine that is running has its key.
    Displaced,
}

/// From the server, on the control stream.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Pending {
        heartbeat_ms: u32,
    },
    Admitted {
        heartbeat_ms: u32,
    },
    Pace {
        heartbeat_ms: u32,
    },
    /// Only for an agent that is admitted.
    Bearings(Json<Bearings>),
}

/// Where the servers are, and the key to pin.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Bearings {
    pub key: Fingerprint,
    pub servers: Vec<HostPort>,
}

/// From the server, on a job's stream.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Reply::Returned`].
    Call(Json<Call>),
    /// Asks for the machine's turn to run states. Answered by [`Reply::Ready`].
    BeginRun,
    /// Answered by results, needs and renders, and last by [`Reply::Finished`].
    Run(Json<StateRun>),
    /// Answers [`Reply::Need`]. That many raw bytes follow.
    File(Result<u64, String>),
    /// Answers [`Reply::Render`].
    Rendered(Result<Content, String>),
    /// Comes before a `Call` or a `BeginRun` that must happen at most once, and whose result the agent holds.
    Job(JobStart),
    /// Asks for a job's results again, once it has ended. A job that has not begun by now never will.
    Collect(JobId),
    /// Like the next, it is answered by the end of the stream.
    Cancel(JobId),
    /// The server has stored this job's result.
    Forget(JobId),
    /// Answered by [`Reply::Ready`], with no run after it.
    Grains,
    /// Answered by [`Reply::Begun`].
    HasBegun(JobId),
    /// Asks the agent to make a key, and not to use it yet. Answered by [`Reply::NewKey`].
    NewKey,
    /// The server has recorded that key. The agent keeps it in place of its own, and dials again.
    UseKey(Fingerprint),
    /// Only as a job. Answered by [`Reply::Need`] for the program, unless the agent is that program already. The result
    /// of a change is collected from whichever agent links next.
    Upgrade(Json<Upgrade>),
    /// Marks every health check as stale, and runs it now and then at least every 10 s for this long. Answered at once
    /// by [`Reply::Finished`], with the report in which they are stale.
    Recheck { for_ms: u64 },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Upgrade {
    pub program: Content,
    /// How long the program has to reach a server.
    pub patience_ms: u64,
}

/// What an upgrade returns. Two builds may have the same version.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Upgraded {
    pub changed: bool,
    pub old: String,
    pub new: String,
}

/// From the agent, on a job's stream.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reply {
    Returned(Json<Returned>),
    Ready {
        grains: Json<JsonMap>,
    },
    /// Asks for a file that one of this run's states names.
    Need(Digest),
    /// Asks for the template with this number to be rendered now.
    Render(u32),
    Result(Json<StateResult>),
    Finished(Json<ServiceReport>),
    /// The job could not be started.
    Failed(String),
    /// Whole lines, as they come.
    Output(Stream, String),
    Begun(bool),
    NewKey(Fingerprint),
    /// Ends a job's replies in place of `Finished` or `Returned`, after the results that there are.
    Interrupted(Json<Interruption>),
}

/// Why a job that the agent began did not reach its end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interruption {
    /// The agent was stopped or killed, or the machine restarted.
    AgentStopped {
        /// The id of the state that was being carried out.
        state: Option<String>,
    },
    /// The run needed something from the server, and the link was gone. The states that needed it have no result.
    LinkLost,
}

impl std::fmt::Display for Interruption {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::AgentStopped { state: Some(state) } => write!(f, "the agent stopped during the state `{state}`"),
            Self::AgentStopped { state: None } => f.write_str("the agent stopped before the job ended"),
            Self::LinkLost => f.write_str("the link was lost while the run needed the server"),
        }
    }
}

/// Why a link was closed. It travels as QUIC's close code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[repr(u32)]
pub enum Farewell {
    #[error("the peer is shutting down")]
    Leaving = 1,
    #[error("the key is rejected")]
    Rejected,
    #[error("the key is denied, because another key has this id; see `fleetd-key list` on the server")]
    Denied,
    #[error("the key is revoked")]
    Revoked,
    #[error("the key was deleted")]
    Deleted,
    #[error("too many keys are waiting; accept or delete some on the server, or enrol with `fleetd join`")]
    Full,
    #[error("another agent connected with the same key")]
    Replaced,
    #[error("the peer fell silent")]
    Silent,
    #[error("the link failed")]
    Broken,
    #[error("the trial is passed")]
    Proven,
}

impl Farewell {
    /// Whether dialling again at once would only get the same answer.
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::Rejected | Self::Denied | Self::Revoked | Self::Full | Self::Replaced)
    }

    pub fn close(self, connection: &quinn::Connection) {
        connection.close((self as u32).into(), self.to_string().as_bytes());
    }

    /// What the peer said as it closed the link, if it did.
    pub fn of(connection: &quinn::Connection) -> Option<Self> {
        use Farewell::{Broken, Deleted, Denied, Full, Leaving, Proven, Rejected, Replaced, Revoked, Silent};
        let quinn::ConnectionError::ApplicationClosed(close) = connection.close_reason()? else { return None };
        [Leaving, Rejected, Denied, Revoked, Deleted, Full, Replaced, Silent, Broken, Proven]
            .into_iter()
            .find(|farewell| *farewell as u64 == close.error_code.into_inner())
    }
}

/// A `T` as JSON text, so that it can gain fields, and so that its depth is bounded when it is read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Json<T>(String, #[serde(skip)] PhantomData<fn() -> T>);

impl<T: Serialize + DeserializeOwned> Json<T> {
    pub fn new(value: &T) -> Self {
        Self(serde_json::to_string(value).expect("wire types have only text keys"), PhantomData)
    }

    pub fn open(&self) -> Result<T, WireError> {
        serde_json::from_str(&self.0).map_err(|error| WireError::Malformed(error.to_string()))
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }
}
