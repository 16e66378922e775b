//! A sign-in that has begun. All of it is in the browser's cookie, so strangers can fill nothing on the server, and any
//! server can finish it. The state, the nonce and the PKCE verifier are digests of that cookie.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use fleetd_shared::digest::Digest;
use fleetd_shared::limits;
use fleetd_shared::secret::Secret;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// How far the server that began it may be ahead of this one.
const CLOCK_DIFFERENCE: Duration = Duration::from_secs(60);

/// What follows once the provider has said who it is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Purpose {
    /// With the page that was asked for.
    Console(String),
    /// For the `fleetd login` that knows the secret behind `challenge`, and perhaps listens on `port`.
    Cli { challenge: Digest, port: Option<u16> },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Attempt {
    random: Secret,
    expires: Timestamp,
    pub purpose: Purpose,
}

impl Attempt {
    pub fn begin(purpose: Purpose, now: Timestamp) -> Self {
        Self { random: Secret::generate(), expires: now + limits::SIGN_IN_TIME, purpose }
    }

    /// `state` is what the provider has sent back.
    pub fn resume(cookie: Option<&Secret>, state: &str, now: Timestamp) -> Result<Self> {
        let json = cookie.and_then(|cookie| BASE64_URL_SAFE_NO_PAD.decode(cookie.expose()).ok());
        let attempt = json.and_then(|json| serde_json::from_slice::<Self>(&json).ok());
        let Some(attempt) = attempt.filter(|attempt| state.parse::<Digest>().ok() == Some(attempt.state())) else {
            return Err(Error::forbidden("this browser has no such sign-in under way", "sign in again"));
        };
        if attempt.expires <= now || attempt.expires > now + limits::SIGN_IN_TIME + CLOCK_DIFFERENCE {
            return Err(Error::forbidden("that sign-in took too long", "sign in again"));
        }
        Ok(attempt)
    }

    pub fn cookie(&self) -> Secret {
        Secret::new(BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(self).to_string()))
    }

    pub(super) fn state(&self) -> Digest {
        self.derive("state")
    }

    pub(super) fn nonce(&self) -> String {
        self.derive("nonce").to_string()
    }

    pub(super) fn verifier(&self) -> String {
        self.derive("verifier").to_string()
    }

    /// From then on no server resumes it, so nothing need remember that it was used.
    pub(super) fn is_over_at(&self) -> Timestamp {
        self.expires + CLOCK_DIFFERENCE
    }

    fn derive(&self, what: &str) -> Digest {
        Digest::of(format!("{what} {}", self.cookie().expose()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_resumes_only_in_time_and_with_its_own_unchanged_cookie() {
        let (now, purpose) = (Timestamp::now(), Purpose::Console("/jobs".into()));
        let attempt = Attempt::begin(purpose.clone(), now);
        let state = attempt.state().to_string();
        let resume = |cookie: Option<Secret>, time| Attempt::resume(cookie.as_ref(), &state, time).ok();
        assert_eq!(resume(Some(attempt.cookie()), now).unwrap().verifier(), attempt.verifier());
        assert!(resume(Some(attempt.cookie()), now + limits::SIGN_IN_TIME).is_none());
        assert!(resume(Some(attempt.cookie()), now - limits::SIGN_IN_TIME).is_none());
        assert!(resume(None, now).is_none());
        assert!(resume(Some(Attempt::begin(purpose, now).cookie()), now).is_none());
        let changed = Attempt { purpose: Purpose::Cli { challenge: Digest::of(""), port: None }, ..attempt };
        assert!(resume(Some(changed.cookie()), now).is_none());
    }
}
