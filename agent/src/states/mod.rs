//! State functions. Each inspects the host, and returns either "correct" or a change that it can describe and make.

mod archive;
mod catalog;
mod cmd;
mod file;
mod group;
mod pkg;
mod service;
mod source;
mod unpack;
mod user;

use anyhow::{Context as _, Result, bail};
use fleetd_shared::JsonMap;
use fleetd_shared::digest::Digest;
use fleetd_shared::state::{State, scalar_text};
use fleetd_shared::units::Mode;
use serde_json::Value;

pub(crate) use self::catalog::prune as prune_services;
pub(crate) use self::cmd::shell_command;
use crate::engine::Session;
use crate::host::files::Attributes;
use crate::host::packages::Installed;
use crate::host::{Host, accounts};

type Inspect = for<'a> fn(&mut Context<'_>, &'a Task<'a>) -> Result<Finding<'a>>;

pub(crate) fn find(function: &str) -> Option<Inspect> {
    Some(match function {
        "archive.extracted" => archive::extracted,
        "catalog.registered" => catalog::registered,
        "cmd.run" => cmd::run,
        "file.directory" => file::directory,
        "file.managed" => file::managed,
        "group.present" => group::present,
        "pkg.installed" => pkg::installed,
        "service.running" => service::running,
        "user.present" => user::present,
        _ => return None,
    })
}

/// What the states of one run share.
pub(crate) struct Context<'a> {
    pub host: &'a Host,
    pub session: &'a mut dyn Session,
    pub test: bool,
    /// In a dry run: an earlier state would have changed something, so what is missing now may be there by then.
    pub changes_pending: bool,
    packages: Option<Installed>,
    package_lists_are_fresh: bool,
    archives_seen: Vec<Digest>,
}

impl<'a> Context<'a> {
    pub fn new(host: &'a Host, session: &'a mut dyn Session, test: bool) -> Self {
        Self {
            host,
            session,
            test,
            changes_pending: false,
            packages: None,
            package_lists_are_fresh: false,
            archives_seen: Vec::new(),
        }
    }

    /// Fails for something that is missing, unless this is a dry run in which it may yet appear.
    fn missing(&self, message: String) -> Result<()> {
        if self.changes_pending { Ok(()) } else { bail!(message) }
    }

    /// The `user` and `group` arguments as ids. One that a dry run cannot know yet is an id that no file has.
    fn owner(&self, arguments: &Arguments<'_>) -> Result<Attributes> {
        let resolve = |argument: &str, lookup: fn(&str) -> Result<Option<u32>>| -> Result<Option<u32>> {
            let Some(name) = arguments.text(argument) else { return Ok(None) };
            let id = lookup(&name)?;
            if id.is_none() {
                self.missing(format!(
                    "the {argument} {name} does not exist; add a {argument}.present state before this one"
                ))?;
            }
            Ok(id.or(Some(u32::MAX)))
        };
        Ok(Attributes { uid: resolve("user", accounts::uid)?, gid: resolve("group", accounts::gid)?, mode: None })
    }
}

pub(crate) struct Task<'a> {
    pub state: &'a State,
    pub index: usize,
    pub arguments: Arguments<'a>,
    /// Whether a state that this one watches has changed.
    pub triggered: bool,
}

type Make<'a> = Box<dyn FnOnce(&mut Context<'_>, JsonMap) -> Result<Outcome> + 'a>;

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

pub(crate) struct Outcome {
    pub result: Option<bool>,
    pub comment: String,
    pub changes: JsonMap,
}

impl Outcome {
    pub fn unchanged(comment: impl Into<String>) -> Self {
        Self { result: Some(true), comment: comment.into(), changes: JsonMap::new() }
    }

    fn changed(comment: String, changes: JsonMap) -> Result<Self> {
        Ok(Self { result: Some(true), comment, changes })
    }
}

pub(crate) fn changes<const N: usize>(entries: [(&str, Value); N]) -> JsonMap {
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// Named arguments, whose kinds the compiler has checked. `None` counts as not given.
pub(crate) struct Arguments<'a>(pub &'a JsonMap);

impl Arguments<'_> {
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name).and_then(scalar_text)
    }

    pub fn required(&self, name: &str) -> Result<String> {
        self.text(name).with_context(|| format!("`{name}` must be given, as text"))
    }

    /// A list's items. A single value counts as a list of one.
    pub fn items(&self, name: &str) -> &[Value] {
        self.get(name).map_or(&[], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
    }

    pub fn texts(&self, name: &str) -> Vec<String> {
        self.items(name).iter().filter_map(scalar_text).collect()
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.get(name).and_then(Value::as_bool).unwrap_or(default)
    }

    pub fn number(&self, name: &str) -> Result<Option<u32>> {
        self.text(name).map(|text| text.parse()).transpose().with_context(|| format!("`{name}` must be a whole number"))
    }

    pub fn mode(&self, name: &str) -> Result<Option<u32>> {
        self.text(name).map(|text| Mode::parse(&text).map(|mode| mode.0)).transpose().map_err(anyhow::Error::msg)
    }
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
