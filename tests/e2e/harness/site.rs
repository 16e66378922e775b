//! A fleet whose site is the Proxmox stand-in.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use proxmox_stand_in::{Boot, Guests, StandIn, TOKEN, Vm};
use serde_json::{Value, json};

use super::guest_folders::GuestFolders;
use super::{Agent, TestFleet};

pub struct Site {
    pub proxmox: StandIn,
    pub fleet: TestFleet,
}

impl Site {
    /// Its guests are agent processes, started with what the installer in their user data would have written.
    pub fn start() -> Self {
        Self::of(TestFleet::start())
    }

    pub fn of(fleet: TestFleet) -> Self {
        let guests = ProcessGuests { folders: GuestFolders(fleet.path("guests")), running: Mutex::default() };
        Self::with_guests(fleet, Box::new(guests))
    }

    pub fn with_guests(fleet: TestFleet, guests: Box<dyn Guests>) -> Self {
        let proxmox = StandIn::start((fleet.address.ip(), 0).into(), fleet.path("vz"), guests).unwrap();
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
  bare: {{extends: debian, agent: false}}
",
            snippets.display()
        );
        fleet.write("fleet.yaml", text);
        fleet.set_secret("pve-token", &format!("{TOKEN}\n"));
        Self { proxmox, fleet }
    }

    pub fn without_snippets(self) -> Self {
        self.fleet.edit("fleet.yaml", "snippets: {", "# {");
        self
    }

    pub fn fleet_file(&self) -> String {
        super::read(&self.fleet.path("fleet/fleet.yaml"))
    }

    /// A running VM, as an administrator might have made it.
    pub fn make_by_hand(&self, vmid: u32, name: &str) {
        let config = [
            ("name", name),
            ("description", "Ask Sam"),
            ("agent", "1"),
            ("cores", "2"),
            ("memory", "1536"),
            ("onboot", "1"),
            ("tags", "prod;Legacy"),
            ("boot", "order=scsi0"),
            ("scsi0", &format!("local-lvm:vm-{vmid}-disk-0,size=2252M")),
            ("scsi1", &format!("local-lvm:vm-{vmid}-disk-1,size=2G")),
            ("net0", &format!("e1000=BC:24:11:00:00:{:02X},bridge=br0", vmid % 256)),
            ("net1", &format!("virtio=BC:24:11:00:01:{:02X},bridge=br1,tag=20", vmid % 256)),
            ("ipconfig0", &format!("ip=192.0.2.{}/24,gw=192.0.2.1", vmid % 256)),
            ("smbios1", &format!("uuid=00000000-0000-4000-7000-{vmid:012}")),
        ];
        let mut vm = Vm::new("pve-01", &config);
        vm.running = true;
        self.proxmox.with(|cluster| cluster.vms.insert(vmid, vm));
    }

    /// The plan is empty, and applying it writes nothing.
    pub fn is_quiet(&self) {
        self.writes();
        self.fleet.ok(&["plan", "--check"]).says("No changes.");
        self.fleet.ok(&["apply", "--reboot"]);
        assert_eq!(self.writes(), [""; 0]);
    }

    pub fn volumes(&self) -> Vec<String> {
        self.proxmox.with(|cluster| cluster.volumes())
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

/// What the installer in this script would write for the agent.
pub fn agent_settings_in(script: &str) -> Option<Value> {
    let value = |name: &str| {
        let rest = script.split_once(&format!("FLEETD_{name}="))?.1;
        rest.strip_prefix('\'').map_or_else(|| rest.split_whitespace().next(), |quoted| quoted.split('\'').next())
    };
    let servers: Vec<&str> = value("SERVERS").into_iter().flat_map(str::split_whitespace).collect();
    value("ID")
        .map(|id| json!({"id": id, "server": servers, "server-key": value("SERVER_KEY"), "token": value("TOKEN")}))
}

struct ProcessGuests {
    folders: GuestFolders,
    running: Mutex<HashMap<u32, Agent>>,
}

impl ProcessGuests {
    /// `script` has the installer's variables, if the machine is to get an agent now.
    fn run_agent(&self, vmid: u32, script: &str) {
        let settings = agent_settings_in(script);
        let root = self.folders.of(vmid);
        if settings.is_some() || root.exists() {
            self.running.lock().unwrap().insert(vmid, Agent::start(root, settings));
        }
    }
}

impl Guests for ProcessGuests {
    fn start(&self, boot: &Boot) -> Result<(), String> {
        self.run_agent(boot.vmid, boot.seed.as_ref().map_or("", |seed| &seed.user_data));
        Ok(())
    }

    fn exec(&self, vmid: u32, _command: &[String], script: &str) -> (i32, String) {
        self.run_agent(vmid, script);
        (0, String::new())
    }

    fn stop(&self, vmid: u32, _gracefully: bool) {
        self.running.lock().unwrap().remove(&vmid);
    }

    fn destroy(&self, vmid: u32) {
        self.folders.destroy(vmid);
    }

    fn change_system(&self, vmid: u32, old: &str, new: &str) {
        self.folders.change_system(vmid, old, new, &[]);
    }

    fn snapshot(&self, vmid: u32, name: &str) {
        self.folders.snapshot(vmid, name);
    }

    fn roll_back(&self, vmid: u32, name: &str) {
        self.folders.roll_back(vmid, name);
    }
}
