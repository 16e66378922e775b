//! Why a request was not carried out.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_store::StoreError;

#[derive(Debug)]
pub(crate) enum Error {
    /// The request is wrong, or names nothing.
    Invalid(String),
    /// The request is fine, but not in the fleet's present state.
    Conflict(String),
    /// The fleet directory has mistakes.
    Mistakes(Vec<Diagnostic>),
    /// The caller is not known.
    Unauthorized(&'static str),
    /// The caller is known, and may not do this.
    Forbidden(String),
    NotFound(String),
    /// Something that the answer depends on is down.
    Unavailable(String),
    Internal(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Invalid(message)
            | Self::Conflict(message)
            | Self::Forbidden(message)
            | Self::NotFound(message)
            | Self::Unavailable(message)
            | Self::Internal(message) => f.write_str(message),
            Self::Mistakes(mistakes) => {
                f.write_str(&mistakes.iter().map(Diagnostic::one_line).collect::<Vec<_>>().join("\n"))
            }
            Self::Unauthorized(advice) => f.write_str(advice),
        }
    }
}

impl std::error::Error for Error {}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unreachable(_) => Self::Unavailable(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Internal(error.to_string())
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Internal(format!("the server hit a bug: {error}"))
    }
}

impl From<Vec<Diagnostic>> for Error {
    fn from(mistakes: Vec<Diagnostic>) -> Self {
        Self::Mistakes(mistakes)
    }
}

impl From<Diagnostic> for Error {
    fn from(mistake: Diagnostic) -> Self {
        Self::Mistakes(vec![mistake])
    }
}
