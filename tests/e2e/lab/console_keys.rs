//! Decisions about keys in a real browser, while the page changes under the operator's hands.

use nix::sys::signal::{SIGCONT, SIGSTOP, kill};
use nix::unistd::Pid;
use serde_json::json;

use super::browser::{Browser, ENTER};
use super::console::sign_in;
use crate::harness::site::Site;
use crate::harness::{Agent, TestFleet, wait_for};

fn ask_as(fleet: &TestFleet, id: &str) -> Agent {
    let agent = fleet.agent(id, fleet.agent_settings(id, None));
    fleet.wait_for_key("minions_pre", id);
    agent
}

fn card(id: &str) -> String {
    format!("[aria-label='The key of {id}']")
}

fn listed(fleet: &TestFleet, list: &str) -> serde_json::Value {
    fleet.keys(&["--out=json"]).json()[list].take()
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn only_the_key_that_was_meant_is_accepted() {
    let site = Site::start();
    let fleet = &site.fleet;
    site.declare("vm: {profile: debian}");
    fleet.ok(&["publish"]);
    let _agents = ["a", "b", "c", "vm"].map(|id| ask_as(fleet, id));
    let browser = sign_in(fleet, "/keys");

    browser.double_click(&format!("{} [value=accept]", card("a")));
    browser.shows("This key is accepted, so a gets");
    assert_eq!(listed(fleet, "minions"), json!(["a"]));

    a_refresh_moves_and_empties_nothing(fleet, &browser);
    a_second_key_is_pointed_out(fleet, &browser);
    a_late_server_is_pointed_out(fleet, &browser);
    assert_eq!(json!(browser.complaints()), json!([]));
}

fn a_refresh_moves_and_empties_nothing(fleet: &TestFleet, browser: &Browser) {
    browser.press("gk");
    browser.shows("A machine gets states");
    let place_of_c =
        || browser.eval(&format!("document.querySelector(\"{} button\").getBoundingClientRect().y", card("c")));
    browser.fill("[name=typed]", "half of");
    let before = place_of_c();
    fleet.keys(&["accept", "b"]).exits(0);
    let _newcomer = ask_as(fleet, "newcomer");
    browser.shows("newcomer");
    assert!(before.is_number() && place_of_c() == before);
    browser.press(" it");
    assert_eq!(browser.eval("document.activeElement.value"), "half of it");

    browser.press(ENTER);
    assert!(browser.shows("that is not the fingerprint").contains("Copy the fingerprint"), "it can be tried again");
    browser.click("summary");
    browser.shows("Reject this key?");
    assert_eq!(listed(fleet, "minions_rejected"), json!([]), "it has only asked");
    browser.click("[value=reject]");
    browser.shows("This key is rejected");
    browser.eval("history.back()");
    wait_for("Back gives a page", || browser.eval("document.title"), |title| *title == "The keys of vm · fleetd");
}

fn a_second_key_is_pointed_out(fleet: &TestFleet, browser: &Browser) {
    let _reinstalled = fleet.agent("a-again", fleet.agent_settings("a", None));
    for path in ["/machines/a", "/keys"] {
        browser.go(&format!("{}{path}", fleet.url()));
        browser.shows("A second key claims the name a.");
    }
    browser.screenshot("keys-waiting");
    browser.click(&format!("{} a", card("a")));
    browser.shows("The keys of a");
    browser.click("summary");
    browser.screenshot("keys-of-machine");
    browser.click("[value=revoke]");
    browser.shows("This key is revoked");
    assert_eq!(listed(fleet, "minions_revoked"), json!(["a"]));
}

fn a_late_server_is_pointed_out(fleet: &TestFleet, browser: &Browser) {
    browser.press("gk");
    browser.shows("A machine gets states");
    let server = Pid::from_raw(fleet.server_id().cast_signed());
    kill(server, SIGSTOP).unwrap();
    browser.shows("The server does not answer");
    // How soon the page asks again is read from the timers that it sets, so that a busy machine cannot fail this.
    browser.eval(
        "(window.pauses = [], window.setTimeout = new Proxy(setTimeout, \
         {apply: (set, _, [work, pause]) => (pauses.push(pause), set(work, pause))}), 0)",
    );
    kill(server, SIGCONT).unwrap();
    let _latecomer = ask_as(fleet, "latecomer");
    assert!(!browser.shows("latecomer").contains("The server does not answer"));
    let longest = browser.eval("Math.max(...pauses)");
    assert!(longest.as_f64().is_some_and(|milliseconds| milliseconds <= 5000.0), "it paused for {longest} ms");
}
