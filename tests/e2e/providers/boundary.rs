//! Outside a provider's folder, no code names a provider or handles its ids.

use std::path::{Path, PathBuf};

use crate::harness::read;

const PROVIDERS_FOLDER: &str = "server/provision/src/providers";
/// Only the list of providers may name them.
const LIST_OF_PROVIDERS: &str = "server/provision/src/providers/mod.rs";

const ALLOWED: &[&str] = &[
    // The names that users know a guest's id by.
    r#"const NAME: &str = "vmid""#,
    r#"#[serde(rename = "vmid")]"#,
    r#""__meta_fleetd_vmid""#,
    r#""fleetd_vmid""#,
    // `fleetd dev` owns the processes of its machines.
    "providers::local::Local;",
];

fn entries(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn source_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in entries(folder) {
        if path.is_dir() {
            files.extend(source_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") && !path.ends_with("tests.rs") {
            files.push(path);
        }
    }
    files
}

/// The ways in which code could single out a provider: by its module, by a type, or by its key in the fleet file.
fn signs_of(provider: &str) -> Vec<String> {
    let capitalised = provider[..1].to_uppercase() + &provider[1..];
    let mut signs =
        vec![format!("providers::{provider}"), format!("{capitalised}Site"), format!("Site::{capitalised}")];
    // Much else is called `local`.
    if provider != "local" {
        signs.extend([format!("{provider}::"), format!("\"{provider}\"")]);
    }
    signs
}

/// The lines that have one of the signs, apart from comments, unit tests and what is allowed.
fn offending_lines<'a>(source: &'a str, signs: &[String]) -> Vec<&'a str> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap_or(source);
    let offends = |line: &&str| {
        let rest = ALLOWED.iter().fold(line.to_string(), |rest, allowed| rest.replace(allowed, ""));
        !line.starts_with("//") && signs.iter().any(|sign| rest.contains(sign))
    };
    code.lines().map(str::trim).filter(offends).collect()
}

#[test]
fn only_a_providers_folder_knows_its_name_and_its_ids() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap();
    let folders: Vec<PathBuf> =
        entries(&root.join(PROVIDERS_FOLDER)).into_iter().filter(|path| path.is_dir()).collect();
    assert!(folders.len() >= 3, "the providers have moved: {folders:?}");
    let id_signs = vec!["vmid".to_owned()];
    let mut all_signs = id_signs.clone();
    all_signs.extend(folders.iter().flat_map(|folder| signs_of(folder.file_name().unwrap().to_str().unwrap())));

    let mut offences = Vec::new();
    for file in ["server", "shared", "agent"].iter().flat_map(|crates| source_files(&root.join(crates))) {
        if folders.iter().any(|folder| file.starts_with(folder)) {
            continue;
        }
        let signs = if file.ends_with(LIST_OF_PROVIDERS) { &id_signs } else { &all_signs };
        offences.extend(offending_lines(&read(&file), signs).iter().map(|line| format!("{}: {line}", file.display())));
    }
    assert!(offences.is_empty(), "ask the `Site` trait, or use `GuestId`:\n{}", offences.join("\n"));
}

#[test]
fn the_boundary_check_tells_code_from_public_names() {
    let signs = [signs_of("proxmox"), vec!["vmid".into()]].concat();
    for line in ["let id = vm.vmid;", "Site::Proxmox(site) => {}", r#"site.get("proxmox")"#, "proxmox::check(key)"] {
        assert_eq!(offending_lines(line, &signs), [line]);
    }
    assert!(offending_lines("// A vmid.\n#[serde(rename = \"vmid\")]", &signs).is_empty());
}
