//! `fleetd call --local`: the server's compiler and the agent's engine in one process, on this machine.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use fleetd_agent::channel::RunChannel;
use fleetd_agent::host::{Host, environment};
use fleetd_agent::{DEFAULT_CONFIG_DIR, DEFAULT_DATA_DIR, LocalMachine, Machine};
use fleetd_daemon::api::Outcome;
use fleetd_daemon::config::user_state_dir;
use fleetd_daemon::jobs::{DataSource, Query, Work};
use fleetd_daemon::revisions::Revision;
use fleetd_daemon::secrets::SecretsKey;
use fleetd_shared::diagnostic::{Diagnostic, Source};
use fleetd_shared::digest::{Content, Digest};
use fleetd_shared::names::NodeId;
use fleetd_shared::signatures::MINE_GET;
use fleetd_shared::state::{Call, Returned, StateResult, StateRun};
use fleetd_shared::yaml::Node;
use fleetd_shared::{JsonMap, limits, yaml};
use fleetd_sls::{Answers, Body, Compiled, Selection, Stop};

use super::call::{self, Args};
use crate::directory::{self, FleetDirectory};
use crate::exit::{self, bad_input};
use crate::output::results::{Layout, Results};
use crate::{Context, names};

#[derive(clap::Args)]
#[group(id = "local")]
#[command(next_help_heading = "Without a server")]
pub struct Flags {
    /// Run on this machine, as `salt-call --local` does
    #[arg(long = "local", conflicts_with = "job")]
    pub enabled: bool,
    /// The state tree; may be repeated [default: the fleet directory's]
    #[arg(long, value_name = "DIR", requires = "enabled")]
    file_root: Vec<PathBuf>,
    /// The pillar tree; may be repeated [default: the fleet directory's]
    #[arg(long, value_name = "DIR", requires = "enabled")]
    pillar_root: Vec<PathBuf>,
    /// This machine's name [default: its host name]
    #[arg(long, requires = "enabled")]
    id: Option<NodeId>,
    /// YAML or JSON to use in place of the detected grains
    #[arg(long, value_name = "FILE", requires = "enabled")]
    grains: Option<PathBuf>,
    /// An age identity file that opens secrets.yaml [default for a run: your own key]
    #[arg(short, long, value_name = "FILE", requires = "enabled")]
    identity: Option<PathBuf>,
}

pub fn run(context: &Context, Args { words, local: flags, .. }: Args) -> Result<()> {
    let (function, arguments) = words.split_first().context("give a function")?;
    let work = Work::parse(call::parse(function, arguments)?).map_err(bad_input)?;
    let id = flags
        .id
        .clone()
        .or_else(fleetd_agent::default_id)
        .ok_or_else(|| bad_input("the host name is not a valid id; pass --id"))?;
    environment::ignore_session();
    let data_dir =
        if nix::unistd::geteuid().is_root() { DEFAULT_DATA_DIR.into() } else { user_state_dir().join("local") };
    let machine = LocalMachine::new(
        id.clone(),
        Host { scratch_root: None, config_dir: DEFAULT_CONFIG_DIR.into(), data_dir },
        None,
    );

    let outcome = match work {
        Work::Host(call) | Work::Reboot(call) => machine.call(&call).into(),
        Work::Ping => machine.call(&Call::new("test.ping")).into(),
        work => {
            let revision = load(context, &flags, &work)?;
            let id = if flags.id.is_some() { names::in_files(&revision.fleet, &id)? } else { id };
            let grains = flags
                .grains
                .as_deref()
                .map_or_else(|| Ok(machine.grains()), |path| read_grains(path).map(|mut all| all.remove(0)))?;
            let mut outcome =
                perform(&machine, &revision, revision.subject(&id, grains, None), work, flags.file_root.is_empty())?;
            revision.mask(&mut outcome);
            outcome
        }
    };
    let mut results = Results::new(context.out, Layout::Call);
    results.add("local".parse().map_err(bad_input)?, outcome);
    results.finish()
}

fn load(context: &Context, flags: &Flags, work: &Work) -> Result<Revision> {
    let root = if flags.file_root.is_empty() || context.directory.is_some() {
        directory::find(context.directory.as_deref())?
    } else {
        None
    };
    if root.is_none()
        && flags.file_root.is_empty()
        && !matches!(work, Work::Show(Query::Data(DataSource::Grains, _), _))
    {
        return Err(bad_input("there are no states here; change to the fleet directory, or pass -C or --file-root"));
    }
    let mut directory =
        root.as_deref().map(|root| FleetDirectory::read(root, &context.overrides)).transpose()?.unwrap_or_default();
    for (section, folders) in [("states", &flags.file_root), ("pillar", &flags.pillar_root)] {
        if !folders.is_empty() {
            directory.set_roots(section, folders)?;
        }
    }
    // A run must never write a placeholder, or compare one with the real secret, so it gets a key that opens nothing.
    let runs = matches!(work, Work::Run(_));
    let key = match (&flags.identity, runs) {
        (None, false) => None,
        (given, _) => Some(crate::own_key::given_or_own(given.as_deref())?.unwrap_or_else(SecretsKey::generate)),
    };
    Revision::load(Arc::new(directory), key.as_ref()).map_err(exit::mistakes)
}

/// One machine's grains, or those of several under their ids, as `grains.items` prints them. Never empty.
pub(super) fn read_grains(path: &Path) -> Result<Vec<JsonMap>> {
    let source =
        Source::read(path, limits::TEXT)?.ok_or_else(|| bad_input(format!("{} does not exist", path.display())))?;
    let document = yaml::parse_settings(&source)?;
    let grains = |node: &Node| -> Result<JsonMap, Diagnostic> {
        node.entries()?.iter().map(|(name, grain)| Ok((name.string()?, grain.to_json()))).collect()
    };
    let machines: Vec<&Node> =
        document.entries()?.iter().map(|(_, value)| value).filter(|value| value.get("kernel").is_some()).collect();
    let is_one = machines.is_empty() || document.get("kernel").is_some();
    Ok(if is_one { vec![&document] } else { machines }.into_iter().map(grains).collect::<Result<_, _>>()?)
}

fn pillar_layer(pillar: JsonMap) -> Node {
    Node::from_json(&pillar.into())
}

/// A tree that is not the fleet's own says nothing about which of the machine's services should go.
fn perform(
    machine: &LocalMachine,
    revision: &Revision,
    mut subject: fleetd_sls::Subject,
    work: Work,
    is_fleets_tree: bool,
) -> Result<Outcome> {
    let compiler = &revision.compiler;
    if let Some(user) = nix::unistd::User::from_uid(nix::unistd::geteuid())? {
        subject.occasion.user = user.name;
    }
    Ok(match work {
        Work::Host(call) | Work::Reboot(call) | Work::Patch(call) | Work::ReadMine(call) => ask(machine, &call).into(),
        Work::Ping => ask(machine, &Call::new("test.ping")).into(),
        Work::RotateKey | Work::UpgradeAgent { .. } => Outcome::Error("that needs a server; leave out --local".into()),
        Work::UpdateMine => Outcome::Error("the mine needs a server".into()),
        Work::Show(query, pillar) => {
            subject.pillar.extend(pillar.map(pillar_layer));
            let shown = with_host(machine, |answers| query.answer(compiler, &subject, answers));
            shown.map_or_else(Outcome::Mistakes, |value| Outcome::Value { value, success: true })
        }
        Work::Run(wanted) => {
            subject.pillar.extend(wanted.pillar.clone().map(pillar_layer));
            subject.occasion.test = wanted.test;
            let turn = machine.wait_for_turn()?;
            let compiled = with_host(machine, |answers| compiler.compile(&subject, &wanted.selection, answers));
            compiled.map_or_else(Outcome::Mistakes, |mut compiled| {
                if matches!(wanted.selection, Selection::Highstate) && compiled.states.is_empty() {
                    return Outcome::Error(format!("top.sls gives {} no states; check it, or pass --id", subject.id));
                }
                let run = StateRun {
                    states: std::mem::take(&mut compiled.states),
                    groups: std::mem::take(&mut compiled.groups),
                    test: wanted.test,
                    full: wanted.is_full() && is_fleets_tree,
                    keep: false,
                };
                let mut session = InProcess { machine, revision, compiled, results: Vec::new() };
                machine.run(&turn, &run, &mut session);
                Outcome::States(session.results)
            })
        }
    })
}

/// Without a server, the mine is empty.
fn ask(machine: &LocalMachine, call: &Call) -> Returned {
    if call.function == MINE_GET.name { Returned::Value(JsonMap::new().into()) } else { machine.call(call) }
}

fn with_host<T>(
    machine: &LocalMachine,
    mut render: impl FnMut(&Answers) -> Result<T, Stop>,
) -> Result<T, Vec<Diagnostic>> {
    let mut answers = Answers::default();
    loop {
        match render(&answers) {
            Ok(value) => return Ok(value),
            Err(Stop::Failed(mistakes)) => return Err(mistakes),
            Err(Stop::Ask(call, _)) => answers.add((*call).clone(), ask(machine, &call)),
        }
    }
}

struct InProcess<'a> {
    machine: &'a LocalMachine,
    revision: &'a Revision,
    compiled: Compiled,
    results: Vec<StateResult>,
}

impl RunChannel for InProcess<'_> {
    fn fetch(&mut self, digest: Digest, out: &mut dyn Write) -> Result<()> {
        match self.compiled.body(digest).context("no state of this run names that file")? {
            Body::Rendered(bytes) => Ok(out.write_all(bytes)?),
            Body::File(path) => Ok(std::io::copy(&mut self.revision.tree.open(path)?, out).map(drop)?),
        }
    }

    fn render(&mut self, ticket: usize) -> Result<Content> {
        let rendered = with_host(self.machine, |answers| self.compiled.render_deferred(ticket, answers));
        rendered.map_err(|mistakes| anyhow::Error::msg(mistakes.iter().map(Diagnostic::one_line).collect::<String>()))
    }

    fn report(&mut self, result: StateResult) {
        self.results.push(result);
    }
}
