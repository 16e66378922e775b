//! Where the database is.

use std::fmt;
use std::str::FromStr;

use fleetd_shared::diagnostic::Problem;
use sqlx::postgres::PgConnectOptions;

/// It shows without its password.
#[derive(Clone)]
pub struct DatabaseUrl(pub(super) Box<PgConnectOptions>);

impl FromStr for DatabaseUrl {
    type Err = Problem;

    /// The error does not quote the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Problem> {
        const FORM: &str = "write it like postgres://fleetd@db.example/fleetd?sslmode=verify-full";
        let text = text.trim();
        if !text.starts_with("postgres://") && !text.starts_with("postgresql://") {
            return Err(Problem::new("the store is not a PostgreSQL URL").next(FORM));
        }
        text.parse()
            .map(|options| Self(Box::new(options)))
            .map_err(|_| Problem::new("the store's URL is not valid").next(FORM))
    }
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (options, user) = (&self.0, self.0.get_username());
        let host = options.get_socket().map_or(options.get_host().into(), |folder| folder.to_string_lossy());
        write!(f, "postgres://{user}@{host}:{}/{}", options.get_port(), options.get_database().unwrap_or(user))
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
