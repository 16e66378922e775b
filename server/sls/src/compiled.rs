//! The compiler's result: states for the agent, and the files that those states may ask for.

use std::collections::HashMap;
use std::sync::Arc;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::state::{State, Supply, scalar_text};
use fleetd_shared::text::closest;
use fleetd_shared::yaml::Node;
use serde_json::Value;

use crate::declaration::Declaration;
use crate::jinja::Renderer;
use crate::order::Ordered;
use crate::{Answers, Data, Stop, validate};

pub struct Compiled {
    pub states: Vec<State>,
    /// Warnings, and errors that fail one state each.
    pub findings: Vec<Diagnostic>,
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

#[derive(Clone)]
struct Template {
    text: Text,
    variables: Data,
}

#[derive(Clone)]
enum Text {
    File(String),
    Inline(String),
}

impl Compiled {
    pub(crate) fn new(renderer: Renderer, pillar: Data, ordered: Vec<Ordered>) -> Self {
        let mut compiled = Self {
            states: Vec::new(),
            findings: Vec::new(),
            renderer,
            pillar,
            bodies: HashMap::new(),
            deferred: HashMap::new(),
        };
        for Ordered { declaration, requisites, .. } in ordered.into_iter().filter(|state| !state.prereq.is_trial) {
            let mut findings = Vec::new();
            let mut state = State {
                id: declaration.id.clone(),
                sls: declaration.sls.clone(),
                function: format!("{}.{}", declaration.module, declaration.function),
                name: declaration.name.clone(),
                arguments: validate::arguments(&declaration, &mut findings),
                requisites,
                ..State::default()
            };
            if !findings.iter().any(Diagnostic::is_error) {
                findings.extend(compiled.supply(&declaration, &mut state).err());
            }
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
        let content = self.render(&template)?;
        self.deferred.remove(&state);
        Ok(content)
    }

    fn render(&mut self, template: &Template) -> Result<Content, Stop> {
        let text = match &template.text {
            Text::File(path) => self.renderer.file(path, &template.variables)?,
            Text::Inline(text) => self.renderer.inline(text, &template.variables)?,
        };
        let content = Content::of(text.as_bytes());
        self.bodies.insert(content.digest, Body::Rendered(text.into_bytes().into()));
        Ok(content)
    }

    /// Does for a file state what needs the tree or the pillar, and removes the arguments that were for that.
    fn supply(&mut self, declaration: &Declaration, state: &mut State) -> Result<(), Diagnostic> {
        if let Some(keys) = declaration.argument("contents_pillar") {
            state.arguments.insert("contents".into(), self.contents_from_pillar(keys)?.into());
        }
        let path =
            declaration.argument("source").map(|source| self.choose_source(source, state)).transpose()?.flatten();
        for argument in ["contents_pillar", "template", "context", "defaults"] {
            state.arguments.shift_remove(argument);
        }
        let engine = declaration.argument("template").filter(|_| state.function == "file.managed");
        let Some(engine) = engine else {
            if let Some(path) = path {
                let (path, content) = self.renderer.templates().content(&path)?;
                self.bodies.insert(content.digest, Body::File(path));
                state.source = Some(Supply::Ready(content));
            }
            return Ok(());
        };
        engine.choice(&[("jinja", ())])?;
        let text = match (path, inline_contents(state)) {
            (Some(path), _) => Text::File(path),
            (None, Some(text)) => Text::Inline(text),
            (None, None) if declaration.argument("source").is_none() => return Ok(()),
            (None, None) => {
                return Err(engine
                    .error("only a salt:// source can be a template")
                    .hint("move the file into the state tree"));
            }
        };
        let template = Template { text, variables: template_variables(declaration, state)? };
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

    fn contents_from_pillar(&self, keys: &Node) -> Result<Vec<String>, Diagnostic> {
        let mut lines = Vec::new();
        for key in keys.items() {
            match self.pillar.lookup(key.text()?) {
                Some(Data::List(items)) => lines.extend(items.iter().map(Data::to_string)),
                Some(Data::Map(_) | Data::Null) | None => {
                    let message = format!("the pillar has no text under `{}`", key.text()?);
                    return Err(key
                        .error(message)
                        .hint("set it in a pillar file that pillar/top.sls gives this machine"));
                }
                Some(scalar) => lines.push(scalar.to_string()),
            }
        }
        Ok(lines)
    }

    /// Drops the `salt://` sources that do not exist. Returns the path of the first that does.
    fn choose_source(&self, source: &Node, state: &mut State) -> Result<Option<String>, Diagnostic> {
        let templates = self.renderer.templates();
        let path_of = |url: &str| {
            url.strip_prefix("salt://").map(|path| path.trim_end_matches("?saltenv=base").replace("//", "/"))
        };
        let mut candidates = Vec::new();
        for item in source.items() {
            match path_of(item.text()?) {
                Some(path) if !templates.contains(&path) => {}
                path => {
                    candidates.push(item.string()?);
                    if path.is_some() {
                        break;
                    }
                }
            }
        }
        let Some(last) = candidates.last() else {
            let first = source.items().first().unwrap_or(source);
            let path = path_of(first.text()?).unwrap_or_default();
            let near = closest(&path, templates.paths()).map(|near| format!("did you mean `salt://{near}`?"));
            let hint = near.unwrap_or_else(|| format!("create {}{path}", templates.root()));
            return Err(first.error(format!("the source {} does not exist", first.text()?)).hint(hint));
        };
        let path = path_of(last);
        state.arguments.insert("source".into(), candidates.into());
        Ok(path)
    }
}

fn inline_contents(state: &State) -> Option<String> {
    let contents = state.arguments.get("contents").filter(|contents| !contents.is_null())?;
    let lines = contents.as_array().map_or(std::slice::from_ref(contents), Vec::as_slice);
    let text = lines.iter().filter_map(scalar_text).collect::<Vec<_>>().join("\n");
    let wants_newline = state.arguments.get("contents_newline") != Some(&Value::Bool(false)) && !text.ends_with('\n');
    Some(if wants_newline { text + "\n" } else { text })
}

/// What a file template sees besides pillar and grains.
fn template_variables(declaration: &Declaration, state: &State) -> Result<Data, Diagnostic> {
    let argument = |name: &str| state.arguments.get(name).map_or(Data::Null, Data::from);
    let source = state.arguments.get("source").and_then(Value::as_array).and_then(|sources| sources.last());
    let mut variables: Data = [
        ("name".into(), state.name.as_str().into()),
        ("source".into(), source.map_or(Data::Null, Data::from)),
        ("user".into(), argument("user")),
        ("group".into(), argument("group")),
        ("mode".into(), argument("mode")),
    ]
    .into_iter()
    .collect();
    for layer in ["defaults", "context"].into_iter().filter_map(|name| declaration.argument(name)) {
        layer.entries()?;
        variables.merge(Data::from_node(layer)?);
    }
    Ok(variables)
}
