//! Consul's read API, with its blocking queries.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, Request, State};
use axum::http::{Method, StatusCode};
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use fleetd_shared::units::parse_duration;
use serde_json::{Value, json};

use super::openapi::Manual;
use super::{Access, Route, Shared, page};
use crate::catalog::consul::{Answers, Wanted};

const USUAL_WAIT: Duration = Duration::from_secs(300);

/// Takes the name that is in the path, if there is one.
type Question = fn(&Answers<'_>, &str) -> Value;

const QUESTIONS: &[(&str, Question)] = &[
    ("/v1/agent/self", |answers, _| {
        let version = fleetd_shared::VERSION;
        json!({"Config": {"Datacenter": answers.datacenter, "NodeName": "fleetd", "Server": true, "Version": version}})
    }),
    ("/v1/agent/members", |answers, _| answers.members()),
    ("/v1/status/leader", |answers, _| format!("fleetd:{}", answers.port).into()),
    ("/v1/catalog/datacenters", |answers, _| json!([answers.datacenter])),
    ("/v1/catalog/services", |answers, _| answers.services()),
    ("/v1/catalog/nodes", |answers, _| answers.nodes()),
    ("/v1/catalog/node/{name}", |answers, name| answers.node_with_services(name)),
    ("/v1/catalog/service/{name}", |answers, name| answers.catalog_service(name)),
    ("/v1/health/service/{name}", |answers, name| answers.health_service(name)),
    ("/v1/health/node/{name}", |answers, name| answers.checks_of_node(name)),
    ("/v1/health/checks/{name}", |answers, name| answers.checks_of_service(name)),
    ("/v1/health/state/{name}", |answers, state| answers.checks_in_state(state)),
];

pub(super) fn routes() -> Vec<Route> {
    let route = |&(path, question): &(&'static str, Question)| {
        let handler = move |server, name, query| answer(question, server, name, query);
        let manual = Manual::of::<Path<String>, Json<Value>>("As in Consul's API");
        Route { manual: Some(manual), ..page(Method::GET, path, Access::Consul, handler) }
    };
    QUESTIONS.iter().map(route).collect()
}

pub(super) fn token_in(request: &Request) -> Option<Secret> {
    let in_header = request.headers().get("x-consul-token").and_then(|token| token.to_str().ok());
    let mut parameters = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    let in_query = parameters.find(|(name, value)| name == "token" && !value.is_empty());
    in_header.map(Secret::new).or(in_query.map(|(_, token)| Secret::new(token)))
}

async fn answer(
    question: Question,
    State(server): Shared,
    name: Option<Path<String>>,
    Query(parameters): Query<Vec<(String, String)>>,
) -> Result<([(&'static str, String); 3], Json<Value>), (StatusCode, String)> {
    let asked = Asked::read(parameters).map_err(|message| (StatusCode::BAD_REQUEST, message))?;
    let datacenter = &server.registry.discovery().datacenter;
    if let Some(other) = asked.datacenter.filter(|other| !other.eq_ignore_ascii_case(datacenter)) {
        let message = format!("No path to datacenter {other}; this is {datacenter}, as `discovery.datacenter` says");
        return Err((StatusCode::INTERNAL_SERVER_ERROR, message));
    }
    let view = match server.blocking_queries.try_acquire() {
        Ok(_slot) => server.catalog.view_after(asked.index, asked.wait).await,
        Err(_) => server.catalog.view().await,
    };
    let answers =
        Answers { members: &view.members, datacenter, port: server.config.listen.port(), wanted: &asked.wanted };
    let headers = [
        ("x-consul-index", view.index.to_string()),
        ("x-consul-knownleader", "true".into()),
        ("x-consul-lastcontact", "0".into()),
    ];
    Ok((headers, Json(question(&answers, name.as_ref().map_or("", |Path(name)| name)))))
}

#[derive(Default)]
struct Asked {
    index: u64,
    wait: Duration,
    datacenter: Option<String>,
    wanted: Wanted,
}

impl Asked {
    /// The other parameters choose between replicas, or an order, and change nothing here.
    fn read(parameters: Vec<(String, String)>) -> Result<Self, String> {
        let mut asked = Self { wait: USUAL_WAIT, ..Self::default() };
        for (name, value) in parameters {
            match name.as_str() {
                "passing" => asked.wanted.only_passing = !["0", "false"].contains(&value.as_str()),
                _ if value.is_empty() => {}
                "index" => asked.index = value.parse().map_err(|_| "Invalid index; it must be a number")?,
                "wait" => asked.wait = parse_duration(&value)?.min(limits::BLOCKING_TIME),
                "dc" => asked.datacenter = Some(value),
                "tag" => asked.wanted.tags.push(value),
                "node-meta" => {
                    let (key, value) = value.split_once(':').unwrap_or((&value, ""));
                    asked.wanted.node_meta.push((key.into(), value.into()));
                }
                "filter" => {
                    return Err("fleetd has no filter expressions; use `tag`, `node-meta` or relabelling".into());
                }
                _ => {}
            }
        }
        Ok(asked)
    }
}
