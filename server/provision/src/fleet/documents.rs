//! The files that declare the fleet, parsed and with their variables filled in.

use std::collections::BTreeSet;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::presence::{empty, is_set_aside, not_read, usual_name};
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::{self, Kind, Node};

use super::variables::Variables;
use super::{FLEET_FILE, Mistakes, Roots, SECTIONS, SETTINGS, Settings, ranges};
use crate::vm::GuestKind;

/// Where a tree holds the `--var` flags, as a mapping of texts.
pub const VAR_FLAGS_PATH: &str = "overrides/flags";
const VAR_FILES: &str = "overrides/files/";

/// Where a tree holds a `--var-file`. A later one wins.
pub fn var_file_path(index: usize) -> String {
    format!("{VAR_FILES}{index:06}")
}

/// The variables that `--var` and `--var-file` set, in a tree that has been loaded.
pub fn overridden_variables(tree: &dyn Tree) -> BTreeSet<String> {
    let mut paths = tree.paths(VAR_FILES);
    paths.extend(tree.contains(VAR_FLAGS_PATH).then_some(VAR_FLAGS_PATH));
    let mut names = BTreeSet::new();
    for mapping in paths.into_iter().filter_map(|path| parse(tree, path).ok()) {
        let entries = mapping.entries().unwrap_or_default();
        names.extend(entries.iter().filter_map(|(key, _)| key.as_text()).map(String::from));
    }
    names
}

/// Where a tree holds an entry of `include:`.
pub fn include_path(written: &str) -> String {
    format!("include/{written}")
}

pub fn is_vms_file(path: &str) -> bool {
    path.starts_with("vms/") && (path.ends_with(".yaml") || path.ends_with(".yml"))
}

/// What fleet.yaml names that must be fetched into the tree before the fleet can be loaded.
#[derive(Debug, Default)]
pub struct Outside {
    pub roots: Roots,
    pub includes: Vec<Node>,
}

impl Outside {
    pub fn read(tree: &dyn Tree) -> Result<Self, Diagnostic> {
        let (Some(main), _) = main_document(tree)? else { return Ok(Self::default()) };
        Ok(Self { roots: Settings::read(&main)?.roots, includes: includes(&main).to_vec() })
    }
}

pub struct Document {
    pub path: String,
    pub node: Node,
}

impl Document {
    /// fleet.yaml comes first.
    pub fn read_all(tree: &dyn Tree) -> Result<Vec<Self>, Vec<Diagnostic>> {
        Self::read_with_variables(tree).map(|(documents, _)| documents)
    }

    pub(super) fn read_with_variables(tree: &dyn Tree) -> Result<(Vec<Self>, Variables), Vec<Diagnostic>> {
        let (main, mut variables) = main_document(tree).map_err(|mistake| vec![mistake])?;
        let mut mistakes = Mistakes::default();
        let included = |entry: &Node| {
            Some(include_path(entry.text()?)).filter(|path| tree.contains(path)).ok_or_else(|| {
                entry.error("this file was not sent with the directory").hint("use a `fleetd` as new as the server")
            })
        };
        let mut paths: Vec<String> =
            main.iter().flat_map(includes).filter_map(|entry| mistakes.note(included(entry))).collect();
        paths.extend(tree.paths("vms/").into_iter().filter(|path| is_vms_file(path)).map(String::from));

        let mut documents = Vec::from_iter(main.map(|node| Self { path: FLEET_FILE.into(), node }));
        for path in paths {
            let node = mistakes.note(further_document(tree, &path, &mut variables));
            documents.extend(node.map(|node| Self { path, node }));
        }
        for path in tree.paths("vms/").into_iter().filter(|path| !is_vms_file(path)) {
            mistakes.note(tree.edition().refuse(|| misnamed(tree, path)));
        }
        mistakes.stop().map(|()| (documents, variables))
    }

    /// The entries of `vms:` or of `containers:`.
    pub fn guests(&self, kind: GuestKind, tree: &dyn Tree) -> Result<Vec<VmEntry>, Diagnostic> {
        let keys = |document: &Node| -> Vec<Node> {
            let entries = document.get(kind.section()).and_then(|vms| vms.entries().ok()).unwrap_or_default();
            entries.iter().map(|(key, _)| key.clone()).collect()
        };
        let mut written = keys(&parse(tree, &self.path)?).into_iter();
        let entry = |key: Node| {
            let name = key.as_text().unwrap_or_default();
            VmEntry {
                written: written.next().as_ref().and_then(Node::as_text).unwrap_or(name).into(),
                names: ranges::expand(name.trim()).into_iter().flatten().map(|member| member.name).collect(),
                key,
                kind,
            }
        };
        Ok(keys(&self.node).into_iter().map(entry).collect())
    }
}

pub struct VmEntry {
    pub kind: GuestKind,
    /// With variables filled in.
    pub key: Node,
    /// The key as the file has it.
    pub written: String,
    /// Several, for a range.
    pub names: Vec<String>,
}

fn parse(tree: &dyn Tree, path: &str) -> Result<Node, Diagnostic> {
    let document = yaml::parse_with_references(&tree.source(path)?)?;
    tree.edition().refuse(|| document.slip()).map(|()| document)
}

/// For a file in vms/ that is not read. If it is meant to be, its VMs would count as removed.
fn misnamed(tree: &dyn Tree, path: &str) -> Option<Diagnostic> {
    let name = path.rsplit('/').next()?;
    if is_set_aside(name) || [path, &format!("./{path}")].iter().any(|path| tree.contains(&include_path(path))) {
        return None;
    }
    let declares = |document: Node| SECTIONS.iter().any(|section| document.get(section).is_some());
    let is_meant = is_vms_file(&usual_name(path)) || parse(tree, path).is_ok_and(declares);
    is_meant.then(|| not_read(&tree.shown(path), &format!("{}.yaml", name.split('.').next().unwrap_or(name))))
}

fn includes(main: &Node) -> &[Node] {
    main.get("include").map_or(&[], Node::items)
}

fn main_document(tree: &dyn Tree) -> Result<(Option<Node>, Variables), Diagnostic> {
    let mut main = tree.contains(FLEET_FILE).then(|| parse(tree, FLEET_FILE)).transpose()?;
    let mut variables = Variables::new(tree.edition());
    if let Some(Node { kind: Kind::Map(entries), .. }) = &mut main
        && let Some(index) = entries.iter().position(|(key, _)| key.as_text() == Some("vars"))
    {
        variables.declare(&entries.remove(index).1)?;
    }
    for path in tree.paths(VAR_FILES) {
        for (key, value) in parse(tree, path)?.entries()? {
            variables.override_with(key, value.clone())?;
        }
    }
    if tree.contains(VAR_FLAGS_PATH) {
        for (key, value) in parse(tree, VAR_FLAGS_PATH)?.entries()? {
            variables.override_with_flag(key, value)?;
        }
    }
    variables.check_values()?;
    if let Some(main) = &mut main {
        variables.expand_document(main)?;
        main.fields(&[SECTIONS, SETTINGS, &["vars", "include"]].concat())?;
    }
    Ok((main, variables))
}

fn further_document(tree: &dyn Tree, path: &str, variables: &mut Variables) -> Result<Node, Diagnostic> {
    let mut document = parse(tree, path)?;
    tree.edition().refuse(|| empty(&document.at.source))?;
    let is_for_main = |name: &str| SETTINGS.contains(&name) || ["vars", "include"].contains(&name);
    if let Some((key, _)) = document.entries()?.iter().find(|(key, _)| key.as_text().is_some_and(is_for_main)) {
        return Err(key.error(format!("`{}` cannot be set in this file", key.text()?)).hint("move it to fleet.yaml"));
    }
    variables.expand_document(&mut document)?;
    document.fields(SECTIONS)?;
    Ok(document)
}
