//! A Salt master with its minions, as Salt comes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::json;

use super::installed;
use crate::harness::measure::time_of;
use crate::harness::{Process, Ran, wait_for, write};

pub struct Salt {
    folder: PathBuf,
    pub master: Process,
}

fn program(folder: &Path, name: &str, daemon: &str) -> Command {
    let mut command = Command::new(installed("FLEETD_LAB_SALT").join("bin").join(name));
    command.arg("-c").arg(folder.join(daemon));
    command
}

impl Salt {
    /// The folder has the tree.
    pub fn start(folder: PathBuf) -> Self {
        let [states, pillar] = ["states", "pillar"].map(|name| json!({"base": [folder.join(name)]}));
        let settings = json!({"root_dir": folder.join("master"), "interface": "127.0.0.1", "file_roots": states, "pillar_roots": pillar, "enable_fqdns_grains": false});
        write(&folder.join("master/master"), settings.to_string());
        Self {
            master: Process::start(&mut program(&folder, "salt-master", "master"), folder.join("master.log")),
            folder,
        }
    }

    pub fn minion(&self, id: &str, applies_at_start: bool) -> Process {
        let at_start = if applies_at_start { "highstate" } else { "" };
        let settings = json!({"root_dir": self.folder.join(id), "id": id, "master": "127.0.0.1", "enable_fqdns_grains": false, "startup_states": at_start});
        write(&self.folder.join(id).join("minion"), settings.to_string());
        Process::start(&mut program(&self.folder, "salt-minion", id), self.folder.join(format!("{id}.log")))
    }

    pub fn wait_for_key(&self, id: &str) {
        let key = self.folder.join("master/etc/salt/pki/master/minions_pre").join(id);
        wait_for("its key is pending", || key.exists(), |exists| *exists);
    }

    pub fn accept(&self, id: &str) {
        time_of(program(&self.folder, "salt-key", "master").args(["-y", "-a", id]));
    }

    pub fn wait_for_ping(&self, target: &str) {
        let ping = || Ran::of(program(&self.folder, "salt", "master").args([target, "test.ping"]), "");
        wait_for("it answers", ping, |ran| ran.code == Some(0) && ran.stdout.contains("True"));
    }

    pub fn call(&self, id: &str, function: &str) -> (Duration, Ran) {
        time_of(program(&self.folder, "salt", "master").args(["-t", "300", "--out=json", "--static", id, function]))
    }
}
