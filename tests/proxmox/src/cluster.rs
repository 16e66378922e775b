//! What the cluster holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::Fault;
use crate::http::Refusal;

/// Names and statuses reach `/cluster/resources` through a poll this far apart.
pub(crate) const STATUS_POLL: Duration = Duration::from_secs(10);

const ALL_PRIVILEGES: &str = "VM.Audit VM.Clone VM.Allocate VM.PowerMgmt VM.Config.CPU VM.Config.Memory VM.Config.Disk \
    VM.Config.CDROM VM.Config.Network VM.Config.HWType VM.Config.Options VM.Config.Cloudinit Datastore.Audit \
    Datastore.AllocateSpace SDN.Use Sys.Audit";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    /// Before 8.3: an error's text is only in the status line, and a 401 says what was wrong.
    Pve8,
    Pve9,
}

pub struct Cluster {
    pub version: Version,
    /// Whether each node is online. Requests arrive at the first.
    pub nodes: BTreeMap<String, bool>,
    pub storages: BTreeMap<String, Storage>,
    pub vms: BTreeMap<u32, Vm>,
    pub token: Token,
    pub faults: Vec<Fault>,
    /// Types of task, such as `qmclone`, that stop halfway until they are taken out of here.
    pub held: BTreeSet<&'static str>,
    /// Every request that got past TLS, as `METHOD /path`.
    pub requests: Vec<String>,
    pub violations: Vec<String>,
    /// Each task's exit status, once it has one.
    pub(crate) tasks: BTreeMap<String, Option<String>>,
    pub(crate) file_locks: BTreeSet<u32>,
    serial: u32,
}

pub struct Storage {
    pub content: String,
    pub shared: bool,
    pub path: Option<PathBuf>,
}

pub struct Token {
    pub user: String,
    pub name: String,
    pub secret: String,
    /// Held on `/`. Empty for a new token with privilege separation.
    pub privileges: BTreeSet<String>,
}

#[derive(Debug, Clone)]
pub struct Vm {
    pub node: String,
    pub config: BTreeMap<String, String>,
    pub pending: BTreeMap<String, String>,
    pub running: bool,
    /// `None` for one that the status poll has long known.
    pub(crate) created: Option<Instant>,
}

impl Vm {
    pub fn new(node: &str, config: &[(&str, &str)]) -> Self {
        let config = config.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Self { node: node.into(), config, pending: BTreeMap::new(), running: false, created: None }
    }

    pub(crate) fn is(&self, flag: &str) -> bool {
        self.config.get(flag).is_some_and(|value| value == "1")
    }

    pub(crate) fn check_lock(&self) -> Result<(), String> {
        self.config.get("lock").map_or(Ok(()), |lock| Err(format!("VM is locked ({lock})")))
    }

    pub(crate) fn digest(&self) -> String {
        sha1(&format!("{:?}{:?}", self.config, self.pending))
    }
}

impl Cluster {
    pub(crate) fn new(local_storage: PathBuf) -> Self {
        let template = Vm::new(
            "pve-01",
            &[
                ("name", "debian-12"),
                ("template", "1"),
                ("memory", "1024"),
                ("agent", "1"),
                ("boot", "order=scsi0"),
                ("scsihw", "virtio-scsi-single"),
                ("scsi0", "local-lvm:base-9000-disk-0,discard=on,size=3G"),
                ("ide2", "local-lvm:vm-9000-cloudinit,media=cdrom"),
                ("net0", "virtio=BC:24:11:00:90:00,bridge=vmbr0,firewall=1"),
                ("smbios1", "uuid=00000000-0000-4000-8000-000000009000"),
                ("tags", "template"),
            ],
        );
        let (id, secret) = crate::TOKEN.split_once('=').unwrap_or_default();
        let (user, name) = id.split_once('!').unwrap_or_default();
        Self {
            version: Version::Pve9,
            nodes: [("pve-01".into(), true)].into(),
            storages: [
                (
                    "local".into(),
                    Storage { content: "iso,vztmpl,snippets".into(), shared: false, path: Some(local_storage) },
                ),
                ("local-lvm".into(), Storage { content: "images,rootdir".into(), shared: false, path: None }),
            ]
            .into(),
            vms: [(9000, template)].into(),
            token: Token {
                user: user.into(),
                name: name.into(),
                secret: secret.into(),
                privileges: ALL_PRIVILEGES.split(' ').map(String::from).collect(),
            },
            faults: Vec::new(),
            held: BTreeSet::new(),
            requests: Vec::new(),
            violations: Vec::new(),
            tasks: BTreeMap::new(),
            file_locks: BTreeSet::new(),
            serial: 0,
        }
    }

    pub(crate) fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn new_mac(&mut self) -> String {
        let [_, a, b, c] = self.next_serial().to_be_bytes();
        format!("BC:24:11:{a:02X}:{b:02X}:{c:02X}")
    }

    pub(crate) fn may(&self, privilege: &str) -> bool {
        self.token.privileges.contains(privilege)
    }

    pub(crate) fn require(&self, path: &str, privilege: &str) -> Result<(), Refusal> {
        if self.may(privilege) {
            Ok(())
        } else {
            Err(Refusal::new(403, format!("Permission check failed ({path}, {privilege})")))
        }
    }

    /// A VM that is on another node gets the same answer as one that does not exist.
    pub(crate) fn vm_on(&mut self, node: &str, vmid: u32) -> Result<&mut Vm, String> {
        let missing = || format!("Configuration file 'nodes/{node}/qemu-server/{vmid}.conf' does not exist");
        self.vms.get_mut(&vmid).filter(|vm| vm.node == node).ok_or_else(missing)
    }
}

pub(crate) fn sha1(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, text.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
