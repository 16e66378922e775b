//! What the CLI says while the server is slow, or does not answer at all.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::{TestFleet, until, write};

#[test]
fn a_frozen_server_is_named_and_given_up_on() {
    let fleet = TestFleet::start();
    let key = fleet.json(&["info"])["https_key"].take();
    let login = ["login", &fleet.url(), "--fingerprint", key.as_str().unwrap()];
    fleet.piped(&login, &fleet.api_token("ada", "viewer")).exits(0);
    let agent = fleet.join("a");
    let mut running = fleet.in_background(&["run", "a", "--", "sh", "-c", &format!("echo begun; {}", until("go"))]);
    running.wait_to_say("a | begun");

    kill(Pid::from_raw(fleet.server_id().cast_signed()), Signal::SIGSTOP).unwrap();
    let [mut status, mut publish] = [["status"], ["publish"]].map(|command| fleet.in_background(&command));
    let mut remote = fleet.in_background(&["status", "--server", &fleet.url()]);
    for command in [&mut status, &mut publish, &mut remote, &mut running] {
        assert_eq!(command.wait_within(Duration::from_secs(55)), Some(1));
        assert!(command.log().contains("which does not answer at all; it may be stopped"), "{}", command.log());
    }
    assert!(status.log().contains(&format!("error: the server at {} does not answer", fleet.place("socket"))));
    assert!(publish.log().contains("may still carry out") && !status.log().contains("may still carry out"));
    assert!(running.log().contains("The job goes on"));
    write(&agent.path("go"), "");
}

#[test]
fn a_server_that_works_on_a_long_request_is_waited_for() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    let gate = agent.path("go");
    fleet.write_states(&format!("slow: {{cmd.run: [name: 'true', unless: '{}']}}", until(gate.to_str().unwrap())));
    let mut plan = fleet.in_background(&["plan"]);
    plan.wait_to_say("which is up and still working on POST /v1/plan");
    write(&gate, "");
    assert_eq!(plan.wait(), Some(0));
}
