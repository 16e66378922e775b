//! This machine's services: those that states registered, and those in files, with their health.

mod checks;
mod consul;
mod folders;
mod watch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use fleetd_shared::check::{Check, CheckResult, Health, has_room};
use fleetd_shared::service::{Service, ServiceReport};
use fleetd_shared::sync::lock;
use fleetd_shared::{fs, limits};
use serde::{Deserialize, Serialize};
use tokio::sync::watch::{Receiver, Sender};

pub(crate) use self::checks::run_checks;
use self::folders::Folder;
pub(crate) use self::watch::watch;
use crate::host::{Host, network};

/// The services of `catalog.registered`, kept on disk so that they are there before the first run after a boot.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Registered {
    pub services: BTreeMap<String, Service>,
    /// By their service's id.
    pub checks: BTreeMap<String, Vec<Check>>,
    #[serde(skip)]
    path: PathBuf,
}

impl Registered {
    pub fn load(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join("services.json");
        let stored = fs::if_exists(std::fs::read(&path))?.map(|json| serde_json::from_slice(&json)).transpose();
        let stored =
            stored.with_context(|| format!("{} is damaged; delete it and apply the states again", path.display()))?;
        Ok(Self { path, ..stored.unwrap_or_default() })
    }

    pub fn save(&self) -> Result<()> {
        Ok(fs::write_atomic(&self.path, &serde_json::to_vec_pretty(self)?, 0o600)?)
    }
}

pub(crate) struct Catalog {
    folders: Vec<Folder>,
    data_dir: PathBuf,
    report: Sender<ServiceReport>,
    /// Changed only under the lock of `report`, whose checks are in the same order.
    checks: Sender<Vec<Check>>,
    remarks: Mutex<BTreeMap<&'static str, String>>,
}

impl Catalog {
    pub fn new(host: &Host, consul_dir: Option<PathBuf>) -> Self {
        let own = Folder { path: host.config_dir.join("services.d"), is_consuls: false };
        let catalog = Self {
            folders: [own].into_iter().chain(consul_dir.map(|path| Folder { path, is_consuls: true })).collect(),
            data_dir: host.data_dir.clone(),
            report: Sender::default(),
            checks: Sender::default(),
            remarks: Mutex::default(),
        };
        catalog.rescan();
        catalog
    }

    pub fn subscribe(&self) -> Receiver<ServiceReport> {
        self.report.subscribe()
    }

    /// Sets or clears a note on some other topic. It travels with the services' problems, and `status` shows it.
    pub fn remark(&self, topic: &'static str, text: Option<String>) {
        let before = match &text {
            Some(text) => lock(&self.remarks).insert(topic, text.clone()),
            None => lock(&self.remarks).remove(topic),
        };
        if before != text {
            self.rescan();
        }
    }

    pub fn rescan(&self) {
        // Scanning under the channel's lock keeps an older scan from overwriting a newer one.
        self.report.send_if_modified(|report| {
            let (scanned, checks) = self.scan();
            let result = |check: &Check| {
                let known = self.checks.borrow().iter().position(|known| known == check);
                known.and_then(|index| report.checks.get(index)).unwrap_or(&check.initial).clone()
            };
            let scanned =
                ServiceReport { sequence: report.sequence, checks: checks.iter().map(result).collect(), ..scanned };
            self.checks.send_if_modified(|known| std::mem::replace(known, checks) != *known);
            if scanned == *report {
                return false;
            }
            scanned
                .problems
                .iter()
                .filter(|problem| !report.problems.contains(problem))
                .for_each(|problem| log::warn!("{problem}"));
            *report = ServiceReport { sequence: report.sequence + 1, ..scanned };
            true
        });
    }

    fn record(&self, check: &Check, status: Health, output: String) {
        self.report.send_if_modified(|report| {
            let Some(index) = self.checks.borrow().iter().position(|known| known == check) else { return false };
            report.checks[index] = CheckResult { status, output, ..check.initial.clone() };
            report.sequence += 1;
            true
        });
    }

    /// A bad file is reported, and costs no other file its services.
    fn scan(&self) -> (ServiceReport, Vec<Check>) {
        let mut problems: Vec<String> = lock(&self.remarks).values().cloned().collect();
        let registered = Registered::load(&self.data_dir).inspect_err(|error| problems.push(format!("{error:#}")));
        let Registered { mut services, checks, .. } = registered.unwrap_or_default();
        let mut wanted_checks: Vec<(String, Check)> =
            checks.into_values().flatten().map(|check| ("catalog.registered".into(), check)).collect();
        let mut meta = BTreeMap::new();
        for (file, mut declared) in
            self.folders.iter().flat_map(|folder| folder.read(&mut problems)).collect::<Vec<_>>()
        {
            for (service, its_checks) in declared.services {
                let id = &service.id;
                if services.contains_key(id) {
                    problems.push(format!("{file}: another service has the id {id}; give this one its own `id`"));
                } else if services.len() >= limits::SERVICES {
                    problems.push(format!("{file}: {id} is past the limit of {} services", limits::SERVICES));
                } else {
                    services.insert(id.clone(), service);
                    declared.checks.extend(its_checks);
                }
            }
            wanted_checks.extend(declared.checks.into_iter().map(|check| (file.clone(), check)));
            meta.append(&mut declared.meta);
        }
        let checks = admissible(wanted_checks, &services, &mut problems);
        problems.truncate(limits::SERVICES);
        let (services, addresses) = (services.into_values().collect(), network::lasting_addresses());
        (ServiceReport { services, addresses, meta, problems, ..ServiceReport::default() }, checks)
    }
}

/// `wanted` has each check with where it is declared.
fn admissible(
    wanted: Vec<(String, Check)>,
    services: &BTreeMap<String, Service>,
    problems: &mut Vec<String>,
) -> Vec<Check> {
    let mut checks: Vec<Check> = Vec::new();
    for (origin, check) in wanted {
        let CheckResult { id, service, .. } = &check.initial;
        if let Some(service) = service.as_ref().filter(|service| !services.contains_key(*service)) {
            problems.push(format!("{origin}: the check {id} is for {service}, which is no service's id"));
        } else if checks.iter().any(|known| known.initial.id == *id) {
            problems.push(format!("{origin}: another check has the id {id}; give this one its own `id`"));
        } else if checks.len() >= limits::CHECKS {
            problems.push(format!("{origin}: {id} is past the limit of {} checks", limits::CHECKS));
        } else if !has_room(&check.initial, checks.iter().map(|known| &known.initial)) {
            problems.push(format!(
                "{origin}: {id} is past the limit of {} checks outside services",
                limits::MACHINE_CHECKS
            ));
        } else {
            checks.push(check);
        }
    }
    checks
}
