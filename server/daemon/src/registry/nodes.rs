//! Which machine is which node. Only a name that an operator accepted or declared makes it one: what a machine claims
//! can keep it from being rebooted, and can never have another machine's guests moved.

use std::collections::BTreeMap;

use fleetd_provision::fleet::DeclaredNode;
use fleetd_provision::providers::looks_like_node;
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::did_you_mean;
use futures_util::future::join_all;

use super::Registry;
use crate::revisions::Revision;

/// Each site's nodes, or why they are not known.
type SiteNodes = BTreeMap<String, Result<Vec<String>, String>>;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Identity {
    Ordinary,
    Node {
        site: String,
        name: String,
    },
    /// It may be a node, so it must not be rebooted.
    Unclear(Problem),
}

/// A machine that could be a node.
struct Candidate {
    id: NodeId,
    declared: Option<DeclaredNode>,
    looks_like_node: bool,
    /// Set for a VM that fleetd made. Its hypervisor reboots it, and it cannot declare `is_node`.
    is_vm: bool,
}

impl Registry {
    /// Leaves out those that are ordinary machines.
    pub async fn identify(&self, machines: &[NodeId]) -> BTreeMap<NodeId, Identity> {
        let candidate = |id: &NodeId| self.candidate(id, &self.revisions.of_or_empty(id));
        let asked: Vec<Candidate> = machines.iter().filter_map(candidate).collect();
        if asked.is_empty() {
            return BTreeMap::new();
        }
        let sites = self.site_nodes().await;
        let named = asked.into_iter().filter(|it| by_name(it, &sites) != Identity::Ordinary).collect::<Vec<_>>();
        let accepted = self.keys.accepted_ids().filter(|_| !named.is_empty());
        let all: Vec<Candidate> = accepted.filter_map(|id| candidate(&id)).collect();
        let identities = named.iter().map(|candidate| (candidate.id.clone(), identity(candidate, &all, &sites)));
        identities.filter(|(_, identity)| *identity != Identity::Ordinary).collect()
    }

    /// Whether any machine that is known or that `revision` declares is a node of the site.
    pub async fn knows_a_node_of(&self, revision: &Revision, site: &str) -> bool {
        let ids = self.known_ids(Some(revision));
        let candidates: Vec<Candidate> = ids.iter().filter_map(|id| self.candidate(id, revision)).collect();
        if candidates.is_empty() {
            return false;
        }
        let sites = [(site.into(), self.node_names(revision, site).await)].into();
        candidates.iter().any(|candidate| matches!(by_name(candidate, &sites), Identity::Node { .. }))
    }

    /// The accepted machines that are a site's nodes, by the nodes' names. They are trusted with their containers'
    /// tokens, so neither a name nor a claim is enough: each is declared with `is_node`.
    pub async fn machines_on_nodes(&self, revision: &Revision, site: &str) -> BTreeMap<String, NodeId> {
        let all: Vec<Candidate> = self.keys.accepted_ids().filter_map(|id| self.candidate(&id, revision)).collect();
        let declared: Vec<&Candidate> = all.iter().filter(|it| it.declared.is_some()).collect();
        if declared.is_empty() {
            return BTreeMap::new();
        }
        let names = join_all(revision.fleet.sites.keys().map(|site| self.node_names(revision, site))).await;
        let sites: SiteNodes = revision.fleet.sites.keys().cloned().zip(names).collect();
        let of_site = |candidate: &Candidate| match identity(candidate, &all, &sites) {
            Identity::Node { site: own, name } if own == site => Some((name, candidate.id.clone())),
            _ => None,
        };
        declared.into_iter().filter_map(of_site).collect()
    }

    fn candidate(&self, id: &NodeId, revision: &Revision) -> Option<Candidate> {
        let machine = revision.fleet.machines.get(id);
        let declared = machine.and_then(|machine| machine.is_node.clone());
        let is_vm = self.vms.get(id).is_some() || machine.is_some_and(|machine| machine.vm.is_some());
        // A scope chooses the names of its VMs, and is root on them.
        let is_made_by_scope = is_vm && revision.scope.is_some();
        let looks_like_node = !is_made_by_scope && looks_like_node(&self.claimed_grains(id));
        let could_be_node = declared != Some(DeclaredNode::No) && (!is_vm || looks_like_node);
        could_be_node.then(|| Candidate { id: id.clone(), declared, looks_like_node, is_vm })
    }

    async fn site_nodes(&self) -> SiteNodes {
        let names = self.revisions.site_names().into_iter();
        let sites: Vec<_> = names.filter_map(|site| Some((self.revisions.with_site(&site)?, site))).collect();
        let nodes = join_all(sites.iter().map(|(revision, site)| self.node_names(revision, site))).await;
        sites.into_iter().map(|(_, site)| site).zip(nodes).collect()
    }

    /// None for a site whose provider has no nodes.
    async fn node_names(&self, revision: &Revision, site: &str) -> Result<Vec<String>, String> {
        if !revision.fleet.sites[site].capabilities().evacuates_nodes {
            return Ok(Vec::new());
        }
        match self.vms.sites.provider(revision, site).map_err(|mistake| mistake.one_line())?.nodes() {
            Some(provider) => provider.node_names().await.map_err(|error| error.to_string()),
            None => Ok(Vec::new()),
        }
    }
}

/// Two machines cannot be one node. A declaration counts for more than a name.
fn identity(candidate: &Candidate, all: &[Candidate], sites: &SiteNodes) -> Identity {
    let own = by_name(candidate, sites);
    let Identity::Node { name, .. } = &own else { return own };
    let rivals = all.iter().filter(|other| other.id != candidate.id && by_name(other, sites) == own);
    let Some(rival) = rivals.max_by_key(|rival| rival.declared.is_some()) else { return own };
    match (&candidate.declared, &rival.declared) {
        (Some(_), None) => own,
        (None, Some(_)) => without_node(candidate, sites),
        _ => Identity::Unclear(
            Problem::new(format!("both it and {} could be the node {name}", rival.id))
                .next("under `hosts:`, give the one that is not `is_node: false`"),
        ),
    }
}

fn by_name(candidate: &Candidate, sites: &SiteNodes) -> Identity {
    let (only_site, wanted) = match &candidate.declared {
        Some(DeclaredNode::No) => return Identity::Ordinary,
        Some(DeclaredNode::Named { site, name }) => (site.as_ref(), name.as_str()),
        None => (None, candidate.id.host()),
    };
    let searched = sites.iter().filter(|(site, _)| only_site.is_none_or(|only| only == *site));
    let nodes = searched.flat_map(|(site, names)| names.iter().flatten().map(move |name| (site, name)));
    match Vec::from_iter(nodes.filter(|(_, name)| name.eq_ignore_ascii_case(wanted)))[..] {
        [] => without_node(candidate, sites),
        [(site, name)] => Identity::Node { site: site.clone(), name: name.clone() },
        [(first, name), (second, _), ..] => Identity::Unclear(
            Problem::new(format!("the sites {first} and {second} both have a node {name}"))
                .next(format!("under `hosts:`, give it `is_node: {{site: {first}, name: {name}}}`, or the other")),
        ),
    }
}

/// For a machine that no site has a node for.
fn without_node(candidate: &Candidate, sites: &SiteNodes) -> Identity {
    if candidate.is_vm || (candidate.declared.is_none() && !candidate.looks_like_node) {
        return Identity::Ordinary;
    }
    if let Some((site, error)) = sites.iter().find_map(|(site, names)| Some((site, names.as_ref().err()?))) {
        return Identity::Unclear(
            format!("it may be a node of the site {site}, which does not answer: {error}").into(),
        );
    }
    Identity::Unclear(match &candidate.declared {
        Some(DeclaredNode::Named { name, .. }) => Problem::new(format!("its `is_node` names {name}, which is no node"))
            .next(did_you_mean(name, sites.values().flatten().flatten())),
        _ => Problem::new("it looks like a hypervisor's node, and no site has a node of its name").next(
            "declare its site, or under `hosts:` give it `is_node: NAME`, or `is_node: false` if it has no guests to \
             look after",
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(id: &str, declared: Option<(Option<&str>, &str)>, looks_like_node: bool) -> Candidate {
        let declared =
            declared.map(|(site, name)| DeclaredNode::Named { site: site.map(String::from), name: name.into() });
        Candidate { id: id.parse().unwrap(), declared, looks_like_node, is_vm: false }
    }

    /// What the first of the machines is.
    fn told(all: &[Candidate], other_site: Result<&str, &str>) -> String {
        let other = other_site.map(|node| vec![node.into()]).map_err(String::from);
        let sites = [("pve".into(), Ok(vec!["PVE-01".into(), "pve-02".into()])), ("dmz".into(), other)].into();
        match identity(&all[0], all, &sites) {
            Identity::Ordinary => "ordinary".into(),
            Identity::Node { site, name } => format!("{site}/{name}"),
            Identity::Unclear(problem) => problem.cause,
        }
    }

    #[test]
    fn a_name_or_a_declaration_makes_a_node_and_a_claim_only_stops_a_reboot() {
        for (machine, expected) in [
            (host("pve-01.lab.example", None, false), "pve/PVE-01"),
            (host("rack-7", Some((None, "edge")), false), "dmz/edge"),
            (host("web", None, false), "ordinary"),
            (host("web", None, true), "it looks like a hypervisor's node"),
            (Candidate { is_vm: true, ..host("backup", None, true) }, "ordinary"),
            (host("rack-7", Some((Some("pve"), "edge")), false), "its `is_node` names edge, which is no node"),
        ] {
            let told = told(&[machine], Ok("edge"));
            assert!(told.starts_with(expected), "{told}");
        }
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        assert_eq!(told(&[host("pve-02", None, true)], Ok("pve-02")), "the sites dmz and pve both have a node pve-02");
        assert_eq!(told(&[host("pve-02", Some((Some("dmz"), "pve-02")), true)], Ok("pve-02")), "dmz/pve-02");

        let twins = [host("pve-02.a", None, true), host("pve-02.b", None, false)];
        assert_eq!(told(&twins, Ok("edge")), "both it and pve-02.b could be the node pve-02");
        let mut named = [host("pve-02", None, false), host("rack-7", Some((None, "pve-02")), true)];
        assert_eq!(told(&named, Ok("edge")), "ordinary");
        named.reverse();
        assert_eq!(told(&named, Ok("edge")), "pve/pve-02");
    }

    #[test]
    fn a_site_that_is_down_holds_up_only_what_may_be_its_node() {
        assert_eq!(told(&[host("web", None, false)], Err("down")), "ordinary");
        assert!(told(&[host("edge", None, true)], Err("down")).ends_with("dmz, which does not answer: down"));
    }
}
