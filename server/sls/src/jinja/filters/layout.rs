//! Filters that lay text out.

use minijinja::Value;

use super::Filters;
use super::standard::parse_float;
use super::text::on_text;
use crate::jinja::Outcome;
use crate::jinja::arguments::bind;
use crate::jinja::errors::fail;
use crate::jinja::python::strings::{self, within_limit};

pub(super) const FILTERS: Filters = &[
    ("center", center),
    ("filesizeformat", file_size),
    ("indent", indent),
    ("striptags", |arguments| on_text(arguments, strip_tags)),
    ("truncate", truncate),
    ("wordwrap", word_wrap),
];

fn center(arguments: &[Value]) -> Outcome {
    let [text, width] = bind(arguments, ["value", "width"])?;
    strings::call(&text.printed()?, "center", &[width.or(80)])
}

fn indent(arguments: &[Value]) -> Outcome {
    let [text, width, first, blank] = bind(arguments, ["s", "width", "first", "blank"])?;
    let padding = match width.given().and_then(Value::as_str) {
        Some(padding) => padding.into(),
        None => " ".repeat(within_limit(width.int_or(4)?.max(0) as usize)?),
    };
    let text = text.text()?.replace("\r\n", "\n");
    within_limit(text.split('\n').count().saturating_mul(padding.len()))?;
    let lines = text.split('\n').enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { first.flag(false) } else { !line.is_empty() || blank.flag(false) };
        format!("{}{line}", if is_indented { &padding } else { "" })
    });
    Ok(lines.collect::<Vec<_>>().join("\n").into())
}

fn truncate(arguments: &[Value]) -> Outcome {
    let [text, length, cuts_words, end, leeway] = bind(arguments, ["s", "length", "killwords", "end", "leeway"])?;
    let (text, length, end) = (text.text()?, length.int_or(255)?, end.text_or("...")?);
    if text.chars().count() as i64 <= length.saturating_add(leeway.int_or(5)?) {
        return Ok(text.into());
    }
    let kept: String = text.chars().take((length.max(0) as usize).saturating_sub(end.chars().count())).collect();
    let kept = kept.rsplit_once(' ').filter(|_| !cuts_words.flag(false)).map_or(&*kept, |(words, _)| words);
    Ok(format!("{kept}{end}").into())
}

fn word_wrap(arguments: &[Value]) -> Outcome {
    let [text, width, cuts_words, line_break, at_hyphens] =
        bind(arguments, ["s", "width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let (width, line_break) = (width.int_or(79)?.max(1) as usize, line_break.text_or("\n")?);
    within_limit(text.text()?.len().saturating_mul(line_break.len()))?;
    let wrapped = |line| wrap(line, width, cuts_words.flag(true), at_hyphens.flag(true)).join(line_break);
    Ok(text.text()?.lines().map(wrapped).collect::<Vec<_>>().join(line_break).into())
}

/// Fills each line with as many words as fit, as Python's `textwrap` does.
pub(crate) fn wrap(text: &str, width: usize, cuts_words: bool, at_hyphens: bool) -> Vec<String> {
    let letters: Vec<char> = text.chars().collect();
    let are_letters =
        |from: usize| letters.get(from..from + 2).is_some_and(|two| two.iter().all(|c| c.is_alphabetic()));
    let may_break_before = |at: usize| {
        at == letters.len()
            || letters[at - 1].is_whitespace() != letters[at].is_whitespace()
            || (at_hyphens && at >= 3 && letters[at - 1] == '-' && are_letters(at - 3) && are_letters(at))
    };
    let (mut lines, mut start) = (Vec::new(), 0);
    while start < letters.len() {
        if !lines.is_empty() && letters[start].is_whitespace() {
            start += 1;
            continue;
        }
        let full = start.saturating_add(width).min(letters.len());
        let fits = (start + 1..=full).rev().find(|at| may_break_before(*at)).unwrap_or(start);
        let word_end = |most: usize| (fits + 1..=letters.len()).take(most).find(|at| may_break_before(*at));
        let end = match word_end(width) {
            None if cuts_words => full,
            _ if fits == start => word_end(usize::MAX).unwrap_or(full),
            _ => fits,
        };
        lines.push(letters[start..end].iter().collect::<String>().trim_end().to_owned());
        start = end;
    }
    lines.retain(|line| !line.is_empty());
    lines
}

fn file_size(arguments: &[Value]) -> Outcome {
    let [size, is_binary] = bind(arguments, ["value", "binary"])?;
    let size = parse_float(size.required()?).ok_or_else(|| fail("the size must be a number"))?;
    let (base, units) =
        if is_binary.flag(false) { (1024f64, "KiB MiB GiB TiB PiB EiB") } else { (1000f64, "kB MB GB TB PB EB") };
    let unit = (1..).zip(units.split(' ')).take_while(|(power, _)| size >= base.powi(*power)).last();
    Ok(match unit {
        Some((power, unit)) => format!("{:.1} {unit}", size / base.powi(power)),
        None if size == 1.0 => "1 Byte".into(),
        None => format!("{} Bytes", size as i64),
    }
    .into())
}

fn strip_tags(html: &str) -> String {
    let mut pieces = html.split('<');
    let before = pieces.next().unwrap_or_default().to_owned();
    let text = pieces.fold(before, |text, piece| match piece.split_once('>') {
        Some((_, after)) => text + after,
        None => text + "<" + piece,
    });
    let entities = [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#34;", "\""), ("&#39;", "'"), ("&amp;", "&")];
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    entities.iter().fold(text, |text, (entity, character)| text.replace(entity, character))
}
