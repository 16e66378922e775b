//! `top.sls`: which SLS files a machine gets.

use fleetd_shared::diagnostic::Diagnostic;
use fleetd_shared::yaml::{Kind, Node};

use crate::jinja::Renderer;
use crate::sls::{self, other_environment};
use crate::target::{Candidate, Nodegroups, Target};
use crate::{Data, SlsName, Stop, Subject};

pub(crate) struct Entry {
    pub sls: SlsName,
    /// Whether something that the machine says about itself led here.
    pub by_claim: bool,
    /// Pillar files merge in this order.
    pub order: i64,
    pub may_be_missing: bool,
}

struct Machine<'a> {
    subject: &'a Subject,
    pillar: &'a Data,
    nodegroups: &'a Nodegroups,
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

pub(crate) fn matches(renderer: &Renderer, subject: &Subject, pillar: &Data) -> Result<Vec<Entry>, Stop> {
    let templates = renderer.templates();
    if !templates.contains("top.sls") {
        return Ok(Vec::new());
    }
    let mut tops = vec![renderer.document("top.sls", "", &Data::empty_map())?];
    for name in tops[0].clone().get("include").map_or(&[][..], Node::items) {
        for file in sls::locate(templates, &SlsName { name: name.string()?, at: Some(name.at.clone()) }, 0)? {
            tops.push(renderer.document(&file.path, "", &Data::empty_map())?);
        }
    }
    let machine = Machine { subject, pillar, nodegroups: &templates.options.nodegroups };
    let mut entries = Vec::new();
    for top in &tops {
        for (environment, targets) in top.entries()?.iter().filter(|(key, _)| key.as_text() != Some("include")) {
            only_base(environment)?;
            entries.extend(machine.select(targets, renderer.usage().read_claims)?);
        }
    }
    Ok(entries)
}

pub(crate) fn only_base(environment: &Node) -> Result<(), Diagnostic> {
    match environment.text()? {
        "base" | "__env__" => Ok(()),
        other => Err(other_environment(other, |message| environment.error(message))),
    }
}

impl Machine<'_> {
    /// Every entry is read, matching or not, so that a mistake shows before a machine meets it.
    fn select(&self, targets: &Node, by_claim: bool) -> Result<Vec<Entry>, Diagnostic> {
        let mut selected = Vec::new();
        for (expression, items) in targets.entries()? {
            let option = |name: &str| items.items().iter().find_map(|item| item.get(name));
            let kind = option("match").map_or(Ok("compound"), Node::text)?;
            let target = expression.read(|text| Target::of_kind(kind, text, self.nodegroups))?;
            let by_claim =
                by_claim || target.grains().iter().any(|grain| !self.subject.trusted_grains.contains(*grain));
            let order = option("order").map_or(Ok(0), |order| order.parse_as("a whole number", "10"))?;
            let may_be_missing = option("ignore_missing").map_or(Ok(false), Node::flag)?;
            let entry = |name: &Node| {
                let sls = SlsName { name: name.string()?, at: Some(name.at.clone()) };
                Ok::<_, Diagnostic>(Entry { sls, by_claim, order, may_be_missing })
            };
            let mut entries = Vec::new();
            for item in items.items() {
                let Kind::Map(options) = &item.kind else {
                    entries.push(entry(item)?);
                    continue;
                };
                for (key, value) in options {
                    match key.text()? {
                        "match" | "order" | "ignore_missing" => {}
                        "subfilter" => entries.extend(self.select(value, by_claim)?),
                        _ => entries.push(only_base(key).and_then(|()| entry(value))?),
                    }
                }
            }
            if target.matches(self) {
                selected.extend(entries);
            }
        }
        Ok(selected)
    }
}
