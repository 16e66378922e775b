//! What git says about the fleet directory. Nothing here changes the repository or uses the network.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use fleetd_daemon::api::Checkout;
use nix::unistd::geteuid;

use super::behind::{Found, ShallowEnd};

const USUAL_MAIN_BRANCHES: [&str; 2] = ["main", "master"];

pub struct Repository {
    directory: PathBuf,
    /// Set if another user owns it, as in a pipeline's container.
    foreign_top: Option<PathBuf>,
}

impl Repository {
    /// `None` outside a checkout.
    pub fn at(directory: &Path) -> Option<Self> {
        let directory = directory.canonicalize().ok()?;
        let is_foreign = |path: &Path| path.metadata().is_ok_and(|found| found.uid() != geteuid().as_raw());
        let top = directory.ancestors().find(|folder| folder.join(".git").exists());
        let foreign_top = top.filter(|top| is_foreign(top) || is_foreign(&top.join(".git"))).map(Path::to_owned);
        (top.is_some() || env::var_os("GIT_DIR").is_some()).then(|| Self { directory: directory.clone(), foreign_top })
    }

    fn command(&self) -> Command {
        let mut command = Command::new("git");
        // A partial clone would otherwise fetch each commit that it is asked about.
        command.arg("-C").arg(&self.directory).env("GIT_ALLOW_PROTOCOL", "none").stdin(Stdio::null());
        if let Some(top) = &self.foreign_top {
            // Git reads another user's repository only if it is named, since its settings can name programs to run.
            // Those are switched off here, and in `is_modified`.
            command.env("GIT_DIR", top.join(".git")).env("GIT_WORK_TREE", top);
            command.args(["-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null"]);
        }
        command
    }

    fn git(&self, arguments: &[&str]) -> Option<String> {
        printed_by(self.command().args(arguments))
    }

    pub fn is_readable(&self) -> bool {
        self.git(&["rev-parse", "--git-dir"]).is_some()
    }

    pub fn head(&self) -> Option<String> {
        self.git(&["rev-parse", "--verify", "HEAD"])
    }

    /// The first line of the last commit's message.
    pub fn subject(&self) -> Option<String> {
        self.git(&["log", "-1", "--no-show-signature", "--format=%s"]).filter(|subject| !subject.is_empty())
    }

    /// Whether this directory has changes that are not committed, or files that git does not track. The rest of the
    /// repository does not count.
    pub fn is_modified(&self) -> bool {
        let mut command = self.command();
        let mut status = vec!["--no-optional-locks", "status", "--porcelain", "--untracked-files=normal"];
        if self.foreign_top.is_some() {
            let filters = self.git(&["config", "--name-only", "--get-regexp", r"^filter\."]).unwrap_or_default();
            command.args(filters.lines().map(|key| format!("--config-env={key}=FLEETD_NOTHING")));
            command.env("FLEETD_NOTHING", "");
            // A submodule has settings of its own.
            status.push("--ignore-submodules=dirty");
        }
        printed_by(command.args(status).args(["--", "."])).is_some_and(|changes| !changes.is_empty())
    }

    pub fn checkout(&self) -> Checkout {
        let branch = self.branch();
        let (committed, mut ancestors) = self.time_and_parents("HEAD").unwrap_or_default();
        let listed = self.git(&["rev-list", "--skip=1", &format!("--max-count={}", Checkout::ANCESTORS), "HEAD", "--"]);
        if let Some(listed) = listed.filter(|listed| !listed.is_empty()) {
            ancestors = listed.lines().map(String::from).collect();
        }
        let is_main = branch.as_deref().is_some_and(|name| self.is_main(name));
        Checkout { branch, is_main, committed, ancestors, ..Checkout::default() }
    }

    /// For a detached checkout, the one that a pipeline says it has checked out, or else one that ends here.
    fn branch(&self) -> Option<String> {
        let attached = self.git(&["symbolic-ref", "--quiet", "HEAD"]).and_then(|name| branch_in(&name));
        attached.or_else(branch_of_pipeline).or_else(|| {
            let names = self.git(&["for-each-ref", "--points-at=HEAD", "--format=%(refname)"])?;
            names.lines().filter_map(branch_in).max_by_key(|name| self.is_main(name))
        })
    }

    fn is_main(&self, branch: &str) -> bool {
        let of_origin = || branch_in(&self.git(&["symbolic-ref", "--quiet", "refs/remotes/origin/HEAD"])?);
        USUAL_MAIN_BRANCHES.contains(&branch)
            || env::var("CI_DEFAULT_BRANCH").ok().or_else(of_origin).is_some_and(|name| name == branch)
    }

    /// From the commit itself, which names its parents even where a shallow clone hides them.
    fn time_and_parents(&self, commit: &str) -> Option<(i64, Vec<String>)> {
        let text = self.git(&["cat-file", "commit", commit])?;
        let headers = || text.lines().take_while(|line| !line.is_empty());
        let committer = headers().find(|line| line.starts_with("committer "))?;
        let parents = headers().filter_map(|line| line.strip_prefix("parent ")).map(String::from).collect();
        Some((committer.rsplit(' ').nth(1)?.parse().ok()?, parents))
    }

    pub(super) fn shallow_ends(&self) -> Vec<ShallowEnd> {
        let first_commits = self.git(&["rev-list", "--max-parents=0", "HEAD", "--"]).unwrap_or_default();
        let end = |commit: &str| {
            let (committed, parents) = self.time_and_parents(commit)?;
            (!parents.is_empty()).then(|| ShallowEnd { commit: commit.into(), committed, parents })
        };
        first_commits.lines().filter_map(end).collect()
    }

    pub(super) fn find(&self, commit: &str) -> Found {
        let leads_to = |end| self.git(&["merge-base", "--is-ancestor", "--end-of-options", commit, end]).is_some();
        if leads_to("HEAD") {
            return Found::InHistory;
        }
        if leads_to("@{upstream}") {
            return Found::Upstream;
        }
        match self.git(&["for-each-ref", "--count=1", &format!("--contains={commit}")]) {
            Some(names) if names.is_empty() => Found::Dropped,
            _ => Found::Elsewhere,
        }
    }
}

fn printed_by(command: &mut Command) -> Option<String> {
    let output = command.output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

/// `main`, from `refs/heads/main` or `refs/remotes/origin/main`. A pull request counts as a branch.
fn branch_in(reference: &str) -> Option<String> {
    let name = match reference.strip_prefix("refs/")?.split_once('/')? {
        ("heads", name) => name,
        ("remotes", name) => name.split_once('/')?.1,
        ("pull", _) => reference,
        _ => return None,
    };
    (name != "HEAD").then(|| name.into())
}

fn branch_of_pipeline() -> Option<String> {
    let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
    let of_gitlab = || variable("CI_MERGE_REQUEST_REF_PATH").or_else(|| variable("CI_COMMIT_BRANCH"));
    variable("GITHUB_REF").and_then(|name| branch_in(&name)).or_else(of_gitlab)
}
