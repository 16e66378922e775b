//! The compiler's result: states for the agent, and the files that those states may ask for.

use std::borrow::Cow;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::limits;
use fleetd_shared::state::State;

use crate::jinja::Renderer;
use crate::order::{Ordered, Sorted};
use crate::supply::{Body, Supplier};
use crate::template::Template;
use crate::{Answers, Data, SecretFinder, Stop, secret_use, validate};

/// A machine's states in the order in which they run, and the source of the files that they need.
pub struct Compiled {
    pub states: Vec<State>,
    /// What their `group_requisites` name.
    pub groups: Vec<Vec<usize>>,
    /// Warnings, and errors that fail one state each.
    pub findings: Vec<Diagnostic>,
    /// The states that use something that fleetd lacks.
    pub unsupported: Vec<usize>,
    supplier: Supplier,
    /// For the secrets that are in the machine's pillar.
    secrets: SecretFinder,
}

impl Compiled {
    pub(crate) fn new(renderer: Renderer, pillar: Data, sorted: Sorted) -> Self {
        let secrets = renderer.secret_finder();
        let (supplier, Sorted { states: ordered, groups }) = (Supplier::new(renderer, pillar), sorted);
        let mut compiled =
            Self { states: Vec::new(), groups, findings: Vec::new(), unsupported: Vec::new(), supplier, secrets };
        ordered.into_iter().filter(|state| !state.prereq.is_trial).for_each(|state| compiled.add(state));
        compiled
    }

    fn add(&mut self, Ordered { declaration, requisites, mistakes: mut findings, .. }: Ordered) {
        let Supplier { renderer, pillar, .. } = &self.supplier;
        let template = Template::of(&declaration, renderer, pillar);
        let mut state = State {
            id: declaration.id.clone(),
            sls: declaration.sls.clone(),
            function: declaration.full_function(),
            name: declaration.name.clone(),
            arguments: validate::arguments(&declaration, renderer.templates(), &mut findings),
            requisites: requisites.on_states,
            group_requisites: requisites.on_groups,
            edition: renderer.templates().edition(),
            ..State::default()
        };
        if !findings.iter().any(Diagnostic::is_error) {
            findings
                .extend(template.and_then(|template| self.supplier.supply(&declaration, template, &mut state)).err());
        }
        if !self.secrets.forms().is_empty() && !self.supplier.renderer.templates().edition().is_first() {
            findings.extend(secret_use::in_service(&declaration, &state, &self.secrets));
            state.secrets = secret_use::in_files(&state, &self.supplier.bodies, &self.secrets);
        }
        self.unsupported.extend(findings.iter().any(Diagnostic::is_unsupported).then_some(self.states.len()));
        state.fault = findings.iter().find(|finding| finding.is_error()).map(Diagnostic::one_line);
        state.warnings = findings.iter().filter(|finding| !finding.is_error()).map(Diagnostic::one_line).collect();
        self.states.push(state);
        self.findings.extend(findings);
    }

    /// The SLS files that have states, in running order.
    pub fn sls_names(&self) -> Vec<&str> {
        self.states.iter().map(|state| state.sls.as_str()).collect::<indexmap::IndexSet<_>>().into_iter().collect()
    }

    /// Only the files that these states name can be had.
    pub fn body(&self, digest: Digest) -> Option<&Body> {
        self.supplier.bodies.get(&digest)
    }

    /// `None` for a file that is too large to show, or is not text.
    pub fn text_of(&self, content: Content) -> Option<Cow<'_, str>> {
        if content.size > limits::DIFF as u64 {
            return None;
        }
        let text: Cow<'_, str> = match self.body(content.digest)? {
            Body::Rendered(bytes) => str::from_utf8(bytes).ok()?.into(),
            Body::File(path) => self.supplier.renderer.templates().exact_text(path, limits::DIFF).ok()?.into(),
        };
        (!text.contains('\0')).then_some(text)
    }

    /// Renders a template that was left until its state runs, and makes the result available.
    pub fn render_deferred(&mut self, ticket: usize, answers: &Answers) -> Result<Content, Stop> {
        self.supplier.render_deferred(ticket, answers)
    }
}
