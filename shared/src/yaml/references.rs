//! Lets `${name}` stand unquoted in a flow collection, where YAML would take its braces for a mapping.

use std::borrow::Cow;

/// Noncharacters, which Unicode sets aside for a program's own use. One stands for one brace, so columns stay true.
const OPEN: &str = "$\u{fdd0}";
const CLOSE: char = '\u{fdd1}';

pub(super) fn mask(text: &str) -> String {
    let mut pieces = text.split("${");
    let mut masked = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        // Past a quote or a comma, a brace may well close a mapping.
        match piece.find(['{', '}', '"', '\'', ',', '\n']).filter(|end| piece[*end..].starts_with('}')) {
            Some(end) => masked.extend([OPEN, &piece[..end], CLOSE.encode_utf8(&mut [0; 4]), &piece[end + 1..]]),
            None => masked.extend(["${", piece]),
        }
    }
    masked
}

pub(super) fn unmask(text: Cow<'_, str>) -> String {
    if text.contains(OPEN) { text.replace(OPEN, "${").replace(CLOSE, "}") } else { text.into() }
}
