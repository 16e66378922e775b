//! The hash functions that users name. What fleetd itself relies on is SHA-256 alone, in [`crate::digest`].

use std::io::{self, Write};
use std::str::FromStr;

use md5::Digest as _;
use ring::digest::{self, Context};

use crate::diagnostic::Problem;
use crate::text::did_you_mean;

/// A hash function that users can name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Algorithm {
    Md5,
    Sha1,
    Sha256,
    Sha384,
    Sha512,
}

/// Each with its name and its number of hex digits.
const ALGORITHMS: [(Algorithm, &str, usize); 5] = [
    (Algorithm::Md5, "md5", 32),
    (Algorithm::Sha1, "sha1", 40),
    (Algorithm::Sha256, "sha256", 64),
    (Algorithm::Sha384, "sha384", 96),
    (Algorithm::Sha512, "sha512", 128),
];

impl FromStr for Algorithm {
    type Err = Problem;

    fn from_str(name: &str) -> Result<Self, Problem> {
        let found = ALGORITHMS.iter().find(|(_, known, _)| name.eq_ignore_ascii_case(known));
        found.map(|(algorithm, ..)| *algorithm).ok_or_else(|| {
            Problem::new(format!("`{name}` is not a hash function"))
                .next(did_you_mean(name, ALGORITHMS.map(|(_, name, _)| name)))
        })
    }
}

impl Algorithm {
    pub fn with_hex_digits(count: usize) -> Option<Self> {
        ALGORITHMS.iter().find(|(.., digits)| *digits == count).map(|(algorithm, ..)| *algorithm)
    }

    pub fn start(self) -> Hashing {
        Hashing(match self {
            Self::Md5 => State::Md5(md5::Md5::new()),
            Self::Sha1 => State::Sha(Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY)),
            Self::Sha256 => State::Sha(Context::new(&digest::SHA256)),
            Self::Sha384 => State::Sha(Context::new(&digest::SHA384)),
            Self::Sha512 => State::Sha(Context::new(&digest::SHA512)),
        })
    }

    pub fn of(self, bytes: &[u8]) -> Vec<u8> {
        let mut hashing = self.start();
        hashing.update(bytes);
        hashing.finish()
    }
}

/// A hash that is being worked out.
pub struct Hashing(State);

enum State {
    Md5(md5::Md5),
    Sha(Context),
}

impl Hashing {
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            State::Md5(state) => state.update(bytes),
            State::Sha(state) => state.update(bytes),
        }
    }

    pub fn finish(self) -> Vec<u8> {
        match self.0 {
            State::Md5(state) => state.finalize().to_vec(),
            State::Sha(state) => state.finish().as_ref().to_vec(),
        }
    }
}

impl Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
