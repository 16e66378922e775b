//! The agent programs that the server hands out.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::sync::lock;

const ARCHITECTURES: &[&str] = &["x86_64", "aarch64", "armv7l", "riscv64", "ppc64le", "s390x"];

#[derive(Clone)]
pub(crate) struct AgentBinaries {
    directory: PathBuf,
    hashed: Arc<Mutex<HashMap<PathBuf, (SystemTime, Content)>>>,
}

impl AgentBinaries {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, hashed: Arc::default() }
    }

    /// By architecture, as `uname -m` names it. A file that is replaced is noticed.
    pub async fn list(&self) -> BTreeMap<String, (PathBuf, Digest)> {
        let this = self.clone();
        let list = move || {
            ARCHITECTURES
                .iter()
                .filter_map(|architecture| Some((architecture.to_string(), this.find(architecture)?)))
                .collect()
        };
        tokio::task::spawn_blocking(list).await.unwrap_or_default()
    }

    pub async fn checksums(&self) -> BTreeMap<String, Digest> {
        self.list().await.into_iter().map(|(architecture, (_, digest))| (architecture, digest)).collect()
    }

    pub fn none_found(&self) -> String {
        format!(
            "the server has no agent to hand out; put fleetd-agent in {}, or set --agent-dir",
            self.directory.display()
        )
    }

    fn find(&self, architecture: &str) -> Option<(PathBuf, Digest)> {
        let native = (architecture == std::env::consts::ARCH).then(|| "fleetd-agent".into());
        let names = [format!("fleetd-agent-{architecture}")].into_iter().chain(native);
        let path = names.map(|name| self.directory.join(name)).find(|path| path.is_file())?;
        let metadata = path.metadata().ok()?;
        let mut hashed = lock(&self.hashed);
        let content = match hashed.get(&path) {
            Some((modified, content)) if *modified == metadata.modified().ok()? && content.size == metadata.len() => {
                *content
            }
            _ => Content::read(File::open(&path).ok()?).ok()?,
        };
        hashed.insert(path.clone(), (metadata.modified().ok()?, content));
        Some((path, content.digest))
    }
}
