//! `fleetd vm add`, `set` and `remove`, which edit the fleet's files and need no server.

use std::fs::File;

use anyhow::Result;
use fleetd_provision::vm::GuestKind;
use fleetd_shared::diagnostic::Source;
use fleetd_shared::limits;
use fleetd_shared::yaml::{self, Change, Kind, Node};
use serde_json::json;

use crate::Context;
use crate::edit::{Edit, Files};
use crate::exit::bad_input;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Declare a VM or a container in the fleet's files
    Add {
        /// A name, or a range like 'db-[01:03]'
        name: String,
        /// Like memory=2GiB, 'tags=[web, eu]' or pillar.role=db; each value is YAML
        #[arg(value_name = "FIELD=VALUE")]
        fields: Vec<String>,
        /// fleet.yaml, a file in vms/ or an included one [default: the one that has the VMs]
        #[arg(long)]
        file: Option<String>,
        /// Declare a container, and not a VM
        #[arg(long)]
        container: bool,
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
        Command::Add { name, fields, file, container } => {
            let kind = if *container { GuestKind::Container } else { GuestKind::Vm };
            ("Added", name, add(files, kind, name, fields, file.as_deref())?)
        }
        Command::Set { name, fields, unset } => ("Changed", name, set(files, name, fields, unset)?),
        Command::Remove { name } => {
            let (mut draft, section, key) = files.draft_of(name)?;
            draft.change(&[section, &key], Change::Remove)?;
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

fn add(files: Files, kind: GuestKind, name: &str, fields: &[String], file: Option<&str>) -> Result<Edit> {
    files.refuse_taken(name)?;
    let mut declaration = Source::new("the command line", "{}");
    for field in fields {
        let (path, value) = assignment(field)?;
        let text = yaml::edit(&declaration, &borrowed(&path), Change::Set(&value))?;
        declaration = Source::new(&declaration.name, text);
    }
    let path = file.map_or_else(|| Ok(files.usual_path(kind)), |file| files.path_of(file))?;
    let mut draft = files.draft(&path)?;
    draft.change(&[kind.section(), name], Change::Set(&yaml::parse_with_references(&declaration)?))?;
    draft.check()
}

fn set(files: Files, name: &str, fields: &[String], unset: &[String]) -> Result<Edit> {
    let (mut draft, section, key) = files.draft_of(name)?;
    for field in unset {
        draft.change(&[vec![section, &key], borrowed(&field_path(field)?)].concat(), Change::Remove)?;
    }
    for field in fields {
        let (path, value) = assignment(field)?;
        draft.change(&[vec![section, &key], borrowed(&path)].concat(), Change::Set(&value))?;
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
