//! Who must be able to open the secrets: the server, and at least one person.

use anyhow::Result;
use fleetd_daemon::api::{Info, Role, routes};
use fleetd_daemon::secrets::{SERVER_COMMENT, SecretsFile};

use super::editor::Editor;
use crate::output::progress;
use crate::{Context, own_key, terminal};

/// What is to be put right in the list of recipients. It is settled first, because that may take a question.
#[derive(Default)]
pub(super) struct Recipients {
    server: Option<String>,
    former_servers: Vec<String>,
    /// The user's own key and name, if no other person's key is there.
    own: Option<(String, String)>,
    /// Whether the user's role has a scope.
    pub is_scoped: bool,
}

impl Recipients {
    /// With no server to ask, the recipients that the file lists are enough. `seals_all` says that no secret will be
    /// left as it is, since a new recipient could not open that one.
    pub async fn settle(context: &Context, file: &SecretsFile, seals_all: bool, yes: bool) -> Result<Self> {
        let info: Info = match async { context.client()?.call(routes::INFO, ()).await }.await {
            Ok(info) => info,
            Err(error) if file.recipients.is_empty() => {
                return Err(error.context("the first secret needs the server's key"));
            }
            Err(_) => return Ok(Self::default()),
        };
        let server_keys = [vec![info.age_recipient.clone()], info.former_age_recipients.clone()].concat();
        if !file.recipients.iter().any(|listed| server_keys.contains(listed)) {
            confirm_new_server(&info, file, yes)?;
        }
        // A recipient opens the sites' credentials and the backups, which takes an admin.
        let needs_person = file.operators(&server_keys).is_empty() && seals_all && info.caller.role == Role::Admin;
        let is_scoped = info.caller.scope.is_some();
        let own = if needs_person { Some((own_key::load_or_create()?.recipient(), info.caller.name)) } else { None };
        Ok(Self { server: Some(info.age_recipient), former_servers: info.former_age_recipients, own, is_scoped })
    }

    pub fn write(&self, editor: &mut Editor) -> Result<()> {
        let Some(server) = &self.server else { return Ok(()) };
        self.former_servers.iter().try_for_each(|former| editor.replace_recipient(former, server))?;
        editor.add_recipient(server, SERVER_COMMENT)?;
        if let Some((key, name)) = &self.own {
            editor.add_recipient(key, &format!("# held by {}", name.escape_default()))?;
        }
        Ok(())
    }

    pub fn explain(&self) {
        if self.own.is_some() {
            progress(&format!(
                "Your own key, {}, opens the secrets and the backups without the server. Keep a copy of it on \
                 another machine, or in a password manager.",
                own_key::path().display()
            ));
        }
    }
}

/// A server that is new to a file that has recipients may be the wrong one, and `fleetd dev` loses its key.
fn confirm_new_server(info: &Info, file: &SecretsFile, yes: bool) -> Result<()> {
    let server = if info.temporary {
        "`fleetd dev`, whose key goes when it stops".into()
    } else {
        format!("the server in {}", info.data_dir)
    };
    terminal::confirm(&format!("Also encrypt to {server}?"), yes || (file.recipients.is_empty() && !info.temporary))?;
    progress(&format!("Added {server} to the recipients."));
    Ok(())
}
