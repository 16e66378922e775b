//! For any declaration and any edits of it, the plan after `apply` is empty, and a stranger's VM is never written to.

use std::time::Duration;

use proptest::collection::{btree_map, btree_set, vec};
use proptest::option::of;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use proxmox_stand_in::Version;
use serde_json::{Value, json};

use crate::harness::site::Site;

fn declaration() -> impl Strategy<Value = Value> {
    let field = |name: &'static str, values: Value| {
        of(select(values.as_array().unwrap().clone())).prop_map(move |value| (name, value.unwrap_or_default())).boxed()
    };
    let fields = vec![
        field("cores", json!([1, 2, 4])),
        field("sockets", json!([1, 2])),
        field("cpu", json!(["host", "x86-64-v2-AES"])),
        field("memory", json!(["1G", 2048, "1.5 GiB"])),
        field("balloon", json!([0, 512])),
        field(
            "disk",
            json!(["4G", 6, "6500MiB", {"size": 6, "backup": false, "cache": "writeback"}, {"bus": "virtio", "discard": false}]),
        ),
        field("firmware", json!(["bios", "uefi"])),
        field("clone", json!(["full", "linked"])),
        field("ip", json!(["dhcp", "192.0.2.9"])),
        field("ip6", json!(["auto", "2001:db8::9/64"])),
        field("vlan", json!([7, 8])),
        field("mac", json!(["02:00:00:00:00:0A"])),
        field("nics", json!([[{"network": "back"}], [{"network": "back", "vlan": 3}, {"network": "lan"}]])),
        field("mtu", json!([1400, 9000])),
        field("firewall", json!([true, false])),
        field("description", json!(["One", "Two\n\n  lines "])),
        field("tpm", json!([true, false])),
        field("pool", json!(["prod"])),
        field("start_at_boot", json!([true, false])),
        field("power", json!(["running", "stopped"])),
        field("options", json!([{"numa": true}, {"numa": false, "tablet": 0}, {"vga": "std,memory=32"}])),
        field("ignore", json!([["memory"], ["tags", "disks"], ["power", "nics"]])),
        field("users", json!([[{"name": "ops"}]])),
        btree_set(select(vec!["Web", "db", "eu-1"]), 0..3).prop_map(|tags| ("tags", json!(tags))).boxed(),
        btree_map(
            select(vec!["data", "logs"]),
            select(vec![json!("1G"), json!("1500M"), json!({"size": "1G", "bus": "virtio", "iothread": true})]),
            0..3,
        )
        .prop_map(|disks| ("disks", json!(disks)))
        .boxed(),
    ];
    fields.prop_map(|fields| {
        fields.into_iter().filter(|(_, value)| !value.is_null()).chain([("profile", json!("bare"))]).collect()
    })
}

#[test]
fn the_plan_after_any_apply_is_empty() {
    let cases = std::env::var("PROPTEST_CASES").map_or(24, |cases| cases.parse().unwrap());
    let config = Config { cases, max_shrink_iters: 0, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let sites = [Site::start(), Site::start().without_snippets()];
    for site in &sites {
        site.fleet.write("vms/back.yaml", "networks: {back: {bridge: br1}}");
        site.make_by_hand(100, "theirs");
    }
    let story = (0..2usize, select(vec![Version::Pve8, Version::Pve9]), vec((declaration(), any::<bool>()), 3));
    let outcome = runner.run(&story, |(site, version, edits)| {
        let site = &sites[site];
        site.proxmox.with(|cluster| (cluster.version, cluster.task_time) = (version, Duration::ZERO));
        for (declared, reboots) in edits {
            site.declare(&format!("vm-01: {declared}"));
            let applied = site.fleet.run(&["apply", "-y", "--allow-destroy", "--reboot"][..3 + usize::from(reboots)]);
            if applied.stderr.contains("cannot shrink") {
                continue;
            }
            applied.exits(0);
            let plan = &site.fleet.json(&["plan"])["vms"][0];
            // A running NIC's MTU is written only at a restart.
            let waits = |change: &&Value| !reboots && change["field"].as_str().unwrap().ends_with(".mtu");
            let (waiting, others): (Vec<_>, Vec<_>) = plan["changes"].as_array().unwrap().iter().partition(waits);
            prop_assert!(others.iter().all(|change| change["impact"] == "needs_rebuild"), "{plan:#}");
            prop_assert!(plan["operation"].is_null() || !waiting.is_empty(), "{plan:#}");
        }
        if site.fleet.run(&["vm", "rebuild", "-y", "vm-01"]).stderr.contains("cannot shrink") {
            site.fleet.ok(&["vm", "rebuild", "-y", "--wipe", "--allow-destroy", "vm-01"]);
        }
        // A rebuild keeps a disk that has left the files.
        let plan = &site.fleet.json(&["plan"])["vms"][0];
        prop_assert!(plan["changes"].as_array().unwrap().iter().all(|change| change["to"] == "erased"), "{plan:#}");
        site.fleet.ok(&["destroy", "-y", "vm-01"]);
        prop_assert_eq!(site.vmids(), [100]);
        prop_assert!(site.writes().iter().all(|write| !write.contains("/100")));
        Ok(())
    });
    outcome.unwrap();
}
