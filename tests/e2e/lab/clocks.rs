//! A machine or a server whose clock is wrong.

use serde_json::{Value, json};

use crate::harness::{FLEETD, Process, TestFleet, column, read, wait_for, write};

const FAKETIME: &str = "/usr/$LIB/faketime/libfaketimeMT.so.1";

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn an_agent_whose_clock_is_years_off_enrols_and_works() {
    let fleet = TestFleet::start();
    for (id, years) in [("early", -30), ("late", 30)] {
        let root = fleet.path(id);
        let mut settings = fleet.agent_settings(id, Some(&fleet.token_for(id)));
        settings["data-dir"] = json!(root.join("data"));
        write(&root.join("etc/fleetd/agent.yaml"), settings.to_string());
        let mut command = fleet.command(FLEETD, &["local-machine", &fleet.place(id)]);
        command.env("LD_PRELOAD", FAKETIME).env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        let mut agent = Process::start(command.env("FAKETIME", format!("{years:+}y")), root.with_extension("log"));
        fleet.wait_for_stage(id, "ready");
        let year = |log: String| log[..4].parse::<i32>().unwrap();
        assert!((year(agent.log()) - year(read(&fleet.path("server.log"))) - years).abs() <= 1, "{}", agent.log());
        fleet.ok(&["call", "--timeout=1m", id, "grains.setval", "a", "b"]);
        fleet.ok(&["rotate", "agent-key", id]);
        // libfaketime removes its shared memory only at a clean exit.
        agent.terminate();
    }
}

fn year_of(time: &Value) -> i32 {
    time.as_str().map_or(0, |time| time[..4].parse().unwrap())
}

/// Waits until the schedule and the drift check have both run in this year.
fn timers_run_in(fleet: &TestFleet, year: i32) {
    let last_times = || {
        let scheduled = fleet.json(&["jobs", "schedules"])[0]["last"]["time"].take();
        [year_of(&scheduled), year_of(&fleet.status("a")["drift"]["checked"])]
    };
    wait_for(&format!("both have run in {year}"), last_times, |years| *years == [year; 2]);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn timers_go_on_and_records_stay_in_order_after_the_servers_clock_was_a_year_ahead() {
    let mut fleet = TestFleet::start_after(|fleet| {
        write(&fleet.path("clock"), "+0");
        fleet.launcher = vec![
            format!("LD_PRELOAD={FAKETIME}"),
            format!("FAKETIME_TIMESTAMP_FILE={}", fleet.place("clock")),
            "FAKETIME_CACHE_DURATION=1".into(),
            "FAKETIME_DONT_FAKE_MONOTONIC=1".into(),
        ];
    });
    let agent = fleet.join("a");
    fleet.write_states("/conf: file.managed");
    fleet.write(
        "fleet.yaml",
        "drift: {interval: 1s, mode: report}\nschedules: {often: {every: 1s, target: a, run: 'echo >>runs'}}",
    );
    fleet.apply();
    let this_year = year_of(&fleet.json(&["history"])[0]["time"]);
    let echo = |fleet: &TestFleet, word: &str| drop(fleet.ok(&["run", "a", "--", "echo", word]));
    timers_run_in(&fleet, this_year);
    echo(&fleet, "before");

    write(&fleet.path("clock"), "+1y");
    timers_run_in(&fleet, this_year + 1);
    echo(&fleet, "ahead");

    write(&fleet.path("clock"), "+0");
    timers_run_in(&fleet, this_year);
    echo(&fleet, "after");

    // libfaketime removes its shared memory only at a clean exit.
    fleet.server.take().unwrap().terminate();
    fleet.launcher.clear();
    fleet.start_server();
    let runs = agent.read("runs").len();
    let checked = fleet.status("a")["drift"]["checked"].take();
    wait_for("the schedule runs after a restart", || agent.read("runs").len(), |now| *now > runs + 1);
    wait_for("drift is checked after a restart", || fleet.status("a"), |now| now["drift"]["checked"] != checked);
    echo(&fleet, "restarted");

    let in_order = ["echo before", "echo ahead", "echo after", "echo restarted"];
    assert_eq!(column(&fleet.jobs_of("a", "call").into(), "arguments"), json!(in_order));
    assert_eq!(column(&fleet.json(&["jobs", "list", "--cause=call"]), "arguments"), json!(in_order));
    let audited = fleet.json(&["audit", "socket", "echo"]);
    let details = column(&audited, "detail");
    assert_eq!(details.as_array().unwrap().len(), in_order.len(), "{audited:#}");
    for (detail, command) in details.as_array().unwrap().iter().zip(in_order) {
        assert!(detail.as_str().unwrap().contains(command), "{audited:#}");
    }
}
