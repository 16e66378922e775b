//! `%` and `str.format`. minijinja does the work, once the conversions that it lacks have been applied here.

use minijinja::Value;
use minijinja::formatting::{self, FormatStyle};

use super::operators::number;
use super::print;
use super::strings::within_limit;
use crate::jinja::errors::defined;
use crate::jinja::{Outcome, arguments};

/// minijinja would try to make room for any width.
fn apply(style: FormatStyle, format: &str, values: &[Value]) -> Outcome<String> {
    let is_printf = matches!(style, FormatStyle::Printf);
    let specifications = format.split(if is_printf { '%' } else { '{' }).skip(1).map(|rest| match is_printf {
        true => rest
            .split_once(')')
            .filter(|_| rest.starts_with('('))
            .map_or(rest, |(_, rest)| rest)
            .split(char::is_alphabetic)
            .next(),
        false => rest.split_once('}').map(|(field, _)| field),
    });
    let numbers = specifications
        .flatten()
        .flat_map(|text| text.split(|c: char| !c.is_ascii_digit()))
        .filter(|digits| !digits.is_empty());
    within_limit(numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).fold(0, usize::saturating_add))?;
    formatting::format(style, format, values)
}

pub(crate) fn printf(format: &str, arguments: &[Value]) -> Outcome<String> {
    let mut values: Vec<Value> = arguments.iter().map(|value| defined(value).cloned()).collect::<Outcome<_>>()?;
    let (mut plain, mut rest, mut unused) = (String::new(), format, values.iter_mut());
    while let Some((before, after)) = rest.split_once('%').filter(|(_, after)| !after.starts_with('(')) {
        let (flags, after) = after.split_at(after.find(|c: char| c.is_alphabetic() || c == '%').unwrap_or(after.len()));
        let mut letter = after.chars().next();
        rest = &after[letter.map_or(0, char::len_utf8)..];
        match (letter, (letter != Some('%')).then(|| unused.next()).flatten()) {
            (Some('r'), Some(value)) => (letter, *value) = (Some('s'), print::repr(value)?.into()),
            (Some('d' | 'i'), Some(value)) if !value.is_integer() => {
                *value = number(value).map_or(value.clone(), |number| (number as i64).into());
            }
            _ => {}
        }
        plain.extend([before, "%", flags]);
        plain.extend(letter);
    }
    apply(FormatStyle::Printf, &(plain + rest), &values)
}

pub(super) fn braces(format: &str, arguments: &[Value]) -> Outcome<String> {
    arguments.iter().try_for_each(|argument| defined(argument).map(drop))?;
    if !format.contains("!r") && !format.contains("!s") {
        return apply(FormatStyle::StrFormat, format, arguments);
    }
    let (positional, named) = arguments::split(arguments)?;
    let (mut out, mut rest, mut numbers) = (String::new(), format, 0..);
    while let Some((before, after)) = rest.split_once('{') {
        out.push_str(&before.replace("}}", "}"));
        let Some((field, after)) = after.split_once('}').filter(|_| !after.starts_with('{')) else {
            out.push('{');
            rest = after.strip_prefix('{').unwrap_or(after);
            continue;
        };
        let (name, layout) = field.split_once(':').unwrap_or((field, ""));
        let (name, conversion) = name.split_once('!').unwrap_or((name, ""));
        let name = if name.is_empty() { numbers.next().unwrap_or(0).to_string() } else { name.into() };
        let by_name = || named.iter().find(|(key, _)| key.as_str() == Some(&name)).map(|(_, value)| value);
        let converted = match (conversion, name.parse().ok().and_then(|at: usize| positional.get(at)).or_else(by_name))
        {
            ("r", Some(value)) => Some(print::repr(value)?),
            ("s", Some(value)) => Some(print::text(value)?),
            _ => None,
        };
        out.push_str(&match converted {
            Some(text) => apply(FormatStyle::StrFormat, &format!("{{:{layout}}}"), &[text.into()]),
            None => apply(FormatStyle::StrFormat, &format!("{{{name}:{layout}}}"), arguments),
        }?);
        within_limit(out.len())?;
        rest = after;
    }
    Ok(out + &rest.replace("}}", "}"))
}
