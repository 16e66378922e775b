//! The one place that wires the modules together, and starts what they do unasked. Only `http` sees the result whole.

use std::sync::Arc;
use std::time::Duration;

use fleetd_provision::providers::local::Local;
use fleetd_provision::vm::FleetId;
use fleetd_shared::process;
use fleetd_store::{Cluster, Record, Store, Table};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::agent_binaries::AgentBinaries;
use crate::audit::Audit;
use crate::backup::Backups;
use crate::calls::Calls;
use crate::catalog::Catalog;
use crate::config::Config;
use crate::deploy::Deployer;
use crate::enrolment::Enrolments;
use crate::error::{Error, Result};
use crate::exercises::Exercises;
use crate::git::Follower;
use crate::jobs::Jobs;
use crate::keyring::Keyring;
use crate::keys::AgentKeys;
use crate::links::{self, Links};
use crate::machines::Machines;
use crate::nodes::Nodes;
use crate::notify::{BackupReports, Notifier, Observer};
use crate::patches::Patches;
use crate::people::People;
use crate::playbooks::Playbooks;
use crate::registry::Registry;
use crate::review::Reviews;
use crate::revisions::Revisions;
use crate::rollouts::Rollouts;
use crate::schedules::Schedules;
use crate::scopes::Scopes;
use crate::status::Overview;
use crate::tokens::Tokens;
use crate::trust::TrustLog;
use crate::vms::{Sites, VmRecord, Vms};

const MINUTE: Duration = Duration::from_secs(60);

pub(crate) struct Services {
    pub config: Config,
    pub store: Store,
    pub cluster: Arc<Cluster>,
    pub keyring: Arc<Keyring>,
    pub audit: Arc<Audit>,
    pub tokens: Arc<Tokens>,
    pub people: Arc<People>,
    trust: Arc<TrustLog>,
    pub agent_binaries: AgentBinaries,
    pub backups: Arc<Backups>,
    pub registry: Arc<Registry>,
    pub links: Arc<Links>,
    pub jobs: Arc<Jobs>,
    pub catalog: Arc<Catalog>,
    pub playbooks: Arc<Playbooks>,
    pub enrolments: Arc<Enrolments>,
    pub machines: Arc<Machines>,
    pub nodes: Arc<Nodes>,
    pub rollouts: Arc<Rollouts>,
    pub scopes: Arc<Scopes>,
    pub deployer: Arc<Deployer>,
    pub follower: Arc<Follower>,
    pub reviews: Reviews,
    pub calls: Arc<Calls>,
    pub patches: Arc<Patches>,
    pub schedules: Schedules,
    pub overview: Overview,
    pub exercises: Exercises,
    pub notifier: Arc<Notifier>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct FleetIdRecord(FleetId);

impl Record for FleetIdRecord {
    type Key = String;
    const TABLE: &'static str = "fleet";
}

impl Services {
    /// From the bottom up: each module gets only modules that exist before it.
    pub async fn load(
        config: Config,
        store: Store,
        keyring: Arc<Keyring>,
        endpoint: quinn::Endpoint,
    ) -> anyhow::Result<Self> {
        let name = format!("{}:{}", nix::unistd::gethostname()?.display(), config.listen.port());
        let cluster = store.join(&name).await?;
        let audit = Arc::new(Audit::new(&store));
        let trust = Arc::new(TrustLog::open(&config.data_dir)?);
        let agent_binaries =
            AgentBinaries::new(config.agent_dir.clone(), &config.data_dir, config.local_machines.is_some());
        let registry = Arc::new(load_registry(&config, &store, &cluster, &keyring, &trust, &agent_binaries).await?);
        let revisions = registry.revisions.clone();
        let known_hosts = registry.vms.sites.ssh_key.known_hosts_path();
        let backups = Backups::new(
            store.clone(),
            revisions.clone(),
            keyring.clone(),
            trust.clone(),
            config.data_dir.clone(),
            known_hosts,
        );

        let links = Arc::new(Links::load(&store, cluster.clone(), keyring.clone(), registry.clone(), endpoint).await?);
        let jobs = Jobs::load(
            &store,
            cluster.clone(),
            keyring.clone(),
            registry.clone(),
            links.clone(),
            agent_binaries.clone(),
        );
        let jobs = Arc::new(jobs.await?);
        let catalog = Arc::new(Catalog::load(&store, registry.clone(), links.clone(), audit.clone()).await?);
        let playbooks = Arc::new(Playbooks::load(&store, registry.clone()).await?);
        let enrolments = Arc::new(Enrolments {
            registry: registry.clone(),
            links: links.clone(),
            jobs: jobs.clone(),
            catalog: catalog.clone(),
            playbooks: playbooks.clone(),
            keyring: keyring.clone(),
            agent_binaries: agent_binaries.clone(),
            audit: audit.clone(),
            listen: config.listen,
        });
        let machines = Machines::new(
            registry.clone(),
            links.clone(),
            jobs.clone(),
            enrolments.clone(),
            audit.clone(),
            cluster.clone(),
        );
        let machines = Arc::new(machines);
        let nodes = Arc::new(Nodes::load(&store, registry.clone(), links.clone(), machines.clone()).await?);
        let rollouts = Rollouts::load(
            &store,
            registry.clone(),
            links.clone(),
            jobs.clone(),
            machines.clone(),
            nodes.clone(),
            catalog.clone(),
            audit.clone(),
        );
        let rollouts = Arc::new(rollouts.await?);
        let scopes = Arc::new(Scopes::load(&store, registry.clone()).await?);
        let deployer = Arc::new(Deployer {
            scopes: scopes.clone(),
            registry: registry.clone(),
            links: links.clone(),
            jobs: jobs.clone(),
            machines: machines.clone(),
            rollouts: rollouts.clone(),
            playbooks: playbooks.clone(),
            audit: audit.clone(),
        });
        let follower = Arc::new(Follower::load(&store, &config, deployer.clone()).await?);
        let calls = Arc::new(Calls {
            scopes: scopes.clone(),
            registry: registry.clone(),
            links: links.clone(),
            jobs: jobs.clone(),
            rollouts: rollouts.clone(),
            audit: audit.clone(),
            this_server: cluster.id,
        });
        let patches = Patches::load(
            &store,
            registry.clone(),
            links.clone(),
            jobs.clone(),
            catalog.clone(),
            rollouts.clone(),
            audit.clone(),
        );
        let patches = Arc::new(patches.await?);
        let overview = Overview {
            registry: registry.clone(),
            links: links.clone(),
            jobs: jobs.clone(),
            catalog: catalog.clone(),
            machines: machines.clone(),
            rollouts: rollouts.clone(),
        };
        let tokens = Arc::new(Tokens::load(&store, audit.clone(), &trust).await?);
        let observer = Observer {
            registry: registry.clone(),
            links: links.clone(),
            jobs: jobs.clone(),
            catalog: catalog.clone(),
            machines: machines.clone(),
            rollouts: rollouts.clone(),
            follower: follower.clone(),
            tokens: tokens.clone(),
            backups: BackupReports::load(&store, name).await?,
        };
        Ok(Self {
            tokens,
            people: Arc::new(People::load(&store, config.oidc.clone(), audit.clone()).await?),
            notifier: Arc::new(Notifier::load(&store, observer, audit.clone()).await?),
            schedules: Schedules::load(&store, revisions, jobs.clone(), calls.clone()).await?,
            exercises: Exercises::load(&store, registry.clone(), machines.clone(), audit.clone()).await?,
            backups: Arc::new(backups),
            reviews: Reviews::new(registry.clone(), &config.data_dir),
            config,
            store,
            cluster,
            keyring,
            audit,
            trust,
            agent_binaries,
            registry,
            links,
            jobs,
            catalog,
            playbooks,
            enrolments,
            machines,
            nodes,
            rollouts,
            scopes,
            deployer,
            follower,
            calls,
            patches,
            overview,
        })
    }

    pub fn start_tasks(self: &Arc<Self>, tasks: &mut JoinSet<()>) {
        tasks.spawn(self.registry.revisions.clone().follow());
        tasks.spawn(self.links.clone().follow());
        tasks.spawn(self.links.clone().record_presence());
        tasks.spawn(self.machines.clone().drive());
        let rollouts = self.rollouts.clone();
        tasks.spawn(self.jobs.clone().adopt_orphans(move |rollout| rollouts.is_open(rollout)));
        let jobs = self.jobs.clone();
        tasks.spawn(async move { jobs.records.share_progress().await });
        if self.store.is_shared() {
            tasks.spawn(self.jobs.clone().serve_peers());
        }
        if let Some(schedule) = self.config.backups.clone() {
            tasks.spawn(self.backups.clone().keep_schedule(schedule, self.registry.vms.sites.fleet_id.clone()));
        }
        tasks.spawn(self.clone().report_backups());
        tasks.spawn(self.people.clone().check_provider());
        tasks.spawn(self.trust.clone().keep_on_disk());
        tasks.spawn(self.clone().remove_old_records());
        tasks.spawn(trim_memory(self.store.clone()));
        tasks.spawn(self.clone().lead());
        tasks.spawn(links::accept(self.links.clone()));
    }

    /// What only one server may do.
    async fn lead(self: Arc<Self>) {
        loop {
            self.cluster.elected().await;
            if self.store.is_shared() {
                log::info!("this server now leads");
            }
            self.machines.look_at_vms();
            let migrate =
                async { report("copy earlier jobs into the machines' histories", self.jobs.migrate_history().await) };
            self.cluster
                .while_leading(async {
                    tokio::join!(
                        self.rollouts.drive(),
                        self.schedules.keep(),
                        self.patches.keep_windows(),
                        self.machines.remove_expired_snapshots(),
                        self.exercises.drive(),
                        self.follower.drive(),
                        self.notifier.drive(),
                        migrate
                    )
                })
                .await;
            log::warn!("this server no longer leads");
        }
    }

    async fn report_backups(self: Arc<Self>) {
        let interval = self.config.backups.as_ref().map(|schedule| schedule.interval);
        self.notifier.observer.backups.keep(&self.backups, interval, self.store.is_shared()).await;
    }

    async fn remove_old_records(self: Arc<Self>) {
        let hourly = async {
            loop {
                report("remove unused files", self.registry.revisions.sweep(self.follower.latest_snapshot()).await);
                sleep(60 * MINUTE).await;
                report("forget dead servers' links", self.links.forget_departed().await.map_err(Error::from));
            }
        };
        let each_minute = async {
            loop {
                report("trim the audit log", self.audit.trim().await);
                sleep(MINUTE).await;
            }
        };
        tokio::join!(hourly, each_minute);
    }
}

async fn load_registry(
    config: &Config,
    store: &Store,
    cluster: &Arc<Cluster>,
    keyring: &Arc<Keyring>,
    trust: &Arc<TrustLog>,
    agent_binaries: &AgentBinaries,
) -> anyhow::Result<Registry> {
    let vm_records: Arc<Table<VmRecord>> = Arc::new(Table::load(store).await?);
    // A VM's site must stay known even after it has left the files.
    let records = vm_records.clone();
    let of_vms = Box::new(move || records.all().iter().map(|(_, record)| record.revision).collect());
    let revisions = Arc::new(Revisions::load(store, cluster.clone(), keyring.clone(), of_vms).await?);

    let keep_id =
        |id: &mut Option<FleetIdRecord>| id.get_or_insert_with(|| FleetIdRecord(FleetId::generate())).0.clone();
    let dev_machines = match &config.local_machines {
        Some(folder) => Some(Arc::new(Local::new(folder.clone(), std::env::current_exe()?))),
        None => None,
    };
    let sites = Sites {
        revisions: revisions.clone(),
        fleet_id: Table::load(store).await?.update(&"id".into(), keep_id).await?,
        ssh_key: keyring.ssh_key(&config.data_dir.join("ssh")).await?,
        data_dir: config.data_dir.clone(),
        dev_machines,
    };
    let keys = Arc::new(AgentKeys::load(store, trust).await?);
    let vms = Arc::new(Vms::new(vm_records, sites, keys.clone(), agent_binaries.clone(), cluster.clone()));
    Ok(Registry { keys, facts: Table::load(store).await?, vms, revisions, port: config.listen.port() })
}

fn report(attempt: &str, outcome: Result<()>) {
    if let Err(error) = outcome {
        error.log(attempt);
    }
}

async fn trim_memory(store: Store) {
    let mut changes = store.changes.subscribe();
    while changes.changed().await.is_ok() {
        sleep(MINUTE / 4).await;
        let _ = tokio::task::spawn_blocking(process::trim_memory).await;
    }
}
