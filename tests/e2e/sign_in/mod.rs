//! Signing in, against a provider of our own that sends whatever a test wants. The lab has a real one.

mod provider;

use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use serde_json::{Value, json};

use self::provider::{CarelessProvider, Key, parameter, without_signature};
use crate::harness::http::Answer;
use crate::harness::https::Web;
use crate::harness::terminal::Terminal;
use crate::harness::{FLEETD, Ran, TestFleet, column, read, wait_for, write};

pub const CLIENT_SECRET: &str = "the client's secret: a+b";

/// Restarts the server with a provider. `more` adds settings, or replaces these.
pub fn use_provider(fleet: &mut TestFleet, issuer: &str, more: Value) {
    write(&fleet.path("oidc-secret"), format!("{CLIENT_SECRET}\n"));
    let mut settings = json!({
        "oidc-issuer": issuer,
        "oidc-client-id": "fleetd",
        "oidc-client-secret-file": fleet.path("oidc-secret"),
        "oidc-console-url": fleet.url(),
        "oidc-groups": {"ops": "operator", "ci": "planner", "qa": {"role": "operator", "tags": ["staging"]}},
    });
    settings.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    write(&fleet.path("server.yaml"), settings.to_string());
    fleet.crash_server();
}

/// With the login, and not over the socket.
pub fn over_https(fleet: &TestFleet, arguments: &[&str]) -> Ran {
    fleet.run(&[&["--server", &fleet.url()], arguments].concat())
}

pub fn between(text: &str, start: &str, end: char) -> String {
    let rest = text.split_once(start).unwrap_or_else(|| panic!("no `{start}` in {text}")).1;
    rest.split(end).next().unwrap().into()
}

struct Team {
    fleet: TestFleet,
    provider: CarelessProvider,
    web: Web,
}

/// A browser that is at the provider.
struct Visit {
    cookie: String,
    state: String,
    /// Those of a good ID token.
    claims: Value,
}

impl Team {
    fn start() -> Self {
        let mut team = Self { fleet: TestFleet::start(), provider: CarelessProvider::start(), web: Web::new() };
        team.configure(json!({}));
        team
    }

    fn configure(&mut self, settings: Value) {
        use_provider(&mut self.fleet, &self.provider.issuer, settings);
    }

    fn get(&self, path: &str, header: (&str, &str)) -> Answer {
        self.web.send("GET", &format!("{}{path}", self.fleet.url()), &[header], "")
    }

    fn leave(&self, query: &str, subject: &str, group: &str) -> Visit {
        let head = self.get(&format!("/sign-in/provider?{query}"), ("cookie", "")).head;
        let (address, now) = (between(&head, "location: ", '\n'), std::time::UNIX_EPOCH.elapsed().unwrap().as_secs());
        let claims = json!({"iss": self.provider.issuer, "aud": "fleetd", "iat": now, "exp": now + 600, "sub": subject,
            "nonce": parameter(&address, "nonce"), "preferred_username": "ada", "groups": [group]});
        Visit { cookie: between(&head, "set-cookie: ", ';'), state: parameter(&address, "state"), claims }
    }

    fn come_back_with(&self, visit: &Visit, id_token: &str) -> Answer {
        self.get(&format!("/sign-in/return?state={}&code={id_token}", visit.state), ("cookie", &visit.cookie))
    }

    fn come_back(&self, visit: &Visit) -> Answer {
        self.come_back_with(visit, &self.provider.key.sign(&visit.claims))
    }

    fn cookie(&self, subject: &str, group: &str) -> String {
        between(&self.come_back(&self.leave("", subject, group)).head, "set-cookie: ", ';')
    }

    fn code(&self, challenge: &str, group: &str) -> String {
        let page = self.come_back(&self.leave(&format!("challenge={challenge}"), "1", group));
        assert!(!page.head.contains("__Host-fleetd="), "the browser itself is not signed in");
        between(&page.body, "value=\"", '"')
    }

    fn exchange(&self, code: &str, verifier: &str) -> Answer {
        let body = json!({"code": code, "verifier": verifier}).to_string();
        let url = format!("{}/v1/sign-in", self.fleet.url());
        self.web.send("POST", &url, &[("content-type", "application/json")], &body)
    }

    /// `fleetd login` as over ssh, up to its first question.
    fn begin_login(&self) -> Terminal {
        let key = self.fleet.json(&["info"])["https_key"].take();
        let mut login =
            self.fleet.command(FLEETD, &["login", &self.fleet.url(), "--fingerprint", key.as_str().unwrap()]);
        login.env("SSH_CONNECTION", "set");
        let terminal = Terminal::start(login);
        terminal.wait_to_say("Press Enter to sign in through 127.0.0.1, or paste a token");
        terminal
    }

    fn log_in(&self, group: &str) {
        let mut terminal = self.begin_login();
        terminal.type_line("");
        let challenge = between(&terminal.wait_to_say("The code that it shows"), "challenge=", '\r');
        terminal.type_line(&self.code(&challenge, group));
        terminal.wait_to_say("as ada#");
        assert_eq!(terminal.wait(), Some(0));
    }
}

#[track_caller]
fn is_refused(answer: &Answer, why: &str) {
    assert!(answer.status >= 400 && answer.body.contains(why), "no `{why}` in {answer:?}");
    assert!(!answer.head.contains("__Host-fleetd="), "{answer:?}");
}

#[test]
fn an_expired_replayed_or_foreign_token_is_refused() {
    let mut team = Team::start();
    let visit = team.leave("next=/jobs%3Fq%3Da", "1", "ops");
    for (claim, value, why) in [
        ("exp", json!(1_000_000_000), "has expired"),
        ("iss", json!("https://other.example"), "is from another issuer"),
        ("aud", json!("other"), "is for another client"),
        ("aud", json!(["fleetd", "other"]), "is for another client"),
        ("azp", json!("other"), "is for another client"),
        ("nonce", json!(null), "is from another sign-in"),
        ("groups", json!(["sales"]), "has a role here (sales)"),
        ("groups", json!(null), "names no group for ada#"),
        ("groups", json!(["ci"]), "planner, which has no console"),
    ] {
        let mut claims = visit.claims.clone();
        claims[claim] = value;
        is_refused(&team.come_back_with(&visit, &team.provider.key.sign(&claims)), why);
    }
    let former = team.provider.rotate();
    for token in [
        former.sign(&visit.claims),
        Key::generate().sign(&visit.claims),
        without_signature("none", &visit.claims) + ".",
        without_signature("HS256", &visit.claims) + ".AAAA",
    ] {
        is_refused(&team.come_back_with(&visit, &token), "is not signed by one of its keys");
    }
    let (good, other) = (team.provider.key.sign(&visit.claims), team.leave("next=//a.example", "1", "ops"));
    is_refused(&team.come_back_with(&other, &good), "is from another sign-in");
    let in_other_browser = Visit { cookie: other.cookie.clone(), state: visit.state.clone(), claims: json!({}) };
    is_refused(&team.come_back_with(&in_other_browser, &good), "no such sign-in under way");
    assert_eq!(team.fleet.json(&["sign-ins", "list"]), json!([]));

    assert!(team.come_back(&visit).head.contains("refresh: 0; url=/jobs?q=a\n"));
    team.fleet.crash_server();
    is_refused(&team.come_back(&visit), "has been used already");
    assert!(
        team.come_back(&other).head.contains("refresh: 0; url=/\n"),
        "it outlasts a restart, and stays on our site"
    );

    let code = team.code(&Digest::of("mine").to_string(), "qa");
    assert_eq!(team.get("/v1/info", ("authorization", &format!("Bearer {code}"))).status, 401);
    is_refused(&team.exchange(&code, "another's"), "is for another login");
    let signed_in: Value = serde_json::from_str(&team.exchange(&code, "mine").body).unwrap();
    assert_eq!(signed_in["caller"]["scope"]["tags"], json!(["staging"]));
    is_refused(&team.exchange(&code, "mine"), "was used");

    team.provider.publish(json!({"keys": [], "padding": " ".repeat(limits::OIDC_ANSWER)}));
    is_refused(&team.come_back(&other), "over the limit");
}

#[test]
fn a_sign_in_has_its_groups_present_role_until_it_expires_or_is_ended() {
    let mut team = Team::start();
    team.log_in("ops");
    let (cookie, namesake) = (team.cookie("1", "ops"), team.cookie("2", "ops"));
    let opens = |team: &Team, cookie: &str| team.get("/run", ("cookie", cookie)).status;
    assert_eq!(team.get("/v1/info", ("authorization", cookie.split_once('=').unwrap().1)).status, 401);

    over_https(&team.fleet, &["publish"]).exits(0).never_says("expires");
    let ada = over_https(&team.fleet, &["info", "--out=json"]).json()["caller"]["name"].as_str().unwrap().to_owned();
    team.fleet.ok(&["history"]).says(&ada);
    team.fleet.ok(&["audit"]).has_row(&format!("{ada} https 127.0.0.1 sign_in the command line: as operator"));
    over_https(&team.fleet, &["sign-ins", "list"]).exits(2).says(&format!("{ada} has the role")).never_says("token");

    team.configure(json!({"oidc-groups": {"ops": "viewer"}}));
    over_https(&team.fleet, &["publish"]).exits(2).says("has the role viewer");
    assert_eq!(opens(&team, &cookie), 403);
    team.configure(json!({"oidc-groups": {"others": "admin"}}));
    over_https(&team.fleet, &["status"]).exits(2).says("none of the groups of ada#");
    team.configure(json!({"oidc-issuer": format!("{}/other", team.provider.issuer)}));
    over_https(&team.fleet, &["status"]).exits(2).says("no longer trusts");
    team.configure(json!({}));

    let backup = team.fleet.place("before.backup");
    team.fleet.ok(&["backup", "--unencrypted", &backup]);
    team.fleet.run(&["sign-ins", "end", "ada"]).exits(2).says("several people").says(&ada);
    assert_eq!(column(&team.fleet.json(&["sign-ins", "end", &ada]), "name"), json!([ada, ada]));
    over_https(&team.fleet, &["status"]).exits(2).says("run `fleetd login` again");
    assert_eq!([opens(&team, &cookie), opens(&team, &namesake)], [303, 200]);

    // A store that has gone back in time cannot know what was ended since.
    let data = team.fleet.place("data");
    for command in [&["salvage", "-y"][..], &["restore", &backup, "--replace"]] {
        team.fleet.server = None;
        team.fleet.ok(&[command, &["--data-dir", &data]].concat());
        team.fleet.start_server();
        assert_eq!(team.fleet.json(&["sign-ins", "list"]), json!([]), "{command:?}");
    }

    team.log_in("ci");
    team.log_in("ops");
    assert_eq!(column(&team.fleet.json(&["sign-ins", "list"]), "role"), json!(["operator"]), "it replaces the first");
    team.fleet.ok(&["logout"]).says("the sign-in has ended");
    assert_eq!(team.fleet.json(&["sign-ins", "list"]), json!([]));

    team.configure(json!({"oidc-sign-in-life": "1s"}));
    team.log_in("ops");
    let status = wait_for("it expires", || over_https(&team.fleet, &["status"]), |ran| ran.code != Some(0));
    status.says("your sign-in expired").says("run `fleetd login` again");
    assert!(!read(&team.fleet.path("server.log")).contains(CLIENT_SECRET));
}

#[test]
fn login_still_takes_a_token_and_hands_on_no_code_of_another_console() {
    let mut team = Team::start();
    let mut terminal = team.begin_login();
    terminal.type_line(&team.fleet.api_token("ci", "viewer"));
    terminal.wait_to_say("as ci, with the role viewer");

    let foreign = format!("{}0", fleetd_daemon::api::code_prefix("https://other.example"));
    team.fleet.piped(&["login", "--with", "code"], &foreign).exits(2).says("that is not a code from");
    team.configure(json!({"oidc-console-url": "https://localhost:1"}));
    team.fleet.run(&["login", "--with", "code"]).exits(2).says("run `fleetd login https://localhost:1`");
    over_https(&team.fleet, &["status"]).exits(0);
}
