//! Salt's filters and tests for regular expressions, lists and text.

use fleetd_shared::digest::Digest;
use minijinja::Value;
use minijinja::value::ValueKind;
use regex::{Captures, Regex, RegexBuilder};

use super::arguments::{Argument, bind};
use super::errors::fail;
use super::filters::Filter;
use super::objects::{List, items, tuple};
use super::{Outcome, strings};

pub(super) const FILTERS: &[(&str, Filter)] = &[
    ("contains_whitespace", |arguments| on_text(arguments, |text| text.contains(char::is_whitespace).into())),
    ("difference", |arguments| combine(arguments, |in_first, in_second| in_first && !in_second)),
    ("intersect", |arguments| combine(arguments, |in_first, in_second| in_first && in_second)),
    ("is_list", |arguments| {
        Ok(arguments.first().is_some_and(|value| value.kind() == ValueKind::Seq && !value.is_tuple()).into())
    }),
    ("quote", |arguments| on_text(arguments, |text| shell_word(text).into())),
    ("regex_escape", |arguments| on_text(arguments, |text| escape(text).into())),
    ("regex_match", |arguments| groups(arguments, true)),
    ("regex_replace", replace),
    ("regex_search", |arguments| groups(arguments, false)),
    ("sha256", |arguments| on_text(arguments, |text| Digest::of(text).to_string().into())),
    ("symmetric_difference", |arguments| combine(arguments, |in_first, in_second| in_first != in_second)),
    ("union", |arguments| combine(arguments, |_, _| true)),
    ("unique", |arguments| bind(arguments, ["values"]).and_then(|[values]| Ok(distinct(items(values.required()?)?)))),
];

fn on_text(arguments: &[Value], filter: fn(&str) -> Value) -> Outcome {
    let [text] = bind(arguments, ["text"])?;
    text.text().map(filter)
}

/// In the order of first appearance.
fn distinct(items: Vec<Value>) -> Value {
    List::value(items.into_iter().collect::<indexmap::IndexSet<_>>())
}

fn combine(arguments: &[Value], keep: fn(bool, bool) -> bool) -> Outcome {
    let [first, second] = bind(arguments, ["lst1", "lst2"])?;
    let (first, second) = (items(first.required()?)?, items(second.required()?)?);
    let [in_first, in_second] = [&first, &second].map(|list| list.iter().collect::<indexmap::IndexSet<_>>());
    Ok(distinct(
        first
            .iter()
            .chain(&second)
            .filter(|item| keep(in_first.contains(item), in_second.contains(item)))
            .cloned()
            .collect(),
    ))
}

/// Python's `shlex.quote`.
fn shell_word(text: &str) -> String {
    let is_safe = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_@%+=:,./-".contains(c));
    if is_safe { text.into() } else { format!("'{}'", text.replace('\'', r#"'"'"'"#)) }
}

/// Python's `re.escape`.
fn escape(text: &str) -> String {
    text.chars()
        .flat_map(|c| "()[]{}?*+-|^$\\.&~# \t\n\r\x0b\x0c".contains(c).then_some('\\').into_iter().chain([c]))
        .collect()
}

fn compile(pattern: &str, ignore_case: &Argument, multiline: &Argument) -> Outcome<Regex> {
    let regex = RegexBuilder::new(&pattern.replace(r"\Z", r"\z"))
        .case_insensitive(ignore_case.flag(false))
        .multi_line(multiline.flag(false))
        .build();
    regex.map_err(|_| fail(format!("`{pattern}` is not a regular expression that fleetd can use; check its brackets, and avoid look-around and back-references")))
}

/// The groups of the first match, or the whole of it if there are none.
pub(super) fn groups(arguments: &[Value], at_start: bool) -> Outcome {
    let [text, pattern, ignore_case, multiline] = bind(arguments, ["txt", "rgx", "ignorecase", "multiline"])?;
    let found = compile(pattern.text()?, &ignore_case, &multiline)?.captures(text.text()?);
    let found = found.filter(|found| !at_start || found.get_match().start() == 0);
    Ok(found
        .map(|found| {
            tuple(
                found
                    .iter()
                    .skip(usize::from(found.len() > 1))
                    .map(|group| group.map(|group| group.as_str()).into())
                    .collect(),
            )
        })
        .into())
}

fn replace(arguments: &[Value]) -> Outcome {
    let [text, pattern, template, ignore_case, multiline] =
        bind(arguments, ["txt", "rgx", "val", "ignorecase", "multiline"])?;
    let (text, mut replaced, mut copied) = (text.text()?, String::new(), 0);
    for found in compile(pattern.text()?, &ignore_case, &multiline)?.captures_iter(text) {
        replaced.push_str(&text[copied..found.get_match().start()]);
        expand(template.text()?, &found, &mut replaced)?;
        copied = found.get_match().end();
    }
    Ok((replaced + &text[copied..]).into())
}

/// Python's replacement syntax: `\1`, `\g<name>` and the usual escapes.
fn expand(template: &str, found: &Captures<'_>, out: &mut String) -> Outcome<()> {
    let mut rest = template;
    while let Some((before, after)) = rest.split_once('\\') {
        out.push_str(before);
        let digits = after.bytes().take(2).take_while(u8::is_ascii_digit).count();
        let (group, tail) =
            after.strip_prefix("g<").and_then(|named| named.split_once('>')).unwrap_or(after.split_at(digits));
        let (piece, tail) = match (group.parse::<usize>(), after.chars().next()) {
            (Ok(number), _) if number >= found.len() => return Err(fail(format!("the pattern has no group {number}"))),
            (Ok(number), _) => (found.get(number).map_or("", |group| group.as_str()), tail),
            _ if !group.is_empty() => (found.name(group).map_or("", |group| group.as_str()), tail),
            (_, Some('n')) => ("\n", &after[1..]),
            (_, Some('t')) => ("\t", &after[1..]),
            (_, Some('r')) => ("\r", &after[1..]),
            (_, Some('\\')) => ("\\", &after[1..]),
            _ => ("\\", after),
        };
        strings::within_limit(out.len() + piece.len())?;
        out.push_str(piece);
        rest = tail;
    }
    out.push_str(rest);
    strings::within_limit(out.len()).map(drop)
}
