//! Jinja's settings for delimiters and white space: Salt's `jinja_env`, and a template's `#jinja2:` line.

use std::collections::BTreeMap;
use std::ops::Range;

use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::yaml::Node;
use minijinja::syntax::SyntaxConfig;

const FLAGS: [&str; 3] = ["trim_blocks", "lstrip_blocks", "keep_trailing_newline"];
const MARKS: [(&str, &str); 8] = [
    ("block_start_string", "{%"),
    ("block_end_string", "%}"),
    ("variable_start_string", "{{"),
    ("variable_end_string", "}}"),
    ("comment_start_string", "{#"),
    ("comment_end_string", "#}"),
    ("line_statement_prefix", ""),
    ("line_comment_prefix", ""),
];

/// Jinja's settings for white space and delimiters.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Dialect {
    flags: [bool; FLAGS.len()],
    marks: BTreeMap<usize, String>,
}

impl Dialect {
    /// This dialect, changed by a mapping of Jinja's settings.
    pub fn with(mut self, settings: &Node) -> Result<Self, Diagnostic> {
        let names: Vec<&str> = FLAGS.into_iter().chain(MARKS.map(|(name, _)| name)).collect();
        let fields = settings.fields(&names)?;
        for (flag, name) in self.flags.iter_mut().zip(FLAGS) {
            *flag = fields.optional(name, Node::flag)?.unwrap_or(*flag);
        }
        for (index, (name, _)) in MARKS.iter().enumerate() {
            self.marks.extend(fields.optional(name, Node::string)?.map(|mark| (index, mark)));
        }
        match self.try_syntax() {
            Ok(_) => Ok(self),
            Err(_) => Err(settings.error("these delimiters cannot be told apart").hint("give each its own start")),
        }
    }

    /// This dialect, changed by the template's own `#jinja2:` line.
    pub(super) fn for_template(&self, source: &std::sync::Arc<Source>) -> Result<Self, Diagnostic> {
        let Some((line, settings)) = header(&source.text) else { return Ok(self.clone()) };
        let at = source.line(if line.start == 0 { 1 } else { 2 });
        self.clone()
            .with(&Node::from_json(&settings))
            .map_err(|mistake| Diagnostic { place: Some(Box::new(at.place())), ..mistake })
    }

    fn marks(&self) -> [String; MARKS.len()] {
        std::array::from_fn(|index| self.marks.get(&index).cloned().unwrap_or_else(|| MARKS[index].1.into()))
    }

    pub(super) fn block_end(&self) -> &str {
        self.marks.get(&1).map_or(MARKS[1].1, String::as_str)
    }

    /// Whether rendering could change this text.
    pub(super) fn applies_to(&self, text: &str) -> bool {
        *self != Self::default() || has_jinja(text) || header(text).is_some()
    }

    fn try_syntax(&self) -> Result<SyntaxConfig, minijinja::Error> {
        let [block, block_end, variable, variable_end, comment, comment_end, statement, line_comment] = self.marks();
        let [trim_blocks, lstrip_blocks, keep_trailing_newline] = self.flags;
        SyntaxConfig::builder()
            .block_delimiters(block, block_end)
            .variable_delimiters(variable, variable_end)
            .comment_delimiters(comment, comment_end)
            .line_statement_prefix(statement)
            .line_comment_prefix(line_comment)
            .trim_blocks(trim_blocks)
            .lstrip_blocks(lstrip_blocks)
            .keep_trailing_newline(keep_trailing_newline)
            .build()
    }

    pub(super) fn syntax(&self) -> SyntaxConfig {
        self.try_syntax().unwrap_or_default()
    }
}

pub(super) fn has_jinja(text: &str) -> bool {
    ["{{", "{%", "{#"].iter().any(|opening| text.contains(opening))
}

/// The `#jinja2: {…}` line, which comes first or after a shebang. As in Salt, one that is not JSON is plain text.
pub(super) fn header(text: &str) -> Option<(Range<usize>, serde_json::Value)> {
    let start = if text.starts_with("#!") && !text.starts_with("#!/") { text.find('\n')? + 1 } else { 0 };
    let line = text[start..].split_inclusive('\n').next()?;
    let settings = serde_json::from_str(line.strip_prefix("#jinja2:")?).ok().filter(serde_json::Value::is_object)?;
    Some((start..start + line.len(), settings))
}
