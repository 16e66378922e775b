//! Mistakes in users' files: the cause, the place and the next step.

use std::fmt;
use std::sync::{Arc, OnceLock};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::{Deserialize, Serialize};

use crate::text::{self, printable};

/// The start of the note that shows a template's output around a mistake.
pub(crate) const RENDERED_LINES: &str = "after Jinja, the lines around it are:";

/// What is wrong and what to do about it, from code that does not know the place. [`Location::explain`] adds that.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    pub cause: String,
    pub next_step: Option<String>,
}

impl Problem {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), next_step: None }
    }

    pub fn next(self, step: impl Into<String>) -> Self {
        Self { next_step: Some(step.into()), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.next_step {
            Some(next_step) => write!(f, "{}; {next_step}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl std::error::Error for Problem {}

impl From<String> for Problem {
    fn from(cause: String) -> Self {
        Self::new(cause)
    }
}

impl From<&str> for Problem {
    fn from(cause: &str) -> Self {
        Self::new(cause)
    }
}

/// For the edges, where an error is only ever shown or sent as text.
impl From<Problem> for String {
    fn from(problem: Problem) -> Self {
        problem.to_string()
    }
}

/// Whether a diagnostic stops the work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Warning,
}

/// One mistake in a user's file, ready to be shown.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Diagnostic {
    pub severity: Severity,
    pub message: String,
    pub place: Option<Box<Place>>,
    pub hint: Option<String>,
    pub notes: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<Topic>,
}

/// The kinds of mistake that are treated apart.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    /// Something that Salt has and fleetd lacks, such as `the state function lvm.lv_present`.
    Unsupported(String),
    /// A value that another machine's grains or pillar might have.
    Undefined,
    /// A slip for one of a state's arguments, without which no state of the run is safe to apply.
    Misspelt,
}

/// Where in a file a mistake is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Place {
    pub file: String,
    /// Lines and columns count from 1, in characters.
    pub line: usize,
    pub column: usize,
    pub width: usize,
    /// The line's text.
    pub excerpt: String,
}

impl Diagnostic {
    pub fn error(message: impl Into<String>) -> Self {
        let (severity, message) = (Severity::Error, message.into());
        Self { severity, message, place: None, hint: None, notes: Vec::new(), topic: None }
    }

    pub fn lacking(self, what: impl Into<String>) -> Self {
        Self { topic: Some(Topic::Unsupported(what.into())), ..self }
    }

    pub fn undefined(self) -> Self {
        Self { topic: Some(Topic::Undefined), ..self }
    }

    pub fn misspelt(self) -> Self {
        Self { topic: Some(Topic::Misspelt), ..self }
    }

    pub fn is_unsupported(&self) -> bool {
        matches!(self.topic, Some(Topic::Unsupported(_)))
    }

    pub fn into_warning(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// For a line that may hold a password.
    pub fn without_excerpt(self) -> Self {
        let Some(place) = &self.place else { return self };
        Self { message: format!("{}:{}: {}", place.file, place.line, self.message), place: None, ..self }
    }

    /// Every piece of text in it, for masking secrets.
    pub fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let excerpt = self.place.as_mut().map(|place| &mut place.excerpt);
        std::iter::once(&mut self.message).chain(&mut self.hint).chain(&mut self.notes).chain(excerpt)
    }

    /// The form for a log or a state's comment.
    pub fn one_line(&self) -> String {
        let place = self.place.as_ref().map(|place| format!("{}:{}: ", place.file, place.line)).unwrap_or_default();
        let hint = self.hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default();
        format!("{place}{}{hint}", self.message)
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = if self.is_error() { Level::ERROR } else { Level::WARNING };
        let mut group = Group::with_title(level.primary_title(printable(&self.message)));
        if let Some(place) = &self.place {
            let offset = |column| place.excerpt.char_indices().nth(column).map_or(place.excerpt.len(), |(at, _)| at);
            let start = place.column.saturating_sub(1);
            let marked = AnnotationKind::Primary.span(offset(start)..offset(start.saturating_add(place.width)));
            let snippet = Snippet::source(&place.excerpt).path(printable(&place.file)).line_start(place.line);
            group = group.element(snippet.annotation(marked));
        }
        group = group.elements(self.notes.iter().map(|note| Level::NOTE.message(printable(note))));
        group = group.elements(self.hint.iter().map(|hint| Level::HELP.with_name("hint").message(printable(hint))));
        f.write_str(&Renderer::plain().render(&[group]))
    }
}

impl std::error::Error for Diagnostic {}

/// Several mistakes as one error.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\n\n"))
    }
}

impl std::error::Error for Diagnostics {}

/// Text that mistakes can be found in: a file, or what a template made of one.
#[derive(Debug)]
pub struct Source {
    pub name: String,
    pub text: String,
    /// For a template's output, where each stretch of it came from, in order.
    pub origins: Vec<Origin>,
    /// Readers try one form after another and drop the errors, so an error must not cost a pass over the text.
    line_starts: OnceLock<Vec<usize>>,
}

/// The line of a template that a stretch of its output came from.
#[derive(Debug)]
pub struct Origin {
    /// A byte offset into the output.
    pub start: usize,
    pub template: Arc<Source>,
    pub line: usize,
    /// Whether the stretch was copied, so that its lines are the template's own.
    pub verbatim: bool,
}

impl Source {
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Arc<Self> {
        Self::rendered(name, text, Vec::new())
    }

    pub fn rendered(name: impl Into<String>, text: impl Into<String>, origins: Vec<Origin>) -> Arc<Self> {
        Arc::new(Self { name: name.into(), text: text.into(), origins, line_starts: OnceLock::new() })
    }

    pub fn decode(name: impl Into<String>, bytes: &[u8]) -> Result<Arc<Self>, Diagnostic> {
        match text::decode(bytes) {
            Ok(text) => Ok(Self::new(name, text)),
            Err(line) => {
                let lossy = Self::new(name, text::decode_lossy(bytes));
                Err(lossy.line(line).error("the file is not UTF-8 text").hint("save it as UTF-8"))
            }
        }
    }

    /// Reads a configuration file that may be absent.
    pub fn read(path: &std::path::Path, limit: usize) -> Result<Option<Arc<Self>>, Diagnostic> {
        if !crate::presence::has_file(path)? {
            return Ok(None);
        }
        let bytes = crate::fs::if_exists(crate::fs::read_limited(path, limit))
            .map_err(|error| crate::presence::unreadable(path, error))?;
        bytes.map(|bytes| Self::decode(path.display().to_string(), &bytes)).transpose()
    }

    /// A whole line, less its indentation.
    pub fn line(self: &Arc<Self>, line: usize) -> Location {
        let text = self.line_text(line);
        let indent = text.chars().take_while(|c| c.is_whitespace()).count();
        Location { source: self.clone(), line, column: indent + 1, width: text.trim().chars().count() }
    }

    fn line_text(&self, line: usize) -> &str {
        self.text[self.start_of(line)..].split('\n').next().unwrap_or_default()
    }

    fn line_starts(&self) -> &[usize] {
        let later = || self.text.match_indices('\n').map(|(offset, _)| offset + 1);
        self.line_starts.get_or_init(|| [0].into_iter().chain(later()).collect())
    }

    fn start_of(&self, line: usize) -> usize {
        self.line_starts().get(line.saturating_sub(1)).copied().unwrap_or(self.text.len())
    }

    fn line_at(&self, offset: usize) -> usize {
        self.line_starts().partition_point(|start| *start <= offset)
    }
}

/// A stretch of one line. It is cheap to keep, and becomes a [`Place`] only when something is wrong.
#[derive(Clone)]
pub struct Location {
    pub source: Arc<Source>,
    pub line: usize,
    pub column: usize,
    pub width: usize,
}

impl Location {
    pub fn error(&self, message: impl Into<String>) -> Diagnostic {
        let diagnostic = Diagnostic { place: Some(Box::new(self.place())), ..Diagnostic::error(message) };
        let rendered = self.source.line_text(self.line);
        match self.in_template() {
            Some(original) if original.source.line_text(original.line) != rendered => {
                diagnostic.note(format!("Jinja turned this into: {}", text::abridge(rendered.trim(), 200)))
            }
            _ => diagnostic,
        }
    }

    /// For a mistake in the YAML itself, whose cause in a template's output is often on a line nearby.
    pub(crate) fn error_among_lines(&self, message: impl Into<String>) -> Diagnostic {
        const AROUND: usize = 3;
        const LONGEST: usize = 200;
        if self.source.origins.is_empty() {
            return self.error(message);
        }
        let last = self.source.line_at(self.source.text.trim_end().len()).min(self.line + AROUND).max(self.line);
        let mut note = RENDERED_LINES.to_owned();
        for number in self.line.saturating_sub(AROUND).max(1)..=last {
            let text = self.source.line_text(number);
            // A secret that was cut short might not be recognised and masked.
            let text = if text.len() > LONGEST { "(a long line)" } else { text };
            let mark = if number == self.line { '>' } else { ' ' };
            note.push_str(&format!("\n{mark} {number:>4} | {text}"));
        }
        self.error(message).note(note)
    }

    /// An error at this place, with the problem's next step as its hint.
    pub fn explain(&self, problem: impl Into<Problem>) -> Diagnostic {
        let Problem { cause, next_step } = problem.into();
        self.error(cause).hint(next_step.as_deref().unwrap_or("correct this value"))
    }

    pub fn place(&self) -> Place {
        let Self { source, line, column, width } = self.in_template().unwrap_or_else(|| self.clone());
        let excerpt = text::abridge(source.line_text(line), 1000).into_owned();
        Place { file: source.name.clone(), line, column, width: width.max(1), excerpt }
    }

    /// The file that someone typed this in, which for a template's output is the template.
    pub(crate) fn written_in(&self) -> Arc<Source> {
        self.in_template().map_or_else(|| self.source.clone(), |original| original.source)
    }

    /// The line of the template that produced this place.
    fn in_template(&self) -> Option<Self> {
        let Source { text, origins, .. } = &*self.source;
        let line_start = self.source.start_of(self.line);
        let before = text[line_start..].chars().take(self.column.saturating_sub(1));
        let offset = line_start + before.map(char::len_utf8).sum::<usize>();
        let origin = origins[..origins.partition_point(|origin| origin.start <= offset)].last()?;
        let lines_in =
            if origin.verbatim { self.source.line_at(offset) - self.source.line_at(origin.start) } else { 0 };
        let original = origin.template.line(origin.line + lines_in);
        let unchanged = origin.template.line_text(original.line) == self.source.line_text(self.line);
        Some(if unchanged { Self { column: self.column, width: self.width, ..original } } else { original })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.place();
        write!(f, "{}:{}", place.file, place.line)
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
