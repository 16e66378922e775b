//! Reaches files without following a link that another user could have planted.
//!
//! A path is walked one name at a time from an open directory, so swapping a part of it meanwhile changes nothing.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fleetd_shared::fs::{StagedFile, if_exists};
use nix::fcntl::{OFlag, readlinkat};
use nix::unistd::geteuid;
use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};

const LINKS_FOLLOWED: usize = 40;

/// Owner and mode. What is `None` is left as it is.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Attributes {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

impl Attributes {
    pub fn of(metadata: &Metadata) -> Self {
        Self { uid: Some(metadata.uid()), gid: Some(metadata.gid()), mode: Some(metadata.mode() & 0o7777) }
    }

    pub fn or(self, other: Self) -> Self {
        Self { uid: self.uid.or(other.uid), gid: self.gid.or(other.gid), mode: self.mode.or(other.mode) }
    }

    /// These, with the rest from what is there. A program that changes hands does not keep its set-id bits unasked.
    pub fn over(self, present: &Metadata) -> Self {
        let mut kept = Self::of(present);
        let merged = self.or(kept);
        if present.is_file() && (merged.uid, merged.gid) != (kept.uid, kept.gid) {
            kept.mode = kept.mode.map(|mode| mode & !0o6000);
        }
        self.or(kept)
    }

    /// The owner goes first, because changing it clears the set-id bits.
    fn apply(self, file: &File) -> io::Result<()> {
        fchown(file, self.uid, self.gid)?;
        self.mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))
    }
}

/// A name in an open directory. It need not exist.
pub(crate) struct Spot {
    directory: File,
    name: OsString,
    /// What is there now.
    pub found: Option<Metadata>,
    /// Whether the last name of the path was a link that led here.
    pub through_link: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Walk {
    /// Missing parents are created like this. Without it, a missing parent gives `None`.
    pub parents: Option<Attributes>,
    /// Stop at a link in the last place, to replace it.
    pub keep_last_link: bool,
}

/// Walks `path` as if `root` were `/`.
pub(crate) fn find(root: &Path, path: &Path, walk: Walk) -> Result<Option<Spot>> {
    ensure!(path.is_absolute(), "{} is not an absolute path", path.display());
    let mut directories = vec![File::open(root)?];
    let mut walked = PathBuf::from("/");
    let mut names = names_of(path);
    let (mut links, mut through_link) = (0, false);
    loop {
        let name = names.pop_front().unwrap_or_else(|| ".".into());
        if name == ".." {
            if walked.pop() {
                directories.pop();
            }
            continue;
        }
        let here = inside(&directories[directories.len() - 1], &name);
        let shown = walked.join(&name);
        let opened =
            if_exists(open(&here, OFlag::O_PATH)).with_context(|| format!("cannot reach {}", shown.display()))?;
        let found = opened.as_ref().map(File::metadata).transpose()?;
        let is_last = names.is_empty();
        match (opened, found) {
            (Some(link), Some(metadata)) if metadata.is_symlink() && !(is_last && walk.keep_last_link) => {
                if metadata.uid() != 0 && metadata.uid() != geteuid().as_raw() {
                    bail!("{} is a link that uid {} controls, so it is not followed", shown.display(), metadata.uid());
                }
                links += 1;
                ensure!(links <= LINKS_FOLLOWED, "{} leads through too many links", path.display());
                let target = PathBuf::from(readlinkat(&link, "")?);
                if target.is_absolute() {
                    directories.truncate(1);
                    walked = "/".into();
                }
                names = names_of(&target).into_iter().chain(names).collect();
                through_link |= is_last;
            }
            (_, found) if is_last => {
                return Ok(directories.pop().map(|directory| Spot { directory, name, found, through_link }));
            }
            (Some(directory), Some(metadata)) => {
                ensure!(metadata.is_dir(), "{} is not a directory", shown.display());
                directories.push(directory);
                walked = shown;
            }
            _ => {
                let Some(attributes) = walk.parents else { return Ok(None) };
                create_directory(&here, attributes).with_context(|| format!("cannot create {}", shown.display()))?;
                names.push_front(name);
            }
        }
    }
}

impl Spot {
    /// Valid only while this value lives.
    pub fn path(&self) -> PathBuf {
        inside(&self.directory, &self.name)
    }

    pub fn open(&self) -> io::Result<File> {
        open(&self.path(), OFlag::O_NONBLOCK)
    }

    pub fn set(&self, attributes: Attributes) -> io::Result<()> {
        let file = self.open()?;
        attributes.over(&file.metadata()?).apply(&file)
    }

    pub fn create_directory(&self, attributes: Attributes) -> io::Result<()> {
        create_directory(&self.path(), attributes)
    }

    /// A private file beside this one, already with its owner, to be committed to [`Self::path`].
    pub fn stage(&self, attributes: Attributes) -> io::Result<StagedFile> {
        let mut staged = StagedFile::new(&inside(&self.directory, ""))?;
        Attributes { mode: None, ..attributes }.apply(staged.file())?;
        Ok(staged)
    }

    /// Gives a replacement the SELinux label and the ACL of the file that is there.
    pub fn copy_labels(&self, replacement: &File) -> io::Result<()> {
        let (present, mut value) = (self.open()?, vec![0; 1 << 16]);
        for name in ["security.selinux", "system.posix_acl_access"] {
            if let Ok(size) = fgetxattr(&present, name, &mut value[..]) {
                fsetxattr(replacement, name, &value[..size], XattrFlags::empty())?;
            }
        }
        Ok(())
    }

    /// Removes a file or a link, if there is one.
    pub fn clear(&self) -> io::Result<()> {
        if_exists(fs::remove_file(self.path())).map(drop)
    }
}

fn names_of(path: &Path) -> VecDeque<OsString> {
    let is_step = |part: &Component<'_>| matches!(part, Component::Normal(_) | Component::ParentDir);
    path.components().filter(is_step).map(|part| part.as_os_str().into()).collect()
}

fn inside(directory: &File, name: impl AsRef<Path>) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name)
}

fn open(path: &Path, flags: OFlag) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags((flags | OFlag::O_NOFOLLOW).bits()).open(path)
}

fn create_directory(path: &Path, attributes: Attributes) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)?;
    attributes.or(Attributes { mode: Some(0o755), ..Attributes::default() }).apply(&open(path, OFlag::O_DIRECTORY)?)
}
