//! `fleetd sign-ins`.

use anyhow::Result;
use fleetd_daemon::api::{SignInInfo, routes};
use fleetd_shared::text::counted;

use crate::Context;
use crate::output::{ago, table, word};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List who is signed in through the provider
    List,
    /// End one sign-in, or all of a person's
    End {
        /// An id or a name from `fleetd sign-ins list`
        #[arg(value_name = "ID|NAME")]
        which: String,
    },
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let client = context.client()?;
    match command {
        Command::List => context.out.print(&client.call(routes::SIGN_INS, ()).await?, |all| {
            table(["ID", "NAME", "ROLE", "SCOPE", "VIA", "BEGAN", "EXPIRES"], all.iter().map(row))
        }),
        Command::End { which } => context.out.print(&client.call(routes::END_SIGN_INS, &which).await?, |ended| {
            let name = ended.first().map_or(&which, |sign_in| &sign_in.name);
            let count = counted(ended.len(), "sign-in");
            format!("Ended {count} of {name}, who can sign in again for as long as the provider allows it.")
        }),
    }
    Ok(())
}

fn row(sign_in: &SignInInfo) -> [String; 7] {
    [
        sign_in.id.clone(),
        sign_in.name.clone(),
        sign_in.role.as_ref().map_or("none".into(), word),
        sign_in.scope.as_ref().map(ToString::to_string).unwrap_or_default(),
        sign_in.via.clone(),
        ago(sign_in.created),
        ago(sign_in.expires),
    ]
}
