//! Text that must not reach a log by accident.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::digest::{self, Digest};

/// A token or a password. It has no `Display` and no `==`: compare digests, or `expose` it where it is used.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn generate() -> Self {
        Self(digest::hex(&digest::random::<24>()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// What is stored in place of a random token. White space from pasting does not count.
    pub fn digest(&self) -> Digest {
        Digest::of(self.0.trim())
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
