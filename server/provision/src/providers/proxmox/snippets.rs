//! Delivers a VM's cloud-init snippets. Proxmox reads them at every start, so they stay until the VM is destroyed.

use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use fleetd_shared::address::HostPort;
use fleetd_shared::fs;
use fleetd_shared::text::shell_quote;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::Proxmox;
use super::config::text;
use crate::first_boot::{self, Invitation};
use crate::fleet::SnippetPath;
use crate::providers::ProviderError::{self, Failed, Transient};
use crate::vm::Vm;

const SSH_TIME: Duration = Duration::from_secs(60);
const PARTS: [&str; 2] = ["user", "meta"];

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
            )
            .await;
        }
        let public = fs::if_exists(std::fs::read_to_string(private.with_extension("pub")))?;
        Ok(Self { directory: directory.into(), public: public.map(|key| key.trim().into()) })
    }

    /// A host is trusted on first use, and refused if its key changes after that.
    async fn run(&self, user: &str, host: &HostPort, script: &str, input: &str) -> Result<(), ProviderError> {
        let mut ssh = Command::new("ssh");
        ssh.arg("-i").arg(self.directory.join("id_ed25519"));
        let known_hosts = format!("UserKnownHostsFile=\"{}\"", self.directory.join("known_hosts").display());
        for option in [
            "BatchMode=yes",
            "IdentitiesOnly=yes",
            "ConnectTimeout=10",
            "StrictHostKeyChecking=accept-new",
            "LogLevel=ERROR",
            &known_hosts,
        ] {
            ssh.args(["-o", option]);
        }
        ssh.args(host.port.map(|port| format!("-p{port}"))).args(["-l", user, "--", &host.host, script]);
        let output = run(&mut ssh, input)
            .await
            .map_err(|error| Failed(format!("cannot run ssh: {error}; install the OpenSSH client")))?;
        let said = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        let failure = format!("ssh to {user}@{host} failed: {said}");
        match output.status.code() {
            Some(0) => Ok(()),
            Some(255) if said.contains("Permission denied") => {
                let key = self.public.as_deref().unwrap_or("the key that `fleetd info` shows");
                Err(Failed(format!("{failure}; add this line to that user's ~/.ssh/authorized_keys: {key}")))
            }
            Some(255) if !said.contains("Host key") => Err(Transient(failure)),
            _ => Err(Failed(failure)),
        }
    }
}

async fn run(command: &mut Command, input: &str) -> std::io::Result<Output> {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let finish = async {
        if let Some(mut stdin) = child.stdin.take() {
            // If it stops reading, its exit status says why.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    tokio::time::timeout(SSH_TIME, finish).await?
}

/// The instance is in the name, so that two fleets on one storage cannot overwrite each other's.
fn file_name(vm: &Vm, part: &str) -> String {
    format!("{}-{}-{part}.yaml", vm.instance, vm.id.host())
}

impl Proxmox {
    /// With `meta=`, the instance-id no longer follows the user data or the address.
    pub(super) fn cicustom(&self, vm: &Vm) -> String {
        PARTS.map(|part| format!("{part}={}:snippets/{}", self.site.snippets.storage, file_name(vm, part))).join(",")
    }

    pub(super) async fn seed(&self, vm: &Vm, invitation: Option<&Invitation>) -> Result<(), ProviderError> {
        let user_data =
            first_boot::user_data(&vm.spec.cloud_config, invitation).map_err(|mistake| Failed(mistake.one_line()))?;
        for (part, content) in PARTS.into_iter().zip([user_data, first_boot::meta_data(vm)]) {
            self.put_snippet(vm, &file_name(vm, part), Some(&content)).await?;
        }
        Ok(())
    }

    pub(super) async fn unseed(&self, vm: &Vm) -> Result<(), ProviderError> {
        for part in PARTS {
            self.put_snippet(vm, &file_name(vm, part), None).await?;
        }
        Ok(())
    }

    /// Writes a snippet, or with no content removes it.
    async fn put_snippet(&self, vm: &Vm, name: &str, content: Option<&str>) -> Result<(), ProviderError> {
        let (user, host, directory) = match (&self.site.snippets.path, content) {
            (SnippetPath::Directory(directory), Some(content)) => {
                return Ok(fs::write_atomic(&directory.join(name), content.as_bytes(), 0o600)?);
            }
            (SnippetPath::Directory(directory), None) => {
                return Ok(fs::if_exists(std::fs::remove_file(directory.join(name))).map(drop)?);
            }
            (SnippetPath::Ssh { user, host, directory }, _) => (user, host, directory),
        };
        let host = match host {
            Some(host) => host.clone(),
            // The snippet is on the node that the VM was made for, wherever the VM is now.
            None => self.address_of(vm.spec.node.as_deref().unwrap_or_default()).await?,
        };
        let directory = match directory {
            Some(directory) => directory.clone(),
            None => self.snippet_directory().await,
        };
        let (directory, name) = (shell_quote(&directory), shell_quote(name));
        let script = match content {
            Some(_) => format!(
                "mkdir -p {directory} && cd {directory} && umask 077 && cat >.{name} && sync .{name} && mv .{name} {name}"
            ),
            None => format!("rm -f {directory}/{name}"),
        };
        self.ssh_key.run(user, &host, &script, content.unwrap_or_default()).await
    }

    async fn address_of(&self, node: &str) -> Result<HostPort, ProviderError> {
        let called = HostPort { host: self.client.host().into(), port: None };
        if self.listing().await?.inventory().nodes.len() <= 1 {
            return Ok(called);
        }
        let status = self.client.get("cluster/status").await?;
        let entry =
            status.as_array().into_iter().flatten().find(|entry| entry["type"] == "node" && entry["name"] == node);
        let address = entry.and_then(|entry| text(&entry["ip"])?.parse().ok());
        address.ok_or_else(|| Failed(format!("the address of the node {node} is not known; write `ssh: USER@HOST`")))
    }

    /// Asking needs a privilege that allows much else, so the usual places are the fallback.
    async fn snippet_directory(&self) -> String {
        let storage = &self.site.snippets.storage;
        let told =
            self.client.get(&format!("storage/{storage}")).await.ok().and_then(|definition| text(&definition["path"]));
        let usual = if storage == "local" { "/var/lib/vz".into() } else { format!("/mnt/pve/{storage}") };
        format!("{}/snippets", told.unwrap_or(usual))
    }
}
