//! How a command ends. 1: something failed or did not answer. 2: bad usage, bad input, or nothing matched.
//! 3: `plan --check` found differences.

use std::fmt;
use std::process::ExitCode;

use anyhow::{Error, Result};
use fleetd_daemon::api::Failure;
use fleetd_shared::diagnostic::{Diagnostic, Diagnostics};

use crate::output::{self, Format};

#[derive(Debug)]
enum Marked {
    BadInput(String),
    /// The command has already said what went wrong.
    Shown(u8),
}

impl fmt::Display for Marked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BadInput(message) => f.write_str(message),
            Self::Shown(_) => f.write_str("it failed"),
        }
    }
}

impl std::error::Error for Marked {}

pub fn bad_input(message: impl Into<String>) -> Error {
    Marked::BadInput(message.into()).into()
}

pub fn mistakes(diagnostics: Vec<Diagnostic>) -> Error {
    Diagnostics(diagnostics).into()
}

/// For a command that has shown its results, some of which may be failures.
pub fn unless(succeeded: bool) -> Result<()> {
    if succeeded { Ok(()) } else { Err(Marked::Shown(1).into()) }
}

pub fn differences() -> Error {
    Marked::Shown(3).into()
}

pub fn shown_bad_input() -> Error {
    Marked::Shown(2).into()
}

/// Whether the command has printed its result, and this only carries the exit code.
pub fn is_shown(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(Marked::Shown(_)))
}

pub fn report(format: Format, outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let diagnostics =
        match (error.downcast_ref::<Diagnostics>(), error.downcast_ref::<Diagnostic>(), error.downcast_ref()) {
            (.., Some(Marked::Shown(code))) => return ExitCode::from(*code),
            (Some(Diagnostics(several)), ..) => several.clone(),
            (_, Some(one), _) => vec![one.clone()],
            (.., marked) => {
                output::progress(&format!("error: {error:#}"));
                return ExitCode::from(if marked.is_some() { 2 } else { 1 });
            }
        };
    output::diagnostics(&diagnostics);
    if format == Format::Json {
        output::json(&Failure { error: "there are mistakes, and nothing was changed".into(), diagnostics });
    }
    ExitCode::from(2)
}
