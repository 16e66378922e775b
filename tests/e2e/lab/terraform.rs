//! `fleetd import --terraform-state`, with real OpenTofu, which has no providers here.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use super::guides::block;
use crate::harness::{FLEETD, Ran, TestFleet, read};
use crate::importing::{fixture, site_of_the_fixtures};

const ENCRYPTED: &str = r#"
terraform {
  backend "local" {}
  encryption {
    key_provider "pbkdf2" "key" { passphrase = "planted as a passphrase" }
    method "aes_gcm" "method" { keys = key_provider.pbkdf2.key }
    state { method = method.aes_gcm.method }
  }
}
resource "terraform_data" "secret" { input = "planted" }
"#;

/// Runs a script in a folder of the fleet directory, with `tofu` and `fleetd` at hand.
pub fn shell(fleet: &TestFleet, folder: &str, script: &str) -> Ran {
    let tofu = std::env::var("FLEETD_LAB_TOFU").expect("this test runs under tests/lab/run");
    let ours = Path::new(FLEETD).parent().unwrap().display();
    let script = format!(
        "export PATH={tofu}:{ours}:$PATH TF_CLI_CONFIG_FILE=/dev/null\nmkdir -p {folder}; cd {folder}\n{script}"
    );
    Ran::of(&mut fleet.command("bash", &["-eo", "pipefail", "-c", &script]), "")
}

/// OpenTofu reads the fixture, and writes it anew as that folder's state.
pub fn push(fleet: &TestFleet, name: &str) {
    shell(fleet, name, &format!("tofu state push {}", fixture(name))).exits(0);
    assert_ne!(read(&fleet.path(&format!("fleet/{name}/terraform.tfstate"))), read(fixture(name).as_ref()));
}

fn texts(list: &Value) -> BTreeSet<String> {
    list.as_array().unwrap().iter().map(|item| item.get("address").unwrap_or(item).as_str().unwrap().into()).collect()
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn opentofu_hands_its_vms_over_and_forgets_exactly_those() {
    let site = site_of_the_fixtures();
    let fleet = &site.fleet;
    let from_the_manual =
        block("docs/terraform.md", "tofu state pull").replace("../fleet", "..").replace("import", "import -y");
    push(fleet, "telmate");
    shell(fleet, "telmate", &format!("{from_the_manual}\ntofu fmt -check; tofu validate"))
        .exits(0)
        .never_says("planted");
    assert!(read(&fleet.path("fleet/telmate/fleetd-removed.tf")).contains("from = proxmox_vm_qemu.worker\n"));

    push(fleet, "bpg");
    shell(fleet, "bpg", "tofu state pull | fleetd import --terraform-state - -y >fleetd-removed.tf").exits(1);
    site.is_quiet();
    let report = fleet.json(&["import", "--terraform-state", "bpg/terraform.tfstate"]);
    let listed = || {
        BTreeSet::from_iter(
            shell(fleet, "bpg", "tofu state list | grep -v ^data").exits(0).stdout.lines().map(String::from),
        )
    };
    let given_up = &texts(&report["adopted"]) | &texts(&report["parts"]);
    let before = listed();
    assert_eq!(before, &given_up | &texts(&report["not_taken"]));

    shell(fleet, "bpg", "tofu fmt -check; tofu validate; sed -n 's/^#   //p' fleetd-removed.tf | bash -e").exits(0);
    let by_commands = &before - &listed();
    assert!(by_commands.len() == 2 && by_commands.is_subset(&given_up), "{by_commands:?}");
    let by_blocks = forgotten_by_blocks(fleet);
    assert_eq!(by_blocks, (&given_up - &by_commands).iter().map(|address| without_provider(address)).collect());
}

/// Like `module.a["x"].terraform_data.proxmox_vm-this[0]`. That type is built in.
fn without_provider(text: &str) -> String {
    let Some((module, resource)) = text.split_once("proxmox_") else { return text.into() };
    format!("{module}terraform_data.proxmox_{}", resource.replacen('.', "-", 1))
}

/// A plan needs each resource's provider, so this is made with the same addresses and a type that has none.
fn forgotten_by_blocks(fleet: &TestFleet) -> BTreeSet<String> {
    let mut state: Value = serde_json::from_str(&read(&fleet.path("fleet/bpg/terraform.tfstate"))).unwrap();
    let resources = state["resources"].as_array_mut().unwrap();
    resources.retain(|resource| resource["mode"] == "managed");
    for resource in resources {
        resource["name"] =
            format!("{}-{}", resource["type"].as_str().unwrap(), resource["name"].as_str().unwrap()).into();
        resource["type"] = "terraform_data".into();
        resource["provider"] = r#"provider["terraform.io/builtin/terraform"]"#.into();
        for instance in resource["instances"].as_array_mut().unwrap() {
            instance["attributes"] = json!({"id": "x"});
        }
    }
    fleet.write("twin/terraform.tfstate", state.to_string());
    let blocks = read(&fleet.path("fleet/bpg/fleetd-removed.tf"));
    fleet.write("twin/fleetd-removed.tf", String::from_iter(blocks.lines().map(|line| without_provider(line) + "\n")));

    let plan =
        shell(fleet, "twin", "{ tofu plan -out=plan; tofu apply plan; } >&2; tofu show -json plan").exits(0).json();
    let changes = plan["resource_changes"].as_array().unwrap().iter();
    texts(&changes.filter(|change| change["change"]["actions"] == json!(["forget"])).cloned().collect())
}

#[test]
#[ignore = "needs root and the lab: run tests/lab/run"]
fn opentofus_other_files_are_named_for_what_they_are() {
    let fleet = TestFleet::start();
    fleet.write("own/main.tf", ENCRYPTED);
    shell(&fleet, "own", "tofu init; tofu apply -auto-approve; tofu show -json >shown.json").exits(0);
    shell(&fleet, "plain", "touch main.tf; tofu plan -out=plan; tofu show -json plan >plan.json").exits(0);
    for (file, complaint) in [
        ("own/terraform.tfstate", "is encrypted; run `tofu state pull"),
        ("own/.terraform/terraform.tfstate", "where the backend keeps the state"),
        ("own/shown.json", "`show -json`"),
        ("plain/plan.json", "`show -json`"),
        ("plain/plan", "saved plan"),
    ] {
        fleet.run(&["import", "--terraform-state", file]).exits(2).says(complaint).never_says("planted");
    }
    let pull = "tofu state pull | fleetd import --terraform-state -";
    shell(&fleet, "own", pull).exits(0).says("terraform_data.secret").never_says("planted");
    shell(&fleet, "plain", pull).exits(2).says("is empty");
}
