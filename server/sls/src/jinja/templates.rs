//! The files under one root of a tree, each parsed at most once.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::sync::{Arc, Mutex, OnceLock};

use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::digest::Content;
use fleetd_shared::edition::Edition;
use fleetd_shared::tree::Tree;
use fleetd_shared::{limits, slips, sync};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};

use super::dialect::{self, Dialect};
use super::{Outcome, encrypted, errors, filters, globals, imports, prepass, python, rewrite};
use crate::top::TopFiles;
use crate::{Data, Options};

type Loaded = Arc<(Arc<Source>, Data)>;

pub(crate) struct Templates {
    pub options: Arc<Options>,
    /// What each file last gave `import_yaml` and its kin, by path and format. Formulas load one file many times.
    pub loaded: Mutex<HashMap<(String, String), Loaded>>,
    pub top_files: TopFiles,
    files: Arc<Files>,
    environments: Mutex<HashMap<Dialect, Arc<Environment<'static>>>>,
    sls_names: OnceLock<Vec<String>>,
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

    fn checked_source(&self, path: &str) -> Result<Arc<Source>, Diagnostic> {
        let source = self.source(path)?;
        let encrypted = || if self.root == "pillar/" { encrypted::in_pillar_file(&source) } else { None };
        self.tree
            .edition()
            .refuse(|| slips::merge_conflict(&source).or_else(|| slips::in_yaml_blocks(&source)).or_else(encrypted))?;
        Ok(source)
    }
}

impl Templates {
    pub fn new(tree: Arc<dyn Tree>, root: &'static str, options: Arc<Options>) -> Arc<Self> {
        let files = Arc::new(Files { tree, root, sources: Mutex::default() });
        Arc::new(Self {
            options,
            files,
            loaded: Mutex::default(),
            top_files: TopFiles::default(),
            environments: Mutex::default(),
            sls_names: OnceLock::new(),
        })
    }

    pub fn root(&self) -> &str {
        self.files.root
    }

    pub fn edition(&self) -> Edition {
        self.files.tree.edition()
    }

    pub fn contains(&self, path: &str) -> bool {
        self.files.contains(path)
    }

    pub fn is_in_pillar(&self, path: &str) -> bool {
        self.files.tree.contains(&format!("pillar/{path}"))
    }

    /// The file in `_modules` or `_states` that a function like `module.name` would come from.
    pub fn python_module(&self, folder: &str, function: &str) -> Option<String> {
        let module = function.split('.').next()?;
        let paths = [".py", "/__init__.py"].map(|end| format!("states/{folder}/{module}{end}"));
        paths.iter().find(|path| self.files.tree.contains(path)).map(|path| self.files.tree.shown(path))
    }

    pub fn source(&self, path: &str) -> Result<Arc<Source>, Diagnostic> {
        self.files.source(path)
    }

    /// For a file that is about to be rendered or parsed.
    pub fn checked_source(&self, path: &str) -> Result<Arc<Source>, Diagnostic> {
        self.files.checked_source(path)
    }

    /// Whether a file of a folder of templates is one. Pictures and the like are not. One in another encoding is, so
    /// that it is refused and not deployed with its `{{ }}`.
    pub fn is_template(&self, path: &str) -> bool {
        let has_jinja = || {
            let mut start = Vec::new();
            let file = self.files.tree.open(&format!("{}{path}", self.root()));
            let was_read = file.and_then(|file| file.take(limits::TEXT as u64).read_to_end(&mut start)).is_ok();
            !was_read || (!start.contains(&0) && dialect::has_jinja(&String::from_utf8_lossy(&start)))
        };
        self.source(path).is_ok() || (!self.edition().is_first() && has_jinja())
    }

    /// Reads a file without keeping it.
    pub fn source_once(&self, path: &str) -> Result<Arc<Source>, Diagnostic> {
        self.files.tree.source(&format!("{}{path}", self.root()))
    }

    /// By its path in the whole tree, with its line endings as they are.
    pub fn exact_text(&self, path: &str, limit: usize) -> std::io::Result<String> {
        std::io::read_to_string(self.files.tree.open(path)?.take(limit as u64))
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

    pub fn mode(&self, path: &str) -> u32 {
        self.files.tree.mode(&format!("{}{path}", self.root()))
    }

    /// With the empty ones.
    pub fn folders(&self) -> BTreeSet<&str> {
        let empty = self.files.tree.empty_folders().into_iter().filter_map(|path| path.strip_prefix(self.root()));
        let empty: Vec<&str> = empty.filter(|path| !self.contains(path)).collect();
        let paths = self.paths().into_iter().chain(empty.clone());
        paths.flat_map(|path| path.match_indices('/').map(|(slash, _)| &path[..slash])).chain(empty).collect()
    }

    pub fn sls_names(&self) -> &[String] {
        self.sls_names.get_or_init(|| {
            let stems = self.paths().into_iter().filter_map(|path| path.strip_suffix(".sls"));
            let stems = stems.filter(|stem| *stem != "top" && !stem.contains('.'));
            let names = stems.map(|stem| stem.strip_suffix("/init").unwrap_or(stem).replace('/', "."));
            names.collect::<BTreeSet<_>>().into_iter().collect()
        })
    }

    /// A template's dialect holds for what it imports too, so each dialect has its own set of parsed files.
    pub(super) fn environment(&self, dialect: &Dialect) -> Arc<Environment<'static>> {
        let mut environments = sync::lock(&self.environments);
        let make = || Arc::new(environment(self.files.clone(), dialect.clone()));
        environments.entry(dialect.clone()).or_insert_with(make).clone()
    }
}

fn environment(files: Arc<Files>, dialect: Dialect) -> Environment<'static> {
    let mut environment = Environment::empty();
    environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().unwrap_or_default());
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(limits::TEMPLATE_STEPS as u64));
    environment.set_debug(true);
    environment.set_loader(move |path| match path {
        imports::ALREADY_IMPORTED => Ok(Some(String::new())),
        _ if files.contains(path) => {
            prepare(&files.checked_source(path).map_err(errors::raise)?, path, &dialect).map(Some)
        }
        _ => Ok(None),
    });
    python::register(&mut environment);
    imports::register(&mut environment);
    globals::register(&mut environment);
    filters::register(&mut environment);
    environment
}

/// The text that minijinja gets, in the standard dialect. Every statement stays on the line where it was written.
pub(super) fn prepare(source: &Arc<Source>, path: &str, dialect: &Dialect) -> Outcome<String> {
    let header = dialect::header(&source.text).map(|(line, _)| line);
    let mut text = source.text.clone();
    text.replace_range(header.clone().unwrap_or(0..0), "");
    let translated = prepass::translate(&text, dialect.syntax()).map_err(|line| {
        errors::raise(source.line(line).error("this expression is too long").hint("split it with `set`"))
    })?;
    rewrite::rewrite(&translated, path, dialect, header.map(|line| line.start))
}
