//! Changes one entry in a file's text, and leaves every other byte as it is.

use std::ops::Range;
use std::sync::Arc;

use super::emit::{emit, flow, flow_key, flow_pair};
use super::outline::{COMMENT, Mapping, Outline};
use super::{Kind, Node, parse_with_references};
use crate::diagnostic::{Diagnostic, Source};

/// What an edit does to the entry at a path.
#[derive(Debug, Clone, Copy)]
pub enum Change<'a> {
    /// Makes the mappings on the way. A new mapping is laid out like the entry above it.
    Set(&'a Node),
    /// As `Set`, but always on one line.
    SetInline(&'a Node),
    /// As `Set`, but a new mapping gets a line for each entry, unless it goes into a mapping in braces.
    SetBlock(&'a Node),
    /// For a key that its mapping lacks. Both are written as they were read, and as a block where the mapping is one.
    Add {
        key: &'a Node,
        value: &'a Node,
    },
    Remove,
    Rename(&'a str),
}

/// The text with the change made at `path`. It is parsed again, and refused unless that is the only difference.
pub fn edit(source: &Arc<Source>, path: &[&str], change: Change<'_>) -> Result<String, Diagnostic> {
    let before = parse_with_references(source)?;
    let mut expected = before.clone();
    change_tree(&mut expected, path, 0, change)?;

    let Outline { skeleton, root } = Outline::of(&source.text);
    let mut editor = Editor { text: &source.text, skeleton, splices: Vec::new() };
    let edited = match &root {
        Some(root) => editor.change(root, root.end, path, 0, change),
        None => editor.start_document(path, change),
    };
    let is_as_expected =
        |text: &String| parse_with_references(&Source::new("", text)).is_ok_and(|after| after.means(&expected));
    edited.map(|()| editor.finish()).filter(is_as_expected).ok_or_else(|| {
        let key = |node: &'_ Node, name: &str| {
            node.entries().ok()?.iter().find(|(key, _)| key.as_text() == Some(name)).map(|(key, _)| key.at.clone())
        };
        let mut at = before.at.clone();
        path.iter().try_fold(&before, |node, name| {
            at = key(node, name)?;
            node.get(name)
        });
        at.error(format!("`{}` cannot be changed here without changing something else", path.join(".")))
            .hint("an anchor, an alias or `<<` may share this value; edit the file by hand")
    })
}

/// What the change means, apart from any text.
fn change_tree(node: &mut Node, path: &[&str], depth: usize, change: Change<'_>) -> Result<(), Diagnostic> {
    let (at, shown) = (node.at.clone(), path[..path.len().min(depth + 1)].join("."));
    if node.is_null() {
        node.kind = Kind::Map(Vec::new());
    }
    let (Kind::Map(entries), Some(name)) = (&mut node.kind, path.get(depth)) else {
        let outer = if depth == 0 { "the file".into() } else { format!("`{}`", path[..depth].join(".")) };
        return Err(at
            .error(format!("{outer} is not written as a mapping"))
            .hint("set it as a whole, or edit the file"));
    };
    let position = |name: &str| entries.iter().position(|(key, _)| key.as_text() == Some(name));
    let node = |kind| Node { kind, tag: None, at: at.clone() };
    let is_taken = matches!(change, Change::Rename(new) if position(new).is_some());
    let index = match (position(name), change) {
        (Some(index), _) => index,
        (None, Change::Set(_) | Change::SetInline(_) | Change::SetBlock(_) | Change::Add { .. }) => {
            entries.push((node(Kind::Quoted((*name).into())), node(Kind::Plain(String::new()))));
            entries.len() - 1
        }
        (None, _) => {
            let names = entries.iter().filter_map(|(key, _)| key.as_text());
            return Err(at.error(format!("`{shown}` is not set here")).hint(crate::text::did_you_mean(name, names)));
        }
    };
    match change {
        _ if depth + 1 < path.len() => {
            change_tree(&mut entries[index].1, path, depth + 1, change)?;
        }
        Change::Set(value) | Change::SetInline(value) | Change::SetBlock(value) | Change::Add { value, .. } => {
            entries[index].1 = value.clone()
        }
        Change::Remove => drop(entries.remove(index)),
        Change::Rename(new) if is_taken => {
            return Err(at.error(format!("`{new}` is here already")).hint("choose another name"));
        }
        Change::Rename(new) => entries[index].0 = node(Kind::Quoted(new.into())),
    }
    Ok(())
}

struct Editor<'a> {
    text: &'a str,
    skeleton: Vec<u8>,
    /// In the order of the text.
    splices: Vec<(Range<usize>, String)>,
}

impl Editor<'_> {
    /// `limit` is where a block mapping ends at the latest. `None` means that the text has no place for the change.
    fn change(&mut self, map: &Mapping, limit: usize, path: &[&str], depth: usize, change: Change<'_>) -> Option<()> {
        let limit = if map.is_flow { map.end } else { limit };
        let Some(index) = map.entries.iter().position(|entry| entry.name == path[depth]) else {
            return self.insert(map, limit, path, depth, change);
        };
        let (entry, rest) = (&map.entries[index], &path[depth + 1..]);
        let end = self.entry_end(map, index, limit);
        match (change, &entry.mapping) {
            (_, Some(inner))
                if !rest.is_empty() && (!inner.entries.is_empty() || matches!(change, Change::Add { .. })) =>
            {
                return self.change(inner, end, path, depth + 1, change);
            }
            (Change::Set(value) | Change::SetInline(value) | Change::SetBlock(value), _)
                if depth == 0 && !map.is_flow && !rest.is_empty() =>
            {
                // An empty section gets a line for each entry, below any comment on its own line.
                self.replace_value(entry.key.end..end, "");
                let indent = " ".repeat(self.column(entry.key.start) + 2);
                self.add_line(end, &laid_out(rest, value, &indent, change));
            }
            (Change::Set(value) | Change::SetInline(value) | Change::SetBlock(value), _) => {
                self.replace_value(entry.key.end..end, &nested(rest, value));
            }
            (Change::Add { .. }, _) => return None,
            _ if !rest.is_empty() => return None,
            (Change::Rename(new), _) => self.splices.push((entry.key.clone(), flow_key(new))),
            (Change::Remove, _) if map.is_flow => self.remove_from_flow(map, index, end),
            (Change::Remove, _) => {
                // An emptied block would be null, which in pillar is another value than an empty mapping.
                if map.entries.len() == 1 && depth > 0 {
                    let colon_end = self.trim_back(entry.key.start);
                    self.splices.push((colon_end..colon_end, " {}".into()));
                }
                self.remove_lines(entry.key.start..end);
            }
        }
        Some(())
    }

    fn start_document(&mut self, path: &[&str], change: Change<'_>) -> Option<()> {
        let (Change::Set(value) | Change::SetInline(value) | Change::SetBlock(value)) = change else { return None };
        let separator = if self.text.is_empty() || self.text.ends_with('\n') { "" } else { "\n" };
        let end = self.text.len();
        self.splices.push((end..end, format!("{separator}{}\n", section(path, value, "", change))));
        Some(())
    }

    fn insert(&mut self, map: &Mapping, limit: usize, path: &[&str], depth: usize, change: Change<'_>) -> Option<()> {
        let (Change::Set(value) | Change::SetInline(value) | Change::SetBlock(value) | Change::Add { value, .. }) =
            change
        else {
            return None;
        };
        let path = &path[depth..];
        let entry = match change {
            Change::Add { key, .. } => flow_pair(key, value),
            _ => pair(path, value),
        };
        let Some(last) = map.entries.last() else {
            self.splices.push((limit..limit, entry));
            return Some(());
        };
        let end = self.entry_end(map, map.entries.len() - 1, limit);
        let indent = " ".repeat(self.column(last.key.start));
        if !map.is_flow {
            let above = last.mapping.as_ref().filter(|above| !above.is_flow).and_then(|above| above.entries.first());
            let lines = match (change, path, &value.kind, above) {
                (Change::Set(_), [name], Kind::Map(fields), Some(above))
                    if !fields.is_empty() && value.tag.is_none() =>
                {
                    let inner = " ".repeat(self.column(above.key.start));
                    let line = |(key, value): &(Node, Node)| {
                        format!("\n{inner}{}", pair(&[key.as_text().unwrap_or_default()], value))
                    };
                    format!("{indent}{}:{}", flow_key(name), fields.iter().map(line).collect::<String>())
                }
                (Change::Add { key, .. }, ..) => {
                    let block = emit(&Node { kind: Kind::Map(vec![(key.clone(), value.clone())]), ..key.clone() });
                    block.lines().map(|line| format!("{indent}{line}")).collect::<Vec<_>>().join("\n")
                }
                _ if depth == 0 => section(path, value, &indent, change),
                _ => laid_out(path, value, &indent, change),
            };
            self.add_line(end, &lines);
        } else if self.starts_line(last.key.start) && self.line_end(end) < limit {
            let has_comma = self.skeleton[end..self.line_end(end)].contains(&b',');
            self.splices.push((end..end, if has_comma { "" } else { "," }.into()));
            self.add_line(end, &format!("{indent}{entry}{}", if has_comma { "," } else { "" }));
        } else {
            let space = if self.skeleton[end - 1] == b':' { " " } else { "" };
            self.splices.push((end..end, format!("{space}, {entry}")));
        }
        Some(())
    }

    /// `after_key` holds the colon and the old value.
    fn replace_value(&mut self, after_key: Range<usize>, value: &str) {
        let Range { start, end } = after_key;
        let spaced = if value.is_empty() { String::new() } else { format!(" {value}") };
        let Some(colon_end) = self.skeleton[start..end].iter().position(|byte| *byte == b':').map(|at| start + at + 1)
        else {
            return self.splices.push((start..start, format!(":{spaced}")));
        };
        let first_line_end = self.text[colon_end..end].find('\n').map(|at| colon_end + at);
        match first_line_end {
            // The comment on the key's line stays.
            Some(line_end) if self.skeleton[line_end - 1] == COMMENT && self.ends_line(end) => {
                self.splices.push((colon_end..self.trim_back(line_end).max(colon_end), spaced));
                self.splices.push((line_end..self.line_end(end), String::new()));
            }
            Some(_) if self.ends_line(end) => self.splices.push((colon_end..self.line_end(end), spaced)),
            None if end > colon_end && !value.is_empty() && self.skeleton[colon_end] == b' ' => {
                let spaces = self.skeleton[colon_end..end].iter().take_while(|byte| **byte == b' ').count();
                self.splices.push((colon_end + spaces..end, value.into()));
            }
            _ => self.splices.push((colon_end..end, spaced)),
        }
    }

    fn remove_from_flow(&mut self, map: &Mapping, index: usize, end: usize) {
        let start = map.entries[index].key.start;
        let after = end + self.skeleton[end..map.end].iter().take_while(|byte| b" ,".contains(byte)).count();
        let is_last = index + 1 == map.entries.len();
        let previous_end = self.trim_back(start);
        if self.starts_line(start) && self.ends_line(after) {
            if is_last && index > 0 && !self.skeleton[end..after].contains(&b',') {
                let comma = self.skeleton[previous_end..start].iter().position(|byte| *byte == b',');
                self.splices.extend(comma.map(|at| (previous_end + at..previous_end + at + 1, String::new())));
            }
            self.remove_lines(start..after);
        } else if is_last && index > 0 && !self.skeleton[previous_end..start].contains(&COMMENT) {
            self.splices.push((previous_end..end, String::new()));
        } else {
            self.splices.push((start..after, String::new()));
        }
    }

    fn add_line(&mut self, after: usize, line: &str) {
        let end = self.line_end(after);
        self.splices.push((end..end, format!("\n{line}")));
    }

    fn remove_lines(&mut self, range: Range<usize>) {
        let end = (self.line_end(range.end) + 1).min(self.text.len());
        self.splices.push((self.line_start(range.start)..end, String::new()));
    }

    fn entry_end(&self, map: &Mapping, index: usize, limit: usize) -> usize {
        let next = map.entries.get(index + 1).map_or(limit, |next| next.key.start);
        self.trim_back(next).max(map.entries[index].key.end)
    }

    /// Steps back over white space, comments and commas.
    fn trim_back(&self, from: usize) -> usize {
        let counts = |byte: &u8| !matches!(*byte, b' ' | b'\t' | b'\n' | b',' | COMMENT);
        self.skeleton[..from].iter().rposition(counts).map_or(0, |last| last + 1)
    }

    fn line_start(&self, at: usize) -> usize {
        self.text[..at].rfind('\n').map_or(0, |end| end + 1)
    }

    fn line_end(&self, at: usize) -> usize {
        self.text[at..].find('\n').map_or(self.text.len(), |end| at + end)
    }

    fn column(&self, at: usize) -> usize {
        at - self.line_start(at)
    }

    fn starts_line(&self, at: usize) -> bool {
        self.text[self.line_start(at)..at].trim().is_empty()
    }

    fn ends_line(&self, at: usize) -> bool {
        self.skeleton[at..self.line_end(at)].iter().all(|byte| matches!(*byte, b' ' | b'\t' | COMMENT))
    }

    fn finish(&self) -> String {
        let (mut out, mut copied) = (String::new(), 0);
        for (range, new) in &self.splices {
            out.extend([&self.text[copied..range.start.max(copied)], new]);
            copied = range.end.max(copied);
        }
        out + &self.text[copied..]
    }
}

/// `a.b` and 1 make `{a: {b: 1}}`.
fn nested(path: &[&str], value: &Node) -> String {
    path.iter().rev().fold(flow(value), |inner, name| format!("{{{}: {inner}}}", flow_key(name)))
}

fn pair(path: &[&str], value: &Node) -> String {
    format!("{}: {}", flow_key(path[0]), nested(&path[1..], value))
}

/// A new entry of a block mapping.
fn laid_out(path: &[&str], value: &Node, indent: &str, change: Change<'_>) -> String {
    let (Change::SetBlock(_), [name], Kind::Map(fields), None) = (change, path, &value.kind, &value.tag) else {
        return format!("{indent}{}", pair(path, value));
    };
    let mut out = format!("{indent}{}:{}", flow_key(name), if fields.is_empty() { " {}" } else { "" });
    for (key, field) in fields {
        let written = match field.as_text() {
            Some(text) if text.contains('\n') => {
                emit(&Node { kind: Kind::Map(vec![(key.clone(), field.clone())]), ..value.clone() })
            }
            _ => flow_pair(key, field),
        };
        for line in written.lines() {
            out += &if line.is_empty() { "\n".into() } else { format!("\n{indent}  {line}") };
        }
    }
    out
}

/// A top-level key, whose entry goes on a line of its own.
fn section(path: &[&str], value: &Node, indent: &str, change: Change<'_>) -> String {
    match path {
        [name, rest @ ..] if !rest.is_empty() => {
            format!("{indent}{}:\n{}", flow_key(name), laid_out(rest, value, &format!("{indent}  "), change))
        }
        _ => laid_out(path, value, indent, change),
    }
}
