//! `fleetd jobs`, and the following of a job that `call` and `run` share.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::words::duration_text;
use fleetd_daemon::api::{
    CallEvent, CallRequest, Cause, JobDetails, JobInfo, JobQuery, JobScope, Outcome, RolloutId, ScheduleInfo,
    ScheduleRun, Tally, routes,
};
use fleetd_shared::job::{Batch, JobId};
use fleetd_shared::names::NodeId;
use fleetd_shared::state::Call;
use fleetd_shared::text::{abridge, counted};
use fleetd_shared::units::parse_duration;
use serde_json::json;

use super::flags::{RolloutFlags, milliseconds};
use crate::client::Client;
use crate::output::results::{Layout, Results};
use crate::output::{self, Format, ago, outcome, table, word};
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
    /// How long a machine's checks must stay out of critical before the next batch starts [default: until they have run again]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "batch")]
    settle: Option<Duration>,
    /// How long a machine has to be done, from the start of its turn [default: its work, then the settle time and 3m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "batch")]
    deadline: Option<Duration>,
    /// Print the job's id, and do not wait
    #[arg(long = "async")]
    pub detach: bool,
}

/// What the first event of a call says.
struct Started {
    job: Option<JobId>,
    rollout: Option<RolloutId>,
    targets: Vec<NodeId>,
}

impl Flags {
    pub fn request(&self, target: &str, call: Call) -> CallRequest {
        let options = RolloutFlags { batch: self.batch, settle: self.settle, deadline: self.deadline }.options();
        CallRequest { timeout_ms: self.timeout.map(milliseconds), options, ..CallRequest::new(target, call) }
    }

    pub async fn follow(&self, context: &Context, client: &Client, request: CallRequest, layout: Layout) -> Result<()> {
        let request = CallRequest { live: !self.detach && context.out != Format::Json, ..request };
        let mut results = Results::new(context.out, layout);
        let mut started = None;
        let mut stopped = None;
        let streamed = client.follow(routes::CALL, &request, |event| {
            match event {
                CallEvent::Started { job, rollout, targets, working_copy_differs } => {
                    if working_copy_differs {
                        output::progress("note: this uses the working copy, which differs from the published revision");
                    }
                    results.expect(&targets);
                    started = Some(Started { job, rollout, targets });
                }
                CallEvent::Output { id, stream, text } => results.output(&id, stream, &text),
                CallEvent::State { id, result } => results.state(&id, &result),
                CallEvent::Returned { id, outcome } => results.add(id, outcome),
                CallEvent::Stopped(rollout) => stopped = Some(rollout),
            }
            if self.detach { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let ended = tokio::select! {
            ended = streamed => ended,
            Ok(()) = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("this command was interrupted")),
        };
        let Some(Started { job, rollout, targets }) = started else { return ended };
        if let Some(job) = job.as_ref().filter(|_| self.detach) {
            context.out.print(&json!({"job": job, "rollout": rollout, "targets": targets}), |_| job.to_string());
            return Ok(());
        }

        // The last batch may still be settling when every machine has answered.
        let unanswered = results.awaited();
        let goes_on = !unanswered.is_empty() || (rollout.is_some() && ended.is_err());
        let reason = ended.err().map_or("the server stopped answering".into(), |error| error.to_string());
        for id in unanswered {
            results.add(id, Outcome::NoAnswer(reason.clone()));
        }
        if let Some(why) = stopped.as_deref().and_then(output::rollout::why_stopped) {
            output::progress(&why);
        } else if goes_on {
            say_that_it_goes_on(job, rollout);
        }
        results.finish()?;
        exit::unless(stopped.is_none() && !goes_on)
    }
}

fn say_that_it_goes_on(job: Option<JobId>, rollout: Option<RolloutId>) {
    if let Some(job) = job {
        output::progress(&format!(
            "The job goes on. See `fleetd jobs show {job}`, or end it with `fleetd jobs cancel {job}`."
        ));
    }
    if let Some(rollout) = rollout {
        output::progress(&output::rollout::how_to_follow(rollout));
    }
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the recent jobs, oldest first
    List {
        /// This machine's own history, which goes further back
        #[arg(long, value_name = "ID")]
        machine: Option<NodeId>,
        /// Only the jobs that ran for this reason
        #[arg(long, value_enum)]
        cause: Option<Cause>,
    },
    /// Show what a job came to on each machine
    Show {
        /// An id from `fleetd jobs list`
        id: JobId,
        /// Only this machine's part, from its own history
        #[arg(long, value_name = "ID")]
        machine: Option<NodeId>,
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
        Command::List { machine, cause } => {
            let query = JobQuery { machine, cause };
            context.out.print(&client.call(routes::JOBS, &query).await?, |jobs| list(jobs, &query));
        }
        Command::Schedules => context.out.print(&client.call(routes::SCHEDULES, ()).await?, |all| schedules(all)),
        Command::Show { id, machine } => {
            return show(context, client.call(routes::JOB, (&id, &JobScope { machine })).await?);
        }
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

fn list(jobs: &[JobInfo], query: &JobQuery) -> String {
    if jobs.is_empty() && (query.machine.is_some() || query.cause.is_some()) {
        return "No such job is on record.".into();
    }
    if jobs.is_empty() {
        return "There are no jobs yet. `fleetd apply`, `call` and `run` start them.".into();
    }
    let row = |job: &JobInfo| {
        let Tally { succeeded, skipped, .. } = job.tally;
        let of_skipped = if skipped > 0 { format!(", {skipped} skipped") } else { String::new() };
        [
            job.id.to_string(),
            ago(job.started),
            job.author.clone(),
            word(&job.cause),
            job.revision.map(|revision| revision.to_string()).unwrap_or_default(),
            job.standing().into(),
            format!("{succeeded}/{}{of_skipped}", job.tally.total()),
            job.duration_ms.map(duration_text).unwrap_or_default(),
            abridge(&job.target, 30).into(),
            format!("{} {}", job.function, abridge(&job.arguments, 50)),
        ]
    };
    let header = ["JOB", "STARTED", "BY", "CAUSE", "REVISION", "STATUS", "OK", "TOOK", "TARGET", "CALL"];
    table(header, jobs.iter().map(row))
}

/// Like `Cause: apply, revision 3, rollout 4, took 2.5s`.
fn circumstances(job: &JobInfo) -> String {
    let mut parts = vec![format!("Cause: {}", word(&job.cause))];
    parts.extend(job.revision.map(|revision| format!("revision {revision}")));
    parts.extend(job.rollout.map(|rollout| format!("rollout {rollout}")));
    parts.extend(job.duration_ms.map(|duration| format!("took {}", duration_text(duration))));
    parts.join(", ")
}

/// Like the job itself, it fails unless every machine has succeeded.
fn show(context: &Context, JobDetails { job, results, unlisted_states }: JobDetails) -> Result<()> {
    if context.out == Format::Json {
        let mut shown = json!(job);
        shown["results"] =
            results.into_iter().map(|(id, outcome)| (id.to_string(), outcome.map(outcome::salt_json))).collect();
        shown["unlisted_states"] = unlisted_states.into();
        output::json(&shown);
    } else {
        let JobInfo { id, function, arguments, target, author, .. } = &job;
        output::data(&format!(
            "Job {id} ({}), by {author} {}, on {target}: {function} {arguments}",
            job.standing(),
            ago(job.started)
        ));
        output::data(&circumstances(&job));
        if job.tally.total() > 1 {
            output::data(&format!("Machines: {}", job.tally.text()));
        }
        let mut shown = Results::new(context.out, Layout::of(function));
        shown.unlisted_states = unlisted_states;
        for (id, outcome) in results {
            shown.add(id, outcome.unwrap_or_else(|| Outcome::NoAnswer("its result is still awaited".into())));
        }
    }
    exit::unless(job.tally.succeeded == job.tally.total())
}
