//! The catalog as it was last worked out, shared by all who ask, with an index to wait on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::Catalog;
use super::entry::Entry;
use crate::api::Member;

/// Time alone ends maintenance, and the grace after a restart.
const LIFE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct View {
    /// Rises with each change. It starts from the clock, so that it also rises across a restart.
    pub index: u64,
    pub members: Arc<Vec<Arc<Member>>>,
    pub entries: Arc<Vec<Arc<Entry>>>,
    version: u64,
    made: Instant,
    cost: Duration,
}

impl Catalog {
    pub async fn view(&self) -> View {
        let mut last = self.last_view.lock().await;
        let (version, made) = (*self.changes.borrow(), Instant::now());
        if let Some(view) = last.as_ref().filter(|view| view.version == version && view.made.elapsed() < LIFE) {
            return view.clone();
        }
        let entries = Arc::new(Entry::all(self, last.as_ref().map_or(&[], |last| &last.entries)));
        let members: Arc<Vec<_>> = Arc::new(entries.iter().map(|entry| entry.member.clone()).collect());
        let is_same = |(old, new): (&Arc<Member>, &Arc<Member>)| Arc::ptr_eq(old, new) || old == new;
        let index = match &*last {
            Some(last) if last.members.len() == members.len() && last.members.iter().zip(&*members).all(is_same) => {
                last.index
            }
            Some(last) => last.index + 1,
            None => Timestamp::now().as_millisecond().max(1).cast_unsigned(),
        };
        last.insert(View { index, members, entries, version, made, cost: made.elapsed() }).clone()
    }

    /// The first view whose index is not `seen`, or the present one once `patience` is over.
    pub async fn view_after(&self, seen: u64, patience: Duration) -> View {
        let (mut changes, started) = (self.changes.subscribe(), Instant::now());
        loop {
            changes.mark_unchanged();
            let (view, left) = (self.view().await, patience.saturating_sub(started.elapsed()));
            if view.index != seen || left.is_zero() {
                return view;
            }
            // However busy the fleet is, those who wait take a fifth of a core at most.
            sleep(view.cost * 4).await;
            let _ = timeout(left.min(LIFE.max(view.cost * 100)), changes.changed()).await;
        }
    }
}
