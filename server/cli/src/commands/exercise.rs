//! `fleetd doctor --exercise`.

use anyhow::Result;
use fleetd_daemon::api::{ExerciseInfo, ExerciseQuery, ExerciseRequest, routes};
use fleetd_provision::exercise::{Trial, TrialOutcome};
use fleetd_shared::text::counted;
use tokio::signal::unix::{SignalKind, signal};

use crate::client::Client;
use crate::exit::{self, bad_input};
use crate::output::{Format, data, indent, progress, word};
use crate::{Context, terminal};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Take a scratch guest through every operation at a site, and remove it again
    #[arg(long)]
    pub exercise: bool,
    /// With --exercise: what to clone [default: the first that the files name and the site has, or else an empty disk]
    #[arg(long, requires = "exercise")]
    template: Option<String>,
    /// With --exercise: do not ask before creating the guest
    #[arg(short, long, requires = "exercise")]
    yes: bool,
}

pub(super) async fn run(context: &Context, site: Option<String>, args: Args) -> Result<()> {
    let (client, site) = (context.client()?, site.map_or_else(|| only_site(context), Ok)?);
    let snapshot = client.upload(&context.fleet_directory()?).await?;
    let mut request = ExerciseRequest { snapshot, template: args.template, start: false };
    let preview = client.call(routes::EXERCISE, (&site, &request)).await?;
    progress(&announcement(&site, &preview));
    terminal::confirm("Go on?", args.yes)?;

    // From here on Ctrl-C is caught, so that the guest is never made without someone to tell of its end.
    let mut interrupts = signal(SignalKind::interrupt())?;
    request.start = true;
    client.call(routes::EXERCISE, (&site, &request)).await?;
    let (mut shown, mut is_cancelled) = (0, false);
    let info = loop {
        let query = ExerciseQuery { after: Some(shown) };
        let info = tokio::select! {
            info = client.call(routes::SHOW_EXERCISE, (&site, &query)) => info?,
            _ = interrupts.recv() => cancel(&client, &site, std::mem::replace(&mut is_cancelled, true)).await?,
        };
        if context.out != Format::Json {
            info.trials.iter().skip(shown).for_each(|trial| data(&text(trial)));
        }
        shown = info.trials.len();
        if info.is_over {
            break info;
        }
    };
    context.out.print(&info, |info| summary(&site, info));
    exit::unless(!is_cancelled && info.trials.iter().all(|trial| trial.outcome != TrialOutcome::Failed))
}

fn only_site(context: &Context) -> Result<String> {
    let sites = Vec::from_iter(context.fleet()?.sites.keys().cloned());
    match &sites[..] {
        [only] => Ok(only.clone()),
        [] => Err(bad_input("there is no site to exercise; declare one under `sites` in fleet.yaml")),
        _ => Err(bad_input(format!("there are several sites; choose one of {} with --site", sites.join(", ")))),
    }
}

fn announcement(site: &str, preview: &ExerciseInfo) -> String {
    if preview.has_guest {
        return format!(
            "The last exercise could not remove its guest from {site}. This one tries that again, and no more."
        );
    }
    let things: String = preview.creates.iter().map(|thing| format!("  - {thing}\n")).collect();
    format!(
        "On {site}, this creates:\n{things}It changes nothing else, and removes all of that again, after Ctrl-C too."
    )
}

async fn cancel(client: &Client, site: &String, is_second_time: bool) -> Result<ExerciseInfo> {
    if is_second_time {
        anyhow::bail!("stopped waiting; the server goes on to remove the guest");
    }
    progress("Cancelling. The guest is removed once the present step has ended.");
    client.call(routes::CANCEL_EXERCISE, site).await
}

fn text(Trial { name, outcome, detail, answers }: &Trial) -> String {
    let lines: Vec<&str> = answers.iter().chain(detail).map(String::as_str).collect();
    format!("{:<8} {name}\n{}", word(outcome), indent(&lines.join("\n"), 11))
}

fn summary(site: &str, info: &ExerciseInfo) -> String {
    let count = |outcome| info.trials.iter().filter(|trial| trial.outcome == outcome).count();
    let (ok, failed, skipped) = (count(TrialOutcome::Ok), count(TrialOutcome::Failed), count(TrialOutcome::Skipped));
    let guest = match info.has_guest {
        true => format!("The guest is still on {site}; `fleetd doctor --exercise` tries again to remove it."),
        false => "The guest is gone.".into(),
    };
    let version = env!("CARGO_PKG_VERSION");
    format!("\nfleetd {version}: {} passed, {failed} failed, {skipped} skipped. {guest}", counted(ok, "trial"))
}
