//! A Consul server with its clients, each on an address of its own.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::installed;
use crate::harness::measure::{as_soon_as, timed};
use crate::harness::{Process, http, wait_for, write};

/// That of the server is 0.
pub fn address(number: usize) -> SocketAddr {
    ([127, 0, 1, 1 + number as u8], 8500).into()
}

pub fn program() -> PathBuf {
    installed("FLEETD_BENCH_PEERS").join("env/bin/consul")
}

pub fn start(folder: &Path, number: usize) -> Process {
    let (ip, file) = (address(number).ip(), folder.join(format!("{number}.json")));
    let mut settings = json!({"bind_addr": ip, "client_addr": ip, "data_dir": folder.join(number.to_string()), "node_name": format!("m{number}"), "disable_update_check": true});
    match number {
        0 => (settings["server"], settings["bootstrap_expect"]) = (true.into(), 1.into()),
        _ => settings["retry_join"] = json!([address(0).ip()]),
    }
    write(&file, settings.to_string());
    let agent =
        Process::start(Command::new(program()).args(["agent", "-config-file"]).arg(&file), file.with_extension("log"));
    wait_for("it is a member", || is(address(0), &format!("m{number}"), "passing"), |is| *is);
    agent
}

/// For either server.
fn is(server: SocketAddr, node: &str, status: &str) -> bool {
    let checks: Value =
        serde_json::from_str(&http::get(server, &format!("/v1/health/node/{node}"), "").body).unwrap_or_default();
    checks.as_array().into_iter().flatten().any(|check| check["CheckID"] == "serfHealth" && check["Status"] == status)
}

pub fn until_failed(server: SocketAddr, node: &str, agent: Process) -> Duration {
    let kill_and_wait = || {
        drop(agent);
        as_soon_as(Duration::from_millis(50), || is(server, node, "critical"));
    };
    timed(kill_and_wait).0
}

/// From `register` until a query that was already waiting has the service.
pub fn until_visible(server: SocketAddr, name: &str, register: impl FnOnce()) -> Duration {
    let ask = |index: &str| http::get(server, &format!("/v1/health/service/{name}?wait=30s&index={index}"), "");
    let index = |answer: &http::Answer| {
        answer.head.split("x-consul-index: ").nth(1).unwrap().lines().next().unwrap().to_owned()
    };
    std::thread::scope(|scope| {
        let query = scope.spawn(|| {
            let mut answer = ask("0");
            while !answer.body.contains(name) {
                answer = ask(&index(&answer));
            }
        });
        // Nothing tells that a query has begun to wait.
        std::thread::sleep(Duration::from_millis(300));
        let register_and_wait = || {
            register();
            query.join().unwrap();
        };
        timed(register_and_wait).0
    })
}

pub fn register(client: usize, name: &str) {
    let body = json!({"Name": name, "Port": 1}).to_string();
    assert_eq!(http::send(address(client), "PUT /v1/agent/service/register", "", &body).status, 200);
}
