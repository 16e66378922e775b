//! `git.*`.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::text::shell_quote;
use serde_json::json;

use super::plan::Plan;
use super::source::Source;
use super::{Context, Finding, Task};
use crate::arguments::Arguments;
use crate::arguments::plain;
use crate::host::accounts;
use crate::host::command::Command;
use crate::states::prediction::Resource;

struct Git<'a> {
    arguments: Arguments<'a>,
    target: String,
    identities: Vec<String>,
    /// Keys from the state tree, for as long as the state runs.
    _keys: Vec<tempfile::NamedTempFile>,
}

impl<'a> Git<'a> {
    fn of(context: &mut Context<'_>, task: &Task<'a>, target: String) -> Result<Self> {
        context.host.require_whole_machine("git")?;
        let name = task.arguments.runner();
        let user = name
            .map(|name| {
                accounts::user(&name)?
                    .ok_or_else(|| context.not_yet(Resource::Account(&name), format!("the user {name} does not exist")))
            })
            .transpose()?;
        if user.as_ref().is_none_or(|user| user.uid.is_root()) && target.starts_with('/') {
            super::file::existing(context, &target, Default::default())?;
        }
        let (mut identities, mut keys) = (task.arguments.texts("identity"), Vec::new());
        for identity in identities.iter_mut().filter(|identity| identity.starts_with("salt://")) {
            let mut key = tempfile::NamedTempFile::new()?;
            Source::named(context, task, identity)?.write_to(context, &mut key)?;
            std::os::unix::fs::fchown(key.as_file(), user.as_ref().map(|user| user.uid.as_raw()), None)?;
            *identity = key.path().display().to_string();
            keys.push(key);
        }
        Ok(Self { arguments: task.arguments, target, identities, _keys: keys })
    }

    /// Credentials go by the environment, where neither `ps` nor the repository's settings show them.
    fn anywhere(&self, words: &[&str]) -> Result<Command> {
        let keys: String = self.identities.iter().map(|key| format!(" -i {}", shell_quote(key))).collect();
        let mut git = Command::tool("git", words).env("GIT_TERMINAL_PROMPT", "0").env("GIT_OPTIONAL_LOCKS", "0");
        git = git.env("GIT_SSH_COMMAND", format!("ssh -oBatchMode=yes{keys}")).directory(Path::new("/"));
        if let Some(user) = self.arguments.text("https_user") {
            let login = BASE64_STANDARD.encode(format!("{user}:{}", self.arguments.text_or("https_pass", "")));
            git = git
                .env("GIT_CONFIG_COUNT", "1")
                .env("GIT_CONFIG_KEY_0", "http.extraHeader")
                .env("GIT_CONFIG_VALUE_0", format!("Authorization: Basic {login}"));
        }
        self.arguments.mode("umask")?.into_iter().fold(git, Command::umask).runas(self.arguments.runner())
    }

    fn inside(&self, words: &[&str]) -> Result<Command> {
        self.anywhere(&[&["-C", &self.target], words].concat())
    }

    fn ask(&self, words: &[&str]) -> Result<Option<String>> {
        self.inside(words)?.run().map(|output| (output.code == 0).then_some(output.stdout))
    }

    fn exists(&self) -> bool {
        Path::new(&self.target).join(".git").exists()
    }

    /// Fails for a folder that holds something else, unless that may go.
    fn check_room(&self) -> Result<bool> {
        ensure!(
            self.target.starts_with('/') && Path::new(&self.target).parent().is_some(),
            "`target` must be an absolute path"
        );
        let is_taken =
            !self.exists() && std::fs::read_dir(&self.target).is_ok_and(|mut entries| entries.next().is_some());
        ensure!(
            !is_taken || self.arguments.flag("force_clone", false),
            "{} is not empty and is no repository; set `force_clone: True` to replace it",
            self.target
        );
        Ok(is_taken)
    }
}

/// What `rev` stands for at the remote.
struct Revision {
    /// A whole commit id, or the start of one.
    commit: String,
    branch: Option<String>,
}

fn resolve(git: &Git<'_>, url: &str, rev: &str) -> Result<Revision> {
    let listing = git.anywhere(&["ls-remote", "--symref", "--", url])?.check()?;
    let find = |name: &str| {
        listing
            .lines()
            .filter_map(|line| line.split_once('\t'))
            .find(|(value, known)| *known == name && !value.starts_with("ref:"))
            .map(|(commit, _)| commit.to_owned())
    };
    let default = listing.lines().find_map(|line| line.strip_prefix("ref: refs/heads/")?.strip_suffix("\tHEAD"));
    let branch = if rev == "HEAD" { default.unwrap_or(rev) } else { rev };
    if let Some(commit) = find(&format!("refs/heads/{branch}")) {
        return Ok(Revision { commit, branch: Some(branch.into()) });
    }
    let is_commit = rev.len() >= 4 && rev.chars().all(|c| c.is_ascii_hexdigit());
    let commit = find(&format!("refs/tags/{rev}^{{}}"))
        .or_else(|| find(&format!("refs/tags/{rev}")))
        .or(is_commit.then(|| rev.into()));
    Ok(Revision { commit: commit.with_context(|| format!("the remote has no branch or tag `{rev}`"))?, branch: None })
}

pub(super) fn latest<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (url, arguments, mut plan) = (plain(task.name, "URL")?, task.arguments, Plan::default());
    let git = Git::of(context, task, arguments.required("target")?)?;
    let (is_taken, remote, subject) =
        (git.check_room()?, arguments.text_or("remote", "origin"), format!("The repository {}", git.target));
    let wanted = resolve(&git, url, &arguments.text_or("rev", "HEAD"))?;
    let branch = arguments.text("branch").or(wanted.branch.clone());
    branch.iter().chain([&remote]).try_for_each(|name| plain(name, "name").map(drop))?;
    let ask = |words: &[&str]| if git.exists() { git.ask(words) } else { Ok(None) };
    let (head, present_url) = (
        ask(&["rev-parse", "--verify", "--quiet", "HEAD"])?,
        ask(&["config", "--get", &format!("remote.{remote}.url")])?,
    );
    let is_dirty = ask(&["status", "--porcelain", "--untracked-files=no"])?.is_some_and(|changes| !changes.is_empty());
    let (resets, on_remote_changes) =
        (arguments.flag("force_reset", false), arguments.text("force_reset").as_deref() == Some("remote-changes"));
    let is_there =
        head.as_ref().is_some_and(|head| head.starts_with(&wanted.commit) || !arguments.flag("update_head", true));
    let is_on_branch = branch.is_none()
        || ask(&["symbolic-ref", "--short", "--quiet", "HEAD"])? == branch
        || !arguments.flag("update_head", true);
    if is_there && is_on_branch && present_url.as_deref() == Some(url) && !(is_dirty && resets) {
        return plan.about(subject);
    }
    let discards = resets || on_remote_changes || arguments.flag("force_checkout", false);
    ensure!(
        !is_dirty || discards || is_there,
        "{} has changes that are not committed; set `force_reset: True` to discard them",
        git.target
    );
    plan.describe("revision", json!({"old": head, "new": wanted.commit})).then(move |context| {
        if is_taken {
            super::file::existing(context, &git.target, super::file::KEEP_LINK)?
                .map_or(Ok(()), |(spot, _)| spot.remove())?;
        }
        git.anywhere(&["init", "--quiet", &git.target])?.check()?;
        git.inside(&["remote", if present_url.is_some() { "set-url" } else { "add" }, &remote, url])?.check()?;
        // A shallow history cannot show ancestry, so it is enough that the branch is where its remote last was.
        let fetched = wanted
            .branch
            .as_ref()
            .map(|branch| git.ask(&["rev-parse", "--verify", "--quiet", &format!("refs/remotes/{remote}/{branch}")]))
            .transpose()?
            .flatten();
        let tags = if arguments.flag("fetch_tags", true) { "--tags" } else { "--no-tags" };
        let fetch = git.inside(&["fetch", "--quiet", tags])?.args(arguments.options("depth", "--depth"));
        fetch.args(arguments.flag("force_fetch", false).then_some("--force")).args([&remote]).check()?;
        if head.is_some() && !arguments.flag("update_head", true) {
            return Ok(());
        }
        // Moving a branch must not drop commits that only this machine has.
        let tip = branch
            .as_ref()
            .map(|branch| git.ask(&["rev-parse", "--verify", "--quiet", &format!("refs/heads/{branch}")]))
            .transpose()?
            .flatten();
        let is_safe = resets || on_remote_changes || (arguments.get("depth").is_some() && tip == fetched);
        if let Some(tip) = tip.filter(|_| !is_safe)
            && git.ask(&["merge-base", "--is-ancestor", &tip, &wanted.commit])?.is_none()
        {
            bail!(
                "{} cannot move forward to {}; set `force_reset: True` to discard its commits",
                git.target,
                wanted.commit
            );
        }
        let place = branch.as_ref().map_or(vec!["--detach"], |branch| vec!["-B", branch]);
        git.inside(&["checkout", "--quiet"])?
            .args(discards.then_some("--force"))
            .args(place)
            .args([&wanted.commit])
            .check()?;
        if let Some(upstream) = &wanted.branch {
            git.inside(&["branch", "--quiet", &format!("--set-upstream-to={remote}/{upstream}")])?.check()?;
        }
        if arguments.flag("submodules", false) {
            git.inside(&["submodule", "update", "--init", "--recursive"])?.check()?;
        }
        Ok(())
    });
    plan.about(subject)
}

pub(super) fn cloned<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (git, mut plan) = (Git::of(context, task, task.arguments.required("target")?)?, Plan::default());
    let subject = format!("The repository {}", git.target);
    git.check_room()?;
    match task.arguments.text("branch") {
        _ if !git.exists() => plan.describe("new", git.target.as_str()).then(move |_| {
            git.anywhere(&["clone", "--quiet"])?
                .args(task.arguments.options("branch", "--branch"))
                .args(["--", task.name, &git.target])
                .check()
                .map(drop)
        }),
        Some(branch) if git.ask(&["symbolic-ref", "--short", "--quiet", "HEAD"])?.as_ref() != Some(&branch) => plan
            .describe("branch", branch.as_str())
            .run(git.inside(&["checkout", "--quiet", plain(&branch, "branch")?, "--"])?),
        _ => &mut plan,
    };
    plan.about(subject)
}

pub(super) fn config_set<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (key, arguments, mut plan) = (plain(task.name, "setting")?, task.arguments, Plan::default());
    let is_global = arguments.flag("global", false);
    let git = Git::of(context, task, if is_global { "/".into() } else { arguments.required("repo")? })?;
    if !Path::new(&git.target).exists() {
        return Err(context.not_there(&git.target));
    }
    let scope = if is_global { "--global" } else { "--local" };
    let wanted = if arguments.get("multivar").is_some() {
        arguments.texts("multivar")
    } else {
        vec![arguments.required("value")?]
    };
    let present = git.ask(&["config", scope, "--get-all", key])?;
    if present.as_deref() != Some(wanted.join("\n").trim_end()) {
        plan.describe(key, json!({"old": present, "new": wanted.join("\n")}));
        for (number, value) in wanted.iter().enumerate() {
            plan.run(git.inside(&[
                "config",
                scope,
                if number == 0 { "--replace-all" } else { "--add" },
                "--",
                key,
                value,
            ])?);
        }
    }
    plan.about(format!("The git setting {key}"))
}
