//! `fleetd doctor` for Proxmox. It stops at a failure that would only make the later checks fail too.

use std::collections::BTreeSet;

use fleetd_shared::digest::Digest;
use fleetd_shared::secret::Secret;
use fleetd_shared::text::did_you_mean;

use super::client::{Client, Roots};
use super::config::text;
use super::observe::Listing;
use super::settings::SnippetPath;
use super::{Login, Proxmox};
use crate::providers::{Finding, OwnNetwork, ProviderError, Result, Setting, SiteReport};
use crate::vm::VmSpec;

const BASIC: &str = "VM.Audit VM.Clone VM.Allocate VM.PowerMgmt VM.Config.CPU VM.Config.Memory VM.Config.Disk VM.Config.CDROM \
                     VM.Config.Network VM.Config.HWType VM.Config.Options VM.Config.Cloudinit Datastore.Audit \
                     Datastore.AllocateSpace SDN.Use Sys.Audit";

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

    /// Each group of privileges, with what it is for and whether the fleet file needs it.
    fn needs(
        &self,
        version: &str,
        vms: &[&VmSpec],
        networks: &[OwnNetwork],
    ) -> [(&'static str, &'static str, bool); 6] {
        let has_images = vms.iter().any(|vm| vm.image.is_some() || vm.installer.is_some());
        let guest_agent = if version.starts_with(['7', '8']) {
            "VM.Monitor"
        } else {
            "VM.GuestAgent.Audit VM.GuestAgent.Unrestricted"
        };
        [
            (BASIC, "VMs", true),
            (
                "Datastore.AllocateTemplate Datastore.Allocate",
                "uploading and deleting ISOs and images",
                has_images || self.site.snippets.is_none(),
            ),
            ("Sys.AccessNetwork", "downloading images", has_images),
            ("Pool.Audit Pool.Allocate", "`pool`", vms.iter().any(|vm| vm.pool.is_some())),
            ("SDN.Audit SDN.Allocate", "creating networks", !networks.is_empty()),
            (guest_agent, "guests' own addresses, and `import --agent`", false),
        ]
    }

    async fn look_around(
        &self,
        version: &str,
        vms: &[&VmSpec],
        networks: &[OwnNetwork],
        seen: &mut SiteReport,
    ) -> Result<()> {
        let (needs, login) = (self.needs(version, vms, networks), &self.client.login);
        let held = match self.privileges().await {
            Ok(held) => held,
            Err(ProviderError::Misconfigured { problem, .. }) => {
                let all: Vec<&str> =
                    needs.iter().filter(|(.., is_needed)| *is_needed).map(|(privileges, ..)| *privileges).collect();
                seen.findings.push(Finding {
                    fix: Some(login.grant("Fleetd", &all.join(" "))),
                    ..Finding::explained("privileges", problem)
                });
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        let before = seen.findings.len();
        for (number, (privileges, purpose, is_needed)) in needs.into_iter().enumerate() {
            let is_optional = number == needs.len() - 1;
            for privilege in
                privileges.split(' ').filter(|privilege| !held.contains(*privilege) && (is_needed || is_optional))
            {
                let finding = if is_needed { Finding::failed } else { Finding::warning };
                seen.findings.push(finding(
                    "privileges",
                    format!("{privilege} is missing, which is for {purpose}"),
                    login.grant(&format!("Fleetd.{privilege}"), privilege),
                ));
            }
        }
        seen.findings.extend(
            (seen.findings.len() == before).then(|| Finding::ok("privileges", "all that the fleet file needs")),
        );

        let listing = self.listing().await?;
        let inventory = self.inventory(&listing, &vms.iter().filter_map(|vm| vm.template.as_deref()).collect()).await?;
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
        seen.templates =
            Vec::from_iter(inventory.templates.iter().map(|template| template.name.clone()).collect::<BTreeSet<_>>());
        for (name, is_built) in
            vms.iter().filter_map(|vm| Some((vm.template.as_ref()?, vm.image.is_some()))).collect::<BTreeSet<_>>()
        {
            seen.findings.push(match seen.nodes.iter().any(|node| inventory.template(name, node).is_some()) {
                true => Finding::ok("template", name),
                false if is_built => Finding::ok("template", format!("{name}, which `apply` builds")),
                false => Finding::failed(
                    "template",
                    format!("there is no template {name}"),
                    format!(
                        "declare its image under `templates:`, or name another: {}",
                        did_you_mean(name, &seen.templates)
                    ),
                ),
            });
        }
        Ok(())
    }

    async fn check_storages(&self, listing: &Listing, vms: &[&VmSpec], seen: &mut SiteReport) {
        let names: BTreeSet<String> = listing.of_type("storage").filter_map(|entry| text(&entry["storage"])).collect();
        seen.storages = names.iter().filter(|name| listing.lacks_content(name, "images").is_none()).cloned().collect();
        let (site, iso) = (&self.site, &self.site.iso_storage);
        let for_disks =
            vms.iter().flat_map(|vm| vm.disks.values()).filter_map(|disk| disk.storage.as_ref()).chain(&site.storage);
        let mut needs: BTreeSet<(&String, &str)> = for_disks.map(|storage| (storage, "images")).collect();
        needs.insert(site.snippets.as_ref().map_or((iso, "iso"), |snippets| (&snippets.storage, "snippets")));
        needs.extend(vms.iter().filter_map(|vm| {
            vm.image.as_ref().map(|_| (iso, "import")).or(vm.installer.as_ref().map(|_| (iso, "iso")))
        }));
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
