//! What an unquoted scalar means: YAML 1.1 as Salt reads it, where a leading zero is not octal and dates stay text.

/// What an unquoted scalar means.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
}

impl<'a> Scalar<'a> {
    pub fn resolve(text: &'a str) -> Self {
        match text {
            "" | "~" | "null" | "Null" | "NULL" => Self::Null,
            "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Self::Bool(true),
            "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => Self::Bool(false),
            _ if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => Self::Text(text),
            _ => integer(text).map(Self::Int).or_else(|| float(text).map(Self::Float)).unwrap_or(Self::Text(text)),
        }
    }
}

fn split_sign(text: &str) -> (i64, &str) {
    match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    }
}

fn is_digits(text: &str, radix: u32) -> bool {
    text.chars().all(|c| c.is_digit(radix) || c == '_')
}

fn digits(text: &str, radix: u32) -> Option<i64> {
    is_digits(text, radix).then(|| i64::from_str_radix(&text.replace('_', ""), radix).ok())?
}

/// `1:30` is 90.
fn base_60(text: &str) -> Option<i64> {
    let mut parts = text.split(':');
    let first = digits(parts.next()?, 10)?;
    parts.try_fold(first, |total, part| {
        let sixtieths = digits(part, 10).filter(|number| part.len() <= 2 && !part.contains('_') && *number < 60)?;
        total.checked_mul(60)?.checked_add(sixtieths)
    })
}

fn integer(text: &str) -> Option<i64> {
    let (sign, body) = split_sign(text);
    let magnitude = match body.as_bytes() {
        [b'0', b'x', ..] => digits(&body[2..], 16)?,
        [b'0', b'b', ..] => digits(&body[2..], 2)?,
        // Salt drops the zeros of what YAML takes for octal, which a sign hides from it.
        [b'0', ..] if is_digits(body, 8) => digits(body, if body == text { 10 } else { 8 })?,
        [b'1'..=b'9', ..] => base_60(body)?,
        _ => return None,
    };
    Some(sign * magnitude)
}

fn float(text: &str) -> Option<f64> {
    let (sign, body) = split_sign(text);
    match body {
        ".inf" | ".Inf" | ".INF" => return Some(sign as f64 * f64::INFINITY),
        ".nan" | ".NaN" | ".NAN" if body == text => return Some(f64::NAN),
        _ => {}
    }
    let (whole, rest) = body.split_once('.')?;
    let (fraction, exponent) = rest.split_once(['e', 'E']).unwrap_or((rest, "+0"));
    let starts_with_digit = |part: &str| part.starts_with(|c: char| c.is_ascii_digit());
    let well_begun = starts_with_digit(whole) || (whole.is_empty() && body == text && starts_with_digit(fraction));
    if !well_begun || !is_digits(fraction, 10) || !exponent.starts_with(['+', '-']) {
        return None;
    }
    let whole = if whole.contains(':') { base_60(whole)?.to_string() } else { whole.replace('_', "") };
    let magnitude: f64 = format!("0{whole}.{}e{exponent}", fraction.replace('_', "")).parse().ok()?;
    is_digits(&whole, 10).then_some(sign as f64 * magnitude)
}
