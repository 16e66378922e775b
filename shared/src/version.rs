//! The order of package versions, as dpkg and rpm have it.

use std::cmp::Ordering;

/// Whose rules put two package versions in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    Dpkg,
    Rpm,
}

impl Scheme {
    pub fn compare(self, left: &str, right: &str) -> Ordering {
        let (left, right) = (Parts::of(left), Parts::of(right));
        let part = if self == Self::Dpkg { dpkg_part } else { rpm_part };
        // To rpm, a version without a release stands for every release.
        let skips_release = self == Self::Rpm && (left.release.is_empty() || right.release.is_empty());
        numbers(left.epoch, right.epoch)
            .then_with(|| part(left.upstream, right.upstream))
            .then_with(|| if skips_release { Ordering::Equal } else { part(left.release, right.release) })
    }
}

pub fn without_epoch(version: &str) -> &str {
    version.split_once(':').map_or(version, |(_, rest)| rest)
}

struct Parts<'a> {
    epoch: &'a str,
    upstream: &'a str,
    release: &'a str,
}

impl<'a> Parts<'a> {
    fn of(version: &'a str) -> Self {
        let (epoch, rest) = version.split_once(':').unwrap_or(("", version));
        let (upstream, release) = rest.rsplit_once('-').unwrap_or((rest, ""));
        Self { epoch, upstream, release }
    }
}

fn take<'a>(text: &mut &'a str, wanted: impl Fn(char) -> bool) -> &'a str {
    let taken;
    (taken, *text) = text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()));
    taken
}

/// Digits of any length.
fn numbers(left: &str, right: &str) -> Ordering {
    let [left, right] = [left, right].map(|digits| digits.trim_start_matches('0'));
    (left.len(), left).cmp(&(right.len(), right))
}

fn dpkg_part(mut left: &str, mut right: &str) -> Ordering {
    // `~` sorts before the end, the end before letters, and letters before the rest.
    let weights = |text: &mut &str| -> Vec<i64> {
        let weight = |c: char| if c == '~' { -1 } else { c as i64 + if c.is_ascii_alphabetic() { 0 } else { 256 } };
        take(text, |c| !c.is_ascii_digit()).chars().map(weight).chain([0]).collect()
    };
    let mut order = Ordering::Equal;
    while order.is_eq() && !(left.is_empty() && right.is_empty()) {
        order = weights(&mut left).cmp(&weights(&mut right));
        order = order.then(numbers(take(&mut left, |c| c.is_ascii_digit()), take(&mut right, |c| c.is_ascii_digit())));
    }
    order
}

fn rpm_part(left: &str, right: &str) -> Ordering {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    enum Segment<'a> {
        Tilde,
        End,
        Caret,
        Letters(&'a str),
        Number(usize, &'a str),
    }
    fn segments(mut text: &str) -> Vec<Segment<'_>> {
        let mut segments = Vec::new();
        loop {
            take(&mut text, |c| !c.is_ascii_alphanumeric() && c != '~' && c != '^');
            segments.push(match text.chars().next() {
                None => return segments.into_iter().chain([Segment::End]).collect(),
                Some(mark @ ('~' | '^')) => {
                    text = &text[1..];
                    if mark == '~' { Segment::Tilde } else { Segment::Caret }
                }
                Some('0'..='9') => {
                    let digits = take(&mut text, |c| c.is_ascii_digit()).trim_start_matches('0');
                    Segment::Number(digits.len(), digits)
                }
                Some(_) => Segment::Letters(take(&mut text, |c| c.is_ascii_alphabetic())),
            });
        }
    }
    segments(left).cmp(&segments(right))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_ascend() {
        for (scheme, ascending) in [
            (Scheme::Dpkg, "1.0~~ 1.0~rc1 1.0 1.0-1 1.0-1+b1 1.0a 1.0+x 1.2 1.10 99999999999999999999 1:0.1"),
            (Scheme::Rpm, "1.0~rc1 1.0 1.0^git1 1.0a 1.0.1 1.2-1.el9 1.2-10.el9 1.10 1:0.1"),
        ] {
            for (first, left) in ascending.split(' ').enumerate() {
                for (second, right) in ascending.split(' ').enumerate() {
                    assert_eq!(scheme.compare(left, right), first.cmp(&second), "{left} {right}");
                }
            }
        }
    }
}
