//! Runs compiled states in order. A dry run is the same code without the step that makes each change.

pub(crate) mod foresight;
mod guards;
mod requisites;

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use fleetd_shared::digest::{Content, Digest, random_fraction};
use fleetd_shared::signatures::{ArgumentSupport, StateSignature};
use fleetd_shared::state::{RequisiteKind, State, StateResult, StateRun, as_flag};

use self::requisites::{Ending, Gate, of_kind};
use crate::control;
use crate::host::Host;
use crate::host::command::ToolFailed;
use crate::states::{self, Arguments, Context, Finding, NotYet, Outcome, Task};

/// The other party to a run: the server, the agent's cache, or the compiler in this same process.
pub trait Session {
    fn fetch(&mut self, digest: Digest, out: &mut dyn Write) -> Result<()>;

    /// Renders a template that was left until now.
    fn render(&mut self, ticket: usize) -> Result<Content>;

    fn report(&mut self, result: StateResult);
}

/// How a whole run ended.
#[derive(Default)]
pub(crate) struct Tally {
    pub changed: usize,
    pub failed: usize,
}

struct Engine<'a> {
    context: Context<'a>,
    run: &'a StateRun,
    endings: Vec<Ending>,
}

pub(crate) fn run(host: &Host, run: &StateRun, session: &mut dyn Session) -> Tally {
    let mut engine = Engine { context: Context::new(host, session, run.test), run, endings: Vec::new() };
    let is_complete = run.states.iter().all(|state| engine.take_turn(state));
    if is_complete {
        engine.wake_listeners();
    }
    if is_complete && run.full {
        engine.prune_services();
    }
    let count = |test: fn(&&Ending) -> bool| engine.endings.iter().filter(test).count();
    Tally { changed: count(|ending| ending.changed), failed: count(|ending| ending.failed) }
}

impl Engine<'_> {
    /// Returns whether the run goes on.
    fn take_turn(&mut self, state: &State) -> bool {
        let interruption = control::interruption();
        let result = self.timed(state, |engine| match requisites::decide(state, engine.run, &engine.endings) {
            _ if interruption.is_some() => {
                bail!("This state and those after it were not run: {}", interruption.unwrap_or_default())
            }
            Gate::Fail(comment) => bail!(comment),
            Gate::Skip(comment) => Ok(Outcome::unchanged(comment)),
            Gate::Run { .. } if !engine.is_prereq_met(state)? => Ok(Outcome::unchanged("No changes detected")),
            Gate::Run { triggered } => engine.with_retries(state, triggered),
        });
        let is_fatal = result.failed() && Arguments(&state.arguments).flag("failhard", false) && !self.run.test;
        self.report(result);
        !is_fatal && interruption.is_none()
    }

    /// Whether a dry run of any state that this one's `prereq` names would change something.
    fn is_prereq_met(&mut self, state: &State) -> Result<bool> {
        let asked: Vec<&State> =
            of_kind(state, RequisiteKind::Prereq).filter_map(|index| self.run.states.get(index)).collect();
        let (test, foresight) = (std::mem::replace(&mut self.context.test, true), self.context.foresight.clone());
        let trials = asked.iter().map(|asked| match requisites::decide(asked, self.run, &self.endings) {
            Gate::Run { triggered } => {
                perform(&mut self.context, self.run, asked, triggered).map(|outcome| outcome.result.is_none())
            }
            Gate::Skip(_) => Ok(false),
            Gate::Fail(comment) => bail!(comment),
        });
        let would_change: Result<Vec<bool>> = trials.collect();
        (self.context.test, self.context.foresight) = (test, foresight);
        Ok(asked.is_empty()
            || would_change.map_err(|error| error.context("One or more requisite failed"))?.contains(&true))
    }

    fn with_retries(&mut self, state: &State, triggered: bool) -> Result<Outcome> {
        let retry = state.arguments.get("retry").filter(|retry| !retry.is_null() && as_flag(retry) != Some(false));
        let Some(retry) = retry.filter(|_| !self.run.test) else {
            return perform(&mut self.context, self.run, state, triggered);
        };
        let settings = fleetd_shared::state::Call::from_items("retry", retry).kwargs;
        let number = |name: &str, default: &str| {
            let number = Arguments(&settings)
                .text_or(name, default)
                .parse()
                .ok()
                .filter(|number| (0.0..=86_400.0).contains(number));
            number.with_context(|| format!("`{name}` of `retry` must be a number up to 86400"))
        };
        let (attempts, interval, splay): (f64, f64, f64) =
            (number("attempts", "2")?, number("interval", "30")?, number("splay", "0")?);
        let (until, mut attempt) = (Arguments(&settings).flag("until", true), 1.0);
        loop {
            let outcome = perform(&mut self.context, self.run, state, triggered).unwrap_or_else(Outcome::failed);
            let is_last = outcome.result == Some(until) || attempt >= attempts;
            if is_last || control::pause(Duration::from_secs_f64(interval + splay * random_fraction())).is_err() {
                let count = if attempt > 1.0 { format!("Attempt {attempt}: ") } else { String::new() };
                return Ok(Outcome { comment: count + &outcome.comment, ..outcome });
            }
            attempt += 1.0;
        }
    }

    fn wake_listeners(&mut self) {
        for state in &self.run.states {
            let heard: Vec<Ending> =
                of_kind(state, RequisiteKind::Listen).filter_map(|index| self.endings.get(index).copied()).collect();
            if heard.iter().any(|ending| ending.triggers()) {
                let listener = State { id: format!("listener_{}", state.id), ..state.clone() };
                let result = self.timed(&listener, |engine| engine.with_retries(&listener, true));
                self.report(result);
            }
        }
    }

    fn prune_services(&mut self) {
        let pruning = State {
            id: "services".into(),
            function: "catalog.pruned".into(),
            name: "services".into(),
            ..State::default()
        };
        let result = self.timed(&pruning, |engine| {
            let finding = states::prune_services(&engine.context, &engine.run.states)?;
            carry_out(&mut engine.context, finding)
        });
        if result.changed() || result.failed() {
            self.report(result);
        }
    }

    fn report(&mut self, result: StateResult) {
        self.endings.push(Ending { failed: result.failed(), changed: result.changed() });
        self.context.session.report(result);
    }

    fn timed(&mut self, state: &State, perform: impl FnOnce(&mut Self) -> Result<Outcome>) -> StateResult {
        let (start_time, started) = (jiff::Timestamp::now().strftime("%H:%M:%S%.6f").to_string(), Instant::now());
        let Outcome { result, comment, changes } = perform(self).unwrap_or_else(Outcome::failed);
        StateResult {
            name: state.name.clone(),
            result,
            comment,
            changes,
            warnings: state.warnings.clone(),
            id: state.id.clone(),
            sls: state.sls.clone(),
            function: state.function.clone(),
            number: self.endings.len(),
            start_time,
            duration: started.elapsed().as_micros() as f64 / 1000.0,
        }
    }
}

/// Carries out one state that stands alone, for an execution function.
pub(crate) fn run_alone(host: &Host, state: State) -> Result<Outcome> {
    struct NoServer;
    impl Session for NoServer {
        fn fetch(&mut self, _: Digest, _: &mut dyn Write) -> Result<()> {
            bail!("a function cannot use files of the state tree; use a state")
        }

        fn render(&mut self, _: usize) -> Result<Content> {
            bail!("a function cannot use templates; use a state")
        }

        fn report(&mut self, _: StateResult) {}
    }
    let run = StateRun { states: vec![state], test: false, full: false, keep: false };
    perform(&mut Context::new(host, &mut NoServer, false), &run, &run.states[0], false)
}

fn perform(context: &mut Context<'_>, run: &StateRun, state: &State, triggered: bool) -> Result<Outcome> {
    if let Some(fault) = &state.fault {
        bail!("{fault}");
    }
    let (Some(signature), Some(inspect)) = (StateSignature::find(&state.function), states::find(&state.function))
    else {
        bail!("this agent has no state function `{}`; {}", state.function, crate::too_old());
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
    let outcome = match inspect(context, &task) {
        Ok(finding) => carry_out(context, finding)?,
        Err(error) if error.is::<NotYet>() || (error.is::<ToolFailed>() && context.foresight.has_changes()) => {
            let comment = format!("This depends on what earlier states would do. As it is, {error:#}");
            Outcome { result: None, ..Outcome::unchanged(comment) }
        }
        Err(error) => return Err(error),
    };
    if outcome.result.is_none() {
        context.foresight.add(state);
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

fn carry_out(context: &mut Context<'_>, finding: Finding<'_>) -> Result<Outcome> {
    match finding {
        Finding::Correct(comment) => Ok(Outcome::unchanged(comment)),
        Finding::Differs { forecast, changes, .. } if context.test => {
            Ok(Outcome { result: None, comment: forecast, changes })
        }
        Finding::Differs { changes, make, .. } => make(context, changes),
    }
}
