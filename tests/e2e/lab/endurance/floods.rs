//! Peers of our own making that take what they can, in waves. Honest machines are served meanwhile.

use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use fleetd_fuzz::Dice;
use fleetd_shared::identity::Identity;
use fleetd_shared::limits;
use fleetd_shared::wire::{self, Farewell, Json, Notice, Report};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::task::JoinSet;

use super::{Host, server_apart};
use crate::harness::TestFleet;
use crate::harness::measure::mebibytes;
use crate::lab::BRIDGE;
use crate::wire::{Peer, dial};

/// Under the handshakes that one address may have at once.
const AT_ONCE: usize = 24;
const MOST_MEBIBYTES: f64 = 250.0;

/// Keeps the link up, and reads nothing.
async fn linger(mut peer: Peer) {
    while wire::send(&mut peer.send, &Report::Heartbeat).await.is_ok() {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// More than the list of pending keys has room for. Those that get a place stay linked.
async fn unknown_keys(fleet: &TestFleet, wave: usize, lingering: &mut JoinSet<()>) {
    let count = if wave == 0 { limits::UNPROVEN_KEYS + 100 } else { 300 };
    let ask_to_enrol = async |number| {
        let mut peer = Peer::greet(fleet, &format!("stranger-{wave}-{number}"), None).await;
        let notice = wire::receive::<Notice>(&mut peer.receive, limits::UNADMITTED_FRAME).await;
        assert!(notice.is_ok() || Farewell::of(&peer.connection) == Some(Farewell::Full), "{notice:?}");
        notice.ok().map(|_| peer)
    };
    let mut peers = stream::iter(0..count).map(ask_to_enrol).buffer_unordered(AT_ONCE);
    while let Some(peer) = peers.next().await {
        peer.into_iter().for_each(|peer| drop(lingering.spawn(linger(peer))));
    }
    assert_eq!(fleet.keys(&["--out=json"]).json()["minions_pre"].as_array().unwrap().len(), limits::UNPROVEN_KEYS);
}

/// Each one's link is closed.
async fn bad_frames(fleet: &TestFleet, wave: usize, dice: &mut Dice) {
    let identity = Identity::generate();
    let token = fleet.token_for(&format!("garbler-{wave}"));
    for number in 0..60 {
        let (connection, mut send) = if number % 2 == 0 {
            let connection = dial(fleet, &identity).await;
            let (send, _) = connection.open_bi().await.unwrap();
            (connection, send)
        } else {
            let mut peer = Peer::greet_as(fleet, &identity, &format!("garbler-{wave}"), Some(token.clone())).await;
            assert!(matches!(peer.notice().await, Notice::Admitted { .. }));
            (peer.connection, peer.send)
        };
        let sent = [40, limits::UNADMITTED_FRAME, 200_000][dice.below(3)];
        let claimed = [sent, limits::AGENT_FRAME + 1, u32::MAX as usize][dice.below(3)];
        let _ = send.write_all(&[&(claimed as u32).to_be_bytes()[..], &dice.bytes(sent)].concat()).await;
        let closed = tokio::time::timeout(Duration::from_secs(60), connection.closed()).await;
        assert!(closed.is_ok(), "a link outlived {sent} random bytes that were said to be {claimed}");
    }
    let socket = UdpSocket::bind((BRIDGE, 0)).unwrap();
    (0..2000).for_each(|_| drop(socket.send_to(&dice.bytes(1200), fleet.address)));
}

/// Accepted machines that are sent far more than their windows hold, and HTTP clients that ask and do not listen.
async fn deaf_peers(fleet: &TestFleet, wave: usize, lingering: &mut JoinSet<()>) -> Vec<TcpStream> {
    for id in (0..5).map(|number| format!("deaf-{wave}-{number}")) {
        let mut peer = Peer::greet(fleet, &id, Some(fleet.token_for(&id))).await;
        peer.notice().await;
        let facts = Report::Facts { grains: Json::new(&Default::default()), services: Json::new(&Default::default()) };
        wire::send(&mut peer.send, &facts).await.unwrap();
        lingering.spawn(linger(peer));
        fleet.wait_for_stage(&id, "applying");
    }
    let (target, command) = (format!("deaf-{wave}-*"), "x".repeat(100_000));
    let start = |_| fleet.ok(&["call", "--async", "--timeout=2s", &target, "cmd.run", &command]).stdout;
    let jobs: Vec<String> = (0..40).map(start).collect();
    let ask = |_| {
        let mut stream = TcpStream::connect(fleet.address).unwrap();
        let _ = stream.write_all("GET /install-agent.sh HTTP/1.1\r\nHost: a\r\n\r\n".repeat(1000).as_bytes());
        stream
    };
    let clients = (0..100).map(ask).collect();
    assert!(jobs.iter().all(|job| fleet.json(&["jobs", "show", job.trim()])["succeeded"] == 0));
    clients
}

async fn waves(count: usize) {
    let (fleet, _server) = server_apart(|_| {});
    let (host, mut dice, mut lingering) = (Host::new(&fleet), Dice::default(), JoinSet::new());
    let (_old, mut sizes) = (host.agent(&fleet, "old", fleet.address), Vec::new());
    for wave in 0..count {
        unknown_keys(&fleet, wave, &mut lingering).await;
        bad_frames(&fleet, wave, &mut dice).await;
        let mut deaf = JoinSet::new();
        let _clients = deaf_peers(&fleet, wave, &mut deaf).await;

        let newcomer = format!("new-{wave}");
        let _new = host.agent(&fleet, &newcomer, fleet.address);
        assert_eq!(
            fleet.json(&["call", &format!("L@old,{newcomer}"), "test.ping"]),
            json!({&newcomer: true, "old": true})
        );
        sizes.push(mebibytes(fleet.server_id(), "VmRSS").round());
        fleet.keys(&["delete", "-y", "deaf-*"]).exits(0);
    }
    println!("the server's RSS after each wave, in MiB: {sizes:?}");
    assert!(mebibytes(fleet.server_id(), "VmHWM") < MOST_MEBIBYTES);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root and the lab: run tests/lab/run"]
async fn floods_leave_memory_bounded_and_honest_machines_served() {
    waves(1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs root and the lab: run tests/lab/run slow"]
async fn slow_twenty_waves() {
    waves(20).await;
}
