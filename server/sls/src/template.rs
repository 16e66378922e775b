//! What a file state takes from the tree: its source, and the variables that its template sees.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::signatures::{ArgumentSupport, StateSignature};
use fleetd_shared::text::closest;
use fleetd_shared::units::Mode;
use fleetd_shared::yaml::{Kind, Node, Scalar};

use crate::data::Map;
use crate::declaration::Declaration;
use crate::jinja::{Renderer, Templates, scan};
use crate::sls::tree_path;
use crate::{Data, Stop};

/// A state's `source`, without the `salt://` entries that do not exist or that follow one that does.
pub(crate) struct Sources {
    pub candidates: Vec<String>,
    /// Where the last candidate is in the tree, if it is.
    pub path: Option<String>,
    /// From an entry like `URL: HASH`.
    pub hash: Option<String>,
}

impl Sources {
    pub fn choose(templates: &Templates, source: &Node) -> Result<Self, Diagnostic> {
        let (mut candidates, mut missing, mut hash) = (Vec::new(), None, None);
        for item in source.items() {
            let with_hash = if let Kind::Map(entries) = &item.kind { entries.first() } else { None };
            hash = hash.or(with_hash.map(|(_, hash)| hash.string()).transpose()?);
            let item = with_hash.map_or(item, |(url, _)| url);
            match tree_path(item.text()?, |message| item.error(message))? {
                Some(path) if templates.contains(&path) => {
                    candidates.push(item.string()?);
                    return Ok(Self { candidates, path: Some(path), hash });
                }
                Some(path) => missing = missing.or(Some((item, path))),
                None => candidates.push(item.string()?),
            }
        }
        let Some((first, path)) = missing.filter(|_| candidates.is_empty()) else {
            return Ok(Self { candidates, path: None, hash });
        };
        let near = closest(&path, templates.paths()).map(|near| format!("did you mean `salt://{near}`?"));
        let hint = near.unwrap_or_else(|| format!("create {}{path}", templates.root()));
        Err(first.error(format!("the source {} does not exist", first.text()?)).hint(hint))
    }
}

#[derive(Clone)]
pub(crate) struct Template {
    text: Text,
    variables: Data,
    renders: u8,
}

#[derive(Clone)]
enum Text {
    File(String),
    Inline(String),
}

impl Template {
    /// `None` if the state asks for no template, or has nothing to render.
    pub fn of(state: &Declaration, renderer: &Renderer, pillar: &Data) -> Result<Option<Self>, Diagnostic> {
        const RENDERING: &[&str] = &["file.managed", "file.append", "file.prepend", "file.blockreplace", "cmd.script"];
        let wanted = RENDERING.contains(&state.full_function().as_str()).then(|| engine(state)).transpose()?;
        let Some(engine) = wanted.flatten() else { return Ok(None) };
        let Some(source) = source(state) else {
            let newline = state.argument("contents_newline").map_or(Ok(true), Node::flag)?;
            let ended = |text: String| if newline && !text.ends_with('\n') { text + "\n" } else { text };
            let Some(lines) = contents(state, renderer, pillar)? else { return Ok(None) };
            let (text, variables) = (Text::Inline(ended(lines.join("\n"))), given(state, Map::new())?);
            return Ok(Some(Self { text, variables, renders: 0 }));
        };
        let Sources { candidates, path, .. } = Sources::choose(renderer.templates(), &source)?;
        let not_in_tree = || {
            let refusal = engine.error("only a salt:// source can be a template").lacking("templates outside the tree");
            refusal.hint("move the file into the state tree")
        };
        let path = path.ok_or_else(not_in_tree)?;
        Self::of_file(state, path, &state.name, candidates.last().map_or("", String::as_str)).map(Some)
    }

    /// The template at `path`, which is to become the file `name`.
    pub fn of_file(state: &Declaration, path: String, name: &str, source: &str) -> Result<Self, Diagnostic> {
        let signature = StateSignature::find(&state.full_function());
        let is_extra =
            |name: &str| signature.is_some_and(|signature| signature.support_for(name) == ArgumentSupport::Unknown);
        let mut variables = Map::new();
        for (name, argument) in state.arguments.iter().filter(|(name, _)| is_extra(name)) {
            variables.insert(name.as_str().into(), Data::from_node(&argument.value)?);
        }
        for name in ["user", "group", "attrs"] {
            variables.insert(name.into(), state.argument(name).map_or(Ok(Data::Null), Data::from_node)?);
        }
        let mode = state.argument("mode").and_then(|mode| Mode::parse(mode.as_text()?).ok());
        let mode = mode.map_or(Data::Null, |mode| Data::Text(mode.to_string()));
        variables.extend([("name".into(), name.into()), ("source".into(), source.into()), ("mode".into(), mode)]);
        Ok(Self { text: Text::File(path), variables: given(state, variables)?, renders: 0 })
    }

    /// Counts one render that the machine asked for, and says whether it was the last that it may.
    pub fn is_spent(&mut self) -> bool {
        self.renders += 1;
        self.renders > 1
    }

    pub fn render(&self, renderer: &Renderer) -> Result<String, Stop> {
        match &self.text {
            Text::File(path) => renderer.file(path, &self.variables),
            Text::Inline(text) => renderer.inline(text, &self.variables),
        }
    }
}

/// Whether an argument that the function does not have is a variable of the state's templates.
pub(crate) fn is_variable(state: &Declaration, templates: &Templates, argument: &str) -> bool {
    let (Ok(Some(_)), Some(source)) = (engine(state), source(state)) else { return false };
    let sources = source.items().iter().filter_map(|item| tree_path(item.as_text()?, Diagnostic::error).ok()?);
    let files_of = |source: String| {
        if state.function != "recurse" {
            return vec![source];
        }
        let folder = format!("{source}/");
        templates.paths().into_iter().filter(|path| path.starts_with(&folder)).map(String::from).collect()
    };
    scan::reads_variable(templates, sources.flat_map(files_of).collect(), argument)
}

/// A script's `name` stands for its source.
pub(crate) fn source(state: &Declaration) -> Option<Node> {
    let name = || Node::from_json_at(&state.name.as_str().into(), &state.at);
    state.argument("source").cloned().or_else(|| (state.full_function() == "cmd.script").then(name))
}

/// Where a template is asked for, if one is. Text that is added to a file from the tree is one unless told otherwise.
pub(crate) fn engine(state: &Declaration) -> Result<Option<&Node>, Diagnostic> {
    let adds_text = ["append", "prepend", "blockreplace"].contains(&state.function.as_str());
    if adds_text && !state.arguments.contains_key("template") {
        return Ok(state
            .argument("source")
            .filter(|source| source.as_text().is_some_and(|url| url.starts_with("salt://"))));
    }
    let Some(engine) = state
        .argument("template")
        .filter(|engine| !matches!(engine.as_text().map(Scalar::resolve), Some(Scalar::Bool(false))))
    else {
        return Ok(None);
    };
    match engine.text()? {
        "" => Ok(None),
        "jinja" => Ok(Some(engine)),
        python @ ("py" | "mako" | "cheetah" | "genshi" | "wempy") => {
            let refusal = crate::jinja::pipeline::no_python(&engine.at, &format!("this is a `{python}` template"));
            Err(refusal.lacking(format!("{python} templates")))
        }
        _ => engine.choice(&[("jinja", Some(engine))]),
    }
}

/// Adds `defaults` and then `context`, each of whose keys replaces an earlier one whole.
fn given(state: &Declaration, mut variables: Map) -> Result<Data, Diagnostic> {
    for layer in ["defaults", "context"].into_iter().filter_map(|name| state.argument(name)) {
        for (name, value) in layer.entries()? {
            variables.insert(Data::from_node(name)?, Data::from_node(value)?);
        }
    }
    Ok(Data::Map(Box::new(variables)))
}

/// The lines of `contents`, or those that `contents_pillar` or `contents_grains` names.
pub(crate) fn contents(
    state: &Declaration,
    renderer: &Renderer,
    pillar: &Data,
) -> Result<Option<Vec<String>>, Diagnostic> {
    let lines = |data: &Data| match data {
        Data::List(items) => items.iter().map(Data::to_string).collect(),
        other => vec![other.to_string()],
    };
    let (store, data, keys) = match (state.argument("contents_pillar"), state.argument("contents_grains")) {
        (Some(keys), _) => ("pillar", pillar, keys),
        (_, Some(keys)) => ("grains", &renderer.grains(), keys),
        _ => {
            let written = state.argument("contents").filter(|contents| !matches!(contents.kind, Kind::Map(_)));
            return written.map(|contents| Data::from_node(contents).map(|data| lines(&data))).transpose();
        }
    };
    let delimiter = state.argument("contents_delimiter").map_or(Ok(":"), Node::text)?;
    let mut all = Vec::new();
    for key in keys.items() {
        let found = key.text()?.split(delimiter).try_fold(data, Data::get);
        all.extend(lines(
            found.filter(|found| !matches!(found, Data::Map(_) | Data::Null)).ok_or_else(|| not_in(store, key))?,
        ));
    }
    Ok(Some(all))
}

pub(crate) fn not_in(store: &str, key: &Node) -> Diagnostic {
    let missing = key.error(format!("there is no such value in the {store}: `{}`", key.as_text().unwrap_or_default()));
    missing.hint(format!("see what this machine has with `fleetd call ID {store}.items`")).undefined()
}
