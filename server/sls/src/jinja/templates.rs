//! The files under one root of a tree, each parsed at most once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::digest::Content;
use fleetd_shared::tree::Tree;
use fleetd_shared::{limits, sync};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};

use super::{Outcome, errors, filters, methods, objects, prepass, rewrite, scope};

pub(crate) struct Templates {
    files: Arc<Files>,
    environment: Environment<'static>,
}

struct Files {
    tree: Arc<dyn Tree>,
    root: &'static str,
    sources: Mutex<HashMap<String, Arc<Source>>>,
}

impl Files {
    fn contains(&self, path: &str) -> bool {
        self.tree.contains(&format!("{}{path}", self.root))
    }

    fn source(&self, path: &str) -> Result<Arc<Source>, Diagnostic> {
        if let Some(source) = sync::lock(&self.sources).get(path) {
            return Ok(source.clone());
        }
        let source = self.tree.source(&format!("{}{path}", self.root))?;
        sync::lock(&self.sources).insert(path.into(), source.clone());
        Ok(source)
    }
}

impl Templates {
    pub fn new(tree: Arc<dyn Tree>, root: &'static str) -> Arc<Self> {
        let files = Arc::new(Files { tree, root, sources: Mutex::default() });
        let mut environment = Environment::new();
        environment.set_syntax(syntax());
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(limits::TEMPLATE_STEPS as u64));
        environment.set_debug(true);
        environment.set_unknown_method_callback(methods::call);
        let loaded = files.clone();
        environment.set_loader(move |path| {
            let source = loaded.contains(path).then(|| loaded.source(path)).transpose().map_err(errors::raise)?;
            source.map(|source| prepare(&source, path)).transpose()
        });
        objects::register(&mut environment);
        scope::register(&mut environment);
        filters::register(&mut environment);
        Arc::new(Self { files, environment })
    }

    pub fn root(&self) -> &str {
        self.files.root
    }

    pub fn contains(&self, path: &str) -> bool {
        self.files.contains(path)
    }

    pub fn source(&self, path: &str) -> Result<Arc<Source>, Diagnostic> {
        self.files.source(path)
    }

    /// A file's path in the whole tree, and its digest.
    pub fn content(&self, path: &str) -> Result<(String, Content), Diagnostic> {
        let path = format!("{}{path}", self.root());
        let content = self
            .files
            .tree
            .content(&path)
            .map_err(|error| Diagnostic::error(format!("cannot read {path}: {error}")))?;
        Ok((path, content))
    }

    pub fn paths(&self) -> Vec<&str> {
        self.files.tree.paths(self.root()).into_iter().map(|path| &path[self.root().len()..]).collect()
    }

    pub fn sls_names(&self) -> Vec<String> {
        let stems = self.paths().into_iter().filter_map(|path| path.strip_suffix(".sls")).filter(|stem| *stem != "top");
        stems.map(|stem| stem.strip_suffix("/init").unwrap_or(stem).replace('/', ".")).collect()
    }

    pub(super) fn environment(&self) -> &Environment<'static> {
        &self.environment
    }
}

pub(super) fn syntax() -> SyntaxConfig {
    SyntaxConfig::builder().keep_trailing_newline(true).build().expect("the default delimiters are valid")
}

/// The text that minijinja gets. Every statement stays on the line where it was written.
pub(super) fn prepare(source: &Arc<Source>, path: &str) -> Outcome<String> {
    rewrite::rewrite(&prepass::translate(source).map_err(errors::raise)?, path)
}
