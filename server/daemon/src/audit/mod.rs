//! Who did what. An entry is stored before the request is answered, and goes to the server's log too.

mod machines;

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::SeqCst};

use fleetd_shared::digest::{hex, random};
use fleetd_shared::limits;
use fleetd_shared::names::NodeId;
use fleetd_shared::text::{abridge, json_name};
use fleetd_store::{Record, Shelf, Store};
use jiff::Timestamp;

use self::machines::StoredSet;
use crate::api::{Action, AuditEntry, AuditPage, AuditQuery, Caller};
use crate::error::Result;
use crate::search::Word;
use crate::viewers::HasContent;

const GROUP: &str = "log";
/// Of an entry's line in the server's log.
const LOGGED_LENGTH: usize = 2000;
const PAGE: usize = 1000;
/// How far one request searches.
const PAGES_SEARCHED: usize = 20;

impl Record for AuditEntry {
    type Key = String;
    const TABLE: &'static str = "audit";
}

/// Whether a search's word, by its index, names a machine of the set with this key.
type KnownSets = HashMap<(String, usize), bool>;

/// The log, which is read from the store a page at a time.
pub(crate) struct Audit {
    entries: Shelf<AuditEntry>,
    sets: Shelf<StoredSet>,
    /// The number in the latest id that this server gave.
    last_number: AtomicI64,
    written_since_trim: AtomicUsize,
}

impl Audit {
    pub fn new(store: &Store) -> Self {
        Self {
            entries: Shelf::new(store),
            sets: Shelf::new(store),
            last_number: 0.into(),
            written_since_trim: PAGE.into(),
        }
    }

    /// For what touches no machine, or only the one that is its subject.
    pub async fn record(&self, caller: &Caller, action: Action, subject: impl ToString, detail: impl ToString) {
        self.record_on(&[], caller, action, subject, detail).await;
    }

    /// What was done stays done, so a failure here is only logged.
    pub async fn record_on(
        &self,
        machines: &[NodeId],
        caller: &Caller,
        action: Action,
        subject: impl ToString,
        detail: impl ToString,
    ) {
        let time = Timestamp::now();
        let mut entry = AuditEntry {
            id: format!("{:017}-{}", self.next_number(time).await, hex(&random::<4>())),
            time,
            author: caller.name.clone(),
            via: caller.via.clone(),
            action,
            subject: abridge(&subject.to_string(), limits::CALL_TEXT).into(),
            detail: abridge(&detail.to_string(), limits::CALL_TEXT).into(),
            machines: Vec::new(),
            all_machines: None,
        };
        log::info!("{}", abridge(&line(&entry), LOGGED_LENGTH));
        if let Err(error) = self.add_machines(&mut entry, machines).await {
            log::error!("its machines are missing from the audit log: {error}");
        }
        self.written_since_trim.fetch_add(1, SeqCst);
        if let Err(error) = self.entries.add(&GROUP, &entry.id, &entry).await {
            log::error!("that is missing from the audit log: {error}");
        }
    }

    /// The time in microseconds, unless the log is ahead of that: a clock that was wrong must not put it out of order.
    async fn next_number(&self, time: Timestamp) -> i64 {
        let newest = self.entries.page(&GROUP, None, 1).await.unwrap_or_default().pop();
        let stored = newest.and_then(|(id, _)| id.split('-').next()?.parse().ok()).unwrap_or(0);
        self.last_number.fetch_max(stored.max(time.as_microsecond()), SeqCst);
        self.last_number.fetch_add(1, SeqCst) + 1
    }

    pub async fn page(
        &self,
        AuditQuery { search, before, limit }: AuditQuery,
        caller: &Caller,
        is_in_scope: impl Fn(&NodeId) -> bool,
    ) -> Result<AuditPage> {
        let (words, limit) = (Word::all_in(&search), limit.unwrap_or(100).clamp(1, PAGE));
        let size = if words.is_empty() && caller.scope.is_none() { limit + 1 } else { PAGE };
        let mut known_sets = KnownSets::new();
        let is_id = |id: &String| !id.is_empty() && id.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        let mut page = AuditPage { entries: Vec::new(), next: before.filter(is_id) };
        for _ in 0..PAGES_SEARCHED {
            let read = self.entries.page(&GROUP, page.next.as_ref(), size).await?;
            let is_last = read.len() < size;
            for (id, entry) in read {
                // Before the search, which would otherwise confirm guesses.
                let entry = self.in_scope(entry.seen_by(caller.role), caller, &is_in_scope).await?;
                if let Some(entry) = entry
                    && self.has_words(&entry, &words, &mut known_sets).await?
                {
                    if page.entries.len() == limit {
                        return Ok(page);
                    }
                    page.entries.push(entry);
                }
                page.next = Some(id);
            }
            if is_last {
                return Ok(AuditPage { next: None, ..page });
            }
        }
        Ok(page)
    }

    /// Each word must be in the entry's text, or name a machine that it touched.
    /// Someone with a scope sees their own entries, and those that touched its machines.
    async fn in_scope(
        &self,
        mut entry: AuditEntry,
        caller: &Caller,
        is_in_scope: impl Fn(&NodeId) -> bool,
    ) -> Result<Option<AuditEntry>> {
        if caller.scope.is_none() {
            return Ok(Some(entry));
        }
        let is_seen = entry.author == caller.name || self.touched(&entry, &is_in_scope).await?;
        entry.machines.retain(is_in_scope);
        Ok(is_seen.then_some(entry))
    }

    async fn has_words(&self, entry: &AuditEntry, words: &[Word], known_sets: &mut KnownSets) -> Result<bool> {
        let text = line(entry).to_lowercase();
        for (index, word) in words.iter().enumerate().filter(|(_, word)| !word.is_in(&text)) {
            let question = entry.all_machines.as_ref().map(|set| (set.key.clone(), index));
            let touched = match question.as_ref().and_then(|question| known_sets.get(question)) {
                Some(known) => *known,
                None => self.touched(entry, |id| word.names(id)).await?,
            };
            known_sets.extend(question.map(|question| (question, touched)));
            if !touched {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Counting the entries means reading them, so it is done only after enough new ones.
    pub async fn trim(&self) -> Result<()> {
        if self.written_since_trim.fetch_update(SeqCst, SeqCst, |count| (count >= PAGE).then_some(0)).is_err() {
            return Ok(());
        }
        let mut oldest_kept = None;
        for _ in 0..limits::AUDIT_ENTRIES / PAGE {
            let Some((id, _)) = self.entries.page(&GROUP, oldest_kept.as_ref(), PAGE).await?.pop() else {
                return Ok(());
            };
            oldest_kept = Some(id);
        }
        self.entries.clear(&GROUP, oldest_kept.as_ref()).await?;
        self.forget_sets_before(&oldest_kept.unwrap_or_default()).await
    }
}

fn line(AuditEntry { author, via, action, subject, detail, .. }: &AuditEntry) -> String {
    let detail = if detail.is_empty() { String::new() } else { format!(": {detail}") };
    format!("{author} ({via}): {} {subject}{detail}", json_name(action))
}
