//! `fleetd vm add`, `set` and `remove`, which edit the fleet's files and need no server.

use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use fleetd_provision::fleet::{Document, FLEET_FILE, Fleet, VmEntry, is_vms_file};
use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::limits;
use fleetd_shared::text::did_you_mean;
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::{self, Change, Kind, Node};
use serde_json::{Value, json};

use crate::directory::FleetDirectory;
use crate::exit::{bad_input, mistakes};
use crate::{Context, saved_text};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Declare a VM in the fleet's files
    Add {
        /// A name, or a range like 'db-[01:03]'
        name: String,
        /// Like memory=2GiB, 'tags=[web, eu]' or pillar.role=db; each value is YAML
        #[arg(value_name = "FIELD=VALUE")]
        fields: Vec<String>,
        /// fleet.yaml, a file in vms/ or an included one [default: the one that has the VMs]
        #[arg(long)]
        file: Option<String>,
    },
    /// Change a VM's fields in the file that declares it
    Set {
        /// The VM's name, as it is declared
        name: String,
        /// Like memory=2GiB, 'tags=[web, eu]' or pillar.role=db; each value is YAML
        #[arg(value_name = "FIELD=VALUE", required_unless_present = "unset")]
        fields: Vec<String>,
        /// Remove a field, so that the profile's holds again; may be repeated
        #[arg(long, value_name = "FIELD")]
        unset: Vec<String>,
    },
    /// Remove a VM's declaration, and leave the VM itself alone
    Remove {
        /// The VM's name, as it is declared
        name: String,
    },
}

pub fn run(context: &Context, command: Command) -> Result<()> {
    // Scripts that edit at the same time take turns. Where there are no locks, `Edit::write` still notices.
    let turn = File::open(context.fleet_root()?)?;
    let _ = turn.lock();
    let files = Files::read(context)?;
    let (verb, name, edit) = match &command {
        Command::Add { name, fields, file } => ("Added", name, add(files, name, fields, file.as_deref())?),
        Command::Set { name, fields, unset } => ("Changed", name, set(files, name, fields, unset)?),
        Command::Remove { name } => {
            let (mut draft, key) = files.draft_of(name)?;
            draft.change(&["vms", &key], Change::Remove)?;
            ("Removed", name, draft.check()?)
        }
    };
    let (file, changed) = (edit.shown.clone(), edit.is_change());
    edit.write()?;
    context.out.print(&json!({"vm": name, "file": file, "changed": changed}), |_| match changed {
        true => format!("{verb} {name} in {file}. `fleetd plan` shows what follows."),
        false => format!("{name} is already so in {file}."),
    });
    Ok(())
}

/// Gives a VM's declaration another name.
pub fn rename(context: &Context, from: &str, to: &str) -> Result<Edit> {
    let files = Files::read(context)?;
    files.refuse_taken(to)?;
    let (mut draft, key) = files.draft_of(from)?;
    draft.change(&["vms", &key], Change::Rename(to))?;
    draft.check()
}

/// Adds a line for each section, name and fields to `file`, which need not exist. Text in them is taken literally.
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
        draft.change(&[section, name], Change::SetInline(&Node::from_json(&literal)))?;
    }
    draft.check()
}

fn add(files: Files, name: &str, fields: &[String], file: Option<&str>) -> Result<Edit> {
    files.refuse_taken(name)?;
    let mut declaration = Source::new("the command line", "{}");
    for field in fields {
        let (path, value) = assignment(field)?;
        let text = yaml::edit(&declaration, &borrowed(&path), Change::Set(&value))?;
        declaration = Source::new(&declaration.name, text);
    }
    let path = file.map_or_else(|| Ok(files.usual_path()), |file| files.path_of(file))?;
    let mut draft = files.draft(&path)?;
    draft.change(&["vms", name], Change::Set(&yaml::parse_with_references(&declaration)?))?;
    draft.check()
}

fn set(files: Files, name: &str, fields: &[String], unset: &[String]) -> Result<Edit> {
    let (mut draft, key) = files.draft_of(name)?;
    for field in unset {
        draft.change(&[vec!["vms", &key], borrowed(&field_path(field)?)].concat(), Change::Remove)?;
    }
    for field in fields {
        let (path, value) = assignment(field)?;
        draft.change(&[vec!["vms", &key], borrowed(&path)].concat(), Change::Set(&value))?;
    }
    draft.check()
}

fn borrowed(path: &[String]) -> Vec<&str> {
    path.iter().map(String::as_str).collect()
}

/// `\.` is a dot within a key.
fn field_path(field: &str) -> Result<Vec<String>> {
    let path: Vec<String> = field.trim().replace("\\.", "\0").split('.').map(|key| key.replace('\0', ".")).collect();
    if path.iter().any(String::is_empty) || path.len() > limits::DEPTH / 2 {
        return Err(bad_input(format!("`{field}` is not a field; write it like memory or pillar.role")));
    }
    Ok(path)
}

fn assignment(text: &str) -> Result<(Vec<String>, Node)> {
    let (field, typed) = text.split_once('=').filter(|(_, typed)| !typed.trim().is_empty()).ok_or_else(|| {
        bad_input(format!("`{text}` has no value; write FIELD=VALUE, or remove a field with `vm set --unset FIELD`"))
    })?;
    let source = Source::new(format!("the value of {field}"), typed);
    let value = yaml::parse_with_references(&source)?;
    // YAML would silently drop the rest of `#fff` or `rack #4`.
    if matches!(value.kind, Kind::Plain(_)) && typed.split_whitespace().any(|word| word.starts_with('#')) {
        let comment = source.line(1).error("YAML takes this `#` for the start of a comment");
        return Err(comment.hint(format!("put the value in quotes, like '{field}=\"…\"'")).into());
    }
    Ok((field_path(field)?, value))
}

/// The files as they are. The fleet need not be free of mistakes, because an edit may be the cure.
struct Files {
    directory: FleetDirectory,
    documents: Vec<Document>,
    /// Each with the path of its file.
    vms: Vec<(String, VmEntry)>,
}

impl Files {
    fn read(context: &Context) -> Result<Self> {
        let directory = context.fleet_directory()?;
        let documents = Document::read_all(&directory).map_err(mistakes)?;
        let mut vms = Vec::new();
        for document in &documents {
            vms.extend(document.vms(&directory)?.into_iter().map(|entry| (document.path.clone(), entry)));
        }
        Ok(Self { directory, documents, vms })
    }

    fn find(&self, name: &str) -> Option<&(String, VmEntry)> {
        let by_key = self.vms.iter().find(|(_, entry)| entry.key.as_text() == Some(name) || entry.written == name);
        by_key.or_else(|| self.vms.iter().find(|(_, entry)| entry.names.iter().any(|member| member == name)))
    }

    fn refuse_taken(&self, name: &str) -> Result<(), Diagnostic> {
        let Some((_, entry)) = self.find(name) else { return Ok(()) };
        let taken = entry.key.error(format!("`{name}` is already declared"));
        Err(taken.hint("choose another name, or change this one with `fleetd vm set`"))
    }

    /// The file that declares a VM, and the VM's key as it is written there.
    fn draft_of(self, name: &str) -> Result<(Draft, String)> {
        let Some((path, VmEntry { key, written, .. })) = self.find(name) else {
            let names = self.vms.iter().flat_map(|(_, entry)| &entry.names);
            return Err(bad_input(format!("no VM `{name}` is declared; {}", did_you_mean(name, names))));
        };
        let range = key.text()?;
        if range != name && written != name {
            let member = key.error(format!("`{name}` is one of the range `{range}`"));
            let way_out =
                format!("name the whole range, as '{range}', or split it here so that {name} has its own line");
            return Err(member.hint(way_out).into());
        }
        let (path, written) = (path.clone(), written.clone());
        Ok((self.draft(&path)?, written))
    }

    /// The directory's one file with a `vms:` section, or else fleet.yaml.
    fn usual_path(&self) -> String {
        let is_own = |document: &&Document| document.path == FLEET_FILE || is_vms_file(&document.path);
        let mut with_vms = self.documents.iter().filter(is_own).filter(|document| document.node.get("vms").is_some());
        match (with_vms.next(), with_vms.next()) {
            (Some(only), None) => only.path.clone(),
            _ => FLEET_FILE.into(),
        }
    }

    /// The path in the tree of a file that is named from the fleet directory.
    fn path_of(&self, file: &str) -> Result<String> {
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

    fn draft(self, path: &str) -> Result<Draft> {
        let before = saved_text::read(&self.directory.on_disk(path))?;
        let source = Source::decode(self.directory.shown(path), before.as_deref().unwrap_or_default())?;
        Ok(Draft { directory: self.directory, path: path.into(), before, source })
    }
}

/// One file, while it is being changed.
struct Draft {
    directory: FleetDirectory,
    path: String,
    before: Option<Vec<u8>>,
    source: Arc<Source>,
}

impl Draft {
    fn change(&mut self, path: &[&str], change: Change<'_>) -> Result<()> {
        self.source = Source::new(&self.source.name, yaml::edit(&self.source, path, change)?);
        Ok(())
    }

    /// Loads the whole fleet as it would be.
    fn check(mut self) -> Result<Edit> {
        let file = self.directory.on_disk(&self.path);
        let after = saved_text::encode_like(self.before.as_deref().unwrap_or_default(), &self.source.text);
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
    shown: String,
    before: Option<Vec<u8>>,
    after: Vec<u8>,
}

impl Edit {
    fn is_change(&self) -> bool {
        self.before.as_deref().unwrap_or_default() != self.after
    }

    pub fn write(self) -> Result<()> {
        if self.is_change() { saved_text::replace(&self.file, self.before.as_deref(), &self.after) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
