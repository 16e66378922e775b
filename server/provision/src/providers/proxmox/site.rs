//! What the rest of fleetd asks of a Proxmox site before it speaks to it.

use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::text::did_you_mean;
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::{Fields, Node};

use super::client::{Client, Roots};
use super::settings::{KIND, ProxmoxSite, Trust};
use super::{ApiToken, Login, Proxmox, containers, exporter, options};
use crate::fleet::{Fleet, VmFields, read_ca_file, whole_number};
use crate::providers::{
    Capabilities, Credential, Finding, GuestId, Provider, SecretLookup, Setting, Site, SiteContext,
};
use crate::vm::{BackupJob, GuestKind, Startup, VmSpec};

impl Site for ProxmoxSite {
    fn connect(&self, context: &SiteContext<'_>) -> Result<Arc<dyn Provider>, Diagnostic> {
        let login = self.login(context.secrets)?;
        let roots = self.roots(context.tree)?;
        let client = Client::new(self.url.clone(), login, roots).map_err(|problem| self.url_at.explain(problem))?;
        Ok(Arc::new(Proxmox {
            client,
            site: self.clone(),
            fleet: context.fleet_id.clone(),
            ssh_key: context.ssh_key.clone(),
            scratch: context.data_dir.join(KIND.name),
        }))
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            boots_images: true,
            downloads_agent: true,
            uses_iso: self.snippets.is_none(),
            takes_snapshots: true,
            migrates: true,
            evacuates_nodes: true,
            has_containers: true,
        }
    }

    fn address(&self) -> Option<String> {
        Some(self.url.to_string())
    }

    fn destination(&self, tree: &dyn Tree, secrets: SecretLookup<'_>) -> String {
        let trust = match &self.trust {
            Trust::Fingerprint(pin) => pin.to_string(),
            Trust::CaFile(path) => match tree.content(path.trim_start_matches("./")) {
                Ok(content) => format!("{path} {}", content.digest),
                Err(_) => format!("file {path}"),
            },
            Trust::SystemRoots => String::new(),
        };
        // Whoever could swap the secret's value would leave the real one unguarded.
        let secret = self.credential.secret_name().map(|name| (name, secrets(name).map(|value| value.digest()).ok()));
        let snippets = self.snippets.as_ref().map(|snippets| &snippets.path);
        let ssh = self.ssh.as_ref().map(|login| (&login.user, &login.host));
        format!("{:?}", (self.url.as_str(), trust, secret, snippets, ssh))
    }

    fn locate(&self, setting: Setting, problem: Problem) -> Diagnostic {
        match (setting, &self.snippets) {
            (Setting::Credential, _) => self.credential.explain(problem),
            (Setting::FirstBootData, Some(snippets)) => snippets.at.explain(problem),
            (Setting::Shell, _) => self.ssh.as_ref().map_or(&self.url_at, |login| &login.at).explain(problem),
            (Setting::FirstBootData, None) | (Setting::Address, _) => self.url_at.explain(problem),
        }
    }

    fn credential(&self) -> Option<&Credential> {
        Some(&self.credential)
    }

    fn findings(&self, fleet: &Fleet, tree: &dyn Tree, secrets: SecretLookup<'_>) -> Vec<Finding> {
        exporter::check_login(fleet, tree, secrets).into_iter().collect()
    }

    fn read_guest_id(&self, declared: &Node, offset: u32) -> Result<Option<GuestId>, Diagnostic> {
        let first = declared.read(|text| whole_number(text, 100, 999_999_999 - offset))?;
        Ok(Some(GuestId(first + offset)))
    }

    fn backup_job(&self, name: &Node) -> Result<BackupJob, Diagnostic> {
        let text = name.text()?;
        self.backups.get(text).cloned().ok_or_else(|| {
            let hint = match self.backups.is_empty() {
                true => "declare it under `backups:` in the site's settings".into(),
                false => did_you_mean(text, self.backups.keys()),
            };
            name.error(format!("this VM's site has no backup job `{text}`")).hint(hint)
        })
    }

    fn check_option(&self, key: &str, _: &str) -> Result<(), Problem> {
        options::check_option(key)
    }

    fn check_container_option(&self, key: &str) -> Result<(), Problem> {
        containers::check_option(key)
    }

    fn check_vm(&self, spec: &VmSpec, fields: &VmFields<'_>) -> Result<(), Diagnostic> {
        if spec.startup != Startup::default() && spec.options.contains_key("startup") {
            let both = fields.error("options", "the option `startup` would replace `start_order` and `start_delay`");
            return Err(both.hint("keep either the option or those"));
        }
        match spec.kind() {
            GuestKind::Vm => options::check_vm(self, spec, fields),
            GuestKind::Container => containers::check_container(self, spec, fields),
        }
    }

    fn check_own_network(&self, fields: &Fields<'_>) -> Result<(), Diagnostic> {
        for key in ["bridge", "zone"] {
            fields.optional(key, |name| name.read(check_sdn_name))?;
        }
        Ok(())
    }
}

impl ProxmoxSite {
    fn login(&self, secrets: SecretLookup<'_>) -> Result<Login, Diagnostic> {
        let value = self.credential.value(secrets)?;
        match &self.user {
            Some(user) => Ok(Login::Password { user: user.clone(), password: value }),
            None => ApiToken::parse(&value).map(Login::Token).map_err(|problem| self.credential.explain(problem)),
        }
    }

    fn roots(&self, tree: &dyn Tree) -> Result<Roots, Diagnostic> {
        match &self.trust {
            Trust::Fingerprint(digest) => Ok(Roots::Pinned(*digest)),
            Trust::SystemRoots => Ok(Roots::System),
            Trust::CaFile(path) => read_ca_file(path, tree).map(Roots::Pem).map_err(|error| {
                let unreadable = self.url_at.error(format!("cannot read the site's `ca_file` {path}: {error}"));
                unreadable.hint("name a *.pem or *.crt file beside fleet.yaml, or an absolute path on the server")
            }),
        }
    }
}

fn check_sdn_name(text: &str) -> Result<(), Problem> {
    let is_valid = (2..=8).contains(&text.len())
        && text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric());
    if is_valid {
        return Ok(());
    }
    Err(Problem::new(format!("`{text}` is not a name that Proxmox's SDN allows"))
        .next("use 2 to 8 letters or digits, and start with a letter"))
}
