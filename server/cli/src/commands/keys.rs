//! `fleetd-key`, which also takes salt-key's flags and prints its shapes.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use fleetd_daemon::api::KeyAction::{Accept, Delete, Reject, Revoke};
use fleetd_daemon::api::KeyState::{Accepted, Denied, Pending, Rejected, Revoked};
use fleetd_daemon::api::{KeyAction, KeyChange, KeyChanged, KeyInfo, KeyState, routes};
use fleetd_shared::JsonMap;
use fleetd_shared::identity::Fingerprint;
use fleetd_shared::text::{counted, glob_matches, is_glob};
use serde_json::{Value, json};

use crate::client::Client;
use crate::output::{Format, progress, word};
use crate::{exit, names, terminal};

/// Each state, with salt-key's heading and JSON name for it.
const LISTS: [(KeyState, &str, &str); 5] = [
    (Accepted, "Accepted Keys:", "minions"),
    (Denied, "Denied Keys:", "minions_denied"),
    (Pending, "Unaccepted Keys:", "minions_pre"),
    (Rejected, "Rejected Keys:", "minions_rejected"),
    (Revoked, "Revoked Keys:", "minions_revoked"),
];

/// Decides which agents the fleetd server trusts.
#[derive(Parser)]
#[command(name = "fleetd-key", version)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    salt: SaltFlags,
    /// Act on this one key, whatever its state
    #[arg(long, global = true, value_name = "FINGERPRINT")]
    fingerprint: Option<Fingerprint>,
    /// Do not ask
    #[arg(short, long, global = true)]
    yes: bool,
    /// The server's socket, or the URL of a `fleetd login`
    #[arg(long, global = true, env = "FLEETD_SERVER", value_name = "SOCKET|URL")]
    server: Option<PathBuf>,
    /// How data is printed
    #[arg(long, global = true, value_enum, default_value_t, value_name = "FORMAT")]
    pub out: Format,
}

#[derive(Subcommand)]
enum Command {
    /// List keys by state
    List {
        /// An id, or a glob like 'web-*' [default: all]
        glob: Option<String>,
    },
    /// Trust pending keys; with one exact id, nothing is asked
    Accept {
        /// An id, or a glob like 'web-*'
        glob: String,
    },
    /// Refuse pending keys
    Reject {
        /// An id, or a glob like 'web-*'
        glob: String,
    },
    /// Stop trusting accepted keys, and close their links
    Revoke {
        /// An id, or a glob like 'web-*'
        glob: String,
    },
    /// Forget keys, so that their agents ask again
    Delete {
        /// An id, or a glob like 'web-*'
        glob: String,
    },
    /// Show fingerprints
    Fingerprint {
        /// An id, or a glob like 'web-*' [default: all]
        glob: Option<String>,
    },
}

impl Command {
    fn glob(&self) -> Option<&str> {
        match self {
            Self::Accept { glob } | Self::Reject { glob } | Self::Revoke { glob } | Self::Delete { glob } => Some(glob),
            Self::List { glob } | Self::Fingerprint { glob } => glob.as_deref(),
        }
    }
}

#[derive(clap::Args)]
#[group(multiple = false)]
#[command(next_help_heading = "As in salt-key")]
struct SaltFlags {
    /// List all keys
    #[arg(short = 'L', long)]
    list_all: bool,
    /// The same as `accept`
    #[arg(short, long, value_name = "GLOB")]
    accept: Option<String>,
    /// Accept all pending keys
    #[arg(short = 'A', long)]
    accept_all: bool,
    /// The same as `reject`
    #[arg(short, long, value_name = "GLOB")]
    reject: Option<String>,
    /// The same as `delete`
    #[arg(short, long, value_name = "GLOB")]
    delete: Option<String>,
    /// Show fingerprints
    #[arg(short, long, value_name = "GLOB")]
    finger: Option<String>,
    /// Show all fingerprints, and the server's
    #[arg(short = 'F', long)]
    finger_all: bool,
}

impl SaltFlags {
    fn command(self) -> Option<Command> {
        let commands = [
            self.list_all.then_some(Command::List { glob: None }),
            self.accept.or(self.accept_all.then(|| "*".into())).map(|glob| Command::Accept { glob }),
            self.reject.map(|glob| Command::Reject { glob }),
            self.delete.map(|glob| Command::Delete { glob }),
            (self.finger.is_some() || self.finger_all).then_some(Command::Fingerprint { glob: self.finger }),
        ];
        commands.into_iter().flatten().next()
    }
}

pub async fn run(args: Args) -> Result<()> {
    let command = match (args.command, args.salt.command()) {
        (Some(_), Some(_)) => return Err(exit::bad_input("give a command or one of salt-key's flags, not both")),
        (command, flag) => command.or(flag).unwrap_or(Command::List { glob: None }),
    };
    let client = Client::connect(args.server.as_deref(), None)?;
    let mut keys = client.call(routes::KEYS, ()).await?;
    let Some(glob) = command.glob() else { return show(&client, args.out, &command, &keys).await };
    let glob = &full_name(&client, glob, &keys, args.fingerprint).await?;
    keys.retain(|key| {
        glob_matches(glob, key.id.as_str()) && args.fingerprint.is_none_or(|given| given == key.fingerprint)
    });
    let Some(first) = keys.first().cloned() else {
        let given = if args.fingerprint.is_some() { " with that fingerprint" } else { "" };
        return Err(exit::bad_input(format!("no key matches `{glob}`{given}; see `fleetd-key list`")));
    };
    let (action, from, done) = match command {
        Command::Accept { .. } => (Accept, Some(Pending), "accepted"),
        Command::Reject { .. } => (Reject, Some(Pending), "rejected"),
        Command::Revoke { .. } => (Revoke, Some(Accepted), "revoked"),
        Command::Delete { .. } => (Delete, None, "deleted"),
        Command::List { .. } | Command::Fingerprint { .. } => return show(&client, args.out, &command, &keys).await,
    };
    if let Some(from) = from.filter(|_| args.fingerprint.is_none()) {
        keys.retain(|key| key.state == from);
        if keys.is_empty() {
            let (id, state) = (&first.id, word(&first.state));
            let message = format!("no {} key matches `{glob}`: that of {id} is {state}", word(&from));
            let next_step = match (action, first.state) {
                (Accept, Accepted) | (Reject, Rejected) | (Revoke, Revoked) => "there is nothing to do",
                (Reject, Accepted) => "`fleetd-key revoke` stops trusting it",
                _ => "to act on a key in any state, name it with --fingerprint",
            };
            return Err(exit::bad_input(format!("{message}; {next_step}")));
        }
    }
    if !args.yes && (action != Accept || is_glob(glob)) {
        keys.iter().for_each(|key| progress(&format!("{}{}", key.id, remark(key))));
        terminal::confirm(&format!("{action:?} {}?", counted(keys.len(), "key")), false)?;
    }

    let changes = change(&client, action, &keys, args.fingerprint.is_some()).await?;
    for KeyChanged { id, error } in &changes {
        error.iter().for_each(|error| progress(&format!("error: the key of {id} was not {done}: {error}")));
    }
    let ids: Vec<_> = changes.iter().filter(|changed| changed.error.is_none()).map(|changed| &changed.id).collect();
    args.out.print(&json!({done: ids}), |_| ids.iter().map(|id| format!("Key for {id} {done}.\n")).collect());
    exit::unless(ids.len() == changes.len())
}

/// Anyone can offer a key under a machine's short name, so a name that fits two keys needs a fingerprint.
async fn full_name(client: &Client, name: &str, keys: &[KeyInfo], fingerprint: Option<Fingerprint>) -> Result<String> {
    let has_key = |id: &str| {
        keys.iter().any(|key| key.id.as_str() == id && fingerprint.is_none_or(|given| given == key.fingerprint))
    };
    if fingerprint.is_some() && has_key(name) {
        return Ok(name.into());
    }
    let id = names::on_server(client, name).await?;
    if id != name && has_key(name) {
        return Err(exit::bad_input(format!(
            "`{name}` is short for {id}, and a key has also been offered as `{name}`; give the whole name, or \
             name that key with --fingerprint"
        )));
    }
    Ok(id)
}

pub(crate) async fn change(
    client: &Client,
    action: KeyAction,
    keys: &[KeyInfo],
    vouched: bool,
) -> Result<Vec<KeyChanged>> {
    let keys = keys.iter().map(|key| (key.id.clone(), key.fingerprint)).collect();
    client.call(routes::CHANGE_KEYS, &KeyChange { action, keys, vouched }).await
}

/// What an operator needs in order to judge a waiting key.
fn remark(key: &KeyInfo) -> String {
    match &key.proof {
        _ if !matches!(key.state, Pending | Denied) => String::new(),
        Some(proof) => format!("  (from {}; its token proves it is {proof})", key.from),
        None if key.needs_fingerprint => {
            format!("  (from {}; NO TOKEN, though it claims a declared VM's name)", key.from)
        }
        None => format!("  (from {}; no token)", key.from),
    }
}

async fn show(client: &Client, format: Format, command: &Command, keys: &[KeyInfo]) -> Result<()> {
    let (mut lists, mut text) = (JsonMap::new(), String::new());
    let fingerprints = matches!(command, Command::Fingerprint { .. });
    if matches!(command, Command::Fingerprint { glob: None }) {
        let own = client.call(routes::INFO, ()).await?.key.with_colons();
        text = format!("Local Keys:\nserver:  {own}\n");
        lists.insert("local".into(), json!({"server": own}));
    }
    for (state, heading, name) in LISTS {
        let keys: Vec<&KeyInfo> = keys.iter().filter(|key| key.state == state).collect();
        if keys.is_empty() && (fingerprints || state == Revoked) {
            continue;
        }
        text += &format!("{heading}\n");
        let list: Value = if fingerprints {
            text.extend(keys.iter().map(|key| format!("{}:  {}\n", key.id, key.fingerprint.with_colons())));
            keys.iter().map(|key| (key.id.as_str(), key.fingerprint.with_colons())).collect()
        } else {
            text.extend(keys.iter().map(|key| format!("{}{}\n", key.id, remark(key))));
            keys.iter().map(|key| key.id.as_str()).collect()
        };
        lists.insert(name.into(), list);
    }
    format.print(&lists, |_| text);
    Ok(())
}
