//! One job's file: a line of JSON for each state that it begins, and for each part of its result.
//!
//! Lines are only appended, so a crash costs the last of them at most. A kill costs none, because the kernel has them.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use fleetd_shared::fs;
use fleetd_shared::wire::{Interruption, Json, Reply};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record {
    /// The state with this id has begun.
    State(String),
    Reply(Reply),
}

pub(super) struct JobLog {
    file: File,
    path: PathBuf,
}

impl JobLog {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        path.parent().map_or(Ok(()), fs::create_private_dir)?;
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        Ok(Self { file: file.map_err(|error| fs::at(&path, "create", error))?, path })
    }

    pub fn append(&mut self, record: &Record) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        self.file.write_all(&line).map_err(|error| {
            // What is left would tell of an interruption that did not happen.
            let _ = std::fs::remove_file(&self.path);
            fs::at(&self.path, "write", error)
        })
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data().map_err(|error| fs::at(&self.path, "write", error))
    }
}

/// The whole result of a job that an earlier process began. A job with no end was interrupted.
pub(super) fn read(path: &Path) -> io::Result<Vec<Reply>> {
    let bytes = std::fs::read(path).map_err(|error| fs::at(path, "read", error))?;
    let records = bytes.split(|byte| *byte == b'\n').map_while(|line| serde_json::from_slice(line).ok());
    let mut replies = Vec::new();
    let mut running_state = None;
    for record in records {
        match record {
            Record::State(id) => running_state = Some(id),
            Record::Reply(result @ Reply::Result(_)) => {
                running_state = None;
                replies.push(result);
            }
            Record::Reply(last) => {
                replies.push(last);
                return Ok(replies);
            }
        }
    }
    replies.push(Reply::Interrupted(Json::new(&Interruption::AgentStopped { state: running_state })));
    Ok(replies)
}
