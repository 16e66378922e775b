//! The other end of a state run: it supplies the run's files, and takes its results.

use std::io::Write;

use anyhow::Result;
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::state::StateResult;

/// The server, the agent's cache, or the compiler in this same process. When the link is gone, `fetch` and `render`
/// fail with [`fleetd_shared::wire::WireError::Lost`].
pub trait RunChannel {
    /// Writes out a file that one of the run's states names.
    fn fetch(&mut self, digest: Digest, out: &mut dyn Write) -> Result<()>;

    /// Renders a template that was left until now.
    fn render(&mut self, ticket: usize) -> Result<Content>;

    /// The state with this id is next.
    fn begin_state(&mut self, _id: &str) {}

    /// What comes next may take the machine down, so whatever is recorded must reach the disk.
    fn sync(&mut self) {}

    /// The state has ended.
    fn report(&mut self, result: StateResult);

    /// Takes the place of `report` for a state that cannot run until the link is back.
    fn postpone_state(&mut self) {}
}
