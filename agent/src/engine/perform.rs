//! One attempt at one state: its guards, its inspection, its change, and its `check_cmd`.

use anyhow::{Result, bail};
use fleetd_shared::signatures::{ArgumentSupport, StateSignature};
use fleetd_shared::state::{State, StateRun};

use super::guards;
use crate::arguments::Arguments;
use crate::host::command::ToolFailed;
use crate::states::{self, Context, Finding, NotYet, Outcome, Task};
use crate::version;

/// `act` is [`carry_out`], with whatever must be recorded around a change.
pub(super) fn perform(
    context: &mut Context<'_>,
    run: &StateRun,
    state: &State,
    triggered: bool,
    act: impl FnOnce(&mut Context<'_>, Finding<'_>) -> Result<Outcome>,
) -> Result<Outcome> {
    if let Some(fault) = &state.fault {
        bail!("{fault}");
    }
    let Some((signature, inspect)) = StateSignature::find(&state.function).zip(states::find(&state.function)) else {
        bail!("this agent has no state function `{}`; {}", state.function, version::too_old());
    };
    // A newer server may send what this agent would otherwise ignore.
    if let Some(name) =
        state.arguments.keys().find(|name| !matches!(signature.support_for(name), ArgumentSupport::Known(_)))
    {
        bail!("this agent's {} has no argument `{name}`; upgrade it", state.function);
    }
    let task =
        Task { state, name: &state.name, arguments: Arguments(&state.arguments), triggered, others: &run.states };
    if let Some(reason) = guards::reason_to_skip(context, &task)? {
        return Ok(Outcome::unchanged(reason));
    }
    context.secrets.clone_from(&state.secrets);
    let finding = inspect(context, &task).and_then(|finding| states::take_over_from_proxmox(context, &task, finding));
    let outcome = match finding {
        Ok(finding) => act(context, finding)?,
        Err(error) if error.is::<NotYet>() || (error.is::<ToolFailed>() && context.prediction.has_changes()) => {
            let comment = format!("This depends on what earlier states would do. As it is, {error:#}");
            Outcome { result: None, ..Outcome::unchanged(comment) }
        }
        Err(error) => return Err(error),
    };
    if outcome.result.is_none() {
        context.prediction.add(state);
    }
    // The states that write a whole file run `check_cmd` on it before it takes its place.
    let checks_itself = ["file.managed", "file.serialize"].contains(&state.function.as_str());
    if !context.test && !checks_itself && !task.arguments.items("check_cmd").is_empty() {
        let passed = guards::all_hold(context, &task, "check_cmd")?;
        let comment = format!("check_cmd determined the state {}", if passed { "succeeded" } else { "failed" });
        return Ok(Outcome { result: Some(passed), comment, ..outcome });
    }
    Ok(outcome)
}

/// Makes the change that an inspection has found to be needed, unless this is a dry run.
pub(super) fn carry_out(context: &mut Context<'_>, finding: Finding<'_>) -> Result<Outcome> {
    match finding {
        Finding::Correct(comment) => Ok(Outcome::unchanged(comment)),
        Finding::Differs { forecast, changes, .. } if context.test => {
            Ok(Outcome { result: None, comment: forecast, changes })
        }
        Finding::Differs { changes, make, .. } => make(context, changes),
    }
}
