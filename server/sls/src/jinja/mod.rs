//! Jinja as Salt has it, on minijinja.
//!
//! A template is prepared in two steps before minijinja sees it: [`prepass`] turns Salt's own tags into standard
//! ones, and [`rewrite`] routes its values through [`python`], where they behave as Python's do.

mod arguments;
mod dialect;
pub(crate) mod encrypted;
mod errors;
mod filters;
mod functions;
mod globals;
mod imports;
pub(crate) mod pipeline;
mod prepass;
mod python;
mod rewrite;
pub(crate) mod scan;
mod scope;
mod templates;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use fleetd_shared::diagnostic::{Diagnostic, Location, Origin, Source};
use fleetd_shared::secret::Secret;
use fleetd_shared::yaml::Node;
use fleetd_shared::{limits, sync};
use minijinja::{OutputSpan, OutputSpanKind, Value};

pub use self::dialect::Dialect;
pub(crate) use self::filters::serialize::serialized;
use self::pipeline::{Format, Pipeline};
pub(crate) use self::python::convert::to_value;
use self::scope::{Compilation, Scope};
pub(crate) use self::templates::Templates;
use crate::memory::Budget;
use crate::{Answers, Data, SecretFinder, Secrets, Stop, Subject, secret_use};

/// What templates may do beyond computing. Pillar can open secrets; states can ask the machine; neither can do both.
pub(crate) enum Powers {
    Secrets(Arc<dyn Secrets>),
    Host(Answers),
}

/// What rendering touched, as far as secrets are concerned.
#[derive(Clone, Default)]
pub(crate) struct Usage {
    pub read_claims: bool,
    /// Where a secret was opened.
    pub secret: Option<Location>,
}

/// An SLS file after Jinja.
pub(crate) struct Rendered {
    pub source: Arc<Source>,
    format: Format,
}

/// The names that templates can use, for the manual.
pub struct Vocabulary {
    pub filters: Vec<&'static str>,
    pub lacking_filters: Vec<&'static str>,
    pub tests: Vec<&'static str>,
    pub globals: Vec<String>,
    /// The functions of `salt[…]` that the server answers itself.
    pub functions: Vec<&'static str>,
}

pub fn vocabulary() -> Vocabulary {
    let mut environment = minijinja::Environment::empty();
    globals::register(&mut environment);
    Vocabulary {
        filters: filters::names(),
        lacking_filters: filters::LACKING.into(),
        tests: filters::predicates::names(),
        globals: environment.globals().map(|(name, _)| name.into()).collect(),
        functions: functions::own_names(),
    }
}

/// Renders for one machine. Its templates share one pillar and one set of grains, and see each other's changes.
pub(crate) struct Renderer(Arc<Compilation>);

impl Renderer {
    pub fn new(templates: &Arc<Templates>, subject: &Subject, pillar: &Data, powers: Powers) -> Self {
        Self(Arc::new(Compilation::new(templates.clone(), subject, pillar, powers)))
    }

    pub fn templates(&self) -> &Templates {
        &self.0.templates
    }

    pub fn set_answers(&self, answers: &Answers) {
        *sync::lock(&self.0.powers) = Powers::Host(answers.clone());
    }

    /// Says which of the pillar's values are secrets.
    pub fn with_secrets(self, secrets: Vec<Secret>) -> Self {
        *sync::lock(&self.0.known_secrets) = secrets;
        self
    }

    pub fn secret_finder(&self) -> SecretFinder {
        SecretFinder::new(sync::lock(&self.0.known_secrets).iter())
    }

    pub fn restart_clock(&self) {
        *sync::lock(&self.0.started) = Instant::now();
    }

    pub fn grains(&self) -> Data {
        python::convert::to_data(&self.0.grains).unwrap_or(Data::Null)
    }

    pub fn usage(&self) -> Usage {
        self.0.usage()
    }

    /// What an SLS file gives for every machine, unless it depends on the machine or has a mistake.
    pub fn for_all_machines(&self, path: &str) -> Option<Rendered> {
        let nobody = Subject::nobody();
        let renderer = Self::new(&self.0.templates, &nobody, &Data::empty_map(), Powers::Host(Answers::default()));
        let rendered = renderer.sls(path, "", &Data::empty_map()).ok()?;
        (!renderer.0.has_read_machine.load(Relaxed)).then_some(rendered)
    }

    /// An SLS file as a tree. Places in it lead back to the template's own lines.
    pub fn document(&self, path: &str, sls: &str, variables: &Data) -> Result<Node, Stop> {
        Ok(self.parse(&self.sls(path, sls, variables)?)?)
    }

    pub fn sls(&self, path: &str, sls: &str, variables: &Data) -> Result<Rendered, Stop> {
        let pipeline = Pipeline::of(&self.templates().source(path)?, Pipeline::USUAL)?;
        let mut source = self.templates().checked_source(path)?;
        let dialect = &self.templates().options.sls_dialect;
        if pipeline.jinja && dialect.applies_to(&source.text) {
            source = self.render(&source, &Scope::new(&self.0, path, Some(sls), variables), dialect)?;
        }
        Ok(Rendered { source, format: pipeline.format.unwrap_or(Format::Yaml) })
    }

    pub fn parse(&self, Rendered { source, format }: &Rendered) -> Result<Node, Diagnostic> {
        let edition = self.templates().edition();
        let document = format.parse(source, edition)?;
        edition.refuse(|| secret_use::altered_by_yaml(source, &document, &sync::lock(&self.0.known_secrets)))?;
        Ok(document)
    }

    pub fn file(&self, path: &str, variables: &Data) -> Result<String, Stop> {
        self.text(&self.templates().source(path)?, path, variables)
    }

    pub fn inline(&self, text: &str, variables: &Data) -> Result<String, Stop> {
        self.text(&Source::new("contents", text), "", variables)
    }

    fn text(&self, template: &Arc<Source>, path: &str, variables: &Data) -> Result<String, Stop> {
        let scope = Scope::new(&self.0, path, None, variables);
        let rendered = self.output(template, &scope, &self.templates().options.file_dialect, false)?;
        Ok(Arc::try_unwrap(rendered).map_or_else(|shared| shared.text.clone(), |source| source.text))
    }

    /// For output that is parsed, and whose mistakes must lead back to the template's lines.
    fn render(&self, template: &Arc<Source>, scope: &Arc<Scope>, dialect: &Dialect) -> Result<Arc<Source>, Stop> {
        self.output(template, scope, dialect, true)
    }

    /// A scope with no path is for text that is not a file.
    fn output(
        &self,
        template: &Arc<Source>,
        scope: &Arc<Scope>,
        dialect: &Dialect,
        keeps_origins: bool,
    ) -> Result<Arc<Source>, Stop> {
        let dialect = dialect.for_template(template)?;
        let environment = self.templates().environment(&dialect);
        let _budget = (!self.templates().edition().is_first()).then(|| Budget::start(limits::TEMPLATE_MEMORY));
        sync::lock(&self.0.dice).stir(&scope.path);
        let rendered = self.0.check_time().and_then(|()| match scope.path.as_str() {
            "" => {
                let prepared = templates::prepare(template, "", &dialect)?;
                Ok((environment.render_named_str("", &prepared, scope.value())?, Vec::new()))
            }
            path if !keeps_origins => Ok((environment.get_template(path)?.render(scope.value())?, Vec::new())),
            path => {
                let (text, spans) = environment.get_template(path)?.render_with_spans(scope.value())?;
                Ok((text, spans.iter().filter_map(|span| self.origin(span)).collect()))
            }
        });
        let (mut text, origins) = rendered.map_err(|error| errors::explain(&error, scope, template))?;
        if text.len() > limits::TEXT {
            let too_long =
                template.line(1).error(format!("the output is over the limit of {}", limits::bytes(limits::TEXT)));
            return Err(too_long.hint("look for a runaway loop").into());
        }
        // Jinja drops a template's last line break, and Salt puts it back for the outermost.
        text.extend(template.text.ends_with('\n').then_some('\n'));
        Ok(Source::rendered(&template.name, text, origins))
    }

    fn origin(&self, span: &OutputSpan) -> Option<Origin> {
        Some(Origin {
            start: span.output_range().start,
            template: self.templates().source(span.name()).ok()?,
            line: span.line(),
            verbatim: span.kind() == OutputSpanKind::Raw,
        })
    }
}

type Outcome<T = Value> = Result<T, minijinja::Error>;

#[cfg(test)]
mod tests;
