//! The files of the stand-in's guests. Each guest has one folder, which stands for its boot disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::wait_for;

/// The folder that holds them all.
pub struct GuestFolders(pub PathBuf);

impl GuestFolders {
    pub fn of(&self, vmid: u32) -> PathBuf {
        self.0.join(vmid.to_string())
    }

    /// Where a guest's snapshots are kept, and the systems that it no longer boots.
    fn store(&self, vmid: u32) -> PathBuf {
        self.0.join(format!("{vmid}.saved"))
    }

    fn saved(&self, vmid: u32, kind: &str, name: &str) -> PathBuf {
        fs::create_dir_all(self.store(vmid)).unwrap();
        self.store(vmid).join(format!("{kind}-{}", name.replace('/', "-")))
    }

    /// The guest gets the folder that it had with the new disk, or none. The files in `data_disks` stay with it.
    pub fn change_system(&self, vmid: u32, old: &str, new: &str, data_disks: &[&str]) {
        let (folder, old, new) = (self.of(vmid), self.saved(vmid, "system", old), self.saved(vmid, "system", new));
        move_if_there(&folder, &old);
        move_if_there(&new, &folder);
        for name in data_disks {
            fs::create_dir_all(&folder).unwrap();
            move_if_there(&old.join(name), &folder.join(name));
        }
    }

    pub fn snapshot(&self, vmid: u32, name: &str) {
        replace_with_copy(&self.saved(vmid, "snapshot", name), &self.of(vmid));
    }

    pub fn roll_back(&self, vmid: u32, name: &str) {
        replace_with_copy(&self.of(vmid), &self.saved(vmid, "snapshot", name));
    }

    pub fn destroy(&self, vmid: u32) {
        let _ = fs::remove_dir_all(self.of(vmid));
        let _ = fs::remove_dir_all(self.store(vmid));
    }
}

fn move_if_there(from: &Path, to: &Path) {
    if from.exists() {
        fs::rename(from, to).unwrap();
    }
}

/// A running guest may remove a file while it is being copied, and then the copy is made again.
fn replace_with_copy(target: &Path, source: &Path) {
    let copy = || {
        let _ = fs::remove_dir_all(target);
        !source.exists() || Command::new("cp").arg("-a").args([source, target]).status().unwrap().success()
    };
    wait_for("the guest's files are copied", copy, |is_copied| *is_copied);
}
