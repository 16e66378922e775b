//! The server's way into a hypervisor's shell.

use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use fleetd_shared::address::HostPort;
use fleetd_shared::fs;
use fleetd_shared::text::shell_quote;
use fleetd_shared::units::show_duration;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::ProviderError::{self, Failed, Transient};
use super::{Ended, Setting};

const SSH_TIME: Duration = Duration::from_secs(60);

/// The server's own SSH key, and the host keys that it has seen.
#[derive(Debug, Clone)]
pub struct SshKey {
    directory: PathBuf,
    /// `None` if there is no `ssh-keygen` here, which matters only to sites that use ssh.
    pub public: Option<String>,
}

impl SshKey {
    pub async fn load_or_create(directory: &Path) -> std::io::Result<Self> {
        fs::create_private_dir(directory)?;
        let private = directory.join("id_ed25519");
        if !private.exists() {
            let _ = run(
                Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-C", "fleetd", "-f"]).arg(&private),
                "",
                SSH_TIME,
            )
            .await;
        }
        // The private key may have come from a backup or from another server, so no `.pub` beside it is trusted.
        fs::if_exists(std::fs::remove_file(private.with_extension("pub")))?;
        let derived = run(Command::new("ssh-keygen").args(["-y", "-P", "", "-f"]).arg(&private), "", SSH_TIME).await;
        let public = derived.ok().filter(|output| output.status.success()).map(|output| output.stdout);
        let key =
            Self { directory: directory.into(), public: public.map(|key| String::from_utf8_lossy(&key).trim().into()) };
        let options: Vec<_> = key.options().iter().map(|word| shell_quote(word).into_owned()).collect();
        let client = format!("#!/bin/sh\nexec ssh {} \"$@\"\n", options.join(" "));
        // A server must be able to start on a full disk.
        if std::fs::read_to_string(key.client_path()).ok().as_ref() != Some(&client) {
            fs::write_atomic(&key.client_path(), client.as_bytes(), 0o700)?;
        }
        Ok(key)
    }

    pub fn private_path(&self) -> PathBuf {
        self.directory.join("id_ed25519")
    }

    pub fn known_hosts_path(&self) -> PathBuf {
        self.directory.join("known_hosts")
    }

    /// `ssh` with our options, for libvirt, which takes a program but no options.
    pub(super) fn client_path(&self) -> PathBuf {
        self.directory.join("client")
    }

    /// A host is trusted on first use, and refused if its key changes after that.
    fn options(&self) -> [String; 8] {
        [
            format!("-i{}", self.private_path().display()),
            format!("-oUserKnownHostsFile=\"{}\"", self.known_hosts_path().display()),
            "-oBatchMode=yes".into(),
            "-oIdentitiesOnly=yes".into(),
            "-oConnectTimeout=10".into(),
            "-oServerAliveInterval=15".into(),
            "-oStrictHostKeyChecking=accept-new".into(),
            "-oLogLevel=ERROR".into(),
        ]
    }

    pub(super) fn how_to_admit(&self) -> String {
        let key = self.public.as_deref().unwrap_or("the key that `fleetd info` shows");
        format!("add this line to that user's ~/.ssh/authorized_keys: {key}")
    }

    /// `setting` is the one that names this user and host.
    pub(super) async fn run(
        &self,
        setting: Setting,
        user: &str,
        host: &HostPort,
        script: &str,
        input: &str,
    ) -> Result<(), ProviderError> {
        match self.execute(setting, user, host, script, input, SSH_TIME).await? {
            ended if ended.code == 0 => Ok(()),
            ended => Err(Failed(format!("ssh to {user}@{host} failed: {}", ended.output.trim()))),
        }
    }

    /// It fails only if ssh itself does.
    pub(super) async fn execute(
        &self,
        setting: Setting,
        user: &str,
        host: &HostPort,
        script: &str,
        input: &str,
        time: Duration,
    ) -> Result<Ended, ProviderError> {
        let mut ssh = Command::new("ssh");
        ssh.args(self.options());
        ssh.args(host.port.map(|port| format!("-p{port}"))).args(["-l", user, "--", &host.host, script]);
        let output = run(&mut ssh, input, time).await.map_err(|error| match error.kind() {
            std::io::ErrorKind::TimedOut => {
                Failed(format!("a command on {host} did not end within {}", show_duration(time)))
            }
            _ => {
                ProviderError::misconfigured(setting, format!("cannot run ssh: {error}"), "install the OpenSSH client")
            }
        })?;
        let said = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        let failure = format!("ssh to {user}@{host} failed: {said}");
        match output.status.code() {
            Some(255) if said.contains("Permission denied") => {
                Err(ProviderError::misconfigured(setting, failure, self.how_to_admit()))
            }
            Some(255) if !said.contains("Host key") => Err(Transient(failure)),
            Some(255) | None => Err(Failed(failure)),
            Some(code) => {
                Ok(Ended { code: code.into(), output: format!("{}{said}", String::from_utf8_lossy(&output.stdout)) })
            }
        }
    }
}

/// Runs a program to its end, or kills it at its deadline.
async fn run(command: &mut Command, input: &str, time: Duration) -> std::io::Result<Output> {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let finish = async {
        if let Some(mut stdin) = child.stdin.take() {
            // If it stops reading, its exit status says why.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    tokio::time::timeout(time, finish).await?
}
