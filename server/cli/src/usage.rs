//! Next steps for the command lines that people try first, which clap would only refuse.

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// The word that was not understood, and what to do.
const HINTS: &[(&[&str], &str)] = &[
    (&["key", "keys", "accept"], "keys have a program of their own: `fleetd-key list`, `fleetd-key accept ID`"),
    (&["list", "ls", "ps"], "`fleetd status` lists the machines"),
    (&["destroy", "delete", "rm"], "`fleetd destroy TARGET` destroys VMs"),
    (&["validate", "lint"], "`fleetd check` finds mistakes in the fleet directory"),
    (&["--dry-run", "--test"], "`fleetd plan` is the dry run of `apply`, and `test=True` that of `call`"),
    (&["--auto-approve"], "-y answers the question"),
];

pub fn with_hint(mut error: clap::Error) -> clap::Error {
    let word = match (error.kind(), error.get(ContextKind::InvalidSubcommand).or(error.get(ContextKind::InvalidArg))) {
        (ErrorKind::InvalidSubcommand | ErrorKind::UnknownArgument, Some(word)) => word.to_string(),
        _ => return error,
    };
    let usage = error.get(ContextKind::Usage).map(ToString::to_string).unwrap_or_default();
    let is_extra = error.kind() == ErrorKind::UnknownArgument && !word.starts_with('-');
    let hint = match HINTS.iter().find(|(words, _)| words.contains(&word.as_str())) {
        _ if is_extra && usage.contains("fleetd run ") => "the command goes after `--`: fleetd run TARGET -- COMMAND",
        _ if is_extra && usage.contains("TARGET") => {
            "a target is one word; name several machines as L@a,b, and quote a *"
        }
        Some((_, hint)) if !is_extra => hint,
        _ => return error,
    };
    error.remove(ContextKind::SuggestedSubcommand);
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![hint.into()]));
    error
}
