//! A Salt tree, pillar and grains in; ordered states out. No network, no store, and no command is ever run here.
//!
//! A template that asks about the host stops the compile with [`Stop::Ask`]. The caller gets the answer from the
//! machine, adds it to the [`Answers`], and compiles again.

mod compiled;
mod data;
mod declaration;
mod high;
mod jinja;
mod low;
mod order;
mod pillar;
mod sls;
pub mod target;
mod top;
mod validate;

use std::collections::BTreeSet;
use std::sync::Arc;

use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::{Diagnostic, Location};
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use fleetd_shared::state::{Call, Returned};
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::Node;

pub use self::compiled::{Body, Compiled};
pub use self::data::Data;
use self::jinja::{Powers, Renderer, Templates};

/// Compiling recurses as deeply as the limits allow, so it needs a thread with this much stack.
pub const STACK_SIZE: usize = 64 << 20;

/// The machine that something is compiled for.
#[derive(Debug, Clone)]
pub struct Subject {
    pub id: NodeId,
    pub grains: JsonMap,
    /// The grains that the server set. The rest are the machine's own claims.
    pub trusted_grains: BTreeSet<String>,
    /// SLS names from the fleet file, which add to the top file's.
    pub states: Vec<SlsName>,
    /// Mappings from the fleet file, laid over the pillar tree's in this order.
    pub pillar: Vec<Node>,
}

/// Like `web.nginx`, with the place that asked for it.
#[derive(Debug, Clone)]
pub struct SlsName {
    pub name: String,
    pub at: Option<Location>,
}

#[derive(Debug, Clone)]
pub enum Selection {
    Highstate,
    Named(Vec<String>),
}

pub trait Secrets: Send + Sync {
    /// The error is `cause; next step`.
    fn reveal(&self, name: &str) -> Result<Secret, String>;
}

/// What the machine has answered so far.
#[derive(Debug, Clone, Default)]
pub struct Answers(Vec<(Call, Option<Returned>)>);

impl Answers {
    pub fn add(&mut self, call: Call, returned: Returned) {
        self.0.push((call, Some(returned)));
    }

    /// Each answer serves once, so that two calls of `uuidgen` get two ids.
    fn take(&mut self, call: &Call) -> Option<Returned> {
        self.0.iter_mut().filter(|(asked, _)| asked == call).find_map(|(_, returned)| returned.take())
    }
}

#[derive(Debug, Clone)]
pub enum Stop {
    Ask(Box<Call>),
    Failed(Vec<Diagnostic>),
}

impl From<Diagnostic> for Stop {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::Failed(vec![diagnostic])
    }
}

/// Compiles from one fixed tree. Templates are parsed once and shared by every machine.
pub struct Compiler {
    states: Arc<Templates>,
    pillar: Arc<Templates>,
    secrets: Arc<dyn Secrets>,
    options: Options,
}

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Whether a claimed grain may lead to a secret.
    pub trust_grains: bool,
    pub nodegroups: target::Nodegroups,
}

impl Compiler {
    /// The tree holds `states/` and `pillar/`.
    pub fn new(tree: Arc<dyn Tree>, secrets: Arc<dyn Secrets>, options: Options) -> Self {
        Self {
            states: Templates::new(tree.clone(), "states/"),
            pillar: Templates::new(tree, "pillar/"),
            secrets,
            options,
        }
    }

    pub fn pillar(&self, subject: &Subject) -> Result<Data, Vec<Diagnostic>> {
        pillar::compile(&self.pillar, subject, &self.secrets, &self.options).map_err(|stop| match stop {
            Stop::Failed(diagnostics) => diagnostics,
            Stop::Ask(call) => vec![Diagnostic::error(format!("pillar cannot call {}", call.function))],
        })
    }

    pub fn compile(&self, subject: &Subject, selection: &Selection, answers: &Answers) -> Result<Compiled, Stop> {
        let (renderer, pillar) = self.renderer(subject, answers)?;
        let mut warnings = Vec::new();
        let states =
            sls::load(&renderer, &self.select(&renderer, subject, &pillar, selection)?)?.resolve(&mut warnings)?;
        let mut compiled = Compiled::new(renderer, pillar, order::sort(states)?);
        compiled.findings.extend(warnings);
        Ok(compiled)
    }

    /// Salt's `state.show_lowstate`, or for named files `state.show_low_sls`. As in Salt, the latter shows the states
    /// before `extend`, `exclude` and the `_in` requisites have acted.
    pub fn low_states(
        &self,
        subject: &Subject,
        selection: &Selection,
        answers: &Answers,
    ) -> Result<serde_json::Value, Stop> {
        let (renderer, pillar) = self.renderer(subject, answers)?;
        let high = sls::load(&renderer, &self.select(&renderer, subject, &pillar, selection)?)?;
        let states =
            if matches!(selection, Selection::Highstate) { high.resolve(&mut Vec::new())? } else { high.states };
        Ok(order::sort(states)?.iter().map(low::chunk).collect::<Result<_, _>>()?)
    }

    /// The SLS names that the top file and the fleet file give the machine.
    pub fn top(&self, subject: &Subject, answers: &Answers) -> Result<Vec<String>, Stop> {
        let (renderer, pillar) = self.renderer(subject, answers)?;
        let names = self.select(&renderer, subject, &pillar, &Selection::Highstate)?.into_iter().map(|sls| sls.name);
        Ok(names.collect::<indexmap::IndexSet<_>>().into_iter().collect())
    }

    fn renderer(&self, subject: &Subject, answers: &Answers) -> Result<(Renderer, Data), Stop> {
        let pillar = self.pillar(subject).map_err(Stop::Failed)?;
        Ok((Renderer::new(&self.states, subject, &pillar, Powers::Host(answers.clone())), pillar))
    }

    fn select(
        &self,
        renderer: &Renderer,
        subject: &Subject,
        pillar: &Data,
        selection: &Selection,
    ) -> Result<Vec<SlsName>, Stop> {
        Ok(match selection {
            Selection::Named(names) => names.iter().map(|name| SlsName { name: name.clone(), at: None }).collect(),
            Selection::Highstate => {
                let from_top = top::matches(renderer, subject, pillar, &self.options.nodegroups)?
                    .into_iter()
                    .map(|entry| entry.sls);
                from_top.chain(subject.states.iter().cloned()).collect()
            }
        })
    }
}

#[cfg(test)]
mod tests;
