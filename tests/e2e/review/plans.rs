//! What an offline plan shows.

use serde_json::json;

use super::{PASSWORD, give_password, requests_to, switch_off};
use crate::harness::site::Site;
use crate::harness::{TestFleet, column};

const STATES: &str = "
/etc/app.conf:
  file.managed: [source: salt://app.conf.jinja, template: jinja, mode: '0644']
/etc/motd:
  file.managed: [contents: Welcome]
/srv/site:
  file.recurse: [source: salt://site]
first: test.nop
second: test.nop
old: test.nop
";

#[test]
fn an_offline_plan_shows_each_difference_once_while_the_machines_are_off() {
    let fleet = TestFleet::start();
    for id in ["db", "web-1", "web-2"] {
        switch_off(&fleet, fleet.join(id), id);
    }
    give_password(&fleet);
    fleet.write_states(STATES);
    fleet
        .write("states/app.conf.jinja", "name = {{ grains.id }}\nport = {{ pillar.port }}\nos = {{ grains.kernel }}\n");
    fleet.write("states/site/index.html", "one\n");
    fleet.write("states/site/logo.png", [0, 1, 2]);
    fleet.write("states/site/gone.txt", "gone\n");
    fleet.ok(&["publish"]);
    fleet.ok(&["plan", "--offline", "--check"]).says("No change to the states, files or VMs of 3 machines.");

    fleet.edit("pillar/common.sls", "port: 80", "port: 8080");
    fleet.edit("states/main.sls", "'0644'", "'0600', require: [/etc/motd]");
    fleet.edit("states/main.sls", "Welcome", "Hello");
    fleet.edit("states/main.sls", "first: test.nop\nsecond: test.nop\nold:", "second: test.nop\nfirst: test.nop\nnew:");
    fleet.write("states/site/index.html", "two\n");
    fleet.write("states/site/logo.png", [0, 3]);
    std::fs::remove_file(fleet.path("fleet/states/site/gone.txt")).unwrap();
    fleet.write("states/top.sls", "base: {'*': [main], db: [db]}");
    fleet.write("states/db.sls", "/etc/db.conf: {file.managed: [contents: 'password = {{ pillar.password }}']}");
    let shown = fleet.run(&["plan", "--offline", "--check"]).exits(3).never_says(PASSWORD);
    assert_eq!(shown.stdout.matches("port = 8080").count(), 1, "{}", shown.stdout);
    let rows = [
        "3 machines (db, web-1, web-2), where ‹id›",
        "name = ‹id›",
        "- port = 80",
        "os = Linux",
        "+ mode: 0600",
        "+ require: file.managed /etc/motd",
        "+ Hello",
        "~ file /srv/site/index.html",
        "- file /srv/site/gone.txt",
        "+ /srv/site/logo.png: 2 bytes, sha256",
        "+ test.nop new",
        "- test.nop old: no longer managed",
        "~ the order of the states",
        "1 machine (db):",
        "+ password = secret-db-",
        "3 of 3 machines would change.",
    ];
    rows.into_iter().fold(shown, |shown, row| shown.has_row(row));
    let plan = fleet.json(&["plan", "--offline", "web-*"]);
    assert_eq!(column(&plan["groups"], "machines"), json!([["web-1", "web-2"]]));
    fleet.run(&["plan", "--offline", "wbe-1"]).exits(2).says("did you mean `web-1`?");

    // Each machine is compared with its own revision.
    fleet.ok(&["publish", "db"]);
    assert_eq!(fleet.json(&["plan", "--offline"])["changed"], json!(["web-1", "web-2"]));
    fleet.ok(&["publish"]);

    fleet.set_secret("db", "another-password");
    let shown = fleet.ok(&["plan", "--offline"]).never_says(PASSWORD).never_says("another-password");
    shown.has_row("~ secrets.db").has_row("~ file.managed /etc/db.conf").says("1 of 3 machines would change.");
    fleet.ok(&["publish"]);

    says_what_it_guessed(&fleet);
    says_what_is_wrong(&fleet);
}

fn says_what_it_guessed(fleet: &TestFleet) {
    fleet.write("fleet.yaml", "fleet: {name: test}\nhosts: {fresh: {}}");
    fleet.write("states/app.conf.jinja", "```\n@everyone {{ salt['cmd.run']('uptime') }}\n");
    let shown = fleet.ok(&["plan", "--offline", "--out", "markdown"]).says("````diff").says("@everyone");
    shown
        .says("? db, fresh, web-1, web-2: states/app.conf.jinja:2: cmd.run was not called, and \"\" stands in")
        .says("? fresh: it has reported no grains yet")
        .has_row("+ hosts.fresh");
    fleet.run(&["plan", "--out", "markdown"]).exits(2).says("add --offline");
}

fn says_what_is_wrong(fleet: &TestFleet) {
    fleet.write("states/db.sls", "a: {{ nothing }}");
    let refusal = fleet.run(&["plan", "--offline", "--out", "markdown"]).exits(2);
    assert!(refusal.stdout.contains("There is no plan.") && refusal.stdout.contains("states/db.sls:1"), "{refusal:?}");
    let forced = fleet.run(&["plan", "--offline", "--force", "--out", "json"]).exits(1).json();
    assert_eq!(forced["failed"], json!(["db"]));

    fleet.write("states/db.sls", "");
    fleet.write("fleet.yaml", "fleet: {name: other}");
    fleet.run(&["plan", "--offline"]).exits(2).says("the server runs `test`");
}

#[test]
fn vm_changes_are_planned_without_the_hypervisor() {
    let site = Site::start();
    let fleet = &site.fleet;
    site.declare("kept: {profile: bare, memory: 1GiB, disks: {data: 1GiB}}\ngone: {profile: bare}");
    fleet.apply();
    fleet.ok(&["plan", "--offline", "--check"]).says("No change");

    site.declare("kept: {profile: bare, memory: 2GiB, template: debian-13}\nnew: {profile: auto, cores: 3}");
    let requests = requests_to(&site);
    let rows = [
        "- VM on pve: destroy",
        "- memory: 1 GiB",
        "+ memory: 2 GiB",
        "- disks.data.size: 1 GiB (erased)",
        "+ template: debian-13 (needs a rebuild)",
        "+ VM on pve: create",
        "+ cores: 3",
        "2 machines would lose data.",
    ];
    rows.into_iter().fold(fleet.ok(&["plan", "--offline"]), |shown, row| shown.has_row(row));
    assert_eq!(requests_to(&site), requests);
}
