//! Jinja as Salt has it, on minijinja.
//!
//! A template is prepared in two steps before minijinja sees it: [`prepass`] turns Salt's own tags into standard
//! ones, and [`rewrite`] routes its values through [`objects`], which can be changed in place as Python's can.

mod arguments;
mod dump;
mod errors;
mod filters;
mod merging;
mod methods;
mod objects;
mod prepass;
mod rewrite;
mod salt;
mod salt_filters;
mod scope;
mod serialize;
mod strings;
mod templates;

use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Location, Origin, Source};
use fleetd_shared::yaml::{self, Node};
use fleetd_shared::{limits, sync};
use minijinja::{OutputSpanKind, Value};

pub(crate) use self::objects::to_value;
use self::scope::{Scope, Session};
pub(crate) use self::templates::Templates;
use crate::{Answers, Data, Secrets, Stop, Subject};

/// What templates may do beyond computing. Pillar can open secrets; states can ask the machine; neither can do both.
pub(crate) enum Powers {
    Secrets(Arc<dyn Secrets>),
    Host(Answers),
}

/// What rendering touched, as far as secrets are concerned.
pub(crate) struct Usage {
    pub read_claims: bool,
    /// Where a secret was opened.
    pub secret: Option<Location>,
}

/// Renders for one machine. Its templates share one pillar and one set of grains, and see each other's changes.
pub(crate) struct Renderer(Arc<Session>);

impl Renderer {
    pub fn new(templates: &Arc<Templates>, subject: &Subject, pillar: &Data, powers: Powers) -> Self {
        Self(Arc::new(Session::new(templates.clone(), subject, pillar, powers)))
    }

    pub fn templates(&self) -> &Templates {
        &self.0.templates
    }

    pub fn set_answers(&self, answers: &Answers) {
        *sync::lock(&self.0.powers) = Powers::Host(answers.clone());
    }

    pub fn usage(&self) -> Usage {
        self.0.usage()
    }

    /// An SLS file as YAML. Places in it lead back to the template's own lines.
    pub fn document(&self, path: &str, sls: &str) -> Result<Node, Stop> {
        let original = self.templates().source(path)?;
        let renderers =
            original.text.strip_prefix("#!").and_then(|rest| rest.lines().next()).filter(|line| !line.starts_with('/'));
        let uses_jinja = match renderers.map(|line| line.replace(' ', "")).as_deref() {
            None | Some("jinja|yaml" | "jinja|json") => true,
            Some("yaml" | "json") => false,
            Some(other) => {
                let unsupported = original.line(1).error(format!("the renderer `{other}` is not supported"));
                return Err(unsupported.hint("use Jinja and YAML; for encrypted values, use `fleetd secret`").into());
            }
        };
        if !uses_jinja || !has_jinja(&original.text) {
            return Ok(yaml::parse(&original)?);
        }
        let scope = Scope::new(&self.0, path, Some(sls), &Data::empty_map());
        let rendered = self
            .templates()
            .environment()
            .get_template(path)
            .and_then(|template| template.render_with_spans(scope.value()));
        let (text, spans) = rendered.map_err(|error| errors::explain(&error, &scope, None))?;
        let origin = |span: minijinja::OutputSpan| {
            let template = self.templates().source(span.name())?;
            Ok(Origin {
                start: span.output_range().start,
                template,
                line: span.line(),
                verbatim: span.kind() == OutputSpanKind::Raw,
            })
        };
        let origins = spans.into_iter().map(origin).collect::<Result<_, Diagnostic>>()?;
        Ok(yaml::parse(&Arc::new(Source {
            name: original.name.clone(),
            text: within_limit(text, &original)?,
            origins,
        }))?)
    }

    pub fn file(&self, path: &str, variables: &Data) -> Result<String, Stop> {
        let original = self.templates().source(path)?;
        let scope = Scope::new(&self.0, path, None, variables);
        let rendered =
            self.templates().environment().get_template(path).and_then(|template| template.render(scope.value()));
        Ok(within_limit(rendered.map_err(|error| errors::explain(&error, &scope, None))?, &original)?)
    }

    pub fn inline(&self, text: &str, variables: &Data) -> Result<String, Stop> {
        let original = Source::new("contents", text);
        let scope = Scope::new(&self.0, "", None, variables);
        let rendered = templates::prepare(&original, "")
            .and_then(|prepared| self.templates().environment().render_named_str("", &prepared, scope.value()));
        Ok(within_limit(rendered.map_err(|error| errors::explain(&error, &scope, Some(&original)))?, &original)?)
    }
}

fn has_jinja(text: &str) -> bool {
    ["{{", "{%", "{#"].iter().any(|opening| text.contains(opening))
}

fn within_limit(text: String, template: &Arc<Source>) -> Result<String, Diagnostic> {
    if text.len() <= limits::TEXT {
        return Ok(text);
    }
    Err(template.line(1).error(format!("the output is over the limit of {}", limits::bytes(limits::TEXT))))
}

type Outcome<T = Value> = Result<T, minijinja::Error>;

#[cfg(test)]
mod tests;
