//! Jobs that start by the clock.

use serde_json::Value;

use crate::harness::{TestFleet, until, wait_for, write};

#[test]
fn a_schedule_starts_jobs_one_at_a_time_and_stops_when_it_leaves_the_file() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    let script = format!("echo ran >>runs; {}", until("go"));
    fleet.write("fleet.yaml", format!("schedules: {{often: {{every: 1s, target: '*', run: '{script}'}}}}"));
    fleet.ok(&["publish"]);
    let last = || fleet.json(&["jobs", "schedules"])[0]["last"].take();
    wait_for("a time is passed over", last, |last| {
        last["error"].as_str().is_some_and(|error| error.contains("still running"))
    });
    assert_eq!(
        (agent.read("runs").as_str(), &fleet.json(&["jobs", "list"])[0]["author"]),
        ("ran\n", &Value::from("schedule often"))
    );

    write(&agent.path("go"), "");
    wait_for("it runs again", || agent.read("runs").lines().count(), |runs| *runs > 2);
    fleet.write("fleet.yaml", "");
    fleet.ok(&["publish"]);
    fleet.ok(&["jobs", "schedules"]).says("There are no schedules");
}

#[test]
fn a_mistake_in_a_schedule_is_shown_at_its_place() {
    let fleet = TestFleet::offline();
    for (fields, complaint) in [
        ("cron: '61 * * * *', target: a, run: x", "is not a cron pattern"),
        ("cron: '0 3 * * *', timezone: Mars/Olympus, target: a, run: x", "is not a time zone"),
        ("target: a, run: x", "exactly one time"),
        ("every: 1h, target: a", "exactly one thing to do"),
        ("every: 1h, target: 'a and', run: x", "a and"),
        ("every: 1h, target: a, call: cmd.rn", "cmd.run"),
        ("every: 1h, target: a, call: grains.items", "leaves no job"),
    ] {
        fleet.write("fleet.yaml", format!("schedules:\n  nightly: {{{fields}}}\n"));
        fleet.run(&["check"]).exits(2).says(complaint).says("fleet.yaml:2");
    }
    fleet.write("fleet.yaml", "schedules: {a: {cron: '30 3 * * mon-fri', target: '*', call: state.highstate, args: {test: true}, batch: 10%}}");
    fleet.ok(&["check"]);
}
