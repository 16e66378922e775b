//! Runs `virsh`, and tells its failures apart.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::time::Duration;

use fleetd_shared::text::shell_quote;
use fleetd_shared::units::show_duration;
use fleetd_shared::{fs, limits};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Url;
use tokio::process::Command;

use crate::providers::ProviderError::{self, Failed, Transient};
use crate::providers::{Result, Setting, SshKey, transcript};

/// What a command calls the file that it is given.
pub(super) const INPUT: &str = "/dev/stdin";
const COMMAND_TIME: Duration = Duration::from_secs(90);
/// A batch is one argument, and Linux limits the length of that.
const BATCH: usize = 200;
const SEPARATOR: &str = "fleetd-end-of-answer";
const PASSING: &[&str] = &[
    "failed to connect to the hypervisor",
    "asynchronous jobs",
    "still being allocated",
    "still in use",
    "state change lock",
    "End of file while reading",
];

/// The commands that change nothing, and so are in a transcript only if they fail.
const QUESTIONS: &[&str] = &[
    "capabilities",
    "domcapabilities",
    "dumpxml",
    "list",
    "net-list",
    "pool-list",
    "snapshot-list",
    "version",
    "vol-dumpxml",
    "vol-list",
    "vol-path",
];

pub(super) struct Virsh {
    uri: String,
    ssh_key: SshKey,
    scratch: PathBuf,
}

impl Virsh {
    pub fn new(uri: &str, ssh_key: SshKey, scratch: PathBuf) -> Self {
        Self { uri: uri.into(), ssh_key, scratch }
    }

    /// `None` for this machine.
    pub fn host(&self) -> Option<String> {
        Url::parse(&self.uri).ok()?.host_str().map(String::from)
    }

    pub fn scratch_folder(&self) -> &std::path::Path {
        &self.scratch
    }

    pub fn is_session(&self) -> bool {
        Url::parse(&self.uri).is_ok_and(|uri| uri.path() == "/session")
    }

    /// Commands as an operator would type them.
    pub fn shown(&self, commands: &[String]) -> String {
        let typed = |command: &String| format!("virsh -c {} {command}", shell_quote(&self.uri));
        commands.iter().map(typed).collect::<Vec<_>>().join(" && ")
    }

    /// A file with no name, so that a crash leaves nothing behind.
    pub fn scratch_file(&self, content: &[u8]) -> Result<File> {
        fs::create_private_dir(&self.scratch)?;
        let mut file = tempfile::tempfile_in(&self.scratch)?;
        file.write_all(content).and_then(|()| file.rewind())?;
        Ok(file)
    }

    pub async fn run(&self, words: &[&str]) -> Result<String> {
        self.answer(words, Stdio::null(), COMMAND_TIME).await
    }

    pub async fn list(&self, words: &[&str]) -> Result<Vec<String>> {
        Ok(self.run(words).await?.lines().map(str::trim).filter(|line| !line.is_empty()).map(String::from).collect())
    }

    /// For a command that reads [`INPUT`].
    pub async fn feed(&self, words: &[&str], text: &str) -> Result<()> {
        self.answer(words, self.scratch_file(text.as_bytes())?.into(), COMMAND_TIME).await.map(drop)
    }

    /// For a command that reads [`INPUT`], and copies a whole disk.
    pub async fn transfer(&self, words: &[&str], input: File) -> Result<()> {
        self.answer(words, input.into(), limits::PROVIDER_TASK_TIME).await.map(drop)
    }

    /// For a command that goes through a whole disk.
    pub async fn run_long(&self, words: &[&str]) -> Result<()> {
        self.answer(words, Stdio::null(), limits::PROVIDER_TASK_TIME).await.map(drop)
    }

    /// Runs commands in one process, which outlives a server that dies. One of them reads [`INPUT`].
    pub async fn feed_together(&self, commands: &[Vec<&str>], text: &str) -> Result<()> {
        let script = commands.iter().map(|words| line(words)).collect::<Vec<_>>().join("; ");
        let names = commands.iter().map(|words| words[0]).collect::<Vec<_>>().join(", ");
        let input = self.scratch_file(text.as_bytes())?.into();
        let output = self.spawn(self.command().arg(script), input, COMMAND_TIME).await?;
        // The exit status is only that of the last.
        if !output.status.success() || String::from_utf8_lossy(&output.stderr).contains("error: ") {
            return Err(self.noted_failure(&names, &output));
        }
        transcript::note(|| format!("virsh {names}: done"));
        Ok(())
    }

    /// Runs many commands over one connection. One that fails has an empty answer.
    pub async fn batch(&self, commands: &[Vec<&str>]) -> Result<Vec<String>> {
        let mut answers = Vec::new();
        for commands in commands.chunks(BATCH) {
            let script: String = commands.iter().map(|words| format!("{}; echo {SEPARATOR};", line(words))).collect();
            let output = self.spawn(self.command().arg(script), Stdio::null(), COMMAND_TIME).await?;
            let (printed, said) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
            let parts: Vec<&str> = printed.split(SEPARATOR).collect();
            if parts.len() != commands.len() + 1 || said.contains("failed to connect") {
                return Err(self.noted_failure("to answer", &output));
            }
            answers.extend(parts[..commands.len()].iter().map(|answer| answer.trim().to_owned()));
        }
        Ok(answers)
    }

    /// Keeps a command that holds a secret out of the process list, and out of virsh's history.
    pub async fn run_hidden(&self, words: &[&str]) -> Result<String> {
        let mut command = self.command();
        // With no runtime folder, a session's socket is in the cache folder, which is about to be hidden.
        let places = ["XDG_RUNTIME_DIR", "XDG_CACHE_HOME"].into_iter().find_map(std::env::var_os).map(PathBuf::from);
        command.envs(places.or_else(|| Some(std::env::home_dir()?.join(".cache"))).map(|at| ("XDG_RUNTIME_DIR", at)));
        let input = self.scratch_file(format!("{}\n", line(words)).as_bytes())?;
        let output = self.spawn(command.env("XDG_CACHE_HOME", "/dev/null"), input.into(), COMMAND_TIME).await?;
        let printed = String::from_utf8_lossy(&output.stdout);
        let answer = printed.lines().find_map(|line| Some(&line[line.find("{\"return\"")?..]));
        transcript::note(|| format!("virsh {}: {}", words[0], if answer.is_some() { "done" } else { "failed" }));
        answer.map(String::from).ok_or_else(|| self.failure(words[0], &output))
    }

    async fn answer(&self, words: &[&str], input: Stdio, time: Duration) -> Result<String> {
        let output = self.spawn(self.command().args(words), input, time).await?;
        if !output.status.success() {
            return Err(self.noted_failure(words[0], &output));
        }
        if !QUESTIONS.contains(&words[0]) {
            transcript::note(|| format!("virsh {}: done", words[0]));
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    fn command(&self) -> Command {
        let mut uri = self.uri.clone();
        if uri.starts_with("qemu+ssh:") {
            let program = self.ssh_key.client_path().to_string_lossy().into_owned();
            let program = utf8_percent_encode(&program, NON_ALPHANUMERIC);
            uri = format!("{uri}{}no_tty=1&command={program}", if uri.contains('?') { '&' } else { '?' });
        }
        let mut command = Command::new("virsh");
        command.env("LC_ALL", "C.UTF-8").env_remove("LANGUAGE").args(["--quiet", "--connect", &uri]);
        command
    }

    async fn spawn(&self, command: &mut Command, input: Stdio, time: Duration) -> Result<Output> {
        let output = tokio::time::timeout(time, command.stdin(input).kill_on_drop(true).output()).await;
        let output =
            output.map_err(|_| Transient(format!("{} did not answer within {}", self.uri, show_duration(time))))?;
        output.map_err(|error| {
            misconfigured(format!("cannot run virsh: {error}"), "install libvirt's client on the server")
        })
    }

    fn noted_failure(&self, action: &str, output: &Output) -> ProviderError {
        // A parser's complaint quotes the XML that it was given.
        transcript::note(|| format!("virsh {action}: {}", complaint(output).split('<').next().unwrap_or_default()));
        self.failure(action, output)
    }

    fn failure(&self, action: &str, output: &Output) -> ProviderError {
        let (said, uri) = (complaint(output), &self.uri);
        let is_shut_out = said.contains("failed to connect") && said.contains("Permission denied");
        if is_shut_out && said.contains("publickey") {
            misconfigured(format!("{uri} refused the server's SSH key"), self.ssh_key.how_to_admit())
        } else if is_shut_out || said.contains("authentication") {
            misconfigured(format!("{uri} refused the server: {said}"), "add the server's user to the group `libvirt`")
        } else if said.contains("Host key verification failed") {
            let file = self.ssh_key.known_hosts_path();
            misconfigured(
                format!("the SSH host key of {uri} has changed"),
                format!("if that is right, remove it from {}", file.display()),
            )
        } else if PASSING.iter().any(|sign| said.contains(sign)) {
            Transient(format!("{uri}: {said}"))
        } else {
            Failed(format!("libvirt refused {action}: {said}"))
        }
    }
}

/// What libvirt said, on one line.
fn complaint(output: &Output) -> String {
    let said = String::from_utf8_lossy(&output.stderr);
    let lines = said.lines().map(|line| line.trim().trim_start_matches("error: ")).filter(|line| !line.is_empty());
    lines.collect::<Vec<_>>().join(": ")
}

pub(super) fn misconfigured(cause: String, next_step: impl Into<String>) -> ProviderError {
    ProviderError::misconfigured(Setting::Address, cause, next_step)
}

/// virsh splits a line into words as a shell does.
fn line(words: &[&str]) -> String {
    words.iter().map(|word| shell_quote(word)).collect::<Vec<_>>().join(" ")
}
