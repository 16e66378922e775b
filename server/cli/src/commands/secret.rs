//! `fleetd secret`. Edits leave the rest of `secrets.yaml`, comments included, as it was.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use fleetd_daemon::api::{Info, Sealed, routes};
use fleetd_daemon::secrets::{SECRETS_FILE, SecretsFile, SecretsKey, seal};
use fleetd_shared::diagnostic::Source;
use fleetd_shared::names::{NAME_RULE, is_name};
use fleetd_shared::secret::Secret;
use fleetd_shared::text::{counted, did_you_mean};
use fleetd_shared::yaml::{self, Node};
use fleetd_shared::{fs, limits};
use serde_json::json;

use crate::exit::bad_input;
use crate::output::{self, Format, indent, progress};
use crate::{Context, terminal};

const NEW_FILE: &str = "# Edited by `fleetd secret`, and safe to commit.\n\
                        # Add your own age key to the recipients and run `fleetd secret rekey`, so that losing the server loses nothing.\n";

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
    /// Encrypt every value again, after the recipients or the server have changed
    Rekey(Opener),
}

#[derive(clap::Args)]
pub struct Opener {
    /// An age identity file to decrypt with [default: ask the server]
    #[arg(long, short, value_name = "FILE")]
    identity: Option<PathBuf>,
}

impl Opener {
    async fn open(&self, context: &Context, name: &str, sealed: &str) -> Result<Secret> {
        let opened = match &self.identity {
            Some(path) => SecretsKey::load(path)?.open(sealed).map_err(|why| anyhow!(why)),
            None => context.client()?.call(routes::OPEN_SECRET, &Sealed { sealed: sealed.into() }).await,
        };
        opened.map_err(|why| {
            anyhow!("cannot open the secret {name}: {why}; pass --identity with one of its recipients' keys")
        })
    }
}

pub(super) async fn set(context: &Context, name: &str) -> Result<()> {
    run(context, Args { command: Command::Set { name: name.into() }, yes: false }).await
}

pub async fn run(context: &Context, Args { command, yes }: Args) -> Result<()> {
    let path = context.fleet_root()?.join(SECRETS_FILE);
    let source = Source::read(&path, limits::TEXT)?.unwrap_or_else(|| Source::new(SECRETS_FILE, NEW_FILE));
    let mut editor = Editor { file: SecretsFile::parse(&source)?, text: source.text.clone() };
    let sealed = |editor: &Editor, name: &str| {
        let unknown =
            || bad_input(format!("there is no secret `{name}`; {}", did_you_mean(name, editor.file.sealed.keys())));
        editor.file.sealed.get(name).cloned().ok_or_else(unknown)
    };
    let done = match command {
        Command::List => {
            context.out.print(&Vec::from_iter(editor.file.sealed.into_keys()), |names| names.join("\n"));
            return Ok(());
        }
        Command::Show { name, opener } => {
            let secret = opener.open(context, &name, &sealed(&editor, &name)?).await?;
            match context.out {
                Format::Json => output::json(&secret),
                Format::Text | Format::Highstate => {
                    writeln!(std::io::stdout(), "{}", secret.expose().trim_end_matches('\n'))?
                }
            }
            return Ok(());
        }
        Command::Set { name } if !is_name(&name) => {
            return Err(bad_input(format!("that is not a valid name for a secret; {NAME_RULE}")));
        }
        Command::Set { name } => {
            include_server(context, &mut editor, yes).await?;
            let secret = terminal::read_secret(&format!("Value of {name} (hidden): "))?;
            editor.set(&name, Some(seal(&secret, &editor.file.recipients)?))?;
            format!("Set the secret {name}")
        }
        Command::Remove { name } => {
            sealed(&editor, &name)?;
            editor.set(&name, None)?;
            format!("Removed the secret {name}")
        }
        Command::Rekey(opener) => {
            include_server(context, &mut editor, yes).await?;
            for (name, sealed) in editor.file.sealed.clone() {
                editor
                    .set(&name, Some(seal(&opener.open(context, &name, &sealed).await?, &editor.file.recipients)?))?;
            }
            format!(
                "Encrypted {} to {}",
                counted(editor.file.sealed.len(), "secret"),
                counted(editor.file.recipients.len(), "recipient")
            )
        }
    };
    fs::write_atomic(&path, editor.text.as_bytes(), 0o644)?;
    progress(&format!("{done}. The fleet gets the change with the next `fleetd apply` or `publish`."));
    Ok(())
}

/// With no server to ask, the recipients that the file lists are enough. A server that is new to a file that has
/// recipients may be the wrong one, and `fleetd dev` loses its key, so both need a yes.
async fn include_server(context: &Context, editor: &mut Editor, yes: bool) -> Result<()> {
    let info: Info = match async { context.client()?.call(routes::INFO, ()).await }.await {
        Ok(info) => info,
        Err(error) if editor.file.recipients.is_empty() => {
            return Err(error.context("the first secret needs the server's key"));
        }
        Err(_) => return Ok(()),
    };
    info.former_age_recipients.iter().try_for_each(|former| editor.replace_recipient(former, &info.age_recipient))?;
    if editor.file.recipients.contains(&info.age_recipient) {
        return Ok(());
    }
    let server = if info.temporary {
        "`fleetd dev`, whose key goes when it stops".into()
    } else {
        format!("the server in {}", info.data_dir)
    };
    terminal::confirm(
        &format!("Also encrypt to {server}?"),
        yes || (editor.file.recipients.is_empty() && !info.temporary),
    )?;
    progress(&format!("Added {server} to the recipients."));
    editor.add_recipient(info.age_recipient)
}

/// The file's text, and what that text is meant to say.
struct Editor {
    text: String,
    file: SecretsFile,
}

impl Editor {
    fn add_recipient(&mut self, recipient: String) -> Result<()> {
        self.file.recipients.push(recipient.clone());
        self.splice("recipients", None, &format!("- {recipient}  # the server"))
    }

    fn replace_recipient(&mut self, former: &str, current: &str) -> Result<()> {
        self.text = self.text.replace(former, current);
        self.file.recipients.iter_mut().filter(|it| *it == former).for_each(|it| *it = current.into());
        self.check()
    }

    fn set(&mut self, name: &str, sealed: Option<String>) -> Result<()> {
        let entry =
            sealed.as_ref().map(|sealed| yaml::emit(&Node::from_json(&json!({name: sealed})))).unwrap_or_default();
        match sealed {
            Some(sealed) => self.file.sealed.insert(name.into(), sealed),
            None => self.file.sealed.remove(name),
        };
        self.splice("secrets", Some(name), &entry)
    }

    /// Replaces the lines of a section's entry, or adds lines at the section's start.
    fn splice(&mut self, section: &str, key: Option<&str>, entry: &str) -> Result<()> {
        let document = yaml::parse(&Source::new(SECRETS_FILE, self.text.as_str()))?;
        let find =
            |node: &Node, key: &str| node.entries().ok()?.iter().find(|(name, _)| name.as_text() == Some(key)).cloned();
        let mut lines: Vec<String> = self.text.lines().map(|line| format!("{line}\n")).collect();
        let depth = |line: &String| line.len() - line.trim_start().len();
        match find(&document, section) {
            None => lines.push(format!("{section}:\n{}", indent(entry, 2))),
            Some((heading, body)) => {
                let existing = key.and_then(|key| find(&body, key)).map(|(name, _)| name.at.line - 1);
                let spaces = lines
                    .get(body.at.line - 1)
                    .filter(|_| body.at.line > heading.at.line && !body.is_null())
                    .map_or(2, depth);
                let start = existing.unwrap_or(heading.at.line).min(lines.len());
                let length = existing.map_or(0, |_| {
                    1 + lines[start + 1..]
                        .iter()
                        .take_while(|line| depth(line) > spaces && !line.trim().is_empty())
                        .count()
                });
                lines.splice(start..start + length, [indent(entry, spaces)]);
            }
        }
        self.text = lines.concat();
        self.check()
    }

    fn check(&self) -> Result<()> {
        let sorted = |mut file: SecretsFile| (file.recipients.sort(), file).1;
        let says = SecretsFile::parse(&Source::new(SECRETS_FILE, self.text.as_str())).ok().map(sorted);
        ensure!(
            says == Some(sorted(self.file.clone())),
            "{SECRETS_FILE} is laid out in a way that cannot be edited safely; write it with one entry a line, without [ ] or {{ }}"
        );
        Ok(())
    }
}
