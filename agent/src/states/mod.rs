//! State functions. Each inspects the host, and returns either "correct" or a change that it can describe and make.

mod archive;
mod catalog;
mod cmd;
mod compose;
mod container;
mod context;
mod cron;
mod docker;
#[cfg(test)]
mod editing_tests;
mod file;
mod fstab;
mod git;
mod group;
mod handover;
mod hosts;
mod kernel;
mod mount;
mod note;
mod openpgp;
mod ownership;
mod pkg;
mod pkgrepo;
mod plan;
mod postgres;
mod prediction;
mod python;
mod selinux;
mod service;
mod source;
mod ssh;
mod sysctl;
mod system;
mod test;
mod text;
mod unpack;
mod user;

use anyhow::Result;
use fleetd_shared::JsonMap;
use fleetd_shared::state::State;
use serde_json::Value;

pub(crate) use self::catalog::prune as prune_services;
pub(crate) use self::context::{CallFunction, Context, NotYet};
pub(crate) use self::file::rewritten::take_over as take_over_from_proxmox;
use self::file::{directory, edits, managed, names, recurse, serialize};
use crate::arguments::Arguments;

type Inspect = for<'a> fn(&mut Context<'_>, &'a Task<'a>) -> Result<Finding<'a>>;

pub(crate) fn find(function: &str) -> Option<Inspect> {
    Some(match function {
        "alternatives.install" | "alternatives.remove" | "alternatives.set" => system::alternative,
        "archive.extracted" => archive::extracted,
        "catalog.registered" => catalog::registered,
        "cmd.run" => cmd::run,
        "cmd.script" => cmd::script,
        "cmd.wait" => cmd::wait,
        "cron.absent" => cron::absent,
        "cron.env_absent" => cron::variable_absent,
        "cron.env_present" => cron::variable_present,
        "cron.present" => cron::present,
        "debconf.set" => system::debconf,
        "docker_compose.up" => compose::up,
        "docker_container.absent" => docker::container_absent,
        "docker_container.running" => docker::container_running,
        "docker_image.present" => docker::image_present,
        "file.absent" => names::absent,
        "file.append" => edits::append,
        "file.blockreplace" => edits::blockreplace,
        "file.comment" => edits::comment,
        "file.copy" => names::copy,
        "file.directory" => directory::directory,
        "file.exists" => names::exists,
        "file.keyvalue" => edits::keyvalue,
        "file.line" => edits::line,
        "file.managed" => managed::managed,
        "file.missing" => names::missing,
        "file.prepend" => edits::prepend,
        "file.recurse" => recurse::recurse,
        "file.rename" => names::rename,
        "file.replace" => edits::replace,
        "file.serialize" => serialize::serialize,
        "file.symlink" => names::symlink,
        "file.touch" => names::touch,
        "file.uncomment" => edits::uncomment,
        "git.cloned" => git::cloned,
        "git.config_set" => git::config_set,
        "git.latest" => git::latest,
        "group.absent" => group::absent,
        "group.present" => group::present,
        "host.absent" => hosts::absent,
        "host.present" => hosts::present,
        "ini.options_absent" => edits::options_absent,
        "ini.options_present" => edits::options_present,
        "kmod.absent" | "kmod.present" => kernel::module,
        "locale.present" => system::locale_present,
        "locale.system" => system::locale_system,
        "module.run" => cmd::module_run,
        "module.wait" => cmd::module_wait,
        "mount.mounted" => mount::mounted,
        "mount.swap" => kernel::swap,
        "mount.unmounted" => mount::unmounted,
        "pip.installed" => python::installed,
        "pip.removed" => python::removed,
        "pkg.held" | "pkg.unheld" => pkg::held,
        "pkg.installed" => pkg::installed,
        "pkg.latest" => pkg::latest,
        "pkg.purged" | "pkg.removed" => pkg::removed,
        "pkg.uptodate" => pkg::uptodate,
        "pkgrepo.absent" => pkgrepo::absent,
        "pkgrepo.managed" => pkgrepo::managed,
        "postgres_database.absent" | "postgres_user.absent" => postgres::absent,
        "postgres_database.present" => postgres::database_present,
        "postgres_user.present" => postgres::user_present,
        "selinux.boolean" => selinux::boolean,
        "selinux.fcontext_policy_applied" => selinux::policy_applied,
        "selinux.fcontext_policy_present" => selinux::policy_present,
        "service.dead" => service::dead,
        "service.disabled" => service::disabled,
        "service.enabled" => service::enabled,
        "service.masked" => service::masked,
        "service.running" => service::running,
        "service.unmasked" => service::unmasked,
        "ssh_auth.absent" | "ssh_auth.present" => ssh::authorized,
        "ssh_known_hosts.absent" => ssh::known_host_absent,
        "ssh_known_hosts.present" => ssh::known_host_present,
        "sysctl.present" => sysctl::present,
        "timezone.system" => system::timezone,
        "user.absent" => user::absent,
        "user.present" => user::present,
        "virtualenv.managed" => python::virtualenv,
        _ if function.starts_with("test.") => test::as_named,
        _ => return None,
    })
}

/// One state, as its function sees it.
pub(crate) struct Task<'a> {
    pub state: &'a State,
    pub name: &'a str,
    pub arguments: Arguments<'a>,
    /// Whether a state that this one watches has changed.
    pub triggered: bool,
    /// All states of the run.
    pub others: &'a [State],
}

type Make<'a> = Box<dyn FnOnce(&mut Context<'_>, JsonMap) -> Result<Outcome> + 'a>;

/// What a state function found when it inspected the host.
pub(crate) enum Finding<'a> {
    Correct(String),
    /// `make` gets the predicted changes back, and returns the real ones.
    Differs {
        forecast: String,
        changes: JsonMap,
        make: Make<'a>,
    },
}

impl<'a> Finding<'a> {
    fn differs(
        forecast: String,
        changes: JsonMap,
        make: impl FnOnce(&mut Context<'_>, JsonMap) -> Result<Outcome> + 'a,
    ) -> Result<Self> {
        Ok(Self::Differs { forecast, changes, make: Box::new(make) })
    }
}

/// How a state ended. `result` is `None` in a dry run that would change something.
pub(crate) struct Outcome {
    pub result: Option<bool>,
    pub comment: String,
    pub changes: JsonMap,
}

impl Outcome {
    pub fn unchanged(comment: impl Into<String>) -> Self {
        Self { result: Some(true), comment: comment.into(), changes: JsonMap::new() }
    }

    pub fn failed(error: anyhow::Error) -> Self {
        Self { result: Some(false), ..Self::unchanged(format!("{error:#}")) }
    }

    fn changed(comment: String, changes: JsonMap) -> Result<Self> {
        Ok(Self { result: Some(true), comment, changes })
    }
}

pub(crate) fn changes<const N: usize>(entries: [(&str, Value); N]) -> JsonMap {
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// The first of many paths, and the number of the rest.
fn listed(mut paths: Vec<String>) -> Value {
    const SHOWN: usize = 100;
    let rest = paths.len().saturating_sub(SHOWN);
    paths.truncate(SHOWN);
    paths.extend((rest > 0).then(|| format!("and {rest} more")));
    paths.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_function_in_the_table_exists() {
        for signature in fleetd_shared::signatures::STATES {
            assert!(super::find(signature.name).is_some(), "{}", signature.name);
        }
    }
}
