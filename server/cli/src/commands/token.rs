//! `fleetd token`.

use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::{Role, TokenInfo, TokenRequest, routes};
use fleetd_shared::units::parse_duration;

use crate::Context;
use crate::output::{ago, progress, table, word};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token and print it, once
    Create {
        /// Who or what it is for; the audit log shows this
        name: String,
        /// What it may do
        #[arg(long, value_enum, default_value = "discovery")]
        role: Role,
        /// Let it work only for this long, like 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        expires: Option<Duration>,
    },
    /// List tokens by name
    List,
    /// Stop a token from working
    Revoke {
        /// A name from `fleetd token list`
        name: String,
    },
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let client = context.client()?;
    match command {
        Command::Create { name, role, expires } => {
            let life_ms = expires.map(|life| life.as_millis().try_into().unwrap_or(u64::MAX));
            let created = client.call(routes::CREATE_TOKEN, &TokenRequest { name, role, life_ms }).await?;
            progress(match role {
                Role::Discovery => {
                    "The token is shown only now. In Prometheus, it goes under `authorization: {credentials: …}`."
                }
                _ => "The token is shown only now. It is for `fleetd login`, the console and the API.",
            });
            context.out.print(&created, |created| created.token.iter().map(|token| token.expose()).collect());
        }
        Command::List => {
            let row = |token: &TokenInfo| {
                [token.name.clone(), word(&token.role), ago(token.created), token.expires.map(ago).unwrap_or_default()]
            };
            context.out.print(&client.call(routes::TOKENS, ()).await?, |tokens| {
                table(["NAME", "ROLE", "CREATED", "EXPIRES"], tokens.iter().map(row))
            });
        }
        Command::Revoke { name } => {
            client.call(routes::REVOKE_TOKEN, &name).await?;
            progress(&format!("Revoked the token {name}."));
        }
    }
    Ok(())
}
