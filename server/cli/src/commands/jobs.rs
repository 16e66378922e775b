//! `fleetd jobs`, and the following of a job that `call` and `run` share.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::{
    CallEvent, CallRequest, JobDetails, JobInfo, Outcome, ScheduleInfo, ScheduleRun, Tally, routes,
};
use fleetd_shared::job::{Batch, JobId};
use fleetd_shared::state::Call;
use fleetd_shared::text::{abridge, counted};
use fleetd_shared::units::parse_duration;
use serde_json::json;

use crate::client::Client;
use crate::output::results::{Layout, Results};
use crate::output::{self, Format, ago, outcome, table};
use crate::{Context, exit};

#[derive(clap::Args)]
#[group(id = "job")]
pub struct Flags {
    /// End the job on a machine after this long, with all that it started
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Work on this many machines at once, like 5 or 10%, and start no more after a failure
    #[arg(short, long, value_name = "N|N%")]
    batch: Option<Batch>,
    /// Print the job's id, and do not wait
    #[arg(long = "async")]
    pub detach: bool,
}

impl Flags {
    pub fn request(&self, target: &str, call: Call) -> CallRequest {
        let timeout_ms = self.timeout.map(|timeout| timeout.as_millis().try_into().unwrap_or(u64::MAX));
        CallRequest { timeout_ms, batch: self.batch, ..CallRequest::new(target, call) }
    }

    pub async fn follow(&self, context: &Context, client: &Client, request: CallRequest, layout: Layout) -> Result<()> {
        let request = CallRequest { live: !self.detach && context.out != Format::Json, ..request };
        let (mut results, mut started) = (Results::new(context.out, layout), None);
        let streamed = client.follow(routes::CALL, &request, |event| {
            match event {
                CallEvent::Started { job, targets, working_copy_differs } => {
                    if working_copy_differs {
                        output::progress("note: this uses the working copy, which differs from the published revision");
                    }
                    results.expect(&targets);
                    started = Some((job, targets));
                }
                CallEvent::Output { id, stream, text } => results.output(&id, stream, &text),
                CallEvent::State { id, result } => results.state(&id, &result),
                CallEvent::Returned { id, outcome } => results.add(id, outcome),
            }
            if self.detach { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let ended = tokio::select! {
            ended = streamed => ended,
            Ok(()) = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("this command was interrupted")),
        };
        let Some((job, targets)) = started else { return ended };
        if let Some(job) = job.as_ref().filter(|_| self.detach) {
            context.out.print(&json!({"job": job, "targets": targets}), |_| job.to_string());
            return Ok(());
        }
        let reason = ended.err().map_or("the server stopped answering".into(), |error| error.to_string());
        let unanswered = results.awaited();
        unanswered.iter().for_each(|id| results.add(id.clone(), Outcome::NoAnswer(reason.clone())));
        if let Some(job) = job.filter(|_| !unanswered.is_empty()) {
            output::progress(&format!(
                "The job goes on. See `fleetd jobs show {job}`, or end it with `fleetd jobs cancel {job}`."
            ));
        }
        results.finish()
    }
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the recent jobs, oldest first
    List,
    /// Show what a job came to on each machine
    Show {
        /// An id from `fleetd jobs list`
        id: JobId,
    },
    /// End a job with all that it started, and skip the machines that it has not reached
    Cancel {
        /// An id from `fleetd jobs list`
        id: JobId,
    },
    /// List the schedules, with their next and last jobs
    Schedules,
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let client = context.client()?;
    match command {
        Command::List => context.out.print(&client.call(routes::JOBS, ()).await?, |jobs| list(jobs)),
        Command::Schedules => context.out.print(&client.call(routes::SCHEDULES, ()).await?, |all| schedules(all)),
        Command::Show { id } => return show(context, client.call(routes::JOB, &id).await?),
        Command::Cancel { id } => {
            let job = client.call(routes::CANCEL_JOB, &id).await?;
            context
                .out
                .print(&job, |job| format!("Job {id} is cancelled on {}.", counted(job.tally.awaited, "machine")));
        }
    }
    Ok(())
}

fn schedules(schedules: &[ScheduleInfo]) -> String {
    if schedules.is_empty() {
        return "There are no schedules. They go under `schedules:` in fleet.yaml.".into();
    }
    let last = |run: &ScheduleRun| run.error.clone().or(run.job.as_ref().map(JobId::to_string)).unwrap_or_default();
    let row = |it: &ScheduleInfo| {
        let (call, next) =
            (format!("{} {}", it.function, abridge(&it.arguments, 50)), it.next.map(ago).unwrap_or_default());
        [
            it.name.clone(),
            it.when.clone(),
            abridge(&it.target, 30).into(),
            call,
            next,
            it.last.as_ref().map(last).unwrap_or_default(),
        ]
    };
    table(["NAME", "WHEN", "TARGET", "CALL", "NEXT", "LAST"], schedules.iter().map(row))
}

fn list(jobs: &[JobInfo]) -> String {
    if jobs.is_empty() {
        return "There are no jobs yet. `fleetd call` and `fleetd run` start them.".into();
    }
    let row = |job: &JobInfo| {
        let Tally { awaited, succeeded, failed } = job.tally;
        let (done, call) = (
            format!("{succeeded}/{}", awaited + succeeded + failed),
            format!("{} {}", job.function, abridge(&job.arguments, 50)),
        );
        [
            job.id.to_string(),
            ago(job.started),
            job.author.clone(),
            job.standing().into(),
            done,
            abridge(&job.target, 30).into(),
            call,
        ]
    };
    table(["JOB", "STARTED", "BY", "STATUS", "OK", "TARGET", "CALL"], jobs.iter().map(row))
}

/// Like the job itself, it fails unless every machine has succeeded.
fn show(context: &Context, JobDetails { job, results }: JobDetails) -> Result<()> {
    if context.out == Format::Json {
        let mut shown = json!(job);
        shown["results"] =
            results.into_iter().map(|(id, outcome)| (id.to_string(), outcome.map(outcome::salt_json))).collect();
        output::json(&shown);
    } else {
        let JobInfo { id, function, arguments, target, author, .. } = &job;
        output::data(&format!(
            "Job {id} ({}), by {author} {}, on {target}: {function} {arguments}",
            job.standing(),
            ago(job.started)
        ));
        let mut shown = Results::new(context.out, Layout::of(function));
        for (id, outcome) in results {
            shown.add(id, outcome.unwrap_or_else(|| Outcome::NoAnswer("its result is still awaited".into())));
        }
    }
    exit::unless(job.tally.awaited + job.tally.failed == 0)
}
