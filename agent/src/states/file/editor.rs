//! The one way in which a state reads a file's text, or edits part of it.
//!
//! The edit sees plain text with `\n` line endings. All that it leaves alone stays byte for byte, and so does all that
//! the file system knows about the file.

use std::io::{Read, Write};

use anyhow::{Context as _, Result, ensure};
use fleetd_shared::limits;
use fleetd_shared::units::Mode;

use super::{Writing, diff, regular_file, rewritten};
use crate::states::Context;
use crate::states::plan::Plan;
use crate::states::text::document::{CarriageReturns, Document};

fn read_bytes(context: &Context<'_>, path: &str) -> Result<Option<Vec<u8>>> {
    if let Some(bytes) = context.prediction.content(path) {
        return Ok(Some(bytes));
    }
    let Some((spot, found)) = regular_file(context, path)? else { return Ok(None) };
    ensure!(
        found.len() <= limits::TEXT as u64,
        "{path} is over the limit of {} for editing",
        limits::bytes(limits::TEXT)
    );
    let mut bytes = Vec::new();
    spot.open().and_then(|mut file| file.read_to_end(&mut bytes)).with_context(|| format!("cannot read {path}"))?;
    Ok(Some(bytes))
}

fn decode(path: &str, bytes: &[u8], carriage_returns: CarriageReturns) -> Result<Document> {
    Document::decode(bytes, carriage_returns).with_context(|| format!("cannot read {path}"))
}

/// The text that an edit of the file would see.
pub(in crate::states) fn read_text(context: &Context<'_>, path: &str) -> Result<Option<String>> {
    let Some(bytes) = read_bytes(context, path)? else { return Ok(None) };
    Ok(Some(decode(path, &bytes, CarriageReturns::Hidden)?.text().into()))
}

pub(in crate::states) struct Edited {
    pub bytes: Vec<u8>,
    pub diff: String,
}

/// What `change` makes of a file's bytes, if that is something else.
pub(in crate::states) fn edit_bytes(
    name: &str,
    old: &[u8],
    carriage_returns: CarriageReturns,
    change: impl FnOnce(&str) -> Result<String>,
) -> Result<Option<Edited>> {
    let document = decode(name, old, carriage_returns)?;
    let text = change(document.text())?;
    if text == document.text() {
        return Ok(None);
    }
    let bytes = document.encode(&text);
    Ok((bytes != old).then(|| Edited { bytes, diff: document.shown(&diff(document.text(), &text)) }))
}

impl<'a> Plan<'a> {
    /// Adds the step that turns a file's text into what `change` makes of it. A missing file counts as empty.
    /// Returns whether there is anything to change. A plan edits each file once at most.
    pub(in crate::states) fn edit(
        &mut self,
        context: &Context<'_>,
        path: &str,
        writing: Writing<'a>,
        change: impl FnOnce(&str) -> Result<String>,
    ) -> Result<bool> {
        let old = read_bytes(context, path)?;
        let edited = edit_bytes(path, old.as_deref().unwrap_or_default(), writing.carriage_returns, change)?;
        let Some(Edited { bytes: new, diff }) = edited else { return Ok(false) };
        rewritten::check_edit(context, path, old.as_deref().unwrap_or_default(), &new)?;
        writing.check_parent(context, path)?;
        if context.test {
            context.prediction.will_hold(path, new.clone());
        }
        if old.is_none()
            && let Some(mode) = writing.mode_for_secrets(context, &new[..])?
        {
            self.describe("mode", Mode(mode).to_string());
        }
        let shown = if writing.hides_diff { "<show_changes=False>".into() } else { diff };
        let (path, writing) = (path.to_owned(), Writing { keeps_hard_links: true, ..writing });
        self.describe_diff(&path, shown).then(move |context| {
            let is_unchanged = read_bytes(context, &path)? == old;
            ensure!(is_unchanged, "something else has just changed {path}, so it is left alone; run the state again");
            writing.write(context, &path, |_, out| Ok(out.write_all(&new)?))
        });
        Ok(true)
    }
}
