//! `file.recurse`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};

use super::managed::Update;
use super::{Writing, attribute_changes, directory, existing};
use crate::host::files::{Attributes, Walk};
use crate::states::plan::Plan;
use crate::states::source::Source;
use crate::states::{Context, Finding, Task};

pub(crate) fn recurse<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (name, arguments, mut plan) = (task.name.trim_end_matches('/'), task.arguments, Plan::default());
    let for_files = Writing::of(context, arguments, "file_mode")?;
    let for_folders = Attributes { mode: arguments.mode("dir_mode")?, ..for_files.attributes };
    let for_files = Writing { parents: Some(for_folders), ..for_files };

    let folders: BTreeSet<&Path> =
        task.state.files.keys().flat_map(|file| Path::new(file).ancestors().skip(1)).chain([Path::new("")]).collect();
    directory::clean(
        context,
        task,
        &|path| folders.contains(path) || task.state.files.contains_key(&*path.to_string_lossy()),
        &mut plan,
    )?;
    for folder in &folders {
        let path = format!("{name}/{}", folder.display()).trim_end_matches('/').to_owned();
        let Some((spot, found)) = existing(context, &path, Walk::default())? else {
            directory::create(context, &path, Writing { attributes: for_folders, ..for_files.clone() }, &mut plan)?;
            continue;
        };
        ensure!(found.is_dir(), "{path} exists and is not a directory; remove it first");
        let changes = attribute_changes(arguments, for_folders, Some(&found));
        if !changes.is_empty() {
            plan.describe(&path, changes).then(move |_| Ok(spot.set(for_folders)?));
        }
    }
    for (file, supply) in &task.state.files {
        let path = format!("{name}/{file}");
        let source = |context: &mut Context<'_>| Source::supplied(context, *supply).map(Some);
        if let Some(update) = Update::of(context, &path, arguments, for_files.clone(), source)? {
            plan.describe(&path, update.changes.clone()).then(|context| update.make(context));
        }
    }
    plan.about(format!("The directory {name}"))
}
