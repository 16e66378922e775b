//! What the states of one run share.

use std::path::Path;

use anyhow::{Error, Result};
use fleetd_shared::digest::Digest;

use super::Arguments;
use crate::engine::Session;
use crate::engine::foresight::{Foresight, Thing};
use crate::host::files::Attributes;
use crate::host::packages::Database;
use crate::host::{Host, accounts};

pub(crate) struct Context<'a> {
    pub host: &'a Host,
    pub session: &'a mut dyn Session,
    pub test: bool,
    pub foresight: Foresight,
    pub(super) packages: Option<Database>,
    pub(super) package_lists_are_fresh: bool,
    pub(super) archives_seen: Vec<Digest>,
}

/// In a dry run: a state cannot be judged, because it needs something that an earlier state would make.
#[derive(Debug)]
pub(crate) struct NotYet(String);

impl std::fmt::Display for NotYet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl<'a> Context<'a> {
    pub fn new(host: &'a Host, session: &'a mut dyn Session, test: bool) -> Self {
        Self {
            host,
            session,
            test,
            foresight: Foresight::default(),
            packages: None,
            package_lists_are_fresh: false,
            archives_seen: Vec::new(),
        }
    }

    /// Fails for something that is missing, unless an earlier state of this dry run would make it.
    pub(super) fn missing(&self, thing: Thing<'_>, message: String) -> Result<()> {
        if self.foresight.expects(thing) { Ok(()) } else { Err(Error::msg(message)) }
    }

    /// The error for something that is missing, and without which the state cannot go on.
    pub(super) fn not_yet(&self, thing: Thing<'_>, message: String) -> Error {
        if self.foresight.expects(thing) { Error::msg(NotYet(message)) } else { Error::msg(message) }
    }

    pub(super) fn not_there(&self, path: &str) -> Error {
        self.not_yet(Thing::Path(Path::new(path)), format!("{path} does not exist"))
    }

    /// The `user` and `group` arguments as ids. One that a dry run cannot know yet is an id that no file has.
    pub(super) fn owner(&self, arguments: &Arguments<'_>) -> Result<Attributes> {
        let resolve = |argument: &str, lookup: fn(&str) -> Result<Option<u32>>| -> Result<Option<u32>> {
            let Some(name) = arguments.text(argument) else { return Ok(None) };
            let id = lookup(&name)?;
            if id.is_none() {
                let message =
                    format!("the {argument} {name} does not exist; add a {argument}.present state before this one");
                self.missing(Thing::Account(&name), message)?;
            }
            Ok(id.or(Some(u32::MAX)))
        };
        Ok(Attributes { uid: resolve("user", accounts::uid)?, gid: resolve("group", accounts::gid)?, mode: None })
    }
}
