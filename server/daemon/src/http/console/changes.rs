//! What changed lately, for the first page: rollouts, revisions that no rollout applied, and commands.

use std::cmp::Reverse;

use fleetd_shared::text::abridge;
use jiff::Timestamp;
use maud::{Markup, html};

use super::fleet_status::FleetStatus;
use super::frame::PageContext;
use super::parts::{Tone, sanitize, time};
use super::{history, jobs, rollouts};
use crate::api::{Cause, JobInfo, RevisionInfo, RolloutInfo, RolloutKind, RolloutState};

const SHOWN: usize = 5;
const TEXT_LENGTH: usize = 80;

enum Change<'a> {
    Rollout(&'a RolloutInfo),
    Published(&'a RevisionInfo),
    Call(&'a JobInfo),
}

impl Change<'_> {
    fn time(&self) -> Timestamp {
        match self {
            Self::Rollout(rollout) => rollout.started,
            Self::Published(revision) => revision.time,
            Self::Call(job) => job.started,
        }
    }

    fn is_under_way(&self) -> bool {
        matches!(self, Self::Rollout(rollout) if rollout.state == RolloutState::Running)
    }
}

/// What is under way comes first, and then the newest. A schedule's commands would push out all else.
fn recent(status: &FleetStatus) -> Vec<Change<'_>> {
    let is_routine =
        |rollout: &RolloutInfo| rollout.kind == RolloutKind::Call && rollout.author.starts_with("schedule ");
    let rollouts =
        status.rollouts.iter().filter(|rollout| !is_routine(rollout) || rollout.state != RolloutState::Succeeded);
    let has_rollout = |revision: &RevisionInfo| status.rollouts.iter().any(|it| it.revision == Some(revision.number));
    let revisions = status.history.iter().map(|entry| &entry.revision).filter(|revision| !has_rollout(revision));
    let calls = status.jobs.iter().filter(|job| job.cause == Cause::Call && job.rollout.is_none());

    let mut changes: Vec<Change> = rollouts.map(Change::Rollout).collect();
    changes.extend(revisions.map(Change::Published));
    changes.extend(calls.map(Change::Call));
    changes.sort_by_key(|change| Reverse((change.is_under_way(), change.time())));
    changes.truncate(SHOWN);
    changes
}

pub(super) fn card(context: &PageContext, status: &FleetStatus) -> Markup {
    let changes = recent(status);
    html! {
        section #changes .card {
            h2 { "Recent changes" }
            @if changes.is_empty() { p.dim { "Nothing has been published or run yet." } }
            ul.events { @for change in &changes { li { (item(context, status, change)) } } }
        }
    }
}

fn item(context: &PageContext, status: &FleetStatus, change: &Change) -> Markup {
    let lines = |title: Markup, badge: Markup, note: Option<&str>, author: &str| {
        html! {
            p { (title) " " (badge) }
            small {
                @if let Some(note) = note.filter(|note| !note.is_empty()) { (sanitize(&abridge(note, TEXT_LENGTH))) " · " }
                (sanitize(author)) " · " (time(change.time()))
            }
        }
    };
    match *change {
        Change::Rollout(rollout) => {
            let rollout = context.visible(rollout.clone());
            let title =
                html! { a href=(rollouts::path(rollout.id)) { "Rollout " (rollout.id) } ", " (rollout.subject()) };
            let badge = html! { (rollouts::state_badge(rollout.state)) @if change.is_under_way() { " " (rollout.tally.text()) } };
            lines(title, badge, rollout.message.as_deref(), &rollout.author)
        }
        Change::Published(revision) => {
            let title = html! { span.sentence { (history::link(context, &status.history, revision.number)) } };
            lines(title, Tone::Quiet.badge("published"), revision.message.as_deref(), &revision.author)
        }
        Change::Call(job) => {
            let job = context.visible(job.clone());
            let title =
                html! { a href={ "/jobs/" (job.id) } { (job.function) } " on " (sanitize(&abridge(&job.target, 40))) };
            lines(title, jobs::status_badge(&job), Some(&job.arguments), &job.author)
        }
    }
}
