//! `file.managed` and `file.directory`.

use std::fs::Metadata;
use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, Result, bail};
use fleetd_shared::digest::Hasher;
use fleetd_shared::units::Mode;
use fleetd_shared::{JsonMap, limits};

use super::source::{NotYet, Source};
use super::{Context, Finding, Outcome, Task, changes};
use crate::host::files::{self, Attributes, Spot, Walk};

pub(super) fn managed<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (name, arguments) = (&task.state.name, &task.arguments);
    let wanted = Attributes { mode: arguments.mode("mode")?, ..context.owner(arguments)? };
    let existing = look(context, task, Metadata::is_file, "a regular file")?;
    if existing.is_none() && !arguments.flag("create", true) {
        return Ok(Finding::Correct(format!("File {name} is not present and is not set for creation")));
    }
    let keeps_content = existing.is_some() && !arguments.flag("replace", true);
    let mut source = match contents(task) {
        _ if keeps_content => None,
        Some(text) => Some(Source::Bytes(text.into())),
        None => match Source::of(context, task) {
            Ok(source) => source,
            Err(error) => return NotYet::forecast(context, error),
        },
    };

    let mut predicted = JsonMap::new();
    match (&existing, &mut source) {
        (None, _) => drop(predicted.insert("diff".into(), "New file".into())),
        (Some((spot, _)), Some(source)) if !holds(context, spot, source)? => {
            predicted.insert("diff".into(), diff(context, task, spot, source)?.into());
        }
        _ => source = None,
    }
    predicted.extend(attribute_changes(task, wanted, existing.as_ref().map(|(_, metadata)| metadata)));
    if predicted.is_empty() {
        return Ok(Finding::Correct(format!("File {name} is in the correct state")));
    }

    Finding::differs(format!("The file {name} is set to be changed"), predicted, move |context, predicted| {
        let parent_mode = arguments.mode("dir_mode")?.or(wanted.mode.map(|mode| mode & 0o777 | (mode & 0o444) >> 2));
        let spot = reach(context, task, Attributes { mode: parent_mode, ..wanted })?;
        match (source, &spot.found) {
            (None, Some(_)) => spot.set(wanted)?,
            (source, found) => {
                let attributes = found.as_ref().map_or(wanted, |found| wanted.over(found));
                let mut staged = spot.stage(attributes).with_context(|| format!("cannot write beside {name}"))?;
                source.map_or(Ok(()), |source| source.write_to(context, staged.file()))?;
                if found.is_some() {
                    spot.copy_labels(staged.file())?;
                }
                staged.commit(&spot.path(), attributes.mode.unwrap_or(0o644))?;
            }
        }
        Outcome::changed(format!("File {name} updated"), predicted)
    })
}

pub(super) fn directory<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (name, arguments) = (&task.state.name, &task.arguments);
    let wanted =
        Attributes { mode: arguments.mode("dir_mode")?.or(arguments.mode("mode")?), ..context.owner(arguments)? };
    let predicted = match look(context, task, Metadata::is_dir, "a directory")? {
        None => changes([(name, changes([("directory", "new".into())]).into())]),
        Some((_, metadata)) => attribute_changes(task, wanted, Some(&metadata)),
    };
    if predicted.is_empty() {
        return Ok(Finding::Correct(format!("The directory {name} is in the correct state")));
    }
    Finding::differs(format!("The directory {name} is set to be changed"), predicted, move |context, predicted| {
        let spot = reach(context, task, wanted)?;
        if spot.found.is_some() { spot.set(wanted) } else { spot.create_directory(wanted) }
            .with_context(|| format!("cannot change {name}"))?;
        Outcome::changed(format!("Directory {name} updated"), predicted)
    })
}

/// What is at the task's path, if anything. It must be of the right kind.
fn look(
    context: &Context<'_>,
    task: &Task<'_>,
    is_right: fn(&Metadata) -> bool,
    kind: &str,
) -> Result<Option<(Spot, Metadata)>> {
    let name = &task.state.name;
    let Some(mut spot) = files::find(context.host.root(), Path::new(name), Walk::default())? else {
        if !task.arguments.flag("makedirs", false) && task.arguments.flag("create", true) {
            context.missing(no_parent(name))?;
        }
        return Ok(None);
    };
    match spot.found.take() {
        Some(metadata) if is_right(&metadata) => Ok(Some((spot, metadata))),
        Some(_) if spot.through_link => {
            bail!("{name} is a link to something that is not {kind}; remove the link first")
        }
        Some(_) => bail!("{name} exists and is not {kind}; remove it first"),
        None => Ok(None),
    }
}

fn reach(context: &Context<'_>, task: &Task<'_>, parents: Attributes) -> Result<Spot> {
    let name = &task.state.name;
    let walk = Walk { parents: task.arguments.flag("makedirs", false).then_some(parents), ..Walk::default() };
    files::find(context.host.root(), Path::new(name), walk)?.with_context(|| no_parent(name))
}

fn no_parent(name: &str) -> String {
    format!(
        "the parent directory of {name} does not exist; add `makedirs: True`, or a file.directory state before this one"
    )
}

fn contents(task: &Task<'_>) -> Option<String> {
    task.arguments.get("contents")?;
    let text = task.arguments.texts("contents").join("\n");
    let wants_newline = task.arguments.flag("contents_newline", true) && !text.is_empty() && !text.ends_with('\n');
    Some(if wants_newline { text + "\n" } else { text })
}

fn holds(context: &mut Context<'_>, spot: &Spot, source: &Source) -> Result<bool> {
    let checksum = match source.checksum() {
        Some(checksum) => checksum,
        None => {
            let mut hasher = Hasher::default();
            source.write_to(context, &mut hasher)?;
            hasher.finish().digest.into()
        }
    };
    Ok(checksum.matches(spot.open()?)?)
}

/// Describes the new content. A small source is left in memory, so that it does not travel twice.
fn diff(context: &mut Context<'_>, task: &Task<'_>, spot: &Spot, source: &mut Source) -> Result<String> {
    if !task.arguments.flag("show_changes", true) || !task.arguments.flag("show_diff", true) {
        return Ok("<show_changes=False>".into());
    }
    let mut old = Vec::new();
    spot.open()?.take(limits::DIFF as u64 + 1).read_to_end(&mut old)?;
    if old.len() > limits::DIFF || source.size().is_none_or(|size| size > limits::DIFF as u64) {
        return Ok("Replace the content".into());
    }
    let mut new = Vec::new();
    source.write_to(context, &mut new)?;
    let described = match (str::from_utf8(&old), str::from_utf8(&new)) {
        (Ok(old), Ok(new)) if !old.contains('\0') && !new.contains('\0') => {
            let diff = similar::TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(old, new);
            diff.unified_diff().header("", "").to_string()
        }
        _ => "Replace binary file".into(),
    };
    *source = Source::Bytes(new);
    Ok(described)
}

fn attribute_changes(task: &Task<'_>, wanted: Attributes, found: Option<&Metadata>) -> JsonMap {
    let present = found.map(Attributes::of).unwrap_or_default();
    let differences = [
        ("user", wanted.uid != present.uid, task.arguments.text("user")),
        ("group", wanted.gid != present.gid, task.arguments.text("group")),
        ("mode", wanted.mode != present.mode, wanted.mode.map(|mode| Mode(mode).to_string())),
    ];
    differences
        .into_iter()
        .filter_map(|(key, differs, value)| Some((key.into(), value.filter(|_| differs)?.into())))
        .collect()
}
