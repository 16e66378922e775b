//! A machine's pillar, and the rule that keeps a claimed grain from unlocking a secret.

use std::collections::HashSet;
use std::sync::Arc;

use fleetd_shared::diagnostic::{Diagnostic, Location};
use fleetd_shared::yaml::Node;

use crate::jinja::{Powers, Renderer, Templates};
use crate::{Data, Options, Secrets, SlsName, Stop, Subject, sls, top};

pub(crate) fn compile(
    templates: &Arc<Templates>,
    subject: &Subject,
    secrets: &Arc<dyn Secrets>,
    options: &Options,
) -> Result<Data, Stop> {
    // Each file gets its own renderer, so that none can hand a claimed grain to the next through a shared value.
    let renderer = || Renderer::new(templates, subject, &Data::empty_map(), Powers::Secrets(secrets.clone()));
    let mut loader = Loader {
        templates,
        renderer: &renderer,
        trust_grains: options.trust_grains,
        seen: HashSet::new(),
        pillar: Data::empty_map(),
    };
    for entry in top::matches(&renderer(), subject, &Data::empty_map(), &options.nodegroups)? {
        loader.load(&entry.sls, entry.by_claim, 0)?;
    }
    let reveal = |node: &Node, tag: &str| match (tag, node.as_text()) {
        ("!secret", Some(name)) => {
            let secret = Node { tag: None, ..node.clone() }.read(|_| secrets.reveal(name))?;
            Ok(secret.expose().into())
        }
        _ => Err(node.error(format!("`{tag}` is not a known tag")).hint("write `!secret NAME`")),
    };
    for declared in &subject.pillar {
        loader.pillar.merge(Data::from_tagged(declared, &reveal)?);
    }
    Ok(loader.pillar)
}

struct Loader<'a> {
    templates: &'a Templates,
    renderer: &'a dyn Fn() -> Renderer,
    trust_grains: bool,
    seen: HashSet<String>,
    pillar: Data,
}

impl Loader<'_> {
    fn load(&mut self, name: &SlsName, by_claim: bool, depth: usize) -> Result<(), Stop> {
        for file in sls::locate(self.templates, name, depth)? {
            if !self.seen.insert(file.path.clone()) {
                continue;
            }
            let renderer = (self.renderer)();
            let document = renderer.document(&file.path, &file.name)?;
            let usage = renderer.usage();
            let by_claim = by_claim || usage.read_claims;
            if let Some(secret) = usage.secret.filter(|_| by_claim && !self.trust_grains) {
                return Err(refusal(secret).into());
            }
            for included in sls::includes(&document, &file)? {
                self.load(&included, by_claim, depth + 1)?;
            }
            let own = document.entries()?.iter().filter(|(key, _)| key.as_text() != Some("include"));
            let own = own.map(|(key, value)| Ok((Data::from_node(key)?, Data::from_node(value)?)));
            self.pillar.merge(own.collect::<Result<Data, Diagnostic>>()?);
        }
        Ok(())
    }
}

fn refusal(at: Location) -> Diagnostic {
    at.error("this secret depends on a grain that the machine claims for itself")
        .note("the file was reached by such a grain or has read one, so a hostile machine could lie its way to the secret")
        .hint("match on the id, a tag (T@) or a grain declared in fleet.yaml; or set `pillar: {trust_grains: true}` there")
}
