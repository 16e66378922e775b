//! `secrets.yaml`: values encrypted with age to the server and to the operators that it lists.

// age prefers post-quantum keys, but cannot mix them in one file with the X25519 keys that operators have.
#![allow(deprecated)]

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use age::armor::{ArmoredWriter, Format};
use age::secrecy::ExposeSecret;
use age::x25519::{Identity, Recipient};
use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::diagnostic::{Diagnostic, Problem, Source};
use fleetd_shared::secret::Secret;
use fleetd_shared::text::closest;
use fleetd_shared::{fs, limits, yaml};
use serde_json::Value;

pub const SECRETS_FILE: &str = "secrets.yaml";
const MASK: &str = "<secret>";
/// Anything shorter would match all over innocent text.
const SHORTEST_MASKED: usize = 4;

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

    pub(crate) fn former_recipients(&self) -> Vec<String> {
        self.0[1..].iter().map(|identity| identity.to_public().to_string()).collect()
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
        let mut file = Self { recipients: fields.list("recipients", recipient)?, sealed: BTreeMap::new() };
        for (name, value) in fields.entries("secrets")? {
            let name = name.string()?;
            let Some(sealed) = value.as_text().map(str::trim).filter(|text| text.starts_with("-----BEGIN AGE")) else {
                // No excerpt: the line may hold the secret in the clear.
                let message = format!("{}: the secret `{name}` is not encrypted", value.at);
                return Err(Diagnostic::error(message).hint(format!("remove it, and run `fleetd secret set {name}`")));
            };
            file.sealed.insert(name, format!("{sealed}\n"));
        }
        Ok(file)
    }
}

/// The secrets of one revision, opened.
#[derive(Default)]
pub struct Vault {
    secrets: BTreeMap<String, Result<Secret, String>>,
    /// The names of the sites' credentials, which no machine is given.
    credentials: BTreeSet<String>,
    /// Longest first.
    masked: Vec<String>,
    /// Those of them that are masked only whole. An operator could otherwise find each next character by echoing guesses.
    guarded: BTreeSet<String>,
}

impl Vault {
    /// Without a key, each secret is a placeholder.
    pub fn open(file: &SecretsFile, key: Option<&SecretsKey>, credentials: BTreeSet<String>) -> Self {
        let open = |name: &str, sealed: &str| {
            key.map_or_else(|| Ok(Secret::new(format!("placeholder-for-{name}"))), |key| key.open(sealed))
        };
        let secrets: BTreeMap<_, _> =
            file.sealed.iter().map(|(name, sealed)| (name.clone(), open(name, sealed))).collect();
        let opened = || {
            secrets.iter().filter(|_| key.is_some()).filter_map(|(name, secret)| Some((name, secret.as_ref().ok()?)))
        };
        let mut masked: Vec<String> = opened().flat_map(|(_, secret)| forms(secret)).collect();
        masked.sort_by(|a, b| b.len().cmp(&a.len()).then_with(|| a.cmp(b)));
        masked.dedup();
        let guarded =
            opened().filter(|(name, _)| credentials.contains(*name)).flat_map(|(_, secret)| forms(secret)).collect();
        Self { secrets, credentials, masked, guarded }
    }

    /// For the server's own use.
    pub(crate) fn credential(&self, name: &str) -> Result<Secret, Problem> {
        match self.secrets.get(name) {
            Some(Ok(secret)) => Ok(secret.clone()),
            Some(Err(why)) => Err(Problem::new(format!("the secret `{name}` cannot be opened: {why}"))
                .next("set it again or run `fleetd secret rekey`, or with --local pass --identity")),
            None => {
                let next_step = match closest(name, self.secrets.keys()) {
                    Some(near) => format!("did you mean `{near}`?"),
                    None => format!("run `fleetd secret set {name}`"),
                };
                Err(Problem::new(format!("there is no secret `{name}`")).next(next_step))
            }
        }
    }

    /// Whether this has another value for the secret than `older`, and one that machines may be given.
    pub(crate) fn replaces(&self, name: &str, older: &Self) -> bool {
        let value = |vault: &Self| Some(vault.secrets.get(name)?.as_ref().ok()?.digest());
        !self.credentials.contains(name) && value(self).is_some() && value(self) != value(older)
    }

    /// A secret through which a machine could get one of the credentials in `published`, and cannot there.
    pub(crate) fn leaks_credential_of(&self, published: &Self) -> Option<&String> {
        let value = |vault: &Self, name: &String| Some(vault.secrets.get(name)?.as_ref().ok()?.digest());
        let guarded: Vec<_> = published.credentials.iter().filter_map(|name| value(published, name)).collect();
        let is_open = |vault: &Self, name: &String| {
            !vault.credentials.contains(name) && value(vault, name).is_some_and(|value| guarded.contains(&value))
        };
        self.secrets.keys().find(|name| {
            is_open(self, name) && !(is_open(published, name) && value(self, name) == value(published, name))
        })
    }

    /// Masks only the secrets that are in a machine's own pillar. It could otherwise try guesses at the others, and
    /// see which come back masked.
    pub(crate) fn known_from(&self, pillar: &Value) -> Self {
        let pillar = pillar.to_string();
        let is_known = |form: &&String| pillar.contains(Value::from(form.as_str()).to_string().trim_matches('"'));
        Self { masked: self.masked.iter().filter(is_known).cloned().collect(), ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.masked.is_empty()
    }

    pub fn mask(&self, text: &mut String) {
        for secret in &self.masked {
            if text.contains(secret) {
                *text = text.replace(secret, MASK);
            }
            // Messages shorten long text, which may leave the start of a secret.
            if text.contains('…') && !self.guarded.contains(secret) {
                let starts = (SHORTEST_MASKED..secret.len().min(1000)).rev().filter_map(|length| secret.get(..length));
                if let Some(start) = starts.map(|start| format!("{start}…")).find(|start| text.contains(start)) {
                    *text = text.replace(&start, MASK);
                }
            }
        }
    }

    pub fn mask_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.mask(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask_value(item)),
            Value::Object(map) => self.mask_map(map),
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    pub fn mask_map(&self, map: &mut fleetd_shared::JsonMap) {
        if map.keys().any(|key| self.masked.iter().any(|secret| key.contains(secret))) {
            let masked = |(mut key, value): (String, Value)| {
                self.mask(&mut key);
                (key, value)
            };
            *map = std::mem::take(map).into_iter().map(masked).collect();
        }
        for (key, value) in map {
            match value {
                // The other side of the diff may hold the secret's previous value, which nobody here knows.
                Value::String(diff) if key == "diff" && self.masked.iter().any(|secret| diff.contains(secret)) => {
                    *diff = "<hidden, because it holds a secret>".into();
                }
                _ => self.mask_value(value),
            }
        }
    }

    pub fn mask_diagnostics(&self, diagnostics: &mut [Diagnostic]) {
        diagnostics.iter_mut().flat_map(Diagnostic::texts_mut).for_each(|text| self.mask(text));
    }
}

/// A secret may show up one line at a time, as in a diff, or escaped, as in JSON.
fn forms(secret: &Secret) -> impl Iterator<Item = String> {
    let lines = secret.expose().lines().map(str::trim);
    let forms = lines.flat_map(|line| [line.into(), Value::from(line).to_string().trim_matches('"').into()]);
    forms.filter(|form: &String| form.len() >= SHORTEST_MASKED).chain(in_base64(secret))
}

/// What a secret looks like inside base64, at each of its three alignments, without the digits that it shares with its
/// neighbours.
fn in_base64(secret: &Secret) -> impl Iterator<Item = String> {
    const SHORTEST: usize = 6;
    let aligned = |shift: usize| {
        let bytes = [&[0; 2][..shift], secret.expose().as_bytes()].concat();
        BASE64_STANDARD.encode(&bytes).get((shift * 8).div_ceil(6)..bytes.len() * 8 / 6).map(String::from)
    };
    (0..3).filter_map(aligned).filter(|digits| digits.len() >= SHORTEST)
}

impl fleetd_sls::Secrets for Vault {
    fn reveal(&self, name: &str) -> Result<Secret, Problem> {
        if self.credentials.contains(name) {
            return Err(Problem::new(format!("the secret `{name}` is a site's credential, which no machine is given"))
                .next("set another secret for this"));
        }
        self.credential(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
