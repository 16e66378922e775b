//! Real guests behind the Proxmox stand-in. `tests/lab/guest` boots them.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use proxmox_stand_in::{Boot, Containers, Guests};

use super::lxc::Lxc;
use crate::harness::guest_folders::GuestFolders;
use crate::harness::{Process, write};

const SHUTDOWN_TIME: Duration = Duration::from_secs(180);

pub struct RealGuests {
    /// One of the kinds that `tests/lab/guest` takes.
    pub kind: &'static str,
    pub folder: PathBuf,
    /// Containers see this as `/var/lib/vz`, so that one can play the Proxmox node.
    pub storage: PathBuf,
    pub running: Mutex<HashMap<u32, Process>>,
    /// Without it, the stand-in's containers are not real.
    pub lxc: Option<Lxc>,
}

impl RealGuests {
    fn folders(&self) -> GuestFolders {
        GuestFolders(self.folder.clone())
    }

    /// Returns once QEMU has done it. A container, or a guest that is off, has no monitor.
    fn tell_qemu(&self, vmid: u32, command: &str) {
        let Ok(mut monitor) = UnixStream::connect(self.folder.join(format!("{vmid}/monitor"))) else { return };
        // The answer to the second command shows that the first is done.
        writeln!(monitor, "{command}\ninfo status").unwrap();
        assert!(BufReader::new(monitor).lines().any(|line| line.unwrap().contains("VM status")));
    }
}

impl Guests for RealGuests {
    fn start(&self, boot: &Boot) -> Result<(), String> {
        let folder = self.folder.join(boot.vmid.to_string());
        std::fs::create_dir_all(&folder).unwrap();
        for seed in boot.seed.iter().filter(|_| self.kind == "container" || boot.seed_iso.is_none()) {
            for (name, text) in [
                ("user-data", &seed.user_data),
                ("meta-data", &seed.meta_data),
                ("network-config", &seed.network_config),
            ] {
                write(&folder.join("seed").join(name), text);
            }
        }
        let _ = std::fs::remove_file(folder.join("seed.iso"));
        boot.seed_iso.iter().for_each(|iso| write(&folder.join("seed.iso"), iso));
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/lab/guest"));
        command.arg(self.kind).current_dir(&folder).env("STORAGE", &self.storage).env("VMID", boot.vmid.to_string());
        command
            .env("MAC", &boot.mac)
            .env("BRIDGE", &boot.bridge)
            .env("MEMORY_MIB", boot.memory_mib.to_string())
            .env("DISK_BYTES", boot.disk_bytes.to_string());
        self.running.lock().unwrap().insert(boot.vmid, Process::start(&mut command, folder.join("console.log")));
        Ok(())
    }

    fn stop(&self, vmid: u32, gracefully: bool) {
        let Some(mut guest) = self.running.lock().unwrap().remove(&vmid) else { return };
        match UnixStream::connect(self.folder.join(format!("{vmid}/monitor"))) {
            Ok(mut monitor) if gracefully => {
                monitor.write_all(b"system_powerdown\n").unwrap();
                guest.wait_within(SHUTDOWN_TIME);
            }
            _ => {
                guest.terminate();
            }
        }
    }

    fn containers(&self) -> Option<&dyn Containers> {
        Some(self.lxc.as_ref()?)
    }

    fn resize(&self, vmid: u32, slot: &str, bytes: u64) {
        self.tell_qemu(vmid, &format!("block_resize {slot} {bytes}B"));
    }

    fn destroy(&self, vmid: u32) {
        self.folders().destroy(vmid);
    }

    fn change_system(&self, vmid: u32, old: &str, new: &str) {
        self.folders().change_system(vmid, old, new, &["scsi1.qcow2"]);
    }

    fn snapshot(&self, vmid: u32, name: &str) {
        self.tell_qemu(vmid, "stop");
        self.folders().snapshot(vmid, name);
        self.tell_qemu(vmid, "cont");
    }

    fn roll_back(&self, vmid: u32, name: &str) {
        self.folders().roll_back(vmid, name);
    }
}
