//! A VM's HA resource, and the group or the rule that names its nodes. Only what has the VM's mark is changed.

use std::collections::BTreeSet;

use reqwest::Method;
use serde_json::Value;

use super::client::escape;
use super::config::{number, text, words};
use super::listing::Listing;
use super::{Proxmox, vmid_of};
use crate::node::GuestHa;
use crate::plan::HaStatus;
use crate::providers::ProviderError::Failed;
use crate::providers::{GuestId, Result};
use crate::vm::{GuestKind, Ha, Vm};

pub(super) const RESOURCES: &str = "cluster/ha/resources";

/// How the cluster keeps a VM's nodes. Version 9 has groups too, until all of its nodes are upgraded.
#[derive(Clone, Copy, PartialEq)]
enum Scheme {
    Groups,
    Rules,
}

impl Scheme {
    fn path(self) -> &'static str {
        if self == Self::Groups { "cluster/ha/groups" } else { "cluster/ha/rules" }
    }

    fn id_key(self) -> &'static str {
        if self == Self::Groups { "group" } else { "rule" }
    }

    fn strict_key(self) -> &'static str {
        if self == Self::Groups { "restricted" } else { "strict" }
    }
}

pub(super) struct HaConfig {
    scheme: Scheme,
    resources: Vec<Value>,
    /// The groups, or the rules of every type.
    placements: Vec<Value>,
}

/// A guest's name in HA.
pub(super) fn sid_of(kind: GuestKind, vmid: u32) -> String {
    format!("{}:{vmid}", if kind == GuestKind::Vm { "vm" } else { "ct" })
}

fn sid(vm: &Vm) -> String {
    sid_of(vm.spec.kind(), vmid_of(vm.guest_id))
}

fn has_mark(entry: &Value, mark: &str) -> bool {
    text(&entry["comment"]).is_some_and(|comment| comment.split_whitespace().any(|word| word == mark))
}

fn holds_for(rule: &Value, sid: &str) -> bool {
    words(&rule["resources"]).iter().any(|member| member == sid) && number(&rule["disable"]) != Some(1)
}

/// Without the priorities, as in `pve-01:2`.
fn nodes_of(placement: &Value) -> BTreeSet<String> {
    words(&placement["nodes"]).iter().filter_map(|node| node.split(':').next()).map(String::from).collect()
}

/// Those with the highest priority among the nodes that are online.
fn best_nodes_of(placement: &Value, listing: &Listing) -> BTreeSet<String> {
    let entries = words(&placement["nodes"]);
    let ranked = entries.iter().map(|entry| match entry.split_once(':') {
        Some((node, priority)) => (node, priority.parse().unwrap_or(0)),
        None => (entry.as_str(), 0),
    });
    let online: Vec<(&str, u32)> = ranked.filter(|(node, _)| listing.is_online(node)).collect();
    let highest = online.iter().map(|(_, priority)| *priority).max();
    online.iter().filter(|(_, priority)| Some(*priority) == highest).map(|(node, _)| node.to_string()).collect()
}

impl HaConfig {
    fn resource(&self, vm: &Vm) -> Option<&Value> {
        self.resource_of(&sid(vm))
    }

    fn resource_of(&self, sid: &str) -> Option<&Value> {
        self.resources.iter().find(|resource| resource["sid"] == sid)
    }

    /// Where HA lets any guest be, whoever set that up.
    pub fn rules_for(&self, sid: &str, listing: &Listing) -> GuestHa {
        let mut rules = GuestHa::default();
        if let Some((placement, resource)) = self.placement(sid).zip(self.resource_of(sid)) {
            let moves_back = number(&placement["nofailback"]) != Some(1) && number(&resource["failback"]) != Some(0);
            rules.allowed = (number(&placement[self.scheme.strict_key()]) == Some(1)).then(|| nodes_of(placement));
            rules.preferred = moves_back.then(|| best_nodes_of(placement, listing));
        }
        for rule in self.placements.iter().filter(|rule| rule["type"] == "resource-affinity" && holds_for(rule, sid)) {
            let others = words(&rule["resources"]).into_iter().filter(|member| member != sid);
            for vmid in others.filter_map(|member| member.split_once(':')?.1.parse::<u32>().ok()) {
                if rule["affinity"] == "positive" {
                    rules.together_with.insert(GuestId(vmid));
                } else if let Some(node) = listing.guests.get(&vmid).and_then(|guest| text(&guest["node"])) {
                    rules.apart_from.insert(GuestId(vmid), node);
                }
            }
        }
        rules
    }

    /// The one that holds for the guest, whoever made it.
    fn placement(&self, sid: &str) -> Option<&Value> {
        let group = &self.resource_of(sid)?["group"];
        self.placements.iter().find(|placement| match self.scheme {
            Scheme::Groups => placement["group"] == *group,
            Scheme::Rules => placement["type"] == "node-affinity" && holds_for(placement, sid),
        })
    }

    /// One that someone has given other VMs too is no longer this VM's alone.
    fn is_own(&self, placement: &Value, vm: &Vm, mark: &str) -> bool {
        let in_group = self.resources.iter().filter(|it| !it["group"].is_null() && it["group"] == placement["group"]);
        let mut members = in_group.filter_map(|resource| text(&resource["sid"])).chain(words(&placement["resources"]));
        has_mark(placement, mark) && members.all(|member| member == sid(vm))
    }

    /// HA moves all the VMs of such a rule when one of them moves.
    pub fn refuse_to_move_others(&self, vm: &Vm) -> Result<()> {
        match self.placements.iter().find(|rule| rule["affinity"] == "positive" && holds_for(rule, &sid(vm))) {
            Some(rule) => Err(Failed(format!(
                "the HA rule {} keeps it with other VMs, which would move too; do this in Proxmox",
                text(&rule["rule"]).unwrap_or_default()
            ))),
            None => Ok(()),
        }
    }

    /// Proxmox takes a resource that is deleted out of every rule.
    fn refuse_to_change_others_rules(&self, vm: &Vm, mark: &str) -> Result<()> {
        let names_it = |rule: &&Value| words(&rule["resources"]).contains(&sid(vm));
        let is_ours = self.resource(vm).is_some_and(|resource| has_mark(resource, mark));
        match self.placements.iter().filter(names_it).find(|rule| is_ours && !self.is_own(rule, vm, mark)) {
            Some(rule) => Err(Failed(format!(
                "it is in the HA rule {}, which is not fleetd's alone; take it out of that in Proxmox, or declare `ha` again",
                text(&rule["rule"]).unwrap_or_default()
            ))),
            None => Ok(()),
        }
    }

    /// By its mark, because an upgrade turns a group into a rule of another name.
    fn own_placement(&self, vm: &Vm, mark: &str) -> Option<(&Value, String)> {
        let placement = self.placements.iter().find(|placement| self.is_own(placement, vm, mark))?;
        Some((placement, text(&placement[self.scheme.id_key()])?))
    }

    pub fn status(&self, vm: &Vm, mark: &str) -> HaStatus {
        let Some(resource) = self.resource(vm) else { return HaStatus::Absent };
        let (placement, usual) = (self.placement(&sid(vm)), Ha::default());
        let ha = Ha {
            is_ignored: resource["state"] == "ignored",
            nodes: placement.map(nodes_of).unwrap_or_default(),
            is_strict: placement.is_some_and(|placement| number(&placement[self.scheme.strict_key()]) == Some(1)),
            max_restart: number(&resource["max_restart"]).unwrap_or(usual.max_restart),
            max_relocate: number(&resource["max_relocate"]).unwrap_or(usual.max_relocate),
        };
        match has_mark(resource, mark) {
            true if placement.is_none_or(|placement| self.is_own(placement, vm, mark)) => HaStatus::Ours(ha),
            true => HaStatus::PartlyOurs(ha),
            false => HaStatus::Theirs(ha),
        }
    }
}

impl Proxmox {
    pub(super) async fn ha_config(&self) -> Result<HaConfig> {
        let resources = self.client.get_list(RESOURCES.into()).await?;
        let (scheme, placements) = match self.client.get_list(Scheme::Groups.path().into()).await {
            Err(Failed(reason)) if reason.contains("migrated to rules") => {
                (Scheme::Rules, self.client.get_list(Scheme::Rules.path().into()).await?)
            }
            groups => (Scheme::Groups, groups?),
        };
        Ok(HaConfig { scheme, resources, placements })
    }

    pub(super) async fn set_ha(&self, vm: &mut Vm, wanted: &Ha) -> Result<()> {
        let (config, mark) = (self.ha_config().await?, self.fleet.mark(vm));
        let present = match config.status(vm, &mark) {
            HaStatus::Theirs(present) | HaStatus::PartlyOurs(present) if present == *wanted => return Ok(()),
            HaStatus::Theirs(present) | HaStatus::PartlyOurs(present) => {
                return Err(Failed(format!("someone else has set up HA for it, and that differs: {present}")));
            }
            HaStatus::Ours(present) => Some(present),
            HaStatus::Absent => None,
        };
        if present.as_ref().is_some_and(|present| present.nodes != wanted.nodes) {
            config.refuse_to_move_others(vm)?;
        }
        // A resource can name only a group that exists, and a rule only a resource that does.
        let mut group = None;
        if config.scheme == Scheme::Groups && !wanted.nodes.is_empty() {
            group = Some(self.set_placement(&config, vm, wanted).await?);
        }
        if present.as_ref() != Some(wanted) {
            self.set_resource(&config, vm, wanted, present.as_ref(), group).await?;
        }
        match config.scheme {
            _ if wanted.nodes.is_empty() => self.delete_placement(&config, vm, &mark).await,
            Scheme::Rules => self.set_placement(&config, vm, wanted).await.map(drop),
            Scheme::Groups => Ok(()),
        }
    }

    async fn set_resource(
        &self,
        config: &HaConfig,
        vm: &mut Vm,
        wanted: &Ha,
        present: Option<&Ha>,
        group: Option<String>,
    ) -> Result<()> {
        let located = self.ours(vm).await?;
        let mut parameters =
            vec![("max_restart", wanted.max_restart.to_string()), ("max_relocate", wanted.max_relocate.to_string())];
        if present.is_none_or(|present| present.is_ignored != wanted.is_ignored) {
            // Any other state than the one that it is in would switch it.
            let state = match wanted.is_ignored {
                true => "ignored",
                false if self.is_running(&located).await? => "started",
                false => "stopped",
            };
            parameters.push(("state", state.into()));
        }
        match group {
            Some(group) => parameters.push(("group", group)),
            None if config.resource(vm).is_some_and(|it| !it["group"].is_null()) => {
                parameters.push(("delete", "group".into()))
            }
            None => {}
        }
        if present.is_some() {
            return self.client.run(Method::PUT, &format!("{RESOURCES}/{}", escape(&sid(vm))), &parameters).await;
        }
        parameters.extend([("sid", sid(vm)), ("comment", self.fleet.mark(vm))]);
        self.client.run(Method::POST, RESOURCES, &parameters).await
    }

    /// Each VM has one of its own, so that no two operations ever write the same. Gives its id.
    async fn set_placement(&self, config: &HaConfig, vm: &Vm, wanted: &Ha) -> Result<String> {
        let (scheme, mark) = (config.scheme, self.fleet.mark(vm));
        let mut parameters = vec![
            ("nodes", Vec::from_iter(wanted.nodes.iter().cloned()).join(",")),
            (scheme.strict_key(), u8::from(wanted.is_strict).to_string()),
        ];
        if scheme == Scheme::Rules {
            parameters.push(("type", "node-affinity".into()));
        }
        let Some((placement, id)) = config.own_placement(vm, &mark) else {
            let id = format!("{:.13}-{}", vm.identity(), vmid_of(vm.guest_id));
            parameters.extend([(scheme.id_key(), id.clone()), ("comment", mark)]);
            parameters.extend((scheme == Scheme::Rules).then(|| ("resources", sid(vm))));
            return self.client.run(Method::POST, scheme.path(), &parameters).await.map(|()| id);
        };
        let is_disabled = number(&placement["disable"]) == Some(1);
        let is_strict = number(&placement[scheme.strict_key()]) == Some(1);
        if is_disabled || nodes_of(placement) != wanted.nodes || is_strict != wanted.is_strict {
            parameters.extend(is_disabled.then(|| ("delete", "disable".into())));
            self.client.run(Method::PUT, &format!("{}/{}", scheme.path(), escape(&id)), &parameters).await?;
        }
        Ok(id)
    }

    async fn delete_placement(&self, config: &HaConfig, vm: &Vm, mark: &str) -> Result<()> {
        let Some((_, id)) = config.own_placement(vm, mark) else { return Ok(()) };
        self.client.run(Method::DELETE, &format!("{}/{}", config.scheme.path(), escape(&id)), &[]).await
    }

    /// The VM stays as it is, running or not.
    pub(super) async fn drop_ha(&self, vm: &Vm) -> Result<()> {
        self.ha_config().await?.refuse_to_change_others_rules(vm, &self.fleet.mark(vm))?;
        self.remove_ha(vm).await
    }

    /// The VM need not exist any more.
    pub(super) async fn remove_ha(&self, vm: &Vm) -> Result<()> {
        let (config, mark) = (self.ha_config().await?, self.fleet.mark(vm));
        if config.scheme == Scheme::Rules {
            self.delete_placement(&config, vm, &mark).await?;
        }
        if config.resource(vm).is_some_and(|resource| has_mark(resource, &mark)) {
            self.client.run(Method::DELETE, &format!("{RESOURCES}/{}", escape(&sid(vm))), &[]).await?;
        }
        if config.scheme == Scheme::Groups {
            self.delete_placement(&config, vm, &mark).await?;
        }
        Ok(())
    }
}
