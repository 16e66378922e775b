//! Edits one of the fleet's files, and writes it only if the fleet as a whole is then free of mistakes.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use fleetd_daemon::names::{declared_name, id_of_vm, resolve};
use fleetd_provision::fleet::{Document, FLEET_FILE, Fleet, Settings, VmEntry, is_vms_file};
use fleetd_provision::vm::GuestKind;
use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::names::NodeId;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::{self, Change, Node};
use serde_json::Value;

use crate::directory::FleetDirectory;
use crate::exit::{bad_input, mistakes};
use crate::{Context, saved_text};

/// An entry that is longer than this as JSON gets a line for each field.
const LONGEST_INLINE: usize = 110;

/// Gives a VM's declaration another name.
pub fn rename(context: &Context, from: &str, to: &str) -> Result<Edit> {
    let files = Files::read(context)?;
    files.refuse_taken(to)?;
    let (mut draft, section, key) = files.draft_of(from)?;
    draft.change(&[section, &key], Change::Rename(to))?;
    draft.check()
}

/// Adds an entry for each section, name and fields to `file`, which need not exist. Text in them is taken literally.
pub fn add_all(context: &Context, file: &str, entries: &[(&str, String, Value)]) -> Result<Edit> {
    let files = Files::read(context)?;
    for (section, name, _) in entries {
        if let Some(existing) = files.documents.iter().find_map(|document| document.node.get(section)?.get(name)) {
            let taken = existing.error(format!("`{name}` is already in `{section}`"));
            return Err(taken.hint("remove it there first, or choose another name").into());
        }
    }
    let path = files.path_of(file)?;
    let mut draft = files.draft(&path)?;
    for (section, name, fields) in entries {
        let literal: Value = serde_json::from_str(&fields.to_string().replace("${", "$${"))?;
        let (value, is_long) = (Node::from_json(&literal), literal.to_string().len() > LONGEST_INLINE);
        draft.change(&[section, name], if is_long { Change::SetBlock(&value) } else { Change::SetInline(&value) })?;
    }
    draft.check()
}

/// The files as they are. The fleet need not be free of mistakes, because an edit may be the cure.
pub struct Files {
    directory: FleetDirectory,
    documents: Vec<Document>,
    /// Each with the path of its file.
    vms: Vec<(String, VmEntry)>,
    settings: Settings,
}

impl Files {
    pub fn read(context: &Context) -> Result<Self> {
        let directory = context.fleet_directory()?;
        let documents = Document::read_all(&directory).map_err(mistakes)?;
        let mut vms = Vec::new();
        for document in &documents {
            for kind in [GuestKind::Vm, GuestKind::Container] {
                vms.extend(document.guests(kind, &directory)?.into_iter().map(|entry| (document.path.clone(), entry)));
            }
        }
        let main = documents.iter().find(|document| document.path == FLEET_FILE);
        let settings = main.and_then(|main| Settings::read(&main.node).ok()).unwrap_or_default();
        Ok(Self { directory, documents, vms, settings })
    }

    /// With `ids: fqdn`, the files may have the short name where the long one is given, or the other way round.
    fn as_declared(&self, name: &str) -> Result<String> {
        let declared = self.vms.iter().flat_map(|(_, entry)| &entry.names);
        let names_by_id: BTreeMap<NodeId, &String> =
            declared.filter_map(|name| Some((id_of_vm(&name.parse().ok()?, &self.settings).ok()?, name))).collect();
        let Ok(given) = name.parse() else { return Ok(name.into()) };
        let id = resolve(&given, &self.settings, &names_by_id.keys().cloned().collect()).map_err(bad_input)?;
        Ok(names_by_id.get(&id).map_or(name, |declared| declared).into())
    }

    fn find(&self, name: &str) -> Option<&(String, VmEntry)> {
        let by_key = self.vms.iter().find(|(_, entry)| entry.key.as_text() == Some(name) || entry.written == name);
        by_key.or_else(|| self.vms.iter().find(|(_, entry)| entry.names.iter().any(|member| member == name)))
    }

    pub fn refuse_taken(&self, name: &str) -> Result<(), Diagnostic> {
        let short = declared_name(name, &self.settings);
        let Some((_, entry)) = self.find(name).or_else(|| self.find(short)) else { return Ok(()) };
        let taken = entry.key.error(format!("`{name}` is already declared"));
        Err(taken.hint("choose another name, or change this one with `fleetd vm set`"))
    }

    /// The file that declares a guest, the guest's section, and its key as it is written there.
    pub fn draft_of(self, name: &str) -> Result<(Draft, &'static str, String)> {
        let name = &*self.as_declared(name)?;
        let Some((path, VmEntry { kind, key, written, .. })) = self.find(name) else {
            let names = self.vms.iter().flat_map(|(_, entry)| &entry.names);
            return Err(bad_input(format!("no VM or container `{name}` is declared; {}", did_you_mean(name, names))));
        };
        let range = key.text()?;
        if range != name && written != name {
            let member = key.error(format!("`{name}` is one of the range `{range}`"));
            let way_out =
                format!("name the whole range, as '{range}', or split it here so that {name} has its own line");
            return Err(member.hint(way_out).into());
        }
        let (path, section, written) = (path.clone(), kind.section(), written.clone());
        Ok((self.draft(&path)?, section, written))
    }

    /// The directory's one file with this kind's section, or else fleet.yaml.
    pub fn usual_path(&self, kind: GuestKind) -> String {
        let is_own = |document: &&Document| document.path == FLEET_FILE || is_vms_file(&document.path);
        let mut with_vms =
            self.documents.iter().filter(is_own).filter(|document| document.node.get(kind.section()).is_some());
        match (with_vms.next(), with_vms.next()) {
            (Some(only), None) => only.path.clone(),
            _ => FLEET_FILE.into(),
        }
    }

    /// The path in the tree of a file that is named from the fleet directory.
    pub fn path_of(&self, file: &str) -> Result<String> {
        let root = &self.directory.root;
        let real = root.join(file).canonicalize().ok();
        let is_it = |path: &&String| real.is_some() && self.directory.on_disk(path).canonicalize().ok() == real;
        if let Some(path) = self.documents.iter().map(|document| &document.path).find(is_it) {
            return Ok(path.clone());
        }
        let inside = Path::new(file).strip_prefix(std::path::absolute(root)?).unwrap_or(Path::new(file));
        let parts: PathBuf = inside.components().filter(|part| *part != Component::CurDir).collect();
        let stays_inside = parts.components().all(|part| matches!(part, Component::Normal(_)));
        match parts.to_str().filter(|path| stays_inside && (*path == FLEET_FILE || is_vms_file(path))) {
            Some(path) => Ok(path.into()),
            None => Err(bad_input(format!(
                "the fleet would not read {file}; name fleet.yaml, a file like vms/web.yaml, or one from `include:`"
            ))),
        }
    }

    pub fn draft(self, path: &str) -> Result<Draft> {
        let before = saved_text::read(&self.directory.on_disk(path))?;
        let source = Source::decode(self.directory.shown(path), before.as_deref().unwrap_or_default())?;
        Ok(Draft { directory: self.directory, path: path.into(), before, source })
    }
}

/// One file, while it is being changed.
pub struct Draft {
    directory: FleetDirectory,
    path: String,
    before: Option<Vec<u8>>,
    source: Arc<Source>,
}

impl Draft {
    pub fn change(&mut self, path: &[&str], change: Change<'_>) -> Result<()> {
        self.source = Source::new(&self.source.name, yaml::edit(&self.source, path, change)?);
        Ok(())
    }

    /// Loads the whole fleet as it would be.
    pub fn check(mut self) -> Result<Edit> {
        let file = self.directory.on_disk(&self.path);
        let after = saved_text::encode_like(self.before.as_deref().unwrap_or_default(), &self.source.text)?;
        self.directory.add_bytes(&self.path, file.clone(), after.clone());
        Fleet::load(&self.directory).map_err(|found| {
            let unwritten = |mistake: Diagnostic| mistake.note("this is the fleet with the edit; nothing was written");
            mistakes(found.into_iter().map(unwritten).collect())
        })?;
        Ok(Edit { file, shown: self.source.name.clone(), before: self.before, after })
    }
}

/// A change to one file that has been checked, and not yet written.
#[must_use]
pub struct Edit {
    file: PathBuf,
    pub shown: String,
    before: Option<Vec<u8>>,
    after: Vec<u8>,
}

impl Edit {
    pub fn is_change(&self) -> bool {
        self.before.as_deref().unwrap_or_default() != self.after
    }

    pub fn write(self) -> Result<()> {
        if self.is_change() { saved_text::replace(&self.file, self.before.as_deref(), &self.after) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_text_comes_through_a_long_entry_and_its_variables_unchanged() {
        const PIECES: &[&str] = &[
            "${x}", "$${", "$", "{", "\"", "'", "\\", "\n", "\n\n", "\r", "\t", " ", "# a", "a: b", "- ", "---", "é",
            "\u{2028}",
        ];
        let folder = tempfile::tempdir().unwrap();
        let context = Context { directory: Some(folder.path().into()), ..Context::default() };
        let mut dice = fleetd_fuzz::Dice::default();
        for vms in ["", "vms:\n", "vms: {a: {}}\n", "vms:\r\n    a: {}\r\n"].repeat(40) {
            std::fs::write(folder.path().join(FLEET_FILE), format!("sites: {{dev: {{local: {{}}}}}}\n{vms}")).unwrap();
            let middle = String::from_iter((0..5).map(|_| PIECES[dice.below(PIECES.len())]));
            let text = fleetd_provision::vm::own_text(&format!("{}{middle}", "a".repeat(LONGEST_INLINE)));
            let entries = ["b", "c"].map(|name| ("vms", name.to_owned(), json!({"cores": 2, "description": text})));
            add_all(&context, FLEET_FILE, &entries).unwrap().write().unwrap();
            for machine in context.fleet().unwrap().machines.into_values().rev().take(2) {
                assert_eq!(machine.vm.unwrap().spec.description.as_ref(), Some(&text));
            }
        }
    }

    #[test]
    fn entries_are_added_to_a_new_file_and_renamed_only_when_written() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(FLEET_FILE), "sites: {dev: {local: {}}}\n").unwrap();
        let context = Context { directory: Some(folder.path().into()), ..Context::default() };
        let file = folder.path().join("vms/found.yaml");
        let entries = [
            ("networks", "lan".into(), json!({"bridge": "br0", "cidr": "192.0.2.0/24"})),
            ("vms", "a".into(), json!({"memory": "2GiB", "grains": {"note": "${x}", "release": "1.10"}})),
            ("vms", "b".into(), json!({"cores": 2})),
        ];
        let edit = add_all(&context, "vms/found.yaml", &entries).unwrap();
        assert!(!file.exists());
        edit.write().unwrap();
        assert!(add_all(&context, "vms/found.yaml", &entries).is_err() && rename(&context, "a", "b").is_err());

        let stale = rename(&context, "a", "d").unwrap();
        rename(&context, "b", "c").unwrap().write().unwrap();
        assert!(stale.write().unwrap_err().to_string().contains("changed meanwhile"));
        assert_eq!(
            std::fs::read_to_string(file).unwrap(),
            "networks:\n  lan: {bridge: br0, cidr: 192.0.2.0/24}\nvms:\n  \
             a: {memory: 2GiB, grains: {note: \"$${x}\", release: \"1.10\"}}\n  c: {cores: 2}\n"
        );
    }
}
