//! A disk image or an ISO, and where it comes from.

use std::fmt;

use fleetd_shared::digest::Digest;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub url: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume: Option<String>,
    /// SHA-256 or SHA-512 of the file as it is published, in lower-case hex. For a volume, that of its name.
    pub checksum: String,
}

pub enum Source<'a> {
    Url(&'a str),
    /// A file of the revision, whose SHA-256 is the checksum.
    File,
    /// It is on the site's storage already, and fleetd never deletes it.
    Volume(&'a str),
}

impl Image {
    pub fn at_url(url: String, checksum: String) -> Self {
        Self { url: Some(url), volume: None, checksum }
    }

    pub fn of_file(sha256: String) -> Self {
        Self { url: None, volume: None, checksum: sha256 }
    }

    pub fn in_volume(volume: String) -> Self {
        Self { url: None, checksum: Digest::of(&volume).to_string(), volume: Some(volume) }
    }

    pub fn source(&self) -> Source<'_> {
        match (&self.url, &self.volume) {
            (Some(url), _) => Source::Url(url),
            (None, Some(volume)) => Source::Volume(volume),
            (None, None) => Source::File,
        }
    }

    pub fn algorithm(&self) -> &'static str {
        if self.checksum.len() == 128 { "sha512" } else { "sha256" }
    }

    /// The part of the name of each volume that fleetd makes from it.
    pub fn short_checksum(&self) -> String {
        format!("{:.16}", self.checksum)
    }

    /// Whether the volume of this name holds it.
    pub fn is_in(&self, volume: &str) -> bool {
        match self.source() {
            Source::Volume(own) => own == volume,
            Source::Url(_) | Source::File => volume.contains(&self.short_checksum()),
        }
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source() {
            Source::Url(name) | Source::Volume(name) => f.write_str(name),
            Source::File => f.write_str("a local file"),
        }
    }
}
