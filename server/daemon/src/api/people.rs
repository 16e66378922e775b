//! What the API says about people, who sign in through an OpenID Connect provider.

use fleetd_shared::digest::Digest;
use fleetd_shared::secret::Secret;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, Role, Scope, Time};

/// The console's page that sends a browser to the provider.
pub const SIGN_IN_PAGE: &str = "/sign-in/provider";
/// How the secret of a sign-in starts, which tells it from a token long after the server has forgotten it.
pub const SIGN_IN_PREFIX: &str = "signin-";

pub fn is_sign_in(secret: &Secret) -> bool {
    secret.expose().trim().starts_with(SIGN_IN_PREFIX)
}

/// How the codes of one console start. `fleetd login` checks it, so that it hands no server the code for another.
pub fn code_prefix(console_url: &str) -> String {
    format!("{:.16}", Digest::of(console_url))
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ProviderInfo {
    /// The provider's host.
    pub name: String,
    /// Where people sign in, like `https://fleet.example:7451`.
    pub console_url: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SignInRequest {
    /// What the browser was given.
    pub code: Secret,
    /// The secret whose SHA-256 digest was the `challenge` in the browser's link.
    pub verifier: Secret,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SignedIn {
    /// It is sent as a token is.
    pub secret: Secret,
    pub caller: Caller,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SignInPlace {
    Console,
    Cli,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SignInInfo {
    pub id: String,
    pub name: String,
    /// What the person's groups give now. `None` is no access.
    pub role: Option<Role>,
    pub scope: Option<Scope>,
    pub place: SignInPlace,
    /// Where it began, like `console 192.0.2.7`.
    pub via: String,
    #[schemars(with = "Time")]
    pub created: Timestamp,
    #[schemars(with = "Time")]
    pub expires: Timestamp,
}
