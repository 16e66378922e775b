//! The process that makes an offline plan, from both sides: it reads an order on stdin, and writes its answer to stdout.

use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::text::abridge;
use fleetd_shared::units::show_duration;
use fleetd_shared::{limits, process};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::order::Order;
use super::plan;
use crate::api::OfflinePlan;
use crate::error::{Error, Result};

/// The hidden command of `fleetd` that calls [`work_on_offline_plan`].
pub const WORKER_COMMAND: &str = "offline-planner";
const MOST_THREADS: usize = 4;
const NEXT_STEP: &str = "look for a runaway loop or a giant value, or give a target with fewer machines";

#[derive(Serialize, Deserialize)]
enum Answer {
    Plan(Box<OfflinePlan>),
    Mistakes(Vec<Diagnostic>),
    Refused(String),
}

/// The caller's thread needs the stack that compiling does.
pub fn work_on_offline_plan() -> io::Result<()> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    // The kernel counts whole stacks, however little of them is used.
    let memory = limits::OFFLINE_PLAN_MEMORY + (threads + 1) * fleetd_sls::STACK_SIZE;
    // The server watches the time. This ends the process if the server is gone.
    process::limit_resources(memory, limits::OFFLINE_PLAN_TIME * (threads as u32 + 1))?;
    let order: Order = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let answer = match plan::make(order, threads) {
        Ok(plan) => Answer::Plan(Box::new(plan)),
        Err(Error::Mistakes(mistakes)) => Answer::Mistakes(mistakes),
        Err(refusal) => Answer::Refused(abridge(&refusal.to_string(), 2000).into()),
    };
    io::stdout().write_all(&serde_json::to_vec(&answer)?)
}

/// The process is killed if the client goes away.
pub(super) async fn ask(order: &Order) -> Result<OfflinePlan> {
    // An upgrade may have replaced the program's file, and this link still leads to the one that runs.
    let running = Some(PathBuf::from("/proc/self/exe")).filter(|link| link.exists());
    let mut command = Command::new(running.map_or_else(std::env::current_exe, Ok)?);
    command.arg0("fleetd").arg(WORKER_COMMAND).env_clear();
    let order = serde_json::to_vec(order).map_err(io::Error::from)?;
    let answer = run(command, &order, limits::OFFLINE_PLAN_TIME).await?;
    match serde_json::from_slice(&answer).map_err(io::Error::from)? {
        Answer::Plan(plan) => Ok(*plan),
        Answer::Mistakes(mistakes) => Err(mistakes.into()),
        Answer::Refused(reason) => Err(Error::Invalid(reason.into())),
    }
}

async fn run(mut command: Command, input: &[u8], patience: Duration) -> Result<Vec<u8>> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| io::Error::other(format!("cannot start the planner: {error}")))?;
    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let send = async move {
        // If it stops reading, its exit says why.
        let _ = stdin.expect("it is piped").write_all(input).await;
        Ok(())
    };
    let exchange = async {
        let ((), answer, complaint) = tokio::try_join!(send, read_all(stdout), read_all(stderr))?;
        match child.wait().await? {
            status if status.success() => Ok(answer),
            status => Err(explain(status, &String::from_utf8_lossy(&complaint))),
        }
    };
    let too_slow = || past_limit(&show_duration(patience));
    tokio::time::timeout(patience, exchange).await.map_err(|_| too_slow())?
}

async fn read_all(pipe: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.expect("it is piped").take(limits::OFFLINE_PLAN as u64 + 1).read_to_end(&mut bytes).await?;
    if bytes.len() > limits::OFFLINE_PLAN {
        return Err(past_limit(&limits::bytes(limits::OFFLINE_PLAN)));
    }
    Ok(bytes)
}

fn past_limit(limit: &str) -> Error {
    Error::invalid(format!("the offline plan is past the limit of {limit}"), NEXT_STEP)
}

/// Rust aborts when it is refused memory or runs out of stack, and the kernel kills when it has none left itself.
fn explain(status: ExitStatus, complaint: &str) -> Error {
    if status.signal().is_some() {
        return past_limit(&format!("{} of memory", limits::bytes(limits::OFFLINE_PLAN_MEMORY)));
    }
    Error::Internal(format!("the offline plan hit a bug: {:?}", abridge(complaint.trim(), 500)).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn refusal(program: &str, argument: &str, patience: Duration) -> String {
        let mut command = Command::new(program);
        command.arg(argument);
        run(command, b"", patience).await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn a_process_that_never_ends_or_never_stops_writing_is_refused() {
        assert!(refusal("sleep", "600", Duration::from_millis(50)).await.contains("past the limit of 50ms"));
        assert!(refusal("cat", "/dev/zero", Duration::from_secs(600)).await.contains("past the limit of 32 MiB"));
    }
}
