//! A real OpenID Connect provider, npm's `oidc-provider`, signs people in to the console in Chromium and to the CLI.

use std::process::Command;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use super::browser::{Browser, ENTER};
use super::postgres::{Postgres, use_store};
use crate::harness::terminal::Terminal;
use crate::harness::{FLEETD, Process, TestFleet, column, next_port, read, wait_for, write, write_program};
use crate::manual::repository;
use crate::sign_in::{CLIENT_SECRET, between, over_https, use_provider};

/// Its host is `localhost` and the console's is 127.0.0.1, so to a browser they are two sites.
fn start_provider(fleet: &TestFleet, port: u16, authority: &CertifiedIssuer<'_, KeyPair>) -> Process {
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, authority).unwrap();
    let settings = json!({"port": port, "cert": certificate.pem(), "key": key.serialize_pem(),
        "secret": CLIENT_SECRET, "redirect": format!("{}/sign-in/return", fleet.url())});
    write(&fleet.path("provider.log"), "");
    let mut node = Command::new("node");
    node.arg(repository("tests/lab/oidc/provider.mjs")).arg(settings.to_string());
    let provider = Process::start(&mut node, fleet.path("provider.log"));
    provider.wait_to_say("the provider listens");
    provider
}

fn authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "The lab's authority");
    CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap()
}

fn answer_as(browser: &Browser, name: &str) {
    browser.shows("Who are you?");
    browser.fill("[name=name]", &format!("{name}{ENTER}"));
}

/// From the sign-in page.
fn sign_in_as(browser: &Browser, name: &str) {
    browser.click("#provider");
    answer_as(browser, name);
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn a_real_provider_signs_a_person_in_to_the_console_and_the_cli() {
    let (postgres, port, authority) = (Postgres::new(), next_port(), authority());
    let store = postgres.database();
    let mut fleet = TestFleet::start_after(|fleet| use_store(fleet, &store));
    let provider = start_provider(&fleet, port, &authority);
    write(&fleet.path("ca.pem"), authority.pem());
    let settings = json!({"store": store, "oidc-ca-file": fleet.path("ca.pem")});
    use_provider(&mut fleet, &format!("https://localhost:{port}"), settings);
    let second = TestFleet::start_after(|second| {
        for file in ["server.yaml", "data/store.key"] {
            write(&second.path(file), std::fs::read(fleet.path(file)).unwrap());
        }
    });

    let browser = Browser::start(&fleet);
    signs_in_to_the_console(&fleet, &second, &browser);
    refuses_what_it_must(&fleet, &browser);
    signs_in_to_the_cli(&fleet, &browser);

    drop(provider);
    fleet.crash_server();
    over_https(&fleet, &["status"]).exits(0);
    browser.go(&fleet.url());
    browser.click("#provider");
    browser.shows("try again later, or use a token");
    browser.fill("[name=token]", &format!("{}{ENTER}", fleet.api_token("spare", "admin")));
    browser.shows("Sign out");
    browser.click("[action='/sign-out'] button");
    browser.shows("Sign in through localhost");

    // It comes back with another signing key.
    let _provider = start_provider(&fleet, port, &authority);
    let leave = || {
        browser.go(&format!("{}/sign-in/provider", fleet.url()));
        browser.eval("location.hostname")
    };
    wait_for("the provider is found again", leave, |host| *host == "localhost");
    answer_as(&browser, "bob");
    browser.shows("bob#");
    fleet.ok(&["logout"]);
    assert_eq!(column(&second.json(&["sign-ins", "list"]), "place"), json!(["console"]));
    assert_eq!(json!(browser.complaints()), json!([]));
}

/// It begins on one server and ends on the other. Cookies take no account of ports, so both get the browser's.
fn signs_in_to_the_console(fleet: &TestFleet, second: &TestFleet, browser: &Browser) {
    browser.go(&format!("{}/audit?q=sign_in", fleet.url()));
    browser.shows("Sign in through localhost");
    browser.screenshot("sign-in-provider");
    browser.eval(&format!("document.getElementById('provider').port = {}", second.address.port() + 1));
    sign_in_as(browser, "ada");
    assert!(browser.shows("as operator, through https://localhost").contains("ada#"));
    assert_eq!(browser.eval("location.href"), format!("{}/audit?q=sign_in", fleet.url()));

    browser.go(&second.url());
    browser.shows("ada#");
    browser.click("[action='/sign-out'] button");
    browser.shows("Sign in through localhost");
    assert_eq!(fleet.json(&["sign-ins", "list"]), json!([]));
}

fn refuses_what_it_must(fleet: &TestFleet, browser: &Browser) {
    for (name, why) in [
        ("expired", "ID token has expired"),
        ("replayed", "ID token is from another sign-in"),
        ("foreign", "ID token is for another client"),
        ("guest", "has a role here (sales)"),
    ] {
        sign_in_as(browser, name);
        browser.shows(why);
    }
    browser.eval("location.reload()");
    browser.shows("code has expired or been used");
    assert_eq!(fleet.json(&["sign-ins", "list"]), json!([]));
}

fn signs_in_to_the_cli(fleet: &TestFleet, browser: &Browser) {
    let (key, opened) = (fleet.json(&["info"])["https_key"].take(), fleet.path("opened"));
    write_program(&fleet.path("open"), &format!("echo \"$1\" >{}", opened.display()));
    let mut login = fleet.command(FLEETD, &["login", &fleet.url(), "--fingerprint", key.as_str().unwrap()]);
    login.env("BROWSER", fleet.path("open")).env_remove("SSH_CONNECTION");
    let mut terminal = Terminal::start(login);
    terminal.wait_to_say("Press Enter");
    terminal.type_line("");
    browser.go(wait_for("a browser is opened", || read(&opened), |link| link.ends_with('\n')).trim());
    answer_as(browser, "ada");
    browser.shows("Go on only if you have just run");
    browser.screenshot("sign-in-terminal");
    assert_eq!(fleet.json(&["sign-ins", "list"]), json!([]), "opening a link is not enough");
    browser.click("#allow");
    browser.shows("go back to your terminal");
    terminal.wait_to_say("as ada#");
    assert_eq!(terminal.wait(), Some(0));

    let mut terminal = Terminal::start(fleet.command(FLEETD, &["login", "--with", "code"]));
    let query = between(&terminal.wait_to_say("The code that it shows"), "/sign-in/provider", '\r');
    browser.go(&format!("{}/sign-in/provider{query}", fleet.url()));
    answer_as(browser, "eve");
    browser.shows("Paste this code");
    browser.screenshot("sign-in-code");
    terminal.type_line(browser.eval("document.getElementById('code').value").as_str().unwrap());
    assert_eq!(terminal.wait(), Some(0));
    over_https(fleet, &["publish"]).exits(0);
    fleet.ok(&["audit", "publish"]).says("eve#");
}
