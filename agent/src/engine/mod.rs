//! Runs compiled states in order. A dry run is the same code without the step that makes each change.

mod requisites;

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, bail};
use fleetd_shared::JsonMap;
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::signatures::{Standing, StateSignature};
use fleetd_shared::state::{State, StateResult, StateRun, scalar_text};
use serde_json::Value;

use self::requisites::{Ending, Gate};
use crate::host::Host;
use crate::host::command::Command;
use crate::states::{self, Arguments, Context, Finding, Outcome, Task};

/// The other party to a run: the server, or the compiler in this same process.
pub trait Session {
    fn fetch(&mut self, digest: Digest, out: &mut dyn Write) -> Result<()>;

    /// Renders the template of the state with this index, which was left until now.
    fn render(&mut self, state: usize) -> Result<Content>;

    fn report(&mut self, result: StateResult);
}

pub(crate) fn run(host: &Host, run: &StateRun, session: &mut dyn Session) {
    let mut context = Context::new(host, session, run.test);
    let mut endings = Vec::with_capacity(run.states.len());
    for (index, state) in run.states.iter().enumerate() {
        let gate = requisites::decide(state, run, &endings);
        let result = timed(state, index, || match gate {
            Gate::Fail(comment) => bail!(comment),
            Gate::Skip(comment) => Ok(Outcome::unchanged(comment)),
            Gate::Run { triggered } => {
                perform(&mut context, &Task { state, index, arguments: Arguments(&state.arguments), triggered })
            }
        });
        endings.push(Ending { failed: result.failed(), changed: result.changed() });
        context.session.report(result);
    }
    if run.full {
        let pruning = State {
            id: "services".into(),
            function: "catalog.pruned".into(),
            name: "services".into(),
            ..State::default()
        };
        let result = timed(&pruning, endings.len(), || {
            let finding = states::prune_services(&context, &run.states)?;
            carry_out(&mut context, finding)
        });
        if result.changed() || result.failed() {
            context.session.report(result);
        }
    }
}

fn timed(state: &State, number: usize, perform: impl FnOnce() -> Result<Outcome>) -> StateResult {
    let (start_time, started) = (jiff::Timestamp::now().strftime("%H:%M:%S%.6f").to_string(), Instant::now());
    let Outcome { result, comment, changes } = perform().unwrap_or_else(|error| Outcome {
        result: Some(false),
        comment: format!("{error:#}"),
        changes: JsonMap::new(),
    });
    StateResult {
        name: state.name.clone(),
        result,
        comment,
        changes,
        warnings: state.warnings.clone(),
        id: state.id.clone(),
        sls: state.sls.clone(),
        function: state.function.clone(),
        number,
        start_time,
        duration: started.elapsed().as_micros() as f64 / 1000.0,
    }
}

fn perform(context: &mut Context<'_>, task: &Task<'_>) -> Result<Outcome> {
    let state = task.state;
    if let Some(fault) = &state.fault {
        bail!("{fault}");
    }
    let (Some(signature), Some(inspect)) = (StateSignature::find(&state.function), states::find(&state.function))
    else {
        bail!("this agent has no state function `{}`; upgrade it", state.function);
    };
    // A newer server may send what this agent would otherwise ignore.
    if let Some(name) = state.arguments.keys().find(|name| !matches!(signature.standing(name), Standing::Known(_))) {
        bail!("this agent's {} has no argument `{name}`; upgrade it", state.function);
    }
    if let Some(reason) = reason_to_skip(context, task)? {
        return Ok(Outcome::unchanged(reason));
    }
    let finding = inspect(context, task)?;
    carry_out(context, finding)
}

fn carry_out(context: &mut Context<'_>, finding: Finding<'_>) -> Result<Outcome> {
    match finding {
        Finding::Correct(comment) => Ok(Outcome::unchanged(comment)),
        Finding::Differs { forecast, changes, .. } if context.test => {
            context.changes_pending = true;
            Ok(Outcome { result: None, comment: forecast, changes })
        }
        Finding::Differs { changes, make, .. } => make(context, changes),
    }
}

fn reason_to_skip(context: &Context<'_>, task: &Task<'_>) -> Result<Option<String>> {
    let holds = |condition: &Value| match (condition, scalar_text(condition)) {
        // A template has worked it out already.
        (Value::Bool(verdict), _) => Ok(*verdict),
        (_, script) => match states::shell_command(context.host, &script.unwrap_or_default(), &task.arguments)
            .and_then(Command::run)
        {
            // Its user or directory may be one that an earlier state would make.
            Err(_) if context.changes_pending => Ok(false),
            ran => ran.map(|output| output.code == 0),
        },
    };
    let all_hold =
        |name| task.arguments.items(name).iter().map(holds).find(|held| !matches!(held, Ok(true))).unwrap_or(Ok(true));
    let creates = task.arguments.texts("creates");
    Ok(if !all_hold("onlyif")? {
        Some("onlyif condition is false".into())
    } else if !task.arguments.items("unless").is_empty() && all_hold("unless")? {
        Some("unless condition is true".into())
    } else if !creates.is_empty() && creates.iter().all(|path| context.host.path(path).exists()) {
        Some(format!("{} exists", creates.join(", ")))
    } else {
        None
    })
}
