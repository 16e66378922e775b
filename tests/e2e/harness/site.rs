//! A fleet whose site is the Proxmox stand-in.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use proxmox_stand_in::{Boot, Guests, StandIn, TOKEN, Vm};
use serde_json::json;

use super::{Agent, TestFleet};

pub struct Site {
    pub proxmox: StandIn,
    pub fleet: TestFleet,
}

impl Site {
    /// Its guests are agent processes, started with what the installer in their user data would have written.
    pub fn start() -> Self {
        let fleet = TestFleet::start();
        let guests = ProcessGuests { folder: fleet.path("guests"), running: Mutex::default() };
        Self::with_guests(fleet, Box::new(guests))
    }

    pub fn with_guests(fleet: TestFleet, guests: Box<dyn Guests>) -> Self {
        let proxmox = StandIn::start(([127, 0, 0, 1], 0).into(), fleet.path("vz"), guests).unwrap();
        let (server, url, fingerprint, snippets) =
            (fleet.address.ip(), proxmox.url(), proxmox.fingerprint(), fleet.path("vz/snippets"));
        let text = format!(
            "fleet: {{name: test, domain: lab.example, server: {server}}}
sites:
  pve:
    proxmox:
      url: {url}
      token: !secret pve-token
      fingerprint: '{fingerprint}'
      storage: local-lvm
      snippets: {{storage: local, dir: {}}}
networks:
  lan: {{bridge: br0, cidr: 192.0.2.0/24, gateway: 192.0.2.1, dns: [192.0.2.1], pool: 192.0.2.100-192.0.2.199}}
profiles:
  debian: {{template: debian-12, network: lan}}
  auto: {{extends: debian, accept: auto}}
",
            snippets.display()
        );
        fleet.write("fleet.yaml", text);
        fleet.set_secret("pve-token", &format!("{TOKEN}\n"));
        Self { proxmox, fleet }
    }

    /// Each line is one entry of `vms:`.
    pub fn declare(&self, vms: &str) {
        self.fleet.write(
            "vms/all.yaml",
            format!("vms:\n{}", vms.lines().map(|line| format!("  {line}\n")).collect::<String>()),
        );
    }

    /// Without the template.
    pub fn vmids(&self) -> Vec<u32> {
        self.proxmox.with(|cluster| cluster.vms.keys().copied().filter(|vmid| *vmid < 9000).collect())
    }

    pub fn vm(&self, vmid: u32) -> Vm {
        self.proxmox.with(|cluster| cluster.vms[&vmid].clone())
    }

    pub fn snippets(&self) -> Vec<PathBuf> {
        std::fs::read_dir(self.fleet.path("vz/snippets")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    /// The requests other than reads since the last call.
    pub fn writes(&self) -> Vec<String> {
        self.proxmox.with(|cluster| cluster.requests.drain(..).filter(|request| !request.starts_with("GET")).collect())
    }
}

struct ProcessGuests {
    folder: PathBuf,
    running: Mutex<HashMap<u32, Agent>>,
}

impl Guests for ProcessGuests {
    fn start(&self, boot: &Boot) -> Result<(), String> {
        let user_data = boot.seed.as_ref().map_or("", |seed| &seed.user_data);
        let variable =
            |name: &str| user_data.lines().find_map(|line| line.trim().strip_prefix(&format!("FLEETD_{name}=")));
        if let Some(id) = variable("ID") {
            let settings = json!({"id": id, "server": variable("SERVERS"), "server-key": variable("SERVER_KEY"), "token": variable("TOKEN")});
            self.running
                .lock()
                .unwrap()
                .insert(boot.vmid, Agent::start(self.folder.join(boot.vmid.to_string()), Some(settings)));
        }
        Ok(())
    }

    fn stop(&self, vmid: u32, _gracefully: bool) {
        self.running.lock().unwrap().remove(&vmid);
    }

    fn destroy(&self, vmid: u32) {
        let _ = std::fs::remove_dir_all(self.folder.join(vmid.to_string()));
    }
}
