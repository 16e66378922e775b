//! The recipe in docs/backups.md, which moves a server from a laptop into a VM that it made itself.

use std::path::Path;

use super::guides::block;
use super::packages::pack;
use super::{BOOT_TIME, operator_key, site};
use crate::harness::{FLEETD, Ran, wait_for, wait_within};

const URL: &str = "https://192.0.2.5:7451";

#[test]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
fn slow_a_server_moves_into_a_protected_vm_of_its_own_making_and_the_agents_follow() {
    let mut site = site("container");
    let fleet = &site.fleet;
    fleet.set_secret("db", "hunter2");
    fleet.write_states("/password: {file.managed: [contents_pillar: password]}");
    let shared = "profile: auto, pillar: {password: !secret db}";
    site.declare(&format!(
        "app: {{{shared}}}\nfleet-01: {{{shared}, ip: 192.0.2.5, protect: true, {}}}",
        operator_key(fleet)
    ));
    assert_eq!(fleet.in_background(&["apply", "-y"]).wait_within(BOOT_TIME), Some(0));
    fleet.edit("fleet.yaml", "server: 192.0.2.1", "server: ['192.0.2.5:7450', 192.0.2.1]");
    fleet.apply();
    let (token, https_key) = (fleet.api_token("ada", "admin"), fleet.json(&["info"])["https_key"].take());
    fleet.ok(&["backup", "fleet.tar.gz", "--unencrypted"]);
    site.fleet.server.take().unwrap().terminate();

    let fleet = &site.fleet;
    let key = fleet.place("operator-key");
    let over_ssh = |program: &str, arguments: &[&str]| {
        let options = [
            "-i",
            &key,
            "-F/dev/null",
            "-oStrictHostKeyChecking=no",
            "-oUserKnownHostsFile=/dev/null",
            "-oBatchMode=yes",
        ];
        Ran::of(&mut fleet.command(program, &[&options, arguments].concat()), "")
    };
    pack(Path::new(FLEETD).parent().unwrap(), &fleet.path(""), "1");
    let package = fleet.place(&format!("1/fleetd_{}-1_amd64.deb", fleetd_shared::VERSION));
    wait_for(
        "it is copied",
        || over_ssh("scp", &[&package, "fleet.tar.gz", "ops@192.0.2.5:"]),
        |ran| ran.code == Some(0),
    );
    let script = format!("set -e\n{}", block("docs/backups.md", "sudo apt install"));
    over_ssh("ssh", &["ops@192.0.2.5", &script]).exits(0).says("Restored the fleet test");
    let log_in = || fleet.piped(&["login", "192.0.2.5", "--fingerprint", https_key.as_str().unwrap()], &token);
    wait_for("the new server answers", log_in, |ran| ran.code == Some(0));

    fleet.edit("fleet.yaml", "['192.0.2.5:7450', 192.0.2.1]", "192.0.2.5");
    let remotely = |arguments: &[&str]| fleet.run(&[&["--server", URL], arguments].concat());

    // The node's snippets are at another path, as seen from the VM, and the unit has to be let in there.
    fleet.edit("fleet.yaml", &fleet.place("vz"), "/var/lib/vz");
    remotely(&["plan"]).exits(2).says("ReadWritePaths=/var/lib/vz/snippets");
    let let_in = "sudo chown fleetd /var/lib/vz/snippets && sudo mkdir /etc/systemd/system/fleetd.service.d &&
        printf '[Service]\\nReadWritePaths=/var/lib/vz/snippets\\n' |
        sudo tee /etc/systemd/system/fleetd.service.d/override.conf &&
        sudo systemctl daemon-reload && sudo systemctl restart fleetd";
    over_ssh("ssh", &["ops@192.0.2.5", let_in]).exits(0);
    wait_within(
        BOOT_TIME,
        "both agents have followed",
        || remotely(&["call", "*", "test.ping", "--out=json"]),
        |ran| ran.stdout.matches("true").count() == 2,
    );
    site.writes();
    remotely(&["plan", "--check"]).exits(0).says("No changes.");
    remotely(&["secret", "show", "db"]).exits(0).says("hunter2");
    remotely(&["apply", "-y"]).exits(0).says("2 machines ready, 0 states changed");
    remotely(&["destroy", "-y", "fleet-01"]).exits(2).says("this server runs on fleet-01");
    assert_eq!(site.writes(), [""; 0]);
}
