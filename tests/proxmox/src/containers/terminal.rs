//! A program on a pseudo-terminal, whose output any number of connections can follow.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tokio::sync::mpsc::UnboundedSender;

pub(super) type Follower = UnboundedSender<Vec<u8>>;

pub(super) struct Terminal {
    master: PtyMaster,
    program: Pid,
    /// `None` once the program has ended.
    followers: Mutex<Option<Vec<Follower>>>,
}

impl Terminal {
    pub fn open(command: &[String], follower: Follower) -> io::Result<Arc<Self>> {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
        grantpt(&master)?;
        unlockpt(&master)?;
        let slave =
            File::options().read(true).write(true).custom_flags(OFlag::O_NOCTTY.bits()).open(ptsname_r(&master)?)?;
        let mut child = Command::new("setsid")
            .arg("--ctty")
            .args(command)
            .env("TERM", "xterm-256color")
            .stdin(slave.try_clone()?)
            .stdout(slave.try_clone()?)
            .stderr(slave)
            .spawn()?;
        let program = Pid::from_raw(child.id().cast_signed());
        let terminal = Arc::new(Self { master, program, followers: Mutex::new(Some(vec![follower])) });
        let reader = terminal.clone();
        std::thread::spawn(move || {
            reader.pass_output_on();
            child.wait()
        });
        Ok(terminal)
    }

    fn followers(&self) -> MutexGuard<'_, Option<Vec<Follower>>> {
        self.followers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Output that nobody follows is lost.
    fn pass_output_on(&self) {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = (&self.master).read(&mut buffer) {
            if let Some(followers) = self.followers().as_mut() {
                followers.retain(|follower| follower.send(buffer[..length].into()).is_ok());
            }
        }
        *self.followers() = None;
    }

    /// False if the program has ended.
    pub fn follow(&self, follower: &Follower) -> bool {
        self.followers().as_mut().map(|followers| followers.push(follower.clone())).is_some()
    }

    pub fn is_open(&self) -> bool {
        self.followers().is_some()
    }

    pub fn type_in(&self, bytes: &[u8]) -> io::Result<()> {
        (&self.master).write_all(bytes)
    }

    pub fn close(&self) {
        // While there are followers the program has not been waited for, so its id is still its own.
        if self.followers().is_some() {
            let _ = killpg(self.program, Signal::SIGKILL).or_else(|_| kill(self.program, Signal::SIGKILL));
        }
    }
}
