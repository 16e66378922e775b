//! The variables that a template starts with, and which file it is in.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use fleetd_shared::diagnostic::{Location, Source};
use fleetd_shared::text::closest;
use fleetd_shared::{limits, sync};
use minijinja::value::Object;
use minijinja::{Environment, State, Value};

use super::errors::fail;
use super::objects::{Claims, Dict, items, to_value};
use super::{Outcome, Powers, Templates, Usage, salt, serialize};
use crate::{Data, Subject};

const FILE_VARIABLES: &[&str] = &["tplfile", "tplpath", "tpldir", "tpldot"];
const SLS_VARIABLES: &[&str] = &["sls", "slspath", "sls_path", "slsdotpath", "slscolonpath"];

/// What the templates of one compile share.
pub(super) struct Session {
    pub templates: Arc<Templates>,
    pub grains: Value,
    pub pillar: Value,
    pub opts: Value,
    pub powers: Mutex<Powers>,
    claims: Arc<Claims>,
    secret: Mutex<Option<Location>>,
}

impl Session {
    pub fn new(templates: Arc<Templates>, subject: &Subject, pillar: &Data, powers: Powers) -> Self {
        let claims = Arc::new(Claims { trusted: subject.trusted_grains.clone(), read: AtomicBool::new(false) });
        let grains = subject.grains.iter().map(|(name, grain)| (name.into(), to_value(&grain.into())));
        let opts = [("id", subject.id.as_str()), ("saltenv", "base"), ("__cli", "salt-minion")]
            .map(|(name, value)| (name.into(), value.into()));
        Self {
            templates,
            grains: Dict::watched(grains.collect(), claims.clone()),
            pillar: to_value(pillar),
            opts: Dict::value(opts),
            powers: Mutex::new(powers),
            claims,
            secret: Mutex::default(),
        }
    }

    pub fn usage(&self) -> Usage {
        Usage { read_claims: self.claims.read.load(Relaxed), secret: sync::lock(&self.secret).clone() }
    }
}

/// One render. It is the root of the template's variables.
pub(super) struct Scope {
    pub session: Arc<Session>,
    path: String,
    sls: Option<String>,
    variables: HashMap<String, Value>,
    imports: Mutex<Imports>,
}

#[derive(Default)]
struct Imports {
    open: Vec<Import>,
    last_closed: String,
}

struct Import {
    path: String,
    from: String,
    line: usize,
    /// Without context, a file gets its own `tpldir`.
    with_context: bool,
}

impl std::fmt::Debug for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.path)
    }
}

impl Scope {
    pub fn new(session: &Arc<Session>, path: &str, sls: Option<&str>, variables: &Data) -> Arc<Self> {
        let variables = match variables {
            Data::Map(map) => map.iter().map(|(name, value)| (name.to_string(), to_value(value))).collect(),
            _ => HashMap::new(),
        };
        Arc::new(Self {
            session: session.clone(),
            path: path.into(),
            sls: sls.map(String::from),
            variables,
            imports: Mutex::default(),
        })
    }

    pub fn of(state: &State) -> Outcome<Arc<Self>> {
        state.lookup("__scope").and_then(|scope| scope.downcast_object()).ok_or_else(|| fail("`__scope` is reserved"))
    }

    pub fn value(self: &Arc<Self>) -> Value {
        Value::from_dyn_object(self.clone())
    }

    pub fn names(&self) -> Vec<&str> {
        let fixed = ["grains", "pillar", "salt", "opts", "saltenv"].iter().chain(FILE_VARIABLES).chain(SLS_VARIABLES);
        fixed.copied().chain(self.variables.keys().map(String::as_str)).collect()
    }

    /// The file and line of each import that is under way, innermost first.
    pub fn import_chain(&self) -> Vec<(String, usize)> {
        sync::lock(&self.imports).open.iter().rev().map(|import| (import.from.clone(), import.line)).collect()
    }

    fn file_variable(&self, name: &str) -> Value {
        let imports = sync::lock(&self.imports);
        let path = imports.open.iter().rfind(|import| !import.with_context).map_or(&self.path, |import| &import.path);
        let directory = path.rsplit_once('/').map(|(directory, _)| directory);
        match name {
            "tpldir" => directory.unwrap_or(".").into(),
            "tpldot" => directory.unwrap_or_default().replace('/', ".").into(),
            _ => path.into(),
        }
    }

    fn sls_variable(&self, name: &str) -> Option<Value> {
        let sls = self.sls.as_ref()?;
        let directory = self.path.rsplit_once('/').map_or("", |(directory, _)| directory);
        Some(match name {
            "sls" => sls.into(),
            "sls_path" => directory.replace('/', "_").into(),
            "slsdotpath" => directory.replace('/', ".").into(),
            "slscolonpath" => directory.replace('/', ":").into(),
            _ => directory.into(),
        })
    }
}

impl Object for Scope {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, name: &str) -> Option<Value> {
        let session = &self.session;
        self.variables.get(name).cloned().or_else(|| match name {
            "__scope" => Some(self.value()),
            "grains" => Some(session.grains.clone()),
            "pillar" => Some(session.pillar.clone()),
            "opts" => Some(session.opts.clone()),
            "salt" => Some(salt::root(session)),
            "__functions" => Some(salt::names().collect()),
            "saltenv" => Some("base".into()),
            _ if FILE_VARIABLES.contains(&name) => Some(self.file_variable(name)),
            _ if SLS_VARIABLES.contains(&name) => self.sls_variable(name),
            _ => None,
        })
    }
}

pub(super) fn register(environment: &mut Environment<'static>) {
    environment.add_function("__enter", enter);
    environment.add_function("__leave", leave);
    environment.add_filter("__load_imported", load_imported);
    environment.add_function("secret", secret);
    environment.add_function("raise", |message: String| Outcome::<Value>::Err(fail(message)));
}

/// Starts an import or include, and returns the file's path from the root. Of a list, the first that exists is taken.
fn enter(state: &State, file: Value, from: &str, line: usize, with_context: bool) -> Outcome<String> {
    let scope = Scope::of(state)?;
    let candidates = if file.as_str().is_some() { vec![file] } else { items(&file)? };
    let paths: Vec<String> = candidates.iter().map(|file| resolve(&file.to_string(), from)).collect();
    let path =
        paths.iter().find(|path| scope.session.templates.contains(path)).or(paths.first()).cloned().unwrap_or_default();
    let mut imports = sync::lock(&scope.imports);
    if imports.open.len() >= limits::DEPTH {
        return Err(fail(format!(
            "imports nest deeper than the limit of {}; look for files that import each other",
            limits::DEPTH
        )));
    }
    imports.open.push(Import { path: path.clone(), from: from.into(), line, with_context });
    Ok(path)
}

fn leave(state: &State) -> Outcome<()> {
    let scope = Scope::of(state)?;
    let mut imports = sync::lock(&scope.imports);
    imports.last_closed = imports.open.pop().map(|import| import.path).unwrap_or_default();
    Ok(())
}

/// A path that starts with `./` or `../` is relative to the file that names it.
fn resolve(file: &str, from: &str) -> String {
    let is_relative = file.starts_with("./") || file.starts_with("../");
    let mut parts: Vec<&str> = if is_relative { from.split('/').collect() } else { Vec::new() };
    parts.pop();
    for part in file.split('/') {
        match part {
            "" | "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// The second half of `import_yaml` and its kin. A mistake in the data is reported in the imported file.
fn load_imported(state: &State, text: &str, format: &str) -> Outcome {
    let scope = Scope::of(state)?;
    let original =
        scope.session.templates.source(&sync::lock(&scope.imports).last_closed).map_err(super::errors::raise)?;
    let source =
        if original.text == text { original } else { Source::new(format!("{} (after Jinja)", original.name), text) };
    serialize::load(&source, format)
}

fn secret(state: &State, name: &str) -> Outcome {
    let session = &Scope::of(state)?.session;
    let Powers::Secrets(secrets) = &*sync::lock(&session.powers) else {
        return Err(fail("secret() exists in pillar only; put the secret in a pillar file, and read the pillar here"));
    };
    let source = session.templates.source(state.name()).map_err(super::errors::raise)?;
    let line = source.text.lines().position(|line| line.contains("secret(") && line.contains(name)).unwrap_or(0) + 1;
    *sync::lock(&session.secret) = Some(source.line(line));
    Ok(secrets.reveal(name).map_err(fail)?.expose().into())
}

/// The hint for an import that names no file.
pub(super) fn missing_file_hint(scope: &Scope) -> String {
    let templates = &scope.session.templates;
    let path = sync::lock(&scope.imports).open.pop().map(|import| import.path).unwrap_or_default();
    closest(&path, templates.paths())
        .map_or_else(|| format!("create {}{path}", templates.root()), |near| format!("did you mean `{near}`?"))
}
