//! `fleetd join`.

use anyhow::Result;
use fleetd_daemon::api::{JoinRequest, Joining};
use fleetd_shared::address::HostPort;
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::units::show_duration;
use fleetd_shared::yaml::{self, Node};
use serde_json::json;

use crate::Context;
use crate::output::progress;

#[derive(clap::Args)]
pub struct Args {
    /// The name that the machine will have
    name: NodeId,
    /// What the machine should dial [default: `fleet.server`]
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<HostPort>,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let joining: Joining =
        context.client()?.post("/v1/join", &JoinRequest { id: args.name, address: args.address }).await?;
    context.out.print(&joining, |Joining { id, servers, server_key, token, command, .. }| {
        let life = format!("It admits one machine, within {}.", show_duration(limits::TOKEN_LIFE));
        if let Some(command) = command {
            progress(&format!("Run this as root on {id}, or pipe it to `ssh root@{id} sh`. {life}\n"));
            return command.clone();
        }
        progress(&format!("The server has no agent to hand out. Install fleetd-agent on {id}, with this as /etc/fleetd/agent.yaml. {life}\n"));
        yaml::emit(&Node::from_json(&json!({"id": id, "server": servers, "server-key": server_key, "token": token})))
    });
    Ok(())
}
