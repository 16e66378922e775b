//! Where the bytes of a managed file or an archive come from.

use std::fs::Metadata;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::limits;
use fleetd_shared::state::Supply;

use super::{Context, Task};
use crate::host::download::{self, Checksum};
use crate::host::files::{self, Spot, Walk};

pub(super) enum Source {
    Bytes(Vec<u8>),
    Server(Content),
    Local(Box<Spot>, Content),
    Url(String, Option<Checksum>),
}

impl Source {
    /// The task's `source`: of a list, the first that exists.
    pub fn of(context: &mut Context<'_>, task: &Task<'_>) -> Result<Option<Self>> {
        let candidates = task.arguments.texts("source");
        for candidate in &candidates {
            if candidate.starts_with("salt://") {
                return Ok(Some(Self::Server(match task.state.source.context("the server sent no file")? {
                    Supply::Ready(content) => content,
                    Supply::Deferred => context.session.render(task.index)?,
                })));
            }
            if download::is_url(candidate) {
                let checksum =
                    task.arguments.text("source_hash").map(|hash| Checksum::resolve(&hash, candidate)).transpose()?;
                let is_vouched_for = checksum.is_some() || task.arguments.flag("skip_verify", false);
                ensure!(is_vouched_for, "a download needs `source_hash`, or `skip_verify: True`");
                return Ok(Some(Self::Url(candidate.clone(), checksum)));
            }
            let path = candidate.strip_prefix("file://").unwrap_or(candidate);
            ensure!(path.starts_with('/'), "a source must be salt://, http://, https:// or an absolute path");
            let spot = files::find(context.host.root(), Path::new(path), Walk::default())?;
            if let Some(spot) = spot.filter(|spot| spot.found.as_ref().is_some_and(Metadata::is_file)) {
                let content = Content::read(spot.open()?)?;
                if let Some(hash) = task.arguments.text("source_hash") {
                    let matches = Checksum::resolve(&hash, candidate)?.matches(spot.open()?)?;
                    ensure!(matches, "{candidate} does not match `source_hash`");
                }
                return Ok(Some(Self::Local(Box::new(spot), content)));
            }
        }
        if candidates.is_empty() { Ok(None) } else { bail!(NotYet(candidates.join(", "))) }
    }

    pub fn checksum(&self) -> Option<Checksum> {
        match self {
            Self::Bytes(bytes) => Some(Digest::of(bytes).into()),
            Self::Server(content) | Self::Local(_, content) => Some(content.digest.into()),
            Self::Url(_, checksum) => checksum.clone(),
        }
    }

    pub fn size(&self) -> Option<u64> {
        match self {
            Self::Bytes(bytes) => Some(bytes.len() as u64),
            Self::Server(content) | Self::Local(_, content) => Some(content.size),
            Self::Url(..) => None,
        }
    }

    /// Fails, after writing, if the bytes are not the expected ones.
    pub fn write_to(&self, context: &mut Context<'_>, out: &mut dyn Write) -> Result<()> {
        let mut copy = |out: &mut dyn Write| match self {
            Self::Bytes(bytes) => Ok(out.write_all(bytes)?),
            Self::Server(content) => context.session.fetch(content.digest, out),
            Self::Local(spot, _) => Ok(io::copy(&mut spot.open()?, out).map(drop)?),
            Self::Url(url, _) => download::get(url, out, limits::FILE),
        };
        let Some(checksum) = self.checksum() else { return copy(out) };
        let mut checking = checksum.checking(out);
        copy(&mut checking)?;
        checking.finish()
    }
}

/// A source on this machine that is not there, though an earlier state of a dry run might make it.
#[derive(Debug)]
pub(super) struct NotYet(String);

impl std::fmt::Display for NotYet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the source {} does not exist", self.0)
    }
}

impl NotYet {
    /// Turns this error, in a dry run with changes pending, into a forecast.
    pub fn forecast<'a>(context: &Context<'_>, error: anyhow::Error) -> Result<super::Finding<'a>> {
        if !(context.changes_pending && error.is::<Self>()) {
            return Err(error);
        }
        let forecast = format!("{error} yet; if an earlier state makes it, it would be used");
        super::Finding::differs(forecast, fleetd_shared::JsonMap::new(), |_, _| Err(error))
    }
}
