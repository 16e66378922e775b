//! What templates come to, for people to read: SLS files after Jinja, and the files that states would write.

use std::collections::{HashSet, VecDeque};

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::state::{State, Supply, as_flag, scalar_text};
use fleetd_shared::text::closest;
use fleetd_shared::units::Size;
use fleetd_shared::yaml::Node;
use serde::{Deserialize, Serialize};

use crate::jinja::Renderer;
use crate::sls::{self, SlsFile};
use crate::{Answers, Body, Compiled, Data, SlsName, Stop};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Preview {
    /// Each file's name and text.
    pub files: Vec<(String, String)>,
    /// A file whose YAML is wrong is shown all the same, since its text is what explains the mistake.
    pub mistakes: Vec<Diagnostic>,
}

/// The content of a file that a state writes or uses.
#[derive(Debug, PartialEq)]
pub enum Written {
    Supplied(Supply),
    /// The `contents` of `file.managed`.
    Contents(String),
}

/// By their paths on the machine, or by their `salt://` URLs if they get none.
pub fn files_of(state: &State) -> Vec<(String, Written)> {
    let own = state.source.map(Written::Supplied).or_else(|| contents_of(state).map(Written::Contents));
    let path_of = |name: &String| match state.function.as_str() {
        "file.recurse" => format!("{}/{name}", state.name.trim_end_matches('/')),
        _ => name.clone(),
    };
    let further = state.files.iter().map(|(name, supply)| (path_of(name), Written::Supplied(*supply)));
    own.map(|own| (state.name.clone(), own)).into_iter().chain(further).collect()
}

fn contents_of(state: &State) -> Option<String> {
    let contents = state.arguments.get("contents").filter(|_| state.function == "file.managed")?;
    let lines = contents.as_array().map_or(std::slice::from_ref(contents), Vec::as_slice);
    let text = lines.iter().map(scalar_text).collect::<Option<Vec<_>>>()?.join("\n");
    let wants_newline = state.arguments.get("contents_newline").and_then(as_flag).unwrap_or(true);
    Some(if wants_newline && !text.is_empty() && !text.ends_with('\n') { text + "\n" } else { text })
}

/// A shell completes `web` to `states/web/init.sls`, so that is taken too.
pub(crate) fn sls_named(written: &str) -> SlsName {
    let name = match written.trim_start_matches("./").strip_suffix(".sls") {
        Some(path) => path.strip_prefix("states/").unwrap_or(path).trim_end_matches("/init").replace('/', "."),
        None => written.into(),
    };
    SlsName { name, at: None }
}

impl Preview {
    pub(crate) fn of_sls(renderer: &Renderer, names: &[SlsName], follows_includes: bool) -> Result<Self, Stop> {
        let (mut preview, mut seen) = (Self::default(), HashSet::new());
        let mut waiting = VecDeque::from(names.to_vec());
        while let Some(name) = waiting.pop_front() {
            let files = sls::locate(renderer.templates(), &name, 0).map_err(|mistake| preview.mistakes.push(mistake));
            for file in files.unwrap_or_default().into_iter().filter(|file| seen.insert(file.path.clone())) {
                match preview.add_sls(renderer, &file) {
                    // A compile takes a file's includes before the next file, and templates can see that order.
                    Ok(included) if follows_includes => {
                        included.into_iter().rev().for_each(|it| waiting.push_front(it))
                    }
                    Ok(_) => {}
                    Err(Stop::Failed(mistakes)) => preview.mistakes.extend(mistakes),
                    Err(question) => return Err(question),
                }
            }
        }
        Ok(preview)
    }

    /// Gives what the file includes.
    fn add_sls(&mut self, renderer: &Renderer, file: &SlsFile) -> Result<Vec<SlsName>, Stop> {
        let rendered = renderer.sls(&file.path, &file.name, &Data::empty_map())?;
        self.files.push((rendered.source.name.clone(), rendered.source.text.clone()));
        let document = renderer.parse(&rendered)?;
        let includes = document.get("include").map_or(&[][..], Node::items);
        Ok(includes.iter().map(|item| sls::included_name(item, file)).collect::<Result<_, _>>()?)
    }

    /// The file at this path, or those in this folder.
    pub(crate) fn of_path(mut compiled: Compiled, path: &str, answers: &Answers) -> Result<Self, Stop> {
        let folder = format!("{}/", path.trim_end_matches('/'));
        let is_asked_for = |name: &str| name == path || name.starts_with(&folder);
        let mut preview = Self::default();
        let states = std::mem::take(&mut compiled.states);
        for state in states.iter().filter(|state| state.function.starts_with("file.")) {
            let is_concerned = is_asked_for(&state.name) || folder.starts_with(&format!("{}/", state.name));
            if let Some(fault) = state.fault.as_ref().filter(|_| is_concerned) {
                let whole = compiled.findings.iter().find(|finding| finding.one_line() == *fault);
                preview.mistakes.extend(whole.cloned());
                continue;
            }
            for (name, written) in files_of(state).into_iter().filter(|(name, _)| is_asked_for(name)) {
                preview.files.push((name, text_of(&mut compiled, written, answers)?));
            }
        }
        if preview.files.is_empty() && preview.mistakes.is_empty() {
            let near = closest(path, states.iter().flat_map(files_of).map(|(name, _)| name));
            let hint = near.map_or("name an SLS, or a file whose content is in the tree".into(), |near| {
                format!("did you mean `{near}`?")
            });
            return Err(Diagnostic::error(format!("no state of this machine has the content of {path}"))
                .hint(hint)
                .into());
        }
        Ok(preview)
    }
}

fn text_of(compiled: &mut Compiled, written: Written, answers: &Answers) -> Result<String, Stop> {
    let content = match written {
        Written::Contents(text) => return Ok(text),
        Written::Supplied(Supply::Ready(content)) => content,
        Written::Supplied(Supply::Deferred(ticket)) => compiled.render_deferred(ticket, answers)?,
    };
    if let Some(Body::Rendered(bytes)) = compiled.body(content.digest) {
        return Ok(String::from_utf8_lossy(bytes).into());
    }
    let described = || format!("(copied as it is: {}, sha256 {})\n", Size(content.size), content.digest);
    Ok(compiled.text_of(content).map_or_else(described, String::from))
}
