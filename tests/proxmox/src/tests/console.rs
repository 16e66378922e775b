//! The two ways into a container: its console, and the node's shell.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use super::{in_both_versions, wait_until};
use crate::{ConfigFiles, Script, StandIn, Way};

const PIPELINE: &str = "exec sh -c 'stty -echo; echo GO$((1+1)); head -n 1 | base64 -d | sh; echo END $?'\n";

#[test]
fn a_console_is_a_shell_only_while_that_is_in_force_and_outlives_its_connection() {
    in_both_versions(|pve| {
        pve.create_container(100, "&hostname=box&start=1");
        pve.ok("PUT lxc/100/config?cmode=shell");
        pve.open_console(100).unwrap().read_until("box login: ").unwrap();
        pve.reboot(100).unwrap();
        assert!(!pve.with(|cluster| cluster.has_console(100)));

        let mut first = pve.open_console(100).unwrap();
        first.type_in(PIPELINE).unwrap();
        first.read_until("GO2").unwrap();
        drop(first);
        pve.with(|cluster| cluster.script_outcome = (3, "it's broken\n".into()));
        let mut second = pve.open_console(100).unwrap();
        second.type_in("dG91Y2ggL2EK\n").unwrap();
        second.read_until("it's broken\r\nEND 3").unwrap();
        wait_until(|| !pve.with(|cluster| cluster.has_console(100)));
        let script = Script { vmid: 100, way: Way::Console, text: "touch /a\n".into() };
        assert_eq!(pve.with(|cluster| cluster.scripts.clone()), [script]);

        pve.with(|cluster| cluster.consoles_take_tokens = false);
        assert!(pve.open_console(100).is_err_and(|why| why.to_string().contains("before `OK`")));
        pve.fails("GET lxc/100/vncwebsocket?port=5900&vncticket=PVEVNC:0::a", "invalid PVEVNC ticket");
    });
}

impl StandIn {
    /// The exit code, and both outputs.
    fn on_node(&self, line: &str, input: &str) -> (i32, String) {
        let path = format!("{}:/usr/bin:/bin", self.node_programs("pve-01").display());
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("exec 2>&1; {line}")]).env("PATH", path);
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    }
}

#[test]
fn the_nodes_shell_is_root() {
    in_both_versions(|pve| {
        let folder = tempfile::tempdir().unwrap();
        pve.with(|cluster| cluster.config_files = Some(ConfigFiles::new(folder.path().into(), folder.path().into())));
        pve.create_container(100, "&description=a");
        assert_eq!(pve.on_node("pct exec 100 -- sh", ""), (255, "container '100' not running!\n".into()));
        assert_eq!(pve.on_node("pct set 100 --dev0 /dev/absent", "").0, 255);

        let file = folder.path().join("100.conf").display().to_string();
        let digest = format!("$(sha1sum <{file} | head -c 40)");
        let set = format!("pct set 100 --digest {digest} --mp0 '/srv/a b,mp=/a' --dev0 /dev/null --features keyctl=1");
        assert_eq!(pve.on_node(&set, ""), (0, String::new()));
        pve.ok("PUT lxc/100/config?features=keyctl=1,nesting=1");
        pve.on_node(&format!("sed -i '1i lxc.idmap: u 0 100000 65536' {file}"), "");
        let config = pve.ok("GET lxc/100/config");
        assert_eq!(
            (&config["mp0"], &config["lxc"]),
            (&json!("/srv/a b,mp=/a"), &json!([["lxc.idmap", "u 0 100000 65536"]]))
        );
        assert!(!pve.ok("GET lxc/100/pending").to_string().contains("idmap"));

        pve.ok("POST lxc/100/status/start");
        pve.with(|cluster| cluster.script_outcome = (4, "no".into()));
        assert_eq!(pve.on_node("pct exec 100 -- sh", "touch /a"), (4, "no".into()));
        let script = Script { vmid: 100, way: Way::Pct, text: "touch /a".into() };
        assert_eq!(pve.with(|cluster| cluster.scripts.clone()), [script]);
    });
}
