//! What a whole tree uses that fleetd lacks, whichever machine would get it.

use fleetd_shared::diagnostic::Diagnostic;

use crate::jinja::pipeline::{Pipeline, no_python};
use crate::jinja::{Templates, scan};

/// The folders from which Salt loads Python.
const EXTENSIONS: &str = "_modules _states _grains _pillar _renderers _returners _runners _beacons _engines _utils \
                          _output _serializers _matchers _tops _sdb _proxy";

pub(crate) fn unsupported(templates: &Templates) -> Vec<Diagnostic> {
    let mut found = Vec::new();
    for path in templates.paths() {
        // What is not text cannot be a template.
        let Ok(source) = templates.source_once(path) else { continue };
        let folder = path.split('/').next().filter(|folder| EXTENSIONS.split(' ').any(|known| known == *folder));
        match folder {
            Some(folder) if path.ends_with(".py") => {
                found
                    .push(no_python(&source.line(1), "this is a custom module").lacking(format!("Python in {folder}")));
            }
            _ if [".md", ".rst", ".py"].iter().any(|end| path.ends_with(end)) => {}
            _ => {
                found.extend(Pipeline::of(&source, Pipeline::USUAL).err().filter(|_| path.ends_with(".sls")));
                found.extend(scan::unsupported(templates, &source));
            }
        }
    }
    found
}
