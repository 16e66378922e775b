//! What the cluster holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::containers::{APPLIANCES, Consoles};
use crate::sdn::Networks;
use crate::volumes::Volumes;
use crate::{AclEntry, ConfigFiles, Effect, Fault, Ha, Kind, Quorum, Script, Sections, Storage, StorageFault, Vm};

/// Names and statuses reach `/cluster/resources` through a poll this far apart.
pub(crate) const STATUS_POLL: Duration = Duration::from_secs(10);

const ALL_PRIVILEGES: &str = "VM.Audit VM.Clone VM.Allocate VM.PowerMgmt VM.Config.CPU VM.Config.Memory VM.Config.Disk \
    VM.Config.CDROM VM.Config.Network VM.Config.HWType VM.Config.Options VM.Config.Cloudinit Datastore.Audit \
    Datastore.AllocateSpace SDN.Use Sys.Audit Datastore.Allocate Datastore.AllocateTemplate Pool.Audit Pool.Allocate \
    SDN.Audit SDN.Allocate Sys.AccessNetwork VM.Monitor VM.GuestAgent.Audit VM.GuestAgent.Unrestricted \
    VM.Console VM.Migrate VM.Snapshot VM.Snapshot.Rollback VM.Backup Sys.Console Sys.Modify Mapping.Audit Mapping.Use";

/// A name, a MAC, and addresses with or without their prefix lengths.
type Interface = (String, String, Vec<String>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    /// 8.4, but with the errors of earlier releases: their text is only in the status line, and a 401 says what was wrong.
    Pve8,
    Pve9,
}

pub struct Cluster {
    pub version: Version,
    /// Whether each node is online. Requests arrive at the first.
    pub nodes: BTreeMap<String, bool>,
    pub storages: BTreeMap<String, Storage>,
    pub vms: BTreeMap<u32, Vm>,
    /// A container's raw lines, such as `lxc.idmap: u 0 100000 65536`, are together under the key `lxc`.
    pub containers: BTreeMap<u32, Vm>,
    /// The file names in Proxmox's list of container templates.
    pub appliances: Vec<String>,
    /// They do from pve-container 6.1.3, and on 8 from 5.3.4. Before, a token gets as far as the ticket line.
    pub consoles_take_tokens: bool,
    /// What containers that are not real were given to run, in that order.
    pub scripts: Vec<Script>,
    /// The exit code and the output of each of those.
    pub script_outcome: (i32, String),
    /// Where the first node keeps its containers' configurations as files, if it does.
    pub config_files: Option<ConfigFiles>,
    pub(crate) consoles: Consoles,
    pub quorum: Quorum,
    /// Ceph's warnings, like `PG_DEGRADED`, if the nodes have Ceph.
    pub ceph_warnings: Option<BTreeSet<String>>,
    /// A node that is not listed has 127.0.0.1.
    pub node_addresses: BTreeMap<String, String>,
    /// What happened to guests and nodes, in that order: `start 100`, `shutdown 100`, `migrate 100 pve-02`, `down pve-01`
    /// and `up pve-01`.
    pub events: Vec<String>,
    pub token: Token,
    /// The entries for the token's user decide what it may do. Those for others only come and go.
    pub acl: Vec<AclEntry>,
    /// Adding or removing one of these needs `Sys.Modify` on `/`.
    pub registered_tags: BTreeSet<String>,
    /// If there is such a list, every tag that is not on it needs that too.
    pub allowed_tags: Option<BTreeSet<String>>,
    pub ha: Ha,
    /// What the HA manager tried and could not do.
    pub ha_failures: Vec<String>,
    pub backup_jobs: Sections,
    /// Each replication job's VM and target node.
    pub replication: BTreeSet<(u32, String)>,
    /// By `pci` or `usb` and the mapping's name: the nodes that have the device.
    pub mappings: BTreeMap<(&'static str, String), BTreeSet<String>>,
    /// A node that is not listed has [`crate::V3_CPU_FLAGS`].
    pub cpu_flags: BTreeMap<String, &'static str>,
    /// Each node's used and total bytes. One that is not listed uses 8 of 64 GiB.
    pub memory: BTreeMap<String, (u64, u64)>,
    pub pools: BTreeSet<String>,
    pub pool_comments: BTreeMap<String, String>,
    /// Every node has them all.
    pub bridges: BTreeSet<String>,
    /// Of every bridge. A VirtIO NIC may not have a larger one.
    pub bridge_mtu: u32,
    /// By node: the difference that its `/etc/network/interfaces.new` makes. Applying the SDN activates it.
    pub staged_interfaces: BTreeMap<String, String>,
    /// After the SDN is applied, each node shows its vnets as `pending` this many times.
    pub looks_while_reloading: usize,
    /// By node: the error that its vnets show.
    pub failing_reloads: BTreeMap<String, String>,
    /// All that `download-url` can fetch.
    pub urls: BTreeMap<String, Vec<u8>>,
    /// Guests that ignore a shutdown.
    pub stubborn: BTreeSet<u32>,
    /// Guests whose agent refuses `guest-exec`, as that of RHEL and its rebuilds does.
    pub refusing_commands: BTreeSet<u32>,
    /// Guests that need this many seconds to shut down, counted as a shutdown's `timeout` is.
    pub shutdown_seconds: BTreeMap<u32, u32>,
    /// The VMs whose power was cut while they ran, in that order.
    pub power_cuts: Vec<u32>,
    /// The NICs that were taken out of a running VM and put back, in that order.
    pub replugged_nics: Vec<(u32, String)>,
    /// Each VM that was migrated, and where to, in that order.
    pub migrations: Vec<(u32, String)>,
    /// A running VM that has `agent` on and an entry here has a running guest agent.
    pub guest_interfaces: BTreeMap<u32, Vec<Interface>>,
    /// How often each id was powered on.
    pub starts: BTreeMap<u32, usize>,
    /// Added to every request.
    pub latency: Duration,
    /// How long a task takes, and how long an allocation keeps its storage locked.
    pub task_time: Duration,
    pub storage_lock_wait: Duration,
    /// How long a request or a task waits for a VM's file lock.
    pub vm_lock_wait: Duration,
    pub faults: Vec<Fault>,
    /// Each allocation on shared storage takes the first of these.
    pub storage_faults: Vec<StorageFault>,
    /// A disk that is cloned onto shared storage is missing this many times, for whatever next needs it.
    pub looks_that_miss_a_clone: usize,
    /// Counts down on every authenticated request. The one that finds it at 0 gets the effect.
    pub tripwire: Option<(usize, Effect)>,
    /// Set by [`Effect::Hang`], whose answer is held until this is cleared.
    pub hanging: bool,
    /// Types of task, such as `qmclone`, that stop halfway until they are taken out of here.
    pub held: BTreeSet<&'static str>,
    /// Every request that got past TLS, as `METHOD /path`.
    pub requests: Vec<String>,
    pub violations: Vec<String>,
    /// How each task ended, once it has. The last line is its exit status, and any before it are its log.
    pub(crate) tasks: BTreeMap<String, Option<String>>,
    /// Each with its node, if other nodes have a lock of that name too.
    pub(crate) file_locks: BTreeSet<(String, Option<String>)>,
    /// The guests that a shutdown task is waiting for.
    pub awaited_shutdowns: BTreeSet<u32>,
    /// By VM and pid: the exit code and the output, once there are any.
    pub(crate) guest_commands: BTreeMap<(u32, u32), Option<(i32, String)>>,
    pub(crate) tickets: BTreeMap<String, Instant>,
    pub(crate) stored: Volumes,
    pub(crate) networks: Networks,
    serial: u32,
}

pub struct Token {
    pub user: String,
    pub name: String,
    pub secret: String,
    /// Held on `/` and all below it, unless `Cluster::acl` says otherwise. Empty for a new token with privilege separation.
    pub privileges: BTreeSet<String>,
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
        let storage =
            |content: &str, path| Storage { content: content.into(), shared: false, path, plugin: None, nodes: None };
        let (id, secret) = crate::TOKEN.split_once('=').unwrap_or_default();
        let (user, name) = id.split_once('!').unwrap_or_default();
        Self {
            version: Version::Pve9,
            nodes: [("pve-01".into(), true)].into(),
            storages: [
                ("local".into(), storage("iso,vztmpl,snippets,import", Some(local_storage))),
                ("local-lvm".into(), storage("images,rootdir", None)),
            ]
            .into(),
            vms: [(9000, template)].into(),
            token: Token {
                user: user.into(),
                name: name.into(),
                secret: secret.into(),
                privileges: ALL_PRIVILEGES.split(' ').map(String::from).collect(),
            },
            containers: BTreeMap::new(),
            appliances: APPLIANCES.map(String::from).into(),
            consoles_take_tokens: true,
            scripts: Vec::new(),
            script_outcome: (0, String::new()),
            config_files: None,
            consoles: Consoles::default(),
            quorum: Quorum::default(),
            ceph_warnings: None,
            node_addresses: BTreeMap::new(),
            events: Vec::new(),
            acl: Vec::new(),
            registered_tags: BTreeSet::new(),
            allowed_tags: None,
            ha: Ha::default(),
            ha_failures: Vec::new(),
            backup_jobs: Sections::new(),
            replication: BTreeSet::new(),
            mappings: BTreeMap::new(),
            cpu_flags: BTreeMap::new(),
            memory: BTreeMap::new(),
            pools: ["prod".into()].into(),
            bridges: ["vmbr0", "br0", "br1", "br9"].map(String::from).into(),
            pool_comments: BTreeMap::new(),
            bridge_mtu: 9000,
            staged_interfaces: BTreeMap::new(),
            looks_while_reloading: 0,
            failing_reloads: BTreeMap::new(),
            urls: BTreeMap::new(),
            stubborn: BTreeSet::new(),
            refusing_commands: BTreeSet::new(),
            shutdown_seconds: BTreeMap::new(),
            power_cuts: Vec::new(),
            replugged_nics: Vec::new(),
            migrations: Vec::new(),
            guest_interfaces: BTreeMap::new(),
            starts: BTreeMap::new(),
            latency: Duration::ZERO,
            // Long enough that a client must poll.
            task_time: Duration::from_millis(30),
            storage_lock_wait: Duration::from_secs(10),
            vm_lock_wait: Duration::from_secs(10),
            faults: Vec::new(),
            storage_faults: Vec::new(),
            looks_that_miss_a_clone: 0,
            tripwire: None,
            hanging: false,
            held: BTreeSet::new(),
            requests: Vec::new(),
            violations: Vec::new(),
            tasks: BTreeMap::new(),
            file_locks: BTreeSet::new(),
            awaited_shutdowns: BTreeSet::new(),
            guest_commands: BTreeMap::new(),
            tickets: BTreeMap::new(),
            stored: Volumes::default(),
            networks: Networks::default(),
            serial: 0,
        }
    }

    /// Whether no task but a console's is running, and the HA manager has nothing left to do.
    pub fn is_idle(&self) -> bool {
        self.tasks.iter().all(|(upid, exit)| exit.is_some() || upid.contains(":vncproxy:"))
            && self.ha.open_requests == 0
    }

    pub(crate) fn called_node(&self) -> String {
        self.nodes.keys().next().cloned().unwrap_or_default()
    }

    pub(crate) fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn new_mac(&mut self) -> String {
        let [_, a, b, c] = self.next_serial().to_be_bytes();
        format!("BC:24:11:{a:02X}:{b:02X}:{c:02X}")
    }

    pub(crate) fn new_uuid(&mut self) -> String {
        format!("00000000-0000-4000-9000-{:012}", self.next_serial())
    }

    /// `VM` or `CT`, and the node, of the guest that has this id.
    pub(crate) fn holder_of(&self, vmid: u32) -> Option<(&str, &str)> {
        let container = self.containers.get(&vmid).map(|container| ("CT", container.node.as_str()));
        self.vms.get(&vmid).map(|vm| ("VM", vm.node.as_str())).or(container)
    }

    pub(crate) fn check_node(&self, node: &str) -> Result<(), String> {
        if self.nodes.contains_key(node) { Ok(()) } else { Err(format!("no such cluster node '{node}'")) }
    }

    /// VMs and containers.
    pub fn guests(&self) -> impl Iterator<Item = (u32, &Vm)> {
        self.vms.iter().chain(&self.containers).map(|(vmid, guest)| (*vmid, guest))
    }

    pub(crate) fn guest(&self, vmid: u32) -> Option<&Vm> {
        self.vms.get(&vmid).or(self.containers.get(&vmid))
    }

    /// A VM or a container.
    pub(crate) fn vm(&mut self, vmid: u32) -> Result<&mut Vm, String> {
        self.vms
            .get_mut(&vmid)
            .or(self.containers.get_mut(&vmid))
            .ok_or_else(|| format!("unable to find configuration file for VM {vmid}"))
    }

    /// A guest that is on another node, or of the other kind, gets the same answer as one that does not exist.
    pub(crate) fn guest_on(&mut self, kind: Kind, node: &str, vmid: u32) -> Result<&mut Vm, String> {
        let (folder, guests) = kind.pick(("qemu-server", &mut self.vms), ("lxc", &mut self.containers));
        let missing = || format!("Configuration file 'nodes/{node}/{folder}/{vmid}.conf' does not exist");
        guests.get_mut(&vmid).filter(|vm| vm.node == node).ok_or_else(missing)
    }
}

pub(crate) fn sha1(text: &str) -> String {
    hex_digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, text.as_bytes())
}

pub(crate) fn hex_digest(algorithm: &'static ring::digest::Algorithm, bytes: &[u8]) -> String {
    ring::digest::digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
