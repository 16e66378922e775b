//! A Salt tree, pillar and grains in; ordered states out. No network, no store, and no command is ever run here.
//!
//! A template that asks about the host stops the compile with [`Stop::Ask`]. The caller gets the answer from the
//! machine, adds it to the [`Answers`], and compiles again.

mod compiled;
mod data;
mod declaration;
mod finder;
mod folder;
mod formulas;
mod high;
mod jinja;
mod memory;
mod misnamed;
mod needs;
mod order;
mod pillar;
mod preview;
mod secret_use;
mod secrets;
mod shapes;
mod sls;
mod supply;
mod survey;
pub mod target;
mod template;
mod top;
mod validate;

use std::collections::BTreeSet;
use std::sync::Arc;

use fleetd_shared::JsonMap;
use fleetd_shared::diagnostic::{Diagnostic, Location, Problem, Source, Topic};
use fleetd_shared::digest::{Digest, random};
use fleetd_shared::names::NodeId;
use fleetd_shared::secret::Secret;
use fleetd_shared::state::{Call, Returned};
use fleetd_shared::tree::Tree;
use fleetd_shared::yaml::Node;
use serde_json::{Value, json};

pub use self::compiled::Compiled;
pub use self::data::Data;
pub use self::formulas::{built_in, with_formulas};
use self::high::High;
pub use self::jinja::{Dialect, Vocabulary, vocabulary};
use self::jinja::{Powers, Renderer, Templates};
pub use self::misnamed::{is_meant_as_top_file, misnamed_file};
use self::order::{Ordered, Sorted};
pub use self::pillar::PillarRules;
pub use self::preview::{Preview, Written, files_of};
pub use self::secrets::{PillarText, SHORTEST_SECRET, SecretFinder};
pub use self::supply::Body;
use self::template::Template;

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
    pub occasion: Occasion,
}

impl Subject {
    fn nobody() -> Self {
        Self {
            id: "nobody".parse().expect("that is an id"),
            grains: JsonMap::new(),
            trusted_grains: BTreeSet::new(),
            states: Vec::new(),
            pillar: Vec::new(),
            occasion: Occasion::now(),
        }
    }
}

/// What differs between two compiles for one machine, and must not differ between the replays of one.
#[derive(Debug, Clone)]
pub struct Occasion {
    /// A dry run.
    pub test: bool,
    /// Whom the states run as.
    pub user: String,
    now: jiff::Timestamp,
    seed: Digest,
}

impl Occasion {
    pub fn now() -> Self {
        Self { test: false, user: "root".into(), now: jiff::Timestamp::now(), seed: Digest::of(random::<32>()) }
    }
}

/// Like `web.nginx`, with the place that asked for it.
#[derive(Debug, Clone)]
pub struct SlsName {
    pub name: String,
    pub at: Option<Location>,
}

/// Which states to compile.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub enum Selection {
    Highstate,
    Named(Vec<String>),
    /// One ID of these files, with what it needs.
    Id(String, Vec<String>),
    /// One state that is in no file: its function, and its arguments with `name`.
    Single(String, JsonMap),
}

/// Where pillar gets the value of a named secret.
pub trait Secrets: Send + Sync {
    fn reveal(&self, name: &str) -> Result<Secret, Problem>;

    /// Every value that `reveal` can give.
    fn all(&self) -> Vec<&Secret>;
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

/// Why a compile ended early: a question for the machine, or mistakes.
#[derive(Debug, Clone)]
pub enum Stop {
    /// With the line that asks.
    Ask(Box<Call>, Location),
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
}

/// The fleet's settings that bear on compiling.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub pillar: PillarRules,
    pub nodegroups: target::Nodegroups,
    pub sls_dialect: Dialect,
    pub file_dialect: Dialect,
}

impl Compiler {
    /// The tree holds `states/` and `pillar/`.
    pub fn new(tree: Arc<dyn Tree>, secrets: Arc<dyn Secrets>, options: Options) -> Self {
        let options = Arc::new(options);
        Self {
            states: Templates::new(tree.clone(), "states/", options.clone()),
            pillar: Templates::new(tree, "pillar/", options),
            secrets,
        }
    }

    pub fn pillar(&self, subject: &Subject) -> Result<Data, Vec<Diagnostic>> {
        pillar::compile(&self.pillar, subject, &self.secrets).map_err(|stop| match stop {
            Stop::Failed(diagnostics) => diagnostics,
            Stop::Ask(call, _) => vec![Diagnostic::error(format!("pillar cannot call {}", call.function))],
        })
    }

    pub fn compile(&self, subject: &Subject, selection: &Selection, answers: &Answers) -> Result<Compiled, Stop> {
        let (renderer, pillar) = self.renderer(subject, answers)?;
        let mut warnings = Vec::new();
        let mut ordered =
            order::sort(load(&renderer, subject, &pillar, selection)?.resolve(self.states.edition(), &mut warnings)?)?;
        if let Selection::Id(id, _) = selection {
            ordered = order::needed_for(id, ordered)?;
        }
        let mut compiled = Compiled::new(renderer, pillar, ordered);
        compiled.findings.extend(warnings);
        if compiled.findings.iter().any(|finding| finding.topic == Some(Topic::Misspelt)) {
            return Err(Stop::Failed(compiled.findings.into_iter().filter(Diagnostic::is_error).collect()));
        }
        Ok(compiled)
    }

    /// One file's own states, to be checked and never run. Its requisites may name states of files that it leaves to
    /// the top file, so they are not looked up.
    pub fn compile_alone(
        &self,
        subject: &Subject,
        pillar: &Data,
        sls: &str,
        answers: &Answers,
    ) -> Result<Compiled, Stop> {
        let renderer = self.renderer_with(subject, pillar, answers);
        let (high, mistakes) = sls::load_alone(&renderer, &SlsName { name: sls.into(), at: None })?;
        let mut states = Vec::new();
        for declaration in high.states {
            states.extend(declaration::expand_names(declaration)?.into_iter().map(Ordered::alone));
        }
        let alone = Sorted { states, groups: Vec::new() };
        let mut compiled = Compiled::new(renderer, pillar.clone(), alone);
        compiled.findings.extend(mistakes);
        Ok(compiled)
    }

    pub fn sls_names(&self) -> &[String] {
        self.states.sls_names()
    }

    /// Python, and the functions and filters that fleetd lacks, anywhere in the tree.
    pub fn unsupported(&self) -> Vec<Diagnostic> {
        [&self.states, &self.pillar].into_iter().flat_map(|templates| survey::unsupported(templates)).collect()
    }

    /// Salt's `state.show_highstate`, or for named files `state.show_sls`.
    pub fn high_data(&self, subject: &Subject, selection: &Selection, answers: &Answers) -> Result<Value, Stop> {
        let (renderer, pillar) = self.renderer(subject, answers)?;
        Ok(shapes::high_data(&load(&renderer, subject, &pillar, selection)?)?)
    }

    /// Salt's `state.show_lowstate`, or for named files `state.show_low_sls`.
    pub fn low_states(&self, subject: &Subject, selection: &Selection, answers: &Answers) -> Result<Value, Stop> {
        let (renderer, pillar) = self.renderer(subject, answers)?;
        Ok(as_shown(&renderer, subject, &pillar, selection)?.iter().map(shapes::chunk).collect::<Result<_, _>>()?)
    }

    /// The `text` or the `error` of each template of those low states, under the key that the state's result has.
    pub fn templates(&self, subject: &Subject, selection: &Selection, answers: &Answers) -> Result<Value, Stop> {
        let (renderer, pillar) = self.renderer(subject, answers)?;
        let mut shown = JsonMap::new();
        for Ordered { declaration: state, .. } in as_shown(&renderer, subject, &pillar, selection)? {
            let is_managed = state.full_function() == "file.managed";
            let Some(template) = is_managed.then(|| Template::of(&state, &renderer, &pillar).transpose()).flatten()
            else {
                continue;
            };
            let outcome = match template.map_err(Stop::from).and_then(|template| template.render(&renderer)) {
                Ok(text) => json!({"text": text}),
                Err(Stop::Failed(mistakes)) => json!({"error": mistakes.first().map(Diagnostic::one_line)}),
                Err(question) => return Err(question),
            };
            shown.insert(format!("file_|-{}_|-{}_|-managed", state.id, state.name), outcome);
        }
        Ok(shown.into())
    }

    /// The text after Jinja: of one SLS, of the file at an absolute path on the machine, or else of all its SLS files.
    pub fn preview(&self, subject: &Subject, name: Option<&str>, answers: &Answers) -> Result<Preview, Stop> {
        if let Some(path) = name.filter(|name| name.starts_with('/')) {
            return Preview::of_path(self.compile(subject, &Selection::Highstate, answers)?, path, answers);
        }
        let (renderer, pillar) = self.renderer(subject, answers)?;
        let names = match name {
            Some(name) => vec![preview::sls_named(name)],
            None => assigned(&renderer, subject, &pillar)?,
        };
        Preview::of_sls(&renderer, &names, name.is_none())
    }

    /// The SLS names that the top file and the fleet file give the machine.
    pub fn top(&self, subject: &Subject, answers: &Answers) -> Result<Vec<String>, Stop> {
        let (renderer, pillar) = self.renderer(subject, answers)?;
        Ok(assigned(&renderer, subject, &pillar)?.into_iter().map(|sls| sls.name).collect())
    }

    fn secrets_in(&self, pillar: &Data) -> Vec<Secret> {
        let all = self.secrets.all();
        if all.is_empty() {
            return Vec::new();
        }
        let pillar = PillarText::of(&pillar.to_json());
        all.into_iter().flat_map(|secret| pillar.part_of(secret)).collect()
    }

    fn renderer(&self, subject: &Subject, answers: &Answers) -> Result<(Renderer, Data), Stop> {
        let pillar = self.pillar(subject).map_err(Stop::Failed)?;
        Ok((self.renderer_with(subject, &pillar, answers), pillar))
    }

    fn renderer_with(&self, subject: &Subject, pillar: &Data, answers: &Answers) -> Renderer {
        Renderer::new(&self.states, subject, pillar, Powers::Host(answers.clone()))
            .with_secrets(self.secrets_in(pillar))
    }
}

fn assigned(renderer: &Renderer, subject: &Subject, pillar: &Data) -> Result<Vec<SlsName>, Stop> {
    let from_top = top::matches(renderer, subject, pillar)?.into_iter().map(|entry| entry.sls);
    Ok(from_top.chain(subject.states.iter().cloned()).collect())
}

fn load(renderer: &Renderer, subject: &Subject, pillar: &Data, selection: &Selection) -> Result<High, Stop> {
    match selection {
        Selection::Highstate => sls::load(renderer, &assigned(renderer, subject, pillar)?),
        Selection::Named(names) | Selection::Id(_, names) => {
            sls::load(renderer, &names.iter().map(|name| SlsName { name: name.clone(), at: None }).collect::<Vec<_>>())
        }
        Selection::Single(function, arguments) => {
            let id = arguments.get("name").and_then(fleetd_shared::state::scalar_text).unwrap_or_default();
            let items: Vec<Value> = arguments.iter().map(|(name, value)| json!({name: value})).collect();
            let shown = Source::new("the command line", function.as_str());
            sls::load_document(renderer, &Node::from_json_at(&json!({id: {function: items}}), &shown.line(1)))
        }
    }
}

/// As in Salt, named files are shown before `extend`, `exclude` and the `_in` requisites have acted.
fn as_shown(
    renderer: &Renderer,
    subject: &Subject,
    pillar: &Data,
    selection: &Selection,
) -> Result<Vec<Ordered>, Stop> {
    let high = load(renderer, subject, pillar, selection)?;
    let states = if matches!(selection, Selection::Highstate) {
        high.resolve(renderer.templates().edition(), &mut Vec::new())?
    } else {
        high.states
    };
    Ok(order::sort(states)?.states)
}

#[cfg(test)]
mod tests;

#[cfg(test)]
mod fuzzing;

#[cfg(test)]
mod growth;
