//! Recognises secrets in text, in the forms that templates and programs usually give them.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::AhoCorasick;
use base64::prelude::{BASE64_STANDARD, Engine};
use fleetd_shared::secret::Secret;
use serde_json::Value;

/// Anything shorter would match all over innocent text.
pub const SHORTEST_SECRET: usize = 4;
/// The same, for one line of a secret whose other lines are not there.
const SHORTEST_LONE_LINE: usize = 8;
/// A single quote, inside single quotes.
const SHELL_QUOTE: &str = r#"'"'"'"#;

#[derive(Default)]
pub struct SecretFinder {
    forms: Vec<String>,
    /// `None` if there are no forms.
    searcher: Option<AhoCorasick>,
}

impl SecretFinder {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> Self {
        let forms = Vec::from_iter(secrets.into_iter().flat_map(forms).collect::<BTreeSet<_>>());
        let searcher = (!forms.is_empty())
            .then(|| AhoCorasick::new(&forms).expect("the limit on a file of secrets is far below the searcher's"));
        Self { forms, searcher }
    }

    pub fn forms(&self) -> &[String] {
        &self.forms
    }

    pub fn is_in(&self, text: &str) -> bool {
        !self.find(text).is_empty()
    }

    /// In no order, and they may overlap.
    pub fn find(&self, text: &str) -> Vec<Range<usize>> {
        let Some(searcher) = &self.searcher else { return Vec::new() };
        let mut places: Vec<Range<usize>> = searcher.find_overlapping_iter(text).map(|found| found.range()).collect();
        // Programs differ in which characters they escape in a URL, so the text is decoded instead.
        let in_url = text.contains('%').then(|| url_decoded(text));
        // So do the filters that put text in quotes, whose output `fleetd render` and YAML errors show.
        let in_quotes = ["\\", "''", SHELL_QUOTE].iter().any(|mark| text.contains(mark)).then(|| unescaped(text));
        for (decoded, starts) in in_url.into_iter().chain(in_quotes) {
            let found = searcher.find_overlapping_iter(&decoded);
            places.extend(found.map(|found| starts[found.start()]..starts[found.end()]));
        }
        places
    }

    /// The pieces of `text` that are secret, as they are written there.
    pub(crate) fn pieces_of<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.find(text).into_iter().map(|place| &text[place])
    }
}

/// The bytes that `text` stands for, and where each of them starts in it, with its end as the last.
fn url_decoded(text: &str) -> (Vec<u8>, Vec<usize>) {
    let (mut decoded, mut starts, mut at) = (Vec::new(), Vec::new(), 0);
    while let Some(&byte) = text.as_bytes().get(at) {
        let digits = text.get(at + 1..at + 3).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        let escaped = digits.filter(|_| byte == b'%').and_then(|digits| u8::from_str_radix(digits, 16).ok());
        decoded.push(escaped.unwrap_or(byte));
        starts.push(at);
        at += if escaped.is_some() { 3 } else { 1 };
    }
    starts.push(at);
    (decoded, starts)
}

/// As [`url_decoded`], for the escapes of YAML, JSON, Python and the shell.
fn unescaped(text: &str) -> (Vec<u8>, Vec<usize>) {
    let (mut decoded, mut starts, mut at) = (String::new(), Vec::new(), 0);
    while let Some(first) = text[at..].chars().next() {
        let (meant, length) = escape_at(&text[at..]).unwrap_or((first, first.len_utf8()));
        decoded.push(meant);
        starts.resize(decoded.len(), at);
        at += length;
    }
    starts.push(at);
    (decoded.into_bytes(), starts)
}

/// The character that an escape at the start stands for, and the escape's length.
fn escape_at(text: &str) -> Option<(char, usize)> {
    if let Some(quote) = [SHELL_QUOTE, "''"].into_iter().find(|quote| text.starts_with(quote)) {
        return Some(('\'', quote.len()));
    }
    let number = |digits: Range<usize>| u32::from_str_radix(text.get(digits)?, 16).ok();
    let by_number = |length: usize| Some((char::from_u32(number(2..length)?)?, length));
    let by_pair = || {
        let units = [number(2..6)? as u16, number(8..12)? as u16];
        Some((char::decode_utf16(units).next()?.ok()?, 12))
    };
    match text.strip_prefix('\\')?.chars().next()? {
        itself @ ('\\' | '"' | '\'') => Some((itself, 2)),
        't' => Some(('\t', 2)),
        'x' => by_number(4),
        'u' => by_number(6).or_else(by_pair),
        'U' => by_number(10),
        _ => None,
    }
}

/// Without the lines around a key in PEM, which every such key has.
fn lines(secret: &Secret) -> impl Iterator<Item = &str> {
    let is_frame = |line: &str| line.starts_with("-----BEGIN ") || line.starts_with("-----END ");
    secret.expose().lines().map(str::trim).filter(move |line| line.len() >= SHORTEST_SECRET && !is_frame(line))
}

/// A secret may show up one line at a time, as in a diff, escaped as in JSON, or with `+` for a space, as in a URL.
fn forms(secret: &Secret) -> impl Iterator<Item = String> {
    let in_json = |line: &str| {
        let quoted = Value::from(line).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    lines(secret).flat_map(move |line| [line.into(), in_json(line), line.replace(' ', "+")]).chain(in_base64(secret))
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

/// Every key and text in some data.
pub(crate) fn texts(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::Object(map) => {
            map.iter().flat_map(|(key, value)| [vec![key.as_str()], texts(value)]).flatten().collect()
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => Vec::new(),
    }
}

/// A machine's pillar, as something to look for secrets in.
///
/// What a machine sends is searched only for the secrets that it has been given. It could otherwise try guesses at the
/// others, and see which are recognised.
pub struct PillarText(String);

impl PillarText {
    pub fn of(pillar: &Value) -> Self {
        let text = texts(pillar).join("\n");
        Self(format!("{text}\n{}", String::from_utf8_lossy(&url_decoded(&text).0)))
    }

    /// The whole secret, some of its lines, or nothing.
    pub fn part_of(&self, secret: &Secret) -> Vec<Secret> {
        let (found, absent): (Vec<&str>, Vec<&str>) = lines(secret).partition(|line| self.0.contains(line));
        if (absent.is_empty() && !found.is_empty()) || in_base64(secret).any(|digits| self.0.contains(&digits)) {
            return vec![secret.clone()];
        }
        found.into_iter().filter(|line| line.len() >= SHORTEST_LONE_LINE).map(Secret::new).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_secret_is_found_however_a_url_escapes_it() {
        let finder = SecretFinder::new([&Secret::new("p@ss wörd/1+")]);
        for written in [
            "p@ss wörd/1+",
            "p%40ss%20w%C3%B6rd/1%2B",
            "p%40ss+w%c3%b6rd%2f1%2b",
            "%70@ss%20wörd%2F1+",
            "cEBzcyB3w7ZyZC8xKw",
        ] {
            let text = format!("100% é://ada:{written}@db");
            assert!(finder.pieces_of(&text).any(|piece| piece.len() + 1 >= written.len()), "{written}");
        }
        assert!(!finder.is_in("p%40ss word %"));
    }

    #[test]
    fn a_secret_is_found_however_a_filter_quotes_it() {
        let finder = SecretFinder::new([&Secret::new("it's <ä😀\\")]);
        for written in [
            r"it''s <ä😀\",
            r"it's <\xE4\U0001F600\\",
            r"it\u0027s \u003c\u00e4\ud83d\ude00\\",
            r"it\'s <ä😀\\",
            r#"it'"'"'s <ä😀\"#,
        ] {
            assert_eq!(finder.pieces_of(&format!("é\\q: {written} b")).last(), Some(written));
        }
    }

    #[test]
    fn a_pillar_does_not_give_away_a_key_that_only_looks_like_its_own() {
        let key =
            |body: &str| format!("-----BEGIN PRIVATE KEY-----\nsame-first-line\n{body}\n-----END PRIVATE KEY-----\n");
        let pillar = PillarText::of(&json!({"tls": {"key": key("own-body")}}));
        let part = |text: String| pillar.part_of(&text.into()).iter().map(Secret::expose).collect::<String>();
        assert_eq!(part(key("own-body")), key("own-body"));
        assert_eq!(part(key("other-body")), "same-first-line");
        assert_eq!(part("hunter2".into()), "");
    }

    #[test]
    fn fuzzing_secrets_in_text() {
        let finder = SecretFinder::new([&Secret::new("wörd é")]);
        fleetd_fuzz::texts(&["a w%C3%B6rd%20%c3%a9 wörd+é % w\\xF6rd \\u00e9 \\ud83d\\ude00 ''"], |text| {
            finder.pieces_of(text).count() > 0
        });
    }
}
