//! `fleetd render`.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use anyhow::{Context as _, Result};
use fleetd_daemon::api::{CallEvent, CallRequest, Outcome, routes};
use fleetd_shared::names::NodeId;
use fleetd_shared::state::Call;
use fleetd_sls::Preview;

use crate::{Context, exit, output};

#[derive(clap::Args)]
pub struct Args {
    /// A glob, or a compound target like 'T@web and not db-*'
    target: String,
    /// An SLS like web.nginx, or a file or folder on the machine like /etc/nginx/nginx.conf [default: all its SLS files]
    #[arg(value_name = "SLS|PATH")]
    name: Option<String>,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let directory = context.fleet_directory()?;
    let client = context.client_of_this_fleet().await?;
    let call = Call { args: args.name.into_iter().map(Into::into).collect(), ..Call::new("state.render") };
    let request =
        CallRequest { snapshot: Some(client.upload(&directory).await?), ..CallRequest::new(&args.target, call) };

    let (mut outcomes, mut targeted) = (BTreeMap::new(), 0);
    let note = |event| {
        match event {
            CallEvent::Started { targets, .. } => targeted = targets.len(),
            CallEvent::Output { id, text, .. } => output::progress(&format!("{id}: {}", text.trim_end())),
            CallEvent::Returned { id, outcome } => drop(outcomes.insert(id, outcome)),
            CallEvent::State { .. } | CallEvent::Stopped(_) => {}
        }
        ControlFlow::Continue(())
    };
    client.follow(routes::CALL, &request, note).await?;

    let mut previews: BTreeMap<NodeId, Preview> = BTreeMap::new();
    for (id, outcome) in outcomes {
        match outcome {
            Outcome::Value { value, .. } => {
                previews.insert(id, serde_json::from_value(value).context("the server's answer is not understood")?);
            }
            Outcome::Mistakes(mistakes) => drop(previews.insert(id, Preview { files: Vec::new(), mistakes })),
            other => output::progress(output::outcome::text(&id, &other).trim_end()),
        }
    }
    context.out.print(&previews, text);
    for (id, preview) in &previews {
        let for_machine = preview.mistakes.iter().map(|mistake| mistake.clone().note(format!("for {id}")));
        output::diagnostics(&for_machine.collect::<Vec<_>>());
    }
    exit::unless(previews.len() == targeted && previews.values().all(|preview| preview.mistakes.is_empty()))
}

/// One file has no heading, so that it can be piped into a program that checks it.
fn text(previews: &BTreeMap<NodeId, Preview>) -> String {
    let files: Vec<_> = previews.iter().flat_map(|(id, it)| it.files.iter().map(move |file| (id, file))).collect();
    if let ([(_, (_, text))], 1) = (&files[..], previews.len()) {
        return text.clone();
    }
    files
        .iter()
        .map(|(id, (name, text))| format!("==> {id}: {name} <==\n{}\n\n", text.trim_end_matches('\n')))
        .collect()
}
