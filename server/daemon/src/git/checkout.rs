//! Writes out a commit with its submodules. `git submodule` is not used, so that a `.gitmodules` decides nothing but
//! which repository is read, and each fetch gets only the credential that is meant for its host.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use fleetd_shared::{fs, limits};
use tokio::task::spawn_blocking;

use super::repository::{Listing, Repository};
use crate::config::git::GitSettings;
use crate::config::git_url::GitUrl;
use crate::error::{Error, Result};

/// The server's folder for git.
pub(super) struct Workspace<'a> {
    settings: &'a GitSettings,
    repositories: PathBuf,
    /// It has no link in it.
    pub checkout: PathBuf,
}

/// One repository's share of the checkout.
struct Part {
    url: GitUrl,
    commit: String,
    /// From the top of the checkout.
    path: PathBuf,
}

/// What the checkout has so far.
#[derive(Default)]
struct Written {
    files: usize,
    bytes: u64,
    submodules: usize,
    repositories: BTreeSet<PathBuf>,
}

impl<'a> Workspace<'a> {
    pub fn open(folder: &Path, settings: &'a GitSettings) -> Result<Self> {
        fs::create_private_dir(folder)?;
        let folder = folder.canonicalize()?;
        Ok(Self { settings, repositories: folder.join("repositories"), checkout: folder.join("checkout") })
    }

    pub async fn followed_repository(&self) -> Result<Repository<'a>> {
        Repository::open(&self.repositories, self.settings.url.clone(), self.settings).await
    }

    pub async fn check_out(&self, commit: &str) -> Result<()> {
        self.remove_checkout().await?;
        fs::create_private_dir(&self.checkout)?;
        let mut parts = vec![Part { url: self.settings.url.clone(), commit: commit.into(), path: PathBuf::new() }];
        let mut written = Written::default();
        while let Some(part) = parts.pop() {
            parts.extend(self.write(&part, &mut written).await.map_err(|error| in_submodule(&part.path, error))?);
        }
        let (checkout, repositories) = (self.checkout.clone(), self.repositories.clone());
        let finish = move || {
            set_usual_modes(checkout)?;
            remove_all_but(&repositories, &written.repositories)
        };
        Ok(spawn_blocking(finish).await??)
    }

    pub async fn remove_checkout(&self) -> Result<()> {
        fs::if_exists(tokio::fs::remove_dir_all(&self.checkout).await)?;
        Ok(())
    }

    /// Gives its submodules.
    async fn write(&self, part: &Part, written: &mut Written) -> Result<Vec<Part>> {
        let folder = self.checkout.join(&part.path);
        if !folder.canonicalize().is_ok_and(|real| real == folder) {
            return Err(Error::invalid("its path leads through a link", "add it at another path"));
        }
        let repository = Repository::open(&self.repositories, part.url.clone(), self.settings).await?;
        written.repositories.insert(repository.folder.clone());
        repository.fetch_commit(&part.commit).await?;
        let listing = repository.list(&part.commit).await?;
        written.add(&listing)?;
        repository.write_files(&part.commit, &folder).await?;
        if listing.submodules.is_empty() {
            return Ok(Vec::new());
        }

        let entries = repository.submodules(&part.commit).await?;
        let mut parts = Vec::new();
        for (path, commit) in listing.submodules {
            let unlisted = || Error::invalid(format!(".gitmodules has no entry for {path}"), "add one, or remove it");
            let entry = entries.iter().find(|entry| entry.path == path).ok_or_else(unlisted)?;
            if !entry.is_left_out {
                let url = repository.url.submodule(&entry.url);
                let url = url.map_err(|problem| in_submodule(path.as_ref(), Error::Invalid(problem)))?;
                parts.push(Part { url, commit, path: part.path.join(path) });
            }
        }
        Ok(parts)
    }
}

impl Written {
    fn add(&mut self, listing: &Listing) -> Result<()> {
        self.files += listing.files;
        self.bytes = self.bytes.saturating_add(listing.bytes);
        self.submodules += listing.submodules.len();
        let limit = if self.files > limits::GIT_FILES {
            format!("{} files", limits::GIT_FILES)
        } else if self.bytes > limits::GIT_CHECKOUT as u64 {
            limits::bytes(limits::GIT_CHECKOUT)
        } else if self.submodules > limits::GIT_SUBMODULES {
            format!("{} submodules", limits::GIT_SUBMODULES)
        } else {
            return Ok(());
        };
        Err(Error::invalid(
            format!("the commit is over the limit of {limit}"),
            "give the fleet a repository of its own",
        ))
    }
}

fn in_submodule(path: &Path, mut error: Error) -> Error {
    if let Error::Invalid(problem) | Error::Unavailable(problem) = &mut error
        && path != Path::new("")
    {
        problem.cause = format!("the submodule {}: {}", path.display(), problem.cause);
    }
    error
}

/// The server's umask is a strict one, and `mode: keep` would hand that on to the machines.
fn set_usual_modes(top: PathBuf) -> io::Result<()> {
    let mut folders = vec![top];
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            let found = entry.metadata()?;
            if found.is_dir() {
                folders.push(entry.path());
            } else if found.is_file() {
                let mode = if found.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
                std::fs::set_permissions(entry.path(), Permissions::from_mode(mode))?;
            }
        }
    }
    Ok(())
}

fn remove_all_but(folder: &Path, kept: &BTreeSet<PathBuf>) -> io::Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        if !kept.contains(&path) {
            std::fs::remove_dir_all(path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_hold_for_a_commit_and_its_submodules_together() {
        let half_the_files = Listing { files: limits::GIT_FILES / 2 + 1, ..Listing::default() };
        let half_the_bytes = Listing { bytes: limits::GIT_CHECKOUT as u64 / 2 + 1, ..Listing::default() };
        let submodules = vec![Default::default(); limits::GIT_SUBMODULES / 2 + 1];
        for half in [half_the_files, half_the_bytes, Listing { submodules, ..Listing::default() }] {
            let mut written = Written::default();
            written.add(&half).unwrap();
            assert!(written.add(&half).unwrap_err().to_string().contains("over the limit"));
        }
    }
}
