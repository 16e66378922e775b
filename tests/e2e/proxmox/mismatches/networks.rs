//! NICs that leave the file, and what applying the SDN sets off.

use proxmox_stand_in::{Cluster, Version};

use crate::harness::site::Site;

fn site_with_own_network() -> Site {
    let site = Site::start();
    site.fleet.write("vms/net.yaml", "networks: {inner: {create: true, bridge: inner, cidr: 10.9.0.0/24}}");
    site.declare("vm-01: {profile: bare, network: inner, ip: 10.9.0.5}");
    site
}

#[test]
fn the_sdn_is_not_applied_while_that_would_activate_someone_elses_work() {
    let site = site_with_own_network();
    site.proxmox.with(|cluster| cluster.nodes.insert("pve-02".into(), true));
    let is_refused_after = |name: &str, stage: &dyn Fn(&mut Cluster)| {
        site.proxmox.with(stage);
        site.fleet.run(&["apply", "-y"]).exits(1).says(name);
        assert_eq!(site.writes(), [""; 0]);
        site.proxmox.with(|cluster| {
            cluster.commit_networks();
            cluster.staged_interfaces.clear();
        });
    };
    for (kind, name) in [("controller", "evpn1"), ("fabric", "mesh"), ("node", "mesh_pve-01")] {
        is_refused_after(name, &|cluster| cluster.stage_foreign(kind, name));
    }
    is_refused_after("pve-02", &|cluster| {
        drop(cluster.staged_interfaces.insert("pve-02".into(), "+auto vmbr7".into()))
    });
    site.fleet.apply();
    assert!(site.vm(100).running);
}

#[test]
fn a_new_network_is_waited_for_until_its_nodes_have_it() {
    for version in [Version::Pve8, Version::Pve9] {
        let site = site_with_own_network();
        site.proxmox.with(|cluster| (cluster.version, cluster.looks_while_reloading) = (version, 4));
        site.fleet.apply();
        assert!(!site.proxmox.with(|cluster| cluster.is_reloading("pve-01")));
    }
}

#[test]
fn a_network_that_fails_once_its_node_has_reloaded_is_reported() {
    let site = site_with_own_network();
    site.proxmox.with(|cluster| {
        cluster.looks_while_reloading = 2;
        cluster.failing_reloads.insert("pve-01".into(), "inner is not generated".into());
    });
    site.fleet.run(&["apply", "-y"]).exits(1).says("inner is not generated");
}

/// Makes the VM with the first declaration, and then applies the second.
fn nics_after(before: &str, after: &str) -> Vec<String> {
    let site = Site::start();
    site.fleet.write("vms/net.yaml", "networks: {back: {bridge: br1}}");
    site.declare(&format!("vm-01: {{{before}}}"));
    site.fleet.apply();
    site.declare(&format!("vm-01: {{{after}}}"));
    site.fleet.run(&["plan", "--check"]).exits(3);
    site.fleet.ok(&["apply", "-y", "--allow-destroy"]);
    site.is_quiet();
    site.vm(100).config.into_keys().filter(|key| key.starts_with("net") || key.starts_with("ipconfig")).collect()
}

#[test]
fn a_nic_that_is_removed_takes_its_address_with_it() {
    let left =
        nics_after("profile: bare, nics: [{network: back}, {network: back}]", "profile: bare, nics: [{network: back}]");
    assert_eq!(left, ["ipconfig0", "ipconfig1", "net0", "net1"]);
}

#[test]
fn the_last_further_nic_is_removed() {
    assert_eq!(nics_after("profile: bare, nics: [{network: back}]", "profile: bare"), ["ipconfig0", "net0"]);
}

#[test]
fn the_last_nic_of_a_vm_that_has_only_further_ones_is_removed() {
    let plain = "template: debian-12, agent: false";
    assert_eq!(nics_after(&format!("{plain}, nics: [{{network: back}}]"), plain), [""; 0]);
}
