//! `fleetd render`, the lines around a YAML error, and questions about a machine that is off.

use super::{PASSWORD, give_password, switch_off};
use crate::harness::TestFleet;

const STATES: &str = "include: [more]
{% for n in range(2) %}
step-{{ n }}: test.nop
{% endfor %}
/etc/app.conf:
  file.managed: [source: salt://app.conf.jinja, template: jinja]
/etc/motd:
  file.managed: [contents: [a, b]]
";
const TEMPLATE: &str = "password = {{ pillar.password }}\nsaid = {{ salt['cmd.run']('echo hello') }}\n";
const BROKEN: &str = "{% set note = 'a: b' %}
db:
  test.nop:
    - password: {{ pillar.password }}
    - note: {{ note }}
    - port: {{ pillar.port }}
";

#[test]
fn a_working_copy_is_rendered_for_a_machine_whether_it_is_on_or_off() {
    let fleet = TestFleet::start();
    let agent = fleet.join("web");
    give_password(&fleet);
    fleet.write_states(STATES);
    fleet.write("states/more.sls", "port-{{ pillar.port }}: test.nop");
    fleet.write("states/app.conf.jinja", TEMPLATE);
    let render = |name: &str| fleet.run(&["render", "web", name]).never_says(PASSWORD);

    fleet.ok(&["render", "web"]).says("==> web: states/main.sls <==").says("step-1: test.nop").says("port-80");
    assert_eq!(render("more").exits(0).stdout, "port-80: test.nop\n");
    assert_eq!(render("states/more.sls").exits(0).stdout, "port-80: test.nop\n");
    assert_eq!(render("/etc/app.conf").exits(0).stdout, "password = <secret>\nsaid = hello\n");
    assert_eq!(render("/etc/motd").exits(0).stdout, "a\nb\n");
    render("/etc/app.cnf").exits(1).says("did you mean `/etc/app.conf`?");
    render("mroe").exits(1).says("did you mean `more`?");

    fleet.write("states/more.sls", BROKEN);
    assert!(render("more").exits(1).stdout.contains("- note: a: b"));
    for command in [
        &["render", "web"][..],
        &["call", "web", "state.apply"],
        &["plan"],
        &["plan", "--offline"],
        &["check", "--id", "web"],
    ] {
        let shown = fleet.run(command).says("invalid YAML").never_says(PASSWORD);
        shown.has_row("4 | - password: ").has_row("> 5 | - note: a: b").has_row("6 | - port: 80");
    }

    fleet.write("states/more.sls", "said-{{ salt['cmd.run']('echo hello') }}: test.nop");
    fleet.ok(&["call", "web", "grains.items"]).never_says("offline");
    switch_off(&fleet, agent, "web");
    let ask =
        |words: &[&str]| fleet.ok(&[&["call", "web"], words].concat()).says("web: it is offline, so this is from");
    assert_eq!(ask(&["grains.items", "--out=json"]).json()["web"]["kernel"], "Linux");
    ask(&["pillar.items"]).has_row("password: \"<secret>\"").never_says(PASSWORD);
    ask(&["state.show_sls", "more"]).says("said-:").says("states/more.sls:1: cmd.run was not called");
    render("/etc/app.conf").exits(0).says("password = <secret>").says("it is offline");
    fleet.run(&["call", "web", "state.apply"]).exits(1).says("it is not connected");
}
