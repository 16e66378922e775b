//! Looking at a cluster. A listing that omits a VM does not prove that it is gone.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use reqwest::Method;
use serde_json::Value;

use super::Proxmox;
use super::config::{Config, number, text};
use crate::fleet::SnippetPath;
use crate::plan::{Inventory, Observed, Settings, Survey, Template};
use crate::providers::{ProviderError, Setting};
use crate::vm::Vm;

const LOOKUPS_AT_ONCE: usize = 16;

/// `/cluster/resources`. It locates things; its names and statuses may be ten seconds old, or missing.
pub(super) struct Listing(Vec<Value>);

impl Listing {
    fn of_type(&self, kinds: &'static [&str]) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |entry| kinds.iter().any(|kind| entry["type"] == *kind))
    }

    fn guests(&self) -> impl Iterator<Item = (u32, &Value)> {
        self.of_type(&["qemu", "lxc"]).filter_map(|entry| Some((number(&entry["vmid"])?, entry)))
    }

    pub fn has(&self, vmid: u32) -> bool {
        self.guests().any(|(listed, _)| listed == vmid)
    }

    pub fn inventory(&self) -> Inventory {
        let mut inventory = Inventory::default();
        inventory.nodes.extend(
            self.of_type(&["node"]).filter_map(|node| Some((text(&node["node"])?, node["status"] == "online"))),
        );
        for (vmid, guest) in self.guests() {
            let (name, node) = (text(&guest["name"]), text(&guest["node"]).unwrap_or_default());
            if guest["type"] == "qemu" && number(&guest["template"]) == Some(1) {
                inventory.templates.push(Template {
                    name: name.clone().unwrap_or_default(),
                    vmid,
                    node,
                    disk: None,
                    shared: false,
                });
            }
            inventory.strangers.insert(vmid, name);
        }
        inventory
    }
}

/// What has the VM's id.
pub(super) enum Found {
    Ours(Located),
    /// A clone that has not got its description yet, so nobody can tell whose it is.
    BeingCloned {
        node: String,
    },
    Foreign,
    Nothing,
}

pub(super) struct Located {
    pub node: String,
    /// Like `nodes/pve/qemu/100`.
    pub path: String,
    pub config: Config,
}

impl Proxmox {
    pub(super) async fn listing(&self) -> Result<Listing, ProviderError> {
        let mut resources = self.client.get("cluster/resources").await?;
        Ok(Listing(resources.as_array_mut().map(std::mem::take).unwrap_or_default()))
    }

    /// Unlike a listing, this needs no rights on the id.
    pub(super) async fn is_free(&self, vmid: u32) -> Result<bool, ProviderError> {
        match self.client.request(Method::GET, "cluster/nextid", &[("vmid", vmid.to_string())]).await {
            Ok(_) => Ok(true),
            Err(refusal) if refusal.status == Some(400) => Ok(false),
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// Finds a VM on whichever node has it now, and checks that it is still the one that we made.
    pub(super) async fn find(&self, vm: &Vm, listing: &Listing) -> Result<Found, ProviderError> {
        let Some(vmid) = vm.vmid else { return Ok(Found::Nothing) };
        let Some((_, entry)) = listing.guests().find(|(listed, _)| *listed == vmid) else {
            return match self.is_free(vmid).await? {
                true => Ok(Found::Nothing),
                false => Err(ProviderError::Transient(format!(
                    "VM {vmid} exists, but the token cannot see it; grant it VM.Audit there"
                ))),
            };
        };
        let Some(node) = text(&entry["node"]).filter(|_| entry["type"] == "qemu") else { return Ok(Found::Foreign) };
        let path = format!("nodes/{node}/qemu/{vmid}");
        let config = match self.client.get(&format!("{path}/config")).await {
            Ok(config) => Config::new(&config),
            // It was removed or moved since the listing.
            Err(refusal) if refusal.status == Some(500) => {
                return Err(ProviderError::Transient(ProviderError::from(refusal).to_string()));
            }
            Err(refusal) => return Err(refusal.into()),
        };
        let is_marked = config.get("description").is_some_and(|description| description.contains(&self.mark(vm)));
        Ok(match &vm.uuid {
            None if config.get("lock") == Some("clone") => Found::BeingCloned { node },
            None if is_marked => Found::Ours(Located { node, path, config }),
            Some(uuid) if config.uuid().as_ref() == Some(uuid) => {
                if !is_marked {
                    let mark = self.mark(vm);
                    return Err(ProviderError::Failed(format!(
                        "VM {vmid} has lost its mark; put the line `{mark}` back in its notes"
                    )));
                }
                Found::Ours(Located { node, path, config })
            }
            _ => Found::Foreign,
        })
    }

    pub(super) async fn is_running(&self, located: &Located) -> Result<bool, ProviderError> {
        Ok(self.client.get(&format!("{}/status/current", located.path)).await?["status"] == "running")
    }

    pub(super) async fn observe(&self, vms: &[&Vm], templates: &BTreeSet<&str>) -> Result<Survey, ProviderError> {
        self.check_permissions().await?;
        let listing = self.listing().await?;
        let mut inventory = listing.inventory();
        let lookups: Vec<_> =
            vms.iter().map(|vm| async { (vm.id.clone(), self.observe_one(vm, &listing).await) }).collect();
        let observed: BTreeMap<_, _> = stream::iter(lookups).buffer_unordered(LOOKUPS_AT_ONCE).collect().await;
        for vm in vms.iter().filter(|vm| !matches!(observed[&vm.id], Observed::Absent)) {
            vm.vmid.and_then(|vmid| inventory.strangers.remove(&vmid));
        }

        let is_shared = |storage: &str| {
            listing
                .of_type(&["storage"])
                .any(|entry| entry["storage"] == storage && number(&entry["shared"]) == Some(1))
        };
        let is_wanted = |template: &Template| {
            templates.contains(template.name.as_str()) || templates.contains(template.vmid.to_string().as_str())
        };
        for template in inventory
            .templates
            .iter_mut()
            .filter(|template| is_wanted(template) && inventory.nodes.get(&template.node) == Some(&true))
        {
            let config =
                Config::new(&self.client.get(&format!("nodes/{}/qemu/{}/config", template.node, template.vmid)).await?);
            template.disk = config.boot_disk().map(|(.., size)| size);
            template.shared = config.storages().chain(self.site.storage.clone()).all(|storage| is_shared(&storage));
        }
        if !templates.is_empty() {
            self.check_snippets(&listing)?;
        }
        Ok(Survey { vms: observed, inventory: Some(inventory) })
    }

    async fn observe_one(&self, vm: &Vm, listing: &Listing) -> Observed {
        let observe = async {
            let located = match self.find(vm, listing).await? {
                Found::Ours(located) => located,
                Found::BeingCloned { .. } | Found::Foreign | Found::Nothing => return Ok(Observed::Absent),
            };
            let pending = self.client.get(&format!("{}/pending", located.path)).await?;
            let pending = pending.as_array().into_iter().flatten().filter(|entry| entry.get("pending").is_some());
            let config = &located.config;
            Ok::<_, ProviderError>(Observed::Present(Settings {
                running: self.is_running(&located).await?,
                cores: Some(config.cores()),
                memory: Some(config.memory()),
                disk: config.boot_disk().map(|(.., size)| size),
                link: Some(config.link()),
                tags: Some(config.tags()),
                pending: pending.filter_map(|entry| text(&entry["key"])).collect(),
            }))
        };
        observe.await.unwrap_or_else(|error| Observed::Unknown(error.to_string()))
    }

    /// With no rights, Proxmox answers with empty lists, which would read as "nothing exists".
    async fn check_permissions(&self) -> Result<(), ProviderError> {
        let permissions = self.client.get("access/permissions").await?;
        let mut granted = permissions.as_object().into_iter().flatten().map(|(_, privileges)| privileges).peekable();
        let super::ApiToken { user, name, .. } = self.client.token();
        let message = if granted.peek().is_none() {
            format!(
                "the Proxmox token {user}!{name} is valid but has no privileges, as is usual with privilege separation; \
                 grant it a role as in docs/proxmox.md, or run `pveum user token modify {user} {name} --privsep 0`"
            )
        } else if granted.all(|privileges| privileges.get("VM.Audit").is_none()) {
            format!(
                "the Proxmox token {user}!{name} lacks VM.Audit, so it sees no VMs; grant it a role as in docs/proxmox.md"
            )
        } else {
            return Ok(());
        };
        Err(ProviderError::Misconfigured { setting: Setting::Token, message })
    }

    /// Proxmox would accept a wrong snippet storage, and fail only when the VM starts.
    fn check_snippets(&self, listing: &Listing) -> Result<(), ProviderError> {
        let snippets = &self.site.snippets;
        let storage = &snippets.storage;
        let content = listing
            .of_type(&["storage"])
            .filter(|entry| entry["storage"] == **storage)
            .find_map(|entry| text(&entry["content"]));
        let message = match (content, &snippets.path) {
            (Some(content), _) if !content.contains("snippets") => {
                format!(
                    "the storage {storage} does not hold snippets; run `pvesm set {storage} --content {content},snippets`"
                )
            }
            (_, SnippetPath::Directory(directory)) if !directory.is_dir() => {
                format!(
                    "the server has no directory {}; mount the storage's snippets folder there, or use `ssh:`",
                    directory.display()
                )
            }
            _ => return Ok(()),
        };
        Err(ProviderError::Misconfigured { setting: Setting::Snippets, message })
    }
}
