//! `fleetd token`.

use anyhow::Result;
use fleetd_daemon::api::{Role, TokenInfo, TokenRequest};

use crate::Context;
use crate::client::escape;
use crate::output::{ago, progress, table, word};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token and print it, once
    Create {
        name: String,
        #[arg(long, value_enum, default_value = "discovery")]
        role: Role,
    },
    /// List tokens by name
    List,
    /// Stop a token from working
    Revoke { name: String },
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let client = context.client()?;
    match command {
        Command::Create { name, role } => {
            let created: TokenInfo = client.post("/v1/tokens", &TokenRequest { name, role }).await?;
            progress("The token is shown only now. In Prometheus, it goes under `authorization: {credentials: …}`.");
            context.out.print(&created, |created| created.token.iter().map(|token| token.expose()).collect());
        }
        Command::List => {
            let row = |token: &TokenInfo| [token.name.clone(), word(&token.role), ago(token.created)];
            context.out.print(&client.get::<Vec<TokenInfo>>("/v1/tokens").await?, |tokens| {
                table(["NAME", "ROLE", "CREATED"], tokens.iter().map(row))
            });
        }
        Command::Revoke { name } => {
            client.delete(&format!("/v1/tokens/{}", escape(&name))).await?;
            progress(&format!("Revoked the token {name}."));
        }
    }
    Ok(())
}
