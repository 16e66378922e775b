//! The folders that service files are read from.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::limits;
use nix::unistd::geteuid;

use super::consul::{Declared, Reader};

pub(super) struct Folder {
    pub path: PathBuf,
    /// Consul's folder also holds its agent's own settings.
    pub is_consuls: bool,
}

impl Folder {
    /// Each file's name, and what it declares.
    pub fn read(&self, problems: &mut Vec<String>) -> Vec<(String, Declared)> {
        let entries = std::fs::read_dir(&self.path).inspect_err(|error| {
            problems.extend(self.is_consuls.then(|| format!("cannot read {}: {error}", self.path.display())));
        });
        let entries = entries.into_iter().flatten().flatten();
        let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let mut paths: Vec<PathBuf> = visible.map(|entry| entry.path()).collect();
        paths.sort();
        let read = |path: &PathBuf| {
            let declared = self.read_file(path, problems).inspect_err(|mistake| problems.push(mistake.one_line()));
            Some((path.display().to_string(), declared.ok()??))
        };
        paths.iter().filter_map(read).collect()
    }

    fn read_file(&self, path: &Path, problems: &mut Vec<String>) -> Result<Option<Declared>, Diagnostic> {
        let ending = path.extension().and_then(|ending| ending.to_str()).unwrap_or_default();
        let is_misnamed = !self.is_consuls && ["conf", "yaml", "yml"].contains(&ending);
        // Opening a pipe would wait for ever.
        if !(is_misnamed || ["json", "hcl"].contains(&ending)) || !path.is_file() {
            return Ok(None);
        }
        let Some(source) = Source::read(path, limits::SERVICE_FILE)? else { return Ok(None) };
        if is_misnamed {
            let unread = source.line(1).error("this file is not read");
            return Err(unread.hint("service files are JSON or HCL, named *.json or *.hcl"));
        }
        let may_run_commands = is_only_ours(&self.path) && is_only_ours(path) && !path.is_symlink();
        Reader { source: &source, is_consuls: self.is_consuls, may_run_commands, problems }.read().map(Some)
    }
}

/// Whoever can write a command check runs it as root.
fn is_only_ours(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| [0, geteuid().as_raw()].contains(&found.uid()) && found.mode() & 0o022 == 0)
}
