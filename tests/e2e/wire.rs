//! Peers of our own making that break the rules, against the real server and the real agent.

use fleetd_shared::check::{CheckResult, Health};
use fleetd_shared::digest::Digest;
use fleetd_shared::identity::Identity;
use fleetd_shared::secret::Secret;
use fleetd_shared::service::{Service, ServiceReport};
use fleetd_shared::state::Returned;
use fleetd_shared::wire::{self, Farewell, Hello, Json, Notice, Reply, Report, Request};
use fleetd_shared::{JsonMap, limits, quic};
use quinn::{Connection, Endpoint, RecvStream, SendStream};
use serde_json::{Value, json};

use crate::harness::{TestFleet, wait_for};

pub struct Peer {
    pub connection: Connection,
    pub send: SendStream,
    pub receive: RecvStream,
}

pub async fn dial(fleet: &TestFleet, identity: &Identity) -> Connection {
    let tls = quic::client(identity, fleet.key.parse().unwrap()).unwrap();
    let endpoint = Endpoint::client(fleetd_shared::address::any_for(fleet.address)).unwrap();
    endpoint.connect_with(tls, fleet.address, "fleetd").unwrap().await.unwrap()
}

pub fn hello(id: &str) -> Hello {
    let (id, address) = (id.parse().unwrap(), [127, 0, 0, 2].into());
    Hello { id, token: None, version: "test".into(), boot: "1".into(), address, is_trial: false }
}

impl Peer {
    pub async fn greet(fleet: &TestFleet, id: &str, token: Option<Value>) -> Self {
        Self::greet_as(fleet, &Identity::generate(), id, token).await
    }

    pub async fn greet_as(fleet: &TestFleet, identity: &Identity, id: &str, token: Option<Value>) -> Self {
        let token = token.map(|token| Secret::new(token.as_str().unwrap()));
        Self::say_hello(fleet, identity, Hello { token, ..hello(id) }).await
    }

    async fn say_hello(fleet: &TestFleet, identity: &Identity, hello: Hello) -> Self {
        let connection = dial(fleet, identity).await;
        let (mut send, receive) = connection.open_bi().await.unwrap();
        wire::send(&mut send, &hello).await.unwrap();
        Self { connection, send, receive }
    }

    pub async fn notice(&mut self) -> Notice {
        wire::receive(&mut self.receive, limits::SERVER_FRAME).await.unwrap()
    }

    pub async fn claim(&mut self, grains: &Json<JsonMap>, services: Vec<Service>) {
        let forged = |id: &str| CheckResult {
            id: id.into(),
            status: Health::Maintenance,
            output: "hunt…".into(),
            ..CheckResult::default()
        };
        let checks = ["_node_maintenance", "serfHealth", "own"].map(forged).into();
        let services = Json::new(&ServiceReport { sequence: 1, services, checks, ..ServiceReport::default() });
        wire::send(&mut self.send, &Report::Facts { grains: Json::new(&grains.open().unwrap()), services })
            .await
            .unwrap();
    }
}

fn grains(value: Value) -> Json<JsonMap> {
    Json::new(value.as_object().unwrap())
}

fn service(name: &str) -> Service {
    Service { name: name.into(), id: name.into(), port: Some(1), scrape: Some(true), ..Service::default() }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pending_peer_is_offered_no_job_and_cannot_report() {
    let fleet = TestFleet::start();
    fleet.write_states("a: cmd.run");
    let mut peer = Peer::greet(&fleet, "a", None).await;
    assert!(matches!(peer.notice().await, Notice::Pending { .. }));
    fleet.apply();
    peer.claim(&grains(json!({})), vec![service("node")]).await;
    assert!(peer.connection.accept_bi().await.is_err(), "no stream was opened before the link was closed");
    assert_eq!(Farewell::of(&peer.connection), Some(Farewell::Broken));
    assert!(fleet.targets("").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trial_needs_an_accepted_key_and_leaves_no_trace() {
    let (fleet, own) = (TestFleet::start(), Identity::generate());
    let mut real = Peer::greet_as(&fleet, &own, "a", Some(fleet.token_for("a"))).await;
    real.notice().await;
    for (identity, farewell) in [(Identity::generate(), None), (own, Some(Farewell::Proven))] {
        let mut trial = Peer::say_hello(&fleet, &identity, Hello { is_trial: true, ..hello("a") }).await;
        if wire::receive::<Notice>(&mut trial.receive, limits::SERVER_FRAME).await.is_ok() {
            trial.claim(&grains(json!({})), vec![service("node")]).await;
            let (mut send, _ping) = trial.connection.accept_bi().await.unwrap();
            wire::send(&mut send, &Reply::Returned(Json::new(&Returned::Value(true.into())))).await.unwrap();
        }
        trial.connection.closed().await;
        assert_eq!(Farewell::of(&trial.connection), farewell);
    }
    assert_ne!(Farewell::of(&real.connection), Some(Farewell::Replaced));
    assert!(fleet.targets("").is_empty() && fleet.keys(&["--out=json"]).json()["minions_denied"] == json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_strangers_large_frame_closes_its_link() {
    let fleet = TestFleet::start();
    let mut peer = Peer::greet(&fleet, "a", None).await;
    peer.notice().await;
    peer.send.write_all(&(limits::UNADMITTED_FRAME as u32 + 1).to_be_bytes()).await.unwrap();
    peer.connection.closed().await;
    assert_eq!(Farewell::of(&peer.connection), Some(Farewell::Broken));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_accepted_peer_gains_nothing_beyond_itself() {
    let fleet = TestFleet::start();
    let other_pillar = "password: {{ secret('db') }}";
    fleet.set_secret("db", "hunter2");
    fleet.write("pillar/top.sls", "base: {db: [db], T@db: [db]}");
    fleet.write("pillar/db.sls", other_pillar);
    fleet.write_states("/a:\n  file.managed: [contents: \"{{ grains.id }} {{ pillar }} {{ grains.get('broken') }}\"]");
    fleet.ok(&["publish"]);

    let mut peer = Peer::greet(&fleet, "web", Some(fleet.token_for("web"))).await;
    assert!(matches!(peer.notice().await, Notice::Admitted { .. }));
    let lies = grains(json!({"id": "db", "fleetd": {"tags": ["db"]}, "broken": "a\nb: c"}));
    let forged = Service { labels: [("node".into(), "db".into())].into(), ..service("forged") };
    let freezing = Service { labels: [("a-b".into(), "c".into())].into(), ..service("freezing") };
    let many = (0..1000).map(|number| Service { scrape: None, ..service(&format!("s{number}")) });
    peer.claim(&lies, [forged, freezing, service("fine"), service("fine")].into_iter().chain(many).collect()).await;

    let (mut send, mut receive) = peer.connection.accept_bi().await.unwrap();
    let mut next = async || wire::receive::<Request>(&mut receive, limits::SERVER_FRAME).await.unwrap();
    assert!(matches!(next().await, Request::Job(_)));
    assert!(matches!(next().await, Request::BeginRun));
    wire::send(&mut send, &Reply::Ready { grains: lies }).await.unwrap();
    let Request::Run(run) = next().await else { panic!() };
    assert_eq!(run.open().unwrap().states[0].arguments["contents"], "web {} None");
    wire::send(&mut send, &Reply::Need(Digest::of(other_pillar))).await.unwrap();
    assert!(matches!(next().await, Request::File(Err(_))));

    let targets = fleet.targets("");
    assert_eq!(
        (targets.len(), &targets[0]["labels"]["job"], &targets[0]["labels"]["node"]),
        (1, &json!("fine"), &json!("web"))
    );
    assert_eq!(targets[0]["labels"]["__meta_fleetd_health"], "critical", "only the server says maintenance");
    assert_eq!(fleet.targets("?all=1").len(), limits::SERVICES - 3);
    fleet.ok(&["status"]).says("past the limit of 128 are refused");
    fleet.ok(&["catalog", "checks"]).says("hunt…").never_says("_node_maintenance");
    fleet.ok(&["inventory"]).says("web says that it is at 127.0.0.2").never_says("ansible_host");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_with_the_wrong_key_never_gets_a_link_or_the_token() {
    let fleet = TestFleet::start();
    let impostor = quic::server(&[Identity::generate()], b"restart", ([127, 0, 0, 1], 0).into()).unwrap();
    let mut settings = fleet.agent_settings("a", Some(&fleet.token_for("a")));
    settings["server"] = json!([impostor.local_addr().unwrap(), fleet.address]);
    let agent = fleet.agent("a", settings);
    // Streams, and so the greeting with its token, exist only after a handshake.
    assert!(impostor.accept().await.unwrap().await.is_err());
    agent.process.wait_to_say("not the pinned");
    wait_for("the token still works", || fleet.status("a"), |status| status["key"] == "accepted");
}
