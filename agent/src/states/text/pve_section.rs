//! The section that Proxmox keeps in a container's /etc/hosts and /etc/resolv.conf, and writes anew at each start.

use std::ops::Range;

/// Which lines it is, with its two marks.
pub(crate) fn section(lines: &[impl AsRef<str>]) -> Option<Range<usize>> {
    let find = |mark: &str, from: usize| (from..lines.len()).find(|at| lines[*at].as_ref().starts_with(mark));
    let first = find("# --- BEGIN PVE", 0)?;
    Some(first..find("# --- END PVE", first)? + 1)
}

pub(crate) fn lines_of_section(text: &str) -> Option<Vec<&str>> {
    let lines: Vec<&str> = text.lines().collect();
    Some(lines[section(&lines)?].to_vec())
}
