//! Reads a state. It holds passwords and keys, so no error here quotes any of it.

use fleetd_provision::providers::terraform::Object;
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::text;
use serde_json::Value;

use super::address::Address;

/// OpenTofu has written no other, and Terraform since 0.12.
const VERSION: u64 = 4;
const PULL: &str = "run `tofu state pull | fleetd import --terraform-state -`, or the same with `terraform`";
const ZIP_SIGNATURE: &[u8] = b"PK\x03\x04";

/// One instance of a managed resource.
pub struct Instance {
    pub address: Address,
    pub object: Object,
    /// Its creation failed, and the next apply replaces it.
    pub is_tainted: bool,
    /// It has been replaced, and the next apply destroys it. It has the address of its successor.
    pub is_deposed: bool,
    /// Its description was made from a sensitive value.
    pub has_secret_notes: bool,
}

/// A problem's cause goes after the file's name.
pub fn read(bytes: &[u8]) -> Result<Vec<Instance>, Problem> {
    let state = parse(bytes)?;
    check_kind(&state)?;
    let resources = list(&state["resources"]).ok_or_else(|| damaged("`resources` is not a list"))?;
    let mut all = Vec::new();
    for (resource, number) in resources.iter().zip(1..) {
        all.extend(instances(resource).ok_or_else(|| damaged(&format!("entry {number} of `resources` is malformed")))?);
    }
    Ok(all)
}

fn parse(bytes: &[u8]) -> Result<Value, Problem> {
    if bytes.starts_with(ZIP_SIGNATURE) {
        return Err(Problem::new("is a saved plan or an archive, not a state").next(PULL));
    }
    let text = text::decode(bytes).map_err(|line| {
        Problem::new(format!("is not UTF-8 text at line {line}; it may be encrypted, compressed or damaged")).next(PULL)
    })?;
    if text.trim().is_empty() {
        return Err(Problem::new("is empty").next(format!("in the folder and workspace that made the VMs, {PULL}")));
    }
    if !text.trim_start().starts_with('{') {
        return Err(Problem::new("is not a state, which is JSON and starts with `{`").next(PULL));
    }
    serde_json::from_str(&text).map_err(|error| match error.is_eof() {
        true => damaged(&format!("it is cut off at line {}", error.line())),
        false => damaged(&format!("it is not valid JSON at line {}, column {}", error.line(), error.column())),
    })
}

/// Terraform has several other files that are JSON too.
fn check_kind(state: &Value) -> Result<(), Problem> {
    let has = |key: &str| state.get(key).is_some();
    let (cause, next_step) = match state["version"].as_u64() {
        _ if has("encrypted_data") => (
            "is encrypted".to_owned(),
            "run `tofu state pull | fleetd import --terraform-state -` where OpenTofu has the key, which decrypts it",
        ),
        _ if has("sops") => ("is encrypted with SOPS".into(), "pipe it from `sops decrypt` to `--terraform-state -`"),
        _ if has("format_version") => ("is the output of `show -json`, not a state".into(), PULL),
        _ if has("backend") => {
            ("only says where the backend keeps the state, as the file in .terraform does".into(), PULL)
        }
        Some(VERSION) => return Ok(()),
        Some(older @ 1..VERSION) => (
            format!("is a state of version {older}, and fleetd reads version {VERSION}"),
            "run `terraform refresh` with Terraform 0.12 or 0.13, which upgrades it",
        ),
        Some(newer @ VERSION..100) => (
            format!("is a state of version {newer}, and fleetd reads version {VERSION}"),
            "upgrade fleetd, or import the VMs by their names",
        ),
        _ => ("is not a state, because it has no `version` that a state has".into(), PULL),
    };
    Err(Problem::new(cause).next(next_step))
}

fn damaged(how: &str) -> Problem {
    Problem::new(format!("is damaged: {how}")).next("pull it again, or use the copy that ends in .backup")
}

/// Terraform reads a missing list as an empty one.
fn list(value: &Value) -> Option<&[Value]> {
    if value.is_null() { Some(&[]) } else { value.as_array().map(Vec::as_slice) }
}

/// A data source has none, because Terraform only looks at it.
fn instances(resource: &Value) -> Option<Vec<Instance>> {
    match resource["mode"].as_str()? {
        "managed" => {}
        "data" | "ephemeral" => return Some(Vec::new()),
        _ => return None,
    }
    let module = if resource["module"].is_null() { "" } else { resource["module"].as_str()? };
    let (resource_type, name) = (resource["type"].as_str()?, resource["name"].as_str()?);
    let instance = |instance: &Value| {
        // What Terraform 0.11 made has flat attributes, until its provider has seen it again.
        let attributes = instance.get("attributes").or(instance.get("attributes_flat")).filter(|it| it.is_object())?;
        let paths = instance["sensitive_attributes"].as_array().into_iter().flatten();
        let mut sensitive = paths.filter_map(|path| path[0]["value"].as_str());
        Some(Instance {
            has_secret_notes: sensitive.any(|attribute| attribute == "description" || attribute == "desc"),
            address: Address::new(module, resource_type, name, &instance["index_key"])?,
            object: Object::read(resource_type, attributes),
            is_tainted: instance["status"] == "tainted",
            is_deposed: instance["deposed"].as_str().is_some_and(|key| !key.is_empty()),
        })
    };
    list(&resource["instances"])?.iter().map(instance).collect()
}
