//! Evens out a file's white space. Lines stay lines, and quotes, styles and comments stay as they were written.

use std::sync::Arc;

use super::outline::{BLOCK_SCALAR, COMMENT, Outline, SCALAR};
use super::parse_with_references;
use crate::diagnostic::{Diagnostic, Source};

const STEP: usize = 2;

/// The result is parsed again, and refused unless it means the same.
pub fn format(source: &Arc<Source>) -> Result<String, Diagnostic> {
    let before = parse_with_references(source)?;
    let formatted = lay_out(&source.text);
    // A final line break would become part of a `|` block that ends the file without one.
    let unended = formatted.strip_suffix('\n').unwrap_or(&formatted).to_owned();
    let means_the_same =
        |text: &String| parse_with_references(&Source::new("", text)).is_ok_and(|after| after.means(&before));
    [formatted, unended].into_iter().find(means_the_same).ok_or_else(|| {
        Diagnostic::error(format!("{} cannot be formatted without changing its meaning", source.name))
            .hint("look for a `|` or `>` that is empty or stands on a line of its own, and write that value in quotes")
    })
}

/// One level of block structure, with its column before and after.
#[derive(Clone, Copy, Default)]
struct Level {
    old: usize,
    new: usize,
    is_list: bool,
}

#[derive(Default)]
struct Layout<'a> {
    out: String,
    levels: Vec<Level>,
    flow_depth: usize,
    /// Comment lines and blank ones, with their columns. They wait for the line that they stand above.
    waiting: Vec<(usize, &'a str)>,
}

struct Token<'a> {
    kind: u8,
    text: &'a str,
    column: usize,
    space_before: &'a str,
}

fn lay_out(text: &str) -> String {
    let mut layout = Layout::default();
    let mut start = 0;
    // A scalar of several lines is part of one line here.
    for skeleton in Outline::of(text).skeleton.split(|byte| *byte == b'\n') {
        layout.line(&tokens(&text[start..start + skeleton.len()], skeleton));
        start += skeleton.len() + 1;
    }
    while layout.waiting.pop_if(|(_, comment)| comment.is_empty()).is_some() {}
    let levels = std::mem::take(&mut layout.levels);
    layout.write_waiting(&levels, Level::default());
    layout.out
}

fn tokens<'a>(line: &'a str, skeleton: &[u8]) -> Vec<Token<'a>> {
    let (mut tokens, mut end) = (Vec::new(), 0);
    while let Some(space) = skeleton[end..].iter().position(|byte| !b" \t".contains(byte)) {
        let (start, kind) = (end + space, skeleton[end + space]);
        let goes_on = |byte: &&u8| match kind {
            SCALAR | BLOCK_SCALAR | COMMENT => **byte == kind,
            b'[' | b']' | b'{' | b'}' | b',' | b':' => false,
            _ => **byte > b' ' && !b"[]{},".contains(byte),
        };
        let space_before = &line[end..start];
        end = start + 1 + skeleton[start + 1..].iter().take_while(goes_on).count();
        tokens.push(Token { kind, text: &line[start..end], column: start, space_before });
    }
    tokens
}

impl<'a> Layout<'a> {
    fn line(&mut self, tokens: &[Token<'a>]) {
        let Some(first) = tokens.first() else { return self.waiting.push((0, "")) };
        if first.kind == COMMENT {
            return self.waiting.push((first.column, first.text.trim_end()));
        }
        let above = self.levels.clone();
        let indent = if self.flow_depth > 0 {
            let inside = self.owner().new + STEP * self.flow_depth;
            self.write_waiting(&[], Level { new: inside, ..Level::default() });
            if b"]}".contains(&first.kind) { inside - STEP } else { inside }
        } else {
            self.enter(first);
            self.write_waiting(&above, self.owner());
            self.owner().new
        };
        self.indent(indent);
        self.token(first);
        for (before, token) in tokens.iter().zip(&tokens[1..]) {
            self.out.push_str(space_between(before, token));
            let starts_collection = token.text == "-" || (token.kind == SCALAR && has_key(tokens));
            if before.kind == b'-' && before.text == "-" && starts_collection {
                self.enter(token);
            }
            match token.kind {
                BLOCK_SCALAR => self.block_scalar(token.text, tokens),
                _ => self.token(token),
            }
        }
        self.out.push('\n');
        if first.kind == b'%' || (first.kind != SCALAR && ["---", "..."].contains(&first.text)) {
            self.levels.clear();
        }
    }

    fn owner(&self) -> Level {
        self.levels.last().copied().unwrap_or_default()
    }

    /// Makes the level that starts with this token the innermost. A list may share its column with the key above it.
    fn enter(&mut self, token: &Token<'_>) {
        let (old, is_list) = (token.column, token.kind == b'-' && token.text == "-");
        while self.levels.pop_if(|level| level.old > old || (level.old == old && level.is_list && !is_list)).is_some() {
        }
        if !self.levels.last().is_some_and(|level| level.old == old && level.is_list == is_list) {
            self.levels.push(Level { old, new: self.levels.last().map_or(0, |outer| outer.new + STEP), is_list });
        }
    }

    /// A comment goes with the next line, unless it lines up with a level above.
    fn write_waiting(&mut self, above: &[Level], next: Level) {
        for (column, comment) in std::mem::take(&mut self.waiting) {
            if !comment.is_empty() {
                let level = [next].iter().chain(above).find(|level| level.old == column && !above.is_empty()).copied();
                // Under a key with nothing in it, a comment is often the entry that was switched off.
                let nested = above.last().filter(|last| column > last.old.max(next.old)).map(|last| last.new + STEP);
                self.indent(level.map(|level| level.new).or(nested).unwrap_or(next.new));
                self.out.extend([comment, "\n"]);
            } else if !self.out.is_empty() && !self.out.ends_with("\n\n") {
                self.out.push('\n');
            }
        }
    }

    fn token(&mut self, token: &Token<'_>) {
        match token.kind {
            b'[' | b'{' => self.flow_depth += 1,
            b']' | b'}' => self.flow_depth = self.flow_depth.saturating_sub(1),
            COMMENT => return self.out.push_str(token.text.trim_end()),
            _ => {}
        }
        for (index, line) in token.text.split('\n').enumerate() {
            let trimmed = line.trim_matches([' ', '\t']);
            if index > 0 {
                self.out.push('\n');
                self.indent(if trimmed.is_empty() { 0 } else { self.owner().new + STEP * (self.flow_depth + 1) });
            }
            // A backslash may make the space after it count.
            self.out.push_str(if trimmed.ends_with('\\') { line.trim_start_matches([' ', '\t']) } else { trimmed });
        }
    }

    /// Moves the block as a whole, because all of its own white space is content.
    fn block_scalar(&mut self, block: &str, line: &[Token<'_>]) {
        let spaces = |line: &str| line.len() - line.trim_start_matches(' ').len();
        let states_its_indent =
            line.iter().any(|token| b"|>".contains(&token.kind) && token.text.contains(|c: char| c.is_ascii_digit()));
        let (old, new) = if states_its_indent {
            (self.owner().old, self.owner().new)
        } else {
            (block.split('\n').find(|line| spaces(line) < line.len()).map_or(0, spaces), self.owner().new + STEP)
        };
        for line in block.split('\n').skip(1) {
            let content = &line[spaces(line).min(old)..];
            self.out.push('\n');
            self.indent(if content.is_empty() { 0 } else { new });
            self.out.push_str(content);
        }
    }

    fn indent(&mut self, columns: usize) {
        self.out.extend(std::iter::repeat_n(' ', columns));
    }
}

fn has_key(line: &[Token<'_>]) -> bool {
    line.iter().take_while(|token| !b"[{".contains(&token.kind)).any(|token| token.kind == b':')
}

fn space_between<'a>(before: &Token<'_>, token: &Token<'a>) -> &'a str {
    match (before.kind, token.kind) {
        // People line their comments up.
        (_, COMMENT) if !token.space_before.contains('\t') => token.space_before,
        (_, BLOCK_SCALAR) => "",
        (_, COMMENT) | (b':' | b'!', _) => " ",
        (b'[' | b'{', _) | (_, b']' | b'}' | b',') | (SCALAR, b':') => "",
        _ => " ",
    }
}
