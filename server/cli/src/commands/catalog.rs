//! `fleetd members` and `fleetd catalog`, which are laid out as Consul's are.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use fleetd_daemon::api::Member;
use fleetd_shared::text::did_you_mean;

use crate::Context;
use crate::exit::bad_input;
use crate::output::{table, word};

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
}

pub async fn members(context: &Context) -> Result<()> {
    run(context, Command::Nodes { service: None }).await
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let mut members: Vec<Member> = context.client()?.get("/v1/members").await?;
    match command {
        Command::Services { node, tags } => {
            if let Some(node) = &node {
                let hint = did_you_mean(node, members.iter().map(|member| member.id.as_str()));
                members.retain(|member| member.id.as_str() == node);
                members.first().ok_or_else(|| bad_input(format!("there is no member `{node}`; {hint}")))?;
            }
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
            let row = |member: &Member| {
                let Member { id, address, status, version, site, tags, .. } = member;
                [
                    id.to_string(),
                    address.to_string(),
                    word(status),
                    version.clone(),
                    site.clone().unwrap_or_default(),
                    tags.join(","),
                ]
            };
            context.out.print(&members, |members| {
                table(["NODE", "ADDRESS", "STATUS", "VERSION", "SITE", "TAGS"], members.iter().map(row))
            });
        }
    }
    Ok(())
}

/// Each service's name, with its tags from all machines.
fn services(members: &[Member]) -> BTreeMap<&str, BTreeSet<&str>> {
    let mut services: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for service in members.iter().flat_map(|member| &member.services) {
        services.entry(&service.name).or_default().extend(service.tags.iter().map(String::as_str));
    }
    services
}
