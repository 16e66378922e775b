//! `secrets.yaml`: values encrypted with age to the server and to the operators that it lists.

// age prefers post-quantum keys, but cannot mix them in one file with the X25519 keys that operators have.
#![allow(deprecated)]

mod vault;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use age::armor::{ArmoredWriter, Format};
use age::secrecy::ExposeSecret;
use age::x25519::{Identity, Recipient};
use anyhow::{Context, Result, anyhow};
use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::secret::Secret;
use fleetd_shared::{fs, limits, yaml};

pub use self::vault::Vault;
pub(crate) use self::vault::{CUT_MARK, KeptSecrets, mask_cut_words};

pub const SECRETS_FILE: &str = "secrets.yaml";
/// The comment after a recipient that is a server's key.
pub const SERVER_COMMENT: &str = "# the server";

/// Age identities, in the format of `age-keygen`. The first is the current one, and any of them may open a secret.
pub struct SecretsKey(Vec<Identity>);

impl SecretsKey {
    pub fn generate() -> Self {
        Self(vec![Identity::generate()])
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let identities: Vec<Identity> = text.lines().filter_map(|line| line.trim().parse().ok()).collect();
        (!identities.is_empty()).then_some(Self(identities))
    }

    pub fn load(path: &Path) -> Result<Self> {
        let bytes = fs::read_limited(path, limits::TEXT)?;
        let key = fleetd_shared::text::decode(&bytes).ok().and_then(|text| Self::parse(&text));
        key.with_context(|| format!("{} holds no age identity, which starts with AGE-SECRET-KEY-1", path.display()))
    }

    /// The current identity, as a line of a file.
    pub fn text(&self) -> Secret {
        Secret::new(format!("{}\n", self.0[0].to_string().expose_secret()))
    }

    pub fn recipient(&self) -> String {
        self.0[0].to_public().to_string()
    }

    /// The current one first.
    pub(crate) fn recipients(&self) -> Vec<String> {
        self.0.iter().map(|identity| identity.to_public().to_string()).collect()
    }

    pub(crate) fn former_recipients(&self) -> Vec<String> {
        self.recipients().split_off(1)
    }

    pub(crate) fn identities(&self) -> impl Iterator<Item = &dyn age::Identity> {
        self.0.iter().map(|identity| identity as &dyn age::Identity)
    }

    /// Whether the file has a secret that only a former identity opens.
    pub(crate) fn needs_former(&self, file: &SecretsFile) -> bool {
        file.sealed
            .values()
            .any(|sealed| age::decrypt(&self.0[0], sealed.as_bytes()).is_err() && self.open(sealed).is_ok())
    }

    pub fn open(&self, sealed: &str) -> Result<Secret, String> {
        let mut attempts = self.0.iter().map(|identity| age::decrypt(identity, sealed.as_bytes()));
        let opened = attempts.find(|attempt| !matches!(attempt, Err(age::DecryptError::NoMatchingKeys)));
        match opened.unwrap_or(Err(age::DecryptError::NoMatchingKeys)) {
            Ok(bytes) => String::from_utf8(bytes).map(Secret::new).map_err(|_| "it is not text".into()),
            Err(age::DecryptError::NoMatchingKeys) => Err("it is not encrypted to the key in use".into()),
            Err(error) => Err(format!("it is damaged ({error})")),
        }
    }
}

pub fn seal(secret: &Secret, recipients: &[String]) -> Result<String> {
    let recipients: Vec<Recipient> = recipients
        .iter()
        .map(|text| text.parse().map_err(|error| anyhow!("{text}: {error}")))
        .collect::<Result<_>>()?;
    let encryptor =
        age::Encryptor::with_recipients(recipients.iter().map(|recipient| recipient as &dyn age::Recipient))?;
    let mut writer = encryptor.wrap_output(ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor)?)?;
    writer.write_all(secret.expose().as_bytes())?;
    Ok(String::from_utf8(writer.finish()?.finish()?)?)
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SecretsFile {
    pub recipients: Vec<String>,
    /// Those of them that are marked as a server's.
    pub servers: BTreeSet<String>,
    /// Armored age files, by name.
    pub sealed: BTreeMap<String, String>,
}

impl SecretsFile {
    pub fn parse(source: &Arc<Source>) -> Result<Self, Diagnostic> {
        let document = yaml::parse(source)?;
        let fields = document.fields(&["recipients", "secrets"])?;
        let recipient = |node: &yaml::Node| {
            node.parse_as::<Recipient>("an age recipient", "age1…, as `age-keygen` prints").map(|key| key.to_string())
        };
        let recipients = fields.list("recipients", recipient)?;
        let marked: Vec<&str> = source.text.lines().filter(|line| line.contains(SERVER_COMMENT)).collect();
        let servers = recipients.iter().filter(|key| marked.iter().any(|line| line.contains(*key))).cloned().collect();
        let mut file = Self { recipients, servers, sealed: BTreeMap::new() };
        for (name, value) in fields.entries("secrets")? {
            let name = name.string()?;
            let Some(sealed) = value.as_text().map(str::trim).filter(|text| text.starts_with("-----BEGIN AGE")) else {
                // No excerpt: the line may hold the secret in the clear.
                let message = format!("{}: the secret `{name}` is not encrypted", value.at);
                return Err(Diagnostic::error(message).hint(format!("remove it, and run `fleetd secret set {name}`")));
            };
            // Editors and pasting add white space, which age would take for damage.
            let lines = sealed.lines().map(str::trim).filter(|line| !line.is_empty());
            file.sealed.insert(name, lines.flat_map(|line| [line, "\n"]).collect());
        }
        Ok(file)
    }

    /// The keys that outlast the server, because people hold them. `own` are the recipients of the server that asks.
    pub fn operators(&self, own: &[String]) -> BTreeSet<String> {
        self.recipients.iter().filter(|key| !self.servers.contains(*key) && !own.contains(key)).cloned().collect()
    }

    pub(crate) fn lack_of_operators(&self, own: &[String]) -> Option<Diagnostic> {
        let lack =
            Diagnostic::error(format!("only a server can open {SECRETS_FILE}, so its secrets would be lost with it"));
        let next_step = "as an admin, run `fleetd secret rekey`, which adds a key of your own";
        (!self.sealed.is_empty() && self.operators(own).is_empty()).then(|| lack.hint(next_step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn white_space_around_a_secrets_lines_is_no_damage() {
        let key = SecretsKey::generate();
        let sealed = seal(&Secret::new("hunter2"), &[key.recipient()]).unwrap();
        for ending in ["  \n", "\t\n", "\u{a0}\n", "\n\n"] {
            let lines: String = sealed.lines().flat_map(|line| ["    ", line, ending]).collect();
            let file = SecretsFile::parse(&Source::new("a", format!("secrets:\n  a: |\n{lines}"))).unwrap();
            assert_eq!(key.open(&file.sealed["a"]).unwrap().expose(), "hunter2", "{ending:?}");
        }
    }

    #[test]
    fn fuzzing_secrets_files() {
        let key = SecretsKey::generate();
        let sealed = seal(&Secret::new("hunter2"), &[key.recipient()]).unwrap();
        let sample = format!("recipients: [{}]\nsecrets:\n  a: {sealed:?}\n", key.recipient());
        fleetd_fuzz::texts(&[&sample], |text| {
            SecretsFile::parse(&Source::new("a", text))
                .is_ok_and(|file| file.sealed.values().all(|it| key.open(it).is_ok()))
        });
    }
}
