//! The fleet directory on disk, as a tree: a working copy for the CLI, or the checkout of a commit for the server.

mod playbook;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetd_provision::fleet::{
    ClearCredential, Document, FLEET_FILE, Outside, Roots, image_files, image_path, include_path, is_vms_file,
    playbook_path, playbook_paths, var_file_path,
};
use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::presence::{self, has_file, has_folder};
use fleetd_shared::tree::{Tree, USUAL_MODE, keys_under};
use fleetd_shared::yaml::Node;
use fleetd_shared::{fs, limits};

use crate::api::{Entry, Manifest};
use crate::secrets::SECRETS_FILE;

/// Values for the fleet's variables that come from outside its files.
pub trait Variables {
    fn add_to(&self, directory: &mut FleetDirectory) -> Result<()>;
}

/// The folder that no link and no path may lead out of. By default there is none.
#[derive(Default)]
struct Boundary(Option<PathBuf>);

impl Boundary {
    /// A path that leads nowhere passes, since nothing can be read through it. One that is too long to resolve does
    /// not, because it can still be opened.
    fn check(&self, path: &Path) -> Result<()> {
        let Some(folder) = &self.0 else { return Ok(()) };
        let leads_out = match path.canonicalize() {
            Ok(real) => !real.starts_with(folder),
            Err(_) => path.metadata().is_ok(),
        };
        if leads_out {
            let mistake = Diagnostic::error(format!("{} leads out of the repository", path.display()));
            return Err(mistake.hint("commit the files themselves, or add them as a submodule").into());
        }
        Ok(())
    }
}

fn bad_input(message: String) -> anyhow::Error {
    Diagnostic::error(message).into()
}

#[derive(Default)]
pub struct FleetDirectory {
    pub root: PathBuf,
    /// From a path in the tree to the file on disk.
    files: BTreeMap<String, PathBuf>,
    /// What some of those paths hold, whatever is on disk.
    in_memory: BTreeMap<String, Vec<u8>>,
    empty_folders: BTreeSet<String>,
    /// Links can lead to one folder in very many ways, and each counts.
    folders_read: usize,
    boundary: Boundary,
}

impl FleetDirectory {
    /// Only fleet.yaml and vms/, which need not be valid for this.
    pub fn declarations(root: &Path) -> Result<Self> {
        Self::declarations_within(root, Boundary::default())
    }

    fn declarations_within(root: &Path, boundary: Boundary) -> Result<Self> {
        boundary.check(root)?;
        let mut directory = Self { root: root.into(), boundary, ..Self::default() };
        if has_file(&root.join(FLEET_FILE))? {
            directory.add_named(FLEET_FILE, root.join(FLEET_FILE))?;
        }
        directory.set_roots("vms", usual_folder(root, "vms")?.as_slice())?;
        Ok(directory)
    }

    /// Adds the variables and the included files, and gives the roots that fleet.yaml names.
    pub fn add_includes(&mut self, overrides: &impl Variables) -> Result<Roots> {
        overrides.add_to(self)?;
        let Outside { roots, includes } = Outside::read(self)?;
        includes.iter().try_for_each(|entry| self.include(entry))?;
        Ok(roots)
    }

    /// Later files win over earlier ones.
    pub fn add_var_files(&mut self, files: &[PathBuf]) -> Result<()> {
        for (index, file) in files.iter().enumerate() {
            // One from elsewhere was named by whoever runs the program, and not by the files.
            if file.starts_with(&self.root) {
                self.boundary.check(file)?;
            }
            let bytes = fs::read_limited(file, limits::TEXT)
                .map_err(|error| bad_input(format!("{}; check --var-file", fs::at(file, "read", error))))?;
            self.add_bytes(&var_file_path(index), file.clone(), bytes);
        }
        Ok(())
    }

    pub fn read(root: &Path, overrides: &impl Variables) -> Result<Self> {
        Self::read_within(root, Boundary::default(), overrides)
    }

    /// For files that someone else wrote. They get nothing of this machine that is outside `checkout`.
    pub(crate) fn read_in_checkout(root: &Path, checkout: &Path, overrides: &impl Variables) -> Result<Self> {
        Self::read_within(root, Boundary(Some(checkout.canonicalize()?)), overrides)
    }

    fn read_within(root: &Path, boundary: Boundary, overrides: &impl Variables) -> Result<Self> {
        let mut directory = Self::declarations_within(root, boundary)?;
        if has_file(&root.join(SECRETS_FILE))? {
            directory.add_named(SECRETS_FILE, root.join(SECRETS_FILE))?;
        }
        let Roots { states, pillar } = directory.add_includes(overrides)?;
        for (section, declared) in [("states", &states[..]), ("pillar", &pillar[..]), ("cloud-init", &[])] {
            let resolve = |folder: &Node| {
                let path = Some(root.join(folder.text()?)).filter(|path| path.is_dir());
                path.ok_or_else(|| {
                    folder
                        .error("this is not a directory")
                        .hint("write a path from the fleet directory, or an absolute one")
                })
            };
            let mut folders: Vec<PathBuf> = declared.iter().map(resolve).collect::<Result<_, _>>()?;
            if declared.is_empty() {
                folders.extend(usual_folder(root, section)?);
            }
            directory.set_roots(section, &folders)?;
        }
        // Loading the fleet reports the mistakes.
        let documents = Document::read_all(&directory).unwrap_or_default();
        directory.add_ca_files(&documents)?;
        for written in image_files(&documents).iter().filter(|written| root.join(written).is_file()) {
            directory.add_named(&image_path(written), root.join(written))?;
        }
        for written in playbook_paths(&documents).iter().filter(|written| root.join(written).is_file()) {
            let digest = playbook::digest(root, &root.join(written), &directory.boundary)?;
            directory.add_bytes(&playbook_path(written), root.join(written), digest.to_string().into());
        }
        Ok(directory)
    }

    fn include(&mut self, entry: &Node) -> Result<()> {
        let file = self.root.join(entry.text()?);
        let real = file.canonicalize().ok().filter(|real| real.is_file()).ok_or_else(|| {
            entry
                .error(format!("there is no file {}", file.display()))
                .hint("name one file, by its path from the fleet directory or an absolute one")
        })?;
        if self.files.iter().any(|(path, file)| is_declaration(path) && file.canonicalize().is_ok_and(|it| it == real))
        {
            return Err(entry.error("the fleet reads this file already").hint("remove this entry").into());
        }
        self.add_named(&include_path(entry.text()?), file)
    }

    /// Each `ca_file`. Other certificates and keys that lie here stay here.
    fn add_ca_files(&mut self, documents: &[Document]) -> Result<()> {
        let mut certificates: Vec<String> =
            std::fs::read_dir(&self.root)?.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        certificates
            .retain(|name| (name.ends_with(".pem") || name.ends_with(".crt")) && self.root.join(name).is_file());
        for named in fleetd_provision::fleet::certificate_files(documents) {
            if let Some(name) = certificates.iter().find(|name| *name == named.trim_start_matches("./")) {
                self.add_named(name, self.root.join(name))?;
            }
        }
        Ok(())
    }

    /// Puts these bytes in the tree as if `file` held them.
    pub fn add_bytes(&mut self, path: &str, file: PathBuf, bytes: Vec<u8>) {
        self.add(path, file);
        self.in_memory.insert(path.into(), bytes);
    }

    /// Where a path's file is, or would be.
    pub fn on_disk(&self, path: &str) -> PathBuf {
        self.files.get(path).cloned().unwrap_or_else(|| self.root.join(path))
    }

    pub fn add(&mut self, path: &str, file: PathBuf) {
        self.files.insert(path.into(), file);
    }

    /// For a file that the directory's own files or links lead to.
    fn add_named(&mut self, path: &str, file: PathBuf) -> Result<()> {
        self.boundary.check(&file)?;
        self.add(path, file);
        Ok(())
    }

    /// Makes these folders a section of the tree. The first that has a file wins.
    pub fn set_roots(&mut self, section: &str, folders: &[PathBuf]) -> Result<()> {
        let prefix = format!("{section}/");
        self.files.retain(|path, _| !path.starts_with(&prefix));
        self.empty_folders.retain(|path| !path.starts_with(&prefix));
        let resolve = |folder: &PathBuf| {
            folder.canonicalize().map_err(|error| bad_input(fs::at(folder, "read", error).to_string()))
        };
        folders.iter().try_for_each(|folder| self.boundary.check(folder))?;
        let roots: Vec<PathBuf> = folders.iter().map(resolve).collect::<Result<_>>()?;
        folders.iter().try_for_each(|folder| self.walk(folder, &prefix, &roots, &mut Vec::new()))
    }

    /// `above` holds the folders that led here, so that a link back to one of them is not followed for ever.
    fn walk(&mut self, folder: &Path, prefix: &str, roots: &[PathBuf], above: &mut Vec<PathBuf>) -> Result<()> {
        let real = folder.canonicalize().map_err(|error| presence::unreadable(folder, error))?;
        if above.contains(&real) {
            return Ok(());
        }
        self.folders_read += 1;
        if self.folders_read > limits::REVISION_FILES {
            let limit = format!("the limit of {} folders", limits::REVISION_FILES);
            return Err(bad_input(format!("{} is past {limit}; move what states do not need", folder.display())));
        }
        above.push(real);
        let mut is_empty = true;
        for entry in std::fs::read_dir(folder).map_err(|error| presence::unreadable(folder, error))? {
            let entry = entry.map_err(|error| presence::unreadable(folder, error))?;
            let path = entry.path();
            let refuse = |why: &str| Err(bad_input(format!("{} {why}", path.display())));
            let Ok(name) = entry.file_name().into_string() else {
                return refuse("has a name that is not UTF-8; rename it");
            };
            if is_clutter(&name) {
                continue;
            }
            is_empty = false;
            let mut kind = entry.file_type()?;
            if kind.is_symlink() {
                presence::look(&path)?;
                let target = path.canonicalize().map_err(|error| presence::unreadable(&path, error))?;
                if !roots.iter().any(|root| target.starts_with(root)) {
                    return refuse(
                        "is a link that leaves the tree; copy its target in, or list that folder in `fleet.roots`",
                    );
                }
                kind = target.metadata()?.file_type();
            }
            if kind.is_dir() {
                self.walk(&path, &format!("{prefix}{name}/"), roots, above)?;
            } else if !kind.is_file() {
                return refuse("is not a regular file; move it out of the tree");
            } else if self.files.len() >= limits::REVISION_FILES {
                return refuse(&format!(
                    "is past the limit of {} files; move what states do not need",
                    limits::REVISION_FILES
                ));
            } else {
                self.files.entry(format!("{prefix}{name}")).or_insert(path);
            }
        }
        above.pop();
        if is_empty && !above.is_empty() && prefix.starts_with("states/") {
            self.empty_folders.insert(prefix.trim_end_matches('/').into());
        }
        Ok(())
    }

    /// For sending. The server would refuse a credential in the clear, but only once it has stored the file.
    pub fn manifest(&self) -> Result<Manifest> {
        self.edition().refuse(|| ClearCredential::refusal(&Document::read_all(self).ok()?))?;
        let entry = |(path, file): (&String, &PathBuf)| {
            if !self.in_memory.contains_key(path) && file.metadata()?.len() > limits::FILE as u64 {
                return Err(bad_input(format!(
                    "{} is over the limit of {}",
                    file.display(),
                    limits::bytes(limits::FILE)
                )));
            }
            let content = self.content(path).map_err(|error| fs::at(file, "read", error))?;
            let origin = Some(self.shown(path)).filter(|shown| shown != path);
            Ok((
                path.clone(),
                Entry { content, origin, mode: Some(self.mode(path)).filter(|mode| *mode != USUAL_MODE) },
            ))
        };
        Ok(Manifest {
            edition: self.edition(),
            limit: None,
            files: self.files.iter().map(entry).collect::<Result<_>>()?,
            empty_folders: self.empty_folders.iter().cloned().collect(),
        })
    }

    pub fn file(&self, path: &str) -> io::Result<File> {
        if let Some(bytes) = self.in_memory.get(path) {
            let mut file = tempfile::tempfile()?;
            file.write_all(bytes)?;
            return file.rewind().map(|()| file);
        }
        File::open(self.files.get(path).ok_or(io::ErrorKind::NotFound)?)
    }
}

/// For a path in the tree: fleet.yaml, a file of vms/, or an included one.
pub fn is_declaration(path: &str) -> bool {
    path == FLEET_FILE || is_vms_file(path) || path.starts_with(&include_path(""))
}

/// A section's folder in the fleet directory, if it has one.
fn usual_folder(root: &Path, section: &str) -> Result<Option<PathBuf>> {
    if has_folder(&root.join(section))? {
        return Ok(Some(root.join(section)));
    }
    let other_number = section.strip_suffix('s').map_or(format!("{section}s"), String::from);
    let other = root.join(other_number);
    if other.join("top.sls").exists() {
        return Err(presence::not_read(&other.display().to_string(), section).into());
    }
    Ok(None)
}

/// What version control, editors and file managers leave around.
fn is_clutter(name: &str) -> bool {
    [".git", ".hg", ".svn", ".DS_Store", "Thumbs.db"].contains(&name)
        || name.starts_with(".#")
        || name.starts_with("._")
        || name.ends_with('~')
        || (name.starts_with('.') && name.ends_with(".swp"))
}

impl Tree for FleetDirectory {
    fn paths(&self, prefix: &str) -> Vec<&str> {
        keys_under(&self.files, prefix)
    }

    fn contains(&self, path: &str) -> bool {
        self.files.contains_key(path)
    }

    fn open(&self, path: &str) -> io::Result<Box<dyn Read + Send>> {
        match self.in_memory.get(path) {
            Some(bytes) => Ok(Box::new(io::Cursor::new(bytes.clone()))),
            None => Ok(Box::new(self.file(path)?)),
        }
    }

    /// Whether others may write a file depends on the checkout's umask, and is left out.
    fn mode(&self, path: &str) -> u32 {
        let file = self.files.get(path).filter(|_| path.starts_with("states/"));
        file.and_then(|file| file.metadata().ok()).map_or(USUAL_MODE, |found| found.mode() & 0o755)
    }

    fn empty_folders(&self) -> Vec<&str> {
        self.empty_folders.iter().map(String::as_str).collect()
    }

    fn shown(&self, path: &str) -> String {
        self.files
            .get(path)
            .map_or_else(|| path.into(), |file| file.strip_prefix(&self.root).unwrap_or(file).display().to_string())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_whose_real_path_is_too_long_to_resolve_does_not_lead_out() {
        let scratch = tempfile::tempdir().unwrap();
        let (checkout, outside) =
            (scratch.path().canonicalize().unwrap().join("checkout"), scratch.path().join("token"));
        let deep = vec!["d".repeat(250); 12].join("/");
        std::fs::write(&outside, "secret").unwrap();
        std::fs::create_dir_all(checkout.join(&deep)).unwrap();
        symlink(&deep, checkout.join("short")).unwrap();
        let folder = checkout.join("short").join(&deep);
        std::fs::create_dir_all(&folder).unwrap();
        symlink(&outside, folder.join("link")).unwrap();

        assert!(folder.join("link").is_file() && folder.join("link").canonicalize().is_err());
        let boundary = Boundary(Some(checkout.clone()));
        assert!(boundary.check(&folder.join("link")).is_err());
        assert!(boundary.check(&checkout.join("missing")).is_ok());
    }
}
