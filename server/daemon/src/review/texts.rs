//! The difference between two files of compiled states.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Duration;

use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::state::Supply;
use fleetd_shared::units::Size;
use fleetd_sls::{Body, Compiled, Written};
use similar::TextDiff;

/// Few, because a line that is each machine's own keeps machines with the same change apart.
const LINES_AROUND: usize = 2;
/// After this, the diff is still right, but may be longer than it need be.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct File<'a> {
    pub written: &'a Written,
    pub compiled: &'a Compiled,
}

impl File<'_> {
    /// `None` for a template that could not be rendered.
    pub fn content(&self) -> Option<Content> {
        match self.written {
            Written::Supplied(Supply::Ready(content)) => Some(*content),
            Written::Supplied(Supply::Deferred(_)) => None,
            Written::Contents(text) => Some(Content::of(text.as_bytes())),
        }
    }

    pub fn describe(&self) -> String {
        let by_hash = |content: Content| format!("{}, sha256 {:.12}", Size(content.size), content.digest);
        self.content().map_or("a template that cannot be rendered offline".into(), by_hash)
    }

    fn text(&self) -> Option<Cow<'_, str>> {
        match self.written {
            Written::Contents(text) => (text.len() <= fleetd_shared::limits::DIFF).then_some(text.into()),
            Written::Supplied(_) => self.compiled.text_of(self.content()?),
        }
    }

    /// Set for a file that is copied from the tree as it is.
    fn copied(&self) -> Option<Digest> {
        let Written::Supplied(Supply::Ready(content)) = self.written else { return None };
        matches!(self.compiled.body(content.digest), Some(Body::File(_))).then_some(content.digest)
    }
}

/// Remembers the diffs of files that are copied, since every machine has the same and they are read from disk.
#[derive(Default)]
pub(super) struct Diffs(HashMap<[Option<Digest>; 2], Option<String>>);

impl Diffs {
    /// A file that is not there counts as empty. `None` if either is large, or is not text.
    pub fn between(&mut self, old: Option<&File<'_>>, new: Option<&File<'_>>) -> Option<String> {
        let make = || {
            let [old, new] = [old, new].map(|file| file.map_or(Some("".into()), File::text));
            Some(unified_diff(&old?, &new?))
        };
        if old.iter().chain(&new).any(|file| file.copied().is_none()) {
            return make();
        }
        self.0.entry([old, new].map(|file| file?.copied())).or_insert_with(make).clone()
    }
}

pub(super) fn unified_diff(old: &str, new: &str) -> String {
    TextDiff::configure().timeout(PATIENCE).diff_lines(old, new).unified_diff().context_radius(LINES_AROUND).to_string()
}
