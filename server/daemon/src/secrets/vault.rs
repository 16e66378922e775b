//! The secrets of one revision, opened: who gets which, and keeping them out of what is shown.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};

use fleetd_shared::diagnostic::{Diagnostic, Problem};
use fleetd_shared::digest::Digest;
use fleetd_shared::secret::Secret;
use fleetd_shared::sync::lock;
use fleetd_shared::text::closest;
use fleetd_sls::{PillarText, SHORTEST_SECRET, SecretFinder};
use serde_json::Value;

use super::{SecretsFile, SecretsKey};

const MASK: &str = "<secret>";
/// Where a message has cut a text short.
pub(crate) const CUT_MARK: char = '…';

#[derive(Default)]
pub struct Vault {
    secrets: BTreeMap<String, Result<Secret, String>>,
    /// The names of the credentials of sites and destinations, which no machine is given.
    credentials: BTreeSet<String>,
    /// Set for a revision with a scope: the only names that machines are given.
    usable: Option<BTreeSet<String>>,
    finder: SecretFinder,
    /// Masked even where a message has cut them short. These must be secrets that the reader could get anyway, who
    /// could otherwise find each next character by echoing guesses.
    masked_in_part: Vec<String>,
    kept: OnceLock<Arc<KeptSecrets>>,
}

/// Every value that a secret has in a revision that the server keeps. A machine may still hold an old one, or one that
/// was never meant for it.
#[derive(Default)]
pub(crate) struct KeptSecrets(Mutex<Arc<KeptValues>>);

#[derive(Default)]
struct KeptValues {
    by_name: Vec<(String, Secret)>,
    finder: SecretFinder,
}

impl KeptSecrets {
    pub fn replace(&self, by_name: Vec<(String, Secret)>) {
        let finder = SecretFinder::new(by_name.iter().map(|(_, secret)| secret));
        *lock(&self.0) = Arc::new(KeptValues { by_name, finder });
    }
}

impl Vault {
    /// Without a key, each secret is a placeholder.
    pub fn open(file: &SecretsFile, key: Option<&SecretsKey>, credentials: BTreeSet<String>) -> Self {
        let open = |name: &str, sealed: &str| {
            key.map_or_else(|| Ok(Secret::new(format!("placeholder-for-{name}"))), |key| key.open(sealed))
        };
        let secrets = file.sealed.iter().map(|(name, sealed)| (name.clone(), open(name, sealed))).collect();
        let mut vault = Self { secrets, credentials, ..Self::default() };
        if key.is_some() {
            vault.finder = SecretFinder::new(vault.secrets.values().flatten());
        }
        vault
    }

    /// Each secret is a placeholder that changes with its encrypted form, and so says nothing of its value.
    pub(crate) fn sealed(file: &SecretsFile, credentials: BTreeSet<String>) -> Self {
        let placeholder = |name, sealed| Ok(Secret::new(format!("secret-{name}-{:.12}", Digest::of(sealed))));
        let secrets = file.sealed.iter().map(|(name, sealed)| (name.clone(), placeholder(name, sealed))).collect();
        Self { secrets, credentials, ..Self::default() }
    }

    /// Machines get no secret but these.
    pub(crate) fn limited_to(self, usable: BTreeSet<String>) -> Self {
        Self { usable: Some(usable), ..self }
    }

    /// Masks what a machine may be given, even where a message has cut it short.
    pub(crate) fn with_starts(&self) -> Self {
        // Placeholders are shown as they are.
        let opened = self.for_machines().filter(|_| !self.is_empty());
        Self::masking_in_part(SecretFinder::new(opened.map(|(_, secret)| secret)))
    }

    fn masking_in_part(finder: SecretFinder) -> Self {
        Self { masked_in_part: finder.forms().into(), finder, ..Self::default() }
    }

    /// From now on, it masks these too.
    pub(crate) fn add_kept(&self, kept: &Arc<KeptSecrets>) {
        self.kept.get_or_init(|| kept.clone());
    }

    fn kept(&self) -> Option<Arc<KeptValues>> {
        self.kept.get().map(|kept| lock(&kept.0).clone())
    }

    fn for_machines(&self) -> impl Iterator<Item = (&String, &Secret)> {
        let allowed =
            self.secrets.iter().filter(|(name, _)| !self.credentials.contains(*name) && self.is_in_scope(name));
        allowed.filter_map(|(name, secret)| Some((name, secret.as_ref().ok()?)))
    }

    pub(crate) fn names_for_machines(&self) -> impl Iterator<Item = &String> {
        self.for_machines().map(|(name, _)| name)
    }

    fn is_in_scope(&self, name: &str) -> bool {
        self.usable.as_ref().is_none_or(|usable| usable.contains(name))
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

    /// Masks only the secrets that are in a machine's own pillar, and their other values.
    pub(crate) fn known_from(&self, pillar: &Value) -> Self {
        let (pillar, kept) = (PillarText::of(pillar), self.kept().unwrap_or_default());
        let mut known = Vec::new();
        for (name, secret) in self.for_machines() {
            let part = pillar.part_of(secret);
            // A scope may have set its own value under the name of another's secret.
            if self.usable.is_none() && part.iter().any(|part| part.digest() == secret.digest()) {
                known.extend(kept.by_name.iter().filter(|(other, _)| other == name).map(|(_, value)| value.clone()));
            }
            known.extend(part);
        }
        Self::masking_in_part(SecretFinder::new(&known))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.finder.forms().is_empty()
    }

    pub(crate) fn is_in(&self, text: &str) -> bool {
        self.finder.is_in(text) || self.kept().is_some_and(|kept| kept.finder.is_in(text))
    }

    pub fn mask(&self, text: &mut String) {
        let mut places = self.finder.find(text);
        places.extend(self.kept().iter().flat_map(|kept| kept.finder.find(text)));
        if !places.is_empty() {
            *text = with_masks(text, places);
        }
        if text.contains(CUT_MARK) {
            self.mask_starts(text);
        }
    }

    /// Messages shorten long text, which may leave the start of a secret.
    fn mask_starts(&self, text: &mut String) {
        for secret in &self.masked_in_part {
            let starts = (SHORTEST_SECRET..secret.len().min(1000)).rev().filter_map(|length| secret.get(..length));
            if let Some(start) = starts.map(|start| format!("{start}{CUT_MARK}")).find(|start| text.contains(start)) {
                *text = text.replace(&start, MASK);
            }
        }
    }

    pub fn mask_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.mask(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask_value(item)),
            Value::Object(map) => self.mask_map(map),
            // A pillar file that does not quote a secret of digits turns it into a number.
            Value::Number(number) if self.is_in(&number.to_string()) => *value = MASK.into(),
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    pub fn mask_map(&self, map: &mut fleetd_shared::JsonMap) {
        if map.keys().any(|key| self.is_in(key)) {
            let masked = |(mut key, value): (String, Value)| {
                self.mask(&mut key);
                (key, value)
            };
            *map = std::mem::take(map).into_iter().map(masked).collect();
        }
        for (key, value) in map {
            match value {
                // The other side of the diff may hold the secret's previous value, which nobody here knows.
                Value::String(diff) if key == "diff" && self.is_in(diff) => {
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

/// Masks the word before each cut, whatever it is.
pub(crate) fn mask_cut_words(text: &mut String) {
    let start_of_word = |cut: usize| text[..cut].trim_end_matches(|c: char| !c.is_whitespace()).len();
    let places = text.match_indices(CUT_MARK).map(|(cut, mark)| start_of_word(cut)..cut + mark.len()).collect();
    *text = with_masks(text, places);
}

/// Places that overlap get one mask, so that no end of a longer secret is left beside a shorter one.
fn with_masks(text: &str, mut places: Vec<std::ops::Range<usize>>) -> String {
    places.sort_by_key(|place| place.start);
    let (mut masked, mut done) = (String::new(), 0);
    for place in places {
        if place.start >= done {
            masked.push_str(&text[done..place.start]);
            masked.push_str(MASK);
        }
        done = done.max(place.end);
    }
    masked + &text[done..]
}

impl fleetd_sls::Secrets for Vault {
    fn reveal(&self, name: &str) -> Result<Secret, Problem> {
        if self.credentials.contains(name) {
            return Err(Problem::new(format!(
                "the secret `{name}` is a site's credential or one of `notify:`, which no machine is given"
            ))
            .next("set another secret for this"));
        }
        if self.secrets.contains_key(name) && !self.is_in_scope(name) {
            let cause = format!("the secret `{name}`, with this value, is not one of the scope's");
            return Err(
                Problem::new(cause).next(format!("pull the published files, or run `fleetd secret set {name}`"))
            );
        }
        self.credential(name)
    }

    fn all(&self) -> Vec<&Secret> {
        self.for_machines().map(|(_, secret)| secret).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::secrets::seal;

    fn vault(secrets: &[(&str, &str)], kept: &[(&str, &str)]) -> Vault {
        let key = SecretsKey::generate();
        let sealed =
            |&(name, value): &(&str, &str)| (name.into(), seal(&Secret::new(value), &[key.recipient()]).unwrap());
        let file = SecretsFile { sealed: secrets.iter().map(sealed).collect(), ..SecretsFile::default() };
        let (vault, others) = (Vault::open(&file, Some(&key), BTreeSet::new()), Arc::<KeptSecrets>::default());
        others.replace(kept.iter().map(|&(name, value)| (name.into(), Secret::new(value))).collect());
        vault.add_kept(&others);
        vault
    }

    #[test]
    fn nothing_is_left_of_secrets_that_overlap_are_escaped_or_have_become_numbers() {
        let vault = vault(&[("db", "hunter2-new"), ("pin", "481516")], &[("db", "hunter2"), ("gone", "a b@c")]);
        let mut shown = json!(["hunter2-new hunter2hunter2", "db://x:a%20b%40c@h", 481_516, "was hunter2-…", 7]);
        vault.mask_value(&mut shown);
        vault.with_starts().mask_value(&mut shown);
        assert_eq!(shown, json!(["<secret> <secret><secret>", "db://x:<secret>@h", "<secret>", "was <secret>-…", 7]));
    }

    #[test]
    fn a_machine_cannot_test_guesses_at_secrets_that_it_was_not_given() {
        let vault =
            vault(&[("db", "new-value"), ("other", "not-mine")], &[("db", "old-value"), ("other", "never-mine")]);
        let mut said = "new-value old-value not-mine never-mine".to_owned();
        vault.known_from(&json!({"password": "new-value"})).mask(&mut said);
        assert_eq!(said, "<secret> <secret> not-mine never-mine");
    }
}
