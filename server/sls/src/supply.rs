//! Does for a state what needs the tree or the pillar, and keeps the files that its machine may then ask for.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::requirements;
use fleetd_shared::state::{State, Supply, is_keep};
use fleetd_shared::yaml::Node;
use serde_json::Value;

use crate::declaration::Declaration;
use crate::folder::Folder;
use crate::jinja::{Renderer, serialized};
use crate::sls::tree_path;
use crate::template::{self, Sources, Template};
use crate::{Answers, Data, Stop};

/// Arguments besides `source` that may name files of the tree.
const NAMING_FILES: &[&str] = &["source_hash", "key_url", "requirements", "sources", "identity"];
/// Arguments that are used up here.
const SPENT: &[&str] = &["contents_pillar", "contents_grains", "dataset_pillar", "context", "defaults"];

/// Where the bytes of a file for an agent are.
#[derive(Debug, Clone)]
pub enum Body {
    Rendered(Arc<[u8]>),
    /// A path in the tree.
    File(String),
}

pub(crate) struct Supplier {
    pub renderer: Renderer,
    pub pillar: Data,
    pub bodies: HashMap<Digest, Body>,
    deferred: Vec<Option<Template>>,
}

impl Supplier {
    pub fn new(renderer: Renderer, pillar: Data) -> Self {
        Self { renderer, pillar, bodies: HashMap::new(), deferred: Vec::new() }
    }

    pub fn render_deferred(&mut self, ticket: usize, answers: &Answers) -> Result<Content, Stop> {
        let template = self.deferred.get(ticket).cloned().flatten();
        let template = template.ok_or_else(|| Diagnostic::error("there is no such template to render"))?;
        self.renderer.set_answers(answers);
        self.renderer.restart_clock();
        let text = template.render(&self.renderer)?;
        // A state is looked at twice at most: for a `prereq`, and in its turn.
        if self.deferred[ticket].as_mut().is_some_and(Template::is_spent) {
            self.deferred[ticket] = None;
        }
        Ok(self.keep(text))
    }

    fn keep(&mut self, text: String) -> Content {
        let content = Content::of(text.as_bytes());
        self.bodies.insert(content.digest, Body::Rendered(text.into_bytes().into()));
        content
    }

    fn file(&mut self, path: &str) -> Result<Supply, Diagnostic> {
        let (path, content) = self.renderer.templates().content(path)?;
        self.bodies.insert(content.digest, Body::File(path));
        Ok(Supply::Ready(content))
    }

    fn rendered(&mut self, template: Template, declaration: &Declaration) -> Result<Supply, Diagnostic> {
        // Whatever the host answered while the SLS files were rendered may be out of date by the time this state runs.
        self.renderer.set_answers(&Answers::default());
        match template.render(&self.renderer) {
            Ok(text) => Ok(Supply::Ready(self.keep(text))),
            Err(Stop::Ask(..)) => {
                self.deferred.push(Some(template));
                Ok(Supply::Deferred(self.deferred.len() - 1))
            }
            Err(Stop::Failed(mut mistakes)) => {
                Err(mistakes.remove(0).note(format!("in the template of `{}`, at {}", declaration.id, declaration.at)))
            }
        }
    }

    pub fn supply(
        &mut self,
        declaration: &Declaration,
        template: Option<Template>,
        state: &mut State,
    ) -> Result<(), Diagnostic> {
        state.arguments.retain(|name, _| !SPENT.contains(&name.as_str()) || state.function.starts_with("module."));
        match state.function.as_str() {
            "module.run" | "module.wait" | "test.nop" => return Ok(()),
            "file.copy" | "file.rename" => return Ok(()),
            "file.recurse" => return self.folder(declaration, state),
            "file.serialize" => return self.serialize(declaration, state),
            "docker_image.present" | "docker_container.running" => self.add_registry_login(state),
            _ => {}
        }
        if ["contents_pillar", "contents_grains"].iter().any(|name| declaration.argument(name).is_some()) {
            state
                .arguments
                .insert("contents".into(), template::contents(declaration, &self.renderer, &self.pillar)?.into());
        }
        for item in NAMING_FILES.iter().filter_map(|name| declaration.argument(name)).flat_map(Node::items) {
            let url = item.entries().ok().and_then(|entries| Some(&entries.first()?.1)).unwrap_or(item);
            if let Some(path) = Sources::choose(self.renderer.templates(), url)?.path {
                state.files.insert(url.string()?, self.file(&path)?);
            }
        }
        if declaration.argument("requirements").is_some() {
            self.add_included_requirements(state)?;
        }
        if let Some(source) = template::source(declaration) {
            let Sources { candidates, path, hash } = Sources::choose(self.renderer.templates(), &source)?;
            state.arguments.insert("source".into(), candidates.into());
            state.arguments.extend(hash.map(|hash| ("source_hash".into(), hash.into())));
            path.iter().for_each(|path| self.note_mode(state, "mode", "", path));
            state.source = path.filter(|_| template.is_none()).map(|path| self.file(&path)).transpose()?;
        }
        if let Some(template) = template {
            state.source = Some(self.rendered(template, declaration)?);
            state.arguments.shift_remove("contents");
            state.arguments.entry("source").or_insert_with(|| "salt://".into());
        }
        Ok(())
    }

    /// One that is missing or is not text fails its state on the machine, which names it.
    fn add_included_requirements(&mut self, state: &mut State) -> Result<(), Diagnostic> {
        let mut unread: Vec<String> = state.files.keys().cloned().collect();
        let mut seen = HashSet::new();
        while let Some(url) = unread.pop() {
            let Some(path) = tree_path(&url, Diagnostic::error)?.filter(|_| seen.insert(url.clone())) else { continue };
            let Ok(supply) = self.file(&path) else { continue };
            if let Ok(source) = self.renderer.templates().source(&path) {
                unread.extend(requirements::included(&url, &source.text));
            }
            state.files.insert(url, supply);
        }
        Ok(())
    }

    fn folder(&mut self, declaration: &Declaration, state: &mut State) -> Result<(), Diagnostic> {
        let Folder { prefix, files, folders } = Folder::of(declaration, state, self.renderer.templates())?;
        state.folders = folders;
        for name in files {
            let path = format!("{prefix}{name}");
            self.note_mode(state, "file_mode", &name, &path);
            let supply = if template::engine(declaration)?.is_some() && self.renderer.templates().is_template(&path) {
                let (target, url) = (format!("{}/{name}", state.name.trim_end_matches('/')), format!("salt://{path}"));
                self.rendered(Template::of_file(declaration, path, &target, &url)?, declaration)?
            } else {
                self.file(&path)?
            };
            state.files.insert(name, supply);
        }
        Ok(())
    }

    fn note_mode(&self, state: &mut State, argument: &str, name: &str, path: &str) {
        if state.arguments.get(argument).is_some_and(is_keep) {
            state.modes.insert(name.into(), self.renderer.templates().mode(path));
        }
    }

    fn serialize(&mut self, declaration: &Declaration, state: &mut State) -> Result<(), Diagnostic> {
        let dataset = match (declaration.argument("dataset"), declaration.argument("dataset_pillar")) {
            (Some(dataset), None) => Data::from_node(dataset)?,
            (None, Some(key)) => {
                self.pillar.lookup(key.text()?).cloned().ok_or_else(|| template::not_in("pillar", key))?
            }
            _ => {
                return Err(declaration
                    .at
                    .error("file.serialize needs data")
                    .hint("give `dataset` or `dataset_pillar`"));
            }
        };
        let format = declaration.argument("serializer").or(declaration.argument("formatter"));
        let is_json = format.map_or(Ok(false), |format| {
            format
                .choice(&[("yaml", false), ("json", true)])
                .map_err(|other| other.lacking("serializers besides yaml and json"))
        })?;
        let text = serialized(&dataset, is_json).map_err(|problem| declaration.at.explain(problem))?;
        state.source = Some(Supply::Ready(self.keep(text)));
        state.arguments.shift_remove("dataset");
        state.arguments.insert("serializer".into(), if is_json { "json" } else { "yaml" }.into());
        Ok(())
    }

    /// As in Salt, credentials come from the pillar `docker-registries`. The machine gets only those that it needs.
    fn add_registry_login(&self, state: &mut State) {
        let image = state.arguments.get("image").and_then(Value::as_str).unwrap_or(&state.name);
        let registry = fleetd_shared::names::registry_of(image);
        let logins = self.pillar.get("docker-registries").and_then(Data::children).into_iter().flat_map(|(_, all)| all);
        let is_for_image = |(name, _): &(Option<&Data>, &Data)| {
            let name = name.map(Data::to_string).unwrap_or_default();
            let host = name.split("://").last().unwrap_or_default().split('/').next().unwrap_or_default();
            registry.map_or(["hub", "docker.io", "index.docker.io"].contains(&host), |registry| registry == host)
        };
        if let Some((_, login)) = logins.into_iter().find(is_for_image) {
            for field in ["username", "password"] {
                state.arguments.entry(field).or_insert_with(|| login.get(field).map(Data::to_json).into());
            }
        }
    }
}
