//! A job: one call on some machines, which each of them runs at most once.

use std::fmt;
use std::str::FromStr;

use crate::diagnostic::Problem;
use serde::{Deserialize, Serialize};

/// The time of its start and a few random digits, so that ids sort by age.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(String);

impl JobId {
    pub fn generate() -> Self {
        let (time, chance) =
            (jiff::Timestamp::now().strftime("%Y%m%d%H%M%S%6f"), u16::from_ne_bytes(crate::digest::random()));
        Self(format!("{time}{:02}", chance % 100))
    }
}

impl FromStr for JobId {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let is_id = (1..=32).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit());
        is_id
            .then(|| Self(text.into()))
            .ok_or_else(|| Problem::new("this is not a job's id").next("see `fleetd jobs list`"))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

crate::serde_as_text!(JobId);

/// What an agent is told of every job, whatever its kind.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobStart {
    pub id: JobId,
    /// From now, because the two clocks need not agree.
    pub timeout_ms: u64,
    /// Whether commands' output is wanted as it comes.
    pub live: bool,
}

/// Where a piece of a job's live output came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
    /// From the agent itself.
    Notice,
}

/// How many machines work at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Batch {
    Count(usize),
    Percent(usize),
}

impl Batch {
    /// Never less than one.
    pub fn of(self, machines: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => machines.saturating_mul(percent) / 100,
        }
        .max(1)
    }
}

impl FromStr for Batch {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        match (text.trim_end_matches('%').trim().parse(), text.ends_with('%')) {
            (Ok(count @ 1..), false) => Ok(Self::Count(count)),
            (Ok(percent @ 1..=100), true) => Ok(Self::Percent(percent)),
            _ => Err(Problem::new("a batch is a number of machines or a share").next("write it like 5 or 10%")),
        }
    }
}
