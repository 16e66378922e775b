//! A stand-in for the Proxmox VE API, written from what the real one's source does and sharing no code with fleetd's
//! client. It has Proxmox's tasks, locks, reason phrases and value quirks, and faults that a test can inject.
//!
//! It starts as one node, `pve-01`, on version 9, with the storages `local` and `local-lvm`, the template 9000, the pool
//! `prod`, and a token that may do everything. A test changes and reads the [`Cluster`] inside [`StandIn::with`]:
//!
//! | For | Set up | Assert on |
//! |---|---|---|
//! | Nodes | `nodes`, `version`, `memory`, `cpu_flags`, `quorum`, `ceph_warnings`; [`StandIn::take_node_down`] | `requests`, `events` |
//! | Storages | `storages` with [`Storage::new`] and `only_on`; `add_file`, `add_stray`, `urls` | `volumes`, `volumes_on`, `strays` |
//! | VMs | `vms` with [`Vm::new`]; `add_mapping` | a [`Vm`]'s `config`, `pending`, `snapshots`; `starts`, `power_cuts`, `replugged_nics`, `migrations` |
//! | Containers | `containers` with [`Vm::new`], whose raw lines are the key `lxc`; `appliances` | as for VMs |
//! | Inside a container | `script_outcome`, `consoles_take_tokens`; `console` and `script` in `held`; [`StandIn::open_console`] | `scripts`, `has_console` |
//! | A node's shell | [`StandIn::node_programs`] for `pct`; `config_files` for `/etc/pve/lxc` | `requests` |
//! | A disk's content | `write_disk` | `disk`, whose [`Disk::identity`] follows it everywhere |
//! | Privileges | `token.privileges` (on `/`), `grant`, `confine`; `registered_tags`, `allowed_tags` | |
//! | What refers to a VM | `acl`, `replication`, `backup_jobs`, `pools`, a VM's `pool` and `firewall_rules` | the same |
//! | HA | [`Ha`]: `manage`, `manage_container`, `resources`, `groups`, `rules`, `convert_groups`, `delay` | the same, once `is_idle`; `ha_failures` |
//! | SDN | `stage_foreign`, `staged_interfaces`, `looks_while_reloading`, `failing_reloads` | `sdn`, `is_reloading` |
//! | Faults | `faults`, `tripwire`, `held`, `storage_faults`, `looks_that_miss_a_clone`, `stubborn` | |
//!
//! [`values`] makes the settings of a job, a rule or a resource. [`StandIn::run`] makes a request as an administrator
//! would, to take a snapshot for example. What runs inside the VMs is up to the test's [`Guests`]. Unless those
//! bring real [`Containers`], a container has a shell that records the scripts that it is given and runs none.
//!
//! It does not run backups, restore them, clone a snapshot or a container, give a disk to another VM, or
//! recover a failed node's VMs.

mod access;
mod backups;
mod bridges;
mod by_hand;
mod cloning;
mod cloud_init;
mod cluster;
mod config_file;
mod containers;
mod devices;
mod drives;
mod faults;
mod guest_agent;
mod guests;
mod ha;
mod http;
mod inventory;
mod iso;
mod kind;
mod lifecycle;
mod locks;
mod migration;
mod moving;
mod multipart;
mod nodes;
mod pending;
mod permissions;
mod plugins;
mod pools;
mod power;
mod privileges;
mod properties;
mod quorum;
mod reboots;
mod replication;
mod resizing;
mod routes;
mod schema;
mod sdn;
mod sdn_reload;
mod sections;
mod settings;
mod snapshots;
mod storage;
mod tasks;
#[cfg(test)]
mod tests;
mod transfers;
mod unconfigured;
mod vm;
mod volumes;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, Weak};

pub use self::cloud_init::Seed;
pub use self::cluster::{Cluster, Token, Version};
pub use self::config_file::ConfigFiles;
pub use self::containers::{Console, ContainerBoot, ContainerExit, Containers, Script, Way};
pub use self::faults::{Effect, Fault, StorageFault};
pub use self::guests::{Boot, Guests, NoGuests};
pub use self::ha::Ha;
use self::kind::Kind;
pub use self::nodes::{V2_CPU_FLAGS, V3_CPU_FLAGS};
pub use self::permissions::AclEntry;
pub use self::plugins::{Plugin, Storage};
pub use self::properties::{Values, values};
pub use self::quorum::Quorum;
use self::schema::Schema;
pub use self::sections::Sections;
pub use self::snapshots::Snapshot;
pub use self::vm::Vm;
pub use self::volumes::Disk;

/// The token that a new stand-in accepts.
pub const TOKEN: &str = "fleetd@pve!ci=0f6e4c1a-7b52-4d0e-9a37-5c8d21e6b9f4";
/// The password of the token's user.
pub const PASSWORD: &str = "stand-in password";
/// Names a copy of Proxmox's API schema. With it, a request that breaks the schema is refused and recorded.
pub const SCHEMA_VARIABLE: &str = "PROXMOX_API_SCHEMA";

pub struct StandIn {
    shared: Arc<Shared>,
    address: SocketAddr,
    fingerprint: String,
    certificate: String,
    runtime: Option<tokio::runtime::Runtime>,
}

struct Shared {
    cluster: Mutex<Cluster>,
    /// Signalled when a lock or a held task is released, and when a task ends.
    released: Condvar,
    guests: Box<dyn Guests>,
    schema: Option<Schema>,
    /// Made when a test first needs `pct` or a console.
    programs: OnceLock<containers::Programs>,
    /// For the threads that outlive a request.
    this: Weak<Self>,
}

impl Shared {
    fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.cluster.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl StandIn {
    /// One node, `pve-01`, with the template `debian-12`. `local_storage` is its `/var/lib/vz`.
    pub fn start(listen: SocketAddr, local_storage: PathBuf, guests: Box<dyn Guests>) -> anyhow::Result<Self> {
        std::fs::create_dir_all(local_storage.join("snippets"))?;
        let schema = std::env::var_os(SCHEMA_VARIABLE).map(|path| Schema::load(path.as_ref())).transpose()?;
        let shared = Arc::new_cyclic(|this| Shared {
            cluster: Mutex::new(Cluster::new(local_storage)),
            released: Condvar::new(),
            guests,
            schema,
            programs: OnceLock::new(),
            this: this.clone(),
        });
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = runtime.block_on(tokio::net::TcpListener::bind(listen))?;
        let (address, tls) = (listener.local_addr()?, http::Tls::generate()?);
        runtime.spawn(http::serve(shared.clone(), listener, tls.acceptor));
        Ok(Self { shared, address, fingerprint: tls.fingerprint, certificate: tls.pem, runtime: Some(runtime) })
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate
    }

    /// Reads or changes the cluster, as an administrator at its console could.
    pub fn with<T>(&self, act: impl FnOnce(&mut Cluster) -> T) -> T {
        self.shared.cluster().sync_config_files();
        let outcome = act(&mut self.shared.cluster());
        self.shared.cluster().sync_config_files();
        self.shared.released.notify_all();
        outcome
    }

    /// What `qm reboot` does: a shutdown, then a start that builds the cloud-init drive again. For a container,
    /// it is also what a reboot from inside does.
    pub fn reboot(&self, vmid: u32) -> Result<(), String> {
        power::power_off(&self.shared, vmid, true)?;
        power::power_on(&self.shared, vmid)
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
        let (running, violations) = self.with(|cluster| {
            cluster.held.clear();
            cluster.ha.resources.clear();
            cluster.hanging = false;
            (
                cluster.guests().filter(|(_, guest)| guest.running).map(|(vmid, _)| vmid).collect::<Vec<_>>(),
                cluster.violations.clone(),
            )
        });
        running.into_iter().for_each(|vmid| self.shared.stop_guest(vmid, false));
        self.shared.programs.get().into_iter().for_each(containers::Programs::remove);
        assert!(violations.is_empty() || std::thread::panicking(), "requests broke Proxmox's schema: {violations:#?}");
    }
}
