//! The fleet's revisions, and how the files of two of them differ.

use axum::extract::Query;
use axum::response::Response;
use fleetd_shared::text::counted;
use maud::{Markup, html};

use super::frame::{PageContext, Section};
use super::outcome;
use super::parts::{Search, Tone, empty, folded, help, or_dash, prose, sanitize, table, time};
use crate::api::words::word;
use crate::api::{DiffQuery, FileChange, FileDiff, HistoryEntry, RevisionDiff, RevisionInfo};
use crate::error::Result;

const FILES_SHOWN: usize = 200;

pub(super) async fn list(context: PageContext, Query(search): Query<Search>) -> Response {
    let history = context.server.overview.history(context.caller().scope());
    let (shown, pager) = search.page("/history", &history);
    let mut headings = vec!["Revision", "Message", "Assigned to", "Applied on", "Published", "Commit"];
    // A diff shows the pillar's files, which a viewer may not read.
    if context.may_see_files() {
        headings.push("Changes");
    }
    let rows = html! {
        @for entry in shown {
            tr id={ "revision-" (entry.revision.number) } {
                (cells(entry))
                @if context.may_see_files() { td { (or_dash(diff_path(&history, entry.revision.number).map(|path| html! { a.diff-link href=(path) { "Diff" } }))) } }
            }
        }
    };
    let body = html! {
        header { div { h1 { "History" } p { (help("The fleet's revisions. `fleetd rollback N` returns to one")) } } }
        div #history data-live {
            @if shown.is_empty() { (empty("Nothing has been published yet", help("Run `fleetd apply` or `fleetd publish` in the fleet directory."))) }
            @else { (table(&headings, rows)) (pager) }
        }
    };
    context.page(Section::HISTORY, "History", body)
}

fn cells(HistoryEntry { revision, machines, applied }: &HistoryEntry) -> Markup {
    let count = |which: &str, number: usize, tone: Tone| {
        let link =
            html! { a href={ "/?show=" (which) ":" (revision.number) } { (tone.badge(counted(number, "machine"))) } };
        or_dash((number > 0).then_some(link))
    };
    html! {
        th scope="row" { (revision.number) small.mono title="Its snapshot" { (format!("{:.12}", revision.snapshot.to_string())) } }
        td.wide {
            (or_dash(revision.message.as_deref().map(|message| folded(message, 200))))
            @if let Some(earlier) = revision.rollback_of { small { "a rollback to revision " (earlier) } }
        }
        td { (count("assigned", *machines, if applied < machines { Tone::Warning } else { Tone::Good })) }
        td { (count("applied", *applied, Tone::Good)) }
        td.wraps { (time(revision.time)) small { "by " (sanitize(&revision.author)) } }
        td { (commit(revision)) }
    }
}

fn commit(revision: &RevisionInfo) -> Markup {
    html! {
        span.mono { (or_dash(revision.commit.as_ref().map(|commit| sanitize(&format!("{commit:.12}"))))) }
        @if revision.modified { " " span title="The checkout had changes that were not committed" { (Tone::Warning.badge("modified")) } }
    }
}

/// Against the newest earlier revision that is still kept. `history` has the newest first.
fn diff_path(history: &[HistoryEntry], number: u64) -> Option<String> {
    let earlier = history.iter().map(|entry| entry.revision.number).find(|other| *other < number)?;
    Some(format!("/history/diff?from={earlier}&to={number}"))
}

/// To the revision's diff, or for a viewer to its row.
pub(super) fn link(context: &PageContext, history: &[HistoryEntry], number: u64) -> Markup {
    let path = diff_path(history, number).filter(|_| context.may_see_files());
    html! { a href=(path.unwrap_or_else(|| format!("/history#revision-{number}"))) { "revision " (number) } }
}

pub(super) async fn diff(context: PageContext, Query(query): Query<DiffQuery>) -> Result<Response> {
    let RevisionDiff { from, to, files } = context.server.registry.revisions.diff(query).await?;
    let title = format!("Revision {} to {}", from.number, to.number);
    let body = html! {
        header {
            div {
                h1 { (title) }
                p { "Revision " (to.number) " was published by " (sanitize(&to.author)) " " (time(to.time)) }
            }
        }
        @if let Some(message) = &to.message { p.notice { (sanitize(message)) } }
        @if files.is_empty() { (empty("No file differs", html! { "The two revisions have the same files." })) }
        @for file in files.iter().take(FILES_SHOWN) { (file_panel(file)) }
        @if files.len() > FILES_SHOWN {
            p.notice { (prose(&format!("And {} more, which `fleetd diff` shows.", files.len() - FILES_SHOWN))) }
        }
    };
    Ok(context.page(Section::HISTORY, &title, body))
}

fn file_panel(file: &FileDiff) -> Markup {
    let tone = match file.change {
        FileChange::Added => Tone::Good,
        FileChange::Changed => Tone::Busy,
        FileChange::Removed => Tone::Bad,
    };
    html! {
        details.card.result open {
            summary { strong.mono { (sanitize(&file.path)) } (tone.badge(word(&file.change))) }
            @match &file.diff {
                Some(text) => (outcome::diff(text)),
                None => p.dim { "It is too large to show, or it is not text." },
            }
        }
    }
}
