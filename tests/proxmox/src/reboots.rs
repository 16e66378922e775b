//! What a node does with its guests when it goes down, and when it comes up.

use crate::{StandIn, power};

impl StandIn {
    /// The node shuts down the guests that still run, and then leaves the cluster. They come after `down NODE` in
    /// `Cluster::events`.
    pub fn take_node_down(&self, node: &str) {
        self.with(|cluster| cluster.events.push(format!("down {node}")));
        self.switch_guests(node, false);
        self.with(|cluster| cluster.nodes.insert(node.into(), false));
    }

    /// It starts the guests that have `onboot`, and HA starts its own.
    pub fn bring_node_up(&self, node: &str) {
        self.with(|cluster| cluster.events.push(format!("up {node}")));
        self.switch_guests(node, true);
        self.with(|cluster| cluster.nodes.insert(node.into(), true));
    }

    fn switch_guests(&self, node: &str, is_on: bool) {
        let due: Vec<u32> = self.with(|cluster| {
            let here = cluster.guests().filter(|(_, guest)| guest.node == node && guest.running != is_on);
            let due = here.filter(|(vmid, guest)| match cluster.ha.manages(*vmid) {
                _ if !is_on => true,
                true => cluster.ha.state(*vmid) == Some("started"),
                false => guest.is("onboot"),
            });
            due.map(|(vmid, _)| vmid).collect()
        });
        for vmid in due {
            // One guest's failure does not hold up the node.
            let _ = match is_on {
                true => power::power_on(&self.shared, vmid),
                false => power::power_off(&self.shared, vmid, true),
            };
        }
    }
}
