//! `ssh_auth.*` and `ssh_known_hosts.*`.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use fleetd_shared::digest::hex;
use fleetd_shared::hashing::Algorithm;

use super::file::{Writing, read_text};
use super::plan::Plan;
use super::source::Source;
use super::text::set_line;
use super::{Context, Finding, Task};
use crate::arguments::plain;
use crate::host::accounts;
use crate::host::command::Command;
use crate::host::files::Attributes;
use crate::states::prediction::Resource;

/// A user's file with the way to write it, or `None` if there is no such user and nothing to add.
fn users_file(
    context: &Context<'_>,
    task: &Task<'_>,
    usual: &str,
    mode: u32,
) -> Result<Option<(String, Writing<'static>)>> {
    let name = task.arguments.required("user")?;
    let Some(user) = accounts::user(&name)? else {
        let missing = || context.not_yet(Resource::Account(&name), format!("the user {name} does not exist"));
        return if task.state.function.ends_with("absent") { Ok(None) } else { Err(missing()) };
    };
    let config =
        task.arguments.text_or("config", usual).replace("%u", &name).replace("%h", &user.dir.to_string_lossy());
    let path = user.dir.join(config);
    let own = |mode| Attributes { uid: Some(user.uid.as_raw()), gid: Some(user.gid.as_raw()), mode: Some(mode) };
    let parents = if path.starts_with(&user.dir) { own(0o700) } else { Attributes::default() };
    let attributes =
        if context.host.path(&path.to_string_lossy()).exists() { Attributes::default() } else { own(mode) };
    Ok(Some((path.display().to_string(), Writing { attributes, parents: Some(parents), ..Writing::default() })))
}

fn key_in(line: &str) -> Option<&str> {
    line.split_whitespace().find(|word| word.starts_with("AAAA")).filter(|_| !line.trim_start().starts_with('#'))
}

/// A key starts with the name of its own type.
fn type_of(key: &str) -> Result<String> {
    let bytes = BASE64_STANDARD.decode(key).ok();
    let name = bytes.as_ref().and_then(|bytes| str::from_utf8(bytes.get(4..4 + usize::from(*bytes.get(3)?))?).ok());
    name.map(String::from).context("this is not an SSH public key")
}

pub(super) fn authorized<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (arguments, is_wanted, mut plan) = (task.arguments, task.state.function == "ssh_auth.present", Plan::default());
    let given = Source::of(context, task)?.map_or(Ok(task.name.to_owned()), |source| source.text(context))?;
    let mut keys = Vec::new();
    for (line, key) in given.lines().filter_map(|line| Some((line, key_in(line)?))) {
        let (kind, (before, after)) = (type_of(key)?, line.split_once(key).unwrap_or_default());
        let options = Some(arguments.texts("options").join(",")).filter(|given| !given.is_empty());
        let options = options.unwrap_or_else(|| before.trim().trim_end_matches(&kind).trim().into());
        let comment = Some(after.trim().to_owned())
            .filter(|own| !own.is_empty())
            .or(arguments.text("comment"))
            .unwrap_or_default();
        keys.push((
            key,
            plain(format!("{options} {kind} {key} {comment}").trim(), "line for authorized_keys")?.to_owned(),
        ));
    }
    ensure!(!keys.is_empty(), "there is no SSH public key in the name or the source");
    if let Some((path, writing)) = users_file(context, task, ".ssh/authorized_keys", 0o600)? {
        let set = |text: String, (key, line): (&str, String)| {
            set_line(&text, |present| key_in(present) == Some(key), is_wanted.then_some(line))
        };
        plan.edit(context, &path, writing, |old| keys.into_iter().try_fold(old.into(), set))?;
    }
    plan.about(format!("The authorized key of {}", arguments.text_or("user", "")))
}

fn has_fingerprint(key: &str, fingerprint: &str) -> bool {
    let (bytes, wanted) = (
        BASE64_STANDARD.decode(key).unwrap_or_default(),
        fingerprint.trim_start_matches("SHA256:").trim_start_matches("MD5:"),
    );
    let in_hex = [Algorithm::Sha256, Algorithm::Md5]
        .iter()
        .any(|algorithm| hex(&algorithm.of(&bytes)).eq_ignore_ascii_case(&wanted.replace(':', "")));
    in_hex || BASE64_STANDARD_NO_PAD.encode(Algorithm::Sha256.of(&bytes)) == wanted.trim_end_matches('=')
}

pub(super) fn known_host<'a>(context: &mut Context<'_>, task: &'a Task<'a>) -> Result<Finding<'a>> {
    let (arguments, name, mut plan) = (task.arguments, plain(task.name, "host name")?, Plan::default());
    let system = (arguments.text_or("config", "/etc/ssh/ssh_known_hosts"), Writing::with_parents());
    let file = if arguments.get("user").is_some() {
        users_file(context, task, ".ssh/known_hosts", 0o644)?
    } else {
        Some(system)
    };
    let Some((path, writing)) = file else { return plan.about(format!("The known host {name}")) };
    let port = arguments.number("port")?.unwrap_or(22);
    let host = if port == 22 { name.into() } else { format!("[{name}]:{port}") };
    let old = read_text(context, &path)?.unwrap_or_default();
    // Only ssh-keygen can tell which hashed names are this one.
    let found = Command::tool("ssh-keygen", ["-F", &host, "-f", "/dev/stdin"]).input(&old)?.run()?.stdout;
    let is_its = |line: &str| key_in(line).is_some() && found.lines().any(|known| known.trim() == line.trim());
    if task.state.function.ends_with("absent") {
        plan.edit(context, &path, writing, |old| set_line(old, is_its, None))?;
        return plan.about(format!("The known host {name}"));
    }

    let (given, fingerprint, kind) = (arguments.text("key"), arguments.text("fingerprint"), arguments.text("enc"));
    let fits = |key: &&str| {
        given.as_ref().is_none_or(|given| given == key)
            && fingerprint.as_ref().is_none_or(|fingerprint| has_fingerprint(key, fingerprint))
            && kind.as_ref().is_none_or(|kind| type_of(key).is_ok_and(|own| own.contains(kind.as_str())))
    };
    if !found.lines().filter_map(key_in).any(|key| fits(&key)) {
        let scan =
            Command::tool("ssh-keyscan", ["-T", &arguments.text_or("timeout", "5"), "-p", &port.to_string(), name]);
        let offered = given.clone().map_or_else(|| scan.run().map(|output| output.stdout), Ok)?;
        let keys: Vec<&str> = offered.lines().filter_map(key_in).filter(fits).collect();
        ensure!(!keys.is_empty(), "{host} offers no key of that kind and fingerprint");
        let lines = keys.iter().map(|key| Ok((type_of(key)?, *key))).collect::<Result<Vec<_>>>()?;
        plan.edit(context, &path, writing, |old| {
            lines.iter().try_fold(old.into(), |text: String, (kind, key)| {
                let line = format!("{host} {kind} {key}");
                let line = if arguments.flag("hash_known_hosts", true) { hashed(&line)? } else { line };
                set_line(&text, |present| is_its(present) && present.contains(kind.as_str()), Some(line))
            })
        })?;
    }
    plan.about(format!("The known host {name}"))
}

fn hashed(line: &str) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("hosts");
    std::fs::write(&file, format!("{line}\n"))?;
    Command::tool("ssh-keygen", [Path::new("-H"), Path::new("-f"), &file]).check()?;
    Ok(std::fs::read_to_string(file)?.trim().into())
}
