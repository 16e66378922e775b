//! Only an admin lets a container reach into its node. With a bind mount or as a privileged one, it may be root there.

use std::collections::BTreeMap;

use fleetd_provision::fleet::Fleet;
use fleetd_shared::names::NodeId;

/// What `asked` gives a container that no container in the same place has in `approved`, with that container's name.
/// The name does not count, since whoever may change one container may change any.
pub(super) fn all_new<'a>(asked: &'a Fleet, approved: &Fleet) -> Vec<(&'a NodeId, String)> {
    let approved = grants(approved);
    let new = grants(asked).into_iter().filter(|(grant, _)| !approved.contains_key(grant));
    new.map(|((.., access), id)| (id, access)).collect()
}

/// A site, the declared node, whether the container is privileged, and what it has there.
type Grant = (String, Option<String>, bool, String);

fn grants(fleet: &Fleet) -> BTreeMap<Grant, &NodeId> {
    let mut grants = BTreeMap::new();
    for (id, spec) in fleet.machines.iter().filter_map(|(id, machine)| Some((id, &machine.vm.as_ref()?.spec))) {
        let Some(container) = &spec.container else { continue };
        for access in container.access_to_node() {
            grants.insert((spec.site.clone(), spec.node.clone(), container.is_privileged, access), id);
        }
    }
    grants
}
