//! Delivers a VM's cloud-init snippets. Proxmox reads them at every start, so they stay until the VM is destroyed.

use fleetd_shared::fs;
use fleetd_shared::text::shell_quote;

use super::Proxmox;
use super::config::text;
use super::properties::Properties;
use super::settings::{SnippetPath, Snippets};
use crate::first_boot;
use crate::providers::{Result, Setting};
use crate::vm::{Addressing, Vm};

/// The instance is in the name, so that two fleets on one storage cannot overwrite each other's.
fn file_name(vm: &Vm, part: &str) -> String {
    format!("{}-{part}.yaml", vm.instance)
}

/// With `meta=`, the instance-id no longer follows the user data or the address.
fn parts(vm: &Vm) -> impl Iterator<Item = &'static str> {
    ["user", "meta"].into_iter().chain(vm.spec.network_config.as_ref().map(|_| "network"))
}

/// A template's own `vendor=` stays. So does its `network=`, unless that would keep the VM from its declared address.
pub(super) fn cicustom(snippets: &Snippets, vm: &Vm, inherited: Option<Properties>) -> Properties {
    let mut cicustom = inherited.unwrap_or_default();
    let has_address = vm.spec.nics.iter().any(|nic| nic.addressing != Addressing::Dhcp || nic.addressing6.is_some());
    if has_address || cicustom.get("network").is_some_and(|snippet| snippet.contains(":snippets/fleetd-")) {
        cicustom.set("network", None);
    }
    for part in parts(vm) {
        cicustom.set(part, Some(format!("{}:snippets/{}", snippets.storage, file_name(vm, part))));
    }
    cicustom
}

impl Proxmox {
    /// Writes the VM's snippets, or with no user data removes them.
    pub(super) async fn put_snippets(&self, snippets: &Snippets, vm: &Vm, user_data: Option<&str>) -> Result<()> {
        let others = [Some(first_boot::meta_data(vm)), first_boot::own_network_config(&vm.spec)];
        let contents = [user_data].into_iter().chain(others.iter().map(|content| user_data.and(content.as_deref())));
        for (part, content) in parts(vm).zip(contents) {
            self.put_snippet(snippets, vm.seed_node(), &file_name(vm, part), content).await?;
        }
        Ok(())
    }

    pub(super) async fn put_snippet(
        &self,
        snippets: &Snippets,
        node: &str,
        name: &str,
        content: Option<&str>,
    ) -> Result<()> {
        let (user, host, directory) = match (&snippets.path, content) {
            (SnippetPath::Directory(directory), Some(content)) => {
                return Ok(fs::write_atomic(&directory.join(name), content.as_bytes(), 0o600)?);
            }
            (SnippetPath::Directory(directory), None) => {
                return Ok(fs::if_exists(std::fs::remove_file(directory.join(name))).map(drop)?);
            }
            (SnippetPath::Ssh { user, host, directory }, _) => (user, host, directory),
        };
        let host = match host {
            Some(host) => host.clone(),
            None => self.address_of(node, Setting::FirstBootData).await?,
        };
        let directory = match directory {
            Some(directory) => directory.clone(),
            None => self.snippet_directory(&snippets.storage).await,
        };
        let (directory, name) = (shell_quote(&directory), shell_quote(name));
        let script = match content {
            Some(_) => format!(
                "mkdir -p {directory} && cd {directory} && umask 077 && cat >.{name} && sync .{name} && mv .{name} {name}"
            ),
            None => format!("rm -f {directory}/{name}"),
        };
        self.ssh_key.run(Setting::FirstBootData, user, &host, &script, content.unwrap_or_default()).await
    }

    /// Asking needs a privilege that allows much else, so the usual places are the fallback.
    async fn snippet_directory(&self, storage: &str) -> String {
        let told =
            self.client.get(&format!("storage/{storage}")).await.ok().and_then(|definition| text(&definition["path"]));
        let usual = if storage == "local" { "/var/lib/vz".into() } else { format!("/mnt/pve/{storage}") };
        format!("{}/snippets", told.unwrap_or(usual))
    }
}
