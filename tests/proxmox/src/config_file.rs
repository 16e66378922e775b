//! A guest's configuration as the text of its file, and containers' files as a node's shell sees them.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use crate::{Cluster, Values, Vm};

/// The key under which a container has its `lxc.*` lines.
pub(crate) const RAW_LINES: &str = "lxc";

/// A description is stored as comment lines, so it comes back with exactly one newline at its end.
pub(crate) fn as_comment(description: &str) -> String {
    let text = description.trim_end_matches('\n');
    if text.is_empty() { String::new() } else { format!("{text}\n") }
}

/// The key and the value of each raw line, which may have `:` or `=` between them.
pub(crate) fn raw_pairs(lines: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = lines.lines().filter(|line| line.starts_with("lxc.")).filter_map(|line| line.split_once([':', '=']));
    pairs.map(|(key, value)| (key.trim(), value.trim()))
}

fn section_text(config: &Values) -> String {
    let text_of = |key| config.get(key).map_or("", String::as_str);
    let comments =
        text_of("description").lines().map(|line| format!("#{}\n", line.replace('%', "%25").replace(':', "%3A")));
    let plain = config.iter().filter(|(key, _)| *key != "description" && *key != RAW_LINES);
    let settings = plain.map(|(key, value)| (key.as_str(), value.as_str())).chain(raw_pairs(text_of(RAW_LINES)));
    comments.chain(settings.map(|(key, value)| format!("{key}: {value}\n"))).collect()
}

impl Vm {
    pub(crate) fn file_text(&self) -> String {
        let mut pending = self.pending.clone();
        if !self.pending_deletes.is_empty() {
            let keys =
                self.pending_deletes.iter().map(|(key, erases)| format!("{}{key}", if *erases { "!" } else { "" }));
            pending.insert("delete".into(), keys.collect::<Vec<_>>().join(","));
        }
        let mut text = section_text(&self.config);
        if !pending.is_empty() {
            text += &format!("\n[pve:pending]\n{}", section_text(&pending));
        }
        for snapshot in &self.snapshots {
            text += &format!("\n[{}]\n{}", snapshot.name, section_text(&snapshot.config));
        }
        text
    }

    /// Those that come after the heading of a section are not the container's own.
    fn take_raw_lines(&mut self, file: &str) {
        let own = file.split("\n[").next().unwrap_or_default();
        let lines: Vec<String> = raw_pairs(own).map(|(key, value)| format!("{key}: {value}")).collect();
        self.config.remove(RAW_LINES);
        self.config.extend((!lines.is_empty()).then(|| (RAW_LINES.into(), lines.join("\n"))));
    }
}

/// The stand-in keeps an `ID.conf` for each container. Of what is edited there, it takes only the `lxc.*` lines.
pub struct ConfigFiles {
    folder: PathBuf,
    locks: PathBuf,
    written: BTreeMap<u32, String>,
}

impl ConfigFiles {
    /// The two folders stand for `/etc/pve/lxc` and `/run/lock/lxc`, and must exist.
    pub fn new(folder: PathBuf, locks: PathBuf) -> Self {
        Self { folder, locks, written: BTreeMap::new() }
    }

    /// A file whose lock somebody holds is left for the next time.
    fn sync(&mut self, vmid: u32, container: &mut Vm) -> std::io::Result<()> {
        let lock =
            File::options().create(true).append(true).open(self.locks.join(format!("pve-config-{vmid}.lock")))?;
        if lock.try_lock().is_err() {
            return Ok(());
        }
        let path = self.folder.join(format!("{vmid}.conf"));
        let found = std::fs::read_to_string(&path).ok();
        if let Some(edited) = found.as_ref().filter(|found| self.written.get(&vmid).is_some_and(|ours| ours != *found))
        {
            container.take_raw_lines(edited);
        }
        let text = container.file_text();
        if found.as_ref() != Some(&text) {
            std::fs::write(path, &text)?;
        }
        self.written.insert(vmid, text);
        // Closing is not enough while a process that another thread has just forked shares the descriptor.
        lock.unlock()
    }
}

impl Cluster {
    pub(crate) fn sync_config_files(&mut self) {
        let node = self.called_node();
        let Some(files) = &mut self.config_files else { return };
        let is_gone =
            |vmid: &u32, _: &mut String| self.containers.get(vmid).is_none_or(|container| container.node != node);
        for (vmid, _) in files.written.extract_if(.., is_gone) {
            let _ = std::fs::remove_file(files.folder.join(format!("{vmid}.conf")));
        }
        for (vmid, container) in self.containers.iter_mut().filter(|(_, container)| container.node == node) {
            if let Err(error) = files.sync(*vmid, container) {
                eprintln!("the stand-in cannot keep {vmid}.conf in {}: {error}", files.folder.display());
            }
        }
    }
}
