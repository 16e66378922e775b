//! `fleetd check`.

use std::sync::Arc;

use anyhow::Result;
use fleetd_daemon::check;
use fleetd_daemon::revision::Revision;
use fleetd_shared::text::counted;
use serde_json::json;

use crate::{Context, exit, output};

#[derive(clap::Args)]
pub struct Args {
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
}

pub fn run(context: &Context, args: Args) -> Result<()> {
    let revision = Revision::load(Arc::new(context.fleet_directory()?), None).map_err(exit::mistakes)?;
    let findings = check::offline(&revision);
    let (machines, states, unfinished) = (revision.fleet.machines.len(), findings.states, findings.unfinished.clone());
    let diagnostics = findings.into_diagnostics(&revision);
    let errors = diagnostics.iter().filter(|diagnostic| diagnostic.is_error()).count();
    let warnings = diagnostics.len() - errors;

    output::diagnostics(&diagnostics);
    if let Some(first) = unfinished.first() {
        let whose = if unfinished.len() == 1 { first.to_string() } else { counted(unfinished.len(), "machine") };
        output::progress(&format!(
            "note: the states of {whose} ask about the host, so only `fleetd plan` can check them to the end"
        ));
    }
    let report = json!({"machines": machines, "states": states, "unfinished": unfinished, "diagnostics": diagnostics});
    context.out.print(&report, |_| {
        let found = if diagnostics.is_empty() {
            "no mistakes".into()
        } else {
            format!("{}, {}", counted(errors, "error"), counted(warnings, "warning"))
        };
        format!("{}, {}: {found}.", counted(machines, "declared machine"), counted(states, "state"))
    });
    if errors > 0 || (args.strict && warnings > 0) { Err(exit::shown_bad_input()) } else { Ok(()) }
}
