//! A machine whose clock is wrong.

use serde_json::json;

use crate::harness::{FLEETD, Process, TestFleet, read, write};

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
        command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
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
