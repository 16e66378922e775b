//! `fleetd members` and `fleetd catalog`, which are laid out as Consul's are.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use fleetd_daemon::api::{Liveness, Member, routes};
use fleetd_shared::check::{CheckResult, Health};
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, did_you_mean};
use serde::Serialize;

use crate::client::Client;
use crate::exit::bad_input;
use crate::output::{table, word};
use crate::{Context, names};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the names of services
    Services {
        /// Only this machine's
        #[arg(long)]
        node: Option<String>,
        /// Show each service's tags
        #[arg(long)]
        tags: bool,
    },
    /// List machines
    Nodes {
        /// Only those that have this service
        #[arg(long)]
        service: Option<String>,
    },
    /// List health checks, each with what it found when its status last changed
    Checks {
        /// Only this machine's
        #[arg(long)]
        node: Option<String>,
        /// Leave out those that pass
        #[arg(long)]
        failing: bool,
    },
}

pub async fn members(context: &Context) -> Result<()> {
    let mut members = context.client()?.call(routes::MEMBERS, ()).await?;
    members.retain(|member| member.status.is_some());
    context.out.print(&members, |members| nodes(members));
    Ok(())
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let client = context.client()?;
    let mut members = client.call(routes::MEMBERS, ()).await?;
    match command {
        Command::Services { node, tags } => {
            keep_only(&client, &mut members, node).await?;
            let width = services(&members).keys().map(|name| name.len()).max().unwrap_or(0);
            let line =
                |(name, its_tags): (&&str, &BTreeSet<&str>)| match Vec::from_iter(its_tags.iter().copied()).join(",") {
                    joined if tags && !joined.is_empty() => format!("{name:width$}  {joined}\n"),
                    _ => format!("{name}\n"),
                };
            context.out.print(&services(&members), |services| services.iter().map(line).collect());
        }
        Command::Nodes { service } => {
            if let Some(service) = &service {
                let hint = did_you_mean(service, services(&members).keys());
                members.retain(|member| member.services.iter().any(|its| its.name == *service));
                members.first().ok_or_else(|| bad_input(format!("no machine has a service `{service}`; {hint}")))?;
            }
            context.out.print(&members, |members| nodes(members));
        }
        Command::Checks { node, failing } => {
            keep_only(&client, &mut members, node).await?;
            let all =
                members.iter().flat_map(|member| member.checks.iter().map(|check| Checked { node: &member.id, check }));
            let checks: Vec<Checked<'_>> = all.filter(|it| !failing || it.check.status != Health::Passing).collect();
            let silent: BTreeSet<&NodeId> = members
                .iter()
                .filter(|member| member.status != Some(Liveness::Alive))
                .map(|member| &member.id)
                .collect();
            let row = |Checked { node, check }: &Checked<'_>| {
                let said = if check.output.is_empty() { &check.notes } else { &check.output };
                let (service, said) = (check.service.clone().unwrap_or_default(), abridge(said, 100).into());
                let status = match check.status.name() {
                    last if check.stale && silent.contains(node) => format!("stale (was {last})"),
                    status => status.into(),
                };
                [node.to_string(), service, check.id.clone(), status, said]
            };
            context.out.print(&checks, |checks| {
                table(["NODE", "SERVICE", "CHECK", "STATUS", "OUTPUT"], checks.iter().map(row))
            });
        }
    }
    Ok(())
}

#[derive(Serialize)]
struct Checked<'a> {
    node: &'a NodeId,
    #[serde(flatten)]
    check: &'a CheckResult,
}

async fn keep_only(client: &Client, members: &mut Vec<Member>, node: Option<String>) -> Result<()> {
    let Some(node) = node else { return Ok(()) };
    let node = names::on_server(client, &node).await?;
    let hint = did_you_mean(&node, members.iter().map(|member| member.id.as_str()));
    members.retain(|member| member.id.as_str() == node);
    members.first().map(drop).ok_or_else(|| bad_input(format!("there is no member `{node}`; {hint}")))
}

fn nodes(members: &[Member]) -> String {
    let row = |Member { id, address, status, version, site, tags, checks, .. }: &Member| {
        let health = checks.iter().map(|check| check.status).max();
        [
            id.to_string(),
            address.clone(),
            word(status),
            word(&health),
            version.clone(),
            site.clone().unwrap_or_default(),
            tags.join(","),
        ]
    };
    table(["NODE", "ADDRESS", "STATUS", "HEALTH", "VERSION", "SITE", "TAGS"], members.iter().map(row))
}

/// Each service's name, with its tags from all machines.
fn services(members: &[Member]) -> BTreeMap<&str, BTreeSet<&str>> {
    let mut services: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for service in members.iter().flat_map(|member| &member.services) {
        services.entry(&service.name).or_default().extend(service.tags.iter().map(String::as_str));
    }
    services
}
