//! What git says about the fleet directory. Without git, or outside a repository, it says nothing.

use std::path::Path;
use std::process::{Command, Stdio};

fn git(directory: &Path, arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("-C").arg(directory).args(arguments).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

pub fn head(directory: &Path) -> Option<String> {
    git(directory, &["rev-parse", "--verify", "HEAD"])
}

/// Whether the checkout has that commit in its history.
pub fn contains(directory: &Path, commit: &str) -> bool {
    git(directory, &["merge-base", "--is-ancestor", "--end-of-options", commit, "HEAD"]).is_some()
}
