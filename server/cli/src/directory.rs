//! The fleet directory on disk, as a tree.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetd_daemon::revision::{Entry, Manifest};
use fleetd_daemon::secrets::SECRETS_FILE;
use fleetd_provision::fleet::{FLEET_FILE, Fleet, Roots};
use fleetd_shared::tree::{Tree, keys_under};
use fleetd_shared::yaml::Node;
use fleetd_shared::{fs, limits};

use crate::exit::bad_input;

/// The given directory, or the nearest one with a fleet file, or this one if it has `states/`.
pub fn find(given: Option<&Path>) -> Result<Option<PathBuf>> {
    let has_fleet_file = |directory: &Path| directory.join(FLEET_FILE).is_file();
    let is_fleet = |directory: &Path| has_fleet_file(directory) || directory.join("states").is_dir();
    let here = given.map_or_else(std::env::current_dir, |given| Ok(given.into()))?;
    if !has_fleet_file(&here) && here.join("fleet.yml").exists() {
        return Err(bad_input(format!("{} has a fleet.yml; rename it to fleet.yaml", here.display())));
    }
    match given {
        Some(_) if is_fleet(&here) => Ok(Some(here)),
        Some(_) => Err(bad_input(format!(
            "{} has neither fleet.yaml nor states/; check the path, or run `fleetd init`",
            here.display()
        ))),
        None => Ok(here
            .ancestors()
            .find(|directory| has_fleet_file(directory))
            .or(Some(&*here).filter(|here| is_fleet(here)))
            .map(Path::to_owned)),
    }
}

#[derive(Default)]
pub struct FleetDirectory {
    pub root: PathBuf,
    /// From a path in the tree to the file on disk.
    files: BTreeMap<String, PathBuf>,
}

impl FleetDirectory {
    pub fn read(root: &Path) -> Result<Self> {
        let mut directory = Self { root: root.into(), files: BTreeMap::new() };
        for name in [FLEET_FILE, SECRETS_FILE].into_iter().filter(|name| root.join(name).is_file()) {
            directory.files.insert(name.into(), root.join(name));
        }
        let fleet_file = directory.contains(FLEET_FILE).then(|| directory.source(FLEET_FILE)).transpose()?;
        let Roots { states, pillar } = fleet_file.as_ref().map(Fleet::roots).transpose()?.unwrap_or_default();
        for (section, declared) in [("states", &states[..]), ("pillar", &pillar[..]), ("vms", &[]), ("cloud-init", &[])]
        {
            let resolve = |folder: &Node| {
                let path = Some(root.join(folder.text()?)).filter(|path| path.is_dir());
                path.ok_or_else(|| {
                    folder
                        .error("this is not a directory")
                        .hint("write a path from the fleet directory, or an absolute one")
                })
            };
            let mut folders: Vec<PathBuf> = declared.iter().map(resolve).collect::<Result<_, _>>()?;
            folders.extend(Some(root.join(section)).filter(|folder| declared.is_empty() && folder.is_dir()));
            directory.set_roots(section, &folders)?;
        }
        // A site's `ca_file`. Other certificates and keys that lie here stay here.
        for entry in std::fs::read_dir(root)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_named = fleet_file.as_ref().is_some_and(|source| source.text.contains(&name));
            if is_named && (name.ends_with(".pem") || name.ends_with(".crt")) && entry.path().is_file() {
                directory.files.insert(name, entry.path());
            }
        }
        Ok(directory)
    }

    pub fn add(&mut self, path: &str, file: PathBuf) {
        self.files.insert(path.into(), file);
    }

    /// Makes these folders a section of the tree. The first that has a file wins.
    pub fn set_roots(&mut self, section: &str, folders: &[PathBuf]) -> Result<()> {
        let prefix = format!("{section}/");
        self.files.retain(|path, _| !path.starts_with(&prefix));
        let resolve = |folder: &PathBuf| {
            folder.canonicalize().map_err(|error| bad_input(fs::at(folder, "read", error).to_string()))
        };
        let roots: Vec<PathBuf> = folders.iter().map(resolve).collect::<Result<_>>()?;
        folders.iter().try_for_each(|folder| self.walk(folder, &prefix, &roots, &mut Vec::new()))
    }

    /// `above` holds the folders that led here, so that a link back to one of them is not followed for ever.
    fn walk(&mut self, folder: &Path, prefix: &str, roots: &[PathBuf], above: &mut Vec<PathBuf>) -> Result<()> {
        let real = folder.canonicalize()?;
        if above.contains(&real) {
            return Ok(());
        }
        above.push(real);
        for entry in std::fs::read_dir(folder).map_err(|error| fs::at(folder, "read", error))? {
            let entry = entry?;
            let path = entry.path();
            let refuse = |why: &str| Err(bad_input(format!("{} {why}", path.display())));
            let Ok(name) = entry.file_name().into_string() else {
                return refuse("has a name that is not UTF-8; rename it");
            };
            if is_clutter(&name) {
                continue;
            }
            let mut kind = entry.file_type()?;
            if kind.is_symlink() {
                let Ok(target) = path.canonicalize() else { continue };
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
        Ok(())
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let entry = |(path, file): (&String, &PathBuf)| {
            if file.metadata()?.len() > limits::FILE as u64 {
                return Err(bad_input(format!(
                    "{} is over the limit of {}",
                    file.display(),
                    limits::bytes(limits::FILE)
                )));
            }
            let content = self.content(path).map_err(|error| fs::at(file, "read", error))?;
            Ok((path.clone(), Entry { content, origin: Some(self.shown(path)).filter(|shown| shown != path) }))
        };
        Ok(Manifest { files: self.files.iter().map(entry).collect::<Result<_>>()? })
    }

    pub fn file(&self, path: &str) -> io::Result<File> {
        File::open(self.files.get(path).ok_or(io::ErrorKind::NotFound)?)
    }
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
        Ok(Box::new(self.file(path)?))
    }

    fn shown(&self, path: &str) -> String {
        self.files
            .get(path)
            .map_or_else(|| path.into(), |file| file.strip_prefix(&self.root).unwrap_or(file).display().to_string())
    }
}
