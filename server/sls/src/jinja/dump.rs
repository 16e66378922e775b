//! YAML text laid out as Salt's `yaml` filter lays it out, so that a rendered file is the same to the byte.

use fleetd_shared::yaml::Scalar;

use crate::Data;
use crate::data::float_text;

/// A line is broken at the first chance past this column.
const WIDTH: usize = 80;

pub(super) fn yaml(data: &Data, flow: bool) -> String {
    let mut writer = Writer(String::new());
    match data {
        Data::List(_) | Data::Map(_) if flow => writer.flow(data, 2),
        Data::List(_) | Data::Map(_) => writer.block(data, 0),
        scalar => writer.scalar(scalar, Some(2), false),
    }
    writer.0
}

struct Writer(String);

impl Writer {
    fn is_past_width(&self) -> bool {
        self.0.chars().rev().take_while(|c| *c != '\n').nth(WIDTH).is_some()
    }

    fn new_line(&mut self, indent: usize) {
        self.0.push('\n');
        self.0.push_str(&" ".repeat(indent));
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
            Some((_, children)) if children.is_empty() => return self.flow(data, indent),
            Some((_, children)) => children,
        };
        for (index, (key, value)) in children.into_iter().enumerate() {
            if index > 0 {
                self.new_line(indent);
            }
            key.into_iter().for_each(|key| self.scalar(key, None, false));
            self.0.push(if key.is_some() { ':' } else { '-' });
            let inner = if key.is_some() && matches!(value, Data::List(_)) { indent } else { indent + 2 };
            if key.is_some() && value.children().is_some_and(|(_, children)| !children.is_empty()) {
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
            Data::Float(number) => return self.0.push_str(&float_text(*number)),
            other => return self.0.push_str(&other.to_json().to_string()),
        };
        let has_break = text.contains('\n');
        if text.contains(|c: char| c.is_control() && c != '\n')
            || text.contains(" \n")
            || text.contains("\n ")
            || (has_break && indent.is_none())
        {
            return self.0.push_str(&fleetd_shared::yaml::quote(text));
        }
        let quote = if has_break || !may_be_plain(text, in_flow) { "'" } else { "" };
        self.0.push_str(quote);
        let chars: Vec<char> = text.chars().collect();
        for (index, c) in chars.iter().enumerate() {
            let (before, after) = (index.checked_sub(1).map(|before| chars[before]), chars.get(index + 1).copied());
            let is_lone_space = *c == ' '
                && [before, after].iter().all(|neighbour| neighbour.is_some_and(|neighbour| neighbour != ' '));
            match (c, indent) {
                (' ', Some(indent)) if is_lone_space && self.is_past_width() => self.new_line(indent),
                ('\n', Some(indent)) if after != Some('\n') => {
                    self.0.push('\n');
                    self.new_line(indent);
                }
                ('\'', _) if !quote.is_empty() => self.0.push_str("''"),
                _ => self.0.push(*c),
            }
        }
        self.0.push_str(quote);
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
