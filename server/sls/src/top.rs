//! `top.sls`: which SLS files a machine gets. A top file may have a line for each machine, so it is parsed once, and a
//! machine looks only at the lines that can match it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};

use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::sync;
use fleetd_shared::yaml::{Kind, Node};

use crate::jinja::{Rendered, Renderer};
use crate::sls::{self, other_environment};
use crate::target::{Candidate, Nodegroups, Target, TargetIndex};
use crate::{Data, SlsName, Stop, Subject};

/// How many different outputs of one top file are kept parsed.
const OUTPUTS_KEPT: usize = 8;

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
    let main = templates.top_files.get(renderer, "top.sls")?;
    let mut tops = vec![main.clone()];
    for name in &main.includes {
        for file in sls::locate(templates, &SlsName { name: name.string()?, at: Some(name.at.clone()) }, 0)? {
            tops.push(templates.top_files.get(renderer, &file.path)?);
        }
    }
    let (machine, by_claim) = (Machine { subject, pillar }, renderer.usage().read_claims);
    Ok(tops.iter().flat_map(|top| &top.environments).flat_map(|rules| rules.select(&machine, by_claim)).collect())
}

pub(crate) fn only_base(environment: &Node) -> Result<(), Diagnostic> {
    match environment.text()? {
        "base" | "__env__" => Ok(()),
        other => Err(other_environment(other, |message| environment.error(message))),
    }
}

/// The top files of one tree, by their paths.
#[derive(Default)]
pub(crate) struct TopFiles(Mutex<HashMap<String, Arc<Outputs>>>);

type Parsed = Result<Arc<TopFile>, Diagnostic>;

#[derive(Default)]
struct Outputs {
    for_all_machines: OnceLock<Option<Parsed>>,
    /// Otherwise those of the latest machines, the newest first.
    latest: Mutex<VecDeque<(Arc<Source>, Parsed)>>,
}

impl TopFiles {
    fn get(&self, renderer: &Renderer, path: &str) -> Result<Arc<TopFile>, Stop> {
        let outputs = sync::lock(&self.0).entry(path.into()).or_default().clone();
        let parse = |rendered: &Rendered| -> Parsed {
            TopFile::read(&renderer.parse(rendered)?, &renderer.templates().options.nodegroups).map(Arc::new)
        };
        if let Some(parsed) =
            outputs.for_all_machines.get_or_init(|| renderer.for_all_machines(path).as_ref().map(parse))
        {
            return Ok(parsed.clone()?);
        }
        let rendered = renderer.sls(path, "", &Data::empty_map())?;
        if let Some((_, parsed)) =
            sync::lock(&outputs.latest).iter().find(|(source, _)| source.text == rendered.source.text)
        {
            return Ok(parsed.clone()?);
        }
        let parsed = parse(&rendered);
        let mut latest = sync::lock(&outputs.latest);
        latest.push_front((rendered.source, parsed.clone()));
        latest.truncate(OUTPUTS_KEPT);
        Ok(parsed?)
    }
}

struct TopFile {
    includes: Vec<Node>,
    environments: Vec<Rules>,
}

impl TopFile {
    /// Every entry is read, so that a mistake shows before a machine meets it.
    fn read(document: &Node, nodegroups: &Nodegroups) -> Result<Self, Diagnostic> {
        let mut environments = Vec::new();
        for (environment, targets) in document.entries()?.iter().filter(|(key, _)| key.as_text() != Some("include")) {
            only_base(environment)?;
            environments.push(Rules::read(targets, nodegroups)?);
        }
        Ok(Self { includes: document.get("include").map_or(&[][..], Node::items).to_vec(), environments })
    }
}

struct Rules {
    all: Vec<Rule>,
    index: TargetIndex,
}

struct Rule {
    target: Target,
    order: i64,
    may_be_missing: bool,
    items: Vec<Item>,
}

enum Item {
    Sls(SlsName),
    Subfilter(Rules),
}

impl Rules {
    fn read(targets: &Node, nodegroups: &Nodegroups) -> Result<Self, Diagnostic> {
        let all = targets.entries()?.iter().map(|(expression, items)| Rule::read(expression, items, nodegroups));
        let all: Vec<Rule> = all.collect::<Result<_, _>>()?;
        Ok(Self { index: TargetIndex::new(all.iter().map(|rule| &rule.target)), all })
    }

    fn select(&self, machine: &Machine<'_>, by_claim: bool) -> Vec<Entry> {
        let mut selected = Vec::new();
        let candidates = self.index.candidates(machine).into_iter().map(|number| &self.all[number]);
        for Rule { target, order, may_be_missing, items } in candidates.filter(|rule| rule.target.matches(machine)) {
            let by_claim =
                by_claim || target.grains().iter().any(|grain| !machine.subject.trusted_grains.contains(*grain));
            for item in items {
                match item {
                    Item::Sls(sls) => {
                        selected.push(Entry {
                            sls: sls.clone(),
                            by_claim,
                            order: *order,
                            may_be_missing: *may_be_missing,
                        });
                    }
                    Item::Subfilter(rules) => selected.extend(rules.select(machine, by_claim)),
                }
            }
        }
        selected
    }
}

impl Rule {
    fn read(expression: &Node, written: &Node, nodegroups: &Nodegroups) -> Result<Self, Diagnostic> {
        let option = |name: &str| written.items().iter().find_map(|item| item.get(name));
        let kind = option("match").map_or(Ok("compound"), Node::text)?;
        let target = expression.read(|text| Target::for_compile(kind, text, nodegroups))?;
        let order = option("order").map_or(Ok(0), |order| order.parse_as("a whole number", "10"))?;
        let may_be_missing = option("ignore_missing").map_or(Ok(false), Node::flag)?;
        let sls = |name: &Node| name.string().map(|text| Item::Sls(SlsName { name: text, at: Some(name.at.clone()) }));
        let mut items = Vec::new();
        for item in written.items() {
            let Kind::Map(options) = &item.kind else {
                items.push(sls(item)?);
                continue;
            };
            for (key, value) in options {
                match key.text()? {
                    "match" | "order" | "ignore_missing" => {}
                    "subfilter" => items.push(Item::Subfilter(Rules::read(value, nodegroups)?)),
                    _ => items.push(only_base(key).and_then(|()| sls(value))?),
                }
            }
        }
        Ok(Self { target, order, may_be_missing, items })
    }
}
