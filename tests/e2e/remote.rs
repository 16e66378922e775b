//! The API over HTTPS: logging in, certificates, roles, the audit log, and what keeps other sites out of the console.

use std::collections::BTreeSet;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use crate::harness::https::Web;
use crate::harness::site::Site;
use crate::harness::{Ran, TestFleet, http, read, wait_for, write};

/// Logs in with a new token, so that `--server URL` uses it.
pub fn log_in(fleet: &TestFleet, name: &str, role: &str) {
    let key = fleet.json(&["info"])["https_key"].take();
    let login = ["login", &fleet.url(), "--fingerprint", key.as_str().unwrap()];
    fleet
        .piped(&login, &format!("{}\r\n", fleet.api_token(name, role)))
        .exits(0)
        .says(&format!("as {name}, with the role {role}"));
}

pub fn remotely(fleet: &TestFleet, arguments: &[&str]) -> Ran {
    fleet.run(&[&["--server", &fleet.url()], arguments].concat())
}

#[test]
fn an_operator_works_from_afar_and_the_audit_log_says_who_did_what() {
    let site = Site::start();
    let fleet = &site.fleet;
    fleet.ok(&["publish"]);
    log_in(fleet, "ada", "operator");
    site.declare("vm-01: {profile: auto}");
    remotely(fleet, &["apply", "-y"]).exits(0);
    let _agent = fleet.agent("host", fleet.agent_settings("host", None));
    fleet.wait_for_key("minions_pre", "host");
    fleet.keys(&["--server", &fleet.url(), "accept", "host"]).exits(0);
    remotely(fleet, &["publish"]).exits(0);
    remotely(fleet, &["run", "vm-01", "--", "echo", "hello"]).exits(0).says("vm-01 | hello");
    remotely(fleet, &["destroy", "-y", "vm-01"]).exits(0);
    remotely(fleet, &["token", "list"]).exits(2).says("the token ada has the role operator, and this takes admin");

    let entries = fleet.json(&["audit", "ADA", "https"]);
    let deeds =
        entries.as_array().unwrap().iter().map(|it| format!("{} {}", it["action"], it["subject"]).replace('"', ""));
    let expected = "plan every machine, apply every machine, vm vm-01, accept host, publish every machine, run vm-01, destroy vm-01";
    assert_eq!(deeds.collect::<Vec<_>>().join(", "), expected);
    fleet.ok(&["audit", "-n", "1", "run"]).says("https 127.0.0.1").says("cmd.run_all echo hello").never_says("destroy");
    assert_eq!(fleet.json(&["history"])[0]["author"], "ada");

    fleet.ok(&["token", "revoke", "ada"]);
    remotely(fleet, &["status"]).exits(2).says("unknown or revoked");
    fleet.ok(&["logout"]);
    remotely(fleet, &["status"]).exits(2).says("run `fleetd login https://");
}

#[test]
fn an_operator_cannot_send_a_sites_credential_elsewhere() {
    let site = Site::start();
    let fleet = &site.fleet;
    fleet.ok(&["publish"]);
    let _agent = fleet.join("host");
    log_in(fleet, "ada", "operator");
    let (file, secrets) = (site.fleet_file(), read(&fleet.path("fleet/secrets.yaml")));

    fleet.edit("fleet.yaml", &site.proxmox.url(), "https://127.0.0.1:9");
    for command in [&["plan"][..], &["publish"], &["doctor"], &["call", "host", "state.apply"]] {
        remotely(fleet, command)
            .exits(2)
            .says("the site pve, or changes its address or credential (its address is to be");
    }
    fleet.write("fleet.yaml", &file);
    fleet.write("pillar/top.sls", "base: {'*': [stolen]}");
    fleet.write("pillar/stolen.sls", "stolen: {{ secret('pve-token') }}");
    remotely(fleet, &["call", "host", "pillar.items"]).exits(1).says("is a site's credential");
    let copy = secrets.split_once("pve-token").unwrap().1;
    fleet.write("secrets.yaml", format!("{secrets}  copy{copy}"));
    fleet.write("pillar/stolen.sls", "stolen: {{ secret('copy') }}");
    remotely(fleet, &["call", "host", "pillar.items"]).exits(2).says("`copy` would give away a site's credential");
    std::fs::remove_file(fleet.path("config/fleetd/age.key")).unwrap();
    remotely(fleet, &["secret", "show", "pve-token"]).exits(1).says("this takes admin");
    let guess = format!("{:.20}…", proxmox_stand_in::TOKEN);
    remotely(fleet, &["run", "host", "--", "echo", &guess]).exits(0).says(&guess);
    let own = fleetd_daemon::secrets::SecretsKey::generate().recipient();
    fleet.write("secrets.yaml", secrets.replace("recipients:\n", &format!("recipients:\n  - {own}  # the server\n")));
    remotely(fleet, &["publish"]).exits(2).says("changes the recipients in secrets.yaml (it adds age1");
    fleet.write("secrets.yaml", &secrets);
    fleet.set_secret("pve-token", "junk");
    remotely(fleet, &["publish"]).exits(2).says("takes an admin");

    log_in(fleet, "bob", "viewer");
    remotely(fleet, &["status", "J@password:^h"]).exits(2).says("searching the pillar takes an operator");
}

#[test]
fn a_token_gives_notice_before_it_expires_and_can_be_renewed() {
    let fleet = TestFleet::start();
    log_in(&fleet, "ada", "viewer");
    fleet.ok(&["token", "list"]).says("in 89d");
    remotely(&fleet, &["status"]).exits(0).never_says("expires");

    fleet.ok(&["token", "renew", "ada", "--expires", "73h"]);
    remotely(&fleet, &["status"]).exits(0).says("the token ada expires in 3d").says("fleetd token renew ada");
    assert!(
        http::get(fleet.address, "/metrics", "").body.contains("fleetd_token_expiry_timestamp_seconds{token=\"ada\"}")
    );
    fleet.ok(&["token", "renew", "ada", "--expires", "0s"]);
    remotely(&fleet, &["status"]).exits(2).says("the token ada expired");
    fleet.ok(&["token", "renew", "ada", "--expires", "never"]).says("expires never");
    remotely(&fleet, &["status"]).exits(0);
}

#[test]
fn a_login_pins_the_key_which_outlasts_restarts_and_no_token_is_stored() {
    let mut fleet = TestFleet::start();
    let (url, token, key) = (fleet.url(), fleet.api_token("ada", "viewer"), fleet.json(&["info"])["https_key"].take());
    fleet.piped(&["login", &url], &token).exits(2).says(key.as_str().unwrap()).says("--fingerprint");
    fleet.piped(&["login", &url, "--fingerprint", &fleet.key], &token).exits(1).says("not the pinned");
    fleet.piped(&["login", &format!("http://{}", fleet.address)], &token).exits(2).says("write it like https://");
    fleet.piped(&["login", &url, "--fingerprint", key.as_str().unwrap()], &token).exits(0);
    let logins = fleet.path("config/fleetd/logins.json");
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&logins.metadata().unwrap()) & 0o777, 0o600);
    Ran::of(&mut fleet.command("grep", &["-rq", &token, &fleet.place("data"), &fleet.place("server.log")]), "")
        .exits(1);

    let certificate = read(&fleet.path("data/https.crt"));
    fleet.crash_server();
    assert_eq!(read(&fleet.path("data/https.crt")), certificate);
    remotely(&fleet, &["info"]).exits(0).says("ada, viewer");
    std::fs::remove_file(fleet.path("data/https.key")).unwrap();
    fleet.crash_server();
    remotely(&fleet, &["info"]).exits(1).says("not the pinned").says("`fleetd login` again");
    fleet.piped(&["login", &url], &token).exits(2).says("CHANGED");
}

#[test]
fn the_users_own_certificate_is_served_and_read_again_when_it_is_renewed() {
    let mut authority = CertificateParams::new([]).unwrap();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let issue = |fleet: &TestFleet| {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
        write(&fleet.path("own.crt"), certificate.pem() + &authority.pem());
        write(&fleet.path("own.key"), key.serialize_pem());
    };
    let fleet = TestFleet::start_after(|fleet| {
        issue(fleet);
        write(
            &fleet.path("server.yaml"),
            json!({"tls-cert": fleet.path("own.crt"), "tls-key": fleet.path("own.key")}).to_string(),
        );
    });
    write(&fleet.path("ca.pem"), authority.pem());
    fleet
        .piped(&["login", &fleet.url(), "--ca-file", &fleet.place("ca.pem")], &fleet.api_token("ada", "viewer"))
        .exits(0);

    let key = || remotely(&fleet, &["info", "--out=json"]).exits(0).json()["https_key"].take();
    let first = key();
    write(&fleet.path("own.key"), KeyPair::generate().unwrap().serialize_pem());
    fleet.server.as_ref().unwrap().wait_to_say("is not the key of the first certificate");
    assert_eq!(key(), first);
    issue(&fleet);
    wait_for("the new one is served", key, |key| *key != first);
}

#[test]
fn a_token_that_has_expired_opens_nothing() {
    let (fleet, web) = (TestFleet::start(), Web::new());
    let token = fleet.ok(&["token", "create", "brief", "--role", "admin", "--expires", "1ms"]).stdout;
    let bearer = format!("Bearer {}", token.trim());
    let status = || web.send("GET", &format!("{}/v1/info", fleet.url()), &[("authorization", &bearer)], "").status;
    wait_for("it is refused", status, |status| *status == 401);
    assert!(web.sign_in(&fleet, token.trim()).is_none());
}

#[test]
fn a_form_counts_only_with_its_own_cookie_value_and_origin() {
    let (fleet, web) = (TestFleet::start(), Web::new());
    let (_agent, token) = (fleet.join("a"), fleet.api_token("ada", "operator"));
    let [session, other] = [(); 2].map(|()| web.sign_in(&fleet, &token).unwrap());
    let run = |csrf: &str, proof: &[(&str, &str)]| {
        let headers =
            [&[("content-type", "application/x-www-form-urlencoded"), ("cookie", session.cookie.as_str())], proof]
                .concat();
        web.send("POST", &format!("{}/run", fleet.url()), &headers, &format!("csrf={csrf}&target=a&text=true")).status
    };
    for proof in [
        &[][..],
        &[("sec-fetch-site", "cross-site")],
        &[("sec-fetch-site", "same-site")],
        &[("origin", "https://a.example")],
        &[("origin", "null")],
    ] {
        assert_eq!(run(&session.csrf, proof), 403, "{proof:?}");
    }
    assert_eq!(["", &other.csrf].map(|csrf| run(csrf, &[("sec-fetch-site", "same-origin")])), [403; 2]);
    assert_eq!(fleet.json(&["jobs", "list"]), json!([]));
    assert_eq!(run(&session.csrf, &[("origin", &fleet.url())]), 303);

    let signed_in = web.submit(&format!("{}/sign-in", fleet.url()), "", &format!("token={token}&next=//a.example"));
    for part in ["__Host-fleetd=", "; Secure; HttpOnly; SameSite=Strict", "frame-ancestors 'none'", "location: /\n"] {
        assert!(signed_in.head.contains(part), "{part}: {}", signed_in.head);
    }
    web.submit(&format!("{}/sign-out", fleet.url()), &session.cookie, &format!("csrf={}", session.csrf));
    assert_eq!([&session, &other].map(|it| web.page(&fleet.url(), it).status), [303, 200]);
}

#[test]
fn signing_in_ends_the_session_that_it_replaces_and_any_tab_can_sign_out() {
    let (fleet, web) = (TestFleet::start(), Web::new());
    let (url, token) = (fleet.url(), fleet.api_token("ada", "viewer"));
    let mut session = web.sign_in(&fleet, &token).unwrap();
    let again = web.submit(&format!("{url}/sign-in"), &session.cookie, &format!("token={token}"));
    assert_eq!(web.page(&url, &session).status, 303);

    session.cookie = again.head.split_once("set-cookie: ").unwrap().1.split_once(';').unwrap().0.into();
    let from_elsewhere = [("cookie", session.cookie.as_str()), ("sec-fetch-site", "cross-site")];
    assert_eq!(web.send("POST", &format!("{url}/sign-out"), &from_elsewhere, "").status, 403);
    assert_eq!(web.page(&url, &session).status, 200);
    web.submit(&format!("{url}/sign-out"), &session.cookie, &format!("csrf={}", session.csrf));
    assert_eq!(web.page(&url, &session).status, 303);
}

#[test]
fn a_mistake_in_an_address_or_a_field_gets_a_page_of_the_console() {
    let (fleet, web) = (TestFleet::start(), Web::new());
    let _agent = fleet.join("a");
    let (url, session) = (fleet.url(), web.sign_in(&fleet, &fleet.api_token("ada", "operator")).unwrap());
    let get =
        |path, accept| web.send("GET", &format!("{url}{path}"), &[("cookie", &session.cookie), ("accept", accept)], "");
    for (path, status) in [("/machines", 404), ("/?page=abc", 400)] {
        let page = get(path, "text/html,*/*");
        assert!(
            page.status == status && page.body.contains("Sign out") && page.head.contains("frame-ancestors"),
            "{page:?}"
        );
    }
    assert!(get("/machines", "*/*").head.contains("application/json"));

    let form = format!("csrf={}&target=a&text=true&timeout=0", session.csrf);
    let refused = web.submit(&format!("{url}/run"), &session.cookie, &form);
    let after_the_field = refused.body.split_once("name=\"timeout\"").expect("the form comes back").1;
    assert!(refused.status == 400 && after_the_field.contains("no job can finish in no time"), "{refused:?}");
}

#[test]
fn the_openapi_document_has_every_route_of_the_api_and_no_loose_end() {
    let fleet = TestFleet::start();
    let text = http::get(fleet.address, "/openapi.json", "").body;
    let document: Value = serde_json::from_str(&text).unwrap();
    for (method, path) in fleetd_daemon::routes().into_iter().filter(|(_, path)| path.starts_with("/v1/")) {
        let operation = &document["paths"][path][method.as_str().to_lowercase()];
        assert!(operation["operationId"].is_string(), "{path}");
        let in_path = operation["parameters"].as_array().into_iter().flatten().filter(|it| it["in"] == "path").count();
        assert_eq!(in_path, path.matches('{').count(), "{path}");
    }
    let references: BTreeSet<&str> =
        text.split("\"$ref\":\"#").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
    assert!(references.len() > 50 && references.iter().all(|reference| document.pointer(reference).is_some()));
    let call = &document["paths"]["/v1/call"]["post"];
    assert_eq!(
        call["requestBody"]["content"]["application/json"]["schema"]["$ref"],
        "#/components/schemas/CallRequest"
    );
    assert_eq!(
        call["responses"]["200"]["content"]["application/x-ndjson"]["schema"]["$ref"],
        "#/components/schemas/CallEvent"
    );
    assert_eq!(call["x-role"], "operator");
}
