//! Stores the fleet directory of a checkout, as the CLI would have sent it.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fleetd_provision::fleet::FLEET_FILE;
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::presence::{has_file, has_folder};
use fleetd_shared::tree::Tree;
use fleetd_store::{Batch, Files};
use tokio::task::spawn_blocking;

use crate::api::Manifest;
use crate::config::git::GitSettings;
use crate::directory::{FleetDirectory, Variables};
use crate::error::{Error, Result};
use crate::revisions::Revisions;

/// What git holds in place of a file that is in Git LFS starts with this.
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";
const LFS_POINTER_SIZE: u64 = 1024;

/// From the fleet directory, unless they are absolute.
struct VarFiles<'a>(&'a [PathBuf]);

impl Variables for VarFiles<'_> {
    fn add_to(&self, directory: &mut FleetDirectory) -> anyhow::Result<()> {
        let files: Vec<PathBuf> = self.0.iter().map(|file| directory.root.join(file)).collect();
        directory.add_var_files(&files)
    }
}

pub(super) async fn store(revisions: &Revisions, checkout: &Path, settings: &GitSettings) -> Result<Digest> {
    let (checkout, settings) = (checkout.to_owned(), settings.clone());
    let read = move || read(&checkout, &settings).map_err(|error| as_mistake(error, &checkout));
    let (directory, manifest) = spawn_blocking(read).await??;
    store_files(&revisions.snapshots.files, Arc::new(directory), &manifest).await?;
    let stored = revisions.snapshots.store(manifest).await?;
    stored.snapshot.ok_or_else(|| Error::Internal("the checkout changed while it was being stored".into()))
}

fn read(checkout: &Path, settings: &GitSettings) -> anyhow::Result<(FleetDirectory, Manifest)> {
    let root = checkout.join(&settings.folder);
    if !has_file(&root.join(FLEET_FILE))? && !has_folder(&root.join("states"))? {
        let cause = format!("the commit has neither {} nor states/ beside it", root.join(FLEET_FILE).display());
        return Err(Diagnostic::error(cause).hint("check git-folder in the server's settings").into());
    }
    let directory = FleetDirectory::read_in_checkout(&root, checkout, &VarFiles(&settings.var_files))?;
    let manifest = directory.manifest()?;
    for (path, _) in manifest.files.iter().filter(|(_, entry)| entry.content.size < LFS_POINTER_SIZE) {
        if bytes_of(&directory, path)?.starts_with(LFS_POINTER) {
            let cause = format!("{} is in Git LFS, which the server does not fetch", directory.shown(path));
            return Err(Diagnostic::error(cause).hint("commit the file itself, or have a state download it").into());
        }
    }
    Ok((directory, manifest))
}

/// With paths as the repository has them.
fn as_mistake(error: anyhow::Error, checkout: &Path) -> Error {
    let mut mistake = match error.downcast::<Diagnostic>() {
        Ok(mistake) => mistake,
        Err(other) => return Error::Internal(format!("{other:#}").into()),
    };
    let prefix = format!("{}/", checkout.display());
    mistake.texts_mut().for_each(|text| *text = text.replace(&prefix, ""));
    mistake.into()
}

async fn store_files(files: &Files, directory: Arc<FleetDirectory>, manifest: &Manifest) -> Result<()> {
    let missing = files.missing(manifest.files.values().map(|entry| entry.content.digest).collect()).await?;
    let mut missing = HashSet::<Digest>::from_iter(missing);
    let mut small = Batch::default();
    for (path, entry) in &manifest.files {
        if !missing.remove(&entry.content.digest) {
            continue;
        }
        let (directory, path) = (directory.clone(), path.clone());
        if entry.content.size > limits::BATCHED_FILE as u64 {
            let mut upload = files.local.upload()?;
            let copy = move || io::copy(&mut directory.open(&path)?, &mut upload).and_then(|_| upload.finish());
            files.share(spawn_blocking(copy).await??.digest).await?;
        } else if let Some(full) = small.add(spawn_blocking(move || bytes_of(&directory, &path)).await??) {
            files.put_all(full).await?;
        }
    }
    Ok(files.put_all(small.take()).await?)
}

fn bytes_of(directory: &FleetDirectory, path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    directory.open(path)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}
