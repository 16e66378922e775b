//! The `file.*` states, and the ways in which any state reads and writes a file.

mod clean;
pub(super) mod directory;
mod editor;
pub(super) mod edits;
pub(super) mod managed;
pub(super) mod names;
pub(super) mod recurse;
pub(super) mod rewritten;
pub(super) mod serialize;

use std::fs::{File, Metadata};
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use fleetd_shared::fs::StagedFile;
use fleetd_shared::units::Mode;
use fleetd_shared::{JsonMap, limits};

pub(super) use self::editor::{edit_bytes, read_text};
use super::Context;
use super::plan::Plan;
use super::text::document::CarriageReturns;
use crate::arguments::Arguments;
use crate::host::files::{self, Attributes, Spot, Walk};
use crate::host::in_place;
use crate::shell::shell_command;
use crate::states::prediction::Resource;

pub(super) const KEEP_LINK: Walk = Walk { parents: None, keep_last_link: true };

/// What is at a path, if anything.
pub(super) fn existing(context: &Context<'_>, path: &str, walk: Walk) -> Result<Option<(Spot, Metadata)>> {
    if context.prediction.is_removed(path) {
        return Ok(None);
    }
    Ok(files::find(context.host.root(), Path::new(path), walk)?
        .and_then(|spot| Some((spot.found.clone()?, spot)))
        .map(|(found, spot)| (spot, found)))
}

pub(super) fn regular_file(context: &Context<'_>, path: &str) -> Result<Option<(Spot, Metadata)>> {
    match existing(context, path, Walk::default())? {
        Some((spot, found)) if !found.is_file() && spot.through_link => {
            bail!("{path} is a link to something that is not a regular file; remove the link first")
        }
        Some((_, found)) if !found.is_file() => bail!("{path} exists and is not a regular file; remove it first"),
        found => Ok(found),
    }
}

pub(super) fn is_same_file(context: &Context<'_>, left: &str, right: &str) -> Result<bool> {
    let identity = |path| -> Result<_> {
        Ok(existing(context, path, Walk::default())?.map(|(_, found)| (found.dev(), found.ino())))
    };
    let found = identity(left)?;
    Ok(Path::new(left) == Path::new(right) || (found.is_some() && found == identity(right)?))
}

/// How a file comes to be.
#[derive(Clone, Default)]
pub(super) struct Writing<'a> {
    pub attributes: Attributes,
    /// Missing parents are created like this.
    pub parents: Option<Attributes>,
    pub umask: Option<u32>,
    /// An ending for a copy beside the file, or `minion` for one in the agent's folder.
    pub backup: Option<String>,
    /// Arguments whose `check_cmd` must accept the new file.
    pub checked_by: Option<Arguments<'a>>,
    pub hides_diff: bool,
    /// Whether a link at the path is replaced, where its target would otherwise be.
    pub replaces_link: bool,
    /// Whether the file's other names get the new content too.
    pub keeps_hard_links: bool,
    pub carriage_returns: CarriageReturns,
}

impl<'a> Writing<'a> {
    /// For a file of the system whose folder may not exist yet.
    pub fn with_parents() -> Self {
        Self { parents: Some(Attributes::default()), ..Self::default() }
    }

    /// From the arguments that file states have in common.
    pub fn of(context: &Context<'_>, arguments: Arguments<'a>, mode_argument: &str) -> Result<Self> {
        let attributes = Attributes { mode: arguments.mode(mode_argument)?, ..context.owner(&arguments)? };
        let parent_mode =
            arguments.mode("dir_mode")?.or(attributes.mode.map(|mode| mode & 0o777 | (mode & 0o444) >> 2));
        Ok(Self {
            attributes,
            parents: arguments.flag("makedirs", false).then_some(Attributes { mode: parent_mode, ..attributes }),
            umask: arguments.mode("umask")?,
            backup: arguments
                .text("backup")
                .filter(|ending| !ending.is_empty() && arguments.optional_flag("backup") != Some(false)),
            hides_diff: !arguments.flag("show_changes", true) || !arguments.flag("show_diff", true),
            ..Self::default()
        })
    }

    pub fn new_mode(&self, widest: u32) -> u32 {
        widest & !self.umask.unwrap_or(0o022)
    }

    /// The mode of a new file with this content, if that holds a secret and the state gives no mode.
    fn mode_for_secrets(&self, context: &Context<'_>, content: impl Read) -> Result<Option<u32>> {
        if self.attributes.mode.is_some() || context.secrets.is_empty() {
            return Ok(None);
        }
        // Nothing longer is rendered, so no secret gets further in.
        let mut bytes = Vec::new();
        content.take(limits::TEXT as u64).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let holds_one = context.secrets.iter().any(|secret| text.contains(secret.expose()));
        Ok(holds_one.then(|| self.new_mode(if self.attributes.gid.is_some() { 0o640 } else { 0o600 })))
    }

    /// Every file that a state makes with no mode given gets its mode from here.
    fn new_file_mode(&self, context: &Context<'_>, content: &mut File) -> Result<u32> {
        content.rewind()?;
        Ok(self.mode_for_secrets(context, content)?.unwrap_or_else(|| self.new_mode(0o666)))
    }

    /// Fails if the path has no parent and will get none.
    pub fn check_parent(&self, context: &Context<'_>, path: &str) -> Result<()> {
        if self.parents.is_some() || files::find(context.host.root(), Path::new(path), KEEP_LINK)?.is_some() {
            return Ok(());
        }
        context.missing(Resource::Path(Path::new(path).parent().unwrap_or(Path::new("/"))), no_parent(path))
    }

    pub fn reach(&self, context: &Context<'_>, path: &str) -> Result<Spot> {
        let walk = Walk { parents: self.parents, keep_last_link: self.replaces_link };
        files::find(context.host.root(), Path::new(path), walk)?.with_context(|| no_parent(path))
    }

    /// The file gets all of the new content, or keeps the old. Its owner, mode and extended attributes stay.
    pub fn write(
        &self,
        context: &mut Context<'_>,
        path: &str,
        fill: impl FnOnce(&mut Context<'_>, &mut File) -> Result<()>,
    ) -> Result<()> {
        let Some(Prepared { spot, staged, mode }) = self.prepare(context, path, fill)? else { return Ok(()) };
        staged.commit(&spot.path(), mode).with_context(|| format!("cannot write {path}"))
    }

    /// All of a write but its last step. `None` if the file cannot be replaced, and has been written into instead.
    fn prepare(
        &self,
        context: &mut Context<'_>,
        path: &str,
        fill: impl FnOnce(&mut Context<'_>, &mut File) -> Result<()>,
    ) -> Result<Option<Prepared>> {
        let spot = self.reach(context, path)?;
        let found = spot.found.as_ref().filter(|found| found.is_file());
        let attributes = found.map_or(self.attributes, |found| self.attributes.over(found));
        let mut staged = spot.stage(attributes).with_context(|| format!("cannot write beside {path}"))?;
        fill(context, staged.file()).with_context(|| format!("{path} is left as it was"))?;
        self.run_check(context, path, &mut staged)?;
        if let Some(found) = found {
            self.back_up(context, path, &spot, found)?;
            // A former owner may still have the file open, and must not read what is written now.
            let keeps_owner = attributes.uid.is_none_or(|uid| uid == found.uid());
            if (self.keeps_hard_links && found.nlink() > 1 && keeps_owner) || spot.is_mount_point() {
                // This refuses a link to someone else's file, before anything of that file changes.
                spot.open_for_writing().with_context(|| format!("cannot write {path}"))?;
                // A narrower mode must be there before the content is.
                spot.set(attributes)?;
                staged.file().rewind()?;
                in_place::write(context.host, path, &spot, staged.file())
                    .with_context(|| format!("cannot write {path}"))?;
                return Ok(None);
            }
            spot.copy_extended_attributes(staged.file())
                .with_context(|| format!("cannot keep the extended attributes of {path}"))?;
        }
        let mode = attributes.mode.map_or_else(|| self.new_file_mode(context, staged.file()), Ok)?;
        Ok(Some(Prepared { staged, spot, mode }))
    }

    fn run_check(&self, context: &Context<'_>, path: &str, staged: &mut StagedFile) -> Result<()> {
        let Some(arguments) = self.checked_by.filter(|arguments| arguments.get("check_cmd").is_some()) else {
            return Ok(());
        };
        let name = staged.name(&arguments.text_or("tmp_ext", ""))?.canonicalize()?;
        for command in arguments.texts("check_cmd") {
            let script = format!("{command} {}", fleetd_shared::text::shell_quote(&name.to_string_lossy()));
            let output = shell_command(context.host, &script, &Arguments(&JsonMap::new()))?.merge_streams().run()?;
            let said = output.stdout;
            ensure!(output.code == 0, "check_cmd refused the new content, so {path} is left as it was: {said}");
        }
        Ok(())
    }

    fn back_up(&self, context: &Context<'_>, path: &str, spot: &Spot, found: &Metadata) -> Result<()> {
        let Some(ending) = &self.backup else { return Ok(()) };
        if ending == "minion" {
            let copy = format!("backups{path}_{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.6f"));
            let copy = context.host.data_dir.join(copy.replace("/../", "/"));
            fleetd_shared::fs::create_private_dir(copy.parent().unwrap_or(&copy))?;
            return Ok(std::io::copy(&mut spot.open()?, &mut File::create_new(copy)?).map(drop)?);
        }
        let beside = Writing { attributes: Attributes::of(found), replaces_link: true, ..Writing::default() };
        let copy = beside.reach(context, &format!("{path}{ending}"))?;
        let write = || {
            let mut staged = copy.stage(beside.attributes)?;
            std::io::copy(&mut spot.open()?, staged.file())?;
            // Without the ACL, the same mode could let more people read it.
            spot.copy_extended_attributes(staged.file())?;
            staged.commit(&copy.path(), found.mode() & 0o7777)
        };
        write().with_context(|| format!("cannot write {path}{ending}, so {path} is left as it was"))
    }
}

/// A file's new content, which only its owner can read so far, and the place and the mode that it is to have.
struct Prepared {
    staged: StagedFile,
    /// It holds the directory open through which `staged` is reached, and so is dropped after it.
    spot: Spot,
    mode: u32,
}

fn no_parent(path: &str) -> String {
    format!(
        "the parent directory of {path} does not exist; add `makedirs: True`, or a file.directory state before this one"
    )
}

pub(super) fn diff(old: &str, new: &str) -> String {
    if old.len().max(new.len()) > limits::DIFF {
        return "Replace the content".into();
    }
    let diff = similar::TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(old, new);
    diff.unified_diff().header("", "").to_string()
}

pub(super) fn attribute_changes(arguments: Arguments<'_>, wanted: Attributes, found: Option<&Metadata>) -> JsonMap {
    let present = found.map(Attributes::of).unwrap_or_default();
    let differences = [
        ("user", wanted.uid.is_some() && wanted.uid != present.uid, arguments.text("user")),
        ("group", wanted.gid.is_some() && wanted.gid != present.gid, arguments.text("group")),
        ("mode", wanted.mode != present.mode, wanted.mode.map(|mode| Mode(mode).to_string())),
    ];
    differences
        .into_iter()
        .filter_map(|(key, differs, value)| Some((key.into(), value.filter(|_| differs)?.into())))
        .collect()
}

/// Adds the step that gives a file that is there the owner and the mode that a state names.
fn fix_attributes(
    context: &Context<'_>,
    path: &str,
    arguments: Arguments<'_>,
    wanted: Attributes,
    plan: &mut Plan<'_>,
) -> Result<()> {
    let Some((spot, found)) = regular_file(context, path)? else { return Ok(()) };
    let changes = attribute_changes(arguments, wanted, Some(&found));
    if !changes.is_empty() {
        changes.into_iter().for_each(|(key, value)| _ = plan.describe(&key, value));
        plan.then(move |_| Ok(spot.set(wanted)?));
    }
    Ok(())
}
