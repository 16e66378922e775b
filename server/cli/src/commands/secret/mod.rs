//! `fleetd secret`.

mod editor;
mod moving;
mod recipients;

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow};
use fleetd_daemon::api::{SealRequest, Sealed, routes};
use fleetd_daemon::secrets::{SECRETS_FILE, SecretsFile, seal};
use fleetd_shared::names::{NAME_RULE, is_name};
use fleetd_shared::secret::Secret;
use fleetd_shared::text::{counted, did_you_mean};

use self::recipients::Recipients;
use crate::exit::bad_input;
use crate::output::{self, Format, progress};
use crate::{Context, own_key, terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Add a new server to the recipients without asking
    #[arg(short, long, global = true)]
    yes: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Encrypt a value, which is typed at a prompt or piped in
    Set {
        /// The secret's name
        name: String,
    },
    /// Move the credentials that sites and destinations have in the clear into secrets.yaml
    Move,
    /// List the names
    List,
    /// Print a value
    Show {
        /// The secret's name
        name: String,
        #[command(flatten)]
        opener: Opener,
    },
    /// Remove a value
    Remove {
        /// The secret's name
        name: String,
    },
    /// Encrypt every value again, after the recipients or the server have changed. If only servers are listed, it adds your own key
    Rekey(Opener),
}

#[derive(clap::Args)]
pub struct Opener {
    /// An age identity file to decrypt with [default: ask the server, and else use your own key]
    #[arg(long, short, value_name = "FILE")]
    identity: Option<PathBuf>,
}

impl Opener {
    /// The server comes before the user's own key, so that its audit log has who read what.
    async fn open(&self, context: &Context, name: &str, sealed: &str) -> Result<Secret> {
        let mut why = Vec::new();
        if self.identity.is_none() {
            match async { context.client()?.call(routes::OPEN_SECRET, &Sealed { sealed: sealed.into() }).await }.await {
                Ok(secret) => return Ok(secret),
                Err(refusal) => why.push(refusal.to_string()),
            }
        }
        match own_key::given_or_own(self.identity.as_deref())?.map(|key| key.open(sealed)) {
            Some(Ok(secret)) => return Ok(secret),
            Some(Err(reason)) if why.is_empty() => why.push(reason),
            Some(Err(_)) => why.push("your own key does not open it either".into()),
            None => {}
        }
        let why = why.join("; ");
        Err(anyhow!("cannot open the secret {name}: {why}; pass --identity with one of its recipients' keys"))
    }
}

pub async fn run(context: &Context, Args { command, yes }: Args) -> Result<()> {
    let path = context.fleet_root()?.join(SECRETS_FILE);
    match command {
        Command::List => {
            context.out.print(&Vec::from_iter(editor::read(&path)?.sealed.into_keys()), |names| names.join("\n"))
        }
        Command::Show { name, opener } => {
            let secret = opener.open(context, &name, sealed(&editor::read(&path)?, &name)?).await?;
            match context.out {
                Format::Json => output::json(&secret),
                Format::Text | Format::Highstate | Format::Markdown | Format::Progress => {
                    writeln!(std::io::stdout(), "{}", secret.expose().trim_end_matches('\n'))?
                }
            }
        }
        Command::Set { name } => set(context, &name, yes).await?,
        Command::Move => moving::run(context, yes).await?,
        Command::Remove { name } => {
            editor::update(&path, |editor| {
                sealed(&editor.file, &name)?;
                editor.set(&name, None)
            })?;
            report(&format!("Removed the secret {name}"));
        }
        Command::Rekey(opener) => rekey(context, &path, &opener, yes).await?,
    }
    Ok(())
}

fn sealed<'a>(file: &'a SecretsFile, name: &str) -> Result<&'a String> {
    let unknown = || bad_input(format!("there is no secret `{name}`; {}", did_you_mean(name, file.sealed.keys())));
    file.sealed.get(name).ok_or_else(unknown)
}

fn report(done: &str) {
    progress(&format!("{done}. The fleet gets the change with the next `fleetd apply` or `publish`."));
}

/// Asks for the value.
pub(super) async fn set(context: &Context, name: &str, yes: bool) -> Result<()> {
    if !is_name(name) {
        return Err(bad_input(format!("that is not a valid name for a secret; {NAME_RULE}")));
    }
    let ask = || Ok(vec![(name.into(), terminal::read_secret(&format!("Value of {name} (hidden): "))?)]);
    store(context, yes, ask).await?;
    report(&format!("Set the secret {name}"));
    Ok(())
}

/// `values` is called once it is clear that they can be encrypted, so that nobody types one in vain.
pub(super) async fn store(
    context: &Context,
    yes: bool,
    values: impl FnOnce() -> Result<Vec<(String, Secret)>>,
) -> Result<()> {
    let path = context.fleet_root()?.join(SECRETS_FILE);
    let file = editor::read(&path)?;
    let recipients = Recipients::settle(context, &file, file.sealed.is_empty(), yes).await?;
    let values = values()?;
    // The server lets a scope use only the values that it knows to be that scope's.
    let mut by_server = HashMap::new();
    for (name, value) in values.iter().filter(|_| recipients.is_scoped) {
        let request = SealRequest { value: value.clone(), recipients: file.recipients.clone() };
        by_server.insert(name, context.client()?.call(routes::SEAL_SECRET, &request).await?.sealed);
    }
    editor::update(&path, |editor| {
        recipients.write(editor)?;
        for (name, value) in &values {
            let sealed = by_server.get(name).cloned().map_or_else(|| seal(value, &editor.file.recipients), Ok)?;
            editor.set(name, Some(sealed))?;
        }
        Ok(())
    })?;
    recipients.explain();
    Ok(())
}

async fn rekey(context: &Context, path: &Path, opener: &Opener, yes: bool) -> Result<()> {
    let file = editor::read(path)?;
    let recipients = Recipients::settle(context, &file, true, yes).await?;
    let mut opened = HashMap::new();
    for (name, sealed) in &file.sealed {
        opened.insert(sealed, opener.open(context, name, sealed).await?);
    }
    let file = editor::update(path, |editor| {
        recipients.write(editor)?;
        for (name, sealed) in editor.file.sealed.clone() {
            let changed = || format!("the secret {name} was set meanwhile, and nothing was changed; run this again");
            let secret = opened.get(&sealed).with_context(changed)?;
            editor.set(&name, Some(seal(secret, &editor.file.recipients)?))?;
        }
        Ok(())
    })?;
    recipients.explain();
    let (secrets, recipients) = (counted(file.sealed.len(), "secret"), counted(file.recipients.len(), "recipient"));
    report(&format!("Encrypted {secrets} to {recipients}"));
    Ok(())
}
