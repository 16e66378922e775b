//! The agent programs that the server hands out.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::sync::lock;
use fleetd_shared::text::abridge;
use fleetd_shared::{fs, limits};

const ARCHITECTURES: &[&str] = &["x86_64", "aarch64", "armv7l", "i686", "riscv64", "ppc64le", "s390x"];

#[derive(Clone)]
pub(crate) struct AgentBinaries {
    directory: PathBuf,
    /// Copies by checksum, because first-boot data names a program that an upgrade of the server may replace.
    promised: PathBuf,
    is_dev: bool,
    hashed: Arc<Mutex<HashMap<PathBuf, (Stamp, Content)>>>,
}

/// When a file last changed. Unlike the time of modification, no package manager or `cp -p` can set it.
type Stamp = (i64, i64);

impl AgentBinaries {
    pub fn new(directory: PathBuf, data_dir: &Path, is_dev: bool) -> Self {
        Self { directory, promised: data_dir.join("agents"), is_dev, hashed: Arc::default() }
    }

    /// By architecture, as `uname -m` names it. A file that is replaced is noticed.
    pub async fn list(&self) -> BTreeMap<String, (PathBuf, Content)> {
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
        self.list().await.into_iter().map(|(architecture, (_, content))| (architecture, content.digest)).collect()
    }

    /// The checksums, of programs that stay at hand even if their files are replaced.
    pub async fn promise(&self) -> BTreeMap<String, Digest> {
        let all = self.list().await;
        for (path, content) in
            all.values().filter(|(_, it)| !self.promised.join(it.digest.to_string()).exists()).cloned()
        {
            let folder = self.promised.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || keep(&path, content, &folder)).await {
                log::warn!("cannot keep a copy of the agent: {error}");
            }
        }
        all.into_iter().map(|(architecture, (_, content))| (architecture, content.digest)).collect()
    }

    pub async fn with_checksum(&self, checksum: Digest) -> Option<PathBuf> {
        let current = self.list().await.into_values().find(|(_, content)| content.digest == checksum);
        current.map(|(path, _)| path).or(Some(self.promised.join(checksum.to_string())).filter(|path| path.exists()))
    }

    /// `architecture` is a machine's own claim.
    pub async fn of(&self, architecture: &str) -> Result<(PathBuf, Content), String> {
        let mut all = self.list().await;
        let others = all.keys().cloned().collect::<Vec<_>>().join(", ");
        all.remove(architecture).ok_or_else(|| match ARCHITECTURES.contains(&architecture) {
            _ if others.is_empty() => self.none_found(),
            true => format!(
                "the server has no agent for {architecture}, only for {others}; put fleetd-agent-{architecture} in {}",
                self.directory.display()
            ),
            false => format!(
                "its grain cpuarch is `{}`, and the server hands out agents only for {}; upgrade it by hand",
                abridge(architecture, 32),
                ARCHITECTURES.join(", ")
            ),
        })
    }

    pub fn none_found(&self) -> String {
        if self.is_dev {
            return "`fleetd dev` has no agent to hand out, because its machines are folders; use `fleetd server`"
                .into();
        }
        format!(
            "the server has no agent to hand out; put fleetd-agent in {}, or set --agent-dir",
            self.directory.display()
        )
    }

    fn find(&self, architecture: &str) -> Option<(PathBuf, Content)> {
        let native = (architecture == std::env::consts::ARCH).then(|| "fleetd-agent".into());
        let names = [format!("fleetd-agent-{architecture}")].into_iter().chain(native);
        let path = names.map(|name| self.directory.join(name)).find(|path| path.is_file())?;
        let metadata = path.metadata().ok()?;
        let (stamp, mut hashed) = ((metadata.ctime(), metadata.ctime_nsec()), lock(&self.hashed));
        let content = match hashed.get(&path) {
            Some((known, content)) if *known == stamp && content.size == metadata.len() => *content,
            _ => Content::read(File::open(&path).ok()?).ok()?,
        };
        hashed.insert(path.clone(), (stamp, content));
        Some((path, content))
    }
}

fn keep(program: &Path, content: Content, folder: &Path) -> std::io::Result<()> {
    fs::create_private_dir(folder)?;
    let bytes = std::fs::read(program)?;
    if Content::of(&bytes) == content {
        fs::write_atomic(&folder.join(content.digest.to_string()), &bytes, 0o600)?;
    }
    let copies =
        folder.read_dir()?.flatten().filter_map(|copy| Some((copy.metadata().ok()?.modified().ok()?, copy.path())));
    BTreeSet::from_iter(copies)
        .iter()
        .rev()
        .skip(limits::AGENT_COPIES)
        .try_for_each(|(_, path)| std::fs::remove_file(path))
}
