//! This machine's services: those that states registered, and those in `services.d`.

mod consul;
mod watch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::service::{Service, ServiceReport};
use fleetd_shared::sync::lock;
use fleetd_shared::{fs, limits};
use serde::{Deserialize, Serialize};
use tokio::sync::watch::{Receiver, Sender};

pub(crate) use self::watch::watch;
use crate::host::Host;

/// The services of `catalog.registered`, kept on disk so that they are there before the first run after a boot.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Registered {
    pub services: BTreeMap<String, Service>,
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
    folder: PathBuf,
    data_dir: PathBuf,
    report: Sender<ServiceReport>,
    remarks: Mutex<BTreeMap<&'static str, String>>,
}

impl Catalog {
    pub fn new(host: &Host) -> Self {
        let folder = host.config_dir.join("services.d");
        let catalog =
            Self { folder, data_dir: host.data_dir.clone(), report: Sender::default(), remarks: Mutex::default() };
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
            let scanned = ServiceReport { sequence: report.sequence, ..self.scan() };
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

    /// A bad file is reported, and costs no other file its services.
    fn scan(&self) -> ServiceReport {
        let mut problems: Vec<String> = lock(&self.remarks).values().cloned().collect();
        let registered = Registered::load(&self.data_dir).inspect_err(|error| problems.push(format!("{error:#}")));
        let mut services = registered.unwrap_or_default().services;
        for path in self.files() {
            let mut found = Vec::new();
            match read_file(&path, &mut problems) {
                Ok(declared) => found = declared,
                Err(mistake) => problems.push(mistake.one_line()),
            }
            for service in found {
                let (file, id) = (path.display(), &service.id);
                if services.contains_key(id) {
                    problems.push(format!("{file}: another service has the id {id}; give this one its own `id`"));
                } else if services.len() >= limits::SERVICES {
                    problems.push(format!("{file}: {id} is past the limit of {} services", limits::SERVICES));
                } else {
                    services.insert(id.clone(), service);
                }
            }
        }
        problems.truncate(limits::SERVICES);
        ServiceReport { sequence: 0, services: services.into_values().collect(), problems }
    }

    fn files(&self) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let mut paths: Vec<PathBuf> = visible.map(|entry| entry.path()).collect();
        paths.retain(|path| {
            path.extension()
                .is_some_and(|ending| ["json", "hcl", "conf", "yaml", "yml"].iter().any(|known| ending == *known))
        });
        paths.sort();
        paths
    }
}

fn read_file(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<Service>, Diagnostic> {
    let Some(source) = Source::read(path, limits::SERVICE_FILE)? else { return Ok(Vec::new()) };
    match path.extension().and_then(|ending| ending.to_str()) {
        Some("json" | "hcl") => consul::parse(&source, warnings),
        _ => Err(source
            .line(1)
            .error("this file is not read")
            .hint("service files are JSON or HCL, named *.json or *.hcl")),
    }
}
