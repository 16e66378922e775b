//! `docker_compose.up`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fleetd_shared::JsonMap;
use fleetd_shared::digest::Digest;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::docker::{docker, image_id, inspect};
use super::note::Note;
use super::{Context, Finding, Outcome, Task};
use crate::host::command::Command;
use crate::job;

/// Compose's hash of each service's settings, by the service's name.
type Hashes = BTreeMap<String, String>;

/// What the last `up` was given, and what it made of that. Many versions of Compose print another hash than they put on
/// the container, such as for a service with `env_file`.
#[derive(PartialEq, Serialize, Deserialize)]
struct LastUp {
    settings: Digest,
    hashes: Hashes,
}

struct Project<'a> {
    task: &'a Task<'a>,
    /// Whether Compose is a part of `docker`, or the older program of its own.
    is_plugin: bool,
    /// The services that the file declares.
    declared: Hashes,
}

impl<'a> Project<'a> {
    fn read(task: &'a Task<'a>) -> Result<Self> {
        let project =
            Self { task, is_plugin: docker(&["compose", "version"]).run()?.code == 0, declared: Hashes::new() };
        let listing = project.command(&["config", "--hash=*"]).check()?;
        let pairs = listing.lines().filter_map(|line| line.split_once(' '));
        Ok(Self { declared: pairs.map(|(service, hash)| (service.into(), hash.into())).collect(), ..project })
    }

    fn command(&self, words: &[&str]) -> Command {
        let path = Path::new(self.task.name);
        let compose = if self.is_plugin { docker(&["compose"]) } else { Command::tool("docker-compose", None::<&str>) };
        let compose = if path.is_dir() { compose.directory(path) } else { compose.args(["--file", self.task.name]) };
        compose.args(self.task.arguments.options("project_name", "--project-name")).args(words)
    }

    fn flag(&self, name: &str) -> bool {
        self.task.arguments.flag(name, false)
    }

    /// It covers the variables and the files of variables too.
    fn settings(&self) -> Result<Digest> {
        Ok(Digest::of(format!("{} {}", self.flag("pull"), self.command(&["config"]).check()?)))
    }

    /// Those of the declared services. What `compose run` has made is none of them.
    fn containers(&self) -> Result<Vec<Value>> {
        let mut containers = inspect_all(&self.command(&["ps", "--all", "--quiet"]).check()?)?;
        containers.retain(|it| self.declared.contains_key(label(it, "service")) && label(it, "oneoff") != "True");
        Ok(containers)
    }

    /// The project's containers whose services have left the file, if the state asks to remove them.
    fn orphans(&self, containers: &[Value]) -> Result<Vec<Value>> {
        let Some(container) = containers.first().filter(|_| self.flag("remove_orphans")) else { return Ok(Vec::new()) };
        let filter = format!("--filter=label=com.docker.compose.project={}", label(container, "project"));
        let mut all = inspect_all(&docker(&["ps", "--all", "--quiet", &filter]).check()?)?;
        all.retain(|it| !self.declared.contains_key(label(it, "service")) && label(it, "oneoff") != "True");
        Ok(all)
    }

    /// Why each service needs `up`. `expected` has the hashes that its containers should have.
    fn differences(&self, containers: &[Value], expected: &Hashes) -> Result<JsonMap> {
        let mut differences = JsonMap::new();
        for service in self.declared.keys() {
            let own: Vec<&Value> = containers.iter().filter(|it| label(it, "service") == service).collect();
            let has_other_hash =
                |it: &&Value| expected.get(service).is_none_or(|hash| hash != label(it, "config-hash"));
            let reason = match own.iter().find(|container| condition(container) != "ready") {
                _ if own.is_empty() => "missing",
                _ if own.iter().any(has_other_hash) => "changed",
                _ if has_newer_image(own[0])? => "new image",
                Some(container) => condition(container),
                None if self.task.triggered => "watched",
                None => continue,
            };
            differences.insert(service.clone(), reason.into());
        }
        Ok(differences)
    }

    fn up(&self) -> Result<()> {
        if self.flag("pull") {
            self.command(&["pull", "--quiet"]).check()?;
        }
        let up = self.command(&["up", "--detach"]).args(self.flag("remove_orphans").then_some("--remove-orphans"));
        up.args(self.task.triggered.then_some("--force-recreate")).check().map(drop)
    }

    fn wait_until_ready(&self, containers: &[Value]) -> Result<()> {
        let patience = Duration::from_secs(self.task.arguments.number("timeout")?.unwrap_or(300).into());
        let ids: String = containers.iter().filter_map(|it| Some(format!("{}\n", it["Id"].as_str()?))).collect();
        let mut waiting = String::new();
        let is_ready = job::wait_until(patience, || {
            let containers = inspect_all(&ids)?;
            let Some(container) = containers.iter().find(|container| condition(container) != "ready") else {
                return Ok(true);
            };
            waiting = format!("the service {} is {}", label(container, "service"), condition(container));
            if ["unhealthy", "exited", "dead"].contains(&condition(container)) {
                bail!("{waiting}; see `docker logs`");
            }
            Ok(false)
        })?;
        ensure!(is_ready, "after {} s, {waiting}", patience.as_secs());
        Ok(())
    }
}

/// `ids` has one in each line.
fn inspect_all(ids: &str) -> Result<Vec<Value>> {
    ids.lines().filter_map(|id| inspect("container", id).transpose()).collect()
}

fn label<'v>(container: &'v Value, name: &str) -> &'v str {
    container["Config"]["Labels"][format!("com.docker.compose.{name}")].as_str().unwrap_or_default()
}

fn has_newer_image(container: &Value) -> Result<bool> {
    let present = container["Config"]["Image"].as_str().map(image_id).transpose()?.unwrap_or_default();
    Ok(!present.is_null() && present != container["Image"])
}

/// A container that has done its work and ended well counts as ready.
fn condition(container: &Value) -> &str {
    let state = &container["State"];
    match (state["Status"].as_str().unwrap_or_default(), state["Health"]["Status"].as_str()) {
        ("running", None | Some("healthy")) => "ready",
        ("running", Some(health)) => health,
        ("exited", _)
            if state["ExitCode"] == 0
                && container["HostConfig"]["RestartPolicy"]["Name"]
                    .as_str()
                    .is_none_or(|policy| ["", "no", "on-failure"].contains(&policy)) =>
        {
            "ready"
        }
        (status, _) => status,
    }
}

/// The services that have other containers than before, or ones that were started.
fn changes_between(before: &[Value], after: &[Value]) -> JsonMap {
    let mut changes = JsonMap::new();
    for container in before.iter().chain(after) {
        let [old, new] = [before, after].map(|all| all.iter().find(|other| other["Id"] == container["Id"]));
        let change = match (old, new) {
            (None, _) => "created",
            (_, None) => "removed",
            (Some(old), Some(new)) if old["State"]["StartedAt"] != new["State"]["StartedAt"] => "started",
            _ => continue,
        };
        changes.insert(label(container, "service").into(), change.into());
    }
    changes
}

pub(super) fn up<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("Docker")?;
    super::container::check_inner_containers(context.host)?;
    let name = task.name;
    ensure!(name.starts_with('/'), "the name must be the absolute path of a Compose file or its folder");
    if !Path::new(name).exists() {
        return Err(context.not_there(name));
    }
    let project = Project::read(task)?;
    let note = Note::<LastUp>::new(context, "compose", &[name, &task.arguments.text_or("project_name", "")]);
    let (last, settings, containers) = (note.read()?, project.settings()?, project.containers()?);
    let orphans = project.orphans(&containers)?;

    let current = last.as_ref().filter(|last| last.settings == settings);
    let mut predicted = project.differences(&containers, current.map_or(&project.declared, |last| &last.hashes))?;
    predicted.extend(orphans.iter().map(|orphan| (label(orphan, "service").into(), "orphan".into())));
    if predicted.is_empty() && last.is_some() && current.is_none() {
        predicted.insert("settings".into(), "changed".into());
    }
    let (subject, before) = (format!("The Compose project {name}"), [containers, orphans].concat());
    let correct = format!("{subject} is in the correct state");
    if predicted.is_empty() {
        return note.write(&LastUp { settings, hashes: hashes_of(&before) }).map(|()| Finding::Correct(correct));
    }
    Finding::differs(format!("{subject} is set to be changed"), predicted, move |_, _| {
        project.up()?;
        let after = project.containers()?;
        note.write(&LastUp { settings, hashes: hashes_of(&after) })?;
        let changes = changes_between(&before, &after);
        match project.wait_until_ready(&after) {
            Err(error) => Ok(Outcome { changes, ..Outcome::failed(error) }),
            Ok(()) if changes.is_empty() => Ok(Outcome::unchanged(correct)),
            Ok(()) => Outcome::changed(format!("{subject} was updated"), changes),
        }
    })
}

fn hashes_of(containers: &[Value]) -> Hashes {
    containers.iter().map(|it| (label(it, "service").into(), label(it, "config-hash").into())).collect()
}
