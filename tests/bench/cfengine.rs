//! The same work as a policy for cf-agent, which reads it from the local disk.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::installed;
use super::work::PEERS;
use crate::harness::measure::time_of;
use crate::harness::write;

const TEMPLATE: &str = "name = {{number}}\nhost = m0\nlisten = {{port}}\n{{#peers}}peer = {{.}}\n{{/peers}}";

const POLICY: &str = r#"
body common control { bundlesequence => { "work" }; }
body perms mode(bits) { mode => "$(bits)"; rxdirs => "false"; }
bundle agent work {
  vars:
    "d" slist => expandrange("[0-19]", "1");
    "f" slist => expandrange("[0-7]", "1");
  files:
    "ROOT/d$(d)/." create => "true", perms => mode("755");
    "ROOT/d$(d)/f$(f).conf"
      create => "true",
      perms => mode("644"),
      template_method => "mustache",
      edit_template => "$(this.promise_dirname)/app.conf.mustache",
      template_data => parsejson('{"number": "$(d)-$(f)", "port": 802, "peers": PEERS}');
  commands:
    "/usr/bin/touch ROOT/d$(d)/done" if => not(returnszero("test -e ROOT/d$(d)/done", "useshell"));
}
"#;

pub struct Cfengine(PathBuf);

impl Cfengine {
    pub fn new(folder: PathBuf, root: &Path) -> Self {
        let policy = POLICY.replace("ROOT", &root.display().to_string()).replace("PEERS", &format!("{PEERS:?}"));
        write(&folder.join("inputs/promises.cf"), policy);
        write(&folder.join("inputs/app.conf.mustache"), TEMPLATE);
        std::os::unix::fs::symlink(installed("FLEETD_BENCH_PEERS").join("usr/bin"), folder.join("bin")).unwrap();
        Self(folder)
    }

    /// `-K` makes it look at every promise, however lately it has.
    pub fn run(&self) -> Duration {
        let libraries = ["usr/lib", "usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];
        let libraries =
            std::env::join_paths(libraries.map(|folder| installed("FLEETD_BENCH_PEERS").join(folder))).unwrap();
        let mut command = Command::new(self.0.join("bin/cf-agent"));
        let (time, ran) =
            time_of(command.arg("-K").env("LD_LIBRARY_PATH", libraries).env("CFENGINE_TEST_OVERRIDE_WORKDIR", &self.0));
        ran.never_says("error");
        time
    }
}
