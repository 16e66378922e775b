//! What lets other automation work with the fleet's files: variables, includes, `fmt`, `vm add`, `rollback`, the schema.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::site::Site;
use crate::harness::{TestFleet, read, until, wait_for, write};

const SITE: &str = "sites: {dev: {local: {}}}\n";

fn offline(text: &str) -> TestFleet {
    let fleet = TestFleet::offline();
    fleet.write("fleet.yaml", format!("{SITE}{text}"));
    fleet
}

fn pillar_of(fleet: &TestFleet, id: &str, flags: &[&str]) -> Value {
    fleet.ok(&[&["call", "--local", "--id", id, "--out=json"], flags, &["pillar.items"]].concat()).json()["local"]
        .clone()
}

#[test]
fn variables_fill_values_and_keys_and_leave_escaped_text_alone() {
    let fleet = offline(
        "vars: {env: lab, port: 80, release: '1.9', zones: [a, b], url: 'http://${env}:${port}', note: x}
hosts:
  web-${env}:
    pillar: {port: ${port}, zones: ${zones}, ${env}: ${url}, note: ${note}, release: ${release}}
    grains: {shell: '$${HOME} $${1:-x} $${env} $${A:-${env}}'}
",
    );
    assert_eq!(
        pillar_of(&fleet, "web-lab", &[]),
        json!({"port": 80, "zones": ["a", "b"], "lab": "http://lab:80", "note": "x", "release": "1.9"})
    );
    fleet.ok(&["call", "--local", "--id", "web-lab", "grains.get", "shell"]).says("${HOME} ${1:-x} ${env} ${A:-lab}");

    write(&fleet.path("one.yaml"), "env: one\nport: 1\nzones: {z: 1}\n");
    write(&fleet.path("two.yaml"), "\u{feff}env: two\r\nport: 2\r\n");
    let note = "x}, evil: [${env}\n# y";
    let flags = ["--var=port=3", "--var-file=../one.yaml", "--var-file=../two.yaml", "--var=release=1.10"];
    assert_eq!(
        pillar_of(&fleet, "web-two", &[&flags[..], &["--var", &format!("note={note}")]].concat()),
        json!({"port": 3, "zones": {"z": 1}, "two": "http://two:3", "note": note, "release": "1.10"})
    );
}

#[test]
fn a_mistake_with_a_variable_names_its_cause_and_the_users_own_line() {
    let doubling: String = (1..40).map(|n| format!("  v{n}: [${{v{0}}}, ${{v{0}}}]\n", n - 1)).collect();
    let chain: String = (1..500).map(|n| format!("  v{n}: ${{v{}}}\n", n - 1)).collect();
    for (text, cause, more) in [
        ("vars: {mem: 1G}\nvms: {a: {memory: ${men}}}", "did you mean `${mem}`?", "3 | vms: {a: {memory: ${men}}}"),
        ("vars: {mem: lots}\nvms: {a: {memory: ${mem}}}", "`lots`", "fleet.yaml:3:19"),
        ("vms: {pillar: {tags: ['${HOME}']}}", "there is no variable `HOME`", "--var HOME=VALUE"),
        ("vars: {a: [1]}\nvms: {x-${a}: {}}", "`a` is a list", "alone"),
        ("vars: {a: }\nvms: {x-${a}: {}}", "`a` has no value", "--var a=VALUE"),
        ("vars: {a: x}\nvms: {x: {}, ${a}: {}}", "`x` appears twice", "fleet.yaml:3"),
        ("vars: {a: ${b}, b: ${a}}", "made of itself", "a -> b -> a"),
        ("vars: {a b: 1}", "not a valid variable name", "fleet.yaml:2"),
        (&format!("vars:\n  v0: x\n{doubling}"), "past the limit", "variables of variables"),
        (&format!("vars:\n  v0: x\n{chain}"), "nests deeper", "fleet.yaml:"),
    ] {
        offline(text).run(&["check"]).exits(2).says(cause).says(more);
    }
    let fleet = offline("vars: {mem: 1G}\nvms: {a: {cores: ${cores}}}");
    fleet.ok(&["check", "--var", "cores=2"]);
    fleet.run(&["check", "--var=cores=2", "--var=men=2"]).exits(2).says("nothing declares or uses").says("`mem`?");
    fleet.run(&["check", "--var", "cores"]).exits(2).says("NAME=VALUE");
    fleet.run(&["check", "--var-file", "gone.yaml"]).exits(2).says("cannot read gone.yaml");
    fleet.run(&["--var=mem=2G", "check", "--var=cores=2"]).exits(2).says("put them all after it");
}

#[test]
fn the_servers_revision_keeps_the_overrides_and_the_included_files() {
    let mut fleet = TestFleet::start();
    let agent = fleet.join("a");
    fleet.write("fleet.yaml", "vars: {word: usual, from: common}\ninclude: [../${from}/hosts.yaml]\n");
    write(&fleet.path("common/hosts.yaml"), "hosts: {a: {pillar: {word: ${word}}}}\n");
    fleet.write_states("/word: {file.managed: [contents: {{ pillar.word }}]}");
    fleet.ok(&["publish", "--var", "word=given"]);

    fleet.crash_server();
    let agent = agent.reboot();
    wait_for("its boot applies the revision", || agent.read("/word"), |text| text == "given\n");
    fleet.ok(&["plan", "--var", "word=given"]).never_says("differs");

    write(&fleet.path("common/hosts.yaml"), "hosts: {a: {tagz: []}}\n");
    for command in ["check", "plan"] {
        fleet.run(&[command]).exits(2).says("../common/hosts.yaml:1").says("did you mean `tags`?");
    }
    write(&fleet.path("common/hosts.yaml"), "include: [more.yaml]\n");
    fleet.run(&["check"]).exits(2).says("move it to fleet.yaml");
    fleet.run(&["check", "--var", "from=gone"]).exits(2).says("there is no file").says("fleet.yaml:2");
    fleet.write("fleet.yaml", "include: ./fleet.yaml\n");
    fleet.run(&["check"]).exits(2).says("reads this file already");
}

#[test]
fn a_ca_file_is_sent_when_a_variable_in_another_file_names_it() {
    let fleet = TestFleet::start();
    let site = "url: pve.invalid, token: !secret t, ca_file: ${env}.pem, snippets: {storage: local, ssh: root}";
    fleet.write("vms/site.yaml", format!("sites: {{pve: {{proxmox: {{{site}}}}}}}"));
    fleet.set_secret("t", "root@pam!t=00000000-0000-0000-0000-000000000000");
    fleet.write("lab.pem", "named");
    let snapshot_with = |file: &str, text: &str| {
        fleet.write(file, text);
        fleet.ok(&["publish", "--var", "env=lab"]).never_says("error");
        fleet.json(&["info"])["revision"]["snapshot"].clone()
    };
    let first = snapshot_with("other.pem", "private");
    assert_eq!(snapshot_with("other.pem", "changed"), first);
    assert_ne!(snapshot_with("lab.pem", "changed"), first);
}

#[test]
fn fmt_names_what_it_would_change_and_writes_nothing_after_a_mistake() {
    let fleet = offline("");
    let (messy, file) = ("\u{feff}vms:   \r\n    a:  {cores: ${n},tags: [x]} # c\r\n\r\n\r\n    b:", "vms/a.yaml");
    fleet.write(file, messy);
    fleet.write("vms/notes.txt", "not:   [yaml");
    fleet.run(&["fmt", "--check"]).exits(1).says("vms/a.yaml is not formatted").never_says("fleet.yaml");
    fleet.write("vms/b.yaml", "vms: [");
    fleet.run(&["fmt"]).exits(2).says("vms/b.yaml:1");
    assert_eq!(read(&fleet.path("fleet").join(file)), messy);

    fleet.write("vms/b.yaml", "");
    assert_eq!(fleet.json(&["fmt"]), json!({"files": 3, "changed": [file], "written": true}));
    assert_eq!(read(&fleet.path("fleet").join(file)), "vms:\n  a: {cores: ${n}, tags: [x]} # c\n\n  b:\n");
    fleet.ok(&["fmt", "--check"]).says("3 files already formatted");

    fleet.write("fleet.yaml", "include: ['../${from}.yaml']\n");
    write(&fleet.path("common.yaml"), "hosts:   {c: {}}\n");
    fleet.ok(&["fmt", "--var=from=common"]).says("Formatted ../common.yaml.");
    assert_eq!(read(&fleet.path("common.yaml")), "hosts: {c: {}}\n");
}

#[test]
fn vm_add_set_and_remove_edit_the_right_file_and_keep_the_rest() {
    let fleet = offline("vars: {env: lab, mem: 1G}\n");
    let (file, windows) =
        (fleet.path("fleet/vms/all.yaml"), |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n")));
    write(&file, windows("# ours\nvms:\n  web-${env}: {cores: 1} # flow\n  db:\n    cores: 2 # block\n    disk: 9\n"));
    fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();

    fleet.ok(&["vm", "set", "web-lab", "memory=${mem}", "pillar.role=a, b", r"grains.x\.y=1"]);
    fleet.ok(&["vm", "set", "db", "cores=4", "tags=[a, b]", "--unset", "disk"]);
    let added = fleet.json(&["vm", "add", "new", "memory=2 GB", "pillar.a=1", "pillar.b=!secret s"]);
    assert_eq!(added, json!({"vm": "new", "file": "vms/all.yaml", "changed": true}));
    assert_eq!(fleet.json(&["vm", "set", "db", "cores=4"])["changed"], false);
    let web = "  web-${env}: {cores: 1, memory: ${mem}, pillar: {role: \"a, b\"}, grains: {x.y: 1}} # flow\n";
    let rest =
        "  db:\n    cores: 4 # block\n    tags: [a, b]\n  new:\n    memory: 2 GB\n    pillar: {a: 1, b: !secret s}\n";
    assert_eq!(read(&file), windows(&format!("# ours\nvms:\n{web}{rest}")));

    fleet.ok(&["vm", "remove", "web-lab"]);
    assert_eq!(read(&file), windows(&format!("# ours\nvms:\n{rest}")));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    fleet.ok(&["vm", "add", "c-[1:2]", "--file", "vms/more/c.yaml"]);
    assert_eq!(read(&fleet.path("fleet/vms/more/c.yaml")), "vms:\n  \"c-[1:2]\": {}\n");
}

#[test]
fn a_refused_edit_writes_nothing() {
    let text = "vms:\n  a: {vmid: 100}\n  db-[01:03]: {}\n";
    let fleet = offline(text);
    for (arguments, cause) in [
        (&["set", "a", "cores=2", "memroy=2G"][..], "did you mean `memory`?"),
        (&["set", "a", "--unset", "cores"], "`vms.a.cores` is not set"),
        (&["set", "a", "vmid.x=1"], "not written as a mapping"),
        (&["set", "a", "cores"], "FIELD=VALUE"),
        (&["set", "a", "pillar..x=1"], "is not a field"),
        (&["set", "a", "tags=[x"], "the value of tags"),
        (&["set", "a", "pillar.colour=#fff"], "in quotes"),
        (&["set", "db-02", "cores=2"], "name the whole range, as 'db-[01:03]'"),
        (&["remove", "db-02"], "fleet.yaml:4"),
        (&["remove", "b"], "no VM or container `b` is declared"),
        (&["add", "db-03"], "already declared"),
        (&["add", "b", "cores=none", "--file", "vms/b.yaml"], "vms/b.yaml"),
        (&["add", "b: {}"], "not a valid machine name"),
        (&["add", "b", "--file", "vms/../../b.yaml"], "would not read"),
    ] {
        fleet.run(&[&["vm"], arguments].concat()).exits(2).says(cause);
    }
    assert_eq!(read(&fleet.path("fleet/fleet.yaml")), format!("{SITE}{text}"));
    assert!(!fleet.path("fleet/vms").exists());
    fleet.ok(&["vm", "set", "db-[01:03]", "cores=2"]);
}

#[test]
fn edits_at_the_same_time_all_arrive() {
    let fleet = offline("");
    let mut adding = ["a", "b", "c", "d", "e", "f"].map(|name| fleet.in_background(&["vm", "add", name]));
    assert!(adding.iter_mut().all(|process| process.wait() == Some(0)));
    assert_eq!(fleet.json(&["check"])["machines"], 6);
}

#[test]
fn a_fleet_file_reads_and_edits_the_same_however_it_was_saved() {
    let clean = format!("{SITE}vars:\n  role: café\nvms:\n  a: {{pillar: {{role: ${{role}}}}}}\n");
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    for saved in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>(),
        windows.into(),
        clean.replace('\n', "\r").into(),
        clean.replace('\n', " \t\n\n").into(),
        format!("---\n{}", clean.trim_end()).into(),
    ] {
        let fleet = TestFleet::offline();
        fleet.write("fleet.yaml", saved);
        fleet.ok(&["vm", "set", "a", "pillar.n=1"]);
        assert_eq!(pillar_of(&fleet, "a", &[]), json!({"role": "café", "n": 1}));
        fleet.ok(&["fmt"]);
        let formatted = read(&fleet.path("fleet/fleet.yaml")).replace("\n\n", "\n");
        assert_eq!(formatted.trim_start_matches("---\n"), clean.replace("${role}", "${role}, n: 1"));
    }
}

#[test]
fn rollback_moves_machines_to_an_earlier_revision_and_runs_it() {
    let mut fleet = TestFleet::start();
    fleet.run(&["rollback", "1", "-y"]).exits(2).says("nothing has been published yet");
    let (a, b) = (fleet.join("a"), fleet.join("b"));
    for version in ["1", "2"] {
        fleet.write_states(&format!("/version: {{file.managed: [contents: {version}]}}"));
        fleet.apply();
    }
    let counts = |fleet: &TestFleet| -> Value {
        let history = fleet.json(&["history"]);
        history.as_array().unwrap().iter().map(|entry| json!([entry["number"], entry["machines"]])).collect()
    };
    fleet.run(&["rollback", "1"]).exits(2).says("2 machines (a, b)").says("pass -y");
    fleet.run(&["rollback", "3", "-y"]).exits(2).says("there is no revision 3");
    fleet.run(&["rollback", "1", "c*", "-y"]).exits(2).says("no machine matches");
    assert_eq!(counts(&fleet), json!([[2, 2], [1, 0]]));

    fleet.ok(&["rollback", "1", "a", "-y"]).says("Revision 1: 1 machine ready, 1 state changed.");
    assert_eq!([a.read("/version"), b.read("/version")], ["1\n", "2\n"]);
    assert_eq!(counts(&fleet), json!([[2, 1], [1, 1]]));
    fleet.ok(&["rollback", "1", "-y"]);
    assert_eq!([b.read("/version"), fleet.join("newcomer").read("/version")], ["1\n", "1\n"]);
    fleet.crash_server();
    assert_eq!(counts(&fleet), json!([[2, 0], [1, 3]]));
    fleet.ok(&["history"]).says("REVISION  TIME");
}

#[test]
fn rollback_reports_a_failure_and_stops_waiting_in_time() {
    let fleet = TestFleet::start();
    let _agent = fleet.join("a");
    let gate = fleet.path("gate");
    for command in ["'false'".into(), until(gate.to_str().unwrap())] {
        fleet.write_states(&format!("step:\n  cmd.run:\n    - name: {command}\n"));
        fleet.ok(&["publish"]);
    }
    fleet.run(&["rollback", "1", "-y"]).exits(1).says("cmd.run step").says("1 not ready");
    fleet.run(&["rollback", "2", "-y", "--timeout", "1s"]).exits(1).says("The server carries on with 1 machine (a)");
    write(&gate, "");
    assert_eq!(fleet.wait_for_stage("a", "ready")["last_run"]["revision"], 2);
}

#[test]
fn a_rollout_is_watched_through_a_restart_of_the_server() {
    let mut fleet = TestFleet::start();
    let _agents = ["a", "b"].map(|id| fleet.join(id));
    let gate = fleet.path("gate");
    fleet.write_states(&format!("step:\n  cmd.run:\n    - name: {}\n", until(gate.to_str().unwrap())));
    let mut apply = fleet.in_background(&["apply", "-y"]);
    apply.wait_to_say("Batch: a (1 of 2)");
    fleet.crash_server();
    write(&gate, "");
    apply.wait_to_say("2 machines ready");
    assert_eq!(apply.wait(), Some(0));
}

#[test]
fn rollback_touches_no_vm_and_leaves_those_declared_later() {
    let site = Site::start();
    site.declare("old: {profile: auto, cores: 1}");
    site.fleet.apply();
    site.declare("old: {profile: auto, cores: 1, tags: [web]}\nnew: {profile: auto}");
    site.fleet.apply();
    site.writes();

    site.fleet.run(&["rollback", "1", "new", "-y"]).exits(2).says("revision 1 does not declare new");
    assert_eq!(site.fleet.ok(&["rollback", "1", "-y", "--out=json"]).json()["left"], json!(["new"]));
    assert_eq!(["old", "new"].map(|id| site.fleet.status(id)["revision"].clone()), [1, 2]);
    assert_eq!(site.writes(), Vec::<String>::new());
}

#[test]
fn the_published_schema_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/fleet.schema.json");
    let schema = TestFleet::offline().ok(&["schema"]).stdout;
    if std::env::var_os("UPDATE_DOCS").is_some() {
        write(&path, &schema);
    }
    assert!(read(&path) == schema, "fleet.schema.json is out of date; run `UPDATE_DOCS=1 cargo test schema`");
}
