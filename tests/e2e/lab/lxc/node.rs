//! The Proxmox node as a shell sees it. `tests/lab/node` makes its namespaces.

use std::path::{Path, PathBuf};
use std::process::Command;

use proxmox_stand_in::{ConfigFiles, StandIn};

use crate::harness::{Process, Ran, TestFleet, wait_for, write, write_program};
use crate::lab::BRIDGE;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// It shares the test's network and `/tmp`. Its `/etc`, `/mnt`, `/opt`, `/run`, `/srv`, `/usr` and `/var` are its own.
pub struct Node {
    pub(super) folder: PathBuf,
    namespaces: Process,
}

impl Node {
    pub fn start(folder: PathBuf) -> Self {
        std::fs::create_dir_all(&folder).unwrap();
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/lab/node"));
        let namespaces = Process::start(command.current_dir(&folder), folder.join("node.log"));
        let node = Self { folder, namespaces };
        // Only then is it certain that the process has left this machine's namespaces.
        let is_ready = || node.folder.join("system/etc/subgid").exists() && node.path("/var/lib/lxcfs/proc").exists();
        wait_for("the node runs lxcfs", || (is_ready(), node.namespaces.log()), |(is_ready, _)| *is_ready);
        node
    }

    /// Gives the node its `pct` and its `/etc/pve/lxc`, and the stand-in the node's address.
    pub fn join(&self, proxmox: &StandIn) {
        let pct = proxmox.node_programs("pve-01").join("pct");
        write_program(&self.path("/usr/sbin/pct"), &format!("exec {} \"$@\"", pct.display()));
        proxmox.with(|cluster| {
            cluster.config_files = Some(ConfigFiles::new(self.folder.join("configs"), self.folder.join("locks")));
            cluster.node_addresses.insert("pve-01".into(), BRIDGE.to_string());
        });
    }

    /// Where the test finds a file of the node's.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        format!("/proc/{}/root{}", self.namespaces.child.id(), path.as_ref().display()).into()
    }

    pub(super) fn command_line(&self, words: &[&str]) -> Vec<String> {
        let target = format!("--target={}", self.namespaces.child.id());
        ["nsenter", &target, "--mount", "--uts"].iter().chain(words).map(|word| (*word).into()).collect()
    }

    pub(super) fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new("nsenter");
        command.args(&self.command_line(words)[1..]).env_clear().env("PATH", PATH).env("HOME", "/root");
        command
    }

    /// Runs a script as the node's root.
    pub fn shell(&self, script: &str) -> Ran {
        Ran::of(&mut self.command(&["sh"]), script)
    }

    /// What a script prints in a running container, trimmed. It must succeed.
    #[track_caller]
    pub fn inside(&self, vmid: u32, script: &str) -> String {
        let mut attach = self.command(&["lxc-attach", "-n", &vmid.to_string(), "--", "sh", "-e"]);
        Ran::of(&mut attach, script).exits(0).stdout.trim().into()
    }

    /// On port 22 of the bridge's address. It admits as root the keys in [`Self::authorized_keys`], which are the
    /// server's at first.
    pub fn start_sshd(&self, fleet: &TestFleet) -> Process {
        write(&self.authorized_keys(), format!("{}\n", fleet.json(&["info"])["ssh_key"].as_str().unwrap()));
        self.shell("test -e /run/host_key || ssh-keygen -q -t ed25519 -N '' -f /run/host_key").exits(0);
        let mut sshd =
            self.command(&["/usr/sbin/sshd", "-D", "-e", "-f/dev/null", "-h/run/host_key", "-oStrictModes=no"]);
        sshd.arg(format!("-oListenAddress={BRIDGE}"))
            .arg(format!("-oAuthorizedKeysFile={}", self.authorized_keys().display()));
        sshd.args(["-oPasswordAuthentication=no", "-oKbdInteractiveAuthentication=no"]);
        let sshd = Process::start(&mut sshd, self.folder.join("sshd.log"));
        sshd.wait_to_say("Server listening");
        sshd
    }

    pub fn authorized_keys(&self) -> PathBuf {
        self.folder.join("authorized_keys")
    }

    /// The real agent, enrolled as `pve-01`, which the published fleet must have among its hosts. The node has no
    /// systemd, so states that need one fail there.
    pub fn start_agent(&self, fleet: &TestFleet) -> Process {
        let settings = fleet.agent_settings("pve-01", Some(&fleet.token_for("pve-01")));
        write(&self.path("/etc/fleetd/agent.yaml"), settings.to_string());
        let program = std::env::var("FLEETD_LAB_AGENT").unwrap();
        let agent = Process::start(&mut self.command(&[&program]), self.folder.join("agent.log"));
        fleet.wait_for_ping("pve-01");
        agent
    }
}
