//! Every route and every wire message, tried by everyone who could send it.

use std::collections::BTreeSet;

use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::identity::Identity;
use fleetd_shared::job::{JobStart, Stream};
use fleetd_shared::service::{Service, ServiceReport};
use fleetd_shared::state::{Call, Returned, StateRun};
use fleetd_shared::wire::{self, Bearings, Farewell, Hello, Json, Notice, Reply, Report, Request, Upgrade};
use fleetd_shared::{JsonMap, limits, quic};
use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use self::Door::{Api, Console, Discovery, Open, Planning, SignIn};
use self::Who::{Admin, Operator, Planner, Stranger, Viewer};
use crate::harness::http::Answer;
use crate::harness::https::Web;
use crate::harness::{TestFleet, wait_for};
use crate::wire::Peer;

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Who {
    Stranger,
    Discovery,
    Planner,
    Viewer,
    Operator,
    Admin,
}

#[derive(Debug, Clone, Copy)]
enum Door {
    Open,
    /// Any token over HTTPS, and only a discovery token without it.
    Discovery,
    /// A token of this role or above, over HTTPS.
    Api(Who),
    /// A planner's token, or an operator's or above, over HTTPS.
    Planning,
    SignIn,
    /// Anyone over HTTPS. The request's signature is checked behind the door.
    Webhook,
    /// A session of this role or above.
    Console(Who),
}

const ROUTES: &[(Door, &[&str])] = &[
    (Open, &["GET /healthz", "GET /readyz", "GET /openapi.json", "GET /install-agent.sh", "GET /agent/{checksum}"]),
    (
        Discovery,
        &[
            "GET /sd",
            "GET /sd/vms",
            "GET /metrics",
            "GET /v1/agent/self",
            "GET /v1/agent/members",
            "GET /v1/status/leader",
            "GET /v1/catalog/datacenters",
            "GET /v1/catalog/services",
            "GET /v1/catalog/nodes",
            "GET /v1/catalog/node/{name}",
            "GET /v1/catalog/service/{name}",
            "GET /v1/health/service/{name}",
            "GET /v1/health/node/{name}",
            "GET /v1/health/checks/{name}",
            "GET /v1/health/state/{name}",
        ],
    ),
    (
        Api(Viewer),
        &[
            "GET /v1/info",
            "GET /v1/audit",
            "GET /v1/status",
            "GET /v1/names/{id}",
            "GET /v1/members",
            "GET /v1/inventory",
            "GET /v1/keys",
            "GET /v1/maintenance",
            "GET /v1/revisions",
            "GET /v1/vms/{id}/addresses",
            "GET /v1/vms/{id}/snapshots",
            "POST /v1/unmanaged",
            "GET /v1/jobs",
            "GET /v1/jobs/{id}",
            "GET /v1/changes",
            "GET /v1/schedules",
            "GET /v1/patch/windows",
            "GET /v1/notify",
            "GET /v1/rollouts",
            "GET /v1/rollouts/{id}",
        ],
    ),
    (Planning, &["PUT /v1/files/{digest}", "POST /v1/files", "POST /v1/snapshots", "POST /v1/plan/offline"]),
    (
        Api(Operator),
        &[
            "POST /v1/keys",
            "POST /v1/join",
            "POST /v1/maintenance",
            "POST /v1/plan",
            "POST /v1/publish",
            "POST /v1/apply",
            "POST /v1/rollback",
            "GET /v1/diff",
            "POST /v1/reboot",
            "POST /v1/patch/plan",
            "POST /v1/patch",
            "POST /v1/patch/release",
            "POST /v1/rollouts/{id}",
            "POST /v1/playbooks/{id}",
            "POST /v1/destroy",
            "POST /v1/vms/{id}",
            "POST /v1/doctor",
            "POST /v1/notify/test",
            "POST /v1/exercises/{site}",
            "GET /v1/exercises/{site}",
            "DELETE /v1/exercises/{site}",
            "POST /v1/secrets/seal",
            "POST /v1/call",
            "POST /v1/jobs/{id}/cancel",
        ],
    ),
    (
        Api(Admin),
        &[
            "GET /v1/tokens",
            "POST /v1/tokens",
            "POST /v1/tokens/{name}/renew",
            "DELETE /v1/tokens/{name}",
            "GET /v1/sign-ins",
            "DELETE /v1/sign-ins/{name}",
            "POST /v1/secrets/open",
            "POST /v1/backup",
            "POST /v1/rotate",
        ],
    ),
    (Api(Viewer), &["GET /v1/git"]),
    (Api(Operator), &["POST /v1/git/fetch", "POST /v1/git/approve", "POST /v1/git/accept"]),
    (Console(Viewer), &["GET /git"]),
    (Console(Operator), &["POST /git/fetch", "POST /git/plan", "POST /git/approve", "POST /git/accept"]),
    (Door::Webhook, &["POST /hooks/git"]),
    (
        Console(Operator),
        &[
            "POST /keys",
            "GET /plan",
            "POST /plan",
            "POST /apply",
            "GET /run",
            "POST /run",
            "POST /jobs/{id}/cancel",
            "POST /rollouts/{id}",
            "GET /rollouts/{id}/abort",
            "GET /history/diff",
        ],
    ),
    (
        Console(Viewer),
        &[
            "GET /",
            "GET /machines/{id}",
            "GET /keys",
            "GET /keys/{id}",
            "GET /rollouts",
            "GET /rollouts/{id}",
            "GET /jobs",
            "GET /jobs/{id}",
            "GET /jobs/{id}/output",
            "GET /schedules",
            "GET /history",
            "GET /audit",
            "GET /server",
        ],
    ),
    // These come last, because they end the session.
    (
        SignIn,
        &[
            "GET /sign-in",
            "POST /sign-in",
            "GET /sign-in/provider",
            "GET /sign-in/return",
            "GET /v1/sign-in",
            "POST /v1/sign-in",
            "POST /v1/sign-out",
            "POST /sign-out",
            "GET /assets/console.css",
            "GET /assets/console.js",
            "GET /assets/icon.svg",
        ],
    ),
];

/// These refuse a role that has a scope, as discovery and the admins' routes do. `scopes.rs` tries the others.
const OF_WHOLE_FLEET: &[&str] = &[
    "/v1/diff",
    "/v1/doctor",
    "/v1/exercises",
    "/v1/git",
    "/v1/notify",
    "/v1/schedules",
    "/git",
    "/history/diff",
    "/schedules",
    "/server",
];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Standing {
    Pending,
    Denied,
    Rejected,
    Revoked,
    Accepted,
}

/// An agent's own messages. Each is heard only from an accepted agent.
pub fn reports() -> Vec<Report> {
    let key = Identity::generate().fingerprint();
    vec![
        Report::Heartbeat,
        Report::Facts { grains: Json::new(&JsonMap::new()), services: services(2, "claimed") },
        Report::Services(services(2, "claimed")),
        Report::Pinned(key),
        Report::Displaced,
    ]
}

/// Answers to a ping. Only an accepted agent is asked, and only one of these counts.
pub fn replies() -> Vec<(Reply, bool)> {
    let result = json!({"name": "a", "result": true, "comment": "", "changes": {}, "__id__": "a", "__sls__": "a",
        "__function__": "a", "__run_num__": 0, "start_time": "", "duration": 0});
    vec![
        (Reply::Returned(Json::new(&Returned::Value(true.into()))), true),
        (Reply::Ready { grains: Json::new(&JsonMap::new()) }, false),
        (Reply::Need(Digest::of("")), false),
        (Reply::Render(0), false),
        (Reply::Result(Json::new(&serde_json::from_value(result).unwrap())), false),
        (Reply::Finished(services(9, "claimed")), false),
        (Reply::Failed("no".into()), false),
        (Reply::Output(Stream::Stdout, "a".into()), false),
        (Reply::Begun(true), false),
        (Reply::NewKey(Identity::generate().fingerprint()), false),
        (Reply::Interrupted(Json::new(&fleetd_shared::wire::Interruption::LinkLost)), false),
    ]
}

/// The server's messages, which an agent takes only from the key that it pins.
pub fn notices(bearings: &Bearings) -> Vec<Notice> {
    let heartbeat_ms = 2000;
    vec![
        Notice::Pending { heartbeat_ms },
        Notice::Admitted { heartbeat_ms },
        Notice::Pace { heartbeat_ms },
        Notice::Bearings(Json::new(bearings)),
    ]
}

/// With the answer to each, if it comes first on a stream. An empty one is the end of the stream.
pub fn requests() -> Vec<(Request, &'static str)> {
    let job = || "1".parse().unwrap();
    vec![
        (Request::Call(Json::new(&Call::new("test.ping"))), "Returned"),
        (Request::BeginRun, "Ready"),
        (Request::Run(Json::new(&StateRun { test: true, ..StateRun::default() })), ""),
        (Request::File(Ok(0)), ""),
        (Request::Rendered(Err("no".into())), ""),
        (Request::Job(JobStart { id: job(), timeout_ms: 1000, live: false }), ""),
        (Request::Collect(job()), "Failed"),
        (Request::Cancel(job()), ""),
        (Request::Forget(job()), ""),
        (Request::Grains, "Ready"),
        (Request::HasBegun(job()), "Begun"),
        (Request::NewKey, "NewKey"),
        (Request::UseKey(Identity::generate().fingerprint()), "Failed"),
        (Request::Upgrade(Json::new(&Upgrade { program: Content::of(b""), patience_ms: 1000 })), ""),
        (Request::Recheck { for_ms: 1000 }, "Finished"),
    ]
}

#[test]
fn every_route_and_wire_message_is_tried_by_every_role() {
    let listed: BTreeSet<String> =
        ROUTES.iter().flat_map(|(_, routes)| *routes).map(|route| route.to_string()).collect();
    let served: BTreeSet<String> =
        fleetd_daemon::routes().iter().map(|(method, path)| format!("{method} {path}")).collect();
    assert_eq!(listed.symmetric_difference(&served).collect::<Vec<_>>(), [""; 0], "the table and the server differ");
    has_every_variant(&reports());
    has_every_variant(&notices(&Bearings { key: Identity::generate().fingerprint(), servers: Vec::new() }));
    has_every_variant(&replies().into_iter().map(|(reply, _)| reply).collect::<Vec<_>>());
    has_every_variant(&requests().into_iter().map(|(request, _)| request).collect::<Vec<_>>());

    try_routes();
    let (fleet, runtime) = (TestFleet::start(), Runtime::new().unwrap());
    let _bystander = fleet.join("bystander");
    let before = fleet.status("bystander");
    runtime.block_on(try_agents_messages(&fleet));
    assert_eq!((fleet.status("bystander"), fleet.json(&["jobs", "list"])), (before, json!([])));
    runtime.block_on(try_servers_messages(&fleet));
}

fn variant(message: &impl Serialize) -> String {
    match serde_json::to_value(message).unwrap() {
        Value::Object(fields) => fields.keys().next().unwrap().clone(),
        name => name.as_str().unwrap().into(),
    }
}

/// serde lists an enum's variants when it meets an unknown one.
fn has_every_variant<T: Serialize + DeserializeOwned>(listed: &[T]) {
    let complaint = serde_json::from_value::<T>(json!("?")).err().unwrap().to_string();
    let all: Vec<&str> = complaint.split('`').skip(3).step_by(2).collect();
    assert_eq!(listed.iter().map(variant).collect::<Vec<_>>(), all, "the table lacks a message");
}

fn try_routes() {
    let (fleet, web) = (TestFleet::start(), Web::new());
    fleet.write("fleet.yaml", "discovery: {allow: [192.0.2.0/24]}");
    fleet.ok(&["publish"]);
    let (revoked, spare) = (fleet.api_token("revoked", "admin"), fleet.api_token("spare", "viewer"));
    let ended = web.sign_in(&fleet, &revoked);
    fleet.ok(&["token", "revoke", "revoked"]);
    let known = [
        (Who::Discovery, "discovery", false),
        (Planner, "planner", false),
        (Planner, "planner", true),
        (Viewer, "viewer", false),
        (Viewer, "viewer", true),
        (Operator, "operator", false),
        (Operator, "operator", true),
        (Admin, "admin", false),
    ]
    .map(|(who, role, has_scope)| {
        let token = match has_scope {
            true => {
                fleet.ok(&["token", "create", &format!("{role}-2"), "--role", role, "--tag=a"]).stdout.trim().into()
            }
            false => fleet.api_token(role, role),
        };
        (who, has_scope, web.sign_in(&fleet, &token), token)
    });
    let is_let_in = |answer: Answer| {
        assert!((200..500).contains(&answer.status), "{answer:?}");
        ![401, 403].contains(&answer.status) && !answer.head.contains("location: /sign-in?")
    };
    for (who, has_scope, session, token) in
        [(Stranger, false, None, String::new()), (Stranger, false, ended, revoked)].into_iter().chain(known)
    {
        let (cookie, csrf) = session.map(|it| (it.cookie, it.csrf)).unwrap_or_default();
        let (bearer, form) = (format!("Bearer {token}"), format!("csrf={csrf}&token={spare}"));
        for (door, route) in ROUTES.iter().flat_map(|(door, routes)| routes.iter().map(|route| (*door, *route))) {
            let (method, path) = route.split_once(' ').unwrap();
            let path: String = path
                .split(['{', '}'])
                .enumerate()
                .map(|(index, part)| if index % 2 == 0 { part } else { "1" })
                .collect();
            let send = |origin: &str, credential| {
                let headers = [
                    credential,
                    ("content-type", "application/x-www-form-urlencoded"),
                    ("sec-fetch-site", "same-origin"),
                ];
                is_let_in(web.send(
                    method,
                    &format!("{origin}{path}"),
                    &headers,
                    if method == "GET" { "" } else { &form },
                ))
            };
            let (https, plain) = (fleet.url(), format!("http://{}", fleet.address));
            let [by_token, by_cookie] = [("authorization", bearer.as_str()), ("cookie", cookie.as_str())];
            let seen =
                [send(&plain, by_token), send(&plain, by_cookie), send(&https, by_token), send(&https, by_cookie)];
            let expected = match door {
                Open => [true; 4],
                Discovery if has_scope => [false; 4],
                _ if has_scope && OF_WHOLE_FLEET.iter().any(|start| path.starts_with(start)) => [false; 4],
                Discovery => [who == Who::Discovery, false, who > Stranger && who != Planner, false],
                Api(least) => [false, false, who >= least || (who, route) == (Planner, "GET /v1/info"), false],
                Planning => [false, false, who == Planner || who >= Operator, false],
                SignIn | Door::Webhook => [false, false, true, true],
                Console(least) => [false, false, false, who >= least],
            };
            assert_eq!(
                seen, expected,
                "{route} for {who:?}, scope {has_scope}: plain by token and by cookie, then HTTPS likewise"
            );
        }
    }
}

fn services(sequence: u64, name: &str) -> Json<ServiceReport> {
    let service =
        Service { name: name.into(), id: name.into(), port: Some(1), scrape: Some(true), ..Service::default() };
    Json::new(&ServiceReport { sequence, services: vec![service], ..ServiceReport::default() })
}

async fn peer(fleet: &TestFleet, id: &str, standing: Standing) -> Peer {
    let identity = Identity::generate();
    let token = matches!(standing, Standing::Accepted | Standing::Revoked).then(|| fleet.token_for(id));
    let mut peer =
        Peer::greet_as(fleet, &identity, if standing == Standing::Denied { "bystander" } else { id }, token).await;
    if standing != Standing::Denied {
        peer.notice().await;
    }
    match standing {
        Standing::Rejected | Standing::Revoked => {
            fleet.keys(&[if standing == Standing::Revoked { "revoke" } else { "reject" }, "-y", id]).exits(0);
            peer = Peer::greet_as(fleet, &identity, id, None).await;
        }
        Standing::Accepted => {
            wire::send(
                &mut peer.send,
                &Report::Facts { grains: Json::new(&JsonMap::new()), services: services(1, "first") },
            )
            .await
            .unwrap();
            fleet.wait_for_stage(id, "ready");
        }
        Standing::Pending | Standing::Denied => {}
    }
    peer
}

async fn try_agents_messages(fleet: &TestFleet) {
    let refused = [
        (Standing::Pending, Farewell::Broken),
        (Standing::Denied, Farewell::Denied),
        (Standing::Rejected, Farewell::Rejected),
        (Standing::Revoked, Farewell::Revoked),
    ];
    for (number, report) in reports().iter().enumerate() {
        for (standing, farewell) in refused {
            let id = format!("{standing:?}-{number}").to_lowercase();
            let mut peer = peer(fleet, &id, standing).await;
            let _ = wire::send(&mut peer.send, report).await;
            // With no stream from the server and none of its own, it has nowhere to put a reply.
            assert!(peer.connection.open_bi().now_or_never().is_none_or(|opened| opened.is_err()));
            fleet.run(&["call", &id, "test.ping"]).exits(2).says("no accepted machine");
            assert!(peer.connection.accept_bi().await.is_err());
            let is_only_waiting = standing == Standing::Pending && matches!(report, Report::Heartbeat);
            let farewells = if is_only_waiting { [Farewell::Silent; 2] } else { [farewell, Farewell::Full] };
            assert!(farewells.map(Some).contains(&Farewell::of(&peer.connection)), "{report:?} from {standing:?}");
        }
        let id = format!("accepted-{number}");
        let mut peer = peer(fleet, &id, Standing::Accepted).await;
        wire::send(&mut peer.send, report).await.unwrap();
        wire::send(&mut peer.send, &Report::Services(services(3, &id))).await.unwrap();
        wait_for("it is still heard", || fleet.targets(&format!("?service={id}")), |targets| targets.len() == 1);
    }

    let mut peer = peer(fleet, "replier", Standing::Accepted).await;
    assert!(peer.connection.open_bi().now_or_never().is_none(), "an agent starts nothing");
    for (reply, counts) in replies() {
        wire::send(&mut peer.send, &Report::Heartbeat).await.unwrap();
        let mut ping = fleet.in_background(&["call", "replier", "test.ping"]);
        let (mut send, _receive) = peer.connection.accept_bi().await.unwrap();
        wire::send(&mut send, &reply).await.unwrap();
        drop(send);
        assert_eq!(ping.wait(), Some(i32::from(!counts)), "{reply:?}");
    }
    let nodes =
        fleet.targets("").into_iter().map(|group| (group["labels"]["node"].clone(), group["labels"]["job"].clone()));
    let own = (0..reports().len()).map(|number| json!(format!("accepted-{number}"))).map(|id| (id.clone(), id));
    assert_eq!(nodes.collect::<Vec<_>>(), own.chain([(json!("replier"), json!("first"))]).collect::<Vec<_>>());
}

async fn try_servers_messages(fleet: &TestFleet) {
    const FROM_A_LATER_RELEASE: &[u8] = &[0, 0, 0, 2, 200, 1];
    let (pinned, loopback) = (Identity::generate(), ([127, 0, 0, 1], 0).into());
    let [impostor, server] =
        [Identity::generate(), pinned.clone()].map(|key| quic::server(&[key], b"restart", loopback).unwrap());
    let addresses = [&impostor, &server].map(|endpoint| endpoint.local_addr().unwrap());
    let agent =
        fleet.agent("obedient", json!({"id": "obedient", "server": addresses, "server-key": pinned.fingerprint()}));
    assert!(impostor.accept().await.unwrap().await.is_err(), "without a handshake, there is no way to send anything");

    let connection = server.accept().await.unwrap().await.unwrap();
    let (mut control, mut reports) = connection.accept_bi().await.unwrap();
    wire::receive::<Hello>(&mut reports, limits::UNADMITTED_FRAME).await.unwrap();
    control.write_all(FROM_A_LATER_RELEASE).await.unwrap();
    for notice in notices(&Bearings { key: Identity::generate().fingerprint(), servers: Vec::new() }) {
        wire::send(&mut control, &notice).await.unwrap();
    }
    agent.process.wait_to_say("the server's key is now");
    for (request, expected) in requests() {
        let (mut send, mut receive) = connection.open_bi().await.unwrap();
        wire::send(&mut send, &request).await.unwrap();
        send.finish().unwrap();
        let reply = wire::receive::<Reply>(&mut receive, limits::AGENT_FRAME).await;
        assert_eq!(reply.map(|reply| variant(&reply)).unwrap_or_default(), expected, "{request:?}");
    }
    let (mut send, mut receive) = connection.open_bi().await.unwrap();
    send.write_all(FROM_A_LATER_RELEASE).await.unwrap();
    let reply = wire::receive::<Reply>(&mut receive, limits::AGENT_FRAME).await.unwrap();
    assert!(matches!(&reply, Reply::Failed(why) if why.contains("fleetd upgrade-agents")), "{reply:?}");
}
