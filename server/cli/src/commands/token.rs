//! `fleetd token`.

use anyhow::Result;
use fleetd_daemon::api::{Role, Scope, TokenInfo, TokenLife, TokenRequest, routes};
use fleetd_shared::units::TimeOrNever;

use crate::Context;
use crate::output::{ago, progress, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token and print it, once
    Create {
        /// Who or what it is for; the audit log shows this
        name: String,
        /// What it may do
        #[arg(long, value_enum, default_value = "discovery")]
        role: Role,
        /// Limit it to the VMs of this site; may be repeated
        #[arg(long = "site", value_name = "SITE", conflicts_with = "tags")]
        sites: Vec<String>,
        /// Limit it to the machines that are declared with this tag; may be repeated, and any one is enough
        #[arg(long = "tag", value_name = "TAG")]
        tags: Vec<String>,
        #[command(flatten)]
        life: Life,
    },
    /// Let a token work for longer, counted from now, or again after a restore; it stays the same
    Renew {
        /// A name from `fleetd token list`
        name: String,
        #[command(flatten)]
        life: Life,
    },
    /// List tokens by name
    List,
    /// Stop a token from working
    Revoke {
        /// A name from `fleetd token list`
        name: String,
    },
}

#[derive(clap::Args)]
pub struct Life {
    /// How long it works, like 30d, or `never` [default: 90d, and never for the role discovery]
    #[arg(long, value_name = "TIME")]
    expires: Option<TimeOrNever>,
}

impl From<Life> for TokenLife {
    fn from(life: Life) -> Self {
        match life.expires {
            None => Self::default(),
            Some(TimeOrNever::Never) => Self { life_ms: None, never_expires: true },
            Some(TimeOrNever::Time(time)) => Self { life_ms: time.as_millis().try_into().ok(), never_expires: false },
        }
    }
}

fn expiry(token: &TokenInfo) -> String {
    if token.disabled { "disabled by a restore".into() } else { token.expires.map_or("never".into(), ago) }
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let client = context.client()?;
    match command {
        Command::Create { name, role, sites, tags, life } => {
            let scope = Scope { sites: sites.into_iter().collect(), tags: tags.into_iter().collect() };
            let scope = Some(scope).filter(|scope| *scope != Scope::default());
            let created =
                client.call(routes::CREATE_TOKEN, &TokenRequest { name, role, scope, life: life.into() }).await?;
            progress(match role {
                Role::Discovery => {
                    "The token is shown only now. In Prometheus, it goes under `authorization: {credentials: …}`."
                }
                Role::Planner => "The token is shown only now. It is for `fleetd login` and `fleetd plan --offline`.",
                _ => "The token is shown only now. It is for `fleetd login`, the console and the API.",
            });
            if let Some(expires) = created.expires {
                progress(&format!("It expires {}, unless it is renewed.", ago(expires)));
            }
            context.out.print(&created, |created| created.token.iter().map(|token| token.expose()).collect());
        }
        Command::Renew { name, life } => {
            let renewed = client.call(routes::RENEW_TOKEN, (&name, &life.into())).await?;
            context.out.print(&renewed, |token| format!("The token {name} now expires {}.", expiry(token)));
        }
        Command::List => {
            let row = |token: &TokenInfo| {
                [token.name.clone(), token.role.with_scope(token.scope.as_ref()), ago(token.created), expiry(token)]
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
