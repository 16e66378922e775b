//! Turns minijinja's errors into diagnostics.

use std::cell::RefCell;
use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::limits;
use fleetd_shared::state::Call;
use fleetd_shared::text::{abridge, closest};
use minijinja::{Error, ErrorKind, Value};

use super::scope::Scope;
use crate::Stop;

/// A template's own mistake. The message is `cause` or `cause; next step`.
pub(super) fn fail(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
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

/// `inline` is the template, if it is not a file.
pub(super) fn explain(error: &Error, scope: &Scope, inline: Option<&Arc<Source>>) -> Stop {
    let causes: Vec<_> = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).collect();
    if let Some(Question(call)) = causes.iter().find_map(|cause| cause.downcast_ref()) {
        return Stop::Ask(Box::new(call.clone()));
    }
    let innermost =
        causes.iter().filter_map(|cause| cause.downcast_ref::<Error>()).rfind(|error| error.line().is_some());
    let innermost = innermost.unwrap_or(error);
    let templates = &scope.session.templates;
    let source = |name: &str| {
        templates.contains(name).then(|| templates.source(name).ok()).flatten().or_else(|| inline.cloned())
    };
    let at = innermost.name().and_then(source).map(|source| source.line(innermost.line().unwrap_or(1)));

    let mut diagnostic = match causes.iter().find_map(|cause| cause.downcast_ref::<Diagnostic>()) {
        Some(diagnostic) => diagnostic.clone(),
        None => {
            let line = at.as_ref().map(|at| at.place().excerpt).unwrap_or_default();
            let (message, hint) = describe(innermost, scope, &line);
            Diagnostic::error(message).hint(hint)
        }
    };
    diagnostic.place = diagnostic.place.or_else(|| at.map(|at| Box::new(at.place())));
    for (file, line) in scope.import_chain().into_iter().take(8) {
        diagnostic.notes.extend(source(&file).map(|source| format!("imported at {}:{line}", source.name)));
    }
    diagnostic.into()
}

/// The cause and the next step.
fn describe(error: &Error, scope: &Scope, line: &str) -> (String, String) {
    let detail = error.detail().unwrap_or_default();
    let environment = scope.session.templates.environment();
    let unknown = |what: &str, known: Vec<String>| {
        let name = detail.split(' ').nth(1).unwrap_or(detail);
        let hint = closest(name, known).map(|near| format!("did you mean `{near}`?"));
        (
            format!("there is no {what} `{name}`"),
            hint.unwrap_or_else(|| "docs/states.md lists what templates can use".into()),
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
        ErrorKind::TemplateNotFound => (detail.into(), super::scope::missing_file_hint(scope)),
        ErrorKind::UnknownFilter => unknown("filter", super::filters::names()),
        ErrorKind::UnknownTest => unknown("test", Vec::new()),
        ErrorKind::UnknownFunction => {
            let name = detail.split(' ').next().unwrap_or(detail);
            let known = environment.globals().map(|(name, _)| name).filter(|name| !name.starts_with("__"));
            let hint = closest(name, known).map(|near| format!("did you mean `{near}`?"));
            (
                format!("there is no function or macro `{name}`"),
                hint.unwrap_or_else(|| "define or import it first".into()),
            )
        }
        kind => match detail.split_once("; ") {
            Some((cause, next_step)) => (cause.into(), next_step.into()),
            None if detail.is_empty() => (kind.to_string(), "check the values that this line uses".into()),
            None => (detail.into(), "check the values that this line uses".into()),
        },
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
