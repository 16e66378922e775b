use fleetd_shared::tree::MemoryTree;
use fleetd_shared::units::{GIB, Size};

use super::*;
use crate::fleet::{FLEET_FILE, Fleet};

fn declare(fields: &str) -> DeclaredVm {
    let text = format!(
        "fleet: {{server: s}}\nsites: {{pve: {{proxmox: {{url: p, token: !secret t, snippets: {{storage: l, dir: /d}}}}}}}}\n\
         networks: {{lan: {{bridge: br, cidr: 192.0.2.0/24, gateway: 192.0.2.1, pool: 192.0.2.0-192.0.2.3}}}}\n\
         profiles: {{p: {{template: t, network: lan}}}}\nvms: {{a: {{profile: p, {fields}}}}}"
    );
    Fleet::load(&MemoryTree::new(&[(FLEET_FILE, &text)])).unwrap().machines["a"].vm.clone().unwrap()
}

fn survey(observed: Observed) -> Survey {
    let template = Template {
        name: "t".into(),
        guest_id: serde_json::from_str("9000").unwrap(),
        node: "n1".into(),
        disk: Some(Size(3 * GIB)),
        ..Template::default()
    };
    let nodes = ["n1", "n2"].map(|node| (node.into(), Some(Size(GIB)))).into();
    let unmanaged =
        vec![UnmanagedGuest { guest_id: serde_json::from_str("100").unwrap(), ..UnmanagedGuest::default() }];
    let inventory = Inventory { nodes, templates: vec![template], unmanaged, ..Inventory::default() };
    Survey { vms: [(id(), observed)].into(), inventory: Some(inventory) }
}

fn id() -> NodeId {
    "a".parse().unwrap()
}

fn create(fields: &str) -> Result<VmPlan, Diagnostic> {
    Planner::new(&survey(Observed::Absent), &PlanOptions::default(), HashSet::new()).plan(&id(), &declare(fields), None)
}

/// The plan for a VM that was created with `before` and is now declared with `after`.
fn edit(before: &str, after: &str, observed: Observed) -> Result<VmPlan, Diagnostic> {
    let vm = Vm::new(id(), create(before).unwrap().spec.unwrap());
    Planner::new(&survey(observed), &PlanOptions::default(), HashSet::new()).plan(
        &id(),
        &declare(after),
        Some(Applied { vm: &vm, unfinished: None }),
    )
}

fn running() -> Observed {
    let tags = Some(["by-hand".into(), "web".into()].into());
    Observed::Present(Box::new(Settings {
        running: true,
        cores: Some(2),
        disk: Some(Size(8 * GIB)),
        tags,
        ..Settings::default()
    }))
}

fn summary(plan: &VmPlan) -> Vec<(&str, &str, Impact)> {
    plan.changes.iter().map(|change| (change.field.as_str(), change.to.as_str(), change.impact)).collect()
}

#[test]
fn a_pool_hands_out_free_addresses_until_it_is_empty() {
    let survey = survey(Observed::Absent);
    let options = PlanOptions::default();
    let mut planner = Planner::new(&survey, &options, [[192, 0, 2, 2].into()].into());
    let first = planner.plan(&id(), &declare(""), None).unwrap();
    assert_eq!(first.spec.unwrap().address(), Some([192, 0, 2, 3].into()));
    assert!(planner.plan(&id(), &declare(""), None).unwrap_err().message.contains("no address left"));
}

#[test]
fn what_cannot_be_created_is_refused_in_the_plan() {
    for (fields, message) in [
        ("template: tt", "no template `tt`"),
        ("node: n3", "no node `n3`"),
        ("node: n2", "local storage of n1"),
        ("disk: 2G", "less than the template's 3 GiB"),
        ("vmid: 100", "is taken"),
    ] {
        assert!(create(fields).unwrap_err().message.contains(message), "{fields}");
    }
}

#[test]
fn only_declared_fields_are_compared() {
    let plan = edit("tags: [web], disk: 7G", "tags: [WEB], disk: 7G", running()).unwrap();
    assert_eq!((plan.operation, summary(&plan)), (None, vec![]));
}

#[test]
fn each_change_is_labelled_and_a_rebuild_is_never_planned() {
    let plan = edit("tags: [web]", "cores: 4, disk: 9G, tags: [db]", running()).unwrap();
    let expected = vec![
        ("cores", "4", Impact::NeedsReboot),
        ("tags", "by-hand, db", Impact::Live),
        ("disk", "9 GiB", Impact::Live),
    ];
    assert_eq!((plan.operation, summary(&plan)), (Some(Operation::Update), expected));
    let plan = edit("", "ip: 192.0.2.9", running()).unwrap();
    assert_eq!((plan.operation, summary(&plan)), (None, vec![("ip", "192.0.2.9/24", Impact::NeedsRebuild)]));
    assert!(edit("disk: 8G", "disk: 4G", running()).unwrap_err().message.contains("cannot shrink"));
}

#[test]
fn unknown_plans_nothing_and_absent_is_created_again() {
    let plan = edit("", "cores: 4", Observed::Unknown("offline".into())).unwrap();
    assert_eq!((plan.operation, plan.unknown), (None, true));
    assert_eq!(edit("", "", Observed::Absent).unwrap().operation, Some(Operation::Rebuild));
}
