//! Runs the `git` program: with a deadline, and without prompts, hooks or any settings of this machine.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{Output, Stdio};

use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use fleetd_shared::text::{abridge, printable, shell_quote};
use fleetd_shared::units::show_duration;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};

use crate::config::git::{GitSettings, SshFiles};
use crate::config::git_url::{GitUrl, Protocol};
use crate::error::{Error, Result};

/// All that git gets of the server's environment, in either case.
const INHERITED: &[&str] = &["PATH", "HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"];
const CONFIG: &[&str] = &[
    "core.hooksPath=/dev/null",
    "gc.autoDetach=false",
    "maintenance.autoDetach=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=60",
];
const SSH: &str = "ssh -F /dev/null -o BatchMode=yes -o IdentitiesOnly=yes -o IdentityAgent=none \
                   -o StrictHostKeyChecking=yes -o GlobalKnownHostsFile=/dev/null -o UpdateHostKeys=no \
                   -o ConnectTimeout=20 -o ServerAliveInterval=20";
/// The token travels in the environment, which other users cannot read as they can a command line.
const CREDENTIAL_HELPER: &str =
    r#"!give() { printf 'username=%s\npassword=%s\n' "$FLEETD_GIT_USER" "$FLEETD_GIT_TOKEN"; }; give"#;
/// Enough to list the most files that a commit may have.
const OUTPUT_SIZE: u64 = limits::GIT_FILES as u64 * 400;
const COMPLAINT_SIZE: u64 = 64 << 10;
const COMPLAINT_SHOWN: usize = 600;

pub(super) struct Git {
    command: Command,
    token: Option<Secret>,
}

impl Git {
    /// For the bare repository in this folder. It can reach no other.
    pub fn of(repository: &Path) -> Self {
        let mut command = Command::new("git");
        let is_inherited = |name: &std::ffi::OsStr| INHERITED.iter().any(|known| name.eq_ignore_ascii_case(known));
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| is_inherited(name)));
        command.current_dir(repository).env("GIT_DIR", repository).env("HOME", repository).env("LC_ALL", "C");
        command.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_TERMINAL_PROMPT", "0").env("GIT_ALLOW_PROTOCOL", "none");
        command.args(CONFIG.iter().flat_map(|setting| ["-c", setting]));
        Self { command, token: None }
    }

    pub fn writing_to(mut self, folder: &Path) -> Self {
        self.command.current_dir(folder).env("GIT_WORK_TREE", folder);
        self
    }

    /// Lets it reach `url`. Only the host of the followed repository gets a credential.
    pub fn reaching(mut self, url: &GitUrl, settings: &GitSettings) -> Result<Self> {
        if url.protocol == Protocol::Ssh {
            let files = settings.ssh.as_ref().filter(|_| url.host == settings.url.host).ok_or_else(|| {
                let cause = format!("the server has no ssh key for {}", url.host);
                Error::invalid(cause, "give it a URL with https://, or a relative one like ../formula.git")
            })?;
            self.command.env("GIT_ALLOW_PROTOCOL", "ssh").env("GIT_SSH_COMMAND", ssh_command(files));
            return Ok(self);
        }
        self.command.env("GIT_ALLOW_PROTOCOL", if url.protocol == Protocol::Http { "http:https" } else { "https" });
        let origin = settings.url.origin();
        if url.origin() != origin {
            return Ok(self);
        }
        self.command.envs(settings.ca_file.iter().map(|file| ("GIT_SSL_CAINFO", file)));
        if let Some(file) = &settings.token {
            let token = file.read().map_err(Error::Unavailable)?;
            // Git asks a helper that is set for one origin about no other, so a redirect takes no token along.
            self.command.arg("-c").arg(format!("credential.{origin}.helper={CREDENTIAL_HELPER}"));
            self.command.env("FLEETD_GIT_USER", &settings.user).env("FLEETD_GIT_TOKEN", token.expose());
            self.token = Some(token);
        }
        Ok(self)
    }

    /// Gives what it printed.
    pub async fn run(mut self, arguments: &[&str]) -> Result<Vec<u8>> {
        let output = self.output(arguments).await?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let mut complaint = String::from_utf8_lossy(&output.stderr).into_owned();
        if let Some(token) = &self.token {
            complaint = complaint.replace(token.expose(), "<secret>");
        }
        Err(failure(&complaint.split_whitespace().collect::<Vec<_>>().join(" ")))
    }

    /// For a command that says no by exiting with 1.
    pub async fn ask(mut self, arguments: &[&str]) -> Result<bool> {
        let output = self.output(arguments).await?;
        match output.status.code() {
            Some(code @ (0 | 1)) => Ok(code == 0),
            _ => Err(failure(String::from_utf8_lossy(&output.stderr).trim())),
        }
    }

    async fn output(&mut self, arguments: &[&str]) -> Result<Output> {
        self.command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = self.command.process_group(0).spawn().map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::unavailable("the server has no `git` program", "install git there"),
            _ => error.into(),
        })?;
        let late = |_| {
            let cause = format!("git took more than the limit of {}", show_duration(limits::GIT_TIME));
            Error::unavailable(cause, "check the way to the git host, and the size of the repository")
        };
        tokio::time::timeout(limits::GIT_TIME, Running(child).finish()).await.map_err(late)?
    }
}

/// Git with the programs that it starts. They all end when this is dropped.
struct Running(Child);

impl Running {
    async fn finish(mut self) -> Result<Output> {
        let (stdout, stderr) = (self.0.stdout.take(), self.0.stderr.take());
        let (stdout, stderr) = tokio::try_join!(read_up_to(stdout, OUTPUT_SIZE), read_up_to(stderr, COMPLAINT_SIZE))
            .map_err(|error| Error::invalid(error.to_string(), "check the URL, and the size of the repository"))?;
        Ok(Output { status: self.0.wait().await?, stdout, stderr })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(id) = self.0.id() {
            let _ = killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL);
        }
    }
}

async fn read_up_to(pipe: Option<impl AsyncRead + Unpin>, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    pipe.ok_or(ErrorKind::BrokenPipe)?.take(limit + 1).read_to_end(&mut bytes).await?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("git printed more than {limit} bytes")));
    }
    Ok(bytes)
}

fn ssh_command(SshFiles { key, known_hosts }: &SshFiles) -> String {
    let known_hosts = format!("UserKnownHostsFile=\"{}\"", known_hosts.display());
    format!("{SSH} -i {} -o {}", shell_quote(&key.to_string_lossy()), shell_quote(&known_hosts))
}

fn failure(complaint: &str) -> Error {
    const NEXT_STEPS: &[(&str, &str)] = &[
        ("could not read Username", "the host wants a login, and only that of git-url gets the one in git-token-file"),
        ("Authentication failed", "check git-token-file and git-user"),
        ("Host key verification failed", "check git-known-hosts"),
        ("Permission denied (", "check git-ssh-key"),
        ("couldn't find remote ref", "check git-branch"),
    ];
    let cause = format!("git says: {}", printable(&abridge(complaint, COMPLAINT_SHOWN)));
    match NEXT_STEPS.iter().find(|(sign, _)| complaint.contains(sign)) {
        Some((_, next_step)) => Error::unavailable(cause, *next_step),
        None => Error::Unavailable(cause.into()),
    }
}
