//! The pages that only list: schedules and the audit log.

use axum::extract::Query;
use axum::response::Response;
use maud::{Markup, html};
use serde::Deserialize;

use super::frame::{PageContext, Section};
use super::parts::{Search, Tone, address, empty, folded, help, machine_link, or_dash, prose, sanitize, table, time};
use crate::api::words::word;
use crate::api::{Action, AuditEntry, AuditQuery, ScheduleRun};
use crate::error::Result;

pub(super) async fn schedules(context: PageContext) -> Response {
    let schedules = context.visible(context.server.schedules.list());
    let jobs = context.server.jobs.recent(None);
    let last = |run: &ScheduleRun| {
        html! {
            @match jobs.iter().find(|job| Some(&job.id) == run.job.as_ref()) {
                Some(job) => a href={ "/jobs/" (job.id) } { (super::jobs::status_badge(job)) },
                None if run.job.is_none() => (Tone::Bad.badge("not started")),
                None => (Tone::Quiet.badge("no longer kept")),
            }
            small { (time(run.time)) @if let Some(error) = &run.error { ": " (prose(error)) } }
        }
    };
    let rows = html! {
        @for schedule in &schedules {
            tr {
                th scope="row" { (schedule.name) small.mono { (schedule.function) " " (folded(&schedule.arguments, 70)) } }
                td.mono { (schedule.when) }
                td.mono { (sanitize(&schedule.target)) }
                td { (or_dash(schedule.next.map(time))) }
                td.wraps { (or_dash(schedule.last.as_ref().map(last))) }
            }
        }
    };
    let body = html! {
        header { div { h1 { "Schedules" } p { (help("The jobs under `schedules:` in fleet.yaml")) } } }
        div #schedules data-live {
            @if schedules.is_empty() {
                (empty("There are no schedules", help("Add one like `nightly: {cron: '30 3 * * *', target: '*', call: state.highstate}`, and publish.")))
            } @else { (table(&["Schedule", "When", "Target", "Next", "Last"], rows)) }
        }
    };
    context.page(Section::SCHEDULES, "Schedules", body)
}

#[derive(Deserialize)]
pub(super) struct AuditSearch {
    #[serde(default)]
    q: String,
    before: Option<String>,
}

pub(super) async fn audit(
    context: PageContext,
    Query(AuditSearch { q, before }): Query<AuditSearch>,
) -> Result<Response> {
    let query = AuditQuery { search: q.clone(), before: before.clone(), limit: Some(50) };
    let page = context.server.audit_page(query, &context.caller()).await?;
    let tone = |action| match action {
        Action::Destroy | Action::Revoke | Action::Reject | Action::Delete => Tone::Bad,
        Action::Token | Action::OpenSecret | Action::Backup | Action::Rotate => Tone::Warning,
        Action::Accept | Action::Publish | Action::Apply | Action::Rollback => Tone::Busy,
        _ => Tone::Quiet,
    };
    let rows = html! {
        @for entry in &page.entries {
            tr id={ "entry-" (entry.id) } {
                td { (time(entry.time)) small { (entry.time.strftime("%Y-%m-%d %H:%M:%S UTC")) } }
                td.wraps { (sanitize(&entry.author)) small { (entry.via) } }
                td { (tone(entry.action).badge(word(&entry.action))) }
                td.wide { (folded(&entry.subject, 200)) small { (folded(&entry.detail, 300)) } (machines(entry)) }
            }
        }
    };
    let body = html! {
        header {
            div { h1 { "Audit" } p { "Who did what, the newest first" } }
            (Search { q: q.clone(), ..Search::default() }.field("Who, action or machine"))
        }
        // A search reads far back, so it is not repeated by the clock.
        div #audit data-live[q.is_empty()] data-searched {
            @if page.entries.is_empty() { (empty("There are no such entries", html! { a href="/audit" { "Show them all" } })) }
            @else { (table(&["When", "Who", "Action", "What"], rows)) }
            nav.pager aria-label="Pages" {
                @if before.is_some() { a.button href=(address("/audit", &[("q", &q)])) { "Newest" } }
                @if let Some(next) = &page.next { a.button rel="next" href=(address("/audit", &[("q", &q), ("before", next)])) { "Older" } }
            }
        }
    };
    Ok(context.page(Section::AUDIT, "Audit", body))
}

/// Those that its target meant, unless the target is that machine's name.
fn machines(entry: &AuditEntry) -> Markup {
    if entry.machines.iter().all(|id| id.as_str() == entry.subject) {
        return html! {};
    }
    html! {
        small {
            "on " @for (index, id) in entry.machines.iter().enumerate() { @if index > 0 { ", " } (machine_link(id)) }
            @if let Some(all) = &entry.all_machines { " and " (all.count.saturating_sub(entry.machines.len())) " more" }
        }
    }
}
