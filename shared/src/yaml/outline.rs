//! Where a document's keys, scalars and comments lie in its text, for changing the text without writing it anew.

use std::ops::Range;

use granit_parser::{Event, Parser, ScalarStyle};

use super::references::{mask, unmask};

pub(super) const SCALAR: u8 = 1;
/// From the line break after a `|` or `>` to the end of the last line that counts.
pub(super) const BLOCK_SCALAR: u8 = 2;
pub(super) const COMMENT: u8 = 3;

pub(super) struct Outline {
    /// The text with each byte of a scalar or a comment replaced by its kind. What is left is YAML's own punctuation.
    pub skeleton: Vec<u8>,
    pub root: Option<Mapping>,
}

#[derive(Default)]
pub(super) struct Mapping {
    pub is_flow: bool,
    /// The closing brace, or whatever follows a block mapping.
    pub end: usize,
    pub entries: Vec<Entry>,
}

pub(super) struct Entry {
    pub name: String,
    pub key: Range<usize>,
    pub mapping: Option<Mapping>,
}

enum Open {
    List,
    Mapping { mapping: Mapping, awaits_value: bool },
}

impl Outline {
    /// For text that has been parsed, and so is valid and within the limits.
    pub fn of(text: &str) -> Self {
        let masked = mask(text);
        let offsets: Vec<usize> = text.char_indices().map(|(offset, _)| offset).collect();
        let offset = |character: usize| offsets.get(character).copied().unwrap_or(text.len());
        let mut outline = Self { skeleton: text.as_bytes().to_vec(), root: None };
        let mut open = Vec::new();
        let mut events = Parser::new_from_str(&masked);
        while let Some(Ok((event, span))) = events.next_event() {
            let start = offset(span.start.index());
            let range = start..offset(span.end.index()).max(start);
            match event {
                Event::Comment { .. } => outline.skeleton[range].fill(COMMENT),
                Event::Scalar { value, style, .. } => {
                    if !matches!(style, ScalarStyle::Literal { .. } | ScalarStyle::Folded { .. }) {
                        outline.skeleton[range.clone()].fill(SCALAR);
                    } else if !value.trim_matches('\n').is_empty() {
                        outline.skeleton[block_scalar(text, range.clone(), &value)].fill(BLOCK_SCALAR);
                    }
                    outline.attach(&mut open, unmask(value), range, None);
                }
                Event::SequenceStart { .. } => open.push(Open::List),
                Event::MappingStart { .. } => {
                    let mapping = Mapping { is_flow: &text[range] == "{", ..Mapping::default() };
                    open.push(Open::Mapping { mapping, awaits_value: false });
                }
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                    let mapping = match open.pop() {
                        Some(Open::Mapping { mapping, .. }) => Some(Mapping { end: start, ..mapping }),
                        _ => None,
                    };
                    outline.attach(&mut open, String::new(), range, mapping);
                }
                Event::Alias { .. } => outline.attach(&mut open, String::new(), range, None),
                _ => {}
            }
        }
        outline
    }

    /// Gives a finished node to the collection around it.
    fn attach(&mut self, open: &mut [Open], name: String, key: Range<usize>, finished: Option<Mapping>) {
        match open.last_mut() {
            None => self.root = self.root.take().or(finished),
            Some(Open::List) => {}
            Some(Open::Mapping { mapping, awaits_value }) => {
                match mapping.entries.last_mut().filter(|_| *awaits_value) {
                    Some(entry) => entry.mapping = finished,
                    None => mapping.entries.push(Entry { name, key, mapping: None }),
                }
                *awaits_value = !*awaits_value;
            }
        }
    }
}

/// The parser's span runs from the first word to the next token, which is too little in front and too much behind.
fn block_scalar(text: &str, span: Range<usize>, value: &str) -> Range<usize> {
    let line_end = |from: usize| text[from..].find('\n').map_or(text.len(), |end| from + end);
    let start = line_end(text[..span.start].trim_end_matches([' ', '\t', '\n']).len());
    let mut end = line_end(text[..span.end].trim_end_matches([' ', '\t', '\n']).len());
    let blank_tail = &value[value.trim_end_matches([' ', '\t', '\n']).len()..];
    for _ in blank_tail.strip_suffix('\n').unwrap_or(blank_tail).matches('\n') {
        end = line_end((end + 1).min(text.len()));
    }
    start..end.max(start)
}
