//! `docker_image.*`, `docker_container.*` and `docker_compose.up`, through Docker's own commands.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::digest::Digest;
use fleetd_shared::names::registry_of;
use serde_json::{Value, json};

use super::plan::Plan;
use super::{Context, Finding, Outcome, Task, changes};
use crate::arguments::Arguments;
use crate::arguments::plain;
use crate::host::command::Command;
use crate::job;

/// Holds a digest of how a container was asked for, because Docker does not give its settings back as they were given.
const RECIPE_LABEL: &str = "fleetd.recipe";
const OPTIONS: &[(&str, &str)] = &[
    ("entrypoint", "--entrypoint"),
    ("binds", "--volume"),
    ("port_bindings", "--publish"),
    ("publish", "--publish"),
    ("ports", "--expose"),
    ("restart_policy", "--restart"),
    ("network_mode", "--network"),
    ("user", "--user"),
    ("working_dir", "--workdir"),
    ("hostname", "--hostname"),
    ("cap_add", "--cap-add"),
    ("cap_drop", "--cap-drop"),
    ("devices", "--device"),
    ("dns", "--dns"),
    ("extra_hosts", "--add-host"),
    ("mem_limit", "--memory"),
    ("log_driver", "--log-driver"),
];

fn docker(words: &[&str]) -> Command {
    Command::tool("docker", words)
}

/// `None` if there is no such image or container.
fn inspect(kind: &str, name: &str) -> Result<Option<Value>> {
    match docker(&[kind, "inspect", plain(name, "name")?]).check() {
        Ok(json) => Ok(Some(serde_json::from_str::<Value>(&json)?[0].take())),
        Err(error) if error.to_string().contains("No such") => Ok(None),
        Err(error) => Err(error),
    }
}

fn image_id(image: &str) -> Result<Value> {
    Ok(inspect("image", image)?.map_or(Value::Null, |mut image| image["Id"].take()))
}

/// Credentials live in a private folder for the length of the pull, and never in root's own Docker settings.
fn pull(image: &str, arguments: Arguments<'_>) -> Result<()> {
    let (mut command, folder) = (docker(&["pull", "--quiet", image]), tempfile::tempdir()?);
    if let Some(user) = arguments.text("username") {
        let login = BASE64_STANDARD.encode(format!("{user}:{}", arguments.required("password")?));
        let settings = json!({"auths": {registry_of(image).unwrap_or("https://index.docker.io/v1/"): {"auth": login}}});
        fleetd_shared::fs::write_atomic(&folder.path().join("config.json"), settings.to_string().as_bytes(), 0o600)?;
        command = command.env("DOCKER_CONFIG", folder.path());
    }
    command.check().map(drop)
}

pub(super) fn image_present<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("Docker")?;
    let image = task.arguments.text("tag").map_or(task.name.into(), |tag| format!("{}:{tag}", task.name));
    let old = image_id(&image)?;
    if !old.is_null() && !task.arguments.flag("force", false) {
        return Ok(Finding::Correct(format!("The image {image} is present")));
    }
    Finding::differs(
        format!("The image {image} is set to be pulled"),
        changes([("pull", image.as_str().into())]),
        move |_, _| {
            pull(&image, task.arguments)?;
            match image_id(&image)? {
                new if new == old => Ok(Outcome::unchanged(format!("The image {image} is up to date"))),
                new => Outcome::changed(
                    format!("The image {image} was pulled"),
                    changes([("image", json!({"old": old, "new": new}))]),
                ),
            }
        },
    )
}

pub(super) fn container_running<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("Docker")?;
    let (name, arguments, image, mut plan) =
        (task.name, task.arguments, task.arguments.required("image")?, Plan::default());
    ensure!(arguments.flag("detach", true), "a container of a state must be detached");
    let (networks, variables) =
        (arguments.texts("networks"), [arguments.pairs("environment")?, arguments.pairs("env")?].concat());
    let mut options: Vec<String> = OPTIONS
        .iter()
        .flat_map(|(argument, flag)| arguments.options(argument, flag))
        .map(|option| option.replace("--restart=False", "--restart=no"))
        .collect();
    for (argument, flag) in [("labels", "--label"), ("log_opt", "--log-opt")] {
        options.extend(arguments.pairs(argument)?.iter().map(|(key, value)| format!("{flag}={key}={value}")));
    }
    options.extend(
        [("privileged", "--privileged"), ("read_only", "--read-only")]
            .iter()
            .filter(|(flag, _)| arguments.flag(flag, false))
            .map(|(_, option)| option.to_string()),
    );
    options.extend(networks.first().map(|network| format!("--network={network}")));
    let command = arguments
        .text("command")
        .map_or(Some(arguments.texts("command")), |line| shlex::split(&line))
        .context("`command` has an unclosed quote")?;
    let recipe = Digest::of(json!([options, variables, networks, command]).to_string()).to_string();

    let (present, wanted_image) = (inspect("container", name)?, image_id(&image)?);
    let is_as_asked = |container: &&Value| {
        container["Config"]["Labels"][RECIPE_LABEL] == recipe && container["Image"] == wanted_image
    };
    let action = arguments.text_or("watch_action", "force");
    let replaces = arguments.flag("force", false) || (task.triggered && action == "force");
    let kept = present.as_ref().filter(is_as_asked).filter(|_| !replaces);
    let (is_running, starts) =
        (kept.is_some_and(|container| container["State"]["Running"] == true), arguments.flag("start", true));
    if kept.is_none() {
        let (exists, patience) = (present.is_some(), arguments.text_or("shutdown_timeout", "10"));
        plan.describe("container", if exists { "replaced" } else { "created" }).then(move |_| {
            if wanted_image.is_null() {
                pull(&image, arguments)?;
            }
            // The new container is made first, so that a mistake in its settings leaves the old one running.
            let staged = format!("{name}.fleetd-new");
            docker(&["rm", "--force", &staged]).run()?;
            ensure!(
                variables.iter().all(|(key, value)| !key.contains('\n') && !value.contains('\n')),
                "a variable has a line break"
            );
            let environment: String = variables.iter().map(|(key, value)| format!("{key}={value}\n")).collect();
            let create = docker(&[
                "create",
                "--name",
                &staged,
                "--env-file=/dev/stdin",
                &format!("--label={RECIPE_LABEL}={recipe}"),
            ]);
            create.args(options).args([plain(&image, "image")?]).args(command).input(&environment)?.check()?;
            networks
                .iter()
                .skip(1)
                .try_for_each(|network| docker(&["network", "connect", "--", network, &staged]).check().map(drop))?;
            if exists {
                docker(&["stop", "-t", &patience, name]).check().and_then(|_| docker(&["rm", name]).check())?;
            }
            docker(&["rename", &staged, name]).check().map(drop)
        });
    }
    if !is_running && starts {
        plan.describe("state", "running").run(docker(&["start", name]));
    } else if is_running && task.triggered {
        plan.describe("watch_action", action.as_str()).run(if action == "restart" {
            docker(&["restart", name])
        } else {
            docker(&["kill", "--signal", &action, name])
        });
    }
    plan.about(format!("The container {name}"))
}

pub(super) fn container_absent<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("Docker")?;
    let (name, mut plan) = (task.name, Plan::default());
    if let Some(container) = inspect("container", name)? {
        ensure!(
            container["State"]["Running"] != true || task.arguments.flag("force", false),
            "{name} is running; set `force: True` to remove it"
        );
        plan.describe("removed", name).run(docker(&["rm", "--force", name]));
    }
    plan.about(format!("The container {name}"))
}

struct Project<'a> {
    task: &'a Task<'a>,
    /// Whether Compose is a part of `docker`, or the older program of its own.
    is_plugin: bool,
}

impl Project<'_> {
    fn command(&self, words: &[&str]) -> Command {
        let path = Path::new(self.task.name);
        let compose = if self.is_plugin { docker(&["compose"]) } else { Command::tool("docker-compose", None::<&str>) };
        let compose = if path.is_dir() { compose.directory(path) } else { compose.args(["--file", self.task.name]) };
        compose.args(self.task.arguments.options("project_name", "--project-name")).args(words)
    }

    fn containers(&self) -> Result<Vec<Value>> {
        let ids = self.command(&["ps", "--all", "--quiet"]).check()?;
        ids.lines().filter_map(|id| inspect("container", id).transpose()).collect()
    }
}

fn label<'v>(container: &'v Value, name: &str) -> &'v str {
    container["Config"]["Labels"][format!("com.docker.compose.{name}")].as_str().unwrap_or_default()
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

pub(super) fn compose_up<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    context.host.require_whole_machine("Docker")?;
    let (name, mut plan) = (task.name, Plan::default());
    ensure!(name.starts_with('/'), "the name must be the absolute path of a Compose file or its folder");
    if !Path::new(name).exists() {
        return Err(context.not_there(name));
    }
    let project = Project { task, is_plugin: docker(&["compose", "version"]).run()?.code == 0 };
    let (containers, hashes) = (project.containers()?, project.command(&["config", "--hash=*"]).check()?);
    for (service, hash) in hashes.lines().filter_map(|line| line.split_once(' ')) {
        let own: Vec<&Value> = containers.iter().filter(|container| label(container, "service") == service).collect();
        let reason = match own.iter().find(|container| condition(container) != "ready") {
            _ if own.is_empty() => "missing",
            _ if own.iter().any(|container| label(container, "config-hash") != hash) => "changed",
            Some(container) => condition(container),
            None if task.triggered => "watched",
            None => continue,
        };
        plan.describe(service, reason).then(|_| Ok(()));
    }
    if !plan.is_empty() {
        let patience = Duration::from_secs(task.arguments.number("timeout")?.unwrap_or(300).into());
        plan.then(move |_| {
            if task.arguments.flag("pull", false) {
                project.command(&["pull", "--quiet"]).check()?;
            }
            project
                .command(&["up", "--detach", "--remove-orphans"])
                .args(task.triggered.then_some("--force-recreate"))
                .check()?;
            let ids = project.command(&["ps", "--all", "--quiet"]).check()?;
            let mut waiting = String::new();
            let is_ready = job::wait_until(patience, || {
                let containers: Vec<Value> =
                    ids.lines().filter_map(|id| inspect("container", id).transpose()).collect::<Result<_>>()?;
                let Some(container) = containers.iter().find(|container| condition(container) != "ready") else {
                    return Ok(true);
                };
                waiting = format!("the service {} is {}", label(container, "service"), condition(container));
                if ["unhealthy", "exited", "dead"].contains(&condition(container)) {
                    bail!("{waiting}; see `docker logs`")
                } else {
                    Ok(false)
                }
            })?;
            ensure!(is_ready, "after {} s, {waiting}", patience.as_secs());
            Ok(())
        });
    }
    plan.about(format!("The Compose project {name}"))
}
