//! The compiler's result: states for the agent, and the files that those states may ask for.

use std::collections::HashMap;
use std::sync::Arc;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::state::{State, Supply};

use crate::declaration::Declaration;
use crate::jinja::Renderer;
use crate::order::Ordered;
use crate::template::{self, Sources, Template};
use crate::{Answers, Data, Stop, validate};

pub struct Compiled {
    pub states: Vec<State>,
    /// Warnings, and errors that fail one state each.
    pub findings: Vec<Diagnostic>,
    /// The states that use something that fleetd lacks.
    pub unsupported: Vec<usize>,
    renderer: Renderer,
    pillar: Data,
    bodies: HashMap<Digest, Body>,
    deferred: HashMap<usize, Template>,
}

#[derive(Debug, Clone)]
pub enum Body {
    Rendered(Arc<[u8]>),
    /// A path in the tree.
    File(String),
}

impl Compiled {
    pub(crate) fn new(renderer: Renderer, pillar: Data, ordered: Vec<Ordered>) -> Self {
        let mut compiled = Self {
            states: Vec::new(),
            findings: Vec::new(),
            unsupported: Vec::new(),
            renderer,
            pillar,
            bodies: HashMap::new(),
            deferred: HashMap::new(),
        };
        for Ordered { declaration, requisites, .. } in ordered.into_iter().filter(|state| !state.prereq.is_trial) {
            let mut findings = Vec::new();
            let template = Some(&declaration)
                .filter(|state| (&*state.module, &*state.function) == ("file", "managed"))
                .map_or(Ok(None), |state| Template::of(state, compiled.renderer.templates(), &compiled.pillar));
            let is_variable = |name: &str| matches!(&template, Ok(Some(template)) if template.mentions(name, compiled.renderer.templates()));
            let mut state = State {
                id: declaration.id.clone(),
                sls: declaration.sls.clone(),
                function: format!("{}.{}", declaration.module, declaration.function),
                name: declaration.name.clone(),
                arguments: validate::arguments(
                    &declaration,
                    compiled.renderer.templates(),
                    &is_variable,
                    &mut findings,
                ),
                requisites,
                ..State::default()
            };
            if !findings.iter().any(Diagnostic::is_error) {
                findings
                    .extend(template.and_then(|template| compiled.supply(&declaration, template, &mut state)).err());
            }
            compiled
                .unsupported
                .extend(findings.iter().any(Diagnostic::is_unsupported).then_some(compiled.states.len()));
            state.fault = findings.iter().find(|finding| finding.is_error()).map(Diagnostic::one_line);
            state.warnings = findings.iter().filter(|finding| !finding.is_error()).map(Diagnostic::one_line).collect();
            compiled.states.push(state);
            compiled.findings.extend(findings);
        }
        compiled
    }

    /// The SLS files that have states, in running order.
    pub fn sls_names(&self) -> Vec<&str> {
        self.states.iter().map(|state| state.sls.as_str()).collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    /// Only the files that these states name can be had.
    pub fn body(&self, digest: Digest) -> Option<&Body> {
        self.bodies.get(&digest)
    }

    /// Renders the template of a state whose source is [`Supply::Deferred`], and makes the result available.
    pub fn render_deferred(&mut self, state: usize, answers: &Answers) -> Result<Content, Stop> {
        let template = self
            .deferred
            .get(&state)
            .cloned()
            .ok_or_else(|| Diagnostic::error("that state has no template to render"))?;
        self.renderer.set_answers(answers);
        self.renderer.restart_clock();
        let content = self.render(&template)?;
        self.deferred.remove(&state);
        Ok(content)
    }

    fn render(&mut self, template: &Template) -> Result<Content, Stop> {
        let text = template.render(&self.renderer)?;
        let content = Content::of(text.as_bytes());
        self.bodies.insert(content.digest, Body::Rendered(text.into_bytes().into()));
        Ok(content)
    }

    /// Does for a file state what needs the tree or the pillar, and removes the arguments that were for that.
    fn supply(
        &mut self,
        declaration: &Declaration,
        template: Option<Template>,
        state: &mut State,
    ) -> Result<(), Diagnostic> {
        for argument in ["contents_pillar", "template", "context", "defaults"] {
            state.arguments.shift_remove(argument);
        }
        if declaration.argument("contents_pillar").is_some() {
            state.arguments.insert("contents".into(), template::contents(declaration, &self.pillar)?.into());
        }
        let templates = self.renderer.templates();
        if let Some(source) = declaration.argument("source") {
            let Sources { candidates, path } = Sources::choose(templates, source, |path| templates.contains(path))?;
            state.arguments.insert("source".into(), candidates.into());
            if let Some(path) = path.filter(|_| template.is_none()) {
                let (path, content) = templates.content(&path)?;
                self.bodies.insert(content.digest, Body::File(path));
                state.source = Some(Supply::Ready(content));
            }
        }
        let Some(template) = template else { return Ok(()) };
        // Whatever the host answered while the SLS files were rendered may be out of date by the time this state runs.
        self.renderer.set_answers(&Answers::default());
        state.source = Some(match self.render(&template) {
            Ok(content) => Supply::Ready(content),
            Err(Stop::Ask(_)) => {
                self.deferred.insert(self.states.len(), template);
                Supply::Deferred
            }
            Err(Stop::Failed(mut mistakes)) => {
                let mistake = mistakes.remove(0);
                return Err(mistake.note(format!("in the template of `{}`, at {}", declaration.id, declaration.at)));
            }
        });
        state.arguments.shift_remove("contents");
        state.arguments.entry("source").or_insert_with(|| "salt://".into());
        Ok(())
    }
}
