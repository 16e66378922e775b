//! The states that make, move or remove a name in the file system.

use std::fs::{self, FileTimes};
use std::io;
use std::os::unix::fs::symlink as make_link;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use fleetd_shared::digest::Content;

use super::{KEEP_LINK, Writing, attribute_changes, existing, regular_file};
use crate::host::files::{Attributes, Spot, Walk};
use crate::states::plan::Plan;
use crate::states::prediction::Resource;
use crate::states::{Context, Finding, Task};

pub(crate) fn absent<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (name, mut plan) = (task.name, Plan::default());
    if let Some((spot, _)) = existing(context, name, KEEP_LINK)? {
        ensure!(!spot.is_walks_end(), "refusing to remove {name}; name the file or directory itself");
        plan.describe("removed", name).then(move |_| spot.remove().with_context(|| format!("cannot remove {name}")));
    }
    plan.about(format!("The path {name}"))
}

pub(crate) fn exists<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    if !context.host.path(task.name).exists() {
        return Err(context.not_there(task.name));
    }
    Ok(Finding::Correct(format!("Path {} exists", task.name)))
}

pub(crate) fn missing<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    ensure!(!context.host.path(task.name).exists(), "the path {} exists", task.name);
    Ok(Finding::Correct(format!("Path {} is missing", task.name)))
}

pub(crate) fn symlink<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (name, arguments, mut plan) = (task.name, task.arguments, Plan::default());
    let writing = Writing { replaces_link: true, ..Writing::of(context, arguments, "dir_mode")? };
    let writing = Writing {
        parents: writing
            .parents
            .map(|owner| Ok::<_, anyhow::Error>(Attributes { mode: arguments.mode("mode")?, ..owner }))
            .transpose()?,
        ..writing
    };
    let found = existing(context, name, KEEP_LINK)?;
    if let Some((spot, _)) = found.as_ref().filter(|(_, found)| !found.is_symlink()) {
        ensure!(!spot.is_walks_end(), "refusing to replace {name}");
        let (spot, backup) = (spot.clone(), arguments.text("backupname"));
        ensure!(
            backup.is_some() || arguments.flag("force", false),
            "{name} exists and is not a link; set `force: True` or `backupname`"
        );
        match backup.map(|backup| Path::new(name).with_file_name("").join(backup).display().to_string()) {
            Some(backup) => plan.describe("backup", backup.as_str()).then(move |context| {
                move_to(context, &spot, &backup, &Writing::default(), arguments.flag("force", false))
            }),
            // A file is replaced in one step below. Only a directory has to go first.
            None => plan.then(move |_| {
                Ok(spot.found.as_ref().filter(|found| found.is_dir()).map_or(Ok(()), |_| spot.remove())?)
            }),
        };
    }
    let wanted = writing.attributes;
    link(context, name, &arguments.required("target")?, writing, &mut plan)?;
    if let Some((spot, found)) = found.filter(|_| plan.is_empty()) {
        for (key, value) in attribute_changes(arguments, wanted, Some(&found)) {
            let spot = spot.clone();
            plan.describe(&key, value).then(move |_| Ok(spot.set(wanted)?));
        }
    }
    plan.about(format!("The link {name}"))
}

/// Adds the step that makes `path` a link to `target`, unless it is one.
pub(crate) fn link<'a>(
    context: &Context<'_>,
    path: &str,
    target: &str,
    writing: Writing<'a>,
    plan: &mut Plan<'a>,
) -> Result<()> {
    let present = existing(context, path, KEEP_LINK)?.and_then(|(spot, _)| fs::read_link(spot.path()).ok());
    if present.as_deref() != Some(Path::new(target)) {
        writing.check_parent(context, path)?;
        let (path, target) = (path.to_owned(), target.to_owned());
        plan.describe("new", path.as_str()).then(move |context| {
            let spot = Writing { replaces_link: true, ..writing.clone() }.reach(context, &path)?;
            let staged = spot.staging_spot();
            make_link(target, staged.path())?;
            let placed = staged.set(writing.attributes).and_then(|()| fs::rename(staged.path(), spot.path()));
            placed.inspect_err(|_| drop(staged.clear())).with_context(|| format!("cannot make the link {path}"))
        });
    }
    Ok(())
}

fn move_to(context: &Context<'_>, from: &Spot, path: &str, writing: &Writing<'_>, replaces: bool) -> Result<()> {
    let to = Writing { replaces_link: true, ..writing.clone() }.reach(context, path)?;
    ensure!(to.found.is_none() || (replaces && !to.is_walks_end()), "{path} exists; remove it, or set `force: True`");
    ensure!(!to.overlaps(from)?, "{path} and its source lie inside each other");
    match to.replace_with(from) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            to.copy_from(from, None).and_then(|()| Ok(from.remove()?))
        }
        moved => moved.with_context(|| format!("cannot move to {path}")),
    }
}

pub(crate) fn rename<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (name, source, mut plan) = (task.name, task.arguments.required("source")?, Plan::default());
    let (writing, replaces) = (Writing::of(context, task.arguments, "mode")?, task.arguments.flag("force", false));
    let is_free = replaces || existing(context, name, KEEP_LINK)?.is_none();
    match existing(context, &source, KEEP_LINK)?.filter(|_| is_free) {
        Some((from, _)) => {
            writing.check_parent(context, name)?;
            plan.describe(name, source).then(move |context| move_to(context, &from, name, &writing, replaces));
        }
        None if is_free && context.prediction.expects(Resource::Path(Path::new(&source))) => {
            return Err(context.not_there(&source));
        }
        None => {}
    }
    plan.about(format!("The path {name}"))
}

pub(crate) fn copy<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (arguments, source, mut plan) = (task.arguments, task.arguments.required("source")?, Plan::default());
    let inner = Path::new(&source).file_name().filter(|_| arguments.flag("subdir", false));
    let name = inner.map_or(task.name.into(), |inner| Path::new(task.name).join(inner).display().to_string());
    let (from, original) = existing(context, &source, Walk::default())?.ok_or_else(|| context.not_there(&source))?;
    let is_needed = match existing(context, &name, KEEP_LINK)? {
        None => true,
        Some((to, _)) => arguments.flag("force", false) && fingerprint(&from)? != fingerprint(&to)?,
    };
    if is_needed {
        let writing = Writing { replaces_link: true, ..Writing::of(context, arguments, "mode")? };
        writing.check_parent(context, &name)?;
        let (path, mode) = (name.clone(), writing.attributes.mode.filter(|_| original.is_file()));
        let attributes = (!arguments.flag("preserve", false)).then_some(Attributes { mode, ..writing.attributes });
        plan.describe(&name, source).then(move |context| writing.reach(context, &path)?.copy_from(&from, attributes));
    }
    plan.about(format!("The copy {name}"))
}

/// The names and contents of a file or a whole directory.
fn fingerprint(spot: &Spot) -> Result<Vec<(String, Option<Content>)>> {
    let content = |spot: &Spot| {
        spot.found.as_ref().filter(|found| found.is_file()).map(|_| Content::read(spot.open()?)).transpose()
    };
    let mut all = vec![(String::new(), content(spot)?)];
    spot.visit_below(&mut |path, spot, _| {
        all.push((path.display().to_string(), content(spot)?));
        Ok(true)
    })?;
    Ok(all)
}

/// Without times it sets them to now, and so changes at every run.
pub(crate) fn touch<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (name, mut plan) = (task.name, Plan::default());
    let time = |argument| {
        Ok::<_, anyhow::Error>(
            task.arguments
                .number(argument)?
                .map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())),
        )
    };
    let (accessed, modified) = (time("atime")?, time("mtime")?);
    let writing = Writing::of(context, task.arguments, "mode")?;
    let found = if context.host.path(name).is_dir() {
        existing(context, name, Walk::default())?
    } else {
        regular_file(context, name)?
    };
    let is_right = |(_, found): &(Spot, fs::Metadata)| {
        let (accessed_is, modified_is) = (found.accessed().ok(), found.modified().ok());
        accessed.or(modified).is_some()
            && accessed.or(accessed_is) == accessed_is
            && modified.or(modified_is) == modified_is
    };
    if !found.as_ref().is_some_and(is_right) {
        writing.check_parent(context, name)?;
        plan.describe(if found.is_some() { "touched" } else { "new" }, name).then(move |context| {
            if found.is_none() {
                writing.write(context, name, |_, _| Ok(()))?;
            }
            let times = FileTimes::new().set_accessed(accessed.unwrap_or_else(SystemTime::now));
            Ok(writing
                .reach(context, name)?
                .open()?
                .set_times(times.set_modified(modified.unwrap_or_else(SystemTime::now)))?)
        });
    }
    plan.about(format!("The file {name}"))
}
