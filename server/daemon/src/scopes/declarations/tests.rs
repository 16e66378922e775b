use fleetd_shared::tree::MemoryTree;

use super::*;

const PUBLISHED: &str = "
fleet: {name: lab, server: 192.0.2.1}
sites:
  shared: {proxmox: {url: 'https://192.0.2.2:8006', token: !secret pve}}
  test: {proxmox: {url: 'https://192.0.2.3:8006', token: !secret pve}}
networks:
  back: {bridge: vmbr0, vlan: 20, cidr: 10.0.20.0/24}
  front: {bridge: vmbr0, vlan: 10, cidr: 10.0.10.0/24}
hosts:
  lb: {tags: [prod], ip: 10.0.20.2}
  pve-01: {}
vms:
  web: {site: shared, template: debian, network: front, ip: 10.0.10.5, tags: [prod, web]}
  stage: {site: shared, template: debian, network: back, ip: 10.0.20.5, tags: [staging, web], rollout: {pre: {states: drain, on: lb}}}
  toy: {site: test, template: debian}
";

fn load(text: &str) -> Fleet {
    let tree = MemoryTree::new(&[("fleet.yaml", text)]);
    Fleet::load(&tree).unwrap_or_else(|mistakes| panic!("{mistakes:?}"))
}

/// What is said of the published file with one replacement.
fn verdict(scope: &Scope, from: &str, to: &str) -> String {
    assert!(PUBLISHED.contains(from), "{from}");
    let (asked, published) = (load(&PUBLISHED.replacen(from, to, 1)), load(PUBLISHED));
    let standing = |id: &NodeId| match published.machines.get(id) {
        Some(machine) if scope.has(machine, None) => Standing::Inside,
        Some(_) => Standing::Outside,
        None => Standing::Unused,
    };
    let known = published
        .machines
        .keys()
        .map(|id| (id.clone(), (id.as_str() == "pve-01").then(|| [10, 0, 20, 3].into())))
        .collect();
    check(scope, &asked, &published, &known, standing).err().unwrap_or("allowed".into())
}

#[test]
fn a_scope_of_tags_changes_its_own_machines_and_uses_only_what_they_have_of_the_site() {
    let scope = Scope { tags: ["staging".into()].into(), ..Scope::default() };
    let with = |fields: &str| format!("  stage: {{{fields}, ");
    let new = |name: &str, fields: &str| format!("vms:\n  {name}: {{tags: [staging], {fields}}}");
    let usual = "site: shared, template: debian, network: back";
    for (from, to, expected) in [
        ("  stage: {", with("cores: 8, disks: {data: 10GiB}"), "allowed"),
        ("[staging, web]", "[staging, canary]".into(), "allowed"),
        ("[prod, web]", "[prod, web], cores: 8".into(), "allowed"),
        ("vms:", new("stage-2", usual), "allowed"),
        ("vms:", new("stage-2", &format!("{usual}, rollout: {{pre: {{states: drain, on: lb}}}}")), "allowed"),
        ("10.0.20.5", "10.0.20.3".into(), "gives stage another machine's address"),
        ("[prod, web]", "[staging]".into(), "puts web in the scope"),
        ("[staging, web]", "[web]".into(), "takes stage out of the scope"),
        ("[staging, web]", "[staging, prod]".into(), "gives stage the tag prod"),
        ("hosts:", "hosts:\n  db-99: {tags: [staging]}".into(), "adds the host db-99"),
        ("vms:", new("web.example", usual), "gives web.example the short name"),
        ("vms:", new("a", "site: test, template: debian"), "gives a a `site`"),
        ("vms:", new("a", "site: shared, template: web"), "gives a a `template`"),
        ("vms:", new("a", "site: shared, imported: true"), "gives a a `imported`"),
        ("vms:", new("a", "site: shared, template: debian, network: front"), "gives a a `network`"),
        ("  stage: {", with("options: {serial1: /dev/ttyS0}"), "gives stage a `options`"),
        ("  stage: {", with("users: [{name: ada, password: !secret prod}]"), "makes the secret `prod` a password"),
        (
            "lb: {tags: [prod], ip: 10.0.20.2}\n  pve-01: {}\nvms:",
            format!("lb: {{}}\n{}", new("a", &format!("{usual}, ip: 10.0.20.2"))),
            "gives a another machine's address",
        ),
        ("states: drain", "states: evil".into(), "has a hook of stage run on lb"),
        ("on: lb", "on: web".into(), "has a hook of stage run on web"),
        ("pve-01: {}", "pve-01: {is_node: pve-02}".into(), "changes `is_node` of pve-01"),
        ("server: 192.0.2.1", "server: 192.0.2.9".into(), "changes the fleet's name, domain or server"),
    ] {
        let said = verdict(&scope, from, &to);
        assert!(said.starts_with(expected), "{to}: {said}");
    }
}

#[test]
fn a_scope_of_sites_may_use_anything_there_and_nothing_elsewhere() {
    let scope = Scope { sites: ["test".into()].into(), ..Scope::default() };
    assert_eq!(verdict(&scope, "vms:", "vms:\n  a: {site: test, template: other, network: front}"), "allowed");
    assert_eq!(verdict(&scope, "toy: {site: test", "toy: {site: shared"), "takes toy out of the scope");
    assert_eq!(verdict(&scope, "web: {site: shared", "web: {site: test"), "puts web in the scope");
}
