//! `docker_image.*` and `docker_container.*`, through Docker's own commands.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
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
const REMOVAL_TIME: Duration = Duration::from_secs(60);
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

pub(super) fn docker(words: &[&str]) -> Command {
    Command::tool("docker", words)
}

/// `None` if there is no such image or container.
pub(super) fn inspect(kind: &str, name: &str) -> Result<Option<Value>> {
    match docker(&[kind, "inspect", plain(name, "name")?]).check() {
        Ok(json) => Ok(Some(serde_json::from_str::<Value>(&json)?[0].take())),
        Err(error) if error.to_string().contains("No such") => Ok(None),
        Err(error) => Err(error),
    }
}

pub(super) fn image_id(image: &str) -> Result<Value> {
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
    super::container::check_inner_containers(context.host)?;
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
            let staged = staged_name(name);
            let old = clear_stage(name)?;
            let options = old.iter().fold(options, with_volumes_of);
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
            if let Some(old) = old {
                stop_and_remove(name, &old, &patience)?;
            }
            docker(&["rename", &staged, name]).check().map(drop)
        });
    }
    if starts && kept.is_some_and(|container| container["State"]["Paused"] == true) {
        plan.describe("state", "running").run(docker(&["unpause", name]));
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

/// What a new container is called until the old one is gone.
fn staged_name(name: &str) -> String {
    format!("{name}.fleetd-new")
}

/// Deals with a new container that an interrupted run has left, and returns the one that is to be replaced.
fn clear_stage(name: &str) -> Result<Option<Value>> {
    let (staged, old) = (staged_name(name), inspect("container", name)?);
    let Some(left) = inspect("container", &staged)? else { return Ok(old) };
    if old.is_some() {
        docker(&["rm", "--force", &staged]).check()?;
        return Ok(old);
    }
    // The old one is gone, so only this one knows the volumes.
    docker(&["rename", &staged, name]).check()?;
    Ok(Some(left))
}

/// Adds the old container's anonymous volumes, such as an image declares for a database's files. One whose place the
/// options give to a folder or a named volume stays behind.
fn with_volumes_of(mut options: Vec<String>, old: &Value) -> Vec<String> {
    for mount in old["Mounts"].as_array().into_iter().flatten() {
        let (Some(volume), Some(place)) = (mount["Name"].as_str(), mount["Destination"].as_str()) else { continue };
        let is_anonymous = volume.len() == 64 && volume.chars().all(|c| c.is_ascii_hexdigit());
        let is_place = |path: &str| Path::new(path) == Path::new(place);
        let is_taken = |option: &String| {
            option.strip_prefix("--volume=").and_then(|bind| bind.split(':').nth(1)).is_some_and(is_place)
        };
        if is_anonymous && !options.iter().any(is_taken) {
            options.retain(|option| !option.strip_prefix("--volume=").is_some_and(is_place));
            options.push(format!("--volume={volume}:{place}{}", if mount["RW"] == false { ":ro" } else { "" }));
        }
    }
    options
}

fn stop_and_remove(name: &str, container: &Value, seconds: &str) -> Result<()> {
    docker(&["stop", "-t", seconds, name]).check()?;
    // Docker itself removes one that was run with `--rm`, once it has stopped.
    if container["HostConfig"]["AutoRemove"] == true && container["State"]["Running"] == true {
        return job::wait_until(REMOVAL_TIME, || Ok(inspect("container", name)?.is_none())).map(drop);
    }
    docker(&["rm", name]).check().map(drop)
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
    if inspect("container", &staged_name(name))?.is_some() {
        plan.describe("removed", name).run(docker(&["rm", "--force", &staged_name(name)]));
    }
    plan.about(format!("The container {name}"))
}
