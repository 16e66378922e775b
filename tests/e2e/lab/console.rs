//! The console in a real browser. With `FLEETD_SCREENSHOTS=FOLDER`, every page is saved as a picture.

use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::json;

use super::browser::{Browser, DOWN, ENTER, TAB};
use crate::harness::https::Web;
use crate::harness::site::Site;
use crate::harness::{Agent, Ran, TestFleet, http, until, wait_for, write};

const VMS: &str = "web-[01:03]: {profile: auto, cores: 2, memory: 2GiB, tags: [web]}
db-01: {profile: auto, cores: 4, memory: 8GiB, tags: [db]}
cache-01: {profile: auto, tags: [cache]}
db-02: {profile: debian, tags: [db]}";

const STATES: &str = "
/etc/motd: {file.managed: [makedirs: true, contents: \"Welcome to {{ grains.id }}.\\nThis machine is managed.\"]}
node: {catalog.registered: [port: 9100]}
{% if 'web' in grains.fleetd.tags %}nginx: {catalog.registered: [port: 9113]}{% endif %}
{% if 'db' in grains.fleetd.tags %}postgres: {catalog.registered: [port: 9187]}{% endif %}
";

pub fn sign_in(fleet: &TestFleet, path: &str) -> Browser {
    let browser = Browser::start(fleet);
    browser.go(&format!("{}{path}", fleet.url()));
    browser.shows("fleetd token create");
    browser.screenshot("sign-in");
    browser.fill("[name=token]", &format!("{}{ENTER}", fleet.api_token("ada", "operator")));
    browser.shows("Sign out");
    browser
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn an_operator_applies_accepts_a_key_and_watches_a_job_in_chromium() {
    let site = Site::start();
    let fleet = &site.fleet;
    let browser = sign_in(fleet, "/");
    browser.shows("There are no machines yet");
    browser.screenshot("empty");
    site.declare(VMS);
    fleet.write_states(STATES);
    fleet.edit("fleet.yaml", "sites:", "drift: {interval: 3s}\nschedules:\n  nightly: {cron: '30 3 * * *', target: '*', call: state.highstate, batch: 10%}\nsites:");
    fleet.ok(&["publish"]);

    browser.press("gp");
    browser.click("#plan");
    browser.shows("Plan: 6 VMs to create.");
    browser.screenshot("plan-vms");
    assert!(site.vmids().is_empty());
    browser.click("#apply");
    browser.shows("waiting for `fleetd-key accept db-02`");
    browser.screenshot("rollout-vms");

    browser.press("gk");
    browser.shows("Its token proves that it is VM");
    browser.screenshot("keys");
    browser.click("[value=accept]");
    browser.shows("This key is accepted");
    browser.press("gf");
    browser.shows("Ready\n6");
    assert_eq!((site.vmids().len(), &fleet.status("db-02")["key"]), (6, &json!("accepted")));

    // A plan that someone else's publish has overtaken does nothing.
    fleet.edit("states/main.sls", "is managed", "is managed by fleetd");
    fleet.ok(&["publish"]);
    browser.go(&format!("{}/plan?target=web-*", fleet.url()));
    browser.click("#plan");
    browser.shows("+This machine is managed by fleetd.");
    browser.screenshot("plan-states");
    site.declare(&VMS.replace("cache-01", "# cache-01"));
    fleet.ok(&["publish"]);
    browser.click("#apply");
    browser.shows("published revision 3");
    browser.screenshot("failure");
    browser.go(&format!("{}/plan?target=cache-01", fleet.url()));
    browser.click("#plan");
    browser.shows("This loses data on cache-01");
    browser.screenshot("plan-destroy");
    browser.click("#apply");
    browser.shows("Left undone: the changes that lose data on cache-01 were not confirmed");
    browser.screenshot("rollout-spared");
    assert_eq!(fleet.status("cache-01")["stage"], "ready", "nobody typed the word");
    site.declare(VMS);
    fleet.ok(&["publish"]);

    watch_jobs(&site, &browser);
    tour(&site, &browser);
    assert_eq!(json!(browser.complaints()), json!([]));
}

fn watch_jobs(site: &Site, browser: &Browser) {
    let fleet = &site.fleet;
    let release =
        |file: &str| site.vmids().iter().for_each(|vmid| write(&fleet.path(&format!("guests/{vmid}/{file}")), ""));
    browser.go(&format!("{}/run", fleet.url()));
    browser.fill("[name=target]", "nothing");
    browser.fill("[name=text]", &format!("echo started $((6 * 7)); {}; echo ended $((6 * 7))", until("go")));
    browser.click("[action='/run'] button");
    browser.shows("no accepted machine matches");
    browser.screenshot("run");
    browser.fill("[name=target]", &format!("T@db{ENTER}"));
    assert!(!browser.shows("started 42").contains("ended 42"));
    browser.screenshot("job-live");
    release("go");
    browser.shows("2 succeeded");
    browser.shows("ended 42");

    fleet.edit(
        "states/main.sls",
        "node:",
        &format!("warm the cache: {{cmd.run: [name: '{}', creates: /warm]}}\nnode:", until("warm")),
    );
    fleet.ok(&["publish"]);
    browser.go(&format!("{}/run?target=web-*", fleet.url()));
    browser.click("[value=function]");
    browser.fill("[name=text]", "state.highstate");
    browser.click("[action='/run'] button");
    assert!(
        browser.shows("+This machine is managed by fleetd.").contains("running"),
        "the diff comes before the run ends"
    );
    release("warm");
    browser.shows("3 succeeded");
    browser.screenshot("job-states");
}

/// Every other page, by keyboard where there is a key for it.
fn tour(site: &Site, browser: &Browser) {
    let fleet = &site.fleet;
    site.declare(&VMS.replace("8GiB", "16GiB"));
    fleet.apply();
    browser.go(&format!("{}/machines/db-01", fleet.url()));
    browser.shows("A reboot is pending, for the change of: memory");
    write(&fleet.path(&format!("guests/{}/etc/motd", fleet.status("web-02")["vm"]["vmid"])), "edited by hand");
    let _newcomer = fleet.agent("edge-01", fleet.agent_settings("edge-01", None));
    browser.press("gf");
    browser.shows("Drifted\n1");
    browser.shows("reboot pending");
    browser.shows("waiting for key");
    fits_a_phone(browser, "fleet");
    browser.prefer("dark");
    browser.screenshot("fleet-dark");
    let background = || browser.eval("getComputedStyle(document.body).backgroundColor");
    let dark = background();
    browser.click("#theme");
    assert_ne!(background(), dark, "a chosen theme wins over the system's");

    browser.press("/nginx 02");
    wait_for("one is left", || browser.eval("document.querySelectorAll('tbody tr').length"), |rows| *rows == 1);
    browser.press(&format!("{DOWN}{ENTER}"));
    browser.shows("Grains");
    assert_eq!(browser.eval("document.title"), "web-02 · fleetd");
    browser.screenshot("machine");
    browser.press(TAB);
    assert_eq!(browser.eval("document.activeElement.textContent"), "Skip to the content");
    for (key, name, text) in [
        ('j', "jobs", "state.highstate"),
        ('s', "schedules", "30 3 * * * (UTC)"),
        ('r', "rollouts", "part left undone"),
        ('h', "history", "Assigned to"),
        ('a', "audit", "console 127.0.0.1"),
        ('v', "server", "Agents pin"),
    ] {
        browser.press(&format!("g{key}"));
        browser.shows(text);
        fits_a_phone(browser, name);
    }
    browser.click("[action='/sign-out'] button");
    browser.shows("fleetd token create");
}

/// Machines `a`, `b` and `c`, which have `/motd` as revision 1 declares it.
fn three_machines(fleet: &TestFleet) -> [Agent; 3] {
    declare_motd(fleet, "one");
    fleet.ok(&["publish"]);
    ["a", "b", "c"].map(|id| fleet.join(id))
}

fn declare_motd(fleet: &TestFleet, text: &str) {
    fleet.write_states(&format!("/motd: {{file.managed: [contents: '{text}']}}"));
}

fn commit_files(fleet: &TestFleet) {
    let script = "git init && git add . && git -c user.name=a -c user.email=a@example.org commit --no-gpg-sign -m one";
    Ran::of(fleet.command("sh", &["-c", script]).current_dir(fleet.path("fleet")), "").exits(0);
}

fn motds(agents: &[Agent; 3]) -> [String; 3] {
    agents.each_ref().map(|agent| agent.read("motd").trim().to_owned())
}

fn plan(fleet: &TestFleet, browser: &Browser, target: &str) {
    browser.go(&format!("{}/plan?target={target}", fleet.url()));
    browser.click("#plan");
    browser.shows("to change.");
}

/// Names what reaches past the right edge of the window, or has to be scrolled sideways.
const OUT_OF_VIEW: &str = "[...document.querySelectorAll('html, body *')].filter((it) => !it.closest('.unseen, .skip') \
    && !it.matches('input, textarea, .brand span') && it.checkVisibility() && (it.getBoundingClientRect().right > innerWidth + 1 \
    || (getComputedStyle(it).overflowX !== 'visible' && it.scrollWidth > it.clientWidth + 1))).map((it) => it.outerHTML.slice(0, 80))";

/// Saves the page at a laptop's width and at a phone's, and sees that all of it is in view at both.
pub fn fits_a_phone(browser: &Browser, name: &str) {
    for (width, ending) in [(375, "-narrow"), (1280, "")] {
        browser.resize(width, 800);
        browser.screenshot(&format!("{name}{ending}"));
        assert_eq!(browser.eval(OUT_OF_VIEW), json!([]), "{name} at {width}");
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn only_the_plan_that_the_page_shows_is_applied() {
    let fleet = TestFleet::start();
    let agents = three_machines(&fleet);
    commit_files(&fleet);
    declare_motd(&fleet, "two");
    fleet.ok(&["publish", "-m", "Count to two"]);
    let browser = sign_in(&fleet, "/");
    browser.shows("revision 2 is assigned");
    browser.go(&format!("{}/machines/a", fleet.url()));
    browser.shows("2 assigned, not applied");
    browser.press("gh");
    assert!(browser.shows("Count to two").contains("modified"), "the change was not committed");
    fits_a_phone(&browser, "history-unapplied");
    browser.click("#revision-2 .diff-link");
    browser.shows("+/motd: {file.managed: [contents: 'two']}");
    fits_a_phone(&browser, "diff");

    // With the script, Apply goes away as soon as the target is edited.
    plan(&fleet, &browser, "a");
    browser.fill("[name=target]", "b");
    assert!(!browser.shows("The target has changed").contains("Apply"));
    browser.fill("[name=target]", "a");
    browser.shows("For 1 machine: a");

    // Back does not lead to the browser's error page.
    browser.click("nav [data-key=a]");
    wait_for("it has left", || browser.eval("location.pathname"), |path| *path == "/audit");
    browser.eval("history.back()");
    wait_for("the form is back", || browser.eval("document.getElementById('target').value"), |target| *target == "a");

    // Without it, the server answers with the plan for the new target.
    browser.allow_scripts(false);
    plan(&fleet, &browser, "a");
    browser.fill("[name=target]", "b");
    browser.click("#apply");
    assert!(browser.shows("Nothing was applied").contains("For 1 machine: b"));
    assert_eq!(fleet.json(&["rollout", "list"]), json!([]));
    browser.allow_scripts(true);
    browser.click("#apply");
    browser.shows("succeeded");
    assert_eq!(motds(&agents), ["one", "two", "one"]);

    // A plan from before a rollback would undo it.
    plan(&fleet, &browser, "");
    fleet.ok(&["rollback", "-y", "1"]);
    browser.click("#apply");
    assert!(browser.shows("this plan is stale").contains("rolled back to revision 1"));
    fits_a_phone(&browser, "plan-stale");
    assert_eq!(fleet.json(&["rollout", "list"]).as_array().unwrap().len(), 2);
    assert_eq!(motds(&agents), ["one", "one", "one"]);
    assert_eq!(json!(browser.complaints()), json!([]));
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn an_operator_steers_rollouts() {
    let fleet = TestFleet::start();
    let agents = three_machines(&fleet);
    let browser = sign_in(&fleet, "/");
    pause_and_resume(&fleet, &browser, &agents);
    read_a_machines_runs(&browser);
    go_on_after_a_failure_and_abort(&fleet, &browser, &agents);
    assert_eq!(json!(browser.complaints()), json!([]));
}

fn pause_and_resume(fleet: &TestFleet, browser: &Browser, agents: &[Agent; 3]) {
    fleet.write_states(&format!(
        "/motd: {{file.managed: [contents: two]}}\n/same: {{test.nop: []}}\nhold: {{cmd.run: [name: '{}']}}",
        until("go")
    ));
    fleet.ok(&["publish"]);
    plan(fleet, browser, "");
    browser.shows("batch 1\na\nbatch 2\nb, c");
    browser.fill("[name=message]", "Count to <b>two</b>");
    fits_a_phone(browser, "plan-order");
    browser.click("#apply");
    browser.shows("Count to <b>two</b>");
    browser.shows("1 in progress");
    browser.click("#pause");
    browser.shows("ada paused it");
    agents.iter().for_each(|agent| write(&agent.path("go"), ""));
    browser.shows("1 done, 2 waiting");
    fits_a_phone(browser, "rollout-paused");
    assert_eq!(motds(agents), ["two", "one", "one"]);
    browser.click("#resume");
    browser.shows("succeeded");
    assert_eq!(motds(agents), ["two", "two", "two"]);
}

/// Starts on the page of the rollout that has just succeeded.
fn read_a_machines_runs(browser: &Browser) {
    browser.click("#member-b td a");
    let job = browser.shows("+two");
    assert!(job.contains("3 states, 2 changed") && job.contains("apply, in rollout 1"), "{job}");
    browser.screenshot("job-of-machine");
    browser.click("#results a.name");
    assert!(browser.shows("Runs").contains("rollout 1"));
    fits_a_phone(browser, "machine-runs");
    browser.click("#runs tbody tr:last-child a.name");
    browser.shows("Cause\naccept");
}

fn go_on_after_a_failure_and_abort(fleet: &TestFleet, browser: &Browser, agents: &[Agent; 3]) {
    for agent in agents {
        let args = json!(["sh", "-c", "cat $0; grep -q two $0 || exit 2", agent.path("motd")]);
        let check = json!({"check": {"name": "motd", "args": args, "interval": "1s"}});
        write(&agent.path("etc/fleetd/services.d/motd.json"), check.to_string());
    }
    let checks = || fleet.ok(&["catalog", "checks", "--out=json"]).stdout;
    wait_for("the checks pass", checks, |checks| checks.matches("two").count() == 3);
    declare_motd(fleet, "<b>broken</b>");
    fleet.run(&["apply", "-y", "--batch=1", "--deadline=4s"]).exits(1);
    let failed_applies = |count: usize| format!("fleetd_rollouts{{kind=\"apply\",state=\"failed\"}} {count}\n");
    assert!(http::get(fleet.address, "/metrics", "").body.contains(&failed_applies(1)));

    plan(fleet, browser, "");
    browser.shows("This overtakes rollout 2");
    browser.press("gf");
    browser.shows("Rollout 2 (apply of revision 3) has failed");
    browser.screenshot("fleet-rollout");
    browser.click("#rollout-2 a");
    assert!(browser.shows("the check motd is critical: <b>broken</b>").contains("Next: correct the files"));
    fits_a_phone(browser, "rollout-failed");
    browser.click("#skip");
    browser.shows("b failed");

    browser.click("#abort");
    browser.shows("Abort rollout 2?");
    fits_a_phone(browser, "rollout-abort");
    assert_eq!(fleet.json(&["rollout", "show", "2"])["state"], "failed", "it has only asked");
    browser.click("[value=abort]");
    assert!(!browser.shows("ada aborted it").contains("Resume"));
    assert_eq!(motds(agents), ["<b>broken</b>", "<b>broken</b>", "two"]);
    assert!(http::get(fleet.address, "/metrics", "").body.contains(&failed_applies(0)));
    browser.press("gr");
    browser.shows("2 · apply of revision 3");
    fits_a_phone(browser, "rollouts-ended");
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn markup_from_a_machine_stays_text_in_the_console_and_in_the_terminal() {
    const MARKUP: &str = "</pre></textarea>\"'><img id=planted src=x><script>document.title='ran'</script>";
    let hostile = format!("{MARKUP}\u{1b}]0;ran\u{7}\u{1b}[2J\u{9b}2J\u{202e}");
    let fleet = TestFleet::start();
    fleet.write_states("/file: {file.managed: [contents: new]}");
    fleet.ok(&["publish"]);
    let agent = fleet.join("a");
    let service = json!({"service": {"name": "app", "port": 1, "tags": [MARKUP], "check": {"args": ["cat", agent.path("file")], "interval": "1s"}}});
    write(&agent.path("file"), format!("{hostile}\n"));
    write(&agent.path("etc/fleetd/services.d/app.json"), service.to_string());
    fleet.ok(&[
        "call",
        "a",
        "grains.setvals",
        &json!({"role": hostile, MARKUP: 1}).to_string().replace('\u{9b}', "\\u009b"),
    ]);
    wait_for(
        "the check has run",
        || fleet.ok(&["catalog", "checks", "--out=json"]).stdout,
        |checks| checks.contains("planted"),
    );
    fleet.ok(&["call", "a", "grains.get", MARKUP]);
    let job = fleet.ok(&["run", "--async", "a", "--", "sh", "-c", "cat file", MARKUP]).stdout;

    let browser = sign_in(&fleet, "/machines/a");
    let is_text = |times: usize| {
        let look =
            || browser.eval("document.querySelector('main').textContent").as_str().unwrap_or_default().to_owned();
        let text = wait_for("the markup is shown", look, |text| text.matches(MARKUP).count() >= times);
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
        assert_eq!(browser.eval("document.querySelectorAll('main img, main script').length"), 0);
    };
    is_text(4);
    browser.screenshot("markup");
    let typed = "%3C/pre%3E%3C/textarea%3E%22'%3E%3Cimg id=planted src=x%3E";
    for (path, times) in [
        (format!("/jobs/{}", job.trim()), 1),
        (format!("/?q={typed}"), 0),
        (format!("/run?target={typed}"), 0),
        (format!("/jobs/{typed}"), 0),
        ("/audit".into(), 1),
    ] {
        browser.go(&format!("{}{}", fleet.url(), path.replace("%3C/", "%3C%2F")));
        is_text(times);
    }
    browser.go(&format!("{}/plan", fleet.url()));
    browser.click("#plan");
    is_text(1);
    assert_eq!(json!(browser.complaints()), json!([]));

    for command in [
        &["call", "a", "grains.items"][..],
        &["run", "a", "--", "cat", "file"],
        &["jobs", "show", job.trim()],
        &["plan"],
        &["catalog", "checks"],
        &["audit"],
    ] {
        let ran = fleet.ok(command).says("<img id=planted");
        assert!(!(ran.stdout + &ran.stderr).contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{202e}']), "{command:?}");
    }
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn another_sites_page_cannot_act_for_someone_who_is_signed_in() {
    let fleet = TestFleet::start();
    let _agent = fleet.join("a");
    let browser = sign_in(&fleet, "/run");
    assert_eq!(browser.eval("document.cookie"), "");
    // Even with the form's secret value, which it could not know.
    let (url, csrf) = (fleet.url(), browser.eval("document.querySelector('[name=csrf]').value"));
    assert!(csrf.is_string());
    let page = format!(
        "<form method=post action='{url}/run'><input name=csrf value={csrf}><input name=target value=a>\
         <input name=text value=true><button>Win a prize</button></form><iframe src='{url}/sign-in'></iframe>"
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(20) {
            let answer = format!("HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nConnection: close\r\n\r\n{page}");
            // Chromium opens spare connections and sends nothing on them, which must not hold up the next one.
            std::thread::spawn(move || stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(answer.as_bytes())));
        }
    });
    for host in ["localhost", "127.0.0.1"] {
        browser.go(&format!("http://{host}:{port}/"));
        wait_for(
            "the frame is refused",
            || json!(browser.complaints()).to_string(),
            |log| log.contains("frame-ancestors"),
        );
        browser.click("button");
        browser.shows("fleetd token create");
    }
    assert_eq!(fleet.json(&["jobs", "list"]), json!([]));
    assert_eq!(
        Web::new()
            .send("OPTIONS", &format!("{url}/v1/call"), &[("origin", "http://localhost")], "")
            .head
            .matches("access-control")
            .count(),
        0
    );
    browser.go(&url);
    browser.shows("Sign out");
}
