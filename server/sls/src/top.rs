//! `top.sls`: which SLS files a machine gets.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::yaml::{Kind, Node};

use crate::jinja::Renderer;
use crate::target::{Candidate, Nodegroups, Target};
use crate::{Data, SlsName, Stop, Subject};

pub(crate) struct Entry {
    pub sls: SlsName,
    /// Whether something that the machine says about itself led here.
    pub by_claim: bool,
}

struct Machine<'a> {
    subject: &'a Subject,
    pillar: &'a Data,
}

impl Candidate for Machine<'_> {
    fn id(&self) -> &str {
        self.subject.id.as_str()
    }

    fn grain(&self, name: &str) -> Option<Data> {
        self.subject.grains.get(name).map(Data::from)
    }

    fn pillar(&self, name: &str) -> Option<Data> {
        self.pillar.get(name).cloned()
    }
}

pub(crate) fn matches(
    renderer: &Renderer,
    subject: &Subject,
    pillar: &Data,
    nodegroups: &Nodegroups,
) -> Result<Vec<Entry>, Stop> {
    if !renderer.templates().contains("top.sls") {
        return Ok(Vec::new());
    }
    let top = renderer.document("top.sls", "top")?;
    let rendered_from_claims = renderer.usage().read_claims;
    let mut entries = Vec::new();
    for (environment, targets) in top.entries()? {
        if environment.text()? != "base" {
            let message = format!("`{}` is an environment other than `base`", environment.text()?);
            return Err(environment
                .error(message)
                .hint("put every target under `base:`, and roll out with `fleetd apply TARGET`")
                .into());
        }
        for (expression, items) in targets.entries()? {
            let (target, names) = read_entry(expression, items, nodegroups)?;
            if target.matches(&Machine { subject, pillar }) {
                let by_claim = rendered_from_claims
                    || target.grains().iter().any(|grain| !subject.trusted_grains.contains(*grain));
                entries.extend(names.into_iter().map(|sls| Entry { sls, by_claim }));
            }
        }
    }
    Ok(entries)
}

fn read_entry(expression: &Node, items: &Node, nodegroups: &Nodegroups) -> Result<(Target, Vec<SlsName>), Diagnostic> {
    let mut kind = "compound";
    let mut names = Vec::new();
    for item in items.items() {
        match item.kind {
            Kind::Map(_) => kind = item.fields(&["match"])?.required("match")?.text()?,
            _ => names.push(SlsName { name: item.string()?, at: Some(item.at.clone()) }),
        }
    }
    Ok((expression.read(|text| Target::of_kind(kind, text, nodegroups))?, names))
}
