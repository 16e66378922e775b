//! The server's copy of one repository. It is only a cache, and is made again if it is missing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fleetd_shared::digest::Digest;
use fleetd_shared::fs;
use fleetd_shared::text::{abridge, printable};

use super::program::Git;
use crate::api::Commit;
use crate::config::git::GitSettings;
use crate::config::git_url::GitUrl;
use crate::error::{Error, Result};

/// Where the commit that was last fetched is kept.
const FETCHED: &str = "refs/fleetd/fetched";
const AUTHOR_LENGTH: usize = 80;
const SUBJECT_LENGTH: usize = 200;

pub(super) struct Repository<'a> {
    pub url: GitUrl,
    pub folder: PathBuf,
    settings: &'a GitSettings,
}

/// What a commit holds.
#[derive(Default)]
pub(super) struct Listing {
    pub files: usize,
    pub bytes: u64,
    /// The path of each, with its commit.
    pub submodules: Vec<(String, String)>,
}

/// An entry of `.gitmodules`.
#[derive(Default)]
pub(super) struct Submodule {
    pub path: String,
    pub url: String,
    /// Whether it says `update = none`.
    pub is_left_out: bool,
}

impl<'a> Repository<'a> {
    /// Its folder is one of those in `cache`.
    pub async fn open(cache: &Path, url: GitUrl, settings: &'a GitSettings) -> Result<Self> {
        let repository = Self { folder: cache.join(Digest::of(url.to_string()).to_string()), url, settings };
        fs::create_private_dir(&repository.folder)?;
        // A git that was killed leaves these, and the next one would wait for them for ever.
        for lock in ["config", "HEAD", "index", "packed-refs", FETCHED] {
            fs::if_exists(std::fs::remove_file(repository.folder.join(format!("{lock}.lock"))))?;
        }
        if !repository.folder.join("objects").exists() {
            repository.git().run(&["init", "--quiet", "--bare", "--template="]).await?;
        }
        Ok(repository)
    }

    fn git(&self) -> Git {
        Git::of(&self.folder)
    }

    async fn fetch(&self, refspecs: &[&str]) -> Result<()> {
        let url = self.url.to_string();
        let fetch = ["fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--prune", "--", &url];
        self.git().reaching(&self.url, self.settings)?.run(&[&fetch, refspecs].concat()).await.map(drop)
    }

    /// Gives the commit at its end.
    pub async fn fetch_branch(&self, branch: &str) -> Result<Commit> {
        self.fetch(&[&format!("+refs/heads/{branch}:{FETCHED}")]).await?;
        let format = "--format=%H%x00%an%x00%ct%x00%P%x00%s";
        let printed = self.git().run(&["log", "-1", "--encoding=UTF-8", format, FETCHED, "--"]).await?;
        let printed = String::from_utf8_lossy(&printed);
        let [id, author, committed, parents, subject] = printed.trim_end().splitn(5, '\0').collect::<Vec<_>>()[..]
        else {
            return Err(Error::Unavailable("git does not describe the branch's commit".into()));
        };
        Ok(Commit {
            id: id.into(),
            author: printable(&abridge(author, AUTHOR_LENGTH)).into(),
            subject: printable(&abridge(subject, SUBJECT_LENGTH)).into(),
            committed: committed.parse().unwrap_or_default(),
            parents: parents.split_whitespace().map(String::from).collect(),
        })
    }

    /// Asks the host only if the commit is not here yet.
    pub async fn fetch_commit(&self, commit: &str) -> Result<()> {
        if self.is_whole(commit).await || self.fetch(&[&format!("+{commit}:{FETCHED}")]).await.is_ok() {
            return Ok(());
        }
        // Some hosts give out only what a branch or a tag names.
        self.fetch(&["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]).await?;
        if !self.has(commit).await? {
            return Err(Error::unavailable(format!("its repository has no commit {commit:.12}"), "push that commit"));
        }
        Ok(())
    }

    /// A fetch that was cut short may have left a commit without its files.
    async fn is_whole(&self, commit: &str) -> bool {
        self.git().run(&["rev-list", "--quiet", "--objects", "-1", commit, "--"]).await.is_ok()
    }

    async fn has(&self, commit: &str) -> Result<bool> {
        let is_id = commit.len() >= 40 && commit.chars().all(|c| c.is_ascii_hexdigit());
        Ok(is_id && self.git().ask(&["rev-parse", "--quiet", "--verify", &format!("{commit}^{{commit}}")]).await?)
    }

    /// Whether `earlier` is `later` itself, or in its history.
    pub async fn leads_to(&self, earlier: &str, later: &str) -> Result<bool> {
        Ok(self.has(earlier).await?
            && self.has(later).await?
            && self.git().ask(&["merge-base", "--is-ancestor", earlier, later]).await?)
    }

    pub async fn list(&self, commit: &str) -> Result<Listing> {
        let printed = self.git().run(&["ls-tree", "-r", "-z", "--long", commit]).await?;
        let mut listing = Listing::default();
        for (about, path) in String::from_utf8_lossy(&printed).split('\0').filter_map(|entry| entry.split_once('\t')) {
            listing.files += 1;
            match about.split_whitespace().collect::<Vec<_>>()[..] {
                [_, "commit", id, _] => listing.submodules.push((path.into(), id.into())),
                [.., size] => listing.bytes = listing.bytes.saturating_add(size.parse().unwrap_or(0)),
                [] => {}
            }
        }
        Ok(listing)
    }

    pub async fn submodules(&self, commit: &str) -> Result<Vec<Submodule>> {
        let blob = format!("{commit}:.gitmodules");
        let printed = self.git().run(&["config", "--no-includes", "--null", "--list", "--blob", &blob]).await;
        let printed = printed.map_err(|error| Error::invalid(format!(".gitmodules: {error}"), "mend that file"))?;
        let mut by_name: BTreeMap<String, Submodule> = BTreeMap::new();
        for (key, value) in String::from_utf8_lossy(&printed).split('\0').filter_map(|entry| entry.split_once('\n')) {
            let Some((name, field)) = key.strip_prefix("submodule.").and_then(|key| key.rsplit_once('.')) else {
                continue;
            };
            let submodule = by_name.entry(name.into()).or_default();
            match field {
                "path" => submodule.path = value.into(),
                "url" => submodule.url = value.into(),
                "update" => submodule.is_left_out = value == "none",
                _ => {}
            }
        }
        Ok(by_name.into_values().collect())
    }

    /// Writes the commit's files into an empty folder. Each submodule becomes an empty folder in it.
    pub async fn write_files(&self, commit: &str, folder: &Path) -> Result<()> {
        fs::if_exists(std::fs::remove_file(self.folder.join("index")))?;
        self.git().writing_to(folder).run(&["read-tree", "--reset", "-u", commit]).await.map(drop)
    }
}
