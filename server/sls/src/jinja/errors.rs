//! Turns minijinja's errors into diagnostics.

use std::cell::RefCell;
use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Problem, Source, Topic};
use fleetd_shared::slips;
use fleetd_shared::state::Call;
use fleetd_shared::text::{abridge, closest};
use fleetd_shared::{limits, sync};
use minijinja::{Error, ErrorKind, Value};

use super::scope::Scope;
use crate::Stop;

/// A template's own mistake.
pub(super) fn fail(problem: impl Into<Problem>) -> Error {
    let problem = problem.into();
    Error::new(ErrorKind::InvalidOperation, problem.cause.clone()).with_source(problem)
}

/// The cause and the next step that [`fail`] was given. minijinja's own errors have only a cause.
pub(super) fn problem_of(error: &Error) -> Problem {
    let cause = match error.detail() {
        Some(detail) if !detail.is_empty() => detail.to_owned(),
        _ => error.kind().to_string(),
    };
    let given = std::error::Error::source(error).and_then(|source| source.downcast_ref::<Problem>());
    Problem { cause, next_step: given.and_then(|problem| problem.next_step.clone()) }
}

pub(super) fn defined(value: &Value) -> Result<&Value, Error> {
    if value.is_undefined() {
        Err(value.get_attr("").err().unwrap_or_else(|| ErrorKind::UndefinedError.into()))
    } else {
        Ok(value)
    }
}

/// Carries on with the end of a render that a template started.
pub(super) fn pass_on(stop: Stop) -> Error {
    match stop {
        Stop::Ask(call, _) => ask(*call),
        Stop::Failed(mistakes) => mistakes.into_iter().next().map_or_else(|| fail(""), raise),
    }
}

/// Carries a diagnostic that already has its place.
pub(super) fn raise(diagnostic: Diagnostic) -> Error {
    fail("").with_source(diagnostic)
}

/// Stops the render until the machine has answered.
pub(super) fn ask(call: Call) -> Error {
    fail("").with_source(Question(call))
}

#[derive(Debug)]
struct Question(Call);

impl std::fmt::Display for Question {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.function)
    }
}

impl std::error::Error for Question {}

thread_local! {
    /// The last key that a dict lacked, and that dict. An undefined value does not remember where it came from.
    static MISSING: RefCell<Option<(Value, Value)>> = const { RefCell::new(None) };
}

pub(super) fn note_missing(key: &Value, dict: Value) {
    MISSING.set(Some((key.clone(), dict)));
}

pub(super) fn explain(error: &Error, scope: &Scope, outermost: &Arc<Source>) -> Stop {
    let causes: Vec<_> = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).collect();
    let innermost =
        causes.iter().filter_map(|cause| cause.downcast_ref::<Error>()).rfind(|error| error.line().is_some());
    let innermost = innermost.unwrap_or(error);
    let templates = &scope.compilation.templates;
    let source = |name: &str| templates.source(name).unwrap_or_else(|_| outermost.clone());
    let at = source(innermost.name().unwrap_or_default()).line(innermost.line().unwrap_or(1));
    if let Some(Question(call)) = causes.iter().find_map(|cause| cause.downcast_ref()) {
        return Stop::Ask(Box::new(call.clone()), at);
    }

    let raised = causes.iter().find_map(|cause| cause.downcast_ref::<Diagnostic>()).cloned();
    let slip = || slips::in_expression(&at).filter(|_| innermost.detail() == Some("unexpected character"));
    let mut diagnostic = match raised.or_else(slip) {
        Some(diagnostic) => diagnostic,
        None => {
            let (message, hint) = describe(innermost, scope, &at.place().excerpt);
            let topic = (innermost.kind() == ErrorKind::UndefinedError).then_some(Topic::Undefined);
            Diagnostic { topic, ..Diagnostic::error(message).hint(hint) }
        }
    };
    diagnostic.place = diagnostic.place.or_else(|| Some(Box::new(at.place())));
    let chain = sync::lock(&scope.imports).chain();
    diagnostic
        .notes
        .extend(chain.iter().take(8).map(|(file, line)| format!("imported at {}:{line}", source(file).name)));
    diagnostic.into()
}

/// The cause and the next step.
fn describe(error: &Error, scope: &Scope, line: &str) -> (String, String) {
    let detail = error.detail().unwrap_or_default();
    let unknown = |what: &str, known: Vec<&str>| {
        let name = detail.split(' ').nth(1).unwrap_or(detail);
        let hint = closest(name, known).map(|near| format!("did you mean `{near}`?"));
        (
            format!("there is no {what} `{name}`"),
            hint.unwrap_or_else(|| "docs/salt.md lists what templates can use".into()),
        )
    };
    match error.kind() {
        ErrorKind::UndefinedError => undefined(detail, scope, line),
        ErrorKind::SyntaxError => {
            (format!("invalid Jinja: {detail}"), "check the brackets and quotes, and that each block is closed".into())
        }
        ErrorKind::OutOfFuel => (
            format!("the template is past the limit of {} steps", limits::TEMPLATE_STEPS),
            "look for a runaway loop or a giant value".into(),
        ),
        ErrorKind::TemplateNotFound => (detail.into(), super::imports::missing_file_hint(scope)),
        ErrorKind::UnknownFilter => unknown("filter", super::filters::names()),
        ErrorKind::UnknownTest => unknown("test", super::filters::predicates::names()),
        ErrorKind::UnknownFunction => {
            let name = detail.split(' ').next().unwrap_or(detail);
            let hint = closest(name, super::vocabulary().globals).map(|near| format!("did you mean `{near}`?"));
            (
                format!("there is no function or macro `{name}`"),
                hint.unwrap_or_else(|| "define or import it first".into()),
            )
        }
        _ => {
            let Problem { cause, next_step } = problem_of(error);
            (cause, next_step.unwrap_or_else(|| "check the values that this line uses".into()))
        }
    }
}

fn undefined(detail: &str, scope: &Scope, line: &str) -> (String, String) {
    const DEFAULT: &str = "set it, or give a default with `| default(…)` or `.get('key', …)`";
    let plain = detail.replace("__own(", "(");
    let message =
        if plain.is_empty() { "a value on this line is undefined".into() } else { abridge(&plain, 200).into_owned() };
    let missing =
        MISSING.take().filter(|(key, _)| line.contains(&key.to_string()) || detail.contains(&key.to_string()));
    let near = match missing {
        Some((key, dict)) => {
            closest(&key.to_string(), dict.try_iter().into_iter().flatten().map(|key| key.to_string()))
        }
        None => detail.split('`').nth(1).and_then(|name| closest(name, scope.names())).map(String::from),
    };
    (message, near.map_or(DEFAULT.into(), |near| format!("did you mean `{near}`?")))
}
