//! Builds the tree from the parser's events: aliases, merge keys, duplicate keys and limits.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use granit_parser::{Event, Parser, ScalarStyle, ScanError, Span, StrInput, Tag};

use super::{Kind, Node, Scalar, references};
use crate::diagnostic::{Diagnostic, Location, RENDERED_LINES, Source};
use crate::{limits, slips};

/// Parses one document. An empty one is null.
pub fn parse(source: &Arc<Source>) -> Result<Node, Diagnostic> {
    let parse = |source: &Arc<Source>| parse_text(source, &source.text, |text| text.into());
    parse(source).map_err(|mistake| with_cause(mistake, source, parse))
}

/// As [`parse`], but `${name}` is text wherever it stands.
pub fn parse_with_references(source: &Arc<Source>) -> Result<Node, Diagnostic> {
    let parse = |source: &Arc<Source>| parse_text(source, &references::mask(&source.text), references::unmask);
    parse(source).map_err(|mistake| with_cause(mistake, source, parse))
}

/// For a program's own settings, which may hold a password. A [slip](Node::slip) is an error.
pub fn parse_settings(source: &Arc<Source>) -> Result<Node, Diagnostic> {
    let checked = parse(source).and_then(|document| document.slip().map_or(Ok(document), Err));
    checked.map_err(Diagnostic::without_excerpt)
}

fn with_cause(
    mistake: Diagnostic,
    source: &Arc<Source>,
    parse: impl Fn(&Arc<Source>) -> Result<Node, Diagnostic>,
) -> Diagnostic {
    let Some(mut cause) = slips::cause_of_syntax_error(source, |text| parse(&Source::new("", text)).is_ok()) else {
        return mistake;
    };
    cause.notes.extend(mistake.notes.into_iter().filter(|note| note.starts_with(RENDERED_LINES)));
    cause
}

fn parse_text(source: &Arc<Source>, text: &str, restore: fn(Cow<'_, str>) -> String) -> Result<Node, Diagnostic> {
    let options = granit_parser::options! { block_scalar_eof_without_line_feed: true };
    let events = Parser::new_from_str_with_options(text, options);
    let mut builder = Builder { source, events, restore, anchors: HashMap::new(), used: Usage::default(), deepest: 0 };
    let mut document = None;
    loop {
        match builder.next()? {
            (Event::StreamEnd { .. }, _) => break,
            (Event::StreamStart { .. } | Event::DocumentStart { .. } | Event::DocumentEnd { .. }, _) => {}
            (event, at) => match builder.node(event, at, 0)? {
                node if node.is_null() => {}
                node if document.is_none() => document = Some(node),
                node => return Err(node.error("the file has a second YAML document").hint("remove the `---` above")),
            },
        }
    }
    Ok(document.unwrap_or_else(|| Node { kind: Kind::Plain(String::new()), tag: None, at: source.line(1) }))
}

/// How large the tree is, with aliases expanded.
#[derive(Clone, Copy, Default)]
struct Usage {
    values: usize,
    bytes: usize,
}

struct Anchored {
    node: Node,
    usage: Usage,
    height: usize,
}

struct Builder<'a> {
    source: &'a Arc<Source>,
    events: Parser<'a, StrInput<'a>>,
    /// Turns a scalar that the parser saw into what the source has.
    restore: fn(Cow<'_, str>) -> String,
    anchors: HashMap<usize, Anchored>,
    used: Usage,
    /// The greatest depth reached within the node that is being built.
    deepest: usize,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Location), Diagnostic> {
        loop {
            match self.events.next_event() {
                None => return Ok((Event::stream_end(), self.source.line(1))),
                Some(Err(error)) => return Err(self.syntax_error(&error)),
                Some(Ok((Event::Comment { .. }, _))) => {}
                Some(Ok((event, span))) => return Ok((event, self.locate(span))),
            }
        }
    }

    fn locate(&self, Span { start, end, .. }: Span) -> Location {
        let width = if start.line() == end.line() { end.col().saturating_sub(start.col()) } else { 1 };
        Location { source: self.source.clone(), line: start.line(), column: start.col() + 1, width }
    }

    fn node(&mut self, event: Event<'a>, at: Location, depth: usize) -> Result<Node, Diagnostic> {
        let (before, outer_deepest) = (self.used, std::mem::take(&mut self.deepest));
        let (anchor, tag) = (event.anchor_id(), event.tag().map(Tag::original));
        self.spend(Usage { values: 1, bytes: event.scalar().map_or(0, |(text, _)| text.len()) }, depth, &at)?;
        let node = match event {
            Event::Alias { anchor_id, .. } => self.alias(anchor_id, &at, depth)?,
            Event::Scalar { value, style, .. } => {
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let value = (self.restore)(value);
                scalar(Node { kind: if is_plain { Kind::Plain(value) } else { Kind::Quoted(value) }, tag, at })?
            }
            Event::SequenceStart { .. } => {
                Node { kind: Kind::List(self.children(depth)?), tag: tag.filter(|tag| tag != "!!seq"), at }
            }
            Event::MappingStart { .. } => {
                let tag = tag.filter(|tag| tag != "!!map" && tag != "!!omap");
                Node { kind: Kind::Map(entries(self.children(depth)?)?), tag, at }
            }
            _ => return Err(at.error_among_lines("invalid YAML: expected a value")),
        };
        if let Some(anchor) = anchor {
            let usage = Usage { values: self.used.values - before.values, bytes: self.used.bytes - before.bytes };
            self.spend(usage, depth, &node.at)?;
            self.anchors.insert(anchor, Anchored { node: node.clone(), usage, height: self.deepest - depth });
        }
        self.deepest = self.deepest.max(outer_deepest);
        Ok(node)
    }

    fn alias(&mut self, anchor: usize, at: &Location, depth: usize) -> Result<Node, Diagnostic> {
        let anchored =
            self.anchors.get(&anchor).ok_or_else(|| at.error("an alias cannot be used inside its own anchor"))?;
        self.spend(anchored.usage, depth + anchored.height, at)?;
        Ok(self.anchors[&anchor].node.clone())
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>, Diagnostic> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _) => return Ok(children),
                (event, at) => children.push(self.node(event, at, depth + 1)?),
            }
        }
    }

    fn spend(&mut self, usage: Usage, depth: usize, at: &Location) -> Result<(), Diagnostic> {
        self.used = Usage { values: self.used.values + usage.values, bytes: self.used.bytes + usage.bytes };
        self.deepest = self.deepest.max(depth);
        if depth > limits::DEPTH {
            return Err(at.error(format!("the YAML nests deeper than the limit of {}", limits::DEPTH)));
        }
        if self.used.values > limits::VALUES || self.used.bytes > limits::TEXT {
            let limit = format!("{} values or {}", limits::VALUES, limits::bytes(limits::TEXT));
            return Err(at
                .error(format!("the YAML grows past the limit of {limit}"))
                .hint("look for aliases of aliases"));
        }
        Ok(())
    }

    fn syntax_error(&self, error: &ScanError) -> Diagnostic {
        // An error at the very end belongs to the last line that has text.
        let last_line = self.source.text.trim_end().split('\n').count();
        let line = error.marker().line().min(last_line);
        let at = if line == error.marker().line() {
            Location { source: self.source.clone(), line, column: error.marker().col() + 1, width: 1 }
        } else {
            self.source.line(line)
        };
        let text = self.source.text.split('\n').nth(line.saturating_sub(1)).unwrap_or_default();
        let indent = &text[..text.len() - text.trim_start().len()];
        let hint = if indent.contains(|c| c != ' ') {
            "indent with plain spaces, not tabs or non-breaking spaces"
        } else if self.source.text.contains(":\u{a0}") {
            "a colon in this file is followed by a non-breaking space; type a plain one"
        } else if text.trim_start().starts_with('*') {
            "put a pattern that starts with `*` in quotes"
        } else {
            "check the indentation and colons here and on the line above, and quote text that holds `: ` or brackets"
        };
        at.error_among_lines(format!("invalid YAML: {}", error.info())).hint(hint)
    }
}

/// Applies the standard tags. Any other stays on the node.
fn scalar(node: Node) -> Result<Node, Diagnostic> {
    let (Some(tag), Some(text)) = (node.tag.as_deref(), node.as_text()) else { return Ok(node) };
    let kind = match (tag, Scalar::resolve(text)) {
        ("!!str" | "!!python/unicode" | "!!timestamp", _) => Kind::Quoted(text.into()),
        ("!!int", Scalar::Int(_)) | ("!!float", Scalar::Float(_)) | ("!!bool", Scalar::Bool(_)) => {
            Kind::Plain(text.into())
        }
        ("!!float", Scalar::Int(number)) => Kind::Plain(format!("{number}.0")),
        ("!!null", _) => Kind::Plain(String::new()),
        ("!!binary", _) => {
            let digits: String = text.chars().filter(|c| !c.is_whitespace() && *c != '=').collect();
            let decoded = BASE64_STANDARD_NO_PAD.decode(digits).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            Kind::Quoted(decoded.ok_or_else(|| {
                let not_text = node.error("this `!!binary` value is not text").lacking("binary values in YAML");
                not_text.hint("put the bytes in a file of the state tree, and use it as `source`")
            })?)
        }
        _ => return Ok(node),
    };
    Ok(Node { kind, tag: None, at: node.at })
}

/// Pairs keys with values. Entries merged in with `<<` come first, unless the mapping has its own.
fn entries(children: Vec<Node>) -> Result<Vec<(Node, Node)>, Diagnostic> {
    let mut merged = Vec::new();
    let mut own: Vec<(Node, Node)> = Vec::new();
    let mut seen = HashSet::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        let Some(name) = key.as_text() else {
            return Err(key
                .at
                .error_among_lines("a key must be text")
                .hint("put it in quotes; `{{ }}` is not expanded here"));
        };
        if matches!(&key.kind, Kind::Plain(name) if name == "<<") {
            for map in value.items().iter().rev() {
                merged.extend_from_slice(map.entries()?);
            }
        } else if seen.insert(name.to_owned()) {
            own.push((key, value));
        } else {
            let first = own.iter().find(|(other, _)| other.as_text() == Some(name)).map_or(&key, |(other, _)| other);
            return Err(key
                .at
                .error_among_lines(format!("`{name}` appears twice"))
                .hint(format!("merge it with the one at {}", first.at)));
        }
    }
    if merged.is_empty() {
        return Ok(own);
    }
    let mut all: Vec<(Node, Node)> = Vec::new();
    let mut positions = HashMap::new();
    merged.retain(|(key, _)| !seen.contains(key.as_text().unwrap_or_default()));
    for (key, value) in merged.into_iter().chain(own) {
        match *positions.entry(key.as_text().unwrap_or_default().to_owned()).or_insert(all.len()) {
            position if position < all.len() => all[position] = (key, value),
            _ => all.push((key, value)),
        }
    }
    Ok(all)
}
