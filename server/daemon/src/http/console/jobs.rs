//! Starting jobs, and watching them.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Form;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use fleetd_shared::diagnostic::Problem;
use fleetd_shared::job::{Batch, JobId};
use fleetd_shared::names::NodeId;
use fleetd_shared::state::Call;
use fleetd_shared::text::{abridge, counted, printable};
use fleetd_shared::units::parse_duration;
use maud::{Markup, html};
use serde::Deserialize;

use super::frame::{PageContext, Section};
use super::parts::{Search, Tone, address, empty, help, machine_link, progress_bar, refusal, sanitize, table, time};
use super::{download, feed, outcome, rollouts};
use crate::api::words::{duration_text, word};
use crate::api::{CallEvent, CallRequest, Cause, JobDetails, JobInfo, JobQuery, Outcome, RolloutOptions, Tally};
use crate::error::{Error, Result};
use crate::http::server::to_the_end;
use crate::jobs;
use crate::search::Word;

/// Of a question that leaves no job to page through.
const ANSWERS_SHOWN: usize = 200;

pub(super) fn status_badge(job: &JobInfo) -> Markup {
    let tone = match job.tally {
        Tally { awaited: 1.., .. } => Tone::Busy,
        Tally { failed: 0, skipped: 0, .. } => Tone::Good,
        _ if job.cancelled => Tone::Quiet,
        Tally { failed: 0, .. } => Tone::Warning,
        _ => Tone::Bad,
    };
    tone.badge(job.standing())
}

fn progress(tally: Tally) -> Markup {
    html! { (progress_bar(tally.succeeded, tally.failed, tally.total())) small { (tally.text()) } }
}

/// With the machine's name, the link still works once only that machine's history has the job.
pub(super) fn machine_job_path(job: &JobId, machine: &NodeId) -> String {
    address(&format!("/jobs/{job}"), &[("machine", machine.as_str())])
}

pub(super) fn cause(job: &JobInfo) -> Markup {
    html! { (word(&job.cause)) @if let Some(id) = job.rollout { small { (rollouts::link(id)) } } }
}

fn searchable_text(job: &JobInfo) -> String {
    let JobInfo { id, function, arguments, target, author, cause, .. } = job;
    format!("{id} {function} {arguments} {target} {author} {} {}", word(cause), job.standing())
}

/// The history of each machine whose name is a word of the search. It has the jobs that reached it by any target.
pub(super) async fn histories_of_named(context: &PageContext, search: &str) -> Result<Vec<(NodeId, Vec<JobInfo>)>> {
    let mut histories = Vec::new();
    for name in Word::all_in(search).iter().filter_map(Word::as_name) {
        let Ok(machine) = context.server.registry.resolve_name(&name) else { continue };
        match context
            .server
            .jobs
            .list_for(&JobQuery { machine: Some(machine.clone()), cause: None }, &context.caller())
            .await
        {
            Ok(jobs) => histories.push((machine, jobs)),
            Err(Error::NotFound(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(histories)
}

/// The jobs that have each word in their text, or ran on the machine that it names, with their pages. The newest first.
fn found(recent: Vec<JobInfo>, histories: &[(NodeId, Vec<JobInfo>)], search: &str) -> Vec<(JobInfo, String)> {
    let mut by_id = BTreeMap::new();
    for (machine, jobs) in histories {
        by_id.extend(jobs.iter().map(|job| (job.id.clone(), (job.clone(), machine_job_path(&job.id, machine)))));
    }
    for job in recent {
        let path = format!("/jobs/{}", job.id);
        by_id.insert(job.id.clone(), (job, path));
    }
    let words = Word::all_in(search);
    let has_words = |job: &JobInfo| {
        let text = searchable_text(job).to_lowercase();
        let ran_on =
            |word: &Word| histories.iter().any(|(id, jobs)| word.names(id) && jobs.iter().any(|it| it.id == job.id));
        words.iter().all(|word| word.is_in(&text) || ran_on(word))
    };
    by_id.into_values().rev().filter(|(job, _)| has_words(job)).collect()
}

pub(super) async fn list(context: PageContext, Query(search): Query<Search>) -> Result<Response> {
    let recent = context.server.jobs.list_for(&JobQuery::default(), &context.caller()).await?;
    let histories = histories_of_named(&context, &search.q).await?;
    let jobs = found(recent, &histories, &search.q);
    let (shown, pager) = search.page("/jobs", &jobs);
    let rows = html! {
        @for (job, path) in shown {
            tr id={ "job-" (job.id) } {
                th scope="row" { a.name href=(path) { (job.function) } small.mono { (sanitize(&abridge(&job.arguments, 50))) } }
                td { (status_badge(job)) }
                td { (cause(job)) }
                td.mono { (sanitize(&abridge(&job.target, 40))) }
                td { (progress(job.tally)) }
                td.wraps { (time(job.started)) small { "by " (sanitize(&job.author)) } }
            }
        }
    };
    let body = html! {
        header {
            div { h1 { "Jobs" } p { "Recent commands, and each machine's latest run" } }
            (search.field("Function, cause, machine or author"))
            @if context.may_operate() { a.button.primary href="/run" { "Run a job" } }
        }
        div #jobs data-live {
            @if shown.is_empty() { (empty("There are no such jobs", help("They are started here, or with `fleetd call` and `fleetd run`."))) }
            @else { (table(&["Job", "Status", "Cause", "Target", "Machines", "Started"], rows)) (pager) }
        }
    };
    Ok(context.page(Section::JOBS, "Jobs", body))
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    #[default]
    Command,
    Function,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct JobForm {
    target: String,
    kind: Kind,
    text: String,
    batch: String,
    timeout: String,
}

fn unless_empty(field: &str) -> Option<&str> {
    Some(field.trim()).filter(|text| !text.is_empty())
}

impl JobForm {
    fn batch(&self) -> Result<Option<Batch>, Problem> {
        unless_empty(&self.batch).map(str::parse).transpose()
    }

    fn timeout(&self) -> Result<Option<Duration>, Problem> {
        match unless_empty(&self.timeout).map(parse_duration).transpose()? {
            Some(Duration::ZERO) => {
                Err(Problem::new("no job can finish in no time").next("write one like 10m, or none"))
            }
            timeout => Ok(timeout),
        }
    }

    fn request(&self) -> Result<CallRequest, Problem> {
        let text = self.text.replace("\r\n", "\n");
        let call = match (self.kind, shlex::split(&text).as_deref()) {
            _ if text.trim().is_empty() => return Err("there is nothing to run; type a command or a function".into()),
            (Kind::Command, _) => Call { args: vec![text.into()], ..Call::new("cmd.run_all") },
            (Kind::Function, Some([function, arguments @ ..])) => jobs::parse_call(function, arguments)?,
            (Kind::Function, _) => return Err("a quote is not closed; write the arguments as in a shell".into()),
        };
        let timeout_ms = self.timeout()?.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX));
        Ok(CallRequest {
            options: RolloutOptions { batch: self.batch()?, ..RolloutOptions::default() },
            timeout_ms,
            live: true,
            ..CallRequest::new(self.target.trim(), call)
        })
    }

    fn page(&self, context: &PageContext, refused: Option<Error>, beneath: Markup) -> Response {
        let [about_batch, about_timeout] = [self.batch().err(), self.timeout().err()].map(|it| it.map(Error::Invalid));
        let refused = refused.filter(|_| about_batch.is_none() && about_timeout.is_none());
        let body = html! {
            header { div { h1 { "Run a job" } p { "It runs as root, and at most once on each machine" } } }
            form.card.stack method="post" action="/run" data-address=(address("/run", &[("target", &self.target)])) {
                @if let Some(error) = refused { (refusal(error)) }
                (context.csrf())
                label {
                    "Target"
                    input.mono name="target" value=(self.target) required autofocus[self.target.is_empty()] spellcheck="false";
                    small { (help("A name, a glob like `web-*`, or a compound target like `T@web and not db-*`")) }
                }
                fieldset {
                    legend { "What to run" }
                    label.choice { input type="radio" name="kind" value="command" checked[self.kind == Kind::Command]; "A shell command" }
                    label.choice { input type="radio" name="kind" value="function" checked[self.kind == Kind::Function]; span { (help("A function, like `state.highstate test=True`")) } }
                    textarea.mono name="text" rows="3" aria-label="The command or function" required autofocus[!self.target.is_empty()] spellcheck="false" { "\n" (self.text) }
                }
                div.row {
                    label { "Batch" input name="batch" value=(self.batch) placeholder="all at once"; small { "Like 5 or 10%. It stops after a failure" } @if let Some(error) = about_batch { (refusal(error)) } }
                    label { "Time-out" input name="timeout" value=(self.timeout) placeholder="the usual"; small { "For each machine, like 10m" } @if let Some(error) = about_timeout { (refusal(error)) } }
                }
                div { button.primary { "Run" } }
            }
            (beneath)
        };
        context.page(Section::JOBS, "Run a job", body)
    }
}

pub(super) async fn form(context: PageContext, Query(form): Query<JobForm>) -> Response {
    // A link must not be able to put a command in front of someone, ready to run.
    JobForm { target: form.target, ..JobForm::default() }.page(&context, None, html! {})
}

pub(super) async fn start(context: PageContext, Form(form): Form<JobForm>) -> Response {
    let server = context.server.clone();
    let caller = context.caller();
    let request = form.request().map_err(Error::Invalid);
    let mut events =
        match to_the_end(async move { server.calls.clone().call(request?, Cause::Call, &caller).await }).await {
            Ok(events) => events,
            Err(error) => return (StatusCode::BAD_REQUEST, form.page(&context, Some(error), html! {})).into_response(),
        };
    let mut answers = BTreeMap::new();
    let mut count = 0;
    let mut notices = BTreeMap::new();
    while let Some(event) = events.recv().await {
        match event {
            CallEvent::Started { job: Some(job), .. } => {
                tokio::spawn(feed::follow(context.server.clone(), job.clone(), events));
                return Redirect::to(&format!("/jobs/{job}")).into_response();
            }
            CallEvent::Output { id, text, .. } => drop(notices.insert(id, text)),
            CallEvent::Returned { id, outcome } => {
                answers.insert((outcome.succeeded(), id), outcome);
                count += 1;
                if answers.len() > ANSWERS_SHOWN {
                    answers.pop_last();
                }
            }
            _ => {}
        }
    }
    let answers = html! {
        h2 { (counted(count, "answer")) @if count > answers.len() { ", of which these are the first " (answers.len()) } }
        @for ((_, id), answer) in &answers {
            @if let Some(notice) = notices.get(id) { p { (id) ": " (notice) } }
            (outcome::outcome(id, answer))
        }
    };
    form.page(&context, None, answers)
}

#[derive(Deserialize)]
pub(super) struct MachineFilter {
    machine: Option<NodeId>,
}

pub(super) async fn show(
    context: PageContext,
    Path(id): Path<JobId>,
    Query(filter): Query<MachineFilter>,
    Query(search): Query<Search>,
) -> Result<Response> {
    let machine = filter.machine.map(|name| context.server.registry.resolve_name(&name)).transpose()?;
    let JobDetails { job, results, unlisted_states } =
        context.server.jobs.details_for(&id, machine.as_ref(), &context.caller()).await?;
    let is_running = job.tally.awaited > 0;
    let matches = search.matcher();
    let mut results: Vec<(NodeId, Option<Outcome>)> =
        results.into_iter().filter(|(id, _)| matches(&|| id.to_string())).collect();
    results.sort_by_key(|(_, result)| result.as_ref().is_none_or(Outcome::succeeded));
    let (shown, pager) = search.page(&format!("/jobs/{id}"), &results);
    let body = html! {
        header {
            div #job data-live[is_running] {
                h1 { (job.function) " " (status_badge(&job)) }
                p { "Job " (id) ", started by " (job.author) " " (time(job.started)) }
            }
            @if machine.is_none() { (search.field("Machine")) }
            div #cancel data-live[is_running] {
                @if is_running && !job.cancelled && context.may_operate() {
                    form method="post" action={ "/jobs/" (id) "/cancel" } { (context.csrf()) button.danger { "Cancel" } }
                }
            }
        }
        div #results data-live[is_running] data-searched {
            dl.card {
                dt { "Target" } dd.mono { (printable(&job.target)) }
                @if !job.arguments.is_empty() { dt { "Arguments" } dd.mono { (printable(&job.arguments)) } }
                @if job.arguments.ends_with('…') || job.target.ends_with('…') {
                    dt {} dd { a href=(address("/audit", &[("q", &format!("job {id}"))])) { "See it in the audit log" } }
                }
                dt { "Cause" } dd { (word(&job.cause)) @if let Some(rollout) = job.rollout { ", in " (rollouts::link(rollout)) } }
                @if let Some(revision) = job.revision { dt { "Revision" } dd { (revision) } }
                @if let Some(duration) = job.duration_ms { dt { "Duration" } dd { (duration_text(duration)) } }
                @match &machine {
                    Some(machine) => { dt { "Machine" } dd { (machine_link(machine)) } }
                    None => { dt { "Machines" } dd { (progress(job.tally)) } }
                }
            }
            @for (machine, result) in shown {
                @match result { Some(result) => (outcome::recorded_outcome(machine, result, unlisted_states, Some(&download::path(&id, machine)))), None => (awaited(&context, &id, machine)) }
            }
            @if unlisted_states > 0 {
                p.dim { (counted(unlisted_states, "other state")) " ran too. A machine's history lists only those that changed, failed or warned, up to a limit." }
            }
            (pager)
        }
    };
    Ok(context.page(Section::JOBS, &job.function, body))
}

fn awaited(context: &PageContext, job: &JobId, id: &NodeId) -> Markup {
    let Some(feed) = context.server.console.feeds.of(job, id).filter(|_| context.may_operate()) else {
        return outcome::panel(id, Tone::Quiet.badge("awaited"), "", html! {});
    };
    let summary =
        if feed.states_done > 0 { format!("{} so far", counted(feed.states_done, "state")) } else { String::new() };
    let content = html! {
        (outcome::states(&feed.notable))
        @if feed.is_cut { small { "Until it has ended, only its latest output is shown." } }
        @if !feed.output.is_empty() { pre.stdout { (sanitize(&feed.output)) } }
    };
    outcome::panel(id, Tone::Busy.badge("running"), &summary, content)
}

pub(super) async fn cancel(context: PageContext, Path(id): Path<JobId>) -> Result<Redirect> {
    let job = to_the_end(async move { context.server.calls.cancel(&id, &context.caller()).await }).await?;
    Ok(Redirect::to(&format!("/jobs/{}", job.id)))
}
