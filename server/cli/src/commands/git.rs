//! `fleetd git`: the branch that the server follows.

use std::time::Duration;

use anyhow::Result;
use fleetd_daemon::api::{CommitChoice, CommitState, FollowMode, GitStatus, LatestCommit, routes};
use fleetd_shared::units::show_duration;

use super::apply::{DataLoss, carry_out_by};
use super::flags::{ChangeFlags, ConfirmFlags};
use super::plan;
use crate::client::Client;
use crate::exit::{self, bad_input};
use crate::output::{ago, progress, word};
use crate::{Context, output, terminal};

const NOT_FOLLOWING: &str = "the server follows no branch; set git-url in its server.yaml";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the branch, and what has become of its latest commit
    Status,
    /// Fetch now and judge the latest commit again; exit with 1 if the fetch fails or the commit is refused
    Fetch,
    /// Show the plan of the latest commit, ask, and roll it out
    Approve(ApproveArgs),
    /// Go on following the branch after a force push
    Accept {
        /// The commit that was pushed, from `fleetd git status`
        commit: String,
    },
}

#[derive(clap::Args)]
pub struct ApproveArgs {
    /// Do nothing unless this is the latest commit
    commit: Option<String>,
    #[command(flatten)]
    confirm: ConfirmFlags,
    #[command(flatten)]
    rollout: ChangeFlags,
    /// Destroy the VMs and disks that have left the files, without asking
    #[arg(long)]
    allow_destroy: bool,
    /// Allow the commit's changes that take an admin, without asking
    #[arg(long, requires = "commit")]
    allow_admin_changes: bool,
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let client = context.client_of_this_fleet().await?;
    let status = match command {
        Command::Status => {
            let status = client.call(routes::GIT, ()).await?;
            context.out.print(&status, |status| status.as_ref().map_or(NOT_FOLLOWING.into(), text));
            return Ok(());
        }
        Command::Approve(args) => return approve(context, &client, args).await,
        Command::Fetch => client.call(routes::FETCH_GIT, ()).await?,
        Command::Accept { commit } => client.call(routes::ACCEPT_FORCE_PUSH, &CommitChoice { commit }).await?,
    };
    context.out.print(&status, text);
    exit::unless(!status.is_failing())
}

async fn approve(context: &Context, client: &Client, args: ApproveArgs) -> Result<()> {
    let status = client.call(routes::GIT, ()).await?.ok_or_else(|| bad_input(NOT_FOLLOWING))?;
    let see_status = |cause: String| bad_input(format!("{cause}; see `fleetd git status`"));
    let latest = status.latest.ok_or_else(|| see_status("no commit has been fetched".into()))?;
    let id = latest.commit.short_id();
    if let Some(meant) = args.commit.filter(|meant| !latest.commit.is_named_by(meant)) {
        return Err(see_status(format!("the latest commit is {id}, and `{meant}` is not seven or more of its digits")));
    }
    let change = latest.change(&status.branch);
    let mut change = change.ok_or_else(|| see_status(format!("the commit {id} {}", latest.standing())))?;
    change.options = args.rollout.options();
    change.drop_vars = context.overrides.drop_vars.clone();
    change.other_fleet = context.other_fleet;

    progress(&format!("The commit {}", heading(&latest)));
    if latest.state == CommitState::WaitingForAdmin {
        output::diagnostics(&latest.mistakes);
        let warning = "A plan sends each site's credential to the address in this commit, so read the commit first.";
        if !args.allow_admin_changes && !terminal::is_confirmed_by("allow", warning)? {
            let next_step = format!("once you have read it, run `fleetd git approve {id} --allow-admin-changes`");
            return Err(bad_input(format!("the commit takes an admin; {next_step}")));
        }
        change.as_operator = false;
    }
    let mut plan = plan::make(client, &change).await?;
    if !plan.playbooks.is_empty() {
        progress("note: playbooks are due, and only `fleetd apply` in a checkout runs them");
        plan.playbooks.clear();
    }
    let data_loss = if args.allow_destroy { DataLoss::Allowed } else { DataLoss::Ask };
    carry_out_by(routes::APPROVE_COMMIT, context, client, change, plan, args.confirm, data_loss).await
}

fn heading(LatestCommit { commit, .. }: &LatestCommit) -> String {
    format!("{} by {}: {}", commit.short_id(), commit.author, commit.subject)
}

fn text(status: &GitStatus) -> String {
    let branch = &status.branch;
    let folder = if branch.folder.is_empty() { String::new() } else { format!(", in {}", branch.folder) };
    let mode = if branch.mode == FollowMode::Apply { "are applied" } else { "wait for approval" };
    let every = show_duration(Duration::from_secs(branch.every_seconds));
    let mut rows = vec![
        ("branch", format!("{} of {}{folder}", branch.name, branch.url)),
        ("commits", mode.into()),
        ("fetched", format!("{}, and every {every}", status.fetched.map_or("never".into(), ago))),
    ];
    rows.extend(status.fetch_failure.iter().map(|it| ("failing", format!("first {}: {}", ago(it.since), it.error))));
    if let Some(applied) = &status.applied {
        let state = status.rollout_state.map(|state| format!(" ({})", word(&state))).unwrap_or_default();
        let (commit, revision, rollout) = (&applied.commit, applied.revision, applied.rollout);
        rows.push(("applied", format!("{commit:.12}, as revision {revision} in rollout {rollout}{state}")));
    }
    let by_hand = status.revisions_by_hand.iter();
    rows.extend(by_hand.map(|number| ("by hand", format!("machines have been given revision {number}"))));
    rows.extend(status.latest.iter().map(|latest| ("latest", heading(latest))));

    let mut parts = vec![rows.iter().map(|(name, value)| format!("{name:8} {value}\n")).collect::<String>()];
    if let Some(latest) = &status.latest {
        parts.push(format!("It {}.{}\n", latest.standing(), next_step(latest)));
        parts.extend(latest.mistakes.iter().map(|mistake| format!("{mistake}\n")));
    }
    parts.join("\n")
}

fn next_step(latest: &LatestCommit) -> String {
    let id = latest.commit.short_id();
    match latest.state {
        CommitState::ForcePushed => format!(" If that was meant, run `fleetd git accept {id}`."),
        state if state.needs_approval() => format!(" `fleetd git approve {id}` shows its plan, and asks."),
        _ if latest.is_retried => " Each fetch tries it again.".into(),
        _ => String::new(),
    }
}
