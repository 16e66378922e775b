//! The lock that lets one state run at a time, and the command that its holder has started.
//!
//! A command outlives an agent that is killed. So the lock file names it, and the next holder sees it to its end first.
//! The file has two lines: the kernel's boot id with the command's deadline, and the command's `/proc/PID/stat`.

use std::cell::RefCell;
use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use fleetd_shared::{fs, limits};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};

use super::{Host, kernel_boot_id};
use crate::job;

/// How long an interrupted command has between SIGTERM and SIGKILL.
pub(super) const GRACE_TIME: Duration = Duration::from_secs(2);

thread_local! {
    static RECORDING_IN: RefCell<Option<Arc<File>>> = const { RefCell::new(None) };
}

pub(crate) fn path(host: &Host) -> PathBuf {
    host.data_dir.join("run.lock")
}

pub(crate) fn is_held(host: &Host) -> bool {
    File::open(path(host)).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
}

/// In ticks since the kernel booted.
pub(crate) fn start_time_of_init() -> Option<u64> {
    Some(Process::from_stat(&std::fs::read_to_string("/proc/1/stat").ok()?)?.start_time)
}

/// It is a file lock, so `fleetd call --local` and the agent take turns too.
pub(crate) struct RunLock {
    file: Arc<File>,
}

impl RunLock {
    /// Waits for the run in progress, and for a command that an earlier run left behind.
    pub fn acquire(host: &Host) -> Result<Self> {
        fs::create_private_dir(&host.data_dir)?;
        let path = path(host);
        let file = File::options().create(true).append(true).open(&path);
        let file = file.map_err(|error| fs::at(&path, "open", error))?;
        let is_ours = job::wait_until(limits::RUN_TIME, || match file.try_lock() {
            Err(TryLockError::Error(error)) => Err(fs::at(&path, "lock", error).into()),
            taken => Ok(taken.is_ok()),
        })?;
        ensure!(is_ours, "another state run still holds {}", path.display());

        if let Some(orphan) = Orphan::find(&std::fs::read(&path)?) {
            // A machine that is a folder boots when its agent starts, and no command survives a boot.
            let patience = if host.scratch_root.is_some() { Duration::ZERO } else { orphan.time_left };
            orphan.wait_or_end(patience)?;
        }
        Ok(Self { file: Arc::new(file) })
    }

    /// Each command that this thread starts during `work` is named in the lock file.
    pub fn record_commands<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Reset;
        impl Drop for Reset {
            fn drop(&mut self) {
                RECORDING_IN.take();
            }
        }
        RECORDING_IN.set(Some(self.file.clone()));
        let _reset = Reset;
        work()
    }
}

/// Has a command name itself in the lock file as it starts, if this thread records its commands. The agent could be
/// killed before it had written the process id, even by that very command.
#[allow(unsafe_code)]
pub(super) fn record(command: &mut Command, time_limit: Duration) {
    let Some(file) = RECORDING_IN.with_borrow(Clone::clone) else { return };
    let (Some(boot), Some(now)) = (kernel_boot_id(), uptime()) else { return };
    let deadline = (now + time_limit).as_secs_f64();
    if let Err(error) = file.set_len(0).and_then(|()| writeln!(&*file, "{boot} {deadline}")) {
        // A full disk must not stop the very command that would clear it.
        log::warn!("cannot record the command in the run's lock file: {error}");
        return;
    }
    let copy_own_stat = move || {
        let mut buffer = [0; 1024];
        let _ = rustix::fs::open(c"/proc/self/stat", OFlags::RDONLY, Mode::empty())
            .and_then(|stat| rustix::io::read(stat, &mut buffer[..]))
            .and_then(|length| rustix::io::write(&*file, &buffer[..length]));
        Ok(())
    };
    // SAFETY: between fork and exec this makes four system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(copy_own_stat) };
}

/// A command that is still running, though the run that started it is gone.
struct Orphan {
    process: Process,
    time_left: Duration,
}

impl Orphan {
    /// Only the command itself counts. What it left running when it ended, it meant to.
    fn find(record: &[u8]) -> Option<Self> {
        let record = String::from_utf8_lossy(record);
        let (header, stat) = record.split_once('\n')?;
        let (boot, deadline) = header.split_once(' ')?;
        let process = Process::from_stat(stat)?;
        if boot != kernel_boot_id()? || !process.is_running() {
            return None;
        }
        let deadline = Duration::try_from_secs_f64(deadline.parse().ok()?).ok()?;
        Some(Self { process, time_left: deadline.saturating_sub(uptime()?) })
    }

    /// Ending a command halfway may do harm, so it gets the time that it would have had.
    fn wait_or_end(&self, patience: Duration) -> Result<()> {
        let pid = self.process.pid;
        let has_ended = || Ok(!self.process.is_running());
        if !patience.is_zero() {
            job::notice(&format!("waiting for process {pid}, which an interrupted run started"));
        }
        if job::wait_until(patience, has_ended)? {
            return Ok(());
        }
        job::notice(&format!("ending process {pid}, which an interrupted run started"));
        // Every command leads a process group of its own. The group may be empty by now.
        let _ = killpg(pid, Signal::SIGTERM);
        job::wait_until(GRACE_TIME, has_ended)?;
        let _ = killpg(pid, Signal::SIGKILL);
        ensure!(job::wait_until(GRACE_TIME, has_ended)?, "process {pid} of an interrupted run cannot be ended");
        Ok(())
    }
}

/// The kernel uses a process id again, but never with the same start time within one boot.
#[derive(PartialEq)]
struct Process {
    pid: Pid,
    start_time: u64,
}

impl Process {
    /// `None` for one that has ended and is not yet reaped.
    fn from_stat(stat: &str) -> Option<Self> {
        let (pid, _) = stat.split_once(' ')?;
        let (_, after_name) = stat.rsplit_once(") ")?;
        let mut fields = after_name.split(' ');
        if matches!(fields.next()?, "Z" | "X") {
            return None;
        }
        // `proc_pid_stat(5)` has the state as field 3, and the start time as field 22.
        let start_time = fields.nth(18)?.parse().ok()?;
        Some(Self { pid: Pid::from_raw(pid.parse().ok()?), start_time })
    }

    fn is_running(&self) -> bool {
        let stat = std::fs::read(format!("/proc/{}/stat", self.pid)).unwrap_or_default();
        Self::from_stat(&String::from_utf8_lossy(&stat)).is_some_and(|found| found == *self)
    }
}

/// Unlike the time of day it never jumps, and unlike an `Instant` it means the same to another process.
pub(super) fn uptime() -> Option<Duration> {
    let text = std::fs::read_to_string("/proc/uptime").ok()?;
    Duration::try_from_secs_f64(text.split(' ').next()?.parse().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Child, Stdio};
    use std::sync::Mutex;
    use std::time::Instant;

    use tempfile::TempDir;

    use super::*;
    use crate::job::JobContext;

    fn host(folder: &TempDir) -> Host {
        Host { scratch_root: None, config_dir: folder.path().into(), data_dir: folder.path().into() }
    }

    /// A command that runs until its input is closed, and whose run has let go of the lock.
    fn orphan(host: &Host, time_limit: Duration) -> Child {
        let mut command = Command::new("cat");
        command.stdin(Stdio::piped()).process_group(0);
        RunLock::acquire(host).unwrap().record_commands(|| record(&mut command, time_limit));
        command.spawn().unwrap()
    }

    #[test]
    fn an_orphan_is_waited_for() {
        let folder = tempfile::tempdir().unwrap();
        let mut child = orphan(&host(&folder), Duration::from_secs(600));
        let input = Mutex::new(child.stdin.take());
        let job = JobContext {
            cancelled: Arc::default(),
            deadline: Instant::now() + Duration::from_secs(60),
            is_live: false,
            listener: Box::new(move |_, notice| {
                assert!(notice.starts_with("waiting for process"), "{notice}");
                drop(input.lock().unwrap().take());
            }),
        };
        job.scope(|| {
            RunLock::acquire(&host(&folder)).unwrap();
            assert_eq!(child.try_wait().unwrap().unwrap().code(), Some(0));
        });
    }

    #[test]
    fn an_orphan_past_its_time_limit_is_ended() {
        let folder = tempfile::tempdir().unwrap();
        let mut child = orphan(&host(&folder), Duration::ZERO);
        RunLock::acquire(&host(&folder)).unwrap();
        assert_eq!(child.try_wait().unwrap().unwrap().signal(), Some(Signal::SIGTERM as i32));
    }

    #[test]
    fn another_process_with_the_same_id_is_no_orphan() {
        let folder = tempfile::tempdir().unwrap();
        let mut child = orphan(&host(&folder), Duration::ZERO);
        let record = std::fs::read_to_string(folder.path().join("run.lock")).unwrap();
        let start_time = Orphan::find(record.as_bytes()).unwrap().process.start_time;
        let started_earlier = record.replace(&format!(" {start_time} "), &format!(" {} ", start_time - 1));
        let of_another_boot = record.replace(&kernel_boot_id().unwrap(), "earlier");
        assert!(Orphan::find(started_earlier.as_bytes()).is_none());
        assert!(Orphan::find(of_another_boot.as_bytes()).is_none());
        child.wait().unwrap();
    }
}
