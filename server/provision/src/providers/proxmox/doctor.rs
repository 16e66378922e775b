//! `fleetd doctor` for Proxmox. It stops at a failure that would only make the later checks fail too.

use std::collections::{BTreeMap, BTreeSet};

use fleetd_shared::digest::Digest;
use fleetd_shared::secret::Secret;
use fleetd_shared::text::did_you_mean;

use super::client::{Client, Roots};
use super::config::text;
use super::listing::{Listing, content_of_disks};
use super::privileges::Context;
use super::settings::SnippetPath;
use super::{Login, Proxmox, options};
use crate::plan::Inventory;
use crate::providers::{Finding, OwnNetwork, ProviderError, Result, Setting, SiteReport, StepInput, templates_of};
use crate::vm::{GuestKind, Image, VmSpec};

impl Proxmox {
    pub(super) async fn diagnose(&self, vms: &[&VmSpec], networks: &[OwnNetwork]) -> SiteReport {
        let mut seen = SiteReport::default();
        let version = match self.client.get("version").await.map_err(ProviderError::from) {
            Ok(answer) => text(&answer["version"]).unwrap_or_default(),
            Err(error) => {
                seen.fingerprint =
                    if error.to_string().contains("not trusted") { self.shown_fingerprint().await } else { None };
                seen.findings.push(match (&seen.fingerprint, error) {
                    (Some(shown), _) => Finding::failed(
                        "certificate",
                        "it is not trusted",
                        format!("if `pvenode cert info` on the node shows the same, write: fingerprint: \"{shown}\""),
                    ),
                    (_, ProviderError::Misconfigured { setting: Setting::Credential, problem }) => {
                        Finding::explained("login", problem)
                    }
                    (_, error) => Finding::of_error("connection", error),
                });
                return seen;
            }
        };
        seen.findings.push(Finding::ok("connection", format!("Proxmox VE {version}, with a trusted certificate")));
        seen.findings.push(Finding::ok("login", self.client.login.described()));
        if let Err(error) = self.look_around(&version, vms, networks, &mut seen).await {
            seen.findings.push(Finding::of_error("API", error));
        }
        seen
    }

    /// The handshake is made to fail, so nothing is sent to a host that is not trusted.
    async fn shown_fingerprint(&self) -> Option<String> {
        let nobody = Login::Password { user: String::new(), password: Secret::new("") };
        let refusal = Client::new(self.site.url.clone(), nobody, Roots::Pinned(Digest::of("")))
            .ok()?
            .get("version")
            .await
            .err()?;
        let digits = refusal.error.to_string().split_once("fingerprint is ")?.1.get(..64)?.to_uppercase();
        Some(digits.as_bytes().chunks(2).map(String::from_utf8_lossy).collect::<Vec<_>>().join(":"))
    }

    async fn look_around(
        &self,
        version: &str,
        vms: &[&VmSpec],
        networks: &[OwnNetwork],
        seen: &mut SiteReport,
    ) -> Result<()> {
        let needs = |inventory: &Inventory| Context { site: &self.site, version, networks, inventory }.needs(vms);
        let held = match self.privileges().await {
            Ok(held) => held,
            Err(ProviderError::Misconfigured { problem, .. }) => {
                let required = needs(&Inventory::default()).into_iter().filter(|need| need.is_required);
                let all = Vec::from_iter(required.map(|need| need.privilege).collect::<BTreeSet<_>>());
                let fix = self.client.login.grant("Fleetd", &all.join(" "), "/");
                seen.findings.push(Finding { fix: Some(fix), ..Finding::explained("privileges", problem) });
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        let listing = self.listing().await?;
        let mut inventory = self.inventory(&listing, &templates_of(vms)).await?;
        self.add_for_containers(&mut inventory, &listing, vms).await;
        let missing = self.missing_privileges(needs(&inventory)).await?;
        seen.findings.extend(missing.is_empty().then(|| Finding::ok("privileges", "all that the fleet file needs")));
        seen.findings.extend(missing);
        self.check_options(vms, seen);
        self.add_pools_and_mappings(&mut inventory, vms, held.contains("Pool.Audit")).await?;
        check_pools_and_mappings(&inventory, vms, seen);

        for (node, free) in &inventory.nodes {
            seen.findings.push(free.map_or_else(
                || {
                    Finding::warning(
                        "node",
                        format!("{node} is offline"),
                        "its VMs are left as they are until it is back",
                    )
                },
                |_| Finding::ok("node", node),
            ));
            seen.nodes.extend(free.map(|_| node.clone()));
        }
        self.check_storages(&listing, vms, seen).await;
        self.check_bridges(vms, networks, seen).await?;
        if vms.iter().any(|vm| vm.container.is_some()) {
            self.check_ssh(&listing, seen).await;
        }
        let names = |kind| {
            let of_kind = inventory.templates.iter().filter(move |template| template.kind == kind);
            BTreeSet::from_iter(of_kind.map(|template| template.name.clone()))
        };
        seen.templates = Vec::from_iter(names(GuestKind::Vm));
        let named = vms.iter().filter(|vm| !(vm.imported && vm.container.is_some()));
        let named = named.filter_map(|vm| Some(((vm.template.as_ref()?, vm.kind()), vm)));
        for ((name, kind), vm) in named.collect::<BTreeMap<_, _>>() {
            seen.findings.push(match seen.nodes.iter().any(|node| inventory.template_for(vm, node).is_some()) {
                true => Finding::ok("template", name),
                false if vm.image.is_some() => Finding::ok("template", format!("{name}, which `apply` builds")),
                false => Finding::failed(
                    "template",
                    format!("there is no template {name}"),
                    format!(
                        "declare its image under `templates:`, or name another: {}",
                        did_you_mean(name, names(kind))
                    ),
                ),
            });
        }
        Ok(())
    }

    async fn check_ssh(&self, listing: &Listing, seen: &mut SiteReport) {
        if self.site.ssh.is_some() && self.ssh_login(listing).is_none() {
            let cause = "it names a host, and in a cluster containers need a way to every node";
            return seen.findings.push(Finding::warning("ssh", cause, "write `ssh: root` in the site's settings"));
        }
        for node in seen.nodes.iter().filter(|_| self.site.ssh.is_some()) {
            let try_it = async {
                match self.shell_on(node, &StepInput::default()).await? {
                    Some(shell) => shell.run("command -v pct >/dev/null || fail 'there is no pct'", "").await.map(Some),
                    None => Ok(None),
                }
            };
            seen.findings.push(match try_it.await {
                Ok(Some(ended)) if ended.code != 0 => {
                    let fix = "log in to the node itself, as root or as a user whom sudo asks no password";
                    Finding::failed("ssh", format!("on {node}: {}", ended.reason()), fix)
                }
                Ok(_) => Finding::ok("ssh", format!("it reaches root on {node}")),
                Err(error) => Finding::of_error("ssh", error),
            });
        }
    }

    fn check_options(&self, vms: &[&VmSpec], seen: &mut SiteReport) {
        let options = vms
            .iter()
            .filter(|vm| vm.container.is_none())
            .flat_map(|vm| &vm.options)
            .filter(|_| !self.client.login.is_root());
        let for_root: BTreeSet<&String> =
            options.filter(|(key, value)| options::is_for_root(key, value)).map(|(key, _)| key).collect();
        for key in for_root {
            seen.findings.push(Finding::failed(
                "options",
                format!("only root can set `{key}`, and no token can"),
                "set it in the template or with `qm set`, and take it out of `options`; for a device, use `pci` or `usb`",
            ));
        }
    }

    async fn check_storages(&self, listing: &Listing, vms: &[&VmSpec], seen: &mut SiteReport) {
        let names: BTreeSet<String> = listing.storages().into_keys().collect();
        seen.storages = names.iter().filter(|name| listing.lacks_content(name, "images").is_none()).cloned().collect();
        let (site, iso) = (&self.site, &self.site.iso_storage);
        let mut needs: BTreeSet<(&String, &str)> = BTreeSet::new();
        if vms.is_empty() || vms.iter().any(|vm| vm.container.is_none()) {
            needs.extend(site.storage.iter().map(|storage| (storage, "images")));
            needs.insert(site.snippets.as_ref().map_or((iso, "iso"), |snippets| (&snippets.storage, "snippets")));
        }
        for vm in vms {
            let is_fetched = |image: &&Image| image.volume.is_none();
            let options = vm.disks.values().map(|disk| &disk.options).chain([&vm.boot_disk]);
            let usual = site.storage.as_ref().filter(|_| !vm.imported);
            let storages = options.filter_map(|options| options.storage.as_ref().or(usual));
            needs.extend(storages.map(|storage| (storage, content_of_disks(vm.kind()))));
            match vm.kind() {
                GuestKind::Vm => needs.extend(vm.image.iter().filter(is_fetched).map(|_| (iso, "import"))),
                GuestKind::Container => needs.extend((!vm.imported).then_some((iso, "vztmpl"))),
            }
            needs.extend(vm.installer.iter().chain(&vm.cdrom).filter(is_fetched).map(|_| (iso, "iso")));
            needs.extend(vm.backups.values().map(|job| (&job.storage, "backup")));
        }
        for (storage, kind) in needs {
            seen.findings.push(match listing.lacks_content(storage, kind) {
                _ if !names.contains(storage) => {
                    Finding::failed("storage", format!("there is no storage {storage}"), did_you_mean(storage, &names))
                }
                Some(problem) => Finding::explained("storage", problem),
                None => Finding::ok("storage", format!("{storage} holds `{kind}`")),
            });
        }
        let Some(snippets) = &site.snippets else { return };
        for node in &seen.nodes {
            // Removing a file that is not there tries the way in, and changes nothing.
            let reached = match &snippets.path {
                SnippetPath::Directory(_) => self.check_seed_storage(listing),
                SnippetPath::Ssh { .. } => self.put_snippet(snippets, node, "fleetd-doctor", None).await,
            };
            seen.findings.push(reached.map_or_else(
                |error| Finding::of_error("snippets", error),
                |()| Finding::ok("snippets", format!("they can reach {node}")),
            ));
        }
    }

    async fn check_bridges(&self, vms: &[&VmSpec], networks: &[OwnNetwork], seen: &mut SiteReport) -> Result<()> {
        for node in &seen.nodes {
            let listed = self.client.get_list(format!("nodes/{node}/network?type=any_bridge")).await?;
            let names: BTreeSet<String> = listed.iter().filter_map(|bridge| text(&bridge["iface"])).collect();
            let there = vms.iter().filter(|vm| vm.node.as_ref().is_none_or(|only| only == node));
            for bridge in there.flat_map(|vm| &vm.nics).map(|nic| &nic.link.bridge).collect::<BTreeSet<_>>() {
                seen.findings.push(
                    match names.contains(bridge) || networks.iter().any(|network| network.bridge == *bridge) {
                        true => Finding::ok("bridge", format!("{bridge} on {node}")),
                        false => Finding::failed(
                            "bridge",
                            format!("{node} has no bridge {bridge} that fleetd may use"),
                            did_you_mean(bridge, &names),
                        ),
                    },
                );
            }
            if seen.bridges.is_empty() {
                let described = |bridge: &serde_json::Value| {
                    Some((
                        text(&bridge["iface"])?,
                        text(&bridge["cidr"]).and_then(|cidr| cidr.parse().ok()),
                        text(&bridge["gateway"]).and_then(|ip| ip.parse().ok()),
                    ))
                };
                seen.bridges = listed.iter().filter_map(described).collect();
            }
        }
        Ok(())
    }
}

fn check_pools_and_mappings(inventory: &Inventory, vms: &[&VmSpec], seen: &mut SiteReport) {
    let mut check = |kind: &str, wanted: BTreeSet<&String>, known: Option<Vec<&String>>, way: &str| {
        for (name, known) in wanted.into_iter().filter_map(|name| Some((name, known.as_ref()?))) {
            seen.findings.push(match known.contains(&name) {
                true => Finding::ok(kind, name),
                false => Finding::failed(
                    kind,
                    format!("there is no {kind} {name} that fleetd can see"),
                    format!("{way}, or name another: {}", did_you_mean(name, known.iter().copied())),
                ),
            });
        }
    };
    let (pools, add) = (inventory.pools.as_ref().map(Vec::from_iter), "add it under Datacenter > Resource Mappings");
    check("pool", vms.iter().flat_map(|vm| &vm.pool).collect(), pools, "list it under the site's `pools`");
    let pci = inventory.pci_mappings.as_ref().map(|known| known.keys().collect());
    check("PCI mapping", vms.iter().flat_map(|vm| vm.pci.keys()).collect(), pci, add);
    let usb = inventory.usb_mappings.as_ref().map(|known| known.keys().collect());
    check("USB mapping", vms.iter().flat_map(|vm| &vm.usb).collect(), usb, add);
}
