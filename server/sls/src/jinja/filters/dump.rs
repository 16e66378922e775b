//! YAML text laid out as Salt's `yaml` filter lays it out, so that a rendered file is the same to the byte.

use fleetd_shared::yaml::Scalar;

use crate::Data;
use crate::data::float_text;

/// Which lists and mappings are written in brackets.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    Always,
    Innermost,
    Never,
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub flow: Flow,
    /// Whether letters beyond ASCII stand as they are.
    pub unicode: bool,
    /// A line is broken at the first chance past this column.
    pub width: usize,
}

impl Layout {
    pub fn new(flow: Flow) -> Self {
        Self { flow, unicode: true, width: 80 }
    }

    fn is_printable(self, c: char) -> bool {
        let is_letter = matches!(c, '\u{a0}'..='\u{fffd}') && !matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}');
        matches!(c, ' '..='~') || (self.unicode && is_letter)
    }
}

pub(super) fn yaml(data: &Data, layout: Layout) -> String {
    let mut writer = Writer(String::new(), layout);
    match data {
        Data::List(_) | Data::Map(_) => writer.block(data, 0),
        scalar => writer.scalar(scalar, Some(2), false),
    }
    writer.0
}

pub(crate) fn double_quoted(text: &str, unicode: bool) -> String {
    let mut writer = Writer(String::new(), Layout { unicode, ..Layout::new(Flow::Always) });
    writer.quoted(text, "\"", None);
    writer.0
}

pub(super) fn single_quoted(text: &str) -> String {
    let mut writer = Writer(String::new(), Layout { width: usize::MAX, ..Layout::new(Flow::Always) });
    writer.quoted(text, "'", Some(0));
    writer.0
}

struct Writer(String, Layout);

impl Writer {
    fn is_past_width(&self) -> bool {
        self.1.width < self.0.len() && self.0.chars().rev().take_while(|c| *c != '\n').nth(self.1.width).is_some()
    }

    fn new_line(&mut self, indent: usize) {
        self.0.push('\n');
        self.0.push_str(&" ".repeat(indent));
    }

    fn is_block(&self, data: &Data) -> bool {
        data.children().is_some_and(|(_, children)| match self.1.flow {
            Flow::Always => false,
            Flow::Innermost => children.iter().any(|(_, child)| matches!(child, Data::List(_) | Data::Map(_))),
            Flow::Never => !children.is_empty(),
        })
    }

    fn flow(&mut self, data: &Data, indent: usize) {
        let Some((brackets, children)) = data.children() else { return self.scalar(data, Some(indent), true) };
        self.0.push(brackets[0]);
        for (index, (key, value)) in children.into_iter().enumerate() {
            self.0.push_str(if index == 0 { "" } else { "," });
            if self.is_past_width() {
                self.new_line(indent)
            } else {
                self.0.push_str(if index == 0 { "" } else { " " })
            }
            if let Some(key) = key {
                self.scalar(key, None, true);
                self.0.push_str(": ");
            }
            self.flow(value, indent + 2);
        }
        self.0.push(brackets[1]);
    }

    /// A list under a key is not indented.
    fn block(&mut self, data: &Data, indent: usize) {
        let children = match data.children() {
            None => return self.scalar(data, Some(indent), false),
            Some(_) if !self.is_block(data) => return self.flow(data, indent.max(2)),
            Some((_, children)) => children,
        };
        for (index, (key, value)) in children.into_iter().enumerate() {
            if index > 0 {
                self.new_line(indent);
            }
            key.into_iter().for_each(|key| self.scalar(key, None, false));
            self.0.push(if key.is_some() { ':' } else { '-' });
            let is_block_under_key = key.is_some() && self.is_block(value);
            let inner = if is_block_under_key && matches!(value, Data::List(_)) { indent } else { indent + 2 };
            if is_block_under_key {
                self.new_line(inner)
            } else {
                self.0.push(' ')
            }
            self.block(value, inner);
        }
    }

    /// Without an indent, as for a key, the text stays on one line.
    fn scalar(&mut self, data: &Data, indent: Option<usize>, in_flow: bool) {
        let text = match data {
            Data::Text(text) => text,
            Data::Float(number) => return self.0.push_str(&float(*number)),
            other => return self.0.push_str(&other.to_json().to_string()),
        };
        let has_break = text.contains('\n');
        let needs_escapes = text.contains(|c: char| !self.1.is_printable(c) && c != '\n')
            || text.contains(" \n")
            || text.contains("\n ")
            || (has_break && indent.is_none());
        let quote = match needs_escapes {
            true => "\"",
            false if has_break || !may_be_plain(text, in_flow) => "'",
            false => "",
        };
        self.quoted(text, quote, indent);
    }

    fn quoted(&mut self, text: &str, quote: &str, indent: Option<usize>) {
        let escapes = quote == "\"";
        self.0.push_str(quote);
        let chars: Vec<char> = text.chars().collect();
        for (index, c) in chars.iter().copied().enumerate() {
            let (before, after) = (index.checked_sub(1).map(|before| chars[before]), chars.get(index + 1).copied());
            let may_fold =
                before.is_some_and(|before| before != ' ') && after.is_some_and(|after| escapes || after != ' ');
            match (c, indent) {
                (' ', Some(indent)) if may_fold && self.is_past_width() => {
                    self.new_line(indent);
                    self.0.extend((after == Some(' ')).then_some('\\'));
                }
                _ if escapes && (!self.1.is_printable(c) || c == '"' || c == '\\') => self.0.push_str(&escape(c)),
                ('\n', Some(indent)) if after != Some('\n') => {
                    self.0.push('\n');
                    self.new_line(indent);
                }
                ('\'', _) if quote == "'" => self.0.push_str("''"),
                _ => self.0.push(c),
            }
        }
        self.0.push_str(quote);
    }
}

fn escape(c: char) -> String {
    let named = "\0\x07\x08\t\n\x0b\x0c\r\x1b\"\\\u{85}\u{a0}\u{2028}\u{2029}".chars().zip("0abtnvfre\"\\N_LP".chars());
    match (named.into_iter().find(|(known, _)| *known == c), u32::from(c)) {
        (Some((_, letter)), _) => format!("\\{letter}"),
        (_, code @ ..0x100) => format!("\\x{code:02X}"),
        (_, code @ ..0x10000) => format!("\\u{code:04X}"),
        (_, code) => format!("\\U{code:08X}"),
    }
}

/// YAML takes an exponent for a number only after a decimal point.
fn float(number: f64) -> String {
    match float_text(number) {
        text if !number.is_finite() => text.replace("inf", ".inf").replace("nan", ".nan"),
        text if text.contains('.') => text,
        text => text.replace('e', ".0e"),
    }
}

fn may_be_plain(text: &str, in_flow: bool) -> bool {
    let is_date = text.len() >= 10
        && text.bytes().zip(b"0000-00-00").all(|(c, form)| if *form == b'0' { c.is_ascii_digit() } else { c == b'-' });
    let means_more = !matches!(Scalar::resolve(text), Scalar::Text(_))
        || ["<<", "=", "-", "?"].contains(&text)
        || (is_date && text.len() == 10);
    let starts_badly = text.starts_with(|c| "#,[]{}&*!|>'\"%@` ".contains(c))
        || ["- ", "? ", "---", "..."].iter().any(|start| text.starts_with(start));
    let has_marks = text.contains(": ")
        || text.contains(" #")
        || text.ends_with([':', ' '])
        || (in_flow && text.contains([',', '?', '[', ']', '{', '}', ':']));
    !(means_more || starts_badly || has_marks)
}
