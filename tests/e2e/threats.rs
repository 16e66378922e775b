//! The threats of docs/security.md that no other test covers.

use std::time::Duration;

use fleetd_shared::identity::Identity;
use fleetd_shared::state::Returned;
use fleetd_shared::wire::{self, Json, Notice, Reply, Report};
use fleetd_shared::{limits, quic};
use futures_util::FutureExt;
use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{Ran, TestFleet, read, until, wait_for, write};
use crate::wire::Peer;

#[tokio::test(flavor = "multi_thread")]
async fn of_keys_that_race_on_one_token_one_wins_and_may_ask_again() {
    let fleet = TestFleet::start();
    let (token, keys) = (fleet.token_for("a"), [(); 8].map(|()| Identity::generate()));
    let is_admitted = async |key| {
        let mut peer = Peer::greet_as(&fleet, key, "a", Some(token.clone())).await;
        matches!(wire::receive(&mut peer.receive, limits::UNADMITTED_FRAME).await, Ok(Notice::Admitted { .. }))
    };
    let first = join_all(keys.iter().map(&is_admitted)).await;
    assert_eq!(first.iter().filter(|is_admitted| **is_admitted).count(), 1);
    assert_eq!(join_all(keys.iter().map(&is_admitted)).await, first);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_hears_nothing_of_anothers_job_and_cannot_answer_it() {
    let fleet = TestFleet::start();
    let b = fleet.join("b");
    let mut a = Peer::greet(&fleet, "a", Some(fleet.token_for("a"))).await;
    let facts = Report::Facts { grains: Json::new(&Default::default()), services: Json::new(&Default::default()) };
    a.notice().await;
    wire::send(&mut a.send, &facts).await.unwrap();
    fleet.wait_for_stage("a", "ready");

    let job = fleet.ok(&["run", "--async", "b", "--", &format!("touch begun; {}; echo own", until("go"))]).stdout;
    wait_for("it has begun", || b.path("begun").exists(), |has_begun| *has_begun);
    assert!(a.connection.accept_bi().now_or_never().is_none_or(|stream| stream.is_err()), "it was sent a job");
    assert!(a.connection.open_bi().now_or_never().is_none_or(|stream| stream.is_err()), "it can open a job's stream");
    let _ = wire::send(&mut a.send, &Reply::Returned(Json::new(&Returned::Value("forged".into())))).await;
    a.connection.closed().await;

    write(&b.path("go"), "");
    let ended = wait_for("it ends", || fleet.json(&["jobs", "show", job.trim()]), |job| job["awaited"] == 0);
    assert_eq!((&ended["results"]["b"]["stdout"], ended["results"].as_object().unwrap().len()), (&json!("own"), 1));
    assert_eq!(fleet.json(&["jobs", "list"]).as_array().unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_accepted_agents_key_fails_as_a_servers() {
    let fleet = TestFleet::start();
    let key = Identity::from_pem(&fleet.join("a").read("var/lib/fleetd-agent/agent.key")).unwrap();
    let impostor = quic::server(&[key], b"restart", ([127, 0, 0, 1], 0).into()).unwrap();
    let mut settings = fleet.agent_settings("b", Some(&fleet.token_for("b")));
    settings["server"] = json!(impostor.local_addr().unwrap());
    let agent = fleet.agent("b", settings);
    assert!(impostor.accept().await.unwrap().await.is_err());
    agent.process.wait_to_say("not the pinned");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_accepts_no_connection() {
    let fleet = TestFleet::start();
    let agent = fleet.join("a");
    let process = format!("/proc/{}", agent.process.child.id());
    let open = Ran::of(&mut fleet.command("ls", &["-l", &format!("{process}/fd")]), "").stdout;
    // The columns of its own sockets in one of the kernel's tables.
    let own = |table: &str, inode: usize| -> Vec<Vec<String>> {
        let text = read(format!("{process}/net/{table}").as_ref());
        let rows = text.lines().skip(1).map(|line| line.split_whitespace().map(String::from).collect::<Vec<_>>());
        rows.filter(|row| open.contains(&format!("socket:[{}]", row[inode]))).collect()
    };
    const LISTENING: &str = "00010000";
    assert!(
        own("tcp", 9).is_empty() && own("tcp6", 9).is_empty() && own("unix", 6).iter().all(|row| row[3] != LISTENING)
    );

    let [link] = &own("udp", 9)[..] else { panic!("{open}") };
    let port = u16::from_str_radix(link[1].rsplit(':').next().unwrap(), 16).unwrap();
    let key = Identity::from_pem(&agent.read("var/lib/fleetd-agent/agent.key")).unwrap().fingerprint();
    let endpoint = quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
    let tls = quic::client(&Identity::generate(), key).unwrap();
    let dialling = endpoint.connect_with(tls, ([127, 0, 0, 1], port).into(), "fleetd").unwrap();
    // UDP has no way to say no.
    assert!(!matches!(tokio::time::timeout(Duration::from_secs(1), dialling).await, Ok(Ok(_))));
}
