//! Every page stays in view in a real browser, however long the names and the commands are.

use serde_json::json;

use super::console::{fits_a_phone, sign_in};
use crate::harness::{TestFleet, write};

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn long_names_and_commands_stay_in_view_on_a_laptop_and_on_a_phone() {
    let (fleet, name, word) = (TestFleet::start(), "w".repeat(63), "x".repeat(300));
    let hosts =
        format!("{{{name}: {{tags: [one, two, three, four, {}]}}, db-01: {{tags: [db]}}, edge: {{}}}}", &word[..60]);
    let schedule = format!("nightly: {{cron: '0 3 29 2 *', target: {name}, run: 'echo {word}'}}");
    fleet.write("fleet.yaml", format!("hosts: {hosts}\nschedules: {{{schedule}}}"));
    let services =
        ["nginx", "node", "php", "redis", &word[..60]].map(|it| format!("{it}: {{catalog.registered: [port: 1]}}"));
    fleet.write_states(&services.join("\n"));
    fleet.ok(&["publish", "-m", &word]);
    let [_long, db, mut edge] = [&*name, "db-01", "edge"].map(|id| fleet.join(id));
    let check = json!({"args": ["sh", "-c", "echo connection refused; exit 2"], "interval": "1s"});
    write(&db.path("etc/fleetd/services.d/db.json"), json!({"service": {"name": "sql", "check": check}}).to_string());
    edge.process.terminate();
    fleet.ok(&["run", &format!("L@{name},db-01"), "--", &format!("echo {word}; seq 20000")]);
    let job = fleet.json(&["jobs", "list", "--cause=call"])[0]["id"].take();
    fleet.write_states(&format!(
        "{}\n{word}: {{cmd.run: [name: 'echo \"no \\`{word}\\`\"; exit 1']}}",
        services.join("\n")
    ));
    fleet.run(&["apply", "-y", &name, "-m", "Migrate the schema"]).exits(1);
    let _second_key = fleet.agent("again", fleet.agent_settings("edge", None));

    let browser = sign_in(&fleet, "/");
    browser.shows("a second key claims the name");
    for (picture, path, text) in [
        ("fleet", "/".into(), "the check service:sql is critical"),
        ("list", "/?show=problems".into(), "exited with 1: no `xxx"),
        ("machine", format!("/machines/{name}"), "no `xxx"),
        ("silent", "/machines/edge".into(), "Last seen"),
        ("keys", "/keys".into(), "Fingerprint"),
        ("jobs", "/jobs".into(), "cmd.run_all"),
        ("job", format!("/jobs/{}", job.as_str().unwrap()), "too long to show"),
        ("rollouts", "/rollouts".into(), "Migrate the schema"),
        ("rollout", "/rollouts/1".into(), "exited with 1"),
        ("schedules", "/schedules".into(), "nightly"),
        ("history", "/history".into(), "Migrate the schema"),
        ("audit", "/audit".into(), "cmd.run_all"),
        ("server", "/server".into(), "Agents pin"),
    ] {
        browser.go(&format!("{}{path}", fleet.url()));
        browser.shows(text);
        fits_a_phone(&browser, &format!("long-{picture}"));
    }
    browser.go(&format!("{}/plan?target={name}", fleet.url()));
    browser.click("#plan");
    browser.shows("to change.");
    fits_a_phone(&browser, "long-plan");
    assert_eq!(json!(browser.complaints()), json!([]));
}
