//! What a Salt user brings along. `tests/salt` compares the compiler itself with Salt.

use serde_json::json;

use crate::harness::{TestFleet, verdicts, wait_for};

#[test]
fn check_says_what_moving_a_salt_tree_would_cost() {
    let fleet = TestFleet::offline();
    fleet.write("old/salt/top.sls", "base: {'*': [web]}");
    fleet.write(
        "old/salt/web.sls",
        "a: cmd.run\nb: lvm.lv_present\n{% if grains.os_family == 'RedHat' %}c: custom.made{% endif %}",
    );
    fleet.write("old/salt/spare.sls", "d: cmd.run\n{% if false %}{{ salt['vault.read']('a') }}{% endif %}");
    fleet.write("old/salt/needy.sls", "{{ pillar.absent }}: cmd.run");
    fleet.write("old/salt/asks.sls", "{% if not salt['file.file_exists']('/a') %}e: cmd.run{% endif %}");
    fleet.write("old/salt/_states/custom.py", "def made(name): ...");
    fleet.write("old/pillar/top.sls", "base: {'db*': [locked]}");
    fleet.write("old/pillar/locked.sls", "#!yaml|gpg\na: |\n  -----BEGIN PGP MESSAGE-----");
    let old = fleet.path("fleet/old").display().to_string();

    let mut ran = fleet.run(&["-C", &old, "check"]).exits(2).says("3 of 5 states supported");
    for said in [
        "salt/web.sls:2",
        "1  the state function lvm.lv_present",
        "`custom.made` is in salt/_states/custom.py, and fleetd does not run Python",
        "salt/spare.sls:2",
        "1  the function vault.read",
        "pillar/locked.sls:3",
        "fleetd secret set",
        "1 file (needy)",
    ] {
        ran = ran.says(said);
    }
    let report = fleet.run(&["-C", &old, "check", "--family", "debian", "--out=json"]).json();
    assert_eq!(report["support"], json!({"states": 4, "supported": 3, "uncounted_files": ["needy"]}));

    fleet.write("grains.json", json!({"db-1": {"id": "db-1", "kernel": "Linux", "os_family": "Debian"}}).to_string());
    let grains = fleet.path("fleet/grains.json").display().to_string();
    fleet.run(&["-C", &old, "check", "--grains", &grains]).says("error: fleetd does not decrypt gpg").says("for db-1");
}

#[test]
fn a_formula_is_checked_with_its_example_pillar() {
    let fleet = TestFleet::offline();
    fleet.write("formula/app/init.sls", "{% for name in pillar.names %}\n{{ name }}: cmd.run\n{% endfor %}");
    fleet.write("formula/pillar.example", "names: [a, b]");
    fleet
        .ok(&["-C", &fleet.path("fleet/formula").display().to_string(), "check", "--strict"])
        .says("2 of 2 states supported");
}

#[test]
fn one_id_or_one_function_can_be_run() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    fleet.write_states(
        "other: {cmd.run: [name: 'false']}\nbase: {cmd.run: [name: 'true']}\n\
         wanted: {cmd.run: [name: 'test {{ opts.test }} = False', onchanges: [base]]}",
    );
    assert_eq!(verdicts(&fleet.results("a", &["state.sls_id", "wanted", "main"])), "base:changed wanted:changed");
    fleet.run(&["call", "a", "state.sls_id", "wantde", "main"]).exits(1).says("did you mean `wanted`?");
    fleet.ok(&["call", "a", "state.single", "file.managed", "name=/made", "contents={{ text }}x", "mode=0640"]);
    assert_eq!(agent.read("made"), "{{ text }}x\n");
    fleet.run(&["call", "a", "state.apply", "saltenv=dev"]).exits(2).says("only the environment `base`");
    assert_eq!(fleet.json(&["call", "a", "grains.item", "id"]), json!({"a": {"id": "a"}}));
}

#[test]
fn the_fleet_file_has_salts_settings_for_jinja_and_pillar() {
    let fleet = TestFleet::offline();
    fleet.write("fleet.yaml", "jinja: {files: {trim_blocks: true}}\npillar: {merge_lists: true}");
    fleet.write("pillar/top.sls", "base: {'*': [a, b]}");
    fleet.write("pillar/a.sls", "list: [1, 2]");
    fleet.write("pillar/b.sls", "list: [2, 3]");
    fleet.write("states/t", "{% for n in pillar.list %}\n{{ n }}\n{% endfor %}");
    fleet.write_states("/t: {file.managed: [source: 'salt://t', template: jinja]}");
    let shown = fleet.json(&["call", "--local", "state.show_templates"]);
    assert_eq!(shown["local"]["file_|-/t_|-/t_|-managed"]["text"], "1\n2\n3\n");
    fleet.edit("fleet.yaml", "trim_blocks", "trim_block");
    fleet.run(&["check"]).exits(2).says("fleet.yaml:1").says("did you mean `trim_blocks`?");
}

#[test]
fn the_mine_shares_only_what_is_switched_on_and_allowed() {
    let mut fleet = TestFleet::start();
    let agents = [fleet.join("a"), fleet.join("b")];
    fleet.write_states("/peers: {file.managed: [contents: \"{{ salt['mine.get']('*', 'name') | join(' ') }}\"]}");
    fleet.run(&["call", "a", "state.highstate"]).exits(1).says("the mine is switched off");

    fleet.write("fleet.yaml", "mine: {functions: {name: [mine_function: grains.get, id]}}");
    fleet.write("pillar/top.sls", "base: {a: [mine]}");
    fleet.write(
        "pillar/mine.sls",
        "mine_functions:\n  private: {mine_function: test.echo, text: word, allow_tgt: b}\n  \
         lines: {mine_function: test.echo, text: \"a\\nb: cmd.run\"}",
    );
    fleet.ok(&["publish"]);
    fleet.run(&["call", "*", "mine.update"]).exits(1).says("lines is left out of the mine: its value has a line break");
    fleet.ok(&["call", "b", "state.highstate"]);
    assert_eq!(agents[1].read("peers"), "a b\n");
    assert_eq!(fleet.json(&["call", "*", "mine.get", "*", "private"]), json!({"a": {}, "b": {"a": "word"}}));

    fleet.keys(&["revoke", "a", "-y"]).exits(0);
    fleet.crash_server();
    let read = || fleet.run(&["call", "b", "mine.get", "*", "name", "--out=json"]).json();
    wait_for("the mine without the revoked machine", read, |found| *found == json!({"b": {"b": "b"}}));
}

#[test]
fn a_runaway_template_harms_no_other_job() {
    let fleet = TestFleet::start();
    let _agents = [fleet.join("a"), fleet.join("b")];
    fleet.write_states(
        "{% macro deeper() %}{{ deeper() }}{% endmacro %}{% if grains.id == 'a' %}{{ deeper() }}{% endif %}\n\
         fine: {cmd.run: [name: 'true']}",
    );
    let results = fleet.run(&["call", "*", "state.highstate", "--out=json"]).exits(1).json();
    assert!(results["a"][0].as_str().unwrap().contains("limit"), "{results}");
    assert_eq!(results["b"]["cmd_|-fine_|-true_|-run"]["result"], true);
}
