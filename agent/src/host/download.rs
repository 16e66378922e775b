//! Downloads over HTTP and HTTPS, and the checksums that vouch for them.

use std::io::{self, Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fleetd_shared::digest::{Digest, hex};
use fleetd_shared::hashing::{Algorithm, Hashing};
use fleetd_shared::{limits, tls};

const STALL_TIME: Duration = Duration::from_secs(60);

pub(crate) fn is_url(source: &str) -> bool {
    source.starts_with("http://") || source.starts_with("https://")
}

/// A URL without the credentials or query that may be in it.
pub(crate) fn shown(url: &str) -> String {
    let parsed = reqwest::Url::parse(url).ok();
    parsed.map_or_else(|| "the URL".into(), |url| format!("{}{}", url.origin().ascii_serialization(), url.path()))
}

pub(crate) fn get(url: &str, out: &mut dyn Write, limit: usize) -> Result<()> {
    let transfer = async {
        let mut response =
            client(url)?.get(url).send().await.and_then(reqwest::Response::error_for_status).map_err(plain)?;
        let mut size = 0;
        while let Some(piece) = response.chunk().await.map_err(plain)? {
            if let Some(reason) = crate::job::interruption() {
                bail!(reason);
            }
            size += piece.len();
            ensure!(size <= limit, "it is over the limit of {}", limits::bytes(limit));
            out.write_all(&piece)?;
        }
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(transfer).with_context(|| format!("cannot download {}", shown(url)))
}

fn plain(error: reqwest::Error) -> anyhow::Error {
    error.without_url().into()
}

fn client(url: &str) -> Result<reqwest::Client> {
    tls::install_provider();
    let builder = || {
        reqwest::Client::builder().connect_timeout(STALL_TIME).read_timeout(STALL_TIME).timeout(limits::COMMAND_TIME)
    };
    match builder().build() {
        Ok(client) => Ok(client),
        // Building fails on a machine with no CA bundle, which plain HTTP does not need.
        Err(_) if url.starts_with("http://") => Ok(builder().tls_certs_only([]).build()?),
        Err(error) => Err(anyhow!(error).context("no trusted certificates were found; install ca-certificates")),
    }
}

#[derive(Clone)]
pub(crate) struct Checksum {
    algorithm: Algorithm,
    pub hex: String,
}

impl From<Digest> for Checksum {
    fn from(digest: Digest) -> Self {
        Self { algorithm: Algorithm::Sha256, hex: digest.to_string() }
    }
}

impl Checksum {
    /// Reads what `sha256sum` and its kin print. A list of one line need not name the file.
    pub fn in_list(list: &str, file: &str) -> Option<Self> {
        let lines: Vec<Vec<&str>> =
            list.trim().lines().map(|line| line.split([' ', '\t', '*', '(', ')', '/', '=']).collect()).collect();
        let line = lines.iter().find(|words| words.contains(&file) || lines.len() == 1)?;
        line.iter().find_map(|word| Self::parse(word).ok())
    }

    pub fn parse(hex: &str) -> Result<Self> {
        ensure!(hex.chars().all(|c| c.is_ascii_hexdigit()), "`source_hash` must be like sha256=HEX, or a URL");
        let algorithm = Algorithm::with_hex_digits(hex.len()).with_context(|| {
            format!("`source_hash` has {} digits, which fits no hash function; use SHA-256", hex.len())
        })?;
        Ok(Self { algorithm, hex: hex.to_ascii_lowercase() })
    }

    pub fn matches(&self, mut content: impl Read) -> io::Result<bool> {
        let mut sink = io::sink();
        let mut checking = self.checking(&mut sink);
        io::copy(&mut content, &mut checking)?;
        Ok(checking.finish().is_ok())
    }

    pub fn checking<'a>(&'a self, out: &'a mut dyn Write) -> Checking<'a> {
        Checking { expected: &self.hex, context: self.algorithm.start(), out }
    }
}

/// Hashes what passes through it.
pub(crate) struct Checking<'a> {
    expected: &'a str,
    context: Hashing,
    out: &'a mut dyn Write,
}

impl Checking<'_> {
    pub fn finish(self) -> Result<()> {
        let actual = hex(&self.context.finish());
        ensure!(actual == self.expected, "the source's checksum is {actual}, not the expected {}", self.expected);
        Ok(())
    }
}

impl Write for Checking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.context.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
