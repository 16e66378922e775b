//! `after:`, which says which machines go first in a rollout. Only what is declared counts, never a machine's own claim.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::closest;
use fleetd_shared::yaml::Node;
use fleetd_sls::Data;
use fleetd_sls::target::{Candidate, Target};

use crate::names;
use crate::revisions::Revision;

/// A machine's place in the order.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Rank {
    /// Higher than that of every machine that it goes after.
    pub level: usize,
    /// Whether it has an `after`, or another's names it.
    pub is_ordered: bool,
}

/// The ranks of the machines that have anything to do with an `after`.
#[derive(Default)]
pub(crate) struct Order {
    ranks: BTreeMap<NodeId, Rank>,
    /// For each `after` that matches no machine.
    pub warnings: Vec<Diagnostic>,
}

impl Order {
    /// `enrolled` are machines that a target may name though the files do not declare them.
    pub fn of(revision: &Revision, enrolled: impl FnOnce() -> BTreeSet<NodeId>) -> Result<Self, Diagnostic> {
        let declared = &revision.fleet.machines;
        let mut order = Self::default();
        if declared.values().all(|machine| machine.after.is_empty()) {
            return Ok(order);
        }
        let mut ids = enrolled();
        ids.extend(declared.keys().cloned());
        let mut walk = Walk {
            revision,
            matches: HashMap::new(),
            levels: HashMap::new(),
            after_target: HashMap::new(),
            path: Vec::new(),
        };
        for node in declared.values().flat_map(|machine| &machine.after) {
            if !walk.matches.contains_key(text_of(node)) {
                let matched = matching(revision, node, &ids)?;
                if matched.is_empty() {
                    let unmatched =
                        node.at.error(format!("no machine matches `{}`, so this orders nothing", text_of(node)));
                    let slip = |near| unmatched.clone().hint(format!("did you mean `{near}`?"));
                    revision.tree.edition().refuse(|| closest(text_of(node), usual_targets(revision)).map(slip))?;
                    order.warnings.push(unmatched.hint("use a name, a glob, or T@tag").into_warning());
                }
                walk.matches.insert(text_of(node), matched);
            }
        }
        let with_after = declared.iter().filter(|(_, machine)| !machine.after.is_empty()).map(|(id, _)| id);
        let ordered: BTreeSet<NodeId> = with_after.chain(walk.matches.values().flatten()).cloned().collect();
        for id in ordered {
            let level = walk.level_of(&id)?;
            order.ranks.insert(id, Rank { level, is_ordered: true });
        }
        Ok(order)
    }

    pub fn rank(&self, id: &NodeId) -> Rank {
        self.ranks.get(id).copied().unwrap_or_default()
    }
}

/// Each declared machine's name, and each tag.
fn usual_targets(revision: &Revision) -> BTreeSet<String> {
    let machines = &revision.fleet.machines;
    let tags = machines.values().flat_map(|machine| &machine.tags).map(|tag| format!("T@{tag}"));
    machines.keys().map(NodeId::to_string).chain(tags).collect()
}

fn text_of(node: &Node) -> &str {
    node.as_text().unwrap_or_default()
}

fn matching(revision: &Revision, node: &Node, ids: &BTreeSet<NodeId>) -> Result<Vec<NodeId>, Diagnostic> {
    let settings = &revision.fleet.settings;
    let mut target = Target::parse(text_of(node), &settings.nodegroups).map_err(|problem| node.at.explain(problem))?;
    names::resolve_target(&mut target, settings, ids).map_err(|problem| node.at.explain(problem))?;
    if target.grains().contains(&"*") {
        return Err(node
            .at
            .error("`after` does not select by pillar")
            .hint("use a name, a glob, T@tag or a declared grain"));
    }
    Ok(ids.iter().filter(|id| target.matches(&Declared { revision, id })).cloned().collect())
}

struct Declared<'a> {
    revision: &'a Revision,
    id: &'a NodeId,
}

impl Candidate for Declared<'_> {
    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn pillar(&self, _: &str) -> Option<Data> {
        None
    }

    fn grain(&self, name: &str) -> Option<Data> {
        self.revision.subject(self.id, JsonMap::new(), None).grains.get(name).map(Data::from)
    }

    fn services(&self) -> Vec<String> {
        let declared = self.revision.fleet.machines.get(self.id).into_iter().flat_map(|machine| &machine.services);
        declared.map(|service| service.name.clone()).collect()
    }
}

/// A depth-first search. What is known of a target is kept, since thousands of machines may share one.
struct Walk<'a> {
    revision: &'a Revision,
    /// By the target's text, and sorted.
    matches: HashMap<&'a str, Vec<NodeId>>,
    levels: HashMap<NodeId, usize>,
    /// The least level of a machine that goes after this target, and is not in it.
    after_target: HashMap<&'a str, usize>,
    path: Vec<NodeId>,
}

impl<'a> Walk<'a> {
    fn level_of(&mut self, id: &NodeId) -> Result<usize, Diagnostic> {
        if let Some(level) = self.levels.get(id) {
            return Ok(*level);
        }
        self.path.push(id.clone());
        let mut level = 0;
        for node in self.revision.fleet.machines.get(id).into_iter().flat_map(|machine| &machine.after) {
            level = level.max(self.level_after(id, node)?);
        }
        self.path.pop();
        self.levels.insert(id.clone(), level);
        Ok(level)
    }

    fn level_after(&mut self, id: &NodeId, node: &'a Node) -> Result<usize, Diagnostic> {
        let text = text_of(node);
        let names_itself = self.matches[text].binary_search(id).is_ok();
        if let Some(level) = self.after_target.get(text).filter(|_| !names_itself) {
            return Ok(*level);
        }
        let mut level = 0;
        for earlier in self.matches[text].clone().iter().filter(|earlier| *earlier != id) {
            if let Some(start) = self.path.iter().position(|waiting| waiting == earlier) {
                let cycle: Vec<&str> = self.path[start..].iter().chain([earlier]).map(NodeId::as_str).collect();
                let error = node.at.error(format!("`after` makes a cycle: {}", cycle.join(" after ")));
                return Err(error.hint("narrow this target, or remove one `after`"));
            }
            level = level.max(self.level_of(earlier)? + 1);
        }
        if !names_itself {
            self.after_target.insert(text, level);
        }
        Ok(level)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use fleetd_shared::tree::MemoryTree;

    use super::*;

    fn order(hosts: &str) -> Result<Order, Diagnostic> {
        let file = format!("hosts: {{{hosts}}}");
        let revision = Revision::load(Arc::new(MemoryTree::new(&[("fleet.yaml", &file)])), None).unwrap();
        Order::of(&revision, BTreeSet::new)
    }

    #[test]
    fn levels_follow_the_longest_chain_and_a_machine_does_not_wait_for_itself() {
        let order =
            order("db: {tags: [db]}, app: {after: T@db}, lb: {after: '*'}, web: {after: [app, db, nosuch]}").unwrap();
        assert_eq!(["db", "app", "web", "lb"].map(|id| order.rank(&id.parse().unwrap()).level), [0, 1, 2, 3]);
        assert!(order.warnings[0].message.contains("`nosuch`"));
    }

    #[test]
    fn a_cycle_is_named() {
        let error = order("a: {after: b}, b: {after: c}, c: {after: b}").err().unwrap();
        assert_eq!(error.message, "`after` makes a cycle: b after c after b");
    }
}
